"""Calls to a cluster's controller, which ride out its restarts."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import TypeVar, cast

from msgspec.structs import replace

from batchyard.client.transport.channel import Channel, FrameReader, encode_frame
from batchyard.client.transport.codec import MAX_MESSAGE, PROTOCOL, MalformedMessage, decoder, encode
from batchyard.client.transport.local_rpc import RpcRequest, RpcResponse, Unreachable, connect_to_local_daemon
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import find_conf, named_conf
from batchyard.sched.model.calls import (
    AnyCall,
    ControlJobs,
    KillJobs,
    ListJobHistory,
    ListJobs,
    NotifyJobs,
    Ping,
    StatSteps,
    UpdateJobs,
)
from batchyard.sched.model.replies import (
    UNREACHABLE,
    Answer,
    AnyAnswer,
    Done,
    JobErrors,
    JobsReply,
    NodesReply,
    Refusal,
    Refused,
)

A = TypeVar("A", bound=Answer)

RETRY_SECONDS = 10.0  # seconds of looking for a controller that is not there
SILENCE = 120.0  # seconds of waiting for one that is there but does not answer
_RETRY = 0.1
_IN_FLIGHT = 64
_TARGETS_PER_CALL = 10_000
_OnJobs = KillJobs | ControlJobs | UpdateJobs | NotifyJobs

_decode = decoder(RpcResponse)


def new_token() -> bytes:
    return os.urandom(12)


def _knock(call: AnyCall, blobs: tuple[bytes, ...]) -> RpcRequest:
    knock = RpcRequest(PROTOCOL, encode(call), blobs)
    if len(knock.body) + sum(map(len, blobs)) > MAX_MESSAGE // 2:
        raise Refused("Message too large", f"the limit for one request is {MAX_MESSAGE >> 21} MiB")
    return knock


def _is_cut_off(answer: AnyAnswer) -> bool:
    """A door says so, and why, while it has no way to the controller."""
    return isinstance(answer, Refusal) and answer.message == UNREACHABLE


def _in_batches(call: ListJobs | ListJobHistory | StatSteps) -> list[ListJobs | ListJobHistory]:
    """The same query for a part of the named jobs at a time, since the size of a request is limited."""
    size = _TARGETS_PER_CALL
    if isinstance(call, ListJobHistory):
        return [replace(call, jobs=call.jobs[at : at + size]) for at in range(0, len(call.jobs), size)]
    if isinstance(call, ListJobs):
        named = call.filter.jobs
        filters = (replace(call.filter, jobs=named[at : at + size]) for at in range(0, len(named), size))
        return [replace(call, filter=each) for each in filters]
    return []


class RpcClient:
    """Every method raises Refused, or Unreachable, which is one."""

    def __init__(self, conf: str | None = None, retry_seconds: float = RETRY_SECONDS) -> None:
        self.conf, self.retry_seconds = conf or find_conf(), retry_seconds
        self._patient = bool(retry_seconds and (conf or named_conf()))  # nobody else will start a personal cluster

    def call(self, call: AnyCall, expected: type[A], blobs: tuple[bytes, ...] = ()) -> A:
        if isinstance(call, _OnJobs) and len(call.targets) > _TARGETS_PER_CALL:
            return cast(A, self._call_in_batches(call))
        *parts, answer = self._answers(call, blobs)
        if lists := [part for part in parts if isinstance(part, NodesReply)]:
            answer = NodesReply([node for part in lists for node in part.nodes], lists[0].partitions)
        assert isinstance(answer, expected)
        return answer

    def _call_in_batches(self, call: _OnJobs) -> JobErrors:
        """The size of a request is limited. Cancelling begins with the last jobs, as it does within one request."""
        starts = range(0, len(call.targets), _TARGETS_PER_CALL)
        outcomes = {
            start: self.call(replace(call, targets=call.targets[start : start + _TARGETS_PER_CALL]), JobErrors)
            for start in (reversed(starts) if isinstance(call, KillJobs) else starts)
        }
        return JobErrors(tuple(failure for start in starts for failure in outcomes[start].failures))

    def call_each(self, calls: Iterable[tuple[AnyCall, tuple[bytes, ...]]]) -> list[AnyAnswer]:
        """The answers in order, refusals among them. Calls that are in flight together share their commits."""
        self.call(Ping(), Done)
        loop, remaining, answers, in_flight = EventLoop(), enumerate(calls), dict[int, AnyAnswer](), set[int]()

        def answered(index: int, answer: AnyAnswer) -> None:
            answers[index] = answer
            in_flight.discard(index)

        def send_more() -> None:
            for index, (call, blobs) in islice(remaining, _IN_FLIGHT - len(in_flight)):
                in_flight.add(index)
                Subscription(self, loop, call, partial(answered, index), blobs)

        loop.before_sleep.append(send_more)
        loop.run(until=lambda: not in_flight)
        return [answers[index] for index in range(len(answers))]

    def jobs(self, call: ListJobs | ListJobHistory | StatSteps) -> JobsReply:
        if len(batches := _in_batches(call)) > 1:
            parts = [self.jobs(batch) for batch in batches]  # an array and its task may be named in different ones
            jobs = {(job.id, job.run): job for part in parts for job in part.jobs}
            steps = {step.key: step for part in parts for step in part.steps}
            return JobsReply([jobs[key] for key in sorted(jobs)], list(steps.values()))
        whole = JobsReply()
        for part in self._answers(call, ()):
            if isinstance(part, JobsReply):
                whole.jobs.extend(part.jobs)
                whole.steps.extend(part.steps)
        return whole

    def pages(self, call: ListJobHistory) -> Iterator[JobsReply]:
        """For a history that is too long to hold. It fails if the controller goes away part of the way through."""
        self.call(Ping(), Done)
        with connect_to_local_daemon(self.conf) as sock:
            yield from (
                part for part in self._exchange(sock, encode_frame(_knock(call, ()))) if isinstance(part, JobsReply)
            )

    def _answers(self, call: AnyCall, blobs: tuple[bytes, ...]) -> list[AnyAnswer]:
        request, give_up = encode_frame(_knock(call, blobs)), 0.0
        while True:
            try:
                with connect_to_local_daemon(self.conf) as sock:
                    return list(self._exchange(sock, request))
            except Unreachable:
                give_up = give_up or time.monotonic() + self.retry_seconds  # a paused controller has used none of it up
                if not self._patient or time.monotonic() >= give_up or not os.path.exists(self.conf):
                    raise
            time.sleep(_RETRY)

    def _exchange(self, sock: socket.socket, request: bytearray) -> Iterator[AnyAnswer]:
        frames = FrameReader(_decode)
        sock.settimeout(SILENCE if self.retry_seconds else RETRY_SECONDS)
        try:
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # a door that refuses says why, and closes
                sock.sendall(request, socket.MSG_NOSIGNAL)
            while True:
                for response in frames.receive(sock):
                    if isinstance(answer := response.answer, Refusal):
                        raise (
                            Unreachable(answer.detail)
                            if _is_cut_off(answer)
                            else Refused(answer.message, answer.detail)
                        )
                    yield answer
                    if response.last:
                        return
        except TimeoutError:
            raise Refused("Socket timed out on send/recv operation") from None
        except (OSError, EOFError, MalformedMessage):
            pass
        raise Unreachable("the controller is not running, or this host cannot reach it")


class Subscription:
    """A call that is answered over time, on a loop. It is made again for as long as the controller is away."""

    def __init__(
        self,
        cluster: RpcClient,
        loop: EventLoop,
        call: AnyCall,
        on_answer: Callable[[AnyAnswer], object],
        blobs: tuple[bytes, ...] = (),
    ) -> None:
        self.done = False
        self._conf, self._loop, self._knock, self._on_answer = cluster.conf, loop, _knock(call, blobs), on_answer
        self._channel: Channel | None = None
        self._connect()

    @property
    def connected(self) -> bool:
        return self._channel is not None and self._channel.open

    def close(self) -> None:
        self.done = True
        if self._channel:
            self._channel.close()

    def _connect(self) -> None:
        if self.done:
            return
        try:
            self._channel = Channel(
                self._loop, connect_to_local_daemon(self._conf), _decode, self._receive, self._retry
            )
            self._channel.send(self._knock)
        except Unreachable:
            self._retry()

    def _retry(self) -> None:
        self._loop.after(2 * _RETRY, self._connect)

    def _receive(self, response: RpcResponse) -> None:
        if self._channel and _is_cut_off(response.answer):
            self._channel.close()
            self._retry()
            return
        if response.last:
            self.close()
        self._on_answer(response.answer)
