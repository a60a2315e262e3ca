"""The slurmd program."""

import argparse
import contextlib
import errno
import os
import sys
from collections.abc import Callable

import psutil

from batchyard.client import systemd
from batchyard.client.transport.channel import listen
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Config, NodeConf
from batchyard.daemon.common import process
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.slurmd import definition, hardware, systemd_scope
from batchyard.daemon.slurmd.agent import NodeAgent

_SOCKETS_UNSUPPORTED = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)


def _serve(flags: argparse.Namespace, ready: Callable[[], None]) -> None:
    config = process.read_conf(flags.conf)
    options = definition.parse_node_options(flags, config)
    if flags.future is not None:
        if flags.name or flags.dynamic or flags.gres:
            raise FatalError("-F does not go with -N, -Z or -G")
        from batchyard.daemon.slurmd import future  # its imports are not worth every node's memory

        flags.name = future.claim_node(config, flags.future)
    node = definition.own_node(config, flags.name, options)
    settings = config.settings
    if flags.gres:
        _print_gres(node, config)
        return
    spool = node.path(settings.spool_dir)
    os.makedirs(spool, exist_ok=True)
    lock = os.path.join(spool, "slurmd.lock")
    if options.rebooted:
        _terminate_earlier_slurmd(node.path(settings.node_pid_file), lock)
    process.lock_until_exit(lock)
    _require_sockets(spool)
    process.start_logging(flags, node.path(settings.node_log_file), settings.node_debug)
    if options.definition and node.gres and node.autodetect != "off":
        log.info("Autodetected Gres for dynamic node %s: %s", node.name, node.gres)
    loop = EventLoop()
    process.reopen_log_on_sigusr2(loop, config.path, lambda settings: settings.node_debug)
    agent = NodeAgent(loop, config, node.name, options)
    if systemd_scope.is_available() and systemd.logind_setting("RemoveIPC") == "yes":
        log.error(
            "RemoveIPC=yes in logind.conf deletes a job's files in /dev/shm when its owner logs out: set it to no"
        )
    with process.pid_file(node.path(settings.node_pid_file)):
        log.info("slurmd has started, as the node %s", node.name)
        ready()
        agent.run()
    log.info("slurmd has stopped")


def _print_gres(node: NodeConf, config: Config) -> None:
    for device in hardware.detect_devices(node, config):
        print(hardware.gres_line(device))
    for counter in node.hardware.counters:
        print(f"Gres Name={counter.name} Type={counter.type or '(null)'} Count={counter.count}")


def _require_sockets(spool: str) -> None:
    """Each launch has a socket in the spool. Some shared file systems, and so some homes, cannot hold one."""
    spool_fd = os.open(spool, os.O_PATH)
    trial = f"/proc/self/fd/{spool_fd}/socket-trial"
    try:
        listen(trial).close()
    except OSError as error:
        if error.errno in _SOCKETS_UNSUPPORTED:
            problem = "its file system cannot hold Unix sockets, which a cluster needs: use a directory on a local disk"
            raise FatalError(f"{spool}: {problem}") from None
        # Any other fault, such as a full disk, must not keep the node from reporting the results that it holds.
    finally:
        with contextlib.suppress(OSError):
            os.unlink(trial)
        os.close(spool_fd)


def _terminate_earlier_slurmd(pid_file: str, lock: str) -> None:
    """For -b, as a reboot would have. The pid file is believed only if its process holds the spool's lock."""
    with contextlib.suppress(OSError, ValueError, psutil.Error), open(pid_file) as file:
        old = psutil.Process(int(file.read()))
        if os.path.realpath(lock) in [each.path for each in old.open_files()]:
            old.terminate()


def main() -> int:
    parser = process.DaemonArgumentParser("slurmd", "The daemon of one node of a batchyard cluster.")
    parser.add_argument("-N", dest="name", metavar="NODE", help="which node this is; several may share a host")
    parser.add_argument("-C", dest="hardware", action="store_true", help="print this machine's node line, and exit")
    parser.add_argument("-G", dest="gres", action="store_true", help="print the node's generic resources, and exit")
    parser.add_argument("-c", action="store_true", help="no effect: no lock outlives its daemon")
    parser.add_argument("-Z", dest="dynamic", action="store_true", help="join as a dynamic node, as -C describes it")
    parser.add_argument(
        "--conf",
        dest="node_conf",
        metavar="PAIRS",
        help="with -Z: more keys of its NodeName line; else its Topology",
    )
    parser.add_argument("-b", dest="rebooted", action="store_true", help="report a boot, and replace the node's daemon")
    parser.add_argument("-F", dest="future", nargs="?", const="", metavar="FEATURE", help="be a matching FUTURE node")
    parser.add_argument("--extra", default="", metavar="TEXT", help="the node's Extra")
    parser.add_argument("--instance-id", default="", metavar="ID", help="its InstanceId")
    parser.add_argument("--instance-type", default="", metavar="TYPE", help="its InstanceType")
    parser.add_argument("--time-left", metavar="TIME", help="take no job that could run for longer than this from now")
    flags = parser.parse_args()
    if flags.hardware:
        print(hardware.node_line())
        return 0
    if flags.gres:
        flags.foreground = True
    sys.argv[0] = os.path.abspath(sys.argv[0])
    return process.run_daemon("slurmd", flags, lambda ready: _serve(flags, ready))
