"""Adds up what jobs held, waited and used within a period."""

from collections.abc import Sequence

from msgspec import Struct, field

from batchyard.client.views.accounting_row import TimeWindow
from batchyard.sched.model.job import Job
from batchyard.sched.model.resolved_request import minimum_resources
from batchyard.sched.model.step import Step


class Resource(Struct, gc=False):
    """Each is an amount times seconds."""

    held: float = 0
    measured: float = 0  # the part of that whose use is known
    used: float = 0

    def add(self, held: float, used: float | None) -> None:
        self.held += held
        if held and used is not None:
            self.measured += held
            self.used += used

    @property
    def efficiency(self) -> float | None:
        return self.used / self.measured if self.measured else None

    @property
    def coverage(self) -> float | None:
        return self.measured / self.held if self.held else None


class Tally(Struct, gc=False):
    jobs: int = 0
    starts: int = 0
    waited: float = 0
    longest_wait: float | None = None
    cpu: Resource = field(default_factory=Resource)
    memory: Resource = field(default_factory=Resource)
    gpu: Resource = field(default_factory=Resource)
    last_job: int = 0  # a job's runs follow each other

    @property
    def mean_wait(self) -> float | None:
        return self.waited / self.starts if self.starts else None

    def add(self, run: "Run") -> None:
        self.jobs += run.job.id != self.last_job
        self.last_job = run.job.id
        if run.wait is not None:
            self.starts += 1
            self.waited += run.wait
            self.longest_wait = max(self.longest_wait or 0, run.wait)
        self.cpu.add(*run.cpu)
        self.memory.add(*run.memory)
        self.gpu.add(*run.gpu)


class Run(Struct, gc=False):
    """The part of one run of a job that lies in the period. Each pair is what it held and what it used."""

    job: Job
    wait: float | None  # None if it started earlier
    cpu: tuple[float, float | None]
    memory: tuple[float, float | None]
    gpu: tuple[float, float | None]


def run_within(window: TimeWindow, now: float, job: Job, steps: Sequence[Step]) -> Run | None:
    """Its use is taken to have been even."""
    start, end = job.start_time, job.end_time or max(now, job.start_time)
    if not (start and job.placement) or start > window.until or end < window.since:
        return None
    part = (min(end, window.until) - max(start, window.since)) / (end - start) if end > start else 1
    seconds = job.elapsed(now) * part
    cpus, memory, gpus = 0, 0, 0.0
    for share in job.placement:
        cpus, memory = cpus + share.cpu_count, memory + share.resources.memory
        for holding in share.gres:
            gpus += holding.gpus
    known = steps if job.end_time and not any(map(_is_unmeasured, steps)) else ()
    peak = _peak_memory(known)
    return Run(
        job,
        max(0, start - (job.eligible_time or job.submit_time)) if start >= window.since else None,
        (cpus * seconds, _seconds(known, "cpu", part)),
        ((memory or minimum_resources(job.spec.request).memory) * seconds, peak / 2**20 * seconds if peak else None),
        (gpus * seconds, _seconds(known, "gputime", part)),
    )


def _is_unmeasured(step: Step) -> bool:
    """It ran and left no figures, as when its node was lost. One that could not be started used nothing."""
    return not step.usage and (not step.end_time or step.end_time - step.start_time > 1)


def _seconds(steps: Sequence[Step], quantity: str, part: float) -> float | None:
    totals = [step.usage[quantity].total for step in steps if quantity in step.usage]
    return sum(totals) / 1000 * part if totals else None


def _peak_memory(steps: Sequence[Step]) -> int:
    """The peaks of steps that ran at the same time add up."""
    changes = []
    for step in steps:
        if measure := step.usage.get("rss"):
            changes += [(step.start_time, measure.total), (step.end_time or float("inf"), -measure.total)]
    peak = level = 0
    for _, change in sorted(changes):
        level += change
        peak = max(peak, level)
    return peak
