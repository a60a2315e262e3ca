"""topology.yaml: several named topologies. This module reads the file, and writes its format for `scontrol`."""

from collections.abc import Iterable

import msgspec
import yaml

from batchyard.conf.files.problems import ConfReport, FilePosition
from batchyard.conf.files.reader import read_text
from batchyard.conf.files.support import loss
from batchyard.conf.files.value_types import HOSTS, NAME
from batchyard.conf.records import TopologyConf, TopologyUnit
from batchyard.conf.values import hostlist
from batchyard.conf.values.topology import BLOCK, FLAT, TREE

_FILE = "topology.yaml"
_NOT_SUPPORTED = loss("only trees and blocks steer placement, so a job may get any nodes")


class _Mapping(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The classes below are the file's schema. An empty mapping stands for one that is left out."""


class _Switch(_Mapping):
    switch: str
    children: str = ""
    nodes: str = ""


class _Tree(_Mapping):
    switches: list[_Switch] = []


class _Block(_Mapping):
    block: str
    nodes: str = ""


class _Blocks(_Mapping):
    block_sizes: list[int] = []
    blocks: list[_Block] = []


class _Flat(_Mapping):
    alpha_step_rank: bool | None = None


class _Topology(_Mapping):
    topology: str
    cluster_default: bool = False
    tree: _Tree = msgspec.field(default_factory=_Tree)
    block: _Blocks = msgspec.field(default_factory=_Blocks)
    flat: bool | _Flat = False
    ring: dict[str, object] = {}
    torus3d: dict[str, object] = {}


def read_topology_yaml(path: str, report: ConfReport) -> list[TopologyConf]:
    """The topologies as the file has them. There are none if it is empty or wrong."""
    position = FilePosition(path)
    topologies: dict[str, TopologyConf] = {}
    for entry in _parse(path, report):
        with report.catching(position):
            if entry.topology in topologies:
                raise ValueError(f"topology {entry.topology} is already defined")
            topology = topologies[entry.topology] = _as_conf(entry)
            if topology.kind not in (FLAT, TREE, BLOCK):
                report.classify(position, _FILE, _NOT_SUPPORTED, topology.kind)
    return list(topologies.values())


def _parse(path: str, report: ConfReport) -> list[_Topology]:
    try:
        # This loader leaves every value as text, so that a block may be named 010 or `no`. The schema gives the types.
        document = yaml.load(read_text(path, report), yaml.BaseLoader)
        return msgspec.convert(document or [], list[_Topology], strict=False)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        report.error(FilePosition(path, line), f"this is not YAML: {error.problem}")
    except RecursionError:
        report.error(FilePosition(path), "it is nested too deeply")
    except (yaml.YAMLError, msgspec.ValidationError, ValueError) as error:
        report.error(FilePosition(path), " ".join(str(error).split()))
    return []


def _as_conf(entry: _Topology) -> TopologyConf:
    is_given = {
        TREE: entry.tree != _Tree(),
        BLOCK: entry.block != _Blocks(),
        FLAT: entry.flat not in (False, _Flat()),
        "ring": bool(entry.ring),
        "torus3d": bool(entry.torus3d),
    }
    kinds = [kind for kind, given in is_given.items() if given]
    if len(kinds) != 1:
        raise ValueError(f"topology {entry.topology} needs exactly one of {', '.join(is_given)}")
    units = [
        TopologyUnit("switch", NAME.parse(each.switch), HOSTS.parse(each.nodes), HOSTS.parse(each.children))
        for each in entry.tree.switches
    ]
    units += [TopologyUnit("block", NAME.parse(each.block), HOSTS.parse(each.nodes)) for each in entry.block.blocks]
    return TopologyConf(
        name=NAME.parse(entry.topology),
        kind=kinds[0],
        units=tuple(units),
        block_sizes=tuple(entry.block.block_sizes),
        cluster_default=entry.cluster_default,
        alpha_step_rank=kinds != [FLAT] or entry.flat == _Flat(alpha_step_rank=True),
    )


def format_topology_yaml(topologies: Iterable[TopologyConf]) -> str:
    """Rings and toruses are written as flat, which is how they are treated."""
    return yaml.safe_dump(msgspec.to_builtins(list(map(_as_entry, topologies))), sort_keys=False, explicit_start=True)


def _as_entry(topology: TopologyConf) -> _Topology:
    entry = _Topology(topology.name, topology.cluster_default)
    if topology.kind == TREE:
        nodes_of = {unit.name: unit.nodes for unit in topology.units}
        switches = []
        for unit in topology.units:
            beneath_children = {node for child in unit.children for node in nodes_of[child]}
            attached = hostlist.compress(node for node in unit.nodes if node not in beneath_children)
            switches.append(_Switch(unit.name, hostlist.compress(unit.children), attached))
        entry.tree = _Tree(switches)
    elif topology.kind == BLOCK:
        blocks = [_Block(unit.name, hostlist.compress(unit.nodes)) for unit in topology.units]
        entry.block = _Blocks(list(topology.block_sizes), blocks)
    else:
        entry.flat = _Flat(alpha_step_rank=True) if topology.alpha_step_rank else True
    return entry
