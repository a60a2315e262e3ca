"""The processes beneath a supervisor. It is a subreaper, so none can leave, whatever it does."""

import contextlib
import os
import resource
import signal
import zlib
from collections.abc import Container, Iterator

from batchyard.daemon.slurmstepd.context import MARKER

_TICK_MS = 1000 / os.sysconf("SC_CLK_TCK")
_PAGE = resource.getpagesize()
_RLIMIT_LOCKS = 10  # Linux has not enforced it since 2.4, but it is still inherited


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:  # it has just ended
        return b""


def _status(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _processes() -> Iterator[tuple[int, list[bytes]]]:
    """The newest first, so that one that keeps forking and exiting is seen while it lives."""
    for name in filter(str.isdecimal, reversed(os.listdir("/proc"))):
        if fields := _status(name):
            yield int(name), fields


def lineage(pid: int) -> Iterator[int]:
    """A process and its ancestors."""
    while fields := _status(pid):
        yield pid
        pid = int(fields[1])


class ProcessTree:
    """A snapshot."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        for pid, fields in _processes():
            self._children.setdefault(int(fields[1]), []).append(pid)

    def beneath(self, pid: int) -> Iterator[int]:
        generation = [pid]
        while generation := [child for parent in generation for child in self._children.get(parent, ())]:
            yield from generation

    def measure(self, root: int) -> dict[str, int]:
        """What a task and its descendants use now, and have used."""
        values = dict.fromkeys(("user", "system", "rss", "vmem", "pages", "read", "write"), 0)
        for pid in (root, *self.beneath(root)):
            if not (fields := _status(pid)):
                continue
            major, child_major, user, system, child_user, child_system = (
                int(fields[i]) for i in (9, 10, 11, 12, 13, 14)
            )
            io = dict(line.split(b": ") for line in _read(pid, "io").splitlines())
            values["user"] += int((user + child_user) * _TICK_MS)
            values["system"] += int((system + child_system) * _TICK_MS)
            values["pages"] += major + child_major
            values["vmem"] += int(fields[20])
            values["rss"] += int(fields[21]) * _PAGE
            values["read"] += int(io.get(b"rchar", 0))
            values["write"] += int(io.get(b"wchar", 0))
        return values


def resident_size(pid: int) -> int:
    fields = _status(pid)
    return int(fields[21]) * _PAGE if fields else 0


def proportional_size(pid: int) -> int:
    """PSS; or else RSS, for a process that does not let this one read its mappings."""
    for line in _read(pid, "smaps_rollup").splitlines():
        if line.startswith(b"Pss:"):
            return int(line.split()[1]) << 10
    return resident_size(pid)


def send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def signal_all(*numbers: int) -> None:
    """Parents first, so that a shell has its signal before it sees its child die of the same."""
    members = list(ProcessTree().beneath(os.getpid()))
    for number in numbers:
        for pid in members:
            send(pid, number)


def kill_children(spared: Container[int] = ()) -> bool:
    """With their process groups, and says whether there were any. A subreaper repeats this until there are none."""
    found, me, my_group = False, os.getpid(), os.getpgrp()
    for pid, fields in _processes():
        if int(fields[1]) == me and pid not in spared:
            found, group = True, int(fields[2])
            send(pid, signal.SIGKILL)
            if group > 1 and group != my_group:
                send(-group, signal.SIGKILL)
    return found


def brand_of(folder: str) -> int:
    path = os.fsencode(folder)
    return zlib.crc32(os.path.dirname(path)) << 31 ^ zlib.crc32(path)


def brand(folder: str) -> None:
    """Marks all that this process starts as the step's, in a way that outlasts a cleared environment."""
    with contextlib.suppress(ValueError):  # the site has set a hard limit
        resource.setrlimit(_RLIMIT_LOCKS, (brand_of(folder), resource.RLIM_INFINITY))


def processes_of_step(folder: str) -> set[int]:
    """The living processes that have the step's brand or its marker, and their descendants."""
    brand, marker = b" %d " % brand_of(folder), os.fsencode(f"{MARKER}={folder}")
    pids = [
        pid
        for pid, fields in _processes()
        if (fields[0] != b"Z" or int(fields[17]) > 1)  # a process whose first thread has ended shows as a zombie
        and (brand in _read(pid, "limits") or marker in _read(pid, "environ").split(b"\0"))
    ]
    return set(pids).union(*map(ProcessTree().beneath, pids))


def final_usage(usage: resource.struct_rusage) -> dict[str, int]:
    # The kernel's peak includes the copy of the supervisor that a task is before its exec.
    floor = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024
    return {
        "user": round(usage.ru_utime * 1000),
        "system": round(usage.ru_stime * 1000),
        "rss": usage.ru_maxrss * 1024 if usage.ru_maxrss > floor else 0,
        "pages": usage.ru_majflt,
        "read": usage.ru_inblock * 512,
        "write": usage.ru_oublock * 512,
    }
