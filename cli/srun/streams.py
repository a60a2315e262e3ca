"""srun's own side of a step's streams: its standard streams, the files that it opens, and its terminal.

A stream's mode is the value of --input, --output or --error: `all`, `none`, a task's number, or a file name pattern.
"""

import contextlib
import os
import select
import signal
import termios
import tty
from collections.abc import Callable, Iterator
from typing import Any

from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure
from batchyard.client.submit.job_spec import STREAMS
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import Program, StreamRoute
from batchyard.client.transport.step_io import DEFAULT_PIPE_SIZE, STDERR, STDIN, STDOUT, enlarge_pipe
from batchyard.sched.model.filenames import differs_by_node_or_task, expand
from batchyard.sched.model.job import Job

_READ_SIZE = 64 << 10
_READ_RETRY_SECONDS = 0.2
_STANDARD_STREAM_MODES = (b"", b"all", b"-")
_DEFAULT_WINDOW_SIZE = (24, 80)


def stream_modes(fields: RecordFields) -> list[bytes]:
    """By descriptor. Standard error follows standard output, unless it has a mode of its own."""
    stdout = fields.get("stdout", b"")
    return [fields.get("stdin", b""), stdout, fields.get("stderr") or stdout]


def is_standard_stream(mode: bytes) -> bool:
    """Whether the mode connects all the tasks to srun's own stream."""
    return mode.lower() in _STANDARD_STREAM_MODES


def route_for(mode: bytes, ntasks: int) -> StreamRoute:
    """The nodes open files that differ by node or task, and srun any other. A number that is no task's is a file."""
    if mode.lower() == b"none":
        return StreamRoute()
    if mode.isdigit() and len(mode) < 10 and int(mode) < ntasks:
        return StreamRoute(srun=True, task=int(mode))
    if differs_by_node_or_task(mode):
        return StreamRoute(path=mode)
    return StreamRoute(srun=True)


def window_size(fd: int) -> tuple[int, int]:
    """Rows and columns."""
    try:
        return termios.tcgetwinsize(fd)
    except termios.error:
        return _DEFAULT_WINDOW_SIZE


class LocalStreams:
    """Where srun reads the tasks' input and writes their output."""

    def __init__(self, loop: EventLoop, fields: RecordFields, terminal: int | None) -> None:
        self._loop = loop
        self._modes = stream_modes(fields)
        self._terminal = terminal  # the descriptor of --pty
        self._fds = [terminal, terminal, 2] if terminal else [0, 1, 2]  # by stream
        self._enlarged_fds: set[int] = set()
        self._saved_terminal_modes: list[Any] | None = None  # while the terminal is raw

    def open(self, job: Job, step_id: int, program: Program) -> None:
        """Open the files that srun itself reads or writes, and put the terminal of --pty into raw mode."""
        output_fds: dict[bytes, int] = {}  # by path, so that two streams to one file share its offset
        routes = (program.stdin, program.stdout, program.stderr)
        for stream, mode in enumerate(self._modes):
            if routes[stream] != StreamRoute(srun=True) or is_standard_stream(mode):
                continue
            path = os.path.join(program.work_dir, expand(mode, job, step_id))
            try:
                if stream == STDIN:
                    self._fds[stream] = os.open(path, os.O_RDONLY)
                    continue
                if path not in output_fds:
                    output_fds[path] = _open_output_file(path, program.append)
                self._fds[stream] = output_fds[path]
            except OSError as error:
                raise Failure(f"Could not open {STREAMS[stream]} file {os.fsdecode(path)}: {error.strerror}") from None
        if program.stdout.task is not None and program.stderr == program.stdout:  # as with a file that both name
            self._fds[STDERR] = self._fds[STDOUT]
        self.make_terminal_raw()

    def read_once(self, on_input: Callable[[bytes], object]) -> None:
        """Call back with the next chunk of standard input when there is one, or with an empty one at its end."""
        fd = self._fds[STDIN]

        def read() -> None:
            self._loop.on_readable(fd, None)
            try:
                data = os.read(fd, _READ_SIZE)
            except OSError as error:
                if isinstance(error, BlockingIOError) or os.isatty(fd):  # a terminal fails a reader in the background
                    self._loop.after(_READ_RETRY_SECONDS, lambda: self._loop.on_readable(fd, read))
                    return
                data = b""
            on_input(data)

        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # or such a read would stop srun
        self._loop.on_readable(fd, read)

    def write(self, stream: int, data: bytes) -> None:
        """Blocks while the reader is slow, which in turn holds the tasks back."""
        fd = self._fds[STDOUT if stream == STDOUT else STDERR]
        if len(data) > DEFAULT_PIPE_SIZE and fd not in self._enlarged_fds:
            self._enlarged_fds.add(fd)
            enlarge_pipe(fd)
        unwritten = memoryview(data)
        while unwritten:
            try:
                written = os.write(fd, unwritten)
                unwritten = unwritten[written:]
            except BlockingIOError:
                select.select([], [fd], [])

    def discard_stalled_output(self) -> None:
        """Point each output whose reader takes nothing at /dev/null. That also ends a write that is blocked on it."""
        outputs = {fd for fd in (2, self._fds[STDOUT], self._fds[STDERR]) if not os.isatty(fd)}
        _, writable, _ = select.select([], outputs, [], 0)
        with open(os.devnull, "wb") as null:
            for fd in outputs.difference(writable):
                os.dup2(null.fileno(), fd)

    def restore_terminal(self) -> None:
        if self._saved_terminal_modes and self._terminal is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self._terminal, termios.TCSADRAIN, self._saved_terminal_modes)
            self._saved_terminal_modes = None

    @contextlib.contextmanager
    def cooked_terminal(self) -> Iterator[None]:
        """Lend the terminal its usual modes, in which a new line starts at the left edge."""
        was_raw = self._saved_terminal_modes is not None
        self.restore_terminal()
        yield
        if was_raw:
            self.make_terminal_raw()

    def make_terminal_raw(self) -> None:
        if self._terminal is not None:
            with contextlib.suppress(termios.error):  # the terminal has hung up
                self._saved_terminal_modes = termios.tcgetattr(self._terminal)
                tty.setraw(self._terminal, termios.TCSADRAIN)


def _open_output_file(path: bytes, append: bool) -> int:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    truncate = 0 if append else os.O_TRUNC
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | truncate, 0o666)


class RawTerminalConsole(Console):
    """The console for srun's own messages while a task may have the terminal in raw mode."""

    def __init__(self, console: Console, streams: LocalStreams) -> None:
        super().__init__(console.program, console.verbosity)
        self._streams = streams

    def say_unprefixed(self, text: str) -> None:
        with self._streams.cooked_terminal():
            super().say_unprefixed(text)
