"""A kind of node, indexed for the allocator, and a pool of resources with its holders."""

from functools import lru_cache

from batchyard.conf.records import Counter, Hardware
from batchyard.sched.model.resources import Bits, Holding, Resources, ones

Kind = tuple[str, str]  # a generic resource's name and lower-case type; an empty type matches any
SHARED_GRES = ("mps", "shard")  # parts of GPUs, which cannot be handed out yet


class Machine:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.threads = max(1, hardware.cpus // (hardware.sockets * hardware.cores_per_socket))
        self._first_threads = ((1 << hardware.cpus) - 1) // ((1 << self.threads) - 1)
        self._device_holdings = lru_cache(maxsize=1024)(self._describe_devices)
        self.counters: dict[str, Counter] = {f"{each.name}:{each.type}": each for each in hardware.counters}
        self.device_bits: dict[Kind, int] = {}
        self.counter_keys: dict[Kind, list[str]] = {}
        for position, device in enumerate(hardware.devices):
            for kind in {(device.name, ""), (device.name, device.type.lower())}:
                self.device_bits[kind] = self.device_bits.get(kind, 0) | 1 << position
        for key, counter in self.counters.items():
            for kind in {(counter.name, ""), (counter.name, counter.type.lower())}:
                self.counter_keys.setdefault(kind, []).append(key)
        self.total = Resources(
            Bits((1 << hardware.cpus) - 1),
            hardware.memory - hardware.reserved_memory,
            Bits((1 << len(hardware.devices)) - 1),
            {key: counter.count for key, counter in self.counters.items()},
        )
        explicit = {each.name for each in (*hardware.devices, *hardware.counters) if "explicit" in each.flags}  # type: ignore[attr-defined]
        names = {name for name, _ in (*self.device_bits, *self.counter_keys)}
        self.implicit_gres = frozenset(names.difference(explicit, SHARED_GRES))  # what comes with a whole node

    def amount(self, kind: Kind, resources: Resources) -> int:
        amount = (resources.devices & self.device_bits.get(kind, 0)).bit_count()
        for key in self.counter_keys.get(kind, ()):
            amount += resources.counters.get(key, 0)
        return amount

    def whole_cores(self, cpus: int) -> int:
        """The first thread of each core that has all its threads in `cpus`."""
        firsts = self._first_threads
        for thread in range(self.threads):
            firsts &= cpus >> thread
        return firsts

    def consumed(self, resources: Resources) -> Resources:
        """Without the counters that holding does not use up."""
        if not resources.counters:
            return resources
        counters = {
            k: n for k, n in resources.counters.items() if k in self.counters and not self.counters[k].no_consume
        }
        return Resources(resources.cpus, resources.memory, resources.devices, counters)

    def holdings(self, resources: Resources) -> tuple[Holding, ...]:
        held = self._device_holdings(resources.devices & self.total.devices)
        for key, count in resources.counters.items():
            if count and (counter := self.counters.get(key)):
                held += (Holding(counter.name, counter.type, count),)
        return held

    def _describe_devices(self, devices: int) -> tuple[Holding, ...]:
        indexes: dict[Kind, list[int]] = {}
        for position in ones(devices):
            device = self.hardware.devices[position]
            indexes.setdefault((device.name, device.type), []).append(device.index)
        return tuple(Holding(*kind, len(held), tuple(held)) for kind, held in indexes.items())


class Pool:
    """What can be handed out on one node: all of it to jobs, or a job's share to its steps."""

    __slots__ = ("free", "holders", "index", "machine", "name", "total")

    def __init__(self, name: str, index: int, machine: Machine, total: Resources | None = None) -> None:
        self.name, self.index, self.machine = name, index, machine
        self.total = self.free = machine.total if total is None else total
        self.holders: dict[int, Resources] = {}

    def hold(self, holder: int, resources: Resources) -> None:
        self.release(holder)
        self.holders[holder] = self.machine.consumed(resources)
        self.free = self.free.without([self.holders[holder]])

    def release(self, holder: int) -> None:
        # Counted afresh, because a resumed job may share CPUs with one that started while it was suspended.
        if self.holders.pop(holder, None) is not None:
            self.free = self.total.without(self.holders.values())

    def emptied(self) -> "Pool":
        return Pool(self.name, self.index, self.machine, self.total)

    def copy(self) -> "Pool":
        pool = self.emptied()
        pool.free, pool.holders = self.free, dict(self.holders)
        return pool
