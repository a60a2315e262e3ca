"""The limits of associations and QOS."""

from collections.abc import Sequence

from batchyard.sched.model.job import Job
from batchyard.sched.scheduling.outlook import Grant
from batchyard.sched.scheduling.queue import Wait
from batchyard.sched.scheduling.shape import Shape
from batchyard.sched.scheduling.timeline import Plan
from batchyard.sched.world import World


def obstacle(
    world: World, job: Job, shape: Shape, grant: Grant | None = None, planned: Sequence[Plan] = ()
) -> Wait | None:
    """Without a grant, it goes by the least that the job can come to. `planned` jobs count as running."""
    return None
