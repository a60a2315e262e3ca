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

from batchyard.sched.model.job import Job
from batchyard.sched.policy.limiting import limits
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.scheduling.outlook import Grant, Outlook
from batchyard.sched.scheduling.planner import MIN_PLAN_AGE, Planner
from batchyard.sched.scheduling.queue import Lane, Rank, Turn
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.scheduling.starting import limit_reached, missing_nodes, must_pause, start
from batchyard.sched.world import World

RENEWAL_INTERVAL = 30  # seconds
_PAUSE_PER_NODE = 1e-4  # seconds between passes, so that on a large cluster one serves many events
_NODES_PER_CHANGE = 8  # a plan is made afresh after one change among the running jobs for each so many nodes
_FEW_NODES = 16  # that have gained room; with more, looking at them first saves nothing


def wake_time(world: World) -> float | None:
    timeline, nodes = world.timeline, len(world.fleet.nodes)
    if not world.settings.backfill:
        return None
    if not timeline.pass_due:
        return timeline.renewal if timeline.renewal < inf else None
    return min(timeline.last_pass, world.now) + nodes * _PAUSE_PER_NODE if nodes > _FEW_NODES else world.now


def in_turn(world: World) -> list[Turn]:
    most = world.settings.backfill_tries
    territories = world.queue.territories.values()
    turns = [turn for territory in territories for turn in territory.turns[:most]]
    return sorted(turns) if len(territories) > 1 else turns


def untried(world: World) -> list[tuple[Rank, int]]:
    """For each territory that `in_turn` cuts short: its first job that is left out, and its nodes.

    That job can get no plan, so no later job may start on those nodes.
    """
    most = world.settings.backfill_tries
    return [(each.turns[most][0], each.nodes) for each in world.queue.territories.values() if len(each.turns) > most]


def run(world: World) -> None:
    timeline, began, queued = world.timeline, world.counts.stopwatch(), len(world.queue.places)
    renews = timeline.renewal <= world.now and not timeline.pass_due
    if renews:
        timeline.drop_all()
    is_old = abs(world.now - timeline.unplanned_time) >= RENEWAL_INTERVAL
    if renews or (is_old and _is_worn(world, timeline.unplanned_at)):
        timeline.forget_unplanned(world.now)
    drop_outdated(world, keep_late=timeline.paused)
    inherits = bool(timeline.plans or timeline.unplanned)
    this = _Pass(world)
    this.run()
    if not this.paused:
        timeline.renewal = world.now + RENEWAL_INTERVAL if inherits and not timeline.renewing else inf
    timeline.paused = this.paused
    timeline.renewing = this.paused and (renews or timeline.renewing) and not this.starts
    world.counts.backfilled(began, queued, this.seen, this.tried, this.starts, this.paused)
    timeline.passes, timeline.last_pass = timeline.passes + 1, world.now


def drop_outdated(world: World, keep_late: bool = False) -> None:
    """A pass that has paused keeps its plans although their time has come, or it might never get further."""
    timeline, fleet = world.timeline, world.fleet
    for plan in list(timeline.plans.values()):
        moved = plan.lane.rank != plan.rank
        late = plan.start < world.now and not keep_late
        if moved or late or _is_worn(world, plan.made_at) or plan.nodes & ~fleet.usable:
            timeline.drop(plan.job)


def _is_worn(world: World, made_at: int) -> bool:
    return (world.timeline.changes - made_at) * _NODES_PER_CHANGE > len(world.fleet.nodes)


class _Pass:
    def __init__(self, world: World) -> None:
        self.seen = self.tried = self.starts = 0
        self.paused = False  # it has stopped early, to give other requests a turn
        self._world, self._timeline = world, world.timeline
        self._fresh, world.timeline.fresh, world.timeline.pass_due = world.timeline.fresh, 0, False
        self._planner = Planner(world, world.timeline)
        self._roomy: dict[Shape, int] = {}
        self._retry: list[Lane] = []  # that may have room, but were kept from it by a limit or a barrier
        self._failed: set[tuple[object, ...]] = set()

    def run(self) -> None:
        """Its loop runs for hundreds of lanes at each end of a job, so the common path there makes no call."""
        world, timeline, planner = self._world, self._timeline, self._planner
        roomy, deep, jobs = self._roomy, planner.deep, world.jobs
        this_pass, last_pass = timeline.passes, timeline.passes - 1
        turns, further = in_turn(world), False
        crowded = bool(world.calendar.bookings) and len(turns) >= world.settings.backfill_tries
        barriers = untried(world) if len(world.queue.territories) > 1 else []
        overdue_since = world.now - MIN_PLAN_AGE
        for rank, _, lane in turns:  # a lane's next job is put further down the list
            if lane.rank != rank:
                continue
            if (nodes := roomy.get(lane.shape)) is None:
                nodes = roomy[lane.shape] = self._open_nodes(lane.shape)
            if barriers and (barred := nodes & barred_nodes(barriers, rank)):
                nodes ^= barred
                self._retry.append(lane)
            if nodes and (lane.tried_in != last_pass or nodes & self._fresh or not lane.shape.plain):
                started = self._try(rank, lane, nodes)
                if self.paused:
                    timeline.fresh, timeline.pass_due = timeline.fresh | self._fresh, True
                    self.seen = bisect_left(turns, (rank, lane.serial)) + 1
                    break
                if started:
                    roomy.clear()
                    if lane.rank:
                        insort(turns, (lane.rank, lane.serial, lane), lo=bisect_left(turns, (rank, lane.serial)) + 1)
                if started or not lane.rank:
                    continue
            lane.tried_in = this_pass
            if lane.territory not in deep:
                self._wait(rank, lane)
            elif crowded and (wait := reserving.clutter(world, jobs[rank[-1]], lane)):
                world.queue.park(lane, wait)
                further = True
            elif jobs[rank[-1]].eligible_time <= overdue_since and rank[-1] not in timeline.unplanned:
                self._wait(rank, lane)
        for lane in self._retry:
            lane.tried_in = -1
        if not self.paused:
            self.seen = len(turns)
            for job in timeline.plans.keys() - planner.entitled:
                timeline.drop(job)
            timeline.pass_due = further or bool(timeline.fresh & ~self._fresh)

    def _open_nodes(self, shape: Shape) -> int:
        nodes = shape.nodes & self._world.fleet.roomy(shape.least_cpus, shape.least_gpus)
        return nodes if nodes.bit_count() >= shape.demand.min_nodes else 0

    def _wait(self, rank: Rank, lane: Lane) -> None:
        """A job that waits for more than room is parked, and any other may get a plan."""
        world = self._world
        job = world.jobs[rank[-1]]
        if job.id not in self._timeline.plans:
            wait = limit_reached(world, job, lane) or missing_nodes(world, lane)
            if wait := wait or reserving.obstacle(world, job, lane):
                world.queue.park(lane, wait)
                return
        self._planner.add(rank, lane)

    def _plan_those_before(self) -> None:
        while self._planner.behind and not self.paused:
            self.paused = self._planner.plan_next() and self._world.time_slice.spent
        self._fresh |= self._timeline.fresh

    def _try(self, rank: Rank, lane: Lane, nodes: int) -> bool:
        world, job = self._world, self._world.jobs[rank[-1]]
        self.tried += 1
        if wait := limit_reached(world, job, lane):
            world.queue.park(lane, wait)
            return False
        if self._planner.behind:
            self._plan_those_before()
            if self.paused:
                return False
        plans = self._planner.plans
        if len(world.queue.places[job.id]) > 1:  # its own plan in another partition is not in its way
            plans = [plan for plan in plans if plan.job != job.id]
        for duration in self._durations(lane):
            outlook = Outlook(world, job, lane.shape, world.now, world.now + duration, plans)
            if grant := self._grant(job, lane, outlook, nodes):
                if limits.obstacle(world, job, lane.shape, grant, outlook.plans):
                    self._retry.append(lane)
                    return False
                shortened = int(duration) if duration < lane.key.duration else None
                start(world, job, rank, lane, grant, shortened).backfilled = True
                self.starts += 1
                self.paused = must_pause(world, self.starts)
                return True
        return False

    def _durations(self, lane: Lane) -> Iterator[float]:
        """With --time-min, also the whole minutes until each plan or reservation starts."""
        yield lane.key.duration
        if lane.key.least_duration < lane.key.duration:
            now = self._world.now
            times = (*(plan.start for plan in self._planner.plans), *reserving.starts(self._world))
            gaps = {(time - now - self._world.overrun(lane.shape.partition)) // 60 * 60 for time in times}
            yield from sorted((gap for gap in gaps if lane.key.least_duration <= gap < lane.key.duration), reverse=True)

    def _grant(self, job: Job, lane: Lane, outlook: Outlook, nodes: int) -> Grant | None:
        shape, fleet = lane.shape, self._world.fleet
        alike = shape, outlook.access, job.owner.uid if fleet.guarded or shape.choosy else 0, *outlook.plans
        if alike in self._failed:
            return None
        fresh = nodes & self._fresh
        hopeful = lane.tried_in != self._timeline.passes - 1 or not shape.plain or fresh.bit_count() > _FEW_NODES
        if (hopeful or any(map(outlook.room, fleet.in_order(fresh)))) and (grant := outlook.grant(nodes)):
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
