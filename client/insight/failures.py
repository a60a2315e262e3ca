"""Groups the failed tasks of an array by cause.

Tasks are in one group if they have the same state, the same exit and the same cause. The cause is the error in the
task's log, folded. Without one it is what the state and the exit mean, and then the last line of the log tells groups
apart, as long as that makes few of them.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from batchyard.client.insight.end_causes import job_end_cause, step_end_cause
from batchyard.client.insight.folding import fold
from batchyard.client.insight.job_logs import LogTail, read_log_end
from batchyard.client.insight.log_errors import first_sentences, last_words
from batchyard.client.insight.output_files import is_shared_by_tasks
from batchyard.client.insight.report import FailureGroup
from batchyard.client.views.job_selection import JobWithSteps
from batchyard.client.watch import has_failed
from batchyard.conf.values import ranges
from batchyard.sched.model.job import Exit, JobState
from batchyard.sched.model.step import Step

_MAX_LAST_WORDS = 4  # different ones, for them to count as causes
_MAX_CAUSE_LENGTH = 240


class FailedRun(NamedTuple):
    """What is known of one failed job."""

    run: JobWithSteps
    cause: str  # as its record tells it
    error: str = ""  # from its log
    last_words: str = ""  # of a log without an error
    log: bytes = b""
    log_problem: str = ""


class GroupedFailures(NamedTuple):
    summary: FailureGroup
    failures: list[FailedRun]  # in the order of the tasks


class _GroupKey(NamedTuple):
    state: JobState
    exit: Exit
    cause: str


def step_out_of_memory(run: JobWithSteps) -> Step | None:
    """A script that fails because one of its steps ran out of memory is only FAILED."""
    return next((step for step in run.steps if step.state is JobState.OUT_OF_MEMORY), None)


def group_failures(runs: Iterable[JobWithSteps], read_logs: bool) -> list[GroupedFailures]:
    """The largest group comes first, and the cancelled tasks last."""
    failed = [run for run in runs if has_failed(run.job)]
    return group([diagnose(run, read_log_end(run) if read_logs and run.job.start_time else None) for run in failed])


def diagnose(run: JobWithSteps, log: LogTail | None) -> FailedRun:
    job = run.job
    failure = FailedRun(run, job_end_cause(job), log=log.path if log else b"")
    if job.state is not JobState.FAILED or job.failure:
        return failure
    if step := step_out_of_memory(run):
        return failure._replace(cause=f"a step failed, as {step_end_cause(job, step)}")
    if not log:
        return failure
    if is_shared_by_tasks(job, log.path):
        return failure._replace(log_problem="has the output of all the tasks, so it tells nothing of any one")
    if log.error:
        return failure._replace(error=first_sentences(log.error.text))
    return failure._replace(last_words=last_words(log.lines), log_problem=log.problem)


def group(failures: Sequence[FailedRun]) -> list[GroupedFailures]:
    errors = fold(failure.error for failure in failures)
    causes = fold(failure.cause for failure in failures if failure.run.job.failure)  # These name files and ids.
    by_key: dict[_GroupKey, list[FailedRun]] = defaultdict(list)
    for failure in failures:
        job = failure.run.job
        cause = errors[failure.error] or causes.get(failure.cause, failure.cause)
        exit = job.exit if job.state is JobState.FAILED else Exit()  # Any other exit only answers the stop.
        by_key[_GroupKey(job.state, exit, cause)].append(failure)
    groups = [
        _make_group(cause, members) for key, alike in by_key.items() for cause, members in _by_last_words(key, alike)
    ]
    return sorted(groups, key=_most_telling_first)


def _most_telling_first(group: GroupedFailures) -> tuple[bool, int, tuple[int, ...]]:
    summary = group.summary
    return summary.state is JobState.CANCELLED, -len(summary.tasks), summary.tasks


def _by_last_words(key: _GroupKey, failures: list[FailedRun]) -> Iterable[tuple[str, list[FailedRun]]]:
    folded = fold(failure.last_words for failure in failures)
    if len(set(folded.values())) > _MAX_LAST_WORDS:
        return [(key.cause, failures)]
    by_cause = defaultdict(list)
    for failure in failures:
        words = folded[failure.last_words]
        by_cause[f'{key.cause}, after "{words}"' if words else key.cause].append(failure)
    return by_cause.items()


def _make_group(cause: str, failures: list[FailedRun]) -> GroupedFailures:
    jobs = [failure.run.job for failure in failures]
    summary = FailureGroup(
        cause=cause if len(cause) <= _MAX_CAUSE_LENGTH else f"{cause[:_MAX_CAUSE_LENGTH]}...",
        state=jobs[0].state,
        exit=jobs[0].exit,
        tasks=tuple(sorted(task for job in jobs for task in ranges.members(job.tasks))),
        nodes=tuple(sorted({node for job in jobs for node in job.nodes})),
        log=os.fsdecode(failures[0].log),
    )
    return GroupedFailures(summary, failures)
