"""How long a job holds out for its --switches. The choice of switches is in allocator/switches.py."""

from msgspec.structs import replace

from batchyard.conf.flags import number_in
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.resources import Request
from batchyard.sched.state.cluster import ClusterState

_MAX_SWITCH_WAIT = 300


def wait(world: ClusterState, spec: JobSpec) -> int:
    most = number_in(world.settings.scheduler_parameters, "max_switch_wait", _MAX_SWITCH_WAIT)
    return most if spec.switch_wait is None else min(spec.switch_wait, most)


def in_force(world: ClusterState, job: Job, request: Request) -> tuple[Request, float | None]:
    """The request to queue it with, and the time at which it stops holding out."""
    if not request.switches:
        return request, None
    until = (job.eligible_time or world.now) + wait(world, job.spec)
    return (request, until) if world.fleet.tree and world.now < until else (replace(request, switches=0), None)
