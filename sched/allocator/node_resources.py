"""A kind of node, indexed for the allocator, and a pool of resources with its holders."""

from collections.abc import Collection
from functools import lru_cache

from msgspec.structs import replace

from batchyard.conf.records import Amount, Device, GresCounter, Hardware
from batchyard.conf.values.gres import SHARED_GRES, model_aliases
from batchyard.sched.model.bitmaps import Bits, set_bits
from batchyard.sched.model.resources import GpuFraction, GresAllocation, Resources, device_capacity

GresKind = tuple[str, str]  # a generic resource's name and lower-case type; an empty type matches any


class NodeClass:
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
        self.device_bits: dict[GresKind, int] = {}
        self.counter_keys: dict[GresKind, list[str]] = {}
        self.domains: dict[int, int] = {}  # the devices that are near each set of CPUs
        for position, device in enumerate(hardware.devices):
            aliases = {"", device.type.lower(), *(each for each in model_aliases(device.model) if each not in types)}
            for name in (device.name, *(name for name in SHARED_GRES if device_capacity(device, name))):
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
            fractions=tuple(part for part in resources.fractions if part.name in names),
        )

    def amount(self, name: str, resources: Resources) -> Amount:
        return sum(held.count for held in self.gres_allocations(self.named((name,), resources)))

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
        return Resources(resources.cpus, resources.memory, resources.devices, counters, resources.fractions)

    def gres_allocations(self, resources: Resources) -> tuple[GresAllocation, ...]:
        held = self._device_holdings(resources.devices & self.total.devices, resources.fractions)
        counted = ((self.counters.get(key), count) for key, count in resources.counters.items() if count)
        return held + tuple(GresAllocation(each.name, each.type, count) for each, count in counted if each)

    def _near(self, device: Device) -> int:
        """All the CPUs of the sockets of its cores."""
        hardware = self.hardware
        width = hardware.cpus // hardware.sockets
        sockets = {core // hardware.cores_per_socket for core in device.cores}
        return sum(((1 << width) - 1) << socket * width for socket in sockets if socket < hardware.sockets)

    def _describe_devices(self, whole: int, parts: tuple[GpuFraction, ...]) -> tuple[GresAllocation, ...]:
        devices, amounts = self.hardware.devices, dict[GresKind, dict[int, Amount]]()
        for part in (*(GpuFraction(position, devices[position].name, 1) for position in set_bits(whole)), *parts):
            if part.amount and part.device < len(devices):  # it may have left the conf since
                amounts.setdefault((part.name, devices[part.device].type), {})[part.device] = part.amount
        holdings = []
        for (name, type), held in amounts.items():
            # As in Slurm, shards and MPS are listed for every GPU of the node, held or not.
            listed = set_bits(self.device_bits.get((name, ""), 0)) if name in SHARED_GRES else sorted(held)
            each = tuple((devices[at].index, held.get(at, 0), device_capacity(devices[at], name)) for at in listed)
            indexes = tuple(devices[position].index for position in sorted(held))
            shared = name in SHARED_GRES or any(amount != 1 for amount in held.values())
            holdings.append(GresAllocation(name, type, sum(held.values()), indexes, each if shared else ()))
        return tuple(holdings)


class NodeResources:
    """What can be handed out on one node: all of it to jobs, or a job's share to its steps."""

    __slots__ = ("free", "holders", "index", "node_class", "name", "tenants", "total")  # noqa: RUF023

    def __init__(self, name: str, index: int, machine: NodeClass, total: Resources | None = None) -> None:
        self.name, self.index, self.node_class = name, index, machine
        self.total = self.free = machine.total if total is None else total
        self.holders: dict[int, Resources] = {}
        self.tenants = self.holders  # those who are there now, also where this pool stands for another time

    def hold(self, holder: int, resources: Resources) -> None:
        self.release(holder)
        self.holders[holder] = self.node_class.consumed(resources)
        self.free = self.free.without([self.holders[holder]])

    def release(self, holder: int) -> None:
        # Counted afresh, because a resumed job may share CPUs with one that started while it was suspended.
        if self.holders.pop(holder, None) is not None:
            self.free = self.total.without(self.holders.values())

    def without_devices(self, devices: int) -> "NodeResources":
        """A copy in which no part of these devices is free."""
        pool = self.copy()
        parts = tuple(part for part in self.free.fractions if not devices >> part.device & 1)
        pool.free = replace(self.free, devices=Bits(self.free.devices & ~devices), fractions=parts)
        return pool

    def idle_copy(self) -> "NodeResources":
        pool = NodeResources(self.name, self.index, self.node_class, self.total)
        pool.tenants = self.tenants
        return pool

    def copy(self) -> "NodeResources":
        pool = self.idle_copy()
        pool.free, pool.holders = self.free, dict(self.holders)
        return pool
