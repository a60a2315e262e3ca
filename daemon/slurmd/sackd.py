"""The sackd program: lets the commands on a login host reach the cluster, as slurmd does on a node."""

import argparse
import os
import zlib
from collections.abc import Callable

from batchyard.client.transport.channel import host_id, listen
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import socket_name
from batchyard.daemon.common import process
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.slurmd.agent import HostAgent

_UNSUPPORTED_OPTIONS = {
    "--conf-server": "there is no configless mode: copy slurm.conf to this host",
    "--ca-cert-file": "there is no configless mode: copy slurm.conf to this host",
    "--key-file": "the key is batchyard.key, beside slurm.conf",
    "--jwks-file": "the key is batchyard.key, beside slurm.conf",
    "--port": "sackd listens on no port",
}


def _serve(flags: argparse.Namespace, ready: Callable[[], None]) -> None:
    for option, reason in _UNSUPPORTED_OPTIONS.items():
        if getattr(flags, option) is not None:
            raise FatalError(f"{option}: {reason}")
    config = process.read_conf(flags.conf)
    process.start_logging(flags, "", "info")
    loop = EventLoop()
    process.reopen_log_on_sigusr2(loop, config.path, lambda _: "info")
    # The controller tells hosts apart by name, and no node's name can have a blank in it.
    checksum = zlib.crc32(f"{host_id()} {config.path}".encode())
    name = f"login host {os.uname().nodename} ({checksum:x})"
    try:
        single_instance_lock = listen(f"\0{socket_name(config.path)}/sackd")
    except OSError:
        raise FatalError(f"another sackd is already serving {config.path} on this host") from None
    with single_instance_lock:
        agent = HostAgent(loop, config, name)
        log.info("sackd has started, for the cluster %s", config.settings.cluster_name)
        ready()
        agent.run()
    log.info("sackd has stopped")


def main() -> int:
    parser = process.DaemonArgumentParser("sackd", "Lets the commands on a login host reach a batchyard cluster.")
    parser.add_argument("--systemd", dest="foreground", action="store_true", help="the same as -D")
    for option in _UNSUPPORTED_OPTIONS:
        parser.add_argument(option, dest=option, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    return process.run_daemon("sackd", flags, lambda ready: _serve(flags, ready))
