"""The footprint of a request on one kind of node: the CPUs, memory and GRES that a number of its tasks come to.

Nothing here depends on what is free. So a FootprintTable is made once for each request and kind of node, and remembers
each footprint that it has worked out.

CPUs are handed out in units. A unit is a CPU, or a whole core where cores have several threads and either the rules or
the request count cores. A bitmap of units has the bit of each unit's first CPU.
"""

from math import ceil
from typing import NamedTuple

from batchyard.conf.records import Amount
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.gres import GPU
from batchyard.conf.values.integers import divide_rounding_up
from batchyard.sched.allocator.failure import CORES_PER_SOCKET, FEATURES, SOCKETS, THREADS_PER_CORE, TMP_DISK, Shortage
from batchyard.sched.allocator.gres import GresSource, gres_source
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import lowest_bits, union
from batchyard.sched.model.resolved_request import GresRequest, ResolvedRequest
from batchyard.sched.model.resources import Resources


class Footprint(NamedTuple):
    cpus: int  # those that the tasks may use
    gpus: Amount
    memory: int
    gres_amounts: tuple[Amount, ...]  # for each of `ResolvedRequest.gres`


class FootprintTable:
    """What is known about one request on one kind of node."""

    by_core: bool  # a unit is a whole core
    cpus_per_unit: int  # the threads of a unit that tasks may use
    min_tasks: int
    max_tasks: int
    hardware_shortage: Shortage | None  # why no such node can ever serve the request
    sources: list[GresSource]  # for each of `ResolvedRequest.gres`
    whole_gres_names: frozenset[str]  # the GRES of which the request takes all that the node has
    whole_gres: Resources | None  # all that the node has of those
    binds_cpus: bool  # CPUs are chosen near the devices
    uses_affinity: bool  # devices are chosen by GresAffinity, and not simply the lowest
    restricts_cpus: bool  # not every free CPU will do
    restricted_units: int  # those that only come with a GPU, under RestrictedCoresPerGPU
    counting_is_enough: bool  # to know that a footprint fits, its very devices need not be chosen

    def __init__(self, resolved: ResolvedRequest, node: NodeResources) -> None:
        request = resolved.request
        rules = resolved.rules
        node_class = node.node_class
        sockets = node_class.hardware.sockets
        self._resolved = resolved
        self._node_class = node_class
        self._total = node.total
        self._footprints: dict[tuple[int, tuple[int, ...]], Footprint] = {}

        counts_cores = bool(rules.by_core or request.threads_per_core or request.ntasks_per_core)
        self.by_core = counts_cores and node_class.threads > 1
        usable_threads = min(node_class.threads, request.threads_per_core or node_class.threads)
        self.cpus_per_unit = usable_threads if self.by_core else 1

        max_by_sockets = 0 if request.overcommit or rules.for_step else request.ntasks_per_socket * sockets
        self.min_tasks = resolved.min_tasks_per_node
        self.max_tasks = min(filter(None, (resolved.tasks_per_node, max_by_sockets, rules.max_tasks_per_node)))
        self.hardware_shortage = self._find_hardware_shortage()

        self.sources = [gres_source(gres, resolved, node_class) for gres in resolved.gres]
        self.whole_gres_names = node_class.implicit_gres if rules.whole_node else rules.whole_gres
        self.whole_gres = node_class.only_gres(self.whole_gres_names, node.total) if self.whole_gres_names else None

        has_near_devices = bool(node_class.affinity_domains and resolved.gres)
        self.binds_cpus = has_near_devices and resolved.prefers_binding and not rules.whole_cpus
        self.uses_affinity = self.binds_cpus or node_class.has_links
        self.restricts_cpus = rules.by_socket or rules.has_cpu_caps or rules.max_cotenants is not None
        must_bind = self.binds_cpus and (resolved.enforces_binding or any(gres.per_socket for gres in resolved.gres))
        may_use_any_core = rules.for_step or rules.whole_node  # a step has only cores that its job may use
        restricted_cpus = union(node_class.restricted_cpus.values())
        self.restricted_units = 0 if may_use_any_core else self.units_of(restricted_cpus)
        must_choose = must_bind or self.whole_gres or self.restricted_units or rules.by_socket or rules.has_cpu_caps
        self.counting_is_enough = len(resolved.gres) <= 1 and not must_choose

    @staticmethod
    def of(resolved: ResolvedRequest, node: NodeResources) -> "FootprintTable":
        """Nodes that are alike share one `total`. The table keeps that object alive, so its id is not used again."""
        table = resolved.footprint_tables.get(id(node.total))
        if not isinstance(table, FootprintTable):
            table = resolved.footprint_tables[id(node.total)] = FootprintTable(resolved, node)
        return table

    def units_of(self, cpus: int) -> int:
        """The units that can be handed out of these CPUs."""
        return self._node_class.whole_cores(cpus) if self.by_core else cpus

    def lowest_units(self, units: int, count: int) -> int:
        """So many of these units. The restricted ones come first, since fewer jobs can use them."""
        restricted = lowest_bits(units & self.restricted_units, count)
        return restricted | lowest_bits(units & ~restricted, count - restricted.bit_count())

    def unused_threads(self, cpus: int) -> int:
        """How many of these CPUs are beyond --threads-per-core."""
        if not self.by_core:
            return 0
        return self.units_of(cpus).bit_count() * (self._node_class.threads - self.cpus_per_unit)

    def footprint(self, tasks: int, gres_minimums: tuple[int, ...]) -> Footprint:
        """`gres_minimums` has the node's part of each GRES that is divided among the nodes, and otherwise 0."""
        footprint = self._footprints.get((tasks, gres_minimums))
        if footprint is None:
            footprint = self._footprints[tasks, gres_minimums] = self._work_out(tasks, gres_minimums)
        return footprint

    def memory_for(self, cpus: int, gpus: Amount) -> int:
        request = self._resolved.request
        if 0 in (request.mem_per_node, request.mem_per_cpu, request.mem_per_gpu):
            return self._total.memory
        if request.mem_per_node:
            return request.mem_per_node
        return cpus * (request.mem_per_cpu or 0) + ceil(gpus * (request.mem_per_gpu or 0))

    def _find_hardware_shortage(self) -> Shortage | None:
        request = self._resolved.request
        hardware = self._node_class.hardware
        if request.constraint and not parse_constraint(request.constraint).matches(hardware.features):
            return Shortage(FEATURES)
        properties = (
            Shortage(TMP_DISK, request.tmp_disk, hardware.tmp_disk),
            Shortage(SOCKETS, request.sockets_per_node, hardware.sockets),
            Shortage(CORES_PER_SOCKET, request.cores_per_socket, hardware.cores_per_socket),
            Shortage(THREADS_PER_CORE, request.threads_per_core, hardware.threads_per_core),
        )
        return next((each for each in properties if each.need > each.have), None)

    def _work_out(self, tasks: int, gres_minimums: tuple[int, ...]) -> Footprint:
        resolved = self._resolved
        amounts = []
        gpus: Amount = 0
        for gres, minimum in zip(resolved.gres, gres_minimums, strict=True):
            amount = self._gres_amount(gres, tasks, minimum)
            amounts.append(amount)
            if gres.name == GPU:
                gpus += amount
        if GPU in resolved.rules.whole_gres and self.whole_gres:
            gpus = self._node_class.gres_count(GPU, self.whole_gres)
        cpus = self._cpus_for(tasks, gpus)
        if self.whole_gres and gpus and resolved.rules.whole_node:  # --mem-per-gpu counts all that the job gets
            gpus = max(gpus, self._node_class.gres_count(GPU, self.whole_gres))
        return Footprint(cpus, gpus, self.memory_for(cpus, gpus), tuple(amounts))

    def _gres_amount(self, gres: GresRequest, tasks: int, minimum: int) -> Amount:
        """The largest amount that any of the request's options implies for a node with so many tasks."""
        request = self._resolved.request
        implied = [gres.unit, minimum]
        if self._resolved.max_nodes == 1 and not (gres.per_node or gres.fractional):
            implied.append(gres.per_job)
        implied.append(gres.per_node or gres.per_task * tasks)  # a step's further tasks share what it has per node
        if gres.per_socket:
            implied.append(gres.per_socket * self._sockets_for(gres, tasks))
        if gres.name == GPU and request.ntasks_per_gpu:
            implied.append(divide_rounding_up(tasks, request.ntasks_per_gpu))
        return max(implied)

    def _sockets_for(self, gres: GresRequest, tasks: int) -> int:
        """The sockets that --gpus-per-socket counts: --sockets-per-node, or as many with GPUs as the CPUs span."""
        request = self._resolved.request
        sockets = self._node_class.sockets
        stated = request.sockets_per_node or len(sockets)
        has_fixed_count = gres.per_node or gres.per_job or self._resolved.rules.for_step
        if has_fixed_count or request.overcommit:
            return stated
        cpus_per_socket = max(1, self.units_of(sockets[0]).bit_count()) * self.cpus_per_unit
        spanned = divide_rounding_up(tasks * (request.cpus_per_task or 1), cpus_per_socket)
        return max(stated, min(spanned, len(self._node_class.affinity_domains)))

    def _cpus_for(self, tasks: int, gpus: Amount) -> int:
        request = self._resolved.request
        rules = self._resolved.rules
        for_tasks = (1 if request.overcommit else tasks) * (request.cpus_per_task or 1)
        cpus = max(for_tasks, ceil(gpus * request.cpus_per_gpu), self._resolved.min_cpus_per_node)
        if rules.max_mem_per_cpu and not request.mem_per_cpu:
            cpus = max(cpus, divide_rounding_up(self.memory_for(0, gpus), rules.max_mem_per_cpu))

        units = divide_rounding_up(cpus, self.cpus_per_unit)
        if self.by_core and request.ntasks_per_core and not request.overcommit:
            units = max(units, divide_rounding_up(tasks, request.ntasks_per_core))
        if rules.by_socket:
            units_per_socket = max(1, self.units_of(self._node_class.sockets[0]).bit_count())
            units = divide_rounding_up(units, units_per_socket) * units_per_socket
        if rules.whole_cpus:
            units = max(units, self.units_of(self._total.cpus).bit_count())
        return units * self.cpus_per_unit
