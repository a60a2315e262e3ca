"""Starts queued jobs in order. One that must wait keeps later ones off the nodes that it could use, until backfill."""

import heapq

from batchyard.sched.jobs.advance import settle
from batchyard.sched.policy.limiting import limits
from batchyard.sched.policy.preemption import victims
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.scheduling import backfill
from batchyard.sched.scheduling.outlook import Outlook
from batchyard.sched.scheduling.queue import Lane, Rank, Wait
from batchyard.sched.scheduling.starting import NODES, STARTS_PER_PASS, missing_nodes, start
from batchyard.sched.scheduling.timeline import LICENSES
from batchyard.sched.world import World


def wake_time(world: World) -> float | None:
    if world.stale or not world.queue.places:
        return None
    return world.now if world.queue.changed or world.fleet.freed else backfill.wake_time(world)


def schedule(world: World) -> None:
    queue, fleet, timeline = world.queue, world.fleet, world.timeline
    if world.stale:
        return
    if fleet.freed and world.preemption.sleepers:
        world.preemption.resume()
        settle(world)
    if not queue.places:
        return
    if queue.changed or fleet.freed:
        if fleet.usable != world.last_usable:
            world.last_usable = fleet.usable
            queue.unpark([NODES])
        timeline.note_freed(fleet.freed)
        fleet.freed = 0
        _in_order(world)
        settle(world)  # for any job that was preempted
        timeline.pass_due = bool(queue.blocked) and world.settings.backfill
    if not queue.changed and (time := backfill.wake_time(world)) and time <= world.now:
        backfill.run(world)


def _in_order(world: World) -> None:
    queue, fleet = world.queue, world.fleet
    began, queued, depth = world.counts.stopwatch(), len(queue.places), 0
    reserved, starts, blocked = 0, 0, dict[int, str]()
    turns = [(each.turns[0], each) for each in queue.territories.values() if each.turns]
    heapq.heapify(turns)
    while turns and starts < STARTS_PER_PASS:
        turn, territory = heapq.heappop(turns)
        usable = territory.nodes & fleet.usable
        if (usable and not usable & ~reserved) or not territory.turns:
            continue
        if turn is territory.turns[0]:  # else a start has changed who is first
            rank, _, lane = turn
            depth += 1
            # Only backfill knows which licences are planned for the jobs that wait.
            defers = blocked and world.settings.backfill and not lane.shape.plain
            if not (outcome := _try(world, rank, lane, 0 if defers else usable & ~reserved)):
                starts += 1
            elif isinstance(outcome, Wait):
                queue.park(lane, outcome)
                world.jobs[rank[-1]].reason = queue.reason(rank[-1])
            else:
                blocked.setdefault(rank[-1], "Priority" if usable & reserved and outcome == "Resources" else outcome)
                reserved |= usable
                continue
        if territory.turns:
            heapq.heappush(turns, (territory.turns[0], territory))
    stale, queue.blocked = queue.blocked, blocked
    for job_id in (*stale, *blocked):
        if job_id in queue.places:
            world.jobs[job_id].reason = queue.reason(job_id)
    # A start may have let a job into a territory that this pass had left.
    waiting = (each for each in queue.territories.values() if each.turns and each.nodes & fleet.usable & ~reserved)
    queue.changed = bool(starts) and any(each.turns[0][0][-1] not in blocked for each in waiting)
    world.counts.passed_in_order(began, queued, depth, starts, starts == STARTS_PER_PASS)


def _try(world: World, rank: Rank, lane: Lane, nodes: int) -> Wait | str:
    """Starts the lane's first job, or says why not: a Wait parks the lane, and a reason keeps later jobs behind it."""
    job, shape = world.jobs[rank[-1]], lane.shape
    if wait := limits.obstacle(world, job, shape):
        return wait
    outlook = Outlook(world, job, shape, world.now, world.now + lane.key.duration)
    grant = outlook.grant(nodes)
    if not grant and world.settings.preempt_type and victims.make_room(world, lane, nodes):
        grant = outlook.grant(nodes)
    if grant:
        if wait := limits.obstacle(world, job, shape, grant):
            return wait
        start(world, job, rank, lane, grant)
        return ""
    if wait := missing_nodes(world, lane) or reserving.obstacle(world, job, lane):
        return wait
    if outlook.licenses() is None:
        return "Licenses" if world.settings.backfill else Wait("Licenses", LICENSES)
    return "Resources"
