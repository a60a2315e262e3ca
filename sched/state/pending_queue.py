"""The jobs that could start but for what is free, grouped so that a pass looks at few of them.

A job_class holds jobs that are alike in all that scheduling asks about, so one failed try skips them all. A node_set holds
the job_classes that could use the same nodes, in order. A job_class that waits for something other than room is parked.
"""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from batchyard.sched.state.sched_class import SchedClass

NODES_CHANGED = "nodes"
NEXT_PASS = "next pass"  # the cause of a wait that only lets this pass look beyond the job_class


class SortKey(NamedTuple):
    """A job's position in the queue. The lowest key comes first."""

    minus_precedence: int
    minus_priority: int
    job_id: int


class Blocked(NamedTuple):
    reason: str
    wake_on: Hashable  # `Queue.unblock` of this ends it


class JobClassKey(NamedTuple):
    sched_class: SchedClass
    duration: float  # the longest that it may hold its nodes
    min_duration: float  # less, with --time-min
    owner: tuple[object, ...]  # all else that policies tell jobs apart by


class JobClass:
    __slots__ = ("_heap", "key", "members", "head", "serial", "sched_class", "node_set", "tried_in", "blocked")  # noqa: RUF023

    def __init__(self, key: JobClassKey, serial: int, node_set: "NodeSetQueue") -> None:
        self.key, self.sched_class, self.serial, self.node_set = key, key.sched_class, serial, node_set
        self.members: dict[int, SortKey] = {}
        self.head: SortKey | None = None  # of its first job, while it stands in its node_set
        self.blocked: Blocked | None = None
        self.tried_in = -1  # the last backfill pass that found no room for it
        self._heap: list[SortKey] = []

    def add(self, rank: SortKey) -> None:
        self.members[rank.job_id] = rank
        heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self.members) + 8:
            self._heap = sorted(self.members.values())
        if self.head and rank < self.head:
            self.tried_in = -1

    @property
    def best(self) -> SortKey:
        """Of its first job, also while it is parked."""
        return self._heap[0]

    def first(self, count: int) -> list[SortKey]:
        return heapq.nsmallest(count, self.members.values())

    def refile(self) -> None:
        while self._heap and self.members.get(self._heap[0][-1]) is not self._heap[0]:
            heapq.heappop(self._heap)
        rank, turns = self._heap[0] if self._heap and not self.blocked else None, self.node_set.heads
        if rank != self.head:
            if self.head:
                del turns[bisect_left(turns, (self.head, self.serial))]
            if rank:
                insort(turns, (rank, self.serial, self))
            self.head = rank


Turn = tuple[SortKey, int, JobClass]


class NodeSetQueue:
    def __init__(self, nodes: int) -> None:
        self.nodes, self.size = nodes, 0
        self.heads: list[Turn] = []  # in order


class PendingQueue:
    def __init__(self) -> None:
        self.changed = False  # in a way that the last pass in order has not seen
        self.edits = 0  # how often a job has come or gone, or a job_class was unparked
        self.arrivals = 0  # how often a job has come, or a job_class was unparked
        self.classes_of: dict[int, list[JobClass]] = {}
        self.node_sets: dict[int, NodeSetQueue] = {}
        self.pass_reasons: dict[int, str] = {}  # the reasons that the last pass gave; every other job waits its turn
        self.job_classes: dict[JobClassKey, JobClass] = {}
        self._parked: dict[Hashable, set[JobClass]] = {}
        self._serials = itertools.count()

    def place(self, job: int, entries: list[tuple[SortKey, JobClassKey]]) -> None:
        if [(job_class.members[job], job_class.key) for job_class in self.classes_of.get(job, ())] == entries:
            return
        self.remove(job)
        self.changed, self.edits = True, self.edits + 1
        self.arrivals += 1
        job_classes = self.classes_of[job] = [self.job_classes.get(key) or self._new_lane(key) for _, key in entries]
        for job_class, (rank, _) in zip(job_classes, entries, strict=True):
            job_class.add(rank)
            job_class.refile()

    def remove(self, job: int) -> None:
        for job_class in self.classes_of.pop(job, ()):
            self.changed, self.edits = True, self.edits + 1
            del job_class.members[job]
            job_class.refile()
            if not job_class.members:
                self._drop(job_class)

    def reason(self, job: int) -> str:
        waits = [job_class.blocked for job_class in self.classes_of[job]]
        return waits[0].reason if waits[0] and all(waits) else self.pass_reasons.get(job, "Priority")

    def block(self, job_class: JobClass, wait: Blocked) -> None:
        job_class.blocked = wait
        self._parked.setdefault(wait.wake_on, set()).add(job_class)
        job_class.refile()

    def unblock(self, causes: Iterable[Hashable] | None = None) -> None:
        """None stands for all."""
        for cause in list(self._parked) if causes is None else causes:
            for job_class in self._parked.pop(cause, ()):
                job_class.blocked, job_class.tried_in, self.changed = None, -1, True
                self.edits += 1
                self.arrivals += 1
                job_class.refile()

    def _new_lane(self, key: JobClassKey) -> JobClass:
        nodes = key.sched_class.nodes
        node_set = self.node_sets.get(nodes) or self.node_sets.setdefault(nodes, NodeSetQueue(nodes))
        node_set.size += 1
        return self.job_classes.setdefault(key, JobClass(key, next(self._serials), node_set))

    def _drop(self, job_class: JobClass) -> None:
        del self.job_classes[job_class.key]
        if job_class.blocked:
            self._parked[job_class.blocked.wake_on].remove(job_class)
            if not self._parked[job_class.blocked.wake_on]:
                del self._parked[job_class.blocked.wake_on]
        job_class.node_set.size -= 1
        if not job_class.node_set.size:
            del self.node_sets[job_class.sched_class.nodes]
