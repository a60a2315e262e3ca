"""Tries a job's pending steps again, in slices, after a change that may let one start.

Asynchronous steps go first, and then those of the sruns that wait.
"""

from batchyard.sched.lifecycle import async_steps, step_creation
from batchyard.sched.model.job import Job
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work


def retry_pending_steps(cluster: ClusterState, job: Job) -> None:
    """If a pass over them is under way, another follows it."""
    allocation = cluster.allocations[job.id]
    backlog_key = ("steps", job.id)
    if not (allocation.pending_steps or allocation.async_queues):
        allocation.retry_pending_steps = False
    elif not cluster.backlog.has_work_for(backlog_key):
        cluster.backlog.start(backlog_key, "waiting steps", _retry_until_unchanged(cluster, job.id), cluster.time_slice)


def _retry_until_unchanged(cluster: ClusterState, job_id: int) -> Work[None]:
    while (allocation := cluster.allocations.get(job_id)) and allocation.retry_pending_steps:
        allocation.retry_pending_steps = False
        job = cluster.jobs[job_id]
        yield from async_steps.start_those_that_fit(cluster, job, allocation)
        if allocation.pending_steps:
            yield from step_creation.retry_waiting_sruns(cluster, job, allocation)
