"""The files that tasks read and write, opened as the job's user."""

import errno
import os

from batchyard.daemon.slurmstepd.containment.confinement import MASKS
from batchyard.daemon.slurmstepd.exec import acting_as
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.sched.model.filenames import DEV_NULL, expand
from batchyard.sched.model.step import BATCH


def denied_devices(plan: LocalStep) -> list[str]:
    """Under ConstrainDevices, the files of those that the step does not hold."""
    files = {path for device in plan.context.devices for path in device.files} if plan.context.confinement else set()
    return sorted(filter(os.path.exists, files.difference(*(device.files for device in plan.devices))))


class StdioFiles:
    """Opens each once, so that tasks and streams that share a file do not truncate it in turn."""

    def __init__(self, plan: LocalStep) -> None:
        self._plan = plan
        self._outputs: dict[bytes, int] = {}
        self._inputs: list[int] = []

    def open(self, pattern: bytes, task: int, writing: bool) -> int:
        plan = self._plan
        name = expand(pattern or DEV_NULL, plan.job, plan.step.id, plan.context.node, plan.node_id, task)
        path = os.path.join(plan.work_dir, name)
        if writing and path in self._outputs:
            return self._outputs[path]
        append = plan.job.spec.append if plan.step.id == BATCH else plan.program.append
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if append else os.O_TRUNC) if writing else os.O_RDONLY
        try:
            with acting_as(plan.user):
                # A FIFO must not hold the supervisor up.
                fd = _open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, plan.work_dir)
            self._check_device(fd)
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

    def _check_device(self, fd: int) -> None:
        """The supervisor is outside the step's cgroup, which does not filter a descriptor that is already open."""
        if self._plan.user and self._plan.context.confinement not in ("", MASKS):
            device = os.fstat(fd).st_rdev
            if device and any(os.stat(path).st_rdev == device for path in denied_devices(self._plan)):
                os.close(fd)
                raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))


def _open(path: bytes, flags: int, work_dir: bytes) -> int:
    """Makes an output's missing directories, but never the working directory: the job expects its files there."""
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        if not flags & os.O_CREAT:
            raise
    if path.startswith(os.path.join(work_dir, b"")) and not os.path.isdir(work_dir):
        raise FileNotFoundError(errno.ENOENT, f"the working directory {os.fsdecode(work_dir)} does not exist")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return os.open(path, flags, 0o666)
