"""What the jobs of one limited holder come to now."""

from collections import Counter, defaultdict
from typing import NamedTuple

from batchyard.sched.model.shares import Tres


class Stake(NamedTuple):
    """What one job adds."""

    submitted: int
    tres: Tres = {}
    nodes: tuple[str, ...] = ()
    usage_factor: float = 1
    end: float = 0  # when it reaches its time limit, while it runs
    paused: float = 0  # the seconds that it has left, while it is suspended


class Tally:
    def __init__(self) -> None:
        self.submitted = 0
        self.held: Tres = defaultdict(float)
        self.nodes: Counter[str] = Counter()  # one that several jobs share counts once
        self._rates: Tres = defaultdict(float)  # the TRES-seconds still to run fall in a straight line
        self._bases: Tres = defaultdict(float)
        self._origin = 0.0  # a recent time, which keeps the numbers small and so exact

    def add(self, stake: Stake, sign: int) -> None:
        self.submitted += sign * stake.submitted
        if not stake.nodes:
            return
        self._origin = self._origin or stake.end
        seconds = stake.end - self._origin if stake.end else stake.paused
        for name, count in stake.tres.items():
            self.held[name] += sign * count
            self._bases[name] += sign * count * stake.usage_factor * seconds
            self._rates[name] += sign * count * stake.usage_factor * bool(stake.end)
        for name in stake.nodes:
            self.nodes[name] += sign
            if not self.nodes[name]:
                del self.nodes[name]
        if not self.nodes:
            self._origin = 0
            for sums in (self.held, self._rates, self._bases):
                sums.clear()

    def to_run(self, name: str, now: float) -> float:
        return max(0, self._bases.get(name, 0) - self._rates.get(name, 0) * (now - self._origin))
