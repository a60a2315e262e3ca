"""How fractions of GPUs count against limits: as the whole GPUs that they touch.

A fraction of a GPU, its shards and its MPS shares all keep that GPU from being handed out whole. So a limit on
`gres/gpu`, or on one type of it, counts each touched GPU once, however many of the group's jobs are on it. Billing,
fair share and the accounting records go on counting fractions.
"""

from collections.abc import Iterable, Iterator
from math import ceil

from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.sched.model.resolved_request import GresRequest, minimum_resources
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.tres import Tres, gpu_tres_names
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.limits import GpuId, SharedGpus
from batchyard.sched.state.sched_class import SchedClass


def shared_gpus_of(cluster: ClusterState, placement: Iterable[NodeAllocation]) -> SharedGpus:
    """Return the GPUs of which the placement has fractions. Nodes and devices that have gone are left out."""
    shared: SharedGpus = {}
    for allocation in placement:
        if not allocation.resources.fractions or allocation.node not in cluster.node_table.nodes:
            continue
        devices = cluster.node_table.nodes[allocation.node].resources.node_class.hardware.devices
        for fraction in allocation.resources.fractions:
            if fraction.device < len(devices) and devices[fraction.device].name == GPU:
                gpu = GpuId(allocation.node, fraction.device)
                for name in gpu_tres_names(devices[fraction.device].type):
                    shared.setdefault(name, {})[gpu] = float(fraction.amount) / fraction.whole
    return shared


def round_up_gpus(tres: Tres, shared: SharedGpus) -> Tres:
    """Return a placed job's TRES, with each GPU that it shares counted as a whole one."""
    for name, fractions in shared.items():
        whole_gpus = max(0, round(tres.get(name, 0) - sum(fractions.values())))
        tres = tres | {name: whole_gpus + len(fractions)}
    return tres


def round_up_min_gpus(cluster: ClusterState, sched_class: SchedClass, min_tres: Tres) -> Tres:
    """Return the minimum TRES of a job that is not placed yet, with the fewest GPUs that its fractions could touch."""
    amounts = {(item.name, item.type): item.count for item in minimum_resources(sched_class.resolved.request).gres}
    tres = dict(min_tres)
    for gres in _fractional_requests(cluster, sched_class):
        counted_already = 0.0  # shards and MPS shares are not yet among the GPUs
        touched = tres["node"]  # every node gives at least one piece
        if gres.name == GPU:
            counted_already = float(amounts[gres.kind])
            pieces = ceil(amounts[gres.kind] / gres.unit)
            pieces_per_gpu = int(1 // gres.unit)
            touched = max(touched, ceil(pieces / pieces_per_gpu))
        for name in gpu_tres_names(gres.type):
            tres[name] = round(tres.get(name, 0) - counted_already + touched, 6)
    return tres


def gpus_with_room(
    cluster: ClusterState, sched_class: SchedClass, tres_name: str, gpus: Iterable[GpuId]
) -> Iterator[GpuId]:
    """Yield those of these GPUs that now have room for one of the job's fractions that count as this TRES."""
    requests = [gres for gres in _fractional_requests(cluster, sched_class) if tres_name in gpu_tres_names(gres.type)]
    if not requests:
        return
    for gpu in gpus:
        node = cluster.node_table.nodes[gpu.node]
        if not node.bit & sched_class.nodes:
            continue
        free = [fraction for fraction in node.resources.free.fractions if fraction.device == gpu.position]
        if any(fraction.name == gres.name and fraction.amount >= gres.unit for fraction in free for gres in requests):
            yield gpu


def _fractional_requests(cluster: ClusterState, sched_class: SchedClass) -> list[GresRequest]:
    """Return the GRES requests that are met with fractions of GPUs."""
    if GPU not in cluster.node_table.device_names:  # a GPU that is only a count has no fractions
        return []
    return [gres for gres in sched_class.resolved.gres if gres.fractional and gres.name in (GPU, *SHARED_GRES)]
