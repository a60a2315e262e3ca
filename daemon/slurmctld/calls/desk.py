"""Checks each call, and gives it to the service or the core that answers it.

The calls of one turn of the loop share one slice. Those that come after it is spent wait, and their users take turns.
"""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder
from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.diagnostics.pauses import CONNECTIONS
from batchyard.daemon.slurmctld.service import Handler
from batchyard.sched.model import calls
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.job import Identity
from batchyard.sched.model.messages import Query
from batchyard.sched.model.replies import ACCESS_DENIED, Refusal, Refused
from batchyard.sched.state.slicing import SLICE_SECONDS, Backlog, TimeSlice, Work

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

MAX_CALL = 1 << 20  # bytes, without a job's script and environment; decoding cannot be interrupted
MAX_PAYLOAD = 6 << 20  # its script, environment and arguments, which are stored in one commit

_decode = decoder(calls.AnyCall)
# While the store cannot be written, queries are answered, these wait, and all others are refused.
_WAITING = calls.AttachToJob, calls.WaitForJob, calls.LookUpAllocation, calls.CreateStep, calls.StatSteps
_NOT_CHANGES = Query, *_WAITING, calls.Shutdown


class Desk:
    def __init__(self, controller: "Controller") -> None:
        self.handlers: dict[type, Handler] = {}  # of the services; all other calls go to the core
        self.changes: list[int] = []  # the tickets in this batch that a failed commit refuses
        self._controller = controller
        self._seconds = 0.0  # that calls have taken in this turn
        self._queued = Backlog()
        controller.loop.before_sleep.append(self._end_turn)

    def receive(self, ticket: int, caller: Identity, knock: RpcRequest) -> None:
        if self._queued or self._seconds >= SLICE_SECONDS:
            self._queued.add(caller.uid, CONNECTIONS, self._serve_later(ticket, caller, knock))
        else:
            self._serve_now(ticket, caller, knock)

    def _serve_later(self, ticket: int, caller: Identity, knock: RpcRequest) -> Work[None]:
        """One step, so that a user's calls keep their order."""
        if ticket in self._controller.callers:
            self._serve_now(ticket, caller, knock)
        yield from ()

    def _serve_now(self, ticket: int, caller: Identity, knock: RpcRequest) -> None:
        controller = self._controller
        if controller.unwritable or not controller.halted:  # or else it is made again after the halt
            began = controller.engine.clock.now()
            self.serve(ticket, lambda: self._dispatch(ticket, caller, self._read(ticket, caller, knock), knock.blobs))
            self._seconds += controller.engine.clock.now() - began
            controller.engine.pauses.work_on(CONNECTIONS)

    def _end_turn(self) -> None:
        """It comes before the commit. The calls that have had to wait get what is left of the turn's slice."""
        if self._queued:
            self._queued.advance(TimeSlice(self._controller.engine.clock.now), SLICE_SECONDS - self._seconds)
        if self._queued:
            self._controller.loop.after(0, list)
        self._seconds = 0

    def serve(self, ticket: int, action: Callable[[], None]) -> None:
        try:
            action()
        except Refused as refused:
            self._controller.callers.reply(ticket, Refusal(refused.message, refused.detail))
        except Exception as error:
            log.exception("a request has failed")
            self._controller.callers.reply(ticket, Refusal("Unexpected error in slurmctld", repr(error)))
            self._controller.halt(pause=False)

    def _read(self, ticket: int, caller: Identity, knock: RpcRequest) -> calls.AnyCall:
        controller = self._controller
        if knock.protocol != PROTOCOL:
            raise Refused("Incompatible versions of client and server code", "install the same batchyard on both")
        personal = "owner_only" in controller.config.settings.controller_parameters
        if personal and caller.uid not in controller.engine.core.cluster.auth.superusers:
            raise Refused(ACCESS_DENIED, "this is a personal cluster, which serves only its owner")
        if len(knock.body) > MAX_CALL and not controller.engine.core.cluster.auth.is_operator(caller):
            raise Refused("Message too large", f"the limit for a request's options and ids is {MAX_CALL >> 20} MiB")
        if sum(map(len, knock.blobs)) > MAX_PAYLOAD:
            limit = f"{MAX_PAYLOAD >> 20} MiB"
            raise Refused("Message too large", f"the limit for a script, its environment and its arguments is {limit}")
        try:
            call: calls.AnyCall = _decode(knock.body)
        except MalformedMessage as error:
            raise Refused("Invalid argument", str(error)) from None
        host = controller.callers.host_of(ticket)
        if isinstance(call, calls.SubmitJob) and (difference := controller.roster.conf_differences.get(host)):
            raise Refused(difference, "copy the controller's slurm.conf and gres.conf to this host")
        return call

    def _dispatch(self, ticket: int, caller: Identity, call: calls.AnyCall, blobs: tuple[bytes, ...]) -> None:
        controller, engine = self._controller, self._controller.engine
        if not isinstance(call, _NOT_CHANGES):
            if refusal := controller.unwritable:
                raise Refused(refusal.message, refusal.detail)
            self.changes.append(ticket)
        began = time.monotonic()
        engine.pauses.work_on(call)
        if handler := self.handlers.get(type(call)):
            handler(ticket, caller, call)
        elif not controller.halted:
            engine.handle(RpcReceived(ticket, caller, call, engine.keep(blobs)))
        elif isinstance(call, Query):
            controller.listings.add(
                ticket, call, engine.core.answer(RpcReceived(ticket, caller, call), engine.clock.now())
            )
        seconds = time.monotonic() - began
        for service in controller.services:
            service.served(caller, call, seconds)
