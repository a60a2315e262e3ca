"""Makes the Report on a job, array or step. The controller explains what has not ended, and the history the rest."""

import shlex
import time
from collections.abc import Iterator

from msgspec.structs import replace

from batchyard.client.insight import ended_job
from batchyard.client.insight.arrays import explain_array
from batchyard.client.insight.dead_dependencies import (
    origin_lines,
    parents_that_must_succeed,
)
from batchyard.client.insight.history import latest_runs
from batchyard.client.insight.job_facts import history_lines, retry_lines, snapshot_lines
from batchyard.client.insight.report import PASTE, Report
from batchyard.client.insight.resource_use import measure, with_running_steps
from batchyard.client.insight.use_lines import job_use_lines
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import format_job_ref
from batchyard.client.views.job_selection import JobWithSteps
from batchyard.client.watch import has_failed
from batchyard.sched.model.explanation_text import BECAUSE
from batchyard.sched.model.explanations import Explain, Explanation, Line
from batchyard.sched.model.job import JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, Refused


def explain(rpc: RpcClient, ref: JobRef, read_logs: bool = True) -> Report:
    """Raises Refused. Logs are read with this process's rights, so a daemon must turn `read_logs` off."""
    explanation = _ask_controller(rpc, ref)  # first, so that a job which ends meanwhile has ended in the history too
    runs = latest_runs(rpc, ref)
    if not runs:
        raise Refused(BAD_JOB, f"there is no job {format_job_ref(JobRef(ref.id, ref.tasks))} that you can see")
    if ref.step is not None:
        if explanation:
            return Report(explanation.job, explanation.headline, (*explanation.lines, *_suggestion_lines(explanation)))
        run = next((run for run in runs if has_failed(run.job)), runs[0])
        return ended_job.explain_step(run, ref.step, read_logs)

    is_array = sum(run.job.task_count for run in runs) > 1
    if not explanation:
        return _explain_ended(rpc, ref, runs, is_array, read_logs)
    unfinished = _explain_unfinished(rpc, explanation, runs, read_logs)
    if not (is_array and any(has_failed(run.job) for run in runs)):
        return unfinished
    array = explain_array(rpc, ref, runs, read_logs)
    lines = [line for line in unfinished.lines if line.label != "array" and line not in array.lines]
    if not explanation.never_starts:  # The failures matter more than when the next task will start.
        lines = [line for line in lines if line.label == BECAUSE]
    return replace(array, lines=(*array.lines, Line("next", explanation.headline), *lines))


def _explain_ended(rpc: RpcClient, ref: JobRef, runs: list[JobWithSteps], is_array: bool, read_logs: bool) -> Report:
    report = explain_array(rpc, ref, runs, read_logs) if is_array else ended_job.explain_job(rpc, runs[0], read_logs)
    cancelled = next((run.job for run in runs if run.job.was_cancelled_for_dependency), None)
    if not cancelled:
        return report
    return replace(report, lines=(*report.lines, *origin_lines(rpc, parents_that_must_succeed(cancelled), read_logs)))


def _explain_unfinished(rpc: RpcClient, explanation: Explanation, runs: list[JobWithSteps], read_logs: bool) -> Report:
    job = explanation.job
    lines = history_lines(rpc, job) if job.run else []  # If the job was requeued, its log says why.
    lines += explanation.lines
    if job.active:
        steps = next((run.steps for run in runs if (run.job.id, run.job.run) == (job.id, job.run)), [])
        if sampled := with_running_steps(rpc, JobWithSteps(job, steps)):
            lines += job_use_lines(measure(sampled, time.time()))
    lines += snapshot_lines(job)
    lines += retry_lines(job)
    lines += origin_lines(rpc, explanation.failed_parents, read_logs)
    if not (job.retries and job.not_before > time.time()):  # A retry's backoff is no --begin to leave out.
        lines += _suggestion_lines(explanation)
    return Report(job, explanation.headline, tuple(lines))


def _ask_controller(rpc: RpcClient, ref: JobRef) -> Explanation | None:
    """None if the job or step has ended, or is not in the controller's memory."""
    try:
        explanation = rpc.call(Explain(ref), Explanation)
    except Refused as refused:
        if refused.message != BAD_JOB or refused.detail:
            raise
        return None
    return explanation if explanation.headline else None


def _suggestion_lines(explanation: Explanation) -> Iterator[Line]:
    suggestion = explanation.suggestion
    if not suggestion:
        if explanation.job.state is JobState.PENDING and not explanation.failed_parents:
            yield Line("start now", "no change was found that would start it now")
        return
    changes = []
    if suggestion.options:
        changes.append(f"with {shlex.join(suggestion.options)}")
    if suggestion.dropped:
        changes.append(f"without {' or '.join(suggestion.dropped)}")
    how = ", ".join(changes)
    label = "start now" if suggestion.starts else "queue it"
    if suggestion.commands:
        yield Line(label, how or "by this command")
        yield Line(PASTE, " && ".join(map(shlex.join, suggestion.commands)))
    else:
        yield Line(label, f"run it again {how}")
