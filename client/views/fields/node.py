"""The fields of nodes, of partitions, and of the groups of nodes that make the lines of sinfo.

A group has every field of its partition and of its nodes, and some totals of its own.
"""

from collections.abc import Callable
from itertools import chain
from math import inf
from typing import Any

from batchyard.client.views.field import Field, FieldTable, TimeField, duration_field, time_field, unset_field
from batchyard.client.views.node_states import NODE_STATE_CODES, sinfo_state, sinfo_state_suffix, state_sort_key
from batchyard.client.views.node_view import NodeGroup, NodeView
from batchyard.client.views.resources import SizeFormat, format_devices
from batchyard.conf.records import Hardware, PartitionConf
from batchyard.conf.values import hostlist, ranges
from batchyard.conf.values.labels import format_labels
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.restricted_cores import restricted_cores


def _compact_state(view: NodeView) -> str:
    return NODE_STATE_CODES[sinfo_state(view.node)] + sinfo_state_suffix(view.node)


def _long_state(view: NodeView) -> str:
    return sinfo_state(view.node) + sinfo_state_suffix(view.node)


def _state_order(view: NodeView) -> tuple[int, ...]:
    return state_sort_key(view.node)


def _suspend_time(view: NodeView) -> int | None:
    return None if view.suspend_time == inf else int(view.suspend_time)


def _free_memory(view: NodeView) -> int | None:
    return view.node.facts.free_memory if view.is_registered else None


def _reason_time(view: NodeView) -> float:
    return view.node.status.reason_time if view.node.status.reason else 0


def _reason_user_and_uid(view: NodeView) -> str:
    return f"{view.reason_user}({view.node.status.reason_uid})" if view.node.status.reason else ""


def _reason_with_user_and_time(view: NodeView) -> str:
    status = view.node.status
    if not status.reason or not status.reason_time:
        return status.reason
    return f"{status.reason} [{view.reason_user}@{view.context.format_time(status.reason_time)}]"


def _withdrawn_devices(view: NodeView) -> str:
    devices = view.node.conf.hardware.devices
    return ";".join(f"{device.name}{device.index}({device.fault})" for device in devices if device.fault)


def _devices_used_outside(view: NodeView) -> str:
    users = view.node.status.outside_use
    return ";".join(
        f"{device.name}{device.index}({users[position]})"
        for position, device in enumerate(view.node.conf.hardware.devices)
        if position in users
    )


def _enforced_constraints(view: NodeView) -> str:
    enforced = view.node.facts.enforced
    if enforced is None:  # The node has not said.
        return ""
    return ",".join(enforced) or "none"


def _gpu_memory(view: NodeView) -> str:
    """The distinct memory sizes of the node's devices."""
    sizes = [str(device.memory) for device in view.node.conf.hardware.devices if device.memory]
    return ",".join(dict.fromkeys(sizes))


def _restricted_cores_text(hardware: Hardware) -> str | None:
    """Such as `2(0-3,6-9)`: how many each GPU has, and which they all are."""
    cores = sorted(chain(*restricted_cores(hardware).values()))
    return f"{hardware.restricted_cores_per_gpu}({ranges.format_ids(cores)})" if cores else None


NODE_FIELDS: FieldTable[NodeView] = FieldTable(
    Field("AllocMem", "ALLOCMEM", lambda v: v.node.used_memory),
    unset_field("Cluster", "CLUSTER", "N/A", "V"),
    Field("Comment", "COMMENT", lambda v: v.node.status.comment),
    Field("Cores", "CORES", lambda v: v.node.conf.hardware.cores_per_socket, "Y"),
    Field("CPUs", "CPUS", lambda v: v.node.conf.hardware.cpus, "c"),
    Field("CPUsLoad", "CPU_LOAD", lambda v: v.node.facts.load, "O", "0.00", "{:.2f}".format),
    Field("Disk", "TMP_DISK", lambda v: v.node.conf.hardware.tmp_disk, "d"),
    Field("Extra", "EXTRA", lambda v: v.node.status.extra),
    Field("Features", "AVAIL_FEATURES", lambda v: ",".join(v.node.conf.hardware.features), "f"),
    Field("features_act", "ACTIVE_FEATURES", lambda v: ",".join(v.active_features), "b"),
    Field("FreeMem", "FREE_MEM", _free_memory, "e", "N/A"),
    Field("Gres", "GRES", lambda v: v.node.conf.gres, "G"),
    Field("GresUsed", "GRES_USED", lambda v: v.used_gres),
    Field("Memory", "MEMORY", lambda v: v.node.conf.hardware.memory, "m"),
    Field("NodeAddr", "NODE_ADDR", lambda v: v.node.conf.address, "o"),
    Field("NodeHost", "HOSTNAMES", lambda v: v.node.conf.hostname, "n"),
    Field("Port", "PORT", lambda v: v.node.conf.port),
    Field("Reason", "REASON", lambda v: v.node.status.reason, "E", "none"),
    Field("Reservation", "RESERVATION", lambda v: v.node.reservation, "i", ""),
    Field("Sockets", "SOCKETS", lambda v: v.node.conf.hardware.sockets, "X"),
    Field("StateCompact", "STATE", _compact_state, "t", "n/a", order=_state_order),
    Field("StateComplete", "STATECOMPLETE", lambda v: "+".join(v.node.state).lower(), unset="n/a"),
    Field("StateLong", "STATE", _long_state, "T", "n/a", order=_state_order),
    Field("Threads", "THREADS", lambda v: v.node.conf.hardware.threads_per_core, "Z"),
    time_field("TimeStamp", "TIMESTAMP", _reason_time, "H", "Unknown"),
    Field("User", "USER", lambda v: v.reason_user, "u", "Unknown"),
    Field("UserLong", "USER", _reason_user_and_uid, "U", "Unknown"),
    Field("Version", "VERSION", lambda v: SLURM_VERSION if v.is_registered else None, "v", "N/A"),
    Field("Weight", "WEIGHT", lambda v: v.node.conf.weight, "w"),
    # Slurm lacks these.
    Field("Devices", "DEVICES", lambda v: format_devices(v.node.used_gres), is_extension=True),
    Field("GpuMem", "GPU_MEM", _gpu_memory, is_extension=True),
    Field("Labels", "LABELS", lambda v: format_labels(v.labels), is_extension=True),
    Field("Enforces", "ENFORCES", _enforced_constraints, is_extension=True),
    Field("GresUsedOutside", "GRES_USED_OUTSIDE", _devices_used_outside, is_extension=True),
    Field("WithdrawnGres", "WITHDRAWN_GRES", _withdrawn_devices, is_extension=True),
    Field("NodeType", "NODE_TYPE", lambda v: v.node.conf.type, is_extension=True),
    TimeField("LeaseEnd", "LEASE_END", lambda v: v.node.status.lease_end or None, is_extension=True),
    # Only `scontrol show node` and JSON have these.
    Field("AllocTRES", "", lambda v: SizeFormat().tres(v.used_tres), unset=""),
    Field("Arch", "", lambda v: v.node.facts.arch),
    unset_field("AveWatts", "", "0"),
    Field("Boards", "", lambda v: v.node.conf.hardware.boards),
    time_field("BootTime", "", lambda v: v.node.facts.boot_time, unset="None"),
    Field("CfgTRES", "", lambda v: SizeFormat().tres(v.configured_tres)),
    Field("CPUAlloc", "", lambda v: v.node.used_cpus),
    unset_field("CurrentWatts", "", "0"),
    Field("InstanceId", "", lambda v: v.node.status.instance_id),
    Field("InstanceType", "", lambda v: v.node.status.instance_type),
    time_field("LastBusyTime", "", lambda v: v.node.last_busy, unset="Unknown"),
    unset_field("MCS_label", "", "N/A"),
    Field("MemSpecLimit", "", lambda v: v.node.conf.hardware.reserved_memory or None),
    Field("RestrictedCoresPerGPU", "", lambda v: _restricted_cores_text(v.node.conf.hardware)),
    Field("CpuBind", "", lambda v: v.node.conf.cpu_bind or None),
    Field("NodeName", "", lambda v: v.node.conf.name),
    Field("OS", "", lambda v: v.node.facts.os),
    unset_field("Owner", "", "N/A"),
    Field("Partitions", "", lambda v: ",".join(v.node.partitions)),
    time_field("ResumeAfterTime", "", lambda v: v.node.status.resume_time, unset="None"),
    time_field("SlurmdStartTime", "", lambda v: v.node.facts.start_time, unset="None"),
    Field("StampedReason", "", _reason_with_user_and_time),
    Field("SuspendTime", "", _suspend_time, unset="INFINITE"),
    Field("Topology", "", lambda v: v.node.conf.topology),
    Field("StateFlags", "", lambda v: "+".join(v.node.state)),
)


def starred_name(partition: PartitionConf) -> str:
    """The default partition has a star after its name."""
    return f"{partition.name}*" if partition.default else partition.name


def _job_size(partition: PartitionConf) -> str:
    min_nodes = max(partition.min_nodes, 1)
    if min_nodes == partition.max_nodes:
        return str(min_nodes)
    return f"{min_nodes}-{partition.max_nodes or 'infinite'}"


PARTITION_FIELDS: FieldTable[PartitionConf] = FieldTable(
    Field("AllocNodes", "ALLOCNODES", lambda p: hostlist.compress(p.alloc_nodes), "S", "all"),
    Field("Available", "AVAIL", lambda p: p.state.lower(), "a"),
    duration_field("DefaultTime", "DEFAULTTIME", lambda p: p.default_time, "L", "n/a"),
    Field("Groups", "GROUPS", lambda p: ",".join(p.allow_groups), "g", "all"),
    Field("MaxCPUsPerNode", "MAX_CPUS_PER_NODE", lambda p: p.max_cpus_per_node, "B", "UNLIMITED"),
    Field("OverSubscribe", "OVERSUBSCRIBE", lambda p: p.oversubscribe, "h"),
    Field("Partition", "PARTITION", starred_name, "P", "n/a", order=lambda p: p.name),
    Field("PartitionName", "PARTITION", lambda p: p.name, "R", "n/a"),
    Field("PreemptMode", "PREEMPT_MODE", lambda p: ",".join(p.preempt_mode or ()).upper(), "M", "OFF"),
    Field("PriorityJobFactor", "PRIO_JOB_FACTOR", lambda p: p.job_factor, "I"),
    Field("PriorityTier", "PRIO_TIER", lambda p: p.priority_tier, "p", aliases=("Priority",)),
    Field("Root", "ROOT", lambda p: "yes" if p.root_only else "no", "r"),
    Field("Size", "JOB_SIZE", _job_size, "s", order=lambda p: p.max_nodes),
    duration_field("Time", "TIMELIMIT", lambda p: p.max_time, "l", "infinite"),
)

# Where a group's nodes differ in one of these fields, the line shows `MIN+` for the first and `MIN-MAX` for the second.
_SHOWN_AS_MINIMUM = ("Cores", "CPUs", "Disk", "Memory", "Sockets", "Threads", "Weight")
_SHOWN_AS_RANGE = ("CPUsLoad", "FreeMem")
# Nodes that differ only in these fields share a line, unless --exact is given.
APPROXIMATE_FIELDS = (*_SHOWN_AS_MINIMUM, *_SHOWN_AS_RANGE, "Port", "SocketCoreThread", "Version")
# These fields sum a group up, and so never divide nodes into groups.
TOTAL_FIELDS = ("CPUsState", "NodeAI", "NodeAIOT", "NodeList", "Nodes")
# For a partition without nodes. Any other field is shown as unset.
_TEXT_WITHOUT_NODES = dict.fromkeys((*_SHOWN_AS_MINIMUM, "AllocMem", "FreeMem"), "0") | {"NodeAddr": "", "NodeHost": ""}


def _group_text(field: Field[NodeView], group: NodeGroup) -> str:
    """The text of a node's field for a whole group."""
    if not group.members:
        return _TEXT_WITHOUT_NODES.get(field.name, field.unset)
    if field.name not in _SHOWN_AS_MINIMUM + _SHOWN_AS_RANGE:
        return field.text(group.members[0])
    minimum = field.text(min(group.members, key=field.sort_key))
    maximum = field.text(max(group.members, key=field.sort_key))
    if minimum == maximum:
        return minimum
    return f"{minimum}+" if field.name in _SHOWN_AS_MINIMUM else f"{minimum}-{maximum}"


def _as_group_field(
    field: Field[Any], text: Callable[[NodeGroup], str], order: Callable[[NodeGroup], object]
) -> Field[NodeGroup]:
    return Field(
        field.name,
        field.heading,
        text,
        field.letter,
        unset="",
        order=order,
        aliases=field.aliases,
        no_effect=field.no_effect,
        is_extension=field.is_extension,
    )


def _from_node_field(field: Field[NodeView]) -> Field[NodeGroup]:
    return _as_group_field(
        field,
        text=lambda group: _group_text(field, group),
        order=lambda group: min(map(field.sort_key, group.members), default=None),
    )


def _from_partition_field(field: Field[PartitionConf]) -> Field[NodeGroup]:
    return _as_group_field(
        field, text=lambda group: field.text(group.partition), order=lambda group: field.sort_key(group.partition)
    )


def _with_slashes(counts: tuple[int, ...]) -> str:
    return "/".join(map(str, counts))


def _allocated_and_idle_nodes(group: NodeGroup) -> tuple[int, int]:
    counts = group.node_counts
    return counts.allocated, counts.idle


def _socket_core_thread(group: NodeGroup) -> str:
    return ":".join(_group_text(NODE_FIELDS[name], group) for name in ("Sockets", "Cores", "Threads"))


def _node_list(group: NodeGroup) -> str:
    return hostlist.compress(view.node.conf.name for view in group.members)


def _node_list_order(group: NodeGroup) -> object:
    return hostlist.sort_key(group.members[0].node.conf.name) if group.members else None


NODE_GROUP_FIELDS: FieldTable[NodeGroup] = FieldTable(
    *map(_from_node_field, NODE_FIELDS),
    *map(_from_partition_field, PARTITION_FIELDS),
    Field("CPUsState", "CPUS(A/I/O/T)", lambda group: group.cpu_counts, "C", show=_with_slashes),
    Field("NodeAI", "NODES(A/I)", _allocated_and_idle_nodes, "A", show=_with_slashes),
    Field("NodeAIOT", "NODES(A/I/O/T)", lambda group: group.node_counts, "F", show=_with_slashes),
    Field("NodeList", "NODELIST", _node_list, "N", "", order=_node_list_order),
    Field("Nodes", "NODES", lambda group: len(group.members), "D"),
    Field("SocketCoreThread", "S:C:T", _socket_core_thread, "z"),
)
