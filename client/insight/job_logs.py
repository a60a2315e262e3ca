"""Reads what the latest run of a failed job wrote last, and finds the error in it."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from batchyard.client.insight.log_errors import ErrorStrength, LogError, find_error
from batchyard.client.insight.output_files import is_shared_by_tasks, output_paths, read_tail
from batchyard.client.views.job_selection import JobWithSteps
from batchyard.sched.model.job import Job, JobState

_MAX_FILES = 8  # of one job, that are searched
_SHORT_TAIL = 32 << 10  # bytes
_LONG_TAIL = 1 << 20  # is read if the short one ends in the complaints of many ranks
_CLOCK_SKEW = 30  # seconds by which a file's time may be ahead of the controller's


class LogTail(NamedTuple):
    path: bytes
    lines: list[str]
    error: LogError | None = None
    problem: str = ""  # why the file tells nothing of this job; it continues a sentence that begins with the path


def read_log_end(run: JobWithSteps) -> LogTail | None:
    """The file with the strongest error; or else the first that is not empty. None if the job wrote to no file."""
    ends = []
    for path in list(dict.fromkeys(_paths(run)))[:_MAX_FILES]:
        end = read_end_of(path, run.job)
        if end.error and end.error.strength is ErrorStrength.EXCEPTION:
            return end
        ends.append(end)
    return max(ends, key=lambda end: (end.error.strength if end.error else 0, bool(end.lines)), default=None)


def _paths(run: JobWithSteps) -> Iterator[bytes]:
    """Those that are likelier to have the error come first."""
    job, steps = run
    failed_steps = [step for step in steps if step.is_numbered and step.state is not JobState.COMPLETED]
    for stderr in (True, False):
        yield from output_paths(job, stderr=stderr)
        for step in reversed(failed_steps or steps):
            if step.is_numbered:
                yield from output_paths(job, step, stderr)


def read_end_of(path: bytes, job: Job) -> LogTail:
    """Only a job that FAILED is searched for an error. Any other was stopped from outside, or did well."""
    try:
        if job.end_time and job.state is JobState.FAILED and os.stat(path).st_mtime > job.end_time + _CLOCK_SKEW:
            return LogTail(path, [], problem="has been written to since the job ended")
        lines = read_tail(path, _SHORT_TAIL)
        if job.state is not JobState.FAILED or is_shared_by_tasks(job, path):
            return LogTail(path, lines)
        error = find_error(lines)
        if error and error.strength < ErrorStrength.EXCEPTION and os.path.getsize(path) > _SHORT_TAIL:
            lines = read_tail(path, _LONG_TAIL)
            error = find_error(lines)
    except OSError as failure:
        return LogTail(path, [], problem=f"cannot be read here: {failure.strerror}")
    return LogTail(path, lines, error)
