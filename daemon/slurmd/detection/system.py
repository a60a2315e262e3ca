"""The kernel's files. Any of them may be missing, or go at any moment."""

import os
from pathlib import Path

from batchyard.conf.values import hostlist, ranges

_HOST_PIDS = "pid:[4026531836]"  # the kernel's first namespace


def path(name: str) -> Path:
    """BATCHYARD_SYSROOT names a folder that stands in for / as the home of proc, sys and dev."""
    return Path(os.environ.get("BATCHYARD_SYSROOT") or "/", name.lstrip("/"))


def has_host_pids() -> bool:
    """Drivers name a process by its pid on the host, which means nothing in a container."""
    namespace = path("/proc/self/ns/pid")
    return namespace.is_symlink() and namespace.readlink().name == _HOST_PIDS


def can_open(file: Path) -> bool:
    return os.access(file, os.R_OK | os.W_OK)


def listing(folder: Path, pattern: str) -> list[Path]:
    """With 9 before 10."""
    return sorted(folder.glob(pattern), key=lambda each: hostlist.sort_key(str(each)))


def text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(word: str) -> int:
    return int(word) if word.isdecimal() else 0


def table(file: Path, separator: str = " ") -> dict[str, str]:
    pairs = (line.partition(separator) for line in text(file).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def near_cpus(pci: Path) -> tuple[int, ...]:
    listed = text(pci / "local_cpulist")
    return tuple(ranges.members(ranges.parse_ranges(listed))) if listed else ()
