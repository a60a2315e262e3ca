"""The reasons of queued jobs, as they are shown.

A scheduling pass looks only at the first job of each class, so the reasons of the others are worked out when asked for.
"""

from msgspec.structs import replace

from batchyard.sched.model.job import Job
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.policy import licenses, reservation_access
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.state.cluster import ClusterState


def with_reasons(cluster: ClusterState, jobs: list[Job]) -> list[Job]:
    """The jobs with their current reasons. The pending ones are copied, since a query changes no record."""
    queued = cluster.queue.classes_of
    shown = [replace(job) if job.id in queued or job.unmet_dependencies.items else job for job in jobs]
    give_reasons(cluster, shown)
    return shown


def give_reasons(cluster: ClusterState, copies: list[Job]) -> None:
    """Bring the reason and the unmet dependencies of each copy of a job up to date."""
    free_licenses = cluster.licenses.free
    for job in copies:
        if job.unmet_dependencies.items:
            job.unmet_dependencies = cluster.dependencies.outstanding(job)
        if job.id not in cluster.queue.classes_of:
            continue
        job.reason = cluster.queue.reason(job.id)
        may_lack_licenses = free_licenses and job.reason == PendingReason.PRIORITY
        if may_lack_licenses and licenses.select_licenses(job.spec.request, free_licenses) is None:
            job.reason = PendingReason.LICENSES
        if cluster.reservations.by_name and job.reason in (PendingReason.PRIORITY, PendingReason.RESOURCES):
            job.reason = reservation_access.queued_reason(cluster, job) or job.reason
        if job.reason == PendingReason.RESOURCES and _waits_only_for_blocks(cluster, job):
            job.reason = PendingReason.NO_SUITABLE_BLOCK


def _waits_only_for_blocks(cluster: ClusterState, job: Job) -> bool:
    """Whether a job that found no room would have, were its nodes free to be in any blocks."""
    if job.nomination or job.het_id:  # these may wait although there is room
        return False
    for job_class in cluster.queue.classes_of[job.id]:
        sched_class = job_class.sched_class
        if sched_class.topology.blocks and sched_class.resolved.max_nodes > 1:
            without_blocks = sched_class.copy_without_caches()
            without_blocks.topology = sched_class.topology.without_placement_rules()
            end = cluster.now + job_class.key.duration
            if AvailabilityWindow(cluster, job, without_blocks, cluster.now, end).choose(cluster.node_table.usable):
                return True
    return False
