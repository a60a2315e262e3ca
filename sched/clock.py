"""Moves the core's recorded times when the clock is set."""

from msgspec.structs import replace

from batchyard.sched.availability import set_status
from batchyard.sched.model.events import SaveStep
from batchyard.sched.state.cluster import ClusterState

_MOMENTS = [f"{name}_time" for name in ("submit", "eligible", "accrue", "start", "end", "suspend", "preempt", "evict")]
_MOMENTS += ["array_start_time"]
_NODE_MOMENTS = "power_time", "lease", "resume_time"


def shift_clock(world: ClusterState, seconds: float) -> None:
    """What has happened moves with the clock, so durations stay; --begin and --deadline do not."""
    world.now += seconds
    world.boot_time += seconds
    world.abandoned = {job: time + seconds for job, time in world.abandoned.items()}
    for job in world.jobs.values():
        for name in _MOMENTS + ["not_before"] * (job.not_before != job.spec.begin):
            if time := getattr(job, name):
                setattr(job, name, time + seconds)
        world.save(job)
    world.revisit_all(world.jobs)
    for allocation in world.allocations.values():
        for step in allocation.steps.values():
            step.start_time += seconds
            world.effects.append(SaveStep(step))
    for node in world.fleet.by_index:
        node.last_busy = node.last_busy and node.last_busy + seconds
        moved = {name: time + seconds for name in _NODE_MOMENTS if (time := getattr(node.status, name))}
        set_status(world, node, replace(node.status, **moved))
    for policy in world.policies:
        policy.shift(seconds)
