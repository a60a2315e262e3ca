"""The RPCs that follow a cluster's changes. client/watch.py makes them, and slurmctld/event_feed.py answers them.

They are long polls. An RPC stays open until there is something to tell, and its answer names the point from which the
next one goes on. So a change is pushed at once, but never faster than it is read.
"""

from typing import Annotated

from msgspec import Meta, field

from batchyard.conf.records import Record
from batchyard.sched.model.job import Job
from batchyard.sched.model.messages import Answer, Query

MAX_NAMED_JOBS = 256  # jobs in one RPC
UNFINISHED_STATES = "PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING"

_Unsigned = Annotated[int, Meta(ge=0, le=2**63 - 1)]
_JobIds = Annotated[tuple[_Unsigned, ...], Meta(max_length=MAX_NAMED_JOBS)]


class ReadJobLog(Query, frozen=True, tag="ReadLog"):
    """-> JobLog, of all the runs of one record, also after it was purged. A task's id is its own, not its array's."""

    job: _Unsigned


class JobLogLine(Record, frozen=True):
    time: float
    text: str


class JobLog(Answer, frozen=True, tag="Log"):
    lines: list[JobLogLine]


class WatchCluster(Query, frozen=True, tag="Follow"):
    """-> WatchUpdate, then JobsReply and NodesReply in parts, then Done: what has changed since the token was given."""

    resume_token: bytes = field(name="mark", default=b"")
    # Pending jobs to send in any case, since a change of their reasons is not announced.
    resend_jobs: _JobIds = field(name="again", default=())


class WatchUpdate(Answer, frozen=True, tag="News"):
    resume_token: bytes = field(name="mark")  # good for one RPC
    is_full: bool = field(name="whole")  # all unfinished jobs, nodes and partitions follow, so forget the earlier ones


class ReadJobChanges(Query, frozen=True, tag="ReadChanges"):
    """-> JobChanges, once there are any past `after`; at once, and with none, if that is None."""

    after: _Unsigned | None = None
    jobs: _JobIds = ()  # only these jobs and arrays


class JobChange(Record, frozen=True):
    """A run has come to a state. The tasks of an array become PENDING together, on the array's own record."""

    number: int
    time: float
    state: str  # as in Job.shown_state
    job: Job  # as that run is now


class JobChanges(Answer, frozen=True, tag="Changes"):
    changes: list[JobChange]  # none, if those that were read are not for this caller
    last: int  # the `after` of the next RPC


AnyCall = ReadJobLog | WatchCluster | ReadJobChanges
AnyAnswer = JobLog | WatchUpdate | JobChanges
