"""--select and --fallback: which of a job's label selectors are in force.

A job queues with the first of its selectors that nodes in service could meet. With --fallback-after, one more of those
joins each time that this delay has passed since the job became eligible.
"""

from math import ceil

from msgspec.structs import replace

from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.replies import BAD_ARGUMENT, Refused
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.policy.partitions import waived_limits
from batchyard.sched.policy.sched_classes import fits_within, sched_class_of
from batchyard.sched.state.cluster import ClusterState

# The limit on a job's selectors times its nodes. Whether the job fits is tried for all its selectors without a pause.
MAX_SELECTED_NODES = 2000
_SELECTORS_ALWAYS_ALLOWED = 2  # one selector and one fallback


def check_selector_count(cluster: ClusterState, request: ResourceRequest) -> None:
    if len(request.select) <= _SELECTORS_ALWAYS_ALLOWED:
        return
    nodes = _min_node_count(cluster, request)
    if len(request.select) * nodes > MAX_SELECTED_NODES:
        allowed = max(_SELECTORS_ALWAYS_ALLOWED, MAX_SELECTED_NODES // nodes)
        raise Refused(BAD_ARGUMENT, f"a job that needs {nodes} nodes has at most {allowed} selectors")


def _min_node_count(cluster: ClusterState, request: ResourceRequest) -> int:
    """How many nodes the request needs, were they all like the cluster's largest."""
    minimum = minimum_resources(request)
    hardware = [node_class.hardware for node_class in cluster.node_table.node_classes]
    max_cpus = max((each.cpus for each in hardware), default=1)
    max_devices = max((len(each.devices) for each in hardware), default=0) or 1
    whole_device_names = cluster.node_table.device_names - SHARED_GRES
    devices = sum(item.count for item in minimum.gres if item.name in whole_device_names)
    return max(minimum.nodes, ceil(minimum.cpus / max_cpus), ceil(devices / max_devices))


def with_selectors_in_force(
    cluster: ClusterState, job: Job, partition_names: list[str], waived: tuple[str, ...] = ()
) -> tuple[ResourceRequest, float | None]:
    """The request to queue the job with, and the time at which one more selector joins."""
    request = job.spec.request
    if len(request.select) < 2:
        return request, None

    def could_be_met(selector: str) -> bool:
        narrowed = replace(request, select=(selector,), switches=0)
        sched_classes = (sched_class_of(cluster, name, narrowed, waived) for name in partition_names)
        return any(fits_within(cluster, sched_class, cluster.node_table.in_service) for sched_class in sched_classes)

    possible = tuple(selector for selector in request.select if could_be_met(selector))
    if not possible:  # the job takes the nodes of whichever selector come back first
        return request, None
    if not job.spec.fallback_after:
        return replace(request, select=possible[:1]), None
    for count in range(1, len(possible)):
        next_fallback_time = job.eligible_time + count * job.spec.fallback_after
        if next_fallback_time > cluster.now:
            return replace(request, select=possible[:count]), next_fallback_time
    return replace(request, select=possible), None


def no_match_warning(cluster: ClusterState, spec: JobSpec) -> str:
    """A warning for the submitter of a job that no selector's nodes could run; empty for any other job."""
    if not spec.request.select:
        return ""
    request = replace(spec.request, switches=0)
    waived = waived_limits(cluster, spec)
    if any(sched_class_of(cluster, name, request, waived).fits_when_idle for name in spec.partitions):
        return ""
    selectors = " or ".join(f"'{selector}'" for selector in spec.request.select)
    return f"no nodes that match {selectors} could run this job; it waits until labels or nodes change"
