"""Length-prefixed messages over a Unix stream socket."""

import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from batchyard.client.transport.codec import MAX_MESSAGE, MalformedMessage, encode_into
from batchyard.client.transport.loop import Callback, EventLoop

_LENGTH = struct.Struct("!I")
_SO_PEERGROUPS = 59
_ACCEPTS = 512  # in one turn of the loop
_FIRST_BUFFER = 8 << 10
_CHUNK = 256 << 10
_BACKLOG = 256 << 10


def encode_frame(message: object) -> bytearray:
    data = bytearray(_LENGTH.size)
    encode_into(message, data, _LENGTH.size)
    _LENGTH.pack_into(data, 0, len(data) - _LENGTH.size)
    return data


def frame_size(start: bytes | bytearray | memoryview) -> int | None:
    """Of the frame that begins so, if that can be told yet."""
    return _LENGTH.size + _LENGTH.unpack_from(start)[0] if len(start) >= _LENGTH.size else None


def frame_body(data: bytes | bytearray) -> memoryview:
    return memoryview(data)[_LENGTH.size :]


def peer_credentials(sock: socket.socket) -> tuple[int, int, int]:
    """The pid, uid and gid at the other end, from the kernel."""
    pid, uid, gid = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid, gid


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
    sock.listen(socket.SOMAXCONN)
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
    loop: EventLoop, listener: socket.socket, accepted: Callable[[socket.socket], object], most: int = _ACCEPTS
) -> None:
    def accept() -> None:
        try:
            for _ in range(most):
                accepted(listener.accept()[0])
        except BlockingIOError:
            return
        except OSError:  # out of descriptors: the caller stays queued until some are closed
            loop.on_readable(listener.fileno(), None)
            loop.after(0.1, lambda: loop.on_readable(listener.fileno(), accept) if listener.fileno() >= 0 else None)

    listener.setblocking(False)
    loop.on_readable(listener.fileno(), accept)


class FrameReader:
    """Cuts a stream into messages. It reads into one buffer, since fresh memory costs more than copying does."""

    def __init__(self, decode: Callable[[memoryview], Any]) -> None:
        self._decode, self._buffer, self._filled = decode, bytearray(_FIRST_BUFFER), 0

    def receive(self, sock: socket.socket) -> list[Any]:
        """The messages that one read completes. Raises EOFError at the end of the stream."""
        messages, start = [], 0
        with memoryview(self._buffer) as view:
            if not (count := sock.recv_into(view[self._filled :])):
                raise EOFError
            filled, size = self._filled + count, 0
            while filled - start >= _LENGTH.size:
                size = _LENGTH.size + _LENGTH.unpack_from(view, start)[0]
                if size > MAX_MESSAGE:
                    raise MalformedMessage(f"a message of {size} bytes")
                if filled - start < size:
                    break
                messages.append(self._decode(view[start + _LENGTH.size : start + size]))
                start += size
            self._filled = filled - start
            if start:
                view[: self._filled] = view[start:filled]
        if filled == len(self._buffer) and (size > filled or filled < _CHUNK):
            self._buffer = self._buffer + bytes(min(3 * filled, max(size, _CHUNK)))
        return messages


class BufferedConnection:
    """The sending half of a socket on a loop. It never blocks; a sender of much should wait while it is `congested`."""

    def __init__(self, loop: EventLoop, sock: socket.socket) -> None:
        self.loop, self.sock, self.open = loop, sock, True
        self.on_drain: Callback = list
        self.unsent = bytearray()
        sock.setblocking(False)

    @property
    def congested(self) -> bool:
        return len(self.unsent) > _BACKLOG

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
            self.open, self.on_drain = False, list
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
        self._on_message, self._on_close, self._frames = on_message, on_close, FrameReader(decode)
        self.read(True)

    def read(self, wanted: bool) -> None:
        self.on_readable(self._receive if wanted else None)

    def close(self) -> None:
        """Ends the connection without calling on_close."""
        super().close()
        self._on_message, self._on_close = id, list  # they refer back to this channel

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
