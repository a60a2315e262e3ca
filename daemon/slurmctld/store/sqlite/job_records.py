"""Writes a job's record to a row of `jobs`, and reads it back.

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
from batchyard.daemon.slurmctld.store.sqlite.schema import NOT_ENDED
from batchyard.sched.model.job import Job, JobSpec

JOB_COLUMNS = "CAST(jobs.record AS BLOB), jobs.spec, jobs.waiting_for"  # the arguments of `JobReader.read`

_MIN_SHARED_BYTES = 1024
_PAGE_BYTES = 1 << 20
_MAX_CACHED_FIELDS = 32
_NO_SPEC = JobSpec()
_NO_DEPENDENCIES = Dependencies()
_SAVE_JOB = """INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id, run) DO UPDATE SET end_time = excluded.end_time, record = excluded.record,
        state = excluded.state, spec = excluded.spec, waiting_for = excluded.waiting_for"""

_decode_job = decoder(Job)
_decode_spec = decoder(JobSpec)
_decode_dependencies = decoder(Dependencies)


class _SharedField(NamedTuple):
    value: object
    data: bytes  # the value, encoded
    digest: bytes  # of the data


class JobWriter:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        # By the id() of the value, so that a value which thousands of tasks share is encoded only once.
        self._cached_fields: OrderedDict[int, _SharedField] = OrderedDict()

    def save(self, jobs: Iterable[Job]) -> None:
        """Within the caller's transaction."""
        shared_fields: dict[bytes, bytes] = {}
        self._database.executemany(_SAVE_JOB, [self._row(job, shared_fields) for job in jobs])
        if shared_fields:
            self._database.executemany("INSERT OR IGNORE INTO shared_fields VALUES (?, ?)", shared_fields.items())

    def _row(self, job: Job, shared_fields: dict[bytes, bytes]) -> tuple[object, ...]:
        record = job
        waiting_for_digest = None
        spec_digest = self._share_if_large(job.spec, shared_fields) if job.array_id else None
        if spec_digest:
            record = replace(job, spec=_NO_SPEC)
            # The unmet dependencies are a part of the spec's, so they can be large only if the spec is.
            waiting_for_digest = self._share_if_large(job.unmet_dependencies, shared_fields)
            if waiting_for_digest:
                record.unmet_dependencies = _NO_DEPENDENCIES
        return (
            job.id,
            job.run,
            job.array_id,
            job.owner.uid,
            job.submit_time,
            job.end_time or NOT_ENDED,
            encode(record),
            job.shown_state,
            spec_digest,
            waiting_for_digest,
        )

    def _share_if_large(self, value: object, shared_fields: dict[bytes, bytes]) -> bytes | None:
        """Add a large value to `shared_fields`, and return its digest."""
        field = self._cached_fields.get(id(value))
        if field is None:
            data = encode(value)
            if len(data) < _MIN_SHARED_BYTES:
                return None
            field = _SharedField(value, data, digest(data, 20))
            self._cached_fields[id(value)] = field
            if len(self._cached_fields) > _MAX_CACHED_FIELDS:
                self._cached_fields.popitem(last=False)
        shared_fields[field.digest] = field.data
        return field.digest


class JobReader:
    """Reads the jobs of one page or one snapshot."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._shared_fields: dict[bytes, _SharedField] = {}  # by digest
        self._bytes_read = 0  # with a shared field counted for every job, as it will be in a message

    @property
    def is_page_full(self) -> bool:
        """Whether the jobs that were read make a message that is large enough."""
        return self._bytes_read >= _PAGE_BYTES

    def read(self, record: bytes, spec_digest: bytes | None, waiting_for_digest: bytes | None) -> Job:
        job: Job = _decode_job(record)
        self._bytes_read += len(record)
        if spec_digest:
            job.spec = self._read_shared_field(spec_digest, _decode_spec)
        if waiting_for_digest:
            job.unmet_dependencies = self._read_shared_field(waiting_for_digest, _decode_dependencies)
        return job

    def _read_shared_field(self, field_digest: bytes, decode: Callable[[bytes], Any]) -> Any:
        field = self._shared_fields.get(field_digest)
        if field is None:
            query = "SELECT CAST(record AS BLOB) FROM shared_fields WHERE digest = ?"
            row = self._database.execute(query, (field_digest,)).fetchone()
            if row is None:
                raise MalformedMessage("the options of an array are missing")
            (data,) = row
            field = _SharedField(decode(data), data, field_digest)
            self._shared_fields[field_digest] = field
        self._bytes_read += len(field.data)
        return field.value


def latest_run(database: sqlite3.Connection, job_id: int) -> Job | None:
    query = f"SELECT {JOB_COLUMNS} FROM jobs WHERE id = ? ORDER BY run DESC LIMIT 1"
    row = database.execute(query, (job_id,)).fetchone()
    return JobReader(database).read(*row) if row else None
