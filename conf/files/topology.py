"""topology.conf: switches, blocks and rings."""

from collections.abc import Collection, Iterable
from functools import cache
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from batchyard.conf.files.key_table import ConfLine, Key, KeyTable
from batchyard.conf.files.problems import ConfReport, FilePosition, InputLimit, did_you_mean
from batchyard.conf.files.support import harmless
from batchyard.conf.files.value_types import HOSTS, NAME, NUMBER_OR_UNLIMITED, ValueType, parse_integer, split_list
from batchyard.conf.records import Config, TopologyUnit
from batchyard.conf.values import hostlist

TREE = "topology/tree"
_FILE = "topology.conf"
_MEMBERS_LIMIT = InputLimit(1 << 21, "nodes beneath switches")
_ONLY_LISTED = harmless("blocks and rings are only listed; the loss is the TopologyPlugin that would use them")
_NO_TREE = harmless(f"switches steer nothing without TopologyPlugin={TREE}")
_NODES = Key("Nodes", HOSTS, support=_ONLY_LISTED)

UNIT_TABLES = {
    "switch": KeyTable(
        _FILE,
        "SwitchName",
        Key("SwitchName", NAME, field="name"),
        Key("Nodes", HOSTS, field="nodes"),
        Key("Switches", HOSTS, field="children"),
        Key("LinkSpeed", NUMBER_OR_UNLIMITED, support=harmless("Slurm does not use it either")),
    ),
    "block": KeyTable(_FILE, "BlockName", Key("BlockName", NAME, support=_ONLY_LISTED), _NODES),
    "ring": KeyTable(_FILE, "RingName", Key("RingName", NAME, support=_ONLY_LISTED), _NODES),
}
TOPOLOGY = KeyTable(
    _FILE,
    "",
    Key("BlockSizes", ValueType(lambda text: tuple(map(parse_integer, split_list(text)))), support=_ONLY_LISTED),
)


def build_topology(
    lines: Iterable[ConfLine], nodes: Collection[str], plugin: str, report: ConfReport
) -> tuple[TopologyUnit, ...]:
    units: dict[str, TopologyUnit] = {}
    defined_at: dict[str, FilePosition] = {}
    for line in lines:
        unit = _read_unit(line, nodes, report)
        if not unit:
            continue
        if unit.kind == "switch" and plugin != TREE:
            _classify_unused_switch(line, report)
        if unit.name in units:
            report.error(line[0].position, f"{unit.name} is already defined")
        else:
            units[unit.name] = unit
            defined_at[unit.name] = line[0].position
    for name, unit in units.items():
        if unknown := [child for child in unit.children if child not in units]:
            hint = did_you_mean(unknown[0], units)
            report.error(defined_at[name], f"there is no switch {hostlist.compress(unknown)}{hint}")
            units[name] = replace(unit, children=())
    try:
        _add_nodes_of_children(units, defined_at, report)
    except CycleError as error:
        _, cycle = error.args
        report.error(defined_at[cycle[0]], f"the switches form a cycle: {', '.join(cycle)}")
    return tuple(units.values())


def _read_unit(line: ConfLine, nodes: Collection[str], report: ConfReport) -> TopologyUnit | None:
    first = line[0]
    kind = next((kind for kind, table in UNIT_TABLES.items() if table.matches_line(line)), None)
    if kind is None:
        if first.key in TOPOLOGY:
            TOPOLOGY.read_line(line, report)
        else:
            report.error(first.position, "a line starts with SwitchName=, BlockName=, RingName= or BlockSizes=")
        return None
    table = UNIT_TABLES[kind]
    values = table.read_line(line, report)
    members = values.value("Nodes", ())
    # This is no error, since such files are often generated from the fabric, which has hosts that are not nodes.
    if unknown := [name for name in members if name not in nodes]:
        report.warn(first.position, f"slurm.conf has no node {hostlist.compress(unknown)}")
    name = values.value(table.opening_key)
    if not name:
        return None
    known = tuple(member for member in members if member in nodes)
    return TopologyUnit(kind, name, nodes=known, children=values.value("Switches", ()))


def _classify_unused_switch(line: ConfLine, report: ConfReport) -> None:
    table = UNIT_TABLES["switch"]
    for pair in line:
        if pair.key in table:
            report.classify(pair.position, table[pair.key].name, _NO_TREE)


def _add_nodes_of_children(
    units: dict[str, TopologyUnit], defined_at: dict[str, FilePosition], report: ConfReport
) -> None:
    """Give each switch the nodes of all the switches beneath it, sorted. A ring keeps its order."""
    sort_key = cache(hostlist.sort_key)
    children_first = TopologicalSorter({name: unit.children for name, unit in units.items()}).static_order()
    for name in children_first:
        unit = units[name]
        if unit.kind != "ring":
            members = set(unit.nodes).union(*(units[child].nodes for child in unit.children))
            report.count_input(defined_at[name], _MEMBERS_LIMIT, len(members))
            units[name] = replace(unit, nodes=tuple(sorted(members, key=sort_key)))


def check_tree(config: Config, report: ConfReport) -> None:
    """Warn of the nodes that the tree leaves out."""
    if config.settings.topology_plugin != TREE:
        return
    position = FilePosition(config.path)
    connected = {node for switch in active_switches(config) for node in switch.nodes}
    if not connected:
        report.warn(position, f"{_FILE} has no switch with nodes, so TopologyPlugin={TREE} changes nothing")
    elif unconnected := [node.name for node in config.nodes if node.name not in connected]:
        names = hostlist.compress(unconnected)
        report.warn(position, f"{names}: under no switch of {_FILE}, so only for jobs of one node")


def active_switches(config: Config) -> list[TopologyUnit]:
    """The switches that steer placement. Without the tree plugin there are none."""
    if config.settings.topology_plugin != TREE:
        return []
    return [unit for unit in config.topology if unit.kind == "switch"]


def switches_above(config: Config, node: str) -> tuple[str, ...]:
    """From the top down to the node's leaf switch. Where a level has several, they are one host list."""
    remaining = {switch.name: switch for switch in active_switches(config) if node in switch.nodes}
    levels = []
    while lowest := [name for name, switch in remaining.items() if remaining.keys().isdisjoint(switch.children)]:
        levels.append(hostlist.compress(lowest))
        for name in lowest:
            del remaining[name]
    return tuple(reversed(levels))
