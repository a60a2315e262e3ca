"""Reads finished and unfinished jobs for sacct, a page at a time, so that no read stays open for long."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing

from batchyard.daemon.slurmctld.store.job_records import JOB_COLUMNS, JobReader
from batchyard.daemon.slurmctld.store.reading import decode_step, read_only
from batchyard.daemon.slurmctld.store.store import Store
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.step import HOOKS

_PAGE = 200
_NAMED = """rowid IN (
    SELECT rowid FROM jobs WHERE id IN (SELECT value FROM json_each(:jobs))
    UNION SELECT rowid FROM jobs WHERE array_id AND array_id IN (SELECT value FROM json_each(:jobs)))"""
_ONE_RUN = f"SELECT {JOB_COLUMNS} FROM jobs WHERE id = ? AND run = ?"
_LAST_RUN = "NOT EXISTS (SELECT 1 FROM jobs later WHERE later.id = jobs.id AND later.run > jobs.run)"


def read_history(store: Store, call: ListJobHistory) -> Iterator[JobsReply]:
    if store.exclusive:
        yield from _pages(store.database, call)
        return
    with closing(read_only(store.path)) as database:
        yield from _pages(database, call)


def _pages(database: sqlite3.Connection, call: ListJobHistory) -> Iterator[JobsReply]:
    conditions = {
        _NAMED: call.jobs,
        "uid IN (SELECT value FROM json_each(:uids))": call.uids,
        "end_time >= :since": call.since,
        "submit_time <= :until": call.until is not None,
        _LAST_RUN: not call.every_run,
    }
    where = " AND ".join(condition for condition, applies in conditions.items() if applies) or "1"
    values = {"jobs": json.dumps(call.jobs), "uids": json.dumps(call.uids), "since": call.since, "until": call.until}
    # Sorted here: told to order by id, SQLite would walk the whole table and not the index that narrows it.
    keys = sorted(database.execute(f"SELECT id, run FROM jobs WHERE {where}", values))
    part, reader = JobsReply(), JobReader(database)
    for key in keys:
        part.jobs.append(reader.read(*database.execute(_ONE_RUN, key).fetchall()[0]))
        if call.steps:
            rows = database.execute("SELECT id, record FROM steps WHERE job = ? AND run = ? ORDER BY id", key)
            part.steps.extend(decode_step(record) for step, record in rows if step not in HOOKS)
        if len(part.jobs) == _PAGE or reader.is_page_full:
            yield part
            part, reader = JobsReply(), JobReader(database)
    if part.jobs:
        yield part
