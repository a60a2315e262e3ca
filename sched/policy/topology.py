"""How long a job holds out for its --switches. The choice of switches is in allocator/switches.py."""

from msgspec.structs import replace

from batchyard.conf.values.integers import integer_parameter
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.state.cluster import ClusterState

_MAX_SWITCH_WAIT = 300


def switch_wait(cluster: ClusterState, spec: JobSpec) -> int:
    most = integer_parameter(cluster.settings.scheduler_parameters, "max_switch_wait", _MAX_SWITCH_WAIT)
    return most if spec.switch_wait is None else min(spec.switch_wait, most)


def with_switches_in_force(
    cluster: ClusterState, job: Job, request: ResourceRequest
) -> tuple[ResourceRequest, float | None]:
    """The request to queue it with, and the time at which it stops holding out."""
    if not request.switches:
        return request, None
    until = (job.eligible_time or cluster.now) + switch_wait(cluster, job.spec)
    return (request, until) if cluster.node_table.tree and cluster.now < until else (replace(request, switches=0), None)
