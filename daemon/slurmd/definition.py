"""Which node of the conf this slurmd is, and what its command line adds to that."""

import argparse
import os
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.files.load import load_cloud_node_line, load_dynamic_node
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config, NodeConf
from batchyard.conf.values.times import parse_seconds
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.slurmd import hardware


class NodeOptions(NamedTuple):
    """What slurmd's command line says of its node."""

    definition: NodeConf | None = None  # of a dynamic node: -Z and --conf
    rebooted: bool = False  # -b
    instance_id: str = ""
    instance_type: str = ""
    extra: str = ""
    time_left: float | None = None  # seconds from slurmd's start until its machine is taken away
    topology: str | None = None  # of a cloud node: --conf without -Z


def parse_node_options(flags: argparse.Namespace, config: Config) -> NodeOptions:
    name = flags.name or short_hostname()
    configured = next((node for node in config.nodes if node.name == name), None)
    definition = None
    topology = None
    try:
        if flags.dynamic and not configured:
            definition = load_dynamic_node(config, name, hardware.node_line(config), flags.node_conf or "")
        elif flags.node_conf and (not configured or configured.state == "CLOUD"):
            topology, other_keys = load_cloud_node_line(config, flags.node_conf)
            if other_keys:
                log.warning("--conf sets only Topology without -Z, and so has no effect on %s", ", ".join(other_keys))
        elif flags.node_conf:
            log.warning("--conf has no effect on a node that slurm.conf defines, unless that is a cloud node")
    except ValueError as error:
        raise FatalError(f"--conf: {error}") from None
    try:
        time_left = None if flags.time_left in (None, "UNLIMITED") else parse_seconds(flags.time_left)
    except ValueError as error:
        raise FatalError(f"--time-left: {error}") from None
    return NodeOptions(
        definition, flags.rebooted, flags.instance_id, flags.instance_type, flags.extra, time_left, topology
    )


def own_node(config: Config, name: str | None, options: NodeOptions) -> NodeConf:
    return options.definition or find_node(config, name)


def find_node(config: Config, name: str | None) -> NodeConf:
    """The node with this name, or without one, the first node on this host."""
    if name:
        for node in config.nodes:
            if node.name == name:
                return node
        raise FatalError(f"{config.path} has no node {name}")
    full_hostname = os.uname().nodename
    short_name, _, _ = full_hostname.partition(".")
    for hostname in (short_name, full_hostname, "localhost"):
        for node in config.nodes:
            # The nodes of a NodeType are known only by their names.
            if node.name == hostname or (node.hostname == hostname and not node.type):
                return node
    raise FatalError(f"{config.path} has no node on {full_hostname}: name one with -N")


def with_node(config: Config, node: NodeConf) -> Config:
    """The conf with this node in it, in the place of any that has its name."""
    others = (other for other in config.nodes if other.name != node.name)
    return replace(config, nodes=(node, *others))
