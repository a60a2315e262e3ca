"""The files that tasks read and write, opened as the job's user."""

import os

from batchyard.daemon.step.plan import Plan
from batchyard.daemon.step.spawn import acting_as
from batchyard.sched.model.filenames import NULL, expand
from batchyard.sched.model.step import BATCH


class Files:
    """Opens each once, so that tasks and streams that share a file do not truncate it in turn."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._outputs: dict[bytes, int] = {}
        self._inputs: list[int] = []

    def open(self, pattern: bytes, task: int, writing: bool) -> int:
        plan = self._plan
        name = expand(pattern or NULL, plan.job, plan.step.id, plan.context.node, plan.node_id, task)
        path = os.path.join(plan.work_dir, name)
        if writing and path in self._outputs:
            return self._outputs[path]
        append = plan.job.spec.append if plan.step.id == BATCH else plan.program.append
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC) if writing else os.O_RDONLY
        try:
            with acting_as(plan.user):
                fd = _open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)  # a FIFO must not hold the supervisor up
        except OSError as error:
            if not error.strerror:
                raise
            kind = "output" if writing else "input"
            raise OSError(f"cannot open the {kind} file {os.fsdecode(path)}: {error.strerror}") from None
        os.set_blocking(fd, True)
        if writing:
            self._outputs[path] = fd
        else:
            self._inputs.append(fd)
        return fd

    def close(self) -> None:
        for fd in (*self._outputs.values(), *self._inputs):
            os.close(fd)


def _open(path: bytes, flags: int) -> int:
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        if not flags & os.O_CREAT:
            raise
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, flags, 0o666)
