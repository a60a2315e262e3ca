"""The controller's figures about itself: it answers sdiag, and switches the metrics endpoints on and off."""

import os
import time
from collections import defaultdict
from copy import deepcopy
from typing import TYPE_CHECKING

from msgspec.structs import replace

from batchyard.conf.records import Config
from batchyard.daemon.slurmctld.diagnostics.call_names import Name, name_of
from batchyard.daemon.slurmctld.diagnostics.chores import Chore
from batchyard.daemon.slurmctld.service import Handlers, Service
from batchyard.sched.model.job import Identity, JobState
from batchyard.sched.model.replies import Done, Refusal
from batchyard.sched.model.statistics import ReadStatistics, ResetStatistics, Served, Statistics
from batchyard.sched.state.slicing import Work, batches

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

_FAILED = Refusal("Unexpected error in slurmctld", "its log says more")


class _Calls:
    __slots__ = ("count", "seconds")

    def __init__(self) -> None:
        self.count, self.seconds = 0, 0.0


def _served(calls: dict[Name, _Calls]) -> list[Served]:
    return [Served(*name, each.count, round(each.seconds * 1e6)) for name, each in calls.items()]


def _time_the_clock() -> int:
    began = time.perf_counter_ns()
    for _ in range(1000):
        time.time()
    return (time.perf_counter_ns() - began) // 1000


class Diagnostics(Service):
    def __init__(self, controller: "Controller") -> None:
        super().__init__(controller)
        self._by_kind: dict[Name, _Calls] = defaultdict(_Calls)
        self._by_user: dict[Name, _Calls] = defaultdict(_Calls)
        self._clock_time = _time_the_clock()
        self._chore = Chore(controller.listings, "REQUEST_STATS_INFO", self._gather)
        controller.listings.time_slice.work_on = controller.engine.pauses.work_on
        self._serving = False
        self.configure(controller.config)

    def handlers(self) -> Handlers:
        return {ReadStatistics: self._read, ResetStatistics: self._reset}

    def configure(self, config: Config) -> None:
        settings = config.settings
        wanted = bool(settings.metrics_type) and "disable_http" not in settings.communication_parameters
        if wanted and not self._serving:
            from batchyard.daemon.slurmctld.metrics.endpoints import Endpoints

            self.controller.port.share(Endpoints(self.controller, self._gather).answer)
        elif self._serving and not wanted:
            self.controller.port.share(None)
        self._serving = wanted

    def served(self, caller: Identity, call: object, seconds: float) -> None:
        for each in self._by_kind[name_of(call)], self._by_user[caller.uid, caller.name]:
            each.count += 1
            each.seconds += seconds

    def _read(self, ticket: int, caller: Identity, _: ReadStatistics) -> None:
        def reply(figures: Statistics | None) -> None:
            if figures and private:
                figures = replace(figures, by_user=[each for each in figures.by_user if each.id == caller.uid])
            self.controller.callers.reply(ticket, figures or _FAILED)

        private = any(
            self.controller.engine.core.cluster.auth.hides(data, caller) for data in ("jobs", "usage", "users")
        )
        self._chore.ask(reply)

    def _reset(self, ticket: int, caller: Identity, _: ResetStatistics) -> None:
        engine = self.controller.engine
        engine.core.cluster.auth.require_operator(caller)
        engine.core.cluster.statistics.reset(engine.clock.now())
        self._by_kind.clear()
        self._by_user.clear()
        engine.pauses.reset()
        self.controller.callers.reply(ticket, Done())

    def _gather(self) -> Work[Statistics]:
        engine, pending, running = self.controller.engine, 0, 0
        for jobs in batches(engine.core.cluster.jobs.values()):
            pending += sum(job.task_count for job in jobs if job.state is JobState.PENDING)
            running += sum(job.state is JobState.RUNNING for job in jobs)
            yield
        now, counts = engine.clock.now(), engine.core.cluster.statistics
        return Statistics(
            now=now,
            period=deepcopy(counts.period(now)),
            ever_backfilled=counts.ever_backfilled,
            pending=pending,
            running=running,
            threads=len(os.listdir("/proc/self/task")),
            clock_time=self._clock_time,
            by_kind=_served(self._by_kind),
            by_user=_served(self._by_user),
            longest_pause=engine.pauses.by_elapsed.at(now),
            costliest_pause=engine.pauses.by_cpu.at(now),
        )
