"""Counts what the core does. No decision reads these figures, and they are not stored."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from batchyard.sched.model.events import StoredState
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.statistics import Passes, Period
from batchyard.sched.policy.base import Policy

if TYPE_CHECKING:
    from batchyard.sched.state.cluster import ClusterState

_DAY = 86400
_OUR_FAULTS = "NodeDown", "JobLaunchFailure"


class Counts(Policy):
    def __init__(self, cluster: "ClusterState", stored: StoredState) -> None:
        super().__init__(cluster, stored)
        self.stopwatch: Callable[[], int] = int  # nanoseconds; whoever runs the core may lend it a real one
        self.ever_backfilled = 0
        self.reset(cluster.now)

    def reset(self, now: float) -> None:
        self._period, self._midnight = Period(now), (now // _DAY + 1) * _DAY

    def period(self, now: float) -> Period:
        """A new one begins at midnight UTC."""
        if now >= self._midnight:
            self.reset(now // _DAY * _DAY)
        return self._period

    def on_clock_shift(self, seconds: float) -> None:
        self._period.since += seconds
        self._midnight = (self._period.since // _DAY + 1) * _DAY

    def submitted(self, job: Job) -> None:
        self.period(self.cluster.now).submitted += job.task_count

    def ended(self, job: Job) -> None:
        """As in Slurm, a job that fails by its own fault has completed."""
        period = self.period(self.cluster.now)
        if job.reason in _OUR_FAULTS:
            period.failed += 1
        elif job.state is JobState.CANCELLED:
            period.cancelled += job.task_count
        elif job.start_time and job.state is not JobState.REQUEUED:
            period.completed += 1

    def passed_in_order(self, began: int, queued: int, depth: int, starts: int, cut_short: bool) -> None:
        period = self.period(self.cluster.now)
        period.started += starts
        self._note(period.in_order, began, queued, depth, cut_short)

    def backfilled(self, began: int, queued: int, depth: int, tried: int, starts: int, cut_short: bool) -> None:
        period = self.period(self.cluster.now)
        period.started += starts
        period.backfilled += starts
        self.ever_backfilled += starts
        passes = period.backfill
        passes.tried, passes.plans = tried, len(self.cluster.timeline.reservations)
        passes.tried_sum += tried
        passes.plans_sum += passes.plans
        self._note(passes, began, queued, depth, cut_short)

    def _note(self, passes: Passes, began: int, queued: int, depth: int, cut_short: bool) -> None:
        time = (self.stopwatch() - began) // 1000
        passes.when, passes.time, passes.depth, passes.queued = self.cluster.now, time, depth, queued
        if time > passes.time_max:
            passes.time_max = time
        passes.count += 1
        passes.cut_short += cut_short
        passes.time_sum += time
        passes.depth_sum += depth
        passes.queued_sum += queued
