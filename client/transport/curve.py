"""Encrypted ZeroMQ sockets on a loop."""

import time
from collections.abc import Callable

import zmq
from zmq.utils import z85

from batchyard.client.transport.codec import MAX_MESSAGE
from batchyard.client.transport.loop import EventLoop

# As plain numbers, since arithmetic on pyzmq's flags costs more than a send.
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
BACKLOG = 4096
KEEPALIVE_IDLE, KEEPALIVE_INTERVAL = 60, 10  # seconds
_BATCH, _BATCH_SECONDS = 256, 0.01  # of taking messages, before the loop's other work gets a turn


class ZmqChannel:
    """Sending never blocks, and says whether the peer was there."""

    def __init__(self, loop: EventLoop, raw: "zmq.Socket[bytes]", on_frames: Callable[[list[bytes]], object]) -> None:
        self.raw, self._loop, self._on_frames, self._due = raw, loop, on_frames, False
        self._fd = raw.fileno()
        loop.on_readable(self._fd, self._receive)
        self.check()

    def send(self, *frames: bytes) -> bool:
        try:
            for frame in frames[:-1]:
                self.raw.send(frame, _MORE)
            self.raw.send(frames[-1], _LAST)
        except zmq.ZMQError:
            return False
        finally:
            self.check()
        return True

    def close(self, linger: int = 0) -> None:
        self._loop.on_readable(self._fd, None)
        self.raw.close(linger)

    def check(self) -> None:
        """Follow any call on `raw` with this: the descriptor signals only edges, and a call may swallow one."""
        if not self._due:
            self._due = True
            self._loop.after(0, self._receive)

    def _receive(self) -> None:
        self._due = False
        until = time.monotonic() + _BATCH_SECONDS
        for _ in range(_BATCH):
            if self.raw.closed or not int(self.raw.get(_EVENTS)) & _READABLE:
                return
            self._on_frames(self.raw.recv_multipart(_LAST))
            if time.monotonic() > until:
                break
        self.check()


def _socket(context: "zmq.Context[zmq.Socket[bytes]]", kind: int) -> "zmq.Socket[bytes]":
    raw = context.socket(kind)
    raw.linger, raw.maxmsgsize, raw.sndhwm = 0, MAX_MESSAGE, 0
    raw.tcp_keepalive, raw.tcp_keepalive_idle, raw.tcp_keepalive_intvl = 1, KEEPALIVE_IDLE, KEEPALIVE_INTERVAL
    return raw


def server_socket(
    context: "zmq.Context[zmq.Socket[bytes]]", loop: EventLoop, secret: bytes, client_key: bytes
) -> "zmq.Socket[bytes]":
    """A router that admits only the holder of one key. CURVE alone would admit anyone who knows the server's."""

    def authenticate(request: list[bytes]) -> None:
        admitted = request[5:] == [b"CURVE", z85.decode(client_key)]
        handler.send(b"1.0", request[1], b"200" if admitted else b"400", b"", b"", b"")

    zap = context.socket(zmq.REP)
    zap.linger = 0
    zap.bind("inproc://zeromq.zap.01")
    handler = ZmqChannel(loop, zap, authenticate)
    raw = _socket(context, zmq.ROUTER)
    raw.curve_server, raw.curve_secretkey, raw.zap_domain = True, secret, b"batchyard"
    raw.router_mandatory = raw.router_handover = True
    raw.backlog = BACKLOG
    return raw


def client_socket(
    context: "zmq.Context[zmq.Socket[bytes]]", server_key: bytes, key: bytes, secret: bytes
) -> "zmq.Socket[bytes]":
    raw = _socket(context, zmq.DEALER)
    raw.curve_serverkey, raw.curve_publickey, raw.curve_secretkey = server_key, key, secret
    return raw
