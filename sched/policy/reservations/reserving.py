"""What reservations mean for a job."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Resources
from batchyard.sched.scheduling.queue import Lane, Wait
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.world import World


@dataclass(frozen=True, eq=False, slots=True)
class Access:
    """Jobs that have the same access should get the same object: backfill then tries only one of them."""

    nodes: int = -1
    withheld: dict[str, Resources] = field(default_factory=dict)  # from what is free; by node, or LICENSES


OPEN = Access()


def access(world: World, job: Job, shape: Shape, start: float, end: float) -> Access:
    return OPEN


def obstacle(world: World, job: Job, lane: Lane) -> Wait | None:
    """Asked of a job that could not start now. A Wait takes it out of the way, with no plan, until it is unparked."""
    return None


def boundaries(world: World, job: Job) -> Iterable[float]:
    """The times to come, in order, at which its access may grow."""
    return ()


def starts(world: World) -> Iterable[float]:
    """Of the reservations to come."""
    return ()
