"""The pending queue: the jobs that could start if there were room, grouped so that a pass looks at few of them.

Jobs that are alike in all that scheduling asks about form a JobClass. If the first job of a class cannot start, none of
the others can, so a pass tries only that one, the class's head. The classes that could use the same nodes form a
NodeSetQueue, which keeps their heads in order. A job has one entry for each partition and reservation that it could run
in, so it may be in several classes.

A class that waits for anything but room is blocked: it leaves its NodeSetQueue, and costs a pass nothing until
`unblock` is called with the very thing that it waits for.

Invariants: a class has at least one member. It has an entry in its NodeSetQueue exactly if it is not blocked, and that
entry has the lowest sort key among its members.
"""

import heapq
import itertools
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from msgspec import Struct

from batchyard.sched.model.bitmaps import NodeBitmap
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.state.sched_class import SchedClass

# Values of `Blocked.wake_on`. Limits, reservations and array throttles have their own.
NODES_CHANGED = "nodes"  # the set of usable nodes changes
NEXT_PASS = "next pass"  # the block only lets the current pass look beyond the class

NOT_TRIED = -1  # for `JobClass.failed_in_pass`


class SortKey(NamedTuple):
    """A job's position in the queue. The lowest key comes first."""

    minus_precedence: int  # by reservation, QOS and partition tier, which all count before the priority
    minus_priority: int
    job_id: int


class Blocked(NamedTuple):
    """Why the jobs of a class wait, where more room would not help them."""

    reason: str
    wake_on: Hashable  # `PendingQueue.unblock` of this ends the block


class JobClassKey(NamedTuple):
    sched_class: SchedClass
    duration: float  # the longest that a job may hold its nodes: its time limit and OverTimeLimit
    min_duration: float  # the same for its --time-min, if it has one
    policy_key: tuple[object, ...]  # all else that policies tell jobs apart by, such as the user, account and QOS


class JobClass:
    __slots__ = ("_heap", "blocked", "failed_in_pass", "head", "key", "members", "node_set", "sched_class", "serial")

    key: JobClassKey
    sched_class: SchedClass
    serial: int  # orders the entries of a job that has the same sort key in several classes
    node_set: "NodeSetQueue"
    members: dict[int, SortKey]  # by job id
    head: SortKey | None  # the first member; None while the class is blocked or empty
    blocked: Blocked | None
    failed_in_pass: int  # the number of the last backfill pass that found no room for the head

    def __init__(self, key: JobClassKey, serial: int, node_set: "NodeSetQueue") -> None:
        self.key = key
        self.sched_class = key.sched_class
        self.serial = serial
        self.node_set = node_set
        self.members = {}
        self.head = None
        self.blocked = None
        self.failed_in_pass = NOT_TRIED
        self._heap: list[SortKey] = []  # the members' keys, and outdated ones that are dropped when they reach the top

    def __lt__(self, other: "JobClass") -> bool:
        return self.serial < other.serial

    @property
    def first_key(self) -> SortKey:
        """The sort key of the first member, also while the class is blocked."""
        return self._heap[0]

    def first_entries(self, count: int) -> list["QueueEntry"]:
        return [QueueEntry(sort_key, self) for sort_key in heapq.nsmallest(count, self.members.values())]

    def add(self, sort_key: SortKey) -> None:
        """Adds a job, or gives a member a new key. `update_head` must follow."""
        self.members[sort_key.job_id] = sort_key
        heapq.heappush(self._heap, sort_key)
        if len(self._heap) > 2 * len(self.members) + 8:
            self._heap = sorted(self.members.values())
        if self.head and sort_key < self.head:
            self.failed_in_pass = NOT_TRIED

    def update_head(self) -> None:
        """Brings `head` and the entry in the NodeSetQueue up to date, after a change to the members or the block."""
        heap = self._heap
        while heap and self.members.get(heap[0].job_id) is not heap[0]:
            heapq.heappop(heap)
        head = heap[0] if heap and not self.blocked else None
        if head == self.head:
            return
        heads = self.node_set.heads
        if self.head:
            del heads[bisect_left(heads, QueueEntry(self.head, self))]
        if head:
            insort(heads, QueueEntry(head, self))
        self.head = head


class QueueEntry(Struct, frozen=True, order=True):
    """One job in one of its classes."""

    sort_key: SortKey
    job_class: JobClass

    @property
    def job_id(self) -> int:
        return self.sort_key.job_id

    @property
    def is_head(self) -> bool:
        """Whether the job is still the first of its class, and the class is not blocked."""
        return self.job_class.head == self.sort_key


class NodeSetQueue:
    """The classes whose jobs could use the same set of nodes."""

    def __init__(self, nodes: NodeBitmap) -> None:
        self.nodes = nodes
        self.class_count = 0  # blocked ones too
        self.heads: list[QueueEntry] = []  # of the classes that are not blocked, in order


class PendingQueue:
    def __init__(self) -> None:
        self.job_classes: dict[JobClassKey, JobClass] = {}
        self.classes_of: dict[int, list[JobClass]] = {}  # by job id, for every queued job
        self.node_sets: dict[int, NodeSetQueue] = {}  # by their nodes
        self.pass_reasons: dict[int, str] = {}  # by job id, for the jobs that held nodes in the last main pass
        self.changed = False  # in a way that the last main pass has not seen
        self.arrivals = 0  # how often a job was queued or a class was unblocked
        self.edits = 0  # how often that happened, or a job was removed
        self._blocked_classes: dict[Hashable, set[JobClass]] = {}  # by `wake_on`
        self._serials = itertools.count()

    def place(self, job_id: int, entries: list[tuple[SortKey, JobClassKey]]) -> None:
        """Queues the job with these entries, in place of any that it has."""
        if [(each.members[job_id], each.key) for each in self.classes_of.get(job_id, ())] == entries:
            return
        self.remove(job_id)
        self._count_arrival()
        job_classes = self.classes_of[job_id] = []
        for sort_key, key in entries:
            job_class = self.job_classes.get(key) or self._add_class(key)
            job_class.add(sort_key)
            job_class.update_head()
            job_classes.append(job_class)

    def remove(self, job_id: int) -> None:
        for job_class in self.classes_of.pop(job_id, ()):
            self.changed = True
            self.edits += 1
            del job_class.members[job_id]
            job_class.update_head()
            if not job_class.members:
                self._remove_class(job_class)

    def reason(self, job_id: int) -> str:
        """The pending reason of a queued job."""
        blocks = [job_class.blocked for job_class in self.classes_of[job_id]]
        if blocks[0] and all(blocks):
            return blocks[0].reason
        return self.pass_reasons.get(job_id, PendingReason.PRIORITY)

    def block(self, job_class: JobClass, blocked: Blocked) -> None:
        self._forget_block(job_class)
        job_class.blocked = blocked
        self._blocked_classes.setdefault(blocked.wake_on, set()).add(job_class)
        job_class.update_head()

    def unblock(self, causes: Iterable[Hashable] | None = None) -> None:
        """Unblocks the classes whose `wake_on` is among the causes; without causes, all."""
        for cause in list(self._blocked_classes) if causes is None else causes:
            for job_class in self._blocked_classes.pop(cause, ()):
                job_class.blocked = None
                job_class.failed_in_pass = NOT_TRIED
                job_class.update_head()
                self._count_arrival()

    def _count_arrival(self) -> None:
        self.changed = True
        self.arrivals += 1
        self.edits += 1

    def _add_class(self, key: JobClassKey) -> JobClass:
        nodes = key.sched_class.nodes
        node_set = self.node_sets.get(nodes)
        if node_set is None:
            node_set = self.node_sets[nodes] = NodeSetQueue(nodes)
        node_set.class_count += 1
        job_class = self.job_classes[key] = JobClass(key, next(self._serials), node_set)
        return job_class

    def _forget_block(self, job_class: JobClass) -> None:
        if job_class.blocked:
            blocked_alike = self._blocked_classes[job_class.blocked.wake_on]
            blocked_alike.remove(job_class)
            if not blocked_alike:
                del self._blocked_classes[job_class.blocked.wake_on]

    def _remove_class(self, job_class: JobClass) -> None:
        del self.job_classes[job_class.key]
        self._forget_block(job_class)
        job_class.node_set.class_count -= 1
        if not job_class.node_set.class_count:
            del self.node_sets[job_class.sched_class.nodes]
