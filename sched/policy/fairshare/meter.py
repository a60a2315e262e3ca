"""TRES-seconds that grow while jobs run, and decay."""

from collections import defaultdict
from collections.abc import Mapping

from batchyard.sched.model.fairshare import UsageRecord
from batchyard.sched.model.tres import Tres
from batchyard.sched.policy.limits.gpus import GpuId


class UsageCounter:
    """Between two settlements it is a straight line, so time passes at no cost for each job."""

    __slots__ = ("as_of", "base", "half_life", "jobs", "name", "rates", "tenants")

    def __init__(self, stored: UsageRecord) -> None:
        self.name, self.as_of, self.half_life, self.jobs = stored.name, stored.as_of, 0, 0
        self.base: Tres = defaultdict(float, stored.seconds)
        self.rates: Tres = defaultdict(float)
        self.tenants: dict[str, dict[GpuId, tuple[float, ...]]] = {}  # by TRES and shared GPU, its jobs' UsageFactors

    def change(self, rates: Tres, sign: int, time: float) -> None:
        """A job runs from this time on, or no longer. What lies before `as_of` has been counted already."""
        late, own, base = max(0.0, time - self.as_of), self.rates, self.base
        for name, rate in rates.items():
            own[name] += sign * rate
            base[name] -= sign * rate * late
        self.jobs += sign
        if not self.jobs:
            own.clear()  # of rounding errors

    def change_tenant(self, name: str, fractions: Mapping[GpuId, float], factor: float, sign: int, time: float) -> None:
        """A job shares these GPUs from this time on, or no longer. Changes must come in the order of their times.

        Limits count all of such a GPU, once. So the meter also counts the rest of it, which its jobs do not hold.
        """
        tenants = self.tenants.setdefault(name, {})
        rate = -sign * factor * sum(fractions.values())
        own = (factor,)  # one object for all the GPUs that it has to itself, of which there may be thousands
        for gpu in fractions:
            others = tenants.pop(gpu, ())
            if sign < 0:
                place = others.index(factor)
                others = others[:place] + others[place + 1 :]
            rate += sign * (max(0, factor - max(others)) if others else factor)
            if sign > 0:
                others += own
            if others:
                tenants[gpu] = others
        self.rates[_rest_of(name)] += rate
        self.base[_rest_of(name)] -= rate * max(0.0, time - self.as_of)

    def used(self, name: str, now: float) -> float:
        """What counts against a limit."""
        return self.read(name, now) + self.read(_rest_of(name), now)

    def rate_of_use(self, name: str) -> float:
        return self.rates.get(name, 0) + self.rates.get(_rest_of(name), 0)

    def read(self, name: str, now: float) -> float:
        span = max(0.0, now - self.as_of)
        kept: float = 0.5 ** (span / self.half_life) if self.half_life else 1
        return max(0.0, self.base.get(name, 0) + self.rates.get(name, 0) * span) * kept

    def read_all(self, now: float) -> Tres:
        return {name: self.read(name, now) for name in self.base}

    def set(self, seconds: Tres, now: float) -> None:
        self.base, self.as_of = defaultdict(float, dict.fromkeys(self.rates, 0.0) | seconds), max(now, self.as_of)

    def settle(self, now: float) -> UsageRecord:
        self.set(self.read_all(now), now)
        return UsageRecord(self.name, self.as_of, dict(self.base))


def _rest_of(name: str) -> str:
    return f"rest of {name}"
