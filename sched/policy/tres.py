"""The TRES of a job, of a partition and of the cluster, as limits, usage and priority count them.

The sums themselves are in model/tres.py. This module adds what takes the cluster's state: a partition's billing
weights, and the hardware that a request could be placed on.
"""

from collections.abc import Iterable
from math import ceil

from batchyard.conf.records import Gres, PartitionConf
from batchyard.sched.model.bitmaps import ALL_BITS
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.tres import (
    JOB_COUNT,
    Tres,
    add_gres,
    add_licenses,
    placement_tres,
    requested_licenses,
    sum_tres,
    to_accounting_tres,
    weighted_billing,
)
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass


def allocated_tres(
    cluster: ClusterState, partition: PartitionConf | None, placement: Placement, licenses: Iterable[Gres] = ()
) -> Tres:
    """Return the TRES of a job that has this placement and these licenses."""
    tres = to_accounting_tres(placement_tres(placement, licenses), placement)
    tres[JOB_COUNT] = 1
    return _with_billing(cluster, partition, tres)


def min_tres(cluster: ClusterState, sched_class: SchedClass) -> Tres:
    """Return the TRES that a job of this class is sure to have, wherever it is placed."""
    resolved = sched_class.resolved
    request = resolved.request
    needed = minimum_resources(request)
    candidates = [each for each, nodes in cluster.node_table.node_classes.items() if nodes & sched_class.nodes]
    cpus_per_node = [node_class.hardware.cpus for node_class in candidates] or [needed.cpus]
    node_count = max(needed.nodes, resolved.min_nodes, ceil(needed.cpus / max(cpus_per_node)))

    cpus = needed.cpus
    if resolved.rules.whole_cpus:
        cpus = max(cpus, node_count * min(cpus_per_node))
    memory = needed.memory
    if request.mem_per_node:
        memory = node_count * request.mem_per_node
    elif request.mem_per_node == 0:  # all the memory of each node
        memory = node_count * min((node_class.total.memory for node_class in candidates), default=0)
    licenses = () if request.any_license else requested_licenses(request)

    tres = to_accounting_tres(sum_tres(cpus, memory, node_count, needed.gres, licenses))
    tres[JOB_COUNT] = 1
    return _with_billing(cluster, cluster.node_table.partitions.get(sched_class.partition), tres)


def total_tres(cluster: ClusterState, partition: PartitionConf | None = None) -> Tres:
    """Return all the TRES of a partition, or else of the cluster."""
    counted_nodes = cluster.node_table.partition_nodes[partition.name] if partition else ALL_BITS
    totals = sum_tres(0, 0, 0)
    for node_class, nodes in cluster.node_table.node_classes.items():
        per_node = sum_tres(node_class.hardware.cpus, node_class.total.memory, 1)
        add_gres(per_node, node_class.gres_allocations(node_class.total))
        per_node["gres/shard"] = sum(device.shards for device in node_class.hardware.devices)
        per_node["gres/mps"] = sum(device.mps for device in node_class.hardware.devices)
        node_count = (nodes & counted_nodes).bit_count()
        for name, count in per_node.items():
            if count:
                totals[name] = totals.get(name, 0) + count * node_count
    add_licenses(totals, cluster.settings.licenses)
    return _with_billing(cluster, partition, to_accounting_tres(totals))


def _with_billing(cluster: ClusterState, partition: PartitionConf | None, tres: Tres) -> Tres:
    if partition and partition.billing_weights:
        del tres["billing"]  # it is no term of its own sum
        tres["billing"] = weighted_billing(tres, partition.billing_weights, cluster.settings.priority_flags)
    return tres
