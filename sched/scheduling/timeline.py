"""The cluster's future: when the running jobs end at the latest, and what is planned for the first that wait."""

from bisect import bisect_left, insort
from dataclasses import dataclass

from batchyard.sched.model.resources import Resources
from batchyard.sched.scheduling.queue import Lane, Rank
from batchyard.sched.scheduling.shape import Shape

FOREVER = 365 * 86400  # how long a job without a time limit is taken to run
LICENSES = ""  # stands for the whole cluster among the names of nodes
_FREED_KEPT = 64  # a shape that has not looked for longer starts afresh


@dataclass(slots=True, eq=False)
class Plan:
    """The very resources that a waiting job is to have. No job of a later rank may be in its way."""

    job: int
    rank: Rank
    lane: Lane
    start: float
    end: float
    nodes: int
    shares: dict[str, Resources]
    made_at: int  # in changes


class Timeline:
    def __init__(self) -> None:
        self.ends: list[tuple[float, int]] = []  # in order, each with its job
        self.end_of: dict[int, float] = {}
        self.plans: dict[int, Plan] = {}
        self.changes = 0  # how often the running jobs have changed
        self.fresh = 0  # nodes that have gained room since the last backfill pass
        self.passes, self.last_pass, self.pass_due = 0, 0.0, False
        self._freed: list[int] = []  # sets of nodes, the latest last
        self._forgotten = 0

    def note(self, job: int, end: float, names: list[str]) -> None:
        """An end of 0 is for a job that no longer holds nodes."""
        if old := self.end_of.pop(job, 0):
            del self.ends[bisect_left(self.ends, (old, job))]
        if end:
            self.end_of[job] = end
            insort(self.ends, (end, job))
        self.changes += 1
        for plan in list(self.plans.values()) if old else ():
            # It may now be in the plan's way, or no longer the job that the plan waits for.
            if (end > plan.start or old == plan.start) and _meets(plan, names):
                self.drop(plan.job)
                self.pass_due = True

    def drop(self, job: int) -> None:
        if plan := self.plans.pop(job, None):
            self.fresh |= plan.nodes

    def drop_behind(self, rank: Rank, names: list[str], start: float, end: float) -> None:
        """The plans of later jobs that a job of this rank may have cut across."""
        for plan in list(self.plans.values()):
            if plan.rank > rank and plan.start < end and start < plan.end and _meets(plan, names):
                self.drop(plan.job)

    def note_freed(self, nodes: int) -> None:
        self.fresh |= nodes
        self._freed.append(nodes)
        if len(self._freed) > 2 * _FREED_KEPT:
            del self._freed[:_FREED_KEPT]
            self._forgotten += _FREED_KEPT

    def catch_up(self, shape: Shape) -> None:
        """Makes the shape forget what it knew of the nodes that have freed something since it last looked."""
        start, shape.seen_freed = shape.seen_freed - self._forgotten, self._forgotten + len(self._freed)
        if start < 0:
            shape.full.clear()
        elif shape.full and start < len(self._freed):
            freed = 0
            for nodes in self._freed[start:]:
                freed |= nodes
            shape.full = {key: left for key, bits in shape.full.items() if (left := bits & ~freed)}


def _meets(plan: Plan, names: list[str]) -> bool:
    return not plan.shares.keys().isdisjoint(names)
