"""Finds batchyard's helper processes on this machine by their command lines, whichever release started them.

Supervisors outlive an upgrade, and a release may keep a module in another package than the last one did. So a helper is
known only by the last part of its module's name, and by its first argument. Neither of those may ever change.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

import psutil


class HelperProcess(NamedTuple):
    process: psutil.Process
    argument: str  # the first one


def supervisors() -> Iterator[HelperProcess]:
    """Every slurmstepd, and the supervisors that it has forked. The argument is their spool."""
    return _running_module("slurmstepd")


def fork_servers() -> Iterator[HelperProcess]:
    """Every fork server, and its children. The argument is the path of their slurm.conf."""
    return _running_module("server")


def python_processes() -> Iterator[tuple[psutil.Process, list[str]]]:
    """Each Python interpreter, with the arguments that it was given."""
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            words = process.cmdline()
            if words and "python" in os.path.basename(words[0]):
                yield process, words[1:]


def _running_module(name: str) -> Iterator[HelperProcess]:
    """The processes that were started as `python -m batchyard.PACKAGES.NAME ARGUMENT`."""
    for process, arguments in python_processes():
        if "-m" in arguments[:-2]:
            module, argument, *_ = arguments[arguments.index("-m") + 1 :]
            if module.startswith("batchyard.") and module.endswith(f".{name}"):
                yield HelperProcess(process, argument)
