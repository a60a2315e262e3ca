"""The RPC server's back-pressure on each user, so that a flood of requests holds up only its sender.

What must wait is not refused. It stays in the kernel's buffers, which stop the sender when they are full.

A request goes through these stages:
1. Its first bytes are peeked at, to learn its size. A small request has arrived whole by then, and is left in the
   kernel until its turn.
2. A larger one waits until there is memory for it, and is then read in, within a timeout.
3. Complete requests are handed on in order, until the user's *quantum* is used up. The limiter then has a ping sent to
   the controller, and begins the next quantum when that is answered. So the controller sets the pace, also where the
   server is on another host.

The memory that one user can take is bounded both for requests that are arriving and for responses that are unread.
"""

import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from batchyard.client.transport.channel import BufferedConnection, frame_body, frame_size
from batchyard.client.transport.codec import MAX_MESSAGE
from batchyard.client.transport.local_rpc import RpcResponse
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.sched.model.job import Identity
from batchyard.sched.model.replies import Refusal

_MAX_REQUEST_BYTES = MAX_MESSAGE // 2 + 1024  # the most that a command will send, and its framing
_MAX_RESERVED_BYTES = 2 * _MAX_REQUEST_BYTES  # for the requests that are being read in
_READ_TIMEOUT = 60  # seconds for one of those to arrive
_MAX_UNREAD_BYTES = 256 << 20  # of responses
_MAX_SLOW_READERS = 1024  # connections with unread responses
_MAX_CLOSES_PER_TURN = 32

# A quantum is used up by this many requests, or this much time, or _MAX_REQUEST_BYTES.
_QUANTUM_REQUESTS = 128
_QUANTUM_SECONDS = 0.02

_read_buffer = memoryview(bytearray(256 << 10))  # shared by all connections


class RpcConnection(BufferedConnection):
    """A command's connection to the RPC server. It carries one request."""

    def __init__(
        self,
        loop: EventLoop,
        sock: socket.socket,
        connection_id: int,
        identity: Identity,
        limiter: "UserRateLimiter",
        on_close: Callable[[int], None],
    ) -> None:
        super().__init__(loop, sock)
        self.id = connection_id
        self.identity = identity
        self.limiter = limiter
        self._on_close = on_close
        self._is_waiting = False
        limiter.active_connections += 1

    def mark_waiting(self) -> None:
        """Its RPC may stay open for as long as a job runs, so it counts against another limit."""
        self._is_waiting = True
        self.limiter.active_connections -= 1
        self.limiter.waiting_connections += 1

    def receive(self, max_bytes: int, flags: int = 0) -> memoryview | None:
        """None if nothing has come, and empty if nothing more will. The next read on any connection overwrites it."""
        try:
            count = self.sock.recv_into(_read_buffer[:max_bytes], 0, flags)
        except BlockingIOError:
            return None
        except OSError:
            count = 0
        return _read_buffer[:count]

    def send(self, message: object) -> None:
        super().send(message)
        if self.unsent:
            self.limiter.add_slow_reader(self)

    def refuse(self, message: str, detail: str) -> None:
        self.send(RpcResponse(Refusal(message, detail)))
        self.close()

    def close(self) -> None:
        if not self.open:
            return
        super().close()
        if self._is_waiting:
            self.limiter.waiting_connections -= 1
        else:
            self.limiter.active_connections -= 1
        self._on_close(self.id)


class _PartialRequest(NamedTuple):
    connection: RpcConnection
    size: int  # the most that it can come to


class _QueuedRequest(NamedTuple):
    connection: RpcConnection
    size: int
    data: bytearray | None  # None while the kernel has the bytes; or else `size` bytes are reserved for it


class UserRateLimiter:
    """Reads one user's requests, and gives each to `on_request` in its turn.

    `ping` sends a ping to the controller, and calls its argument when that has been answered.
    """

    def __init__(
        self, loop: EventLoop, on_request: Callable[[RpcConnection, memoryview], None], ping: Callable[[Callback], None]
    ) -> None:
        self.waiting_connections = 0  # whose RPC may stay open for long
        self.active_connections = 0  # all of the user's other connections
        self._loop = loop
        self._on_request = on_request
        self._ping = ping
        self._newest_silent: RpcConnection | None = None  # the newest connection, until its request begins to arrive
        self._partial: deque[_PartialRequest] = deque()  # waiting for memory
        self._complete: deque[_QueuedRequest] = deque()  # waiting for a quantum
        self._hung_up: deque[RpcConnection] = deque()  # waiting to be closed
        self._slow_readers: dict[RpcConnection, None] = {}  # an ordered set; the oldest comes first
        self._reserved_bytes = 0
        self._quantum_used = 0.0  # from 0 to 1
        self._is_ping_pending = False

    def add(self, connection: RpcConnection) -> None:
        # A program's RPCs should keep their order, and its last connection will have sent its request by now.
        if self._newest_silent:
            self._peek(self._newest_silent)
        self._newest_silent = connection
        self._peek(connection)

    def add_slow_reader(self, connection: RpcConnection) -> None:
        """Past the limits, hang up on those that have been slow for longest. Their commands will try again."""
        self._slow_readers = {reader: None for reader in (*self._slow_readers, connection) if reader.unsent}
        count = len(self._slow_readers)
        unread_bytes = sum(len(reader.unsent) for reader in self._slow_readers)
        for oldest in self._slow_readers:
            if unread_bytes <= _MAX_UNREAD_BYTES and count <= _MAX_SLOW_READERS:
                return
            count -= 1
            unread_bytes -= len(oldest.unsent)
            oldest.close()

    def _peek(self, connection: RpcConnection) -> None:
        """Queue the connection's request as complete or as partial, once its first bytes have come."""
        start = connection.receive(len(_read_buffer), socket.MSG_PEEK)
        if start is None:
            connection.on_readable(partial(self._peek, connection))
            return
        if connection is self._newest_silent:
            self._newest_silent = None
        connection.on_readable(None)
        size = _request_size_or_close(connection, start, at_end=not start)
        if size is None:
            return
        if len(start) >= size:
            self._complete.append(_QueuedRequest(connection, size, None))
        else:
            self._partial.append(_PartialRequest(connection, size))
        self._advance()

    def _advance(self) -> None:
        """Move requests on to their next stage, as far as the limits allow."""
        while self._complete and self._quantum_used < 1:
            self._hand_on(self._complete.popleft())
        while self._partial and self._reserved_bytes + self._partial[0].size <= _MAX_RESERVED_BYTES:
            self._read_in(self._partial.popleft())
        if self._complete and not self._is_ping_pending:
            self._is_ping_pending = True
            self._ping(lambda: self._loop.after(0, self._begin_quantum))

    def _begin_quantum(self) -> None:
        self._quantum_used = 0
        self._is_ping_pending = False
        self._advance()

    def _read_in(self, request: _PartialRequest) -> None:
        connection = request.connection
        data = bytearray()

        def read_more() -> None:
            more = connection.receive((frame_size(data) or request.size) - len(data))
            if more is None:
                return
            data.extend(more)
            size = _request_size_or_close(connection, data, at_end=not more)
            if size is None:
                give_up()
            elif len(data) >= size:
                timeout.cancel()
                connection.on_readable(None)
                self._complete.append(_QueuedRequest(connection, request.size, data))
                self._advance()

        def give_up() -> None:
            timeout.cancel()
            connection.close()
            self._reserved_bytes -= request.size
            self._advance()

        self._reserved_bytes += request.size
        timeout = self._loop.after(_READ_TIMEOUT, give_up)
        connection.on_readable(read_more)

    def _hand_on(self, request: _QueuedRequest) -> None:
        began = time.perf_counter()
        connection = request.connection
        if request.data is None:
            body = frame_body(bytes(connection.receive(request.size) or b""))
        else:
            body = frame_body(request.data)
            self._reserved_bytes -= request.size
        self._on_request(connection, body)
        # The connection has made its one request, so whatever comes now is its end.
        connection.on_readable(partial(self._on_hangup, connection))
        seconds = time.perf_counter() - began
        self._quantum_used += max(1 / _QUANTUM_REQUESTS, request.size / _MAX_REQUEST_BYTES, seconds / _QUANTUM_SECONDS)

    def _on_hangup(self, connection: RpcConnection) -> None:
        """Thousands may hang up together, as when their job script is killed, so they are closed a few at a time."""
        connection.on_readable(None)
        self._hung_up.append(connection)
        if len(self._hung_up) == 1:
            self._loop.after(0, self._close_hung_up)

    def _close_hung_up(self) -> None:
        for _ in range(min(_MAX_CLOSES_PER_TURN, len(self._hung_up))):
            self._hung_up.popleft().close()
        if self._hung_up:
            self._loop.after(0, self._close_hung_up)


def _request_size_or_close(connection: RpcConnection, start: memoryview | bytearray, at_end: bool) -> int | None:
    """The most that the request can come to. If it is too large or was cut short, close the connection instead."""
    size = frame_size(start) or _MAX_REQUEST_BYTES
    if size > _MAX_REQUEST_BYTES:
        connection.refuse("Message too large", f"the limit for one request is {_MAX_REQUEST_BYTES >> 20} MiB")
    elif at_end:
        connection.close()
    return size if connection.open else None
