"""Work that blocks, away from a daemon's loop."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, TypeVar

from batchyard.client.wire.loop import Callback, Loop

T = TypeVar("T")


class Threads:
    """At most so many at once. Unlike an executor's, they do not hold up the daemon's exit."""

    def __init__(self, loop: Loop, most: int) -> None:
        self._loop, self._free = loop, most
        self._waiting: deque[tuple[Callable[[], Any], Future[Any], Callback]] = deque()
        self._ended: deque[Callback] = deque()

    def run(self, work: Callable[[], T], then: Callable[[Future[T]], object]) -> None:
        """`then` is called on the loop, with what the work returned or raised."""
        outcome = Future[T]()
        self._waiting.append((work, outcome, partial(then, outcome)))
        self._start()

    @cached_property
    def _wakeup(self) -> int:
        fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._loop.on_readable(fd, self._collect)
        return fd

    def _start(self) -> None:
        while self._waiting and self._free:
            self._free -= 1
            work, outcome, then = self._waiting.popleft()
            outcome.add_done_callback(partial(self._end, then, self._wakeup))
            try:
                threading.Thread(target=_work, args=(work, outcome), daemon=True).start()
            except RuntimeError as error:  # the system allows no more
                outcome.set_exception(error)

    def _end(self, then: Callback, wakeup: int, _: Future[Any]) -> None:
        self._ended.append(then)
        os.eventfd_write(wakeup, 1)

    def _collect(self) -> None:
        os.eventfd_read(self._wakeup)
        while self._ended:
            self._free += 1
            self._ended.popleft()()
        self._start()


def _work(work: Callable[[], T], outcome: Future[T]) -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)
