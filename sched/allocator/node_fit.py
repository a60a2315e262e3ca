"""One demand on one node, as it is now: how much of it fits, and which resources it takes."""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.allocator.affinity import GresAffinity
from batchyard.sched.allocator.cpu_caps import node_allowance, socket_allowance, sockets_of
from batchyard.sched.allocator.failure import CPUS, MEMORY, NEAR_CPUS, TASKS, Shortage, gres_shortage
from batchyard.sched.allocator.footprint import Footprint, FootprintTable
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import Bits, lowest_bits, overlap_levels
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import NodeAllocation, Resources

_NOTHING = Resources()


def _most(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `high` that fits, given that `low` does."""
    if high <= low or fits(high):
        return max(low, high)
    return low + bisect_left(range(low + 1, high), True, key=lambda number: not fits(number))


class NodeFit:
    """Starts with the least that the node would have to take. `shortage` says why it cannot, if it cannot."""

    __slots__ = ("_prices", "_units", "resolved", "extra", "resources", "shortage", "tasks", "widest")  # noqa: RUF023

    def __init__(self, demand: ResolvedRequest, pool: NodeResources) -> None:
        self.resolved, self.resources = demand, pool
        prices = self._prices = FootprintTable.of(demand, pool)
        self._units = self._permitted_units() if prices.fussy else prices.units(pool.free.cpus)
        self.tasks = demand.layout.get(pool.name) or prices.least_tasks
        self.extra = (0,) * len(demand.gres)
        self.widest = 0  # under enforce-binding it has a core near this many GPUs, even if it takes fewer
        self.shortage = prices.unsuitable or self._lack(self.tasks, self.extra)
        if self.shortage and self.shortage.what == NEAR_CPUS:
            self._reach_further()

    def twin_on(self, pool: NodeResources) -> "NodeFit | None":
        """This room on another node, if that offers the demand just the same."""
        if not self._is_like(pool):
            return None
        twin = NodeFit.__new__(NodeFit)
        twin.resolved, twin.resources, twin.shortage = self.resolved, pool, self.shortage
        twin._prices, twin._units = self._prices, self._units
        twin.tasks, twin.extra, twin.widest = self.tasks, self.extra, self.widest
        return twin

    def takes_the_same(self, other: "NodeFit") -> bool:
        same_part = (self.tasks, self.extra, self.widest) == (other.tasks, other.extra, other.widest)
        return same_part and self._is_like(other.resources)

    def _is_like(self, pool: NodeResources) -> bool:
        """A layout depends on the node's name, and a fussy demand on its tenants."""
        same_offer = pool.total is self.resources.total and pool.free == self.resources.free
        return same_offer and not (self.resolved.layout or self._prices.fussy)

    @property
    def price(self) -> Footprint:
        return self._prices.price(self.tasks, self.extra)

    def capacity(self) -> tuple[Amount, ...]:
        """The most tasks, then the most of each need, that the node could take."""
        demand, tasks = self.resolved, self.tasks
        if demand.rigid:
            return tasks, *self.price.amounts
        if demand.tasks and not demand.layout:
            size, total = demand.granule, demand.tasks
            by_cpus = self._units.bit_count() * self._prices.width // (demand.request.cpus_per_task or 1)
            bound = total if demand.request.overcommit else min(total, by_cpus)  # which shortens the search
            groups = _most(1, -(-bound // size), lambda n: not self._lack(min(n * size, total), self.extra))
            tasks = min(groups * size, total)
        by_tasks = self._prices.price(tasks, self.extra).amounts  # parts follow their tasks
        return tasks, *(self.most_amount(at) if need.flexible else by_tasks[at] for at, need in enumerate(demand.gres))

    def most_amount(self, index: int) -> int:
        """Of a flexible need."""
        least, highest = int(self.price.amounts[index]), int(self.resolved.gres[index].per_job)
        return _most(least, highest, lambda amount: not self._lack(self.tasks, self.with_extra(index, amount)))

    def with_extra(self, index: int, amount: int) -> tuple[int, ...]:
        return *self.extra[:index], amount, *self.extra[index + 1 :]

    def take(self) -> NodeAllocation:
        resources = self._pick(self.price)
        assert isinstance(resources, Resources)
        return NodeAllocation(
            self.resources.name, self.tasks, resources, self.resources.node_class.gres_allocations(resources)
        )

    def _crowds(self) -> list[int]:
        return overlap_levels(held.cpus for held in self.resources.tenants.values())

    def _permitted_units(self) -> int:
        rules, prices, machine, free = self.resolved.rules, self._prices, self.resources.node_class, self.resources.free
        cpus = int(free.cpus)
        if rules.max_cotenants is not None:
            cpus &= ~sum(self._crowds()[rules.max_cotenants : rules.max_cotenants + 1])
        units = prices.units(cpus)
        if rules.max_cpus_per_socket is not None:
            size = machine.threads if prices.by_core else 1
            units = socket_allowance(rules.max_cpus_per_socket, machine, free, units, size)
        if rules.by_socket:
            units &= ~sockets_of(machine, prices.units(machine.total.cpus) & ~units)
        return units

    def _preferred(self, chosen: int, units: int) -> int:
        """Adds to the chosen ones, and makes whole sockets of them if that is the rule.

        A job that shares takes the CPUs with the fewest jobs. Any other takes those that will be given back by its
        planned start, so that the idle ones are left to other partitions meanwhile.
        """
        rules, levels = self.resolved.rules, self._crowds()
        if rules.by_socket:
            chosen = self._units & sockets_of(self.resources.node_class, chosen)
        for cpus in (*(levels[:1] if rules.max_cotenants is None else (~level for level in levels)), -1):
            chosen |= lowest_bits(self._units & self._prices.units(cpus) & ~chosen, units - chosen.bit_count())
            if rules.by_socket:
                chosen = self._units & sockets_of(self.resources.node_class, chosen)
        return chosen

    def _reach_further(self) -> None:
        """More of the job's GPUs bring more CPUs within reach."""
        for index, need in enumerate(self.resolved.gres):
            most = min(int(need.per_job) - self.resolved.min_nodes + 1, len(self.resources.node_class.domains))
            for amount in range(2, most + 1) if need.flexible else ():
                if not self._lack(self.tasks, extra := self.with_extra(index, amount)):
                    self.extra, self.shortage = extra, None
                    return

    def _lack(self, tasks: int, extra: tuple[int, ...]) -> Shortage | None:
        prices, pool = self._prices, self.resources
        price = prices.price(tasks, extra)
        if prices.sources and price.amounts[0] > (left := prices.sources[0].available(pool.free, price.amounts[0])):
            return gres_shortage(self.resolved.gres[0].kind, price.amounts[0], left)
        picked = None if prices.countable else self._pick(price)
        if isinstance(picked, Shortage):
            return picked
        if price.cpus > (have := self._units.bit_count() * prices.width):
            return Shortage(CPUS, price.cpus, have)
        rules, memory = self.resolved.rules, picked.memory if picked else price.memory
        if picked and (cpus := picked.cpus.bit_count()) > (have := node_allowance(rules, pool.node_class, pool.free)):
            return Shortage(CPUS, cpus, have)
        if memory > (have := (pool.free if rules.count_memory else pool.total).memory):
            return Shortage(MEMORY, memory, have)
        if 0 < rules.max_mem_per_node < memory:
            return Shortage(MEMORY, memory, rules.max_mem_per_node)
        return Shortage(TASKS, tasks, prices.most_tasks) if tasks > prices.most_tasks else None

    def _pick(self, price: Footprint) -> Resources | Shortage:
        pool, prices = self.resources, self._prices
        units, taken = price.cpus // prices.width, _NOTHING
        near = GresAffinity(self.resolved, pool.node_class, prices, self._units, units) if prices.choosy else None
        for need, source, amount in zip(self.resolved.gres, prices.sources, price.amounts, strict=True):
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
            explicit = {need.name for need in self.resolved.gres} - prices.whole_names - SHARED_GRES
            taken = prices.whole.plus(pool.node_class.named(explicit, taken))
        if self.resolved.rules.whole_cpus:
            return replace(taken, cpus=pool.total.cpus, memory=price.memory)
        chosen = near.cpus(taken, pool.free.devices, self.widest) if near and prices.near else 0
        chosen = self._preferred(chosen, units) if prices.fussy else chosen
        chosen |= lowest_bits(self._units & ~chosen, units - chosen.bit_count())
        more_cpus = chosen.bit_count() * prices.width
        memory = prices.memory(more_cpus, price.gpus) if more_cpus > price.cpus else price.memory
        cpus = chosen * ((1 << pool.node_class.threads) - 1) if prices.by_core else chosen
        return Resources(Bits(cpus), memory, taken.devices, taken.counters, taken.fractions)

    def _not_free(self, whole: Resources) -> Shortage | None:
        machine, names = self.resources.node_class, self._prices.whole_names
        free = machine.named(names, self.resources.free)
        if free == whole:
            return None
        shortages = (gres_shortage((n, ""), machine.amount(n, whole), machine.amount(n, free)) for n in sorted(names))
        return next((each for each in shortages if each.need > each.have), None)
