"""A node as the allocator sees it: its kind of hardware (NodeClass), and who holds what on it (NodeResources)."""

from collections.abc import Collection
from functools import lru_cache

from msgspec.structs import replace

from batchyard.conf.records import Amount, Device, GresCounter, Hardware
from batchyard.conf.values.gres import SHARED_GRES, model_aliases
from batchyard.sched.model.bitmaps import Bits, set_bits
from batchyard.sched.model.resolved_request import GresKind
from batchyard.sched.model.resources import GpuFraction, GresAllocation, Resources, device_capacity
from batchyard.sched.model.restricted_cores import restricted_cores


class NodeClass:
    """One kind of hardware, indexed for the allocator. All the nodes that are alike share one NodeClass."""

    hardware: Hardware
    threads: int  # of each core
    sockets: list[int]  # the CPUs of each
    device_bits: dict[GresKind, int]  # the devices that can serve each kind of GRES
    counters: dict[str, GresCounter]  # the GRES that have no device files, by their key in `Resources.counters`
    counter_keys: dict[GresKind, list[str]]  # the counters that can serve each kind of GRES
    names: frozenset[str]  # of all its GRES
    implicit_gres: frozenset[str]  # the GRES that come with a whole node
    affinity_domains: dict[int, int]  # for each set of CPUs, the devices that are near it
    restricted_cpus: dict[int, int]  # under RestrictedCoresPerGPU, those of each GPU, by its position
    has_links: bool  # some of its devices are linked to each other, as by NVLink
    total: Resources
    healthy: Resources  # the total without the devices that have a fault

    def __init__(self, hardware: Hardware, types: Collection[str] = ()) -> None:
        """A device serves its type and the words of its model, except the words in `types`: other devices' types."""
        self.hardware = hardware
        self._index_cpus()
        self._index_devices(types)
        self._index_counters()
        self._index_restricted_cpus()
        self._flags = {(device.name, flag) for device in hardware.devices for flag in device.flags}
        self._flags |= {(counter.name, flag) for counter in hardware.counters for flag in counter.flags}
        self.names = frozenset(name for name, _ in (*self.device_bits, *self.counter_keys))
        self.implicit_gres = frozenset(name for name in self.names - SHARED_GRES if not self.has_flag(name, "explicit"))
        self.total = Resources(
            cpus=Bits((1 << hardware.cpus) - 1),
            memory=hardware.memory - hardware.reserved_memory,
            devices=Bits((1 << len(hardware.devices)) - 1),
            counters={key: counter.count for key, counter in self.counters.items()},
        )
        faulty = sum(1 << position for position, device in enumerate(hardware.devices) if device.fault)
        self.healthy = self.total.without([Resources(devices=Bits(faulty))])
        self._cached_device_allocations = lru_cache(maxsize=1024)(self._device_allocations)

    def _index_cpus(self) -> None:
        hardware = self.hardware
        self.threads = max(1, hardware.cpus // (hardware.sockets * hardware.cores_per_socket))
        # Dividing 111111 by 11 gives 010101, in binary: the first thread of each core.
        self._first_threads = ((1 << hardware.cpus) - 1) // ((1 << self.threads) - 1)
        cpus_per_socket = max(1, hardware.cpus // hardware.sockets)
        first_socket = (1 << cpus_per_socket) - 1
        self.sockets = [first_socket << first_cpu for first_cpu in range(0, hardware.cpus, cpus_per_socket)]

    def _index_devices(self, types: Collection[str]) -> None:
        self.device_bits = {}
        self.affinity_domains = {}
        for position, device in enumerate(self.hardware.devices):
            bit = 1 << position
            names = [device.name, *(name for name in SHARED_GRES if device_capacity(device, name))]
            aliases = {"", device.type.lower(), *(word for word in model_aliases(device.model) if word not in types)}
            for name in names:
                for alias in aliases:
                    self.device_bits[name, alias] = self.device_bits.get((name, alias), 0) | bit
            if near_cpus := self._cpus_near(device):
                self.affinity_domains[near_cpus] = self.affinity_domains.get(near_cpus, 0) | bit
        self.has_links = any(count > 0 for device in self.hardware.devices for count in device.links)

    def _cpus_near(self, device: Device) -> int:
        """All the CPUs of the sockets that the device's cores are on."""
        hardware = self.hardware
        cpus_per_socket = hardware.cpus // hardware.sockets
        first_socket = (1 << cpus_per_socket) - 1
        sockets = {core // hardware.cores_per_socket for core in device.cores}
        return sum(first_socket << socket * cpus_per_socket for socket in sockets if socket < hardware.sockets)

    def _index_restricted_cpus(self) -> None:
        first_core = (1 << self.threads) - 1
        self.restricted_cpus = {
            position: sum(first_core << core * self.threads for core in cores)
            for position, cores in restricted_cores(self.hardware).items()
        }

    def _index_counters(self) -> None:
        self.counters = {
            f"{each.name}:{each.type}": each for each in self.hardware.counters if each.name not in SHARED_GRES
        }
        self.counter_keys = {}
        for key, counter in self.counters.items():
            for kind in {(counter.name, ""), (counter.name, counter.type.lower())}:
                self.counter_keys.setdefault(kind, []).append(key)

    def has_flag(self, gres_name: str, flag: str) -> bool:
        """Whether gres.conf gives the GRES this flag."""
        return (gres_name, flag) in self._flags

    def whole_cores(self, cpus: int) -> int:
        """The first thread of each core that has all its threads in `cpus`."""
        first_threads = self._first_threads
        for thread in range(self.threads):
            first_threads &= cpus >> thread
        return first_threads

    def only_gres(self, names: Collection[str], resources: Resources) -> Resources:
        """The GRES of these names among the resources, and nothing else."""
        devices = sum(self.device_bits.get((name, ""), 0) for name in names if name not in SHARED_GRES)
        keys = (key for name in names for key in self.counter_keys.get((name, ""), ()))
        return Resources(
            devices=Bits(resources.devices & devices),
            counters={key: resources.counters[key] for key in keys if key in resources.counters},
            fractions=tuple(fraction for fraction in resources.fractions if fraction.name in names),
        )

    def gres_count(self, name: str, resources: Resources) -> Amount:
        return sum(each.count for each in self.gres_allocations(self.only_gres((name,), resources)))

    def consumed(self, resources: Resources) -> Resources:
        """The resources without the `no_consume` counters, which holding does not use up."""
        if not resources.counters:
            return resources
        counters = {
            key: count
            for key, count in resources.counters.items()
            if key in self.counters and not self.counters[key].no_consume
        }
        return Resources(resources.cpus, resources.memory, resources.devices, counters, resources.fractions)

    def gres_allocations(self, resources: Resources) -> tuple[GresAllocation, ...]:
        """The GRES among the resources, by name and type."""
        allocations = self._cached_device_allocations(resources.devices & self.total.devices, resources.fractions)
        for key, count in resources.counters.items():
            if count and (counter := self.counters.get(key)):
                allocations += (GresAllocation(counter.name, counter.type, count),)
        return allocations

    def _device_allocations(self, whole: int, fractions: tuple[GpuFraction, ...]) -> tuple[GresAllocation, ...]:
        devices = self.hardware.devices
        whole_as_fractions = [GpuFraction(position, devices[position].name, 1) for position in set_bits(whole)]
        amounts: dict[tuple[str, str], dict[int, Amount]] = {}  # by name and type, and then by position
        for fraction in (*whole_as_fractions, *fractions):
            if fraction.amount and fraction.device < len(devices):  # the device may have left the conf since
                by_position = amounts.setdefault((fraction.name, devices[fraction.device].type), {})
                by_position[fraction.device] = fraction.amount
        return tuple(self._device_allocation(name, type, by_position) for (name, type), by_position in amounts.items())

    def _device_allocation(self, name: str, type: str, amounts: dict[int, Amount]) -> GresAllocation:
        devices = self.hardware.devices
        if name in SHARED_GRES:  # as in Slurm, shards and MPS are listed for every GPU of the node, held or not
            listed = list(set_bits(self.device_bits.get((name, ""), 0)))
        elif any(amount != 1 for amount in amounts.values()):
            listed = sorted(amounts)
        else:
            listed = []
        fractions = tuple(
            (devices[position].index, amounts.get(position, 0), device_capacity(devices[position], name))
            for position in listed
        )
        indexes = tuple(devices[position].index for position in sorted(amounts))
        return GresAllocation(name, type, sum(amounts.values()), indexes, fractions)


class NodeResources:
    """What can be handed out on one node: all of the node to jobs, or a job's allocation to its steps."""

    __slots__ = ("current_holders", "free", "holders", "index", "name", "node_class", "total")

    name: str
    index: int  # the node's position in the cluster
    node_class: NodeClass
    total: Resources
    free: Resources
    holders: dict[int, Resources]  # by job id, or by step id
    current_holders: dict[int, Resources]  # the real node's `holders`, also in a copy that stands for another time

    def __init__(self, name: str, index: int, node_class: NodeClass, total: Resources | None = None) -> None:
        self.name = name
        self.index = index
        self.node_class = node_class
        self.total = self.free = node_class.total if total is None else total
        self.holders = self.current_holders = {}

    def hold(self, holder: int, resources: Resources) -> None:
        self.release(holder)
        self.holders[holder] = self.node_class.consumed(resources)
        self.free = self.free.without([self.holders[holder]])

    def release(self, holder: int) -> None:
        # `free` is counted afresh, because a resumed job may share CPUs with one that started while it was suspended.
        if self.holders.pop(holder, None) is not None:
            self.free = self.total.without(self.holders.values())

    def idle_copy(self) -> "NodeResources":
        idle = NodeResources(self.name, self.index, self.node_class, self.total)
        idle.current_holders = self.current_holders
        return idle

    def copy(self) -> "NodeResources":
        copied = self.idle_copy()
        copied.free = self.free
        copied.holders = dict(self.holders)
        return copied

    def without_devices(self, devices: int) -> "NodeResources":
        """A copy in which these devices are not free, neither whole nor in fractions."""
        copied = self.copy()
        fractions = tuple(each for each in self.free.fractions if not devices >> each.device & 1)
        copied.free = replace(self.free, devices=Bits(self.free.devices & ~devices), fractions=fractions)
        return copied
