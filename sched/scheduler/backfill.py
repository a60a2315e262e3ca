"""The backfill pass: start later jobs where that delays the planned start of none before them.

The pass goes down the queue, one lane at a time. A job that cannot start is given to the Planner, and each later job is
tried beside the plans so far. A job that the last pass found no room for is tried again only if a node that has gained
room since could take a part of it.

A plan that is kept stays safe, but may be later or elsewhere than a new one would be. So plans are made afresh after
some changes among the running jobs, and once more when the changes have stopped.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from batchyard.sched.model.job import Job
from batchyard.sched.policy.limits import limits
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.scheduler.outlook import Grant, Outlook, is_same_for_all_users
from batchyard.sched.scheduler.planner import MIN_PLAN_AGE, Planner
from batchyard.sched.scheduler.starting import limit_reached, missing_nodes, must_pause, start
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Lane, Rank, Turn
from batchyard.sched.state.shape import Shape
from batchyard.sched.state.timeline import Plan

_RENEWAL_DELAY = 30  # seconds
_UNPLANNED_TIME = 300  # seconds for which a job that was found to need no plan is not looked at again
_PAUSE_PER_NODE = 1e-4  # seconds between passes, so that on a large cluster one serves many events
_NODES_PER_CHANGE = 8  # a plan is made afresh after one change among the running jobs for each so many nodes
_FEW_NODES = 16  # that have gained room; with more, looking at them first saves nothing


class _Gap(NamedTuple):
    grant: Grant
    duration: float
    plans: list[Plan]  # that it overlaps in time


def wake_time(cluster: ClusterState) -> float | None:
    timeline, nodes = cluster.timeline, len(cluster.node_table.nodes)
    if not cluster.settings.backfill:
        return None
    if not timeline.pass_due:
        return timeline.renewal if timeline.renewal < inf else None
    return min(timeline.last_pass, cluster.now) + nodes * _PAUSE_PER_NODE if nodes > _FEW_NODES else cluster.now


def in_turn(cluster: ClusterState) -> list[Turn]:
    most = cluster.settings.backfill_tries
    territories = cluster.queue.territories.values()
    turns = [turn for territory in territories for turn in territory.turns[:most]]
    return sorted(turns) if len(territories) > 1 else turns


def untried(cluster: ClusterState) -> list[tuple[Rank, int]]:
    """For each territory that `in_turn` cuts short: its first job that is left out, and its nodes.

    That job can get no plan, so no later job may start on those nodes.
    """
    most = cluster.settings.backfill_tries
    return [(each.turns[most][0], each.nodes) for each in cluster.queue.territories.values() if len(each.turns) > most]


def run(cluster: ClusterState) -> None:
    timeline, began, queued = cluster.timeline, cluster.statistics.stopwatch(), len(cluster.queue.places)
    renews = timeline.renewal <= cluster.now and not timeline.pass_due
    if renews:
        timeline.drop_all()
    if abs(cluster.now - timeline.unplanned_time) >= _UNPLANNED_TIME:
        timeline.unplanned, timeline.unplanned_time = set(), cluster.now
    drop_outdated(cluster, keep_late=timeline.paused)
    inherits = bool(timeline.plans)
    this = _Pass(cluster)
    this.run()
    if not this.paused:
        is_stale = this.starts or (inherits and not timeline.renewing)
        timeline.renewal = cluster.now + _RENEWAL_DELAY if is_stale else inf
    timeline.paused = this.paused
    timeline.renewing = this.paused and (renews or timeline.renewing) and not this.starts
    cluster.statistics.backfilled(began, queued, this.seen, this.tried, this.starts, this.paused)
    timeline.passes, timeline.last_pass = timeline.passes + 1, cluster.now


def drop_outdated(cluster: ClusterState, keep_late: bool = False) -> None:
    """A pass that has paused keeps its plans although their time has come, or it might never get further."""
    timeline, node_table = cluster.timeline, cluster.node_table
    for plan in list(timeline.plans.values()):
        moved = plan.lane.rank != plan.rank
        worn = (timeline.changes - plan.made_at) * _NODES_PER_CHANGE > len(node_table.nodes)
        late = plan.start < cluster.now and not keep_late
        if moved or late or worn or plan.nodes & ~node_table.usable:
            timeline.drop(plan.job)


class _Pass:
    def __init__(self, cluster: ClusterState) -> None:
        self.seen = self.tried = self.starts = 0
        self.paused = False  # it has stopped early, to give other requests a turn
        self._cluster, self._timeline = cluster, cluster.timeline
        self._fresh, cluster.timeline.fresh, cluster.timeline.pass_due = cluster.timeline.fresh, 0, False
        self._planner = Planner(cluster, cluster.timeline)
        self._turns = in_turn(cluster)
        self._checked_for_age = 0  # how many of the turns
        self._retry: list[Lane] = []  # that may have room, but were kept from it by a limit or a barrier
        self._roomy_by_size: dict[tuple[int, int], int] = {}  # by CPUs and GPUs, since the last start
        self._failed: set[tuple[object, ...]] = set()
        self._too_long: dict[Shape, float] = {}  # the shortest duration for which no user's job has room

    def run(self) -> None:
        """Its loop runs for hundreds of lanes at each end of a job, so the common path there makes no call."""
        cluster, timeline, planner = self._cluster, self._timeline, self._planner
        turns, deep, plans, too_long = self._turns, planner.deep, timeline.plans, self._too_long
        this_pass, last_pass = timeline.passes, timeline.passes - 1
        first_fresh = self._fresh
        roomy: dict[Shape, int] = {}
        crowded = bool(cluster.reservations.by_name) and len(turns) >= cluster.settings.backfill_tries
        further = False  # parking has made way for lanes that are not among the turns
        barriers = untried(cluster) if len(cluster.queue.territories) > 1 else []
        for rank, _, lane in turns:  # a lane's next job is put further down the list
            if lane.rank != rank:
                continue
            shape = lane.shape
            if (nodes := roomy.get(shape)) is None:
                nodes = roomy[shape] = self._open_nodes(shape)
            if barriers and (barred := nodes & barred_nodes(barriers, rank)):
                nodes ^= barred
                self._retry.append(lane)
            hopeful = nodes and (lane.tried_in != last_pass or nodes & self._fresh or not shape.plain)
            if hopeful and (lane.key.least_duration < too_long.get(shape, inf) or rank[-1] in planner.entitled):
                started = self._try(rank, lane, nodes)
                if self.paused:
                    timeline.fresh, timeline.pass_due = timeline.fresh | self._fresh, True
                    self.seen = self._position(rank, lane) + 1
                    break
                if started:
                    roomy.clear()
                    self._roomy_by_size.clear()
                    if lane.rank:
                        insort(turns, (lane.rank, lane.serial, lane), lo=self._position(rank, lane) + 1)
                if started or not lane.rank:
                    continue
            lane.tried_in = this_pass
            if lane.territory not in deep or rank[-1] in plans:
                self._wait(rank, lane)
            elif crowded and (wait := reserving.block_if_excluded(cluster, cluster.jobs[rank[-1]], lane)):
                cluster.queue.park(lane, wait)
                further = True
        for lane in self._retry:
            lane.tried_in = -1
        if not self.paused:
            self.seen = len(turns)
            for job in plans.keys() - planner.entitled:
                timeline.drop(job)
            # A plan that has moved may have left room for a lane that this pass had left behind.
            timeline.pass_due = further or bool(timeline.fresh & (-1 if planner.rewound else ~first_fresh))

    def _position(self, rank: Rank, lane: Lane) -> int:
        return bisect_left(self._turns, (rank, lane.serial))

    def _open_nodes(self, shape: Shape) -> int:
        size = shape.least_cpus, shape.least_gpus
        if (roomy := self._roomy_by_size.get(size)) is None:
            roomy = self._roomy_by_size[size] = self._cluster.node_table.with_at_least(*size)
        nodes = shape.nodes & roomy
        return nodes if nodes.bit_count() >= shape.demand.min_nodes else 0

    def _wait(self, rank: Rank, lane: Lane) -> None:
        """A job that waits for more than room is parked, and any other may get a plan."""
        cluster = self._cluster
        job = cluster.jobs[rank[-1]]
        if job.id not in self._timeline.plans:
            wait = limit_reached(cluster, job, lane) or missing_nodes(cluster, lane)
            if wait := wait or reserving.block_on_reservation(cluster, job, lane):
                cluster.queue.park(lane, wait)
                return
        self._planner.add(rank, lane)

    def _add_overdue_before(self, rank: Rank, lane: Lane) -> None:
        """They may be many, so that is done only for a job that would otherwise start."""
        jobs, unplanned = self._cluster.jobs, self._timeline.unplanned
        since = self._cluster.now - MIN_PLAN_AGE
        first, self._checked_for_age = self._checked_for_age, self._position(rank, lane)
        for other, _, each in self._turns[first : self._checked_for_age]:
            if each.rank == other and jobs[other[-1]].eligible_time <= since and other[-1] not in unplanned:
                self._wait(other, each)

    def _plan_those_before(self) -> None:
        while self._planner.behind and not self.paused:
            self.paused = self._planner.plan_next() and self._cluster.time_slice.spent
        self._fresh |= self._timeline.fresh

    def _try(self, rank: Rank, lane: Lane, nodes: int) -> bool:
        """Says whether the lane's first job has started."""
        cluster, job = self._cluster, self._cluster.jobs[rank[-1]]
        self.tried += 1
        if wait := limit_reached(cluster, job, lane):
            cluster.queue.park(lane, wait)
            return False
        gap = self._find_gap(job, lane, nodes)
        if gap:
            self._add_overdue_before(rank, lane)
            if self._planner.behind:
                gap = self._find_gap(job, lane, nodes)
        if not gap:
            return False
        if limits.block_on_limit(cluster, job, lane.shape, gap.grant, gap.plans):
            self._retry.append(lane)
            return False
        # An array stays in the queue, yet the start of its task may change what other lanes wait for.
        tied = job.spec.array_throttle or len(cluster.queue.places[job.id]) > 1
        if tied or cluster.limits.active or cluster.settings.preempt_type:
            cluster.queue.changed = True
        shortened = int(gap.duration) if gap.duration < lane.key.duration else None
        start(cluster, job, rank, lane, gap.grant, shortened).backfilled = True
        self.starts += 1
        self.paused = must_pause(cluster, self.starts)
        return True

    def _find_gap(self, job: Job, lane: Lane, nodes: int) -> _Gap | None:
        cluster, shape = self._cluster, lane.shape
        if self._planner.behind:
            self._plan_those_before()
            if self.paused:
                return None
        plans = self._planner.plans
        if job.id in self._planner.entitled:  # its own plan in another partition is not in its way
            plans = [plan for plan in plans if plan.job != job.id]
        for duration in self._durations(lane):
            outlook = Outlook(cluster, job, shape, cluster.now, cluster.now + duration, plans)
            if grant := self._grant(job, lane, outlook, nodes):
                return _Gap(grant, duration, outlook.plans)
        if is_same_for_all_users(cluster, shape):
            self._too_long[shape] = min(duration, self._too_long.get(shape, inf))
        return None

    def _durations(self, lane: Lane) -> Iterator[float]:
        """With --time-min, also the whole minutes until each plan or reservation starts."""
        yield lane.key.duration
        if lane.key.least_duration < lane.key.duration:
            now = self._cluster.now
            times = (*(plan.start for plan in self._planner.plans), *reserving.upcoming_starts(self._cluster))
            gaps = {(time - now - self._cluster.over_time_limit(lane.shape.partition)) // 60 * 60 for time in times}
            yield from sorted((gap for gap in gaps if lane.key.least_duration <= gap < lane.key.duration), reverse=True)

    def _grant(self, job: Job, lane: Lane, outlook: Outlook, nodes: int) -> Grant | None:
        shape, node_table = lane.shape, self._cluster.node_table
        personal = (
            node_table.any_exclusive_user
            or shape.choosy
            or self._cluster.preemption.sleepers
            or self._timeline.nominated
        )
        alike = shape, outlook.access, lane.key.owner if personal else (), *outlook.plans
        if alike in self._failed:
            return None
        fresh = nodes & self._fresh & ~outlook.filled()
        hopeful = lane.tried_in != self._timeline.passes - 1 or not shape.plain or fresh.bit_count() > _FEW_NODES
        if (hopeful or any(map(outlook.room, node_table.in_order(fresh)))) and (grant := outlook.grant(nodes)):
            return grant
        self._failed.add(alike)
        return None


def barred_nodes(barriers: list[tuple[Rank, int]], rank: Rank) -> int:
    """Those that `untried` keeps from a job of this rank."""
    nodes = 0
    for first, theirs in barriers:
        if first < rank:
            nodes |= theirs
    return nodes
