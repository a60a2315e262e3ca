"""What jobs and nodes come to in trackable resources (TRES), and what that is billed as."""

from collections.abc import Iterable
from functools import lru_cache
from math import ceil

from batchyard.conf.records import Gres, PartitionConf
from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import GresAllocation, NodeAllocation, Placement
from batchyard.sched.model.tres import JOB_COUNT, Tres
from batchyard.sched.policy import licenses, partitions
from batchyard.sched.policy.sched_classes import sched_class_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import LICENSES, BackfillReservation


def held(
    cluster: ClusterState, partition: PartitionConf | None, placement: Placement, granted: Iterable[Gres] = ()
) -> Tres:
    tres: Tres = {JOB_COUNT: 1, "cpu": 0, "mem": 0, "node": len(placement)}
    for share in placement:
        tres["cpu"] += share.resources.cpus.bit_count()
        tres["mem"] += share.resources.memory
        _count(tres, "gres", share.gres)
    _count(tres, "license", granted)
    return _billed(cluster, partition, tres)


def planned(cluster: ClusterState, plan: BackfillReservation) -> Tres:
    nodes, shares = cluster.node_table.nodes, dict(plan.by_node)
    counters = shares.pop(LICENSES).counters if LICENSES in shares else {}
    placement = tuple(
        NodeAllocation(name, 1, each, nodes[name].resources.node_class.gres_allocations(each))
        for name, each in shares.items()
    )
    granted = (Gres(name, count=count) for name, count in counters.items())
    return held(cluster, cluster.node_table.partitions[plan.job_class.sched_class.partition], placement, granted)


def totals(cluster: ClusterState, partition: PartitionConf | None = None) -> Tres:
    """Of a partition, or of the cluster."""
    nodes = cluster.node_table.partition_nodes[partition.name] if partition else -1
    tres: Tres = {"cpu": 0, "mem": 0, "node": 0}
    for machine, bits in cluster.node_table.node_classes.items():
        each: Tres = {"cpu": machine.hardware.cpus, "mem": machine.total.memory, "node": 1}
        _count(each, "gres", machine.gres_allocations(machine.total))
        each["gres/shard"] = sum(device.shards for device in machine.hardware.devices)
        each["gres/mps"] = sum(device.mps for device in machine.hardware.devices)
        for name in filter(each.get, each):
            tres[name] = tres.get(name, 0) + each[name] * (bits & nodes).bit_count()
    _count(tres, "license", cluster.settings.licenses)
    return _billed(cluster, partition, tres)


def sched_class_in(cluster: ClusterState, spec: JobSpec, partition: PartitionConf) -> SchedClass:
    return sched_class_of(cluster, partition.name, spec.request, partitions.waived_limits(cluster, spec))


def least(cluster: ClusterState, sched_class: SchedClass) -> Tres:
    """What a job is sure to come to, wherever it is placed."""
    request, floor = sched_class.resolved.request, minimum_resources(sched_class.resolved.request)
    machines = [machine for machine, bits in cluster.node_table.node_classes.items() if bits & sched_class.nodes]
    sizes = [machine.hardware.cpus for machine in machines] or [floor.cpus]
    nodes = max(floor.nodes, sched_class.resolved.min_nodes, ceil(floor.cpus / max(sizes)))
    tres: Tres = {JOB_COUNT: 1, "cpu": floor.cpus, "mem": floor.memory, "node": nodes}
    if sched_class.resolved.rules.whole_cpus:
        tres["cpu"] = max(floor.cpus, nodes * min(sizes))
    if request.mem_per_node is not None:
        tres["mem"] = nodes * (request.mem_per_node or min((each.total.memory for each in machines), default=0))
    _count(tres, "gres", floor.gres)
    _count(tres, "license", () if request.any_license else licenses.requested_licenses(request))
    return _billed(cluster, cluster.node_table.partitions.get(sched_class.partition), tres)


def _count(tres: Tres, kind: str, items: Iterable[Gres | GresAllocation]) -> None:
    """A typed resource counts under its bare name too, and shards or MPS as the part of a GPU that they are."""
    for item in items:
        count = float(item.count)
        for name in _names(kind, item.name, item.type):
            tres[name] = tres.get(name, 0) + count
        if item.name in SHARED_GRES and isinstance(item, GresAllocation):
            for name in _names(kind, "gpu", item.type):
                tres[name] = tres.get(name, 0) + item.gpus


@lru_cache(maxsize=1024)
def _names(kind: str, name: str, type: str) -> tuple[str, ...]:
    bare = f"{kind}/{name}".lower()
    return (bare, f"{bare}:{type.lower()}") if type else (bare,)


def _billed(cluster: ClusterState, partition: PartitionConf | None, tres: Tres) -> Tres:
    if not (partition and partition.billing_weights):
        tres["billing"] = tres["cpu"]
        return tres
    flags = cluster.settings.priority_flags
    rivals: tuple[str, ...] = ()  # of these, only the dearest counts
    if "max_tres_gres" in flags or "max_tres" in flags:
        rivals = ("cpu", "mem", "node") + ("gres/",) * ("max_tres_gres" not in flags)
    costs = {name: weight * tres.get(name, 0) for name, weight in partition.billing_weights}
    dearest = max((cost for name, cost in costs.items() if name.startswith(rivals)), default=0)
    tres["billing"] = max(0, dearest + sum(cost for name, cost in costs.items() if not name.startswith(rivals)))
    return tres
