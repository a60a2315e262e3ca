"""Shares the controller's TCP port between the hosts and HTTP, which it tells apart by their first byte."""

import socket

from batchyard.client.transport import channel
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.slurmctld.metrics import http
from batchyard.daemon.slurmctld.metrics.relay import Relay

MOST_VISITS = 64  # one more ends the oldest, so those who stall keep nobody out
_ACCEPTS = 8  # in one turn of the loop; few, since anyone may connect
_LONGEST_VISIT = 60  # seconds
_ZEROMQ = b"\xff"  # its greeting starts so, and is sent unasked


class Gate:
    def __init__(self, loop: EventLoop, listener: socket.socket, link_address: str, server: http.Server) -> None:
        self.loop, self.server, self.relay = loop, server, Relay(loop, link_address)
        self.visits: dict[_Visit, None] = {}  # the oldest first
        self._listener = listener.dup()
        channel.accept_connections(loop, self._listener, self._admit, _ACCEPTS)

    def close(self) -> None:
        self.loop.on_readable(self._listener.fileno(), None)
        self._listener.close()
        for visit in list(self.visits):
            visit.close()
        self.relay.close()

    def _admit(self, sock: socket.socket) -> None:
        _Visit(self, sock).receive()
        if len(self.visits) > MOST_VISITS:
            next(iter(self.visits)).close()


class _Visit:
    """A connection that is not known to be a host's. It never blocks, and holds little until it is answered."""

    def __init__(self, gate: Gate, sock: socket.socket) -> None:
        self._gate, self._sock, self._received, self._unsent = gate, sock, b"", list[memoryview]()
        self._deadline = gate.loop.after(_LONGEST_VISIT, self.close)
        gate.visits[self] = None
        sock.setblocking(False)
        self._watch(readable=self.receive)

    def close(self) -> None:
        self._leave()
        self._sock.close()

    def receive(self) -> None:
        try:
            if not self._received and self._sock.recv(1, socket.MSG_PEEK) == _ZEROMQ:
                self._leave()
                self._gate.relay.add(self._sock)
                return
            data = self._sock.recv(http.LONGEST_HEAD - len(self._received))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._received += data
        if not data:
            self.close()
        elif isinstance(read := http.read(self._received), http.Request):
            self._watch()
            self._gate.server(read, lambda response: self._respond(response, with_body=read.method == "GET"))
        elif read:
            self._respond(read)

    def _respond(self, response: http.Response, with_body: bool = True) -> None:
        if self in self._gate.visits:
            self._unsent = [memoryview(response.head()), *[memoryview(response.body)] * with_body]
            self._watch(writable=self._send)

    def _send(self) -> None:
        try:
            rest = self._unsent[0][self._sock.send(self._unsent[0], socket.MSG_NOSIGNAL) :]
            self._unsent[:1] = [rest] * bool(rest)
        except BlockingIOError:
            return
        except OSError:
            self._unsent = []
        if not self._unsent:
            self.close()

    def _leave(self) -> None:
        self._watch()
        self._deadline.cancel()
        del self._gate.visits[self]

    def _watch(self, readable: Callback | None = None, writable: Callback | None = None) -> None:
        self._gate.loop.on_readable(self._sock.fileno(), readable)
        self._gate.loop.on_writable(self._sock.fileno(), writable)
