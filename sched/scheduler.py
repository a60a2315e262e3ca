"""Starts queued jobs in order of priority. A job that must wait keeps later ones off the nodes that it could use."""

from collections.abc import Iterator

from msgspec.structs import replace

from batchyard.conf import hostlist
from batchyard.sched.allocator.fit import Misfit, fit
from batchyard.sched.allocator.machine import Pool
from batchyard.sched.fleet import Node
from batchyard.sched.jobs import arrays, transitions
from batchyard.sched.jobs.advance import settle
from batchyard.sched.jobs.shapes import fits_within
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import PROLOG
from batchyard.sched.queue import Lane
from batchyard.sched.steps import running
from batchyard.sched.world import World

STARTS_PER_PASS = 100  # then other requests get a turn
NODES_DOWN = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"


def due(world: World) -> bool:
    return bool(world.queue.places and (world.queue.changed or world.fleet.freed))


def schedule(world: World) -> None:
    queue, fleet = world.queue, world.fleet
    reserved, starts, blocked, set_aside = 0, 0, dict[int, str](), list[Lane]()
    queue.reopen(fleet.freed)
    fleet.freed = 0
    while starts < STARTS_PER_PASS and (not reserved or fleet.usable & ~reserved) and (turn := queue.take()):
        lane, job = turn[0], world.jobs[turn[1]]
        if placement := _place(world, lane, lane.shape.nodes & fleet.open & ~reserved):
            _start(world, job, lane, placement)
            starts += 1
            queue.offer(lane)
            continue
        set_aside.append(lane)
        if fits_within(world, lane.shape, fleet.usable):
            blocked.setdefault(job.id, "Priority" if lane.shape.nodes & reserved else "Resources")
            reserved |= lane.shape.nodes
        else:
            blocked.setdefault(job.id, _unavailable(world, lane))
    for lane in set_aside:
        queue.offer(lane)
    for job_id in (queue.blocked.keys() | blocked.keys()) & queue.places.keys():
        world.jobs[job_id].reason = blocked.get(job_id, "Priority")
    queue.blocked, queue.changed = blocked, starts == STARTS_PER_PASS


def _place(world: World, lane: Lane, nodes: int) -> Placement | None:
    shape, uid = lane.shape, lane.key[2]
    nodes &= ~lane.full
    if not nodes & ~lane.tried or shape.required & ~nodes:
        return None
    alone = shape.demand.request.exclusive == "USER"

    def shareable(node: Node) -> bool:
        return all(other == uid or not (alone or keeps_out) for other, keeps_out in node.users.values())

    def pools(bits: int) -> Iterator[Pool]:
        return (node.pool for node in world.fleet.in_order(bits, shape.required) if shareable(node))

    def mark_full(pool: Pool) -> None:
        lane.full |= 1 << pool.index

    world.queue.remember(lane)
    for bits in (nodes & (shape.preferred | shape.required), nodes) if shape.preferred else (nodes,):
        if not isinstance(placement := fit(shape.demand, pools(bits), mark_full), Misfit):
            return placement
    lane.tried = nodes
    return None


def _start(world: World, job: Job, lane: Lane, placement: Placement) -> None:
    if job.pending_tasks:
        job = arrays.split(world, job, job.pending_tasks[0][0])
    granted = lane.shape.demand.request
    for name in ("mem_per_node", "mem_per_cpu", "mem_per_gpu"):  # a default, which the job and its steps should see
        if (size := getattr(granted, name)) and size != getattr(job.spec.request, name):
            job.spec = replace(job.spec, request=replace(job.spec.request, **{name: size}))
    transitions.start(world, job, lane.key[0], placement)
    running.launch_hook(world, job, PROLOG)
    if PROLOG in world.allocations[job.id].steps:
        job.reason = "Prolog"
    settle(world)  # an array's throttle, or another job's dependency, may change who is next


def _unavailable(world: World, lane: Lane) -> str:
    if missing := lane.shape.required & ~world.fleet.usable:
        names = hostlist.compress(node.name for node in world.fleet.in_order(missing))
        return f"ReqNodeNotAvail, UnavailableNodes:{names}"
    return NODES_DOWN
