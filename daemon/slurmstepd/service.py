"""A program of ours that runs beside a step's tasks, as the job's user: a container's shim, or a PMIx server.

Its standard input is a file with its request. Its other two streams are one pipe, which it closes after its last line:
its answer as JSON once it is ready, or else the reason for its failure. Nothing here blocks.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from batchyard.client.transport.codec import encode
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.slurmstepd.exec import ExecSpec, TaskFds, spawn
from batchyard.daemon.slurmstepd.local_step import LocalStep, Task
from batchyard.sched.model.environment import Variables

AnswerT = TypeVar("AnswerT")

_INTERPRETER_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")  # this Python may need them
_MAX_ANSWER = 8 << 20  # bytes
_READ_SIZE = 64 << 10
_MAX_REASON = 1000  # characters


class StepService(Generic[AnswerT]):
    def __init__(self, loop: EventLoop, local: LocalStep, answer_type: type[AnswerT]) -> None:
        self._loop = loop
        self._local = local
        self._answer_type = answer_type
        self._answer_fd: int | None = None  # the pipe from the program, until it has answered
        self._answer = b""

    def spawn(
        self,
        module: str,
        request: object,
        confine: Callable[[ExecSpec], ExecSpec],
        variables: Variables | None = None,
        pmi_fd: int | None = None,
    ) -> int:
        """Run the module, and return its pid. Raises OSError."""
        of_interpreter = {name: os.environ[name] for name in _INTERPRETER_VARIABLES if name in os.environ}
        argv = [os.fsencode(word) for word in (sys.executable, "-P", "-m", module)]
        task = Task(0, argv, of_interpreter | (variables or {}))
        with contextlib.ExitStack() as stack:
            request_file = stack.enter_context(open(os.memfd_create("request"), "w+b"))
            request_file.write(encode(request))
            request_file.seek(0)
            self._answer_fd, writer = os.pipe()
            stack.callback(os.close, writer)
            fds = TaskFds(request_file.fileno(), writer, writer, pmi_fd)
            return spawn(confine(self._local.service_spec(task, fds)))

    def await_answer(self, on_answer: Callable[[AnswerT], object], on_failure: Callable[[str], object]) -> None:
        assert self._answer_fd is not None
        self._loop.on_readable(self._answer_fd, lambda: self._read_answer(on_answer, on_failure))

    def close(self) -> None:
        """Wait for no answer any more."""
        if self._answer_fd is not None:
            self._loop.on_readable(self._answer_fd, None)
            os.close(self._answer_fd)
            self._answer_fd = None

    def _read_answer(self, on_answer: Callable[[AnswerT], object], on_failure: Callable[[str], object]) -> None:
        assert self._answer_fd is not None
        if data := os.read(self._answer_fd, _READ_SIZE):
            self._answer = (self._answer + data)[-_MAX_ANSWER:]
            return
        self.close()
        _, _, last_line = self._answer.strip().rpartition(b"\n")
        try:
            answer = msgspec.json.decode(last_line, type=self._answer_type)
        except ValueError:
            on_failure(last_line.decode(errors="backslashreplace")[:_MAX_REASON] or "its process was killed")
            return
        on_answer(answer)
