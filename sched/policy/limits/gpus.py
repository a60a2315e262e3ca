"""How GPU shares count against limits: as the whole GPUs that they touch.

A fraction of a GPU, its shards and its MPS shares all keep that GPU from being handed out whole. So a limit on
`gres/gpu`, or on one type of it, counts each touched GPU once, however many of the holder's jobs are on it. Billing,
fair share and the accounting records go on counting fractions.
"""

from collections.abc import Iterable
from math import ceil
from typing import NamedTuple

from batchyard.conf.values.gres import GPU, SHARED_GRES
from batchyard.sched.model.resolved_request import GresRequest, minimum_resources
from batchyard.sched.model.resources import NodeAllocation
from batchyard.sched.model.tres import Tres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass

ANY_TYPE = f"gres/{GPU}"


class GpuId(NamedTuple):
    node: str
    position: int  # in the node's hardware


SharedGpus = dict[str, dict[GpuId, float]]  # by TRES name, the fraction that a job has of each GPU that it shares


def shared_gpus(cluster: ClusterState, placement: Iterable[NodeAllocation]) -> SharedGpus:
    shared: SharedGpus = {}
    for share in placement:
        if not share.resources.fractions or share.node not in cluster.node_table.nodes:
            continue
        devices = cluster.node_table.nodes[share.node].resources.node_class.hardware.devices
        for part in share.resources.fractions:
            if part.device < len(devices) and devices[part.device].name == GPU:
                for name in _tres_names(devices[part.device].type):
                    shared.setdefault(name, {})[GpuId(share.node, part.device)] = float(part.amount) / part.whole
    return shared


def rounded_up(tres: Tres, shared: SharedGpus) -> Tres:
    """A job's TRES, with each GPU that it shares counted as a whole one."""
    for name, fractions in shared.items():
        whole = max(0, round(tres.get(name, 0) - sum(fractions.values())))
        tres = tres | {name: whole + len(fractions)}
    return tres


def share_needs(cluster: ClusterState, sched_class: SchedClass) -> list[GresRequest]:
    """Those of its needs that are met with parts of GPUs. A GPU that is only a count has no parts."""
    if GPU not in cluster.node_table.device_names:
        return []
    return [need for need in sched_class.resolved.gres if need.fractional and need.name in (GPU, *SHARED_GRES)]


def least_rounded_up(cluster: ClusterState, sched_class: SchedClass, tres: Tres) -> Tres:
    """The least TRES of a job that is not placed yet, with the fewest GPUs that its shares could touch."""
    amounts = {(item.name, item.type): item.count for item in minimum_resources(sched_class.resolved.request).gres}
    tres = dict(tres)
    for need in share_needs(cluster, sched_class):
        fraction, touched = 0.0, tres["node"]  # every node gives at least one piece
        if need.name == GPU:
            fraction = float(amounts[need.kind])
            pieces, pieces_per_gpu = ceil(amounts[need.kind] / need.unit), int(1 // need.unit)
            touched = max(touched, ceil(pieces / pieces_per_gpu))
        for name in _tres_names(need.type):
            tres[name] = round(tres.get(name, 0) - fraction + touched, 6)
    return tres


def joinable(cluster: ClusterState, sched_class: SchedClass, name: str, gpus: Iterable[GpuId]) -> Iterable[GpuId]:
    """Those of these GPUs that now have room for one of the job's shares that count as this TRES."""
    needs = [need for need in share_needs(cluster, sched_class) if name in _tres_names(need.type)]
    for gpu in gpus if needs else ():
        node = cluster.node_table.nodes[gpu.node]
        rests = [part for part in node.resources.free.fractions if part.device == gpu.position]
        has_room = any(rest.name == need.name and rest.amount >= need.unit for rest in rests for need in needs)
        if has_room and node.bit & sched_class.nodes:
            yield gpu


def _tres_names(gpu_type: str) -> tuple[str, ...]:
    return (ANY_TYPE, f"{ANY_TYPE}:{gpu_type.lower()}") if gpu_type else (ANY_TYPE,)
