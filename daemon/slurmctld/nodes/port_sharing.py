"""Shares the controller's TCP port between the hosts and HTTP, since Slurm serves its metrics on SlurmctldPort.

The two are told apart by a connection's first byte. An HTTP request is answered here. A host's connection is relayed,
still encrypted, to the Unix socket on which ZeroMQ listens meanwhile.
"""

import contextlib
import select
import socket
import time

from batchyard.client.transport import channel, curve
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.slurmctld import http

MAX_HTTP_CONNECTIONS = 64  # one more closes the oldest, so those who stall keep nobody out
_MAX_ACCEPTS_PER_TURN = 8  # few, since anyone may connect
_HTTP_TIMEOUT = 60  # seconds, from the connection to the end of the response
_ZEROMQ_FIRST_BYTE = b"\xff"  # of its greeting, which it sends unasked

_RELAY_CHUNK_BYTES = 64 << 10
_MAX_RELAYED_SOCKETS_PER_TURN = 256
_RELAY_LINGER = 1  # seconds
_HOST_SOCKET_OPTIONS = (  # as ZeroMQ would set them
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, curve.KEEPALIVE_IDLE),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, curve.KEEPALIVE_INTERVAL),
)


class PortMultiplexer:
    def __init__(
        self, loop: EventLoop, listener: socket.socket, zeromq_address: str, http_handler: http.HttpHandler
    ) -> None:
        self.loop = loop
        self.http_handler = http_handler
        self.relay = _ZeroMqRelay(loop, zeromq_address)
        self.http_connections: dict[_HttpConnection, None] = {}  # an ordered set; the oldest comes first
        self._listener = listener.dup()
        channel.accept_connections(loop, self._listener, self._on_connection, _MAX_ACCEPTS_PER_TURN)

    def close(self) -> None:
        self.loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        for connection in list(self.http_connections):
            connection.close()
        self.relay.close()

    def _on_connection(self, sock: socket.socket) -> None:
        _HttpConnection(self, sock).receive()
        if len(self.http_connections) > MAX_HTTP_CONNECTIONS:
            oldest = next(iter(self.http_connections))
            oldest.close()


class _HttpConnection:
    """Any connection that is not known to be a host's. It never blocks, and holds little until it is answered."""

    def __init__(self, multiplexer: PortMultiplexer, sock: socket.socket) -> None:
        self._multiplexer = multiplexer
        self._sock = sock
        self._received = b""
        self._unsent: list[memoryview] = []
        self._timeout = multiplexer.loop.after(_HTTP_TIMEOUT, self.close)
        multiplexer.http_connections[self] = None
        sock.setblocking(False)
        self._watch(on_readable=self.receive)

    def close(self) -> None:
        self._detach()
        self._sock.close()

    def receive(self) -> None:
        try:
            if not self._received and self._sock.recv(1, socket.MSG_PEEK) == _ZEROMQ_FIRST_BYTE:
                self._detach()
                self._multiplexer.relay.add(self._sock)
                return
            data = self._sock.recv(http.MAX_HEAD_BYTES - len(self._received))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        self._received += data
        parsed = http.parse_request(self._received)
        if isinstance(parsed, http.HttpRequest):
            self._watch()
            with_body = parsed.method == "GET"
            self._multiplexer.http_handler(parsed, lambda response: self._respond(response, with_body))
        elif isinstance(parsed, http.HttpResponse):
            self._respond(parsed, with_body=True)

    def _respond(self, response: http.HttpResponse, with_body: bool) -> None:
        if self not in self._multiplexer.http_connections:  # it was closed while the page was being made
            return
        self._unsent = [memoryview(response.head())]
        if with_body:
            self._unsent.append(memoryview(response.body))
        self._watch(on_writable=self._send)

    def _send(self) -> None:
        data = self._unsent[0]
        try:
            sent = self._sock.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return
        except OSError:
            self.close()
            return
        if sent < len(data):
            self._unsent[0] = data[sent:]
        else:
            del self._unsent[0]
        if not self._unsent:
            self.close()

    def _detach(self) -> None:
        """Let go of the socket without closing it."""
        self._watch()
        self._timeout.cancel()
        del self._multiplexer.http_connections[self]

    def _watch(self, on_readable: Callback | None = None, on_writable: Callback | None = None) -> None:
        self._multiplexer.loop.on_readable(self._sock.fileno(), on_readable)
        self._multiplexer.loop.on_writable(self._sock.fileno(), on_writable)


class _RelayedSocket:
    """One of the two sockets of a relayed connection."""

    other: "_RelayedSocket"

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.unsent = b""  # read from the other, and yet to be written to this one
        self.watched_events = 0

    def flush(self) -> None:
        if not self.unsent:
            return
        try:
            sent = self.sock.send(self.unsent, socket.MSG_NOSIGNAL)
            self.unsent = self.unsent[sent:]
        except BlockingIOError:
            pass
        except OSError:  # the peer has gone; reading finds that out, after its last data
            self.unsent = b""

    def forward(self) -> None:
        """Read a chunk for the other, but only once the last has gone, so that a slow reader slows its writer."""
        if self.other.unsent:
            return
        with contextlib.suppress(BlockingIOError):
            data = self.sock.recv(_RELAY_CHUNK_BYTES)
            if not data:
                raise EOFError
            self.other.unsent = data
            self.other.flush()


class _ZeroMqRelay:
    """Carries the hosts' connections between the TCP port and ZeroMQ.

    It has an epoll of its own, because each descriptor in the loop's poll costs time at every turn.
    """

    def __init__(self, loop: EventLoop, zeromq_address: str) -> None:
        self._loop = loop
        self._zeromq_address = zeromq_address
        self._poller = select.epoll()
        self._sockets: dict[int, _RelayedSocket] = {}  # by descriptor
        loop.on_readable(self._poller.fileno(), self._relay_ready)

    def add(self, host_socket: socket.socket) -> None:
        try:
            for option in _HOST_SOCKET_OPTIONS:
                host_socket.setsockopt(*option)
            zeromq_socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        except OSError:  # the host will try again
            host_socket.close()
            return
        host_side = _RelayedSocket(host_socket)
        zeromq_side = _RelayedSocket(zeromq_socket)
        host_side.other = zeromq_side
        zeromq_side.other = host_side
        self._sockets[zeromq_socket.fileno()] = zeromq_side
        self._sockets[host_socket.fileno()] = host_side
        try:
            zeromq_socket.connect(self._zeromq_address)
            self._watch_pair(zeromq_side)
        except OSError:
            self._close_pair(zeromq_side)

    def close(self) -> None:
        """Call it after ZeroMQ has closed its side. ZeroMQ's last messages are still passed on."""
        deadline = time.monotonic() + _RELAY_LINGER
        while self._sockets and time.monotonic() < deadline:
            self._relay_ready(timeout=max(0, deadline - time.monotonic()))
        for side in list(self._sockets.values()):
            self._close_pair(side)
        self._loop.on_readable(self._poller.fileno(), None)
        self._poller.close()

    def _relay_ready(self, timeout: float = 0) -> None:
        for fd, _ in self._poller.poll(timeout, _MAX_RELAYED_SOCKETS_PER_TURN):
            side = self._sockets.get(fd)
            if not side:  # it was closed with its other side
                continue
            try:
                side.flush()
                side.forward()
                self._watch_pair(side)
            except (OSError, EOFError):
                self._close_pair(side)

    def _watch_pair(self, one_side: _RelayedSocket) -> None:
        for side in (one_side, one_side.other):
            events = 0
            if side.unsent:
                events |= select.EPOLLOUT
            if not side.other.unsent:
                events |= select.EPOLLIN
            if events == side.watched_events:
                continue
            if side.watched_events:
                self._poller.unregister(side.sock)
            if events:  # registered with none, it would still be woken again and again by a hang-up
                self._poller.register(side.sock, events)
            side.watched_events = events

    def _close_pair(self, one_side: _RelayedSocket) -> None:
        for side in (one_side, one_side.other):
            was_open = self._sockets.pop(side.sock.fileno(), None) is not None
            if was_open and side.watched_events:
                self._poller.unregister(side.sock)
            side.sock.close()
