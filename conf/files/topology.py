"""The cluster's topologies: the one of topology.conf, or else those of topology.yaml (topology_yaml.py).

Either file gives switches, blocks or rings as it has them. `complete_topology` checks those, and works out the rest.
"""

import os
from collections.abc import Collection, Iterable
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from msgspec.structs import replace

from batchyard.conf.files.key_table import ConfLine, Key, KeyTable
from batchyard.conf.files.problems import ConfReport, FilePosition, InputLimit, did_you_mean
from batchyard.conf.files.reader import ConfReader
from batchyard.conf.files.support import harmless
from batchyard.conf.files.value_types import HOSTS, NAME, NUMBER_OR_UNLIMITED, ValueType, parse_integer, split_list
from batchyard.conf.records import Config, TopologyConf, TopologyUnit
from batchyard.conf.values import hostlist
from batchyard.conf.values.topology import BLOCK, TREE, check_node_units, find_topology, with_nodes_moved

CONF_FILE = "topology.conf"
YAML_FILE = "topology.yaml"

_MEMBERS_LIMIT = InputLimit(1 << 21, "nodes beneath switches")
_ONLY_LISTED = harmless("rings are only listed; the loss is the TopologyPlugin that would use them")
_TOPOLOGY_OF_UNIT = {"switch": TREE, "block": BLOCK, "ring": "ring"}  # the kind of topology that has each kind of unit

UNIT_TABLES = {
    "switch": KeyTable(
        CONF_FILE,
        "SwitchName",
        Key("SwitchName", NAME, field="name"),
        Key("Nodes", HOSTS, field="nodes"),
        Key("Switches", HOSTS, field="children"),
        Key("LinkSpeed", NUMBER_OR_UNLIMITED, field="link_speed", support=harmless("as in Slurm, it is only shown")),
    ),
    "block": KeyTable(CONF_FILE, "BlockName", Key("BlockName", NAME, field="name"), Key("Nodes", HOSTS, field="nodes")),
    "ring": KeyTable(
        CONF_FILE, "RingName", Key("RingName", NAME, support=_ONLY_LISTED), Key("Nodes", HOSTS, support=_ONLY_LISTED)
    ),
}
TOPOLOGY = KeyTable(
    CONF_FILE,
    "",
    Key("BlockSizes", ValueType(lambda text: tuple(map(parse_integer, split_list(text)))), field="block_sizes"),
)


class UnitFilePositions(dict[str, FilePosition]):
    """Where each unit of a topology is defined, by its name. Anything else is at the topology's own position."""

    def __init__(self, of_topology: FilePosition) -> None:
        self.of_topology = of_topology

    def __missing__(self, name: str) -> FilePosition:
        return self.of_topology


def read_topologies(
    reader: ConfReader, nodes: Collection[str], plugin: str, report: ConfReport
) -> tuple[TopologyConf, ...]:
    """There is always at least one. `plugin` is the TopologyPlugin, which topology.yaml overrides."""
    yaml_path = os.path.join(reader.directory, YAML_FILE)
    conf_path = os.path.join(reader.directory, CONF_FILE)
    if os.path.lexists(yaml_path):
        from batchyard.conf.files.topology_yaml import read_topology_yaml  # PyYAML is slow to import

        if topologies := read_topology_yaml(yaml_path, report):
            if os.path.lexists(conf_path):
                report.classify(FilePosition(conf_path), CONF_FILE, harmless(f"{YAML_FILE} takes its place"))
            positions = UnitFilePositions(FilePosition(yaml_path))
            return tuple(complete_topology(topology, nodes, positions, report) for topology in topologies)
    positions = UnitFilePositions(FilePosition(conf_path))
    topology = _read_topology_conf(reader.read_if_present(CONF_FILE), plugin, positions, report)
    return (complete_topology(topology, nodes, positions, report),)


# topology.conf


def _read_topology_conf(
    lines: Iterable[ConfLine], plugin: str, positions: UnitFilePositions, report: ConfReport
) -> TopologyConf:
    """The lines for another TopologyPlugin are checked, and then left out."""
    kind = plugin.removeprefix("topology/")
    units = []
    block_sizes: tuple[int, ...] = ()
    for line in lines:
        unit_kind = next((name for name, table in UNIT_TABLES.items() if table.matches_line(line)), None)
        if unit_kind:
            table = UNIT_TABLES[unit_kind]
            needed_kind = _TOPOLOGY_OF_UNIT[unit_kind]
        elif line[0].key in TOPOLOGY:
            table = TOPOLOGY
            needed_kind = BLOCK
        else:
            report.error(line[0].position, "a line starts with SwitchName=, BlockName=, RingName= or BlockSizes=")
            continue

        values = table.read_line(line, report)
        if needed_kind != kind:
            _classify_unused_line(line, table, needed_kind, report)
        elif not unit_kind:
            block_sizes = values.value("BlockSizes", ())
        elif name := values.value(table.opening_key):
            nodes = values.value("Nodes", ())
            children = values.value("Switches", ())
            units.append(TopologyUnit(unit_kind, name, nodes, children, values.value("LinkSpeed", 1) or 0))
            positions[name] = line[0].position
    return TopologyConf(kind=kind, units=tuple(units), block_sizes=block_sizes)


def _classify_unused_line(line: ConfLine, table: KeyTable, needed_kind: str, report: ConfReport) -> None:
    unused = harmless(f"it steers nothing without TopologyPlugin=topology/{needed_kind}")
    for pair in line:
        if pair.key in table:
            report.classify(pair.position, table[pair.key].name, unused)


# Checking and completing a topology


def complete_topology(
    topology: TopologyConf, nodes: Collection[str], positions: UnitFilePositions, report: ConfReport
) -> TopologyConf:
    """Drops the nodes that do not exist, gives each switch all the nodes beneath it, and sets the BlockSizes."""
    units: dict[str, TopologyUnit] = {}
    for unit in topology.units:
        if unit.name in units:
            report.error(positions[unit.name], f"{unit.name} is already defined")
            continue
        # This is no error, since such files are often generated from the fabric, which has hosts that are not nodes.
        if unknown := [name for name in unit.nodes if name not in nodes]:
            report.warn(positions[unit.name], f"slurm.conf has no node {hostlist.compress(unknown)}")
        units[unit.name] = replace(unit, nodes=tuple(name for name in unit.nodes if name in nodes))
    for name, unit in units.items():
        if unknown := [child for child in unit.children if child not in units]:
            hint = did_you_mean(unknown[0], units)
            report.error(positions[name], f"there is no switch {hostlist.compress(unknown)}{hint}")
            units[name] = replace(unit, children=())
    try:
        _add_nodes_of_children(units, positions, report)
    except CycleError as error:
        _, cycle = error.args
        report.error(positions[cycle[0]], f"the switches form a cycle: {', '.join(cycle)}")
        units.clear()

    topology = replace(topology, units=tuple(units.values()))
    if topology.kind != BLOCK:
        return topology
    _check_blocks_are_disjoint(topology.units, positions, report)
    with report.catching(positions.of_topology):
        return replace(topology, block_sizes=_block_sizes(topology))
    return replace(topology, block_sizes=(1,))


def _add_nodes_of_children(units: dict[str, TopologyUnit], positions: UnitFilePositions, report: ConfReport) -> None:
    """Give each switch the nodes of all the switches beneath it, sorted. A ring keeps its order."""
    sort_key = cache(hostlist.sort_key)
    children_first = TopologicalSorter({name: unit.children for name, unit in units.items()}).static_order()
    for name in children_first:
        unit = units[name]
        if unit.kind != "ring":
            members = set(unit.nodes).union(*(units[child].nodes for child in unit.children))
            report.count_input(positions[name], _MEMBERS_LIMIT, len(members))
            units[name] = replace(unit, nodes=tuple(sorted(members, key=sort_key)))


def _check_blocks_are_disjoint(
    blocks: Iterable[TopologyUnit], positions: UnitFilePositions, report: ConfReport
) -> None:
    seen: set[str] = set()
    for block in blocks:
        if repeated := [node for node in block.nodes if node in seen]:
            report.error(
                positions[block.name], f"{hostlist.compress(repeated)} is in {block.name} and an earlier block"
            )
        seen.update(block.nodes)


def _block_sizes(topology: TopologyConf) -> tuple[int, ...]:
    """Those that are given, or else the size of the first block, doubled until it covers all. Raises ValueError."""
    if sizes := topology.block_sizes:
        if min(sizes) < 1:
            raise ValueError("a block size is at least 1")
        for smaller, larger in pairwise(sizes):
            factor, remainder = divmod(larger, smaller)
            if remainder or factor < 2 or factor.bit_count() != 1:
                raise ValueError(f"the block size {larger} is not 2, 4, 8... times {smaller}, the one before it")
        return sizes
    base_size = next((len(block.nodes) for block in topology.units if block.nodes), 0)
    if topology.units and not base_size:
        raise ValueError("no block has a node yet, so the block sizes must be given")
    doublings = max(0, len(topology.units) - 1).bit_length()
    return tuple(max(base_size, 1) << level for level in range(doublings + 1))


def check_topologies(config: Config, report: ConfReport) -> None:
    """Check what slurm.conf says of the topologies, and warn of the nodes that those leave out."""
    position = FilePosition(config.path)
    texts = {node.name: node.topology for node in config.nodes if node.topology is not None}
    for text in dict.fromkeys(texts.values()):
        with report.catching(position):
            check_node_units(config.topologies, text)
    if report.errors():
        return
    topologies = with_nodes_moved(config.topologies, texts)
    for partition in config.partitions:
        with report.catching(position):
            topology = find_topology(topologies, partition.topology)
            if topology.kind in (TREE, BLOCK):
                _warn_of_nodes_left_out(topology, partition.nodes, position, report)


def _warn_of_nodes_left_out(
    topology: TopologyConf, nodes: Iterable[str], position: FilePosition, report: ConfReport
) -> None:
    unit = "switch" if topology.kind == TREE else "block"
    connected = {node for each in topology.units for node in each.nodes}
    if not connected:
        report.warn(position, f"topology {topology.name} has no {unit} with nodes, so it changes nothing")
    elif left_out := [node for node in nodes if node not in connected]:
        names = hostlist.compress(left_out)
        report.warn(position, f"{names}: in no {unit} of topology {topology.name}, so only for jobs of one node")
