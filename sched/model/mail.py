"""The subjects of the mails about a job, and the variables that MailProg gets beside those of a prolog.

Sites' mail programs take the subject apart, so it is worded as in Slurm.
"""

from enum import StrEnum

from batchyard.conf.records import Record
from batchyard.conf.values.times import format_duration
from batchyard.sched.model.job import Job, JobState


class MailEvent(StrEnum):
    """What a mail reports. The warnings ahead of the time limit are not listed, since each names its percentage."""

    BEGAN = "Began"
    ENDED = "Ended"
    FAILED = "Failed"
    REQUEUED = "Requeued"
    TIME_LIMIT = "Reached time limit"
    INVALID_DEPENDENCY = "Invalid dependency"


class ArrayOutcome(Record, frozen=True):
    """How the tasks of a finished array have ended."""

    lowest_code: int
    highest_code: int
    highest_signal: int
    has_requeued_tasks: bool


def is_about_whole_array(job: Job) -> bool:
    return bool(job.array_id) and "ARRAY_TASKS" not in job.spec.mail_types


def mail_subject(job: Job, event: str, outcome: ArrayOutcome | None, now: float) -> str:
    """One line of printable characters, whatever the job's name holds."""
    if is_about_whole_array(job):
        label = f"Array Summary Job_id={job.array_id}_* ({job.array_id})"
        details = _array_details(outcome) if outcome else []
    else:
        is_task = job.task_id is not None
        label = f"Array Task Job_id={job.array_id}_{job.task_id} ({job.id})" if is_task else f"Job_id={job.id}"
        details = _job_details(job, event, now)
    line = ", ".join([f"Slurm {label} Name={job.spec.name} {event}", *details])
    return "".join(character if character.isprintable() else "?" for character in " ".join(line.split()))


def _job_details(job: Job, event: str, now: float) -> list[str]:
    if event == MailEvent.BEGAN:
        return [f"Queued time {_queued_time(job)}"]
    if event == MailEvent.INVALID_DEPENDENCY:
        return []
    details = [f"Run time {format_duration(job.elapsed(now))}"]
    if event in (MailEvent.ENDED, MailEvent.FAILED):
        details.append(job.state.value)
        if _has_exit_code(job):
            details.append(f"ExitCode {job.exit.code}")
    return details


def _array_details(outcome: ArrayOutcome) -> list[str]:
    codes = f"ExitCode [{outcome.lowest_code}-{outcome.highest_code}]"
    if outcome.highest_signal:
        details = ["Mixed", f"MaxSignal [{outcome.highest_signal}]"]
    elif not outcome.highest_code:
        details = ["COMPLETED", codes]
    else:
        details = ["FAILED" if outcome.lowest_code else "Mixed", codes]
    if outcome.has_requeued_tasks:
        details.append("with requeued tasks")
    return details


def _has_exit_code(job: Job) -> bool:
    """A job that died has none. One that was cancelled or timed out has 0, whatever signal then ended its script."""
    if job.state is JobState.FAILED:
        return not job.exit.signal
    return job.state not in (JobState.NODE_FAIL, JobState.OUT_OF_MEMORY)


def _queued_time(job: Job) -> str:
    return format_duration(job.start_time - job.submit_time)


def mail_variables(job: Job, event: str, outcome: ArrayOutcome | None, now: float) -> dict[str, str]:
    values = {
        "SLURM_JOB_MAIL_TYPE": str(event),
        "SLURM_JOB_STATE": JobState.PENDING.value if event == MailEvent.REQUEUED else job.state.value,
    }
    if event == MailEvent.BEGAN:
        values["SLURM_JOB_QUEUED_TIME"] = _queued_time(job)
    elif event != MailEvent.INVALID_DEPENDENCY:
        values["SLURM_JOB_RUN_TIME"] = format_duration(job.elapsed(now))

    if outcome:
        values["SLURM_JOB_EXIT_CODE_MIN"] = str(outcome.lowest_code)
        values["SLURM_JOB_EXIT_CODE_MAX"] = str(outcome.highest_code)
        values["SLURM_JOB_TERM_SIGNAL_MAX"] = str(outcome.highest_signal)
    elif event in (MailEvent.ENDED, MailEvent.FAILED):
        values["SLURM_JOB_EXIT_CODE_MAX"] = str(job.exit.code)
    return values
