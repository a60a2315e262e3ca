"""Nodes, partitions and the lines of sinfo."""

from math import inf
from typing import Any

from batchyard.client.views.context import ViewContext
from batchyard.client.views.data_parser.document import (
    JsonObject,
    field_values,
    limit_in_minutes,
    limit_number,
    optional_number,
)
from batchyard.client.views.field import NULL
from batchyard.client.views.fields.node import NODE_FIELDS
from batchyard.client.views.node_view import NodeGroup, NodeView, partition_tres
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.records import ANY_FEATURE, PartitionConf
from batchyard.conf.values import hostlist

# These tables give the field of the text output behind each key of JSON.
_NODE_PLAIN = {
    "address": "NodeAddr",
    "alloc_cpus": "CPUAlloc",
    "alloc_memory": "AllocMem",
    "architecture": "Arch",
    "boards": "Boards",
    "comment": "Comment",
    "cores": "Cores",
    "cpus": "CPUs",
    "effective_cpus": "CPUs",
    "extra": "Extra",
    "gres": "Gres",
    "gres_used": "GresUsed",
    "hostname": "NodeHost",
    "instance_id": "InstanceId",
    "instance_type": "InstanceType",
    "name": "NodeName",
    "operating_system": "OS",
    "port": "Port",
    "real_memory": "Memory",
    "reason": "Reason",
    "reason_set_by_user": "User",
    "reservation": "Reservation",
    "sockets": "Sockets",
    "temporary_disk": "Disk",
    "threads": "Threads",
    "topology": "Topology",
    "tres": "CfgTRES",
    "tres_used": "AllocTRES",
    "version": "Version",
    "weight": "Weight",
}
_NODE_TIMES = {
    "boot_time": "BootTime",
    "last_busy": "LastBusyTime",
    "reason_changed_at": "TimeStamp",
    "resume_after": "ResumeAfterTime",
    "slurmd_start_time": "SlurmdStartTime",
}
_GROUP_RANGES = {
    "sockets": "Sockets",
    "cores": "Cores",
    "threads": "Threads",
    "disk": "Disk",
    "weight": "Weight",
}
# What Slurm gives for a node that uses none of these features, which are not supported here.
_ENERGY = ("average_watts", "base_consumed_energy", "consumed_energy", "previous_consumed_energy", "last_collected")
_UNUSED_NODE_KEYS: JsonObject = {
    **dict.fromkeys(("burstbuffer_network_address", "cluster_name", "gpu_spec", "mcs_label", "specialized_cpus"), ""),
    "specialized_cores": 0,
    "cert_flags": [],
    "energy": {**dict.fromkeys(_ENERGY, 0), "current_watts": optional_number(0)},
    "next_state_after_reboot": ["INVALID"],
    "owner": "",
    "tls_cert_last_renewal": optional_number(0),
}
# For each CpuBind: its number in a node, and its flag in a partition.
_CPU_BIND_NUMBERS = {"": 0, "threads": 2, "cores": 4, "sockets": 8, "none": 32}
_CPU_BIND_FLAGS = {
    "": [],
    "threads": ["CPU_BIND_TO_THREADS"],
    "cores": ["CPU_BIND_TO_CORES"],
    "sockets": ["CPU_BIND_TO_SOCKETS"],
    "none": ["CPU_BIND_NONE"],
}
_PARTITION_FLAGS = {
    "DEFAULT": "default",
    "HIDDEN": "hidden",
    "NO_ROOT": "disable_root_jobs",
    "ROOT_ONLY": "root_only",
    "REQ_RESV": "requires_reservation",
    "LLN": "least_loaded",
    "PDOI": "power_down_on_idle",
}


def _dump_seconds(seconds: float | None, unit: int = 1) -> JsonObject:
    """For a time that may be unset or infinite, and in which 0 is an ordinary value."""
    if seconds == inf:
        return limit_number(None)
    return optional_number(None if seconds is None else seconds // unit)


def _dump_node(view: NodeView) -> JsonObject:
    node = view.node
    hardware = node.conf.hardware
    return {
        **_UNUSED_NODE_KEYS,
        **field_values(view, NODE_FIELDS, _NODE_PLAIN),
        **{key: optional_number(NODE_FIELDS[name].get(view) or 0) for key, name in _NODE_TIMES.items()},
        "active_features": view.active_features,
        "alloc_idle_cpus": hardware.cpus - node.used_cpus,
        "cpu_binding": _CPU_BIND_NUMBERS[node.conf.cpu_bind],
        "cpu_load": round(node.facts.load * 100),
        "enforces": node.facts.enforced or (),
        "features": hardware.features,
        "free_mem": optional_number(NODE_FIELDS["FreeMem"].get(view)),
        "gres_drained": "N/A",
        "gres_used_outside": NODE_FIELDS["GresUsedOutside"].get(view),
        "gres_withdrawn": NODE_FIELDS["WithdrawnGres"].get(view),
        "labels": dict(view.labels),
        "partitions": node.partitions,
        "res_cores_per_gpu": hardware.restricted_cores_per_gpu,
        "specialized_memory": hardware.reserved_memory,
        "state": node.state,
        "suspend_time": _dump_seconds(view.suspend_time),
    }


def dump_nodes(views: list[NodeView], context: ViewContext) -> JsonObject:
    return {"nodes": list(map(_dump_node, views)), "last_update": optional_number(context.now)}


def _dump_memory(per_cpu: int | None, per_node: int | None) -> JsonObject:
    """A partition's default or maximum. Slurm still has the first key, but no longer fills it in."""
    return {
        "memory_per_cpu": 0,
        "partition_memory_per_cpu": optional_number(per_cpu),
        "partition_memory_per_node": optional_number(None if per_cpu else per_node or 0),
    }


def _dump_partition(partition: PartitionConf, context: ViewContext) -> JsonObject:
    totals = partition_tres(partition, context)
    shown = {key: text for key, text in partition.shown if text != NULL}
    preempt_mode = [mode.upper() for mode in partition.preempt_mode or ("disabled",)]
    return {
        "name": partition.name,
        "accounts": {"allowed": ",".join(partition.allow_accounts), "deny": ",".join(partition.deny_accounts)},
        "alternate": partition.alternate,
        "cluster": "",  # only a federation names it
        "cpus": {"task_binding": _CPU_BIND_FLAGS[partition.cpu_bind], "total": totals.get("cpu", 0)},
        "defaults": {
            **_dump_memory(partition.default_mem_per_cpu, partition.default_mem_per_node),
            "job": shown.get("JobDefaults", ""),
            "time": limit_in_minutes(partition.default_time) if partition.default_time else optional_number(None),
        },
        "flags": [flag for flag, field in _PARTITION_FLAGS.items() if getattr(partition, field)],
        "grace_time": partition.grace_time,
        "groups": {"allowed": ",".join(partition.allow_groups)},
        "maximums": {
            **_dump_memory(partition.max_mem_per_cpu, partition.max_mem_per_node),
            "cpus_per_node": limit_number(partition.max_cpus_per_node),
            "cpus_per_socket": limit_number(partition.max_cpus_per_socket),
            "nodes": limit_number(partition.max_nodes),
            "over_time_limit": _dump_seconds(partition.over_time_limit, unit=60),
            "oversubscribe": {"jobs": 0, "flags": []},  # Slurm no longer fills these two in: see "partition"
            "shares": 0,
            "time": limit_in_minutes(partition.max_time),
        },
        "minimums": {"nodes": partition.min_nodes},
        "node_sets": "ALL" if ANY_FEATURE in partition.dynamic_features else "",
        "nodes": {
            "allowed_allocation": hostlist.compress(partition.alloc_nodes),
            "configured": hostlist.compress(partition.nodes),
            "total": len(partition.nodes),
        },
        "partition": {
            "exclusive": partition.exclusive,
            "oversubscribe": partition.oversubscribe,
            "state": [partition.state],
        },
        "preempt_mode": ["CLUSTER_GLOBAL"] if partition.preempt_mode is None else preempt_mode,
        "priority": {"job_factor": partition.job_factor, "tier": partition.priority_tier},
        "qos": {
            "allowed": ",".join(partition.allow_qos),
            "deny": ",".join(partition.deny_qos),
            "assigned": partition.qos,
        },
        "select_type": (partition.select_parameters.upper().removeprefix("CR_") or "NONE").split("_"),
        "suspend_time": _dump_seconds(partition.suspend_time),
        "timeouts": {
            "resume": _dump_seconds(partition.resume_timeout),
            "suspend": _dump_seconds(partition.suspend_timeout),
        },
        "topology": partition.topology,
        "tres": {"billing_weights": shown.get("TRESBillingWeights", ""), "configured": SizeFormat().tres(totals)},
    }


def dump_partitions(partitions: list[PartitionConf], context: ViewContext) -> JsonObject:
    dumped = [_dump_partition(partition, context) for partition in partitions]
    return {"partitions": dumped, "last_update": optional_number(context.now)}


def _dump_range(group: NodeGroup, name: str, scale: int = 1) -> JsonObject:
    values = [round((NODE_FIELDS[name].get(view) or 0) * scale) for view in group.members]
    return {"minimum": min(values, default=0), "maximum": max(values, default=0)}


def _dump_free_memory(group: NodeGroup) -> JsonObject:
    known = [view.node.facts.free_memory for view in group.members if view.is_registered]
    return {"minimum": optional_number(min(known, default=None)), "maximum": optional_number(max(known, default=None))}


def _dump_group(group: NodeGroup, partition: JsonObject) -> JsonObject:
    confs = [view.node.conf for view in group.members]

    def common(name: str, unset: object = "") -> Any:
        """The value of a field in which the members are alike. A partition without nodes has no members."""
        value = NODE_FIELDS[name].value(group.members[0]) if group.members else None
        return unset if value is None else value

    return {
        **{key: _dump_range(group, name) for key, name in _GROUP_RANGES.items()},
        "port": common("Port", 0),
        "node": {"state": group.members[0].node.state if group.members else ["UNKNOWN"]},
        "nodes": {
            **group.node_counts._asdict(),
            "hostnames": [conf.hostname for conf in confs],
            "addresses": [conf.address for conf in confs],
            "nodes": [conf.name for conf in confs],
        },
        "cpus": {
            **group.cpu_counts._asdict(),
            **_dump_range(group, "CPUs"),
            "load": _dump_range(group, "CPUsLoad", 100),
            "per_node": {"max": limit_number(group.partition.max_cpus_per_node)},
        },
        "memory": {
            **_dump_range(group, "Memory"),
            "free": _dump_free_memory(group),
            "allocated": common("AllocMem", 0),
        },
        "features": {"total": common("Features"), "active": common("features_act")},
        "gres": {"total": common("Gres"), "used": common("GresUsed")},
        "cluster": "",  # only a federation names it
        "comment": common("Comment"),
        "extra": common("Extra"),
        "reason": {"description": common("Reason"), "time": int(common("TimeStamp", 0))},
        "reason_set_by_user": common("User"),
        "reservation": common("Reservation"),
        "resource_spec": {"cpus": "", "memory": common("MemSpecLimit", 0)},
        "partition": partition,
    }


def dump_node_groups(groups: list[NodeGroup], context: ViewContext) -> JsonObject:
    """The body of `sinfo --json`."""
    partitions = {name: _dump_partition(partition, context) for name, partition in context.partitions.items()}
    return {"sinfo": [_dump_group(group, partitions[group.partition.name]) for group in groups]}
