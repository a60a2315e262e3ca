"""The Python API: docs/user/python.md is its manual. Its records are in api_records.py."""

import contextlib
import os
import pwd
import re
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path

from batchyard.client.api_records import Batch, Cause, Diagnosis, Error, Event, Job, State, StrPath
from batchyard.client.api_rerun import rerun_jobs
from batchyard.client.api_submit import submit_batches
from batchyard.client.errors import Failure
from batchyard.client.insight.report import FailureGroup, format_report
from batchyard.client.insight.why import explain
from batchyard.client.rpc_client import HistoryClient
from batchyard.client.transport.loop import EventLoop
from batchyard.client.watch import JobKey, JobWatch, format_job_key, job_keys, look_up_jobs, newest_change, next_changes
from batchyard.conf.location import conf_in, named_conf
from batchyard.conf.values import ranges
from batchyard.conf.values.integers import is_digits
from batchyard.sched.model import calls
from batchyard.sched.model import job as core
from batchyard.sched.model.feed import UNFINISHED_STATES, JobChange
from batchyard.sched.model.filenames import batch_path
from batchyard.sched.model.replies import ALREADY_DONE, BAD_JOB, JobErrors, Refused

__all__ = ["Batch", "Cause", "Cluster", "Diagnosis", "Error", "Event", "Job", "State"]

_JOB_ID = re.compile(r"(?P<job>[0-9]{1,10})(?:_(?P<task>[0-9]{1,10}))?")
# A cursor is the number of the last change that was read in full, and perhaps a count of the events of the next one.
_CURSOR = re.compile(r"(?P<change>[0-9]{1,18})(?:\.(?P<events>[0-9]{1,10}))?")


class Cluster:
    """The cluster of this slurm.conf or cluster directory, or else the one that commands use.

    It holds nothing open, so threads and forked processes may share it. Every method may raise Error.
    A job's id is like "7", or "7_3" for a task; that of an array stands for all its tasks. A Job stands for its id.
    """

    def __init__(self, conf: StrPath | None = None) -> None:
        path = named_conf() if conf is None else os.fspath(conf)
        if path and os.path.isdir(path):
            path = conf_in(path)
        self._named_conf = os.path.abspath(path) if path else None  # None is the personal cluster
        self._client = HistoryClient(self._named_conf)

    def __repr__(self) -> str:
        return f"Cluster({self._client.conf!r})"

    @property
    def conf(self) -> Path:
        """Its slurm.conf."""
        return Path(self._client.conf)

    def submit(self, batch: Batch) -> str:
        """Gives the job's id, once it is on the controller's disk."""
        return self._submit([batch])[0]

    def submit_many(self, batches: Iterable[Batch]) -> list[str]:
        """Far faster than one at a time. If the controller refuses some, the Error has the others' ids."""
        return self._submit(batches)

    def wait(self, *ids: str | int | Job, timeout: float | None = None) -> list[Job]:
        """Gives the jobs once all have finished, well or not. Raises TimeoutError after `timeout` seconds.

        Raises Error once all that are left can never start, as when their dependency has failed.
        """
        loop = EventLoop()
        timed_out = False

        def on_timeout() -> None:
            nonlocal timed_out
            timed_out = True

        if timeout is not None:
            loop.after(timeout, on_timeout)
        with _as_error(), contextlib.closing(JobWatch(self._client, loop, _job_refs(ids))) as watch:
            loop.run(until=lambda: timed_out or watch.is_over)
        if watch.never_starting:
            key, job = next(iter(watch.never_starting.items()))
            raise Error(f"job {format_job_key(key)} can never start: {job.reason}")
        if watch.unfinished:
            raise TimeoutError(f"{len(watch.unfinished)} of {len(watch.jobs)} jobs are unfinished after {timeout} s")
        return [_public_job(key, job) for key, job in watch.jobs.items()]

    def cancel(self, *ids: str | int | Job) -> None:
        """Does not wait for them to end. One that has finished already is left as it is."""
        with _as_error():
            failures = self._client.call(calls.KillJobs(_job_refs(ids)), JobErrors).failures
            for _, refusal in failures:
                if refusal.message not in (ALREADY_DONE, BAD_JOB):
                    raise Refused(refusal.message, refusal.detail)
            # The controller has forgotten these jobs or never had them. The look-up fails only in the second case.
            look_up_jobs(self._client, [ref for ref, refusal in failures if refusal.message == BAD_JOB])

    def why(self, job_id: str | int | Job) -> Diagnosis:
        """Why the job or array waits, how it runs, or why it ended. It reads the logs, as this process's user."""
        (ref,) = _job_refs([job_id])
        with _as_error():
            report = explain(self._client, ref)
        causes = tuple(_public_cause(report.job, group) for group in report.failures)
        return Diagnosis(text="\n".join(format_report(report)), causes=causes)

    def rerun(
        self,
        *ids: str | int | Job,
        failed: bool = False,
        mem: int | str | None = None,
        time: timedelta | str | None = None,
        options: Sequence[str] = (),
    ) -> list[str]:
        """Runs finished jobs again under their ids; with `failed`, only those that did not complete.

        Gives the ids of those that were queued again, and then of the dependents that were revived.
        """
        changes = Batch("", mem=mem, time=time, options=options)
        texts: list[str] = []
        with _as_error():
            result = rerun_jobs(self._client, self._named_conf, _job_refs(ids), failed, changes, texts.append)
        for text in texts:
            warnings.warn(text, stacklevel=2)
        return [job_id for ref in (*result.rerun, *result.revived) for job_id in _ids_of(ref)]

    def jobs(self, *ids: str | int | Job) -> list[Job]:
        """These jobs as they are now, however long ago they have finished."""
        with _as_error():
            return self._with_pending_reasons(look_up_jobs(self._client, _job_refs(ids)))

    def query(self, *, user: str | int | None = None, since: datetime | None = None) -> list[Job]:
        """The unfinished jobs, by id; with `since`, also those that have finished since then."""
        uids = () if user is None else (_look_up_uid(str(user)),)
        with _as_error():
            if since is None:
                call = calls.ListJobs(calls.JobFilter(uids=uids, states=UNFINISHED_STATES))
                return [_public_job(key, job) for key, job in _by_key(self._client.list_jobs(call).jobs).items()]
            history = calls.ListJobHistory(uids=uids, since=since.timestamp(), steps=False)
            return self._with_pending_reasons(_by_key(self._client.list_jobs(history).jobs))

    def cursor(self) -> str:
        """The present place in the stream of events."""
        with _as_error():
            return str(newest_change(self._client))

    def events(self, after: str | None = None, *, idle_timeout: float | None = None) -> Iterator[Event]:
        """Every change of a job's state after that cursor, or from now on, in order and once.

        It ends when there has been no event for `idle_timeout` seconds, and else never.
        """
        newest = self.cursor()
        match = _CURSOR.fullmatch(newest if after is None else after)
        if not match or int(match["change"]) > int(newest):
            raise Error(f"{after!r} is not a cursor of this cluster")
        return self._follow_events(int(match["change"]), int(match["events"] or 0), int(newest), idle_timeout)

    def _follow_events(
        self, last_change: int, events_to_skip: int, newest_at_start: int, idle_timeout: float | None
    ) -> Iterator[Event]:
        """`events_to_skip` are the events of the next change that the reader has had already."""
        idle_since = time.monotonic()
        while True:
            if idle_timeout is None or last_change < newest_at_start:  # changes that exist are always waited for
                timeout = None
            else:
                timeout = idle_since + idle_timeout - time.monotonic()
            with _as_error():
                page = next_changes(self._client, last_change, timeout)
            if not page:
                return
            for change in page.changes:
                first = events_to_skip if change.number == last_change + 1 else 0
                yield from islice(_events_of(change), first, None)
                idle_since = time.monotonic()
            last_change = page.last
            events_to_skip = 0

    def _submit(self, batches: Iterable[Batch]) -> list[str]:
        with _as_error():
            submitted = submit_batches(self._client, self._named_conf, batches)
        for text in submitted.warnings:
            warnings.warn(text, stacklevel=3)
        return submitted.ids

    def _with_pending_reasons(self, stored: dict[JobKey, core.Job]) -> list[Job]:
        """Why a job waits is worked out when it is asked, and is not in the store."""
        pending = {core.JobRef(job_id) for (job_id, _), job in stored.items() if job.state is core.JobState.PENDING}
        current = {}
        if pending:
            call = calls.ListJobs(calls.JobFilter(tuple(pending), states=("PENDING",)))
            current = _by_key(self._client.list_jobs(call).jobs)
        return [_public_job(key, current.get(key, job)) for key, job in stored.items()]


@contextlib.contextmanager
def _as_error() -> Iterator[None]:
    """Turn the internal exceptions into the API's one."""
    try:
        yield
    except Refused as refused:
        raise Error(": ".join(filter(None, (refused.message, refused.detail)))) from None
    except Failure as failure:
        raise Error(": ".join(failure.lines)) from None


def _job_refs(ids: Iterable[str | int | Job]) -> tuple[core.JobRef, ...]:
    refs = []
    for job_id in ids:
        if isinstance(job_id, Iterable) and not isinstance(job_id, str | bytes):
            raise TypeError(f"each id is an argument of its own: put * before the {type(job_id).__name__}")
        match = _JOB_ID.fullmatch(job_id.id if isinstance(job_id, Job) else str(job_id))
        if not match:
            raise Error(f"{job_id!r:.80} is not a job's id, such as '7' or '7_3'")
        tasks = ranges.parse_ranges(match["task"]) if match["task"] else ()
        refs.append(core.JobRef(int(match["job"]), tasks))
    return tuple(refs)


def _ids_of(ref: core.JobRef) -> tuple[str, ...]:
    return tuple(f"{ref.id}_{task}" for task in ranges.members(ref.tasks)) or (str(ref.id),)


def _public_cause(job: core.Job, group: FailureGroup) -> Cause:
    ids = tuple(f"{job.array_id}_{task}" for task in group.tasks) or (str(job.id),)
    return Cause(text=group.cause, state=State(group.state), exit_code=group.exit.status, ids=ids, nodes=group.nodes)


def _look_up_uid(user: str) -> int:
    if is_digits(user) and len(user) <= 10:
        return int(user)
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        raise Error(f"there is no user {user!r}") from None


def _by_key(jobs: Iterable[core.Job]) -> dict[JobKey, core.Job]:
    """In the order of their ids. A record that stands for several tasks of an array appears under each."""
    by_key = {key: job for job in jobs for key in job_keys(job)}
    return {key: by_key[key] for key in sorted(by_key)}


def _events_of(change: JobChange) -> Iterator[Event]:
    """One event for each task that the change is about. All but the last have a cursor inside the change."""
    job = change.job
    when = datetime.fromtimestamp(change.time, UTC)
    keys = list(job_keys(job))
    if change.state == "PENDING" and job.id == job.array_id and not job.run:  # an array's submission
        keys = [(job.id, task) for task in ranges.members(job.spec.array)]
    for count, key in enumerate(keys, start=1):
        cursor = str(change.number) if count == len(keys) else f"{change.number - 1}.{count}"
        yield Event(job=_public_job(key, job, change.state), time=when, cursor=cursor)


def _public_job(key: JobKey, job: core.Job, state: str = "") -> Job:
    """The API's record of a job. Given a state that the job has left, it leaves out what came later."""
    _, task = key
    state = state or job.shown_state
    is_current = state == job.shown_state
    has_started = bool(job.start_time) and state != "PENDING"
    has_ended = is_current and job.finished

    def output_path(pattern: bytes) -> Path | None:
        if has_started and job.spec.kind is core.JobKind.BATCH:
            return Path(os.fsdecode(batch_path(job, pattern)))
        return None

    return Job(
        id=format_job_key(key),
        task=task,
        name=job.spec.name,
        user=job.owner.name,
        state=State(state),
        reason=str(job.reason) if is_current and job.reason != "None" else "",
        exit_code=job.exit.status if has_started and has_ended else None,
        restarts=job.run,
        partition=job.partition if has_started else ",".join(job.spec.partitions),
        nodes=tuple(job.nodes) if has_started else (),
        submit_time=datetime.fromtimestamp(job.submit_time, UTC),
        start_time=datetime.fromtimestamp(job.start_time, UTC) if has_started else None,
        end_time=datetime.fromtimestamp(job.end_time, UTC) if has_ended else None,
        stdout=output_path(job.spec.stdout),
        stderr=output_path(job.spec.stderr or job.spec.stdout),
    )
