"""The labels of an explanation's lines, and the forms in which those name jobs and nodes."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import format_ids, format_ranges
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
_MAX_TASK_LIST_LENGTH = 200  # where the tasks are the subject of the line


def format_job_id(job: Job) -> str:
    if job.pending_tasks:
        return f"{job.array_id}_[{truncate_list(format_ranges(job.pending_tasks))}]"
    if job.task_id is not None:
        return f"{job.array_id}_{job.task_id}"
    if job.het_id:
        return f"{job.het_id}+{job.het_offset}"
    return str(job.id)


def format_tasks(array_id: int, tasks: Sequence[int]) -> str:
    if len(tasks) == 1:
        return f"{array_id}_{tasks[0]}"
    return f"{array_id}_[{truncate_list(format_ids(tasks), _MAX_TASK_LIST_LENGTH)}]"


def count_tasks(count: int) -> str:
    return "1 task" if count == 1 else f"{count} tasks"


def job_title(job: Job) -> str:
    return f"Job {format_job_id(job)} ({job.spec.name})"


def format_hosts(names: Iterable[str]) -> str:
    return truncate_list(hostlist.compress(names))


def first_few(lines: Iterable[Line]) -> Iterator[Line]:
    """The first lines, and "and more" for the rest. A lazy iterable makes no more lines than are shown."""
    for index, line in enumerate(islice(lines, _MAX_LISTED_LINES + 1)):
        yield line if index < _MAX_LISTED_LINES else Line(line.label, "and more")


def truncate_list(text: str, max_length: int = _MAX_LIST_LENGTH) -> str:
    """Cuts a long list short, at a comma if it has one."""
    if len(text) <= max_length:
        return text
    kept = text[:max_length]
    whole_items, _, _ = kept.rpartition(",")
    return f"{whole_items or kept},..."
