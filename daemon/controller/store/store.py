"""The one writer of the store."""

import os
import sqlite3
from collections.abc import Iterable, Mapping
from functools import lru_cache

import psutil

from batchyard.client.wire.codec import Malformed, decoder, encode
from batchyard.daemon.controller.store.schema import MIGRATIONS, NOT_ENDED, migrate
from batchyard.sched.model.events import Keep, Note, Retire, SaveJob, SaveNode, SaveStep, Snapshot, Write
from batchyard.sched.model.job import Job, State
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.step import Step

FILE = "batchyard.db"
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "fuse", "9p")

decode_job, decode_step, _decode_node = decoder(Job), decoder(Step), decoder(NodeStatus)


class StoreError(Exception):
    pass


def _on_network(folder: str) -> bool:
    folder = os.path.join(os.path.realpath(folder), "")
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.startswith(os.path.join(each.mountpoint, ""))]
    return bool(mounts) and max(mounts, key=lambda each: len(each.mountpoint)).fstype.startswith(_NETWORK_FILESYSTEMS)


class Store:
    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, FILE)
        self.exclusive = _on_network(folder)  # WAL's shared memory does not work there, so no second connection can
        self.blob = lru_cache(maxsize=32)(self._read_blob)
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600))
        try:
            self.database = sqlite3.connect(self.path)
            self.database.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if self.exclusive else 'NORMAL'}")
            if (version := self.database.execute("PRAGMA user_version").fetchone()[0]) > len(MIGRATIONS):
                raise StoreError(f"{self.path} was written by a newer batchyard (format {version}): upgrade this one")
            self.database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON"
            )
            migrate(self.database)
        except sqlite3.Error as error:
            raise self._unreadable(error) from None

    def load(self) -> Snapshot:
        execute = self.database.execute
        try:
            rows = execute("SELECT record, max(run) FROM live JOIN jobs ON id = job GROUP BY id ORDER BY id")
            jobs = [decode_job(record) for record, _ in rows]
            query = "SELECT record FROM steps WHERE job = ? AND run = ?"
            steps = [
                decode_step(row[0]) for job in jobs if job.holds_nodes for row in execute(query, (job.id, job.run))
            ]
            nodes = {name: _decode_node(record) for name, record in execute("SELECT name, record FROM nodes")}
            return Snapshot(jobs, steps, nodes, execute("SELECT max(id) FROM jobs").fetchone()[0] or 0)
        except (sqlite3.Error, Malformed) as error:
            raise self._unreadable(error) from None

    def clear(self, now: float) -> None:
        """Cancels every unfinished job and forgets the nodes' states. The history and the ids stay."""
        stored, writes = self.load(), list[Write]()
        for step in filter(lambda step: step.unfinished, stored.steps):
            step.state, step.end_time, step.unfinished = State.CANCELLED, now, ()
            writes.append(SaveStep(step))
        for job in stored.jobs:
            if not job.finished:
                job.state, job.end_time, job.completing = State.CANCELLED, now, False
            writes += [SaveJob(job), Retire(job.id)]
        self.commit([*writes, *(SaveNode(name, NodeStatus()) for name in stored.nodes)], {})

    def commit(self, writes: Iterable[Write], blobs: Mapping[bytes, bytes]) -> None:
        """All of them, durably, or none."""
        jobs: dict[tuple[int, int], Job] = {}
        steps: dict[tuple[int, int, int], Step] = {}
        retired: list[int] = []
        execute, many = self.database.execute, self.database.executemany
        try:
            with self.database:
                for write in writes:
                    match write:
                        case SaveJob(job):
                            jobs[job.id, job.run] = job
                        case SaveStep(step):
                            steps[step.job, step.run, step.id] = step
                        case Note(text, job_id, time) if job_id:
                            execute("INSERT INTO events VALUES (?, ?, ?)", (job_id, time, text))
                        case Keep(job_id, digests):
                            many("INSERT OR IGNORE INTO blobs VALUES (?, ?)", [(d, blobs[d]) for d in digests])
                            many("INSERT OR IGNORE INTO blob_users VALUES (?, ?)", [(job_id, d) for d in digests])
                        case SaveNode(name, status):
                            execute("REPLACE INTO nodes VALUES (?, ?)", (name, encode(status)))
                        case Retire(job_id):
                            retired.append(job_id)
                if jobs:
                    many(_SAVE_JOB, [_job_row(job) for job in jobs.values()])
                    many("INSERT OR IGNORE INTO live VALUES (?)", [key[:1] for key in jobs])
                if steps:
                    many(_SAVE_STEP, [(*key, encode(step)) for key, step in steps.items()])
                for job_id in retired:
                    self._retire(job_id)
        except sqlite3.Error as error:
            raise StoreError(f"cannot write to {self.path}: {error}") from None

    def close(self) -> None:
        self.database.close()

    def _retire(self, job: int) -> None:
        execute = self.database.execute
        execute("DELETE FROM live WHERE job = ?", (job,))
        digests = execute("SELECT digest FROM blob_users WHERE job = ?", (job,)).fetchall()
        execute("DELETE FROM blob_users WHERE job = ?", (job,))
        unused = "DELETE FROM blobs WHERE digest = ?1 AND NOT EXISTS (SELECT 1 FROM blob_users WHERE digest = ?1)"
        self.database.executemany(unused, digests)

    def _read_blob(self, digest: bytes) -> bytes:
        row = self.database.execute("SELECT data FROM blobs WHERE digest = ?", (digest,)).fetchone()
        if not row:
            raise KeyError(digest)
        return bytes(row[0])

    def _unreadable(self, error: Exception) -> StoreError:
        return StoreError(f"cannot read {self.path}: {error}. Restore a copy, or move it away to start with no jobs")


_SAVE_JOB = """INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id, run) DO UPDATE SET end_time = excluded.end_time, record = excluded.record"""
_SAVE_STEP = "INSERT INTO steps VALUES (?, ?, ?, ?) ON CONFLICT (job, run, id) DO UPDATE SET record = excluded.record"


def _job_row(job: Job) -> tuple[object, ...]:
    return job.id, job.run, job.array_id, job.owner.uid, job.submit_time, job.end_time or NOT_ENDED, encode(job)
