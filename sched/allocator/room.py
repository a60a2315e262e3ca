"""One demand on one node, as it is now: how much of it fits, and which resources it takes."""

from bisect import bisect_left
from collections.abc import Callable

from batchyard.sched.allocator.demand import Demand
from batchyard.sched.allocator.machine import Pool
from batchyard.sched.allocator.price import CPUS, MEMORY, TASKS, Price, PriceList, Shortage, gres_shortage
from batchyard.sched.model.resources import Bits, Resources, Share


def _most(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `high` that fits, given that `low` does."""
    if high <= low or fits(high):
        return max(low, high)
    return low + bisect_left(range(low + 1, high), True, key=lambda number: not fits(number))


def _lowest(bits: int, count: int) -> int:
    rest = bits
    for _ in range(min(count, bits.bit_count())):
        rest &= rest - 1
    return bits ^ rest


class Room:
    """Starts with the least that the node would have to take. `shortage` says why it cannot, if it cannot."""

    __slots__ = ("_prices", "_units", "demand", "extra", "pool", "shortage", "tasks")

    def __init__(self, demand: Demand, pool: Pool) -> None:
        self.demand, self.pool = demand, pool
        prices = self._prices = PriceList.of(demand, pool)
        self._units = prices.units(pool.free.cpus)
        self.tasks = demand.layout.get(pool.name) or prices.least_tasks
        self.extra = (0,) * len(demand.needs)
        self.shortage = prices.unsuitable or self._lack(self.tasks, self.extra)

    @property
    def price(self) -> Price:
        return self._prices.price(self.tasks, self.extra)

    def capacity(self) -> tuple[int, ...]:
        """The most tasks, then the most of each need, that the node could take."""
        demand, tasks = self.demand, self.tasks
        if demand.rigid:
            return tasks, *self.price.amounts
        if demand.tasks and not demand.layout:
            size, total = demand.granule, demand.tasks
            groups = _most(1, -(-total // size), lambda n: not self._lack(min(n * size, total), self.extra))
            tasks = min(groups * size, total)
        return tasks, *map(self.most_amount, range(len(demand.needs)))

    def most_amount(self, index: int) -> int:
        need, least = self.demand.needs[index], self.price.amounts[index]
        highest = need.per_job if need.flexible else least
        return _most(least, highest, lambda amount: not self._lack(self.tasks, self.with_extra(index, amount)))

    def with_extra(self, index: int, amount: int) -> tuple[int, ...]:
        return *self.extra[:index], amount, *self.extra[index + 1 :]

    def take(self) -> Share:
        pool, machine, prices = self.pool, self.pool.machine, self._prices
        price = self.price
        cpus = pool.total.cpus if self.demand.rules.whole_cpus else _lowest(self._units, price.cpus // prices.width)
        if prices.by_core and not self.demand.rules.whole_cpus:
            cpus *= (1 << machine.threads) - 1
        devices, counters = 0, dict[str, int]()
        for kind, count in price.taken:
            chosen = _lowest(pool.free.devices & machine.device_bits.get(kind, 0) & ~devices, count)
            devices |= chosen
            count -= chosen.bit_count()
            for key in machine.counter_keys.get(kind, ()):
                if part := min(count, pool.free.counters.get(key, 0) - counters.get(key, 0)):
                    counters[key] = counters.get(key, 0) + part
                    count -= part
        resources = Resources(Bits(cpus), price.memory, Bits(devices), counters)
        return Share(pool.name, self.tasks, resources, machine.holdings(resources))

    def _lack(self, tasks: int, extra: tuple[int, ...]) -> Shortage | None:
        pool, prices = self.pool, self._prices
        price = prices.price(tasks, extra)
        for kind, need in price.must_be_free:
            if need > (have := pool.machine.amount(kind, pool.free)):
                return gres_shortage(kind, need, have)
        if price.cpus > (have := self._units.bit_count() * prices.width):
            return Shortage(CPUS, price.cpus, have)
        if price.memory > (have := (pool.free if self.demand.rules.count_memory else pool.total).memory):
            return Shortage(MEMORY, price.memory, have)
        return Shortage(TASKS, tasks, prices.most_tasks) if tasks > prices.most_tasks else None
