"""Enforces the limits of associations and QOSs as jobs start and end, and as time passes.

It has three tasks:

  - Counting. Whenever a job changes, its old `JobUsage` is taken out of its groups' sums and its new one is added.
    So each `GroupUsage` is always the sum of `LimitState.jobs`. Nothing is stored: a restart counts every job again.
  - Blocking. A class of jobs that would break a limit leaves the queue until the group's usage falls. Where time alone
    may help, through decay or as running jobs near their ends, it also returns after each PriorityCalcPeriod.
  - Ending. Unless AccountingStorageEnforce has `safe`, a job may start with little time left in GrpTRESMins, GrpWall or
    MaxTRESMins. It times out when that is used up.
"""

from collections.abc import Hashable, Sequence
from math import inf

from batchyard.conf.records import PartitionConf
from batchyard.sched.lifecycle import arrays, job_transitions
from batchyard.sched.model.events import LogEvent
from batchyard.sched.model.job import Identity, Job, JobSpec, JobState
from batchyard.sched.model.resources import Selection
from batchyard.sched.model.tres import JOB_COUNT
from batchyard.sched.policy import limits
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.policy.shared_gpus import round_up_gpus, shared_gpus_of
from batchyard.sched.policy.tres import allocated_tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import NO_USAGE, GroupKey, GroupUsage, JobUsage, LimitCache, LimitKind, TresLimit
from batchyard.sched.state.pending_queue import Blocked
from batchyard.sched.state.priority import calc_period
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.subsystem import Subsystem
from batchyard.sched.state.timeline import FOREVER, BackfillReservation

_SUBMITTED_STATES = frozenset({JobState.PENDING, JobState.RUNNING, JobState.SUSPENDED, JobState.REQUEUED})
_GROUP_LIMIT_GRACE = 30  # seconds that jobs may run on once their group's time is used up, as between Slurm's checks


class LimitSubsystem(Subsystem):
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._state = cluster.limits

    @property
    def wake_time(self) -> float:  # type: ignore[override]
        return self._state.wake_time

    def on_reconfigure(self) -> None:
        """The sums stay until `review_job` has counted each job again, so the limits on submission never lapse."""
        state = self._state
        state.cache = LimitCache()
        state.ending_limits.clear()
        state.timed_waits.clear()
        state.gpu_waiters.clear()
        state.active = _is_any_limit_set(self._cluster)
        if not state.active:
            state.groups.clear()
            state.jobs.clear()

    def review_job(self, job: Job) -> None:
        cluster = self._cluster
        if not self._state.active:
            return
        if job.state is JobState.PENDING and job.spec.time_limit is None:
            spec = limits.narrow_to_limits(cluster, job.spec, job.owner.uid)
            if spec is not job.spec:
                job.spec = spec
                cluster.mark_dirty(job)
        _count_job_afresh(cluster, job)  # the billing weights may be new

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        return limits.admit(self._cluster, spec, owner, job) if self._state.active else spec

    def pending_reason(self, job: Job, partition: PartitionConf) -> str:
        return limits.pending_reason(self._cluster, job, partition) if self._state.active else ""

    def on_job_changed(self, job: Job) -> None:
        state = self._state
        if not state.active:
            return
        _count_job(self._cluster, job)
        if state.gpu_waiters and job.state is not JobState.RUNNING:
            for allocation in job.placement:
                self._cluster.queue.unblock(state.gpu_waiters.pop(allocation.node, ()))

    def on_job_resized(self, job: Job) -> None:
        state = self._state
        if state.active:
            _count_job_afresh(self._cluster, job)
            self._cluster.queue.unblock([state.groups[group] for group in state.jobs.get(job.id, NO_USAGE).groups])

    def on_array_split(self, meta: Job, job: Job) -> None:
        if self._state.active:  # the array's record stands for fewer tasks now
            _count_job(self._cluster, meta)

    def on_clock_shift(self, seconds: float) -> None:
        cluster = self._cluster
        for job_id in list(self._state.jobs):
            _count_job(cluster, cluster.jobs[job_id])
        self._state.wake_time = cluster.now

    def tick(self) -> None:
        cluster = self._cluster
        state = self._state
        cluster.queue.unblock(state.timed_waits)
        state.timed_waits = set()
        state.wake_time = inf
        for job_id, ending_limits in list(state.ending_limits.items()):
            _end_if_used_up(cluster, cluster.jobs[job_id], ending_limits)
        for job_id in state.ending_limits:
            _schedule_time_check(cluster, cluster.jobs[job_id])


def _is_any_limit_set(cluster: ClusterState) -> bool:
    assoc_mgr = cluster.assoc_mgr
    if any(qos.limits or qos.usage_threshold for qos in assoc_mgr.qos.values()):
        return True
    enforced = "limits" in cluster.settings.enforce
    return enforced and any(association.limits for association in assoc_mgr.associations.values())


# Blocking


def block_on_limit(
    cluster: ClusterState,
    job: Job,
    sched_class: SchedClass,
    selection: Selection | None = None,
    planned: Sequence[BackfillReservation] = (),
) -> Blocked | None:
    """If the job would break a limit or its array's throttle, return what to block it on, and arrange to wake it."""
    if job.spec.array_throttle and (blocked := arrays.check_throttle(cluster, job, planned)):
        return blocked
    if not cluster.limits.active:
        return None
    violation = limits.find_violation(cluster, job, sched_class, selection, planned)
    if not violation:
        return None
    return register_wait(cluster, violation.reason, violation.wake_on, violation.timed)


def register_wait(cluster: ClusterState, reason: str, wake_on: Hashable, timed: bool = True) -> Blocked:
    """Arrange to unblock the jobs that wait on `wake_on`; if `timed`, after a PriorityCalcPeriod at the latest."""
    state = cluster.limits
    if isinstance(wake_on, GroupUsage) and wake_on.shared_gpus:
        # Anyone's job may end and leave room on the group's GPUs. So may a backfill reservation or a reservation, whose
        # ends are not reported here.
        timed = True
        for gpu in wake_on.shared_gpus["gres/gpu"]:
            state.gpu_waiters.setdefault(gpu.node, set()).add(wake_on)
    if timed:
        state.timed_waits.add(wake_on)
        state.wake_time = min(state.wake_time, cluster.now + calc_period(cluster.settings))
    return Blocked(reason, wake_on)


# Counting


def _count_job_afresh(cluster: ClusterState, job: Job) -> None:
    """As `_count_job`, but the job's resources are added up again."""
    old = cluster.limits.jobs.pop(job.id, NO_USAGE)
    for group in old.groups:
        cluster.limits.groups[group].remove(old)
    _count_job(cluster, job)


def _count_job(cluster: ClusterState, job: Job) -> None:
    """Bring the job's part of its groups' sums up to date. A pending job counts in all its partitions."""
    state = cluster.limits
    partitions = cluster.node_table.partitions
    first_name, *other_names = [job.partition] if job.partition else job.spec.partitions
    job_limits = effective_limits(cluster, job.spec, job.owner.uid, partitions.get(first_name))
    groups = job_limits.groups
    for name in other_names:
        groups |= effective_limits(cluster, job.spec, job.owner.uid, partitions.get(name)).groups

    old = state.jobs.pop(job.id, NO_USAGE)
    new = job_usage(cluster, job, groups, job_limits.usage_factor, old) if groups else NO_USAGE
    if new.submitted or new.nodes:
        state.jobs[job.id] = new
    if new == old:
        return
    for group in old.groups:
        state.groups[group].remove(old)
    for group in new.groups:
        state.groups[group].add(new)

    if old.nodes and not new.nodes:
        cluster.queue.unblock([state.groups[group] for group in old.groups])
    elif old.nodes and new.end_time < old.end_time:  # it holds as much as before, but has less time to run
        usages = [state.groups[group] for group in old.groups]
        cluster.queue.unblock([usage for usage in usages if usage in state.timed_waits])

    state.ending_limits.pop(job.id, None)
    if new.end_time and new.usage_factor and "safe" not in cluster.settings.enforce:
        ending_limits = [limit for limit in job_limits.on_start if _can_end_jobs(limit) and new.tres.get(limit.tres)]
        if ending_limits:
            state.ending_limits[job.id] = ending_limits
            _schedule_time_check(cluster, job)


def job_usage(
    cluster: ClusterState, job: Job, groups: frozenset[GroupKey], usage_factor: float, old: JobUsage
) -> JobUsage:
    """Return what the job adds to its groups now. Its resources are added up once, and then taken from `old`."""
    submitted = job.task_count if job.state in _SUBMITTED_STATES else 0
    if not job.holds_nodes:
        return JobUsage(groups, submitted)
    tres = old.tres
    shared_gpus = old.shared_gpus
    if not tres:
        partition = cluster.node_table.partitions.get(job.partition)
        shared_gpus = shared_gpus_of(cluster, job.placement)
        tres = round_up_gpus(allocated_tres(cluster, partition, job.placement, job.licenses), shared_gpus)
    if job.billing is not None:
        tres["billing"] = job.billing
    end_time = job.time_limit_end or job.start_time + FOREVER
    return JobUsage(
        groups,
        submitted,
        tres,
        old.nodes or tuple(job.nodes),
        shared_gpus,
        usage_factor,
        end_time=end_time if job.state is JobState.RUNNING else 0,
        suspended_time_left=end_time - job.suspend_time if job.state is JobState.SUSPENDED else 0,
    )


# Ending


def _can_end_jobs(limit: TresLimit) -> bool:
    """GrpTRESMins, GrpWall and MaxTRESMins can. MaxWall has been applied to the job's own time limit."""
    return limit.kind is LimitKind.TIME_USED or (limit.kind is LimitKind.TIME_PER_JOB and limit.tres != JOB_COUNT)


def _end_if_used_up(cluster: ClusterState, job: Job, ending_limits: list[TresLimit]) -> None:
    for limit in ending_limits:
        if _seconds_until_used_up(cluster, job, limit) <= 0:
            cluster.effects.append(LogEvent(f"has used up {limit.reason}", job.id, cluster.now))
            job_transitions.end_at_time_limit(cluster, job)
            return


def _schedule_time_check(cluster: ClusterState, job: Job) -> None:
    state = cluster.limits
    seconds = min(_seconds_until_used_up(cluster, job, limit) for limit in state.ending_limits[job.id])
    state.wake_time = min(state.wake_time, cluster.now + max(1, seconds))


def _seconds_until_used_up(cluster: ClusterState, job: Job, limit: TresLimit) -> float:
    """Estimate at the present rate of use, and without decay."""
    now = cluster.now
    usage = cluster.limits.jobs[job.id]
    if limit.kind is LimitKind.TIME_PER_JOB:
        seconds = limit.amount / (usage.tres[limit.tres] * usage.usage_factor) - job.elapsed(now)
        return seconds if now + seconds < usage.end_time else inf
    counter = cluster.usage.counter(limit.counter)
    left = limit.amount - counter.read_for_limit(limit.tres, now)
    return left / (counter.rate_for_limit(limit.tres) or 1e-9) + _GROUP_LIMIT_GRACE
