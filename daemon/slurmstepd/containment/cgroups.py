"""The cgroup file system, in both its versions. Cgroups are made only beneath the jobs' scope, or slurmd's own cgroup.

A cgroup is named by its directory here. A `path` is its name within its hierarchy, as /proc/PID/cgroup shows it.
"""

import contextlib
import errno
import os
from typing import NamedTuple

V1 = "cgroup/v1"
V2 = "cgroup/v2"
CPUSET = "cpuset"
DEVICES = "devices"
MEMORY = "memory"
DAEMONS_LEAF = "batchyard-daemons"  # in v2, where the processes of a cgroup go when its children get controllers
_VERSION_BY_FILE_SYSTEM = {"cgroup": V1, "cgroup2": V2}
_MAX_MOVE_ROUNDS = 20  # a process may fork while it is being moved


def read(cgroup: str, name: str) -> str:
    with open(os.path.join(cgroup, name)) as file:
        return file.read()


def write(cgroup: str, name: str, value: object) -> None:
    file = os.path.join(cgroup, name)
    fd = os.open(file, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, file) from None
    finally:
        os.close(fd)


class _CgroupMount(NamedTuple):
    version: str
    options: list[str]  # in v1, the hierarchy's controllers are among them
    root: str  # the path of the cgroup that is mounted
    mount_point: str

    def directory_of(self, path: str) -> str | None:
        """None if this hierarchy has no cgroup with that path."""
        directory = os.path.normpath(os.path.join(self.mount_point, os.path.relpath(path, self.root)))
        return directory if os.path.exists(os.path.join(directory, "cgroup.procs")) else None


def _cgroup_mounts() -> list[_CgroupMount]:
    mounts = []
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        for line in file:
            _, _, _, root, mount_point, *_, file_system, _, options = line.split()
            if version := _VERSION_BY_FILE_SYSTEM.get(file_system):
                mounts.append(_CgroupMount(version, options.split(","), root, mount_point))
    return mounts


def parent_for_jobs(version: str, controller: str, scope: str = "") -> str:
    """The cgroup beneath which jobs get theirs: the scope, in a hierarchy that has it, and else this process's own."""
    paths = [scope] if scope else []
    for line in read("/proc/self", "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if (version == V1 and controller in controllers.split(",")) or (version == V2 and not controllers):
            paths.append(path)
    mounts = [mount for mount in _cgroup_mounts() if mount.version == version]
    if version == V1:
        mounts = [mount for mount in mounts if controller in mount.options]
    for path in paths:
        for mount in mounts:
            if directory := mount.directory_of(path):
                return directory.removesuffix(f"/{DAEMONS_LEAF}")
    raise OSError("it is not mounted")


def enter_scope(scope: str, pid: int) -> None:
    """Move a process into the systemd scope that has this path, in each hierarchy that has it."""
    directories = [directory for mount in _cgroup_mounts() if (directory := mount.directory_of(scope))]
    if not directories:
        raise FileNotFoundError(errno.ENOENT, "the scope has gone", scope)
    for directory in directories:
        write(_make_daemons_leaf(directory), "cgroup.procs", pid)


def enable_for_children(cgroup: str, controller: str) -> None:
    """Give a v2 cgroup's children the controller. Unless the cgroup is the root, it may then hold no process itself."""
    if controller not in read(cgroup, "cgroup.controllers").split():
        raise OSError(f"{cgroup} was not given the {controller} controller")
    is_root = not os.path.exists(os.path.join(cgroup, "cgroup.type"))
    if not is_root:
        _move_processes_to_leaf(cgroup)
    write(cgroup, "cgroup.subtree_control", f"+{controller}")


def _make_daemons_leaf(cgroup: str) -> str:
    leaf = os.path.join(cgroup, DAEMONS_LEAF)
    os.makedirs(leaf, exist_ok=True)
    return leaf


def _move_processes_to_leaf(cgroup: str) -> None:
    for _ in range(_MAX_MOVE_ROUNDS):
        pids = read(cgroup, "cgroup.procs").split()
        if not pids:
            return
        leaf = _make_daemons_leaf(cgroup)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                write(leaf, "cgroup.procs", pid)
    raise OSError(errno.EBUSY, "it holds processes that cannot be moved", cgroup)


def join(cgroup: str) -> None:
    """Move this process into the cgroup."""
    write(cgroup, "cgroup.procs", 0)


def members(cgroup: str) -> list[int]:
    """The pids in the cgroup, and in those beneath it."""
    pids: list[int] = []
    for directory, _, _ in os.walk(cgroup):
        with contextlib.suppress(OSError):
            pids += map(int, read(directory, "cgroup.procs").split())
    return [pid for pid in pids if pid != 0]  # a process of another pid namespace shows as 0


def remove(cgroup: str) -> None:
    """Remove the cgroup and those beneath it, as far as they are empty."""
    for directory, _, _ in os.walk(cgroup, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(directory)
