"""Connects each task's streams to its files, to a terminal or to srun."""

import contextlib
import math
import os
import socket
import termios
from collections.abc import Callable

from batchyard.client.transport import step_io
from batchyard.client.transport.channel import Channel, connect, host_id, peer_credentials
from batchyard.client.transport.codec import decoder
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.client.transport.program import SrunAddress
from batchyard.client.transport.step_io import PMI, STDERR, STDIN, STDOUT
from batchyard.daemon.slurmstepd.local_step import LocalStep, Task
from batchyard.daemon.slurmstepd.stdio.files import StdioFiles
from batchyard.daemon.slurmstepd.stdio.pipes import InputWriter, OutputReader, write_file

_decode = decoder(step_io.FromSrun)
_PROMPT_DELAY = 0.2
_READER_PATIENCE = 5  # seconds, for the reader of a FIFO that takes labelled output


def _reach(srun: SrunAddress, uid: int, remote: bool) -> socket.socket:
    if remote and srun.tunnel:
        from batchyard.client.transport import tunnel  # brings in ZeroMQ, which no step on one host needs

        return tunnel.connect_to_tunnel(srun.tunnel)
    try:
        sock = connect(step_io.srun_address(srun.number))
        if peer_credentials(sock)[1] == uid:
            return sock
        sock.close()
    except ConnectionRefusedError:
        pass
    raise OSError("its srun has gone")


class StepStdio:
    def __init__(
        self, loop: EventLoop, plan: LocalStep, on_order: Callable[[step_io.FromSrun], object], on_hangup: Callback
    ) -> None:
        self._loop, self._plan, self._on_order, self._on_hangup = loop, plan, on_order, on_hangup
        self._files = StdioFiles(plan)
        self._readers: dict[int, list[OutputReader]] = {}
        self._writers: dict[tuple[int, int], InputWriter] = {}  # by task and stream
        self._child_ends: list[int] = []
        self._failed_files: set[int] = set()
        self._owes_credit = False
        self._stderr = -1  # of a batch script
        self.srun: Channel | None = None
        self.tunnelled = False
        self.lost_output = ""  # why, if some that went through the supervisor could not be written

    def call_srun(self, srun: SrunAddress) -> None:
        self.tunnelled = srun.host_id != host_id()
        sock = _reach(srun, self._plan.job.owner.uid, self.tunnelled)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, step_io.LARGE_PIPE_SIZE)
        self.srun = Channel(self._loop, sock, _decode, self._receive, self._hung_up)
        self.srun.on_drain = lambda: self._read_tasks(True)
        self.srun.send(step_io.SupervisorHello(srun.token, self._plan.node_id))

    def wire(self, task: Task) -> list[int]:
        """The task's descriptors. Call `started` once it has them."""
        program, rank = self._plan.program, task.rank
        self._readers[rank] = []
        if program.terminal and rank == 0:
            fds = [self._terminal(program.terminal)] * 3
        else:
            # The outputs come first, so that there is somewhere to say what is wrong with the input.
            stderr, stdout = self._output(rank, STDERR), self._output(rank, STDOUT)
            fds = [self._input(rank), stdout, stderr]
        if program.pmi:
            ours, theirs = (end.detach() for end in socket.socketpair())
            self._readers[rank].append(OutputReader(self._loop, ours, lambda data: self._send(rank, PMI, data)))
            self._writers[rank, PMI] = InputWriter(self._loop, os.dup(ours))
            self._child_ends.append(theirs)
            fds.append(theirs)
            task.environment["PMI_FD"] = str(theirs)
        return fds

    def started(self) -> None:
        while self._child_ends:
            os.close(self._child_ends.pop())

    def null(self) -> list[int]:
        return [self._files.open(b"", 0, False), *[self._files.open(b"", 0, True)] * 2]

    def task_ended(self, rank: int) -> None:
        for reader in self._readers.get(rank, ()):
            reader.drain()
        if writer := self._writers.get((rank, STDIN)):
            writer.close()

    def tell_srun(self, message: step_io.ToSrun) -> None:
        if self.srun:
            self.srun.send(message)

    def remark(self, text: str) -> None:
        if self.srun:
            self.srun.send(step_io.SupervisorNotice(text))
        elif self._stderr >= 0:
            with contextlib.suppress(OSError):
                write_file(self._stderr, os.fsencode(f"slurmstepd: error: {text}\n"), patience=0)

    def close(self) -> None:
        self.started()
        for reader in (reader for readers in self._readers.values() for reader in readers):
            reader.drain()
            reader.close()
        for writer in self._writers.values():
            writer.close()
        self._files.close()
        self._stderr = -1

    def _input(self, rank: int) -> int:
        route = self._plan.routes[STDIN]
        if not route.srun or route.task not in (None, rank):
            return self._files.open(route.path, rank, writing=False)
        theirs, ours = os.pipe()
        self._writers[rank, STDIN] = InputWriter(self._loop, ours, self._give_credit)
        return self._for_task(theirs)

    def _output(self, rank: int, number: int) -> int:
        plan, route = self._plan, self._plan.routes[number]
        program, to_srun = plan.program, route.srun and route.task in (None, rank)
        file = -1 if to_srun else self._files.open(route.path, rank, writing=True)
        if number == STDERR:
            self._stderr = file
        if not to_srun and not (program.label and route.path):
            return file
        if program.unbuffered and number == STDOUT:
            ours, theirs = os.openpty()  # which makes the C library flush each line
            modes = termios.tcgetattr(theirs)
            modes[1] &= ~termios.OPOST
            termios.tcsetattr(theirs, termios.TCSANOW, modes)
        else:
            ours, theirs = os.pipe()
        emit: Callable[[bytes], None] = (
            (lambda data: self._send(rank, number, data)) if to_srun else (lambda data: self._write(file, data))
        )
        # A lone task's prompt or progress bar is shown without its newline.
        patience = 0 if program.unbuffered else _PROMPT_DELAY if plan.step.ntasks == 1 else math.inf
        label = f"{rank:{len(str(plan.step.ntasks - 1))}}: ".encode() if program.label else b""
        self._readers[rank].append(OutputReader(self._loop, ours, emit, patience, label))
        return self._for_task(theirs)

    def _terminal(self, size: tuple[int, int]) -> int:
        ours, theirs = os.openpty()
        termios.tcsetwinsize(ours, size)
        self._readers[0].append(OutputReader(self._loop, ours, lambda data: self._send(0, STDOUT, data)))
        self._writers[0, STDIN] = InputWriter(self._loop, os.dup(ours), self._give_credit)
        return self._for_task(theirs)

    def _for_task(self, fd: int) -> int:
        if (uid := self._plan.job.owner.uid) and not os.getuid():
            os.fchown(fd, uid, -1)  # or it could not open /dev/stdout
        self._child_ends.append(fd)
        return fd

    def _write(self, file: int, data: bytes) -> None:
        """After a failure the rest is dropped, and the step fails at its end."""
        if file in self._failed_files:
            return
        try:
            write_file(file, data, _READER_PATIENCE)
        except OSError as error:
            self._failed_files.add(file)
            self.lost_output = f"cannot write the output file: {error.strerror or error}"
            self.remark(self.lost_output)

    def _send(self, rank: int, number: int, data: bytes) -> None:
        self.tell_srun(step_io.TaskOutput(rank, number, data))
        if self.srun and self.srun.congested:
            self._read_tasks(False)

    def _read_tasks(self, wanted: bool) -> None:
        for readers in self._readers.values():
            for reader in readers:
                reader.read(wanted)

    def _receive(self, message: step_io.FromSrun) -> None:
        terminal = self._writers.get((0, STDIN)) if self._plan.program.terminal else None
        if isinstance(message, step_io.TaskInput):
            data = message.data or (b"\x04" if terminal else b"")  # a terminal's end of file is a key
            for (rank, number), writer in self._writers.items():
                if number == message.stream and message.task in (None, rank):
                    writer.write(data)
            self._owes_credit |= message.stream == STDIN
            self._give_credit()
        elif isinstance(message, step_io.ResizeTerminal):
            if terminal and terminal.fd >= 0:
                termios.tcsetwinsize(terminal.fd, (message.rows, message.columns))
        else:
            self._on_order(message)

    def _give_credit(self) -> None:
        if self._owes_credit and all(writer.idle for (_, number), writer in self._writers.items() if number == STDIN):
            self._owes_credit = False
            self.tell_srun(step_io.InputConsumed())

    def _hung_up(self) -> None:
        self._read_tasks(True)
        self._on_hangup()
