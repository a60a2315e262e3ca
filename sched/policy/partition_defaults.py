"""Finds what a partition adds to a job's request, for the record that the queries show."""

from math import ceil

from msgspec.structs import replace

from batchyard.conf.records import Hardware
from batchyard.conf.values.gres import GPU
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.partition_defaults import PartitionDefaults, names_memory
from batchyard.sched.model.resolved_request import ResolvedRequest, minimum_resources
from batchyard.sched.policy.partitions import sched_class_in
from batchyard.sched.state.cluster import ClusterState


def partition_defaults(cluster: ClusterState, spec: JobSpec) -> PartitionDefaults:
    node_table = cluster.node_table
    partition = node_table.partitions[spec.partitions[0]]
    members = node_table.partition_nodes[partition.name]
    node_classes = [node_class for node_class, nodes in node_table.node_classes.items() if nodes & members]
    resolved = sched_class_in(cluster, spec, partition).resolved
    filled_in = resolved.request
    defaults = PartitionDefaults(
        cpus_per_gpu=0 if spec.request.cpus_per_gpu else filled_in.cpus_per_gpu,
        node_memory=min((each.total.memory for each in node_classes), default=0),
        min_nodes=_min_nodes(resolved, [each.hardware for each in node_classes]),
    )
    if names_memory(spec.request):
        return defaults
    if not names_memory(filled_in) and not resolved.rules.count_memory:  # nothing keeps it from using all the memory
        return replace(defaults, mem_per_node=0)
    return replace(
        defaults,
        mem_per_node=filled_in.mem_per_node,
        mem_per_cpu=filled_in.mem_per_cpu,
        mem_per_gpu=filled_in.mem_per_gpu,
    )


def _min_nodes(resolved: ResolvedRequest, hardware: list[Hardware]) -> int:
    """How many of the largest nodes the request needs, or 0 if one is enough."""
    minimum = minimum_resources(resolved.request)
    node_cpus = max((each.cpus for each in hardware), default=1)
    nodes = ceil(minimum.cpus / node_cpus)
    if gpus := sum(item.count for item in minimum.gres if item.name == GPU):
        node_gpus = max((sum(device.name == GPU for device in each.devices) for each in hardware), default=0)
        nodes = max(nodes, ceil(gpus / node_gpus) if node_gpus else 0)
    return min(nodes, resolved.max_nodes) if nodes > 1 else 0
