"""The fields of nodes and partitions, for sinfo and `scontrol show node`."""

from collections.abc import Iterable

from batchyard.client.views.context import ViewContext, user_name
from batchyard.client.views.field import Field, FieldTable, duration_field, time_field, unset_field
from batchyard.client.views.resources import (
    SizeFormat,
    format_devices,
    format_gres_detail,
    gres_name,
    nonzero_tres,
    unbilled_tres,
)
from batchyard.client.views.states import NODE_CODES, node_mark, node_state
from batchyard.conf.accelerators import DEVICE_NAMES
from batchyard.conf.records import Gres, Labels, PartitionConf
from batchyard.conf.values import hostlist
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.conf.values.labels import ACCELERATOR, format_labels
from batchyard.conf.values.times import format_time
from batchyard.conf.version import SLURM_VERSION
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.resources import GresAllocation, device_capacity
from batchyard.sched.model.tres import TresCounts, sum_tres


def configured_gres(node: NodeInfo) -> list[Gres]:
    hardware = node.conf.hardware
    devices = [Gres(device.name, device.type) for device in hardware.devices]
    return devices + [Gres(counter.name, counter.type, counter.count) for counter in hardware.counters]


def _configured_tres(nodes: Iterable[NodeInfo], count: int = 0) -> TresCounts:
    hardware = [(node.conf.hardware, configured_gres(node)) for node in nodes]
    cpus, memory = sum(item.cpus for item, _ in hardware), sum(item.memory for item, _ in hardware)
    return nonzero_tres(sum_tres(cpus, memory, count, (item for _, gres in hardware for item in gres)))


def partition_tres(partition: PartitionConf, context: ViewContext) -> TresCounts:
    members = [node for node in context.node_listing.nodes if partition.name in node.partitions]
    return _configured_tres(members, len(members))


def used_tres(node: NodeInfo) -> TresCounts:
    return unbilled_tres(sum_tres(node.used_cpus, node.used_memory, 0, node.used_gres))


def used_gres(node: NodeInfo) -> str:
    """`gpu:a100:1(IDX:0),nic:0`: every kind that the node has, in use or not."""
    devices, held, words = node.conf.hardware.devices, {gres_name(item): item for item in node.used_gres}, []
    indexed = {device.name for device in devices}
    for name, offered in {gres_name(item): item for item in configured_gres(node)}.items():
        if offered.name in SHARED_GRES:
            gpus = [
                (each.index, device_capacity(each, offered.name))
                for each in devices
                if device_capacity(each, offered.name)
            ]
            used = {at: n for item in node.used_gres if item.name == offered.name for at, n, _ in item.fractions if n}
            parts = tuple((index, used.get(index, 0), whole) for index, whole in gpus)
            held[name] = GresAllocation(offered.name, offered.type, sum(used.values()), fractions=parts)
        words.append(
            format_gres_detail([held[name]]) if name in held else f"{name}:0" + "(IDX:N/A)" * (offered.name in indexed)
        )
    return ",".join(words)


def labels(node: NodeInfo) -> Labels:
    """With the accelerator that it has by itself. A selector also takes any whole words of that."""
    devices = (device for device in node.conf.hardware.devices if device.name in DEVICE_NAMES)
    kinds = "|".join(dict.fromkeys(device.type or device.model or device.name for device in devices))
    return tuple((({ACCELERATOR: kinds} if kinds else {}) | dict(node.conf.labels)).items())


def _withdrawn(node: NodeInfo) -> str:
    return ";".join(f"{each.name}{each.index}({each.fault})" for each in node.conf.hardware.devices if each.fault)


def _used_outside(node: NodeInfo) -> str:
    users = node.status.outside_use
    devices = enumerate(node.conf.hardware.devices)
    return ";".join(f"{each.name}{each.index}({users[position]})" for position, each in devices if position in users)


def _enforced(node: NodeInfo) -> str:
    """Empty until the node has said."""
    return "" if node.facts.enforced is None else ",".join(node.facts.enforced) or "none"


def _gpu_memory(node: NodeInfo) -> str:
    return ",".join(dict.fromkeys(str(each.memory) for each in node.conf.hardware.devices if each.memory))


def registered(node: NodeInfo) -> bool:
    return bool(node.facts.start_time)


def _features(node: NodeInfo) -> str:
    return ",".join(node.conf.hardware.features)


def active_features(node: NodeInfo) -> tuple[str, ...]:
    return node.conf.active_features(node.status.active)


def _state_rank(node: NodeInfo) -> tuple[int, str]:
    return list(NODE_CODES).index(node_state(node)), node_mark(node)


def _reason_user(node: NodeInfo) -> str:
    return user_name(node.status.reason_uid) if node.status.reason else ""


def _stamped_reason(node: NodeInfo) -> str:
    status = node.status
    stamp = f" [{_reason_user(node)}@{format_time(status.reason_time)}]" if status.reason_time else ""
    return status.reason and status.reason + stamp


def _job_size(partition: PartitionConf) -> str:
    least = max(partition.min_nodes, 1)
    return str(least) if least == partition.max_nodes else f"{least}-{partition.max_nodes or 'infinite'}"


NODE_FIELDS: FieldTable[NodeInfo] = FieldTable(
    Field("AllocMem", "ALLOCMEM", lambda n: n.used_memory),
    unset_field("Cluster", "CLUSTER", "N/A", "V"),
    Field("Comment", "COMMENT", lambda n: n.status.comment),
    Field("Cores", "CORES", lambda n: n.conf.hardware.cores_per_socket, "Y"),
    Field("CPUs", "CPUS", lambda n: n.conf.hardware.cpus, "c"),
    Field("CPUsLoad", "CPU_LOAD", lambda n: n.facts.load if registered(n) else None, "O", "N/A", "{:.2f}".format),
    Field("Disk", "TMP_DISK", lambda n: n.conf.hardware.tmp_disk, "d"),
    Field("Extra", "EXTRA", lambda n: n.status.extra),
    Field("Features", "AVAIL_FEATURES", _features, "f"),
    Field("features_act", "ACTIVE_FEATURES", lambda n: ",".join(active_features(n)), "b"),
    Field("FreeMem", "FREE_MEM", lambda n: n.facts.free_memory if registered(n) else None, "e", "N/A"),
    Field("Gres", "GRES", lambda n: n.conf.gres, "G"),
    Field("GresUsed", "GRES_USED", used_gres),
    Field("Memory", "MEMORY", lambda n: n.conf.hardware.memory, "m"),
    Field("NodeAddr", "NODE_ADDR", lambda n: n.conf.address, "o"),
    Field("NodeHost", "HOSTNAMES", lambda n: n.conf.hostname, "n"),
    Field("Port", "PORT", lambda n: n.conf.port),
    Field("Reason", "REASON", lambda n: n.status.reason, "E", "none"),
    Field("Reservation", "RESERVATION", lambda n: n.reservation, "i", ""),
    Field("Sockets", "SOCKETS", lambda n: n.conf.hardware.sockets, "X"),
    Field("StateCompact", "STATE", lambda n: NODE_CODES[node_state(n)] + node_mark(n), "t", "n/a", order=_state_rank),
    Field("StateComplete", "STATECOMPLETE", lambda n: "+".join(n.state).lower(), unset="n/a"),
    Field("StateLong", "STATE", lambda n: node_state(n) + node_mark(n), "T", "n/a", order=_state_rank),
    Field("Threads", "THREADS", lambda n: n.conf.hardware.threads_per_core, "Z"),
    time_field("TimeStamp", "TIMESTAMP", lambda n: n.status.reason_time if n.status.reason else 0, "H", "Unknown"),
    Field("User", "USER", _reason_user, "u", "Unknown"),
    Field(
        "UserLong", "USER", lambda n: n.status.reason and f"{_reason_user(n)}({n.status.reason_uid})", "U", "Unknown"
    ),
    Field("Version", "VERSION", lambda n: SLURM_VERSION if registered(n) else None, "v", "N/A"),
    Field("Weight", "WEIGHT", lambda n: n.conf.weight, "w"),
    Field("Devices", "DEVICES", lambda n: format_devices(n.used_gres), extension=True),
    Field("GpuMem", "GPU_MEM", _gpu_memory, extension=True),
    Field("Labels", "LABELS", lambda n: format_labels(labels(n)), extension=True),
    Field("Enforces", "ENFORCES", _enforced, extension=True),
    Field("GresUsedOutside", "GRES_USED_OUTSIDE", _used_outside, extension=True),
    Field("WithdrawnGres", "WITHDRAWN_GRES", _withdrawn, extension=True),
    Field("AllocTRES", "", lambda n: SizeFormat().tres(used_tres(n)), unset=""),
    Field("Arch", "", lambda n: n.facts.arch),
    Field("Boards", "", lambda n: n.conf.hardware.boards),
    time_field("BootTime", "", lambda n: n.facts.boot_time, unset="None"),
    Field("CfgTRES", "", lambda n: SizeFormat().tres(_configured_tres([n]))),
    Field("CPUAlloc", "", lambda n: n.used_cpus),
    Field("InstanceId", "", lambda n: n.status.instance_id),
    Field("InstanceType", "", lambda n: n.status.instance_type),
    time_field("LastBusyTime", "", lambda n: n.last_busy, unset="Unknown"),
    unset_field("MCS_label", "", "N/A"),
    Field("MemSpecLimit", "", lambda n: n.conf.hardware.reserved_memory or None),
    Field("NodeName", "", lambda n: n.conf.name),
    Field("NodeType", "NODE_TYPE", lambda n: n.conf.type, extension=True),
    Field("LeaseEnd", "LEASE_END", lambda n: format_time(n.status.lease) if n.status.lease else "", extension=True),
    Field("OS", "", lambda n: n.facts.os),
    unset_field("Owner", "", "N/A"),
    Field("Partitions", "", lambda n: ",".join(n.partitions)),
    time_field("ResumeAfterTime", "", lambda n: n.status.resume_time, unset="None"),
    time_field("SlurmdStartTime", "", lambda n: n.facts.start_time, unset="None"),
    Field("StampedReason", "", _stamped_reason),
    Field("StateFlags", "", lambda n: "+".join(n.state)),
)

PARTITION_FIELDS: FieldTable[PartitionConf] = FieldTable(
    Field("AllocNodes", "ALLOCNODES", lambda p: hostlist.compress(p.alloc_nodes), "S", "all"),
    Field("Available", "AVAIL", lambda p: p.state.lower()[:5], "a"),
    duration_field("DefaultTime", "DEFAULTTIME", lambda p: p.default_time, "L", "n/a"),
    Field("Groups", "GROUPS", lambda p: ",".join(p.allow_groups), "g", "all"),
    Field("MaxCPUsPerNode", "MAX_CPUS_PER_NODE", lambda p: p.max_cpus_per_node, "B", "UNLIMITED"),
    Field("OverSubscribe", "OVERSUBSCRIBE", lambda p: p.oversubscribe, "h"),
    Field("Partition", "PARTITION", lambda p: p.name + "*" * p.default, "P", "n/a", order=lambda p: p.name),
    Field("PartitionName", "PARTITION", lambda p: p.name, "R", "n/a"),
    Field("PreemptMode", "PREEMPT_MODE", lambda p: ",".join(p.preempt_mode or ()).upper(), "M", "OFF"),
    Field("PriorityJobFactor", "PRIO_JOB_FACTOR", lambda p: p.job_factor, "I"),
    Field("PriorityTier", "PRIO_TIER", lambda p: p.priority_tier, "p", aliases=("Priority",)),
    Field("Root", "ROOT", lambda p: "yes" if p.root_only else "no", "r"),
    Field("Size", "JOB_SIZE", _job_size, "s", order=lambda p: p.max_nodes),
    duration_field("Time", "TIMELIMIT", lambda p: p.max_time, "l", "infinite"),
)
