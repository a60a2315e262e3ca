"""A single-threaded event loop. asyncio would cost more to import than a job takes to start."""

import heapq
import itertools
import os
import select
import signal
import time
from collections.abc import Callable

Callback = Callable[[], object]


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class EventLoop:
    def __init__(self) -> None:
        self.before_sleep: list[Callback] = []
        self.on_sleep: Callback = list  # these two come right before and after the wait, for measuring
        self.on_wake: Callback = list
        self._poller = select.poll()  # unlike epoll, it takes regular files
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._signals: dict[int, Callback] = {}
        self._wakeup_pipe: tuple[int, ...] = ()

    def close(self) -> None:
        for number in self._signals:
            signal.signal(number, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        for fd in self._wakeup_pipe:
            os.close(fd)

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._watch(self._writers, fd, callback)

    def on_signal(self, number: int, callback: Callback) -> None:
        if not self._signals:
            wakeup, trigger = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self._wakeup_pipe = wakeup, trigger
            signal.set_wakeup_fd(trigger, warn_on_full_buffer=False)
            self.on_readable(wakeup, lambda: [self._signals.get(n, list)() for n in os.read(wakeup, 256)])
        self._signals[number] = callback
        signal.signal(number, lambda *_: None)

    def after(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def run(self, until: Callable[[], object]) -> None:
        while True:
            for callback in self.before_sleep:
                callback()
            if until():
                return
            self.turn()

    def _watch(self, table: dict[int, Callback], fd: int, callback: Callback | None) -> None:
        if callback:
            table[fd] = callback
        elif not table.pop(fd, None):
            return
        if events := select.POLLIN * (fd in self._readers) | select.POLLOUT * (fd in self._writers):
            self._poller.register(fd, events)
        else:
            self._poller.unregister(fd)

    def turn(self, wait: bool = True) -> None:
        timers = self._timers
        while timers and not timers[0][2].callback:
            heapq.heappop(timers)
        timeout = min(max(0, timers[0][0] - time.monotonic()), 86400) * 1000 if timers else None
        self.on_sleep()
        polled = self._poller.poll(timeout if wait else 0)
        self.on_wake()
        # Looked up before any runs: a callback may close a descriptor whose number another then takes.
        ready = [
            (table, fd, table[fd])
            for fd, events in polled
            for table, other in ((self._readers, select.POLLOUT), (self._writers, select.POLLIN))
            if events & ~other and fd in table
        ]
        for table, fd, callback in ready:
            if table.get(fd) is callback:
                callback()
        now = time.monotonic()
        while timers and timers[0][0] <= now:
            if due := heapq.heappop(timers)[2].callback:
                due()
