"""Decides whether a pending job may compete for nodes, and gives the reason if it may not."""

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.lifecycle import array_throttle, job_transitions, mail
from batchyard.sched.lifecycle.dependency_rules import Verdict
from batchyard.sched.model.job import Job, JobKind, JobState
from batchyard.sched.model.reservations import DELETED
from batchyard.sched.policy import admission, partitions, selectors, topology
from batchyard.sched.policy.preemption import precedence_of
from batchyard.sched.policy.reservations import reserving
from batchyard.sched.policy.sched_classes import sched_class_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClassKey, SortKey
from batchyard.sched.state.timeline import FOREVER

PROLOG_HOLD = "launch_failed_requeued_held"
NEVER = "DependencyNeverSatisfied"


def review(cluster: ClusterState, job: Job) -> float | None:
    """Returns the time at which to look again."""
    spec, known = job.spec, cluster.node_table.partitions
    last_start = spec.deadline and spec.deadline - (spec.time_min or spec.time_limit or 0)
    if last_start and cluster.now >= last_start:
        job_transitions.end(cluster, job, JobState.DEADLINE, "DeadLine")
        return None
    verdict = cluster.dependencies.review_pending(job)
    if verdict is Verdict.NEVER and not job.held:
        _give_up(cluster, job)
        if job.finished:
            return None
    reason = _own_obstacle(cluster, job, verdict)
    if not reason and not job.eligible_time:
        job.eligible_time = cluster.now
        cluster.mark_dirty(job)
    obstacles = {name: pending_reason_in(cluster, job, known.get(name)) for name in spec.partitions}
    if not reason and all(obstacles.values()):
        reason = obstacles[spec.partitions[0]]
    if first := known.get(spec.partitions[0]):
        job.time_limit = admission.time_limit(spec, first)
    fallback_time, deferred = None, deferred_until(cluster, job)
    reason = reason or "SchedDefer" * (deferred > cluster.now)
    if reason:
        cluster.queue.remove(job.id)
    else:
        open_to_it = [name for name, obstacle in obstacles.items() if not obstacle]
        entries, fallback_time = queue_entries(cluster, job, open_to_it)
        cluster.queue.place(job.id, entries)
        if job.array_id and spec.array_throttle:
            array_throttle.note_queued(cluster, job)
    job.reason = reason or cluster.queue.reason(job.id)
    times = (
        last_start,
        job.not_before,
        deferred,
        fallback_time,
        topology.with_switches_in_force(cluster, job, spec.request)[1],
    )
    return min((time for time in times if time and time > cluster.now), default=None)


def _give_up(cluster: ClusterState, job: Job) -> None:
    """Its dependency can never be met. It stays, in case a parent is requeued, unless it is to be killed."""
    if job.reason != NEVER:
        mail.send(cluster, job, "INVALID_DEPEND", "Invalid dependency")
        cluster.mark_dirty(job)  # with its new reason, so that a restart sends no second mail
    kill = job.spec.kill_on_invalid_dependency
    if kill or (kill is None and "kill_invalid_depend" in cluster.settings.dependency_parameters):
        job_transitions.cancel(cluster, job, 0, NEVER)


def queue_entries(
    cluster: ClusterState, job: Job, names: list[str]
) -> tuple[list[tuple[SortKey, JobClassKey]], float | None]:
    """Where it stands in each partition, and the time at which that changes."""
    spec, entries = job.spec, []
    waived = partitions.waived_limits(cluster, spec)
    request, later = selectors.in_force(cluster, job, names, waived)
    request, patience = topology.with_switches_in_force(cluster, job, request)
    for name in names:
        partition = cluster.node_table.partitions[name]
        sched_class, limit = sched_class_of(cluster, name, request, waived), admission.time_limit(spec, partition)
        if patience and not sched_class.fits_when_idle:  # only a forecast gets here
            sched_class = sched_class_of(cluster, name, replace(request, switches=0), waived)
        duration = limit + min(cluster.node_table.over_time_limit(name), FOREVER) if limit else FOREVER
        owner: tuple[object, ...] = job.owner, spec.account, spec.qos, spec.reservation, spec.warning
        owner += array_throttle.lane_owner(job)
        if job.nomination:  # it waits for its victims, so the jobs that are like it must not wait behind it
            owner += (job.id,)
        precedence, priority = precedence_of(cluster, job, sched_class), cluster.priorities.of(job, partition)
        for each in reserving.sched_classes(cluster, job, sched_class):
            rank = SortKey(-precedence - reserving.PRECEDENCE * bool(each.reservation), -priority, job.id)
            entries.append((rank, JobClassKey(each, duration, min(spec.time_min or duration, duration), owner)))
    return entries, min(later, patience) if later and patience else later or patience


def deferred_until(cluster: ClusterState, job: Job) -> float:
    delay = cluster.settings.batch_delay
    return job.submit_time + delay if delay and job.spec.kind is JobKind.BATCH else 0


def _own_obstacle(cluster: ClusterState, job: Job, verdict: Verdict) -> str:
    if job.held:
        return job.reason if job.reason in (PROLOG_HOLD, DELETED) else f"JobHeld{job.held.capitalize()}"
    if verdict is Verdict.UNDECIDED and job.reason == NEVER:
        return NEVER
    if verdict is not Verdict.MET:
        return NEVER if verdict is Verdict.NEVER else "Dependency"
    if job.not_before > cluster.now:
        return "BeginTime"
    return ""


def pending_reason_in(cluster: ClusterState, job: Job, partition: PartitionConf | None) -> str:
    if not partition or partitions.access_violation(cluster, partition, job.spec, job.owner):
        return partitions.CONFIG
    if partition.state in ("DOWN", "INACTIVE"):
        return f"Partition{partition.state.capitalize()}"
    if breach := partitions.limit_violation(cluster, partition, job.spec):
        return breach.reason
    for policy in cluster.subsystems:
        if hindrance := policy.pending_reason(job, partition):
            return hindrance
    if cluster.licenses.problem(request := job.spec.request):
        return "License request is no longer valid"
    waived = partitions.waived_limits(cluster, job.spec)
    if sched_class_of(
        cluster, partition.name, topology.with_switches_in_force(cluster, job, request)[0], waived
    ).fits_when_idle:
        return ""
    if sched_class_of(cluster, partition.name, request := replace(request, switches=0), waived).fits_when_idle:
        return "Resources"  # it holds out for switches that it cannot get, and keeps nobody else waiting
    if sched_class_of(cluster, partition.name, request := replace(request, select=()), waived).fits_when_idle:
        return selectors.UNMATCHED
    breach = partitions.fit_violation(cluster, partition, request, waived)
    return breach.reason if breach else "BadConstraints"
