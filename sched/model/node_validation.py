"""Whether a node is what the configuration says it is. Both slurmd and slurmctld use these rules.

A node that is not is drained, as with Slurm's INVALID_REG, until it registers again without the fault.
"""

from zlib import crc32

from batchyard.conf.records import Config, NodeConf, Settings
from batchyard.conf.values.integers import integer_parameter
from batchyard.conf.values.ranges import format_ids
from batchyard.sched.model.node import NodeFacts, NodeStatus

# The reason of a node with an invalid registration begins with one of these.
OTHER_CONF = "Configuration differs from the controller's"
LOW_MEMORY = "Low RealMemory"
UNCONSTRAINED = "Does not enforce"
FOREIGN_JOBS = "Has jobs that StateSaveLocation does not hold"

_MIN_MEMORY_PERCENT = 90  # the kernel and the firmware keep some of what was installed


def invalid_reason(config: Config, node: NodeConf, facts: NodeFacts) -> str:
    """Why a node that has registered with these facts must get no jobs. It is empty if the registration is valid."""
    settings = config.settings
    if facts.foreign_jobs:
        return (
            f"{FOREIGN_JOBS} ({format_ids(facts.foreign_jobs)}):"
            " put the right state back and restart slurmctld, or start it with -c to kill them"
        )
    if difference := conf_difference(settings, node, facts):
        return difference
    if facts.enforced is not None:
        unenforced = [key for key in required_constraints(config) if key not in facts.enforced]
        if unenforced:
            return f"{UNCONSTRAINED} {', '.join(unenforced)}"
    percent = integer_parameter(settings.controller_parameters, "node_reg_mem_percent", _MIN_MEMORY_PERCENT)
    min_memory = node.hardware.memory * min(100, percent) / 100
    if 0 < facts.memory < min_memory and _hardware_is_checked(settings, node):
        return _low_resource("RealMemory", facts.memory, node.hardware.memory)
    return ""


def is_drained_as_invalid(status: NodeStatus) -> bool:
    return status.drain and status.reason.startswith((OTHER_CONF, LOW_MEMORY, UNCONSTRAINED, FOREIGN_JOBS))


def conf_digest(settings: Settings, node: NodeConf | None) -> str:
    """A checksum of each setting that a host and the controller must agree on, so that a difference can be named."""
    checksums = (crc32(ascii(value).encode()) for value in _settings_to_agree_on(settings, node).values())
    return " ".join(f"{checksum:x}" for checksum in checksums)


def conf_difference(settings: Settings, node: NodeConf | None, facts: NodeFacts) -> str:
    """How a host's configuration differs from the controller's. It is empty if they agree."""
    if node and facts.definition:  # a dynamic node may have more than it was created with
        offered = facts.definition.hardware
        wanted_devices = [device.name for device in node.hardware.devices]
        if wanted_devices and wanted_devices != [device.name for device in offered.devices]:
            return f"{OTHER_CONF} in Gres"
        if offered.cpus >= node.hardware.cpus:
            node = facts.definition
    if not facts.conf_digest:
        return ""
    ours = conf_digest(settings, node).split()
    theirs = facts.conf_digest.split()
    if ours == theirs:
        return ""
    if len(ours) != len(theirs):
        return f"{OTHER_CONF} in NodeName"
    keys = _settings_to_agree_on(settings, node)
    differing = [key for key, our, their in zip(keys, ours, theirs, strict=True) if our != their]
    return f"{OTHER_CONF} in {', '.join(differing)}"


def _settings_to_agree_on(settings: Settings, node: NodeConf | None) -> dict[str, object]:
    """`node` is None for a login host."""
    values: dict[str, object] = {"ClusterName": settings.cluster_name}
    if node:
        values["CPUs"] = node.hardware.cpus, node.hardware.sockets, node.hardware.cores_per_socket
        values["Gres"] = [(device.name, device.type) for device in node.hardware.devices]
        values["TaskPlugin"] = sorted(settings.task_plugins)
        values["Prolog"] = bool(settings.prolog)
        values["Epilog"] = bool(settings.epilog)
    return values


def resource_shortfalls(settings: Settings, node: NodeConf, facts: NodeFacts) -> list[str]:
    """A line for each resource of which the machine has less than is configured, however slightly."""
    if not _hardware_is_checked(settings, node):
        return []
    shortfalls = []
    if 0 < facts.memory < node.hardware.memory:
        shortfalls.append(_low_resource("RealMemory", facts.memory, node.hardware.memory))
    if 0 < facts.cpus < node.hardware.cpus:
        shortfalls.append(_low_resource("CPUs", facts.cpus, node.hardware.cpus))
    return shortfalls


def _low_resource(key: str, reported: int, configured: int) -> str:
    return f"Low {key} (reported:{reported} < configured:{configured})"


def _hardware_is_checked(settings: Settings, node: NodeConf) -> bool:
    return "config_overrides" not in settings.node_parameters and node.hostname != "localhost"


def required_constraints(config: Config) -> list[str]:
    """The constraints on jobs, such as ConstrainCores, that the conf asks every node to enforce."""
    cgroup = config.cgroup
    has_cgroups = cgroup.plugin != "disabled"  # devices can be hidden without them
    asked = {
        "ConstrainCores": cgroup.constrain_cores and has_cgroups,
        "ConstrainDevices": cgroup.constrain_devices,
        "ConstrainRAMSpace": cgroup.constrain_ram_space and has_cgroups,
        "ConstrainSwapSpace": cgroup.constrain_swap_space and has_cgroups,
        "OverMemoryKill": "overmemorykill" in config.settings.gather_parameters,
    }
    return [key for key, is_on in asked.items() if is_on]
