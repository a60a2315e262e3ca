"""Following a cluster's changes."""

from batchyard.sched.model.messages import Answer, Query


class Follow(Query, frozen=True):
    """-> News, for as long as the call stays open."""


class News(Answer, frozen=True):
    pass


AnyCall = Follow
AnyAnswer = News
