"""Sends long answers a part at a time, so that they hold up nothing else."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

from batchyard.client.wire.loop import Loop
from batchyard.daemon.controller.calls.callers import Callers
from batchyard.daemon.process import log
from batchyard.daemon.threads import Threads
from batchyard.sched.model.replies import AnyAnswer, Done, Refusal, Refused

_CONGESTED_PAUSE = 0.01


class Listings:
    def __init__(self, loop: Loop, callers: Callers) -> None:
        self._loop, self._callers = loop, callers
        self._ready: dict[int, tuple[Iterator[AnyAnswer], bool]] = {}
        self._readers = Threads(loop, 2)

    def add(self, ticket: int, parts: Iterator[AnyAnswer], off_loop: bool = False) -> None:
        self._ready[ticket] = parts, off_loop

    def advance(self) -> None:
        """Call it only while memory and disk agree, so that nothing uncommitted is shown."""
        ready, self._ready = self._ready, {}
        for ticket, (parts, off_loop) in ready.items():
            if ticket not in self._callers:
                continue
            if self._callers.congested(ticket):
                self.add(ticket, parts, off_loop)
                self._loop.after(_CONGESTED_PAUSE, list)
            elif off_loop:
                self._readers.run(partial(next, parts, None), partial(self._was_read, ticket, parts))
            else:
                self._send(ticket, partial(next, parts, None), parts, off_loop)

    def _was_read(self, ticket: int, parts: Iterator[AnyAnswer], part: Future[AnyAnswer | None]) -> None:
        self._send(ticket, part.result, parts, True)

    def _send(
        self, ticket: int, take: Callable[[], AnyAnswer | None], parts: Iterator[AnyAnswer], off_loop: bool
    ) -> None:
        try:
            part = take()
        except Refused as refused:
            self._callers.reply(ticket, Refusal(refused.message, refused.detail))
        except Exception as error:  # a listing changes nothing, so only its caller need suffer
            log.error("a listing has failed: %r", error)
            self._callers.reply(ticket, Refusal("Problem talking to the database", str(error)))
        else:
            self._callers.reply(ticket, part or Done(), last=part is None)
            if part is not None:
                self.add(ticket, parts, off_loop)
                self._loop.after(0, list)
