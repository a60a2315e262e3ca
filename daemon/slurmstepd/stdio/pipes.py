"""The supervisor's ends of a task's streams."""

import contextlib
import math
import os
import select
import stat
import time
from collections.abc import Callable

from batchyard.client.transport.loop import Callback, EventLoop, Timer
from batchyard.client.transport.step_io import DEFAULT_PIPE_SIZE, LARGE_PIPE_SIZE, enlarge_pipe

_CHUNK = 120 << 10  # below the size from which malloc maps fresh pages each time
_LONGEST_LINE = 64 << 10
_MOST_UNWRITTEN = 16 << 20  # only a task that never reads its PMI replies, or a false srun, gets this far


def write_file(fd: int, data: bytes, patience: float) -> None:
    """Raises OSError. The file may be a FIFO or a terminal, whose reader must not hold the supervisor up for long."""
    with contextlib.ExitStack() as stack:
        if not stat.S_ISREG(os.fstat(fd).st_mode):  # opened again, since tasks share the descriptor's flags
            stack.callback(os.close, fd := os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY))
        give_up, poller = time.monotonic() + patience, select.poll()
        poller.register(fd, select.POLLOUT)
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:
                if time.monotonic() >= give_up:
                    raise OSError("its reader has stalled") from None
                poller.poll(100)


class OutputReader:
    """Passes on what a task writes. It waits `patience` seconds for a line's end, so that lines stay whole."""

    def __init__(
        self, loop: EventLoop, fd: int, emit: Callable[[bytes], object], patience: float = 0, label: bytes = b""
    ) -> None:
        self.fd, self._loop, self._emit, self._patience, self._label = fd, loop, emit, patience, label
        self._timer: Timer | None = None
        self._partial, self._at_line_start = b"", True
        os.set_blocking(fd, False)
        self.read(True)

    def read(self, wanted: bool) -> None:
        self._reading = wanted
        if self.fd >= 0:
            self._loop.on_readable(self.fd, self._pump if wanted else None)

    def drain(self) -> None:
        """All that is there now. A descendant that keeps writing cannot hold it up."""
        taken = 0
        while self.fd >= 0 and taken <= LARGE_PIPE_SIZE and (more := self._pump()):
            taken += more
        self._give_up_on_line()
        if not self._at_line_start:  # or another task's label would follow on the same line
            self._pass_on(b"\n")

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
        if len(data) == DEFAULT_PIPE_SIZE:
            enlarge_pipe(self.fd)
        end = data.rfind(b"\n") + 1 if self._patience else len(data)
        if end:
            self._pass_on(b"".join((self._partial, memoryview(data)[:end])))
            self._partial = b""
            if self._timer:
                self._timer.cancel()
                self._timer = None
        self._partial += data[end:]
        if not data or len(self._partial) > _LONGEST_LINE:
            self._give_up_on_line()
        elif self._partial and not self._timer and self._patience < math.inf:
            self._timer = self._loop.after(self._patience, self._line_is_late)
        if not data:
            self.close()
            self.drain()
        return len(data)

    def _line_is_late(self) -> None:
        self._timer = None
        if self._reading:  # otherwise its rest may be waiting in the pipe
            self._give_up_on_line()

    def _give_up_on_line(self) -> None:
        self._pass_on(self._partial)
        self._partial = b""

    def _pass_on(self, data: bytes) -> None:
        if data and self._label:
            body = data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
            data, self._at_line_start = self._label * self._at_line_start + body, data.endswith(b"\n")
        if data:
            self._emit(data)


class InputWriter:
    """Feeds a task. Empty data closes the stream once all before it is written."""

    def __init__(self, loop: EventLoop, fd: int, on_idle: Callback = list) -> None:
        self.fd, self._loop, self._on_idle = fd, loop, on_idle
        self._unwritten, self._closing = bytearray(), False
        os.set_blocking(fd, False)

    @property
    def idle(self) -> bool:
        return not self._unwritten

    def write(self, data: bytes) -> None:
        if len(self._unwritten) > _MOST_UNWRITTEN:
            self.close()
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
