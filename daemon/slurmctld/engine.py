"""Feeds events to the core, commits each batch of their writes, and only then lets their other effects out."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence

from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.conf.records import Config
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.calls.outbox import Outbox
from batchyard.daemon.slurmctld.clock import Clock
from batchyard.daemon.slurmctld.diagnostics.pauses import CONNECTIONS, PauseMeter
from batchyard.daemon.slurmctld.garbage import YoungCollector
from batchyard.daemon.slurmctld.store.reading import blob_digest
from batchyard.daemon.slurmctld.store.store import Store
from batchyard.sched.clock import shift_clock
from batchyard.sched.core import Core
from batchyard.sched.model.elastic import ProviderResponse
from batchyard.sched.model.events import (
    Effect,
    Event,
    Reconfigured,
    RpcClosed,
    RpcReceived,
    SendReply,
    SendToNode,
    StoreWrite,
    Tick,
)
from batchyard.sched.model.job_progress import LookUpPurgedJob
from batchyard.sched.state.slicing import TimeSlice

_OVERSLEPT, _CATCH_UP = 2, 1  # seconds
_LONGEST_SLEEP = 10  # seconds; a step of the clock wakes nobody
_LARGE_PAYLOAD = 2 << 20  # bytes
_CAUSES = {Tick: "timers", RpcClosed: CONNECTIONS, Reconfigured: "reconfiguring", ProviderResponse: "the autoscaler"}


class Engine:
    """After any exception, memory may be ahead of the disk, and `load` must follow."""

    def __init__(
        self,
        loop: EventLoop,
        config: Config,
        store: Store,
        carry_out: Callable[[Effect], object],
        committed: Callable[[Sequence[Effect]], object],
    ) -> None:
        self.clock, self._loop, self._store, self._carry_out = Clock(), loop, store, carry_out
        self._committed = committed
        self.before_commit: list[Callable[[], object]] = []  # if one raises, nothing of the batch is saved or done
        self._stored_offset = self.clock.offset  # the clock that the stored times go by
        self._alarm: Timer | None = None
        self._alarm_time = self._hold = 0.0
        self._effects: list[Effect] = []
        self._blobs: dict[bytes, bytes] = {}
        self._obsolete: dict[str, int] = {}  # by node, the length of the batch when it opened a new session
        self.pauses = PauseMeter()
        loop.on_wake = self.pauses.begin_turn
        loop.on_sleep = self._end_turn
        self._collector = YoungCollector()
        self._sending = TimeSlice(self.clock.now)
        self.load(config)

    def load(self, config: Config) -> None:
        self._effects, self._blobs, self._obsolete = [], {}, {}
        self._outbox = Outbox(self._carry_out)
        self._recalls: deque[LookUpPurgedJob] = deque()  # whose writes before them are committed
        self.clock.offset = self._stored_offset
        self.core = Core(config, frozenset({0, os.getuid()}), self._store.load(), self.clock.now())
        self.core.cluster.statistics.stopwatch = time.perf_counter_ns
        self.core.cluster.time_slice = TimeSlice(self.clock.now, self.pauses.work_on)

    def handle(self, event: Event) -> None:
        self.pauses.work_on(
            event.rpc if isinstance(event, RpcReceived) else _CAUSES.get(type(event), "reports from nodes")
        )
        self._effects += self.core.handle(event, self.clock.now())

    def defer(self, reply: SendReply) -> None:
        self._effects.append(reply)

    def drop_orders(self, node: str) -> None:
        """Those so far. They were meant for a daemon that may be gone, and a registration renews all that counts."""
        self._obsolete[node] = len(self._effects)
        self._outbox.drop_orders(node)

    def keep(self, blobs: tuple[bytes, ...]) -> tuple[bytes, ...]:
        digests = tuple(map(blob_digest, blobs))
        self._blobs.update(zip(digests, blobs, strict=True))
        return digests

    def blob(self, digest: bytes) -> bytes:
        return self._blobs.get(digest) or self._store.blob(digest)

    def flush(self) -> None:
        if self._store.untidy:
            self.pauses.work_on("saving state")
            self._store.tidy()
        self._sending.begin()
        while self._recalls and not self._sending.spent:
            self.pauses.work_on("recalling ended jobs")
            self._effects += self.core.handle(self._store.recall(self._recalls.popleft()), self.clock.now())
        now = self.clock.now()
        if not self._hold and 0 < self._alarm_time < now - _OVERSLEPT:
            self._hold = now + _CATCH_UP  # the results that came during a pause go before the limits that passed
        if self._hold <= now:
            self._hold = 0
            if self.core.wake_time <= now:
                self.handle(Tick())
        self._commit()
        if not (self._hold or self._outbox) and (step := self.clock.follow()):  # the orders so far go by the old time
            log.warning("the clock was set %s by %.1f s", "forwards" if step > 0 else "back", abs(step))
            shift_clock(self.core.cluster, step)
            self._alarm_time = 0
            self.handle(Tick())
            self._commit()
        has_work = self._outbox or self._recalls or self._store.untidy
        self._set_alarm(now if has_work else max(self.core.wake_time, self._hold))

    def send_all(self) -> None:
        """Before the controller stops."""
        self._outbox.send(TimeSlice())

    def _end_turn(self) -> None:
        self.pauses.work_on("collecting garbage")
        self._collector.collect_if_due()
        self.pauses.end_turn(self.clock.now())

    def _commit(self) -> None:
        """It sends only while memory and disk agree, since a reply or an order refers to the live records."""
        while self._effects or self._outbox:
            if self._effects:
                self._commit_batch()
            if sum(map(len, self._blobs.values())) > _LARGE_PAYLOAD:  # to send it too would make this turn too long
                break
            self.pauses.work_on("sending replies and orders")
            self._sending.begin()
            self._outbox.send(self._sending)
            if not self._effects:  # an order that cannot be sent is an event
                break
        self._blobs.clear()
        self._obsolete.clear()

    def _commit_batch(self) -> None:
        self.pauses.work_on("saving state")
        for check in self.before_commit:
            check()
        effects, obsolete, self._effects, self._obsolete = self._effects, self._obsolete, [], {}
        self._store.commit([e for e in effects if isinstance(e, StoreWrite)], self._blobs)
        self._stored_offset = self.clock.offset
        for index, effect in enumerate(effects):
            if isinstance(effect, LookUpPurgedJob):
                self._recalls.append(effect)
            elif not isinstance(effect, SendReply | SendToNode):
                self._carry_out(effect)
            elif not (obsolete and isinstance(effect, SendToNode) and index < obsolete.get(effect.node, 0)):
                self._outbox.add(effect)
        self._committed(effects)

    def _set_alarm(self, wake_time: float) -> None:
        """It only wakes the loop, which then flushes."""
        now = self.clock.now()
        if not now < self._alarm_time <= wake_time:
            if self._alarm:
                self._alarm.cancel()
            delay = min(max(0, wake_time - now), _LONGEST_SLEEP)
            self._alarm, self._alarm_time = self._loop.after(delay + 1e-6, list), now + delay
