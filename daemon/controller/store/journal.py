"""Reads what has happened to jobs. Each read is short, so it is made on the controller's loop."""

import json
import sqlite3

from batchyard.daemon.controller.store.reading import decode_job
from batchyard.sched.model.feed import Change, Changes, LogLine
from batchyard.sched.model.job import Job

_MOST_LINES = 1000  # a job may have been requeued without end
_PAGE, _SCANNED = 500, 20_000  # changes that one read gives, and that it looks through
_CHANGES = """SELECT number, time, changes.state, record
    FROM changes CROSS JOIN jobs ON id = job AND jobs.run = changes.run
    WHERE number > :after AND number <= :last AND (:all OR head IN (SELECT value FROM json_each(:jobs)))
    ORDER BY number LIMIT :page"""


def latest_run(database: sqlite3.Connection, job: int) -> Job | None:
    rows = database.execute("SELECT record FROM jobs WHERE id = ? ORDER BY run DESC LIMIT 1", (job,)).fetchall()
    return decode_job(rows[0][0]) if rows else None


def log_lines(database: sqlite3.Connection, job: Job) -> list[LogLine]:
    """The line of its submission, which for a task is filed under its array, and then the latest others."""
    query = """SELECT time, text FROM events WHERE rowid IN (
        SELECT min(rowid) FROM events WHERE job = ?
        UNION SELECT * FROM (SELECT rowid FROM events WHERE job = ? ORDER BY rowid DESC LIMIT ?)) ORDER BY rowid"""
    return [LogLine(*row) for row in database.execute(query, (job.array_id or job.id, job.id, _MOST_LINES))]


def newest_change(database: sqlite3.Connection) -> int:
    return int(database.execute("SELECT max(number) FROM changes").fetchall()[0][0] or 0)


def changes(database: sqlite3.Connection, after: int, jobs: tuple[int, ...]) -> Changes:
    """The next page, of all jobs or of these jobs and arrays."""
    scanned = "SELECT max(number) FROM (SELECT number FROM changes WHERE number > ? ORDER BY number LIMIT ?)"
    last = database.execute(scanned, (after, _SCANNED)).fetchall()[0][0] or after
    rows = database.execute(
        _CHANGES, {"after": after, "last": last, "all": not jobs, "jobs": json.dumps(jobs), "page": _PAGE}
    )
    found = [Change(number, time, state, decode_job(record)) for number, time, state, record in rows]
    return Changes(found, found[-1].number if len(found) == _PAGE else last)
