"""What follows from the topologies of a conf: larger blocks, a node's address, and the nodes that a name stands for.

A unit is a switch or a block. A node's `Topology=` names its unit in each topology, as in `fabric:top:s1,racks:b1`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from msgspec.structs import replace

from batchyard.conf.records import TopologyConf, TopologyUnit
from batchyard.conf.values import hostlist

FLAT = "flat"
TREE = "tree"
BLOCK = "block"

MAX_SWITCH_DEPTH = 64  # of the switches that a node's Topology= names

_UNIT_NAME = re.compile(r"[\w.-]{1,64}")
_HOSTLIST_FUNCTION = re.compile(r"(?P<kind>block|switch)(?P<of_node>with)?\{(?P<name>.+)\}")


def find_topology(topologies: Sequence[TopologyConf], name: str = "") -> TopologyConf:
    """Without a name, the cluster's default. Raises ValueError."""
    if not name:
        return next((each for each in topologies if each.cluster_default), topologies[0])
    for topology in topologies:
        if topology.name == name:
            return topology
    raise ValueError(f"there is no topology {name}")


def leaf_units(topology: TopologyConf) -> list[TopologyUnit]:
    """The leaf switches or base blocks, in the order of the conf."""
    if topology.kind not in (TREE, BLOCK):
        return []
    return [unit for unit in topology.units if not unit.children]


def aggregated_blocks(topology: TopologyConf, size: int) -> list[tuple[TopologyUnit, ...]]:
    """The blocks of one of the BlockSizes, each as its run of base blocks. The last run may be short."""
    run_length = size // topology.block_sizes[0]
    return [topology.units[start : start + run_length] for start in range(0, len(topology.units), run_length)]


def names_by_level(units: Iterable[TopologyUnit]) -> tuple[str, ...]:
    """Of the units that have some node, from the top down. Where a level has several, they are one host list."""
    remaining = {unit.name: unit for unit in units}
    levels = []
    while lowest := [name for name, unit in remaining.items() if remaining.keys().isdisjoint(unit.children)]:
        levels.append(hostlist.compress(lowest))
        for name in lowest:
            del remaining[name]
    return tuple(reversed(levels))


def expand_hostlist_functions(topologies: Sequence[TopologyConf], words: Iterable[str]) -> Iterator[str]:
    """Replaces `block{b1}`, `blockwith{n1}`, `switch{s1}` and `switchwith{n1}` by nodes of the default topology.

    A function that stands for no node is left as it is, so the caller refuses it like any unknown name.
    """
    for word in words:
        match = _HOSTLIST_FUNCTION.fullmatch(word)
        nodes = _nodes_of_function(find_topology(topologies), match) if match else []
        yield from nodes or [word]


def _nodes_of_function(topology: TopologyConf, function: re.Match[str]) -> list[str]:
    if function["of_node"]:
        units = [unit for unit in leaf_units(topology) if function["name"] in unit.nodes]
    else:
        units = [unit for unit in topology.units if unit.name == function["name"]]
    return [node for unit in units if unit.kind == function["kind"] for node in unit.nodes]


# A node's Topology=


def parse_node_units(text: str) -> dict[str, tuple[str, ...]]:
    """By the name of each topology, the node's unit, after any switches above it. Raises ValueError."""
    paths = {}
    for item in filter(None, text.split(",")):
        name, *path = item.split(":")
        if not path or not all(map(_UNIT_NAME.fullmatch, path)):
            raise ValueError(f"{item!r} is not TOPOLOGY:UNIT, such as default:b1")
        if name in paths or len(set(path)) < len(path):
            raise ValueError(f"{text!r} names a topology or a switch twice")
        if len(path) > MAX_SWITCH_DEPTH:
            raise ValueError(f"a node is beneath at most {MAX_SWITCH_DEPTH} switches")
        paths[name] = tuple(path)
    return paths


def check_node_units(topologies: Sequence[TopologyConf], text: str) -> None:
    """Raises ValueError if a node cannot have this Topology=."""
    for name, path in parse_node_units(text).items():
        topology = find_topology(topologies, name)
        _add_path(topology, {unit.name: unit for unit in topology.units}, path)


def with_nodes_moved(topologies: Sequence[TopologyConf], texts: Mapping[str, str]) -> tuple[TopologyConf, ...]:
    """`texts` has the Topology= of some nodes. Each of those is then in the units that it names, and in no others."""
    if not texts:
        return tuple(topologies)
    paths_by_node = {node: parse_node_units(text) for node, text in texts.items()}
    return tuple(_with_nodes_moved(topology, paths_by_node) for topology in topologies)


def _with_nodes_moved(topology: TopologyConf, paths_by_node: dict[str, dict[str, tuple[str, ...]]]) -> TopologyConf:
    if topology.kind not in (TREE, BLOCK):
        return topology
    units = {unit.name: unit for unit in topology.units}
    nodes_by_path: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for node, paths in paths_by_node.items():
        if path := paths.get(topology.name):
            nodes_by_path[path].append(node)
    for path in list(nodes_by_path):
        try:
            _add_path(topology, units, path)
        except ValueError:  # the conf has changed since these nodes were given their unit, so they now have none
            del nodes_by_path[path]

    members = {name: set(unit.nodes).difference(paths_by_node) for name, unit in units.items()}
    parents: dict[str, list[str]] = defaultdict(list)
    for unit in units.values():
        for child in unit.children:
            parents[child].append(unit.name)
    for path, nodes in nodes_by_path.items():
        level = {path[-1]}
        while level:
            for name in level:
                members[name].update(nodes)
            level = {parent for name in level for parent in parents[name]}
    moved = (replace(unit, nodes=tuple(sorted(members[name], key=hostlist.sort_key))) for name, unit in units.items())
    return replace(topology, units=tuple(moved))


def _add_path(topology: TopologyConf, units: dict[str, TopologyUnit], path: tuple[str, ...]) -> None:
    """Adds to `units` the switches of the path that are new. Raises ValueError, and then changes nothing."""
    if topology.kind == BLOCK:
        if len(path) > 1 or path[0] not in units:
            raise ValueError(f"topology {topology.name} has no block {':'.join(path)}")
        return
    if topology.kind != TREE:
        raise ValueError(f"topology {topology.name} has no switches or blocks")
    if path[-1] in units and units[path[-1]].children:
        raise ValueError(f"{path[-1]} is not a leaf switch")
    for parent, child in pairwise(path):
        if child in units and (parent not in units or child not in units[parent].children):
            raise ValueError(f"the switch {child} is not beneath {parent}")
        if parent in units and units[parent].nodes and not units[parent].children:
            raise ValueError(f"{parent} is a leaf switch")

    for name in path:
        units.setdefault(name, TopologyUnit("switch", name))
    for parent, child in pairwise(path):
        if child not in units[parent].children:
            units[parent] = replace(units[parent], children=(*units[parent].children, child))
