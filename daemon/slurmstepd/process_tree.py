"""Finds, signals and measures the processes of a step, through /proc. None of this needs a cgroup.

A supervisor is a subreaper, so no process can leave the tree beneath it, whatever it does. For the case that the
supervisor is lost, each process also inherits two marks of its step: a variable, and a tag in a resource limit.
"""

import contextlib
import os
import resource
import signal
import zlib
from collections.abc import Container, Iterator

from batchyard.daemon.slurmstepd.context import STEP_VARIABLE

_MILLISECONDS_PER_TICK = 1000 / os.sysconf("SC_CLK_TCK")
_PAGE_SIZE = resource.getpagesize()
_RLIMIT_LOCKS = 10  # Linux has not enforced it since 2.4, but it is still inherited

# Indexes into the fields of /proc/PID/stat that follow the name. Each is 3 less than its number in proc(5).
_STATE = 0
_PARENT = 1
_PROCESS_GROUP = 2
_MAJOR_FAULTS = 9
_CHILD_MAJOR_FAULTS = 10
_USER_TICKS = 11
_SYSTEM_TICKS = 12
_CHILD_USER_TICKS = 13
_CHILD_SYSTEM_TICKS = 14
_THREADS = 17
_VIRTUAL_BYTES = 20
_RESIDENT_PAGES = 21


def _read_proc(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:  # the process has just ended
        return b""


def _read_stat(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name; none if the process has gone."""
    _, _, after_name = _read_proc(pid, "stat").rpartition(b")")
    return after_name.split()


def _all_processes() -> Iterator[tuple[int, list[bytes]]]:
    """Each pid with its stat. The newest come first, so that one that keeps forking and exiting is seen alive."""
    for name in filter(str.isdecimal, reversed(os.listdir("/proc"))):
        if stat := _read_stat(name):
            yield int(name), stat


class ProcessTree:
    """A snapshot of the machine's processes, by parent."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        for pid, stat in _all_processes():
            self._children.setdefault(int(stat[_PARENT]), []).append(pid)

    def descendants(self, pid: int, spared: Container[int] = ()) -> Iterator[int]:
        """Parents come before their children. The `spared` processes are left out, with their own descendants."""
        generation = [pid]
        while generation:
            children = (child for parent in generation for child in self._children.get(parent, ()))
            generation = [child for child in children if child not in spared]
            yield from generation

    def measure(self, root: int) -> dict[str, int]:
        """What a process and its descendants use now, and have used, under the names that a Usage has."""
        values = dict.fromkeys(("user", "system", "rss", "vmem", "pages", "read", "write"), 0)
        for pid in (root, *self.descendants(root)):
            stat = _read_stat(pid)
            if not stat:
                continue
            user_ticks = int(stat[_USER_TICKS]) + int(stat[_CHILD_USER_TICKS])
            system_ticks = int(stat[_SYSTEM_TICKS]) + int(stat[_CHILD_SYSTEM_TICKS])
            io = dict(line.split(b": ") for line in _read_proc(pid, "io").splitlines())
            values["user"] += int(user_ticks * _MILLISECONDS_PER_TICK)
            values["system"] += int(system_ticks * _MILLISECONDS_PER_TICK)
            values["pages"] += int(stat[_MAJOR_FAULTS]) + int(stat[_CHILD_MAJOR_FAULTS])
            values["vmem"] += int(stat[_VIRTUAL_BYTES])
            values["rss"] += int(stat[_RESIDENT_PAGES]) * _PAGE_SIZE
            values["read"] += int(io.get(b"rchar", 0))
            values["write"] += int(io.get(b"wchar", 0))
        return values


def own_children() -> list[int]:
    own_pid = os.getpid()
    return [pid for pid, stat in _all_processes() if int(stat[_PARENT]) == own_pid]


def variable_of(pid: int, name: bytes) -> bytes | None:
    """The value that the process was started with."""
    for entry in _read_proc(pid, "environ").split(b"\0"):
        entry_name, _, value = entry.partition(b"=")
        if entry_name == name:
            return value
    return None


def self_and_ancestors(pid: int) -> Iterator[int]:
    while stat := _read_stat(pid):
        yield pid
        pid = int(stat[_PARENT])


def resident_size(pid: int) -> int:
    """RSS, in bytes."""
    stat = _read_stat(pid)
    return int(stat[_RESIDENT_PAGES]) * _PAGE_SIZE if stat else 0


def proportional_size(pid: int) -> int:
    """PSS, in bytes; or else RSS, for a process that does not let this one read its mappings."""
    for line in _read_proc(pid, "smaps_rollup").splitlines():
        if line.startswith(b"Pss:"):
            _, kibibytes, _ = line.split()
            return int(kibibytes) << 10
    return resident_size(pid)


def send_signal(pid: int, number: int) -> bool:
    """Returns whether it was delivered. A negative pid is a process group."""
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def signal_descendants(*numbers: int, spared: Container[int] = ()) -> None:
    """Parents come first, so that a shell has its signal before it sees its child die of the same."""
    pids = list(ProcessTree().descendants(os.getpid(), spared))
    for number in numbers:
        for pid in pids:
            send_signal(pid, number)


def kill_children(spared: Container[int] = ()) -> bool:
    """Kill this process's children and their process groups. Returns whether there were any.

    A subreaper inherits the grandchildren, so it repeats this until there are none.
    """
    own_pid = os.getpid()
    own_group = os.getpgrp()
    found = False
    for pid, stat in _all_processes():
        if int(stat[_PARENT]) == own_pid and pid not in spared:
            found = True
            send_signal(pid, signal.SIGKILL)
            group = int(stat[_PROCESS_GROUP])
            if group > 1 and group != own_group:
                send_signal(-group, signal.SIGKILL)
    return found


def reap_zombies() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, _ = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                return


def step_tag(step_directory: str) -> int:
    """The soft RLIMIT_LOCKS of the step's processes. Supervisors outlive an upgrade, so this must not change."""
    path = os.fsencode(step_directory)
    return (zlib.crc32(os.path.dirname(path)) << 31) ^ zlib.crc32(path)


def tag_descendants(step_directory: str) -> None:
    """Mark all that this process will start as the step's, in a way that outlasts a cleared environment."""
    with contextlib.suppress(ValueError):  # the site has set a hard limit
        resource.setrlimit(_RLIMIT_LOCKS, (step_tag(step_directory), resource.RLIM_INFINITY))


def processes_of_step(step_directory: str) -> set[int]:
    """The living processes that have the step's tag or its variable, and their descendants."""
    tag = b" %d " % step_tag(step_directory)
    variable = os.fsencode(f"{STEP_VARIABLE}={step_directory}")
    marked = []
    for pid, stat in _all_processes():
        # A process whose first thread has ended shows as a zombie, although its other threads run.
        is_alive = stat[_STATE] != b"Z" or int(stat[_THREADS]) > 1
        if is_alive and (tag in _read_proc(pid, "limits") or variable in _read_proc(pid, "environ").split(b"\0")):
            marked.append(pid)
    tree = ProcessTree()
    return {*marked, *(descendant for pid in marked for descendant in tree.descendants(pid))}
