"""Reads what has happened to jobs. Each read is short, so it is made on the controller's loop."""

import sqlite3

from batchyard.daemon.controller.store.reading import decode_job
from batchyard.sched.model.feed import LogLine
from batchyard.sched.model.job import Job

_MOST_LINES = 1000  # a job may have been requeued without end


def latest_run(database: sqlite3.Connection, job: int) -> Job | None:
    rows = database.execute("SELECT record FROM jobs WHERE id = ? ORDER BY run DESC LIMIT 1", (job,)).fetchall()
    return decode_job(rows[0][0]) if rows else None


def log_lines(database: sqlite3.Connection, job: Job) -> list[LogLine]:
    """The line of its submission, which for a task is filed under its array, and then the latest others."""
    query = """SELECT time, text FROM events WHERE rowid IN (
        SELECT min(rowid) FROM events WHERE job = ?
        UNION SELECT * FROM (SELECT rowid FROM events WHERE job = ? ORDER BY rowid DESC LIMIT ?)) ORDER BY rowid"""
    return [LogLine(*row) for row in database.execute(query, (job.array_id or job.id, job.id, _MOST_LINES))]
