"""Makes room for a job by evicting or suspending others."""

from batchyard.sched.model.job import Job
from batchyard.sched.policy.base import Policy
from batchyard.sched.scheduling.queue import Lane
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.world import World


class Preemption(Policy):
    pass


def precedence(world: World, job: Job, shape: Shape) -> int:
    """Higher comes first, whatever the priority."""
    return shape.tier


def make_room(world: World, job: Job, lane: Lane, nodes: int) -> bool:
    """Asked of a job that does not fit on these nodes. Says whether room was made at once, as by suspending."""
    return False


def resume(world: World) -> None:
    """Asked whenever `fleet.freed` has nodes, before any job is started on them."""
