"""topology.conf: switches, blocks and rings."""

from collections.abc import Collection, Iterable
from functools import cache
from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from batchyard.conf.files.keys import Key, Pair, Table
from batchyard.conf.files.problems import Limit, Place, Report, did_you_mean
from batchyard.conf.files.support import harmless
from batchyard.conf.files.values import HOSTS, NAME, NUMBER, Kind, integer, split
from batchyard.conf.records import Config, TopologyUnit
from batchyard.conf.values import hostlist

TREE = "topology/tree"
_FILE = "topology.conf"
_MEMBERS = Limit(1 << 21, "nodes beneath switches")
_ONLY_LISTED = harmless("blocks and rings are only listed; the loss is the TopologyPlugin that would use them")
_NO_TREE = harmless(f"switches steer nothing without TopologyPlugin={TREE}")
_NODES = Key("Nodes", HOSTS, support=_ONLY_LISTED)

UNITS = {
    "switch": Table(
        _FILE,
        "SwitchName",
        Key("SwitchName", NAME, field="name"),
        Key("Nodes", HOSTS, field="nodes"),
        Key("Switches", HOSTS, field="children"),
        Key("LinkSpeed", NUMBER, support=harmless("Slurm does not use it either")),
    ),
    "block": Table(_FILE, "BlockName", Key("BlockName", NAME, support=_ONLY_LISTED), _NODES),
    "ring": Table(_FILE, "RingName", Key("RingName", NAME, support=_ONLY_LISTED), _NODES),
}
TOPOLOGY = Table(
    _FILE, "", Key("BlockSizes", Kind(lambda text: tuple(map(integer, split(text)))), support=_ONLY_LISTED)
)


def build_topology(
    lines: Iterable[list[Pair]], nodes: Collection[str], plugin: str, report: Report
) -> tuple[TopologyUnit, ...]:
    units: dict[str, TopologyUnit] = {}
    places: dict[str, Place] = {}
    for line in lines:
        unit, place = _read_unit(line, nodes, report), line[0].place
        if unit and unit.kind == "switch" and plugin != TREE:
            for pair in (pair for pair in line if pair.key in UNITS["switch"]):
                report.classify(pair.place, UNITS["switch"][pair.key].name, _NO_TREE)
        if unit and unit.name in units:
            report.error(place, f"{unit.name} is already defined")
        elif unit:
            units[unit.name], places[unit.name] = unit, place
    for name, unit in units.items():
        if unknown := [child for child in unit.children if child not in units]:
            hint = did_you_mean(unknown[0], units)
            report.error(places[name], f"there is no switch {hostlist.compress(unknown)}{hint}")
            units[name] = replace(unit, children=())
    try:
        _gather_nodes(units, places, report)
    except CycleError as error:
        cycle = error.args[1]
        report.error(places[cycle[0]], f"the switches form a cycle: {', '.join(cycle)}")
    return tuple(units.values())


def switches(config: Config) -> list[TopologyUnit]:
    """Those that steer placement."""
    return [unit for unit in config.topology if unit.kind == "switch" and config.settings.topology_plugin == TREE]


def switches_above(config: Config, node: str) -> tuple[str, ...]:
    """From the top down to its leaf. Where a level has several, they are one host list."""
    left, levels = {unit.name: unit for unit in switches(config) if node in unit.nodes}, []
    while lowest := [name for name, unit in left.items() if left.keys().isdisjoint(unit.children)]:
        levels.append(hostlist.compress(lowest))
        left = {name: unit for name, unit in left.items() if name not in lowest}
    return tuple(reversed(levels))


def check_tree(config: Config, report: Report) -> None:
    place, connected = Place(config.path), {node for unit in switches(config) for node in unit.nodes}
    if config.settings.topology_plugin != TREE:
        return
    if not connected:
        report.warn(place, f"{_FILE} has no switch with nodes, so TopologyPlugin={TREE} changes nothing")
    elif alone := [node.name for node in config.nodes if node.name not in connected]:
        report.warn(place, f"{hostlist.compress(alone)}: under no switch of {_FILE}, so only for jobs of one node")


def _read_unit(line: list[Pair], nodes: Collection[str], report: Report) -> TopologyUnit | None:
    kind = next((kind for kind, table in UNITS.items() if table.opens(line)), None)
    if kind is None:
        if line[0].key in TOPOLOGY:
            TOPOLOGY.read_line(line, report)
        else:
            report.error(line[0].place, "a line starts with SwitchName=, BlockName=, RingName= or BlockSizes=")
        return None
    values = UNITS[kind].read_line(line, report)
    members = values.value("Nodes", ())
    # Such files are often generated from the fabric, which has hosts that are not nodes.
    if strangers := [name for name in members if name not in nodes]:
        report.warn(line[0].place, f"slurm.conf has no node {hostlist.compress(strangers)}")
    name = values.value(UNITS[kind].record)
    known = tuple(member for member in members if member in nodes)
    return TopologyUnit(kind, name, known, values.value("Switches", ())) if name else None


def _gather_nodes(units: dict[str, TopologyUnit], places: dict[str, Place], report: Report) -> None:
    """Gives each switch the nodes of all the switches beneath it. A ring keeps its order."""
    order = cache(hostlist.sort_key)
    for name in TopologicalSorter({name: unit.children for name, unit in units.items()}).static_order():
        unit = units[name]
        if unit.kind != "ring":
            members = set(unit.nodes).union(*(units[child].nodes for child in unit.children))
            report.count(places[name], _MEMBERS, len(members))
            units[name] = replace(unit, nodes=tuple(sorted(members, key=order)))
