"""The life of a copy: jobs enter and leave it, and it is removed once it has been idle for some days.

Each running job holds a shared lock on the snapshot's manifest, through a descriptor of its supervisor's. The kernel
releases that however the job or its node ends. Whoever gets the lock exclusively therefore knows that no job runs in
the copy, on any cluster, and only they may move files out of it or remove it.
"""

import contextlib
import fcntl
import os

from batchyard.client.errors import Failure
from batchyard.client.snapshot.changed_links import changed_links, follow_changed_links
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


def refresh(snapshot: Snapshot, manifest_fd: int, job_id: int, git: Git) -> list[str]:
    """Now and then while a job runs. Returns what its user should be told."""
    fcntl.flock(manifest_fd, fcntl.LOCK_SH)  # the job may still be waiting to enter
    copy = FrozenCopy(snapshot)
    if abs(copy.seconds_idle()) < _MIN_REFRESH_INTERVAL:
        return []
    notices = _update_work_tree(copy, job_id, git)
    copy.update_links(git)
    return notices


def leave(snapshot: Snapshot, manifest_fd: int, job_id: int, git: Git) -> list[str]:
    """After a job's last process has gone. Returns what its user should be told."""
    copy = FrozenCopy(snapshot)
    if not copy.exists():  # it could not be built
        return []
    notices = _update_work_tree(copy, job_id, git)
    # Of the jobs that leave together, the last to unlock finds no other holder.
    fcntl.flock(manifest_fd, fcntl.LOCK_UN)
    if not try_exclusive_lock(manifest_fd):
        return notices
    with copy.store.locked():
        notices += follow_changed_links(copy, _label(job_id))  # those of a job whose node has just failed
        returning = FileReturn(copy, _label(job_id))
        returning.run()
    return notices + returning.notices


def _update_work_tree(copy: FrozenCopy, job_id: int, git: Git) -> list[str]:
    """Make the work tree show what the copy's jobs have done so far."""
    copy.mark_used()
    notices = []
    if changed_links(copy):
        with copy.store.locked():
            notices = follow_changed_links(copy, _label(job_id))
    show_new_entries(copy, git)
    return notices


def _label(job_id: int) -> str:
    return f"job{job_id}"


def remove_idle_copies(store: SnapshotStore, work_tree: bytes) -> None:
    for name in os.listdir(store.path(b"copies")):
        with contextlib.suppress(OSError, Failure):  # it stays, and is no reason to refuse a job
            _remove_if_idle(store, name, work_tree)


def _remove_if_idle(store: SnapshotStore, name: bytes, work_tree: bytes) -> None:
    if store.seconds_idle(name) < IDLE_SECONDS:
        return
    copy = FrozenCopy(store.snapshot(name, store.read_manifest(name)))
    if copy.snapshot.work_tree != work_tree:  # the store was moved or copied with its work tree
        return
    with store.locked(), open(copy.snapshot.manifest, "r+b") as manifest:
        if store.seconds_idle(name) < IDLE_SECONDS or not try_exclusive_lock(manifest.fileno()):
            return
        follow_changed_links(copy, "snapshot")  # a node may have failed under the last job
        returning = FileReturn(copy, "snapshot")
        returning.run(compare_contents=True)
        if returning.is_complete:
            copy.remove()
