"""Answers sdiag with the controller's figures about itself."""

import os
import time
from collections.abc import Callable
from copy import deepcopy

from msgspec.structs import replace

from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.rpc.pending import PendingRpcs
from batchyard.daemon.slurmctld.rpc.streaming import CoalescedQuery, ReplyStreamer
from batchyard.daemon.slurmctld.rpc_statistics import RpcStatistics
from batchyard.sched.model.job import Identity, JobState
from batchyard.sched.model.replies import Done, Refusal
from batchyard.sched.model.statistics import ReadStatistics, ResetStatistics, Statistics
from batchyard.sched.state.slicing import Work, batches

_PRIVATE_DATA_ABOUT_USERS = ("jobs", "usage", "users")  # each of these hides the other users' counts of RPCs
_CLOCK_READINGS = 1000


class Diagnostics:
    def __init__(
        self,
        engine: Engine,
        rpcs: PendingRpcs,
        streamer: ReplyStreamer,
        rpc_statistics: RpcStatistics,
        count_unsent_messages: Callable[[], int],
    ) -> None:
        self._engine = engine
        self._rpcs = rpcs
        self._rpc_statistics = rpc_statistics
        self._count_unsent_messages = count_unsent_messages
        self._clock_latency = _measure_clock_latency()
        self._query = CoalescedQuery(streamer, "REQUEST_STATS_INFO", self.gather)

    def read_statistics(self, rpc_id: int, caller: Identity, _: ReadStatistics) -> None:
        auth = self._engine.cluster.auth
        hides_other_users = any(auth.hides(data, caller) for data in _PRIVATE_DATA_ABOUT_USERS)

        def reply(statistics: Statistics | None) -> None:
            if not statistics:
                self._rpcs.reply(rpc_id, Refusal("Unexpected error in slurmctld", "its log says more"))
                return
            if hides_other_users:
                statistics = replace(statistics, by_user=[row for row in statistics.by_user if row.id == caller.uid])
            self._rpcs.reply(rpc_id, statistics)

        self._query.request(reply)

    def reset_statistics(self, rpc_id: int, caller: Identity, _: ResetStatistics) -> None:
        engine = self._engine
        engine.cluster.auth.require_operator(caller)
        engine.cluster.statistics.reset(engine.clock.now())
        self._rpc_statistics.reset()
        engine.pauses.reset()
        self._rpcs.reply(rpc_id, Done())

    def gather(self) -> Work[Statistics]:
        engine = self._engine
        pending = 0
        running = 0
        for jobs in batches(engine.cluster.jobs.values()):
            for job in jobs:
                if job.state is JobState.PENDING:
                    pending += job.task_count
                elif job.state is JobState.RUNNING:
                    running += 1
            yield
        now = engine.clock.now()
        counts = engine.cluster.statistics
        return Statistics(
            now=now,
            period=deepcopy(counts.period(now)),
            ever_backfilled=counts.ever_backfilled,
            ever_backfilled_components=counts.ever_backfilled_components,
            pending=pending,
            running=running,
            threads=len(os.listdir("/proc/self/task")),
            clock_time=self._clock_latency,
            by_kind=self._rpc_statistics.by_type(),
            by_user=self._rpc_statistics.by_user(),
            longest_pause=engine.pauses.by_elapsed.longest(now),
            costliest_pause=engine.pauses.by_cpu.longest(now),
            unsent_messages=self._count_unsent_messages(),
        )


def _measure_clock_latency() -> int:
    """The microseconds that 1000 readings of the clock take, which Slurm's sdiag shows too."""
    began = time.perf_counter_ns()
    for _ in range(_CLOCK_READINGS):
        time.time()
    return (time.perf_counter_ns() - began) // 1000
