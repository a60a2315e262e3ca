"""Makes and sends long answers a part at a time, in slices, so that they hold up nothing else."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import cast

from msgspec import Raw

from batchyard.client.transport.codec import encode
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common.process import log
from batchyard.daemon.common.threads import ThreadPool
from batchyard.daemon.slurmctld.calls.callers import Callers
from batchyard.sched.model.job import Job
from batchyard.sched.model.messages import Rpc
from batchyard.sched.model.replies import AnyAnswer, Done, JobsReply, Refusal, Refused
from batchyard.sched.model.step import Step
from batchyard.sched.state.slicing import Backlog, Cause, TimeSlice, Work

_SLICE_SECONDS = 0.002  # short, since a listing may run for seconds and every other request waits for the slice
_CONGESTED_PAUSE = 0.01
_PART_BYTES = 1 << 20

# None is a step that has nothing to send. What a generator returns is the last answer, in place of Done.
Parts = Iterator[AnyAnswer | None]


class Listings:
    def __init__(self, loop: EventLoop, callers: Callers) -> None:
        self._loop, self._callers = loop, callers
        self.time_slice = TimeSlice(time.monotonic)
        self._backlog = Backlog()
        self._readers = ThreadPool(loop, 2)

    def add(self, ticket: int, call: Rpc, parts: Parts) -> None:
        if ticket in self._callers:
            self.add_work(self._callers.uid_of(ticket), call, self._send(ticket, call, _in_small_parts(parts)))

    def add_from_thread(self, ticket: int, call: Rpc, parts: Iterator[AnyAnswer]) -> None:
        """For parts that block while they are read. The next is read once the last has been sent."""
        self._readers.run(partial(next, parts, None), partial(self._was_read, ticket, call, parts))

    def _was_read(self, ticket: int, call: Rpc, parts: Iterator[AnyAnswer], read: Future[AnyAnswer | None]) -> None:
        def send_and_go_on() -> Parts:
            if part := read.result():
                yield part
                self.add_from_thread(ticket, call, parts)
                raise _ContinuedLater

        self.add(ticket, call, send_and_go_on())

    def add_work(self, user: int | None, cause: Cause, work: Work[None]) -> None:
        """For other work that only reads. It must catch its own faults."""
        self._backlog.add(user, cause, work)

    def advance(self) -> None:
        """Call it only while memory and disk agree, so that nothing uncommitted is shown."""
        self._backlog.advance(self.time_slice, _SLICE_SECONDS)
        if self._backlog:
            self._loop.after(0, list)

    def _send(self, ticket: int, call: Rpc, parts: Parts) -> Work[None]:
        callers = self._callers
        while ticket in callers:
            if callers.congested(ticket):
                resume = partial(self.add_work, callers.uid_of(ticket), call, self._send(ticket, call, parts))
                self._loop.after(_CONGESTED_PAUSE, resume)
                return
            try:
                if part := next(parts):
                    callers.reply(ticket, part, last=False)
            except _ContinuedLater:
                return
            except StopIteration as end:
                callers.reply(ticket, end.value or Done())
            except Refused as refused:
                callers.reply(ticket, Refusal(refused.message, refused.detail))
            except Exception as error:  # a listing changes nothing, so only its caller need suffer
                log.error("a listing has failed: %r", error)
                callers.reply(ticket, Refusal("Problem talking to the database", str(error)))
            yield


class _ContinuedLater(Exception):
    """These parts are at an end, but the answer is not."""


def _in_small_parts(parts: Parts) -> Generator[AnyAnswer | None, None, AnyAnswer | None]:
    while True:
        try:
            part = next(parts)
        except StopIteration as end:
            return cast(AnyAnswer | None, end.value)
        if isinstance(part, JobsReply):
            yield from _cut_by_size(part)
        else:
            yield part


def _cut_by_size(whole: JobsReply) -> Parts:
    """One job may be a thousand times the size of another, so only encoding them tells how many make a part."""
    steps: dict[tuple[int, int], list[Step]] = defaultdict(list)
    for step in whole.steps:
        steps[step.job, step.run].append(step)
    part, size = JobsReply(), 0
    for job in whole.jobs:
        encoded = encode(job)
        part.jobs.append(cast(Job, Raw(encoded)))
        size += len(encoded)
        if steps:
            for encoded in map(encode, steps.get((job.id, job.run), ())):
                part.steps.append(cast(Step, Raw(encoded)))
                size += len(encoded)
        if size >= _PART_BYTES:
            yield part
            part, size = JobsReply(), 0
    yield part if part.jobs else None
