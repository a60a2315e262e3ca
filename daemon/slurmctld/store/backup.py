"""Backs a store up, and restores one. `batchyard` runs this as a program: VERB STATE_FOLDER FILE SLURM_USER."""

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
from batchyard.daemon.slurmctld.store import files, reading
from batchyard.daemon.slurmctld.store.reading import StoreError
from batchyard.daemon.slurmctld.store.schema import FILE
from batchyard.daemon.slurmctld.store.store import Store
from batchyard.sched.model.events import LogEvent, SaveJob, SaveNode, StoredState, StoreWrite

SKIPPED_IDS = 1_000_000  # more than will have been handed out since a backup
_STOP_IT = "slurmctld is running: stop it first; jobs run on without it"


def backup(folder: str, target: str, slurm_user: str = "root") -> Iterator[str]:
    path = os.path.join(folder, FILE)
    os.stat(path)
    if os.path.realpath(target) in files.parts(os.path.realpath(path)):
        raise StoreError(f"{target} is the store itself")
    if os.path.exists(target) and not os.path.isfile(target):
        raise StoreError(f"{target} is not a regular file")
    with _lock(folder, slurm_user) as stopped, reading.explained(path):
        if not stopped and files.on_network(folder):
            raise StoreError(f"on a network file system nothing else can read the store while {_STOP_IT}")
        source = reading.at_rest(path) if stopped else reading.read_only(path)
        with closing(source), files.replacing(target) as fresh:
            _copy(source, fresh, target)
            reading.examine(fresh)  # so that a damaged store never takes the place of a good copy
    yield f"copied {path} to {target}"


def restore(folder: str, source: str, slurm_user: str = "root") -> Iterator[str]:
    path = os.path.join(folder, FILE)
    if not os.path.isfile(source):
        raise StoreError(f"there is no file {source}")
    if not os.path.isdir(folder):
        owner = _owner(slurm_user)  # before anything is made, in case there is no such user
        os.makedirs(folder)
        if owner:
            os.chown(folder, owner.pw_uid, owner.pw_gid)
    with _lock(folder, slurm_user) as stopped, files.replacing(path) as fresh:
        if not stopped:
            raise StoreError(f"the store cannot be replaced while {_STOP_IT}")
        with reading.explained(source, "Choose another copy"):
            reading.examine(source)
            with closing(reading.at_rest(source)) as database:
                _copy(database, fresh, path)
        with closing(Store(os.path.dirname(fresh))) as store:
            stored = store.load()
            last = max(stored.last_job_id, _last_id(path)) + SKIPPED_IDS
            store.database.execute("INSERT INTO skipped_ids VALUES (?)", (last,))
            # Past any change of the old store, so that a reader's cursor still comes before all that is new.
            store.database.execute("INSERT INTO changes VALUES (?, 0, 0, 0, '', 0)", (time.time_ns() // 1000,))
            store.commit(_precautions(stored, time.time()), {})
        _give_to_controller(folder, slurm_user, fresh)
        if present := list(filter(os.path.lexists, files.parts(path))):
            aside = tempfile.mkdtemp(prefix="replaced-", dir=folder)
            for part in present:
                os.rename(part, os.path.join(aside, os.path.basename(part)))
    yield f"restored {path} from {source}; job ids go on from {last + 1}"
    if present:
        yield f"the store that it replaces is in {aside}"
    if unfinished := sum(not job.finished for job in stored.jobs):
        yield f"its {unfinished} unfinished jobs may have run since, so none of them starts until it is released"


def _precautions(stored: StoredState, now: float) -> Iterator[StoreWrite]:
    """Anything may have happened since the copy was made, and no job is to run twice unasked."""
    for job in stored.jobs:
        if not job.finished:
            job.held = job.held or "user"  # of a running job, this holds its next run
            yield from (SaveJob(job), LogEvent("restored from a backup, and held", job.id, now))
    for name, status in stored.nodes.items():  # as after a reboot: what a node no longer has is not launched again
        yield SaveNode(name, replace(status, incarnation="restored"))


def _last_id(path: str) -> int:
    """Of the store that is being replaced, if it can still be read."""
    with contextlib.suppress(StoreError, OSError), reading.explained(path):
        return (reading.examine(path) or StoredState()).last_job_id
    return 0


def _copy(source: sqlite3.Connection, fresh: str, name: str) -> None:
    """In one read, so that it is of one moment; and into a single file."""
    try:
        with closing(sqlite3.connect(fresh)) as copy:
            copy.execute("PRAGMA locking_mode = EXCLUSIVE")  # it may be on a network file system
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.OperationalError as error:
        raise StoreError(f"cannot copy the store to {name}: {error}") from None


def _owner(slurm_user: str) -> pwd.struct_passwd | None:
    """The user to whom root must give the controller's files, if that is another than root."""
    if os.getuid() != 0:
        return None
    try:
        user = pwd.getpwuid(int(slurm_user)) if slurm_user.isdecimal() else pwd.getpwnam(slurm_user)
    except KeyError:
        raise StoreError(f"SlurmUser={slurm_user} is not a user of this machine") from None
    return user if user.pw_uid != 0 else None


def _give_to_controller(folder: str, slurm_user: str, path: str) -> None:
    """Without a SlurmUser, the controller runs as whoever owns the state folder."""
    if owner := _owner(slurm_user):
        os.chown(path, owner.pw_uid, owner.pw_gid, follow_symlinks=False)
    elif os.getuid() == 0:
        status = os.stat(folder)
        os.chown(path, status.st_uid, status.st_gid, follow_symlinks=False)


@contextlib.contextmanager
def _lock(folder: str, slurm_user: str = "root") -> Iterator[bool]:
    """Holds the controller's lock if it is free, and says whether it was."""
    path = os.path.join(folder, "slurmctld.lock")
    try:
        lock = locking.acquire(path, timeout=0)
    except locking.LockBusy:
        yield False
        return
    try:
        _give_to_controller(folder, slurm_user, path)
        yield True
    finally:
        lock.release()


def main(verb: str, folder: str, file: str, slurm_user: str) -> None:
    os.umask(0o022)  # the folders above a new state folder may come to hold the spool too
    try:
        for line in {"backup": backup, "restore": restore}[verb](folder, file, slurm_user):
            sys.stdout.buffer.write(os.fsencode(f"{line}\n"))
    except StoreError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error.filename or file}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
