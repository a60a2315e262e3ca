"""What both kinds of pass do with a lane's first job."""

from msgspec.structs import replace

from batchyard.conf.values import hostlist
from batchyard.sched.autoscale import power
from batchyard.sched.lifecycle import arrays, job_transitions, step_transitions
from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.model.elastic import INACTIVE_FEATURES, MOST_POWERED, OUTLASTS_NODES, STARTING_NODES
from batchyard.sched.model.job import Job
from batchyard.sched.policy.limits import limits
from batchyard.sched.policy.sched_classes import fits_within
from batchyard.sched.scheduler.outlook import Grant
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.queue import Lane, Rank, Wait
from batchyard.sched.state.timeline import FIRST, LICENSES

STARTS_PER_PASS = 100
NODES = "nodes"  # the cause of a wait for nodes to come back
NODES_DOWN = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"


def must_pause(cluster: ClusterState, starts: int) -> bool:
    """Whether a pass that has made some progress should give other requests a turn."""
    return starts >= STARTS_PER_PASS or cluster.time_slice.spent or not is_settled(cluster)


def start(cluster: ClusterState, job: Job, rank: Rank, lane: Lane, grant: Grant, time_limit: int | None = None) -> Job:
    """Returns the job that started, which for an array is its first task."""
    cluster.timeline.drop(job.id)
    if job.nomination:
        rank = FIRST
    if job.pending_tasks:
        job = arrays.split_task(cluster, job, job.pending_tasks[0][0])
    granted, settled = lane.shape.demand.request, ["mem_per_node", "mem_per_cpu", "mem_per_gpu"]
    if lane.shape.demand.rules.most_memory_per_cpu and granted.mem_per_cpu != job.spec.request.mem_per_cpu:
        settled += ["cpus_per_task", "cpus_per_gpu"]
    for name in settled:  # by a default or by MaxMemPerCPU, which the job and its steps should see
        if (size := getattr(granted, name)) and size != getattr(job.spec.request, name):
            job.spec = replace(job.spec, request=replace(job.spec.request, **{name: size}))
    job.licenses, job.reservation = grant.licenses, lane.shape.reservation
    job_transitions.start(cluster, job, lane.shape.partition, grant.placement, time_limit)
    if cluster.timeline.plans:
        names = job.nodes + [LICENSES] * bool(job.licenses)
        cluster.timeline.drop_behind(rank, names, cluster.now, cluster.timeline.end_of[job.id])
    if cluster.settings.resume_program or cluster.settings.suspend_program:
        power.claim(cluster, job)
    if not job.configuring:
        step_transitions.launch_prolog(cluster, job)
    settle(cluster)  # an array's throttle, or another job's dependency, may change who is next
    return job


def limit_reached(cluster: ClusterState, job: Job, lane: Lane) -> Wait | None:
    """A limit or throttle that the job would break wherever it is placed. Nominees count as running."""
    nominated = cluster.timeline.nominated
    return limits.block_on_limit(cluster, job, lane.shape, None, list(nominated.values()) if nominated else ())


def missing_nodes(cluster: ClusterState, lane: Lane) -> Wait | None:
    """A job that waits for nodes to come back keeps nobody off the others."""
    node_table, shape = cluster.node_table, lane.shape
    duration = lane.key.least_duration
    suited = node_table.apply_node_filters(
        shape.nodes & node_table.usable, shape.demand.request.constraint, cluster.now + duration
    )
    if fits_within(cluster, shape, suited):
        return None
    if launchable := shape.nodes & node_table.autoscaled & (node_table.in_service | cluster.scaler.resting):
        if fits_within(cluster, shape, suited | launchable & cluster.scaler.lasting(duration)):
            return Wait(STARTING_NODES, NODES)
        if fits_within(cluster, shape, suited | launchable):
            return Wait(OUTLASTS_NODES, NODES)
    if fits_within(cluster, shape, node_table.usable):
        unsuited = shape.nodes & node_table.usable & ~suited
        leased = any(node.status.lease for node in node_table.in_order(unsuited))
        return Wait(
            MOST_POWERED if unsuited & node_table.idle_powered_off else OUTLASTS_NODES if leased else INACTIVE_FEATURES,
            NODES,
        )
    if missing := shape.required & ~node_table.usable:
        names = hostlist.compress(node.name for node in node_table.in_order(missing))
        return Wait(f"ReqNodeNotAvail, UnavailableNodes:{names}", NODES)
    usable = node_table.in_order(shape.nodes & node_table.usable)
    if withdrawn := [node.name for node in usable if node.pool.total != node.pool.machine.total]:
        return Wait(f"ReqNodeNotAvail, WithdrawnGres:{hostlist.compress(withdrawn)}", NODES)
    return Wait(NODES_DOWN, NODES)
