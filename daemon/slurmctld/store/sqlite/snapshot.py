"""Loads the live state from a database, and finds out whether the database is sound without changing a byte of it.

A damaged store is never repaired or passed over, since either could lose jobs silently. It is left as it is, and the
administrator is told what is wrong.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import quote

from batchyard.client.transport.codec import MalformedMessage, decoder
from batchyard.daemon.slurmctld.store.protocol import StoreError, blob_digest
from batchyard.daemon.slurmctld.store.sqlite.files import database_files
from batchyard.daemon.slurmctld.store.sqlite.job_records import JOB_COLUMNS, JobReader
from batchyard.daemon.slurmctld.store.sqlite.schema import (
    APPLICATION_ID,
    OLDEST_VERSION,
    VERSION,
    begin_creation,
    version_of,
)
from batchyard.sched.model.events import AnyEntry, StoredState
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.step import Step

_WAL_MAGIC_NUMBERS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
_PRIMARY_CODE_MASK = 0xFF  # the other bits of an extended result code only refine it
_DEFAULT_ADVICE = "Restore a copy with `batchyard restore FILE`, or move {path}* away to start with no jobs"

_LIVE_JOBS = f"SELECT max(run), {JOB_COLUMNS} FROM live JOIN jobs ON id = job GROUP BY id ORDER BY id"
_LIVE_BLOBS = """SELECT digest, CAST(data AS BLOB) FROM blobs
    WHERE digest IN (SELECT digest FROM live CROSS JOIN blob_users USING (job))"""
_STEPS_OF_RUN = "SELECT CAST(record AS BLOB) FROM steps WHERE job = ? AND run = ?"
_NODES = "SELECT name, CAST(record AS BLOB) FROM nodes"
_ENTRIES = "SELECT CAST(record AS BLOB) FROM entries"
_LAST_JOB_ID = "SELECT max(last) FROM (SELECT max(id) AS last FROM jobs UNION SELECT last FROM skipped_ids)"

decode_step = decoder(Step)
_decode_node = decoder(NodeStatus)
_decode_entry = decoder(AnyEntry)


class _StoreDamaged(Exception):
    """Damage that SQLite itself does not report."""


@contextmanager
def as_store_error(path: str, advice: str = _DEFAULT_ADVICE) -> Iterator[None]:
    """Turn whatever goes wrong into a StoreError, and tell damage from a full disk or a missing permission."""
    try:
        yield
    except (sqlite3.Error, MalformedMessage, UnicodeError, _StoreDamaged) as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & _PRIMARY_CODE_MASK
        if code not in _DAMAGE_CODES:
            raise StoreError(f"cannot use {path}: {error}") from None
        cause = " ".join(str(error).removeprefix("*** in database main ***").split())
        raise StoreError(f"{path} is damaged, and was left as it is: {cause}. {advice.format(path=path)}") from None


def open_read_only(path: str, options: str = "") -> sqlite3.Connection:
    return sqlite3.connect(f"file:{quote(os.fsencode(path))}?mode=ro&{options}", uri=True, check_same_thread=False)


def open_offline(path: str) -> sqlite3.Connection:
    """Open a store that nobody is writing. Unlike a plain reader, this takes no lock and makes no file."""
    wal_path = database_files(path).wal
    wal_magic = _first_bytes(wal_path)
    # In both of these cases SQLite would go on without a word, and without the jobs.
    if not _first_bytes(path):
        raise _StoreDamaged("it is empty" if os.path.exists(path) else "it is missing")
    if wal_magic and wal_magic not in _WAL_MAGIC_NUMBERS:
        raise _StoreDamaged(f"its latest changes, in {os.path.basename(wal_path)}, are unreadable")
    database = open_read_only(path, "vfs=unix-none" if wal_magic else "immutable=1")
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the WAL's index in memory
    return database


def verify_file(path: str) -> StoredState | None:
    """Check a store, and return what it holds, or None if it must be migrated first. Call it in `as_store_error`."""
    with closing(open_offline(path)) as database:
        version = version_of(database)
        if database.execute("PRAGMA application_id").fetchone() == (APPLICATION_ID,):
            _refuse_unknown_format(path, version)
        if not OLDEST_VERSION <= version <= VERSION or not _expected_columns(version) <= _columns(database):
            raise _StoreDamaged("it does not have batchyard's tables")
        (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
        if verdict != "ok":
            raise _StoreDamaged(verdict)
        return load_verified_snapshot(database) if version == VERSION else None


def _refuse_unknown_format(path: str, version: int) -> None:
    if version > VERSION:
        raise StoreError(
            f"{path} was written by a newer batchyard, and was left as it is: "
            f"its format is {version}, and this one reads up to {VERSION}. Upgrade this one"
        )
    if 0 < version < OLDEST_VERSION:
        raise StoreError(
            f"{path} was written before batchyard's first release, and was left as it is: "
            f"its format is {version}, and this one reads from {OLDEST_VERSION} on. Start that release on it once"
        )


def load_snapshot(database: sqlite3.Connection) -> StoredState:
    reader = JobReader(database)
    jobs = [reader.read(*job_columns) for _, *job_columns in database.execute(_LIVE_JOBS)]
    steps: list[Step] = []
    for job in jobs:
        if job.holds_nodes:
            steps.extend(decode_step(record) for (record,) in database.execute(_STEPS_OF_RUN, (job.id, job.run)))
    nodes = {name: _decode_node(record) for name, record in database.execute(_NODES)}
    entries = [_decode_entry(record) for (record,) in database.execute(_ENTRIES)]
    (last_job_id,) = database.execute(_LAST_JOB_ID).fetchone()
    return StoredState(jobs, steps, nodes, last_job_id or 0, entries)


def load_verified_snapshot(database: sqlite3.Connection) -> StoredState:
    """Also checks that every unfinished job has its script and environment, exactly as they were submitted."""
    stored = load_snapshot(database)
    blobs = database.execute(_LIVE_BLOBS)
    intact = {digest for digest, data in blobs if digest == blob_digest(data or b"")}
    for job in stored.jobs:
        if not job.finished and not intact.issuperset(job.payload):
            raise _StoreDamaged(f"the script or environment of job {job.id} is not as it was submitted")
    return stored


def _first_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(4)
    except FileNotFoundError:
        return b""


def _columns(database: sqlite3.Connection) -> set[tuple[str, str]]:
    """Each table's name with the name of each of its columns."""
    return set(database.execute("SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"))


def _expected_columns(version: int) -> set[tuple[str, str]]:
    with closing(sqlite3.connect(":memory:")) as database:
        begin_creation(database, version)
        return _columns(database)
