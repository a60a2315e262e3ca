"""Tells the core what became of jobs that have left its memory, for dependencies on them and for their reruns.

A job is found by its id. An array's tasks are found in `retired_tasks`, which gets a row for each of the array's
records when that is purged, and loses it if a rerun restores the record. A row spans several tasks if they were
cancelled together before they started.
"""

import json
import sqlite3
from collections.abc import Collection
from typing import NamedTuple

from batchyard.client.transport.codec import decoder
from batchyard.conf.records import Record
from batchyard.conf.values import ranges
from batchyard.conf.values.ranges import Ranges
from batchyard.daemon.slurmctld.store.sqlite.job_records import JOB_COLUMNS, JobReader, latest_run
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.job_progress import (
    JobProgress,
    LookUpPurgedJob,
    PurgedJobInfo,
    array_start_time,
    progress_of,
)
from batchyard.sched.model.rerun import RecalledJobs

FIRST_INDEXED_VERSION = 5  # the first format that has `retired_tasks`

# The size of a page of failures is counted in ranges of task ids.
_RANGES_PER_PAGE = 2000
_RANGES_PER_RECORD = 20  # reading one job's record takes as long as this many ranges

_LATEST_RECORD = "SELECT array_id, CAST(record AS BLOB) FROM jobs WHERE id = ? ORDER BY run DESC LIMIT 1"
_PURGED_RECORDS = """SELECT array_id, CAST(record AS BLOB), max(run) FROM jobs
    WHERE array_id AND id NOT IN (SELECT job FROM live) GROUP BY id"""
_ADD_ROW = "INSERT OR IGNORE INTO retired_tasks VALUES (?, ?, ?, ?, ?)"
_DELETE_ROW = "DELETE FROM retired_tasks WHERE array_id = ? AND failed = ? AND first = ? AND job = ? AND last = ?"
_PURGED_LATEST_RUN = f"""SELECT {JOB_COLUMNS} FROM jobs
    WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM live WHERE job = ?1) ORDER BY run DESC LIMIT 1"""
_ARRAY_OF_JOB = "SELECT array_id FROM jobs WHERE id = ? AND array_id LIMIT 1"
_OTHER_FAILURE = """SELECT 1 FROM retired_tasks
    WHERE array_id = ? AND failed = 1 AND job NOT IN (SELECT value FROM json_each(?)) LIMIT 1"""
_STARTING_AT_TASK = "SELECT job FROM retired_tasks WHERE array_id = ?1 AND failed IN (0, 1) AND first = ?2"
_SPANNING_TASK = """SELECT job FROM retired_tasks WHERE array_id = ?1 AND failed = 1 AND first < ?2 AND last >= ?2
    ORDER BY first DESC"""
_FAILURES = """SELECT first, job, last FROM retired_tasks WHERE array_id = ? AND failed = 1 AND (first, job) > (?, ?)
    ORDER BY first, job LIMIT ?"""


class _IndexedFields(Record, frozen=True):
    """The part of a job's record that the index needs. Decoding only these is quicker."""

    id: int
    state: JobState = JobState.PENDING
    task_id: int | None = None
    pending_tasks: Ranges = ()


class _IndexRow(NamedTuple):
    array_id: int
    failed: bool
    first_task: int
    job_id: int
    last_task: int


_decode_indexed_fields = decoder(_IndexedFields)


def index_purged_job(database: sqlite3.Connection, job_id: int) -> None:
    for array_id, record in database.execute(_LATEST_RECORD, (job_id,)).fetchall():
        if array_id:
            database.execute(_ADD_ROW, _index_row(array_id, record))


def unindex_restored_job(database: sqlite3.Connection, job_id: int) -> None:
    """Call this before the job is saved again, since its row is worked out from its stored record."""
    for array_id, record in database.execute(_LATEST_RECORD, (job_id,)).fetchall():
        if array_id:
            database.execute(_DELETE_ROW, _index_row(array_id, record))


def recall_purged_jobs(database: sqlite3.Connection, job_ids: Collection[int]) -> RecalledJobs:
    """The jobs are taken to be of one array, if they are of any."""
    array_ids = (
        array_id for job_id in job_ids for (array_id,) in database.execute(_ARRAY_OF_JOB, (job_id,)).fetchall()
    )
    array_id = next(array_ids, None)
    wanted_ids = sorted({*job_ids, array_id} if array_id else set(job_ids))
    reader = JobReader(database)
    rows = (row for job_id in wanted_ids for row in database.execute(_PURGED_LATEST_RUN, (job_id,)).fetchall())
    jobs = tuple(reader.read(*row) for row in rows)
    other_failures = database.execute(_OTHER_FAILURE, (array_id, json.dumps(wanted_ids))).fetchall()
    return RecalledJobs(jobs, has_other_failures=bool(other_failures))


def index_older_store(database: sqlite3.Connection, live_jobs: list[Job]) -> list[Job]:
    """Fill the index during a migration. Returns the live array records that it has changed, for the caller to save."""
    rows = (_index_row(array_id, record) for array_id, record, _ in database.execute(_PURGED_RECORDS))
    database.executemany(_ADD_ROW, rows)
    arrays = [job for job in live_jobs if job.id == job.array_id and _any_task_failed(database, job.id)]
    for array in arrays:
        array.array_purged_exit = array.array_exit
    return arrays


def _index_row(array_id: int, record: bytes) -> _IndexRow:
    job: _IndexedFields = _decode_indexed_fields(record)
    if job.pending_tasks:
        first_task, _, _ = job.pending_tasks[0]
        _, last_task, _ = job.pending_tasks[-1]
    else:
        first_task = last_task = job.task_id or 0
    return _IndexRow(array_id, job.state is not JobState.COMPLETED, first_task, job.id, last_task)


def look_up_purged_job(database: sqlite3.Connection, question: LookUpPurgedJob) -> PurgedJobInfo:
    job = latest_run(database, question.job)
    if not job:
        return PurgedJobInfo(question)
    if job.id != job.array_id:
        return PurgedJobInfo(question, progress_of(job))
    if question.task is not None and ranges.contains(job.spec.array, question.task):
        task = _find_task(database, job.id, question.task)
        return PurgedJobInfo(question, progress_of(task) if task else None)
    progress = JobProgress(array_start_time(job), finished=True, failed=_any_task_failed(database, job.id))
    if not question.failures_after:
        return PurgedJobInfo(question, progress)
    page = _read_failures(database, job.id, question.failures_after)
    return PurgedJobInfo(question, progress, job.spec.array, page.failures, page.next_cursor)


class _FailurePage(NamedTuple):
    failures: tuple[Ranges, ...]
    next_cursor: tuple[int, int] | None  # the first task and the job id of the page's last row, if more may follow


def _read_failures(database: sqlite3.Connection, array_id: int, cursor: tuple[int, int]) -> _FailurePage:
    failures: list[Ranges] = []
    size = 0
    for first_task, job_id, last_task in database.execute(_FAILURES, (array_id, *cursor, _RANGES_PER_PAGE)).fetchall():
        # Only the record knows which tasks between the first and the last it stands for.
        record = latest_run(database, job_id) if last_task > first_task else None
        if record:
            failures.append(record.pending_tasks)
            size += _RANGES_PER_RECORD + len(record.pending_tasks)
        else:
            failures.append(((first_task, last_task, 1),))
            size += 1
        if size >= _RANGES_PER_PAGE:
            return _FailurePage(tuple(failures), (first_task, job_id))
    return _FailurePage(tuple(failures), None)


def _any_task_failed(database: sqlite3.Connection, array_id: int) -> bool:
    query = "SELECT 1 FROM retired_tasks WHERE array_id = ? AND failed = 1 LIMIT 1"
    return bool(database.execute(query, (array_id,)).fetchall())


def _find_task(database: sqlite3.Connection, array_id: int, task_id: int) -> Job | None:
    """The purged record that stands for this task."""
    for query in (_STARTING_AT_TASK, _SPANNING_TASK):
        for (job_id,) in database.execute(query, (array_id, task_id)).fetchall():
            job = latest_run(database, job_id)
            if job and (job.task_id == task_id or ranges.contains(job.pending_tasks, task_id)):
                return job
    return None
