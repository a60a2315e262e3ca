"""Keeps the priorities of jobs up to date. policy/priority.py has the formula.

A job's priority is updated whenever the job is queued or changes. Where age or fair share counts, every job is also
updated each PriorityCalcPeriod, in slices, and moved in the queue. That calculation stops while no job is pending.

A pending job accrues age while it is eligible and not held. Under MaxJobsAccrue and the like it must also get a place
among the accruing jobs of its groups, which it keeps until it starts or is held. The periodic calculation takes jobs
in the order of their submission, so a place that falls free goes to the oldest.
"""

from math import inf

from batchyard.conf.records import PartitionConf
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.policy import fairshare, priority
from batchyard.sched.policy.effective_limits import effective_limits
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import SortKey
from batchyard.sched.state.priority import AccrualCounts, calc_period
from batchyard.sched.state.subsystem import Subsystem

_JOBS_PER_TICK = 2000


class PrioritySubsystem(Subsystem):
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._state = cluster.priorities
        self._configured = False  # not while the stored jobs are being added

    @property
    def wake_time(self) -> float:  # type: ignore[override]
        return self._state.wake_time

    def on_reconfigure(self) -> None:
        cluster = self._cluster
        settings = cluster.settings
        state = self._state
        self._configured = True
        self._configure_accrual()
        state.factors = priority.new_factor_cache(cluster)
        state.basic = settings.priority_type == "priority/basic"
        counts_time = any((settings.weight_age, settings.weight_fairshare, state.accrual_limited))
        fixed_weights = (
            settings.weight_association,
            settings.weight_qos,
            settings.weight_partition,
            settings.weight_size,
            settings.weight_tres,
        )
        state.time_dependent = not state.basic and counts_time
        state.weighted = not state.basic and (counts_time or any(fixed_weights))
        state.increase_only = "incr_only" in settings.priority_flags
        state.calculate_running = "calculate_running" in settings.priority_flags
        state.recalculate_at(inf)  # the review of the first pending job brings it about

    def _configure_accrual(self) -> None:
        cluster = self._cluster
        state = self._state
        was_limited = state.accrual_limited
        state.accrue_always = "accrue_always" in cluster.settings.priority_flags
        limit_names = (name for record in cluster.assoc_mgr.associations_and_qos() for name in record.limits)
        state.accrual_limited = not state.accrue_always and any("Accrue" in name for name in limit_names)
        if state.accrual_limited and was_limited:
            return  # each job is counted again when it is reviewed
        state.accruing = AccrualCounts()
        if state.accrual_limited:
            for job in cluster.jobs.values():
                if job.accrue_time:  # it had a place, and keeps it
                    _update_accrual(cluster, job)

    def review_job(self, job: Job) -> None:
        if job.state is JobState.PENDING:  # it may not be queued, and would then never be updated
            update_priority(self._cluster, job)

    def on_job_changed(self, job: Job) -> None:
        if job.state is JobState.PENDING:
            # A queued job is updated when it is queued again, and a task split from a queued array is about to start.
            is_queued = (job.array_id or job.id) in self._cluster.queue.classes_of
            if self._configured and (not is_queued or job.held or not job.multifactor_priority):
                update_priority(self._cluster, job)
        elif self._state.time_dependent and job.id in self._state.accruing.jobs:
            self._state.accruing.discard(job.id)

    def on_clock_shift(self, seconds: float) -> None:
        self._state.recalculate_at(self._cluster.now)

    def tick(self) -> None:
        """Begin the periodic calculation, or do its next slice."""
        cluster = self._cluster
        state = self._state
        if not state.jobs_to_update:
            fairshare.refresh_factors(cluster)
            state.jobs_to_update = list(reversed(cluster.jobs))
        for _ in range(min(_JOBS_PER_TICK, len(state.jobs_to_update))):
            job = cluster.jobs.get(state.jobs_to_update.pop())
            if not job or not priority.is_prioritized(cluster, job):
                continue
            _move_in_queue(cluster, job, update_priority(cluster, job))
            if cluster.time_slice.spent:
                break
        if not state.jobs_to_update:
            is_needed = any(priority.is_prioritized(cluster, job) for job in reversed(cluster.jobs.values()))
            state.wake_time = state.calc_time + calc_period(cluster.settings) if is_needed else inf


def update_queue_priority(cluster: ClusterState, job: Job, partition: PartitionConf) -> int:
    """Update the job's priority, and return the number that orders it in this partition's queue."""
    return priority.queue_priority(job, update_priority(cluster, job).get(partition.name, 0))


def update_priority(cluster: ClusterState, job: Job) -> priority.Deficits:
    """Set the job's priority to the highest among its partitions, and return how far below that it is in each."""
    state = cluster.priorities
    if not state.weighted:
        job.multifactor_priority = priority.unweighted_priority(cluster, job.spec)
        return {}
    if state.time_dependent:
        _update_accrual(cluster, job)
    by_partition = priority.priority_by_partition(cluster, job)
    if state.time_dependent and state.wake_time == inf:
        state.wake_time = state.calc_time + calc_period(cluster.settings)
    old = job.multifactor_priority
    job.multifactor_priority = priority.highest_priority(cluster, job, by_partition)
    # A priority can be calculated afresh after a restart, except under INCR_ONLY, where it depends on the past.
    if state.increase_only and job.multifactor_priority != old and cluster.jobs.get(job.id) is job:
        cluster.mark_dirty(job)
    return priority.deficits(job, by_partition)


def _move_in_queue(cluster: ClusterState, job: Job, deficits: priority.Deficits) -> None:
    if job.het_id:  # its components move together
        cluster.recheck(job.id)
        return
    for job_class in cluster.queue.classes_of.get(job.id, ()):
        sort_key = job_class.members[job.id]
        minus_priority = -priority.queue_priority(job, deficits.get(job_class.sched_class.partition, 0))
        if minus_priority != sort_key.minus_priority:
            job_class.add(SortKey(sort_key.minus_precedence, minus_priority, job.id))
            job_class.update_head()
            cluster.queue.changed = True


def _update_accrual(cluster: ClusterState, job: Job) -> None:
    """Set `Job.accrue_time`: 0 while the job does not accrue age, and else the time since which it has."""
    state = cluster.priorities
    if state.accrue_always or job.state is not JobState.PENDING or not job.eligible_time:
        return
    if state.accruing.jobs:
        state.accruing.discard(job.id)
    accrues = not job.held and job.not_before <= cluster.now
    if accrues and state.accrual_limited:
        accrues = _take_accrual_place(cluster, job)
    accrue_time = job.accrue_time
    if not accrues:
        accrue_time = 0
    elif accrue_time == 0:
        accrue_time = cluster.now
    elif accrue_time is None and state.accrual_limited:  # the record must show that the job has a place
        accrue_time = job.eligible_time
    if accrue_time != job.accrue_time:
        job.accrue_time = accrue_time
        cluster.mark_dirty(job)


def _take_accrual_place(cluster: ClusterState, job: Job) -> bool:
    """Count the job among the accruing ones, if it was before or the limits have room. Return whether it is.

    An array's pending tasks are one record, so they begin to accrue together, and then each of them counts.
    """
    accruing = cluster.priorities.accruing
    limits = effective_limits(cluster, job.spec, job.owner.uid, None)
    if not job.accrue_time and any(accruing.by_group[limit.group] >= limit.amount for limit in limits.on_accrue):
        return False
    accruing.add(job.id, limits.groups, job.task_count)
    return True
