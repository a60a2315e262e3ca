"""Starts queued jobs in order of priority. A job that must wait keeps later ones off the nodes that it could use."""

import heapq
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from batchyard.conf import hostlist
from batchyard.conf.records import Gres
from batchyard.sched.allocator.demand import Demand
from batchyard.sched.allocator.fit import Misfit, fit
from batchyard.sched.allocator.machine import Pool
from batchyard.sched.jobs import arrays, transitions
from batchyard.sched.jobs.advance import settle
from batchyard.sched.jobs.shapes import fits_within
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import PROLOG
from batchyard.sched.queue import Lane, Rank, Territory
from batchyard.sched.steps import running
from batchyard.sched.world import World

STARTS_PER_PASS = 100  # then other requests get a turn
NODES_DOWN = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"


def due(world: World) -> bool:
    return bool(world.queue.places and (world.queue.changed or world.fleet.freed)) and not world.stale


def schedule(world: World) -> None:
    queue, fleet = world.queue, world.fleet
    reserved, starts, blocked, set_aside = 0, 0, dict[int, str](), list[Lane]()
    awaited: set[str] = set()  # licences that an earlier job waits for
    if fleet.freed:
        queue.note_freed(fleet.freed)
    fleet.freed, queue.changed = 0, False
    turns = [turn for territory in queue.territories.values() if (turn := _turn(territory))]
    heapq.heapify(turns)
    while turns and starts < STARTS_PER_PASS:
        territory = heapq.heappop(turns)[-1]
        usable = territory.nodes & fleet.usable
        if (usable and not usable & ~reserved) or not (first := territory.first()):
            continue
        job, lane = world.jobs[first[0][1]], first[1]
        licenses = world.licenses.offer(lane.shape.demand.request, awaited)
        if licenses is not None and (placement := _place(world, job, lane, usable & ~reserved)):
            _start(world, job, lane, placement, licenses)
            starts += 1
        elif licenses is not None and fits_within(world, lane.shape, fleet.usable):
            blocked.setdefault(job.id, "Priority" if usable & reserved else "Resources")
            reserved |= usable
            continue
        else:  # it waits for licences or for nodes to come back, and so keeps nobody off the other nodes
            if licenses is None and fits_within(world, lane.shape, fleet.usable):
                awaited |= world.licenses.lacking(lane.shape.demand.request)
            blocked.setdefault(job.id, "Licenses" if licenses is None else _unavailable(world, lane))
            territory.set_aside(lane)
            set_aside.append(lane)
        if usable and (turn := _turn(territory)):
            heapq.heappush(turns, turn)
    for lane in set_aside:
        lane.territory.offer(lane)
    for job_id in (*queue.blocked, *blocked):
        if job_id in queue.places:
            world.jobs[job_id].reason = blocked.get(job_id, "Priority")
    queue.blocked = blocked
    queue.changed |= starts == STARTS_PER_PASS


def _turn(territory: Territory) -> tuple[int, Rank, int, Territory] | None:
    first = territory.first()
    return (-territory.tier, first[0], territory.nodes, territory) if first else None


def _place(world: World, job: Job, lane: Lane, nodes: int) -> Placement | None:
    shape, fleet, uid = lane.shape, world.fleet, job.owner.uid
    world.queue.catch_up(lane)
    nodes &= fleet.roomy(shape.least_cpus, shape.least_gpus)
    if len(shape.attempts) == 1:  # the usual case, in which most tries end here
        nodes &= ~lane.full.get(shape.attempts[0].demand, 0)
    if not nodes or (lane.tried[0] == job.id and not nodes & ~lane.tried[1]) or shape.required & ~nodes:
        return None
    alone = shape.demand.request.exclusive == "USER"

    def pools(bits: int) -> Iterator[Pool]:
        for node in fleet.in_order(bits, shape.required, shape.least_loaded):
            if not (alone or node.guards) or all(other == uid for other in node.users.values()):
                yield node.pool

    def mark_full(demand: Demand, pool: Pool) -> None:
        lane.full[demand] = lane.full.get(demand, 0) | fleet.by_index[pool.index].bit

    for suitable, demand in shape.attempts:
        bits = nodes & suitable & ~lane.full.get(demand, 0) & (fleet.sharing if demand.rules.joining else -1)
        if bits and not isinstance(placement := fit(demand, pools(bits), partial(mark_full, demand)), Misfit):
            return placement
    lane.tried = job.id, nodes
    return None


def _start(world: World, job: Job, lane: Lane, placement: Placement, licenses: tuple[Gres, ...]) -> None:
    if job.pending_tasks:
        job = arrays.split(world, job, job.pending_tasks[0][0])
    granted = lane.shape.demand.request
    for name in ("mem_per_node", "mem_per_cpu", "mem_per_gpu"):  # a default, which the job and its steps should see
        if (size := getattr(granted, name)) and size != getattr(job.spec.request, name):
            job.spec = replace(job.spec, request=replace(job.spec.request, **{name: size}))
    job.licenses = licenses
    transitions.start(world, job, lane.shape.partition, placement)
    running.launch_hook(world, job, PROLOG)
    if PROLOG in world.allocations[job.id].steps:
        job.reason = "Prolog"
    settle(world)  # an array's throttle, or another job's dependency, may change who is next


def _unavailable(world: World, lane: Lane) -> str:
    if missing := lane.shape.required & ~world.fleet.usable:
        names = hostlist.compress(node.name for node in world.fleet.in_order(missing))
        return f"ReqNodeNotAvail, UnavailableNodes:{names}"
    usable = world.fleet.in_order(lane.shape.nodes & world.fleet.usable)
    if withdrawn := [node.name for node in usable if node.pool.total != node.pool.machine.total]:
        return f"ReqNodeNotAvail, WithdrawnGres:{hostlist.compress(withdrawn)}"
    return NODES_DOWN
