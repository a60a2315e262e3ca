"""Explains why a job or step ended: from the history in the store, and from the end of its stderr."""

import os
import signal
from collections import Counter
from collections.abc import Callable, Iterator

from batchyard.client.insight.output_files import output_paths, read_last_lines
from batchyard.client.insight.report import STDERR
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import format_job_ref
from batchyard.client.views.context import user_name
from batchyard.client.views.job_selection import JobSelection
from batchyard.conf.values.sizes import format_memory
from batchyard.conf.values.times import format_elapsed, format_time
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.explanation_text import BECAUSE, first_few, format_hosts, format_job_id, job_title
from batchyard.sched.model.explanations import Explanation, Line
from batchyard.sched.model.feed import JobLog, ReadJobLog
from batchyard.sched.model.job import Exit, Job, JobKind, JobRef, JobState
from batchyard.sched.model.reasons import EndReason, PendingReason
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.model.step import BATCH_STEP, Step, step_label

_MAX_HISTORY_LINES = 12
_FIRST_HISTORY_LINES = 2  # These are kept when a long history is cut.
_STDERR_LINES = 10
_SHELL_EXIT_CODES = {126: "a command could not be run", 127: "a command was not found"}


def explain_from_history(rpc: RpcClient, ref: JobRef, read_logs: bool) -> Explanation:
    job_ref = JobRef(ref.id, ref.tasks)
    jobs = JobSelection([job_ref]).jobs(rpc.list_jobs(ListJobHistory((ref.id,), steps=False)).jobs)
    if not jobs:
        raise Refused(BAD_JOB, f"there is no job {format_job_ref(job_ref)} that you can see")
    job = min(jobs, key=_failed_tasks_first)
    steps = []
    if job.start_time:
        steps = [step for step in rpc.list_jobs(ListJobHistory((job.id,))).steps if step.job == job.id]
    if ref.step is not None:
        return _explain_step(job, steps, ref.step, read_logs)
    failed_steps = [step for step in steps if step.id != BATCH_STEP and step.state is not JobState.COMPLETED]
    # A job of srun or salloc has no stderr of its own, so that of its first failed step or its last step is shown.
    stderr_step = None
    if job.spec.kind is not JobKind.BATCH and steps:
        stderr_step = failed_steps[0] if failed_steps else steps[-1]
    lines = (
        *_array_summary_lines(jobs),
        Line(BECAUSE, job_end_cause(job)),
        *first_few(_failed_step_line(job, step) for step in failed_steps if not step.spec.ends_job),
        *_run_time_lines(job, job.elapsed(job.end_time)),
        *history_lines(rpc, job),
        *(_stderr_lines(job, stderr_step) if read_logs else ()),
    )
    return Explanation(job, f"{job_title(job)} has ended: {job.state}", lines)


def _failed_tasks_first(job: Job) -> tuple[bool, bool, int]:
    """Of an array's tasks, the one to explain is the first that failed by itself, or else the first cancelled one."""
    return job.state is JobState.COMPLETED, job.state is JobState.CANCELLED, job.task_id or 0


def _explain_step(job: Job, steps: list[Step], step_id: int, read_logs: bool) -> Explanation:
    step = next((step for step in steps if step.id == step_id), None)
    if not step:
        raise Refused(BAD_JOB, f"job {format_job_id(job)} has no step {step_label(step_id)}")
    headline = f"Step {format_job_id(job)}.{step_label(step_id)} ({step.spec.name}) has ended: {step.state}"
    lines = (
        Line(BECAUSE, _step_end_cause(job, step)),
        *_run_time_lines(step, step.end_time - step.start_time),
        *(_stderr_lines(job, step) if read_logs else ()),
    )
    return Explanation(job, headline, lines)


def _failed_step_line(job: Job, step: Step) -> Line:
    name = f"{format_job_id(job)}.{step.id} ({step.spec.name})"
    return Line("steps", f"{name} {step.state}: {_step_end_cause(job, step)}")


def history_lines(rpc: RpcClient, job: Job) -> list[Line]:
    """The job's log of events. Of a long one, the middle is left out."""
    events = rpc.call(ReadJobLog(job.id), JobLog).lines
    texts = [f"{format_time(event.time)} {event.text}" for event in events]
    if len(texts) > _MAX_HISTORY_LINES:
        omitted = len(texts) - _MAX_HISTORY_LINES + 1  # The line that says so takes a place too.
        texts[_FIRST_HISTORY_LINES : _FIRST_HISTORY_LINES + omitted] = [f"... {omitted} more"]
    return [Line("history", text) for text in texts]


def _array_summary_lines(jobs: list[Job]) -> Iterator[Line]:
    counts = Counter[str]()
    for job in jobs:
        counts[job.state] += job.task_count
    if counts.total() > 1:
        yield Line("array", ", ".join(f"{count} {state}" for state, count in counts.most_common()))


def _run_time_lines(record: Job | Step, seconds: float) -> Iterator[Line]:
    if record.start_time:
        yield Line("ran", f"for {format_elapsed(seconds)} on {format_hosts(record.nodes)}, until", record.end_time)


def job_end_cause(job: Job) -> str:
    if job.failure and job.reason == EndReason.LAUNCH_FAILURE:
        return f"it could not be launched: {job.failure}"
    return _cause_by_state(job, job)


def _step_end_cause(job: Job, step: Step) -> str:
    if step.failure:
        return step.failure
    if step.stop_cause and job.end_time and job.end_time <= step.end_time:
        return f"its job ended as {job.state}"
    return _cause_by_state(job, step)


def _cause_by_state(job: Job, record: Job | Step) -> str:
    """The record is the job itself, or one of its steps."""
    if record.state in _CAUSES:
        return _CAUSES[record.state](job, record)
    return _describe_exit(record.exit)


def _describe_signal(number: int) -> str:
    names = {known.value: known.name for known in signal.Signals}
    return f"signal {number} ({names[number]})" if number in names else f"signal {number}"


def _describe_exit(exit: Exit) -> str:
    if exit.signal:
        return f"it was killed by {_describe_signal(exit.signal)}"
    if exit.code in _SHELL_EXIT_CODES:
        meaning = _SHELL_EXIT_CODES[exit.code]
    elif 128 < exit.code < 128 + signal.NSIG:
        meaning = f"a command was killed by {_describe_signal(exit.code - 128)}"
    else:
        return f"it exited with status {exit.code}"
    return f"it exited with status {exit.code}, by which a shell means that {meaning}"


def _describe_cancellation(job: Job, record: Job | Step) -> str:
    if isinstance(record, Step):
        # A step that a signal killed is CANCELLED too, though nobody stopped it.
        return "it was cancelled" if record.stop_cause else _describe_exit(record.exit)
    if job.reason == PendingReason.DEPENDENCY_NEVER_SATISFIED:
        return "its dependency could no longer be met"
    text = "it was cancelled"
    if job.cancelled_by is not None:
        text += f" by {user_name(job.cancelled_by)}"
    if not job.start_time:
        text += " before it started"
    return text


def _describe_timeout(job: Job, record: Job | Step) -> str:
    if isinstance(record, Step):
        return f"it reached its time limit of {format_elapsed(record.spec.time_limit)}"
    if job.time_limit and job.elapsed(job.end_time) >= job.time_limit - 1:
        return f"it reached its time limit of {format_elapsed(job.time_limit)}"
    if job.reservation:
        return f"its reservation {job.reservation} ended"
    return "it used up a limit of its account or QOS"


def _describe_out_of_memory(_: Job, record: Job | Step) -> str:
    if record.failure:
        return record.failure
    max_memory = max((allocation.resources.memory for allocation in record.placement), default=0)
    if not max_memory:
        return "it ran out of memory"
    return f"it ran out of memory: it had {format_memory(max_memory)} on a node"


_CAUSES: dict[JobState, Callable[[Job, Job | Step], str]] = {
    JobState.CANCELLED: _describe_cancellation,
    JobState.TIMEOUT: _describe_timeout,
    JobState.OUT_OF_MEMORY: _describe_out_of_memory,
    JobState.NODE_FAIL: lambda job, _: f"{job.failed_node or 'one of its nodes'} failed, or lost track of it",
    JobState.DEADLINE: lambda job, _: f"it could no longer end before its deadline, {format_time(job.spec.deadline)}",
    JobState.PREEMPTED: lambda *_: "it had to give way to a job that may preempt it",
}


def _stderr_lines(job: Job, step: Step | None) -> Iterator[Line]:
    if not job.start_time:
        return
    # A step that names no file writes to its srun, and so in a batch job most likely to the job's file.
    paths = output_paths(job, step, stderr=True) or output_paths(job, stderr=True)
    if not paths:
        is_batch = job.spec.kind is JobKind.BATCH
        yield Line(STDERR, "was thrown away" if is_batch else "went to its srun or salloc, and not to a file")
        return
    with_output = (path for path in paths if os.path.isfile(path) and os.path.getsize(path))
    path = next(with_output, paths[0])
    try:
        last_lines = read_last_lines(path, _STDERR_LINES)
    except OSError as error:
        yield Line(STDERR, f"{os.fsdecode(path)} cannot be read here: {error.strerror}")
        return
    yield Line(STDERR, os.fsdecode(path) + (" ends:" if last_lines else " is empty"))
    for text in last_lines:
        yield Line(STDERR, f"| {text}")
