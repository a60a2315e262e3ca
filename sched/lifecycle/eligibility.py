"""Whether a pending job may compete for nodes. One that may is put in the queue, and any other gets a reason.

`review` takes the first reason that applies:

1. The job's own: a hold, a dependency or a begin time. A job with none of these is eligible.
2. That of its first partition, if none of its partitions lets it queue.
3. The delay of new batch jobs under batch_sched_delay.

The components of a heterogeneous job are queued all or none, side by side, at the place of the one that would be last.

The reasons of a job in the queue, such as Resources and Priority, come from the scheduling passes.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.lifecycle import arrays, dependencies, job_transitions, notifications
from batchyard.sched.lifecycle.priority_updates import update_queue_priority
from batchyard.sched.model.job import ADMIN_HOLD, Job, JobKind, JobState
from batchyard.sched.model.reasons import EndReason, PendingReason
from batchyard.sched.policy import licenses, partitions, reservation_access, selectors, topology
from batchyard.sched.policy.preemption import precedence_of
from batchyard.sched.policy.priority import preview_queue_priority
from batchyard.sched.policy.sched_classes import sched_class_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.dependencies import FAILED, MET, UNKNOWN, DependencyStatus
from batchyard.sched.state.pending_queue import JobClassKey, SortKey
from batchyard.sched.state.timeline import FOREVER

_HOLDS_WITH_OWN_REASON = (
    PendingReason.HELD_AFTER_PROLOG_FAILURE,
    PendingReason.HELD_AFTER_REQUEUE,
    PendingReason.RESERVATION_DELETED,
)
_PARTITION_STATE_REASONS = {"DOWN": PendingReason.PARTITION_DOWN, "INACTIVE": PendingReason.PARTITION_INACTIVE}


class QueueEntries(NamedTuple):
    """Where a job stands in the queue: one entry for each partition and reservation that it could run in."""

    entries: list[tuple[SortKey, JobClassKey]]
    valid_until: float | None  # when it falls back to another selector, or stops waiting for its switches


class _Eligibility(NamedTuple):
    reason: str | None  # why the job may not queue, if it may not
    open_partitions: list[str]
    change_times: tuple[float | None, ...]  # when time alone may change this


def review(cluster: ClusterState, job: Job) -> float | None:
    """Bring a pending job's reason and its place in the queue up to date. Return when to review it again."""
    if job.het_id:
        return _review_components(cluster, job)
    eligibility = _assess(cluster, job)
    if not eligibility:
        return None
    if eligibility.reason:
        _keep_out_of_queue(cluster, job, eligibility.reason)
        return _next_time(cluster, eligibility.change_times)
    entries, valid_until = queue_entries(cluster, job, eligibility.open_partitions, update_queue_priority)
    _enqueue(cluster, job, entries)
    return _next_time(cluster, (*eligibility.change_times, valid_until))


def _review_components(cluster: ClusterState, job: Job) -> float | None:
    """The first pending component of a heterogeneous job is reviewed for all. After a requeue, some may be late."""
    pending = [each for each in cluster.components_of(job) if each.state is JobState.PENDING]
    if job is not pending[0]:
        cluster.recheck(pending[0].id)
        return None
    assessed = []
    for component in pending:
        eligibility = _assess(cluster, component)
        if not eligibility:  # all have ended with it
            return None
        assessed.append((component, eligibility))
    times = [time for _, eligibility in assessed for time in eligibility.change_times]

    if len(pending) < job.het_size or any(eligibility.reason for _, eligibility in assessed):
        for component, eligibility in assessed:
            _keep_out_of_queue(cluster, component, eligibility.reason or PendingReason.WAITING_FOR_COMPONENT)
        return _next_time(cluster, times)

    own_places = [
        queue_entries(cluster, component, eligibility.open_partitions, update_queue_priority)
        for component, eligibility in assessed
    ]
    last_place = max(min(sort_key for sort_key, _ in each.entries) for each in own_places)
    for component, (entries, valid_until) in zip(pending, own_places, strict=True):
        sort_key = last_place._replace(job_id=component.id)
        _enqueue(cluster, component, [(sort_key, class_key) for _, class_key in entries])
        times.append(valid_until)
    return _next_time(cluster, times)


def _next_time(cluster: ClusterState, times: Iterable[float | None]) -> float | None:
    return min((time for time in times if time and time > cluster.now), default=None)


def _keep_out_of_queue(cluster: ClusterState, job: Job, reason: str) -> None:
    cluster.queue.remove(job.id)
    job.reason = reason
    job.blocked_reason = reason


def _assess(cluster: ClusterState, job: Job) -> _Eligibility | None:
    """Whether the job may queue; None if it has ended instead.

    This ends a job that can no longer meet its deadline, cancels one whose dependency has failed if it asked for
    that, and gives the job the time limit that it would have in its first partition.
    """
    spec = job.spec
    latest_start = spec.deadline - (spec.time_min or spec.time_limit or 0) if spec.deadline else 0
    if latest_start and cluster.now >= latest_start:
        job_transitions.end(cluster, job, JobState.DEADLINE, EndReason.DEADLINE)
        return None
    dependency_status = dependencies.review(cluster, job)
    if job.array_id:
        cluster.arrays[job.array_id].never_satisfied.discard(job.id)
    if dependency_status is FAILED and not job.held:
        _on_dependency_failed(cluster, job)
        if job.finished:
            return None

    reason = _ineligibility_reason(cluster, job, dependency_status)
    if not reason and not job.eligible_time:
        job.eligible_time = cluster.now
        cluster.mark_dirty(job)

    known = cluster.node_table.partitions
    partition_reasons = {name: pending_reason_in(cluster, job, known.get(name)) for name in spec.partitions}
    open_partitions = [name for name, partition_reason in partition_reasons.items() if not partition_reason]
    if not reason and not open_partitions:
        reason = partition_reasons[spec.partitions[0]]
    if first_partition := known.get(spec.partitions[0]):
        job.time_limit = partitions.time_limit(spec, first_partition)

    deferral_end = deferred_until(cluster, job)
    if not reason and deferral_end > cluster.now:
        reason = PendingReason.SCHED_DEFER

    _, switch_wait_end = topology.with_switches_in_force(cluster, job, spec.request)
    return _Eligibility(reason, open_partitions, (latest_start, job.not_before, deferral_end, switch_wait_end))


def _on_dependency_failed(cluster: ClusterState, job: Job) -> None:
    """The job stays pending, in case a parent is requeued, unless it is to be killed on an invalid dependency."""
    kill = job.spec.kill_on_invalid_dependency
    if kill is None:
        kill = "kill_invalid_depend" in cluster.settings.dependency_parameters
    if job.array_id:
        cluster.arrays[job.array_id].never_satisfied.add(job.id)
    if job.reason != PendingReason.DEPENDENCY_NEVER_SATISFIED:
        notifications.mail(cluster, job, "INVALID_DEPEND", "Invalid dependency")
        if not kill:
            notifications.notify_of_failed_dependency(cluster, job)
        cluster.mark_dirty(job)  # with its new reason, so that a restart sends no second mail
    if kill:
        job_transitions.cancel(cluster, job, by_uid=0, reason=PendingReason.DEPENDENCY_NEVER_SATISFIED)


def _ineligibility_reason(cluster: ClusterState, job: Job, dependency_status: DependencyStatus) -> str | None:
    if job.held:
        if job.reason in _HOLDS_WITH_OWN_REASON:
            return job.reason
        return PendingReason.HELD_BY_ADMIN if job.held == ADMIN_HOLD else PendingReason.HELD_BY_USER
    if dependency_status is FAILED:
        return PendingReason.DEPENDENCY_NEVER_SATISFIED
    if dependency_status is UNKNOWN and job.reason == PendingReason.DEPENDENCY_NEVER_SATISFIED:
        return job.reason  # as after a restart, until the store has answered
    if dependency_status is not MET:
        return PendingReason.DEPENDENCY
    if job.not_before > cluster.now:
        return PendingReason.BEGIN_TIME
    return None


def deferred_until(cluster: ClusterState, job: Job) -> float:
    """When the delay of a new batch job ends; 0 if it has none."""
    delay = cluster.settings.batch_delay
    return job.submit_time + delay if delay and job.spec.kind is JobKind.BATCH else 0


def pending_reason_in(cluster: ClusterState, job: Job, partition: PartitionConf | None) -> str:
    """Why the job may not queue in the partition, which is None if it no longer exists. Empty if the job may."""
    if not partition or partitions.access_violation(cluster, partition, job.spec, job.owner):
        return PendingReason.PARTITION_CONFIG
    if partition.state in _PARTITION_STATE_REASONS:
        return _PARTITION_STATE_REASONS[partition.state]
    if violation := partitions.limit_violation(cluster, partition, job.spec):
        return violation.reason
    for subsystem in cluster.subsystems:
        if reason := subsystem.pending_reason(job, partition):
            return reason
    if licenses.reject_reason(cluster, job.spec.request):
        return PendingReason.INVALID_LICENSES

    waived = partitions.waived_limits(cluster, job.spec)
    request, _ = topology.with_switches_in_force(cluster, job, job.spec.request)
    if sched_class_of(cluster, partition.name, request, waived).fits_when_idle:
        return ""
    return _reason_for_no_fit(cluster, job, partition, waived)


def _reason_for_no_fit(cluster: ClusterState, job: Job, partition: PartitionConf, waived: tuple[str, ...]) -> str:
    """For a job that would not fit even on an idle partition. Its conditions are dropped one by one until it does."""
    request = replace(job.spec.request, switches=0)
    if sched_class_of(cluster, partition.name, request, waived).fits_when_idle:
        return PendingReason.RESOURCES  # it waits for switches that it cannot get, and keeps no other job waiting
    request = replace(request, select=())
    if sched_class_of(cluster, partition.name, request, waived).fits_when_idle:
        return PendingReason.NO_MATCHING_NODES
    violation = partitions.fit_violation(cluster, partition, request, waived)
    return violation.reason if violation else PendingReason.BAD_CONSTRAINTS


def _enqueue(cluster: ClusterState, job: Job, entries: list[tuple[SortKey, JobClassKey]]) -> None:
    if len(job.spec.request.select) > 1:
        cluster.selector_fallback_jobs.add(job.id)
    cluster.queue.place(job.id, entries)
    if job.array_id and job.spec.array_throttle:
        arrays.on_throttled_task_queued(cluster, job)
    job.reason = cluster.queue.reason(job.id)


def queue_entries(
    cluster: ClusterState,
    job: Job,
    partition_names: list[str],
    priority_in: Callable[[ClusterState, Job, PartitionConf], int] = preview_queue_priority,
) -> QueueEntries:
    """Where the job would stand in the queue of these partitions. With the default `priority_in` it changes nothing."""
    spec = job.spec
    waived = partitions.waived_limits(cluster, spec)
    request, next_fallback_time = selectors.with_selectors_in_force(cluster, job, partition_names, waived)
    request, switch_wait_end = topology.with_switches_in_force(cluster, job, request)
    policy_key = _policy_key(job)
    entries = []
    for name in partition_names:
        partition = cluster.node_table.partitions[name]
        sched_class = sched_class_of(cluster, name, request, waived)
        if switch_wait_end and not sched_class.fits_when_idle:  # only a will-run test gets here
            sched_class = sched_class_of(cluster, name, replace(request, switches=0), waived)
        time_limit = partitions.time_limit(spec, partition)
        overrun = cluster.over_time_limit(name)
        duration = time_limit + overrun if time_limit else FOREVER
        min_duration = min(spec.time_min + overrun, duration) if spec.time_min else duration
        precedence = precedence_of(cluster, job, sched_class)
        priority = priority_in(cluster, job, partition)
        for variant in reservation_access.queued_sched_classes(cluster, job, sched_class):
            reservation_bonus = reservation_access.RESERVATION_PRECEDENCE if variant.advance_reservation else 0
            sort_key = SortKey(-(precedence + reservation_bonus), -priority, job.id)
            entries.append((sort_key, JobClassKey(variant, duration, min_duration, policy_key)))
    if next_fallback_time and switch_wait_end:
        return QueueEntries(entries, min(next_fallback_time, switch_wait_end))
    return QueueEntries(entries, next_fallback_time or switch_wait_end)


def _policy_key(job: Job) -> tuple[object, ...]:
    """All that policies tell jobs apart by, besides the request. Jobs that differ in it are in different classes."""
    spec = job.spec
    key: tuple[object, ...] = (job.owner, spec.account, spec.qos, spec.reservation, spec.warning)
    if job.array_id and spec.array_throttle:
        key += (job.array_id, spec.array_throttle)
    if job.nomination or job.het_id:  # the jobs that are like it need not wait for its victims or its other components
        key += (job.id,)
    return key
