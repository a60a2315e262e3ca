"""What a node is, and what it says of itself, by the flags that its daemon was started with."""

import argparse
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.files.load import load_node
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config, NodeConf
from batchyard.conf.values.times import parse_seconds
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.slurmd import hardware
from batchyard.daemon.slurmd.node_setup import find_node


class NodeOptions(NamedTuple):
    definition: NodeConf | None = None  # of a dynamic node
    rebooted: bool = False
    instance_id: str = ""
    instance_type: str = ""
    extra: str = ""
    time_left: float | None = None


def stated(flags: argparse.Namespace, config: Config) -> NodeOptions:
    name = flags.name or short_hostname()
    dynamic = flags.dynamic and all(node.name != name for node in config.nodes)
    if flags.node_conf and not dynamic:
        log.warning("--conf has no effect without -Z, or on a node that slurm.conf defines")
    try:
        definition = load_node(config, name, hardware.node_line(), flags.node_conf or "") if dynamic else None
    except ValueError as error:
        raise FatalError(f"--conf: {error}") from None
    try:
        time_left = None if flags.time_left in (None, "UNLIMITED") else parse_seconds(flags.time_left)
    except ValueError as error:
        raise FatalError(f"--time-left: {error}") from None
    return NodeOptions(definition, flags.rebooted, flags.instance_id, flags.instance_type, flags.extra, time_left)


def pinned(config: Config, node: NodeConf) -> Config:
    """The conf with this node in it. A node that was launched or is dynamic stays as it began."""
    return replace(config, nodes=(node, *(each for each in config.nodes if each.name != node.name)))


def own_node(config: Config, name: str | None, given: NodeOptions) -> NodeConf:
    return given.definition or find_node(config, name)
