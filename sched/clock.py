"""Moves the core's recorded times when the clock is set."""

from msgspec.structs import replace

from batchyard.sched.availability import set_status
from batchyard.sched.model.events import SaveStep
from batchyard.sched.state.cluster import ClusterState

_MOMENTS = [
    f"{name}_time" for name in ("submit", "eligible", "accrue", "start", "end", "suspend", "preempt", "grace_end")
]
_MOMENTS += ["array_start_time"]
_NODE_MOMENTS = "power_time", "lease", "resume_time"


def shift_clock(cluster: ClusterState, seconds: float) -> None:
    """What has happened moves with the clock, so durations stay; --begin and --deadline do not."""
    cluster.now += seconds
    cluster.boot_time += seconds
    cluster.waiters.attach_deadlines = {job: time + seconds for job, time in cluster.waiters.attach_deadlines.items()}
    for job in cluster.jobs.values():
        for name in _MOMENTS + ["not_before"] * (job.not_before != job.spec.begin):
            if time := getattr(job, name):
                setattr(job, name, time + seconds)
        cluster.mark_dirty(job)
    cluster.recheck_all(cluster.jobs)
    for allocation in cluster.allocations.values():
        for step in allocation.steps.values():
            step.start_time += seconds
            cluster.effects.append(SaveStep(step))
    for node in cluster.node_table.by_index:
        node.last_busy = node.last_busy and node.last_busy + seconds
        moved = {name: time + seconds for name in _NODE_MOMENTS if (time := getattr(node.status, name))}
        set_status(cluster, node, replace(node.status, **moved))
    for policy in cluster.subsystems:
        policy.on_clock_shift(seconds)
