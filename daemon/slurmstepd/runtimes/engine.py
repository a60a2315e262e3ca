"""What the shim needs of a container engine, and the running of an engine's commands."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from batchyard.daemon.slurmstepd import linux, process_tree
from batchyard.sched.model import environment
from batchyard.sched.model.environment import Variables

_PID_MARK = "container-pid="
# The container's first process. Its standard input is a pipe that the shim never writes to.
FIRST_COMMAND = ("/bin/sh", "-c", f"echo {_PID_MARK}$$; read -r line")
# Engines and shells set these for their own terminal and user.
_SESSION_VARIABLES = ("HOME", "HOSTNAME", "PROMPT_COMMAND", "PS1", "PWD", "SHLVL", "TERM", "_")
_HYBRID_CGROUPS = "/sys/fs/cgroup/unified"
_LOG_FILE = "log"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class StartedContainer(NamedTuple):
    pid: int  # of its first process
    environment: Variables  # what the image or bundle sets
    work_dir: bytes  # empty leaves the choice to the pause process
    uid: int  # which the job's user has inside
    gid: int


class ContainerEngine(Protocol):
    def start(self) -> StartedContainer:
        """Start a container that runs FIRST_COMMAND, in the node's pid namespace. Raises OSError."""

    def stop(self) -> None:
        """Undo what killing the processes and removing the scratch directory will not. `start` may have failed."""


class EngineCommands:
    """Runs commands with the job's variables. One that fails raises OSError, with the last line that it wrote."""

    def __init__(self, variables: Variables, scratch: Path) -> None:
        self.environment = variables
        self.scratch = scratch
        self.before_exec: Callable[[], object] | None = None  # runs in each command's process
        self._launched: subprocess.Popen[bytes] | None = None

    def run(self, argv: Sequence[str], timeout: float | None = None) -> str:
        """Returns its output."""
        process = self._popen(argv, subprocess.DEVNULL)
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise OSError(f"{argv[0]} has not ended after {timeout} s") from None
        if process.returncode:
            raise self._failure(process)
        return os.fsdecode(output).strip()

    def launch(self, argv: Sequence[str]) -> subprocess.Popen[bytes]:
        """Start the command that passes its streams on to FIRST_COMMAND."""
        self._launched = self._popen(argv, subprocess.PIPE)
        return self._launched

    def wait_for_exit(self) -> None:
        """For a launched command that only creates the container."""
        assert self._launched
        if self._launched.wait():
            raise self._failure(self._launched)

    def wait_for_first_process(self) -> int:
        """Returns the pid of FIRST_COMMAND."""
        assert self._launched and self._launched.stdout
        for line in self._launched.stdout:
            if match := re.search(rf"{_PID_MARK}(\d+)", os.fsdecode(line)):
                pid = int(match[1])
                if pid == os.getpid() or os.getpid() not in process_tree.self_and_ancestors(pid):
                    raise OSError("it has a pid namespace of its own, or a daemon started it, so no task can enter it")
                return pid
        self._launched.wait()
        raise self._failure(self._launched)

    def _popen(self, argv: Sequence[str], stdin: int) -> subprocess.Popen[bytes]:
        with open(self.scratch / _LOG_FILE, "ab") as log:
            log.truncate(0)
            try:
                return subprocess.Popen(
                    argv,
                    env=self.environment,
                    cwd=self.scratch,
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    preexec_fn=self.before_exec,
                )
            except subprocess.SubprocessError:  # `before_exec` has failed
                raise OSError(linux.user_namespace_restriction() or "no user namespace can be made") from None

    def _failure(self, process: subprocess.Popen[bytes]) -> OSError:
        log = _COLOUR.sub("", (self.scratch / _LOG_FILE).read_text(errors="backslashreplace"))
        _, _, last_line = log.strip().rpartition("\n")
        if process.returncode < 0:
            return OSError(f"its engine was killed by signal {-process.returncode}; the job may need more memory")
        return OSError(" ".join(last_line.split()) or f"its engine ended with status {process.returncode}")


def has_hybrid_cgroups() -> bool:
    """Whether cgroup v2 is mounted beside v1. crun may then refuse to run, even where it is to make no cgroup."""
    return os.path.ismount(_HYBRID_CGROUPS)


def hide_hybrid_cgroups() -> None:
    """For a command's process, once it has a mount namespace of its own."""
    linux.mount("tmpfs", _HYBRID_CGROUPS, 0, file_system="tmpfs")


def environment_of(pid: int) -> Variables:
    """The variables that the container gave its first process."""
    variables = environment.unpack(Path(f"/proc/{pid}/environ").read_bytes())
    return {name: value for name, value in variables.items() if name not in _SESSION_VARIABLES}
