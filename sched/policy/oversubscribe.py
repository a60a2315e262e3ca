"""What a node offers a job, where that depends on who else is there."""

from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.sched.allocator.cpu_caps import headroom_counters, within_cpu_caps
from batchyard.sched.model.bitmaps import Bits, overlap_levels
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import ResourceRequest, Resources
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.sched_class import SchedClass


class Holder(NamedTuple):
    job: int
    planned: SchedClass | None  # None for a job that runs
    resources: Resources


def jobs_per_cpu(partition: PartitionConf | None, request: ResourceRequest) -> int:
    """How many of the partition's jobs may have each of this one's CPUs; 0 if it shares them with nobody."""
    if not partition or partition.oversubscribe == "NO":
        return 0
    mode, _, jobs = partition.oversubscribe.partition(":")
    return int(jobs) if mode == "FORCE" or (request.oversubscribe and request.exclusive != "NODE") else 0


def free_for(cluster: ClusterState, job: Job, sched_class: SchedClass, node: Node, holders: list[Holder]) -> Resources:
    """Asked where the sched_class or that of a planned holder is `choosy`, or the node has `guards`."""
    for holder in holders:
        guards = (
            holder.planned.resolved.request.exclusive == "USER"
            if holder.planned
            else holder.job in node.exclusive_user_jobs
        )
        if (guards or sched_class.resolved.request.exclusive == "USER") and cluster.jobs[
            holder.job
        ].owner.uid != job.owner.uid:
            return Resources()
    free, rules = node.resources.total.without([holder.resources for holder in holders]), sched_class.resolved.rules
    if sched_class.jobs_per_cpu:
        free = replace(free, cpus=Bits(node.resources.total.cpus & ~_closed_cpus(cluster, sched_class, holders)))
    if rules.has_cpu_caps:
        used = 0
        for holder in holders:
            used |= holder.resources.cpus if _partition(cluster, holder) == sched_class.partition else 0
        free = _capped(free, sched_class, node, used)
    return free


def _capped(free: Resources, sched_class: SchedClass, node: Node, used: int) -> Resources:
    """A job that shares may take the partition's CPUs again, so there the cap is on which CPUs, and not how many."""
    rules, machine = sched_class.resolved.rules, node.resources.node_class
    if sched_class.jobs_per_cpu and used:
        cpus = free.cpus & used | within_cpu_caps(rules, machine, used, free.cpus & ~used)
        free, used = replace(free, cpus=Bits(cpus)), 0
    return replace(free, counters=free.counters | headroom_counters(rules, machine, used))


def _partition(cluster: ClusterState, holder: Holder) -> str:
    return holder.planned.partition if holder.planned else cluster.jobs[holder.job].partition


def _closed_cpus(cluster: ClusterState, sched_class: SchedClass, holders: list[Holder]) -> int:
    """Each partition counts only its own jobs, except under select/linear. Tiers never mix."""
    closed, counted = 0, []
    for holder in holders:
        partition = cluster.node_table.partitions.get(_partition(cluster, holder))
        shares = jobs_per_cpu(partition, cluster.jobs[holder.job].spec.request)
        if not (shares and partition and partition.priority_tier == sched_class.tier):
            closed |= holder.resources.cpus
        elif partition.name == sched_class.partition or cluster.rules.whole_node:
            counted.append(holder.resources.cpus)
    return closed | sum(overlap_levels(counted)[sched_class.jobs_per_cpu - 1 : sched_class.jobs_per_cpu])
