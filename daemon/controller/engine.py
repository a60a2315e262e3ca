"""Feeds events to the core, commits each batch of their writes, and only then lets their other effects out."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence

from batchyard.client.wire.loop import Loop, Timer
from batchyard.conf.records import Config
from batchyard.daemon.controller.clock import Clock
from batchyard.daemon.controller.store.store import Store
from batchyard.daemon.process import log
from batchyard.sched.clock import shift_clock
from batchyard.sched.core import Core
from batchyard.sched.model.events import Effect, Event, Reply, Tell, Tick, Write

_OVERSLEPT, _CATCH_UP = 2, 1  # seconds
_LONGEST_SLEEP = 10  # seconds; a step of the clock wakes nobody


class Engine:
    """After any exception, memory may be ahead of the disk, and `load` must follow."""

    def __init__(
        self,
        loop: Loop,
        config: Config,
        store: Store,
        carry_out: Callable[[Effect], object],
        committed: Callable[[Sequence[Effect]], object],
    ) -> None:
        self.clock, self._loop, self._store, self._carry_out = Clock(), loop, store, carry_out
        self._committed = committed
        self._stored_offset = self.clock.offset  # the clock that the stored times go by
        self._alarm: Timer | None = None
        self._alarm_time = self._hold = 0.0
        self._effects: list[Effect] = []
        self._blobs: dict[bytes, bytes] = {}
        self._obsolete: dict[str, int] = {}  # by node, the length of the batch when it opened a new session
        self.load(config)

    def load(self, config: Config) -> None:
        self._effects, self._blobs, self._obsolete = [], {}, {}
        self.clock.offset = self._stored_offset
        self.core = Core(config, frozenset({0, os.getuid()}), self._store.load(), self.clock.now())
        self.core.world.counts.stopwatch = time.perf_counter_ns

    def handle(self, event: Event) -> None:
        self._effects += self.core.handle(event, self.clock.now())

    def ask(self, event: Event) -> list[Reply]:
        """For a call that changes nothing, to a core that will be loaded again before anything is committed."""
        return [effect for effect in self.core.handle(event, self.clock.now()) if isinstance(effect, Reply)]

    def defer(self, reply: Reply) -> None:
        self._effects.append(reply)

    def drop_orders(self, node: str) -> None:
        """Those so far. They were meant for a daemon that may be gone, and a registration renews all that counts."""
        self._obsolete[node] = len(self._effects)

    def keep(self, blobs: tuple[bytes, ...]) -> tuple[bytes, ...]:
        digests = tuple(hashlib.blake2b(blob, digest_size=20).digest() for blob in blobs)
        self._blobs.update(zip(digests, blobs, strict=True))
        return digests

    def blob(self, digest: bytes) -> bytes:
        return self._blobs.get(digest) or self._store.blob(digest)

    def flush(self) -> None:
        now = self.clock.now()
        if not self._hold and 0 < self._alarm_time < now - _OVERSLEPT:
            self._hold = now + _CATCH_UP  # the results that came during a pause go before the limits that passed
        if self._hold <= now:
            self._hold = 0
            if self.core.wake_time <= now:
                self.handle(Tick())
        self._commit()
        if not self._hold and (step := self.clock.follow()):  # not before: those orders went by the old time
            log.warning("the clock was set %s by %.1f s", "forwards" if step > 0 else "back", abs(step))
            shift_clock(self.core.world, step)
            self._alarm_time = 0
            self.handle(Tick())
            self._commit()
        self._set_alarm(max(self.core.wake_time, self._hold))

    def _commit(self) -> None:
        while self._effects:
            effects, obsolete, self._effects, self._obsolete = self._effects, self._obsolete, [], {}
            self._store.commit([e for e in effects if isinstance(e, Write)], self._blobs)
            self._stored_offset = self.clock.offset
            for index, effect in enumerate(effects):
                if not (obsolete and isinstance(effect, Tell) and index < obsolete.get(effect.node, 0)):
                    self._carry_out(effect)
            self._committed(effects)
        self._blobs.clear()
        self._obsolete.clear()

    def _set_alarm(self, wake_time: float) -> None:
        """It only wakes the loop, which then flushes."""
        now = self.clock.now()
        if not now < self._alarm_time <= wake_time:
            if self._alarm:
                self._alarm.cancel()
            delay = min(max(0, wake_time - now), _LONGEST_SLEEP)
            self._alarm, self._alarm_time = self._loop.after(delay + 1e-6, list), now + delay
