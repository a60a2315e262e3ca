"""Work that blocks, away from a daemon's loop."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

from batchyard.client.transport.loop import EventLoop

T = TypeVar("T")
Then = Callable[[Future[T]], object]  # called on the loop, with what the work returned or raised


class ThreadPool:
    """At most so many at once. Unlike an executor's, they do not hold up the daemon's exit."""

    def __init__(self, loop: EventLoop, most: int) -> None:
        self._loop, self._free = loop, most
        self._waiting: deque[tuple[Callable[[], Any], Then[Any]]] = deque()
        self._ended: deque[tuple[Then[Any], Future[Any]]] = deque()

    def run(self, work: Callable[[], T], then: Then[T]) -> None:
        self._waiting.append((work, then))
        self._start()

    @cached_property
    def _wakeup(self) -> int:
        fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._loop.on_readable(fd, self._collect)
        return fd

    def _start(self) -> None:
        while self._waiting and self._free:
            self._free -= 1
            (work, then), wakeup = self._waiting.popleft(), self._wakeup
            try:
                threading.Thread(target=self._work, args=(work, then, wakeup), daemon=True).start()
            except RuntimeError as error:  # the system allows no more
                self._work(partial(_fail, error), then, wakeup)

    def _work(self, work: Callable[[], T], then: Then[T], wakeup: int) -> None:
        outcome = Future[T]()
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)
        self._ended.append((then, outcome))
        os.eventfd_write(wakeup, 1)

    def _collect(self) -> None:
        os.eventfd_read(self._wakeup)
        while self._ended:
            self._free += 1
            then, outcome = self._ended.popleft()
            then(outcome)
        self._start()


def _fail(error: Exception) -> NoReturn:
    raise error
