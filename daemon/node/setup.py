"""Works out, from the configuration and the machine, what a node's supervisors need to know."""

import contextlib
import os
import sys

from batchyard.conf.records import Config, Device, NodeConf
from batchyard.daemon.node import hardware
from batchyard.daemon.process import Fatal, log
from batchyard.daemon.step import confinement
from batchyard.daemon.step.context import Context

_COMMANDS = ("batchyard", "sacct", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sstat")


def find_node(config: Config, name: str | None) -> NodeConf:
    host = os.uname().nodename
    for candidate in [name] if name else (host.partition(".")[0], host, "localhost"):
        for node in config.nodes:
            if candidate in (node.name, node.name if name else node.hostname):
                return node
    raise Fatal(
        f"{config.path} has no node {name}" if name else f"{config.path} has no node on {host}: name one with -N"
    )


def node_path(pattern: str, node: NodeConf) -> str:
    return pattern.replace("%n", node.name).replace("%h", node.hostname)


def make_context(config: Config, name: str, devices: tuple[Device, ...]) -> Context:
    node = find_node(config, name)
    spool = node_path(config.settings.spool_dir, node)
    files = sorted({path for device in devices for path in device.files})
    for path in files:
        if not os.path.exists(path):
            log.warning("the device file %s does not exist", path)
    method = ""
    if config.cgroup.constrain_devices and devices:
        if bare := [device for device in devices if not device.files]:
            raise Fatal(
                f"ConstrainDevices=yes, but gres.conf gives no File for {bare[0].name} {bare[0].index} of {name}"
            )
        try:
            method = confinement.choose(files, config.cgroup.plugin, spool)
        except OSError as error:
            raise Fatal(f"ConstrainDevices=yes, but devices cannot be put out of a job's reach here: {error}") from None
        log.info("devices are constrained by %s", method)
    return Context(
        config.path,
        config.settings,
        spool,
        name,
        devices,
        method,
        cpu_numbers=tuple(number for _, _, number in hardware.cpu_order()),
        cpus_per_core=max(1, node.hardware.cpus // (node.hardware.sockets * node.hardware.cores_per_socket)),
        cpus_per_socket=max(1, node.hardware.cpus // node.hardware.sockets),
        commands=_link_commands(spool),
    )


def _link_commands(spool: str) -> str:
    """A folder of only our commands, for jobs whose PATH comes from a login and so may lack them."""
    folder, installed = os.path.join(spool, "bin"), os.path.dirname(os.path.realpath(sys.argv[0]))
    os.makedirs(folder, exist_ok=True)
    for command in _COMMANDS:
        link, target = os.path.join(folder, command), os.path.join(installed, command)
        if os.path.realpath(link) != target:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(target, link)
    return folder
