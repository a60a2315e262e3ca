"""What a partition and the cluster add to a request: defaults, and the rules by which it is placed."""

from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.conf.values.gres import GPU
from batchyard.sched.model.resolved_request import ANY_NUMBER, AllocationRules
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.state.cluster import ClusterState


class MemoryLimits(NamedTuple):
    per_cpu: int
    per_node: int


def memory_limits(cluster: ClusterState, partition: PartitionConf) -> MemoryLimits:
    source = partition if partition.max_mem_per_cpu or partition.max_mem_per_node else cluster.settings
    return MemoryLimits(source.max_mem_per_cpu or 0, source.max_mem_per_node or 0)


def min_gpu_share(cluster: ClusterState, partition: PartitionConf) -> Decimal:
    return cluster.settings.min_gpu_share if partition.min_gpu_share is None else partition.min_gpu_share


def with_more_cpus(request: ResourceRequest, most: int) -> ResourceRequest:
    """More memory to a CPU than MaxMemPerCPU becomes the same memory over more CPUs."""
    if not 0 < most < (size := request.mem_per_cpu or 0):
        return request
    factor, name = -(-size // most), "cpus_per_gpu" if request.cpus_per_gpu else "cpus_per_task"
    cpus = min(ANY_NUMBER, factor * (getattr(request, name) or 1))
    return replace(request, mem_per_cpu=-(-size // factor), **{name: cpus})


def partition_rules(cluster: ClusterState, partition: PartitionConf) -> AllocationRules:
    """A partition's own SelectTypeParameters count only where the cluster hands out cores or sockets."""
    rules, limits = cluster.rules, memory_limits(cluster, partition)
    own = (
        (partition.select_parameters,) if partition.select_parameters and rules.by_core and not rules.whole_node else ()
    )
    return replace(
        rules,
        by_socket=any(flag.startswith("cr_socket") for flag in own or cluster.settings.select_parameters),
        count_memory=own[0].endswith("memory") if own else rules.count_memory,
        max_cpus_per_node=partition.max_cpus_per_node,
        max_cpus_per_socket=partition.max_cpus_per_socket,
        max_mem_per_node=limits.per_node,
        max_mem_per_cpu=limits.per_cpu,
        min_gpu_share=min_gpu_share(cluster, partition),
    )


def with_defaults(
    cluster: ClusterState, partition: PartitionConf, rules: AllocationRules, request: ResourceRequest
) -> ResourceRequest:
    sources = (partition, cluster.settings)
    gpus = bool(request.ntasks_per_gpu) or any(item.name == GPU and item.count for item in request.gres)
    if gpus and not (request.cpus_per_task or request.cpus_per_gpu):
        request = replace(request, cpus_per_gpu=next(filter(None, (s.default_cpus_per_gpu for s in sources)), 0))
    if (request.mem_per_node, request.mem_per_cpu, request.mem_per_gpu) == (None, None, None):
        defaults = [("mem_per_gpu", source.default_mem_per_gpu) for source in sources if gpus]
        for source in sources:
            defaults += [("mem_per_cpu", source.default_mem_per_cpu), ("mem_per_node", source.default_mem_per_node)]
        # As in Slurm: where memory is counted and nobody says how much, a job takes all that its nodes have.
        name, size = next((pair for pair in defaults if pair[1]), ("mem_per_node", 0))
        if not size and rules.count_memory:
            name, size = _most_memory(cluster, partition, rules)
        if size or rules.count_memory:
            request = replace(request, **{name: size})
    if rules.by_core and "cr_one_task_per_core" in cluster.settings.select_parameters:
        request = replace(request, ntasks_per_core=request.ntasks_per_core or 1)
    if partition.exclusive != "NO" and request.exclusive != "NODE":
        request = replace(request, exclusive=partition.exclusive)
    if partition.min_nodes > max(1, request.min_nodes) and not request.max_nodes:
        request = replace(request, min_nodes=partition.min_nodes)
    return with_more_cpus(request, rules.max_mem_per_cpu)


def _most_memory(cluster: ClusterState, partition: PartitionConf, rules: AllocationRules) -> tuple[str, int]:
    """All that it may have, and that every node could give."""
    if not (rules.max_mem_per_node or rules.max_mem_per_cpu):
        return "mem_per_node", 0
    machines = [
        machine
        for machine, bits in cluster.node_table.node_classes.items()
        if bits & cluster.node_table.partition_nodes[partition.name]
    ]
    if rules.max_mem_per_node:
        return "mem_per_node", min([rules.max_mem_per_node, *(each.total.memory for each in machines)])
    sizes = (max(1, each.total.memory // each.hardware.cpus) for each in machines)
    return "mem_per_cpu", min([rules.max_mem_per_cpu, *sizes])
