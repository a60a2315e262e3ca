"""srun's own side of a step's streams: its standard streams, the files that it opens, and its terminal."""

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
from batchyard.client.submit.parsers import RecordFields
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import Program, StreamRoute
from batchyard.client.transport.step_io import DEFAULT_PIPE_SIZE, STDERR, STDIN, STDOUT, enlarge_pipe
from batchyard.sched.model.filenames import differs_by_node_or_task, expand
from batchyard.sched.model.job import Job

STREAMS = ("stdin", "stdout", "stderr")
_CHUNK = 64 << 10
_BACKGROUND_PAUSE = 0.2


def modes(fields: RecordFields) -> list[bytes]:
    """Standard error follows standard output, unless it is told otherwise."""
    stdout = fields.get("stdout", b"")
    return [fields.get("stdin", b""), stdout, fields.get("stderr") or stdout]


def route(mode: bytes, ntasks: int) -> StreamRoute:
    """A number that is no task's is the name of a file."""
    if mode.lower() == b"none":
        return StreamRoute()
    if mode.isdigit() and len(mode) < 10 and int(mode) < ntasks:
        return StreamRoute(srun=True, task=int(mode))
    return StreamRoute(path=mode) if differs_by_node_or_task(mode) else StreamRoute(srun=True)


class LocalStreams:
    def __init__(self, loop: EventLoop, fields: RecordFields, terminal: int | None) -> None:
        self._loop, self._fields, self._terminal = loop, fields, terminal
        self._fds = [terminal, terminal, 2] if terminal else [0, 1, 2]
        self._widened: set[int] = set()
        self._saved_modes: list[Any] | None = None

    def open(self, job: Job, step: int, program: Program) -> None:
        opened: dict[bytes, int] = {}
        routes = program.stdin, program.stdout, program.stderr
        for number, mode in enumerate(modes(self._fields)):
            if routes[number] != StreamRoute(srun=True) or mode.lower() in (b"", b"all", b"-"):
                continue
            path = os.path.join(program.work_dir, expand(mode, job, step))
            try:
                if number == STDIN:
                    self._fds[number] = os.open(path, os.O_RDONLY)
                    continue
                if path not in opened:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    truncate = 0 if program.append else os.O_TRUNC
                    opened[path] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | truncate, 0o666)
                self._fds[number] = opened[path]
            except OSError as error:
                raise Failure(f"Could not open {STREAMS[number]} file {os.fsdecode(path)}: {error.strerror}") from None
        self._make_raw()

    def close(self) -> None:
        if self._saved_modes and self._terminal is not None:
            with contextlib.suppress(termios.error):
                termios.tcsetattr(self._terminal, termios.TCSADRAIN, self._saved_modes)
            self._saved_modes = None

    @contextlib.contextmanager
    def cooked(self) -> Iterator[None]:
        """Lends the terminal its usual modes, in which a new line starts at the left edge."""
        was_raw = self._saved_modes is not None
        self.close()
        yield
        if was_raw:
            self._make_raw()

    def read_once(self, deliver: Callable[[bytes], object]) -> None:
        """Delivers the next piece of standard input when there is one; an empty piece at its end."""
        fd = self._fds[STDIN]

        def read() -> None:
            self._loop.on_readable(fd, None)
            try:
                data = os.read(fd, _CHUNK)
            except OSError as error:
                if isinstance(error, BlockingIOError) or os.isatty(fd):  # in the background: try again later
                    self._loop.after(_BACKGROUND_PAUSE, lambda: self._loop.on_readable(fd, read))
                    return
                data = b""
            deliver(data)

        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        self._loop.on_readable(fd, read)

    def write(self, number: int, data: bytes) -> None:
        """Blocks while the reader is slow, which in turn holds the tasks back."""
        fd, rest = self._fds[STDOUT if number == STDOUT else STDERR], memoryview(data)
        if len(data) > DEFAULT_PIPE_SIZE and fd not in self._widened:
            self._widened.add(fd)
            enlarge_pipe(fd)
        while rest:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])

    def drop_stalled_output(self) -> None:
        """From now on, which also ends the write that is waiting."""
        outputs = {fd for fd in (2, *self._fds[STDOUT:]) if not os.isatty(fd)}
        with open(os.devnull, "wb") as null:
            for fd in outputs.difference(select.select([], outputs, [], 0)[1]):
                os.dup2(null.fileno(), fd)

    def _make_raw(self) -> None:
        if self._terminal is not None:
            with contextlib.suppress(termios.error):  # it has hung up
                self._saved_modes = termios.tcgetattr(self._terminal)
                tty.setraw(self._terminal, termios.TCSADRAIN)


class StepConsole(Console):
    """For srun's own messages, while a task may have the terminal."""

    def __init__(self, console: Console, streams: LocalStreams) -> None:
        super().__init__(console.program, console.verbosity)
        self._streams = streams

    def bare(self, text: str) -> None:
        with self._streams.cooked():
            super().say_unprefixed(text)


def window_size(fd: int) -> tuple[int, int]:
    try:
        return termios.tcgetwinsize(fd)
    except termios.error:
        return 24, 80
