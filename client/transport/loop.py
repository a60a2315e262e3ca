"""A single-threaded event loop. asyncio would cost more to import than a job takes to start.

One *turn* of the loop waits for descriptors or the next timer, and then runs the callbacks of the descriptors that are
ready and of the timers that are due. The `before_sleep` callbacks run between turns.
"""

import heapq
import itertools
import os
import select
import signal
import time
from collections.abc import Callable

Callback = Callable[[], object]

_MAX_WAIT_SECONDS = 86400  # poll() overflows on a much longer timeout


def do_nothing(*_: object) -> None:
    """The default for a callback."""


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback  # None once it is cancelled

    def cancel(self) -> None:
        self.callback = None


class EventLoop:
    def __init__(self) -> None:
        self.before_sleep: list[Callback] = []
        # These two run right before and right after the wait, so that a turn can be measured.
        self.on_sleep: Callback = do_nothing
        self.on_wake: Callback = do_nothing
        self._poller = select.poll()  # unlike epoll, it takes regular files
        self._readers: dict[int, Callback] = {}  # by descriptor
        self._writers: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []  # a heap, by due time and then by sequence number
        self._timer_sequence = itertools.count()
        self._signal_callbacks: dict[int, Callback] = {}
        self._signal_pipe: tuple[int, ...] = ()  # both of its ends, once a signal is watched

    def close(self) -> None:
        for number in self._signal_callbacks:
            signal.signal(number, signal.SIG_DFL)
        if self._signal_pipe:  # only the main thread may do this, and another loop may own the descriptor
            signal.set_wakeup_fd(-1)
        for fd in self._signal_pipe:
            os.close(fd)

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        """None stops the watching."""
        self._watch(self._readers, fd, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        """None stops the watching."""
        self._watch(self._writers, fd, callback)

    def on_signal(self, number: int, callback: Callback) -> None:
        """The callback runs in a turn of the loop, and not inside the signal's handler."""
        if not self._signal_callbacks:
            read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            self._signal_pipe = (read_end, write_end)
            signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
            self.on_readable(read_end, lambda: self._dispatch_signals(read_end))
        self._signal_callbacks[number] = callback
        signal.signal(number, do_nothing)  # Python writes to the pipe only for a signal that has a handler

    def after(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._timer_sequence), timer))
        return timer

    def wake_after(self, seconds: float) -> Timer:
        """Have a turn by then, so that the `before_sleep` callbacks run again."""
        return self.after(seconds, do_nothing)

    def run(self, until: Callable[[], object]) -> None:
        while True:
            for callback in self.before_sleep:
                callback()
            if until():
                return
            self.turn()

    def turn(self, wait: bool = True) -> None:
        timeout = self._milliseconds_to_next_timer()
        self.on_sleep()
        polled = self._poller.poll(timeout if wait else 0)
        self.on_wake()
        self._run_ready_callbacks(polled)
        self._run_due_timers()

    def _watch(self, callbacks: dict[int, Callback], fd: int, callback: Callback | None) -> None:
        if callback:
            callbacks[fd] = callback
        elif fd in callbacks:
            del callbacks[fd]
        else:
            return
        events = 0
        if fd in self._readers:
            events |= select.POLLIN
        if fd in self._writers:
            events |= select.POLLOUT
        if events:
            self._poller.register(fd, events)
        else:
            self._poller.unregister(fd)

    def _dispatch_signals(self, pipe: int) -> None:
        for number in os.read(pipe, 256):
            self._signal_callbacks.get(number, do_nothing)()

    def _milliseconds_to_next_timer(self) -> float | None:
        while self._timers:
            due_time, _, timer = self._timers[0]
            if timer.callback:
                return min(max(0, due_time - time.monotonic()), _MAX_WAIT_SECONDS) * 1000
            heapq.heappop(self._timers)
        return None

    def _run_ready_callbacks(self, polled: list[tuple[int, int]]) -> None:
        """An error or a hang-up wakes both the reader and the writer."""
        # All are looked up before any runs, since a callback may close a descriptor whose number another then takes.
        ready = []
        for fd, events in polled:
            if events & ~select.POLLOUT and fd in self._readers:
                ready.append((self._readers, fd, self._readers[fd]))
            if events & ~select.POLLIN and fd in self._writers:
                ready.append((self._writers, fd, self._writers[fd]))
        for callbacks, fd, callback in ready:
            if callbacks.get(fd) is callback:
                callback()

    def _run_due_timers(self) -> None:
        now = time.monotonic()
        while self._timers:
            due_time, _, timer = self._timers[0]
            if due_time > now:
                return
            heapq.heappop(self._timers)
            if timer.callback:
                timer.callback()
