"""Reads what has happened to jobs: their runs for sacct, their logs, and the change feed.

No statement stays open between two pages, because an open read keeps SQLite from recycling its write-ahead log.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing

from batchyard.daemon.slurmctld.store.sqlite.job_records import JOB_COLUMNS, JobReader
from batchyard.daemon.slurmctld.store.sqlite.snapshot import decode_step
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.feed import JobChange, JobChanges, JobLogLine
from batchyard.sched.model.job import Job
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.step import HOOKS

_RUNS_PER_PAGE = 200
_CHANGES_PER_PAGE = 500
_CHANGES_SCANNED_PER_PAGE = 20_000  # bounds a read for some jobs among the changes of many others
_MAX_LOG_LINES = 1000  # a job may have been requeued without end

_IS_NAMED = """rowid IN (
    SELECT rowid FROM jobs WHERE id IN (SELECT value FROM json_each(:jobs))
    UNION SELECT rowid FROM jobs WHERE array_id AND array_id IN (SELECT value FROM json_each(:jobs)))"""
_IS_LATEST_RUN = "NOT EXISTS (SELECT 1 FROM jobs later WHERE later.id = jobs.id AND later.run > jobs.run)"
_READ_RUN = f"SELECT {JOB_COLUMNS} FROM jobs WHERE id = ? AND run = ?"
_READ_EARLIER_JOBS = f"""SELECT id, {JOB_COLUMNS} FROM jobs
    WHERE id < :before AND array_id IN (0, id) AND {_IS_LATEST_RUN}
        AND (:all OR uid IN (SELECT value FROM json_each(:uids)))
    ORDER BY id DESC LIMIT :page"""
_READ_STEPS = "SELECT id, record FROM steps WHERE job = ? AND run = ? ORDER BY id"
_READ_LOG = """SELECT time, text FROM events WHERE rowid IN (
    SELECT min(rowid) FROM events WHERE job = :submitted_as
    UNION SELECT * FROM (SELECT rowid FROM events WHERE job = :job ORDER BY rowid DESC LIMIT :max_lines))
    ORDER BY rowid"""
_LAST_SCANNED_CHANGE = "SELECT max(number) FROM (SELECT number FROM changes WHERE number > ? ORDER BY number LIMIT ?)"
_READ_CHANGES = f"""SELECT number, time, changes.state, {JOB_COLUMNS}
    FROM changes CROSS JOIN jobs ON id = job AND jobs.run = changes.run
    WHERE number > :after AND number <= :last AND (:all OR head IN (SELECT value FROM json_each(:jobs)))
    ORDER BY number LIMIT :page"""


def read_runs(database: sqlite3.Connection, query: ListJobHistory) -> Iterator[JobsReply]:
    if query.only_last:
        yield from _read_last_job(database, query)
        return
    page = JobsReply()
    reader = JobReader(database)
    for run_key in _matching_runs(database, query):
        (row,) = database.execute(_READ_RUN, run_key).fetchall()
        page.jobs.append(reader.read(*row))
        if query.steps:
            steps = database.execute(_READ_STEPS, run_key)
            page.steps.extend(decode_step(record) for step_id, record in steps if step_id not in HOOKS)
        if len(page.jobs) == _RUNS_PER_PAGE or reader.is_page_full:
            yield page
            page = JobsReply()
            reader = JobReader(database)
    if page.jobs:
        yield page


def _read_last_job(database: sqlite3.Connection, query: ListJobHistory) -> Iterator[JobsReply]:
    """A name is only in the record, so the jobs are read from the newest back. Empty pages let other work run."""
    values = {"before": 2**63 - 1, "all": not query.uids, "uids": json.dumps(query.uids), "page": _RUNS_PER_PAGE}
    while rows := database.execute(_READ_EARLIER_JOBS, values).fetchall():
        reader = JobReader(database)
        for job_id, *job_columns in rows:
            job = reader.read(*job_columns)
            if query.name in ("", job.spec.name):
                yield JobsReply([job])
                return
            values["before"] = job_id
        yield JobsReply()


def _matching_runs(database: sqlite3.Connection, query: ListJobHistory) -> list[tuple[int, int]]:
    """The job id and the run of each, in order."""
    conditions = []
    if query.jobs:
        conditions.append(_IS_NAMED)
    if query.uids:
        conditions.append("uid IN (SELECT value FROM json_each(:uids))")
    if query.since:
        conditions.append("end_time >= :since")
    if query.until is not None:
        conditions.append("submit_time <= :until")
    if not query.every_run:
        conditions.append(_IS_LATEST_RUN)
    where = " AND ".join(conditions) or "1"
    values = {
        "jobs": json.dumps(query.jobs),
        "uids": json.dumps(query.uids),
        "since": query.since,
        "until": query.until,
    }
    # Sorted here: told to order by id, SQLite would walk the whole table and not the index that narrows it.
    return sorted(database.execute(f"SELECT id, run FROM jobs WHERE {where}", values))


def read_job_events(database: sqlite3.Connection, job: Job) -> list[JobLogLine]:
    """The submission of a task is filed under its array."""
    values = {"submitted_as": job.array_id or job.id, "job": job.id, "max_lines": _MAX_LOG_LINES}
    return [JobLogLine(time, text) for time, text in database.execute(_READ_LOG, values)]


def newest_change(database: sqlite3.Connection) -> int:
    (number,) = database.execute("SELECT max(number) FROM changes").fetchone()
    return int(number or 0)


def read_changes(database: sqlite3.Connection, after: int, job_ids: tuple[int, ...]) -> JobChanges:
    (last_scanned,) = database.execute(_LAST_SCANNED_CHANGE, (after, _CHANGES_SCANNED_PER_PAGE)).fetchone()
    last_scanned = last_scanned or after
    values = {
        "after": after,
        "last": last_scanned,
        "all": not job_ids,
        "jobs": json.dumps(job_ids),
        "page": _CHANGES_PER_PAGE,
    }
    reader = JobReader(database)
    changes: list[JobChange] = []
    with closing(database.execute(_READ_CHANGES, values)) as rows:
        for number, time, state, *job_columns in rows:
            changes.append(JobChange(number, time, state, reader.read(*job_columns)))
            if len(changes) == _CHANGES_PER_PAGE or reader.is_page_full:
                return JobChanges(changes, last=number)
    return JobChanges(changes, last=last_scanned)
