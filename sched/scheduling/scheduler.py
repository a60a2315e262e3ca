"""The main scheduling pass: start queued jobs in order.

Jobs that are alike form a lane, so the pass tries only the first job of each lane. A job that finds no room may preempt
others. If that does not help, it holds the nodes that it could use against all later jobs, and only backfill may pass
it. A job that waits for anything but room holds nothing: its lane is parked until that very thing changes.
Without backfill, a job that lacks licences holds those against later jobs, and no nodes.

Preemptors whose victims have left start before the pass, on what was kept for them.
"""

import heapq
from enum import Enum, auto
from typing import NamedTuple

from batchyard.sched.jobs.advance import is_settled, settle
from batchyard.sched.policy import licenses
from batchyard.sched.policy.limiting import limits
from batchyard.sched.policy.preemption import nominations, victims
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.scheduling import backfill
from batchyard.sched.scheduling.outlook import Outlook
from batchyard.sched.scheduling.queue import NEXT_PASS, Lane, Rank, Wait
from batchyard.sched.scheduling.starting import NODES, missing_nodes, must_pause, start
from batchyard.sched.world import World

_AWAITS_LICENSES = Wait("Licenses", NEXT_PASS)
_MAX_SKIPPED = 100  # lanes that wait for licences and hold no nodes, in one pass without backfill


class _Progress(Enum):
    STARTED = auto()
    NOMINATED = auto()


class _NoRoom(NamedTuple):
    reason: str


def wake_time(world: World) -> float | None:
    if world.stale or not (world.queue.places or world.preemption.sleepers):
        return None
    if world.queue.changed or world.fleet.freed:
        return world.now
    recovery = world.timeline.recovery
    return backfill.wake_time(world) if recovery.over else recovery.deadline


def schedule(world: World) -> None:
    queue, fleet, timeline = world.queue, world.fleet, world.timeline
    if world.stale:
        return
    if not timeline.recovery.over:
        timeline.recovery.follow(fleet, world.boot_time, world.now)
        queue.changed |= timeline.recovery.over
    if queue.changed or fleet.freed:
        if world.preemption.nominees and not nominations.follow_up(world):
            queue.changed = True
            return
        if world.preemption.sleepers:
            world.preemption.resume()
            settle(world)
        if not is_settled(world) or not (queue.places or world.preemption.sleepers):
            return
        if fleet.usable != world.last_usable:
            world.last_usable = fleet.usable
            queue.unpark([NODES])
        queue.unpark([NEXT_PASS])
        timeline.note_freed(fleet.freed)
        fleet.freed = 0
        _in_order(world)
        timeline.pass_due = bool(queue.blocked) and world.settings.backfill
        if timeline.plans and not (timeline.pass_due or queue.changed):
            timeline.drop_all()
    settled = timeline.recovery.over and not (queue.changed or fleet.freed)
    if settled and (time := backfill.wake_time(world)) and time <= world.now:
        backfill.run(world)


def _in_order(world: World) -> None:
    queue, fleet = world.queue, world.fleet
    began = world.counts.stopwatch()
    queued = len(queue.places)
    arrivals = queue.arrivals
    depth = starts = skipped = 0
    paused = False
    reserved = 0  # the nodes that are held for the jobs in `blocked`
    blocked: dict[int, str] = {}
    reserved_licenses: set[str] = set()
    turns = [(each.turns[0], each) for each in queue.territories.values() if each.turns]
    heapq.heapify(turns)
    while turns and not paused:
        turn, territory = heapq.heappop(turns)
        usable = territory.nodes & fleet.usable
        if (usable and not usable & ~reserved) or not territory.turns:
            continue
        if turn is territory.turns[0]:  # else a start has changed who is first
            rank, _, lane = turn
            depth += 1
            wanted = () if lane.shape.plain else [each.name for each in licenses.wanted(lane.shape.demand.request)]
            # Only backfill knows which licences are planned for the jobs that wait.
            defers = (wanted and blocked) if world.settings.backfill else reserved_licenses.intersection(wanted)
            outcome = _try(world, rank, lane, 0 if defers else usable & ~reserved)
            if isinstance(outcome, _NoRoom) and wanted and not world.settings.backfill:
                reserved_licenses.update(wanted)
                if (defers or outcome.reason == "Licenses") and skipped < _MAX_SKIPPED:
                    outcome = _AWAITS_LICENSES
                    skipped += 1
            if isinstance(outcome, _NoRoom):
                behind = usable & reserved and outcome.reason == "Resources"
                blocked.setdefault(rank[-1], "Priority" if behind else outcome.reason)
                reserved |= usable
                continue
            if isinstance(outcome, Wait):
                queue.park(lane, outcome)
                world.jobs[rank[-1]].reason = queue.reason(rank[-1])
            elif outcome is _Progress.STARTED:
                starts += 1
            if not isinstance(outcome, Wait) or outcome.cause != NEXT_PASS:  # else the next pass would get no further
                paused = must_pause(world, starts)
        if territory.turns:
            heapq.heappush(turns, (territory.turns[0], territory))
    stale, queue.blocked = queue.blocked, blocked
    for job_id in (*stale, *blocked):
        if job_id in queue.places:
            world.jobs[job_id].reason = queue.reason(job_id)
    # A start may have let a job into the queue, or taken one out that held nodes in another partition.
    queue.changed = paused or queue.arrivals != arrivals or not all(job in queue.places for job in blocked)
    world.counts.passed_in_order(began, queued, depth, starts, paused)


def _try(world: World, rank: Rank, lane: Lane, nodes: int) -> _Progress | _NoRoom | Wait:
    """Starts the lane's first job on some of these nodes, or preempts for it, or says why it does neither."""
    job, shape = world.jobs[rank[-1]], lane.shape
    if wait := limits.obstacle(world, job, shape):
        return wait
    outlook = Outlook(world, job, shape, world.now, world.now + lane.key.duration)
    if grant := outlook.grant(nodes):
        if wait := limits.obstacle(world, job, shape, grant, outlook.plans):
            return nominations.AWAITS_VICTIMS if job.nomination else wait
        start(world, job, rank, lane, grant)
        return _Progress.STARTED
    if job.nomination:
        return nominations.AWAITS_VICTIMS
    if not world.timeline.recovery.over:
        return _NoRoom("Resources")
    if world.settings.preempt_type and (choice := victims.choose(world, job, lane, nodes)):
        if wait := limits.obstacle(world, job, shape, choice.grant, outlook.plans):
            return wait
        if choice.at_once:
            nominations.start_preemptor(world, job, rank, lane, choice)
            return _Progress.STARTED
        if nominations.may_nominate(world, job):
            nominations.nominate(world, job, lane, choice)
            return _Progress.NOMINATED
    if wait := missing_nodes(world, lane) or reserving.obstacle(world, job, lane):
        return wait
    return _NoRoom("Licenses" if outlook.licenses() is None else "Resources")
