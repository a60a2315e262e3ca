"""Carries the hosts' connections between the TCP port and ZeroMQ. What passes is already encrypted."""

import contextlib
import select
import socket
import time

from batchyard.client.transport import curve
from batchyard.client.transport.loop import EventLoop

_CHUNK = 64 << 10
_BATCH = 256  # sockets to serve before the loop's other work gets a turn
_LINGER = 1  # seconds
_OPTIONS = (  # as ZeroMQ would set them
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, curve.KEEPALIVE_IDLE),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, curve.KEEPALIVE_INTERVAL),
)


class _End:
    other: "_End"

    def __init__(self, sock: socket.socket) -> None:
        self.sock, self.unsent, self.events = sock, b"", 0

    def flush(self) -> None:
        try:
            if self.unsent:
                self.unsent = self.unsent[self.sock.send(self.unsent, socket.MSG_NOSIGNAL) :]
        except BlockingIOError:
            pass
        except OSError:  # the peer has gone; reading finds that out, after its last words
            self.unsent = b""

    def pass_on(self) -> None:
        """Only once the last chunk has gone, so that a slow reader slows its writer."""
        with contextlib.suppress(BlockingIOError):
            if not self.other.unsent:
                if not (data := self.sock.recv(_CHUNK)):
                    raise EOFError
                self.other.unsent = data
                self.other.flush()


class Relay:
    """It has an epoll of its own, because each descriptor in the loop's poll costs time at every turn."""

    def __init__(self, loop: EventLoop, address: str) -> None:
        self._loop, self._address, self._poller = loop, address, select.epoll()
        self._ends: dict[int, _End] = {}
        loop.on_readable(self._poller.fileno(), self._pump)

    def add(self, outer: socket.socket) -> None:
        try:
            for option in _OPTIONS:
                outer.setsockopt(*option)
            inner = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        except OSError:  # its host will try again
            outer.close()
            return
        near, far = _End(inner), _End(outer)
        near.other, far.other = far, near
        self._ends |= {inner.fileno(): near, outer.fileno(): far}
        try:
            inner.connect(self._address)
            self._watch(near)
        except OSError:
            self._drop(near)

    def close(self) -> None:
        """After ZeroMQ has closed its side. Its last words are still passed on."""
        give_up = time.monotonic() + _LINGER
        while self._ends and (left := give_up - time.monotonic()) > 0:
            self._pump(left)
        for end in list(self._ends.values()):
            self._drop(end)
        self._loop.on_readable(self._poller.fileno(), None)
        self._poller.close()

    def _pump(self, patience: float = 0) -> None:
        for fd, _ in self._poller.poll(patience, _BATCH):
            if end := self._ends.get(fd):
                try:
                    end.flush()
                    end.pass_on()
                    self._watch(end)
                except (OSError, EOFError):
                    self._drop(end)

    def _watch(self, one: _End) -> None:
        for end in one, one.other:
            events = select.EPOLLOUT * bool(end.unsent) | select.EPOLLIN * (not end.other.unsent)
            if events != end.events:
                if end.events:
                    self._poller.unregister(end.sock)
                if events:  # with none it would still be woken, again and again, by a hang-up
                    self._poller.register(end.sock, events)
                end.events = events

    def _drop(self, one: _End) -> None:
        for end in one, one.other:
            if self._ends.pop(end.sock.fileno(), None) and end.events:
                self._poller.unregister(end.sock)
            end.sock.close()
