"""What a part of a demand costs on one kind of node. None of it depends on what is free, so it is worked out once."""

from typing import NamedTuple

from batchyard.conf.constraint import parse_constraint
from batchyard.conf.records import Record
from batchyard.sched.allocator.demand import GPU, Demand
from batchyard.sched.allocator.machine import Kind, Pool

CPUS, MEMORY, TASKS, NODES, FEATURES = "CPUs", "MiB of memory", "tasks", "nodes", "features"


class Shortage(Record, frozen=True):
    what: str  # one of the five above, another property of a node, or a generic resource such as "gpu:a100"
    need: int = 0
    have: int = 0
    gres: bool = False


def gres_shortage(kind: Kind, need: int, have: int) -> Shortage:
    return Shortage(":".join(filter(None, kind)), need, have, gres=True)


class Price(NamedTuple):
    cpus: int  # usable ones
    gpus: int
    memory: int
    amounts: tuple[int, ...]  # of each need
    must_be_free: tuple[tuple[Kind, int], ...]
    taken: tuple[tuple[Kind, int], ...]  # in order, each as far as there is any left


class PriceList:
    def __init__(self, demand: Demand, pool: Pool) -> None:
        self._demand, self._machine, self._total = demand, pool.machine, pool.total
        request, rules, machine, hardware = demand.request, demand.rules, pool.machine, pool.machine.hardware
        # With several threads to a core, CPUs are handed out by the core, of which a task may use `width` threads.
        self.by_core = machine.threads > 1 and bool(
            rules.by_core or request.threads_per_core or request.ntasks_per_core
        )
        self.width = min(machine.threads, request.threads_per_core or machine.threads) if self.by_core else 1
        by_socket = 0 if request.overcommit else request.ntasks_per_socket * hardware.sockets
        self.most_tasks = min(filter(None, (request.ntasks_per_node, by_socket, rules.max_tasks_per_node)))
        self.least_tasks = demand.least_tasks(hardware.sockets)
        self.unsuitable = self._unsuitable()
        whole = sorted(machine.implicit_gres if rules.whole_node else rules.whole_gres)
        self._whole = tuple(((name, ""), machine.amount((name, ""), pool.total)) for name in whole)
        self._prices: dict[tuple[int, tuple[int, ...]], Price] = {}

    @staticmethod
    def of(demand: Demand, pool: Pool) -> "PriceList":
        """Nodes that are alike share their total. The list keeps that object alive, so its id stays its own."""
        prices = demand.price_lists.get(id(pool.total))
        if not isinstance(prices, PriceList):
            prices = demand.price_lists[id(pool.total)] = PriceList(demand, pool)
        return prices

    def units(self, cpus: int) -> int:
        """A bit for each CPU, or for each whole core, that can be handed out."""
        return self._machine.whole_cores(cpus) if self.by_core else cpus

    def price(self, tasks: int, extra: tuple[int, ...]) -> Price:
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

    def _work_out(self, tasks: int, extra: tuple[int, ...]) -> Price:
        demand, request = self._demand, self._demand.request
        sockets = request.sockets_per_node or self._machine.hardware.sockets
        for_tasks = -(-tasks // request.ntasks_per_gpu) if request.ntasks_per_gpu else 0
        taken, must_be_free, by_name = [], list(self._whole), dict[str, int]()
        for need, more in zip(demand.needs, extra, strict=True):
            implied = need.per_socket * sockets, need.per_task * tasks, for_tasks * (need.name == GPU)
            amount = max(1, more, need.per_node, *implied)
            by_name[need.name] = by_name.get(need.name, 0) + amount
            taken.append((need.kind, amount))
            must_be_free.append((need.kind, amount if need.type else by_name[need.name]))
        gpus = dict(self._whole)[GPU, ""] if GPU in demand.rules.whole_gres else by_name.get(GPU, 0)
        cpus = self._cpus(tasks, gpus)
        amounts = tuple(amount for _, amount in taken)
        return Price(cpus, gpus, self._memory(cpus, gpus), amounts, tuple(must_be_free), (*taken, *self._whole))

    def _cpus(self, tasks: int, gpus: int) -> int:
        request = self._demand.request
        by_task = (1 if request.overcommit else tasks) * (request.cpus_per_task or 1)
        units = -(-max(by_task, gpus * request.cpus_per_gpu, request.min_cpus) // self.width)
        if self.by_core and request.ntasks_per_core and not request.overcommit:
            units = max(units, -(-tasks // request.ntasks_per_core))
        if self._demand.rules.whole_cpus:
            units = max(units, self.units(self._total.cpus).bit_count())
        return units * self.width

    def _memory(self, cpus: int, gpus: int) -> int:
        request = self._demand.request
        if 0 in (request.mem_per_node, request.mem_per_cpu, request.mem_per_gpu):
            return self._total.memory
        return request.mem_per_node or cpus * (request.mem_per_cpu or 0) + gpus * (request.mem_per_gpu or 0)
