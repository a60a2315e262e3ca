"""Follows the controller, and makes snapshots of the cluster.

The controller pushes its changes into a ClusterMirror, which has the unfinished jobs and the nodes. After each push,
the jobs that have ended are read from the end of the change feed. That is in the store, so it also has the jobs that
have left the controller's memory. Each push, and a timer once a second, makes a new snapshot. The timer only moves the
clocks on, and makes no RPC.

Under the interactive screen all this runs in a thread, so that a huge cluster never holds up a key.
"""

import contextlib
import heapq
import time
from collections.abc import Callable

from batchyard.cli.batchyard.top.snapshot import ClusterSnapshot
from batchyard.cli.common.query import CommandContext
from batchyard.client.rpc_client import RETRY_SECONDS, RpcClient
from batchyard.client.transport.local_rpc import Unreachable
from batchyard.client.transport.loop import Callback, EventLoop, do_nothing
from batchyard.client.watch import ClusterMirror, has_ended, newest_change, next_changes
from batchyard.sched.model.job import Job
from batchyard.sched.model.replies import Refused

# Snapshots start this many times as far apart as one takes to make, so that a huge cluster does not take a whole CPU.
_SNAPSHOT_SPACING = 10
_HURRY_SECONDS = 3  # for which that spacing is waived after the user has changed something

_MAX_ENDED_JOBS = 1000
_MAX_CHANGES_READ = 5 * _MAX_ENDED_JOBS  # at one time; a run makes three or four
_MAX_ENDED_AGE = 86400  # seconds


class _EndedJobs:
    """The jobs that have ended most recently."""

    def __init__(self, client: RpcClient) -> None:
        self._client = client
        self._by_id: dict[int, Job] = {}
        self._cursor = 0  # in the change feed

    def catch_up(self) -> None:
        newest = newest_change(self._client)
        self._cursor = max(min(self._cursor, newest), newest - _MAX_CHANGES_READ)
        while self._cursor < newest:
            page = next_changes(self._client, self._cursor, RETRY_SECONDS)
            if not page:
                raise Unreachable("the controller has gone away")
            for change in page.changes:
                if has_ended(change.job):
                    self._by_id[change.job.id] = change.job
                else:
                    self._by_id.pop(change.job.id, None)
            self._cursor = page.last
        latest = heapq.nlargest(_MAX_ENDED_JOBS, self._by_id.values(), key=lambda job: job.end_time)
        self._by_id = {job.id: job for job in latest}

    def since(self, stamp: float) -> list[Job]:
        return [job for job in self._by_id.values() if job.end_time >= stamp]


class ClusterFeed:
    """Making one waits for the first snapshot, and raises Refused if there is none to be had."""

    def __init__(self, context: CommandContext, idle_after: int, with_ended_jobs: bool) -> None:
        self.client = RpcClient(context.rpc.conf, retry_seconds=0)  # for calls that must not wait out a restart
        self._context = context
        self._idle_after = idle_after
        self._loop = EventLoop()
        self._ended = _EndedJobs(self.client) if with_ended_jobs else None
        self._has_new_data = False  # since the last snapshot
        self._next_snapshot_time = 0.0  # on the monotonic clock
        self._hurry_until = 0.0  # likewise
        self._is_stopped = False
        self._after_change: Callback = do_nothing

        context.cluster_name  # noqa: B018  (fetched now, while a failure can be reported plainly)
        self._mirror = ClusterMirror(context.rpc, self._loop, self._on_change)
        self._timeout = self._loop.after(RETRY_SECONDS, self._fail_if_unreachable)
        self._loop.run(until=lambda: self._has_new_data)
        self._timeout.cancel()
        self.snapshot = self._take_snapshot()

    def follow(self, on_update: Callable[[ClusterSnapshot, bool], object]) -> None:
        """Call `on_update` with the snapshot, and with whether the controller is there, at least once a second.

        It returns after `stop`, or raises Refused.
        """

        def update() -> None:
            if self._mirror.connected:
                self._context.now = time.time()
                now = time.monotonic()
                if now >= self._next_snapshot_time or (self._has_new_data and now < self._hurry_until):
                    self.snapshot = self._take_snapshot()
            on_update(self.snapshot, self._mirror.connected)

        def update_every_second() -> None:
            update()
            self._loop.after(1 - time.time() % 1, update_every_second)

        self._after_change = update
        update_every_second()
        with contextlib.closing(self._mirror):
            self._loop.run(until=lambda: self._is_stopped)

    # These three may be called from another thread.

    def stop(self) -> None:
        self._is_stopped = True

    def hurry(self) -> None:
        """The user has changed something, and should see the result at once, however large the cluster is."""
        self._hurry_until = time.monotonic() + _HURRY_SECONDS

    def keep_reasons_fresh(self, waiting_job_ids: list[int]) -> None:
        self._mirror.resend_jobs = waiting_job_ids

    def _on_change(self) -> None:
        self._has_new_data = True
        self._after_change()

    def _fail_if_unreachable(self) -> None:
        """Limits the wait for the first data. A controller that is connected but slow is waited for."""
        if not self._mirror.connected:
            raise Unreachable("the controller has gone away")
        self._timeout = self._loop.after(RETRY_SECONDS, self._fail_if_unreachable)

    def _take_snapshot(self) -> ClusterSnapshot:
        if self._ended and self._has_new_data:
            with contextlib.suppress(Refused):  # The mirror notices an outage, and is filled again after it.
                self._ended.catch_up()
        self._has_new_data = False
        now = self._context.now = time.time()
        started = time.monotonic()
        unfinished = self._mirror.jobs
        ended = self._ended.since(now - _MAX_ENDED_AGE) if self._ended else []
        jobs = [*unfinished.values(), *(job for job in ended if job.id not in unfinished)]
        snapshot = ClusterSnapshot(self._context, jobs, self._mirror.nodes.values(), self._idle_after)
        self._next_snapshot_time = started + _SNAPSHOT_SPACING * (time.monotonic() - started)
        return snapshot
