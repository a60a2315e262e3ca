"""A kind of node, indexed for the allocator, and a pool of resources with its holders."""

from collections.abc import Collection
from functools import lru_cache

from msgspec.structs import replace

from batchyard.conf.records import Amount, Device, GresCounter, Hardware
from batchyard.conf.values.gres import SHARED_GRES, model_aliases
from batchyard.sched.model.resources import Bits, Holding, Part, Resources, ones

Kind = tuple[str, str]  # a generic resource's name and lower-case type; an empty type matches any


def whole_of(device: Device, name: str) -> int:
    """What all of a device comes to, when its parts are counted under this name."""
    return {"shard": device.shards, "mps": device.mps}.get(name, 1)


class Machine:
    """A device also answers to the words of its model, but for those that are some other device's very type."""

    def __init__(self, hardware: Hardware, types: Collection[str] = ()) -> None:
        self.hardware = hardware
        self.threads = max(1, hardware.cpus // (hardware.sockets * hardware.cores_per_socket))
        self._first_threads = ((1 << hardware.cpus) - 1) // ((1 << self.threads) - 1)
        width = max(1, hardware.cpus // hardware.sockets)
        self.sockets = [((1 << width) - 1) << first for first in range(0, hardware.cpus, width)]  # the CPUs of each
        self._device_holdings = lru_cache(maxsize=1024)(self._describe_devices)
        self.counters: dict[str, GresCounter] = {
            f"{each.name}:{each.type}": each for each in hardware.counters if each.name not in SHARED_GRES
        }
        self.device_bits: dict[Kind, int] = {}
        self.counter_keys: dict[Kind, list[str]] = {}
        self.domains: dict[int, int] = {}  # the devices that are near each set of CPUs
        for position, device in enumerate(hardware.devices):
            aliases = {"", device.type.lower(), *(each for each in model_aliases(device.model) if each not in types)}
            for name in (device.name, *(name for name in SHARED_GRES if whole_of(device, name))):
                for alias in aliases:
                    self.device_bits[name, alias] = self.device_bits.get((name, alias), 0) | 1 << position
            if near := self._near(device):
                self.domains[near] = self.domains.get(near, 0) | 1 << position
        for key, counter in self.counters.items():
            for kind in {(counter.name, ""), (counter.name, counter.type.lower())}:
                self.counter_keys.setdefault(kind, []).append(key)
        self.linked = any(count > 0 for device in hardware.devices for count in device.links)
        self.total = Resources(
            Bits((1 << hardware.cpus) - 1),
            hardware.memory - hardware.reserved_memory,
            Bits((1 << len(hardware.devices)) - 1),
            {key: counter.count for key, counter in self.counters.items()},
        )
        withdrawn = sum(1 << position for position, device in enumerate(hardware.devices) if device.fault)
        self.healthy = self.total.without([Resources(devices=Bits(withdrawn))])
        self._flags = {(device.name, flag) for device in hardware.devices for flag in device.flags}
        self._flags |= {(counter.name, flag) for counter in hardware.counters for flag in counter.flags}
        self.names = frozenset(name for name, _ in (*self.device_bits, *self.counter_keys))
        # What comes with a whole node.
        self.implicit_gres = frozenset(n for n in self.names - SHARED_GRES if not self.flagged(n, "explicit"))

    def flagged(self, name: str, flag: str) -> bool:
        return (name, flag) in self._flags

    def named(self, names: Collection[str], resources: Resources) -> Resources:
        """Only the generic resources of these names."""
        devices = sum(self.device_bits.get((name, ""), 0) for name in names if name not in SHARED_GRES)
        keys = (key for name in names for key in self.counter_keys.get((name, ""), ()))
        return Resources(
            devices=Bits(resources.devices & devices),
            counters={key: resources.counters[key] for key in keys if key in resources.counters},
            parts=tuple(part for part in resources.parts if part.name in names),
        )

    def amount(self, name: str, resources: Resources) -> Amount:
        return sum(held.count for held in self.holdings(self.named((name,), resources)))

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
        return Resources(resources.cpus, resources.memory, resources.devices, counters, resources.parts)

    def holdings(self, resources: Resources) -> tuple[Holding, ...]:
        held = self._device_holdings(resources.devices & self.total.devices, resources.parts)
        counted = ((self.counters.get(key), count) for key, count in resources.counters.items() if count)
        return held + tuple(Holding(each.name, each.type, count) for each, count in counted if each)

    def _near(self, device: Device) -> int:
        """All the CPUs of the sockets of its cores."""
        hardware = self.hardware
        width = hardware.cpus // hardware.sockets
        sockets = {core // hardware.cores_per_socket for core in device.cores}
        return sum(((1 << width) - 1) << socket * width for socket in sockets if socket < hardware.sockets)

    def _describe_devices(self, whole: int, parts: tuple[Part, ...]) -> tuple[Holding, ...]:
        devices, amounts = self.hardware.devices, dict[Kind, dict[int, Amount]]()
        for part in (*(Part(position, devices[position].name, 1) for position in ones(whole)), *parts):
            if part.amount and part.device < len(devices):  # it may have left the conf since
                amounts.setdefault((part.name, devices[part.device].type), {})[part.device] = part.amount
        holdings = []
        for (name, type), held in amounts.items():
            # As in Slurm, shards and MPS are listed for every GPU of the node, held or not.
            listed = ones(self.device_bits.get((name, ""), 0)) if name in SHARED_GRES else sorted(held)
            each = tuple((devices[at].index, held.get(at, 0), whole_of(devices[at], name)) for at in listed)
            indexes = tuple(devices[position].index for position in sorted(held))
            shared = name in SHARED_GRES or any(amount != 1 for amount in held.values())
            holdings.append(Holding(name, type, sum(held.values()), indexes, each if shared else ()))
        return tuple(holdings)


class Pool:
    """What can be handed out on one node: all of it to jobs, or a job's share to its steps."""

    __slots__ = ("free", "holders", "index", "machine", "name", "tenants", "total")

    def __init__(self, name: str, index: int, machine: Machine, total: Resources | None = None) -> None:
        self.name, self.index, self.machine = name, index, machine
        self.total = self.free = machine.total if total is None else total
        self.holders: dict[int, Resources] = {}
        self.tenants = self.holders  # those who are there now, also where this pool stands for another time

    def hold(self, holder: int, resources: Resources) -> None:
        self.release(holder)
        self.holders[holder] = self.machine.consumed(resources)
        self.free = self.free.without([self.holders[holder]])

    def release(self, holder: int) -> None:
        # Counted afresh, because a resumed job may share CPUs with one that started while it was suspended.
        if self.holders.pop(holder, None) is not None:
            self.free = self.total.without(self.holders.values())

    def without_devices(self, devices: int) -> "Pool":
        """A copy in which no part of these devices is free."""
        pool = self.copy()
        parts = tuple(part for part in self.free.parts if not devices >> part.device & 1)
        pool.free = replace(self.free, devices=Bits(self.free.devices & ~devices), parts=parts)
        return pool

    def emptied(self) -> "Pool":
        pool = Pool(self.name, self.index, self.machine, self.total)
        pool.tenants = self.tenants
        return pool

    def copy(self) -> "Pool":
        pool = self.emptied()
        pool.free, pool.holders = self.free, dict(self.holders)
        return pool
