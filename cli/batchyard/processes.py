"""Finds the processes of a cluster on this machine, and ends them.

The process table is the authority. A conf may be broken or gone, and a pid file may be missing or name a stranger, so
a process is known by its own command line, environment and open files.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from batchyard.cli.batchyard.cluster_directory import DAEMONS, ClusterDirectory
from batchyard.client import process_table
from batchyard.client.errors import Failure
from batchyard.client.transport.store_reader import READER_MODULE

WAIT_TIMEOUT = 30  # seconds


class DaemonProcess(NamedTuple):
    process: psutil.Process
    program: str  # slurmctld, slurmd or sackd
    conf: str  # a real path; empty if it was started on the default one
    node: str  # what -N names, if anything


def all_daemons() -> Iterator[DaemonProcess]:
    """The daemons of every cluster on this machine."""
    for process, words in process_table.python_processes():
        script = next((word for word in words if not word.startswith("-")), "")
        program = os.path.basename(script)
        if program not in DAEMONS:
            continue
        arguments = words[words.index(script) + 1 :]
        if "-C" in arguments or "-G" in arguments:  # these only print
            continue
        variables = _environment(process)
        conf = _option_value(arguments, "-f") or variables.get("SLURM_CONF") or variables.get("BATCHYARD_CONF") or ""
        if conf:  # a daemon leaves the directory that it was started in, but its PWD still names that
            conf = os.path.realpath(os.path.join("/", variables.get("PWD", ""), conf))
        yield DaemonProcess(process, program, conf, _option_value(arguments, "-N"))


class ClusterProcesses:
    """The processes of the cluster in one directory. Each method looks at the machine afresh."""

    def __init__(self, directory: ClusterDirectory, spools: Iterable[str] = ()) -> None:
        """`spools` are those that the conf names, if it can be read."""
        self._state_directories = [directory.path / "state", directory.path / "spool"]
        self._spools = set(spools)
        self._confs = {os.path.realpath(directory.conf)}
        # A directory may have been renamed under its daemons. They still hold their locks in it.
        self._confs |= {daemon.conf for daemon in self.daemons() if daemon.conf}

    def daemons(self) -> list[DaemonProcess]:
        return [daemon for daemon in all_daemons() if daemon.conf in self._confs or self._holds_lock(daemon.process)]

    def supervisors(self) -> list[psutil.Process]:
        """The supervisors, and the slurmstepd that forked them."""
        found = []
        for process, spool in process_table.supervisors():
            conf = _environment(process).get("BATCHYARD_CONF")
            # The spools of the conf are the last resort, since the conf of a copied directory names the original's.
            if conf in self._confs or self._is_inside(spool) or (conf is None and spool in self._spools):
                found.append(process)
        return found

    def fork_servers(self) -> list[psutil.Process]:
        return [process for process, conf in process_table.fork_servers() if conf in self._confs]

    def store_readers(self) -> list[psutil.Process]:
        return [
            process
            for process, arguments in process_table.python_processes()
            if READER_MODULE in arguments and arguments[-1] in self._confs
        ]

    def tasks(self) -> list[psutil.Process]:
        """The processes of the steps that are in a spool, whether or not their supervisors live."""
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                variables = process.environ()
                if variables.get("BATCHYARD_CONF") in self._confs and os.path.isdir(
                    variables.get("BATCHYARD_STEP", "")
                ):
                    found.append(process)
        return found

    def _is_inside(self, path: str) -> bool:
        return any(Path(path).is_relative_to(directory) for directory in self._state_directories)

    def _holds_lock(self, process: psutil.Process) -> bool:
        try:
            return any(file.path.endswith(".lock") and self._is_inside(file.path) for file in process.open_files())
        except (psutil.Error, OSError):
            return False


def _environment(process: psutil.Process) -> dict[str, str]:
    """Empty for another user's process."""
    try:
        return process.environ()
    except psutil.Error:
        return {}


def _option_value(arguments: list[str], flag: str) -> str:
    """The value of a short option, whether it is attached or follows; empty if there is none."""
    words = iter(arguments)
    for word in words:
        if word.startswith(flag):
            return word.removeprefix(flag) or next(words, "")
    return ""


def terminate(processes: list[psutil.Process]) -> None:
    """Send SIGTERM, and SIGKILL to those that outlast it. Returns when all have gone, or raises Failure."""
    for send_signal in (psutil.Process.terminate, psutil.Process.kill):
        forbidden = []
        for process in filter(_is_alive, processes):
            try:
                process.resume()  # a stopped process would not act on SIGTERM
                send_signal(process)
            except psutil.NoSuchProcess:
                pass
            except psutil.AccessDenied:
                forbidden.append(process)
        if forbidden:
            pids = _format_pids(forbidden)
            raise Failure(f"these processes of the cluster are another user's, so you cannot end them: {pids}")
        if wait_until(lambda: not any(map(_is_alive, processes))):
            return
    raise Failure(f"these processes will not end: {_format_pids(filter(_is_alive, processes))}")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _format_pids(processes: Iterable[psutil.Process]) -> str:
    return " ".join(str(process.pid) for process in processes)


def wait_until(condition: Callable[[], bool], timeout: float = WAIT_TIMEOUT, interval: float = 0.01) -> bool:
    """Returns whether the condition came true in time."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(interval)
    return True
