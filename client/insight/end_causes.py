"""What the state and the exit of an ended job or step mean, in words."""

import signal
from collections.abc import Callable

from batchyard.client.views.context import user_name
from batchyard.conf.values.sizes import format_memory
from batchyard.conf.values.times import format_elapsed, format_time
from batchyard.sched.model.job import Exit, Job, JobState
from batchyard.sched.model.reasons import EndReason, PendingReason
from batchyard.sched.model.step import Step

_SHELL_EXIT_CODES = {126: "a command could not be run", 127: "a command was not found"}


def job_end_cause(job: Job) -> str:
    if job.failure and job.reason == EndReason.LAUNCH_FAILURE:
        return f"it could not be launched: {job.failure}"
    return _cause_by_state(job, job)


def step_end_cause(job: Job, step: Step) -> str:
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


def describe_signal(number: int) -> str:
    names = {known.value: known.name for known in signal.Signals}
    return f"signal {number} ({names[number]})" if number in names else f"signal {number}"


def _describe_exit(exit: Exit) -> str:
    if exit.signal:
        return f"it was killed by {describe_signal(exit.signal)}"
    if exit.code in _SHELL_EXIT_CODES:
        meaning = _SHELL_EXIT_CODES[exit.code]
    elif 128 < exit.code < 128 + signal.NSIG:
        meaning = f"a command was killed by {describe_signal(exit.code - 128)}"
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
