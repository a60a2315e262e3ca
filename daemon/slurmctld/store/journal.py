"""Reads what has happened to jobs. Each read is short, so it is made on the controller's loop."""

import json
import sqlite3
from contextlib import closing

from batchyard.daemon.slurmctld.store.job_records import JOB_COLUMNS, JobReader
from batchyard.sched.model.feed import JobChange, JobChanges, JobLogLine
from batchyard.sched.model.job import Job

_MOST_LINES = 1000  # a job may have been requeued without end
_PAGE, _SCANNED = 500, 20_000  # changes that one read gives, and that it looks through
_CHANGES = f"""SELECT number, time, changes.state, {JOB_COLUMNS}
    FROM changes CROSS JOIN jobs ON id = job AND jobs.run = changes.run
    WHERE number > :after AND number <= :last AND (:all OR head IN (SELECT value FROM json_each(:jobs)))
    ORDER BY number LIMIT :page"""


def latest_run(database: sqlite3.Connection, job: int) -> Job | None:
    rows = database.execute(f"SELECT {JOB_COLUMNS} FROM jobs WHERE id = ? ORDER BY run DESC LIMIT 1", (job,)).fetchall()
    return JobReader(database).read(*rows[0]) if rows else None


def log_lines(database: sqlite3.Connection, job: Job) -> list[JobLogLine]:
    """The line of its submission, which for a task is filed under its array, and then the latest others."""
    query = """SELECT time, text FROM events WHERE rowid IN (
        SELECT min(rowid) FROM events WHERE job = ?
        UNION SELECT * FROM (SELECT rowid FROM events WHERE job = ? ORDER BY rowid DESC LIMIT ?)) ORDER BY rowid"""
    return [JobLogLine(*row) for row in database.execute(query, (job.array_id or job.id, job.id, _MOST_LINES))]


def newest_change(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT max(number) FROM changes").fetchall()[0][0] or 0)


def changes(database: sqlite3.Connection, after: int, jobs: tuple[int, ...]) -> JobChanges:
    """The next page, of all jobs or of these jobs and arrays."""
    scanned = "SELECT max(number) FROM (SELECT number FROM changes WHERE number > ? ORDER BY number LIMIT ?)"
    last = database.execute(scanned, (after, _SCANNED)).fetchall()[0][0] or after
    values = {"after": after, "last": last, "all": not jobs, "jobs": json.dumps(jobs), "page": _PAGE}
    reader, found = JobReader(database), list[JobChange]()
    with closing(database.execute(_CHANGES, values)) as rows:
        for number, time, state, *columns in rows:
            found.append(JobChange(number, time, state, reader.read(*columns)))
            if len(found) == _PAGE or reader.is_page_full:
                return JobChanges(found, number)
    return JobChanges(found, last)
