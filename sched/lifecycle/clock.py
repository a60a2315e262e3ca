"""Moves the core's recorded times when the system's clock is set."""

from msgspec.structs import replace

from batchyard.sched.lifecycle.node_transitions import update_status
from batchyard.sched.model.events import SaveStep
from batchyard.sched.model.job import Job
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node

# In each of these fields, 0 stands for no time.
_JOB_TIMES = (
    "submit_time",
    "eligible_time",
    "accrue_time",
    "start_time",
    "end_time",
    "suspend_time",
    "preempt_time",
    "grace_end_time",
    "array_start_time",
)
_NODE_TIMES = ("power_time", "lease_end", "resume_time")


def shift_clock(cluster: ClusterState, seconds: float) -> None:
    """What has happened moves with the clock, so that durations stay. --begin and --deadline do not move."""
    cluster.now += seconds
    cluster.boot_time += seconds
    for job_id in cluster.waiters.attach_deadlines:
        cluster.waiters.attach_deadlines[job_id] += seconds
    for job in cluster.jobs.values():
        _shift_job(job, seconds)
        cluster.mark_dirty(job)
    cluster.recheck_all(cluster.jobs)
    for allocation in cluster.allocations.values():
        for step in allocation.steps.values():
            if step.start_time:
                step.start_time += seconds
                cluster.effects.append(SaveStep(step))
    for node in cluster.node_table.by_index:
        _shift_node(cluster, node, seconds)
    cluster.statistics.on_clock_shift(seconds)
    for subsystem in cluster.subsystems:
        subsystem.on_clock_shift(seconds)


def _shift_job(job: Job, seconds: float) -> None:
    for name in _JOB_TIMES:
        if time := getattr(job, name):
            setattr(job, name, time + seconds)
    job.resizes = tuple(replace(resize, time=resize.time + seconds) for resize in job.resizes)
    if job.not_before and job.not_before != job.spec.begin:
        job.not_before += seconds


def _shift_node(cluster: ClusterState, node: Node, seconds: float) -> None:
    if node.last_busy:
        node.last_busy += seconds
    times = {name: getattr(node.status, name) for name in _NODE_TIMES}
    update_status(cluster, node, **{name: time + seconds for name, time in times.items() if time})
