"""The supervisor's ends of a task's streams. None of them blocks it, except `write_with_timeout`."""

import contextlib
import math
import os
import select
import stat
import time
from collections.abc import Callable

from batchyard.client.transport.loop import Callback, EventLoop, Timer, do_nothing
from batchyard.client.transport.step_io import DEFAULT_PIPE_SIZE, LARGE_PIPE_SIZE, LineLabeller, enlarge_pipe

# In bytes:
_READ_SIZE = 120 << 10  # below the size from which malloc maps fresh pages each time
_MAX_LINE = 64 << 10  # a longer line is passed on in pieces
_MAX_UNWRITTEN = 16 << 20  # only a task that never reads its PMI replies, or a false srun, gets this far
_TAIL_SIZE = 4096


def write_with_timeout(fd: int, data: bytes, timeout: float) -> None:
    """Raises OSError. The file may be a FIFO or a terminal, whose reader must not hold the supervisor up for long."""
    with contextlib.ExitStack() as stack:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            # The tasks share the descriptor's flags, so only a fresh one can be made non-blocking.
            fd = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            stack.callback(os.close, fd)
        deadline = time.monotonic() + timeout
        poller = select.poll()
        poller.register(fd, select.POLLOUT)
        while data:
            try:
                written = os.write(fd, data)
                data = data[written:]
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise OSError("its reader has stalled") from None
                poller.poll(100)


class OutputReader:
    """Reads what a task writes, and passes it to `on_output`, with the labels of any `labeller`.

    It waits up to `line_timeout` seconds for the end of a line, so that the lines of several tasks stay whole.
    `on_unlabelled` gets the same output before it is labelled.
    """

    def __init__(
        self,
        loop: EventLoop,
        fd: int,
        on_output: Callable[[bytes], object],
        line_timeout: float = 0,
        labeller: LineLabeller | None = None,
        on_unlabelled: Callable[[bytes], object] = do_nothing,
    ) -> None:
        self._loop = loop
        self._fd = fd
        self._on_output = on_output
        self._line_timeout = line_timeout
        self._labeller = labeller
        self._on_unlabelled = on_unlabelled
        self._is_open = True
        self._is_paused = False
        self._partial_line = b""  # has been read, and waits for its end
        self._line_timer: Timer | None = None
        os.set_blocking(fd, False)
        self.resume()

    def pause(self) -> None:
        self._is_paused = True
        if self._is_open:
            self._loop.on_readable(self._fd, None)

    def resume(self) -> None:
        self._is_paused = False
        if self._is_open:
            self._loop.on_readable(self._fd, self._read)

    def drain(self) -> None:
        """Pass on all that is there now. A descendant that keeps writing cannot hold this up."""
        total = 0
        while self._is_open and total <= LARGE_PIPE_SIZE:
            size = self._read()
            if size == 0:
                break
            total += size
        self._flush_partial_line()
        if self._labeller and not self._labeller.is_at_line_start:  # or another task's label would follow on the line
            self._emit(b"\n")

    def close(self) -> None:
        if self._is_open:
            self.pause()
            os.close(self._fd)
            self._is_open = False

    def _read(self) -> int:
        """Read once, and return the number of bytes."""
        try:
            data = os.read(self._fd, _READ_SIZE)
        except BlockingIOError:
            return 0
        except OSError:  # this is how a terminal says that its other end has closed
            data = b""
        if not data:
            self.close()
            self.drain()
            return 0
        if len(data) == DEFAULT_PIPE_SIZE:  # the pipe was full
            enlarge_pipe(self._fd)

        complete = data.rfind(b"\n") + 1 if self._line_timeout else len(data)
        if complete:
            self._emit(b"".join((self._partial_line, memoryview(data)[:complete])))
            self._partial_line = b""
            if self._line_timer:
                self._line_timer.cancel()
                self._line_timer = None
        self._partial_line += data[complete:]
        if len(self._partial_line) > _MAX_LINE:
            self._flush_partial_line()
        elif self._partial_line and not self._line_timer and self._line_timeout < math.inf:
            self._line_timer = self._loop.after(self._line_timeout, self._on_line_timeout)
        return len(data)

    def _on_line_timeout(self) -> None:
        self._line_timer = None
        if not self._is_paused:  # otherwise the rest of the line may be waiting in the pipe
            self._flush_partial_line()

    def _flush_partial_line(self) -> None:
        self._emit(self._partial_line)
        self._partial_line = b""

    def _emit(self, data: bytes) -> None:
        if not data:
            return
        self._on_unlabelled(data)
        self._on_output(self._labeller.label(data) if self._labeller else data)


class OutputTail:
    """A pipe that keeps the end of what is written to `fd`."""

    def __init__(self, loop: EventLoop) -> None:
        read_end, self.fd = os.pipe()
        self._reader = OutputReader(loop, read_end, self._append)
        self._tail = b""

    def close(self) -> bytes:
        """Returns what was kept."""
        os.close(self.fd)
        self._reader.drain()
        self._reader.close()
        return self._tail

    def _append(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_TAIL_SIZE:]


class InputWriter:
    """Writes to a task as fast as it reads. `on_idle` is called whenever nothing is left to write."""

    def __init__(self, loop: EventLoop, fd: int, on_idle: Callback = lambda: None) -> None:
        self.fd = fd
        self.is_open = True
        self._loop = loop
        self._on_idle = on_idle
        self._unwritten = bytearray()
        self._close_when_idle = False
        os.set_blocking(fd, False)

    @property
    def is_idle(self) -> bool:
        return not self._unwritten

    def write(self, data: bytes) -> None:
        """Empty data closes the stream, once all before it is written."""
        if len(self._unwritten) > _MAX_UNWRITTEN:
            self.close()
        if not self.is_open:
            return
        self._unwritten += data
        if not data:
            self._close_when_idle = True
        self._loop.on_writable(self.fd, self._flush)

    def close(self) -> None:
        if self.is_open:
            self._loop.on_writable(self.fd, None)
            os.close(self.fd)
            self.is_open = False
            self._unwritten.clear()
            self._on_idle()

    def _flush(self) -> None:
        try:
            written = os.write(self.fd, self._unwritten)
        except BlockingIOError:
            written = 0
        except OSError:  # the task has closed its end
            self.close()
            return
        del self._unwritten[:written]
        if not self.is_idle:
            return
        if self._close_when_idle:
            self.close()
        else:
            self._loop.on_writable(self.fd, None)
            self._on_idle()
