"""The rows of sacct and sstat, and the window of time that sacct looks at."""

from math import inf

from msgspec import Struct

from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.resources import SizeFormat
from batchyard.conf.records import Record
from batchyard.sched.model.job import Exit, Job, JobState
from batchyard.sched.model.step import Step
from batchyard.sched.model.tres import TresCounts
from batchyard.sched.model.usage import Usage


class TimeWindow(Record, frozen=True):
    since: float = 0
    until: float = inf

    def meets(self, start: float, end: float) -> bool:
        """Whether a period overlaps it. A start of 0 is one that never came, and an end of 0 is still to come."""
        return bool(start) and int(start) <= self.until and (end or inf) >= self.since

    def saw(self, job: Job, state: str) -> bool:
        """Whether the job was in this state at some time within it."""
        if state == JobState.PENDING:
            return self.meets(job.eligible_time, job.start_time or job.end_time)
        if state == JobState.RUNNING:
            return self.meets(job.start_time, job.end_time)
        if state == JobState.SUSPENDED:
            return job.state is JobState.SUSPENDED and self.meets(job.suspend_time, 0)
        return job.state == state and self.meets(job.end_time, job.end_time)


class AccountingRow(Struct, gc=False):
    """A job, or one of its steps."""

    view: JobView
    step: StepView | None
    parts: list[Step]  # the steps whose usage it adds up
    cut: TimeWindow | None = None  # from --truncate

    @property
    def job(self) -> Job:
        return self.view.job

    @property
    def units(self) -> SizeFormat:
        return self.view.context.display.sizes

    @property
    def shown(self) -> JobView | StepView:
        return self.step or self.view

    @property
    def record(self) -> Job | Step:
        return self.step.step if self.step else self.job

    @property
    def usage(self) -> Usage:
        return self.step.step.usage if self.step else {}

    @property
    def allocated(self) -> TresCounts:
        return self.shown.allocated

    @property
    def exit(self) -> Exit:
        return self.record.exit

    @property
    def state(self) -> str:
        if self.step:
            return self.step.state
        named = self.job.state is JobState.CANCELLED and self.job.cancelled_by is not None
        return f"CANCELLED by {self.job.cancelled_by}" if named else self.job.state.value

    @property
    def start(self) -> float:
        start = self.record.start_time
        return min(max(start, self.cut.since), self.end) if start and self.cut else start

    @property
    def end(self) -> float:
        end = self.record.end_time
        return min(max(end or inf, self.cut.since), self.cut.until) if self.cut else end

    @property
    def elapsed(self) -> int:
        whole = self.shown.elapsed
        return min(whole, int(self.end - self.start)) if self.cut else whole

    @property
    def cpu_seconds(self) -> int:
        return self.elapsed * self.shown.cpu_count

    @property
    def waited(self) -> int:
        job = self.job
        until = job.start_time or job.end_time or self.view.context.now
        return int(max(0, until - job.eligible_time)) if job.eligible_time else 0

    @property
    def suspended(self) -> int:
        job = self.job
        pause = self.view.context.now - job.suspend_time if job.state is JobState.SUSPENDED else 0
        return 0 if self.step else int(job.suspended_for + pause)

    def total(self, quantity: str) -> int:
        return sum(step.usage[quantity].total for step in self.parts if quantity in step.usage)
