"""The other queued jobs, and what the scheduler's two passes would leave to one that stands among them."""

from copy import copy
from functools import cached_property
from heapq import nsmallest
from itertools import takewhile
from typing import NamedTuple

from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.job import Job
from batchyard.sched.policy import limits
from batchyard.sched.policy.limits import min_counted_tres
from batchyard.sched.scheduler import backfill, earliest_start
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.planner import BackfillPlanner
from batchyard.sched.scheduler.rehearsal import Place
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, SortKey
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.slicing import Work, batches
from batchyard.sched.state.timeline import BackfillReservation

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
    plans: list[BackfillReservation]  # of those first jobs


def ahead_of(cluster: ClusterState, place: Place) -> Work[Ahead]:
    rank, nodes, most = place.rank, place.job_class.sched_class.nodes, Budget(cluster).plans
    near = (each for each in cluster.queue.node_sets.values() if each.nodes & nodes)
    lanes = [job_class for each in near for _, _, job_class in takewhile(lambda turn: turn[0] < rank, each.heads)]
    jobs, first = set[int](), dict[int, Place]()
    for job_class in lanes:
        for members in batches(job_class.members.values(), 1000):
            ranks = [other for other in members if other < rank and other[-1] != rank.job_id]
            jobs.update(other[-1] for other in ranks)
            for other in nsmallest(most, ranks):
                if other[-1] not in first or other < first[other[-1]].rank:
                    first[other[-1]] = Place(other, job_class)
            first = dict(nsmallest(most, first.items(), key=lambda item: item[1].rank))
            yield
    plans: list[BackfillReservation] = []
    for job, earlier in first.items():
        if job in earlier.job_class.members:
            plans += filter(None, [_plan(cluster, cluster.jobs[job], earlier, _current(cluster, plans))])
            yield
    return Ahead(len(jobs), list(first.values()), plans)


def forecast(
    cluster: ClusterState, job: Job, place: Place, ahead: Ahead, earliest: float
) -> tuple[BackfillReservation | None, bool]:
    """Its start if every job uses all its time, and whether some of the jobs were too much to plan."""
    before = _current(cluster, ahead.plans)
    rough = ahead.jobs > len(before) or any(cluster.jobs[plan.job].pending_tasks for plan in before)
    plan = _plan(cluster, job, place, before, earliest)
    return plan, rough if plan else _is_wide(cluster, place)


def _current(cluster: ClusterState, plans: list[BackfillReservation]) -> list[BackfillReservation]:
    """Without those of the jobs that have left the queue since."""
    return [plan for plan in plans if plan.job in cluster.queue.classes_of]


def _plan(
    cluster: ClusterState, job: Job, place: Place, before: list[BackfillReservation], earliest: float = 0
) -> BackfillReservation | None:
    """The one that backfill keeps, if it keeps one."""
    kept = cluster.timeline.nominations.get(job.id) or cluster.timeline.reservations.get(job.id)
    if kept and kept.job_class is place.job_class and kept.start >= earliest:
        return kept
    return None if _is_wide(cluster, place) else earliest_start.plan(cluster, job, *place, before, earliest)


def _is_wide(cluster: ClusterState, place: Place) -> bool:
    return min_counted_tres(cluster, place.job_class.sched_class)["node"] > _WIDEST


class Rivals:
    """`without` is a job that leaves its place, because it is changed."""

    def __init__(self, cluster: ClusterState, budget: Budget, without: int = 0) -> None:
        self._cluster, self._budget = cluster, budget
        timeline = copy(cluster.timeline)
        timeline.reservations, timeline.unplanned = dict(timeline.reservations), set(timeline.unplanned)
        self._planner = BackfillPlanner(cluster, timeline)
        self._left = min(
            (job_class.members[without] for job_class in cluster.queue.classes_of.get(without, ())), default=None
        )
        turns = [Place(rank, job_class) for rank, _, job_class in backfill.in_turn(cluster)]
        for job_class in (job_class for rank, job_class in list(turns) if rank.job_id == without):
            turns += [Place(rank, job_class) for rank in job_class.first(2)[1:]]
        self._turns = sorted((each for each in turns if each.rank.job_id != without), key=lambda each: each.rank)
        self._seen = 0

    def let_start(self, job: Job, place: Place) -> Work[bool]:
        """Where in doubt, it says no."""
        cluster, (rank, job_class) = self._cluster, place
        if arrays.check_throttle(cluster, job) or (
            cluster.limits.active and limits.find_violation(cluster, job, job_class.sched_class)
        ):
            return False
        before = [each.job_class for each in takewhile(lambda each: each.rank < rank, self._turns)]
        if not before or job_class.sched_class.needs_no_licenses or not cluster.settings.backfill:
            open_nodes = -1
            for node_set in {each.node_set for each in before}:
                open_nodes &= ~node_set.nodes
            if (verdict := self._try(job, job_class, open_nodes, [])) is not None:
                return verdict
        if not (before and cluster.settings.backfill):
            return False
        if (
            sum(each.sched_class.nodes == job_class.sched_class.nodes for each in before)
            >= cluster.settings.backfill_tries
        ):
            return False
        nodes = ~backfill.barred_nodes(backfill.untried(cluster), rank)
        if self._try(job, job_class, nodes, []) is None:  # plans cost more than a try
            return False
        if not (yield from self._plan_up_to(rank)):
            return False
        return bool(self._try(job, job_class, nodes, [plan for plan in self._planner.plans if plan.sort_key < rank]))

    def _try(self, job: Job, job_class: JobClass, nodes: int, plans: list[BackfillReservation]) -> bool | None:
        """None if there is no room, and False if a limit forbids it."""
        plans = _current(self._cluster, plans)
        cluster, sched_class = self._cluster, job_class.sched_class
        outlook = AvailabilityWindow(
            cluster, job, sched_class, cluster.now, cluster.now + job_class.key.duration + TIME_TO_PASTE, plans
        )
        if not (grant := outlook.grant(self._offer(sched_class, nodes & outlook.access.nodes))):
            return None
        return not (cluster.limits.active and limits.find_violation(cluster, job, sched_class, grant, outlook.plans))

    def _offer(self, sched_class: SchedClass, nodes: int) -> int:
        """Of many nodes that might have room, only the emptiest."""
        nodes &= sched_class.nodes & self._cluster.node_table.with_at_least(sched_class.min_cpus, sched_class.min_gpus)
        most = _OFFERED + 2 * max(sched_class.resolved.min_nodes, sched_class.resolved.tasks)
        if nodes.bit_count() > most:
            nodes &= sched_class.required | next(each for each in self._emptiest if (each & nodes).bit_count() >= most)
        self._budget.nodes -= nodes.bit_count()
        return nodes

    @cached_property
    def _emptiest(self) -> list[int]:
        """Ever larger sets of nodes."""
        nodes = sorted(
            self._cluster.node_table.by_index, key=lambda node: (-node.resources.free.memory, -node.idle_cpus)
        )
        sets = [0]
        for first in range(0, len(nodes), _OFFERED):
            sets.append(sets[-1] | sum(node.bit for node in nodes[first : first + _OFFERED]))
        return sets

    def _plan_up_to(self, limit: SortKey) -> Work[bool]:
        """As backfill does. It fails if that costs too much, or if one of these jobs would start first."""
        cluster, planner = self._cluster, self._planner
        while self._seen < len(self._turns) and self._turns[self._seen].rank < limit:
            rank, job_class = self._turns[self._seen]
            if rank.job_id not in job_class.members:
                self._seen += 1
                continue
            job = cluster.jobs[rank.job_id]
            overtakes = self._left and self._left < rank
            if self._budget.spent or (overtakes and self._try(job, job_class, -1, planner.plans) is not None):
                return False
            if planner.is_among_first(job_class) or (
                planner.is_overdue(job) and job.id not in cluster.timeline.unplanned
            ):
                if job.id not in cluster.timeline.reservations:
                    if not self._budget.plans or _is_wide(cluster, Place(rank, job_class)):
                        return False
                    self._budget.plans -= 1
                planner.add(rank, job_class)
            if planner.behind:
                planner.plans = _current(cluster, planner.plans)
                planner.plan_next()
            self._seen += 1
            if overtakes or job.id in planner.entitled:
                yield
        return True
