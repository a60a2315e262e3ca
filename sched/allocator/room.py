"""One demand on one node, as it is now: how much of it fits, and which resources it takes."""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.allocator.counting import crowds, lowest
from batchyard.sched.allocator.cpus import node_allowance, socket_allowance, sockets_of
from batchyard.sched.allocator.demand import Demand
from batchyard.sched.allocator.machine import Pool
from batchyard.sched.allocator.nearness import Nearness
from batchyard.sched.allocator.price import CPUS, MEMORY, NEAR_CPUS, TASKS, Price, PriceList, Shortage, gres_shortage
from batchyard.sched.model.resources import Bits, Resources, Share

_NOTHING = Resources()


def _most(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `high` that fits, given that `low` does."""
    if high <= low or fits(high):
        return max(low, high)
    return low + bisect_left(range(low + 1, high), True, key=lambda number: not fits(number))


class Room:
    """Starts with the least that the node would have to take. `shortage` says why it cannot, if it cannot."""

    __slots__ = ("_prices", "_units", "demand", "extra", "pool", "shortage", "tasks", "widest")

    def __init__(self, demand: Demand, pool: Pool) -> None:
        self.demand, self.pool = demand, pool
        prices = self._prices = PriceList.of(demand, pool)
        self._units = self._permitted_units() if prices.fussy else prices.units(pool.free.cpus)
        self.tasks = demand.layout.get(pool.name) or prices.least_tasks
        self.extra = (0,) * len(demand.needs)
        self.widest = 0  # under enforce-binding it has a core near this many GPUs, even if it takes fewer
        self.shortage = prices.unsuitable or self._lack(self.tasks, self.extra)
        if self.shortage and self.shortage.what == NEAR_CPUS:
            self._reach_further()

    def twin_on(self, pool: Pool) -> "Room | None":
        """This room on another node, if that offers the demand just the same."""
        if not self._is_like(pool):
            return None
        twin = Room.__new__(Room)
        twin.demand, twin.pool, twin.shortage = self.demand, pool, self.shortage
        twin._prices, twin._units = self._prices, self._units
        twin.tasks, twin.extra, twin.widest = self.tasks, self.extra, self.widest
        return twin

    def takes_the_same(self, other: "Room") -> bool:
        same_part = (self.tasks, self.extra, self.widest) == (other.tasks, other.extra, other.widest)
        return same_part and self._is_like(other.pool)

    def _is_like(self, pool: Pool) -> bool:
        """A layout depends on the node's name, and a fussy demand on its tenants."""
        same_offer = pool.total is self.pool.total and pool.free == self.pool.free
        return same_offer and not (self.demand.layout or self._prices.fussy)

    @property
    def price(self) -> Price:
        return self._prices.price(self.tasks, self.extra)

    def capacity(self) -> tuple[Amount, ...]:
        """The most tasks, then the most of each need, that the node could take."""
        demand, tasks = self.demand, self.tasks
        if demand.rigid:
            return tasks, *self.price.amounts
        if demand.tasks and not demand.layout:
            size, total = demand.granule, demand.tasks
            by_cpus = self._units.bit_count() * self._prices.width // (demand.request.cpus_per_task or 1)
            bound = total if demand.request.overcommit else min(total, by_cpus)  # which shortens the search
            groups = _most(1, -(-bound // size), lambda n: not self._lack(min(n * size, total), self.extra))
            tasks = min(groups * size, total)
        by_tasks = self._prices.price(tasks, self.extra).amounts  # parts follow their tasks
        return tasks, *(self.most_amount(at) if need.flexible else by_tasks[at] for at, need in enumerate(demand.needs))

    def most_amount(self, index: int) -> int:
        """Of a flexible need."""
        least, highest = int(self.price.amounts[index]), int(self.demand.needs[index].per_job)
        return _most(least, highest, lambda amount: not self._lack(self.tasks, self.with_extra(index, amount)))

    def with_extra(self, index: int, amount: int) -> tuple[int, ...]:
        return *self.extra[:index], amount, *self.extra[index + 1 :]

    def take(self) -> Share:
        resources = self._pick(self.price)
        assert isinstance(resources, Resources)
        return Share(self.pool.name, self.tasks, resources, self.pool.machine.holdings(resources))

    def _crowds(self) -> list[int]:
        return crowds(held.cpus for held in self.pool.tenants.values())

    def _permitted_units(self) -> int:
        rules, prices, machine, free = self.demand.rules, self._prices, self.pool.machine, self.pool.free
        cpus = int(free.cpus)
        if rules.crowding is not None:
            cpus &= ~sum(self._crowds()[rules.crowding : rules.crowding + 1])
        units = prices.units(cpus)
        if rules.most_socket_cpus is not None:
            size = machine.threads if prices.by_core else 1
            units = socket_allowance(rules.most_socket_cpus, machine, free, units, size)
        if rules.by_socket:
            units &= ~sockets_of(machine, prices.units(machine.total.cpus) & ~units)
        return units

    def _preferred(self, chosen: int, units: int) -> int:
        """Adds to the chosen ones, and makes whole sockets of them if that is the rule.

        A job that shares takes the CPUs with the fewest jobs. Any other takes those that will be given back by its
        planned start, so that the idle ones are left to other partitions meanwhile.
        """
        rules, levels = self.demand.rules, self._crowds()
        if rules.by_socket:
            chosen = self._units & sockets_of(self.pool.machine, chosen)
        for cpus in (*(levels[:1] if rules.crowding is None else (~level for level in levels)), -1):
            chosen |= lowest(self._units & self._prices.units(cpus) & ~chosen, units - chosen.bit_count())
            if rules.by_socket:
                chosen = self._units & sockets_of(self.pool.machine, chosen)
        return chosen

    def _reach_further(self) -> None:
        """More of the job's GPUs bring more CPUs within reach."""
        for index, need in enumerate(self.demand.needs):
            most = min(int(need.per_job) - self.demand.min_nodes + 1, len(self.pool.machine.domains))
            for amount in range(2, most + 1) if need.flexible else ():
                if not self._lack(self.tasks, extra := self.with_extra(index, amount)):
                    self.extra, self.shortage = extra, None
                    return

    def _lack(self, tasks: int, extra: tuple[int, ...]) -> Shortage | None:
        prices, pool = self._prices, self.pool
        price = prices.price(tasks, extra)
        if prices.sources and price.amounts[0] > (left := prices.sources[0].available(pool.free, price.amounts[0])):
            return gres_shortage(self.demand.needs[0].kind, price.amounts[0], left)
        picked = None if prices.countable else self._pick(price)
        if isinstance(picked, Shortage):
            return picked
        if price.cpus > (have := self._units.bit_count() * prices.width):
            return Shortage(CPUS, price.cpus, have)
        rules, memory = self.demand.rules, picked.memory if picked else price.memory
        if picked and (cpus := picked.cpus.bit_count()) > (have := node_allowance(rules, pool.machine, pool.free)):
            return Shortage(CPUS, cpus, have)
        if memory > (have := (pool.free if rules.count_memory else pool.total).memory):
            return Shortage(MEMORY, memory, have)
        if 0 < rules.most_memory < memory:
            return Shortage(MEMORY, memory, rules.most_memory)
        return Shortage(TASKS, tasks, prices.most_tasks) if tasks > prices.most_tasks else None

    def _pick(self, price: Price) -> Resources | Shortage:
        pool, prices = self.pool, self._prices
        units, taken = price.cpus // prices.width, _NOTHING
        near = Nearness(self.demand, pool.machine, prices, self._units, units) if prices.choosy else None
        for need, source, amount in zip(self.demand.needs, prices.sources, price.amounts, strict=True):
            free = pool.free if taken is _NOTHING else pool.free.without([taken])
            if amount > (have := source.available(free, amount)):
                return gres_shortage(need.kind, amount, have)
            more = near.take(need, source, amount, free) if near else source.take(free, amount)
            if isinstance(more, Shortage):
                return more
            taken = more if taken is _NOTHING else taken.plus(more)
        if prices.whole:
            if shortage := self._not_free(prices.whole):
                return shortage
            explicit = {need.name for need in self.demand.needs} - prices.whole_names - SHARED_GRES
            taken = prices.whole.plus(pool.machine.named(explicit, taken))
        if self.demand.rules.whole_cpus:
            return replace(taken, cpus=pool.total.cpus, memory=price.memory)
        chosen = near.cpus(taken, pool.free.devices, self.widest) if near and prices.near else 0
        chosen = self._preferred(chosen, units) if prices.fussy else chosen
        chosen |= lowest(self._units & ~chosen, units - chosen.bit_count())
        more_cpus = chosen.bit_count() * prices.width
        memory = prices.memory(more_cpus, price.gpus) if more_cpus > price.cpus else price.memory
        cpus = chosen * ((1 << pool.machine.threads) - 1) if prices.by_core else chosen
        return Resources(Bits(cpus), memory, taken.devices, taken.counters, taken.parts)

    def _not_free(self, whole: Resources) -> Shortage | None:
        machine, names = self.pool.machine, self._prices.whole_names
        free = machine.named(names, self.pool.free)
        if free == whole:
            return None
        shortages = (gres_shortage((n, ""), machine.amount(n, whole), machine.amount(n, free)) for n in sorted(names))
        return next((each for each in shortages if each.need > each.have), None)
