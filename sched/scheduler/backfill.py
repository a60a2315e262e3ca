"""The backfill pass: start later jobs where that delays the planned start of none before them.

The pass goes down the queue, one job_class at a time. A job that cannot start is given to the Planner, and each later job is
tried beside the plans so far. A job that the last pass found no room for is tried again only if a node that has gained
room since could take a part of it.

A plan that is kept stays safe, but may be later or elsewhere than a new one would be. So plans are made afresh after
some changes among the running jobs, and once more when the changes have stopped.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from batchyard.sched.lifecycle import limit_enforcement, reservation_schedule
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy import reservation_access
from batchyard.sched.scheduler.availability import AvailabilityWindow, is_same_for_all_users
from batchyard.sched.scheduler.job_start import limit_reached, missing_nodes, must_pause, start
from batchyard.sched.scheduler.planner import MIN_PLAN_AGE, BackfillPlanner
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, SortKey, Turn
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import BackfillReservation

_RENEWAL_DELAY = 30  # seconds
_UNPLANNED_TIME = 300  # seconds for which a job that was found to need no plan is not looked at again
_PAUSE_PER_NODE = 1e-4  # seconds between passes, so that on a large cluster one serves many events
_NODES_PER_CHANGE = 8  # a plan is made afresh after one change among the running jobs for each so many nodes
_FEW_NODES = 16  # that have gained room; with more, looking at them first saves nothing


class _Gap(NamedTuple):
    grant: Selection
    duration: float
    plans: list[BackfillReservation]  # that it overlaps in time


def wake_time(cluster: ClusterState) -> float | None:
    timeline, nodes = cluster.timeline, len(cluster.node_table.nodes)
    if not cluster.settings.backfill:
        return None
    if not timeline.pass_due:
        return timeline.renewal if timeline.renewal < inf else None
    return min(timeline.last_pass, cluster.now) + nodes * _PAUSE_PER_NODE if nodes > _FEW_NODES else cluster.now


def in_turn(cluster: ClusterState) -> list[Turn]:
    most = cluster.settings.backfill_tries
    node_sets = cluster.queue.node_sets.values()
    turns = [turn for node_set in node_sets for turn in node_set.heads[:most]]
    return sorted(turns) if len(node_sets) > 1 else turns


def untried(cluster: ClusterState) -> list[tuple[SortKey, int]]:
    """For each node_set that `in_turn` cuts short: its first job that is left out, and its nodes.

    That job can get no plan, so no later job may start on those nodes.
    """
    most = cluster.settings.backfill_tries
    return [(each.heads[most][0], each.nodes) for each in cluster.queue.node_sets.values() if len(each.heads) > most]


def run(cluster: ClusterState) -> None:
    timeline, began, queued = cluster.timeline, cluster.statistics.stopwatch(), len(cluster.queue.classes_of)
    renews = timeline.renewal <= cluster.now and not timeline.pass_due
    if renews:
        timeline.drop_all()
    if abs(cluster.now - timeline.unplanned_time) >= _UNPLANNED_TIME:
        timeline.unplanned, timeline.unplanned_time = set(), cluster.now
    drop_outdated(cluster, keep_late=timeline.paused)
    inherits = bool(timeline.reservations)
    this = _Pass(cluster)
    this.run()
    if not this.paused:
        is_stale = this.starts or (inherits and not timeline.renewing)
        timeline.renewal = cluster.now + _RENEWAL_DELAY if is_stale else inf
    timeline.paused = this.paused
    timeline.renewing = this.paused and (renews or timeline.renewing) and not this.starts
    cluster.statistics.record_backfill_pass(
        cluster.now, len(cluster.timeline.reservations), began, queued, this.seen, this.tried, this.starts, this.paused
    )
    timeline.passes, timeline.last_pass = timeline.passes + 1, cluster.now


def drop_outdated(cluster: ClusterState, keep_late: bool = False) -> None:
    """A pass that has paused keeps its plans although their time has come, or it might never get further."""
    timeline, node_table = cluster.timeline, cluster.node_table
    for plan in list(timeline.reservations.values()):
        moved = plan.job_class.head != plan.sort_key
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
        self._planner = BackfillPlanner(cluster, cluster.timeline)
        self._turns = in_turn(cluster)
        self._checked_for_age = 0  # how many of the turns
        self._retry: list[JobClass] = []  # that may have room, but were kept from it by a limit or a barrier
        self._roomy_by_size: dict[tuple[int, int], int] = {}  # by CPUs and GPUs, since the last start
        self._failed: set[tuple[object, ...]] = set()
        self._too_long: dict[SchedClass, float] = {}  # the shortest duration for which no user's job has room

    def run(self) -> None:
        """Its loop runs for hundreds of lanes at each end of a job, so the common path there makes no call."""
        cluster, timeline, planner = self._cluster, self._timeline, self._planner
        turns, deep, plans, too_long = self._turns, planner.deep, timeline.reservations, self._too_long
        this_pass, last_pass = timeline.passes, timeline.passes - 1
        first_fresh = self._fresh
        roomy: dict[SchedClass, int] = {}
        crowded = bool(cluster.reservations.by_name) and len(turns) >= cluster.settings.backfill_tries
        further = False  # parking has made way for lanes that are not among the turns
        barriers = untried(cluster) if len(cluster.queue.node_sets) > 1 else []
        for rank, _, job_class in turns:  # a job_class's next job is put further down the list
            if job_class.head != rank:
                continue
            sched_class = job_class.sched_class
            if (nodes := roomy.get(sched_class)) is None:
                nodes = roomy[sched_class] = self._open_nodes(sched_class)
            if barriers and (barred := nodes & barred_nodes(barriers, rank)):
                nodes ^= barred
                self._retry.append(job_class)
            hopeful = nodes and (
                job_class.tried_in != last_pass or nodes & self._fresh or not sched_class.needs_no_licenses
            )
            if hopeful and (
                job_class.key.min_duration < too_long.get(sched_class, inf) or rank.job_id in planner.entitled
            ):
                started = self._try(rank, job_class, nodes)
                if self.paused:
                    timeline.fresh, timeline.pass_due = timeline.fresh | self._fresh, True
                    self.seen = self._position(rank, job_class) + 1
                    break
                if started:
                    roomy.clear()
                    self._roomy_by_size.clear()
                    if job_class.head:
                        insort(
                            turns, (job_class.head, job_class.serial, job_class), lo=self._position(rank, job_class) + 1
                        )
                if started or not job_class.head:
                    continue
            job_class.tried_in = this_pass
            if job_class.node_set not in deep or rank.job_id in plans:
                self._wait(rank, job_class)
            elif crowded and (
                wait := reservation_access.block_if_excluded(cluster, cluster.jobs[rank.job_id], job_class)
            ):
                cluster.queue.block(job_class, wait)
                further = True
        for job_class in self._retry:
            job_class.tried_in = -1
        if not self.paused:
            self.seen = len(turns)
            for job in plans.keys() - planner.entitled:
                timeline.drop(job)
            # A plan that has moved may have left room for a job_class that this pass had left behind.
            timeline.pass_due = further or bool(timeline.fresh & (-1 if planner.rewound else ~first_fresh))

    def _position(self, rank: SortKey, job_class: JobClass) -> int:
        return bisect_left(self._turns, (rank, job_class.serial))

    def _open_nodes(self, sched_class: SchedClass) -> int:
        size = sched_class.min_cpus, sched_class.min_gpus
        if (roomy := self._roomy_by_size.get(size)) is None:
            roomy = self._roomy_by_size[size] = self._cluster.node_table.with_at_least(*size)
        nodes = sched_class.nodes & roomy
        return nodes if nodes.bit_count() >= sched_class.resolved.min_nodes else 0

    def _wait(self, rank: SortKey, job_class: JobClass) -> None:
        """A job that waits for more than room is parked, and any other may get a plan."""
        cluster = self._cluster
        job = cluster.jobs[rank.job_id]
        if job.id not in self._timeline.reservations:
            wait = limit_reached(cluster, job, job_class) or missing_nodes(cluster, job_class)
            if wait := wait or reservation_schedule.block_on_reservation(cluster, job, job_class):
                cluster.queue.block(job_class, wait)
                return
        self._planner.add(rank, job_class)

    def _add_overdue_before(self, rank: SortKey, job_class: JobClass) -> None:
        """They may be many, so that is done only for a job that would otherwise start."""
        jobs, unplanned = self._cluster.jobs, self._timeline.unplanned
        since = self._cluster.now - MIN_PLAN_AGE
        first, self._checked_for_age = self._checked_for_age, self._position(rank, job_class)
        for other, _, each in self._turns[first : self._checked_for_age]:
            if each.head == other and jobs[other[-1]].eligible_time <= since and other[-1] not in unplanned:
                self._wait(other, each)

    def _plan_those_before(self) -> None:
        while self._planner.behind and not self.paused:
            self.paused = self._planner.plan_next() and self._cluster.time_slice.spent
        self._fresh |= self._timeline.fresh

    def _try(self, rank: SortKey, job_class: JobClass, nodes: int) -> bool:
        """Says whether the job_class's first job has started."""
        cluster, job = self._cluster, self._cluster.jobs[rank.job_id]
        self.tried += 1
        if wait := limit_reached(cluster, job, job_class):
            cluster.queue.block(job_class, wait)
            return False
        gap = self._find_gap(job, job_class, nodes)
        if gap:
            self._add_overdue_before(rank, job_class)
            if self._planner.behind:
                gap = self._find_gap(job, job_class, nodes)
        if not gap:
            return False
        if limit_enforcement.block_on_limit(cluster, job, job_class.sched_class, gap.grant, gap.plans):
            self._retry.append(job_class)
            return False
        # An array stays in the queue, yet the start of its task may change what other lanes wait for.
        tied = job.spec.array_throttle or len(cluster.queue.classes_of[job.id]) > 1
        if tied or cluster.limits.active or cluster.settings.preempt_type:
            cluster.queue.changed = True
        shortened = int(gap.duration) if gap.duration < job_class.key.duration else None
        start(cluster, job, rank, job_class, gap.grant, shortened).backfilled = True
        self.starts += 1
        self.paused = must_pause(cluster, self.starts)
        return True

    def _find_gap(self, job: Job, job_class: JobClass, nodes: int) -> _Gap | None:
        cluster, sched_class = self._cluster, job_class.sched_class
        if self._planner.behind:
            self._plan_those_before()
            if self.paused:
                return None
        plans = self._planner.plans
        if job.id in self._planner.entitled:  # its own plan in another partition is not in its way
            plans = [plan for plan in plans if plan.job != job.id]
        for duration in self._durations(job_class):
            outlook = AvailabilityWindow(cluster, job, sched_class, cluster.now, cluster.now + duration, plans)
            if grant := self._grant(job, job_class, outlook, nodes):
                return _Gap(grant, duration, outlook.plans)
        if is_same_for_all_users(cluster, sched_class):
            self._too_long[sched_class] = min(duration, self._too_long.get(sched_class, inf))
        return None

    def _durations(self, job_class: JobClass) -> Iterator[float]:
        """With --time-min, also the whole minutes until each plan or reservation starts."""
        yield job_class.key.duration
        if job_class.key.min_duration < job_class.key.duration:
            now = self._cluster.now
            times = (*(plan.start for plan in self._planner.plans), *reservation_access.upcoming_starts(self._cluster))
            gaps = {
                (time - now - self._cluster.over_time_limit(job_class.sched_class.partition)) // 60 * 60
                for time in times
            }
            yield from sorted(
                (gap for gap in gaps if job_class.key.min_duration <= gap < job_class.key.duration), reverse=True
            )

    def _grant(self, job: Job, job_class: JobClass, outlook: AvailabilityWindow, nodes: int) -> Selection | None:
        sched_class, node_table = job_class.sched_class, self._cluster.node_table
        personal = (
            node_table.any_exclusive_user
            or sched_class.depends_on_cotenants
            or self._cluster.preemption.suspended_victims
            or self._timeline.nominations
        )
        alike = sched_class, outlook.access, job_class.key.owner if personal else (), *outlook.plans
        if alike in self._failed:
            return None
        fresh = nodes & self._fresh & ~outlook.filled()
        hopeful = (
            job_class.tried_in != self._timeline.passes - 1
            or not sched_class.needs_no_licenses
            or fresh.bit_count() > _FEW_NODES
        )
        if (hopeful or any(map(outlook.room, node_table.in_order(fresh)))) and (grant := outlook.grant(nodes)):
            return grant
        self._failed.add(alike)
        return None


def barred_nodes(barriers: list[tuple[SortKey, int]], rank: SortKey) -> int:
    """Those that `untried` keeps from a job of this rank."""
    nodes = 0
    for first, theirs in barriers:
        if first < rank:
            nodes |= theirs
    return nodes
