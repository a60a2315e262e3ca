"""The tables. Records are stored whole, as msgpack with named fields; columns exist only to search by."""

import sqlite3

# Entry N takes a store from version N to N + 1. Append to the list; never change an entry that was released.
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
)
NOT_ENDED = 1e18  # the end_time of a run that is not over


def migrate(database: sqlite3.Connection) -> None:
    version = database.execute("PRAGMA user_version").fetchone()[0]
    for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
        database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")
