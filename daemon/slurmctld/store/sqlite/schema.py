"""The tables, and the migrations between the store's formats.

Records are stored whole, as msgpack with named fields. The other columns exist only to search by.

    jobs           one row for each run of a job; `state` is the last state that the change feed was told
    live           the jobs that are in the controller's memory
    steps          one row for each step of a run
    events         the lines of each job's log
    nodes          what is known of a node beyond slurm.conf, such as a drain and its reason
    entries        associations, QOS, reservations, usage and the like, by their tag and key
    blobs          scripts and environments, by digest
    blob_users     which jobs need which blobs; a purged job has only its rows that are `kept`, for a rerun
    changes        the change feed; `head` is the id of the job's array, or else its own
    skipped_ids    job ids that a restore has passed over
    shared_fields  large fields that an array's tasks have in common (see job_records.py)
    retired_tasks  an index of the array tasks that were purged (see purged_jobs.py)
"""

import sqlite3

FILE = "batchyard.db"
APPLICATION_ID = 0x62797264  # "byrd"
NOT_ENDED = 1e18  # the end_time of a run that is not over

OLDEST_VERSION = 4  # the format of the first release
_OLDEST_SCHEMA = f"""
    PRAGMA application_id = {APPLICATION_ID};
    CREATE TABLE jobs (
        id INTEGER, run INTEGER, array_id INTEGER NOT NULL, uid INTEGER NOT NULL,
        submit_time REAL NOT NULL, end_time REAL NOT NULL, record BLOB NOT NULL, state TEXT,
        PRIMARY KEY (id, run)
    );
    CREATE INDEX jobs_by_array ON jobs (array_id) WHERE array_id;
    CREATE INDEX jobs_by_end ON jobs (end_time);
    CREATE TABLE live (job INTEGER PRIMARY KEY);
    CREATE TABLE steps (job INTEGER, run INTEGER, id INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, run, id));
    CREATE TABLE events (job INTEGER NOT NULL, time REAL NOT NULL, text TEXT NOT NULL);
    CREATE INDEX events_by_job ON events (job);
    CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE entries (kind TEXT, key TEXT, record BLOB NOT NULL, PRIMARY KEY (kind, key)) WITHOUT ROWID;
    CREATE TABLE blobs (digest BLOB PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE blob_users (job INTEGER, digest BLOB, PRIMARY KEY (job, digest)) WITHOUT ROWID;
    CREATE INDEX blob_users_by_digest ON blob_users (digest);
    CREATE TABLE changes (
        number INTEGER PRIMARY KEY, job INTEGER NOT NULL, run INTEGER NOT NULL, head INTEGER NOT NULL,
        state TEXT NOT NULL, time REAL NOT NULL
    );
    CREATE TABLE skipped_ids (last INTEGER NOT NULL);
    """

# Each entry takes a store to the next format. Append to the list, and never change an entry that was released.
# testsuite/stores.py builds a store of each format, and needs an entry for every one here.
MIGRATIONS = (
    """
    ALTER TABLE jobs ADD COLUMN spec BLOB;
    ALTER TABLE jobs ADD COLUMN waiting_for BLOB;
    ALTER TABLE blob_users ADD COLUMN kept INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE shared_fields (digest BLOB PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE retired_tasks (
        array_id INTEGER, failed INTEGER, first INTEGER, job INTEGER, last INTEGER NOT NULL,
        PRIMARY KEY (array_id, failed, first, job)
    ) WITHOUT ROWID;
    """,
)
VERSION = OLDEST_VERSION + len(MIGRATIONS)


def version_of(database: sqlite3.Connection) -> int:
    return int(database.execute("PRAGMA user_version").fetchone()[0])


def begin_creation(database: sqlite3.Connection, version: int = VERSION) -> None:
    """Make the tables of this format in an empty database. The caller commits."""
    _begin_script(database, _OLDEST_SCHEMA + _migrations(OLDEST_VERSION, version), version)


def begin_migration(database: sqlite3.Connection) -> None:
    """Leaves its transaction open, so that the caller can first see whether the result is readable."""
    _begin_script(database, _migrations(version_of(database), VERSION), VERSION)


def _migrations(old_version: int, new_version: int) -> str:
    return "".join(MIGRATIONS[old_version - OLDEST_VERSION : new_version - OLDEST_VERSION])


def _begin_script(database: sqlite3.Connection, script: str, version: int) -> None:
    database.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}")
