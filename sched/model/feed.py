"""Following a cluster's changes. `client/following.py` makes these calls.

A call stays open until there is something to tell, and its answer names the point from which the next call goes on.
So news is pushed at once, but never faster than it is read.
"""

from typing import Annotated

from msgspec import Meta, field

from batchyard.conf.records import Record
from batchyard.sched.model.job import Job
from batchyard.sched.model.messages import Answer, Query

MAX_NAMED_JOBS = 256  # jobs in one call
UNFINISHED_STATES = "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING"

Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Named = Annotated[tuple[Number, ...], Meta(max_length=MAX_NAMED_JOBS)]


class ReadJobLog(Query, frozen=True, tag="ReadLog"):
    """-> Log, of all the runs of one record, also after it has left memory. A task's id is its own, not its array's."""

    job: Number


class JobLogLine(Record, frozen=True):
    time: float
    text: str


class JobLog(Answer, frozen=True, tag="Log"):
    lines: list[JobLogLine]


class WatchCluster(Query, frozen=True, tag="Follow"):
    """-> News, then Jobs and Nodes in parts, then Done: what has changed since the News that gave the mark."""

    resume_token: bytes = field(name="mark", default=b"")
    resend_jobs: Named = field(
        name="again", default=()
    )  # pending jobs to send in any case, since their reasons change without a word


class WatchUpdate(Answer, frozen=True, tag="News"):
    resume_token: bytes = field(name="mark")  # good for one call
    is_full: bool = field(name="whole")  # all unfinished jobs, nodes and partitions follow, so forget the earlier ones


class ReadJobChanges(Query, frozen=True, tag="ReadChanges"):
    """-> Changes, once there are any past `after`; at once, and with none, if that is None."""

    after: Number | None = None
    jobs: Named = ()  # only these jobs and arrays


class JobChange(Record, frozen=True):
    """A run has come to a state. The tasks of an array become PENDING together, on the array's own record."""

    number: int
    time: float
    state: str  # as in Job.shown_state
    job: Job  # as that run is now


class JobChanges(Answer, frozen=True, tag="Changes"):
    changes: list[JobChange]  # none, if those that were read are not for this caller
    last: int  # the `after` of the next call


AnyCall = ReadJobLog | WatchCluster | ReadJobChanges
AnyAnswer = JobLog | WatchUpdate | JobChanges
