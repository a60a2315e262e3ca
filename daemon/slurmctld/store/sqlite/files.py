"""The database as files on a disk."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import psutil

_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse", "9p")


class DatabaseFiles(NamedTuple):
    database: str
    wal: str  # the write-ahead log, which holds the latest commits
    wal_index: str


def database_files(path: str) -> DatabaseFiles:
    return DatabaseFiles(path, f"{path}-wal", f"{path}-shm")


def is_on_network(directory: str) -> bool:
    directory = os.path.join(os.path.realpath(directory), "")
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if directory.startswith(os.path.join(mount.mountpoint, ""))
    ]
    if not mounts:
        return False
    innermost = max(mounts, key=lambda mount: len(mount.mountpoint))
    return innermost.fstype.startswith(_NETWORK_FILESYSTEMS)


@contextlib.contextmanager
def replace_atomically(path: str) -> Iterator[str]:
    """Yields the path of an empty file of mode 0600, which durably takes this path's place unless the block fails."""
    directory, name = os.path.split(os.path.abspath(path))
    try:
        private_directory = tempfile.TemporaryDirectory(prefix=".batchyard-", dir=directory)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    with private_directory as scratch:
        new_file = os.path.join(scratch, name)
        os.close(os.open(new_file, os.O_CREAT | os.O_EXCL, 0o600))
        yield new_file
        _fsync(new_file)
        os.rename(new_file, path)
    _fsync(directory)


def _fsync(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
