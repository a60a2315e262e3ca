"""The processes beneath a supervisor. It is a subreaper, so none can leave, whatever it does."""

import contextlib
import os
import resource
from collections.abc import Iterator

_TICK_MS = 1000 / os.sysconf("SC_CLK_TCK")
_PAGE = resource.getpagesize()


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:  # it has just ended
        return b""


def _status(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name."""
    return _read(pid, "stat").rpartition(b")")[2].split()


class Family:
    """A snapshot."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        for name in filter(str.isdecimal, os.listdir("/proc")):
            if fields := _status(name):
                self._children.setdefault(int(fields[1]), []).append(int(name))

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


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def signal_all(*numbers: int) -> None:
    """Parents first, so that a shell has its signal before it sees its child die of the same."""
    members = list(Family().beneath(os.getpid()))
    for number in numbers:
        for pid in members:
            send(pid, number)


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
