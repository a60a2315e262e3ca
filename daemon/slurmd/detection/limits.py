"""The CPUs and memory that this process may use. In a container that is less than /proc shows."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from batchyard.daemon.slurmd.detection import system


def cpus() -> int:
    """The kernel keeps the affinity within the cpuset. A quota counts in whole CPUs, and as one at least."""
    counts = [len(os.sched_getaffinity(0))]
    for folder in _cgroups("cpu"):
        old = [system.text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = map(system.number, system.text(folder / "cpu.max").split() or old)
        counts += [max(1, quota // period)] if quota and period else []
    return min(counts)


def memory() -> int:
    files = (folder / name for folder in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    limits = filter(None, (system.number(system.text(file)) for file in files))
    return min([psutil.virtual_memory().total, *limits]) >> 20


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's own and all that are above it, of v1 and of v2."""
    groups = [line.split(":", 2) for line in system.text(system.path("/proc/self/cgroup")).splitlines()]
    for mount in map(str.split, system.text(system.path("/proc/self/mountinfo")).splitlines()):
        kind, options = mount[-3], mount[-1].split(",")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options):
            for _, controllers, own in groups:
                if ("" if kind == "cgroup2" else controller) in controllers.split(","):
                    inner = Path(own).relative_to(mount[3]) if Path(own).is_relative_to(mount[3]) else Path()
                    yield from (system.path(mount[4]) / folder for folder in (inner, *inner.parents))
