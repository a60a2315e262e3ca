"""What both kinds of pass do with a lane's first job."""

from msgspec.structs import replace

from batchyard.conf import hostlist
from batchyard.sched.autoscale import power
from batchyard.sched.lifecycle import arrays, transitions
from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.lifecycle.steps import running
from batchyard.sched.model.elastic import INACTIVE_FEATURES, MOST_POWERED, OUTLASTS_NODES, STARTING_NODES
from batchyard.sched.model.job import Job
from batchyard.sched.policy.admission.shapes import fits_within
from batchyard.sched.policy.limits import limits
from batchyard.sched.scheduler.outlook import Grant
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Lane, Rank, Wait
from batchyard.sched.state.timeline import FIRST, LICENSES

STARTS_PER_PASS = 100
NODES = "nodes"  # the cause of a wait for nodes to come back
NODES_DOWN = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"


def must_pause(world: ClusterState, starts: int) -> bool:
    """Whether a pass that has made some progress should give other requests a turn."""
    return starts >= STARTS_PER_PASS or world.time_slice.spent or not is_settled(world)


def start(world: ClusterState, job: Job, rank: Rank, lane: Lane, grant: Grant, time_limit: int | None = None) -> Job:
    """Returns the job that started, which for an array is its first task."""
    world.timeline.drop(job.id)
    if job.nomination:
        rank = FIRST
    if job.pending_tasks:
        job = arrays.split(world, job, job.pending_tasks[0][0])
    granted, settled = lane.shape.demand.request, ["mem_per_node", "mem_per_cpu", "mem_per_gpu"]
    if lane.shape.demand.rules.most_memory_per_cpu and granted.mem_per_cpu != job.spec.request.mem_per_cpu:
        settled += ["cpus_per_task", "cpus_per_gpu"]
    for name in settled:  # by a default or by MaxMemPerCPU, which the job and its steps should see
        if (size := getattr(granted, name)) and size != getattr(job.spec.request, name):
            job.spec = replace(job.spec, request=replace(job.spec.request, **{name: size}))
    job.licenses, job.reservation = grant.licenses, lane.shape.reservation
    transitions.start(world, job, lane.shape.partition, grant.placement, time_limit)
    if world.timeline.plans:
        names = job.nodes + [LICENSES] * bool(job.licenses)
        world.timeline.drop_behind(rank, names, world.now, world.timeline.end_of[job.id])
    if world.settings.resume_program or world.settings.suspend_program:
        power.claim(world, job)
    if not job.configuring:
        running.launch_prolog(world, job)
    settle(world)  # an array's throttle, or another job's dependency, may change who is next
    return job


def limit_reached(world: ClusterState, job: Job, lane: Lane) -> Wait | None:
    """A limit or throttle that the job would break wherever it is placed. Nominees count as running."""
    nominated = world.timeline.nominated
    return limits.obstacle(world, job, lane.shape, None, list(nominated.values()) if nominated else ())


def missing_nodes(world: ClusterState, lane: Lane) -> Wait | None:
    """A job that waits for nodes to come back keeps nobody off the others."""
    fleet, shape = world.fleet, lane.shape
    duration = lane.key.least_duration
    suited = fleet.suited(shape.nodes & fleet.usable, shape.demand.request.constraint, world.now + duration)
    if fits_within(world, shape, suited):
        return None
    if launchable := shape.nodes & fleet.elastic & (fleet.in_service | world.scaler.resting):
        if fits_within(world, shape, suited | launchable & world.scaler.lasting(duration)):
            return Wait(STARTING_NODES, NODES)
        if fits_within(world, shape, suited | launchable):
            return Wait(OUTLASTS_NODES, NODES)
    if fits_within(world, shape, fleet.usable):
        unsuited = shape.nodes & fleet.usable & ~suited
        leased = any(node.status.lease for node in fleet.in_order(unsuited))
        return Wait(MOST_POWERED if unsuited & fleet.asleep else OUTLASTS_NODES if leased else INACTIVE_FEATURES, NODES)
    if missing := shape.required & ~fleet.usable:
        names = hostlist.compress(node.name for node in fleet.in_order(missing))
        return Wait(f"ReqNodeNotAvail, UnavailableNodes:{names}", NODES)
    usable = fleet.in_order(shape.nodes & fleet.usable)
    if withdrawn := [node.name for node in usable if node.pool.total != node.pool.machine.total]:
        return Wait(f"ReqNodeNotAvail, WithdrawnGres:{hostlist.compress(withdrawn)}", NODES)
    return Wait(NODES_DOWN, NODES)
