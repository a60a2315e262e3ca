"""Adds up what jobs held, waited and used within a period.

Everything is in resource-seconds: CPU-seconds, MiB-seconds and GPU-seconds. A run that lies partly outside the period
counts in proportion, as if its use had been even. Use that was not measured is unknown and not zero, so an efficiency
is taken only over what was measured.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from batchyard.client.insight.resource_use import peak_of_overlapping
from batchyard.client.views.accounting_row import TimeWindow
from batchyard.sched.model.job import Job
from batchyard.sched.model.resize import mean_held
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.step import EXTERN_STEP, Step


class HeldAndUsed(Struct, gc=False):
    """One resource of one run."""

    held: float
    used: float | None  # None if it was not measured


class RunUsage(Struct, gc=False):
    """The part of one run of a job that lies in the period."""

    job: Job
    wait: float | None  # for how long it was eligible before it started; None if it started before the period
    cpu: HeldAndUsed
    memory: HeldAndUsed
    gpu: HeldAndUsed


class ResourceTotals(Struct, gc=False):
    held: float = 0
    measured: float = 0  # the part of `held` whose use is known
    used: float = 0

    def add(self, run: HeldAndUsed) -> None:
        self.held += run.held
        if run.held and run.used is not None:
            self.measured += run.held
            self.used += run.used

    @property
    def efficiency(self) -> float | None:
        return self.used / self.measured if self.measured else None

    @property
    def measured_fraction(self) -> float | None:
        return self.measured / self.held if self.held else None


class UsageTotals(Struct, gc=False):
    """The sums over some runs. The runs of one job must be added one after the other."""

    jobs: int = 0
    starts: int = 0  # the runs that started within the period
    total_wait: float = 0  # of those
    longest_wait: float | None = None
    cpu: ResourceTotals = field(default_factory=ResourceTotals)
    memory: ResourceTotals = field(default_factory=ResourceTotals)
    gpu: ResourceTotals = field(default_factory=ResourceTotals)
    last_job_id: int = 0  # so that a requeued job counts once

    @property
    def mean_wait(self) -> float | None:
        return self.total_wait / self.starts if self.starts else None

    def add(self, run: RunUsage) -> None:
        if run.job.id != self.last_job_id:
            self.jobs += 1
            self.last_job_id = run.job.id
        if run.wait is not None:
            self.starts += 1
            self.total_wait += run.wait
            self.longest_wait = max(self.longest_wait or 0, run.wait)
        self.cpu.add(run.cpu)
        self.memory.add(run.memory)
        self.gpu.add(run.gpu)


def usage_within(window: TimeWindow, now: float, job: Job, steps: Sequence[Step]) -> RunUsage | None:
    """None if the run did not overlap the window."""
    start = job.start_time
    end = job.end_time or max(now, start)
    if not start or not job.placement or start > window.until or end < window.since:
        return None
    overlap = min(end, window.until) - max(start, window.since)
    fraction = overlap / (end - start) if end > start else 1
    seconds = job.elapsed(now) * fraction
    wait = max(0, start - (job.eligible_time or job.submit_time)) if start >= window.since else None

    cpus = mean_held(job, now, lambda allocation: allocation.cpu_count)
    memory = mean_held(job, now, lambda allocation: allocation.resources.memory)
    gpus = mean_held(job, now, lambda allocation: sum(item.gpus for item in allocation.gres))
    memory = memory or minimum_resources(job.spec.request).memory  # Where memory is not allocated, the request counts.

    # The use of a job is known only once it has ended, and only if all its steps were measured.
    measured_steps = steps if job.end_time and not any(map(_is_unmeasured, steps)) else ()
    peak_memory = _peak_memory(measured_steps) / 2**20
    return RunUsage(
        job,
        wait,
        HeldAndUsed(cpus * seconds, _seconds_used(measured_steps, "cpu", fraction)),
        HeldAndUsed(memory * seconds, peak_memory * seconds if peak_memory else None),
        HeldAndUsed(gpus * seconds, _seconds_used(measured_steps, "gputime", fraction)),
    )


def _is_unmeasured(step: Step) -> bool:
    """Whether the step ran and left no figures, as when its node was lost. One that could not start used nothing."""
    if step.id == EXTERN_STEP or not step.start_time:
        return False
    return not step.usage and (not step.end_time or step.end_time - step.start_time > 1)


def _seconds_used(steps: Sequence[Step], quantity: str, fraction: float) -> float | None:
    milliseconds = [step.usage[quantity].total for step in steps if quantity in step.usage]
    return sum(milliseconds) / 1000 * fraction if milliseconds else None


def _peak_memory(steps: Sequence[Step]) -> int:
    """In bytes. The peaks of steps that ran at the same time add up."""
    return peak_of_overlapping((step, step.usage["rss"].total) for step in steps if "rss" in step.usage)
