"""The cluster's future: when each running job ends at the latest, and what is reserved for the first waiting jobs.

The backfill reservations here are the scheduler's own (see scheduler/backfill.py). They have nothing to do with the
advance reservations that administrators make, and they are not stored.

Invariant: a reservation that is on the timeline is safe. If every running job ends by its time, and every reservation
ahead of it in the queue is honoured, its resources are free at its start. Whatever could break that drops it.
"""

from bisect import bisect_left, insort
from copy import copy
from dataclasses import dataclass, field, replace
from math import inf

from batchyard.sched.model.bitmaps import NodeBitmap, union
from batchyard.sched.model.resources import Resources
from batchyard.sched.state.pending_queue import JobClass, SortKey
from batchyard.sched.state.sched_class import FreedNodeLog

FOREVER = 365 * 86400  # how long a job without a time limit is taken to run
LICENSES = ""  # among the names of nodes, this stands for the cluster's licenses
FIRST_IN_QUEUE = SortKey(-(1 << 62), 0, 0)  # comes before every job


@dataclass(slots=True, eq=False)
class BackfillReservation:
    """The very resources that a waiting job is to have, and when. No job behind it in the queue may be in its way."""

    job: int
    sort_key: SortKey
    job_class: JobClass
    start: float
    end: float
    nodes: NodeBitmap
    by_node: dict[str, Resources]  # by the name of the node, or LICENSES
    changes_when_made: int  # `Timeline.changes`
    blocked: NodeBitmap = 0  # under --exclusive=topo, all the nodes of its leaf switches or base blocks
    blocked_names: frozenset[str] = frozenset()  # the same nodes
    nominated: bool = False  # it is a preemptor's nomination, which holds from now on and against every job
    # A cache. For a number of CPUs and of GPUs, the nodes on which this reservation alone leaves fewer.
    exhausted_nodes: dict[tuple[int, int], int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """All that it uses or blocks."""
        return [*self.by_node, *self.blocked_names]

    def uses_any(self, names: list[str]) -> bool:
        return not (self.by_node.keys().isdisjoint(names) and self.blocked_names.isdisjoint(names))


@dataclass(slots=True)
class BackfillProgress:
    """What one backfill pass leaves for the next."""

    passes: int = 0  # how many there have been
    last_pass_time: float = 0
    pass_due: bool = False
    paused: bool = False  # the last pass stopped early
    gained_room: NodeBitmap = 0  # the nodes that have gained room since the last pass
    renewal_time: float = inf  # when all reservations are made afresh, unless a pass comes first
    renewing: bool = False  # the paused pass is one that makes them all afresh
    unreserved_jobs: set[int] = field(default_factory=set)  # starving jobs that were found to need no reservation
    unreserved_since: float = 0  # when that set was last emptied


class Timeline:
    def __init__(self) -> None:
        self.end_of: dict[int, float] = {}  # by job id: the latest end of each job that holds nodes
        self.ends: list[tuple[float, int]] = []  # the same as pairs of end and job id, in order
        self.changes = 0  # how often those have changed
        self.reservations: dict[int, BackfillReservation] = {}  # by job id
        self.nominations: dict[int, BackfillReservation] = {}  # by job id, for the preemptors that await their victims
        self.backfill = BackfillProgress()
        self.freed_log = FreedNodeLog()

    def scratch_copy(self) -> "Timeline":
        """A copy on which reservations can be made and dropped without a trace."""
        scratch = copy(self)
        scratch.reservations = dict(self.reservations)
        scratch.backfill = replace(self.backfill, unreserved_jobs=set(self.backfill.unreserved_jobs))
        return scratch

    @property
    def nominated_nodes(self) -> NodeBitmap:
        return union(nomination.nodes for nomination in self.nominations.values())

    def set_end(self, job_id: int, end: float, names: list[str]) -> None:
        """Records when a job gives back the nodes with these names. An end of 0 says that it has done so."""
        old_end = self.end_of.pop(job_id, 0)
        if old_end:
            del self.ends[bisect_left(self.ends, (old_end, job_id))]
        if end:
            self.end_of[job_id] = end
            insort(self.ends, (end, job_id))
        self.changes += 1
        if not (old_end and self.reservations):
            return
        if end:  # nothing is freed yet, but there may be more room beside the reservations
            self.backfill.pass_due = True
            self.backfill.gained_room |= union(reservation.nodes for reservation in self.reservations.values())
        for reservation in list(self.reservations.values()):
            is_in_its_way = end > reservation.start
            was_awaited = old_end == reservation.start
            if (is_in_its_way or was_awaited) and reservation.uses_any(names):
                self.drop_reservation(reservation.job)
                self.backfill.pass_due = True

    def note_freed(self, nodes: NodeBitmap) -> None:
        self.backfill.gained_room |= nodes
        self.freed_log.append(nodes)

    def drop_reservation(self, job_id: int) -> None:
        if reservation := self.reservations.pop(job_id, None):
            self.backfill.gained_room |= reservation.nodes | reservation.blocked

    def drop_all_reservations(self) -> None:
        for job_id in list(self.reservations):
            self.drop_reservation(job_id)

    def drop_reservations_behind(self, sort_key: SortKey, names: list[str], start: float, end: float) -> None:
        """A job with this sort key takes these nodes for this time. Drops later jobs' reservations in its way."""
        for reservation in list(self.reservations.values()):
            overlaps = reservation.start < end and start < reservation.end
            if overlaps and reservation.sort_key > sort_key and reservation.uses_any(names):
                self.drop_reservation(reservation.job)

    def nominate(self, nomination: BackfillReservation) -> int:
        """Adds or replaces a job's nomination. Returns the old one's nodes, if that was for other resources."""
        old = self.nominations.get(nomination.job)
        nomination.nominated = True
        self.nominations[nomination.job] = nomination
        if old and old.by_node == nomination.by_node and old.end == nomination.end:
            return 0
        self.drop_reservation(nomination.job)
        self.drop_reservations_behind(FIRST_IN_QUEUE, nomination.names, 0, nomination.end)
        return old.nodes if old and old.by_node != nomination.by_node else 0
