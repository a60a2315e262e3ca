"""Length-prefixed messages over a Unix stream socket."""

import os
import socket
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from batchyard.client.transport.codec import MAX_MESSAGE, MalformedMessage, encode_into
from batchyard.client.transport.loop import Callback, EventLoop, do_nothing

# Connections that wait to be accepted. socket.SOMAXCONN would not do: it is fixed when Python is built, as low as 128.
LISTEN_BACKLOG = 4096

_LENGTH = struct.Struct("!I")
_UCRED = struct.Struct("iII")
_SO_PEERGROUPS = 59
_MAX_ACCEPTS_PER_TURN = 512
_ACCEPT_RETRY_SECONDS = 0.1
_INITIAL_BUFFER_BYTES = 8 << 10
_BUSY_BUFFER_BYTES = 256 << 10  # a busy connection's buffer grows to this, even if its messages are small
_CONGESTED_BYTES = 256 << 10


def encode_frame(message: object) -> bytearray:
    data = bytearray(_LENGTH.size)
    encode_into(message, data, _LENGTH.size)
    _LENGTH.pack_into(data, 0, len(data) - _LENGTH.size)
    return data


def frame_size(start: bytes | bytearray | memoryview) -> int | None:
    """The size of the frame that starts with these bytes, or None if they are too few to tell."""
    if len(start) < _LENGTH.size:
        return None
    body_size: int = _LENGTH.unpack_from(start)[0]
    return _LENGTH.size + body_size


def frame_body(data: bytes | bytearray) -> memoryview:
    return memoryview(data)[_LENGTH.size :]


class SocketPeer(NamedTuple):
    pid: int
    uid: int
    gid: int


def peer_credentials(sock: socket.socket) -> SocketPeer:
    """The process at the other end, as the kernel reports it."""
    return SocketPeer(*_UCRED.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)))


def peer_groups(sock: socket.socket) -> tuple[int, ...]:
    """Raises OSError past 256 groups, which is all that Python's getsockopt can return."""
    return tuple(memoryview(sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I"))


def host_id() -> str:
    """Equal for processes that can reach each other's abstract sockets."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


def listen(address: str | bytes) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.bind(address)
    except OSError:
        sock.close()
        raise
    sock.listen(LISTEN_BACKLOG)
    return sock


def connect(address: str | bytes) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(address)
    except OSError:
        sock.close()
        raise
    return sock


def accept_connections(
    loop: EventLoop,
    listener: socket.socket,
    on_connection: Callable[[socket.socket], object],
    max_per_turn: int = _MAX_ACCEPTS_PER_TURN,
) -> None:
    def accept() -> None:
        try:
            for _ in range(max_per_turn):
                sock, _address = listener.accept()
                on_connection(sock)
        except BlockingIOError:
            return
        except OSError:  # the process is out of descriptors, so the peer stays queued until some are closed
            loop.on_readable(listener.fileno(), None)
            loop.after(_ACCEPT_RETRY_SECONDS, resume)

    def resume() -> None:
        is_open = listener.fileno() >= 0
        if is_open:
            loop.on_readable(listener.fileno(), accept)

    listener.setblocking(False)
    loop.on_readable(listener.fileno(), accept)


class FrameReader:
    """Cuts a stream into messages. It reads into one buffer, since fresh memory costs more than copying does."""

    def __init__(self, decode: Callable[[memoryview], Any]) -> None:
        self._decode = decode
        self._buffer = bytearray(_INITIAL_BUFFER_BYTES)
        self._buffered = 0  # bytes at the start of the buffer, which are the beginning of the next frame

    def receive(self, sock: socket.socket) -> list[Any]:
        """The messages that one read completes. Raises EOFError at the end of the stream."""
        messages = []
        start = 0  # of the next frame
        size = 0  # of the last frame whose length was read
        with memoryview(self._buffer) as view:
            received = sock.recv_into(view[self._buffered :])
            if not received:
                raise EOFError
            end = self._buffered + received
            while end - start >= _LENGTH.size:
                size = _LENGTH.size + _LENGTH.unpack_from(view, start)[0]
                if size > MAX_MESSAGE:
                    raise MalformedMessage(f"a message of {size} bytes")
                if end - start < size:
                    break
                messages.append(self._decode(view[start + _LENGTH.size : start + size]))
                start += size
            self._buffered = end - start
            if start:
                view[: self._buffered] = view[start:end]
        if end == len(self._buffer):
            self._grow_full_buffer(size)
        return messages

    def _grow_full_buffer(self, needed: int) -> None:
        """It at most quadruples, so a peer cannot claim much memory by only announcing a large frame."""
        capacity = len(self._buffer)
        wanted = max(needed, _BUSY_BUFFER_BYTES)
        if capacity < wanted:
            self._buffer = self._buffer + bytes(min(3 * capacity, wanted))


class BufferedConnection:
    """The sending half of a socket on a loop. It never blocks; a sender of much should wait while it is `congested`."""

    def __init__(self, loop: EventLoop, sock: socket.socket) -> None:
        self.loop = loop
        self.sock = sock
        self.open = True
        self.unsent = bytearray()
        self.on_drain: Callback = do_nothing  # called when the last unsent byte has gone
        sock.setblocking(False)

    @property
    def congested(self) -> bool:
        return len(self.unsent) > _CONGESTED_BYTES

    @property
    def flushed(self) -> bool:
        return not self.unsent

    def on_readable(self, callback: Callback | None) -> None:
        if self.open:
            self.loop.on_readable(self.sock.fileno(), callback)

    def send(self, message: object) -> None:
        if not self.open:
            return
        data = encode_frame(message)
        sent = 0 if self.unsent else self._write(data)
        if sent < len(data):
            self.unsent += memoryview(data)[sent:]
            self.loop.on_writable(self.sock.fileno(), self._flush)

    def close(self) -> None:
        if self.open:
            self.on_readable(None)
            self.loop.on_writable(self.sock.fileno(), None)
            self.sock.close()
            self.open = False
            self.on_drain = do_nothing
            self.unsent.clear()

    def _write(self, data: bytes | bytearray) -> int:
        try:
            return self.sock.send(data, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except OSError:  # the peer has gone; reading finds that out, after its last messages
            return len(data)

    def _flush(self) -> None:
        del self.unsent[: self._write(self.unsent)]
        if not self.unsent:
            self.loop.on_writable(self.sock.fileno(), None)
            self.on_drain()


class Channel(BufferedConnection):
    """A connection that also receives messages."""

    def __init__(
        self,
        loop: EventLoop,
        sock: socket.socket,
        decode: Callable[[memoryview], Any],
        on_message: Callable[[Any], object],
        on_close: Callback,
    ) -> None:
        super().__init__(loop, sock)
        self._on_message = on_message
        self._on_close = on_close
        self._frames = FrameReader(decode)
        self.read(True)

    def read(self, wanted: bool) -> None:
        """Start or pause the receiving of messages."""
        self.on_readable(self._receive if wanted else None)

    def close(self) -> None:
        """Ends the connection without calling on_close."""
        super().close()
        # The callbacks refer back to this channel, and such a cycle would wait for the garbage collector.
        self._on_message = do_nothing
        self._on_close = do_nothing

    def _receive(self) -> None:
        try:
            messages = self._frames.receive(self.sock)
        except BlockingIOError:
            return
        except (OSError, EOFError, MalformedMessage):
            on_close = self._on_close
            self.close()
            on_close()
            return
        for message in messages:
            if self.open:
                self._on_message(message)
