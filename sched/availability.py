"""A node's administrative state, and whether it is what the configuration says it is."""

from math import inf
from zlib import crc32

from msgspec.structs import replace

from batchyard.conf.records import Config, NodeConf, Settings
from batchyard.conf.values.integers import integer_parameter
from batchyard.conf.values.ranges import format_ids
from batchyard.sched.model.events import LogEvent, SaveNode
from batchyard.sched.model.node import NodeFacts, NodeStatus, PowerState
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

OTHER_CONF, LOW_MEMORY = "Configuration differs from the controller's", "Low RealMemory"
UNCONSTRAINED, FOREIGN_JOBS = "Does not enforce", "Has jobs that StateSaveLocation does not hold"
_MEMORY_PERCENT = 90  # the kernel and the firmware keep some of what was installed


def _aspects(settings: Settings, node: NodeConf | None) -> dict[str, object]:
    """What a host must agree on with the controller. A login host is no node."""
    aspects: dict[str, object] = {"ClusterName": settings.cluster_name}
    if node:
        aspects["CPUs"] = node.hardware.cpus, node.hardware.sockets, node.hardware.cores_per_socket
        aspects["Gres"] = [(device.name, device.type) for device in node.hardware.devices]
        aspects["TaskPlugin"] = sorted(settings.task_plugins)
        aspects["Prolog"], aspects["Epilog"] = bool(settings.prolog), bool(settings.epilog)
    return aspects


def conf_digest(settings: Settings, node: NodeConf | None) -> str:
    """A word for each aspect, so that a difference can be named."""
    return " ".join(f"{crc32(ascii(value).encode()):x}" for value in _aspects(settings, node).values())


def conf_difference(settings: Settings, node: NodeConf | None, facts: NodeFacts) -> str:
    if node and facts.definition:  # a dynamic node may have more than it was created with
        offered, wanted = facts.definition.hardware, node.hardware
        if wanted.devices and [each.name for each in wanted.devices] != [each.name for each in offered.devices]:
            return f"{OTHER_CONF} in Gres"
        node = facts.definition if offered.cpus >= wanted.cpus else node
    if not facts.conf_digest or facts.conf_digest == (digest := conf_digest(settings, node)):
        return ""
    ours, theirs = digest.split(), facts.conf_digest.split()
    if len(ours) != len(theirs):
        return f"{OTHER_CONF} in NodeName"
    words = zip(_aspects(settings, node), ours, theirs, strict=True)
    return f"{OTHER_CONF} in {', '.join(name for name, our, their in words if our != their)}"


def _is_measured(settings: Settings, node: NodeConf) -> bool:
    return "config_overrides" not in settings.node_parameters and node.hostname != "localhost"


def shortfalls(settings: Settings, node: NodeConf, facts: NodeFacts) -> list[str]:
    """All that the machine has less of than it should, however slightly."""
    amounts = {"RealMemory": (facts.memory, node.hardware.memory), "CPUs": (facts.cpus, node.hardware.cpus)}
    return [
        f"Low {key} (reported:{real} < configured:{wanted})"
        for key, (real, wanted) in amounts.items()
        if 0 < real < wanted and _is_measured(settings, node)
    ]


def constraints(config: Config) -> list[str]:
    """Those that the conf asks every node to enforce."""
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


def objection(config: Config, node: NodeConf, facts: NodeFacts) -> str:
    """Why the node must get no jobs, if there is a reason."""
    settings = config.settings
    if facts.foreign_jobs:
        return (
            f"{FOREIGN_JOBS} ({format_ids(facts.foreign_jobs)}):"
            " put the right state back and restart slurmctld, or start it with -c to kill them"
        )
    if difference := conf_difference(settings, node, facts):
        return difference
    if facts.enforced is not None and (lacking := [key for key in constraints(config) if key not in facts.enforced]):
        return f"{UNCONSTRAINED} {', '.join(lacking)}"
    percent = integer_parameter(settings.controller_parameters, "node_reg_mem_percent", _MEMORY_PERCENT)
    least = node.hardware.memory * min(100, percent) / 100
    return shortfalls(settings, node, facts)[0] if 0 < facts.memory < least and _is_measured(settings, node) else ""


def admit(cluster: ClusterState, node: Node, facts: NodeFacts) -> None:
    """Takes in what a node says about itself. A drain that was for an objection ends with the objection."""
    node.facts, status = facts, replace(node.status, incarnation=facts.incarnation)
    set_status(cluster, node, replace(status, drain=False) if is_drained_as_unfit(status) else status)
    if not objection(cluster.config, node.conf, facts):
        cluster.effects += [
            LogEvent(f"warning: node {node.name}: {each}") for each in shortfalls(cluster.settings, node.conf, facts)
        ]


def set_status(cluster: ClusterState, node: Node, status: NodeStatus, reason: str | None = None, uid: int = 0) -> None:
    """An unfit node stays drained, whoever resumes it."""
    if not (status.down or status.drain or status.fail) and (unfit := objection(cluster.config, node.conf, node.facts)):
        status, reason, uid = replace(status, drain=True), None if unfit == status.reason else unfit, 0
    if not (status.down or status.drain or status.fail or status.wish or status.power is PowerState.STOPPING):
        status = replace(status, reason="", reason_uid=0, reason_time=0, resume_time=0)
    elif reason is not None:
        status = replace(status, reason=reason, reason_uid=uid, reason_time=cluster.now)
        cluster.effects.append(LogEvent(f"node {node.name} is out of service: {reason}"))
    if node.status.down and not status.down:
        for job in node.job_uids:  # under --no-kill, steps may be waiting for it
            cluster.allocations[job].retry_pending_steps = True
            cluster.recheck(job)
    if status != node.status:
        cluster.node_table.set_status(node, status)
        cluster.effects.append(SaveNode(node.name, status))
        if status.resume_time:
            cluster.next_resume_time = min(cluster.next_resume_time, status.resume_time)
    cluster.node_table.reindex(node)


def resume_due(cluster: ClusterState) -> None:
    """For ResumeAfter."""
    for node in cluster.node_table.by_index:
        if 0 < node.status.resume_time <= cluster.now:
            node.missed_heartbeats = 0
            set_status(cluster, node, replace(node.status, down=False, drain=False, fail=False, resume_time=0))
    cluster.next_resume_time = min(
        filter(None, (node.status.resume_time for node in cluster.node_table.by_index)), default=inf
    )


def is_drained_as_unfit(status: NodeStatus) -> bool:
    return status.drain and status.reason.startswith((OTHER_CONF, LOW_MEMORY, UNCONSTRAINED, FOREIGN_JOBS))
