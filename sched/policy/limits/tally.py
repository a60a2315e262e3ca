"""What the jobs of one limited holder come to now."""

from collections import Counter, defaultdict
from typing import NamedTuple

from batchyard.sched.model.tres import Tres
from batchyard.sched.policy.limits.gpus import GpuId, SharedGpus


class JobUsage(NamedTuple):
    """What one job adds."""

    submitted: int
    tres: Tres = {}  # a GPU that it shares counts as a whole one
    nodes: tuple[str, ...] = ()
    usage_factor: float = 1
    end: float = 0  # when it reaches its time limit, while it runs
    paused: float = 0  # the seconds that it has left, while it is suspended
    shared: SharedGpus = {}

    def to_run(self, now: float) -> float:
        """The seconds that it has left, with its UsageFactor."""
        return self.usage_factor * (max(0, self.end - now) if self.end else self.paused)


class GroupUsage:
    """A node or a GPU that several of the holder's jobs share counts once."""

    def __init__(self) -> None:
        self.submitted = 0
        self.held: Tres = defaultdict(float)
        self.nodes: Counter[str] = Counter()
        self.shared: dict[str, dict[GpuId, list[JobUsage]]] = {}  # by TRES name, the jobs on each shared GPU
        self._rates: Tres = defaultdict(float)  # without shared GPUs, the TRES-seconds to run fall in a straight line
        self._bases: Tres = defaultdict(float)
        self._origin = 0.0  # a recent time, which keeps the numbers small and so exact

    def add(self, stake: JobUsage, sign: int) -> None:
        self.submitted += sign * stake.submitted
        if not stake.nodes:
            return
        self._origin = self._origin or stake.end
        seconds = stake.end - self._origin if stake.end else stake.paused
        for name, count in stake.tres.items():
            if name in stake.shared:
                count -= len(stake.shared[name])
                self._add_shared(name, stake, sign)
            self.held[name] += sign * count
            self._bases[name] += sign * count * stake.usage_factor * seconds
            self._rates[name] += sign * count * stake.usage_factor * bool(stake.end)
        for name in stake.nodes:
            self.nodes[name] += sign
            if not self.nodes[name]:
                del self.nodes[name]
        if not self.nodes:
            self._origin = 0
            for sums in (self.held, self._rates, self._bases, self.shared):
                sums.clear()

    def to_run(self, name: str, now: float) -> float:
        unshared = max(0, self._bases.get(name, 0) - self._rates.get(name, 0) * (now - self._origin))
        return unshared + sum(self.gpu_to_run(name, gpu, now) for gpu in self.shared.get(name, ()))

    def gpu_to_run(self, name: str, gpu: GpuId, now: float) -> float:
        """A shared GPU is held until the last of the holder's jobs on it ends."""
        return max((stake.to_run(now) for stake in self.shared.get(name, {}).get(gpu, ())), default=0)

    def _add_shared(self, name: str, stake: JobUsage, sign: int) -> None:
        tenants = self.shared.setdefault(name, {})
        before = len(tenants)
        for gpu in stake.shared[name]:
            if sign > 0:
                tenants.setdefault(gpu, []).append(stake)
                continue
            tenants[gpu].remove(stake)
            if not tenants[gpu]:
                del tenants[gpu]
        self.held[name] += len(tenants) - before
