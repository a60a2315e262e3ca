"""The other queued jobs, and what the scheduler's two passes would leave to one that stands among them."""

from copy import copy
from functools import cached_property
from heapq import nsmallest
from itertools import takewhile
from typing import NamedTuple

from batchyard.sched.lifecycle import array_throttle
from batchyard.sched.model.job import Job
from batchyard.sched.policy.limits import limits
from batchyard.sched.scheduler import backfill, planning
from batchyard.sched.scheduler.outlook import Outlook
from batchyard.sched.scheduler.planner import Planner
from batchyard.sched.scheduler.rehearsal import Place
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Lane, Rank
from batchyard.sched.state.shape import Shape
from batchyard.sched.state.slicing import Work, batches
from batchyard.sched.state.timeline import Plan

TIME_TO_PASTE = 60  # seconds for which a gap before a planned start must stay long enough
_PLAN_WORK = 20_000  # plans that are made, times the cluster's nodes
_LEAST_PLANS, _MOST_PLANS = 4, 40
_WIDEST = 1000  # nodes of a job that is planned here
_TRIAL_WORK = 20_000  # nodes that are offered, over all trials
_OFFERED = 64  # nodes in one trial, beyond those that it needs


class Budget:
    """What one explanation may cost, so that no size of cluster or queue lets it stall the controller."""

    def __init__(self, cluster: ClusterState) -> None:
        self.plans = max(_LEAST_PLANS, min(_MOST_PLANS, _PLAN_WORK // max(1, len(cluster.node_table.nodes))))
        self.nodes = _TRIAL_WORK

    @property
    def spent(self) -> bool:
        return self.nodes < 0


class Ahead(NamedTuple):
    """The jobs that come before one for its nodes."""

    jobs: int
    first: list[Place]
    plans: list[Plan]  # of those first jobs


def ahead_of(cluster: ClusterState, place: Place) -> Work[Ahead]:
    rank, nodes, most = place.rank, place.lane.shape.nodes, Budget(cluster).plans
    near = (each for each in cluster.queue.territories.values() if each.nodes & nodes)
    lanes = [lane for each in near for _, _, lane in takewhile(lambda turn: turn[0] < rank, each.turns)]
    jobs, first = set[int](), dict[int, Place]()
    for lane in lanes:
        for members in batches(lane.members.values(), 1000):
            ranks = [other for other in members if other < rank and other[-1] != rank[-1]]
            jobs.update(other[-1] for other in ranks)
            for other in nsmallest(most, ranks):
                if other[-1] not in first or other < first[other[-1]].rank:
                    first[other[-1]] = Place(other, lane)
            first = dict(nsmallest(most, first.items(), key=lambda item: item[1].rank))
            yield
    plans: list[Plan] = []
    for job, earlier in first.items():
        if job in earlier.lane.members:
            plans += filter(None, [_plan(cluster, cluster.jobs[job], earlier, _current(cluster, plans))])
            yield
    return Ahead(len(jobs), list(first.values()), plans)


def forecast(cluster: ClusterState, job: Job, place: Place, ahead: Ahead, earliest: float) -> tuple[Plan | None, bool]:
    """Its start if every job uses all its time, and whether some of the jobs were too much to plan."""
    before = _current(cluster, ahead.plans)
    rough = ahead.jobs > len(before) or any(cluster.jobs[plan.job].pending_tasks for plan in before)
    plan = _plan(cluster, job, place, before, earliest)
    return plan, rough if plan else _is_wide(cluster, place)


def _current(cluster: ClusterState, plans: list[Plan]) -> list[Plan]:
    """Without those of the jobs that have left the queue since."""
    return [plan for plan in plans if plan.job in cluster.queue.places]


def _plan(cluster: ClusterState, job: Job, place: Place, before: list[Plan], earliest: float = 0) -> Plan | None:
    """The one that backfill keeps, if it keeps one."""
    kept = cluster.timeline.nominated.get(job.id) or cluster.timeline.plans.get(job.id)
    if kept and kept.lane is place.lane and kept.start >= earliest:
        return kept
    return None if _is_wide(cluster, place) else planning.plan(cluster, job, *place, before, earliest)


def _is_wide(cluster: ClusterState, place: Place) -> bool:
    return cluster.limits.least(place.lane.shape)["node"] > _WIDEST


class Rivals:
    """`without` is a job that leaves its place, because it is changed."""

    def __init__(self, cluster: ClusterState, budget: Budget, without: int = 0) -> None:
        self._cluster, self._budget = cluster, budget
        timeline = copy(cluster.timeline)
        timeline.plans, timeline.unplanned = dict(timeline.plans), set(timeline.unplanned)
        self._planner = Planner(cluster, timeline)
        self._left = min((lane.members[without] for lane in cluster.queue.places.get(without, ())), default=None)
        turns = [Place(rank, lane) for rank, _, lane in backfill.in_turn(cluster)]
        for lane in (lane for rank, lane in list(turns) if rank[-1] == without):
            turns += [Place(rank, lane) for rank in lane.first(2)[1:]]
        self._turns = sorted((each for each in turns if each.rank[-1] != without), key=lambda each: each.rank)
        self._seen = 0

    def let_start(self, job: Job, place: Place) -> Work[bool]:
        """Where in doubt, it says no."""
        cluster, (rank, lane) = self._cluster, place
        if array_throttle.check(cluster, job) or (
            cluster.limits.active and limits.find_violation(cluster, job, lane.shape)
        ):
            return False
        before = [each.lane for each in takewhile(lambda each: each.rank < rank, self._turns)]
        if not before or lane.shape.plain or not cluster.settings.backfill:
            open_nodes = -1
            for territory in {each.territory for each in before}:
                open_nodes &= ~territory.nodes
            if (verdict := self._try(job, lane, open_nodes, [])) is not None:
                return verdict
        if not (before and cluster.settings.backfill):
            return False
        if sum(each.shape.nodes == lane.shape.nodes for each in before) >= cluster.settings.backfill_tries:
            return False
        nodes = ~backfill.barred_nodes(backfill.untried(cluster), rank)
        if self._try(job, lane, nodes, []) is None:  # plans cost more than a try
            return False
        if not (yield from self._plan_up_to(rank)):
            return False
        return bool(self._try(job, lane, nodes, [plan for plan in self._planner.plans if plan.rank < rank]))

    def _try(self, job: Job, lane: Lane, nodes: int, plans: list[Plan]) -> bool | None:
        """None if there is no room, and False if a limit forbids it."""
        plans = _current(self._cluster, plans)
        cluster, shape = self._cluster, lane.shape
        outlook = Outlook(cluster, job, shape, cluster.now, cluster.now + lane.key.duration + TIME_TO_PASTE, plans)
        if not (grant := outlook.grant(self._offer(shape, nodes & outlook.access.nodes))):
            return None
        return not (cluster.limits.active and limits.find_violation(cluster, job, shape, grant, outlook.plans))

    def _offer(self, shape: Shape, nodes: int) -> int:
        """Of many nodes that might have room, only the emptiest."""
        nodes &= shape.nodes & self._cluster.node_table.with_at_least(shape.least_cpus, shape.least_gpus)
        most = _OFFERED + 2 * max(shape.demand.min_nodes, shape.demand.tasks)
        if nodes.bit_count() > most:
            nodes &= shape.required | next(each for each in self._emptiest if (each & nodes).bit_count() >= most)
        self._budget.nodes -= nodes.bit_count()
        return nodes

    @cached_property
    def _emptiest(self) -> list[int]:
        """Ever larger sets of nodes."""
        nodes = sorted(self._cluster.node_table.by_index, key=lambda node: (-node.pool.free.memory, -node.idle_cpus))
        sets = [0]
        for first in range(0, len(nodes), _OFFERED):
            sets.append(sets[-1] | sum(node.bit for node in nodes[first : first + _OFFERED]))
        return sets

    def _plan_up_to(self, limit: Rank) -> Work[bool]:
        """As backfill does. It fails if that costs too much, or if one of these jobs would start first."""
        cluster, planner = self._cluster, self._planner
        while self._seen < len(self._turns) and self._turns[self._seen].rank < limit:
            rank, lane = self._turns[self._seen]
            if rank[-1] not in lane.members:
                self._seen += 1
                continue
            job = cluster.jobs[rank[-1]]
            overtakes = self._left and self._left < rank
            if self._budget.spent or (overtakes and self._try(job, lane, -1, planner.plans) is not None):
                return False
            if planner.is_among_first(lane) or (planner.is_overdue(job) and job.id not in cluster.timeline.unplanned):
                if job.id not in cluster.timeline.plans:
                    if not self._budget.plans or _is_wide(cluster, Place(rank, lane)):
                        return False
                    self._budget.plans -= 1
                planner.add(rank, lane)
            if planner.behind:
                planner.plans = _current(cluster, planner.plans)
                planner.plan_next()
            self._seen += 1
            if overtakes or job.id in planner.entitled:
                yield
        return True
