"""Finds the processes of a cluster on this machine, and ends them.

The process table is the authority. A conf may be broken or gone, and a pid file may be missing or name a stranger, so
a process is known by its own command line, environment and open files.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from batchyard.cli.batchyard.cluster_directory import DAEMONS, ClusterDirectory
from batchyard.client import process_table
from batchyard.client.errors import Failure

PATIENCE = 30  # seconds


@dataclass(frozen=True)
class DaemonProcess:
    process: psutil.Process
    program: str
    conf: str  # a real path; empty if it was started on the default one
    node: str  # what -N names, if anything


def _command_lines() -> Iterator[tuple[psutil.Process, list[str]]]:
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            yield process, process.cmdline()


def _environment(process: psutil.Process) -> dict[str, str]:
    """Empty for another user's process."""
    with contextlib.suppress(psutil.Error):
        return process.environ()
    return {}


def _option(arguments: list[str], flag: str) -> str:
    """The value of a short option, whether it is attached or follows."""
    for position, word in enumerate(arguments):
        if word.startswith(flag):
            return word.removeprefix(flag) or "".join(arguments[position + 1 : position + 2])
    return ""


def _runs_python(words: list[str]) -> bool:
    return bool(words) and "python" in os.path.basename(words[0])


def daemons() -> Iterator[DaemonProcess]:
    """Those of every cluster."""
    for process, words in _command_lines():
        if not _runs_python(words):
            continue
        script = next((word for word in words[1:] if not word.startswith("-")), "")
        if (program := os.path.basename(script)) not in DAEMONS:
            continue
        arguments = words[words.index(script) + 1 :]
        if "-C" in arguments or "-G" in arguments:  # these only print
            continue
        variables = _environment(process)
        conf = _option(arguments, "-f") or variables.get("SLURM_CONF") or variables.get("BATCHYARD_CONF") or ""
        if conf:  # a daemon leaves the folder that it was started in
            conf = os.path.realpath(os.path.join("/", variables.get("PWD", ""), conf))
        yield DaemonProcess(process, program, conf, _option(arguments, "-N"))


class ClusterProcesses:
    """Each method looks at the machine afresh."""

    def __init__(self, folder: ClusterDirectory, spools: Iterable[str] = ()) -> None:
        """`spools` are those that the conf names, if it can be read."""
        self._own_folders = [folder.path / "state", folder.path / "spool"]
        self._spools = set(spools)
        self.confs = {os.path.realpath(folder.conf)}
        # A folder may have been renamed under its daemons. They still hold their locks in it.
        self.confs |= {daemon.conf for daemon in self.daemons() if daemon.conf}

    def daemons(self) -> list[DaemonProcess]:
        return [daemon for daemon in daemons() if daemon.conf in self.confs or self._holds_lock(daemon.process)]

    def supervisors(self) -> list[psutil.Process]:
        """With the slurmstepd that forked them."""
        found = []
        for process, spool in process_table.supervisors():
            conf = _environment(process).get("BATCHYARD_CONF")
            # The conf's word is the last resort, since that of a copied folder names the original's spool.
            if conf in self.confs or self._is_own(spool) or (conf is None and spool in self._spools):
                found.append(process)
        return found

    def accelerators(self) -> list[psutil.Process]:
        return [process for process, conf in process_table.fork_servers() if conf in self.confs]

    def tasks(self) -> list[psutil.Process]:
        """The processes of the steps that are in a spool, whether or not their supervisors live."""
        found = []
        for process, _ in _command_lines():
            variables = _environment(process)
            if variables.get("BATCHYARD_CONF") in self.confs and os.path.isdir(variables.get("BATCHYARD_STEP", "")):
                found.append(process)
        return found

    def _is_own(self, path: str) -> bool:
        return any(Path(path).is_relative_to(folder) for folder in self._own_folders)

    def _holds_lock(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error, OSError):
            return any(file.path.endswith(".lock") and self._is_own(file.path) for file in process.open_files())
        return False


def end(processes: list[psutil.Process]) -> None:
    """SIGTERM, and SIGKILL for those that outlast it."""
    for send in (psutil.Process.terminate, psutil.Process.kill):
        forbidden = []
        for process in filter(_alive, processes):
            try:
                process.resume()
                send(process)
            except psutil.NoSuchProcess:
                pass
            except psutil.AccessDenied:
                forbidden.append(process)
        if forbidden:
            raise Failure(
                f"these processes of the cluster are another user's, so you cannot end them: {_ids(forbidden)}"
            )
        if wait_until(lambda: not any(map(_alive, processes))):
            return
    raise Failure(f"these processes will not end: {_ids(filter(_alive, processes))}")


def _alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _ids(processes: Iterable[psutil.Process]) -> str:
    return " ".join(str(process.pid) for process in processes)


def wait_until(condition: Callable[[], bool], patience: float = PATIENCE, pause: float = 0.01) -> bool:
    give_up = time.monotonic() + patience
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(pause)
    return True
