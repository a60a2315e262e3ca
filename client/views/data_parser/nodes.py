"""Nodes, partitions and the lines of sinfo."""

from batchyard.client.views.context import ViewContext
from batchyard.client.views.data_parser.document import JsonObject, limit_in_minutes, limit_number, optional_number
from batchyard.client.views.data_parser.jobs import plain_values
from batchyard.client.views.fields.node import NODE_FIELDS, active_features, labels, partition_tres
from batchyard.client.views.fields.node_group import NodeGroup, cpu_counts, node_counts
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.records import PartitionConf
from batchyard.conf.values import hostlist
from batchyard.sched.model.node import NodeInfo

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
_EXTREMES = {
    "port": "Port",
    "sockets": "Sockets",
    "cores": "Cores",
    "threads": "Threads",
    "disk": "Disk",
    "weight": "Weight",
}
_KINDS = ("allocated", "idle", "other", "total")


def _node(node: NodeInfo) -> JsonObject:
    hardware = node.conf.hardware
    return {
        **plain_values(node, NODE_FIELDS, _NODE_PLAIN),
        **{key: optional_number(NODE_FIELDS[name].get(node) or 0) for key, name in _NODE_TIMES.items()},
        "active_features": active_features(node),
        "alloc_idle_cpus": hardware.cpus - node.used_cpus,
        "cpu_load": round(node.facts.load * 100),
        "enforces": node.facts.enforced or (),
        "features": hardware.features,
        "free_mem": optional_number(NODE_FIELDS["FreeMem"].get(node)),
        "gres_drained": "N/A",
        "gres_used_outside": NODE_FIELDS["GresUsedOutside"].get(node),
        "gres_withdrawn": NODE_FIELDS["WithdrawnGres"].get(node),
        "labels": dict(labels(node)),
        "partitions": node.partitions,
        "specialized_memory": hardware.reserved_memory,
        "state": node.state,
    }


def nodes(listed: list[NodeInfo], context: ViewContext) -> JsonObject:
    return {"nodes": list(map(_node, listed)), "last_update": optional_number(context.now)}


def _partition(partition: PartitionConf, context: ViewContext) -> JsonObject:
    totals = partition_tres(partition, context)
    flags = {"DEFAULT": partition.default, "HIDDEN": partition.hidden, "ROOT_ONLY": partition.root_only}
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
        "priority": {"job_factor": 1, "tier": partition.priority_tier},
        "tres": {"billing_weights": "", "configured": SizeFormat().tres(totals)},
    }


def partitions(listed: list[PartitionConf], context: ViewContext) -> JsonObject:
    return {"partitions": [_partition(item, context) for item in listed], "last_update": optional_number(context.now)}


def _extremes(group: NodeGroup, name: str, scale: int = 1) -> JsonObject:
    values = [round((NODE_FIELDS[name].get(node) or 0) * scale) for node in group.nodes]
    return {"minimum": min(values), "maximum": max(values)}


def _group(group: NodeGroup, partition: JsonObject) -> JsonObject:
    first = _node(group.nodes[0])
    features = ",".join(first["features"])
    return {
        **{key: _extremes(group, name) for key, name in _EXTREMES.items()},
        "node": {"state": first["state"]},
        "nodes": {
            **dict(zip(_KINDS, node_counts(group), strict=True)),
            "hostnames": [node.conf.hostname for node in group.nodes],
            "addresses": [node.conf.address for node in group.nodes],
            "nodes": [node.conf.name for node in group.nodes],
        },
        "cpus": {
            **dict(zip(_KINDS, cpu_counts(group), strict=True)),
            **_extremes(group, "CPUs"),
            "load": _extremes(group, "CPUsLoad", 100),
        },
        "memory": {
            **_extremes(group, "Memory"),
            "free": {key: optional_number(value) for key, value in _extremes(group, "FreeMem").items()},
            "allocated": first["alloc_memory"],
        },
        "features": {"total": features, "active": ",".join(first["active_features"])},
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


def groups(listed: list[NodeGroup], context: ViewContext) -> JsonObject:
    dumped = {name: _partition(partition, context) for name, partition in context.partitions.items()}
    return {"sinfo": [_group(group, dumped[group.partition.name]) for group in listed if group.nodes]}
