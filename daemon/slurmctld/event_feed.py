"""Pushes what has been committed to the clients that follow the cluster. It keeps nothing while nobody does.

There are two feeds, and both are long polls (see sched/model/feed.py):
- `JobChangeFeed` gives every change of a job's state, in order, from the store. A reader's cursor survives restarts.
- `ClusterWatchers` keeps a client's copy of the jobs and nodes up to date. It sends only the latest state of whatever
  has changed, and falls back to sending everything whenever it cannot tell what that is.
"""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.rpc.pending import PendingRpcs
from batchyard.daemon.slurmctld.rpc.streaming import ReplyStreamer
from batchyard.daemon.slurmctld.store.protocol import Store
from batchyard.sched.handlers.queries import JOBS_PER_PART
from batchyard.sched.model.calls import JobFilter, ListJobs, ListNodes
from batchyard.sched.model.events import Effect, NodeChanged, SaveJob, SaveNode
from batchyard.sched.model.feed import UNFINISHED_STATES, JobChanges, ReadJobChanges, WatchCluster, WatchUpdate
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.model.replies import AnyAnswer, JobsReply, Refused
from batchyard.sched.scheduler.queued_reasons import with_reasons
from batchyard.sched.state.cluster import ClusterState

MAX_WATCHERS_PER_USER = 64  # that wait; each commit is noted for every one

# A watcher that is forgotten between two of its RPCs is sent everything at the next.
_RESUME_TIMEOUT = 30  # seconds
_MAX_RESUME_TOKENS = 128

_ANY_JOB = 0  # stands for the job ids of a reader that names none


class _WaitingReader(NamedTuple):
    caller: Identity
    rpc: ReadJobChanges

    @property
    def job_ids(self) -> set[int]:
        return set(self.rpc.jobs) or {_ANY_JOB}


class JobChangeFeed:
    def __init__(self, engine: Engine, store: Store, rpcs: PendingRpcs, streamer: ReplyStreamer) -> None:
        self._engine = engine
        self._store = store
        self._rpcs = rpcs
        self._streamer = streamer
        self._waiting: dict[int, _WaitingReader] = {}  # by RPC id, the readers that have read all there is
        self._waiting_by_job: dict[int, set[int]] = defaultdict(set)  # their RPC ids, by the id of a job or an array
        self._cursor = 0  # no change up to this one is new to any waiting reader

    def read_changes(self, rpc_id: int, caller: Identity, rpc: ReadJobChanges) -> None:
        newest = self._store.newest_change()
        if rpc.after is None:
            self._rpcs.reply(rpc_id, JobChanges([], newest))
        elif rpc.after > newest:
            raise Refused("Invalid cursor", "it is ahead of this cluster's history")
        elif rpc.after < newest:
            self._streamer.stream(rpc_id, rpc, self._next_page(caller, rpc.after, rpc.jobs))
        else:
            self._cursor = newest
            self._add_reader(rpc_id, _WaitingReader(caller, rpc))

    def on_commit(self, effects: Sequence[Effect]) -> None:
        """Answer the waiting readers that the batch may concern."""
        if not self._waiting:
            return
        saved_ids = {effect.job.array_id or effect.job.id for effect in effects if isinstance(effect, SaveJob)}
        if not saved_ids:
            return
        newest = self._store.newest_change()
        if newest <= self._cursor:
            return
        concerned = {rpc_id for job_id in (_ANY_JOB, *saved_ids) for rpc_id in self._waiting_by_job.get(job_id, ())}
        for rpc_id in concerned:
            caller, rpc = self._waiting[rpc_id]
            self._remove_reader(rpc_id)
            self._streamer.stream(rpc_id, rpc, self._next_page(caller, self._cursor, rpc.jobs))
        self._cursor = newest

    def _add_reader(self, rpc_id: int, reader: _WaitingReader) -> None:
        self._waiting[rpc_id] = reader
        for job_id in reader.job_ids:
            self._waiting_by_job[job_id].add(rpc_id)
        self._rpcs.on_abandoned(rpc_id, lambda: self._remove_reader(rpc_id))

    def _remove_reader(self, rpc_id: int) -> None:
        reader = self._waiting.pop(rpc_id, None)
        if not reader:
            return
        for job_id in reader.job_ids:
            self._waiting_by_job[job_id].remove(rpc_id)
            if not self._waiting_by_job[job_id]:
                del self._waiting_by_job[job_id]

    def _next_page(self, caller: Identity, after: int, job_ids: tuple[int, ...]) -> Iterator[JobChanges]:
        page = self._store.read_changes(after, job_ids)
        auth = self._engine.cluster.auth
        yield JobChanges([change for change in page.changes if auth.can_see(caller, change.job)], page.last)


class _ViewFingerprint(NamedTuple):
    """All that may change how any node or job looks to a caller. When it differs, the caller is sent everything."""

    node_table: object  # a weak reference, so that a table which was replaced can be freed
    node_count: int
    partitions: list[object]  # records that are the same object compare at once
    active_reservations: list[object]
    hidden_data: list[str]  # the kinds that PrivateData hides from the caller
    coordinated_accounts: list[str]  # whose jobs the caller may see all the same


def _fingerprint(cluster: ClusterState, caller: Identity) -> _ViewFingerprint:
    reservations = cluster.reservations.by_name.values()
    hidden_data = [data for data in cluster.settings.private_data if cluster.auth.hides(data, caller)]
    accounts = cluster.assoc_mgr.database.accounts if "jobs" in hidden_data else ()
    return _ViewFingerprint(
        node_table=weakref.ref(cluster.node_table),
        node_count=len(cluster.node_table.nodes),
        partitions=list(cluster.node_table.partitions.values()),
        active_reservations=[(each.name, each.nodes) for each in reservations if each.is_active(cluster.now)],
        hidden_data=hidden_data,
        coordinated_accounts=[name for name in accounts if cluster.assoc_mgr.coordinates(caller, name)],
    )


@dataclass(slots=True)
class _UnsentChanges:
    """What has changed since a watcher's last update."""

    fingerprint: _ViewFingerprint | None = None  # as of that update; None if there was none
    jobs: dict[int, Job] = field(default_factory=dict)  # the records themselves, since they may be purged meanwhile
    nodes: set[str] = field(default_factory=set)

    def add(self, jobs: dict[int, Job], nodes: set[str]) -> None:
        self.jobs |= jobs
        self.nodes |= nodes


class _WaitingWatcher(NamedTuple):
    caller: Identity
    rpc: WatchCluster
    unsent: _UnsentChanges


class _ResumableWatcher(NamedTuple):
    """A watcher between two of its RPCs."""

    unsent: _UnsentChanges
    expiry: Timer


class ClusterWatchers:
    def __init__(self, loop: EventLoop, engine: Engine, rpcs: PendingRpcs, streamer: ReplyStreamer) -> None:
        self._loop = loop
        self._engine = engine
        self._rpcs = rpcs
        self._streamer = streamer
        self._waiting: dict[int, _WaitingWatcher] = {}  # by RPC id
        self._resumable: dict[bytes, _ResumableWatcher] = {}  # by resume token; the oldest comes first

    def watch(self, rpc_id: int, caller: Identity, rpc: WatchCluster) -> None:
        already_waiting = [watcher for watcher in self._waiting.values() if watcher.caller.uid == caller.uid]
        if len(already_waiting) >= MAX_WATCHERS_PER_USER:
            detail = f"one user may follow the cluster {MAX_WATCHERS_PER_USER} times at once"
            raise Refused("Too many connections", detail)
        watcher = _WaitingWatcher(caller, rpc, self._redeem(rpc.resume_token))
        if self._has_changes(watcher):
            self._send_update(rpc_id, watcher)
        else:
            self._waiting[rpc_id] = watcher
            self._rpcs.on_abandoned(rpc_id, lambda: self._waiting.pop(rpc_id, None))

    def on_commit(self, effects: Sequence[Effect]) -> None:
        """Note the batch's changes for every watcher, and answer those that wait."""
        if not self._resumable and not self._waiting:
            return
        jobs: dict[int, Job] = {}
        nodes: set[str] = set()
        for effect in effects:
            if isinstance(effect, SaveJob):
                jobs[effect.job.id] = effect.job
                nodes.update(effect.job.nodes)
            elif isinstance(effect, SaveNode | NodeChanged):
                nodes.add(effect.name)
        for resumable in self._resumable.values():
            resumable.unsent.add(jobs, nodes)
        for rpc_id, watcher in list(self._waiting.items()):
            watcher.unsent.add(jobs, nodes)
            if self._has_changes(watcher):
                del self._waiting[rpc_id]
                self._send_update(rpc_id, watcher)

    def _has_changes(self, watcher: _WaitingWatcher) -> bool:
        if watcher.unsent.jobs or watcher.unsent.nodes:
            return True
        return watcher.unsent.fingerprint != _fingerprint(self._engine.cluster, watcher.caller)

    def _issue_resume_token(self, fingerprint: _ViewFingerprint) -> bytes:
        """What changes from now on is noted under the new token."""
        if len(self._resumable) >= _MAX_RESUME_TOKENS:
            oldest = next(iter(self._resumable))
            self._redeem(oldest)
        token = os.urandom(12)
        expiry = self._loop.after(_RESUME_TIMEOUT, lambda: self._redeem(token))
        self._resumable[token] = _ResumableWatcher(_UnsentChanges(fingerprint), expiry)
        return token

    def _redeem(self, resume_token: bytes) -> _UnsentChanges:
        """Use a token up. One that is unknown leads to a full update."""
        watcher = self._resumable.pop(resume_token, None)
        if not watcher:
            return _UnsentChanges()
        watcher.expiry.cancel()
        return watcher.unsent

    def _send_update(self, rpc_id: int, watcher: _WaitingWatcher) -> None:
        """The streamer makes the parts later, while memory and disk agree."""
        fingerprint = _fingerprint(self._engine.cluster, watcher.caller)
        is_full = fingerprint != watcher.unsent.fingerprint
        header = WatchUpdate(self._issue_resume_token(fingerprint), is_full)
        parts = self._list_everything(watcher.caller) if is_full else self._list_changes(watcher)
        self._streamer.stream(rpc_id, watcher.rpc, chain([header], parts))

    def _list_everything(self, caller: Identity) -> Iterator[AnyAnswer]:
        core = self._engine.core
        yield from core.list_nodes(caller, ListNodes(partitions_only=core.cluster.auth.hides("nodes", caller)))
        yield from core.list_jobs(caller, ListJobs(JobFilter(states=UNFINISHED_STATES)))

    def _list_changes(self, watcher: _WaitingWatcher) -> Iterator[AnyAnswer]:
        caller, rpc, unsent = watcher
        core = self._engine.core
        cluster = core.cluster
        if unsent.nodes and not cluster.auth.hides("nodes", caller):
            yield from core.list_nodes(caller, ListNodes(names=tuple(unsent.nodes)))
        resent = {job_id: cluster.jobs[job_id] for job_id in rpc.resend_jobs if job_id in cluster.jobs}
        jobs = list((unsent.jobs | resent).values())
        for start in range(0, len(jobs), JOBS_PER_PART):
            visible = [job for job in jobs[start : start + JOBS_PER_PART] if cluster.auth.can_see(caller, job)]
            pending = [job for job in visible if job.state is JobState.PENDING]
            others = [job for job in visible if job.state is not JobState.PENDING]
            yield JobsReply(others + with_reasons(cluster, pending))
