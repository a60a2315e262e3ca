"""Backs a store up, and restores one. `batchyard` runs this as a program: VERB STATE_FOLDER FILE."""

import contextlib
import fcntl
import os
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from batchyard.daemon.controller.store import files, reading
from batchyard.daemon.controller.store.reading import StoreError
from batchyard.daemon.controller.store.schema import FILE
from batchyard.daemon.controller.store.store import Store
from batchyard.sched.model.events import Note, SaveJob, SaveNode, Snapshot, Write

SKIPPED_IDS = 1_000_000  # more than will have been handed out since a backup
_STOP_IT = "slurmctld is running: stop it first; jobs run on without it"


def backup(folder: str, target: str) -> Iterator[str]:
    path = os.path.join(folder, FILE)
    os.stat(path)
    if os.path.realpath(target) in files.parts(os.path.realpath(path)):
        raise StoreError(f"{target} is the store itself")
    if os.path.exists(target) and not os.path.isfile(target):
        raise StoreError(f"{target} is not a regular file")
    with _lock(folder) as stopped, reading.explained(path):
        if not stopped and files.on_network(folder):
            raise StoreError(f"on a network file system nothing else can read the store while {_STOP_IT}")
        source = reading.at_rest(path) if stopped else reading.read_only(path)
        with closing(source), files.replacing(target) as fresh:
            _copy(source, fresh, target)
            reading.examine(fresh)  # so that a damaged store never takes the place of a good copy
    yield f"copied {path} to {target}"


def restore(folder: str, source: str) -> Iterator[str]:
    path = os.path.join(folder, FILE)
    if not os.path.isfile(source):
        raise StoreError(f"there is no file {source}")
    os.makedirs(folder, exist_ok=True)
    with _lock(folder) as stopped, files.replacing(path) as fresh:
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
        _give_to_owner(folder, fresh)
        if present := list(filter(os.path.lexists, files.parts(path))):
            aside = tempfile.mkdtemp(prefix="replaced-", dir=folder)
            for part in present:
                os.rename(part, os.path.join(aside, os.path.basename(part)))
    yield f"restored {path} from {source}; job ids go on from {last + 1}"
    if present:
        yield f"the store that it replaces is in {aside}"
    if unfinished := sum(not job.finished for job in stored.jobs):
        yield f"its {unfinished} unfinished jobs may have run since, so none of them starts until it is released"


def _precautions(stored: Snapshot, now: float) -> Iterator[Write]:
    """Anything may have happened since the copy was made, and no job is to run twice unasked."""
    for job in stored.jobs:
        if not job.finished:
            job.held = job.held or "user"  # of a running job, this holds its next run
            yield from (SaveJob(job), Note("restored from a backup, and held", job.id, now))
    for name, status in stored.nodes.items():  # as after a reboot: what a node no longer has is not launched again
        yield SaveNode(name, replace(status, incarnation="restored"))


def _last_id(path: str) -> int:
    """Of the store that is being replaced, if it can still be read."""
    with contextlib.suppress(StoreError, OSError), reading.explained(path):
        return (reading.examine(path) or Snapshot()).last_job_id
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


def _give_to_owner(folder: str, path: str) -> None:
    """The controller may run as SlurmUser."""
    if os.getuid() == 0:
        owner = os.stat(folder)
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


@contextlib.contextmanager
def _lock(folder: str) -> Iterator[bool]:
    """Holds the controller's lock if it is free, and says whether it was."""
    path = os.path.join(folder, "slurmctld.lock")
    with open(path, "a", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o600)) as lock:
        _give_to_owner(folder, path)
        free = False
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = True
        yield free


def main(verb: str, folder: str, file: str) -> None:
    try:
        for line in {"backup": backup, "restore": restore}[verb](folder, file):
            sys.stdout.buffer.write(os.fsencode(f"{line}\n"))
    except StoreError as error:
        sys.exit(str(error))
    except OSError as error:
        sys.exit(f"{error.filename or file}: {error.strerror}")


if __name__ == "__main__":
    main(*sys.argv[1:])
