"""The pause process, which only holds the namespaces that a step's tasks enter, as in a Kubernetes pod.

It joins the container's first process, and makes a user and a mount namespace within those. In them the job's user has
the id that the job asked for, whichever the engine gave it. All the step's tasks on the node share these namespaces,
which MPI's shared memory needs.
"""

import contextlib
import os
import signal

from batchyard.daemon.slurmstepd import linux
from batchyard.daemon.slurmstepd.context import describe_error
from batchyard.daemon.slurmstepd.runtimes.engine import StartedContainer

_SUCCESS = b"\n"  # what the process answers in place of an error


def start(container: StartedContainer, job_work_dir: bytes) -> int:
    """Returns its pid. Raises OSError."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            linux.close_standard_streams()
            _enter(container, job_work_dir)
            os.write(writer, _SUCCESS)
            while True:
                signal.pause()
        except OSError as error:
            os.write(writer, describe_error(error).encode())
        finally:
            os._exit(1)
    os.close(writer)
    answer = os.read(reader, 4096)
    os.close(reader)
    if answer != _SUCCESS:
        raise OSError(answer.decode(errors="replace") or "its pause process was killed")
    return pid


def _enter(container: StartedContainer, job_work_dir: bytes) -> None:
    on_node = _file_id(job_work_dir)
    try:
        linux.join_namespaces(container.pid)
        linux.unshare_user(container.uid, container.gid)
    except OSError as error:
        raise OSError(f"it cannot be entered: {linux.user_namespace_restriction() or error.strerror}") from None
    linux.drop_capabilities()  # or the tasks could not look into this process

    if container.work_dir:
        try:
            os.chdir(container.work_dir)
        except OSError as error:
            raise OSError(f"its working directory {os.fsdecode(container.work_dir)}: {error.strerror}") from None
    elif on_node and on_node == _file_id(job_work_dir):
        with contextlib.suppress(PermissionError):
            os.chdir(job_work_dir)


def _file_id(path: bytes) -> tuple[int, int] | None:
    """Equal for the same file, through any mount."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
