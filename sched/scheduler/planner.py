"""Decides which waiting jobs get a plan, as a backfill pass goes down the queue.

In each node_set the first `bf_plan_depth` jobs get one. So does any later job that has been eligible for MIN_PLAN_AGE,
unless `bf_plan_depth` jobs before it are planned to start no later than it could. A job without a plan therefore moves
up the queue by the time at which it could have started, and so later jobs cannot pass it without bound.

Plans cost far more than a try at a start. So they are made only when a later job might start, and kept on the timeline
until something cuts across them. The finding that a job needs no plan is kept too.
"""

from bisect import insort
from collections import Counter, defaultdict
from math import inf
from typing import NamedTuple

from batchyard.sched.model.job import Job
from batchyard.sched.policy.associations import may_reserve
from batchyard.sched.scheduler import earliest_start
from batchyard.sched.scheduler.availability import is_same_for_all_users
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, NodeSetQueue, SortKey
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import BackfillReservation, Timeline

MIN_PLAN_AGE = 900  # seconds


class _Entry(NamedTuple):
    rank: SortKey
    job_class: JobClass
    first: bool  # it is entitled for its place alone


class BackfillPlanner:
    """It keeps what it finds on the given timeline."""

    def __init__(self, cluster: ClusterState, timeline: Timeline) -> None:
        self.plans: list[BackfillReservation] = []  # of the jobs that `plan_next` has come to
        self.entitled: set[int] = set()  # the jobs that have a plan, or may yet get one
        self.deep: set[NodeSetQueue] = set()  # those whose first jobs have all been added
        self.behind = False  # `plan_next` has yet to come to some job
        self.rewound = False  # a job came late, so `plan_next` has started over
        self._cluster, self._timeline = cluster, timeline
        self._depth = cluster.settings.backfill_depth
        self._first: Counter[NodeSetQueue] = Counter()  # how many jobs of each are entitled for their place alone
        self._waiting: list[_Entry] = []  # in order
        self._done = 0  # how many of them `plan_next` has come to
        self._starts: dict[NodeSetQueue, list[float]] = defaultdict(list)  # of the plans, in order
        self._too_long: dict[SchedClass, float] = {}  # the shortest duration for which no plan was found

    def is_among_first(self, job_class: JobClass) -> bool:
        return job_class.node_set not in self.deep

    def is_overdue(self, job: Job) -> bool:
        return job.eligible_time + MIN_PLAN_AGE <= self._cluster.now

    def add(self, rank: SortKey, job_class: JobClass) -> None:
        """For a job that cannot start now. The first must come in order, but one that is overdue may come late."""
        cluster = self._cluster
        job = cluster.jobs[rank.job_id]
        drawn_in = job_class.sched_class.reservation and not job.spec.reservation  # by MAGNETIC, so its plan is outside
        if drawn_in or job.nomination or job.id in self.entitled or not may_reserve(cluster, job):
            return
        first = self.is_among_first(job_class)
        if first:
            self._first[job_class.node_set] += 1
            if self._first[job_class.node_set] == self._depth:
                self.deep.add(job_class.node_set)
            self._timeline.unplanned.discard(job.id)
        if self._done and rank < self._waiting[self._done - 1].rank:  # the plans behind it may have to move
            self._rewind()
        insort(self._waiting, _Entry(rank, job_class, first), key=lambda entry: entry.rank)
        self.entitled.add(job.id)
        self.behind = True

    def _rewind(self) -> None:
        self.plans, self._done = [], 0
        self.rewound = True
        self._starts.clear()
        self._too_long.clear()

    def plan_next(self) -> bool:
        """Comes to the next job that was added. Says whether it has found out something that the timeline keeps."""
        rank, job_class, first = self._waiting[self._done]
        self._done += 1
        self.behind = self._done < len(self._waiting)
        timeline, job_id = self._timeline, rank.job_id
        plan = timeline.reservations.get(job_id)
        waits = job_id in job_class.members and not job_class.blocked
        searches = not plan and waits and job_id not in timeline.unplanned
        if searches:
            plan = self._search(rank, job_class, first)
        if plan:
            self.plans.append(plan)
            insort(self._starts[job_class.node_set], plan.start)
        return searches and (plan is not None or job_id in timeline.unplanned)

    def _horizon(self, node_set: NodeSetQueue) -> float:
        starts = self._starts[node_set]
        return starts[self._depth - 1] if len(starts) >= self._depth else inf

    def _search(self, rank: SortKey, job_class: JobClass, first: bool) -> BackfillReservation | None:
        cluster, timeline = self._cluster, self._timeline
        job, sched_class = cluster.jobs[rank.job_id], job_class.sched_class
        plan = None
        if not is_same_for_all_users(cluster, sched_class) or job_class.key.duration < self._too_long.get(
            sched_class, inf
        ):
            horizon = inf if first else self._horizon(job_class.node_set)
            plan = earliest_start.plan(cluster, job, rank, job_class, self.plans, until=horizon)
        if plan:
            timeline.drop_behind(rank, list(plan.by_node), plan.start, plan.end)
            timeline.reservations[job.id] = plan
        elif not first:
            self._too_long[sched_class] = min(job_class.key.duration, self._too_long.get(sched_class, inf))
            timeline.unplanned.add(job.id)
        return plan
