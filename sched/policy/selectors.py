"""Which of a job's selectors are in force: the first that could be met, and with time the later ones too."""

from math import ceil

from msgspec.structs import replace

from batchyard.conf.values.gres import SHARED_GRES
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.replies import Refused
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.policy.partitions import waived_limits
from batchyard.sched.policy.sched_classes import fits_within, sched_class_of
from batchyard.sched.state.cluster import ClusterState

UNMATCHED = "NoMatchingNodes"
MAX_SELECTED_NODES = 2000  # a job's selectors times its nodes: whether it fits is tried for each selector, in one step


def check_size(cluster: ClusterState, request: ResourceRequest) -> None:
    """One selector and one fallback are always allowed."""
    if len(request.select) <= 2:
        return
    least, kinds = minimum_resources(request), [machine.hardware for machine in cluster.node_table.node_classes]
    max_cpus = max((each.cpus for each in kinds), default=1)
    max_devices = max((len(each.devices) for each in kinds), default=0) or 1
    devices = sum(item.count for item in least.gres if item.name in cluster.node_table.device_names - SHARED_GRES)
    nodes = max(least.nodes, ceil(least.cpus / max_cpus), ceil(devices / max_devices))
    if len(request.select) * nodes > MAX_SELECTED_NODES:
        most = max(2, MAX_SELECTED_NODES // nodes)
        raise Refused("Invalid argument", f"a job that needs {nodes} nodes has at most {most} selectors")


def in_force(
    cluster: ClusterState, job: Job, partitions: list[str], waived: tuple[str, ...] = ()
) -> tuple[ResourceRequest, float | None]:
    """The request to queue it with, and the time at which one more selector joins."""
    request, wait = job.spec.request, job.spec.fallback_after
    if len(request.select) < 2:
        return request, None
    cluster.selector_fallback_jobs.add(job.id)

    def could_run(selector: str) -> bool:
        shapes = (
            sched_class_of(cluster, name, replace(request, select=(selector,), switches=0), waived)
            for name in partitions
        )
        return any(fits_within(cluster, sched_class, cluster.node_table.in_service) for sched_class in shapes)

    if not (possible := tuple(filter(could_run, request.select))):  # it takes whichever comes back first
        return request, None
    count = 1
    while wait and count < len(possible) and job.eligible_time + count * wait <= cluster.now:
        count += 1
    later = job.eligible_time + count * wait if wait and count < len(possible) else None
    return replace(request, select=possible[:count]), later


def warning(cluster: ClusterState, spec: JobSpec) -> str:
    """For the submitter."""
    if not spec.request.select:
        return ""
    request, waived = replace(spec.request, switches=0), waived_limits(cluster, spec)
    if any(sched_class_of(cluster, name, request, waived).fits_when_idle for name in spec.partitions):
        return ""
    selectors = " or ".join(f"'{selector}'" for selector in spec.request.select)
    return f"no nodes that match {selectors} could run this job; it waits until labels or nodes change"
