"""The messages between an srun or an sattach and each supervisor of its step."""

import contextlib
import fcntl
from signal import NSIG
from typing import Annotated

from msgspec import Meta

from batchyard.conf.records import Record
from batchyard.sched.model.job import Exit

STDIN, STDOUT, STDERR, PMI = range(4)
DEFAULT_PIPE_SIZE = 64 << 10
LARGE_PIPE_SIZE = 1 << 20
_TerminalSize = Annotated[int, Meta(ge=0, lt=1 << 16)]


def srun_address(number: int) -> str:
    return f"\0batchyard/srun/{number}"


def enlarge_pipe(pipe: int) -> None:
    """Only for a busy pipe. A user's pipes share a small allowance, so the others stay as they are."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, LARGE_PIPE_SIZE)


class LineLabeller:
    """Puts a task's rank before each line of one of its streams, for --label."""

    def __init__(self, rank: int, ntasks: int) -> None:
        width = len(str(ntasks - 1))
        self._label = f"{rank:{width}}: ".encode()
        self.is_at_line_start = True

    def label(self, data: bytes) -> bytes:
        """A newline at the very end gets no label yet, since no more output may come."""
        labelled = data[:-1].replace(b"\n", b"\n" + self._label) + data[-1:]
        if self.is_at_line_start:
            labelled = self._label + labelled
        self.is_at_line_start = data.endswith(b"\n")
        return labelled


class StepIoMessage(Record, frozen=True, tag=True, array_like=True):
    pass


class SupervisorHello(StepIoMessage, frozen=True, tag="Hello"):
    """A supervisor's first message. The token proves that it belongs to this step."""

    token: bytes
    node_id: int


class TaskOutput(StepIoMessage, frozen=True, tag="Output"):
    task: int
    stream: int
    data: bytes


class InputConsumed(StepIoMessage, frozen=True, tag="Consumed"):
    """The last standard input has reached the tasks, so more may come."""


class TasksEnded(StepIoMessage, frozen=True, tag="TasksEnded"):
    tasks: tuple[int, ...]
    exit: Exit


class SupervisorNotice(StepIoMessage, frozen=True, tag="Remark"):
    """A line from the supervisor itself."""

    text: str


class StartTasks(StepIoMessage, frozen=True, tag="Go"):
    """srun is ready for the tasks' output."""


class TaskInput(StepIoMessage, frozen=True, tag="Input"):
    data: bytes  # empty at the end
    stream: int = STDIN
    task: int | None = None  # None: all that read it


class SignalTasks(StepIoMessage, frozen=True, tag="Deliver"):
    signal: Annotated[int, Meta(ge=0, lt=NSIG)]


class ResizeTerminal(StepIoMessage, frozen=True, tag="Resize"):
    rows: _TerminalSize
    columns: _TerminalSize


class TerminateTasks(StepIoMessage, frozen=True, tag="Terminate"):
    """SIGTERM, and SIGKILL after KillWait."""

    task_failed: bool = False  # that is the reason, which the step's first node announces


ToSrun = SupervisorHello | TaskOutput | InputConsumed | TasksEnded | SupervisorNotice
FromSrun = StartTasks | TaskInput | SignalTasks | ResizeTerminal | TerminateTasks
