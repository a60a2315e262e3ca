"""Long work on the loop, a slice at a time, so that it holds up nothing else."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

from batchyard.client.wire.loop import Loop
from batchyard.daemon.process import log

T = TypeVar("T")
Work = Generator[None, None, T]  # it yields wherever it may be interrupted, and the world may then move on

_SLICE = 0.002  # seconds
_PER_PART = 100


def in_parts(items: Iterable[T]) -> Iterator[list[T]]:
    """Of the items as they are now."""
    remaining = iter(list(items))
    return iter(lambda: list(islice(remaining, _PER_PART)), [])


class Chore(Generic[T]):
    """All who ask during one run share the next, so each gets a fresh result and a crowd costs no more than one."""

    def __init__(self, loop: Loop, begin: Callable[[], Work[T]]) -> None:
        self._loop, self._begin, self._busy = loop, begin, False
        self._waiting: list[Callable[[T | None], object]] = []

    def ask(self, on_result: Callable[[T | None], object]) -> None:
        """None is the result of work that has failed."""
        self._waiting.append(on_result)
        if not self._busy:
            self._busy = True
            self._loop.after(0, self._run)

    def _run(self) -> None:
        askers, self._waiting = self._waiting, []
        self._busy = bool(askers)
        if askers:
            self._advance(self._begin(), askers)

    def _advance(self, work: Work[T], askers: list[Callable[[T | None], object]]) -> None:
        until, result = time.monotonic() + _SLICE, None
        try:
            while time.monotonic() < until:
                next(work)
        except StopIteration as end:
            result = end.value
        except Exception:  # it changes nothing, so only those who asked need suffer
            log.exception("gathering figures has failed")
        else:
            self._loop.after(0, lambda: self._advance(work, askers))
            return
        for on_result in askers:
            on_result(result)
        self._loop.after(0, self._run)
