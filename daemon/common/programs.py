"""Runs the site's programs, away from a daemon's loop."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from math import inf

from batchyard.conf.location import installed_command
from batchyard.daemon.common.process import log
from batchyard.sched.model.job import Identity

_MAX_OUTPUT_BYTES = 4 << 20
_STDERR_TAIL_BYTES = 4096
_MAX_ERROR_CHARACTERS = 300


class ProgramError(Exception):
    """A program could not be started, took too long, or failed."""

    def __init__(self, message: str, last_errors: str = "") -> None:
        super().__init__(f"{message}: {last_errors}" if last_errors else message)
        self.last_errors = last_errors  # the end of its stderr


def run(
    argv: Sequence[str],
    environment: Mapping[str, str],
    timeout: float,
    stdin_text: str = "",
    user: Identity | None = None,
) -> str:
    """Returns its output. That goes to files and not pipes, since what it leaves running may keep them open."""
    name = os.path.basename(argv[0])
    try:
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            stdin.write(os.fsencode(stdin_text))
            stdin.seek(0)
            process = subprocess.Popen(
                argv,
                env=environment,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                user=user.uid if user else None,
                group=user.gid if user else None,
                extra_groups=user.groups if user else None,
            )
            status = _wait(process, name, timeout)
            if status == 0:
                return os.pread(stdout.fileno(), _MAX_OUTPUT_BYTES, 0).decode(errors="replace")
            last_errors = _last_lines(stderr.fileno())
    except (OSError, ValueError) as error:
        raise ProgramError(f"cannot run {argv[0]}: {getattr(error, 'strerror', error)}") from None
    raise ProgramError(f"{name} exited with {status}", last_errors)


def _wait(process: subprocess.Popen[bytes], name: str, timeout: float) -> int:
    try:
        return process.wait(None if timeout == inf else timeout)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        raise ProgramError(f"{name} took more than {timeout:.0f} s") from None


def _last_lines(fd: int) -> str:
    """The last two lines of a file, as one short line."""
    offset = max(0, os.fstat(fd).st_size - _STDERR_TAIL_BYTES)
    lines = os.pread(fd, _STDERR_TAIL_BYTES, offset).decode(errors="replace").strip().splitlines()
    return "; ".join(lines[-2:])[-_MAX_ERROR_CHARACTERS:]


def run_in_background(
    argv: Sequence[str], variables: Mapping[str, str], timeout: float, files: Mapping[str, bytes] | None = None
) -> None:
    """Nobody waits for it, so a failure is only logged. Each of `files` is a variable that names a temporary file."""

    def run_and_log_failure() -> None:
        try:
            with contextlib.ExitStack() as stack:
                paths = {}
                for variable, content in (files or {}).items():
                    file = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0))
                    file.write(content)
                    paths[variable] = file.name
                run(argv, {**os.environ, **variables, **paths}, timeout)
        except (ProgramError, OSError) as error:
            log.error("%s", error)

    threading.Thread(target=run_and_log_failure, daemon=True).start()


def cluster_variables(conf: str) -> dict[str, str]:
    """The variables under which a program finds this cluster, and its commands."""
    return {
        "SLURM_CONF": conf,
        "PATH": f"{os.path.dirname(installed_command('slurmd'))}:{os.environ.get('PATH', os.defpath)}",
    }
