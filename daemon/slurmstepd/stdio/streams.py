"""Connects each task's streams to files, to a terminal or to srun.

A task writes straight to its file where it can. Output that goes to srun, or that needs labels, passes through the
supervisor. Both directions have flow control: the tasks' output is not read while srun's connection is congested, and
srun or sattach sends more input only when it has been told that the last has reached the tasks.
"""

import contextlib
import math
import os
import socket
import termios
from collections.abc import Callable
from functools import partial

from batchyard.client.transport import step_io
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.client.transport.program import SrunAddress, StreamRoute
from batchyard.client.transport.step_io import PMI, STDERR, STDIN, STDOUT
from batchyard.daemon.slurmstepd.exec import TaskFds
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.daemon.slurmstepd.stdio.attachments import SattachConnections
from batchyard.daemon.slurmstepd.stdio.connection import ClientConnection
from batchyard.daemon.slurmstepd.stdio.files import StdioFiles
from batchyard.daemon.slurmstepd.stdio.pipes import InputWriter, OutputReader, write_with_timeout

_PROMPT_TIMEOUT = 0.2  # seconds after which a lone task's prompt or progress bar is shown without its newline
_FIFO_TIMEOUT = 5  # seconds, for the reader of a FIFO that takes labelled output
_MAX_EARLY_INPUT = 100  # messages; srun sends one piece of input and then waits, so the others only resize
_TERMINAL_EOF = b"\x04"  # a terminal's end of file is a key, ^D
_OUTPUT_MODES = 1  # the index of oflag in what tcgetattr returns


class StepStdio:
    """The streams of a step's tasks on this node, and its connection to srun.

    `on_srun_message` gets those of srun's messages that are not about the streams.
    """

    def __init__(
        self,
        loop: EventLoop,
        local: LocalStep,
        on_srun_message: Callable[[step_io.FromSrun], object],
        on_srun_gone: Callback,
    ) -> None:
        self.output_failure = ""  # why output that passed through the supervisor was lost, if any was
        self.attachments = SattachConnections(loop, local, self._receive)
        self._loop = loop
        self._local = local
        self._on_srun_message = on_srun_message
        self._on_srun_gone = on_srun_gone
        self._routes = _routes_of(local)
        self._files = StdioFiles(local)
        self._failed_files: set[int] = set()
        self._stderr_file: int | None = None  # where notices go if there is no srun
        self._readers: dict[int, list[OutputReader]] = {}  # by rank
        self._writers: dict[tuple[int, int], InputWriter] = {}  # by rank and stream
        self._task_ends: list[int] = []  # descriptors that are open only until their task has been forked
        self._srun: ClientConnection | None = None
        self._unacknowledged: set[ClientConnection] = set()  # those whose last input has yet to reach the tasks
        # What was sent for tasks that wait for their container. None once they have started.
        self._early_input: list[tuple[ClientConnection, step_io.FromSrun]] | None = []

    # The connection to srun

    def connect_to_srun(self, address: SrunAddress) -> None:
        self._srun = ClientConnection(self._loop, self._local, address, self._receive, self._on_hangup)
        self._srun.on_drain = self._resume_reading

    def send_to_srun(self, message: step_io.ToSrun) -> None:
        if self._srun:
            self._srun.send(message)
        if isinstance(message, step_io.TasksEnded | step_io.SupervisorNotice):
            self.attachments.copy_report(message)

    def notify_user(self, text: str) -> None:
        """Show a line of the supervisor's own: through srun, or else in the step's error file."""
        if self._srun:
            self.send_to_srun(step_io.SupervisorNotice(text))
        elif self._stderr_file is not None:
            with contextlib.suppress(OSError):
                write_with_timeout(self._stderr_file, os.fsencode(f"slurmstepd: error: {text}\n"), timeout=0)

    def show_progress(self, text: str) -> None:
        """The same for a line that is no error."""
        line = os.fsencode(f"slurmstepd: {text}\n")
        if self._srun:
            self._srun.send(step_io.TaskOutput(self._local.tasks[0].rank, STDERR, line))
        elif self._stderr_file is not None:
            with contextlib.suppress(OSError):
                write_with_timeout(self._stderr_file, line, timeout=0)

    def flush_to_srun(self, then: Callback) -> None:
        """Call `then`, or else `on_srun_gone`, when all that was sent has reached srun."""
        if self._srun:
            self._srun.flush(then)
        else:
            then()

    def close_srun(self) -> None:
        if self._srun:
            self._srun.close()

    def _receive(self, sender: ClientConnection, message: step_io.FromSrun) -> None:
        terminal = self._writers.get((0, STDIN)) if self._local.program.terminal else None
        match message:
            case step_io.TaskInput() | step_io.ResizeTerminal() if self._early_input is not None:
                if len(self._early_input) < _MAX_EARLY_INPUT:
                    self._early_input.append((sender, message))
            case step_io.TaskInput(data=b"") if terminal and sender is not self._srun:
                pass  # the end of an sattach's input must not log the user's shell out
            case step_io.TaskInput():
                data = _TERMINAL_EOF if terminal and not message.data else message.data
                for (rank, stream), writer in self._writers.items():
                    if stream == message.stream and message.task in (None, rank):
                        writer.write(data)
                if message.stream == STDIN:
                    self._unacknowledged.add(sender)
                self._acknowledge_input()
            case step_io.ResizeTerminal():
                if terminal and terminal.is_open:
                    termios.tcsetwinsize(terminal.fd, (message.rows, message.columns))
            case _:
                self._on_srun_message(message)

    def _acknowledge_input(self) -> None:
        """Let the senders send more, once every task has taken the last input."""
        stdin_writers = (writer for (_, stream), writer in self._writers.items() if stream == STDIN)
        if self._unacknowledged and all(writer.is_idle for writer in stdin_writers):
            while self._unacknowledged:
                self._unacknowledged.pop().send(step_io.InputConsumed())

    def _send_output(self, rank: int, stream: int, data: bytes) -> None:
        self.send_to_srun(step_io.TaskOutput(rank, stream, data))
        if self._srun and self._srun.congested:
            for reader in self._all_readers():
                reader.pause()

    def _resume_reading(self) -> None:
        for reader in self._all_readers():
            reader.resume()

    def _on_hangup(self) -> None:
        self._resume_reading()
        self._on_srun_gone()

    def _all_readers(self) -> list[OutputReader]:
        return [reader for readers in self._readers.values() for reader in readers]

    # The streams of each task

    def open_error_file(self) -> None:
        """Give the notices of a step without an srun somewhere to go before it starts. Raises OSError."""
        if self._local.is_batch:
            self._open_output(0, STDERR)
        elif self._local.step.spec.asynchronous:
            self._stderr_file = self._files.open_output(self._routes[STDERR].path, self._local.tasks[0].rank)

    def on_tasks_started(self) -> None:
        early_input = self._early_input or []
        self._early_input = None
        for sender, message in early_input:
            self._receive(sender, message)

    def open_for_task(self, rank: int) -> TaskFds:
        """Raises OSError. Call `close_task_ends` once the task has been forked."""
        program = self._local.program
        self._readers.setdefault(rank, [])
        if program.terminal and rank == 0:
            stdin = stdout = stderr = self._open_terminal(program.terminal)
        else:
            # The outputs come first, so that there is somewhere to say what is wrong with the input.
            stderr = self._open_output(rank, STDERR)
            stdout = self._open_output(rank, STDOUT)
            stdin = self._open_input(rank)
        pmi = self._open_pmi(rank) if program.pmi else None
        return TaskFds(stdin, stdout, stderr, pmi)

    def open_for_pmix_server(self) -> int:
        """Its socket to srun, which is the PMI stream of the node's first rank. Call `close_task_ends` after it."""
        rank = self._local.tasks[0].rank
        self._readers.setdefault(rank, [])
        return self._open_pmi(rank)

    def open_null(self) -> TaskFds:
        """All three streams on /dev/null."""
        stdin = self._files.open_input(b"", rank=0)
        output = self._files.open_output(b"", rank=0)
        return TaskFds(stdin, output, output)

    def close_task_ends(self) -> None:
        while self._task_ends:
            os.close(self._task_ends.pop())

    def on_task_end(self, rank: int) -> None:
        for reader in self._readers.get(rank, ()):
            reader.drain()
        if writer := self._writers.get((rank, STDIN)):
            writer.close()

    def close(self) -> None:
        """Close all but the connection to srun."""
        self.close_task_ends()
        for reader in self._all_readers():
            reader.drain()
            reader.close()
        for writer in self._writers.values():
            writer.close()
        self._files.close()
        self._stderr_file = None

    def _open_input(self, rank: int) -> int:
        route = self._routes[STDIN]
        if not _leads_to_srun(route, rank):
            return self._files.open_input(route.path, rank)
        task_end, our_end = os.pipe()
        self._writers[rank, STDIN] = InputWriter(self._loop, our_end, self._acknowledge_input)
        return self._give_to_task(task_end)

    def _open_output(self, rank: int, stream: int) -> int:
        route = self._routes[stream]
        if _leads_to_srun(route, rank):
            return self._open_relay(rank, stream, partial(self._send_output, rank, stream))
        path = route.path if route.task in (None, rank) else b""
        file = self._files.open_output(path, rank)
        if stream == STDERR and path:
            self._stderr_file = file
        if path and (self._local.program.label or self._local.program.unbuffered):
            return self._open_relay(rank, stream, partial(self._write_output, file))
        return file

    def _open_relay(self, rank: int, stream: int, on_output: Callable[[bytes], object]) -> int:
        """An output that the supervisor reads, and passes to `on_output`."""
        program = self._local.program
        ntasks = self._local.layout.ntasks
        if program.unbuffered and stream == STDOUT:
            our_end, task_end = _open_raw_terminal()  # which makes the C library flush each line
        else:
            our_end, task_end = os.pipe()
        if program.unbuffered:
            line_timeout = 0.0
        elif ntasks == 1:
            line_timeout = _PROMPT_TIMEOUT
        else:
            line_timeout = math.inf
        labeller = step_io.LineLabeller(rank, ntasks) if program.label else None
        copy = partial(self.attachments.copy_output, rank, stream)
        self._readers[rank].append(OutputReader(self._loop, our_end, on_output, line_timeout, labeller, copy))
        return self._give_to_task(task_end)

    def _open_terminal(self, size: tuple[int, int]) -> int:
        """The terminal of --pty, which only the first task gets."""
        our_end, task_end = os.openpty()
        termios.tcsetwinsize(our_end, size)
        send = partial(self._send_output, 0, STDOUT)
        copy = partial(self.attachments.copy_output, 0, STDOUT)
        self._readers[0].append(OutputReader(self._loop, our_end, send, on_unlabelled=copy))
        self._writers[0, STDIN] = InputWriter(self._loop, os.dup(our_end), self._acknowledge_input)
        return self._give_to_task(task_end)

    def _open_pmi(self, rank: int) -> int:
        """The socket over which an MPI task talks to the PMI server in srun."""
        our_end, task_end = (sock.detach() for sock in socket.socketpair())
        self._readers[rank].append(OutputReader(self._loop, our_end, partial(self._send_output, rank, PMI)))
        self._writers[rank, PMI] = InputWriter(self._loop, os.dup(our_end))
        self._task_ends.append(task_end)
        return task_end

    def _give_to_task(self, fd: int) -> int:
        uid = self._local.job.owner.uid
        if os.getuid() == 0 and uid != 0:
            os.fchown(fd, uid, -1)  # or the task could not open /dev/stdout
        self._task_ends.append(fd)
        return fd

    def _write_output(self, file: int, data: bytes) -> None:
        """After a failure the rest is dropped, and the step fails at its end."""
        if file in self._failed_files:
            return
        try:
            write_with_timeout(file, data, _FIFO_TIMEOUT)
        except OSError as error:
            self._failed_files.add(file)
            self.output_failure = f"cannot write the output file: {error.strerror or error}"
            self.notify_user(self.output_failure)


def _routes_of(local: LocalStep) -> dict[int, StreamRoute]:
    """Where each of the three streams goes."""
    if not local.is_batch:
        return {STDIN: local.program.stdin, STDOUT: local.program.stdout, STDERR: local.program.stderr}
    spec = local.job.spec
    return {
        STDIN: StreamRoute(path=spec.stdin),
        STDOUT: StreamRoute(path=spec.stdout),
        STDERR: StreamRoute(path=spec.stderr or spec.stdout),
    }


def _leads_to_srun(route: StreamRoute, rank: int) -> bool:
    return route.srun and route.task in (None, rank)


def _open_raw_terminal() -> tuple[int, int]:
    """The two ends of a terminal that passes output on unchanged."""
    our_end, task_end = os.openpty()
    modes = termios.tcgetattr(task_end)
    modes[_OUTPUT_MODES] &= ~termios.OPOST
    termios.tcsetattr(task_end, termios.TCSANOW, modes)
    return our_end, task_end
