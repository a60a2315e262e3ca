"""Finds what a new configuration would take from running jobs.

A job holds CPUs by id and devices by position, so a change of the conf can make those mean something else, or nothing.
The controller refuses such a conf, both at a reconfigure and at its start. A change of the hardware itself cannot be
refused: `node_failures.adopt_device_ids` deals with that.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache

from batchyard.conf.records import Config, Device
from batchyard.sched.allocator.node_resources import NodeClass
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import DeviceId, NodeStatus
from batchyard.sched.model.resources import GresAllocation, NodeAllocation, device_capacity
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import resolve_nodes

_MAX_LISTED = 10  # jobs, and nodes, in one message


def with_running_jobs(cluster: ClusterState, config: Config) -> str | None:
    """What this conf would take from the cluster's running jobs, in words; None if nothing."""
    statuses = {name: node.status for name, node in cluster.node_table.nodes.items()}
    return with_jobs(config, statuses, (cluster.jobs[job_id] for job_id in cluster.allocations))


def with_jobs(config: Config, statuses: dict[str, NodeStatus], jobs: Iterable[Job]) -> str | None:
    """As `with_running_jobs`, for stored records."""
    by_node: dict[str, dict[int, NodeAllocation]] = defaultdict(dict)  # and then by job id
    for job in jobs:
        if job.holds_nodes:
            for allocation in job.held_placement:
                by_node[allocation.node][job.id] = allocation
    hardware = {node.defined.name: node.defined.hardware for node in resolve_nodes(config, statuses)}
    node_class_of = cache(NodeClass)
    conflicts = []
    for name, allocations in by_node.items():
        if name not in hardware:
            conflicts.append(f"{name} is removed, but runs {_format_jobs(allocations)}")
            continue
        device_ids = statuses.get(name, NodeStatus()).device_ids
        for resource, job_ids in _lost_resources(node_class_of(hardware[name]), device_ids, allocations).items():
            conflicts.append(f"{name} loses {resource}, held by {_format_jobs(job_ids)}")
    if len(conflicts) > _MAX_LISTED:
        conflicts[_MAX_LISTED:] = [f"and {len(conflicts) - _MAX_LISTED} more"]
    return "; ".join(conflicts) or None


def _lost_resources(
    node_class: NodeClass, device_ids: tuple[DeviceId, ...], allocations: Mapping[int, NodeAllocation]
) -> dict[str, list[int]]:
    """For each kind of resource, the jobs that would lose some of it if their node became one of this class."""
    total = node_class.total
    losers = defaultdict(list)
    for job_id, allocation in allocations.items():
        if allocation.resources.cpus & ~total.cpus:
            losers["CPUs"].append(job_id)
        if not _keeps_gres(node_class, device_ids, allocation):
            losers["generic resources"].append(job_id)
    left = total.without(node_class.consumed(allocation.resources) for allocation in allocations.values())
    if any(count < 0 for count in left.counters.values()):
        losers["generic resources"] = [job_id for job_id, allocation in allocations.items() if allocation.gres]
    for job_id, allocation in allocations.items():
        if allocation.resources.memory > total.memory:
            losers["memory"].append(job_id)
    return losers


def _keeps_gres(node_class: NodeClass, device_ids: tuple[DeviceId, ...], allocation: NodeAllocation) -> bool:
    devices = node_class.hardware.devices
    for position in set_bits(allocation.resources.touched_devices):
        if position >= len(devices):
            return False
        if position < len(device_ids) and _has_other_files(devices[position], device_ids[position]):
            return False
    for fraction in allocation.resources.fractions:
        if fraction.whole != device_capacity(devices[fraction.device], fraction.name):
            return False
    return _gres_counts(node_class.gres_allocations(allocation.resources)) == _gres_counts(allocation.gres)


def _has_other_files(configured: Device, known: DeviceId) -> bool:
    return bool(known.files) and not set(configured.files) <= set(known.files)


def _gres_counts(allocations: Iterable[GresAllocation]) -> Counter[tuple[str, str, object]]:
    return Counter((gres.name, gres.type.lower(), gres.count) for gres in allocations)


def _format_jobs(job_ids: Iterable[int]) -> str:
    ordered = sorted(job_ids)
    listed = ",".join(map(str, ordered[:_MAX_LISTED]))
    if len(ordered) > _MAX_LISTED:
        return f"jobs {listed} and {len(ordered) - _MAX_LISTED} more"
    return f"job {listed}" if len(ordered) == 1 else f"jobs {listed}"
