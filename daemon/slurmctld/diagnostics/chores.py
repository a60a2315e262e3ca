"""Figures that take long to gather, and that many may ask for at once."""

from collections.abc import Callable
from typing import Generic, TypeVar

from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.calls.listings import Listings
from batchyard.sched.state.slicing import Work

T = TypeVar("T")


class Chore(Generic[T]):
    """All who ask during one run share the next, so each gets a fresh result and a crowd costs no more than one."""

    def __init__(self, listings: Listings, name: str, gather: Callable[[], Work[T]]) -> None:
        self._listings, self._name, self._gather = listings, name, gather
        self._busy = False
        self._waiting: list[Callable[[T | None], object]] = []

    def ask(self, on_result: Callable[[T | None], object]) -> None:
        """None is the result of work that has failed."""
        self._waiting.append(on_result)
        if not self._busy:
            self._busy = True
            self._listings.add_work(None, self._name, self._serve())

    def _serve(self) -> Work[None]:
        while self._waiting:
            askers, self._waiting = self._waiting, []
            result = None
            try:
                result = yield from self._gather()
            except Exception:  # it changes nothing, so only those who asked need suffer
                log.exception("gathering figures has failed")
            for on_result in askers:
                on_result(result)
                yield
        self._busy = False
