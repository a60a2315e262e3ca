"""Keeps followers' copies of the jobs and nodes up to date, by noting for each what has changed since it last asked."""

import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING

from batchyard.client.transport.loop import Timer
from batchyard.sched.handlers.queries import JOBS_PER_PART, with_reasons
from batchyard.sched.model.calls import JobFilter, ListJobs, ListNodes
from batchyard.sched.model.events import Effect, NodeChanged, SaveJob, SaveNode
from batchyard.sched.model.feed import UNFINISHED_STATES, WatchCluster, WatchUpdate
from batchyard.sched.model.job import Identity, Job, JobState
from batchyard.sched.model.replies import AnyAnswer, JobsReply, Refused
from batchyard.sched.state.cluster import ClusterState

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

# A follower that is forgotten is sent everything at its next call.
_PATIENCE, _MOST_AWAY = 30, 128  # seconds between its calls, and how many may be between calls
MAX_FOLLOWERS = 64  # of one user that wait; each commit is noted for every one


@dataclass(slots=True)
class _Unsent:
    layout: object = None
    jobs: dict[int, Job] = field(default_factory=dict)  # the records, since they may leave memory meanwhile
    nodes: set[str] = field(default_factory=set)


def _layout(cluster: ClusterState, caller: Identity) -> object:
    """Differs after a change that may show in any node or job. Records that are the same compare at once."""
    reserved = [(each.name, each.nodes) for each in cluster.reservations.by_name.values() if each.active(cluster.now)]
    node_table = cluster.node_table
    return (
        weakref.ref(node_table),
        len(node_table.nodes),
        list(node_table.partitions.values()),
        reserved,
        _rights(cluster, caller),
    )


def _rights(cluster: ClusterState, caller: Identity) -> object:
    hidden, directory = (
        [data for data in cluster.settings.private_data if cluster.auth.hides(data, caller)],
        cluster.assoc_mgr,
    )
    accounts = directory.database.accounts if "jobs" in hidden else ()
    return hidden, [name for name in accounts if directory.coordinates(caller, name)]


class Mirrors:
    def __init__(self, controller: "Controller") -> None:
        self._controller = controller
        self._away: dict[bytes, tuple[_Unsent, Timer]] = {}  # by mark
        self._waiting: dict[int, tuple[Identity, WatchCluster, _Unsent]] = {}  # by ticket

    def follow(self, ticket: int, caller: Identity, call: WatchCluster) -> None:
        if sum(other.uid == caller.uid for other, _, _ in self._waiting.values()) >= MAX_FOLLOWERS:
            raise Refused("Too many connections", f"one user may follow the cluster {MAX_FOLLOWERS} times at once")
        unsent = self._take(call.resume_token)
        if self._is_due(caller, unsent):
            self._controller.listings.add(ticket, call, self._news(caller, call, unsent))
        else:
            self._waiting[ticket] = caller, call, unsent
            self._controller.callers.on_leave(ticket, lambda: self._waiting.pop(ticket, None))

    def committed(self, effects: Sequence[Effect]) -> None:
        if not (self._away or self._waiting):
            return
        jobs = {effect.job.id: effect.job for effect in effects if isinstance(effect, SaveJob)}
        nodes = {effect.name for effect in effects if isinstance(effect, SaveNode | NodeChanged)}
        nodes.update(share.node for effect in effects if isinstance(effect, SaveJob) for share in effect.job.placement)
        for unsent in chain((each for each, _ in self._away.values()), (each for *_, each in self._waiting.values())):
            unsent.jobs |= jobs
            unsent.nodes |= nodes
        for ticket, (caller, call, unsent) in list(self._waiting.items()):
            if self._is_due(caller, unsent):
                del self._waiting[ticket]
                self._controller.listings.add(ticket, call, self._news(caller, call, unsent))

    def _is_due(self, caller: Identity, unsent: _Unsent) -> bool:
        return bool(
            unsent.jobs or unsent.nodes or unsent.layout != _layout(self._controller.engine.core.cluster, caller)
        )

    def _take(self, mark: bytes) -> _Unsent:
        if mark not in self._away:
            return _Unsent()
        unsent, expiry = self._away.pop(mark)
        expiry.cancel()
        return unsent

    def _news(self, caller: Identity, call: WatchCluster, unsent: _Unsent) -> Iterator[AnyAnswer]:
        """What changes from now on is noted under a new mark. The parts are made later, while the disk agrees."""
        mark, layout = os.urandom(12), _layout(self._controller.engine.core.cluster, caller)
        if len(self._away) >= _MOST_AWAY:
            self._take(next(iter(self._away)))
        self._away[mark] = _Unsent(layout), self._controller.loop.after(_PATIENCE, lambda: self._take(mark))
        whole = layout != unsent.layout
        return chain(
            [WatchUpdate(mark, whole)], self._everything(caller) if whole else self._changed(caller, call, unsent)
        )

    def _everything(self, caller: Identity) -> Iterator[AnyAnswer]:
        core = self._controller.engine.core
        yield from core.list_nodes(caller, ListNodes(partitions_only=core.cluster.auth.hides("nodes", caller)))
        yield from core.list_jobs(caller, ListJobs(JobFilter(states=UNFINISHED_STATES)))

    def _changed(self, caller: Identity, call: WatchCluster, unsent: _Unsent) -> Iterator[AnyAnswer]:
        core = self._controller.engine.core
        if unsent.nodes and not core.cluster.auth.hides("nodes", caller):
            yield from core.list_nodes(caller, ListNodes(names=tuple(unsent.nodes)))
        known = core.cluster.jobs
        jobs = list((unsent.jobs | {job: known[job] for job in call.resend_jobs if job in known}).values())
        for start in range(0, len(jobs), JOBS_PER_PART):
            part = [job for job in jobs[start : start + JOBS_PER_PART] if core.cluster.auth.can_see(caller, job)]
            pending = [job for job in part if job.state is JobState.PENDING]
            yield JobsReply(
                [job for job in part if job.state is not JobState.PENDING] + with_reasons(core.cluster, pending)
            )
