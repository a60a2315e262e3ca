"""Follows a dependency that cannot be met back to the jobs that failed, and says why those did.

The controller follows the chain through the jobs that still wait. A job that was cancelled for its own dependency has
ended, so from there on the chain is followed here, through the history.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from batchyard.client.insight.failures import group_failures
from batchyard.client.insight.history import latest_runs
from batchyard.client.insight.repair import rerun_lines
from batchyard.client.insight.suspects import find_suspects, nodes_to_exclude
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import format_job_ref
from batchyard.client.views.job_selection import JobWithSteps
from batchyard.client.watch import has_failed
from batchyard.sched.model.explanation_text import count_tasks, first_few, format_job_id
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job, JobRef

_ORIGIN = "origin"  # the label of the lines about the job at which the chain begins
_MAX_ORIGINS = 3  # that are explained
_MAX_LOOK_UPS = 200


class _Origin(NamedTuple):
    ref: JobRef
    runs: list[JobWithSteps]


def parents_that_must_succeed(job: Job) -> list[JobRef]:
    parents = []
    for item in job.spec.dependencies.items:
        if item.kind == "aftercorr":
            parents.append(JobRef(item.job, job.tasks if job.task_id is not None else ()))
        elif item.kind == "afterok":
            parents.append(JobRef(item.job, () if item.task is None else ((item.task, item.task, 1),)))
    return parents


def origin_lines(rpc: RpcClient, parents: Iterable[JobRef], read_logs: bool) -> Iterator[Line]:
    for count, origin in enumerate(_find_origins(rpc, parents)):
        if count == _MAX_ORIGINS:
            yield Line(_ORIGIN, "and more")
            return
        yield from _explain_origin(rpc, origin, read_logs)


def _find_origins(rpc: RpcClient, parents: Iterable[JobRef]) -> Iterator[_Origin]:
    """Breadth first. A parent that has completed or still runs is no origin."""
    refs = list(dict.fromkeys(parents))
    for count, ref in enumerate(refs):  # The list grows meanwhile.
        if count == _MAX_LOOK_UPS:
            return
        runs = latest_runs(rpc, ref)
        failed = [run.job for run in runs if has_failed(run.job)]
        if failed and all(job.was_cancelled_for_dependency for job in failed):
            refs += [parent for parent in parents_that_must_succeed(failed[0]) if parent not in refs]
        elif failed:
            yield _Origin(ref, runs)


def _explain_origin(rpc: RpcClient, origin: _Origin, read_logs: bool) -> Iterator[Line]:
    groups = group_failures(origin.runs, read_logs)
    jobs = [run.job for run in origin.runs]
    job = jobs[0]
    total = sum(each.task_count for each in jobs)
    if total == 1:
        summary = groups[0].summary
        yield Line(_ORIGIN, f"job {format_job_id(job)} ({job.spec.name}) ended as {job.state}: {summary.cause}")
    else:
        failed = sum(len(group.summary.tasks) for group in groups)
        title = f"array {format_job_ref(origin.ref)} ({job.spec.name})"
        yield Line(_ORIGIN, f"{title}: {failed} of {total} tasks did not complete")
        causes = (f"{count_tasks(len(group.summary.tasks))}: {group.summary.cause}" for group in groups)
        yield from first_few(Line(_ORIGIN, cause) for cause in causes)
    yield from rerun_lines(rpc, origin.ref, groups, nodes_to_exclude(jobs, find_suspects(jobs, groups)))
