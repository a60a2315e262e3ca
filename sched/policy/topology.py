"""How long a job holds out for its --switches. The choice of switches is in allocator/switches.py."""

from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.values.integers import integer_parameter
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.state.cluster import ClusterState

_DEFAULT_MAX_SWITCH_WAIT = 300  # seconds


class SwitchesInForce(NamedTuple):
    request: ResourceRequest  # to queue the job with
    until: float | None  # when the job stops holding out, if it still does


def switch_wait(cluster: ClusterState, spec: JobSpec) -> int:
    """The seconds that the job asks to wait, within max_switch_wait."""
    max_wait = integer_parameter(cluster.settings.scheduler_parameters, "max_switch_wait", _DEFAULT_MAX_SWITCH_WAIT)
    return max_wait if spec.switch_wait is None else min(spec.switch_wait, max_wait)


def with_switches_in_force(cluster: ClusterState, job: Job, request: ResourceRequest) -> SwitchesInForce:
    """The request loses its --switches when the wait is over, and where there is no tree."""
    if not request.switches:
        return SwitchesInForce(request, None)
    until = (job.eligible_time or cluster.now) + switch_wait(cluster, job.spec)
    if cluster.node_table.tree and cluster.now < until:
        return SwitchesInForce(request, until)
    return SwitchesInForce(replace(request, switches=0), None)
