"""The supervisor's ends of a task's streams."""

import contextlib
import os
from collections.abc import Callable

from batchyard.client.wire.loop import Callback, Loop

_CHUNK = 1 << 20
_LONGEST_LINE = 64 << 10


class Reader:
    """Passes on what a task writes. With `whole_lines`, no other task's output can land inside a line."""

    def __init__(
        self, loop: Loop, fd: int, emit: Callable[[bytes], object], whole_lines: bool = False, label: bytes = b""
    ) -> None:
        self.fd, self._loop, self._emit, self._whole_lines, self._label = fd, loop, emit, whole_lines, label
        self._partial, self._at_line_start = b"", True
        os.set_blocking(fd, False)
        self.read(True)

    def read(self, wanted: bool) -> None:
        if self.fd >= 0:
            self._loop.on_readable(self.fd, self._pump if wanted else None)

    def drain(self) -> None:
        """All that is there now. A descendant that keeps writing cannot hold it up."""
        taken = 0
        while self.fd >= 0 and taken <= _CHUNK and (more := self._pump()):
            taken += more
        self._pass_on(self._partial)
        self._partial = b""

    def close(self) -> None:
        if self.fd >= 0:
            self.read(False)
            os.close(self.fd)
            self.fd = -1

    def _pump(self) -> int:
        try:
            data = os.read(self.fd, _CHUNK)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal says that its other end has closed
            data = b""
        text = self._partial + data
        end = text.rfind(b"\n") + 1 if self._whole_lines and data else len(text)
        if len(text) - end > _LONGEST_LINE:
            end = len(text)
        self._pass_on(text[:end])
        self._partial = text[end:]
        if not data:
            self.close()
        return len(data)

    def _pass_on(self, data: bytes) -> None:
        if data and self._label:
            body = data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
            data, self._at_line_start = self._label * self._at_line_start + body, data.endswith(b"\n")
        if data:
            self._emit(data)


class Writer:
    """Feeds a task. Empty data closes the stream once all before it is written."""

    def __init__(self, loop: Loop, fd: int, on_idle: Callback = list) -> None:
        self.fd, self._loop, self._on_idle = fd, loop, on_idle
        self._unwritten, self._closing = bytearray(), False
        os.set_blocking(fd, False)

    @property
    def idle(self) -> bool:
        return not self._unwritten

    def write(self, data: bytes) -> None:
        if self.fd >= 0:
            self._unwritten += data
            self._closing |= not data
            self._loop.on_writable(self.fd, self._flush)

    def close(self) -> None:
        if self.fd >= 0:
            self._loop.on_writable(self.fd, None)
            os.close(self.fd)
            self.fd = -1
            self._unwritten.clear()
            self._on_idle()

    def _flush(self) -> None:
        try:
            with contextlib.suppress(BlockingIOError):
                del self._unwritten[: os.write(self.fd, self._unwritten)]
        except OSError:  # the task has closed it
            self.close()
            return
        if self.idle and self._closing:
            self.close()
        elif self.idle:
            self._loop.on_writable(self.fd, None)
            self._on_idle()
