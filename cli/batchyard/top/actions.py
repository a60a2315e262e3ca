"""What can be done to a job from `top`, as the choices of a question."""

import os
import sys
from functools import partial

from batchyard.cli.batchyard.top.dialogs import ActionChoice
from batchyard.client.process_context import process_context
from batchyard.client.rerun import rerun
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import format_job_ref
from batchyard.client.views.job_selection import exact_ref
from batchyard.sched.model.calls import KillJobs
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.replies import JobErrors, Refused


def cancel_choices(client: RpcClient, job: Job) -> list[ActionChoice]:
    choices = [ActionChoice("y", f"yes, cancel {_noun(job)}", partial(_cancel, client, exact_ref(job)))]
    if job.array_id:
        label = f"cancel all of the array {job.array_id}"
        choices.append(ActionChoice("a", label, partial(_cancel, client, JobRef(job.array_id))))
    return choices


def rerun_choices(client: RpcClient, job: Job) -> list[ActionChoice]:
    choices = [
        ActionChoice("y", f"yes, rerun {_noun(job)}", partial(_rerun, client, exact_ref(job), failed_only=False))
    ]
    if job.array_id:
        label = f"rerun every failed task of the array {job.array_id}"
        choices.append(ActionChoice("f", label, partial(_rerun, client, JobRef(job.array_id), failed_only=True)))
    return choices


def _noun(job: Job) -> str:
    if not job.array_id:
        return "this job"
    return "this task" if job.task_count == 1 else f"these {job.task_count:,} tasks"


def _cancel(client: RpcClient, ref: JobRef) -> list[str]:
    for _, refusal in client.call(KillJobs((ref,)), JobErrors).failures:
        raise Refused(refusal.message, refusal.detail)
    return [f"cancelled {format_job_ref(ref)}"]


def _rerun(client: RpcClient, ref: JobRef, failed_only: bool) -> list[str]:
    notes: list[str] = []
    context = process_context(sys.argv, notes.append, os.getpid())
    result = rerun(client, (ref,), context, failed_only=failed_only)
    return [*result.lines(), *notes]
