"""The records of the Python API. They are public, and may only gain fields and states."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from pathlib import Path

StrPath = str | os.PathLike[str]


class Error(Exception):
    """A request was not carried out. After `submit_many`, `submitted` has each batch's id, or None if it has none."""

    def __init__(self, message: str, submitted: Sequence[str | None] = ()) -> None:
        super().__init__(message)
        self.submitted = list(submitted)


@dataclass(frozen=True)
class Batch:
    """A job to submit. The fields are named after sbatch's options, and beat the script's #SBATCH lines.

    The command is a script's text or a line of shell (a str), a script's file (a Path), or a program with its
    arguments (a list).
    """

    command: StrPath | Sequence[StrPath]
    _: KW_ONLY
    args: Sequence[StrPath] = ()
    name: str | None = None
    partition: str | None = None
    account: str | None = None
    nodes: int | None = None
    ntasks: int | None = None
    cpus_per_task: int | None = None
    gpus: float | str | None = None  # a count, a fraction, or "type:count"
    mem: int | str | None = None  # on each node: MiB, or a size such as "8G"
    time: timedelta | str | None = None
    array: Collection[int] | str | None = None
    dependency: str | None = None
    chdir: StrPath | None = None
    output: StrPath | None = None
    error: StrPath | None = None
    retry: int | None = None
    snapshot: bool = False
    container_image: str | None = None
    notify: str | Sequence[str] = field(default=(), repr=False)  # one URL or several, which may hold secrets
    env: Mapping[str, str] = field(default_factory=dict)  # on top of this process's variables
    options: Sequence[str] = ()  # any others, as on sbatch's command line


class State(StrEnum):
    PENDING = "PENDING"
    CONFIGURING = "CONFIGURING"  # it has its nodes, and they are powering up
    RUNNING = "RUNNING"
    SUSPENDED = "SUSPENDED"
    COMPLETING = "COMPLETING"
    REQUEUED = "REQUEUED"
    COMPLETED = "COMPLETED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"
    TIMEOUT = "TIMEOUT"
    NODE_FAIL = "NODE_FAIL"
    DEADLINE = "DEADLINE"
    PREEMPTED = "PREEMPTED"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"


_UNFINISHED = frozenset(map(State, ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "COMPLETING", "REQUEUED")))


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A job, or one task of an array, at one moment."""

    id: str  # "7", or "7_3" for a task
    task: int | None = None
    name: str
    user: str
    state: State
    reason: str = ""  # why it waits or has ended, in squeue's words
    exit_code: int | None = None  # as a shell reports it, so 128 + N after a signal
    restarts: int = 0
    partition: str
    nodes: tuple[str, ...] = ()
    submit_time: datetime
    start_time: datetime | None = None
    end_time: datetime | None = None
    stdout: Path | None = None  # these two are known once a batch job has started
    stderr: Path | None = None

    @property
    def finished(self) -> bool:
        return self.state not in _UNFINISHED


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """A job has come to a new state."""

    job: Job
    time: datetime
    cursor: str  # for `Cluster.events`, to go on after this event


@dataclass(frozen=True, slots=True, kw_only=True)
class Cause:
    """The jobs or tasks that failed in the same way."""

    text: str  # the error in their logs, with N for the numbers that vary; or else what their state and exit mean
    state: State
    exit_code: int
    ids: tuple[str, ...]
    nodes: tuple[str, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Diagnosis:
    """What `batchyard why` says of a job or an array."""

    text: str
    causes: tuple[Cause, ...]  # the most frequent first

    def __str__(self) -> str:
        return self.text
