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

_LONGEST_OUTPUT, _LONGEST_COMPLAINT = 1 << 22, 300


class ProgramError(Exception):
    pass


def run(words: Sequence[str], environment: Mapping[str, str], timeout: float, text: str = "") -> str:
    """Its output. That goes to files and not pipes, since what it leaves running may keep them open."""
    name = os.path.basename(words[0])
    try:
        with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
            source.write(os.fsencode(text))
            source.seek(0)
            process = subprocess.Popen(
                words, env=environment, stdin=source, stdout=out, stderr=err, start_new_session=True
            )
            try:
                status = process.wait(None if timeout == inf else timeout)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                raise ProgramError(f"{name} took more than {timeout:.0f} s") from None
            if not status:
                return os.pread(out.fileno(), _LONGEST_OUTPUT, 0).decode(errors="replace")
            end = os.pread(err.fileno(), 4096, max(0, os.fstat(err.fileno()).st_size - 4096)).decode(errors="replace")
    except (OSError, ValueError) as error:
        raise ProgramError(f"cannot run {words[0]}: {getattr(error, 'strerror', error)}") from None
    complaint = "; ".join(end.strip().splitlines()[-2:])[-_LONGEST_COMPLAINT:]
    raise ProgramError(f"{name} exited with {status}" + f": {complaint}" * bool(complaint))


def run_in_background(
    words: Sequence[str], variables: Mapping[str, str], timeout: float, files: Mapping[str, bytes] | None = None
) -> None:
    """Nobody waits for it, so a failure is only logged. Each of `files` is a variable that names a temporary file."""

    def watch() -> None:
        try:
            with contextlib.ExitStack() as stack:
                paths = {}
                for variable, content in (files or {}).items():
                    file = stack.enter_context(tempfile.NamedTemporaryFile(buffering=0))
                    file.write(content)
                    paths[variable] = file.name
                run(words, {**os.environ, **variables, **paths}, timeout)
        except (ProgramError, OSError) as error:
            log.error("%s", error)

    threading.Thread(target=watch, daemon=True).start()


def cluster_variables(conf: str) -> dict[str, str]:
    """The variables under which a program finds this cluster, and its commands."""
    return {
        "SLURM_CONF": conf,
        "PATH": f"{os.path.dirname(installed_command('slurmd'))}:{os.environ.get('PATH', os.defpath)}",
    }
