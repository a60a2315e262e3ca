"""The `Store` protocol on SQLite.

The database is in WAL mode with synchronous commits, so a commit costs one fsync and survives a power cut. sacct's
reads use connections of their own, in threads.

Invariants:
- Whoever opens the store holds the state directory's lock, and so is its only writer.
- Nothing is written to the file until it has been found sound.
- A blob stays for as long as a live job needs it, and is erased soon afterwards, since an environment may hold secrets.
  Only the scripts and programs of batch jobs are kept in the history.
- No commit writes or erases much more than `_MAX_BLOB_BYTES` beyond its own blobs. The rest is deferred work.
"""

import os
import sqlite3
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import lru_cache

from batchyard.client.transport.codec import encode
from batchyard.daemon.slurmctld.store.change_feed import states_entered
from batchyard.daemon.slurmctld.store.protocol import StoreError
from batchyard.daemon.slurmctld.store.sqlite import files, history, job_records, purged_jobs, schema, snapshot
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.events import (
    LogEvent,
    PurgeJob,
    RestoreJob,
    SaveEntry,
    SaveJob,
    SaveNode,
    SavePayloads,
    SaveStep,
    StoredState,
    StoreWrite,
)
from batchyard.sched.model.feed import JobChanges, JobLogLine
from batchyard.sched.model.job import Job
from batchyard.sched.model.job_progress import LookUpPurgedJob, PurgedJobInfo
from batchyard.sched.model.messages import StoredEntry
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.rerun import RecalledJobs
from batchyard.sched.model.step import Step

_MAX_BLOB_BYTES = 2 << 20
_CACHED_BLOBS = 32

_STORED_STATE = "SELECT coalesce(state, '') FROM jobs WHERE id = ? AND run = ?"
_SAVE_STEP = "INSERT INTO steps VALUES (?, ?, ?, ?) ON CONFLICT (job, run, id) DO UPDATE SET record = excluded.record"
_ADD_BLOB_USER = """INSERT INTO blob_users VALUES (?, ?, ?)
    ON CONFLICT (job, digest) DO UPDATE SET kept = kept OR excluded.kept"""
_UNUSED_BLOBS = "SELECT digest FROM blobs WHERE digest NOT IN (SELECT digest FROM blob_users)"
_BLOB_SIZE_IF_UNUSED = """SELECT length(data) FROM blobs
    WHERE digest = ?1 AND NOT EXISTS (SELECT 1 FROM blob_users WHERE digest = ?1)"""


class SqliteStore:
    """See `Store` for what the public methods promise."""

    def __init__(self, directory: str) -> None:
        self.path = os.path.join(directory, schema.FILE)
        # The WAL's shared memory fails on a network file system, so there the store allows no second connection.
        self._is_exclusive = files.is_on_network(directory)
        self._read_cached_blob = lru_cache(maxsize=_CACHED_BLOBS)(self._select_blob)
        self._is_checkpoint_due = False
        with snapshot.as_store_error(self.path):
            _create_if_missing(self.path)
            # What the next `load` returns. Decoding is most of a restart, so the check's result is not thrown away.
            self._preloaded = snapshot.verify_file(self.path)
            self.database = sqlite3.connect(self.path)
            self.database.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if self._is_exclusive else 'NORMAL'}")
            self.database.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")
            self._job_writer = job_records.JobWriter(self.database)
            if not self._preloaded:
                self._preloaded = self._migrate()
            self.database.executescript("PRAGMA journal_mode = WAL; PRAGMA temp_store = MEMORY")
            # The digests that purged jobs have given up. Each blob is erased unless another job still needs it.
            self._released_blobs = deque(digest for (digest,) in self.database.execute(_UNUSED_BLOBS))

    def _migrate(self) -> StoredState:
        """Bring an older store to the current format, or leave it as it is if the result cannot be read."""
        old_version = schema.version_of(self.database)
        with self.database:
            schema.begin_migration(self.database)
            stored = snapshot.load_verified_snapshot(self.database)
            if old_version < purged_jobs.FIRST_INDEXED_VERSION:
                self._job_writer.save(purged_jobs.index_older_store(self.database, stored.jobs))
        return stored

    def close(self) -> None:
        self.database.close()

    # Reading.

    def load(self) -> StoredState:
        stored = self.peek()
        self._preloaded = None
        return stored

    def peek(self) -> StoredState:
        if not self._preloaded:
            with snapshot.as_store_error(self.path):
                self._preloaded = snapshot.load_snapshot(self.database)
        return self._preloaded

    def read_blob(self, digest: bytes) -> bytes:
        return self._read_cached_blob(digest)

    def _select_blob(self, digest: bytes) -> bytes:
        row = self.database.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if not row:
            raise KeyError(digest)
        return bytes(row[0])

    def digests_of(self, job_id: int) -> set[bytes]:
        return {digest for (digest,) in self.database.execute("SELECT digest FROM blob_users WHERE job = ?", (job_id,))}

    @property
    def reads_history_in_threads(self) -> bool:
        return not self._is_exclusive

    def read_history(self, query: ListJobHistory) -> Iterator[JobsReply]:
        if self._is_exclusive:
            yield from history.read_runs(self.database, query)
            return
        with closing(snapshot.open_read_only(self.path)) as database:
            yield from history.read_runs(database, query)

    def latest_run(self, job_id: int) -> Job | None:
        return job_records.latest_run(self.database, job_id)

    def read_job_events(self, job: Job) -> list[JobLogLine]:
        return history.read_job_events(self.database, job)

    def look_up_purged_job(self, question: LookUpPurgedJob) -> PurgedJobInfo:
        with snapshot.as_store_error(self.path):
            return purged_jobs.look_up_purged_job(self.database, question)

    def recall_purged_jobs(self, job_ids: Collection[int]) -> RecalledJobs:
        with snapshot.as_store_error(self.path):
            return purged_jobs.recall_purged_jobs(self.database, job_ids)

    def newest_change(self) -> int:
        return history.newest_change(self.database)

    def read_changes(self, after: int, job_ids: tuple[int, ...]) -> JobChanges:
        return history.read_changes(self.database, after, job_ids)

    # Writing.

    def commit(self, writes: Iterable[StoreWrite], blobs: Mapping[bytes, bytes]) -> None:
        self._preloaded = None
        try:
            if sum(map(len, blobs.values())) > _MAX_BLOB_BYTES:  # a checkpoint would write them all a second time
                self.database.execute("PRAGMA wal_autocheckpoint = 0")
                self._is_checkpoint_due = True
            with self.database:
                self._apply(writes, blobs)
                released_count = self._erase_released_blobs()
        except sqlite3.Error as error:
            raise StoreError(f"cannot write to {self.path}: {error}") from None
        for _ in range(released_count):
            self._released_blobs.popleft()

    def _apply(self, writes: Iterable[StoreWrite], blobs: Mapping[bytes, bytes]) -> None:
        """A batch may save a job or a step many times, so those are gathered, and each is written once."""
        execute = self.database.execute
        jobs: dict[tuple[int, int], Job] = {}
        steps: dict[tuple[int, int, int], Step] = {}
        purged_ids: list[int] = []
        for write in writes:
            match write:
                case SaveJob(job):
                    jobs[job.id, job.run] = job
                case SaveStep(step):
                    steps[step.job, step.run, step.id] = step
                case LogEvent(text, job_id, event_time) if job_id:
                    execute("INSERT INTO events VALUES (?, ?, ?)", (job_id, event_time, text))
                case SavePayloads():
                    self._save_blobs(write, blobs)
                case SaveNode(name, status):
                    execute("REPLACE INTO nodes VALUES (?, ?)", (name, encode(status)))
                case SaveEntry(entry, False):
                    execute("REPLACE INTO entries VALUES (?, ?, ?)", (_tag_of(entry), entry.key, encode(entry)))
                case SaveEntry(entry, True):
                    execute("DELETE FROM entries WHERE kind = ? AND key = ?", (_tag_of(entry), entry.key))
                case PurgeJob(job_id):
                    purged_ids.append(job_id)
                case RestoreJob(job_id):
                    purged_jobs.unindex_restored_job(self.database, job_id)
        if jobs:
            self._save_jobs(jobs.values())
        if steps:
            self.database.executemany(_SAVE_STEP, [(*key, encode(step)) for key, step in steps.items()])
        for job_id in purged_ids:
            self._purge_job(job_id)

    def _save_jobs(self, jobs: Collection[Job]) -> None:
        self._append_to_change_feed(jobs)  # first, since it compares each job with its stored row
        self._job_writer.save(jobs)
        self.database.executemany("INSERT OR IGNORE INTO live VALUES (?)", [(job.id,) for job in jobs])

    def _append_to_change_feed(self, jobs: Iterable[Job]) -> None:
        cursor = self.database.cursor()
        now = time.time()
        changes = []
        for job in jobs:
            row = cursor.execute(_STORED_STATE, (job.id, job.run)).fetchone()
            for state in states_entered(job, row[0] if row else None):
                changes.append((job.id, job.run, job.array_id or job.id, state, now))
        if changes:
            cursor.executemany("INSERT INTO changes VALUES (NULL, ?, ?, ?, ?, ?)", changes)

    def _save_blobs(self, write: SavePayloads, blobs: Mapping[bytes, bytes]) -> None:
        execute_many = self.database.executemany
        execute_many("INSERT OR IGNORE INTO blobs VALUES (?, ?)", [(each, blobs[each]) for each in write.digests])
        execute_many(_ADD_BLOB_USER, [(write.job, each, each in write.kept_in_history) for each in write.digests])

    def _purge_job(self, job_id: int) -> None:
        execute = self.database.execute
        purged_jobs.index_purged_job(self.database, job_id)
        execute("DELETE FROM live WHERE job = ?", (job_id,))
        digests = execute("SELECT digest FROM blob_users WHERE job = ? AND NOT kept", (job_id,)).fetchall()
        execute("DELETE FROM blob_users WHERE job = ? AND NOT kept", (job_id,))
        self._released_blobs.extend(digest for (digest,) in digests)

    def _erase_released_blobs(self) -> int:
        """Returns how many of the released blobs it has dealt with. They stay listed until the commit succeeds."""
        erased_bytes = 0
        for count, digest in enumerate(self._released_blobs):
            if erased_bytes > _MAX_BLOB_BYTES:
                return count
            for (size,) in self.database.execute(_BLOB_SIZE_IF_UNUSED, (digest,)).fetchall():
                self.database.execute("DELETE FROM blobs WHERE digest = ?", (digest,))
                erased_bytes += size
        return len(self._released_blobs)

    @property
    def has_deferred_work(self) -> bool:
        return self._is_checkpoint_due or bool(self._released_blobs)

    def do_deferred_work(self) -> None:
        if self._is_checkpoint_due:
            self._is_checkpoint_due = False
            with suppress(sqlite3.Error):  # as SQLite ignores a failure of its own checkpoints
                self.database.executescript("PRAGMA wal_autocheckpoint = 1000; PRAGMA wal_checkpoint(PASSIVE)")
        else:
            self.commit((), {})  # every commit erases some of the released blobs


def _create_if_missing(path: str) -> None:
    """The file appears whole or not at all, so that an empty one is always a sign of damage."""
    if os.path.lexists(path) or os.path.lexists(files.database_files(path).wal):
        return
    with files.replace_atomically(path) as new_file, closing(sqlite3.connect(new_file)) as database, database:
        schema.begin_creation(database)


def _tag_of(entry: StoredEntry) -> str:
    return str(entry.__struct_config__.tag)
