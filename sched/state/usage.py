"""Past usage: the TRES-seconds that the jobs of each association and QOS have used, with decay.

Fair share and the limits on time read these counters. lifecycle/usage_accounting.py charges jobs to them and stores
them.

Method. A counter holds its value at one time, `as_of`, and the rate at which its running jobs add to that. A job's
start or end changes the rate, and so time passes at no cost for each job:

    value(now) = (base + rate * (now - as_of)) * 0.5 ** ((now - as_of) / half_life)

`settle` moves `as_of` to the present. The formula decays all that was added since `as_of` as though it had been added
at `as_of`. A counter with running jobs is settled every PriorityCalcPeriod, which keeps that error small.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from batchyard.sched.model.accounts import Association, Qos
from batchyard.sched.model.fairshare import UsageRecord
from batchyard.sched.model.job import Job
from batchyard.sched.model.tres import Tres
from batchyard.sched.state.limits import GpuId, SharedGpus

# Counters are stored under their names, so these must not change.
ROOT_COUNTER = "root"
ASSOCIATION_PREFIX = "association "
QOS_PREFIX = "qos "
USER_PREFIX = "user "  # for a user who has no association


def counter_name(record: Association | Qos) -> str:
    if isinstance(record, Qos):
        return f"{QOS_PREFIX}{record.name}"
    return f"{ASSOCIATION_PREFIX}{record.id}" if record.parent else ROOT_COUNTER


def job_counter_name(job: Job) -> str:
    """Return the name of the counter that is the job's leaf in the fair-share tree."""
    if job.spec.association:
        return f"{ASSOCIATION_PREFIX}{job.spec.association}"
    return f"{USER_PREFIX}{job.owner.name or job.owner.uid}"


class UsageCounter:
    """The decaying TRES-seconds of one association, QOS or user.

    Limits count all of a shared GPU, once, whereas billing counts the jobs' fractions. So the counter also keeps the
    rest of those GPUs, which its jobs do not hold, as a TRES of its own.
    """

    __slots__ = ("_base", "_gpu_usage_factors", "_rates", "as_of", "half_life", "name", "running_jobs")

    def __init__(self, record: UsageRecord, half_life: int = 0) -> None:
        self.name = record.name
        self.as_of = record.as_of
        self.half_life = half_life  # in seconds; 0 for no decay
        self.running_jobs = 0
        self._base: Tres = defaultdict(float, record.seconds)  # where the line from the present rates meets `as_of`
        self._rates: Tres = defaultdict(float)
        # By TRES name and shared GPU, the UsageFactor of each job that runs on it.
        self._gpu_usage_factors: dict[str, dict[GpuId, tuple[float, ...]]] = {}

    def read(self, tres_name: str, now: float) -> float:
        elapsed = max(0.0, now - self.as_of)
        decay: float = 0.5 ** (elapsed / self.half_life) if self.half_life else 1
        return max(0.0, self._base.get(tres_name, 0) + self._rates.get(tres_name, 0) * elapsed) * decay

    def read_all(self, now: float) -> Tres:
        return {name: self.read(name, now) for name in self._base}

    def read_for_limit(self, tres_name: str, now: float) -> float:
        """Read the usage with each shared GPU counted as a whole one."""
        return self.read(tres_name, now) + self.read(_rest_of(tres_name), now)

    def rate_for_limit(self, tres_name: str) -> float:
        return self._rates.get(tres_name, 0) + self._rates.get(_rest_of(tres_name), 0)

    def set(self, seconds: Tres, now: float) -> None:
        self._base = defaultdict(float, dict.fromkeys(self._rates, 0.0) | seconds)
        self.as_of = max(now, self.as_of)

    def settle(self, now: float) -> UsageRecord:
        """Move `as_of` to the present, and return the record to store."""
        self.set(self.read_all(now), now)
        return UsageRecord(self.name, self.as_of, dict(self._base))

    def change_rates(self, rates: Tres, sign: int, time: float) -> None:
        """A job starts (`sign` is +1) or stops (-1) at this time. What lies before `as_of` is counted already."""
        delay = max(0.0, time - self.as_of)
        own_rates = self._rates
        base = self._base
        for name, rate in rates.items():
            own_rates[name] += sign * rate
            base[name] -= sign * rate * delay  # so that the value at `time` stays as it is
        self.running_jobs += sign
        if not self.running_jobs:
            own_rates.clear()  # only rounding errors are left

    def change_shared_gpus(
        self, tres_name: str, fractions: Mapping[GpuId, float], usage_factor: float, sign: int, time: float
    ) -> None:
        """A job starts or stops sharing these GPUs. Such changes must come in the order of their times.

        A shared GPU is charged at the highest UsageFactor among the jobs on it.
        """
        factors_by_gpu = self._gpu_usage_factors.setdefault(tres_name, {})
        rate = -sign * usage_factor * sum(fractions.values())  # `change_rates` counts the fractions themselves
        own_factor = (usage_factor,)  # one object for all the GPUs that the job has to itself, which may be thousands
        for gpu in fractions:
            others = factors_by_gpu.pop(gpu, ())
            if sign < 0:
                position = others.index(usage_factor)
                others = others[:position] + others[position + 1 :]
            rate += sign * (max(0, usage_factor - max(others)) if others else usage_factor)
            factors = others + own_factor if sign > 0 else others
            if factors:
                factors_by_gpu[gpu] = factors
        self._rates[_rest_of(tres_name)] += rate
        self._base[_rest_of(tres_name)] -= rate * max(0.0, time - self.as_of)


def _rest_of(tres_name: str) -> str:
    """Name the TRES that counts the parts of shared GPUs that the jobs do not hold. The name is stored."""
    return f"rest of {tres_name}"


class UsageCharge(NamedTuple):
    """What one running job is charged, and to which counters."""

    counters: list[UsageCounter]
    rates: Tres  # its TRES, times its UsageFactor
    usage_factor: float
    shared_gpus: SharedGpus

    def start(self, time: float) -> None:
        self._change(+1, time)

    def stop(self, time: float) -> None:
        self._change(-1, time)

    def _change(self, sign: int, time: float) -> None:
        for counter in self.counters:
            for tres_name, fractions in self.shared_gpus.items():
                counter.change_shared_gpus(tres_name, fractions, self.usage_factor, sign, time)
            counter.change_rates(self.rates, sign, time)


class UsageTracker:
    """All the usage counters, and the charges of the running jobs."""

    def __init__(self, stored: Iterable[object]) -> None:
        self.counters = {entry.name: UsageCounter(entry) for entry in stored if isinstance(entry, UsageRecord)}
        self.charges: dict[int, UsageCharge] = {}  # by job id
        self.half_life = 0  # PriorityDecayHalfLife
        self.no_decay: set[str] = set()  # the counters of the QOSs that have NoDecay, which are never reset either
        self.last_reset = 0.0  # by PriorityUsageResetPeriod

    def counter(self, name: str) -> UsageCounter:
        """Return a counter, which is made at its first use."""
        counter = self.counters.get(name)
        if not counter:
            as_of = 0 if name in self.no_decay else self.last_reset
            counter = self.counters[name] = UsageCounter(UsageRecord(name, as_of), self.half_life_of(name))
        return counter

    def half_life_of(self, name: str) -> int:
        return 0 if name in self.no_decay else self.half_life
