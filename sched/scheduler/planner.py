"""Decides which waiting jobs get a plan, as a backfill pass goes down the queue.

In each territory the first `bf_plan_depth` jobs get one. So does any later job that has been eligible for MIN_PLAN_AGE,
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
from batchyard.sched.scheduler import planning
from batchyard.sched.scheduler.outlook import is_same_for_all_users
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Lane, Rank, Territory
from batchyard.sched.state.shape import Shape
from batchyard.sched.state.timeline import Plan, Timeline

MIN_PLAN_AGE = 900  # seconds


class _Entry(NamedTuple):
    rank: Rank
    lane: Lane
    first: bool  # it is entitled for its place alone


class Planner:
    """It keeps what it finds on the given timeline."""

    def __init__(self, cluster: ClusterState, timeline: Timeline) -> None:
        self.plans: list[Plan] = []  # of the jobs that `plan_next` has come to
        self.entitled: set[int] = set()  # the jobs that have a plan, or may yet get one
        self.deep: set[Territory] = set()  # those whose first jobs have all been added
        self.behind = False  # `plan_next` has yet to come to some job
        self.rewound = False  # a job came late, so `plan_next` has started over
        self._cluster, self._timeline = cluster, timeline
        self._depth = cluster.settings.backfill_depth
        self._first: Counter[Territory] = Counter()  # how many jobs of each are entitled for their place alone
        self._waiting: list[_Entry] = []  # in order
        self._done = 0  # how many of them `plan_next` has come to
        self._starts: dict[Territory, list[float]] = defaultdict(list)  # of the plans, in order
        self._too_long: dict[Shape, float] = {}  # the shortest duration for which no plan was found

    def is_among_first(self, lane: Lane) -> bool:
        return lane.territory not in self.deep

    def is_overdue(self, job: Job) -> bool:
        return job.eligible_time + MIN_PLAN_AGE <= self._cluster.now

    def add(self, rank: Rank, lane: Lane) -> None:
        """For a job that cannot start now. The first must come in order, but one that is overdue may come late."""
        cluster = self._cluster
        job = cluster.jobs[rank[-1]]
        drawn_in = lane.shape.reservation and not job.spec.reservation  # by MAGNETIC, so its plan is outside
        if drawn_in or job.nomination or job.id in self.entitled or not cluster.assoc_mgr.may_reserve(job):
            return
        first = self.is_among_first(lane)
        if first:
            self._first[lane.territory] += 1
            if self._first[lane.territory] == self._depth:
                self.deep.add(lane.territory)
            self._timeline.unplanned.discard(job.id)
        if self._done and rank < self._waiting[self._done - 1].rank:  # the plans behind it may have to move
            self._rewind()
        insort(self._waiting, _Entry(rank, lane, first), key=lambda entry: entry.rank)
        self.entitled.add(job.id)
        self.behind = True

    def _rewind(self) -> None:
        self.plans, self._done = [], 0
        self.rewound = True
        self._starts.clear()
        self._too_long.clear()

    def plan_next(self) -> bool:
        """Comes to the next job that was added. Says whether it has found out something that the timeline keeps."""
        rank, lane, first = self._waiting[self._done]
        self._done += 1
        self.behind = self._done < len(self._waiting)
        timeline, job_id = self._timeline, rank[-1]
        plan = timeline.plans.get(job_id)
        waits = job_id in lane.members and not lane.wait
        searches = not plan and waits and job_id not in timeline.unplanned
        if searches:
            plan = self._search(rank, lane, first)
        if plan:
            self.plans.append(plan)
            insort(self._starts[lane.territory], plan.start)
        return searches and (plan is not None or job_id in timeline.unplanned)

    def _horizon(self, territory: Territory) -> float:
        starts = self._starts[territory]
        return starts[self._depth - 1] if len(starts) >= self._depth else inf

    def _search(self, rank: Rank, lane: Lane, first: bool) -> Plan | None:
        cluster, timeline = self._cluster, self._timeline
        job, shape = cluster.jobs[rank[-1]], lane.shape
        plan = None
        if not is_same_for_all_users(cluster, shape) or lane.key.duration < self._too_long.get(shape, inf):
            horizon = inf if first else self._horizon(lane.territory)
            plan = planning.plan(cluster, job, rank, lane, self.plans, until=horizon)
        if plan:
            timeline.drop_behind(rank, list(plan.shares), plan.start, plan.end)
            timeline.plans[job.id] = plan
        elif not first:
            self._too_long[shape] = min(lane.key.duration, self._too_long.get(shape, inf))
            timeline.unplanned.add(job.id)
        return plan
