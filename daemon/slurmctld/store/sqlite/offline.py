"""Reads a store that no controller has open, without taking a lock, making a file or changing a byte.

Nothing keeps a controller from starting meanwhile. What is read counts only if `has_changed` is false afterwards.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing
from functools import cached_property
from typing import NamedTuple

from batchyard.daemon.slurmctld.store.sqlite import files, history, job_records, schema, snapshot
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.events import StoredState
from batchyard.sched.model.feed import JobChanges, JobLogLine
from batchyard.sched.model.job import Job
from batchyard.sched.model.replies import JobsReply


class _FileVersion(NamedTuple):
    inode: int
    size: int
    modified_ns: int


class OfflineStore:
    """Its reads are those of `Store`. Make them within `reading`, and in one thread at a time."""

    def __init__(self, directory: str) -> None:
        self._path = os.path.join(directory, schema.FILE)
        self._first_versions = self._file_versions()

    @property
    def exists(self) -> bool:
        return any(self._first_versions)

    @property
    def has_changed(self) -> bool:
        return self._file_versions() != self._first_versions

    def reading(self) -> AbstractContextManager[None]:
        """Turns whatever goes wrong into a StoreError."""
        return snapshot.as_store_error(self._path)

    def load(self) -> StoredState:
        return snapshot.load_snapshot(self._database)

    def read_blob(self, digest: bytes) -> bytes:
        row = self._database.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if not row:
            raise KeyError(digest)
        return bytes(row[0])

    def read_history(self, query: ListJobHistory) -> Iterator[JobsReply]:
        return history.read_runs(self._database, query)

    def latest_run(self, job_id: int) -> Job | None:
        return job_records.latest_run(self._database, job_id)

    def read_job_events(self, job: Job) -> list[JobLogLine]:
        return history.read_job_events(self._database, job)

    def newest_change(self) -> int:
        return history.newest_change(self._database)

    def read_changes(self, after: int, job_ids: tuple[int, ...]) -> JobChanges:
        return history.read_changes(self._database, after, job_ids)

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = snapshot.open_offline(self._path)
        version = schema.version_of(database)
        if version == schema.VERSION:
            return database
        with closing(database):
            snapshot.verify_file(self._path)  # refuses a format that cannot be migrated
            return _migrated_copy(database)

    def _file_versions(self) -> list[_FileVersion | None]:
        paths = files.database_files(self._path)
        return [_file_version(paths.database), _file_version(paths.wal)]


def _file_version(path: str) -> _FileVersion | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return _FileVersion(status.st_ino, status.st_size, status.st_mtime_ns)


def _migrated_copy(older: sqlite3.Connection) -> sqlite3.Connection:
    """The store itself keeps its format, so that the release which wrote it can still start on it."""
    copy = sqlite3.connect("", check_same_thread=False)  # a private file with no name, which goes when it is closed
    older.backup(copy)
    with copy:
        schema.begin_migration(copy)
    return copy
