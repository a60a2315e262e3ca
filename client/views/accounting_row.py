"""The rows of sacct and sstat, and the window of time that sacct looks at."""

from math import inf

from msgspec import Struct

from batchyard.client.views.context import ViewContext
from batchyard.client.views.job_view import JobView, StepView
from batchyard.conf.records import Record
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.step import Step
from batchyard.sched.model.usage import Usage


class TimeWindow(Record, frozen=True):
    since: float = 0
    until: float = inf

    def overlaps(self, start: float, end: float) -> bool:
        """As in records, a start of 0 is one that never came, and an end of 0 is still to come."""
        if not start:
            return False
        return int(start) <= self.until and (end or inf) >= self.since

    def saw_job_in_state(self, job: Job, state: str) -> bool:
        """Whether the job was in this state at some time within the window."""
        if state == JobState.PENDING:
            return self.overlaps(job.eligible_time, job.start_time or job.end_time)
        if state == JobState.RUNNING:
            return self.overlaps(job.start_time, job.end_time)
        if state == JobState.SUSPENDED:
            return job.state is JobState.SUSPENDED and self.overlaps(job.suspend_time, 0)
        return job.state == state and self.overlaps(job.end_time, job.end_time)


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
        return self.job.state.value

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
        return self.elapsed * self.view.cpu_count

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
        """For how long the job has been suspended in all."""
        if self.step_view:
            return 0
        seconds = self.job.suspended_for
        if self.job.state is JobState.SUSPENDED:
            seconds += self.context.now - self.job.suspend_time
        return int(seconds)

    def total_usage(self, quantity: str) -> int:
        return sum(step.usage[quantity].total for step in self.summed_steps if quantity in step.usage)
