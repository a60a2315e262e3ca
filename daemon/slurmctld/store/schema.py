"""The tables. Records are stored whole, as msgpack with named fields; columns exist only to search by."""

import sqlite3

FILE = "batchyard.db"
APPLICATION_ID = 0x62797264  # "byrd"

# Entry N takes a store from version N to N + 1. Append to the list; never change an entry that was released.
# testsuite/stores.py builds a store of each version, and needs an entry for every one here.
MIGRATIONS = (
    """
    CREATE TABLE jobs (
        id INTEGER, run INTEGER, array_id INTEGER NOT NULL, uid INTEGER NOT NULL,
        submit_time REAL NOT NULL, end_time REAL NOT NULL, record BLOB NOT NULL,
        PRIMARY KEY (id, run)
    );
    CREATE INDEX jobs_by_array ON jobs (array_id) WHERE array_id;
    CREATE INDEX jobs_by_end ON jobs (end_time);
    CREATE TABLE live (job INTEGER PRIMARY KEY);
    CREATE TABLE steps (job INTEGER, run INTEGER, id INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, run, id));
    CREATE TABLE events (job INTEGER NOT NULL, time REAL NOT NULL, text TEXT NOT NULL);
    CREATE INDEX events_by_job ON events (job);
    CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE blobs (digest BLOB PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE blob_users (job INTEGER, digest BLOB, PRIMARY KEY (job, digest)) WITHOUT ROWID;
    CREATE INDEX blob_users_by_digest ON blob_users (digest);
    """,
    f"""
    PRAGMA application_id = {APPLICATION_ID};
    CREATE TABLE skipped_ids (last INTEGER NOT NULL);
    """,
    """
    CREATE TABLE entries (kind TEXT, key TEXT, record BLOB NOT NULL, PRIMARY KEY (kind, key)) WITHOUT ROWID;
    """,
    """
    ALTER TABLE jobs ADD COLUMN state TEXT;
    CREATE TABLE changes (
        number INTEGER PRIMARY KEY, job INTEGER NOT NULL, run INTEGER NOT NULL, head INTEGER NOT NULL,
        state TEXT NOT NULL, time REAL NOT NULL
    );
    """,
    """
    ALTER TABLE jobs ADD COLUMN spec BLOB;
    ALTER TABLE jobs ADD COLUMN waiting_for BLOB;
    CREATE TABLE shared_fields (digest BLOB PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE retired_tasks (
        array_id INTEGER, failed INTEGER, first INTEGER, job INTEGER, last INTEGER NOT NULL,
        PRIMARY KEY (array_id, failed, first, job)
    ) WITHOUT ROWID;
    """,
)
VERSION = len(MIGRATIONS)
NOT_ENDED = 1e18  # the end_time of a run that is not over


def version_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def begin_migration(database: sqlite3.Connection, target: int = VERSION) -> None:
    """Leaves its transaction open, so that the caller can first see whether the result is readable."""
    scripts = "".join(MIGRATIONS[version_of(database) : target])
    database.executescript(f"BEGIN; {scripts}; PRAGMA user_version = {target}")
