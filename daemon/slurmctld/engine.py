"""Runs the core: feeds it events, commits their writes, and only then carries out their other effects.

The events of one turn of the loop form a *batch*. `handle` gives each to the core and collects its effects. At the end
of the turn, `flush` stores all of the batch's writes in one commit, so many RPCs share one fsync. The batch's replies
and node commands then go to the outbox, which is sent a time slice at a time.

Invariants:
- Nothing is acknowledged or launched before the writes that it rests on are on disk.
- The outbox is sent only while memory and disk agree, because its messages refer to the core's live records.
- After any exception, memory may be ahead of the disk, and `load` must follow. fault_barrier.py sees to that.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence

from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.conf.records import Config
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.pauses import CONNECTIONS, PauseMeter, YoungGenerationCollector
from batchyard.daemon.slurmctld.store.protocol import Store, blob_digest
from batchyard.sched.core import Core
from batchyard.sched.lifecycle.clock import shift_clock
from batchyard.sched.model.elastic import ProviderResponse
from batchyard.sched.model.events import (
    Effect,
    Event,
    LogEvent,
    Reconfigured,
    RpcClosed,
    RpcReceived,
    SendReply,
    SendToNode,
    StoreWrite,
    Tick,
)
from batchyard.sched.model.job_progress import LookUpPurgedJob
from batchyard.sched.model.rerun import RecalledJobs
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import TimeSlice

_MIN_CLOCK_STEP = 0.25  # seconds; a smaller difference from the wall clock is ignored
_MAX_SLEEP = 10  # seconds; a step of the wall clock wakes nobody, so the engine must look by itself
_LATE_WAKEUP = 2  # seconds; an alarm that is this late means that the process was frozen, as by SIGSTOP
_CATCH_UP = 1  # seconds without Ticks after such a freeze
_LARGE_PAYLOAD_BYTES = 2 << 20

# What sdiag names as the cause of a pause that an event of this type made.
_PAUSE_CAUSES: dict[type, str] = {
    Tick: "timers",
    RpcClosed: CONNECTIONS,
    Reconfigured: "reconfiguring",
    ProviderResponse: "the autoscaler",
}


class ControllerClock:
    """The wall clock, except that it takes a step of that only when the core can be told."""

    def __init__(self) -> None:
        self.offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self.offset

    def follow_wall_clock(self) -> float:
        """Catch up with the wall clock. Returns by how many seconds that was stepped, or 0."""
        # The process may be stopped between any two readings, so the wall clock is compared with one on each side.
        before = self.now()
        wall = time.time()
        after = self.now()
        if before - _MIN_CLOCK_STEP < wall < after + _MIN_CLOCK_STEP:
            return 0
        step = wall - after
        self.offset += step
        return step


class Outbox:
    """The committed replies and node commands that have yet to be sent.

    One event may wake thousands of waiting clients, or start a hundred jobs with scripts of megabytes. So sending is
    done in slices too. Replies keep their order, and so do node commands, but neither kind waits for the other.
    """

    def __init__(self, send: Callable[[SendReply | SendToNode], object]) -> None:
        self._send = send
        self._replies: deque[SendReply] = deque()
        self._commands: deque[SendToNode] = deque()
        self._nodes: set[str] = set()  # every node that has a command waiting, and perhaps others

    def __bool__(self) -> bool:
        return bool(self._replies or self._commands)

    def add_reply(self, reply: SendReply) -> None:
        self._replies.append(reply)

    def add_command(self, command: SendToNode) -> None:
        self._commands.append(command)
        self._nodes.add(command.node)

    def drop_commands(self, node: str) -> None:
        if node in self._nodes:
            self._nodes.remove(node)
            self._commands = deque(command for command in self._commands if command.node != node)

    def send(self, time_slice: TimeSlice) -> None:
        """Send at least one message of each kind, and go on until the slice is spent."""
        while self:
            if self._commands:
                self._send(self._commands.popleft())
            if self._replies:
                self._send(self._replies.popleft())
            if time_slice.spent:
                return
        self._nodes.clear()


class Engine:
    """`carry_out` gets each effect after its commit. `on_commit` gets each whole batch then.

    `load` replaces the core, so nothing else may keep a reference to `core` or `cluster`.
    """

    def __init__(
        self,
        loop: EventLoop,
        config: Config,
        store: Store,
        carry_out: Callable[[Effect], object],
        on_commit: Callable[[Sequence[Effect]], object],
    ) -> None:
        self.config = config  # the one in force
        self.clock = ControllerClock()
        self.pauses = PauseMeter()
        self.before_commit: list[Callable[[], object]] = []  # if one raises, nothing of the batch is saved or done
        self._loop = loop
        self._store = store
        self._carry_out = carry_out
        self._on_commit = on_commit
        self._stored_clock_offset = self.clock.offset  # the clock that the stored times go by
        self._time_slice = TimeSlice(self.clock.now)
        self._collector = YoungGenerationCollector()
        self._alarm: Timer | None = None  # wakes the loop for the next flush
        self._alarm_time = 0.0  # 0 if it is unknown
        self._no_ticks_until = 0.0  # 0 except right after the process was frozen
        loop.on_wake = self.pauses.begin_turn
        loop.on_sleep = self._end_turn
        self.load()

    def load(self) -> None:
        """Make the core from what is on disk, and drop all that was uncommitted or unsent."""
        self._batch: list[Effect] = []
        self._batch_blobs: dict[bytes, bytes] = {}  # by digest
        self._stale_before: dict[str, int] = {}  # by node: its commands before this index of the batch are dropped
        self._outbox = Outbox(self._carry_out)
        self._look_ups: deque[LookUpPurgedJob] = deque()  # the writes before these are committed
        self.clock.offset = self._stored_clock_offset
        superusers = frozenset({0, os.getuid()})
        self.core = Core(self.config, superusers, self._store.load(), self.clock.now())
        self.cluster.statistics.stopwatch = time.perf_counter_ns
        self.cluster.time_slice = TimeSlice(self.clock.now, self.pauses.work_on)

    @property
    def cluster(self) -> ClusterState:
        return self.core.cluster

    # During a turn.

    def handle(self, event: Event) -> None:
        """Give an event to the core, and add its effects to the batch."""
        if isinstance(event, RpcReceived):
            self.pauses.work_on(event.rpc)
        else:
            self.pauses.work_on(_PAUSE_CAUSES.get(type(event), "reports from nodes"))
        self._batch += self.core.handle(event, self.clock.now())

    def reply_after_commit(self, reply: SendReply) -> None:
        self._batch.append(reply)

    def log_after_commit(self, job_id: int, text: str) -> None:
        """Add a line to a job's history."""
        self._batch.append(LogEvent(text, job_id, self.clock.now()))

    def recall_jobs(self, job_ids: list[int]) -> RecalledJobs:
        """Read those of the jobs that are purged. The batch must be empty, so that the store agrees with memory."""
        return self._store.recall_purged_jobs(job_ids)

    def drop_commands(self, node: str) -> None:
        """Drop the node's unsent commands, whose daemon may be gone. Its registration sends those that count again."""
        self._stale_before[node] = len(self._batch)
        self._outbox.drop_commands(node)

    def add_blobs(self, blobs: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """Hold an RPC's blobs until the commit. The core sees only their digests, which this returns."""
        digests = tuple(map(blob_digest, blobs))
        self._batch_blobs.update(zip(digests, blobs, strict=True))
        return digests

    def read_blob(self, digest: bytes) -> bytes:
        return self._batch_blobs.get(digest) or self._store.read_blob(digest)

    # At the end of a turn.

    def flush(self) -> None:
        """Give the core its Tick if that is due, commit the batch, send what the slice allows, and set the alarm."""
        if self._store.has_deferred_work:
            self.pauses.work_on("saving state")
            self._store.do_deferred_work()
        self._answer_look_ups()
        now = self.clock.now()
        self._tick_if_due(now)
        self._commit_and_send()
        if not self._no_ticks_until and not self._outbox:  # the deadlines in the outbox go by the old time
            self._follow_wall_clock()
        if self._outbox or self._look_ups or self._store.has_deferred_work:
            self._set_alarm(now)
        else:
            self._set_alarm(max(self.core.wake_time, self._no_ticks_until))

    def send_all(self) -> None:
        """Empty the outbox, however long that takes. It is for when the controller stops."""
        self._outbox.send(TimeSlice())

    def _answer_look_ups(self) -> None:
        self._time_slice.begin()
        while self._look_ups and not self._time_slice.spent:
            self.pauses.work_on("recalling ended jobs")
            answer = self._store.look_up_purged_job(self._look_ups.popleft())
            self._batch += self.core.handle(answer, self.clock.now())

    def _tick_if_due(self, now: float) -> None:
        """After a freeze the Tick waits, so that the results which came meanwhile go before the limits that passed."""
        was_frozen = 0 < self._alarm_time < now - _LATE_WAKEUP
        if was_frozen and not self._no_ticks_until:
            self._no_ticks_until = now + _CATCH_UP
        if self._no_ticks_until > now:
            return
        self._no_ticks_until = 0
        if self.core.wake_time <= now:
            self.handle(Tick())

    def _follow_wall_clock(self) -> None:
        step = self.clock.follow_wall_clock()
        if not step:
            return
        log.warning("the clock was set %s by %.1f s", "forwards" if step > 0 else "back", abs(step))
        shift_clock(self.cluster, step)
        self._alarm_time = 0
        self.handle(Tick())
        self._commit_and_send()

    def _commit_and_send(self) -> None:
        """A node command that cannot be sent is an event, so sending may begin a batch, which is committed too."""
        while self._batch or self._outbox:
            if self._batch:
                self._commit_batch()
            if sum(map(len, self._batch_blobs.values())) > _LARGE_PAYLOAD_BYTES:
                break  # storing the blobs and sending them too would make this turn too long
            self.pauses.work_on("sending replies and node commands")
            self._time_slice.begin()
            self._outbox.send(self._time_slice)
            if not self._batch:
                break
        self._batch_blobs.clear()
        self._stale_before.clear()

    def _commit_batch(self) -> None:
        self.pauses.work_on("saving state")
        for check in self.before_commit:
            check()
        batch = self._batch
        stale_before = self._stale_before
        self._batch = []
        self._stale_before = {}
        self._store.commit([effect for effect in batch if isinstance(effect, StoreWrite)], self._batch_blobs)
        self._stored_clock_offset = self.clock.offset
        for index, effect in enumerate(batch):
            if isinstance(effect, SendReply):
                self._outbox.add_reply(effect)
            elif isinstance(effect, SendToNode):
                if index >= stale_before.get(effect.node, 0):
                    self._outbox.add_command(effect)
            elif isinstance(effect, LookUpPurgedJob):
                self._look_ups.append(effect)
            else:
                self._carry_out(effect)
        self._on_commit(batch)

    def _set_alarm(self, wake_time: float) -> None:
        """An alarm that is already set for an earlier time stays, since a flush too many does no harm."""
        now = self.clock.now()
        if now < self._alarm_time <= wake_time:
            return
        if self._alarm:
            self._alarm.cancel()
        delay = min(max(0, wake_time - now), _MAX_SLEEP)
        self._alarm = self._loop.wake_after(delay + 1e-6)  # rounding must not make it early
        self._alarm_time = now + delay

    def _end_turn(self) -> None:
        self.pauses.work_on("collecting garbage")
        self._collector.collect_if_due()
        self.pauses.end_turn(self.clock.now())
