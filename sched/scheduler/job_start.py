"""Starting a job takes two calls. `select` chooses its resources and changes nothing; `commit` gives them to it.

The main pass, backfill and preemption all start jobs so. A query, such as `why`, calls only `select`.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from batchyard.conf.values import hostlist
from batchyard.sched.lifecycle import arrays, job_transitions, limit_enforcement, node_power, step_transitions
from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.model.bitmaps import NodeBitmap
from batchyard.sched.model.job import Job
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy import limits
from batchyard.sched.policy.limits import LimitViolation
from batchyard.sched.policy.sched_classes import fits_within
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import NODES_CHANGED, Blocked, JobClass, QueueEntry
from batchyard.sched.state.timeline import FIRST_IN_QUEUE

STARTS_PER_PASS = 100


class NoRoom:
    """The resources or licenses that the job needs are not free throughout its window."""


def select(cluster: ClusterState, window: AvailabilityWindow, nodes: NodeBitmap) -> Selection | NoRoom | LimitViolation:
    """Chooses the resources that the window's job would get on some of these nodes. Changes nothing."""
    selection = window.choose(nodes)
    if not selection:
        return NoRoom()
    return find_violation_with(cluster, window, selection) or selection


def find_violation_with(
    cluster: ClusterState, window: AvailabilityWindow, selection: Selection
) -> LimitViolation | None:
    """A limit that the job would break with these very resources. The jobs reserved in the window count as running."""
    if not cluster.limits.active:
        return None
    return limits.find_violation(cluster, window.job, window.sched_class, selection, window.backfill_reservations)


def commit(cluster: ClusterState, entry: QueueEntry, selection: Selection, shortened_limit: int | None = None) -> Job:
    """Starts the entry's job on the selected resources. Returns the job that started: of an array, its first task."""
    job = _start(cluster, entry, selection, shortened_limit)
    settle(cluster)  # an array's throttle, or another job's dependency, may change who is next
    return job


def commit_together(cluster: ClusterState, selections: Iterable[tuple[QueueEntry, Selection]]) -> list[Job]:
    """Starts the components of a heterogeneous job. None is advanced until all have started."""
    jobs = [_start(cluster, entry, selection, shortened_limit=None) for entry, selection in selections]
    settle(cluster)
    return jobs


def _start(cluster: ClusterState, entry: QueueEntry, selection: Selection, shortened_limit: int | None) -> Job:
    timeline = cluster.timeline
    job = cluster.jobs[entry.job_id]
    sched_class = entry.job_class.sched_class
    sort_key = FIRST_IN_QUEUE if job.nomination else entry.sort_key  # a nomination holds against every job
    timeline.drop_reservation(job.id)
    if job.pending_tasks:
        job = arrays.split_task(cluster, job, job.pending_tasks[0][0])
    _record_resolved_sizes(job, sched_class.resolved)
    job.licenses = selection.licenses
    job.reservation = sched_class.advance_reservation
    job_transitions.start(cluster, job, sched_class.partition, selection.placement, shortened_limit)
    if timeline.reservations:
        timeline.drop_reservations_behind(sort_key, cluster.names_held_by(job), cluster.now, timeline.end_of[job.id])
    if cluster.settings.resume_program or cluster.settings.suspend_program:
        node_power.prepare_for_job(cluster, job)
    if not job.configuring:
        step_transitions.launch_prolog(cluster, job)
    return job


def _record_resolved_sizes(job: Job, resolved: ResolvedRequest) -> None:
    """Copies what a default or MaxMemPerCPU has changed into the job's own request, where its steps will see it."""
    fields = ["mem_per_node", "mem_per_cpu", "mem_per_gpu"]
    if resolved.rules.max_mem_per_cpu and resolved.request.mem_per_cpu != job.spec.request.mem_per_cpu:
        fields += ["cpus_per_task", "cpus_per_gpu"]
    for field in fields:
        size = getattr(resolved.request, field)
        if size and size != getattr(job.spec.request, field):
            job.spec = replace(job.spec, request=replace(job.spec.request, **{field: size}))


def must_pause(cluster: ClusterState, starts: int) -> bool:
    """Whether a pass that has made some progress should stop, to give other requests a turn."""
    return starts >= STARTS_PER_PASS or cluster.time_slice.spent or not is_settled(cluster)


# What blocks a class. A blocked class keeps no other job off any node.


def blocked_by_limit(cluster: ClusterState, job: Job, job_class: JobClass) -> Blocked | None:
    """A limit or array throttle that the job would break wherever it is placed. Nominees count as running."""
    nominations = cluster.timeline.nominations
    return limit_enforcement.block_on_limit(
        cluster, job, job_class.sched_class, None, list(nominations.values()) if nominations else ()
    )


def blocked_by_missing_nodes(cluster: ClusterState, job_class: JobClass) -> Blocked | None:
    """The block for a class whose jobs would not fit on the nodes that are there, even were those idle."""
    sched_class = job_class.sched_class
    node_table = cluster.node_table
    end = cluster.now + job_class.key.min_duration
    usable = sched_class.nodes & node_table.usable
    suitable = node_table.apply_node_filters(usable, sched_class.resolved.request.constraint, end)
    if fits_within(cluster, sched_class, suitable):
        return None
    return Blocked(_reason_for_missing_nodes(cluster, job_class, suitable), NODES_CHANGED)


def _reason_for_missing_nodes(cluster: ClusterState, job_class: JobClass, suitable: NodeBitmap) -> str:
    sched_class = job_class.sched_class
    node_table = cluster.node_table
    usable = sched_class.nodes & node_table.usable

    launchable = (
        sched_class.nodes
        & node_table.autoscaled
        & (node_table.in_service | cluster.autoscaler.nodes_in_backoff(cluster.node_table, cluster.now))
    )
    if launchable:
        long_lived = launchable & cluster.autoscaler.nodes_lasting(
            cluster.node_table, cluster.now, job_class.key.min_duration
        )
        if fits_within(cluster, sched_class, suitable | long_lived):
            return PendingReason.WAITING_FOR_NODES
        if fits_within(cluster, sched_class, suitable | launchable):
            return PendingReason.TIME_LIMIT_OUTLASTS_NODES

    if fits_within(cluster, sched_class, node_table.usable):  # so the node filters are what keeps it out
        filtered_out = usable & ~suitable
        if filtered_out & node_table.idle_powered_off:
            return PendingReason.MAX_POWERED_UP_NODES
        if any(node.status.lease_end for node in node_table.in_order(filtered_out)):
            return PendingReason.TIME_LIMIT_OUTLASTS_NODES
        return PendingReason.FEATURES_NOT_ACTIVE

    if unavailable := sched_class.required & ~node_table.usable:
        names = [node.name for node in node_table.in_order(unavailable)]
        return PendingReason.UNAVAILABLE_NODES.with_details(hostlist.compress(names))
    names = [
        node.name for node in node_table.in_order(usable) if node.resources.total != node.resources.node_class.total
    ]
    if names:
        return PendingReason.WITHDRAWN_GRES.with_details(hostlist.compress(names))
    return PendingReason.NODES_DOWN
