"""Backs a store up, and restores one.

`batchyard` runs this module as a program, since the commands may not import the daemons. Its arguments are
VERB STATE_DIRECTORY FILE SLURM_USER.
"""

import contextlib
import os
import pwd
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from batchyard.client import locking
from batchyard.daemon.slurmctld.store.protocol import StoreError
from batchyard.daemon.slurmctld.store.sqlite import files, snapshot
from batchyard.daemon.slurmctld.store.sqlite.schema import FILE
from batchyard.daemon.slurmctld.store.sqlite.store import SqliteStore
from batchyard.sched.model.events import LogEvent, SaveJob, SaveNode, StoredState, StoreWrite

_SKIPPED_IDS = 1_000_000  # more than will have been handed out since a backup
_STOP_CONTROLLER_FIRST = "slurmctld is running: stop it first; jobs run on without it"


def backup(directory: str, target: str, slurm_user: str = "root") -> Iterator[str]:
    """Yields the lines to print."""
    path = os.path.join(directory, FILE)
    os.stat(path)  # raises if there is no store
    if os.path.realpath(target) in files.database_files(os.path.realpath(path)):
        raise StoreError(f"{target} is the store itself")
    if os.path.exists(target) and not os.path.isfile(target):
        raise StoreError(f"{target} is not a regular file")
    with _try_controller_lock(directory, slurm_user) as is_stopped, snapshot.as_store_error(path):
        if not is_stopped and files.is_on_network(directory):
            raise StoreError(f"on a network file system nothing else can read the store while {_STOP_CONTROLLER_FIRST}")
        source = snapshot.open_offline(path) if is_stopped else snapshot.open_read_only(path)
        with closing(source), files.replace_atomically(target) as new_file:
            _copy_database(source, new_file, target)
            snapshot.verify_file(new_file)  # so that a damaged store never takes the place of a good copy
    yield f"copied {path} to {target}"


def restore(directory: str, source: str, slurm_user: str = "root") -> Iterator[str]:
    """Yields the lines to print."""
    path = os.path.join(directory, FILE)
    if not os.path.isfile(source):
        raise StoreError(f"there is no file {source}")
    if not os.path.isdir(directory):
        _make_state_directory(directory, slurm_user)
    with _try_controller_lock(directory, slurm_user) as is_stopped, files.replace_atomically(path) as new_file:
        if not is_stopped:
            raise StoreError(f"the store cannot be replaced while {_STOP_CONTROLLER_FIRST}")
        with snapshot.as_store_error(source, "Choose another copy"):
            snapshot.verify_file(source)
            with closing(snapshot.open_offline(source)) as database:
                _copy_database(database, new_file, path)
        with closing(SqliteStore(os.path.dirname(new_file))) as store:
            stored = store.load()
            last_job_id = max(stored.last_job_id, _last_job_id(path)) + _SKIPPED_IDS
            store.database.execute("INSERT INTO skipped_ids VALUES (?)", (last_job_id,))
            # The feed goes on from past any change of the old store, so a reader's cursor comes before all that is new.
            store.database.execute("INSERT INTO changes VALUES (?, 0, 0, 0, '', 0)", (time.time_ns() // 1000,))
            store.commit(_prevent_second_runs(stored, time.time()), {})
        _chown_to_controller(directory, slurm_user, new_file)
        old_store = _move_old_store_aside(path)
    yield f"restored {path} from {source}; job ids go on from {last_job_id + 1}"
    if old_store:
        yield f"the store that it replaces is in {old_store}"
    unfinished = [job for job in stored.jobs if not job.finished]
    if unfinished:
        yield f"its {len(unfinished)} unfinished jobs may have run since, so none of them starts until it is released"


def _prevent_second_runs(stored: StoredState, now: float) -> Iterator[StoreWrite]:
    """Anything may have happened since the copy was made, and no job is to run twice unasked."""
    for job in stored.jobs:
        if not job.finished:
            job.held = job.held or "user"  # for a running job, this holds its next run
            yield SaveJob(job)
            yield LogEvent("restored from a backup, and held", job.id, now)
    # Each node looks as if it had rebooted, so that a step which it no longer has is not launched again.
    for name, status in stored.nodes.items():
        yield SaveNode(name, replace(status, incarnation="restored"))


def _last_job_id(path: str) -> int:
    """Of the store that is being replaced, or 0 if that can no longer be read."""
    with contextlib.suppress(StoreError, OSError), snapshot.as_store_error(path):
        stored = snapshot.verify_file(path)
        if stored:
            return stored.last_job_id
    return 0


def _move_old_store_aside(path: str) -> str | None:
    """Returns the directory that now holds it, if there was one."""
    old_files = [file for file in files.database_files(path) if os.path.lexists(file)]
    if not old_files:
        return None
    destination = tempfile.mkdtemp(prefix="replaced-", dir=os.path.dirname(path))
    for file in old_files:
        os.rename(file, os.path.join(destination, os.path.basename(file)))
    return destination


def _copy_database(source: sqlite3.Connection, new_file: str, shown_name: str) -> None:
    """The copy is made in one read, so that it is of one moment, and into a single file."""
    try:
        with closing(sqlite3.connect(new_file)) as copy:
            copy.execute("PRAGMA locking_mode = EXCLUSIVE")  # it may be on a network file system
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.OperationalError as error:
        raise StoreError(f"cannot copy the store to {shown_name}: {error}") from None


def _make_state_directory(directory: str, slurm_user: str) -> None:
    owner = _user_to_chown_to(slurm_user)  # before anything is made, in case there is no such user
    os.makedirs(directory)
    if owner:
        os.chown(directory, owner.pw_uid, owner.pw_gid)


def _user_to_chown_to(slurm_user: str) -> pwd.struct_passwd | None:
    """SlurmUser, if this process is root and SlurmUser is not."""
    if os.getuid() != 0:
        return None
    try:
        user = pwd.getpwuid(int(slurm_user)) if slurm_user.isdecimal() else pwd.getpwnam(slurm_user)
    except KeyError:
        raise StoreError(f"SlurmUser={slurm_user} is not a user of this machine") from None
    return user if user.pw_uid != 0 else None


def _chown_to_controller(directory: str, slurm_user: str, path: str) -> None:
    """Without a SlurmUser, the controller runs as whoever owns the state directory."""
    owner = _user_to_chown_to(slurm_user)
    if owner:
        os.chown(path, owner.pw_uid, owner.pw_gid, follow_symlinks=False)
    elif os.getuid() == 0:
        status = os.stat(directory)
        os.chown(path, status.st_uid, status.st_gid, follow_symlinks=False)


@contextlib.contextmanager
def _try_controller_lock(directory: str, slurm_user: str = "root") -> Iterator[bool]:
    """Hold the controller's lock if it is free. Yields whether it was, which means that the controller is stopped."""
    path = os.path.join(directory, "slurmctld.lock")
    try:
        lock = locking.acquire(path, timeout=0)
    except locking.LockBusy:
        yield False
        return
    try:
        _chown_to_controller(directory, slurm_user, path)
        yield True
    finally:
        lock.release()


def main(verb: str, directory: str, file: str, slurm_user: str) -> None:
    os.umask(0o022)  # the directories above a new state directory may come to hold the spool too
    action = {"backup": backup, "restore": restore}[verb]
    try:
        for line in action(directory, file, slurm_user):
            sys.stdout.buffer.write(os.fsencode(f"{line}\n"))
    except StoreError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error.filename or file}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
