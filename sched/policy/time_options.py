"""Whether the options of a job that are about time agree with each other, and with the clock."""

from batchyard.conf.records import Settings
from batchyard.conf.values.times import MAX_TIMESTAMP
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.replies import BAD_ARGUMENT, Refused
from batchyard.sched.policy.partitions import BAD_TIME_LIMIT

_BAD_TIME_MIN = "Invalid time-min specification (exceeds job's time or other limits)"


def check_times(spec: JobSpec, now: float) -> None:
    if not (0 <= spec.begin <= MAX_TIMESTAMP and 0 <= spec.deadline <= MAX_TIMESTAMP):  # NaN fails this too
        raise Refused(BAD_ARGUMENT, "the begin time or the deadline is out of range")
    if spec.time_limit and spec.time_min > spec.time_limit:
        raise Refused(_BAD_TIME_MIN, "--time-min is more than --time")
    if not spec.deadline:
        return
    if spec.begin > spec.deadline:
        raise Refused("Incompatible begin and deadline time specification")
    earliest_end = max(now, spec.begin) + (spec.time_min or spec.time_limit or 0)
    if spec.deadline < earliest_end:
        raise Refused(_BAD_TIME_MIN if spec.time_min else BAD_TIME_LIMIT, "the job could not end before its deadline")


def time_until_deadline(spec: JobSpec, now: float) -> int:
    """The longest time limit for a job that starts now. Like any other it is in whole minutes, if there is one left."""
    seconds = max(1, int(spec.deadline) - int(now))
    return seconds - seconds % 60 if seconds >= 60 else seconds


def check_sample_interval(spec: JobSpec, settings: Settings) -> None:
    """A job that asks for memory may be sampled more often than the conf says, but not less."""
    request = spec.request
    asks_for_memory = request.mem_per_node or request.mem_per_cpu or request.mem_per_gpu
    if spec.sample_interval is None or not (asks_for_memory and settings.sample_interval):
        return
    if not 0 < spec.sample_interval <= settings.sample_interval:
        detail = f"a job with a memory limit is sampled at least every {settings.sample_interval} s"
        raise Refused("Invalid accounting frequency requested", detail)
