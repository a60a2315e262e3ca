"""The nodes and partitions, and an index of the sets of nodes that scheduling asks about.

A set of nodes is a bitmap: an integer that has `Node.bit` set for each member. The scheduler narrows its candidates by
intersecting these, and looks at single nodes only afterwards.

Invariant: every bitmap agrees with its nodes. `allocate`, `release` and `set_status` keep that so, and whoever changes
a Node directly calls `reindex`. The nodes themselves and their hardware are fixed: lifecycle/reconfigure.py builds a
new table when they change, and bitmaps of the old one then mean nothing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import inf

from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.files.partitions import with_nodes
from batchyard.conf.records import ANY_FEATURE, Config, Hardware, PartitionConf
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.integers import integer_parameter
from batchyard.conf.values.labels import ACCELERATOR, NODE, parse_selector
from batchyard.conf.values.topology import find_topology, with_nodes_moved
from batchyard.sched.allocator.node_resources import NodeClass, NodeResources
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap, lowest_bits, set_bits, union
from batchyard.sched.model.node import NodeStatus, PowerState
from batchyard.sched.model.resources import Resources
from batchyard.sched.state.node import Node, resolve_nodes
from batchyard.sched.state.topology import Topology

_MAX_LEVEL = 64


class _FreeCountIndex:
    """For each power of two, the nodes that have at least that many of one resource free.

    A node's level is the bit length of its count, so most changes of the count change no bitmap.
    """

    def __init__(self, node_count: int) -> None:
        self._level_of_node = [0] * node_count
        self._nodes_from_level = [ALL_BITS] + [0] * _MAX_LEVEL

    def set(self, node: Node, count: int) -> None:
        old = self._level_of_node[node.resources.index]
        new = count.bit_length()
        if new != old:
            self._level_of_node[node.resources.index] = new
            for level in range(min(old, new) + 1, max(old, new) + 1):
                self._nodes_from_level[level] ^= node.bit

    def at_least(self, count: int) -> int:
        return self._nodes_from_level[min(count.bit_length(), _MAX_LEVEL)]


class NodeTable:
    def __init__(self, config: Config, statuses: dict[str, NodeStatus]) -> None:
        settings = config.settings
        self._over_time_limit = settings.over_time_limit
        self._max_powered_nodes = integer_parameter(settings.controller_parameters, "max_powered_nodes", 0)
        self._max_elastic_nodes = settings.max_elastic_nodes
        self._node_sets = {node_set.name: node_set for node_set in config.node_sets}

        # The nodes, and the sets that never change.
        self.by_index = _make_nodes(config, statuses)
        self.nodes = {node.name: node for node in self.by_index}
        self.all_nodes = (1 << len(self.by_index)) - 1
        self.node_classes: dict[NodeClass, int] = {}  # the nodes of each class
        self.of_type = {node_type.name: 0 for node_type in config.node_types}  # the nodes of each NodeType
        of_weight: dict[int, int] = defaultdict(int)
        for node in self.by_index:
            node_class = node.resources.node_class
            self.node_classes[node_class] = self.node_classes.get(node_class, 0) | node.bit
            if node.conf.type:
                self.of_type[node.conf.type] = self.of_type.get(node.conf.type, 0) | node.bit
            of_weight[node.conf.weight] |= node.bit
        self.autoscaled = union(self.of_type.values())
        self._by_weight = [of_weight[weight] for weight in sorted(of_weight)]
        self._dynamic_nodes = [node for node in self.by_index if node.dynamic]

        # The topologies, with each node that has a Topology= of its own in the units that it names.
        own_units = {node.name: node.conf.topology for node in self.by_index if node.conf.topology is not None}
        self.topology_confs = with_nodes_moved(config.topologies, own_units)
        self._topologies = {conf.name: Topology(conf, self.bitmap_of, self._by_weight) for conf in self.topology_confs}
        self.default_topology = self._topologies[find_topology(self.topology_confs).name]

        # The names that a request may use.
        self.features = {feature for node_class in self.node_classes for feature in node_class.hardware.features}
        self.gres_names = {name for node_class in self.node_classes for name in node_class.names}
        self.device_names = {name for node_class in self.node_classes for name, _ in node_class.device_bits}

        # The sets that follow the nodes' states and jobs.
        self.usable = 0  # by `Node.usable`
        self.in_service = 0  # by `Node.in_service`
        self.not_powered_on = 0
        self.idle_powered_off = 0  # off, and neither a job nor an administrator has asked for them
        self.with_shared_devices = 0  # with a device of which only a fraction is held
        self.used_outside = 0  # with a GPU that is in use outside the cluster
        self.freed = 0  # with more room than at the last scheduling pass, which clears this
        self.blocked_by_job: dict[int, NodeBitmap] = {}  # what each job with --exclusive=topo keeps all others off
        self._free_cpus = _FreeCountIndex(len(self.by_index))
        self._free_devices = _FreeCountIndex(len(self.by_index))
        self._by_idle_cpus: dict[int, int] = defaultdict(int)  # empty until the least loaded nodes are first asked for
        self._filtered_nodes: dict[Node, None] = {}  # with a lease or with changeable features

        self.has_node_filters = False  # `apply_node_filters` may leave out some nodes
        self.any_exclusive_user = False  # some job has kept other users off its nodes
        self.version = 0  # goes up whenever a node's status, or its membership of the sets above, changes

        self.partitions: dict[str, PartitionConf] = {}
        self.partition_nodes: dict[str, int] = {}
        for partition in config.partitions:
            self.set_partition(partition)
        for node in self.by_index:
            self.set_status(node, node.status)

    # Partitions.

    def set_partition(self, partition: PartitionConf) -> None:
        """Add or replace a partition. Its list of nodes becomes that of the nodes that exist, with the dynamic ones."""
        members = self.bitmap_of(partition.nodes) | self._dynamic_nodes_with(partition.dynamic_features)
        if self._dynamic_nodes or members.bit_count() != len(partition.nodes):
            names = tuple(node.name for node in self.nodes_of(members))
            partition = with_nodes(partition, names)
        self.partitions[partition.name] = partition
        self.partition_nodes[partition.name] = members

    def delete_partition(self, name: str) -> None:
        del self.partitions[name]
        del self.partition_nodes[name]

    def topology_of(self, partition_name: str) -> Topology:
        """A partition that is gone, while its last jobs end, has the default one."""
        partition = self.partitions.get(partition_name)
        return self._topologies.get(partition.topology if partition else "", self.default_topology)

    def over_time_limit(self, partition_name: str) -> float:
        """OverTimeLimit for the jobs of a partition; inf if they are never killed for their time."""
        partition = self.partitions.get(partition_name)
        if partition and partition.over_time_limit is not None:
            return partition.over_time_limit
        return inf if self._over_time_limit is None else self._over_time_limit

    # From names and labels to bitmaps, and back.

    def bitmap_of(self, names: Iterable[str]) -> NodeBitmap:
        """Unknown names are ignored."""
        return sum(self.nodes[name].bit for name in set(names) if name in self.nodes)

    def nodes_of(self, bitmap: int) -> list[Node]:
        return [self.by_index[index] for index in set_bits(bitmap)]

    def resolve_names(self, names: Iterable[str]) -> int:
        """As `bitmap_of`, but a name may also be that of a node set or a NodeType, or ALL."""
        bitmap = 0
        for name in names:
            if node := self.nodes.get(name):
                bitmap |= node.bit
            elif node_set := self._node_sets.get(name):
                bitmap |= self.bitmap_of(node_set.nodes)
                bitmap |= self._dynamic_nodes_with(node_set.dynamic_features)
                bitmap |= self.of_type.get(name, 0)
            elif name.upper() == "ALL":
                bitmap |= self.all_nodes
        return bitmap

    def _dynamic_nodes_with(self, features: tuple[str, ...]) -> NodeBitmap:
        """The dynamic nodes that have any of the features."""
        bitmap = 0
        for node in self._dynamic_nodes:
            if not {ANY_FEATURE, *node.conf.hardware.features}.isdisjoint(features):
                bitmap |= node.bit
        return bitmap

    def matching_selector(self, selector: str) -> int:
        """The nodes whose labels match all the terms of a --select."""
        bitmap = self.all_nodes
        for term in parse_selector(selector):
            if term.key == NODE:
                matching = self.bitmap_of(name for name in self.nodes if name.lower() in term.values)
            else:
                matching = union(self._nodes_by_label.get((term.key, value), 0) for value in term.values)
            bitmap &= ~matching if term.negated else matching
        return bitmap

    @cached_property
    def _nodes_by_label(self) -> dict[tuple[str, str], int]:
        """By key and value. A node without a label for its accelerator gets one from its devices."""
        labelled: dict[tuple[str, str], int] = defaultdict(int)
        for node in self.by_index:
            for key, value in node.conf.labels:
                labelled[key, value.lower()] |= node.bit
        with_own_label = union(nodes for (key, _), nodes in labelled.items() if key == ACCELERATOR)
        for node_class, nodes in self.node_classes.items():
            for name, device_type in node_class.device_bits:
                if name in DEVICE_NAMES:
                    labelled[ACCELERATOR, device_type or name] |= nodes & ~with_own_label
        return labelled

    # Power saving and autoscaling.

    @property
    def launchable(self) -> int:
        """The autoscaled nodes that could be launched."""
        return self.autoscaled & self.idle_powered_off & self.in_service

    def launched_nodes(self) -> list[Node]:
        """The autoscaled nodes that are launched, or that an administrator has asked for."""
        return self.nodes_of(self.autoscaled & ~self.idle_powered_off)

    @property
    def launch_headroom(self) -> int:
        """How many more nodes MaxElasticNodes allows. It is negative if the limit has been lowered."""
        if self._max_elastic_nodes is None:
            return len(self.nodes)
        return self._max_elastic_nodes - (self.autoscaled & ~self.idle_powered_off).bit_count()

    @property
    def power_up_headroom(self) -> int:
        """How many more nodes max_powered_nodes allows."""
        if not self._max_powered_nodes:
            return len(self.nodes)
        unpowered = self.idle_powered_off | (self.autoscaled & self.not_powered_on)
        return max(0, self._max_powered_nodes - (len(self.nodes) - unpowered.bit_count()))

    # Candidates for a job.

    def with_jobs(self) -> NodeBitmap:
        return sum(node.bit for node in self.by_index if node.job_uids)

    def with_at_least(self, cpus: int, devices: int) -> NodeBitmap:
        """All the usable nodes that have this much free, and some that have more than half of it."""
        return self.usable & self._free_cpus.at_least(cpus) & self._free_devices.at_least(devices)

    def apply_node_filters(self, nodes: NodeBitmap, constraint: str, end: float) -> NodeBitmap:
        """Leave out the nodes that would be gone by `end`, have the wrong features active, or may not be powered up."""
        for node in self._filtered_nodes:
            if 0 < node.status.lease_end < end:
                nodes &= ~node.bit
            elif constraint and node.conf.changeable and not node.bit & self.idle_powered_off:
                active_features = node.conf.active_features(node.status.active_features)
                if not parse_constraint(constraint).matches(active_features):
                    nodes &= ~node.bit
        if self._max_powered_nodes:
            may_power_up = lowest_bits(nodes & self.idle_powered_off, self.power_up_headroom)
            nodes = (nodes & ~self.idle_powered_off) | may_power_up
        return nodes

    def in_order(self, nodes: NodeBitmap, first: NodeBitmap = 0, least_loaded: bool = False) -> Iterator[Node]:
        """The nodes in the order in which a job should take them.

        Those in `first` come before the others. Then come the nodes that are up, that are coming up and that are off,
        each by weight, and within a weight by idle CPUs if `least_loaded`.
        """
        groups = self._by_weight
        if nodes & self.not_powered_on:
            power_tiers = (~self.not_powered_on, ~self.idle_powered_off, ALL_BITS)
            groups = [tier & group for tier in power_tiers for group in groups]
        if least_loaded:
            load_tiers = self._idlest_first()
            groups = [group & tier for group in groups for tier in load_tiers]
        for group in (first, *groups):
            if group:
                for index in set_bits(nodes & group):
                    yield self.by_index[index]
                nodes &= ~group

    def _idlest_first(self) -> list[int]:
        """The nodes, grouped by their number of idle CPUs."""
        if not self._by_idle_cpus:
            for node in self.by_index:
                self._by_idle_cpus[node.idle_cpus] |= node.bit
        return [self._by_idle_cpus[count] for count in sorted(self._by_idle_cpus, reverse=True)]

    # Changes to a node.

    def allocate(self, node: Node, job_id: int, resources: Resources, uid: int, exclusive_user: bool) -> None:
        """Give a job resources of the node, in place of any that it holds there."""
        if job_id in node.job_uids:  # a suspension gives some back
            self.freed |= node.bit
        if resources.fractions:  # the rest of that device is now room for the jobs that only join a shared one
            self.freed |= node.bit
        node.resources.hold(job_id, resources)
        node.job_uids[job_id] = uid
        if exclusive_user:
            node.exclusive_user_jobs.add(job_id)
            self.any_exclusive_user = True
        self.reindex(node)

    def block_leaves(self, job_id: int, partition_name: str, nodes: NodeBitmap) -> None:
        """Keep other jobs off the leaf switches or base blocks of a job's nodes, until it releases those."""
        self.blocked_by_job[job_id] = self.topology_of(partition_name).with_leaves_of(nodes)

    def release(self, node: Node, job_id: int) -> None:
        node.resources.release(job_id)
        node.job_uids.pop(job_id, None)
        node.exclusive_user_jobs.discard(job_id)
        self.freed |= node.bit | self.blocked_by_job.pop(job_id, 0)
        self.reindex(node)

    def set_status(self, node: Node, status: NodeStatus) -> None:
        """Only for lifecycle/node_transitions.py, which checks the change and saves it."""
        node.set_status(status)
        self.version += 1
        self.not_powered_on = _with_membership(self.not_powered_on, node, node.power is not PowerState.ON)
        self.used_outside = _with_membership(self.used_outside, node, bool(node.used_outside))
        self._filtered_nodes.pop(node, None)
        if status.lease_end or node.conf.changeable:
            self._filtered_nodes[node] = None
        self.has_node_filters = bool(self._filtered_nodes or self._max_powered_nodes)
        self.reindex(node)

    def reindex(self, node: Node) -> None:
        """Bring the bitmaps up to date with the node. This runs for each node of each job that starts or ends."""
        free = node.resources.free
        usable = node.usable
        in_service = node.in_service
        has_shared_device = bool(free.fractions) and any(fraction.amount for fraction in free.fractions)
        is_idle_and_off = node.power is PowerState.OFF and not (node.job_uids or node.status.power_request)
        flags = (usable, in_service, has_shared_device, is_idle_and_off)
        if flags != node.indexed_flags:
            node.indexed_flags = flags
            self.version += 1
            if usable != bool(self.usable & node.bit):
                self.usable ^= node.bit
                self.freed |= node.bit
            self.in_service = _with_membership(self.in_service, node, in_service)
            self.with_shared_devices = _with_membership(self.with_shared_devices, node, has_shared_device)
            self.idle_powered_off = _with_membership(self.idle_powered_off, node, is_idle_and_off)

        idle_cpus = free.cpus.bit_count()
        if self._by_idle_cpus:
            self._by_idle_cpus[node.idle_cpus] ^= node.bit
            self._by_idle_cpus[idle_cpus] ^= node.bit
        node.idle_cpus = idle_cpus
        self._free_cpus.set(node, idle_cpus)
        self._free_devices.set(node, free.devices.bit_count())


def _with_membership(bitmap: int, node: Node, is_member: bool) -> int:
    return bitmap | node.bit if is_member else bitmap & ~node.bit


def _make_nodes(config: Config, statuses: dict[str, NodeStatus]) -> list[Node]:
    """Nodes with equal hardware share one NodeClass."""
    resolved_nodes = list(resolve_nodes(config, statuses))
    all_hardware: set[Hardware] = {resolved.conf.hardware for resolved in resolved_nodes}
    device_types = {device.type.lower() for hardware in all_hardware for device in hardware.devices}
    node_classes = {hardware: NodeClass(hardware, device_types) for hardware in all_hardware}
    has_resume_program = bool(config.settings.resume_program)
    nodes = []
    for index, resolved in enumerate(resolved_nodes):
        node_class = node_classes[resolved.conf.hardware]
        resources = NodeResources(resolved.conf.name, index, node_class, node_class.healthy)
        nodes.append(Node(resolved, resources, has_resume_program))
    return nodes
