"""The files that tasks read and write, opened as the job's user."""

import contextlib
import errno
import os
import time

from batchyard.daemon.slurmstepd.containment.devices import MASKS
from batchyard.daemon.slurmstepd.exec import acting_as
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.sched.model.filenames import (
    DEV_NULL,
    appends_output,
    differs_by_node_or_task,
    expand,
    follows_earlier_output,
    run_header,
)


class StdioFiles:
    """Opens each output once, so that the tasks and streams that share it do not truncate it in turn.

    A file is named by a pattern such as slurm-%j.out, and the empty pattern is /dev/null.
    """

    def __init__(self, local: LocalStep) -> None:
        self._local = local
        self._outputs: dict[bytes, int] = {}  # by path
        self._inputs: list[int] = []

    def open_input(self, pattern: bytes, rank: int) -> int:
        fd = self._open(self._path(pattern, rank), os.O_RDONLY, "input")
        self._inputs.append(fd)
        return fd

    def open_output(self, pattern: bytes, rank: int) -> int:
        local = self._local
        path = self._path(pattern, rank)
        if path not in self._outputs:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            if not self._appends(pattern):
                flags |= os.O_TRUNC
            self._outputs[path] = self._open(path, flags, "output")
            if local.is_batch and follows_earlier_output(local.job):
                self._mark_new_run(self._outputs[path])
        return self._outputs[path]

    def close(self) -> None:
        for fd in (*self._outputs.values(), *self._inputs):
            os.close(fd)

    def _appends(self, pattern: bytes) -> bool:
        """No node truncates a file that others write too. The srun of such a step has emptied it."""
        local = self._local
        if local.is_batch:
            return appends_output(local.job)
        return local.program.append or (len(local.step.placement) > 1 and not differs_by_node_or_task(pattern))

    def _mark_new_run(self, fd: int) -> None:
        """The blank line ends a last line that the earlier run left open, as a progress bar does."""
        if os.fstat(fd).st_size:
            header = run_header(self._local.job, self._local.context.node, time.strftime("%Y-%m-%dT%H:%M:%S"))
            with contextlib.suppress(OSError):  # a full disk is for the job's own writes to find
                os.write(fd, b"\n" + header)

    def _path(self, pattern: bytes, rank: int) -> bytes:
        local = self._local
        name = expand(pattern or DEV_NULL, local.job, local.step.id, local.context.node, local.node_id, rank)
        return os.path.join(local.work_dir, name)

    def _open(self, path: bytes, flags: int, purpose: str) -> int:
        flags |= os.O_NONBLOCK | os.O_NOCTTY  # the opening of a FIFO must not hold the supervisor up
        try:
            with acting_as(self._local.user):
                fd = _open_making_directories(path, flags, self._local.work_dir)
            if self._is_denied_device(fd):
                os.close(fd)
                raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        except OSError as error:
            if not error.strerror:  # it is not about the file
                raise
            raise OSError(f"cannot open the {purpose} file {os.fsdecode(path)}: {error.strerror}") from None
        os.set_blocking(fd, True)
        return fd

    def _is_denied_device(self, fd: int) -> bool:
        """The supervisor is outside the step's cgroup, which does not filter a descriptor that is already open."""
        local = self._local
        if local.is_hook or local.context.device_confinement in ("", MASKS):
            return False
        device = os.fstat(fd).st_rdev
        return device != 0 and any(os.stat(path).st_rdev == device for path in local.denied_device_files())


def _open_making_directories(path: bytes, flags: int, work_dir: bytes) -> int:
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
