"""Reads the latest run of a job, or of each task of an array, from the store."""

from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.job_selection import JobSelection, JobWithSteps
from batchyard.conf.values import ranges
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import JobRef


def latest_runs(rpc: RpcClient, ref: JobRef) -> list[JobWithSteps]:
    """In the order of the tasks, each with all its steps. There are none if the caller can see no such job."""
    if ranges.count(ref.tasks) == 1:
        return _latest_run_of_task(rpc, ref)
    listing = rpc.list_jobs(ListJobHistory((ref.id,)))
    runs = JobSelection([JobRef(ref.id, ref.tasks)] if ref.tasks else []).with_steps(listing)
    return sorted(runs, key=lambda run: run.job.tasks)


def _latest_run_of_task(rpc: RpcClient, ref: JobRef) -> list[JobWithSteps]:
    """The store knows a task only by its own id. Finding that spares the steps of all the other tasks."""
    selection = JobSelection([JobRef(ref.id, ref.tasks)])
    jobs = selection.jobs(rpc.list_jobs(ListJobHistory((ref.id,), steps=False)).jobs)
    if not jobs or not jobs[0].start_time:
        return [JobWithSteps(job, []) for job in jobs]
    return selection.with_steps(rpc.list_jobs(ListJobHistory((jobs[0].id,))))
