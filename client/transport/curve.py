"""Encrypted ZeroMQ sockets on an event loop."""

import time
from collections.abc import Callable
from typing import TypeAlias

import zmq
from zmq.utils import z85

from batchyard.client.transport.channel import LISTEN_BACKLOG
from batchyard.client.transport.codec import MAX_MESSAGE
from batchyard.client.transport.loop import EventLoop

ZmqSocket: TypeAlias = "zmq.Socket[bytes]"
ZmqContext: TypeAlias = "zmq.Context[ZmqSocket]"

KEEPALIVE_IDLE = 60  # seconds
KEEPALIVE_INTERVAL = 10  # seconds

# After either of these limits on receiving, the loop's other work gets a turn.
_MAX_BATCH_MESSAGES = 256
_MAX_BATCH_SECONDS = 0.01

# pyzmq's flags as plain numbers, since arithmetic on its own costs more than a send.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_DONTWAIT = int(zmq.DONTWAIT)
_DONTWAIT_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)


class ZmqChannel:
    """Sends and receives a ZeroMQ socket's messages without ever blocking."""

    def __init__(self, loop: EventLoop, raw: ZmqSocket, on_frames: Callable[[list[bytes]], object]) -> None:
        self.raw = raw
        self._loop = loop
        self._on_frames = on_frames
        self._fd = raw.fileno()
        self._is_receive_scheduled = False
        loop.on_readable(self._fd, self._receive)
        self.check()

    def send(self, *frames: bytes) -> bool:
        """Returns whether the peer was there."""
        try:
            for frame in frames[:-1]:
                self.raw.send(frame, _DONTWAIT_MORE)
            self.raw.send(frames[-1], _DONTWAIT)
        except zmq.ZMQError:
            return False
        finally:
            self.check()
        return True

    def close(self, linger: int = 0) -> None:
        self._loop.on_readable(self._fd, None)
        self.raw.close(linger)

    def check(self) -> None:
        """Look for messages soon. It must follow any call on `raw`, which may swallow the descriptor's one edge."""
        if not self._is_receive_scheduled:
            self._is_receive_scheduled = True
            self._loop.after(0, self._receive)

    def _receive(self) -> None:
        self._is_receive_scheduled = False
        deadline = time.monotonic() + _MAX_BATCH_SECONDS
        for _ in range(_MAX_BATCH_MESSAGES):
            if self.raw.closed or not int(self.raw.get(_EVENTS)) & _POLLIN:
                return
            self._on_frames(self.raw.recv_multipart(_DONTWAIT))
            if time.monotonic() > deadline:
                break
        self.check()


def server_socket(context: ZmqContext, loop: EventLoop, secret: bytes, client_key: bytes) -> ZmqSocket:
    """A router that admits only the holder of one key. CURVE alone would admit anyone who knows the server's."""
    _start_authenticator(context, loop, client_key)
    raw = _new_socket(context, zmq.ROUTER)
    raw.curve_server = True
    raw.curve_secretkey = secret
    raw.zap_domain = b"batchyard"
    raw.router_mandatory = True  # sending to a peer that is not connected fails
    raw.router_handover = True  # a peer that connects again takes over from its old connection
    raw.backlog = LISTEN_BACKLOG
    return raw


def client_socket(context: ZmqContext, server_key: bytes, key: bytes, secret: bytes) -> ZmqSocket:
    raw = _new_socket(context, zmq.DEALER)
    raw.curve_serverkey = server_key
    raw.curve_publickey = key
    raw.curve_secretkey = secret
    return raw


def _start_authenticator(context: ZmqContext, loop: EventLoop, client_key: bytes) -> None:
    """Answer the context's requests in the ZeroMQ Authentication Protocol (ZAP, RFC 27)."""

    def authenticate(request: list[bytes]) -> None:
        _version, request_id, _domain, _address, _identity, *credentials = request
        status = b"200" if credentials == [b"CURVE", z85.decode(client_key)] else b"400"
        channel.send(b"1.0", request_id, status, b"", b"", b"")

    raw = context.socket(zmq.REP)
    raw.linger = 0
    raw.bind("inproc://zeromq.zap.01")
    channel = ZmqChannel(loop, raw, authenticate)


def _new_socket(context: ZmqContext, kind: int) -> ZmqSocket:
    raw = context.socket(kind)
    raw.linger = 0
    raw.maxmsgsize = MAX_MESSAGE
    raw.sndhwm = 0  # no limit, so that no message is dropped
    raw.tcp_keepalive = 1
    raw.tcp_keepalive_idle = KEEPALIVE_IDLE
    raw.tcp_keepalive_intvl = KEEPALIVE_INTERVAL
    return raw
