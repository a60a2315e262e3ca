"""Starts later jobs where that delays the planned start of none before them.

Only the first few waiting jobs of each territory get a plan, and only once a later job could start. A job that the last
pass found no room for is tried again only if a node that has gained room since could take a part of it.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator

from batchyard.sched.model.job import Job
from batchyard.sched.policy.limiting import limits
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.scheduling import planning
from batchyard.sched.scheduling.outlook import Grant, Outlook
from batchyard.sched.scheduling.queue import Lane, Rank, Territory, Turn
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.scheduling.starting import STARTS_PER_PASS, missing_nodes, start
from batchyard.sched.scheduling.timeline import Plan
from batchyard.sched.world import World

_PAUSE_PER_NODE = 1e-4  # seconds between passes, so that on a large cluster one serves many events
_NODES_PER_CHANGE = 8  # a plan is made afresh after one change among the running jobs for each so many nodes
_FEW_NODES = 16  # that have gained room; with more, looking at them first saves nothing


def wake_time(world: World) -> float | None:
    timeline, nodes = world.timeline, len(world.fleet.nodes)
    if not timeline.pass_due:
        return None
    return min(timeline.last_pass, world.now) + nodes * _PAUSE_PER_NODE if nodes > _FEW_NODES else world.now


def in_turn(world: World) -> list[Turn]:
    most = world.settings.backfill_tries
    territories = world.queue.territories.values()
    turns = [turn for territory in territories for turn in territory.turns[:most]]
    return sorted(turns) if len(territories) > 1 else turns


def run(world: World) -> None:
    timeline, began, queued = world.timeline, world.counts.stopwatch(), len(world.queue.places)
    drop_outdated(world)
    (this := _Pass(world)).run()
    world.counts.backfilled(began, queued, this.seen, this.tried, this.starts, this.starts == STARTS_PER_PASS)
    timeline.passes, timeline.last_pass = timeline.passes + 1, world.now


def drop_outdated(world: World) -> None:
    timeline, fleet = world.timeline, world.fleet
    for plan in list(timeline.plans.values()):
        worn = (timeline.changes - plan.made_at) * _NODES_PER_CHANGE > len(fleet.nodes)
        if worn or plan.lane.rank != plan.rank or plan.start < world.now or plan.nodes & ~fleet.usable:
            timeline.drop(plan.job)


class _Pass:
    def __init__(self, world: World) -> None:
        self.seen = self.tried = self.starts = 0
        self._world, self._timeline = world, world.timeline
        self._fresh, world.timeline.fresh, world.timeline.pass_due = world.timeline.fresh, 0, False
        self._plans: list[Plan] = []  # of the jobs so far
        self._unplanned: list[tuple[Rank, Lane]] = []
        self._waiting: Counter[Territory] = Counter()
        self._roomy: dict[Shape, int] = {}
        self._failed: set[tuple[object, ...]] = set()

    def run(self) -> None:
        world, timeline, depth = self._world, self._timeline, self._world.settings.backfill_depth
        kept, roomy, last = set[int](), self._roomy, timeline.passes - 1
        turns, further = in_turn(world), False
        crowded = bool(world.calendar.bookings) and len(turns) >= world.settings.backfill_tries
        for rank, _, lane in turns:  # a lane's next job is put further down the list
            if lane.rank != rank:
                continue
            if (nodes := roomy.get(lane.shape)) is None:
                nodes = roomy[lane.shape] = self._open_nodes(lane.shape)
            hopeful = nodes and (lane.tried_in != last or nodes & self._fresh or not lane.shape.plain)
            if hopeful and self._try(rank, lane, nodes):
                self.starts += 1
                if self.starts == STARTS_PER_PASS:
                    timeline.fresh, timeline.pass_due = timeline.fresh | self._fresh, True
                    self.seen = bisect_left(turns, (rank, lane.serial)) + 1
                    return
                roomy.clear()
                if lane.rank:
                    insort(turns, (lane.rank, lane.serial, lane), lo=bisect_left(turns, (rank, lane.serial)) + 1)
                continue
            lane.tried_in = timeline.passes
            if self._waiting[lane.territory] < depth and lane.rank and rank[-1] not in kept:
                self._wait(rank, lane, kept)
            elif crowded and lane.rank and (wait := reserving.clutter(world, world.jobs[rank[-1]], lane)):
                world.queue.park(lane, wait)
                further = True
        self.seen = len(turns)
        for job in timeline.plans.keys() - kept:
            timeline.drop(job)
        timeline.pass_due = further or bool(timeline.fresh & ~self._fresh)

    def _open_nodes(self, shape: Shape) -> int:
        nodes = shape.nodes & self._world.fleet.roomy(shape.least_cpus, shape.least_gpus)
        return nodes if nodes.bit_count() >= shape.demand.min_nodes else 0

    def _wait(self, rank: Rank, lane: Lane, kept: set[int]) -> None:
        world = self._world
        job = world.jobs[rank[-1]]
        if lane.shape.reservation and not job.spec.reservation:  # MAGNETIC only offers it room; its plan is outside
            return
        if job.id not in self._timeline.plans:
            wait = limits.obstacle(world, job, lane.shape) or missing_nodes(world, lane)
            if wait := wait or reserving.obstacle(world, job, lane):
                world.queue.park(lane, wait)
                return
        if not world.directory.may_reserve(job):
            return
        self._waiting[lane.territory] += 1
        self._unplanned.append((rank, lane))
        kept.add(job.id)

    def _plan_those_before(self) -> None:
        world, timeline = self._world, self._timeline
        for rank, lane in self._unplanned:
            plan = timeline.plans.get(rank[-1])
            if (
                not plan
                and lane.rank == rank
                and (plan := planning.plan(world, world.jobs[rank[-1]], rank, lane, self._plans))
            ):
                timeline.drop_behind(rank, list(plan.shares), plan.start, plan.end)
                timeline.plans[plan.job] = plan
            if plan:
                self._plans.append(plan)
        self._unplanned.clear()
        self._fresh |= timeline.fresh

    def _try(self, rank: Rank, lane: Lane, nodes: int) -> bool:
        world, job = self._world, self._world.jobs[rank[-1]]
        self.tried += 1
        if wait := limits.obstacle(world, job, lane.shape):
            world.queue.park(lane, wait)
            return False
        if self._unplanned:
            self._plan_those_before()
        plans = self._plans
        if len(world.queue.places[job.id]) > 1:  # its own plan in another partition is not in its way
            plans = [plan for plan in plans if plan.job != job.id]
        for duration in self._durations(lane):
            outlook = Outlook(world, job, lane.shape, world.now, world.now + duration, plans)
            if grant := self._grant(job, lane, outlook, nodes):
                if limits.obstacle(world, job, lane.shape, grant, outlook.plans):
                    return False
                shortened = int(duration) if duration < lane.key.duration else None
                start(world, job, rank, lane, grant, shortened).backfilled = True
                return True
        return False

    def _durations(self, lane: Lane) -> Iterator[float]:
        """With --time-min, also the whole minutes until each plan or reservation starts."""
        yield lane.key.duration
        if lane.key.least_duration < lane.key.duration:
            now = self._world.now
            times = (*(plan.start for plan in self._plans), *reserving.starts(self._world))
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
