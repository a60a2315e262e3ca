"""Why a job or step is as it is."""

from batchyard.conf.records import Record
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.messages import Answer, Query


class Explain(Query, frozen=True, tag="Explain"):
    """-> Explanation. Of several tasks it takes one that waits, if any does."""

    job: JobRef


class Line(Record, frozen=True):
    label: str
    text: str
    time: float = 0  # ends the text, in the reader's own time zone


class Remedy(Record, frozen=True):
    """The smallest change that would start a job or step now."""

    options: tuple[str, ...] = ()  # to give in place of its own
    dropped: tuple[str, ...] = ()  # options to leave out
    commands: tuple[tuple[str, ...], ...] = ()  # that make the change; none if it must be submitted again
    starts: bool = True  # or else it could never start, and this only lets it queue


class Explanation(Answer, frozen=True, tag="Explanation"):
    """There are no lines for a job or step that has finished: the store knows more about those."""

    job: Job
    headline: str = ""
    lines: tuple[Line, ...] = ()
    remedy: Remedy | None = None


AnyCall = Explain
AnyAnswer = Explanation
