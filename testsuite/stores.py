"""Builds a store of any schema version, as the release that had it wrote one: `python stores.py VERSION DIRECTORY`.

It imports nothing of batchyard's. The tables and the records are spelt out, so they stay as they were whatever becomes
of the code. Never change a version: add the next.
"""

import hashlib
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from msgspec.msgpack import encode

TABLES = {
    # The first release made its tables in four steps, as here. SQLite keeps the text of each statement.
    4: """
    CREATE TABLE jobs (
        id INTEGER, run INTEGER, array_id INTEGER NOT NULL, uid INTEGER NOT NULL,
        submit_time REAL NOT NULL, end_time REAL NOT NULL, record BLOB NOT NULL,
        PRIMARY KEY (id, run)
    );
    CREATE INDEX jobs_by_array ON jobs (array_id) WHERE array_id;
    CREATE INDEX jobs_by_end ON jobs (end_time);
    CREATE TABLE live (job INTEGER PRIMARY KEY);
    CREATE TABLE steps (job INTEGER, run INTEGER, id INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, run, id));
    CREATE TABLE events (job INTEGER NOT NULL, time REAL NOT NULL, text TEXT NOT NULL);
    CREATE INDEX events_by_job ON events (job);
    CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE blobs (digest BLOB PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE blob_users (job INTEGER, digest BLOB, PRIMARY KEY (job, digest)) WITHOUT ROWID;
    CREATE INDEX blob_users_by_digest ON blob_users (digest);

    PRAGMA application_id = 1652126308;
    CREATE TABLE skipped_ids (last INTEGER NOT NULL);

    CREATE TABLE entries (kind TEXT, key TEXT, record BLOB NOT NULL, PRIMARY KEY (kind, key)) WITHOUT ROWID;

    ALTER TABLE jobs ADD COLUMN state TEXT;
    CREATE TABLE changes (
        number INTEGER PRIMARY KEY, job INTEGER NOT NULL, run INTEGER NOT NULL, head INTEGER NOT NULL,
        state TEXT NOT NULL, time REAL NOT NULL
    );
    """,
    5: """
    ALTER TABLE jobs ADD COLUMN spec BLOB;
    ALTER TABLE jobs ADD COLUMN waiting_for BLOB;
    ALTER TABLE blob_users ADD COLUMN kept INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE shared_fields (digest BLOB PRIMARY KEY, record BLOB NOT NULL);
    CREATE TABLE retired_tasks (
        array_id INTEGER, failed INTEGER, first INTEGER, job INTEGER, last INTEGER NOT NULL,
        PRIMARY KEY (array_id, failed, first, job)
    ) WITHOUT ROWID;
    """,
}
NEXT_ID = 1001
NOT_ENDED = 1e18  # in the column end_time
THEN = 1_700_000_000.0  # when every job was submitted

# fmt: off
PROGRAM = {
    "argv": [b"argument"], "search_path": b"/bin", "umask": 0o077, "limits": {"nofile": 256}, "propagate": ["nofile"],
}
SCRIPT = b'#!/bin/sh\necho "$GREETING $1 $SLURM_JOB_ID" $SLURM_ARRAY_TASK_ID\n'
BLOBS = {
    hashlib.blake2b(data, digest_size=20).digest(): data
    for data in (encode(PROGRAM), b"GREETING=hello\0PATH=/usr/bin:/bin\0", SCRIPT)
}
GPU = {"name": "gpu", "type": "a100", "count": 2}
EVERY_REQUEST = {
    "min_nodes": 1, "max_nodes": 2, "node_counts": [1, 2], "ntasks": 4, "ntasks_per_node": 2, "ntasks_per_socket": 2,
    "ntasks_per_core": 1, "ntasks_per_gpu": 1, "cpus_per_task": 2, "cpus_per_gpu": 2, "min_cpus": 2,
    "mem_per_node": 1000, "mem_per_cpu": 100, "mem_per_gpu": 200, "gres_per_job": [GPU], "gres_per_node": [GPU],
    "gres_per_socket": [GPU], "gres_per_task": [GPU], "by_gpus_per_node": True, "nodelist": ["node1"],
    "exclude": ["node3"], "layout": ["node1", "node1"], "constraint": "a&b", "prefer": "c", "tmp_disk": 10,
    "sockets_per_node": 1, "cores_per_socket": 2, "threads_per_core": 1, "exclusive": "USER", "overcommit": True,
    "contiguous": True, "spread": True, "use_min_nodes": True,
}
DEPENDENCIES = {"items": [{"kind": "after", "job": 1, "task": 2, "delay": 60}, {"kind": "singleton"}], "any": True}
EVERY_SPEC = {
    "kind": "detached", "name": "everything", "request": EVERY_REQUEST, "partitions": ["main", "other"],
    "time_limit": 600, "time_min": 60, "begin": THEN, "deadline": THEN + 9000, "nice": 5, "priority": 7, "hold": True,
    "dependencies": DEPENDENCIES, "kill_on_invalid_dependency": True, "array_throttle": 2, "requeue": False,
    "warning": {"signal": 10, "lead": 30, "batch_only": True}, "mail_types": ["END"], "mail_user": "someone",
    "account": "lab", "qos": "high", "wckey": "key", "comment": "caf\u00e9", "admin_comment": "seen", "extra": "more",
    "no_kill": True, "oversubscribe": True, "gres_text": "gpu:a100:2", "tres_bind": "gres/gpu:closest",
    "tres_freq": "gpu:high", "work_dir": b"/caf\xe9", "stdin": b"in", "stdout": b"out", "stderr": b"err",
    "append": True, "command": b"/job.sh", "submit_line": b"sbatch job.sh", "submit_host": "login", "submit_session": 9,
}
EVERY_ALLOCATION = {
    "node": "node1", "tasks": 2, "gres": [GPU | {"indexes": [0, 1]}],
    "resources": {"cpus": b"\x03" + bytes(8) + b"\x01", "memory": 1000, "devices": b"\x03", "counters": {"disk:": 5}},
}
GPU_FRACTION = {
    "node": "node2", "resources": {"parts": [{"device": 1, "name": "shard", "amount": 2, "whole": 8}]},
}
EVERY_JOB = {
    "spec": EVERY_SPEC, "token": b"token", "state": "CANCELLED", "reason": "NodeDown", "held": "admin",
    "waiting_for": DEPENDENCIES, "not_before": THEN, "eligible_time": THEN, "suspend_time": THEN + 2,
    "suspended_for": 5.0, "time_limit": 600, "placement": [EVERY_ALLOCATION, GPU_FRACTION], "starting": True,
    "next_step": 1, "exit": {"signal": 15}, "derived_exit": {"code": 2}, "cancelled_by": 0, "failed_node": "node2",
    "failure": "why", "alerts": ["signal"], "quick_failures": 1,
}
EVERY_STEP = {
    "spec": {
        "name": "train", "request": {"ntasks": 2}, "exact": True, "overlap": True, "external": True,
        "inherit_gres": False, "relative": 1, "distribution": "plane", "plane_size": 2, "pack": True, "time_limit": 60,
        "no_kill": True, "ends_job": True, "tres_bind": "gres/gpu:closest", "stdin": b"in", "stdout": b"out",
        "stderr": b"err", "submit_line": b"srun train", "srun_host": "login", "srun_pid": 9, "parent": -1,
    },
    "placement": [EVERY_ALLOCATION], "token": b"token", "ranks": [[0, 1]], "holds": True, "state": "FAILED",
    "stopping": "FAILED", "end_time": THEN + 60, "exit": {"code": 2}, "failure": "why",
    "usage": {"rss": [3 << 20, [2 << 20, "node1", 1], [1 << 20, "node1", 0]]},
}
NODES = {
    "node1": {"incarnation": "spool/boot"},
    "node2": {"drain": True, "reason": "fan", "reason_uid": 1000, "reason_time": THEN, "comment": "rack 4"},
    "node3": {
        "down": True, "fail": True, "reason": "gone", "extra": "more", "features": ["a"], "weight": 3,
        "devices": [{
            "name": "gpu", "type": "a100", "index": 1, "files": ["/dev/nvidia1"], "cores": [0], "links": [0, -1],
            "flags": ["nvidia_gpu_env"], "uuid": "GPU-1", "model": "a100", "memory": 40960, "fault": "lost",
            "shards": 8, "mps": 100,
        }],
    },
}
LIMITS = {"MaxTRES": {"gres/gpu": 4}, "MaxJobs": {"": 10}}
ENTRIES = {  # by key
    "7": {
        "type": "Association", "id": 7, "cluster": "old", "account": "lab", "user": "someone", "partition": "main",
        "parent": 6, "shares": 3, "priority": 2, "limits": LIMITS, "is_default": True, "qos": ["+high"],
        "default_qos": "high",
    },
    "high": {
        "type": "Qos", "id": 2, "name": "high", "priority": 9, "flags": ["DenyOnLimit"], "limits": LIMITS,
        "limit_factor": 2.0, "usage_factor": 0.5, "usage_threshold": 0.1, "preempt": ["normal"],
        "preempt_mode": ["requeue"], "grace_time": 60, "preempt_exempt_time": 30, "description": "first",
    },
    "lab": {
        "type": "Account", "name": "lab", "description": "vision", "organization": "school",
        "coordinators": ["someone"], "users_coordinate": True,
    },
    "someone": {"type": "User", "name": "someone", "level": 1, "wckeys": ["key"], "default_wckey": "key"},
    "": {"type": "Serials", "association": 7, "qos": 2, "tokens": [b"token"]},
    "qos high": {"type": "Consumption", "name": "qos high", "as_of": THEN, "seconds": {"billing": 60.0}},
    "course": {
        "type": "Reservation", "name": "course", "serial": 1, "start": THEN, "end": THEN + 60, "lead": 5.0,
        "timed": True, "past_ends": [THEN - 60], "flags": ["FLEX"], "users": ["someone"], "groups": ["some"],
        "accounts": ["lab"], "qos": ["high"], "partitions": ["main"], "partition": "main", "features": "a", "cores": 1,
        "gres": {"gpu": 1}, "gres_per_node": {"gpu": 1}, "licenses": {"cad": 1}, "nodes": ["node2"],
        "parts": [{"node": "node2", "resources": {"cpus": b"\x02"}}], "purge_after": 10, "max_start_delay": 20,
        "comment": "weekly",
    },
}
# fmt: on


def records(uid, gid, work_dir):
    """The jobs and the steps. Those from id 4 on are in the controller's memory."""
    owner = {"uid": uid, "gid": gid, "groups": [gid], "name": "someone", "group_names": ["some"]}
    basic_spec = {
        "partitions": ["main"],
        "requeue": True,
        "work_dir": work_dir,
        "stdin": b"/dev/null",
        "stdout": b"%j.out",
    }
    one_cpu = [{"node": "node1", "resources": {"cpus": b"\x01"}}]
    began = {"start_time": THEN + 1, "partition": "main", "placement": one_cpu}
    ended = began | {"end_time": THEN + 66, "cleaned": True}
    array = {"spec": basic_spec | {"name": "array", "array": [[0, 4, 2]]}, "array_id": 7}

    def job(id_, name, **fields):
        common = {"spec": basic_spec | {"name": name}, "owner": owner, "submit_time": THEN, "payload": list(BLOBS)}
        return {"id": id_, **common, **fields}

    def step(job, id_, **fields):
        common = {"spec": {"name": "batch"}, "placement": one_cpu, "start_time": THEN + 1, "payload": list(BLOBS)}
        return {"job": job, "run": 0, "id": id_, **common, "ranks": [[0]], **fields}

    jobs = [
        job(1, "done", **ended, state="COMPLETED"),
        job(2, "everything", **ended | EVERY_JOB),
        job(3, "requeued", **ended, state="REQUEUED"),
        job(3, "requeued", **ended, run=1, state="FAILED", exit={"code": 3}),
        job(4, "running", **began, state="RUNNING"),
        job(5, "pending", reason="Dependency", waiting_for={"items": [{"kind": "afterok", "job": 4}]}),
        job(6, "held", held="user", reason="JobHeldUser"),
        job(7, "", **array, pending_tasks=[[2, 4, 2]], array_exit={"code": 1}, array_failed=True),
        job(8, "", **array, **ended, task_id=0, state="FAILED", exit={"code": 1}),
        job(9, "completing", **began, end_time=THEN + 66, state="TIMEOUT", completing=True),
    ]
    steps = [
        step(1, -1, state="COMPLETED", end_time=THEN + 66),
        step(2, 0, **EVERY_STEP),
        step(4, -1, unfinished=["node1"]),
    ]
    jobs[-1]["placement"] = [{"node": "node2", "resources": {"cpus": b"\x01"}}]
    return jobs, steps


class _JobRow(NamedTuple):
    """A row of the table `jobs` in version 4."""

    id: int
    run: int
    array_id: int
    uid: int
    submit_time: float
    end_time: float
    record: bytes
    state: str


def _with_shared_spec(row, job, digest):
    """The row with version 5's columns, `spec` and `waiting_for`."""
    if not row.array_id:
        return (*row, None, None)
    return (*row._replace(record=encode(job | {"spec": {}})), digest, None)


def build(version, directory, uid=1000, gid=1000, work_dir=b"/tmp"):
    jobs, steps = records(uid, gid, work_dir)
    live = sorted({job["id"] for job in jobs if job["id"] >= 4})
    runs = [
        _JobRow(
            job["id"],
            job.get("run", 0),
            job.get("array_id", 0),
            uid,
            THEN,
            job.get("end_time", NOT_ENDED),
            encode(job),
            "COMPLETING" if job.get("completing") else job.get("state", "PENDING"),
        )
        for job in jobs
    ]
    rows = {
        "jobs": runs,
        "live": [(job,) for job in live],
        "steps": [(step["job"], step["run"], step["id"], encode(step)) for step in steps],
        "events": [(job["id"], THEN, "submitted by someone") for job in jobs],
        "nodes": [(name, encode(status)) for name, status in NODES.items()],
        "blobs": list(BLOBS.items()),
        "blob_users": [(job, digest) for job in live if job != 8 for digest in BLOBS],
        "skipped_ids": [(NEXT_ID - 1,)],
        "entries": [(entry["type"], key, encode(entry)) for key, entry in ENTRIES.items()],
        "changes": [
            (number, row.id, row.run, row.array_id or row.id, row.state, THEN) for number, row in enumerate(runs, 1)
        ],
    }
    if version >= 5:  # the array's records share their spec
        rows["blob_users"] = [(job, digest, False) for job, digest in rows["blob_users"]]
        spec = encode(jobs[7]["spec"])
        digest = hashlib.blake2b(spec, digest_size=20).digest()
        rows["shared_fields"] = [(digest, spec)]
        rows["jobs"] = [_with_shared_spec(row, job, digest) for row, job in zip(runs, jobs, strict=True)]
    path = Path(directory, "batchyard.db")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600, exist_ok=False)
    with closing(sqlite3.connect(path)) as database, database:
        tables = "".join(script for number, script in TABLES.items() if number <= version)
        database.executescript(f"PRAGMA journal_mode = WAL; BEGIN; {tables} PRAGMA user_version = {version}")
        for table, values in rows.items():
            database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(values[0]))})", values)
    return path


if __name__ == "__main__":
    print(build(int(sys.argv[1]), sys.argv[2]))
