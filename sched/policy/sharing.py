"""What a node offers a job, where that depends on who else is there."""

from typing import NamedTuple

from batchyard.sched.fleet import Node
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Resources
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.world import World


class Holder(NamedTuple):
    job: int
    planned: Shape | None  # None for a job that runs
    resources: Resources


def free_for(world: World, job: Job, shape: Shape, node: Node, holders: list[Holder]) -> Resources:
    """Asked where the shape or that of a planned holder is `choosy`, or the node has `guards`."""
    for holder in holders:
        guards = holder.planned.demand.request.exclusive == "USER" if holder.planned else holder.job in node.guards
        if (guards or shape.demand.request.exclusive == "USER") and world.jobs[holder.job].owner.uid != job.owner.uid:
            return Resources()
    return node.pool.total.without([holder.resources for holder in holders])
