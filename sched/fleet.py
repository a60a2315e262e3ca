"""The nodes and partitions, and the sets of nodes that scheduling asks about, as bitmaps."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from batchyard.conf import hostlist
from batchyard.conf.records import Config, Hardware, NodeConf, PartitionConf
from batchyard.sched.allocator.machine import Machine, Pool
from batchyard.sched.model.node import NodeFacts, NodeStatus
from batchyard.sched.model.resources import Resources, ones
from batchyard.sched.model.step import StepKey

_NO_FACTS = NodeFacts()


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
        self.was_usable = False  # as the fleet's bitmap has it

    @property
    def usable(self) -> bool:
        status = self.status
        out = status.down or status.drain or status.fail or self.conf.state == "FUTURE"
        return self.responding and not self.strays and not out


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


class Fleet:
    def __init__(self, config: Config, statuses: dict[str, NodeStatus]) -> None:
        self.nodes: dict[str, Node] = {}
        self.kinds: dict[Machine, int] = {}
        weights: dict[int, int] = {}
        machines: dict[Hardware, Machine] = {}
        for index, conf in enumerate(sorted(config.nodes, key=lambda conf: hostlist.sort_key(conf.name))):
            status = statuses.get(conf.name, NodeStatus())
            if conf.state in ("DOWN", "DRAIN", "FAIL") and not status.reason:
                status = replace(_configured_status(conf), incarnation=status.incarnation)
            if status.features is not None:
                conf = replace(conf, hardware=replace(conf.hardware, features=status.features))
            if status.weight is not None:
                conf = replace(conf, weight=status.weight)
            machine = machines.get(conf.hardware) or machines.setdefault(conf.hardware, Machine(conf.hardware))
            node = self.nodes[conf.name] = Node(conf, status, Pool(conf.name, index, machine))
            self.kinds[machine] = self.kinds.get(machine, 0) | node.bit
            weights[conf.weight] = weights.get(conf.weight, 0) | node.bit
        self.by_index = list(self.nodes.values())
        self._by_weight = [bits for _, bits in sorted(weights.items())]
        self.features = {feature for machine in self.kinds for feature in machine.hardware.features}
        self.gres_names = {name for machine in self.kinds for name, _ in (*machine.device_bits, *machine.counter_keys)}
        self.usable = 0
        self._free_cpus, self._free_devices = _Levels(len(self.nodes)), _Levels(len(self.nodes))
        self.freed = 0  # have gained room since the last scheduling pass
        self.partitions: dict[str, PartitionConf] = {}
        self.members: dict[str, int] = {}
        for partition in config.partitions:
            self.set_partition(partition)

    def set_partition(self, partition: PartitionConf) -> None:
        self.partitions[partition.name] = partition
        self.members[partition.name] = self.bits(partition.nodes)

    def bits(self, names: Iterable[str]) -> int:
        return sum(self.nodes[name].bit for name in set(names) if name in self.nodes)

    def in_order(self, bits: int, first: int = 0) -> Iterator[Node]:
        """Those in `first` before the others, and then by weight."""
        for group in (first, *self._by_weight):
            for index in ones(bits & group):
                yield self.by_index[index]
            bits &= ~group if group else -1

    def hold(self, node: Node, job: int, resources: Resources, uid: int, guards: bool) -> None:
        if job in node.users:  # a suspension gives part of it back
            self.freed |= node.bit
        node.pool.hold(job, resources)
        node.users[job] = uid
        if guards:
            node.guards.add(job)
        self.refresh(node)

    def release(self, node: Node, job: int) -> None:
        node.pool.release(job)
        node.users.pop(job, None)
        node.guards.discard(job)
        self.freed |= node.bit
        self.refresh(node)

    def refresh(self, node: Node) -> None:
        if node.usable != node.was_usable:
            node.was_usable = node.usable
            self.usable ^= node.bit
            self.freed |= node.bit
        self._free_cpus.set(node, node.pool.free.cpus.bit_count())
        self._free_devices.set(node, node.pool.free.devices.bit_count())

    def roomy(self, cpus: int, devices: int) -> int:
        """All the usable nodes that have this much free, and some that have more than half of it."""
        return self.usable & self._free_cpus.at_least(cpus) & self._free_devices.at_least(devices)
