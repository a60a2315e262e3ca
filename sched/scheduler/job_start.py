"""What both kinds of pass do with a job_class's first job."""

from msgspec.structs import replace

from batchyard.conf.values import hostlist
from batchyard.sched.lifecycle import arrays, job_transitions, limit_enforcement, node_power, step_transitions
from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.model.job import Job
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy.sched_classes import fits_within
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import NODES_CHANGED, Blocked, JobClass, SortKey
from batchyard.sched.state.timeline import FIRST_IN_QUEUE, LICENSES

STARTS_PER_PASS = 100
NODES_DOWN = "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions"


def must_pause(cluster: ClusterState, starts: int) -> bool:
    """Whether a pass that has made some progress should give other requests a turn."""
    return starts >= STARTS_PER_PASS or cluster.time_slice.spent or not is_settled(cluster)


def start(
    cluster: ClusterState, job: Job, rank: SortKey, job_class: JobClass, grant: Selection, time_limit: int | None = None
) -> Job:
    """Returns the job that started, which for an array is its first task."""
    cluster.timeline.drop(job.id)
    if job.nomination:
        rank = FIRST_IN_QUEUE
    if job.pending_tasks:
        job = arrays.split_task(cluster, job, job.pending_tasks[0][0])
    granted, settled = job_class.sched_class.resolved.request, ["mem_per_node", "mem_per_cpu", "mem_per_gpu"]
    if job_class.sched_class.resolved.rules.max_mem_per_cpu and granted.mem_per_cpu != job.spec.request.mem_per_cpu:
        settled += ["cpus_per_task", "cpus_per_gpu"]
    for name in settled:  # by a default or by MaxMemPerCPU, which the job and its steps should see
        if (size := getattr(granted, name)) and size != getattr(job.spec.request, name):
            job.spec = replace(job.spec, request=replace(job.spec.request, **{name: size}))
    job.licenses, job.reservation = grant.licenses, job_class.sched_class.reservation
    job_transitions.start(cluster, job, job_class.sched_class.partition, grant.placement, time_limit)
    if cluster.timeline.reservations:
        names = job.nodes + [LICENSES] * bool(job.licenses)
        cluster.timeline.drop_behind(rank, names, cluster.now, cluster.timeline.end_of[job.id])
    if cluster.settings.resume_program or cluster.settings.suspend_program:
        node_power.prepare_for_job(cluster, job)
    if not job.configuring:
        step_transitions.launch_prolog(cluster, job)
    settle(cluster)  # an array's throttle, or another job's dependency, may change who is next
    return job


def limit_reached(cluster: ClusterState, job: Job, job_class: JobClass) -> Blocked | None:
    """A limit or throttle that the job would break wherever it is placed. Nominees count as running."""
    nominated = cluster.timeline.nominations
    return limit_enforcement.block_on_limit(
        cluster, job, job_class.sched_class, None, list(nominated.values()) if nominated else ()
    )


def missing_nodes(cluster: ClusterState, job_class: JobClass) -> Blocked | None:
    """A job that waits for nodes to come back keeps nobody off the others."""
    node_table, sched_class = cluster.node_table, job_class.sched_class
    duration = job_class.key.min_duration
    suited = node_table.apply_node_filters(
        sched_class.nodes & node_table.usable, sched_class.resolved.request.constraint, cluster.now + duration
    )
    if fits_within(cluster, sched_class, suited):
        return None
    if (
        launchable := sched_class.nodes
        & node_table.autoscaled
        & (node_table.in_service | cluster.autoscaler.nodes_in_backoff(cluster.node_table, cluster.now))
    ):
        if fits_within(
            cluster,
            sched_class,
            suited | launchable & cluster.autoscaler.nodes_lasting(cluster.node_table, cluster.now, duration),
        ):
            return Blocked(PendingReason.WAITING_FOR_NODES, NODES_CHANGED)
        if fits_within(cluster, sched_class, suited | launchable):
            return Blocked(PendingReason.TIME_LIMIT_OUTLASTS_NODES, NODES_CHANGED)
    if fits_within(cluster, sched_class, node_table.usable):
        unsuited = sched_class.nodes & node_table.usable & ~suited
        leased = any(node.status.lease_end for node in node_table.in_order(unsuited))
        return Blocked(
            PendingReason.MAX_POWERED_UP_NODES
            if unsuited & node_table.idle_powered_off
            else PendingReason.TIME_LIMIT_OUTLASTS_NODES
            if leased
            else PendingReason.FEATURES_NOT_ACTIVE,
            NODES_CHANGED,
        )
    if missing := sched_class.required & ~node_table.usable:
        names = hostlist.compress(node.name for node in node_table.in_order(missing))
        return Blocked(f"ReqNodeNotAvail, UnavailableNodes:{names}", NODES_CHANGED)
    usable = node_table.in_order(sched_class.nodes & node_table.usable)
    if withdrawn := [node.name for node in usable if node.resources.total != node.resources.node_class.total]:
        return Blocked(f"ReqNodeNotAvail, WithdrawnGres:{hostlist.compress(withdrawn)}", NODES_CHANGED)
    return Blocked(NODES_DOWN, NODES_CHANGED)
