"""The RPC behind `batchyard why`, and its answer."""

from msgspec import field

from batchyard.conf.records import Record
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.messages import Answer, Query


class Explain(Query, frozen=True, tag="Explain"):
    """-> Explanation. Of several tasks, one that is pending is explained, if there is one."""

    job: JobRef
    verdict_only: bool = False  # only `never_starts` is wanted, so the costly parts may be left out


class Line(Record, frozen=True):
    """One line of an explanation."""

    label: str  # shown in the margin, such as "because"
    text: str
    time: float = 0  # if set, the command appends it to the text, in the reader's own time zone


class Suggestion(Record, frozen=True):
    """The smallest change that would start a job or step now."""

    options: tuple[str, ...] = ()  # to give in place of its own
    dropped: tuple[str, ...] = ()  # options to leave out
    commands: tuple[tuple[str, ...], ...] = ()  # that make the change; none if it must be submitted again
    starts: bool = True  # or else the job could never start, and the change only lets it queue


class Explanation(Answer, frozen=True, tag="Explanation"):
    """There are no lines for a job or step that has finished: the store knows more about those."""

    job: Job
    headline: str = ""
    lines: tuple[Line, ...] = ()
    suggestion: Suggestion | None = field(default=None, name="remedy")
    never_starts: bool = False  # unless the job or the cluster is changed; it holds for all the tasks of `job`
    failed_parents: tuple[JobRef, ...] = ()  # the failed jobs that it waits for, directly or through other jobs


AnyCall = Explain
AnyAnswer = Explanation
