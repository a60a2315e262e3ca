"""A host's end of its sessions with the controller, through which it also passes the calls at its door."""

import os
from collections.abc import Callable

from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder
from batchyard.client.transport.local_rpc import RpcRequest, RpcResponse
from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.conf.records import Config
from batchyard.daemon.common import link
from batchyard.daemon.common.process import log
from batchyard.daemon.common.rpc_server import LocalRpcServer
from batchyard.daemon.slurmd.line import ControllerSocket
from batchyard.sched.model.events import Heartbeat, NodeRegistered
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import heartbeat_interval
from batchyard.sched.model.replies import UNREACHABLE, Refusal

_decode = decoder(link.ToNode)


class ControllerConnection:
    """`on_message` gets each session's messages once and in order."""

    def __init__(
        self,
        loop: EventLoop,
        config: Config,
        name: str,
        registration: Callable[[], NodeRegistered],
        heartbeat: Callable[[], Heartbeat],
        on_message: Callable[[link.ToNode], object],
    ) -> None:
        self.objection = ""  # the controller's, to the last registration
        self._loop, self._registration, self._heartbeat, self._on_message = loop, registration, heartbeat, on_message
        self._session, self._joined = link.LinkSession(os.urandom(8)), False
        self._problem, self._interval = "", heartbeat_interval(config.settings)
        self._away = f"this host cannot reach the controller on {config.settings.controller_host}, or it is not running"
        self._next_beat: Timer = loop.after(self._interval, self._beat)
        self._door = LocalRpcServer(
            loop, config.path, "/node", self._forward, lambda number: self.send(link.ClientDisconnected(number))
        )
        self._line = ControllerSocket(loop, config, name, self._receive, self._start_over, self._complain)

    def send(self, message: link.ToController) -> None:
        """What is dropped here is in the next registration."""
        if self._joined:
            self._line.send(self._session.encode_next(message))

    def register(self) -> None:
        if self._joined:
            self.send(self._registration())

    def close(self) -> None:
        self._line.close()

    def _begin_session(self, joined: bool) -> None:
        self._session, self._joined = link.LinkSession(os.urandom(8)), joined
        for number in list(self._door.connections):
            self._door.disconnect(number)

    def _start_over(self) -> None:
        """The controller answers a heartbeat in a session that it does not know with an invitation."""
        self._begin_session(joined=False)
        self._beat()

    def _beat(self) -> None:
        self._line.send(self._session.encode_next(self._heartbeat()))
        self._next_beat.cancel()
        self._next_beat = self._loop.after(self._interval, self._beat)

    def _forward(self, number: int, caller: Identity, knock: RpcRequest) -> None:
        if self._joined:
            self.send(link.ForwardedRpc(number, caller, knock))
        else:
            self._door.respond(number, RpcResponse(Refusal(UNREACHABLE, self._problem or self._away)), True)

    def _receive(self, data: bytes) -> None:
        try:
            envelope = link.decode_envelope(data)
            if envelope.protocol != PROTOCOL:
                self._complain(
                    f"the controller speaks protocol {envelope.protocol}, and this host {PROTOCOL}:"
                    " install the same batchyard on both"
                )
                return
            message: link.ToNode = _decode(envelope.body)
        except MalformedMessage as error:
            self._complain(f"cannot understand the controller: {error}")
            return
        if envelope.session != self._session.id:
            return
        if isinstance(message, link.SessionInvitation):
            self._begin_session(joined=True)
            self.send(link.OpenSession(message.invitation, self._registration()))
        elif not self._session.receive_in_order(envelope):
            self._start_over()
        elif isinstance(message, link.ForwardedResponse):
            self._door.respond(message.connection_id, message.response, message.last)
        elif isinstance(message, link.RegistrationAck):
            self._welcomed(message)
            self._on_message(message)
        else:
            self._on_message(message)

    def _welcomed(self, welcome: link.RegistrationAck) -> None:
        if welcome.reject_reason and welcome.reject_reason != self.objection:
            log.error("the controller will not use this host: %s", welcome.reject_reason)
        self._problem, self.objection = "", welcome.reject_reason
        if welcome.heartbeat_interval != self._interval:
            self._interval = welcome.heartbeat_interval
            self._beat()

    def _complain(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            log.error("%s", problem)
