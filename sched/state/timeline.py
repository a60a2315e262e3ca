"""The cluster's future: when the running jobs end at the latest, and what is planned for the first that wait."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from functools import reduce
from math import inf
from operator import or_

from batchyard.sched.model.resources import Resources
from batchyard.sched.state.pending_queue import JobClass, SortKey
from batchyard.sched.state.registration_wait import RegistrationWait
from batchyard.sched.state.sched_class import SchedClass

FOREVER = 365 * 86400  # how long a job without a time limit is taken to run
LICENSES = ""  # stands for the whole cluster among the names of nodes
FIRST_IN_QUEUE = SortKey(-(1 << 62), 0, 0)  # comes before every job
_FREED_KEPT = 64  # a sched_class that has not looked for longer starts afresh


@dataclass(slots=True, eq=False)
class BackfillReservation:
    """The very resources that a waiting job is to have. No job of a later rank may be in its way."""

    job: int
    sort_key: SortKey
    job_class: JobClass
    start: float
    end: float
    nodes: int
    by_node: dict[str, Resources]
    made_at: int  # in changes
    nominated: bool = False  # it is a preemptor's: then it holds from now on, and against every job
    filled: dict[tuple[int, int], int] = field(default_factory=dict)  # nodes where it leaves less, by CPUs and GPUs


class Timeline:
    def __init__(self) -> None:
        self.ends: list[tuple[float, int]] = []  # in order, each with its job
        self.end_of: dict[int, float] = {}
        self.reservations: dict[int, BackfillReservation] = {}
        self.nominations: dict[int, BackfillReservation] = {}
        self.unplanned: set[int] = set()  # the jobs that were found to need no plan
        self.unplanned_time = 0.0  # when that set was last emptied
        self.renewal = inf  # when all plans are made afresh, unless a pass comes first
        self.paused = False  # the last backfill pass has stopped early, and the next continues it
        self.renewing = False  # that pass makes all plans afresh
        self.changes = 0  # how often the running jobs have changed
        self.fresh = 0  # nodes that have gained room since the last backfill pass
        self.passes, self.last_pass, self.pass_due = 0, 0.0, False
        self.recovery = RegistrationWait()
        self._freed: list[int] = []  # sets of nodes, the latest last
        self._forgotten = 0

    def set_end(self, job: int, end: float, names: list[str]) -> None:
        """An end of 0 is for a job that no longer holds nodes."""
        if old := self.end_of.pop(job, 0):
            del self.ends[bisect_left(self.ends, (old, job))]
        if end:
            self.end_of[job] = end
            insort(self.ends, (end, job))
        self.changes += 1
        if old and end and self.reservations:  # nothing is freed yet, but there may be more room beside the plans
            self.pass_due = True
            for plan in self.reservations.values():
                self.fresh |= plan.nodes
        for plan in list(self.reservations.values()) if old else ():
            # It may now be in the plan's way, or no longer the job that the plan waits for.
            if (end > plan.start or old == plan.start) and _meets(plan, names):
                self.drop(plan.job)
                self.pass_due = True

    def drop(self, job: int) -> None:
        if plan := self.reservations.pop(job, None):
            self.fresh |= plan.nodes

    @property
    def nominated_nodes(self) -> int:
        return reduce(or_, (plan.nodes for plan in self.nominations.values()), 0)

    def drop_all(self) -> None:
        for job in list(self.reservations):
            self.drop(job)

    def drop_behind(self, rank: SortKey, names: list[str], start: float, end: float) -> None:
        """The plans of later jobs that a job of this rank may have cut across."""
        for plan in list(self.reservations.values()):
            if plan.sort_key > rank and plan.start < end and start < plan.end and _meets(plan, names):
                self.drop(plan.job)

    def nominate(self, plan: BackfillReservation) -> int:
        """Returns the nodes of any other resources that the job had been nominated for."""
        old = self.nominations.get(plan.job)
        plan.nominated = True
        self.nominations[plan.job] = plan
        if old and (old.by_node, old.end) == (plan.by_node, plan.end):
            return 0
        self.drop(plan.job)
        self.drop_behind(FIRST_IN_QUEUE, list(plan.by_node), 0, plan.end)
        return old.nodes if old and old.by_node != plan.by_node else 0

    def note_freed(self, nodes: int) -> None:
        self.fresh |= nodes
        self._freed.append(nodes)
        if len(self._freed) > 2 * _FREED_KEPT:
            del self._freed[:_FREED_KEPT]
            self._forgotten += _FREED_KEPT

    def catch_up(self, sched_class: SchedClass) -> None:
        """Makes the sched_class forget what it knew of the nodes that have freed something since it last looked."""
        start, sched_class.seen_freed = sched_class.seen_freed - self._forgotten, self._forgotten + len(self._freed)
        if start < 0:
            sched_class.full.clear()
        elif sched_class.full and start < len(self._freed):
            freed = 0
            for nodes in self._freed[start:]:
                freed |= nodes
            sched_class.full = {key: left for key, bits in sched_class.full.items() if (left := bits & ~freed)}


def _meets(plan: BackfillReservation, names: list[str]) -> bool:
    return not plan.by_node.keys().isdisjoint(names)
