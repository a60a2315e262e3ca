"""One demand on one node: what a part of it costs there, how much of it fits, and which resources it takes."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import islice

from batchyard.conf.constraint import parse_constraint
from batchyard.conf.records import Record
from batchyard.sched.allocator.demand import GPU, Demand, Need
from batchyard.sched.allocator.machine import Pool
from batchyard.sched.model.resources import Bits, Resources, Share, ones

CPUS, MEMORY, TASKS, NODES, FEATURES = "CPUs", "MiB of memory", "tasks", "nodes", "features"


class Shortage(Record, frozen=True):
    what: str  # one of the five above, another property of a node, or a generic resource such as "gpu:a100"
    need: int = 0
    have: int = 0
    gres: bool = False


def gres_shortage(need: Need, wanted: int, have: int) -> Shortage:
    return Shortage(f"{need.name}:{need.type}" if need.type else need.name, wanted, have, gres=True)


def _most(low: int, high: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `high` that fits, given that `low` does."""
    if high <= low or fits(high):
        return max(low, high)
    return low + bisect_left(range(low + 1, high), True, key=lambda number: not fits(number))


def _lowest(bits: int, count: int) -> int:
    return sum(1 << position for position in islice(ones(bits), count))


class Room:
    """Starts with the least that the node would have to take. `shortage` says why it cannot, if it cannot."""

    def __init__(self, demand: Demand, pool: Pool) -> None:
        self.demand, self.pool = demand, pool
        request, rules, machine = demand.request, demand.rules, pool.machine
        # With several threads to a core, CPUs are handed out by the core, of which a task may use `_width` threads.
        self._width = min(machine.threads, request.threads_per_core or machine.threads)
        self._by_core = machine.threads > 1 and bool(
            rules.by_core or request.threads_per_core or request.ntasks_per_core
        )
        self._units = machine.whole_cores(pool.free.cpus) if self._by_core else pool.free.cpus
        self._whole = machine.implicit_gres if rules.whole_node else rules.whole_gres
        self.tasks = demand.least_tasks(pool.name, machine.hardware.sockets)
        self.extra = [0] * len(demand.needs)  # what it takes of each need, where that is above its least
        self.shortage = self._unsuitable() or self._lack(self.tasks, self.extra)

    def most_tasks(self) -> int:
        demand = self.demand
        if demand.layout or not demand.tasks:
            return self.tasks
        size = demand.granule
        groups = _most(1, -(-demand.tasks // size), lambda n: not self._lack(min(n * size, demand.tasks), self.extra))
        return min(groups * size, demand.tasks)

    def amount(self, index: int) -> int:
        return self._amounts(self.tasks, self.extra)[index]

    def most_amount(self, index: int) -> int:
        need, extra = self.demand.needs[index], self.extra
        least = self.amount(index)
        highest = need.per_job if need.flexible else least
        return _most(least, highest, lambda n: not self._lack(self.tasks, [*extra[:index], n, *extra[index + 1 :]]))

    def take(self) -> Share:
        pool, machine = self.pool, self.pool.machine
        amounts = self._amounts(self.tasks, self.extra)
        cpus, memory = self._cost(self.tasks, amounts)
        if self.demand.rules.whole_cpus:
            bits: int = pool.total.cpus
        elif self._by_core:
            bits = _lowest(self._units, cpus // self._width) * ((1 << machine.threads) - 1)
        else:
            bits = _lowest(self._units, cpus)
        devices, counters = 0, dict[str, int]()
        wanted = [((need.name, need.type), n) for need, n in zip(self.demand.needs, amounts, strict=True)]
        for kind, count in [*wanted, *(((name, ""), 2**63) for name in sorted(self._whole))]:
            chosen = _lowest(pool.free.devices & machine.device_bits.get(kind, 0) & ~devices, min(count, 2**31))
            devices |= chosen
            count -= chosen.bit_count()
            for key in machine.counter_keys.get(kind, ()):
                if part := min(count, pool.free.counters.get(key, 0) - counters.get(key, 0)):
                    counters[key] = counters.get(key, 0) + part
                    count -= part
        resources = Resources(Bits(bits), memory, Bits(devices), counters)
        return Share(pool.name, self.tasks, resources, machine.holdings(resources) if devices or counters else ())

    def _unsuitable(self) -> Shortage | None:
        request, pool, machine = self.demand.request, self.pool, self.pool.machine
        hardware = machine.hardware
        if request.constraint and not parse_constraint(request.constraint).matches(hardware.features):
            return Shortage(FEATURES)
        for what, need, have in (
            ("MiB of temporary disk", request.tmp_disk, hardware.tmp_disk),
            ("sockets", request.sockets_per_node, hardware.sockets),
            ("cores per socket", request.cores_per_socket, hardware.cores_per_socket),
            ("threads per core", request.threads_per_core, hardware.threads_per_core),
            (CPUS, self.demand.rules.whole_cpus and pool.total.cpus.bit_count(), pool.free.cpus.bit_count()),
        ):
            if need > have:
                return Shortage(what, need, have)
        for name in self._whole:
            need, have = machine.amount((name, ""), pool.total), machine.amount((name, ""), pool.free)
            if need > have:
                return Shortage(name, need, have, gres=True)
        return None

    def _amounts(self, tasks: int, extra: list[int]) -> list[int]:
        request = self.demand.request
        sockets = request.sockets_per_node or self.pool.machine.hardware.sockets
        for_tasks = -(-tasks // request.ntasks_per_gpu) if request.ntasks_per_gpu else 0
        return [
            max(
                1, more, need.per_node, need.per_socket * sockets, need.per_task * tasks, for_tasks * (need.name == GPU)
            )
            for need, more in zip(self.demand.needs, extra, strict=True)
        ]

    def _cost(self, tasks: int, amounts: list[int]) -> tuple[int, int]:
        """The usable CPUs and the memory that these tasks and generic resources come to."""
        request, pool = self.demand.request, self.pool
        gpus = sum(n for need, n in zip(self.demand.needs, amounts, strict=True) if need.name == GPU)
        if GPU in self.demand.rules.whole_gres:
            gpus = pool.machine.amount((GPU, ""), pool.total)
        by_task = (1 if request.overcommit else tasks) * (request.cpus_per_task or 1)
        cpus = max(by_task, gpus * request.cpus_per_gpu, request.min_cpus)
        if self._by_core:
            cores = -(-tasks // request.ntasks_per_core) if request.ntasks_per_core and not request.overcommit else 0
            cpus = max(cores, -(-cpus // self._width)) * self._width
        if self.demand.rules.whole_cpus:
            cpus = max(cpus, self._free_cpus())
        if request.mem_per_node is not None:
            return cpus, request.mem_per_node or pool.total.memory
        if 0 in (request.mem_per_cpu, request.mem_per_gpu):
            return cpus, pool.total.memory
        return cpus, cpus * (request.mem_per_cpu or 0) + gpus * (request.mem_per_gpu or 0)

    def _free_cpus(self) -> int:
        return self._units.bit_count() * (self._width if self._by_core else 1)

    def _lack(self, tasks: int, extra: list[int]) -> Shortage | None:
        demand, pool = self.demand, self.pool
        request, amounts = demand.request, self._amounts(tasks, extra)
        by_name: dict[str, int] = {}
        for need, count in zip(demand.needs, amounts, strict=True):
            by_name[need.name] = by_name.get(need.name, 0) + count
            wanted = count if need.type else by_name[need.name]
            if wanted > (have := pool.machine.amount((need.name, need.type), pool.free)):
                return gres_shortage(need, wanted, have)
        cpus, memory = self._cost(tasks, amounts)
        if cpus > self._free_cpus():
            return Shortage(CPUS, cpus, self._free_cpus())
        if memory > (have := (pool.free if demand.rules.count_memory else pool.total).memory):
            return Shortage(MEMORY, memory, have)
        by_socket = 0 if request.overcommit else request.ntasks_per_socket * pool.machine.hardware.sockets
        limit = min(filter(None, (request.ntasks_per_node, by_socket, demand.rules.max_tasks_per_node)))
        return Shortage(TASKS, tasks, limit) if tasks > limit else None
