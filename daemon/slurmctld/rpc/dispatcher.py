"""Checks each RPC, and gives it to the core or to one of the controller's own handlers.

The RPCs of one turn of the loop share one time slice. Those that come after it is spent are queued, and their users
take turns. One user's RPCs always keep their order.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder
from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.fault_barrier import FaultBarrier
from batchyard.daemon.slurmctld.pauses import CONNECTIONS
from batchyard.daemon.slurmctld.rpc.pending import PendingRpcs
from batchyard.daemon.slurmctld.rpc.streaming import ReplyStreamer
from batchyard.daemon.slurmctld.rpc_statistics import RpcStatistics
from batchyard.sched.model import calls
from batchyard.sched.model.accounts import ModifyJobRecords
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Identity
from batchyard.sched.model.messages import Query
from batchyard.sched.model.replies import ACCESS_DENIED, Refusal, Refused
from batchyard.sched.model.rerun import MAX_RUNS_PER_RPC, RecalledJobs, RerunJobs
from batchyard.sched.state.slicing import SLICE_SECONDS, Backlog, TimeSlice, Work

MAX_RPC_BYTES = 1 << 20  # without a job's script and environment; decoding cannot be interrupted
MAX_PAYLOAD_BYTES = 6 << 20  # a job's script, environment and arguments, which are stored in one commit

# A handler takes the RPC's id, its caller and the RPC. It replies, now or later, or raises Refused.
RpcHandler = Callable[[int, Identity, Any], None]

# While the store cannot be written, queries are answered, these wait until it can, and all others are refused.
_WAIT_FOR_STORE = (calls.AttachToJob, calls.WaitForJob, calls.LookUpAllocation, calls.CreateStep, calls.StatSteps)
_NOT_REFUSED_WITHOUT_STORE = (Query, calls.Shutdown, *_WAIT_FOR_STORE)
_NOTHING_RECALLED = RecalledJobs()

decode_rpc: Callable[[bytes], calls.AnyCall] = decoder(calls.AnyCall)


class RpcDispatcher:
    def __init__(
        self,
        loop: EventLoop,
        engine: Engine,
        barrier: FaultBarrier,
        rpcs: PendingRpcs,
        streamer: ReplyStreamer,
        conf_differences: Mapping[str, str],
    ) -> None:
        self.handlers: dict[type, RpcHandler] = {}  # the controller's own; every other type of RPC goes to the core
        self.statistics = RpcStatistics()
        self._loop = loop
        self._engine = engine
        self._barrier = barrier
        self._rpcs = rpcs
        self._streamer = streamer
        self._conf_differences = conf_differences  # by host: how its conf differs from the controller's, if it does
        self._uncommitted: list[int] = []  # the ids of this batch's RPCs that a failed commit refuses
        self._seconds_this_turn = 0.0
        self._queued = Backlog()
        loop.before_sleep.append(self._serve_queued)

    def receive(self, rpc_id: int, caller: Identity, request: RpcRequest) -> None:
        if self._queued or self._seconds_this_turn >= SLICE_SECONDS:
            self._queued.add(caller.uid, CONNECTIONS, self._serve_later(rpc_id, caller, request))
        else:
            self._serve(rpc_id, caller, request)

    def run_handler(self, rpc_id: int, handler: Callback) -> None:
        """Turn what the handler raises into the RPC's answer. Anything but a refusal is a fault."""
        try:
            handler()
        except Refused as refused:
            self._rpcs.reply(rpc_id, Refusal(refused.message, refused.detail))
        except Exception as error:
            log.exception("a request has failed")
            self._rpcs.reply(rpc_id, Refusal("Unexpected error in slurmctld", repr(error)))
            self._barrier.halt(back_off=False)

    def refuse_uncommitted(self, refusal: Refusal) -> None:
        """The batch could not be committed, so the changes that its RPCs asked for have not been made."""
        for rpc_id in self._uncommitted:
            self._rpcs.reply(rpc_id, refusal)

    def end_batch(self) -> None:
        self._uncommitted.clear()

    def _serve_later(self, rpc_id: int, caller: Identity, request: RpcRequest) -> Work[None]:
        """Work of a single step, so that a user's RPCs keep their order."""
        if rpc_id in self._rpcs:
            self._serve(rpc_id, caller, request)
        yield from ()

    def _serve_queued(self) -> None:
        """Give the queued RPCs what is left of the turn's slice. This runs just before the commit."""
        if self._queued:
            self._queued.advance(TimeSlice(self._engine.clock.now), SLICE_SECONDS - self._seconds_this_turn)
        if self._queued:
            self._loop.wake_after(0)
        self._seconds_this_turn = 0

    def _serve(self, rpc_id: int, caller: Identity, request: RpcRequest) -> None:
        if not self._barrier.can_answer_queries:
            return  # the reload disconnects the command, which then repeats the RPC

        def decode_and_dispatch() -> None:
            rpc = self._check_and_decode(rpc_id, caller, request)
            self._dispatch(rpc_id, caller, rpc, request.blobs)

        began = self._engine.clock.now()
        self.run_handler(rpc_id, decode_and_dispatch)
        self._seconds_this_turn += self._engine.clock.now() - began
        self._engine.pauses.work_on(CONNECTIONS)

    def _check_and_decode(self, rpc_id: int, caller: Identity, request: RpcRequest) -> calls.AnyCall:
        auth = self._engine.cluster.auth
        if request.protocol != PROTOCOL:
            raise Refused("Incompatible versions of client and server code", "install the same batchyard on both")
        is_owner_only = "owner_only" in self._engine.config.settings.controller_parameters
        if is_owner_only and caller.uid not in auth.superusers:
            raise Refused(ACCESS_DENIED, "this is a personal cluster, which serves only its owner")
        if len(request.body) > MAX_RPC_BYTES and not auth.is_operator(caller):
            limit = f"{MAX_RPC_BYTES >> 20} MiB"
            raise Refused("Message too large", f"the limit for a request's options and ids is {limit}")
        if sum(map(len, request.blobs)) > MAX_PAYLOAD_BYTES:
            limit = f"{MAX_PAYLOAD_BYTES >> 20} MiB"
            raise Refused("Message too large", f"the limit for a script, its environment and its arguments is {limit}")
        try:
            rpc = decode_rpc(request.body)
        except MalformedMessage as error:
            raise Refused("Invalid argument", str(error)) from None
        if isinstance(rpc, calls.SubmitJob | RerunJobs):
            difference = self._conf_differences.get(self._rpcs.host_of(rpc_id))
            if difference:
                raise Refused(difference, "copy the controller's slurm.conf and gres.conf to this host")
        return rpc

    def _dispatch(self, rpc_id: int, caller: Identity, rpc: calls.AnyCall, blobs: tuple[bytes, ...]) -> None:
        engine = self._engine
        ids_to_recall = _ids_to_recall(rpc)
        if ids_to_recall:  # the store must first catch up with memory
            self._barrier.flush()
            self.end_batch()
        if not isinstance(rpc, _NOT_REFUSED_WITHOUT_STORE):
            failure = self._barrier.store_failure
            if failure:
                raise Refused(failure.message, failure.detail)
            self._uncommitted.append(rpc_id)
        began = time.monotonic()
        engine.pauses.work_on(rpc)
        handler = self.handlers.get(type(rpc))
        if handler:
            handler(rpc_id, caller, rpc)
        elif not self._barrier.halted:
            recalled = engine.recall_jobs(ids_to_recall) if ids_to_recall else _NOTHING_RECALLED
            engine.handle(RpcReceived(rpc_id, caller, rpc, engine.add_blobs(blobs), recalled))
        elif isinstance(rpc, Query):
            parts = engine.core.answer_query(RpcReceived(rpc_id, caller, rpc), engine.clock.now())
            self._streamer.stream(rpc_id, rpc, parts)
        # Otherwise the RPC is one that waits for the store. It stays open until the reload from the store disconnects
        # its client, which then sends it again (fault_barrier.py).
        self.statistics.record(caller, rpc, time.monotonic() - began)


def _ids_to_recall(rpc: calls.AnyCall) -> list[int]:
    """The jobs that an RPC changes even if they have been purged, so that the core needs their stored records."""
    if isinstance(rpc, RerunJobs):
        return [run.job for run in rpc.runs[:MAX_RUNS_PER_RPC]]
    if isinstance(rpc, ModifyJobRecords):
        return list(rpc.jobs)
    return []
