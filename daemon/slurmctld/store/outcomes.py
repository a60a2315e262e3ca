"""Tells the core what became of jobs that have left its memory. Each read is short, so it is made on the loop.

A job is found by its id. An array's tasks are found in `retired_tasks`, which gets a row for each of the array's
records as that leaves memory, and can then no longer be requeued. A row spans several tasks if they were cancelled
together before they started.
"""

import sqlite3
from collections.abc import Iterator

from batchyard.client.transport.codec import decoder
from batchyard.conf.records import Record
from batchyard.conf.values import ranges
from batchyard.conf.values.ranges import Ranges
from batchyard.daemon.slurmctld.store.journal import latest_run
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.job_progress import JobProgress, LookUpPurgedJob, PurgedJobInfo, array_began, progress_of

SINCE_VERSION = 5
_RUNS_PER_PAGE = 2000
_RUNS_PER_RECORD = 20  # that take as long as reading one record
_LAST_RECORD = "SELECT array_id, CAST(record AS BLOB) FROM jobs WHERE id = ? ORDER BY run DESC LIMIT 1"
_ADD = "INSERT OR IGNORE INTO retired_tasks VALUES (?, ?, ?, ?, ?)"
_SINGLE = "SELECT job FROM retired_tasks WHERE array_id = ?1 AND failed IN (0, 1) AND first = ?2"
_SPANNING = """SELECT job FROM retired_tasks WHERE array_id = ?1 AND failed = 1 AND first < ?2 AND last >= ?2
    ORDER BY first DESC"""
_FAILURES = """SELECT first, job, last FROM retired_tasks WHERE array_id = ? AND failed = 1 AND (first, job) > (?, ?)
    ORDER BY first, job LIMIT ?"""


class _Tasks(Record, frozen=True):
    """The part of a job's record that is indexed."""

    id: int
    state: JobState = JobState.PENDING
    task_id: int | None = None
    pending_tasks: Ranges = ()


_decode_tasks = decoder(_Tasks)


def note_retired(database: sqlite3.Connection, job_id: int) -> None:
    for array_id, record in database.execute(_LAST_RECORD, (job_id,)).fetchall():
        if array_id:
            database.execute(_ADD, _row(array_id, record))


def index_history(database: sqlite3.Connection, live: list[Job]) -> list[Job]:
    """Fills the table for an older store. Returns the live arrays' heads, which it has told of retired failures."""
    query = """SELECT array_id, CAST(record AS BLOB), max(run) FROM jobs
        WHERE array_id AND id NOT IN (SELECT job FROM live) GROUP BY id"""
    database.executemany(_ADD, (_row(array_id, record) for array_id, record, _ in database.execute(query)))
    heads = [job for job in live if job.id == job.array_id and _any_failed(database, job.id)]
    for head in heads:
        head.array_purged_exit = head.array_exit
    return heads


def recall(database: sqlite3.Connection, question: LookUpPurgedJob) -> PurgedJobInfo:
    job, task = latest_run(database, question.job), question.task
    if not job:
        return PurgedJobInfo(question)
    if job.id != job.array_id:
        return PurgedJobInfo(question, progress_of(job))
    if task is not None and ranges.contains(job.spec.array, task):
        return PurgedJobInfo(question, next(map(progress_of, _records_with(database, job.id, task)), None))
    whole = JobProgress(array_began(job), True, _any_failed(database, job.id))
    if not question.failures_after:
        return PurgedJobInfo(question, whole)
    failures, cost = list[Ranges](), 0
    page = database.execute(_FAILURES, (job.id, *question.failures_after, _RUNS_PER_PAGE)).fetchall()
    for first, job_id, last in page:
        bundle = latest_run(database, job_id) if last > first else None
        failures.append(bundle.pending_tasks if bundle else ((first, last, 1),))
        cost += _RUNS_PER_RECORD + len(bundle.pending_tasks) if bundle else 1
        if cost >= _RUNS_PER_PAGE:
            return PurgedJobInfo(question, whole, job.spec.array, tuple(failures), (first, job_id))
    return PurgedJobInfo(question, whole, job.spec.array, tuple(failures))


def _row(array_id: int, record: bytes) -> tuple[int, bool, int, int, int]:
    tasks: _Tasks = _decode_tasks(record)
    if tasks.pending_tasks:
        first, last = tasks.pending_tasks[0][0], tasks.pending_tasks[-1][1]
    else:
        first = last = tasks.task_id or 0
    return array_id, tasks.state is not JobState.COMPLETED, first, tasks.id, last


def _any_failed(database: sqlite3.Connection, array_id: int) -> bool:
    query = "SELECT 1 FROM retired_tasks WHERE array_id = ? AND failed = 1 LIMIT 1"
    return bool(database.execute(query, (array_id,)).fetchall())


def _records_with(database: sqlite3.Connection, array_id: int, task: int) -> Iterator[Job]:
    for query in (_SINGLE, _SPANNING):
        for (job_id,) in database.execute(query, (array_id, task)).fetchall():
            job = latest_run(database, job_id)
            if job and (job.task_id == task or ranges.contains(job.pending_tasks, task)):
                yield job
