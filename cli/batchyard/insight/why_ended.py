"""Why a job or step ended: from the store, and from the end of its stderr."""

import os
import re
import signal
import stat
from collections import Counter
from collections.abc import Callable, Iterator

from batchyard.cli.batchyard.insight.output import output_paths
from batchyard.cli.batchyard.insight.tail import last_state
from batchyard.client.rpc_client import RpcClient
from batchyard.client.values import format_job_ref
from batchyard.client.views.context import user_name
from batchyard.client.views.job_selection import JobSelection
from batchyard.conf.values import ranges
from batchyard.conf.values.sizes import format_memory
from batchyard.conf.values.times import format_elapsed, format_time
from batchyard.sched.explain.words import BECAUSE, few, hosts, id_of
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.explanations import Explanation, Line
from batchyard.sched.model.feed import JobLog, ReadJobLog
from batchyard.sched.model.job import Exit, Job, JobKind, JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.model.step import BATCH, Step, step_label

STDERR = "stderr"
_EVENTS, _TAIL_LINES, _TAIL_BYTES, _LONGEST_LINE = 12, 10, 64 << 10, 500
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")
_SHELL_CODES = {126: "a command could not be run", 127: "a command was not found"}


def explain(cluster: RpcClient, ref: JobRef) -> Explanation:
    """Of several tasks it takes the first that failed by itself, if any did."""
    stored = cluster.jobs(ListJobHistory((ref.id,), steps=False)).jobs
    if not (jobs := JobSelection([JobRef(ref.id, ref.tasks)]).jobs(stored)):
        raise Refused(BAD_JOB, f"there is no job {format_job_ref(JobRef(ref.id, ref.tasks))} that you can see")
    job = min(
        jobs, key=lambda job: (job.state is JobState.COMPLETED, job.state is JobState.CANCELLED, job.task_id or 0)
    )
    steps = (
        [step for step in cluster.jobs(ListJobHistory((job.id,))).steps if step.job == job.id] if job.start_time else []
    )
    if ref.step is not None:
        return _step(job, steps, ref.step)
    failed = [step for step in steps if step.id != BATCH and step.state is not JobState.COMPLETED]
    others = (step for step in failed if not step.spec.ends_job)
    main = None if job.spec.kind is JobKind.BATCH else next(iter(failed + steps[-1:]), None)
    lines = (
        *_array(jobs),
        Line(BECAUSE, job_end_cause(job)),
        *few(
            Line("steps", f"{id_of(job)}.{each.id} ({each.spec.name}) {each.state}: {_cause(job, each)}")
            for each in others
        ),
        *_ran(job, job.elapsed(job.end_time)),
        *history(cluster, job),
        *_stderr(job, main),
    )
    return Explanation(job, f"Job {id_of(job)} ({job.spec.name}) has ended: {job.state}", lines)


def _step(job: Job, steps: list[Step], number: int) -> Explanation:
    if not (step := next((step for step in steps if step.id == number), None)):
        raise Refused(BAD_JOB, f"job {id_of(job)} has no step {step_label(number)}")
    lines = Line(BECAUSE, _cause(job, step)), *_ran(step, step.end_time - step.start_time), *_stderr(job, step)
    return Explanation(job, f"Step {id_of(job)}.{step_label(number)} ({step.spec.name}) has ended: {step.state}", lines)


def history(cluster: RpcClient, job: Job) -> Iterator[Line]:
    events = cluster.call(ReadJobLog(job.id), JobLog).lines
    texts = [f"{format_time(each.time)} {each.text}" for each in events]
    if len(texts) > _EVENTS:
        texts[2 : 3 - _EVENTS] = [f"... {len(texts) - _EVENTS + 1} more"]
    return (Line("history", text) for text in texts)


def _array(jobs: list[Job]) -> Iterator[Line]:
    counts = Counter[str]()
    for job in jobs:
        counts[job.state] += ranges.count(job.pending_tasks) or 1
    if counts.total() > 1:
        yield Line("array", ", ".join(f"{count} {state}" for state, count in counts.most_common()))


def _ran(record: Job | Step, seconds: float) -> Iterator[Line]:
    if record.start_time:
        yield Line("ran", f"for {format_elapsed(seconds)} on {hosts(record.nodes)}, until", record.end_time)


def job_end_cause(job: Job) -> str:
    if job.failure and job.reason == "JobLaunchFailure":
        return f"it could not be launched: {job.failure}"
    return _ENDINGS.get(job.state, _exited)(job, job)


def _cause(job: Job, step: Step) -> str:
    if step.stop_cause and job.end_time and job.end_time <= step.end_time and not step.failure:
        return f"its job ended as {job.state}"
    return step.failure or _ENDINGS.get(step.state, _exited)(job, step)


def _signal(number: int) -> str:
    names = {each.value: f" ({each.name})" for each in signal.Signals}
    return f"signal {number}{names.get(number, '')}"


def _exit(exit: Exit) -> str:
    if exit.signal:
        return f"it was killed by {_signal(exit.signal)}"
    meaning = f"a command was killed by {_signal(exit.code - 128)}" if 128 < exit.code < 128 + signal.NSIG else ""
    meaning = _SHELL_CODES.get(exit.code, meaning)
    return f"it exited with status {exit.code}" + f", by which a shell means that {meaning}" * bool(meaning)


def _exited(_: Job, record: Job | Step) -> str:
    return _exit(record.exit)


def _cancelled(job: Job, record: Job | Step) -> str:
    if isinstance(record, Step):
        return "it was cancelled" if record.stop_cause else _exit(record.exit)
    if job.reason == "DependencyNeverSatisfied":
        return "its dependency could no longer be met"
    by = "" if job.cancelled_by is None else f" by {user_name(job.cancelled_by)}"
    return f"it was cancelled{by}" + " before it started" * (not job.start_time)


def _timed_out(job: Job, record: Job | Step) -> str:
    limit = record.spec.time_limit if isinstance(record, Step) else job.time_limit
    if isinstance(record, Step) or (limit and job.elapsed(job.end_time) >= limit - 1):
        return f"it reached its time limit of {format_elapsed(limit)}"
    return f"its reservation {job.reservation} ended" if job.reservation else "it used up a limit of its account or QOS"


def _out_of_memory(_: Job, record: Job | Step) -> str:
    most = max((share.resources.memory for share in record.placement), default=0)
    return record.failure or "it ran out of memory" + f": it had {format_memory(most)} on a node" * bool(most)


_ENDINGS: dict[JobState, Callable[[Job, Job | Step], str]] = {
    JobState.CANCELLED: _cancelled,
    JobState.TIMEOUT: _timed_out,
    JobState.OUT_OF_MEMORY: _out_of_memory,
    JobState.NODE_FAIL: lambda job, _: f"{job.failed_node or 'one of its nodes'} failed, or lost track of it",
    JobState.DEADLINE: lambda job, _: f"it could no longer end before its deadline, {format_time(job.spec.deadline)}",
    JobState.PREEMPTED: lambda *_: "it had to give way to a job that may preempt it",
}


def _stderr(job: Job, step: Step | None) -> Iterator[Line]:
    """A step that names no file writes to its srun, and so in a batch job most likely to the job's file."""
    if not job.start_time:
        return
    if not (paths := output_paths(job, step, stderr=True) or output_paths(job, stderr=True)):
        yield Line(
            STDERR,
            "was thrown away" if job.spec.kind is JobKind.BATCH else "went to its srun or salloc, and not to a file",
        )
        return
    path = next((path for path in paths if os.path.isfile(path) and os.path.getsize(path)), paths[0])
    try:
        tail = _tail(path)
    except OSError as error:
        yield Line(STDERR, f"{os.fsdecode(path)} cannot be read here: {error.strerror}")
        return
    yield Line(STDERR, os.fsdecode(path) + (" ends:" if tail else " is empty"))
    yield from (Line(STDERR, f"| {text}") for text in tail)


def _tail(path: bytes) -> list[str]:
    """As a terminal would leave them, so of a progress bar only its last state."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise OSError(0, "it is not a plain file")
    with open(path, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
        data = _COLOUR.sub(b"", file.read(_TAIL_BYTES)).rstrip()
    lines = (last_state(line) for line in data.split(b"\n")[-_TAIL_LINES:] if data)
    texts = (line.decode(errors="replace").expandtabs() for line in lines)
    return [text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]}..." for text in texts]
