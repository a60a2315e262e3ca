"""What a part of a demand costs on one kind of node. None of it depends on what is free, so it is worked out once."""

from math import ceil
from typing import NamedTuple

from batchyard.conf.records import Amount
from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched.allocator.failure import FEATURES, Shortage
from batchyard.sched.allocator.gres import source_of
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.resolved_request import GPU, ResolvedRequest


class Footprint(NamedTuple):
    cpus: int  # usable ones
    gpus: Amount
    memory: int
    amounts: tuple[Amount, ...]  # of each need


class FootprintTable:
    def __init__(self, demand: ResolvedRequest, pool: NodeResources) -> None:
        self._demand, self._machine, self._total = demand, pool.node_class, pool.total
        request, rules, machine, hardware = demand.request, demand.rules, pool.node_class, pool.node_class.hardware
        # With several threads to a core, CPUs are handed out by the core, of which a task may use `width` threads.
        self.by_core = machine.threads > 1 and bool(
            rules.by_core or request.threads_per_core or request.ntasks_per_core
        )
        self.width = min(machine.threads, request.threads_per_core or machine.threads) if self.by_core else 1
        by_socket = 0 if request.overcommit else request.ntasks_per_socket * hardware.sockets
        self.most_tasks = min(filter(None, (request.ntasks_per_node, by_socket, rules.max_tasks_per_node)))
        self.least_tasks = demand.least_tasks(hardware.sockets)
        self.unsuitable = self._unsuitable()
        self.sources = [source_of(need, demand, machine) for need in demand.gres]
        names = self.whole_names = machine.implicit_gres if rules.whole_node else rules.whole_gres
        self.whole = machine.named(names, pool.total) if names else None  # what it takes besides its needs
        self.near = bool(machine.domains and demand.gres) and demand.near_cpus and not rules.whole_cpus
        self.choosy = self.near or machine.linked
        # Whether counting is enough to know that it fits, with no need to choose the very devices.
        strict = self.near and (demand.only_near_cpus or any(need.per_socket for need in demand.gres))
        self.fussy = (
            rules.by_socket or rules.has_cpu_caps or rules.max_cotenants is not None
        )  # not any free CPU will do
        self.countable = len(demand.gres) <= 1 and not (strict or self.whole or rules.by_socket or rules.has_cpu_caps)
        self._prices: dict[tuple[int, tuple[int, ...]], Footprint] = {}

    @staticmethod
    def of(demand: ResolvedRequest, pool: NodeResources) -> "FootprintTable":
        """Nodes that are alike share their total. The list keeps that object alive, so its id stays its own."""
        prices = demand.price_lists.get(id(pool.total))
        if not isinstance(prices, FootprintTable):
            prices = demand.price_lists[id(pool.total)] = FootprintTable(demand, pool)
        return prices

    def units(self, cpus: int) -> int:
        """A bit for each CPU, or for each whole core, that can be handed out."""
        return self._machine.whole_cores(cpus) if self.by_core else cpus

    def price(self, tasks: int, extra: tuple[int, ...]) -> Footprint:
        """`extra` is what the node takes of each need, where that is above its least."""
        return self._prices.get((tasks, extra)) or self._prices.setdefault((tasks, extra), self._work_out(tasks, extra))

    def _unsuitable(self) -> Shortage | None:
        request, hardware = self._demand.request, self._machine.hardware
        if request.constraint and not parse_constraint(request.constraint).matches(hardware.features):
            return Shortage(FEATURES)
        properties = (
            Shortage("MiB of temporary disk", request.tmp_disk, hardware.tmp_disk),
            Shortage("sockets", request.sockets_per_node, hardware.sockets),
            Shortage("cores per socket", request.cores_per_socket, hardware.cores_per_socket),
            Shortage("threads per core", request.threads_per_core, hardware.threads_per_core),
        )
        return next((each for each in properties if each.need > each.have), None)

    def _work_out(self, tasks: int, extra: tuple[int, ...]) -> Footprint:
        demand, request = self._demand, self._demand.request
        sockets = request.sockets_per_node or self._machine.hardware.sockets
        for_tasks = -(-tasks // request.ntasks_per_gpu) if request.ntasks_per_gpu else 0
        amounts = []
        for need, more in zip(demand.gres, extra, strict=True):
            implied = need.per_socket * sockets, need.per_task * tasks, for_tasks * (need.name == GPU)
            alone = need.per_job if demand.max_nodes == 1 and need.flexible else 0
            amounts.append(max(need.unit, more, alone, need.per_node, *implied))
        gpus: Amount = sum(amount for need, amount in zip(demand.gres, amounts, strict=True) if need.name == GPU)
        if GPU in demand.rules.whole_gres and self.whole:
            gpus = self._machine.amount(GPU, self.whole)
        cpus = self._cpus(tasks, gpus)
        return Footprint(cpus, gpus, self.memory(cpus, gpus), tuple(amounts))

    def _cpus(self, tasks: int, gpus: Amount) -> int:
        request, rules = self._demand.request, self._demand.rules
        by_task = (1 if request.overcommit else tasks) * (request.cpus_per_task or 1)
        most = 0 if request.mem_per_cpu else rules.max_mem_per_cpu
        by_memory = -(-self.memory(0, gpus) // most) if most else 0
        units = -(-max(by_task, ceil(gpus * request.cpus_per_gpu), request.min_cpus, by_memory) // self.width)
        if self.by_core and request.ntasks_per_core and not request.overcommit:
            units = max(units, -(-tasks // request.ntasks_per_core))
        if rules.by_socket:
            units += -units % max(1, self.units(self._machine.sockets[0]).bit_count())
        if rules.whole_cpus:
            units = max(units, self.units(self._total.cpus).bit_count())
        return units * self.width

    def memory(self, cpus: int, gpus: Amount) -> int:
        request = self._demand.request
        if 0 in (request.mem_per_node, request.mem_per_cpu, request.mem_per_gpu):
            return self._total.memory
        return request.mem_per_node or cpus * (request.mem_per_cpu or 0) + ceil(gpus * (request.mem_per_gpu or 0))
