"""The Python API: docs/user/python.md is its manual."""

import contextlib
import os
import pwd
import re
import time
import warnings
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from batchyard.client import submitting
from batchyard.client.following import newest_change, next_changes
from batchyard.client.public import Batch, Error, Event, Job, State, StrPath
from batchyard.client.rpc_client import RpcClient as Connection
from batchyard.client.transport.loop import EventLoop
from batchyard.client.watch import JobKey, JobWatch, format_job_key, job_keys, look_up_jobs
from batchyard.conf.location import conf_in, named_conf
from batchyard.conf.values import ranges
from batchyard.sched.model import calls
from batchyard.sched.model import job as core
from batchyard.sched.model.feed import UNFINISHED_STATES, JobChange
from batchyard.sched.model.filenames import batch_path
from batchyard.sched.model.replies import ALREADY_DONE, BAD_JOB, JobErrors, Refused

__all__ = ["Batch", "Cluster", "Error", "Event", "Job", "State"]

_ID = re.compile(r"([0-9]{1,10})(?:_([0-9]{1,10}))?")
_CURSOR = re.compile(r"([0-9]{1,18})(?:\.([0-9]{1,10}))?")  # the last change that is done, and tasks of the next


class Cluster:
    """The cluster of this slurm.conf or cluster folder, or else the one that commands use.

    It holds nothing open, so threads and forked processes may share it. Every method may raise Error.
    A job's id is like "7", or "7_3" for a task; that of an array stands for all its tasks. A Job stands for its id.
    """

    def __init__(self, conf: StrPath | None = None) -> None:
        named = named_conf() if conf is None else os.fspath(conf)
        self._named = named and os.path.abspath(conf_in(named) if os.path.isdir(named) else named)
        self._connection = Connection(self._named)

    def __repr__(self) -> str:
        return f"Cluster({self._connection.conf!r})"

    @property
    def conf(self) -> Path:
        """Its slurm.conf."""
        return Path(self._connection.conf)

    def submit(self, batch: Batch) -> str:
        """Gives the job's id, once it is on the controller's disk."""
        return self._submit([batch])[0]

    def submit_many(self, batches: Iterable[Batch]) -> list[str]:
        """Far faster than one at a time. If the controller refuses some, the Error has the others' ids."""
        return self._submit(batches)

    def wait(self, *ids: str | int | Job, timeout: float | None = None) -> list[Job]:
        """Gives the jobs once all have finished, well or not. Raises TimeoutError after `timeout` seconds."""
        loop, late = EventLoop(), list[bool]()
        if timeout is not None:
            loop.after(timeout, lambda: late.append(True))
        with _as_error(), contextlib.closing(JobWatch(self._connection, loop, _refs(ids))) as watch:
            loop.run(until=lambda: late or not watch.unfinished)
        if watch.unfinished:
            raise TimeoutError(f"{len(watch.unfinished)} of {len(watch.jobs)} jobs are unfinished after {timeout} s")
        return [_public(key, job) for key, job in watch.jobs.items()]

    def cancel(self, *ids: str | int | Job) -> None:
        """Does not wait for them to end. One that has finished already is left as it is."""
        with _as_error():
            failures = self._connection.call(calls.KillJobs(_refs(ids)), JobErrors).failures
            for _, refusal in failures:
                if refusal.message not in (ALREADY_DONE, BAD_JOB):
                    raise Refused(refusal.message, refusal.detail)
            look_up_jobs(self._connection, [ref for ref, refusal in failures if refusal.message == BAD_JOB])

    def jobs(self, *ids: str | int | Job) -> list[Job]:
        """These jobs as they are now, however long ago they have finished."""
        with _as_error():
            return self._with_reasons(look_up_jobs(self._connection, _refs(ids)))

    def query(self, *, user: str | int | None = None, since: datetime | None = None) -> list[Job]:
        """The unfinished jobs, by id; with `since`, also those that have finished since then."""
        uids = () if user is None else (_uid(str(user)),)
        with _as_error():
            if since is None:
                call = calls.ListJobs(calls.JobFilter(uids=uids, states=UNFINISHED_STATES))
                return [_public(key, job) for key, job in _by_key(self._connection.jobs(call).jobs).items()]
            history = calls.ListJobHistory(uids=uids, since=since.timestamp(), steps=False)
            return self._with_reasons(_by_key(self._connection.jobs(history).jobs))

    def cursor(self) -> str:
        """The present place in the stream of events."""
        with _as_error():
            return str(newest_change(self._connection))

    def events(self, after: str | None = None, *, idle_timeout: float | None = None) -> Iterator[Event]:
        """Every change of a job's state after that cursor, or from now on, in order and once.

        It ends when there has been no event for `idle_timeout` seconds, and else never.
        """
        newest = self.cursor()
        if not (match := _CURSOR.fullmatch(newest if after is None else after)) or int(match[1]) > int(newest):
            raise Error(f"{after!r} is not a cursor of this cluster")
        return self._events(int(match[1]), int(match[2] or 0), int(newest), idle_timeout)

    def _events(self, after: int, seen: int, backlog: int, timeout: float | None) -> Iterator[Event]:
        quiet_since = time.monotonic()
        while True:
            patience = None if timeout is None or after < backlog else quiet_since + timeout - time.monotonic()
            with _as_error():
                if not (page := next_changes(self._connection, after, patience)):
                    return
            for change in page.changes:
                yield from islice(_events_of(change), seen if change.number == after + 1 else 0, None)
                quiet_since = time.monotonic()
            after, seen = page.last, 0

    def _submit(self, batches: Iterable[Batch]) -> list[str]:
        receipt = submitting.submit(self._named, batches)
        ids = [None if job is None else str(job) for job in receipt.jobs]
        for index, problem in receipt.problems.items():
            raise Error(f"batch {index}: {problem}" if len(ids) > 1 else problem, ids)
        for text in receipt.warnings:
            warnings.warn(text, stacklevel=3)
        return list(filter(None, ids))

    def _with_reasons(self, stored: dict[JobKey, core.Job]) -> list[Job]:
        """Why a job waits is worked out when it is asked, and is not in the store."""
        waiting = {core.JobRef(number) for (number, _), job in stored.items() if job.state is core.JobState.PENDING}
        call = calls.ListJobs(calls.JobFilter(tuple(waiting), states=("PENDING",)))
        fresh = _by_key(self._connection.jobs(call).jobs) if waiting else {}
        return [_public(key, fresh.get(key, job)) for key, job in stored.items()]


@contextlib.contextmanager
def _as_error() -> Iterator[None]:
    try:
        yield
    except Refused as refused:
        raise Error(": ".join(filter(None, (refused.message, refused.detail)))) from None


def _refs(ids: Iterable[str | int | Job]) -> tuple[core.JobRef, ...]:
    refs = []
    for each in ids:
        if isinstance(each, Iterable) and not isinstance(each, str | bytes):
            raise TypeError(f"each id is an argument of its own: put * before the {type(each).__name__}")
        if not (match := _ID.fullmatch(each.id if isinstance(each, Job) else str(each))):
            raise Error(f"{each!r:.80} is not a job's id, such as '7' or '7_3'")
        refs.append(core.JobRef(int(match[1]), ranges.parse_ranges(match[2]) if match[2] else ()))
    return tuple(refs)


def _uid(user: str) -> int:
    try:
        return int(user) if user.isascii() and user.isdecimal() and len(user) <= 10 else pwd.getpwnam(user).pw_uid
    except KeyError:
        raise Error(f"there is no user {user!r}") from None


def _by_key(jobs: Iterable[core.Job]) -> dict[JobKey, core.Job]:
    return dict(sorted({key: job for job in jobs for key in job_keys(job)}.items()))


def _events_of(change: JobChange) -> Iterator[Event]:
    job, when = change.job, datetime.fromtimestamp(change.time, UTC)
    submission = change.state == "PENDING" and job.id == job.array_id and not job.run
    keys: list[JobKey] = [(job.id, task) for task in ranges.members(job.spec.array)] if submission else [*job_keys(job)]
    for count, key in enumerate(keys, start=1):
        cursor = str(change.number) if count == len(keys) else f"{change.number - 1}.{count}"
        yield Event(job=_public(key, job, change.state), time=when, cursor=cursor)


def _public(key: JobKey, job: core.Job, state: str = "") -> Job:
    """Given an earlier state, it leaves out what came later."""
    state = state or job.shown_state
    latest = state == job.shown_state
    started = bool(job.start_time) and state != "PENDING"
    ended = latest and job.finished

    def path(pattern: bytes) -> Path | None:
        return Path(os.fsdecode(batch_path(job, pattern))) if started and job.spec.kind is core.JobKind.BATCH else None

    return Job(
        id=format_job_key(key),
        task=key[1],
        name=job.spec.name,
        user=job.owner.name,
        state=State(state),
        reason=job.reason if latest and job.reason != "None" else "",
        exit_code=job.exit.status if started and ended else None,
        restarts=job.run,
        partition=job.partition if started else ",".join(job.spec.partitions),
        nodes=tuple(job.nodes) if started else (),
        submit_time=datetime.fromtimestamp(job.submit_time, UTC),
        start_time=datetime.fromtimestamp(job.start_time, UTC) if started else None,
        end_time=datetime.fromtimestamp(job.end_time, UTC) if ended else None,
        stdout=path(job.spec.stdout),
        stderr=path(job.spec.stderr or job.spec.stdout),
    )
