"""The cgroup file system, in both its versions. Ours are made only beneath the one that slurmd was started in."""

import contextlib
import errno
import os

V1, V2 = "cgroup/v1", "cgroup/v2"
CPUSET, DEVICES, MEMORY = "cpuset", "devices", "memory"
DAEMONS = "batchyard-daemons"  # in v2, where the processes of a cgroup go when it hands its controllers down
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


def own_cgroup(version: str, controller: str) -> str:
    groups = [line.split(":", 2) for line in read("/proc/self", "cgroup").splitlines()]
    with open("/proc/self/mountinfo", errors="surrogateescape") as file:
        mounts = [line.split() for line in file]
    for _, controllers, path in groups:
        if controller in controllers.split(",") if version == V1 else not controllers:
            for mount in mounts:
                kind, options = mount[-3], mount[-1].split(",")
                right = kind == "cgroup" and controller in options if version == V1 else kind == "cgroup2"
                folder = os.path.join(mount[4], os.path.relpath(path, mount[3]))
                if right and os.path.exists(os.path.join(folder, "cgroup.procs")):
                    return os.path.normpath(folder).removesuffix(f"/{DAEMONS}")
    raise OSError("it is not mounted")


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
