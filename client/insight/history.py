"""Reads the latest run of a job, or of each task of an array, from the store."""

from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.job_selection import JobSelection, JobWithSteps
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import JobRef


def latest_runs(rpc: RpcClient, ref: JobRef) -> list[JobWithSteps]:
    """In the order of the tasks, each with all its steps. There are none if the caller can see no such job."""
    listing = rpc.list_jobs(ListJobHistory((ref.id,)))
    runs = JobSelection([JobRef(ref.id, ref.tasks)]).with_steps(listing)
    return sorted(runs, key=lambda run: run.job.tasks)
