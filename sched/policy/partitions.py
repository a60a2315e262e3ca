"""Who may use a partition, and for what. Each rule gives both a refusal at submission and a reason to wait."""

from decimal import Decimal
from math import ceil
from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.conf.values.sizes import format_amount
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.job import Identity, JobSpec
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_GRES, BAD_NODE_COUNT, BAD_PARTITION, TOO_MANY_CPUS, Refused
from batchyard.sched.model.resolved_request import AllocationRules, GresRequest, ResolvedRequest, minimum_resources
from batchyard.sched.model.resources import ResourceRequest, device_capacity
from batchyard.sched.policy import sched_classes
from batchyard.sched.policy.sched_classes import memory_limits, min_gpu_share, sched_class_of
from batchyard.sched.state.cluster import ClusterState

BAD_TIME_LIMIT = "Requested time limit is invalid (missing or exceeds some limit)"
CLOSED = ("DRAIN", "INACTIVE")  # to new jobs
CONFIG, NODE_LIMIT, TIME_LIMIT = "PartitionConfig", "PartitionNodeLimit", "PartitionTimeLimit"
_WAIVERS = (sched_classes.MAX_NODES, sched_classes.MIN_NODES, TIME_LIMIT)  # flags of a QOS


class PartitionViolation(NamedTuple):
    reason: str
    message: str
    detail: str


def requested_partitions(cluster: ClusterState, spec: JobSpec, kept: tuple[str, ...] = ()) -> list[PartitionConf]:
    """The highest tier first. One that is closed gives way to its Alternate, unless the job is in it already."""
    known = cluster.node_table.partitions
    names = spec.partitions or [partition.name for partition in known.values() if partition.default][-1:]
    if not names:
        raise Refused("No partition specified or system default partition", "name one with --partition")
    for name in names:
        if name not in known:
            raise Refused(BAD_PARTITION, f"invalid partition specified: {name} (there is {', '.join(known)})")
    chosen = dict.fromkeys(name if name in kept else _stand_in(known, name) for name in names)
    return sorted((known[name] for name in chosen), key=lambda partition: -partition.priority_tier)


def _stand_in(known: dict[str, PartitionConf], name: str) -> str:
    other = name
    for _ in known:  # alternates may form a ring
        if other not in known:
            break
        if known[other].state not in CLOSED:
            return other
        other = known[other].alternate
    return name


def waived_limits(cluster: ClusterState, spec: JobSpec) -> tuple[str, ...]:
    qos = cluster.assoc_mgr.qos.get(spec.qos)
    return tuple(flag for flag in _WAIVERS if flag in qos.flags) if qos and qos.flags else ()


def access_violation(
    cluster: ClusterState, partition: PartitionConf, spec: JobSpec, owner: Identity
) -> PartitionViolation | None:
    """These are refused whatever EnforcePartLimits says."""
    where, privileged = f"partition {partition.name}", owner.uid in cluster.auth.superusers
    if partition.disable_root_jobs and not owner.uid:
        return PartitionViolation(CONFIG, "Invalid user id", f"DisableRootJobs is set for {where}")
    if partition.root_only and not privileged:
        return PartitionViolation(CONFIG, ACCESS_DENIED, f"{where} is for root only")
    if partition.allow_groups and not privileged and set(partition.allow_groups).isdisjoint(owner.group_names):
        detail = f"{where} is for the groups {','.join(partition.allow_groups)}"
        return PartitionViolation(CONFIG, "User's group not permitted to use this partition", detail)
    if partition.alloc_nodes and not any(_is_host(cluster, name, spec.submit_host) for name in partition.alloc_nodes):
        return PartitionViolation(CONFIG, ACCESS_DENIED, f"this host is not among the AllocNodes of {where}")
    least = min_gpu_share(cluster, partition)
    if least and (problem := _small_share(cluster, partition, spec.request, least)):
        return PartitionViolation(CONFIG, BAD_GRES, f"{where} {problem}")
    return None


def _small_share(cluster: ClusterState, partition: PartitionConf, request: ResourceRequest, least: Decimal) -> str:
    """How the request breaks MinGpuShare. The allocator keeps shards off the GPUs of which they are too little."""
    for need in ResolvedRequest(request, AllocationRules()).gres:
        if not need.fractional or need.name not in (GPU, *SHARED_GRES):
            continue
        if least >= 1:
            return "hands out only whole GPUs (MinGpuShare=1)"
        whole = 1 if need.name == GPU else _coarsest_division(cluster, partition, need)
        if need.fraction_size < least * whole:
            problem = f"hands out no less than {format_amount(least)} of a GPU (MinGpuShare)"
            return problem if need.name == GPU else f"{problem}, which is {need.name}:{ceil(least * whole)}"
    return ""


def _coarsest_division(cluster: ClusterState, partition: PartitionConf, need: GresRequest) -> int:
    """The fewest shards or MPS shares that any suitable GPU of the partition is divided into; 0 if there is none."""
    machines = (
        machine
        for machine, bits in cluster.node_table.node_classes.items()
        if bits & cluster.node_table.partition_nodes[partition.name]
    )
    devices = (each.hardware.devices[at] for each in machines for at in set_bits(each.device_bits.get(need.kind, 0)))
    return min((device_capacity(device, need.name) for device in devices), default=0)


def _is_host(cluster: ClusterState, name: str, host: str) -> bool:
    node = cluster.node_table.nodes.get(name)
    return host in (name.partition(".")[0], node and node.conf.hostname.partition(".")[0])


def limit_violation(cluster: ClusterState, partition: PartitionConf, spec: JobSpec) -> PartitionViolation | None:
    """The limits that need no look at the nodes."""
    if (partition.allow_accounts or partition.deny_accounts) and not _takes_account(cluster, partition, spec):
        detail = f"partition {partition.name} does not take jobs of the account '{spec.account}'"
        return PartitionViolation(
            "AccountNotAllowed", "Invalid account or account/partition combination specified", detail
        )
    least, most = spec.time_min or spec.time_limit, partition.max_time
    if most and least is not None and not 0 < least <= most and TIME_LIMIT not in waived_limits(cluster, spec):
        return PartitionViolation(
            TIME_LIMIT, BAD_TIME_LIMIT, f"partition {partition.name} allows at most {format_duration(most)}"
        )
    if 0 < spec.request.max_nodes < partition.min_nodes and sched_classes.MIN_NODES not in waived_limits(cluster, spec):
        detail = f"partition {partition.name} allows no fewer than {partition.min_nodes} nodes"
        return PartitionViolation(NODE_LIMIT, BAD_NODE_COUNT, detail)
    too_wide = partition.max_nodes and minimum_resources(spec.request).nodes > partition.max_nodes
    return _too_wide(partition) if too_wide and sched_classes.MAX_NODES not in waived_limits(cluster, spec) else None


def _too_wide(partition: PartitionConf) -> PartitionViolation:
    return PartitionViolation(
        NODE_LIMIT, BAD_NODE_COUNT, f"partition {partition.name} allows at most {partition.max_nodes} nodes"
    )


def _takes_account(cluster: ClusterState, partition: PartitionConf, spec: JobSpec) -> bool:
    accounts = cluster.assoc_mgr.lineage(spec.account.lower())
    listed = not set(partition.allow_accounts or partition.deny_accounts).isdisjoint(accounts)
    return listed == bool(partition.allow_accounts)


def fit_violation(
    cluster: ClusterState, partition: PartitionConf, request: ResourceRequest, waived: tuple[str, ...]
) -> PartitionViolation | None:
    """For a request that does not fit: the limit of the partition without which it would, if there is one."""

    def fits_without(*limits: str) -> bool:
        return sched_class_of(cluster, partition.name, request, (*waived, *limits)).fits_when_idle

    where, node_table = f"partition {partition.name}", cluster.node_table
    if partition.max_nodes and fits_without(sched_classes.MAX_NODES):
        return _too_wide(partition)
    if (most := memory_limits(cluster, partition).per_node) and fits_without(
        sched_classes.MAX_NODES, sched_classes.MAX_MEMORY
    ):
        detail = f"{where} allows at most {most} MiB on a node"
        return PartitionViolation("MaxMemPerLimit", "Memory required by task is not available", detail)
    members, least = node_table.partition_nodes[partition.name], minimum_resources(request)
    cpus = sum(
        machine.hardware.cpus * (bits & members).bit_count() for machine, bits in node_table.node_classes.items()
    )
    too_small = least.cpus > cpus or least.nodes > members.bit_count()
    if too_small and not node_table.bitmap_of(request.nodelist) & ~members and fits_without(sched_classes.MEMBERS):
        if least.nodes > members.bit_count():
            return PartitionViolation(
                CONFIG, BAD_NODE_COUNT, f"it needs {least.nodes} nodes, but {where} has {members.bit_count()}"
            )
        return PartitionViolation(CONFIG, TOO_MANY_CPUS, f"it needs {least.cpus} CPUs, but {where} has {cpus}")
    return None
