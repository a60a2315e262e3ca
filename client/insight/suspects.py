"""Finds the node or GPU that accounts for a group of failed tasks.

Method: a place is suspect if nearly all of the group ran on it, and that would be unlikely if the failures had fallen
on the array's tasks at random (Fisher's exact test, one-sided). So a node is not blamed for merely running most tasks.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import exp, lgamma
from typing import NamedTuple

from batchyard.client.insight.failures import GroupedFailures
from batchyard.client.watch import has_ended
from batchyard.sched.model.job import Job, JobState

_MIN_FAILURES = 3
_MIN_PART = 0.8  # of the group, that ran on the place
_MAX_CHANCE = 0.005
_MAX_CHANCE_IF_ALL_FAILED = 0.06  # for a place on which no task did anything else


class NodeOrGpu(NamedTuple):
    node: str
    gpu: int | None = None  # its index; None stands for the whole node

    def __str__(self) -> str:
        return self.node if self.gpu is None else f"GPU {self.gpu} of {self.node}"


class SuspectHardware(NamedTuple):
    place: NodeOrGpu
    group: int | None  # the index of the group that it accounts for; None is all the failures together
    failures: int  # of those, that ran there
    failures_elsewhere: int
    tasks: int  # all that ran there
    tasks_elsewhere: int


def find_suspects(jobs: Sequence[Job], groups: Sequence[GroupedFailures]) -> list[SuspectHardware]:
    """At most one for each group. If no group has one, a place may still fail its tasks in many different ways."""
    placements = _Placements(jobs)
    failed = [[failure.run.job for failure in group.failures] for group in groups]
    suspects = [placements.find_suspect(index, each) for index, each in enumerate(failed)]
    if not any(suspects):
        suspects = [placements.find_suspect(None, chain.from_iterable(failed))]
    return [suspect for suspect in suspects if suspect]


def nodes_to_exclude(jobs: Sequence[Job], suspects: Iterable[SuspectHardware]) -> set[str]:
    """None if the array has run nowhere else, since it may have nowhere else to run."""
    nodes = {suspect.place.node for suspect in suspects}
    has_other_nodes = any(node not in nodes for job in jobs for node in job.nodes)
    return nodes if has_other_nodes else set()


class _Placements:
    """Where the ended tasks of an array ran."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        ended = list(filter(_has_run_its_course, jobs))
        self._task_count = len(ended)
        self._tasks_on = _count_by_place(ended)

    def find_suspect(self, group: int | None, jobs: Iterable[Job]) -> SuspectHardware | None:
        """Of a node and its GPU that explain as much, the node is named."""
        failed = list(filter(_has_run_its_course, jobs))
        chances = {}
        for place, failures in _count_by_place(failed).items():
            if failures < max(_MIN_FAILURES, _MIN_PART * len(failed)):
                continue
            tasks = self._tasks_on[place]
            chance = _chance_of_at_least(failures, len(failed), tasks, self._task_count)
            if chance <= (_MAX_CHANCE_IF_ALL_FAILED if failures == tasks else _MAX_CHANCE):
                suspect = SuspectHardware(
                    place, group, failures, len(failed) - failures, tasks, self._task_count - tasks
                )
                chances[suspect] = chance
        return min(chances, key=chances.__getitem__, default=None)


def _has_run_its_course(job: Job) -> bool:
    """Whether its end says anything about its node."""
    return bool(job.start_time) and has_ended(job) and job.state is not JobState.CANCELLED


def _count_by_place(jobs: Iterable[Job]) -> Counter[NodeOrGpu]:
    return Counter(place for job in jobs for place in _places(job))


def _places(job: Job) -> Iterator[NodeOrGpu]:
    """A node comes before its GPUs."""
    for allocation in job.placement:
        yield NodeOrGpu(allocation.node)
        for gres in allocation.gres:
            if gres.gpus:
                yield from (NodeOrGpu(allocation.node, index) for index in gres.indexes)


def _chance_of_at_least(hits: int, failures: int, tasks_there: int, tasks: int) -> float:
    """That so many of the failures fall on the tasks of one place: the tail of the hypergeometric distribution."""
    all_ways = _log_choose(tasks, failures)
    return sum(
        exp(_log_choose(tasks_there, count) + _log_choose(tasks - tasks_there, failures - count) - all_ways)
        for count in range(hits, min(failures, tasks_there) + 1)
    )


def _log_choose(total: int, chosen: int) -> float:
    return lgamma(total + 1) - lgamma(chosen + 1) - lgamma(total - chosen + 1)
