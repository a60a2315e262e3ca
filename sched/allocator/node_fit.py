"""One request on one node: whether its minimum fits, how much more would, and which CPUs and devices it takes.

A NodeFit starts with the minimum that the node would have to take. `fit` reads the `capacity` of several, sets `tasks`
and `gres_minimums` on those that it chooses, and calls `allocation` on each. Nothing here changes the node.

CPUs are counted in the units of the FootprintTable.
"""

from bisect import bisect_left
from collections.abc import Callable

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.integers import divide_rounding_up
from batchyard.sched.allocator.affinity import GresAffinity
from batchyard.sched.allocator.cpu_caps import node_headroom, within_socket_caps
from batchyard.sched.allocator.failure import CPUS, CPUS_NEAR_GPUS, MEMORY, TASKS, Shortage, gres_shortage
from batchyard.sched.allocator.footprint import Footprint, FootprintTable
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import ALL_BITS, Bits, lowest_bits, overlap_levels, set_bits, union
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import NodeAllocation, Resources

# The maximum that one node can supply of `ResolvedRequest.totals`: the tasks, and then the amount of each GRES.
NodeCapacity = tuple[Amount, ...]

_NOTHING = Resources()


class NodeFit:
    __slots__ = ("_free_units", "_table", "bound_gpus", "gres_minimums", "node", "resolved", "shortage", "tasks")

    resolved: ResolvedRequest
    node: NodeResources
    tasks: int  # that the node takes
    gres_minimums: tuple[int, ...]  # the node's part of each GRES that is divided among the nodes, and otherwise 0
    bound_gpus: int  # under enforce-binding it takes a core near this many GPUs, even if it takes fewer GPUs
    shortage: Shortage | None  # why the node cannot take even the minimum

    def __init__(self, resolved: ResolvedRequest, node: NodeResources) -> None:
        self.resolved = resolved
        self.node = node
        table = self._table = FootprintTable.of(resolved, node)
        self._free_units = self._permitted_units() if table.restricts_cpus else table.units_of(node.free.cpus)
        self.tasks = resolved.tasks_by_node.get(node.name) or table.min_tasks
        self.gres_minimums = (0,) * len(resolved.gres)
        self.bound_gpus = 0
        self.shortage = table.hardware_shortage or self._find_shortage(self.tasks, self.gres_minimums)
        if self.shortage and self.shortage.what == CPUS_NEAR_GPUS:
            self._try_more_gpus()

    @property
    def footprint(self) -> Footprint:
        return self._table.footprint(self.tasks, self.gres_minimums)

    def allocation(self) -> NodeAllocation:
        resources = self._choose_resources(self.footprint)
        assert isinstance(resources, Resources)
        gres = self.node.node_class.gres_allocations(resources)
        return NodeAllocation(self.node.name, self.tasks, resources, gres, self._table.unused_threads(resources.cpus))

    # A wide job meets long rows of nodes that are alike. The work is done for the first, and copied to the others.

    def copy_to(self, node: NodeResources) -> "NodeFit | None":
        """This fit on another node, if that node offers the request just the same."""
        if not self._offers_the_same(node):
            return None
        copied = NodeFit.__new__(NodeFit)
        copied.resolved = self.resolved
        copied.node = node
        copied.tasks = self.tasks
        copied.gres_minimums = self.gres_minimums
        copied.bound_gpus = self.bound_gpus
        copied.shortage = self.shortage
        copied._table = self._table
        copied._free_units = self._free_units
        return copied

    def takes_the_same(self, other: "NodeFit") -> bool:
        return (
            self.tasks == other.tasks
            and self.gres_minimums == other.gres_minimums
            and self.bound_gpus == other.bound_gpus
            and self._offers_the_same(other.node)
        )

    def _offers_the_same(self, node: NodeResources) -> bool:
        """The arbitrary distribution depends on a node's name, and restricted CPUs on the jobs that are there."""
        is_alike = node.total is self.node.total and node.free == self.node.free
        return is_alike and not (self.resolved.tasks_by_node or self._table.restricts_cpus)

    # How much fits.

    def capacity(self) -> NodeCapacity:
        resolved = self.resolved
        if resolved.nothing_to_divide:
            return self.tasks, *self.footprint.gres_amounts
        tasks = self._max_tasks() if resolved.tasks and not resolved.tasks_by_node else self.tasks
        following_tasks = self._table.footprint(tasks, self.gres_minimums).gres_amounts
        amounts = (
            self.max_gres_amount(index) if gres.divisible else following_tasks[index]
            for index, gres in enumerate(resolved.gres)
        )
        return tasks, *amounts

    def max_gres_amount(self, index: int) -> int:
        """The maximum that the node can take, with its present tasks, of the divisible GRES at this index."""

        def fits(amount: int) -> bool:
            return not self._find_shortage(self.tasks, self.gres_minimums_with(index, amount))

        return _largest_fitting(int(self.footprint.gres_amounts[index]), int(self.resolved.gres[index].per_job), fits)

    def gres_minimums_with(self, index: int, amount: int) -> tuple[int, ...]:
        return *self.gres_minimums[:index], amount, *self.gres_minimums[index + 1 :]

    def _max_tasks(self) -> int:
        request = self.resolved.request
        total = self.resolved.tasks
        group_size = self.resolved.task_group_size

        def fits(groups: int) -> bool:
            return not self._find_shortage(min(groups * group_size, total), self.gres_minimums)

        bound = total
        if not request.overcommit:  # this only shortens the search
            free_cpus = self._free_units.bit_count() * self._table.cpus_per_unit
            bound = min(total, free_cpus // (request.cpus_per_task or 1))
        return min(_largest_fitting(1, divide_rounding_up(bound, group_size), fits) * group_size, total)

    def _try_more_gpus(self) -> None:
        """Under enforce-binding or RestrictedCoresPerGPU, more of the job's GPUs here bring more CPUs within reach."""
        node_class = self.node.node_class
        max_useful = len(node_class.restricted_cpus or node_class.affinity_domains)
        for index, gres in enumerate(self.resolved.gres):
            if not gres.divisible:
                continue
            left_by_other_nodes = int(gres.per_job) - (self.resolved.min_nodes - 1)
            for amount in range(2, min(left_by_other_nodes, max_useful) + 1):
                minimums = self.gres_minimums_with(index, amount)
                if not self._find_shortage(self.tasks, minimums):
                    self.gres_minimums = minimums
                    self.shortage = None
                    return

    def _find_shortage(self, tasks: int, gres_minimums: tuple[int, ...]) -> Shortage | None:
        """What the node lacks for so many tasks: first GRES, then CPUs, and then memory."""
        table = self._table
        node = self.node
        footprint = table.footprint(tasks, gres_minimums)
        if table.sources:  # any further GRES is checked when the resources are chosen
            amount = footprint.gres_amounts[0]
            available = table.sources[0].available(node.free, amount)
            if amount > available:
                return gres_shortage(self.resolved.gres[0].kind, amount, available)
        chosen = None if table.counting_is_enough else self._choose_resources(footprint)
        if isinstance(chosen, Shortage):
            return chosen

        rules = self.resolved.rules
        free_cpus = self._free_units.bit_count() * table.cpus_per_unit
        if footprint.cpus > free_cpus:
            return Shortage(CPUS, footprint.cpus, free_cpus)
        if chosen:
            headroom = node_headroom(rules, node.node_class, node.free)
            if chosen.cpus.bit_count() > headroom:
                return Shortage(CPUS, chosen.cpus.bit_count(), headroom)

        memory = chosen.memory if chosen else footprint.memory
        free_memory = node.free.memory if rules.count_memory else node.total.memory
        if memory > free_memory:
            return Shortage(MEMORY, memory, free_memory)
        if 0 < rules.max_mem_per_node < memory:
            return Shortage(MEMORY, memory, rules.max_mem_per_node)
        if tasks > table.max_tasks:
            return Shortage(TASKS, tasks, table.max_tasks)
        return None

    # Which resources it takes.

    def _choose_resources(self, footprint: Footprint) -> Resources | Shortage:
        """Chooses the GRES first, and then the CPUs: those near the GRES, the preferred ones, and the lowest."""
        table = self._table
        node = self.node
        unit_count = footprint.cpus // table.cpus_per_unit
        affinity = None
        if table.uses_affinity:
            affinity = GresAffinity(self.resolved, node.node_class, table, self._free_units, unit_count)
        gres = self._choose_gres(footprint, affinity)
        if isinstance(gres, Shortage):
            return gres
        if self.resolved.rules.whole_cpus:
            return replace(gres, cpus=node.total.cpus, memory=footprint.memory)

        units = self._choose_units(gres, unit_count, affinity)
        if isinstance(units, Shortage):
            return units

        # Binding or whole sockets may have taken more CPUs than the footprint, and memory may go with them.
        usable_cpus = units.bit_count() * table.cpus_per_unit
        memory = table.memory_for(usable_cpus, footprint.gpus) if usable_cpus > footprint.cpus else footprint.memory
        # Multiplying spreads the bit of each core's first thread over all its threads.
        cpus = units * ((1 << node.node_class.threads) - 1) if table.by_core else units
        return Resources(Bits(cpus), memory, gres.devices, gres.counters, gres.fractions)

    def _choose_units(self, gres: Resources, unit_count: int, affinity: GresAffinity | None) -> int | Shortage:
        table = self._table
        permitted = self._free_units
        if table.restricted_units:
            permitted &= ~table.restricted_units | self._restricted_units_of(gres)
        units = 0
        if affinity and table.binds_cpus:
            units = affinity.choose_units(gres, self.node.free.devices, self.bound_gpus, permitted)
            if table.restricted_units and self.resolved.enforces_binding:
                permitted = units
        if table.restricted_units and permitted.bit_count() < unit_count:
            what = CPUS_NEAR_GPUS if gres.touched_devices else CPUS
            return Shortage(what, unit_count * table.cpus_per_unit, permitted.bit_count() * table.cpus_per_unit)
        if table.restricts_cpus:
            units = self._add_preferred_units(units, unit_count, permitted)
        return units | table.lowest_units(permitted & ~units, unit_count - units.bit_count())

    def _restricted_units_of(self, gres: Resources) -> int:
        """The restricted units that come with these GRES: those of their own GPUs.

        As in Slurm, each shard or MPS share instead brings as many as a GPU has, from any GPU's.
        """
        node_class = self.node.node_class
        cpus = union(node_class.restricted_cpus.get(position, 0) for position in set_bits(gres.touched_devices))
        own = self._table.units_of(cpus) & self._free_units
        shares = int(sum(fraction.amount for fraction in gres.fractions if fraction.name in SHARED_GRES))
        if not shares:
            return own
        units_per_core = 1 if self._table.by_core else node_class.threads
        allowance = shares * node_class.hardware.restricted_cores_per_gpu * units_per_core
        others = self._table.restricted_units & self._free_units & ~own
        return own | lowest_bits(others, max(0, allowance - own.bit_count()))

    def _choose_gres(self, footprint: Footprint, affinity: GresAffinity | None) -> Resources | Shortage:
        table = self._table
        node = self.node
        taken = _NOTHING
        for gres, source, amount in zip(self.resolved.gres, table.sources, footprint.gres_amounts, strict=True):
            free = node.free if taken is _NOTHING else node.free.without([taken])
            available = source.available(free, amount)
            if amount > available:
                return gres_shortage(gres.kind, amount, available)
            more = affinity.take_gres(gres, source, amount, free) if affinity else source.take(free, amount)
            if isinstance(more, Shortage):
                return more
            taken = more if taken is _NOTHING else taken.with_gres_of(more)
        if not table.whole_gres:
            return taken
        if shortage := self._whole_gres_shortage(table.whole_gres):
            return shortage
        other_names = {gres.name for gres in self.resolved.gres} - table.whole_gres_names - SHARED_GRES
        return table.whole_gres.with_gres_of(node.node_class.only_gres(other_names, taken))

    def _whole_gres_shortage(self, whole: Resources) -> Shortage | None:
        """The first GRES of which the request takes all, but of which not all is free."""
        node_class = self.node.node_class
        names = self._table.whole_gres_names
        free = node_class.only_gres(names, self.node.free)
        if free == whole:
            return None
        for name in sorted(names):
            need = node_class.gres_count(name, whole)
            have = node_class.gres_count(name, free)
            if need > have:
                return gres_shortage((name, ""), need, have)
        return None

    def _permitted_units(self) -> int:
        """The free units that OverSubscribe, MaxCPUsPerSocket and CR_Socket leave to the request."""
        rules = self.resolved.rules
        table = self._table
        node_class = self.node.node_class
        cpus = int(self.node.free.cpus)
        if rules.max_cotenants is not None:
            levels = self._cpus_by_job_count()
            if rules.max_cotenants < len(levels):
                cpus &= ~levels[rules.max_cotenants]
        units = table.units_of(cpus)
        if rules.max_cpus_per_socket is not None:
            cpus_per_unit = node_class.threads if table.by_core else 1
            units = within_socket_caps(rules.max_cpus_per_socket, node_class, self.node.free, units, cpus_per_unit)
        if rules.by_socket:
            unavailable = table.units_of(node_class.total.cpus) & ~units
            units &= ~self._whole_sockets(unavailable)
        return units

    def _add_preferred_units(self, chosen: int, unit_count: int, permitted: int) -> int:
        """Adds units until there are so many, and makes whole sockets of them under CR_Socket.

        A job that oversubscribes prefers the CPUs with the fewest jobs. Any other job prefers those that are busy now
        but free by its planned start, so that the idle ones are left to other partitions meanwhile.
        """
        rules = self.resolved.rules
        levels = self._cpus_by_job_count()
        preferences = levels[:1] if rules.max_cotenants is None else [~level for level in levels]
        if rules.by_socket:
            chosen = permitted & self._whole_sockets(chosen)
        for cpus in (*preferences, ALL_BITS):
            candidates = permitted & self._table.units_of(cpus) & ~chosen
            chosen |= lowest_bits(candidates, unit_count - chosen.bit_count())
            if rules.by_socket:
                chosen = permitted & self._whole_sockets(chosen)
        return chosen

    def _cpus_by_job_count(self) -> list[int]:
        """The CPUs that now have at least one job, then those with at least two, and so on."""
        return overlap_levels(held.cpus for held in self.node.current_holders.values())

    def _whole_sockets(self, cpus: int) -> int:
        """All the CPUs of the sockets that have any of these."""
        return sum(socket for socket in self.node.node_class.sockets if socket & cpus)


def _largest_fitting(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `high` that fits, given that `low` does."""
    if high <= low or fits(high):
        return max(low, high)
    return low + bisect_left(range(low + 1, high), True, key=lambda number: not fits(number))
