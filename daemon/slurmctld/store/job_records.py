"""How a job's record is written to a row of `jobs`, and read back.

The records of an array's tasks mostly have the same spec and the same dependencies. Where one of those two fields is
large, it is stored once in `shared_fields`, and the row has its digest in the column of that name. The records that
are read together share it in memory too.
"""

import sqlite3
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchyard.client.transport.codec import MalformedMessage, decoder, encode
from batchyard.conf.digest import digest
from batchyard.conf.values.dependency import Dependencies
from batchyard.daemon.slurmctld.store.schema import NOT_ENDED
from batchyard.sched.model.job import Job, JobSpec

JOB_COLUMNS = "CAST(jobs.record AS BLOB), jobs.spec, jobs.waiting_for"  # for `JobReader.read`

_LARGE = 1024  # bytes
_PAGE_BYTES = 1 << 20
_FIELDS_REMEMBERED = 32
_NO_SPEC, _NO_DEPENDENCIES = JobSpec(), Dependencies()
_decode_job, _decode_spec, _decode_dependencies = decoder(Job), decoder(JobSpec), decoder(Dependencies)
_SAVE = """INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id, run) DO UPDATE SET end_time = excluded.end_time, record = excluded.record,
        state = excluded.state, spec = excluded.spec, waiting_for = excluded.waiting_for"""


class _Field(NamedTuple):
    value: object
    data: bytes
    digest: bytes


class JobWriter:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._recent: OrderedDict[int, _Field] = OrderedDict()  # by the value's identity, so that it is encoded once

    def save(self, jobs: Iterable[Job]) -> None:
        """Within the caller's transaction."""
        shared: dict[bytes, bytes] = {}
        self._database.executemany(_SAVE, [self._row(job, shared) for job in jobs])
        if shared:
            self._database.executemany("INSERT OR IGNORE INTO shared_fields VALUES (?, ?)", shared.items())

    def _row(self, job: Job, shared: dict[bytes, bytes]) -> tuple[object, ...]:
        spec = self._share(job.spec, shared) if job.array_id else None
        waiting_for = (
            self._share(job.unmet_dependencies, shared) if spec else None
        )  # which is part of the spec, or less
        record = replace(job, spec=_NO_SPEC) if spec else job
        if waiting_for:
            record.unmet_dependencies = _NO_DEPENDENCIES
        columns = job.id, job.run, job.array_id, job.owner.uid, job.submit_time, job.end_time or NOT_ENDED
        return *columns, encode(record), job.shown_state, spec, waiting_for

    def _share(self, value: object, shared: dict[bytes, bytes]) -> bytes | None:
        """The digest under which it is stored, if it is large."""
        if not (field := self._recent.get(id(value))):
            if len(data := encode(value)) < _LARGE:
                return None
            field = self._recent[id(value)] = _Field(value, data, digest(data, 20))
            if len(self._recent) > _FIELDS_REMEMBERED:
                self._recent.popitem(last=False)
        shared[field.digest] = field.data
        return field.digest


class JobReader:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._fields: dict[bytes, _Field] = {}  # by digest
        self._size = 0

    @property
    def is_page_full(self) -> bool:
        """Whether the jobs that were read make a message that is large enough."""
        return self._size >= _PAGE_BYTES

    def read(self, record: bytes, spec: bytes | None, waiting_for: bytes | None) -> Job:
        job: Job = _decode_job(record)
        self._size += len(record)
        if spec:
            job.spec = self._shared(spec, _decode_spec)
        if waiting_for:
            job.unmet_dependencies = self._shared(waiting_for, _decode_dependencies)
        return job

    def _shared(self, name: bytes, decode: Callable[[bytes], Any]) -> Any:
        if not (field := self._fields.get(name)):
            query = "SELECT CAST(record AS BLOB) FROM shared_fields WHERE digest = ?"
            if not (rows := self._database.execute(query, (name,)).fetchall()):
                raise MalformedMessage("the options of an array are missing")
            field = self._fields[name] = _Field(decode(rows[0][0]), rows[0][0], name)
        self._size += len(field.data)
        return field.value
