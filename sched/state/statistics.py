"""The counters that sdiag shows. No decision reads them, and they are not stored."""

from collections.abc import Callable

from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.reasons import EndReason
from batchyard.sched.model.statistics import PassStatistics, PeriodStatistics

_DAY = 86400
_CLUSTER_FAULTS = EndReason.NODE_DOWN, EndReason.LAUNCH_FAILURE


class StatisticsCollector:
    def __init__(self, now: float) -> None:
        # Reads a clock in nanoseconds. The core has none, so this gives 0 unless whoever runs the core replaces it.
        self.stopwatch: Callable[[], int] = int
        self.ever_backfilled = 0  # since the controller's start; no reset clears it
        self.ever_backfilled_components = 0  # those of them that are components of heterogeneous jobs
        self.reset(now)

    def reset(self, now: float) -> None:
        self._period = PeriodStatistics(now)
        self._period_end = _last_midnight(now) + _DAY

    def period(self, now: float) -> PeriodStatistics:
        """The counts since the last reset. As in Slurm, they are reset at midnight UTC."""
        if now >= self._period_end:
            self.reset(_last_midnight(now))
        return self._period

    def on_clock_shift(self, seconds: float) -> None:
        self._period.since += seconds
        self._period_end = _last_midnight(self._period.since) + _DAY

    def count_submission(self, now: float, job: Job) -> None:
        self.period(now).submitted += job.task_count

    def count_end(self, now: float, job: Job) -> None:
        """As in Slurm, a job that fails by its own fault has completed."""
        period = self.period(now)
        if job.reason in _CLUSTER_FAULTS:
            period.failed += 1
        elif job.state is JobState.CANCELLED:
            period.cancelled += job.task_count
        elif job.start_time and job.state is not JobState.REQUEUED:
            period.completed += 1

    def record_main_pass(self, now: float, began: int, queued: int, depth: int, starts: int, cut_short: bool) -> None:
        """`began` is what the stopwatch read when the pass began."""
        period = self.period(now)
        period.started += starts
        self._record_pass(period.main, now, began, queued, depth, cut_short)

    def record_backfill_pass(
        self,
        now: float,
        reservations: int,
        began: int,
        queued: int,
        depth: int,
        tried: int,
        starts: int,
        cut_short: bool,
    ) -> None:
        period = self.period(now)
        period.started += starts
        period.backfilled += starts
        self.ever_backfilled += starts
        passes = period.backfill
        passes.tried = tried
        passes.tried_sum += tried
        passes.plans = reservations
        passes.plans_sum += reservations
        self._record_pass(passes, now, began, queued, depth, cut_short)

    def _record_pass(
        self, passes: PassStatistics, now: float, began: int, queued: int, depth: int, cut_short: bool
    ) -> None:
        microseconds = (self.stopwatch() - began) // 1000
        passes.count += 1
        if cut_short:
            passes.cut_short += 1
        passes.when = now
        passes.time = microseconds
        passes.time_sum += microseconds
        if microseconds > passes.time_max:
            passes.time_max = microseconds
        passes.depth = depth
        passes.depth_sum += depth
        passes.queued = queued
        passes.queued_sum += queued


def _last_midnight(time: float) -> float:
    return time // _DAY * _DAY
