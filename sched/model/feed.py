"""Following a cluster's changes."""

from batchyard.conf.records import Record
from batchyard.sched.model.messages import Answer, Query


class ReadLog(Query, frozen=True):
    """-> Log, of all the runs of one record, also after it has left memory. A task's id is its own, not its array's."""

    job: int


class LogLine(Record, frozen=True):
    time: float
    text: str


class Log(Answer, frozen=True):
    lines: list[LogLine]


class Follow(Query, frozen=True):
    """-> News, for as long as the call stays open."""


class News(Answer, frozen=True):
    pass


AnyCall = ReadLog | Follow
AnyAnswer = Log | News
