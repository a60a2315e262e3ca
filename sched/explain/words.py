"""How explanations name jobs and amounts."""

from collections.abc import Iterable, Iterator
from itertools import islice

from batchyard.conf.values import hostlist
from batchyard.conf.values.ranges import format_ranges
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job

# The labels of lines.
BECAUSE, HELD_BY, BEHIND, NODES, START = "because", "held by", "behind", "nodes", "start"
NEVER = Line(START, "never, unless the job or the cluster is changed")

_LISTED = 4
_LONGEST = 60  # characters of a list of tasks or nodes


def id_of(job: Job) -> str:
    if job.pending_tasks:
        return f"{job.array_id}_[{_cut(format_ranges(job.pending_tasks))}]"
    return str(job.id) if job.task_id is None else f"{job.array_id}_{job.task_id}"


def hosts(names: Iterable[str]) -> str:
    return _cut(hostlist.compress(names))


def few(lines: Iterable[Line]) -> Iterator[Line]:
    """The first few, of which no more are made than are shown."""
    for number, line in enumerate(islice(lines, _LISTED + 1)):
        yield line if number < _LISTED else Line(line.label, "and more")


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST].rpartition(',')[0] or text[:_LONGEST]},..."
