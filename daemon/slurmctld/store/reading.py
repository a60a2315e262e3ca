"""Reads a store, and finds out whether it is sound without changing a byte of it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from urllib.parse import quote

from batchyard.client.transport.codec import MalformedMessage, decoder
from batchyard.conf.digest import digest
from batchyard.daemon.slurmctld.store import files
from batchyard.daemon.slurmctld.store.job_records import JOB_COLUMNS, JobReader
from batchyard.daemon.slurmctld.store.schema import APPLICATION_ID, VERSION, begin_migration, version_of
from batchyard.sched.model.events import AnyEntry, StoredState
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.step import Step

_LOG_MAGIC = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
_LAST_ID = "SELECT max(last) FROM (SELECT max(id) AS last FROM jobs UNION SELECT last FROM skipped_ids)"
_ADVICE = "Restore a copy with `batchyard restore FILE`, or move {path}* away to start with no jobs"

decode_step, _decode_node = decoder(Step), decoder(NodeStatus)
_decode_entry = decoder(AnyEntry)


class StoreError(Exception):
    pass


class _Damage(Exception):
    pass


@contextmanager
def explained(path: str, advice: str = _ADVICE) -> Iterator[None]:
    """Turns whatever goes wrong into a StoreError, and tells damage from a full disk or a missing right."""
    try:
        yield
    except (sqlite3.Error, MalformedMessage, UnicodeError, _Damage) as error:
        if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
            raise StoreError(f"cannot use {path}: {error}") from None
        why = " ".join(str(error).removeprefix("*** in database main ***").split())
        raise StoreError(f"{path} is damaged, and was left as it is: {why}. {advice.format(path=path)}") from None


def blob_digest(data: bytes) -> bytes:
    return digest(data, 20)


def read_only(path: str, options: str = "") -> sqlite3.Connection:
    return sqlite3.connect(f"file:{quote(os.fsencode(path))}?mode=ro&{options}", uri=True, check_same_thread=False)


def at_rest(path: str) -> sqlite3.Connection:
    """For a store that nobody is writing. Unlike a plain reader, it takes no lock and makes no file."""
    log = files.parts(path)[1]
    logged = _start_of(log)
    # In each of these cases SQLite would go on without a word, and without the jobs.
    if not _start_of(path):
        raise _Damage("it is empty" if os.path.exists(path) else "it is missing")
    if logged and logged not in _LOG_MAGIC:
        raise _Damage(f"its latest changes, in {os.path.basename(log)}, are unreadable")
    database = read_only(path, "vfs=unix-none" if logged else "immutable=1")
    database.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index in memory
    return database


def examine(path: str) -> StoredState | None:
    """What the store holds; None if it must be migrated before that can be read. Call it within `explained`."""
    with closing(at_rest(path)) as database:
        version = version_of(database)
        if version > VERSION and database.execute("PRAGMA application_id").fetchone() == (APPLICATION_ID,):
            raise StoreError(
                f"{path} was written by a newer batchyard, and was left as it is: "
                f"its format is {version}, and this one reads up to {VERSION}. Upgrade this one"
            )
        if not 0 < version <= VERSION or not _expected_tables(version) <= _tables(database):
            raise _Damage("it does not have batchyard's tables")
        if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise _Damage(verdict)
        return verified_snapshot(database) if version == VERSION else None


def snapshot(database: sqlite3.Connection) -> StoredState:
    execute = database.execute
    rows = execute(f"SELECT max(run), {JOB_COLUMNS} FROM live JOIN jobs ON id = job GROUP BY id ORDER BY id")
    reader = JobReader(database)
    jobs = [reader.read(*columns) for _, *columns in rows]
    query = "SELECT CAST(record AS BLOB) FROM steps WHERE job = ? AND run = ?"
    steps = [decode_step(row[0]) for job in jobs if job.holds_nodes for row in execute(query, (job.id, job.run))]
    nodes = {name: _decode_node(record) for name, record in execute("SELECT name, CAST(record AS BLOB) FROM nodes")}
    entries = [_decode_entry(record) for (record,) in execute("SELECT CAST(record AS BLOB) FROM entries")]
    return StoredState(jobs, steps, nodes, execute(_LAST_ID).fetchone()[0] or 0, entries)


def verified_snapshot(database: sqlite3.Connection) -> StoredState:
    stored, blobs = snapshot(database), database.execute("SELECT digest, CAST(data AS BLOB) FROM blobs")
    intact = {name for name, data in blobs if name == blob_digest(data or b"")}
    if broken := [job.id for job in stored.jobs if not (job.finished or intact.issuperset(job.payload))]:
        raise _Damage(f"the script or environment of job {broken[0]} is not as it was submitted")
    return stored


def _start_of(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(4)
    except FileNotFoundError:
        return b""


def _tables(database: sqlite3.Connection) -> set[tuple[str, str]]:
    """Each table with each of its columns."""
    return set(database.execute("SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"))


def _expected_tables(version: int) -> set[tuple[str, str]]:
    with closing(sqlite3.connect(":memory:")) as database:
        begin_migration(database, version)
        return _tables(database)
