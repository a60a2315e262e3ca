"""The slurmd program."""

import argparse
import os
import sys
from collections.abc import Callable

from batchyard.client.wire.loop import Loop
from batchyard.daemon import process
from batchyard.daemon.node import hardware
from batchyard.daemon.node.agent import Agent
from batchyard.daemon.node.setup import find_node, node_path
from batchyard.daemon.process import log


def _serve(flags: argparse.Namespace, ready: Callable[[], None]) -> None:
    config = process.read_conf(flags.conf)
    node, settings = find_node(config, flags.name), config.settings
    if flags.gres:
        for device in hardware.devices_of(node, config):
            print(hardware.gres_line(device))
        for counter in node.hardware.counters:
            print(f"Gres Name={counter.name} Type={counter.type or '(null)'} Count={counter.count}")
        return
    os.umask(0o022)  # jobs must be able to reach their scripts
    spool = node_path(settings.spool_dir, node)
    os.makedirs(spool, exist_ok=True)
    process.lock(os.path.join(spool, "slurmd.lock"))
    process.start_logging(flags, node_path(settings.node_log_file, node), settings.node_debug)
    agent = Agent(Loop(), config, node.name)
    with process.pid_file(node_path(settings.node_pid_file, node)):
        log.info("slurmd has started, as the node %s", node.name)
        ready()
        agent.run()
    log.info("slurmd has stopped")


def main() -> int:
    parser = process.Flags("slurmd", "The daemon of one node of a batchyard cluster.")
    parser.add_argument("-N", dest="name", metavar="NODE", help="which node this is; several may share a host")
    parser.add_argument("-C", dest="hardware", action="store_true", help="print this machine's node line, and exit")
    parser.add_argument("-G", dest="gres", action="store_true", help="print the node's generic resources, and exit")
    parser.add_argument("-c", action="store_true", help="no effect: no lock outlives its daemon")
    flags = parser.parse_args()
    if flags.hardware:
        print(hardware.node_line())
        return 0
    flags.foreground |= flags.gres
    sys.argv[0] = os.path.abspath(sys.argv[0])
    return process.run("slurmd", flags, lambda ready: _serve(flags, ready))
