"""Who may use a partition, and for what.

Each rule gives a `PartitionViolation`, which serves both to refuse a submission and as the reason of a job that waits.
The rules come in three groups, which callers check in this order:

    access_violation   Who the job belongs to. All but AllowGroups refuse whatever EnforcePartLimits says.
    limit_violation    The limits that can be checked without looking at the nodes.
    fit_violation      For a request that fits nowhere in the partition: the limit that is to blame.
"""

from decimal import Decimal
from math import ceil
from typing import NamedTuple

from batchyard.conf.records import PartitionConf
from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.conf.values.sizes import format_amount
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.accounts import BAD_ACCOUNT
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.job import Identity, JobSpec
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_GRES, BAD_NODE_COUNT, BAD_PARTITION, TOO_MANY_CPUS, Refused
from batchyard.sched.model.resolved_request import AllocationRules, GresRequest, ResolvedRequest, minimum_resources
from batchyard.sched.model.resources import ResourceRequest, device_capacity
from batchyard.sched.policy import sched_classes
from batchyard.sched.policy.sched_classes import memory_limits, min_gpu_share, sched_class_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass

BAD_TIME_LIMIT = "Requested time limit is invalid (missing or exceeds some limit)"
CLOSED = ("DRAIN", "INACTIVE")  # the states in which a partition takes no new jobs

_MAX_TIME = "PartitionTimeLimit"  # the flag of a QOS that waives MaxTime
_WAIVING_QOS_FLAGS = (sched_classes.MAX_NODES, sched_classes.MIN_NODES, _MAX_TIME)


class PartitionViolation(NamedTuple):
    reason: PendingReason  # for a job that waits
    message: str  # for a submission that is refused: Slurm's words
    detail: str  # what is wrong, exactly


def requested_partitions(cluster: ClusterState, spec: JobSpec, kept: tuple[str, ...] = ()) -> list[PartitionConf]:
    """Return the partitions that the job names, or the default one, with the highest tier first.

    A closed partition gives way to its Alternate, unless it is among those `kept`, which the job is in already.
    """
    known = cluster.node_table.partitions
    names = spec.partitions or [partition.name for partition in known.values() if partition.default][-1:]
    if not names:
        raise Refused("No partition specified or system default partition", "name one with --partition")
    for name in names:
        if name not in known:
            raise Refused(BAD_PARTITION, f"invalid partition specified: {name} (there is {', '.join(known)})")
    chosen = dict.fromkeys(name if name in kept else _follow_alternates(known, name) for name in names)
    return sorted((known[name] for name in chosen), key=lambda partition: -partition.priority_tier)


def _follow_alternates(known: dict[str, PartitionConf], name: str) -> str:
    """Return the first open partition in the chain of Alternates that begins at `name`; or `name`, if none is open."""
    current = name
    for _ in known:  # the chain may be a ring
        if current not in known:
            break
        if known[current].state not in CLOSED:
            return current
        current = known[current].alternate
    return name


def time_limit(spec: JobSpec, partition: PartitionConf) -> int | None:
    """Return the time limit that the job has in the partition, or None for no limit.

    A limit beyond MaxTime is lowered to it if --time-min allows that.
    """
    if spec.time_limit is None:
        return partition.default_time or partition.max_time
    if partition.max_time and 0 < spec.time_min <= partition.max_time:
        return min(spec.time_limit or partition.max_time, partition.max_time)
    return spec.time_limit or None


def waived_limits(cluster: ClusterState, spec: JobSpec) -> tuple[str, ...]:
    """Return the flags by which the job's QOS overrides limits of partitions."""
    qos = cluster.assoc_mgr.qos.get(spec.qos)
    if not qos or not qos.flags:
        return ()
    return tuple(flag for flag in _WAIVING_QOS_FLAGS if flag in qos.flags)


def sched_class_in(cluster: ClusterState, spec: JobSpec, partition: PartitionConf) -> SchedClass:
    """Return the class of the job's request in the partition, without the limits that its QOS waives."""
    return sched_class_of(cluster, partition.name, spec.request, waived_limits(cluster, spec))


def submission_violation(
    cluster: ClusterState, partition: PartitionConf, spec: JobSpec, owner: Identity
) -> PartitionViolation | None:
    """Check the rules of access and the limits, as far as they refuse a job and do not make it wait."""
    if cluster.settings.enforce_part_limits == "NO":
        return _always_refused(cluster, partition, spec, owner)
    return access_violation(cluster, partition, spec, owner) or limit_violation(cluster, partition, spec)


def access_violation(
    cluster: ClusterState, partition: PartitionConf, spec: JobSpec, owner: Identity
) -> PartitionViolation | None:
    return _always_refused(cluster, partition, spec, owner) or _group_violation(cluster, partition, owner)


def _group_violation(cluster: ClusterState, partition: PartitionConf, owner: Identity) -> PartitionViolation | None:
    is_unrestricted = not partition.allow_groups or owner.uid in cluster.auth.superusers
    if is_unrestricted or not set(partition.allow_groups).isdisjoint(owner.group_names):
        return None
    detail = f"partition {partition.name} is for the groups {','.join(partition.allow_groups)}"
    return _config_violation("User's group not permitted to use this partition", detail)


def _always_refused(
    cluster: ClusterState, partition: PartitionConf, spec: JobSpec, owner: Identity
) -> PartitionViolation | None:
    """Check DisableRootJobs, RootOnly, AllocNodes and MinGpuShare."""
    where = f"partition {partition.name}"
    is_superuser = owner.uid in cluster.auth.superusers
    if partition.disable_root_jobs and owner.uid == 0:
        return _config_violation("Invalid user id", f"DisableRootJobs is set for {where}")
    if partition.root_only and not is_superuser:
        return _config_violation(ACCESS_DENIED, f"{where} is for root only")
    if partition.alloc_nodes and not any(_is_host(cluster, name, spec.submit_host) for name in partition.alloc_nodes):
        return _config_violation(ACCESS_DENIED, f"this host is not among the AllocNodes of {where}")
    min_share = min_gpu_share(cluster, partition)
    if min_share and (problem := _min_gpu_share_problem(cluster, partition, spec.request, min_share)):
        return _config_violation(BAD_GRES, f"{where} {problem}")
    return None


def _config_violation(message: str, detail: str) -> PartitionViolation:
    return PartitionViolation(PendingReason.PARTITION_CONFIG, message, detail)


def _is_host(cluster: ClusterState, name: str, short_hostname: str) -> bool:
    """Whether an entry of AllocNodes, which may be a host's name or a node's, stands for this host."""
    if short_hostname == name.partition(".")[0]:
        return True
    node = cluster.node_table.nodes.get(name)
    return node is not None and short_hostname == node.conf.hostname.partition(".")[0]


def _min_gpu_share_problem(
    cluster: ClusterState, partition: PartitionConf, request: ResourceRequest, min_share: Decimal
) -> str:
    """Return how the request breaks MinGpuShare, if it does.

    A request for shards passes if it is enough of some GPU. The allocator keeps it off the GPUs of which it is not.
    """
    for gres in ResolvedRequest(request, AllocationRules()).gres:
        if not gres.fractional or gres.name not in (GPU, *SHARED_GRES):
            continue
        if min_share >= 1:
            return "hands out only whole GPUs (MinGpuShare=1)"
        units_per_gpu = 1 if gres.name == GPU else _min_units_per_gpu(cluster, partition, gres)
        if gres.fraction_size < min_share * units_per_gpu:
            problem = f"hands out no less than {format_amount(min_share)} of a GPU (MinGpuShare)"
            if gres.name != GPU:
                problem += f", which is {gres.name}:{ceil(min_share * units_per_gpu)}"
            return problem
    return ""


def _min_units_per_gpu(cluster: ClusterState, partition: PartitionConf, gres: GresRequest) -> int:
    """Return the fewest shards or MPS shares that a suitable GPU of the partition has, or 0 if there is no such GPU."""
    partition_nodes = cluster.node_table.partition_nodes[partition.name]
    capacities = []
    for node_class, nodes in cluster.node_table.node_classes.items():
        if nodes & partition_nodes:
            for position in set_bits(node_class.device_bits.get(gres.kind, 0)):
                capacities.append(device_capacity(node_class.hardware.devices[position], gres.name))
    return min(capacities, default=0)


def limit_violation(cluster: ClusterState, partition: PartitionConf, spec: JobSpec) -> PartitionViolation | None:
    """Check AllowAccounts, DenyAccounts, MaxTime, MinNodes and MaxNodes."""
    if (partition.allow_accounts or partition.deny_accounts) and not _allows_account(cluster, partition, spec.account):
        detail = f"partition {partition.name} does not take jobs of the account '{spec.account}'"
        return PartitionViolation(PendingReason.ACCOUNT_NOT_ALLOWED, BAD_ACCOUNT, detail)

    shortest = spec.time_min or spec.time_limit  # 0 is unlimited, and None leaves it to the partition
    if partition.max_time and shortest is not None:
        too_long = not 0 < shortest <= partition.max_time
        if too_long and _MAX_TIME not in waived_limits(cluster, spec):
            detail = f"partition {partition.name} allows at most {format_duration(partition.max_time)}"
            return PartitionViolation(PendingReason.PARTITION_TIME_LIMIT, BAD_TIME_LIMIT, detail)

    too_few_nodes = 0 < spec.request.max_nodes < partition.min_nodes
    if too_few_nodes and sched_classes.MIN_NODES not in waived_limits(cluster, spec):
        detail = f"partition {partition.name} allows no fewer than {partition.min_nodes} nodes"
        return PartitionViolation(PendingReason.PARTITION_NODE_LIMIT, BAD_NODE_COUNT, detail)

    too_many_nodes = partition.max_nodes and minimum_resources(spec.request).nodes > partition.max_nodes
    if too_many_nodes and sched_classes.MAX_NODES not in waived_limits(cluster, spec):
        return _max_nodes_violation(partition)
    return None


def _allows_account(cluster: ClusterState, partition: PartitionConf, account: str) -> bool:
    """An account in AllowAccounts or DenyAccounts stands for those beneath it too."""
    lineage = set(cluster.assoc_mgr.account_lineage(account.lower()))
    if partition.allow_accounts:
        return not lineage.isdisjoint(map(str.lower, partition.allow_accounts))
    return lineage.isdisjoint(map(str.lower, partition.deny_accounts))


def _max_nodes_violation(partition: PartitionConf) -> PartitionViolation:
    detail = f"partition {partition.name} allows at most {partition.max_nodes} nodes"
    return PartitionViolation(PendingReason.PARTITION_NODE_LIMIT, BAD_NODE_COUNT, detail)


def fit_violation(
    cluster: ClusterState, partition: PartitionConf, request: ResourceRequest, waived: tuple[str, ...]
) -> PartitionViolation | None:
    """For a request that does not fit, find the limit of the partition without which it would, if there is one."""

    def fits_without(*limits: str) -> bool:
        return sched_class_of(cluster, partition.name, request, (*waived, *limits)).fits_when_idle

    where = f"partition {partition.name}"
    if partition.max_nodes and fits_without(sched_classes.MAX_NODES):
        return _max_nodes_violation(partition)

    max_memory = memory_limits(cluster, partition).per_node
    if max_memory and fits_without(sched_classes.MAX_NODES, sched_classes.MAX_MEMORY):
        detail = f"{where} allows at most {max_memory} MiB on a node"
        return PartitionViolation(PendingReason.MAX_MEM_PER_LIMIT, "Memory required by task is not available", detail)

    node_table = cluster.node_table
    partition_nodes = node_table.partition_nodes[partition.name]
    node_count = partition_nodes.bit_count()
    cpu_count = 0
    for node_class, nodes in node_table.node_classes.items():
        cpu_count += node_class.hardware.cpus * (nodes & partition_nodes).bit_count()
    needed = minimum_resources(request)
    if needed.nodes <= node_count and needed.cpus <= cpu_count:
        return None
    names_other_nodes = node_table.bitmap_of(request.nodelist) & ~partition_nodes
    if names_other_nodes or not fits_without(sched_classes.MEMBERS):
        return None
    if needed.nodes > node_count:
        return _config_violation(BAD_NODE_COUNT, f"it needs {needed.nodes} nodes, but {where} has {node_count}")
    return _config_violation(TOO_MANY_CPUS, f"it needs {needed.cpus} CPUs, but {where} has {cpu_count}")
