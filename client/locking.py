"""The locks of the state directory, a spool and a cluster directory. The kernel releases one when its holder ends."""

import errno
import os

import filelock

_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_POLL_INTERVAL = 0.02  # seconds


class LockBusy(Exception):
    """Another process holds the lock."""


def acquire(path: str, timeout: float) -> filelock.BaseFileLock:
    """The lock is held until it is released, or until nothing refers to it. A negative timeout waits for ever."""
    # SQLite needs the file system's locks too, so a marker file in their place would only put the failure off.
    lock = filelock.FileLock(path, mode=0o600, fallback_to_soft=False)
    try:
        lock.acquire(timeout, _POLL_INTERVAL)
    except filelock.Timeout:
        raise LockBusy(path) from None
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        problem = "its file system has no locks (flock), which a cluster needs: use a directory on a local disk"
        raise OSError(error.errno, problem, os.path.dirname(path)) from None
    return lock
