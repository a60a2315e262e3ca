"""A store as files on a disk."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import psutil

_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse", "9p")


def parts(path: str) -> tuple[str, str, str]:
    """The file itself, its log of the latest commits, and that log's index."""
    return path, f"{path}-wal", f"{path}-shm"


def on_network(folder: str) -> bool:
    folder = os.path.join(os.path.realpath(folder), "")
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.startswith(os.path.join(each.mountpoint, ""))]
    return bool(mounts) and max(mounts, key=lambda each: len(each.mountpoint)).fstype.startswith(_NETWORK_FILESYSTEMS)


def sync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Gives an empty file of mode 0600, which durably takes this path's place unless the block fails."""
    folder, name = os.path.split(os.path.abspath(path))
    try:
        private = tempfile.TemporaryDirectory(prefix=".batchyard-", dir=folder)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    with private as scratch:
        fresh = os.path.join(scratch, name)
        os.close(os.open(fresh, os.O_CREAT | os.O_EXCL, 0o600))
        yield fresh
        sync(fresh)
        os.rename(fresh, path)
    sync(folder)
