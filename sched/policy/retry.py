"""Whether a run that has ended is retried under `sbatch --retry`, when, and with how much memory and time.

A retry is a requeue, so dependents, `sbatch --wait` and mail never see the run that failed as the job's result.

--retry-grow multiplies what the run ran out of. The job must still be able to start afterwards, so the new amount is
the largest, up to that product, with which some partition would queue the job. It is found by bisection.
"""

from bisect import bisect_left
from collections.abc import Callable
from math import ceil

from msgspec.structs import replace

from batchyard.sched.model.job import Job, JobSpec, JobState
from batchyard.sched.model.retry import RetryCause
from batchyard.sched.model.spec_fields import with_spec_fields
from batchyard.sched.model.validation import MEMORY_FIELDS
from batchyard.sched.policy import limits, partitions
from batchyard.sched.state.cluster import ClusterState

FIRST_BACKOFF_SECONDS = 4  # it doubles with each retry
MAX_BACKOFF_SECONDS = 600

_MAX_AMOUNT = 2**31 - 1  # of MiB or seconds
_TIME_LIMIT_TOLERANCE = 1  # seconds; a supervisor enforces the limit by its own clock

_CAUSE_OF_STATE = {
    JobState.FAILED: RetryCause.FAILURE,
    JobState.OUT_OF_MEMORY: RetryCause.OUT_OF_MEMORY,
    JobState.TIMEOUT: RetryCause.TIMEOUT,
    JobState.NODE_FAIL: RetryCause.NODE_FAILURE,
}


def cause_to_retry(job: Job, state: JobState, now: float) -> RetryCause | None:
    """For a running job that is about to end in this state. None if that is to be its result."""
    policy = job.spec.retry
    cause = _CAUSE_OF_STATE.get(state)
    if not policy or cause not in policy.causes or job.retries >= policy.retries or job.killed_by_user:
        return None
    if cause is RetryCause.TIMEOUT and not 0 < job.time_limit_end <= now + _TIME_LIMIT_TOLERANCE:
        return None  # its reservation has ended or its account's time is used up, so it could not start again
    if not _can_meet_deadline(job.spec, start_time=now + backoff_seconds(job.retries + 1)):
        return None
    return cause


def backoff_seconds(retry: int) -> int:
    """The wait before a retry. The first has the number 1."""
    return min(MAX_BACKOFF_SECONDS, FIRST_BACKOFF_SECONDS << (retry - 1))


def _can_meet_deadline(spec: JobSpec, start_time: float) -> bool:
    return not spec.deadline or start_time + (spec.time_min or spec.time_limit or 0) < spec.deadline


# Growth


def spec_for_retry(cluster: ClusterState, ended: Job) -> JobSpec:
    policy = ended.spec.retry
    if policy and ended.retry_cause is RetryCause.OUT_OF_MEMORY:
        return _with_more_memory(cluster, ended, policy.memory_growth)
    if policy and ended.retry_cause is RetryCause.TIMEOUT:
        return _with_more_time(cluster, ended, policy.time_growth)
    return ended.spec


def _with_more_memory(cluster: ClusterState, ended: Job, factor: float) -> JobSpec:
    """The option by which the job asked for memory grows. One that took the default grows from what it was given."""
    request = ended.spec.request
    field = next((name for name in MEMORY_FIELDS if getattr(request, name)), "mem_per_node")
    amount = getattr(request, field)
    if amount is None:
        amount = max(allocated.resources.memory for allocated in ended.placement)
    return _grown(cluster, ended, amount, factor, lambda memory: with_spec_fields(ended.spec, {field: memory}))


def _with_more_time(cluster: ClusterState, ended: Job, factor: float) -> JobSpec:
    """A limit in whole minutes stays in whole minutes."""
    seconds = ended.spec.time_limit or ended.time_limit or 0
    unit = 1 if seconds % 60 else 60
    return _grown(cluster, ended, seconds // unit, factor, lambda units: replace(ended.spec, time_limit=units * unit))


def _grown(
    cluster: ClusterState, ended: Job, amount: int, factor: float, spec_with: Callable[[int], JobSpec]
) -> JobSpec:
    """The spec with the largest amount that could start, or the old spec if there is no larger one."""
    larger = range(amount + 1, min(ceil(amount * factor), _MAX_AMOUNT) + 1)
    if larger and _could_start(cluster, ended, spec_with(larger[-1])):
        return spec_with(larger[-1])
    allowed = bisect_left(larger, True, key=lambda each: not _could_start(cluster, ended, spec_with(each)))
    return spec_with(larger[allowed - 1]) if allowed else ended.spec


def _could_start(cluster: ClusterState, ended: Job, spec: JobSpec) -> bool:
    """Whether a run with this spec is within the limits of some partition, and fits its nodes when those are idle."""
    if not _can_meet_deadline(spec, start_time=cluster.now + backoff_seconds(ended.retries + 1)):
        return False
    next_run = Job(ended.id, spec, ended.owner, cluster.now)
    for name in spec.partitions:
        partition = cluster.node_table.partitions.get(name)
        if not partition or partitions.limit_violation(cluster, partition, spec):
            continue
        if cluster.limits.active and limits.pending_reason(cluster, next_run, partition):
            continue
        if partitions.sched_class_in(cluster, spec, partition).fits_when_idle:
            return True
    return False
