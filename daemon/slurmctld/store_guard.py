"""Protects running jobs from a controller that has the wrong store, as when its disk is not mounted.

A store has a random id, and a node remembers the id of the store that last gave it a job. Two things show that jobs of
another store are running: a node that has jobs under another id, or under ids that this store never gave out; and a
command such as salloc that comes back for a job that this store does not know.

The nodes that have such jobs are drained, and are sent no commands. The whole store is *in doubt* as well, unless some
node vouches for it, since one node may just have come from another cluster. While it is in doubt the controller answers
only queries. To all other RPCs it is unreachable, so a running srun or salloc waits, and no job id is given out twice.

After a start, RPCs that could do harm wait a moment for the nodes to register.
`slurmctld -c` turns all of this off.
"""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from batchyard.client.transport.codec import MalformedMessage
from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.rpc.dispatcher import decode_rpc
from batchyard.daemon.slurmctld.rpc.pending import PendingRpcs
from batchyard.daemon.slurmctld.store.protocol import Store, StoreError
from batchyard.sched.model import calls
from batchyard.sched.model.events import SaveEntry, StoredState
from batchyard.sched.model.job import Identity
from batchyard.sched.model.messages import Query
from batchyard.sched.model.node import StoreId
from batchyard.sched.model.node_reports import NodeRegistered
from batchyard.sched.model.replies import UNREACHABLE, Refusal

_GRACE_SECONDS = 3  # after the start; within this time the running nodes and commands have come back
_WRONG_STORE = (
    "jobs are running that StateSaveLocation does not hold:"
    " put the right state back and restart slurmctld, or start it with -c to kill them"
)
_RpcOfRunningCommand = calls.AttachToJob | calls.CreateStep | calls.WaitForJob


class _HeldRpc(NamedTuple):
    rpc_id: int
    caller: Identity
    request: RpcRequest
    is_for_unknown_job: bool


class StoreGuard:
    """`dispatch` gets each RPC that is let through."""

    def __init__(
        self,
        loop: EventLoop,
        engine: Engine,
        rpcs: PendingRpcs,
        store: Store,
        stored: StoredState,
        cleared: bool,
        dispatch: Callable[[int, Identity, RpcRequest], None],
    ) -> None:
        self.foreign_nodes: set[str] = set()  # whose jobs came from another store
        self._engine = engine
        self._rpcs = rpcs
        self._store = store
        self._cleared = cleared  # slurmctld was started with -c
        self._dispatch = dispatch
        self._store_id = next((entry.value for entry in stored.entries if isinstance(entry, StoreId)), "")
        self._was_empty = not stored.last_job_id
        self._awaited_nodes = {node.name for node in engine.config.nodes if node.state not in ("CLOUD", "FUTURE")}
        self._is_vouched_for = False  # some node's last job came from this store
        self._saw_other_store_id = False
        self._is_outdated_copy = False  # a node has later jobs of this very store
        self._in_grace = not cleared
        self._held: list[_HeldRpc] = []
        loop.after(_GRACE_SECONDS if self._awaited_nodes else 0, self._end_grace)

    def store_id(self) -> str:
        """Empty while a new id cannot be written, since no node may hear of one that a crash could lose."""
        if not self._store_id:
            new_id = StoreId(os.urandom(8).hex())
            with contextlib.suppress(StoreError):
                self._store.commit([SaveEntry(new_id)], {})
                self._store_id = new_id.value
        return self._store_id

    def check_registration(self, registration: NodeRegistered) -> tuple[int, ...]:
        """Note what a node says about the store. Returns all the jobs in its spool, if they are not this store's."""
        job_ids = {key.job for key in registration.running} | {result.key.job for result in registration.ended}
        node_store_id = registration.facts.store_id
        has_other_id = node_store_id not in ("", self._store_id)
        has_unknown_job = max(job_ids, default=0) > self._last_job_id
        self._awaited_nodes.discard(registration.node)
        if has_other_id:
            self._saw_other_store_id = True
        has_foreign_jobs = bool(job_ids) and (has_other_id or has_unknown_job)
        if has_foreign_jobs and not self._cleared:
            self.foreign_nodes.add(registration.node)
            if not has_other_id:
                self._is_outdated_copy = True
            return tuple(sorted(job_ids))
        self.foreign_nodes.discard(registration.node)
        if node_store_id and not has_other_id:
            self._is_vouched_for = True
        return ()

    def after_registration(self) -> None:
        """End the grace early, if the store is known to be right. Call it once the core has had the registration."""
        all_nodes_agree = not self._awaited_nodes and not self._saw_other_store_id
        if self._is_vouched_for or all_nodes_agree:
            self._end_grace()

    def receive(self, rpc_id: int, caller: Identity, request: RpcRequest) -> None:
        """Let an RPC through, hold it for the time being, or turn it away."""
        in_doubt = self._is_in_doubt
        if not in_doubt and not self._in_grace:
            self._dispatch(rpc_id, caller, request)
            return
        try:
            rpc = decode_rpc(request.body)
        except MalformedMessage:  # the dispatcher refuses it, and says why
            self._dispatch(rpc_id, caller, request)
            return
        if isinstance(rpc, Query | calls.Shutdown):
            self._dispatch(rpc_id, caller, request)
        elif in_doubt:
            self._rpcs.reply(rpc_id, Refusal(UNREACHABLE, _WRONG_STORE))
        elif isinstance(rpc, _RpcOfRunningCommand):
            self._held.append(_HeldRpc(rpc_id, caller, request, is_for_unknown_job=rpc.job > self._last_job_id))
        elif self._was_empty and isinstance(rpc, calls.SubmitJob):
            self._held.append(_HeldRpc(rpc_id, caller, request, is_for_unknown_job=False))
        else:
            self._dispatch(rpc_id, caller, request)

    @property
    def _last_job_id(self) -> int:
        return self._engine.cluster.last_job_id

    @property
    def _is_in_doubt(self) -> bool:
        if self.foreign_nodes and (self._is_outdated_copy or not self._is_vouched_for):
            return True
        return not self._in_grace and any(held.rpc_id in self._rpcs for held in self._held)

    def _end_grace(self) -> None:
        """The RPCs for another store's jobs stay held. The store is in doubt for as long as their commands wait."""
        if not self._in_grace:
            return
        self._in_grace = False
        is_suspect = self._saw_other_store_id and not self._is_vouched_for
        still_open = [held for held in self._held if held.rpc_id in self._rpcs]
        self._held = []
        released = []
        for held in still_open:
            if held.is_for_unknown_job and is_suspect:
                self._held.append(held)
            else:
                released.append(held)
        if self._is_in_doubt:
            log.error("answering only queries, since %s", _WRONG_STORE)
        for held in released:
            self.receive(held.rpc_id, held.caller, held.request)
