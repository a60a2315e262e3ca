"""The lines that a job gets in any state: its snapshot, its retries, and its log of events."""

import os
from collections.abc import Iterator

from batchyard.client.rpc_client import RpcClient
from batchyard.conf.values.times import format_time
from batchyard.sched.model.explanations import Line
from batchyard.sched.model.feed import JobLog, ReadJobLog
from batchyard.sched.model.job import Job

_MAX_HISTORY_LINES = 12
_FIRST_HISTORY_LINES = 2  # These are kept when a long history is cut.
_COMMIT_DIGITS = 12


def snapshot_lines(job: Job) -> Iterator[Line]:
    snapshot = job.spec.snapshot
    if not snapshot:
        return
    source = f"commit {snapshot.commit[:_COMMIT_DIGITS]}" if snapshot.commit else "a work tree with no commit"
    if snapshot.commit and snapshot.has_changes:
        source += " with uncommitted changes"
    yield Line("snapshot", f"{source}, in {os.fsdecode(snapshot.directory)}")


def retry_lines(job: Job) -> Iterator[Line]:
    if policy := job.spec.retry:
        yield Line("retries", f"{job.retries} of {policy.retries} used, on {', '.join(policy.causes)}")


def history_lines(rpc: RpcClient, job: Job) -> list[Line]:
    """The job's log of events. Of a long one, the middle is left out."""
    events = rpc.call(ReadJobLog(job.id), JobLog).lines
    texts = [f"{format_time(event.time)} {event.text}" for event in events]
    if len(texts) > _MAX_HISTORY_LINES:
        omitted = len(texts) - _MAX_HISTORY_LINES + 1  # The line that says so takes a place too.
        texts[_FIRST_HISTORY_LINES : _FIRST_HISTORY_LINES + omitted] = [f"... {omitted} more"]
    return [Line("history", text) for text in texts]


def notification_lines(rpc: RpcClient, array_id: int) -> list[Line]:
    """An array's report has no history, which is where a single job tells that its --notify has failed."""
    events = rpc.call(ReadJobLog(array_id), JobLog).lines
    return [Line("notify", event.text) for event in events if event.text.startswith("--notify has failed")][-1:]
