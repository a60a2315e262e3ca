"""Works out the NodeContext, which is all that a node's supervisors know, from the conf and the machine.

For each constraint that cgroup.conf asks for, the methods are tried on this machine, and the first that works is kept.
If none does, slurmd refuses to start, so that no job runs with less protection than was asked for.
"""

import contextlib
import os

import psutil
from msgspec.structs import replace

from batchyard.conf.location import installed_command
from batchyard.conf.records import Config, Device, NodeConf
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.slurmd import hardware, systemd_scope
from batchyard.daemon.slurmd.definition import find_node
from batchyard.daemon.slurmstepd.containment import cgroups, probe
from batchyard.daemon.slurmstepd.containment.confinement import allocates_memory
from batchyard.daemon.slurmstepd.containment.devices import MASKS, is_device_file
from batchyard.daemon.slurmstepd.context import NodeContext

_COMMANDS = (
    "batchyard sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol sdiag seff sinfo sprio squeue srun sshare"
    " sstat swait"
)
_RESOURCE_OF_CONTROLLER = {cgroups.CPUSET: "cores", cgroups.DEVICES: "devices", cgroups.MEMORY: "memory"}


class ConstraintError(FatalError):
    """This node cannot enforce a key of cgroup.conf."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key}=yes, but {reason}")
        self.reason = reason


def make_context(config: Config, name: str, devices: tuple[Device, ...]) -> NodeContext:
    """Raises FatalError or OSError."""
    node = find_node(config, name)
    spool = node.path(config.settings.spool_dir)
    cores = node.hardware.sockets * node.hardware.cores_per_socket
    context = NodeContext(
        conf=config.path,
        settings=config.settings,
        spool=spool,
        node=name,
        devices=devices,
        cpu_numbers=tuple(cpu.number for cpu in hardware.usable_cpus()),
        cpus_per_core=max(1, node.hardware.cpus // cores),
        cpus_per_socket=max(1, node.hardware.cpus // node.hardware.sockets),
        commands_directory=_make_commands_directory(spool),
        cgroup=config.cgroup,
        memory=node.hardware.memory,
        virtual_nodes=_virtual_nodes(config, node),
        oci=config.oci,
    )
    return with_confinement(context)


def _virtual_nodes(config: Config, node: NodeConf) -> tuple[str, ...]:
    """On a virtual cluster, which has nodes as `batchyard up` writes them, the names of all nodes on this machine."""
    local = [each for each in config.nodes if each.hostname == "localhost"]
    if node.hostname != "localhost" or not any(each.address == "127.0.0.1" for each in local):
        return ()
    return tuple(each.name for each in local)


def _make_commands_directory(spool: str) -> str:
    """A directory of only batchyard's commands, for jobs whose PATH comes from a login and so may lack them."""
    directory = os.path.join(spool, "bin")
    os.makedirs(directory, exist_ok=True)
    for command in _COMMANDS.split():
        link = os.path.join(directory, command)
        target = installed_command(command)
        if os.path.realpath(link) != target:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(target, link)
    return directory


def enforced_constraints(context: NodeContext) -> list[str]:
    """The keys of cgroup.conf whose constraints hold for this node's jobs."""
    conf = context.cgroup
    controllers = {controller for hierarchy in context.hierarchies for controller in hierarchy.controllers}
    is_enforced = {
        "ConstrainCores": cgroups.CPUSET in controllers,
        "ConstrainDevices": bool(context.device_confinement) or (conf.constrain_devices and not context.devices),
        "ConstrainRAMSpace": conf.constrain_ram_space and cgroups.MEMORY in controllers,
        "ConstrainSwapSpace": conf.constrain_swap_space and cgroups.MEMORY in controllers,
    }
    return [key for key in is_enforced if is_enforced[key]]


def with_confinement(context: NodeContext) -> NodeContext:
    """Add the jobs' systemd scope, and a method for each constraint of cgroup.conf. Raises ConstraintError."""
    conf = context.cgroup
    if systemd_scope.is_available():
        context = _with_scope(context)
    if conf.constrain_devices and context.devices:
        context = _constrain_devices(context)
    if conf.constrain_cores:
        context = _constrain(context, "ConstrainCores", cgroups.CPUSET, _cgroup_versions(context))
    if conf.constrain_ram_space or conf.constrain_swap_space:
        context = _constrain_memory(context)
    return context


def _with_scope(context: NodeContext) -> NodeContext:
    try:
        return replace(context, scope=systemd_scope.hold(context.spool))
    except OSError as error:
        log.error("jobs get no systemd scope, so slurmd may be unable to restart while they run: %s", error)
        return context


def _constrain_devices(context: NodeContext) -> NodeContext:
    for device in context.devices:
        if not device.files and not device.fault:
            which = f"{device.name} {device.index} of {context.node}"
            raise ConstraintError("ConstrainDevices", f"gres.conf gives no File for {which}")
    files = [path for device in context.devices for path in device.files if os.path.exists(path)]
    methods = [MASKS]
    if os.getuid() == 0 and all(map(is_device_file, files)):  # a cgroup cannot deny a plain file
        methods = [*_cgroup_versions(context), MASKS]
    return _constrain(context, "ConstrainDevices", cgroups.DEVICES, methods)


def _constrain_memory(context: NodeContext) -> NodeContext:
    conf = context.cgroup
    key = "ConstrainRAMSpace" if conf.constrain_ram_space else "ConstrainSwapSpace"
    if not allocates_memory(context.settings):
        log.warning("%s=yes, but SelectTypeParameters allocates no memory: only the Max percentages limit a job", key)
    versions = _cgroup_versions(context)
    try:
        context = _constrain(context, key, cgroups.MEMORY, versions)
    except ConstraintError:
        # The kernel may lack swap accounting, which does no harm on a machine without swap.
        if not conf.constrain_swap_space or psutil.swap_memory().total:
            raise
        context = _constrain(replace(context, counts_swap=False), key, cgroups.MEMORY, versions)
        log.warning("ConstrainSwapSpace=yes, but the kernel does not count swap: swap added later will not be limited")
    in_v1 = any(each.version == cgroups.V1 and cgroups.MEMORY in each.controllers for each in context.hierarchies)
    if conf.memory_swappiness is not None and not (in_v1 and conf.constrain_swap_space):
        log.warning("MemorySwappiness has no effect: it needs cgroup/v1 and ConstrainSwapSpace=yes")
    return context


def _cgroup_versions(context: NodeContext) -> list[str]:
    """Those that CgroupPlugin allows, the preferred one first."""
    return [version for version in (cgroups.V2, cgroups.V1) if context.cgroup.plugin in (version, "autodetect")]


def _constrain(context: NodeContext, key: str, controller: str, methods: list[str]) -> NodeContext:
    if not methods:
        log.warning("%s=yes has no effect, because CgroupPlugin=disabled", key)
        return context
    resource = _RESOURCE_OF_CONTROLLER[controller]
    try:
        method = probe.first_working_method(context, controller, methods)
    except OSError as error:
        raise ConstraintError(key, f"{resource} cannot be constrained here: {error}") from None
    log.info("%s will be constrained by %s", resource, method.name)
    return method.context
