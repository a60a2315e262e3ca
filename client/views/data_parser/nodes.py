"""Nodes, partitions and the lines of sinfo."""

from batchyard.client.views.context import ViewContext
from batchyard.client.views.data_parser.document import (
    JsonObject,
    field_values,
    limit_in_minutes,
    limit_number,
    optional_number,
)
from batchyard.client.views.fields.node import NODE_FIELDS
from batchyard.client.views.node_view import NodeGroup, NodeView, partition_tres
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.records import PartitionConf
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
    "port": "Port",
    "sockets": "Sockets",
    "cores": "Cores",
    "threads": "Threads",
    "disk": "Disk",
    "weight": "Weight",
}


def _dump_node(view: NodeView) -> JsonObject:
    node = view.node
    hardware = node.conf.hardware
    return {
        **field_values(view, NODE_FIELDS, _NODE_PLAIN),
        **{key: optional_number(NODE_FIELDS[name].get(view) or 0) for key, name in _NODE_TIMES.items()},
        "active_features": view.active_features,
        "alloc_idle_cpus": hardware.cpus - node.used_cpus,
        "cpu_load": round(node.facts.load * 100),
        "enforces": node.facts.enforced or (),
        "features": hardware.features,
        "free_mem": optional_number(NODE_FIELDS["FreeMem"].get(view)),
        "gres_drained": "N/A",
        "gres_used_outside": NODE_FIELDS["GresUsedOutside"].get(view),
        "gres_withdrawn": NODE_FIELDS["WithdrawnGres"].get(view),
        "labels": dict(view.labels),
        "partitions": node.partitions,
        "specialized_memory": hardware.reserved_memory,
        "state": node.state,
    }


def dump_nodes(views: list[NodeView], context: ViewContext) -> JsonObject:
    return {"nodes": list(map(_dump_node, views)), "last_update": optional_number(context.now)}


def _dump_partition(partition: PartitionConf, context: ViewContext) -> JsonObject:
    totals = partition_tres(partition, context)
    flags = {"DEFAULT": partition.default, "HIDDEN": partition.hidden, "ROOT_ONLY": partition.root_only}
    billing_weights = dict(partition.shown).get("TRESBillingWeights", "")
    return {
        "name": partition.name,
        "accounts": {"allowed": ",".join(partition.allow_accounts), "deny": ",".join(partition.deny_accounts)},
        "alternate": partition.alternate,
        "cluster": context.cluster_name,
        "cpus": {"task_binding": 0, "total": totals.get("cpu", 0)},
        "defaults": {
            "partition_memory_per_cpu": optional_number(partition.default_mem_per_cpu),
            "partition_memory_per_node": optional_number(partition.default_mem_per_node),
            "time": limit_in_minutes(partition.default_time) if partition.default_time else optional_number(None),
        },
        "flags": [name for name, is_set in flags.items() if is_set],
        "groups": {"allowed": ",".join(partition.allow_groups)},
        "maximums": {
            "cpus_per_node": limit_number(partition.max_cpus_per_node),
            "cpus_per_socket": limit_number(partition.max_cpus_per_socket),
            "nodes": limit_number(partition.max_nodes),
            "partition_memory_per_cpu": optional_number(partition.max_mem_per_cpu),
            "partition_memory_per_node": optional_number(partition.max_mem_per_node),
            "time": limit_in_minutes(partition.max_time),
        },
        "minimums": {"nodes": partition.min_nodes},
        "nodes": {
            "allowed_allocation": hostlist.compress(partition.alloc_nodes),
            "configured": hostlist.compress(partition.nodes),
            "total": len(partition.nodes),
        },
        "partition": {"state": [partition.state]},
        "priority": {"job_factor": partition.job_factor, "tier": partition.priority_tier},
        "tres": {"billing_weights": billing_weights, "configured": SizeFormat().tres(totals)},
    }


def dump_partitions(partitions: list[PartitionConf], context: ViewContext) -> JsonObject:
    dumped = [_dump_partition(partition, context) for partition in partitions]
    return {"partitions": dumped, "last_update": optional_number(context.now)}


def _dump_range(group: NodeGroup, name: str, scale: int = 1) -> JsonObject:
    values = [round((NODE_FIELDS[name].get(view) or 0) * scale) for view in group.members]
    return {"minimum": min(values), "maximum": max(values)}


def _dump_group(group: NodeGroup, partition: JsonObject) -> JsonObject:
    confs = [view.node.conf for view in group.members]
    first = _dump_node(group.members[0])  # The members are alike in all that is taken from this one.
    return {
        **{key: _dump_range(group, name) for key, name in _GROUP_RANGES.items()},
        "node": {"state": first["state"]},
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
        },
        "memory": {
            **_dump_range(group, "Memory"),
            "free": {key: optional_number(value) for key, value in _dump_range(group, "FreeMem").items()},
            "allocated": first["alloc_memory"],
        },
        "features": {"total": ",".join(first["features"]), "active": ",".join(first["active_features"])},
        "gres": {"total": first["gres"], "used": first["gres_used"]},
        "comment": first["comment"],
        "extra": first["extra"],
        "reason": {
            "description": first["reason"],
            "time": first["reason_changed_at"]["number"],
            "user": first["reason_set_by_user"],
        },
        "partition": partition,
    }


def dump_node_groups(groups: list[NodeGroup], context: ViewContext) -> JsonObject:
    """The body of `sinfo --json`."""
    partitions = {name: _dump_partition(partition, context) for name, partition in context.partitions.items()}
    return {"sinfo": [_dump_group(group, partitions[group.partition.name]) for group in groups if group.members]}
