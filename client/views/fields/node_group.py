"""The fields of one line of sinfo: nodes that look alike in the fields chosen."""

from collections.abc import Callable

from msgspec import Struct

from batchyard.client.views.field import Field, FieldTable
from batchyard.client.views.fields.node import NODE_FIELDS, PARTITION_FIELDS
from batchyard.client.views.states import is_busy
from batchyard.conf.records import PartitionConf
from batchyard.conf.values import hostlist
from batchyard.sched.model.node import NodeInfo

# Nodes that differ in these share a line, unless --exact is given. It shows `least+`, or `least-most`.
_LEAST = ("Cores", "CPUs", "Disk", "Memory", "Sockets", "Threads", "Weight")
_RANGED = ("CPUsLoad", "FreeMem", "Port")
_SHAPE = ("Sockets", "Cores", "Threads")
APPROXIMATE = (*_LEAST, *_RANGED, "SocketCoreThread", "Version")
TOTALS = ("CPUsState", "NodeAI", "NodeAIOT", "NodeList", "Nodes")


class NodeGroup(Struct):
    partition: PartitionConf
    nodes: list[NodeInfo]  # sorted by name


def _usable(node: NodeInfo) -> bool:
    return node.state[0] in ("IDLE", "MIXED", "ALLOCATED") and {"DRAIN", "FAIL"}.isdisjoint(node.state)


def node_counts(group: NodeGroup) -> tuple[int, int, int, int]:
    """Allocated, idle, other and total, here and for CPUs."""
    busy = sum(map(is_busy, group.nodes))
    idle = sum(_usable(node) and not is_busy(node) for node in group.nodes)
    return busy, idle, len(group.nodes) - busy - idle, len(group.nodes)


def cpu_counts(group: NodeGroup) -> tuple[int, int, int, int]:
    used, total = sum(node.used_cpus for node in group.nodes), sum(node.conf.hardware.cpus for node in group.nodes)
    idle = sum(node.conf.hardware.cpus - node.used_cpus for node in group.nodes if _usable(node))
    return used, idle, total - used - idle, total


def _slashed(counts: tuple[int, ...]) -> str:
    return "/".join(map(str, counts))


def _summary(field: Field[NodeInfo], group: NodeGroup) -> str:
    if not group.nodes:
        return "0" if field.name in (*_LEAST, "AllocMem") else field.unset
    if field.name not in _LEAST + _RANGED:
        return field.text(group.nodes[0])
    least, most = (field.text(pick(group.nodes, key=field.sort_key)) for pick in (min, max))
    return least if least == most else f"{least}+" if field.name in _LEAST else f"{least}-{most}"


def _lifted(
    field: Field[NodeInfo] | Field[PartitionConf],
    text: Callable[[NodeGroup], str],
    order: Callable[[NodeGroup], object],
) -> Field[NodeGroup]:
    kept = {name: getattr(field, name) for name in ("aliases", "no_effect", "extension")}
    return Field(field.name, field.heading, text, field.letter, "", order=order, **kept)


def _of_nodes(field: Field[NodeInfo]) -> Field[NodeGroup]:
    return _lifted(field, lambda g: _summary(field, g), lambda g: min(map(field.sort_key, g.nodes), default=None))


def _of_partition(field: Field[PartitionConf]) -> Field[NodeGroup]:
    return _lifted(field, lambda g: field.text(g.partition), lambda g: field.sort_key(g.partition))


def _shape(group: NodeGroup) -> str:
    return ":".join(_summary(NODE_FIELDS[name], group) for name in _SHAPE)


def _names(group: NodeGroup) -> str:
    return hostlist.compress(node.conf.name for node in group.nodes)


def _first_name(group: NodeGroup) -> object:
    return hostlist.sort_key(group.nodes[0].conf.name) if group.nodes else None


NODE_GROUP_FIELDS: FieldTable[NodeGroup] = FieldTable(
    *map(_of_nodes, NODE_FIELDS),
    *map(_of_partition, PARTITION_FIELDS),
    Field("CPUsState", "CPUS(A/I/O/T)", cpu_counts, "C", show=_slashed),
    Field("NodeAI", "NODES(A/I)", lambda g: node_counts(g)[:2], "A", show=_slashed),
    Field("NodeAIOT", "NODES(A/I/O/T)", node_counts, "F", show=_slashed),
    Field("NodeList", "NODELIST", _names, "N", "", order=_first_name),
    Field("Nodes", "NODES", lambda g: len(g.nodes), "D"),
    Field("SocketCoreThread", "S:C:T", _shape, "z"),
)
