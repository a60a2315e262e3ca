"""The nodes and partitions, and the sets of nodes that scheduling asks about, as bitmaps."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, reduce
from math import inf
from operator import or_

from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.files.keys import Setting, Values
from batchyard.conf.files.lines.partitions import apply
from batchyard.conf.files.topology import switches
from batchyard.conf.records import ANY_FEATURE, Config, Hardware, PartitionConf
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.integers import integer_parameter
from batchyard.conf.values.labels import ACCELERATOR, NODE, parse_selector
from batchyard.sched.allocator.node_resources import NodeClass, NodeResources
from batchyard.sched.allocator.switches import SwitchTree
from batchyard.sched.model.bitmaps import lowest_bits, set_bits
from batchyard.sched.model.node import NodeStatus, PowerState
from batchyard.sched.model.resources import Resources
from batchyard.sched.state.node import Node as Node
from batchyard.sched.state.node import definitions


class _Levels:
    """For each power of two, the nodes that have at least that many of something."""

    def __init__(self, nodes: int) -> None:
        self._levels, self._bitmaps = [0] * nodes, [-1] + [0] * 64

    def set(self, node: Node, count: int) -> None:
        old, new = self._levels[node.resources.index], count.bit_length()
        if new != old:
            self._levels[node.resources.index] = new
            for level in range(min(old, new) + 1, max(old, new) + 1):
                self._bitmaps[level] ^= node.bit

    def at_least(self, count: int) -> int:
        return self._bitmaps[min(count.bit_length(), 64)]


class NodeTable:
    def __init__(self, config: Config, statuses: dict[str, NodeStatus]) -> None:
        self.nodes: dict[str, Node] = {}
        self.node_classes: dict[NodeClass, int] = {}
        weights: dict[int, int] = {}
        machines: dict[Hardware, NodeClass] = {}
        listed, wakes = list(definitions(config, statuses)), bool(config.settings.resume_program)
        types = {device.type.lower() for each in {conf.hardware for conf, _, _ in listed} for device in each.devices}
        self.of_type: dict[str, int] = {kind.name: 0 for kind in config.node_types}
        for index, (defined, conf, status) in enumerate(listed):
            machine = machines.get(conf.hardware) or machines.setdefault(conf.hardware, NodeClass(conf.hardware, types))
            pool = NodeResources(conf.name, index, machine, machine.healthy)
            node = self.nodes[conf.name] = Node(defined, conf, status, pool, wakes)
            if conf.type:
                self.of_type[conf.type] = self.of_type.get(conf.type, 0) | node.bit
            self.node_classes[machine] = self.node_classes.get(machine, 0) | node.bit
            weights[conf.weight] = weights.get(conf.weight, 0) | node.bit
        self.by_index = list(self.nodes.values())
        self._by_weight = [bits for _, bits in sorted(weights.items())]
        units = switches(config)
        self.tree = SwitchTree(units, self.bitmap_of, self._by_weight) if any(unit.nodes for unit in units) else None
        self._overrun = config.settings.over_time_limit
        self.features = {feature for machine in self.node_classes for feature in machine.hardware.features}
        self.gres_names = {name for machine in self.node_classes for name in machine.names}
        self.device_names = {name for machine in self.node_classes for name, _ in machine.device_bits}
        self.in_service = self.with_shared_devices = 0  # the second have a device of which only a part is held
        self._by_idle_cpus: dict[int, int] = defaultdict(int)  # kept only once it has been asked for
        self.usable, self.any_exclusive_user = 0, False  # the second: some job has kept other users out
        self._free_cpus, self._free_devices = _Levels(len(self.nodes)), _Levels(len(self.nodes))
        self.freed = 0  # have gained room since the last scheduling pass
        self.autoscaled = sum(self.of_type.values())
        self.not_powered_on = self.idle_powered_off = (
            0  # the first are not on; the second are off, and nothing has asked for them
        )
        self.used_outside = 0  # have a GPU that is in use outside the cluster
        self.version = 0  # how often a node's status or fitness has changed
        self._particular: dict[Node, None] = {}  # with a lease, or with features that are not active
        self._most_powered = integer_parameter(config.settings.controller_parameters, "max_powered_nodes", 0)
        self.has_node_filters = False  # `suited` may leave some out
        self._sets = {each.name: each for each in config.node_sets}
        self._dynamic = [node for node in self.by_index if node.dynamic]
        self.partitions: dict[str, PartitionConf] = {}
        self.partition_nodes: dict[str, int] = {}
        for partition in config.partitions:
            self.set_partition(partition)
        for node in self.by_index:
            self.set_status(node, node.status)

    def set_partition(self, partition: PartitionConf) -> None:
        members = self.partition_nodes[partition.name] = self.bitmap_of(partition.nodes) | self._joining(
            partition.dynamic_features
        )
        if self._dynamic or members.bit_count() != len(partition.nodes):
            names = tuple(self.by_index[index].name for index in set_bits(members))
            partition = apply(partition, Values(Nodes=Setting(names, "")))
        self.partitions[partition.name] = partition

    def _joining(self, features: tuple[str, ...]) -> int:
        return sum(n.bit for n in self._dynamic if not {ANY_FEATURE, *n.conf.hardware.features}.isdisjoint(features))

    def resolve_names(self, words: Iterable[str]) -> int:
        """By names of nodes, node sets and types, or ALL."""
        bits = 0
        for word in words:
            if node := self.nodes.get(word):
                bits |= node.bit
            elif each := self._sets.get(word):
                bits |= self.bitmap_of(each.nodes) | self._joining(each.dynamic_features) | self.of_type.get(word, 0)
            elif word.upper() == "ALL":
                bits |= (1 << len(self.nodes)) - 1
        return bits

    @property
    def launchable(self) -> int:
        """The types' nodes that could be launched."""
        return self.autoscaled & self.idle_powered_off & self.in_service

    def launched_nodes(self) -> list[Node]:
        """The types' nodes that are launched, or asked for."""
        return [self.by_index[index] for index in set_bits(self.autoscaled & ~self.idle_powered_off)]

    def with_jobs(self) -> int:
        return sum(node.bit for node in self.by_index if node.job_uids)

    @property
    def power_up_headroom(self) -> int:
        """How many more nodes may be powered up."""
        powered = len(self.nodes) - (self.idle_powered_off | (self.autoscaled & self.not_powered_on)).bit_count()
        return max(0, self._most_powered - powered) if self._most_powered else len(self.nodes)

    def apply_node_filters(self, nodes: int, constraint: str, end: float) -> int:
        """Without those that would be gone by the end, or lack an active feature, or may not be powered up."""
        for node in self._particular:
            fixed = constraint and node.conf.changeable and not node.bit & self.idle_powered_off
            inactive = fixed and not parse_constraint(constraint).matches(node.conf.active_features(node.status.active))
            nodes &= ~node.bit if inactive or 0 < node.status.lease < end else -1
        return (
            nodes & ~self.idle_powered_off | lowest_bits(nodes & self.idle_powered_off, self.power_up_headroom)
            if self._most_powered
            else nodes
        )

    def over_time_limit(self, name: str) -> float:
        """OverTimeLimit for the jobs of a partition; inf if they are never killed for their time."""
        partition = self.partitions.get(name)
        if partition and partition.over_time_limit is not None:
            return partition.over_time_limit
        return inf if self._overrun is None else self._overrun

    def bitmap_of(self, names: Iterable[str]) -> int:
        return sum(self.nodes[name].bit for name in set(names) if name in self.nodes)

    def in_order(self, bits: int, first: int = 0, least_loaded: bool = False) -> Iterator[Node]:
        """Those in `first` before the others; then those that are up, are coming up and are off, each by weight."""
        groups: Iterable[int] = self._by_weight
        if bits & self.not_powered_on:
            groups = [
                group & tier for tier in (~self.not_powered_on, ~self.idle_powered_off, -1) for group in self._by_weight
            ]
        if least_loaded:
            for node in () if self._by_idle_cpus else self.by_index:
                self._by_idle_cpus[node.idle_cpus] |= node.bit
            idlest = [nodes for _, nodes in sorted(self._by_idle_cpus.items(), reverse=True)]
            groups = [group & nodes for group in groups for nodes in idlest]
        for group in (first, *groups):
            for index in set_bits(bits & group):
                yield self.by_index[index]
            bits &= ~group if group else -1

    def matching_selector(self, selector: str) -> int:
        bits = (1 << len(self.nodes)) - 1
        for term in parse_selector(selector):
            if term.key == NODE:
                matching = self.bitmap_of(name for name in self.nodes if name.lower() in term.values)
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
        for machine, bits in self.node_classes.items():
            for name, alias in machine.device_bits:
                if name in DEVICE_NAMES:
                    labelled[ACCELERATOR, alias or name] |= bits & ~stated
        return labelled

    def allocate(self, node: Node, job: int, resources: Resources, uid: int, guards: bool) -> None:
        if job in node.job_uids:  # a suspension gives part of it back
            self.freed |= node.bit
        if resources.fractions:  # what is left of a device is room for those who only join one
            self.freed |= node.bit
        node.resources.hold(job, resources)
        node.job_uids[job] = uid
        if guards:
            node.exclusive_user_jobs.add(job)
            self.any_exclusive_user = True
        self.reindex(node)

    def release(self, node: Node, job: int) -> None:
        node.resources.release(job)
        node.job_uids.pop(job, None)
        node.exclusive_user_jobs.discard(job)
        self.freed |= node.bit
        self.reindex(node)

    def set_status(self, node: Node, status: NodeStatus) -> None:
        node.set_status(status)
        self.version += 1
        self.not_powered_on = self.not_powered_on & ~node.bit | node.bit * (node.power is not PowerState.ON)
        self.used_outside = self.used_outside | node.bit if node.used_outside else self.used_outside & ~node.bit
        self._particular.pop(node, None)
        if status.lease or node.conf.changeable:
            self._particular[node] = None
        self.has_node_filters = bool(self._particular or self._most_powered)
        self.reindex(node)

    def reindex(self, node: Node) -> None:
        free, in_service, usable = node.resources.free, node.in_service, node.usable
        idle, asleep = free.cpus.bit_count(), node.power is PowerState.OFF and not (node.job_uids or node.status.wish)
        sharing = bool(free.fractions) and any(part.amount for part in free.fractions)
        if (usable, in_service, sharing, asleep) != node.filed:
            was_usable, was_in_service, was_sharing, was_asleep = node.filed
            node.filed = usable, in_service, sharing, asleep
            self.version += 1
            self.idle_powered_off ^= node.bit * (asleep != was_asleep)
            self.usable ^= node.bit * (usable != was_usable)
            self.freed |= node.bit * (usable != was_usable)
            self.in_service ^= node.bit * (in_service != was_in_service)
            self.with_shared_devices ^= node.bit * (sharing != was_sharing)
        if self._by_idle_cpus:
            self._by_idle_cpus[node.idle_cpus] ^= node.bit
            self._by_idle_cpus[idle] ^= node.bit
        node.idle_cpus = idle
        self._free_cpus.set(node, idle)
        self._free_devices.set(node, free.devices.bit_count())

    def with_at_least(self, cpus: int, devices: int) -> int:
        """All the usable nodes that have this much free, and some that have more than half of it."""
        return self.usable & self._free_cpus.at_least(cpus) & self._free_devices.at_least(devices)
