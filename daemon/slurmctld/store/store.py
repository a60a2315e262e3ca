"""The one writer of the store."""

import os
import sqlite3
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import lru_cache

from batchyard.client.transport.codec import encode
from batchyard.daemon.slurmctld.store import files, outcomes, reading
from batchyard.daemon.slurmctld.store.job_records import JobWriter
from batchyard.daemon.slurmctld.store.reading import StoreError as StoreError
from batchyard.daemon.slurmctld.store.schema import FILE, begin_migration, version_of
from batchyard.sched.model.events import (
    LogEvent,
    PurgeJob,
    SaveEntry,
    SaveJob,
    SaveNode,
    SavePayloads,
    SaveStep,
    StoredState,
    StoreWrite,
)
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.job_progress import LookUpPurgedJob, PurgedJobInfo
from batchyard.sched.model.messages import StoredEntry
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.step import Step

_MAX_BLOB_BYTES = 2 << 20  # a commit that writes or erases more of them leaves the rest of its work to `tidy`


class Store:
    """Its user holds the folder's lock. Nothing is written until the file has been found sound."""

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, FILE)
        self.exclusive = files.on_network(folder)  # WAL's shared memory fails there, so no second connection works
        self.blob = lru_cache(maxsize=32)(self._read_blob)
        with reading.explained(self.path):
            if not any(map(os.path.lexists, files.parts(self.path)[:2])):
                _create(self.path)
            self._checked = reading.examine(self.path)
            self.database = sqlite3.connect(self.path)
            self.database.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if self.exclusive else 'NORMAL'}")
            self.database.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            self._jobs = JobWriter(self.database)
            if not self._checked:
                self._checked = self._migrate()
            self.database.execute("PRAGMA journal_mode = WAL")
            self.database.executescript(_NOTE_CHANGES)
            self._released = deque(digest for (digest,) in self.database.execute(_UNUSED_BLOBS))  # to erase if unused
        self._checkpoint_due = False

    def load(self) -> StoredState:
        checked, self._checked = self._checked, None  # decoding is most of a restart, so it is not done twice
        with reading.explained(self.path):
            return checked or reading.snapshot(self.database)

    def peek(self) -> StoredState:
        """What `load` will give, which the caller must not change."""
        self._checked = self.load()
        return self._checked

    def recall(self, question: LookUpPurgedJob) -> PurgedJobInfo:
        with reading.explained(self.path):
            return outcomes.recall(self.database, question)

    def clear(self, now: float) -> list[int]:
        """Cancels every unfinished job, and returns their ids. Node states go; the history and the ids stay."""
        stored, writes = self.load(), list[StoreWrite]()
        cancelled = [job.id for job in stored.jobs if not job.finished]
        for step in filter(lambda step: step.unfinished_nodes, stored.steps):
            step.state, step.end_time, step.unfinished_nodes = JobState.CANCELLED, now, ()
            writes.append(SaveStep(step))
        for job in stored.jobs:
            if not job.finished:
                job.state, job.end_time, job.completing = JobState.CANCELLED, now, False
            writes += [SaveJob(job), PurgeJob(job.id)]
        self.commit([*writes, *(SaveNode(name, NodeStatus()) for name in stored.nodes)], {})
        return cancelled

    def commit(self, writes: Iterable[StoreWrite], blobs: Mapping[bytes, bytes]) -> None:
        """All of them, durably, or none."""
        jobs: dict[tuple[int, int], Job] = {}
        steps: dict[tuple[int, int, int], Step] = {}
        retired: list[int] = []
        self._checked = None
        execute, many = self.database.execute, self.database.executemany
        try:
            if sum(map(len, blobs.values())) > _MAX_BLOB_BYTES:
                execute("PRAGMA wal_autocheckpoint = 0")
                self._checkpoint_due = True
            with self.database:
                for write in writes:
                    match write:
                        case SaveJob(job):
                            jobs[job.id, job.run] = job
                        case SaveStep(step):
                            steps[step.job, step.run, step.id] = step
                        case LogEvent(text, job_id, time) if job_id:
                            execute("INSERT INTO events VALUES (?, ?, ?)", (job_id, time, text))
                        case SavePayloads(job_id, digests):
                            many("INSERT OR IGNORE INTO blobs VALUES (?, ?)", [(d, blobs[d]) for d in digests])
                            many("INSERT OR IGNORE INTO blob_users VALUES (?, ?)", [(job_id, d) for d in digests])
                        case SaveNode(name, status):
                            execute("REPLACE INTO nodes VALUES (?, ?)", (name, encode(status)))
                        case SaveEntry(entry, False):
                            execute("REPLACE INTO entries VALUES (?, ?, ?)", (*_key(entry), encode(entry)))
                        case SaveEntry(entry, True):
                            execute("DELETE FROM entries WHERE kind = ? AND key = ?", _key(entry))
                        case PurgeJob(job_id):
                            retired.append(job_id)
                if jobs:
                    self._jobs.save(jobs.values())
                    many("INSERT OR IGNORE INTO live VALUES (?)", [key[:1] for key in jobs])
                if steps:
                    many(_SAVE_STEP, [(*key, encode(step)) for key, step in steps.items()])
                for job_id in retired:
                    self._retire(job_id)
                erased = self._erase_released()
        except sqlite3.Error as error:
            raise StoreError(f"cannot write to {self.path}: {error}") from None
        for _ in range(erased):
            self._released.popleft()

    @property
    def untidy(self) -> bool:
        return self._checkpoint_due or bool(self._released)

    def tidy(self) -> None:
        """Does a part of what commits have put off, so that large scripts and environments make no commit long."""
        if not self._checkpoint_due:
            self.commit((), {})
            return
        self._checkpoint_due = False
        with suppress(sqlite3.Error):  # as SQLite ignores a failure of its own checkpoints
            self.database.executescript("PRAGMA wal_autocheckpoint = 1000; PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        self.database.close()

    def _migrate(self) -> StoredState:
        """All of it, or none if the result cannot be read."""
        database, version = self.database, version_of(self.database)
        with database:
            begin_migration(database)
            stored = reading.verified_snapshot(database)
            database.executemany(_NOTE_STATE, [(job.shown_state, job.id, job.run) for job in stored.jobs])
            if version < outcomes.SINCE_VERSION:
                self._jobs.save(outcomes.index_history(database, stored.jobs))
        return stored

    def _retire(self, job: int) -> None:
        execute = self.database.execute
        outcomes.note_retired(self.database, job)
        execute("DELETE FROM live WHERE job = ?", (job,))
        digests = execute("SELECT digest FROM blob_users WHERE job = ?", (job,)).fetchall()
        execute("DELETE FROM blob_users WHERE job = ?", (job,))
        self._released.extend(digest for (digest,) in digests)

    def _erase_released(self) -> int:
        """Says how many of the released blobs it has dealt with."""
        execute, size = self.database.execute, 0
        for count, digest in enumerate(self._released):
            if size > _MAX_BLOB_BYTES:
                return count
            for (length,) in execute(_SIZE_IF_UNUSED, (digest,)).fetchall():
                execute("DELETE FROM blobs WHERE digest = ?", (digest,))
                size += length
        return len(self._released)

    def _read_blob(self, digest: bytes) -> bytes:
        row = self.database.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if not row:
            raise KeyError(digest)
        return bytes(row[0])


def _create(path: str) -> None:
    """Whole or not at all, so that an empty file is always a sign of damage."""
    with files.replacing(path) as fresh, closing(sqlite3.connect(fresh)) as database, database:
        begin_migration(database)


_UNUSED_BLOBS = "SELECT digest FROM blobs WHERE digest NOT IN (SELECT digest FROM blob_users)"
_SIZE_IF_UNUSED = """SELECT length(data) FROM blobs
    WHERE digest = ?1 AND NOT EXISTS (SELECT 1 FROM blob_users WHERE digest = ?1)"""
_NOW = "(julianday('now') - julianday('1970-01-01')) * 86400"
_HEAD = "coalesce(nullif(new.array_id, 0), new.id)"
# A job may be submitted and started in one commit. An array's tasks were all submitted with its own record.
_NOTE_CHANGES = f"""
    PRAGMA temp_store = MEMORY;
    CREATE TEMP TRIGGER added AFTER INSERT ON jobs BEGIN
        INSERT INTO changes SELECT NULL, new.id, new.run, {_HEAD}, 'PENDING', {_NOW}
        WHERE new.run OR new.array_id IN (0, new.id);
        INSERT INTO changes SELECT NULL, new.id, new.run, {_HEAD}, new.state, {_NOW}
        WHERE new.state != 'PENDING';
    END;
    CREATE TEMP TRIGGER changed AFTER UPDATE OF state ON jobs WHEN new.state IS NOT old.state BEGIN
        INSERT INTO changes SELECT NULL, new.id, new.run, {_HEAD}, new.state, {_NOW};
    END"""
# An old store has none, and so the next save of each job would pass for a change.
_NOTE_STATE = "UPDATE jobs SET state = ? WHERE id = ? AND run = ?"
_SAVE_STEP = "INSERT INTO steps VALUES (?, ?, ?, ?) ON CONFLICT (job, run, id) DO UPDATE SET record = excluded.record"


def _key(entry: StoredEntry) -> tuple[str, str]:
    return str(entry.__struct_config__.tag), entry.key
