"""The rows of sacct and sstat, and the window of time that sacct looks at."""

import signal
from math import inf

from msgspec import Struct

from batchyard.client.views.context import ViewContext
from batchyard.client.views.job_view import JobView, StepView
from batchyard.conf.records import Record
from batchyard.sched.model.job import SUCCESS, Exit, Job, JobState
from batchyard.sched.model.reasons import NO_REASON, EndReason, PendingReason
from batchyard.sched.model.resize import is_earlier_size
from batchyard.sched.model.step import Step
from batchyard.sched.model.tres import TresCounts
from batchyard.sched.model.usage import Usage

# In these states the controller has ended the job, and its script had no say.
_ENDED_BY_CONTROLLER = (JobState.CANCELLED, JobState.TIMEOUT, JobState.PREEMPTED, JobState.DEADLINE)
_KILLED_STATUSES = (Exit(signal=signal.SIGTERM).status, Exit(signal=signal.SIGKILL).status)
_UNRECORDED_REASONS = (NO_REASON, PendingReason.PRIORITY, PendingReason.RESOURCES)


def accounted_state(job: Job) -> str:
    return "RESIZING" if is_earlier_size(job) else job.state.value


def accounted_reason(job: Job) -> str:
    """The last reason for which the job waited, other than Priority and Resources."""
    if job.state is JobState.PENDING and job.reason not in _UNRECORDED_REASONS:
        return job.reason
    return job.blocked_reason


def _accounted_exit(job: Job) -> Exit:
    """As in Slurm, a job that was stopped has 0:0. How its script took that is on the line of the batch step."""
    if job.state in _ENDED_BY_CONTROLLER and job.reason != EndReason.LAUNCH_FAILURE:
        return SUCCESS
    if job.state is JobState.REQUEUED and not job.retry_cause and job.exit.status in _KILLED_STATUSES:
        return SUCCESS
    return job.exit


class TimeWindow(Record, frozen=True):
    since: float = 0
    until: float = inf

    def overlaps(self, start: float, end: float) -> bool:
        """As in records, a start of 0 is one that never came, and an end of 0 is still to come."""
        if not start:
            return False
        return int(start) <= self.until and (end or inf) >= self.since

    def saw_job_in_state(self, view: JobView, state: str) -> bool:
        """Whether the job was in this state at some time within the window."""
        job = view.job
        if state == JobState.PENDING:
            return self.overlaps(view.eligible_time, job.start_time or job.end_time)
        if state == JobState.RUNNING:
            return self.overlaps(job.start_time, job.end_time)
        if state == JobState.SUSPENDED:
            return job.state is JobState.SUSPENDED and self.overlaps(job.suspend_time, 0)
        return accounted_state(job) == state and self.overlaps(job.end_time, job.end_time)


class AccountingRow(Struct, gc=False):
    """The line of a job, or of one of its steps."""

    job_view: JobView
    step_view: StepView | None  # None on the line of the job itself
    summed_steps: list[Step]  # the steps whose CPU times it adds up: all of a job's, or the step alone
    truncate_to: TimeWindow | None = None  # from --truncate

    @property
    def context(self) -> ViewContext:
        return self.job_view.context

    @property
    def job(self) -> Job:
        return self.job_view.job

    @property
    def view(self) -> JobView | StepView:
        """The view of what the line is about."""
        return self.step_view or self.job_view

    @property
    def record(self) -> Job | Step:
        """The record of what the line is about."""
        return self.step_view.step if self.step_view else self.job

    @property
    def usage(self) -> Usage:
        """What the step's tasks used. As in Slurm, the line of a job has no such figures."""
        return self.step_view.step.usage if self.step_view else {}

    @property
    def state(self) -> str:
        if self.step_view:
            return self.step_view.state
        if self.job.state is JobState.CANCELLED and self.job.cancelled_by is not None:
            return f"CANCELLED by {self.job.cancelled_by}"
        return accounted_state(self.job)

    @property
    def exit(self) -> Exit:
        return self.step_view.step.exit if self.step_view else _accounted_exit(self.job)

    @property
    def allocated_tres(self) -> TresCounts:
        """A job's include what `sacctmgr modify job` has set."""
        if self.step_view:
            return self.step_view.allocated_tres
        return self.job_view.allocated_tres | self.job.modified_tres

    @property
    def allocated_cpus(self) -> int:
        """It is 0 for a job that has not started."""
        return int(self.allocated_tres.get("cpu", 0))

    @property
    def start(self) -> float:
        start = self.record.start_time
        if not start or not self.truncate_to:
            return start
        return min(max(start, self.truncate_to.since), self.end)

    @property
    def end(self) -> float:
        end = self.record.end_time
        if not self.truncate_to:
            return end
        return min(max(end or inf, self.truncate_to.since), self.truncate_to.until)

    @property
    def elapsed(self) -> int:
        if not self.truncate_to:
            return self.view.elapsed
        return min(self.view.elapsed, int(self.end - self.start))

    @property
    def cpu_seconds(self) -> int:
        return self.elapsed * self.allocated_cpus

    @property
    def waited(self) -> int:
        """For how long the job was eligible and had not started."""
        job = self.job
        if not job.eligible_time:
            return 0
        until = job.start_time or job.end_time or self.context.now
        return int(max(0, until - job.eligible_time))

    @property
    def suspended(self) -> int:
        return int(self.view.suspended)

    def total_usage(self, quantity: str) -> int:
        return sum(step.usage[quantity].total for step in self.summed_steps if quantity in step.usage)
