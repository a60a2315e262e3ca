"""Explains why one job or step ended: from its history in the store, and from the end of its log."""

import os
from collections.abc import Iterator

from batchyard.client.insight import failures
from batchyard.client.insight.end_causes import job_end_cause, step_end_cause
from batchyard.client.insight.job_facts import history_lines, retry_lines, snapshot_lines
from batchyard.client.insight.job_logs import LogTail, read_end_of, read_log_end
from batchyard.client.insight.output_files import output_paths
from batchyard.client.insight.repair import rerun_lines
from batchyard.client.insight.report import STDERR, Report
from batchyard.client.insight.resource_use import measure
from batchyard.client.insight.use_lines import job_use_lines
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.job_selection import JobWithSteps, exact_ref
from batchyard.client.watch import has_failed
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.model.explanation_text import BECAUSE, first_few, format_hosts, format_job_id, job_title
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.job import Job, JobKind, JobState
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.model.step import BATCH_STEP, Step, step_label

_QUOTED_LINES = 10


def explain_job(rpc: RpcClient, run: JobWithSteps, read_logs: bool) -> Report:
    job, steps = run
    log = read_log_end(run) if read_logs and job.start_time else None
    groups = failures.group([failures.diagnose(run, log)] if has_failed(job) else [])
    failed_steps = [step for step in steps if step.id != BATCH_STEP and step.state is not JobState.COMPLETED]
    lines = (
        Line(BECAUSE, job_end_cause(job)),
        *_error_lines(log),
        *first_few(_failed_step_line(job, step) for step in failed_steps if not step.spec.ends_job),
        *_run_time_lines(job, job.elapsed(job.end_time)),
        *job_use_lines(measure(run, job.end_time)),
        *snapshot_lines(job),
        *retry_lines(job),
        *history_lines(rpc, job),
        *(_log_lines(job, log) if read_logs and job.start_time else ()),
        *rerun_lines(rpc, exact_ref(job), groups),
    )
    return Report(job, f"{job_title(job)} has ended: {job.state}", lines, tuple(group.summary for group in groups))


def explain_step(run: JobWithSteps, step_id: int, read_logs: bool) -> Report:
    job = run.job
    step = next((step for step in run.steps if step.id == step_id), None)
    if not step:
        raise Refused(BAD_JOB, f"job {format_job_id(job)} has no step {step_label(step_id)}")
    lines = [Line(BECAUSE, step_end_cause(job, step)), *_run_time_lines(step, step.end_time - step.start_time)]
    if read_logs:
        # A step that names no file writes to its srun, and so in a batch job most likely to the job's file.
        paths = output_paths(job, step, stderr=True) or output_paths(job, stderr=True)
        with_output = (path for path in paths if os.path.isfile(path) and os.path.getsize(path))
        lines += _log_lines(job, read_end_of(next(with_output, paths[0]), job) if paths else None)
    headline = f"Step {format_job_id(job)}.{step_label(step_id)} ({step.spec.name}) has ended: {step.state}"
    return Report(job, headline, tuple(lines))


def _failed_step_line(job: Job, step: Step) -> Line:
    name = f"{format_job_id(job)}.{step_label(step.id)} ({step.spec.name})"
    return Line("steps", f"{name} {step.state}: {step_end_cause(job, step)}")


def _run_time_lines(record: Job | Step, seconds: float) -> Iterator[Line]:
    if record.start_time:
        yield Line("ran", f"for {format_elapsed(seconds)} on {format_hosts(record.nodes)}, until", record.end_time)


def _error_lines(log: LogTail | None) -> Iterator[Line]:
    if log and log.error:
        yield Line("error", log.error.text)


def _log_lines(job: Job, log: LogTail | None) -> Iterator[Line]:
    """Quotes the end of the log, or the lines up to its error if that is further back."""
    if not log:
        is_batch = job.spec.kind is JobKind.BATCH
        yield Line(STDERR, "was thrown away" if is_batch else "went to its srun or salloc, and not to a file")
        return
    path = os.fsdecode(log.path)
    end = len(log.lines)
    if log.problem or not log.lines:
        yield Line(STDERR, f"{path} {log.problem or 'is empty'}")
    elif log.error and log.error.line < end - _QUOTED_LINES:
        end = log.error.line + 1
        yield Line(STDERR, f"{path} has, {len(log.lines) - end} lines before its end:")
    else:
        yield Line(STDERR, f"{path} ends:")
    for text in log.lines[:end][-_QUOTED_LINES:]:
        yield Line(STDERR, f"| {text}")
