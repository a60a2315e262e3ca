"""Makes and sends long answers a part at a time, so that they hold up nothing else.

An answer is an iterator of parts. After each commit the streamer takes parts from all open answers, the users in turn,
until a short time slice is spent. So an answer never shows anything uncommitted, though jobs may change between two of
its parts. An answer whose command is behind with reading is paused.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Generic, TypeVar, cast

from msgspec import Raw

from batchyard.client.transport.codec import encode
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common.process import log
from batchyard.daemon.common.threads import ThreadPool
from batchyard.daemon.slurmctld.rpc.pending import PendingRpcs
from batchyard.sched.model.job import Job
from batchyard.sched.model.messages import Rpc
from batchyard.sched.model.replies import AnyAnswer, Done, JobsReply, Refusal, Refused
from batchyard.sched.model.step import Step
from batchyard.sched.state.slicing import Backlog, TimeSlice, Work, WorkLabel

T = TypeVar("T")

_SLICE_SECONDS = 0.002  # short, since a listing may run for seconds, and every other RPC waits for the slice
_CONGESTED_PAUSE_SECONDS = 0.01
_PART_BYTES = 1 << 20
_READER_THREADS = 2

# None is a step that has nothing to send. What a generator returns is the last answer, in place of Done.
AnswerParts = Iterator[AnyAnswer | None]


class _ContinuedLater(Exception):
    """These parts are at an end, but the answer is not."""


class ReplyStreamer:
    def __init__(self, loop: EventLoop, rpcs: PendingRpcs) -> None:
        self.time_slice = TimeSlice(time.monotonic)
        self._loop = loop
        self._rpcs = rpcs
        self._backlog = Backlog()
        self._readers = ThreadPool(loop, _READER_THREADS)

    def stream(self, rpc_id: int, rpc: Rpc, parts: AnswerParts) -> None:
        if rpc_id in self._rpcs:
            self.add_work(self._rpcs.uid_of(rpc_id), rpc, self._send(rpc_id, rpc, _with_jobs_split(parts)))

    def stream_from_thread(self, rpc_id: int, rpc: Rpc, parts: Iterator[AnyAnswer]) -> None:
        """For parts that block while they are made. Each is made in a thread, once the last has been sent."""

        def send_part(outcome: Future[AnyAnswer | None]) -> AnswerParts:
            part = outcome.result()
            if part:
                yield part
                self.stream_from_thread(rpc_id, rpc, parts)
                raise _ContinuedLater

        self._readers.run(partial(next, parts, None), lambda outcome: self.stream(rpc_id, rpc, send_part(outcome)))

    def add_work(self, uid: int | None, cause: WorkLabel, work: Work[None]) -> None:
        """For other work that only reads. It must catch its own exceptions."""
        self._backlog.add(uid, cause, work)

    def advance(self) -> None:
        """Call it only while memory and disk agree."""
        self._backlog.advance(self.time_slice, _SLICE_SECONDS)
        if self._backlog:
            self._loop.wake_after(0)

    def _send(self, rpc_id: int, rpc: Rpc, parts: AnswerParts) -> Work[None]:
        """Send one part in each step, until the RPC has had its last answer or has been abandoned."""
        rpcs = self._rpcs
        while rpc_id in rpcs:
            if rpcs.is_congested(rpc_id):
                resume = partial(self.add_work, rpcs.uid_of(rpc_id), rpc, self._send(rpc_id, rpc, parts))
                self._loop.after(_CONGESTED_PAUSE_SECONDS, resume)
                return
            try:
                part = next(parts)
                if part:
                    rpcs.reply(rpc_id, part, last=False)
            except _ContinuedLater:
                return
            except StopIteration as end:
                rpcs.reply(rpc_id, end.value or Done())
            except Refused as refused:
                rpcs.reply(rpc_id, Refusal(refused.message, refused.detail))
            except Exception as error:  # a listing changes nothing, so only its caller need suffer
                log.error("a listing has failed: %r", error)
                rpcs.reply(rpc_id, Refusal("Problem talking to the database", str(error)))
            yield


def _with_jobs_split(parts: AnswerParts) -> Generator[AnyAnswer | None, None, AnyAnswer | None]:
    """The same answer, with no list of jobs much larger than _PART_BYTES."""
    while True:
        try:
            part = next(parts)
        except StopIteration as end:
            return cast(AnyAnswer | None, end.value)
        if isinstance(part, JobsReply):
            yield from _split_by_size(part)
        else:
            yield part


def _split_by_size(whole: JobsReply) -> AnswerParts:
    """One job may be a thousand times the size of another, so only encoding them tells how many make a part.

    The parts hold the encoded records, which msgspec copies into the message as they are.
    """
    steps_by_run: dict[tuple[int, int], list[Step]] = defaultdict(list)
    for step in whole.steps:
        steps_by_run[step.job, step.run].append(step)
    part = JobsReply()
    size = 0
    for job in whole.jobs:
        encoded = encode(job)
        part.jobs.append(cast(Job, Raw(encoded)))
        size += len(encoded)
        if steps_by_run:
            for step in steps_by_run.get((job.id, job.run), ()):
                encoded = encode(step)
                part.steps.append(cast(Step, Raw(encoded)))
                size += len(encoded)
        if size >= _PART_BYTES:
            yield part
            part = JobsReply()
            size = 0
    yield part if part.jobs else None


class CoalescedQuery(Generic[T]):
    """Figures that take long to gather, and that many may ask for at once.

    All who ask during one run share the next. So each gets a fresh result, and a crowd costs no more than one.
    """

    def __init__(self, streamer: ReplyStreamer, cause: str, gather: Callable[[], Work[T]]) -> None:
        self._streamer = streamer
        self._cause = cause
        self._gather = gather
        self._is_running = False
        self._waiting: list[Callable[[T | None], object]] = []  # for the next run

    def request(self, on_result: Callable[[T | None], object]) -> None:
        """The result is None if the gathering has failed."""
        self._waiting.append(on_result)
        if not self._is_running:
            self._is_running = True
            self._streamer.add_work(None, self._cause, self._run())

    def _run(self) -> Work[None]:
        while self._waiting:
            callbacks = self._waiting
            self._waiting = []
            result = None
            try:
                result = yield from self._gather()
            except Exception:  # it changes nothing, so only those who asked need suffer
                log.exception("gathering figures has failed")
            for on_result in callbacks:
                on_result(result)
                yield
        self._is_running = False
