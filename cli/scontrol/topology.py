"""`scontrol show topology` and `scontrol show topoconf`."""

import os
from collections.abc import Iterator
from graphlib import TopologicalSorter
from itertools import count
from typing import NamedTuple

from batchyard.cli.scontrol.session import ScontrolSession
from batchyard.client.errors import Failure
from batchyard.client.values import at_least
from batchyard.client.views.escaping import printable
from batchyard.conf.records import TopologyConf
from batchyard.conf.values import hostlist
from batchyard.conf.values.topology import BLOCK, TREE, aggregated_blocks, find_topology
from batchyard.sched.model.topology import BAD_TOPOLOGY, ListTopologies, TopologyList

_UNIT_KEYS = ("unit", "switch", "block", "ring")


class _ShownUnit(NamedTuple):
    name: str
    nodes: tuple[str, ...]
    line: str


def show_topology(session: ScontrolSession, words: list[str]) -> list[str]:
    """The words are a topology's name, `unit=NAME` and `node=NODES`. A bare name may also be of a unit or a node."""
    topologies = _fetch_topologies(session)
    name = next((word for word in words if any(word == each.name for each in topologies)), "")
    topology = find_topology(topologies, name)
    units = list(_shown_units(topology))
    for word in words:
        if word != name:
            units = _select(units, word, topology)
    return [printable(unit.line)[: _max_line_length()] for unit in units]


def show_topoconf(session: ScontrolSession, _words: list[str]) -> list[str]:
    from batchyard.conf.files.topology_yaml import format_topology_yaml  # PyYAML is slow to import

    return format_topology_yaml(_fetch_topologies(session)).splitlines()


def _fetch_topologies(session: ScontrolSession) -> tuple[TopologyConf, ...]:
    if "json" in session.values:
        raise Failure("a topology has no JSON form; `scontrol show topoconf` prints YAML")
    return session.context().rpc.call(ListTopologies(), TopologyList).topologies


def _max_line_length() -> int | None:
    text = os.environ.get("SLURM_TOPO_LEN")
    try:
        return at_least(1)(text) if text else None
    except ValueError as error:
        raise Failure(f"SLURM_TOPO_LEN: {error}") from None


def _select(units: list[_ShownUnit], word: str, topology: TopologyConf) -> list[_ShownUnit]:
    key, _, value = word.rpartition("=")
    key = key.lower()
    nodes = set(hostlist.expand(value))
    named = [unit for unit in units if unit.name == value]
    with_nodes = [unit for unit in units if nodes.issubset(unit.nodes)]
    kind = "switch" if topology.kind == TREE else topology.kind
    if key in _UNIT_KEYS:
        selected = named
        problem = f"Topology information contains no {kind} named {value}"
    elif key == "node":
        selected = with_nodes
        problem = f"Topology information contains no {kind} with nodes {value}"
    elif not key:
        selected = named or with_nodes
        problem = f"{BAD_TOPOLOGY}: no topology, unit or node is named {value}"
    else:
        raise Failure(f"{key} is none of node, {', '.join(_UNIT_KEYS)}")
    if not selected:
        raise Failure(problem)
    return selected


def _shown_units(topology: TopologyConf) -> Iterator[_ShownUnit]:
    if topology.kind == TREE:
        yield from _shown_switches(topology)
    elif topology.kind == BLOCK:
        yield from _shown_blocks(topology)
    else:
        for index, ring in enumerate(topology.units):
            line = f"RingName={ring.name} RingIndex={index} Nodes={hostlist.compress(ring.nodes)}"
            yield _ShownUnit(ring.name, ring.nodes, line)


def _shown_switches(topology: TopologyConf) -> Iterator[_ShownUnit]:
    children = {switch.name: switch.children for switch in topology.units}
    levels: dict[str, int] = {}  # a leaf switch is at level 0
    for name in TopologicalSorter(children).static_order():
        levels[name] = max((levels[child] + 1 for child in children[name]), default=0)
    for switch in topology.units:
        line = f"SwitchName={switch.name} Level={levels[switch.name]} LinkSpeed={switch.link_speed}"
        line += f" Nodes={hostlist.compress(switch.nodes)}"
        if switch.children:
            line += f" Switches={hostlist.compress(switch.children)}"
        yield _ShownUnit(switch.name, switch.nodes, line)


def _shown_blocks(topology: TopologyConf) -> Iterator[_ShownUnit]:
    """The base blocks, and then each level of aggregated blocks. One that has a single base block is left out."""
    indexes = count()
    for size in topology.block_sizes:
        is_base = size == topology.block_sizes[0]
        for run in aggregated_blocks(topology, size):
            if is_base or len(run) > 1:
                key = "BlockName" if is_base else "AggregatedBlock"
                name = hostlist.compress(block.name for block in run)
                nodes = tuple(sorted((node for block in run for node in block.nodes), key=hostlist.sort_key))
                line = f"{key}={name} BlockIndex={next(indexes)} Nodes={hostlist.compress(nodes)} BlockSize={size}"
                yield _ShownUnit(name, nodes, line)
