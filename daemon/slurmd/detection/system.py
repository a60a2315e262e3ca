"""The kernel's files, and the CPUs and memory that they allow this process. Any file may be missing, or go at once."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from batchyard.conf.values import hostlist, ranges

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's first


def path(name: str) -> Path:
    """BATCHYARD_SYSROOT names a directory that stands in for / as the home of proc, sys and dev."""
    return Path(os.environ.get("BATCHYARD_SYSROOT") or "/", name.lstrip("/"))


def read_text(file: Path) -> str:
    """Stripped, and empty if the file cannot be read."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(file: Path) -> int:
    return number_or_zero(read_text(file))


def read_table(file: Path, separator: str = " ") -> dict[str, str]:
    """Each line is a key and its value."""
    lines = (line.partition(separator) for line in read_text(file).splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def number_or_zero(word: str) -> int:
    return int(word) if word.isdecimal() else 0


def glob_in_order(directory: Path, pattern: str) -> list[Path]:
    """Sorted with 9 before 10."""
    return sorted(directory.glob(pattern), key=lambda each: hostlist.sort_key(str(each)))


def can_open(file: Path) -> bool:
    return os.access(file, os.R_OK | os.W_OK)


def has_host_pids() -> bool:
    """Drivers name a process by its pid on the host, which means nothing in a container."""
    namespace = path("/proc/self/ns/pid")
    return namespace.is_symlink() and namespace.readlink().name == _HOST_PID_NAMESPACE


def cpus_near(pci_device: Path) -> tuple[int, ...]:
    listed = read_text(pci_device / "local_cpulist")
    return tuple(ranges.members(ranges.parse_ranges(listed))) if listed else ()


def available_cpus() -> int:
    """In a container that may be fewer than /proc shows. A quota counts in whole CPUs, and as one at least."""
    count = len(os.sched_getaffinity(0))  # the kernel keeps the affinity within the cpuset
    for cgroup in _enclosing_cgroups("cpu"):
        if in_v2 := read_text(cgroup / "cpu.max"):
            quota, period = map(number_or_zero, in_v2.split())
        else:
            quota = read_number(cgroup / "cpu.cfs_quota_us")
            period = read_number(cgroup / "cpu.cfs_period_us")
        if quota and period:
            count = min(count, max(1, quota // period))
    return count


def available_memory() -> int:
    """In MiB. In a container that may be less than /proc shows."""
    size = psutil.virtual_memory().total
    for cgroup in _enclosing_cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            if limit := read_number(cgroup / name):
                size = min(size, limit)
    return size >> 20


def _enclosing_cgroups(controller: str) -> Iterator[Path]:
    """This process's own cgroups and all that are above them, of v1 and of v2."""
    memberships = [line.split(":", 2) for line in read_text(path("/proc/self/cgroup")).splitlines()]
    for line in read_text(path("/proc/self/mountinfo")).splitlines():
        _, _, _, root, mount_point, *_, file_system, _, options = line.split()
        if file_system == "cgroup2":
            listed_as = ""  # the v2 hierarchy names no controller in /proc/self/cgroup
        elif file_system == "cgroup" and controller in options.split(","):
            listed_as = controller
        else:
            continue
        for _, controllers, own in memberships:
            if listed_as in controllers.split(","):
                below_root = Path(own).relative_to(root) if Path(own).is_relative_to(root) else Path()
                for directory in (below_root, *below_root.parents):
                    yield path(mount_point) / directory
