"""Works out, from the configuration and the machine, what a node's supervisors need to know."""

import contextlib
import os

import psutil
from msgspec.structs import replace

from batchyard.conf.files.topology import switches_above
from batchyard.conf.location import installed_command
from batchyard.conf.records import Config, Device, NodeConf
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.slurmd import hardware, systemd_scope
from batchyard.daemon.slurmstepd.containment import cgroups, limits, masks, probe
from batchyard.daemon.slurmstepd.containment.confinement import MASKS
from batchyard.daemon.slurmstepd.context import NodeContext

_COMMANDS = "batchyard sacct sacctmgr salloc sbatch scancel scontrol sdiag sinfo sprio squeue srun sshare sstat"
_CONSTRAINED = {cgroups.CPUSET: "cores", cgroups.DEVICES: "devices", cgroups.MEMORY: "memory"}


def find_node(config: Config, name: str | None) -> NodeConf:
    host = os.uname().nodename
    for candidate in [name] if name else (host.partition(".")[0], host, "localhost"):
        for node in config.nodes:
            if candidate in (node.name, node.name if name or node.type else node.hostname):
                return node
    raise FatalError(
        f"{config.path} has no node {name}" if name else f"{config.path} has no node on {host}: name one with -N"
    )


def make_context(config: Config, name: str, devices: tuple[Device, ...]) -> NodeContext:
    node = find_node(config, name)
    spool = node.path(config.settings.spool_dir)
    context = NodeContext(
        config.path,
        config.settings,
        spool,
        name,
        devices,
        cpu_numbers=tuple(number for _, _, number in hardware.cpu_order()),
        cpus_per_core=max(1, node.hardware.cpus // (node.hardware.sockets * node.hardware.cores_per_socket)),
        cpus_per_socket=max(1, node.hardware.cpus // node.hardware.sockets),
        commands=_link_commands(spool),
        cgroup=config.cgroup,
        memory=node.hardware.memory,
        switches=switches_above(config, name),
        virtual_nodes=_virtual_nodes(config, node),
    )
    return constrained(context)


def _virtual_nodes(config: Config, node: NodeConf) -> tuple[str, ...]:
    """On a virtual cluster, which has nodes as `batchyard up` writes them, the names of all nodes on this machine."""
    local = [each for each in config.nodes if each.hostname == "localhost"]
    if node.hostname != "localhost" or not any(each.address == "127.0.0.1" for each in local):
        return ()
    return tuple(each.name for each in local)


def constrained(context: NodeContext) -> NodeContext:
    """With the jobs' scope, and a method for each constraint that its cgroup.conf asks for. Raises Fatal."""
    return _constrain_memory(_constrain_cores(_constrain_devices(_in_scope(context))))


def _in_scope(context: NodeContext) -> NodeContext:
    if not systemd_scope.available():
        return context
    try:
        return replace(context, scope=systemd_scope.hold(context.spool))
    except OSError as error:
        log.error("jobs get no systemd scope, so slurmd may be unable to restart while they run: %s", error)
        return context


def enforced(context: NodeContext) -> tuple[str, ...]:
    """The keys of cgroup.conf whose constraints hold for this node's jobs."""
    conf = context.cgroup
    controllers = {controller for hierarchy in context.hierarchies for controller in hierarchy.controllers}
    holds = {
        "ConstrainCores": cgroups.CPUSET in controllers,
        "ConstrainDevices": bool(context.confinement) or (conf.constrain_devices and not context.devices),
        "ConstrainRAMSpace": conf.constrain_ram_space and cgroups.MEMORY in controllers,
        "ConstrainSwapSpace": conf.constrain_swap_space and cgroups.MEMORY in controllers,
    }
    return tuple(key for key, held in holds.items() if held)


def _constrain_devices(context: NodeContext) -> NodeContext:
    files = sorted({path for device in context.devices for path in device.files})
    if not (context.cgroup.constrain_devices and context.devices):
        return context
    if bare := [device for device in context.devices if not (device.files or device.fault)]:
        which = f"{bare[0].name} {bare[0].index} of {context.node}"
        raise FatalError(f"ConstrainDevices=yes, but gres.conf gives no File for {which}")
    by_cgroup = os.getuid() == 0 and all(map(masks.is_device, filter(os.path.exists, files)))
    return _constrain(context, "ConstrainDevices", cgroups.DEVICES, [*_versions(context) * by_cgroup, MASKS])


def _constrain_cores(context: NodeContext) -> NodeContext:
    if not context.cgroup.constrain_cores:
        return context
    return _constrain(context, "ConstrainCores", cgroups.CPUSET, _versions(context))


def _constrain_memory(context: NodeContext) -> NodeContext:
    conf = context.cgroup
    if not (conf.constrain_ram_space or conf.constrain_swap_space):
        return context
    key = "ConstrainRAMSpace" if conf.constrain_ram_space else "ConstrainSwapSpace"
    if not limits.counts_memory(context.settings):
        log.warning("%s=yes, but SelectTypeParameters allocates no memory: only the Max percentages limit a job", key)
    try:
        context = _constrain(context, key, cgroups.MEMORY, _versions(context))
    except FatalError:
        if not conf.constrain_swap_space or psutil.swap_memory().total:
            raise
        context = _constrain(replace(context, counts_swap=False), key, cgroups.MEMORY, _versions(context))
        log.warning("ConstrainSwapSpace=yes, but the kernel does not count swap: swap added later will not be limited")
    in_v1 = any(each.version == cgroups.V1 and cgroups.MEMORY in each.controllers for each in context.hierarchies)
    if conf.memory_swappiness is not None and not (in_v1 and context.cgroup.constrain_swap_space):
        log.warning("MemorySwappiness has no effect: it needs cgroup/v1 and ConstrainSwapSpace=yes")
    return context


def _versions(context: NodeContext) -> list[str]:
    return [version for version in (cgroups.V2, cgroups.V1) if context.cgroup.plugin in (version, "autodetect")]


def _constrain(context: NodeContext, key: str, controller: str, methods: list[str]) -> NodeContext:
    what = _CONSTRAINED[controller]
    if not methods:
        log.warning("%s=yes has no effect, because CgroupPlugin=disabled", key)
        return context
    try:
        method, context = probe.with_controller(context, controller, methods)
    except OSError as error:
        raise FatalError(f"{key}=yes, but {what} cannot be constrained here: {error}") from None
    log.info("%s will be constrained by %s", what, method)
    return context


def _link_commands(spool: str) -> str:
    """A folder of only our commands, for jobs whose PATH comes from a login and so may lack them."""
    folder = os.path.join(spool, "bin")
    os.makedirs(folder, exist_ok=True)
    for command in _COMMANDS.split():
        link, target = os.path.join(folder, command), installed_command(command)
        if os.path.realpath(link) != target:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(target, link)
    return folder
