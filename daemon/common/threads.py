"""Runs work that blocks in threads, and hands its results back to a daemon's loop."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

from batchyard.client.transport.loop import EventLoop

T = TypeVar("T")
OnDone = Callable[[Future[T]], object]  # called on the loop, with what the work returned or raised


class ThreadPool:
    """Unlike those of an executor, its threads do not hold up the daemon's exit."""

    def __init__(self, loop: EventLoop, max_threads: int) -> None:
        self._loop = loop
        self._free_threads = max_threads
        self._queued: deque[tuple[Callable[[], Any], OnDone[Any]]] = deque()
        self._finished: deque[tuple[OnDone[Any], Future[Any]]] = deque()  # the threads append to it

    def run(self, work: Callable[[], T], on_done: OnDone[T]) -> None:
        self._queued.append((work, on_done))
        self._start_queued()

    @cached_property
    def _wakeup_fd(self) -> int:
        fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._loop.on_readable(fd, self._deliver_results)
        return fd

    def _start_queued(self) -> None:
        while self._queued and self._free_threads:
            self._free_threads -= 1
            work, on_done = self._queued.popleft()
            wakeup_fd = self._wakeup_fd  # made here, since only the loop's own thread may touch the loop
            try:
                threading.Thread(target=self._do_work, args=(work, on_done, wakeup_fd), daemon=True).start()
            except RuntimeError as error:  # the system allows no more threads
                self._do_work(partial(_raise, error), on_done, wakeup_fd)

    def _do_work(self, work: Callable[[], T], on_done: OnDone[T], wakeup_fd: int) -> None:
        outcome = Future[T]()
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        self._finished.append((on_done, outcome))
        os.eventfd_write(wakeup_fd, 1)

    def _deliver_results(self) -> None:
        os.eventfd_read(self._wakeup_fd)
        while self._finished:
            self._free_threads += 1
            on_done, outcome = self._finished.popleft()
            on_done(outcome)
        self._start_queued()


def _raise(error: Exception) -> NoReturn:
    raise error
