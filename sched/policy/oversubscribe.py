"""What a node offers a job, where that depends on who else is there.

Three things make it so: OverSubscribe, under which jobs share CPUs; --exclusive=user, under which a node is kept to one
user; and a partition's caps on CPUs, which count the CPUs of its other jobs.
"""

from msgspec import Struct
from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.allocator.cpu_caps import headroom_counters, within_cpu_caps
from batchyard.sched.model.bitmaps import Bits, overlap_levels, union
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import ResourceRequest, Resources
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.sched_class import SchedClass


class Cotenant(Struct):
    """A job that holds part of a node at some moment, now or to come."""

    job_id: int
    resources: Resources
    planned_as: SchedClass | None = None  # for a job that has yet to start


def jobs_per_cpu(partition: PartitionConf | None, request: ResourceRequest) -> int:
    """How many of the partition's jobs may have each CPU of this request; 0 if it shares them with nobody."""
    if not partition or partition.oversubscribe == "NO":
        return 0
    mode, _, job_count = partition.oversubscribe.partition(":")
    is_willing = request.oversubscribe and request.exclusive != "NODE"
    return int(job_count) if mode == "FORCE" or is_willing else 0


def free_for(
    cluster: ClusterState, job: Job, sched_class: SchedClass, node: Node, cotenants: list[Cotenant]
) -> Resources:
    """What the node offers the job beside these cotenants."""
    if _is_kept_to_another_user(cluster, job, sched_class, node, cotenants):
        return Resources()
    total = node.resources.total
    free = total.without([cotenant.resources for cotenant in cotenants])
    if sched_class.jobs_per_cpu:
        free = replace(free, cpus=Bits(total.cpus & ~_unsharable_cpus(cluster, sched_class, cotenants)))
    if sched_class.resolved.rules.has_cpu_caps:
        same_partition = (each for each in cotenants if _partition_name(cluster, each) == sched_class.partition)
        free = _with_cpu_caps(free, sched_class, node, union(each.resources.cpus for each in same_partition))
    return free


def _is_kept_to_another_user(
    cluster: ClusterState, job: Job, sched_class: SchedClass, node: Node, cotenants: list[Cotenant]
) -> bool:
    """Whether another user's job is there, and either that or this one has --exclusive=user."""
    excludes_others = sched_class.resolved.request.exclusive == "USER"
    for cotenant in cotenants:
        if cotenant.planned_as:
            is_exclusive = cotenant.planned_as.resolved.request.exclusive == "USER"
        else:
            is_exclusive = cotenant.job_id in node.exclusive_user_jobs
        other = cluster.jobs.get(cotenant.job_id, job)  # under --test-only, the job's other components have no records
        if (is_exclusive or excludes_others) and other.owner.uid != job.owner.uid:
            return True
    return False


def _unsharable_cpus(cluster: ClusterState, sched_class: SchedClass, cotenants: list[Cotenant]) -> int:
    """The CPUs of the jobs that do not share or are of another tier, and those that have all the jobs that they may.

    Each partition counts only its own jobs on a CPU, except under select/linear.
    """
    unsharable = 0
    counted = []
    for cotenant in cotenants:
        partition = cluster.node_table.partitions.get(_partition_name(cluster, cotenant))
        if cotenant.planned_as:
            shares_cpus = cotenant.planned_as.jobs_per_cpu
        else:
            shares_cpus = jobs_per_cpu(partition, cluster.jobs[cotenant.job_id].spec.request)
        if not (shares_cpus and partition and partition.priority_tier == sched_class.tier):
            unsharable |= cotenant.resources.cpus
        elif partition.name == sched_class.partition or cluster.rules.whole_node:
            counted.append(cotenant.resources.cpus)
    levels = overlap_levels(counted)
    if len(levels) >= sched_class.jobs_per_cpu:
        unsharable |= levels[sched_class.jobs_per_cpu - 1]
    return unsharable


def _with_cpu_caps(free: Resources, sched_class: SchedClass, node: Node, partition_cpus: int) -> Resources:
    """A job that shares may take the partition's CPUs again, so for it the cap says which CPUs, and not how many."""
    rules = sched_class.resolved.rules
    node_class = node.resources.node_class
    counted_cpus = partition_cpus
    if sched_class.jobs_per_cpu and partition_cpus:
        further_cpus = within_cpu_caps(rules, node_class, partition_cpus, free.cpus & ~partition_cpus)
        free = replace(free, cpus=Bits((free.cpus & partition_cpus) | further_cpus))
        counted_cpus = 0
    return replace(free, counters=free.counters | headroom_counters(rules, node_class, counted_cpus))


def _partition_name(cluster: ClusterState, cotenant: Cotenant) -> str:
    return cotenant.planned_as.partition if cotenant.planned_as else cluster.jobs[cotenant.job_id].partition
