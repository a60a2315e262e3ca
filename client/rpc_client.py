"""Makes RPCs to a cluster's controller, and rides out its restarts.

Each RPC has a connection of its own to the daemon on this host (transport/local_rpc.py). If that connection ends before
the last response, the RPC is simply made again. That is safe because an RPC that creates something carries a token,
by which the controller recognises a repetition.

`RpcClient` blocks until it has the answer. `Subscription` is an RPC on an event loop. `HistoryClient` is for the
commands that read the history, which they can do while the personal cluster is stopped.
"""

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
from batchyard.client.transport.local_rpc import (
    RpcRequest,
    RpcResponse,
    Unreachable,
    connect_to_local_daemon,
    is_personal_conf,
)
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
from batchyard.sched.model.feed import JobChanges, ReadJobChanges, WatchCluster
from batchyard.sched.model.messages import Query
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
T = TypeVar("T")

RETRY_SECONDS = 10.0  # of looking for a controller that is not there
_RESPONSE_TIMEOUT = 120.0  # seconds of waiting for one that is there but does not answer
_RETRY_INTERVAL = 0.1  # seconds
_RESUBSCRIBE_INTERVAL = 0.2  # seconds
_MAX_REQUEST_BYTES = MAX_MESSAGE // 2
_MAX_IN_FLIGHT = 64
_MAX_JOBS_PER_RPC = 10_000  # an RPC that names more is split, since the size of a request is limited

_JobsAction = KillJobs | ControlJobs | UpdateJobs | NotifyJobs
_JobsQuery = ListJobs | ListJobHistory | StatSteps

_decode_response = decoder(RpcResponse)


def new_token() -> bytes:
    """For an RPC that must take effect only once, however often it is sent."""
    return os.urandom(12)


class _Disconnected(Unreachable):
    """A daemon took the connection, and ended it before the last response. A controller that reloads does that."""


class RpcClient:
    """Every method raises Refused, or its subclass Unreachable."""

    def __init__(self, conf: str | None = None, retry_seconds: float = RETRY_SECONDS) -> None:
        self.conf = conf or find_conf()
        self.retry_seconds = retry_seconds
        # Without a named conf this is the user's personal cluster, and nobody else will start that.
        self._waits_for_controller = bool(retry_seconds and (conf or named_conf()))

    def call(self, rpc: AnyCall, expected: type[A], blobs: tuple[bytes, ...] = ()) -> A:
        """Make an RPC, and return its answer. For a listing of jobs, use `list_jobs`."""
        if isinstance(rpc, _JobsAction) and len(rpc.targets) > _MAX_JOBS_PER_RPC:
            return cast(A, self._call_in_batches(rpc))
        *parts, answer = self._exchange_with_retries(rpc, blobs)
        node_lists = [part for part in parts if isinstance(part, NodesReply)]
        if node_lists:
            answer = NodesReply([node for part in node_lists for node in part.nodes], node_lists[0].partitions)
        assert isinstance(answer, expected)
        return answer

    def call_each(self, rpcs: Iterable[tuple[AnyCall, tuple[bytes, ...]]]) -> list[AnyAnswer]:
        """Make many RPCs, each with its blobs. Returns the answers in order, with any refusals among them.

        Several are in flight at once, and so share their commits.
        """
        self.call(Ping(), Done)  # raises if there is no controller, for which a Subscription would wait for ever
        loop = EventLoop()
        unsent = enumerate(rpcs)
        in_flight: set[int] = set()
        answers: dict[int, AnyAnswer] = {}

        def on_answer(index: int, answer: AnyAnswer) -> None:
            answers[index] = answer
            in_flight.discard(index)

        def send_more() -> None:
            for index, (rpc, blobs) in islice(unsent, _MAX_IN_FLIGHT - len(in_flight)):
                in_flight.add(index)
                Subscription(self, loop, rpc, partial(on_answer, index), blobs)

        loop.before_sleep.append(send_more)
        loop.run(until=lambda: not in_flight)
        return [answers[index] for index in range(len(answers))]

    def list_jobs(self, query: _JobsQuery) -> JobsReply:
        """Make a query whose answer comes in parts, and join them."""
        batches = _split_query(query)
        if len(batches) > 1:
            return _merge_without_duplicates([self.list_jobs(batch) for batch in batches])
        whole = JobsReply()
        for part in self._exchange_with_retries(query, ()):
            if isinstance(part, JobsReply):
                whole.jobs.extend(part.jobs)
                whole.steps.extend(part.steps)
        return whole

    def history_pages(self, query: ListJobHistory) -> Iterator[JobsReply]:
        """For a history that is too long to hold. It fails if the controller goes away part of the way through."""
        self.call(ReadJobChanges(), JobChanges)  # the cheapest query of the history; it waits out a restart
        with self.connect(query) as sock:
            for part in self._exchange(sock, encode_frame(_make_request(query, ()))):
                if isinstance(part, JobsReply):
                    yield part

    def connect(self, rpc: AnyCall) -> socket.socket:
        """A connection to whatever answers this RPC."""
        return connect_to_local_daemon(self.conf)

    def _call_in_batches(self, rpc: _JobsAction) -> JobErrors:
        """Cancelling begins with the last jobs, as it does within one RPC. The errors keep the targets' order."""
        batches = _batches(rpc.targets)
        is_backwards = isinstance(rpc, KillJobs)
        if is_backwards:
            batches.reverse()
        answers = [self.call(replace(rpc, targets=targets), JobErrors) for targets in batches]
        if is_backwards:
            answers.reverse()
        return JobErrors(tuple(failure for answer in answers for failure in answer.failures))

    def _exchange_with_retries(self, rpc: AnyCall, blobs: tuple[bytes, ...]) -> list[AnyAnswer]:
        """All of the RPC's answers."""
        frame = encode_frame(_make_request(rpc, blobs))
        deadline = None
        while True:
            try:
                with self.connect(rpc) as sock:
                    return list(self._exchange(sock, frame))
            except Unreachable as failure:
                if deadline is None:  # from the first failure, so that a wait for a paused controller does not count
                    deadline = time.monotonic() + self.retry_seconds
                may_answer_later = self._waits_for_controller or isinstance(failure, _Disconnected)
                if not may_answer_later or time.monotonic() >= deadline or not os.path.exists(self.conf):
                    raise
            time.sleep(_RETRY_INTERVAL)

    def _exchange(self, sock: socket.socket, frame: bytearray) -> Iterator[AnyAnswer]:
        """Send a request, and yield its answers up to the last."""
        reader = FrameReader(_decode_response)
        sock.settimeout(_RESPONSE_TIMEOUT if self.retry_seconds else RETRY_SECONDS)
        try:
            # A daemon that refuses a request may close before all of it is sent. Its reason can still be read.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                sock.sendall(frame, socket.MSG_NOSIGNAL)
            while True:
                for response in reader.receive(sock):
                    _raise_if_refusal(response.answer)
                    yield response.answer
                    if response.last:
                        return
        except TimeoutError:
            raise Refused("Socket timed out on send/recv operation") from None
        except (OSError, EOFError, MalformedMessage):
            raise _Disconnected("the controller is not running, or this host cannot reach it") from None


class HistoryClient(RpcClient):
    """While the personal cluster is stopped, this client's queries are answered from the cluster's store."""

    def connect(self, rpc: AnyCall) -> socket.socket:
        try:
            return super().connect(rpc)
        except Unreachable:
            needs_controller = not isinstance(rpc, Query) or isinstance(rpc, Ping | WatchCluster)
            if needs_controller or not is_personal_conf(self.conf) or not os.path.exists(self.conf):
                raise
        from batchyard.client.transport.store_reader import connect_to_store_reader  # subprocess is slow to import

        return connect_to_store_reader(self.conf)


class Subscription:
    """An RPC that is answered over time, on a loop. It is made again for as long as the controller is away."""

    def __init__(
        self,
        client: RpcClient,
        loop: EventLoop,
        rpc: AnyCall,
        on_answer: Callable[[AnyAnswer], object],
        blobs: tuple[bytes, ...] = (),
    ) -> None:
        self.done = False  # it has had its last answer, or was closed
        self._conf = client.conf
        self._loop = loop
        self._request = _make_request(rpc, blobs)
        self._on_answer = on_answer
        self._channel: Channel | None = None
        self._connect(partial(client.connect, rpc))

    @property
    def connected(self) -> bool:
        return self._channel is not None and self._channel.open

    def close(self) -> None:
        self.done = True
        if self._channel:
            self._channel.close()

    def _connect(self, connect: Callable[[], socket.socket]) -> None:
        if self.done:
            return
        try:
            sock = connect()
        except Unreachable:
            self._retry_later()
            return
        self._channel = Channel(self._loop, sock, _decode_response, self._receive, on_close=self._retry_later)
        self._channel.send(self._request)

    def _retry_later(self) -> None:
        """It waits for the controller itself, since a store has nothing new to tell until that is back."""
        self._loop.after(_RESUBSCRIBE_INTERVAL, lambda: self._connect(partial(connect_to_local_daemon, self._conf)))

    def _receive(self, response: RpcResponse) -> None:
        if self._channel and _says_unreachable(response.answer):
            self._channel.close()
            self._retry_later()
            return
        if response.last:
            self.close()
        self._on_answer(response.answer)


def _make_request(rpc: AnyCall, blobs: tuple[bytes, ...]) -> RpcRequest:
    request = RpcRequest(PROTOCOL, encode(rpc), blobs)
    if len(request.body) + sum(map(len, blobs)) > _MAX_REQUEST_BYTES:
        raise Refused("Message too large", f"the limit for one request is {_MAX_REQUEST_BYTES >> 20} MiB")
    return request


def _says_unreachable(answer: AnyAnswer) -> bool:
    """A daemon answers so, and says why, while it has no way to the controller."""
    return isinstance(answer, Refusal) and answer.message == UNREACHABLE


def _raise_if_refusal(answer: AnyAnswer) -> None:
    if not isinstance(answer, Refusal):
        return
    if _says_unreachable(answer):
        raise Unreachable(answer.detail)
    raise Refused(answer.message, answer.detail)


def _batches(jobs: tuple[T, ...]) -> list[tuple[T, ...]]:
    return [jobs[start : start + _MAX_JOBS_PER_RPC] for start in range(0, len(jobs), _MAX_JOBS_PER_RPC)]


def _split_query(query: _JobsQuery) -> list[_JobsQuery]:
    """The same query, for a batch of the named jobs at a time."""
    if isinstance(query, ListJobHistory):
        return [replace(query, jobs=jobs) for jobs in _batches(query.jobs)]
    if isinstance(query, ListJobs):
        return [replace(query, filter=replace(query.filter, jobs=jobs)) for jobs in _batches(query.filter.jobs)]
    return [query]


def _merge_without_duplicates(replies: list[JobsReply]) -> JobsReply:
    """A task is in two replies if it was named in one batch, and its array in another."""
    jobs = {(job.id, job.run): job for reply in replies for job in reply.jobs}
    steps = {step.key: step for reply in replies for step in reply.steps}
    return JobsReply([jobs[key] for key in sorted(jobs)], list(steps.values()))
