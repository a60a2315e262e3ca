"""Protects running jobs from a controller that has the wrong store, as when its disk is not mounted.

A store has a random id, and a node remembers the id of the store that last gave it a job. Two things show that jobs of
another store are running: a node that has jobs under another id, or under ids that this store never gave out; and a
command such as salloc that comes back for a job that this store does not know.

The nodes that have such jobs are drained, and hear no orders. The whole store is in doubt as well, unless some node
vouches for it, since one node may just have come from another cluster. While it is in doubt the controller answers only
queries. To all other calls it is away, so a running srun or salloc waits, and no job id is given out twice.

After a start, calls that could do harm wait a moment for the nodes' word. `slurmctld -c` turns all of this off.
"""

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from batchyard.client.transport.codec import MalformedMessage, decoder
from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.store.store import StoreError
from batchyard.sched.model import calls
from batchyard.sched.model.events import NodeRegistered, SaveEntry, StoredState
from batchyard.sched.model.job import Identity
from batchyard.sched.model.messages import Query
from batchyard.sched.model.node import StoreId
from batchyard.sched.model.replies import UNREACHABLE, Refusal

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

_GRACE = 3  # seconds after the start, within which nodes and commands that are running have called again
_DOUBT = (
    "jobs are running that StateSaveLocation does not hold:"
    " put the right state back and restart slurmctld, or start it with -c to kill them"
)
_ForJob = calls.AttachToJob | calls.CreateStep | calls.WaitForJob

_decode = decoder(calls.AnyCall)


class _HeldCall(NamedTuple):
    ticket: int
    caller: Identity
    knock: RpcRequest
    is_for_unknown_job: bool


class StoreGuard:
    def __init__(
        self,
        controller: "Controller",
        stored: StoredState,
        cleared: bool,
        serve: Callable[[int, Identity, RpcRequest], None],
    ) -> None:
        self.foreign_nodes: set[str] = set()  # whose jobs came from another store
        self._controller, self._cleared, self._serve = controller, cleared, serve
        self._store_id = next((entry.value for entry in stored.entries if isinstance(entry, StoreId)), "")
        self._was_empty = not stored.last_job_id
        self._unheard = {node.name for node in controller.config.nodes if node.state not in ("CLOUD", "FUTURE")}
        self._vouched_for = False  # some node's last job came from this store
        self._other_id_seen = False
        self._is_behind = False  # a node has later jobs of this very store, so this is an old copy
        self._in_grace = not cleared
        self._held: list[_HeldCall] = []
        controller.loop.after(_GRACE if self._unheard else 0, self._end_grace)

    def foreign_jobs(self, message: NodeRegistered) -> tuple[int, ...]:
        """Takes in a registration. Gives all the jobs in the node's spool, if they are not this store's."""
        jobs = {key.job for key in message.running} | {result.key.job for result in message.ended}
        their_id = message.facts.store_id
        has_other_id = their_id not in ("", self._store_id)
        has_unknown_job = max(jobs, default=0) > self._last_job_id
        self._unheard.discard(message.node)
        self._other_id_seen |= has_other_id
        if self._cleared or not (jobs and (has_other_id or has_unknown_job)):
            self.foreign_nodes.discard(message.node)
            self._vouched_for |= bool(their_id) and not has_other_id
            return ()
        self.foreign_nodes.add(message.node)
        self._is_behind |= not has_other_id
        return tuple(sorted(jobs))

    def registered(self) -> None:
        """The core has taken a registration in."""
        if self._in_grace and (self._vouched_for or not (self._unheard or self._other_id_seen)):
            self._end_grace()

    def store_id(self) -> str:
        """Empty while a new one cannot be written, since no node may hear of an id that a crash could lose."""
        if not self._store_id:
            with contextlib.suppress(StoreError):
                self._controller.store.commit([SaveEntry(fresh := StoreId(os.urandom(8).hex()))], {})
                self._store_id = fresh.value
        return self._store_id

    def receive(self, ticket: int, caller: Identity, knock: RpcRequest) -> None:
        """Serves a call, holds it for the time being, or turns it away."""
        in_doubt = self._in_doubt
        call = _read(knock) if in_doubt or self._in_grace else None
        if call is None or isinstance(call, Query | calls.Shutdown):
            self._serve(ticket, caller, knock)
        elif in_doubt:
            self._controller.callers.reply(ticket, Refusal(UNREACHABLE, _DOUBT))
        elif isinstance(call, _ForJob):
            self._held.append(_HeldCall(ticket, caller, knock, is_for_unknown_job=call.job > self._last_job_id))
        elif self._was_empty and isinstance(call, calls.SubmitJob):
            self._held.append(_HeldCall(ticket, caller, knock, is_for_unknown_job=False))
        else:
            self._serve(ticket, caller, knock)

    @property
    def _last_job_id(self) -> int:
        return self._controller.engine.core.cluster.last_job_id

    @property
    def _in_doubt(self) -> bool:
        if self.foreign_nodes and (self._is_behind or not self._vouched_for):
            return True
        return not self._in_grace and any(each.ticket in self._controller.callers for each in self._held)

    def _end_grace(self) -> None:
        """The calls for another store's jobs stay held. The store is in doubt for as long as their commands wait."""
        if not self._in_grace:
            return
        self._in_grace = False
        waiting = [each for each in self._held if each.ticket in self._controller.callers]
        is_suspect = self._other_id_seen and not self._vouched_for
        self._held = [each for each in waiting if each.is_for_unknown_job and is_suspect]
        if self._in_doubt:
            log.error("answering only queries, since %s", _DOUBT)
        for each in waiting:
            if not (each.is_for_unknown_job and is_suspect):
                self.receive(each.ticket, each.caller, each.knock)


def _read(knock: RpcRequest) -> calls.AnyCall | None:
    try:
        call: calls.AnyCall = _decode(knock.body)
    except MalformedMessage:  # which the dispatcher then says
        return None
    return call
