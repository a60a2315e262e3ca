"""The nodes and partitions, and the sets of nodes that scheduling asks about, as bitmaps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from math import inf
from operator import or_

from msgspec.structs import replace

from batchyard.conf import hostlist
from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.files.topology import switches
from batchyard.conf.labels import ACCELERATOR, NODE, parse_selector
from batchyard.conf.records import Config, Device, Hardware, NodeConf, PartitionConf
from batchyard.sched.allocator.machine import Machine, Pool
from batchyard.sched.allocator.switches import Tree
from batchyard.sched.model.node import NodeFacts, NodeStatus
from batchyard.sched.model.resources import Resources, ones
from batchyard.sched.model.step import StepKey

_NO_FACTS = NodeFacts()
_FOUND = ("model", "memory", "cores", "links", "fault")


class Node:
    def __init__(self, conf: NodeConf, status: NodeStatus, pool: Pool) -> None:
        self.conf, self.status, self.pool = conf, status, pool
        self.name, self.bit = conf.name, 1 << pool.index
        self.facts = _NO_FACTS
        self.responding = False
        self.silence = 0  # checks since its last report
        self.last_busy = 0.0
        self.steps: set[StepKey] = set()  # whose end it has yet to report
        self.strays: set[StepKey] = set()  # which it was found running after they had been given up
        self.users: dict[int, int] = {}  # the uid of each job
        self.guards: set[int] = set()  # the jobs that keep other users out
        self.filed = False, False, False  # usable, in service and sharing, as the fleet's bitmaps have it
        self.idle_cpus = 0  # likewise

    @property
    def in_service(self) -> bool:
        status = self.status
        return not (status.down or status.drain or status.fail or self.conf.state == "FUTURE")

    @property
    def usable(self) -> bool:
        return self.responding and not self.strays and self.in_service


class _Levels:
    """For each power of two, the nodes that have at least that many of something."""

    def __init__(self, nodes: int) -> None:
        self._levels, self._bitmaps = [0] * nodes, [-1] + [0] * 64

    def set(self, node: Node, count: int) -> None:
        old, new = self._levels[node.pool.index], count.bit_length()
        if new != old:
            self._levels[node.pool.index] = new
            for level in range(min(old, new) + 1, max(old, new) + 1):
                self._bitmaps[level] ^= node.bit

    def at_least(self, count: int) -> int:
        return self._bitmaps[min(count.bit_length(), 64)]


def _configured_status(conf: NodeConf) -> NodeStatus:
    return NodeStatus(conf.state == "DOWN", conf.state == "DRAIN", conf.state == "FAIL", conf.reason)


def _as_it_is(conf: NodeConf, status: NodeStatus) -> NodeConf:
    """With what administrators have set, and what the node has found."""
    hardware = conf.hardware
    if status.features is not None:
        hardware = replace(hardware, features=status.features)
    if status.devices and [each.name for each in status.devices] == [each.name for each in hardware.devices]:
        hardware = replace(hardware, devices=tuple(map(_completed, hardware.devices, status.devices)))
    changes = {name: value for name in ("weight", "labels") if (value := getattr(status, name)) is not None}
    return replace(conf, hardware=hardware, **changes)


def _completed(device: Device, found: Device) -> Device:
    """Not with its file or UUID, so that nodes that are alike stay so."""
    return replace(device, **{name: getattr(device, name) or getattr(found, name) for name in _FOUND})


class Fleet:
    def __init__(self, config: Config, statuses: dict[str, NodeStatus]) -> None:
        self.nodes: dict[str, Node] = {}
        self.kinds: dict[Machine, int] = {}
        weights: dict[int, int] = {}
        machines: dict[Hardware, Machine] = {}
        types = {device.type.lower() for each in {conf.hardware for conf in config.nodes} for device in each.devices}
        for index, conf in enumerate(sorted(config.nodes, key=lambda conf: hostlist.sort_key(conf.name))):
            status = statuses.get(conf.name, NodeStatus())
            if conf.state in ("DOWN", "DRAIN", "FAIL") and not status.reason:
                status = replace(_configured_status(conf), incarnation=status.incarnation)
            conf = _as_it_is(conf, status)
            machine = machines.get(conf.hardware) or machines.setdefault(conf.hardware, Machine(conf.hardware, types))
            node = self.nodes[conf.name] = Node(conf, status, Pool(conf.name, index, machine, machine.healthy))
            self.kinds[machine] = self.kinds.get(machine, 0) | node.bit
            weights[conf.weight] = weights.get(conf.weight, 0) | node.bit
        self.by_index = list(self.nodes.values())
        self._by_weight = [bits for _, bits in sorted(weights.items())]
        units = switches(config)
        self.tree = Tree(units, self.bits, self._by_weight) if any(unit.nodes for unit in units) else None
        self._overrun = config.settings.over_time_limit
        self.features = {feature for machine in self.kinds for feature in machine.hardware.features}
        self.gres_names = {name for machine in self.kinds for name in machine.names}
        self.device_names = {name for machine in self.kinds for name, _ in machine.device_bits}
        self.in_service = self.sharing = 0  # the second have a device of which only a part is held
        self._by_idle_cpus: dict[int, int] = defaultdict(int)  # kept only once it has been asked for
        self.usable, self.guarded = 0, False  # the second: some job has kept other users out
        self._free_cpus, self._free_devices = _Levels(len(self.nodes)), _Levels(len(self.nodes))
        self.freed = 0  # have gained room since the last scheduling pass
        self.partitions: dict[str, PartitionConf] = {}
        self.members: dict[str, int] = {}
        for partition in config.partitions:
            self.set_partition(partition)
        for node in self.by_index:
            self.refresh(node)

    def set_partition(self, partition: PartitionConf) -> None:
        self.partitions[partition.name] = partition
        self.members[partition.name] = self.bits(partition.nodes)

    def overrun(self, name: str) -> float:
        """OverTimeLimit for the jobs of a partition; inf if they are never killed for their time."""
        partition = self.partitions.get(name)
        if partition and partition.over_time_limit is not None:
            return partition.over_time_limit
        return inf if self._overrun is None else self._overrun

    def bits(self, names: Iterable[str]) -> int:
        return sum(self.nodes[name].bit for name in set(names) if name in self.nodes)

    def in_order(self, bits: int, first: int = 0, least_loaded: bool = False) -> Iterator[Node]:
        """Those in `first` before the others, and then by weight."""
        groups: Iterable[int] = self._by_weight
        if least_loaded:
            for node in () if self._by_idle_cpus else self.by_index:
                self._by_idle_cpus[node.idle_cpus] |= node.bit
            idlest = [nodes for _, nodes in sorted(self._by_idle_cpus.items(), reverse=True)]
            groups = [group & nodes for group in groups for nodes in idlest]
        for group in (first, *groups):
            for index in ones(bits & group):
                yield self.by_index[index]
            bits &= ~group if group else -1

    def selected(self, selector: str) -> int:
        bits = (1 << len(self.nodes)) - 1
        for term in parse_selector(selector):
            if term.key == NODE:
                matching = self.bits(name for name in self.nodes if name.lower() in term.values)
            else:
                matching = reduce(or_, (self._labelled.get((term.key, value), 0) for value in term.values))
            bits &= ~matching if term.negated else matching
        return bits

    @cached_property
    def _labelled(self) -> dict[tuple[str, str], int]:
        labelled: dict[tuple[str, str], int] = defaultdict(int)
        for node in self.by_index:
            for key, value in node.conf.labels:
                labelled[key, value.lower()] |= node.bit
        stated = reduce(or_, (bits for (key, _), bits in labelled.items() if key == ACCELERATOR), 0)
        for machine, bits in self.kinds.items():
            for name, alias in machine.device_bits:
                if name in DEVICE_NAMES:
                    labelled[ACCELERATOR, alias or name] |= bits & ~stated
        return labelled

    def hold(self, node: Node, job: int, resources: Resources, uid: int, guards: bool) -> None:
        if job in node.users:  # a suspension gives part of it back
            self.freed |= node.bit
        if resources.parts:  # what is left of a device is room for those who only join one
            self.freed |= node.bit
        node.pool.hold(job, resources)
        node.users[job] = uid
        if guards:
            node.guards.add(job)
            self.guarded = True
        self.refresh(node)

    def release(self, node: Node, job: int) -> None:
        node.pool.release(job)
        node.users.pop(job, None)
        node.guards.discard(job)
        self.freed |= node.bit
        self.refresh(node)

    def refresh(self, node: Node) -> None:
        free, in_service = node.pool.free, node.in_service
        usable, idle = in_service and node.responding and not node.strays, free.cpus.bit_count()
        sharing = bool(free.parts) and any(part.amount for part in free.parts)
        if (usable, in_service, sharing) != node.filed:
            was_usable, was_in_service, was_sharing = node.filed
            node.filed = usable, in_service, sharing
            self.usable ^= node.bit * (usable != was_usable)
            self.freed |= node.bit * (usable != was_usable)
            self.in_service ^= node.bit * (in_service != was_in_service)
            self.sharing ^= node.bit * (sharing != was_sharing)
        if self._by_idle_cpus:
            self._by_idle_cpus[node.idle_cpus] ^= node.bit
            self._by_idle_cpus[idle] ^= node.bit
        node.idle_cpus = idle
        self._free_cpus.set(node, idle)
        self._free_devices.set(node, free.devices.bit_count())

    def roomy(self, cpus: int, devices: int) -> int:
        """All the usable nodes that have this much free, and some that have more than half of it."""
        return self.usable & self._free_cpus.at_least(cpus) & self._free_devices.at_least(devices)
