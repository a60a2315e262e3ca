"""From what a user typed to the jobs that it means: ids, the name of a job, or nothing for the user's last job.

A text that reads as ids is taken as ids. A name means the user's last job of that name, and all of it if it is an
array. The last job is the one that was submitted last.
"""

import re
from collections.abc import Sequence

from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import parse_job_refs, parse_text
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import JobRef


def resolve_jobs(rpc: RpcClient, arguments: Sequence[str], uid: int) -> tuple[JobRef, ...]:
    """The jobs that the arguments name, of which there is at least one. Raises Failure."""
    if not arguments:
        return (_last_job(rpc, uid),)
    return tuple(ref for argument in arguments for ref in _resolve_argument(rpc, argument, uid))


def resolve_job(rpc: RpcClient, argument: str | None, uid: int) -> JobRef:
    """As `resolve_jobs`, for a command that takes one job, array or step."""
    ref, *others = resolve_jobs(rpc, () if argument is None else (argument,), uid)
    if others:
        raise Failure("name one job, as in 7, 7_3 or 7.0")
    return ref


def _resolve_argument(rpc: RpcClient, argument: str, uid: int) -> tuple[JobRef, ...]:
    try:
        refs = parse_job_refs(argument)
    except ValueError as error:
        if named := _find_last_job(rpc, uid, parse_text(argument)):
            return (named,)
        if re.match(r"\s*[0-9]", argument):  # It was more likely meant as an id.
            raise Failure(str(error)) from None
        raise Failure(f"you have no job named {argument}") from None
    if not refs:  # An empty "$job" in a script must not turn into the last job.
        raise Failure("no job is named")
    return tuple(JobRef(ref.record_id, ref.tasks, ref.step) for ref in refs)  # a component is a job by its own id


def _last_job(rpc: RpcClient, uid: int) -> JobRef:
    ref = _find_last_job(rpc, uid)
    if not ref:
        raise Failure("you have submitted no job yet")
    return ref


def _find_last_job(rpc: RpcClient, uid: int, name: str = "") -> JobRef | None:
    jobs = rpc.list_jobs(ListJobHistory(uids=(uid,), steps=False, only_last=True, name=name)).jobs
    return JobRef(jobs[0].id) if jobs else None
