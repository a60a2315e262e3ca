"""The cgroup file system, in both its versions. Ours are made only beneath the jobs' scope, or slurmd's own."""

import contextlib
import errno
import os
from typing import NamedTuple

V1, V2 = "cgroup/v1", "cgroup/v2"
CPUSET, DEVICES, MEMORY = "cpuset", "devices", "memory"
DAEMONS = "batchyard-daemons"  # in v2, where the processes of a cgroup go when it hands its controllers down
_FILE_SYSTEMS = {"cgroup": V1, "cgroup2": V2}
_MOVES = 20  # rounds; a process may fork while it is being moved


def read(folder: str, name: str) -> str:
    with open(os.path.join(folder, name)) as file:
        return file.read()


def write(folder: str, name: str, value: object) -> None:
    path = os.path.join(folder, name)
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


class _Mount(NamedTuple):
    version: str
    options: list[str]  # in v1, its controllers are among them
    root: str  # the cgroup that is mounted
    point: str

    def folder(self, cgroup: str) -> str | None:
        """Where the cgroup with this path is, if this hierarchy has it."""
        folder = os.path.normpath(os.path.join(self.point, os.path.relpath(cgroup, self.root)))
        return folder if os.path.exists(os.path.join(folder, "cgroup.procs")) else None


def _mounts() -> list[_Mount]:
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        lines = [line.split() for line in file]
    return [
        _Mount(_FILE_SYSTEMS[kind], options.split(","), root, point)
        for _, _, _, root, point, *_, kind, _, options in lines
        if kind in _FILE_SYSTEMS
    ]


def own_cgroup(version: str, controller: str, scope: str = "") -> str:
    """The one beneath which jobs get theirs: the scope, in a hierarchy that has it, and else this process's."""
    paths = [scope] if scope else []
    for line in read("/proc/self", "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") if version == V1 else not controllers:
            paths.append(path)
    mounts = [each for each in _mounts() if each.version == version and (version == V2 or controller in each.options)]
    for path in paths:
        for mount in mounts:
            if folder := mount.folder(path):
                return folder.removesuffix(f"/{DAEMONS}")
    raise OSError("it is not mounted")


def enter_scope(scope: str, pid: int) -> None:
    """Moves a process into a systemd scope, in each hierarchy that has it."""
    folders = [folder for mount in _mounts() if (folder := mount.folder(scope))]
    if not folders:
        raise FileNotFoundError(errno.ENOENT, "the scope has gone", scope)
    for folder in folders:
        leaf = os.path.join(folder, DAEMONS)
        os.makedirs(leaf, exist_ok=True)
        write(leaf, "cgroup.procs", pid)


def hand_down(folder: str, controller: str) -> None:
    """Gives a v2 cgroup's children the controller. Unless it is the root, it may then hold no process itself."""
    if controller not in read(folder, "cgroup.controllers").split():
        raise OSError(f"{folder} was not given the {controller} controller")
    if os.path.exists(os.path.join(folder, "cgroup.type")):  # which only the root lacks
        _vacate(folder)
    write(folder, "cgroup.subtree_control", f"+{controller}")


def _vacate(folder: str) -> None:
    for _ in range(_MOVES):
        if not (pids := read(folder, "cgroup.procs").split()):
            return
        os.makedirs(leaf := os.path.join(folder, DAEMONS), exist_ok=True)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                write(leaf, "cgroup.procs", pid)
    raise OSError(errno.EBUSY, "it holds processes that cannot be moved", folder)


def join(folder: str) -> None:
    write(folder, "cgroup.procs", 0)


def members(folder: str) -> list[int]:
    """Those of the cgroups beneath it too."""
    pids: list[int] = []
    for path, _, _ in os.walk(folder):
        with contextlib.suppress(OSError):
            pids += map(int, read(path, "cgroup.procs").split())
    return list(filter(None, pids))  # a process of another pid namespace shows as 0


def remove(folder: str) -> None:
    for path, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(path)
