"""The life of a copy: jobs enter and leave it, and it is removed once it has been idle for some days.

Each running job holds a shared lock on the snapshot's manifest, through a descriptor of its supervisor's. The kernel
releases that however the job or its node ends. Whoever gets the lock exclusively therefore knows that no job runs in
the copy, on any cluster, and only they may move files out of it or remove it.
"""

import contextlib
import fcntl
import os

from batchyard.client.errors import Failure
from batchyard.client.snapshot.frozen_copy import FrozenCopy
from batchyard.client.snapshot.git import Git
from batchyard.client.snapshot.job_files import FileReturn, show_new_entries
from batchyard.client.snapshot.store import SnapshotStore, try_exclusive_lock
from batchyard.sched.model.snapshot import Snapshot, live_path

IDLE_SECONDS = 3 * 86400  # after which a copy is removed

_MIN_REFRESH_INTERVAL = 1  # seconds; the many jobs of one copy need not all refresh it


def ensure_copy(copy: FrozenCopy, git: Git) -> None:
    """Build the copy if it is missing, and keep it from being removed as idle."""
    with copy.store.locked():
        copy.build(git)
        copy.mark_used()


def enter(snapshot: Snapshot, manifest_fd: int, work_dir: bytes, git: Git) -> None:
    """Before a job's script starts. `work_dir` is a real path."""
    fcntl.flock(manifest_fd, fcntl.LOCK_SH)
    copy = FrozenCopy(snapshot)
    if copy.exists():
        copy.mark_used()
    else:
        ensure_copy(copy, git)
    copy.mirror_work_dir(live_path(work_dir))
    copy.update_links(git)


def refresh(snapshot: Snapshot, manifest_fd: int, git: Git) -> None:
    """Now and then while a job runs."""
    fcntl.flock(manifest_fd, fcntl.LOCK_SH)  # the job may still be waiting to enter
    copy = FrozenCopy(snapshot)
    if abs(copy.seconds_idle()) < _MIN_REFRESH_INTERVAL:
        return
    copy.mark_used()
    show_new_entries(copy, git)
    copy.update_links(git)


def leave(snapshot: Snapshot, manifest_fd: int, job_id: int, start_time: float, git: Git) -> list[str]:
    """After a job's last process has gone. Returns what its user should be told."""
    copy = FrozenCopy(snapshot)
    if not copy.exists():  # it could not be built
        return []
    copy.mark_used()
    show_new_entries(copy, git)
    # Of the jobs that leave together, the last to unlock finds no other holder.
    fcntl.flock(manifest_fd, fcntl.LOCK_UN)
    if not try_exclusive_lock(manifest_fd):
        return []
    with copy.store.locked():
        returning = FileReturn(copy, git, f"job{job_id}", start_time)
        returning.run()
    return returning.notices


def remove_idle_copies(store: SnapshotStore, work_tree: bytes, git: Git) -> None:
    for name in os.listdir(store.path(b"copies")):
        with contextlib.suppress(OSError, Failure):  # it stays, and is no reason to refuse a job
            _remove_if_idle(store, name, work_tree, git)


def _remove_if_idle(store: SnapshotStore, name: bytes, work_tree: bytes, git: Git) -> None:
    if store.seconds_idle(name) < IDLE_SECONDS:
        return
    copy = FrozenCopy(store.snapshot(name, store.read_manifest(name)))
    if copy.snapshot.work_tree != work_tree:  # the store was moved or copied with its work tree
        return
    with store.locked(), open(copy.snapshot.manifest, "r+b") as manifest:
        if store.seconds_idle(name) < IDLE_SECONDS or not try_exclusive_lock(manifest.fileno()):
            return
        returning = FileReturn(copy, git, "snapshot", start_time=0)  # a node may have failed under the last job
        returning.run(compare_contents=True)
        if returning.is_complete:
            copy.remove()
