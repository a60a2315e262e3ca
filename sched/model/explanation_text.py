"""The labels of an explanation's lines, and the forms in which those name jobs and nodes."""

from collections.abc import Iterable, Iterator
from itertools import islice

from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import format_ranges
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job

# The labels that several modules use.
BECAUSE = "because"
HELD_BY = "held by"
BEHIND = "behind"
START = "start"

NEVER_STARTS = Line(START, "never, unless the job or the cluster is changed")

_MAX_LISTED_LINES = 4
_MAX_LIST_LENGTH = 60  # characters of a list of tasks or nodes


def format_job_id(job: Job) -> str:
    if job.pending_tasks:
        return f"{job.array_id}_[{_truncate(format_ranges(job.pending_tasks))}]"
    if job.task_id is not None:
        return f"{job.array_id}_{job.task_id}"
    return str(job.id)


def job_title(job: Job) -> str:
    return f"Job {format_job_id(job)} ({job.spec.name})"


def format_hosts(names: Iterable[str]) -> str:
    return _truncate(hostlist.compress(names))


def first_few(lines: Iterable[Line]) -> Iterator[Line]:
    """The first lines, and "and more" for the rest. A lazy iterable makes no more lines than are shown."""
    for index, line in enumerate(islice(lines, _MAX_LISTED_LINES + 1)):
        yield line if index < _MAX_LISTED_LINES else Line(line.label, "and more")


def _truncate(text: str) -> str:
    """Cuts a long list short, at a comma if it has one."""
    if len(text) <= _MAX_LIST_LENGTH:
        return text
    kept = text[:_MAX_LIST_LENGTH]
    whole_items, _, _ = kept.rpartition(",")
    return f"{whole_items or kept},..."
