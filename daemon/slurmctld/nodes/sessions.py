"""The controller's end of its sessions with the hosts. daemon/common/link.py describes the protocol.

A host that sends anything outside its current session is sent an invitation, and opens a new session by quoting that.
Each invitation opens only one session, so a delayed OpenSession cannot replace a later one. This module knows no
sockets.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder
from batchyard.daemon.common import link
from batchyard.daemon.common.process import log
from batchyard.sched.model.node_reports import Heartbeat

_decode_message = decoder(link.ToController)


def _new_invitation() -> bytes:
    return os.urandom(8)


@dataclass(slots=True)
class _ConnectedHost:
    invitation: bytes = field(default_factory=_new_invitation)  # opens its next session
    session: link.LinkSession | None = None
    silent_intervals: int = 0  # heartbeat intervals since its last message
    last_error: str = ""  # about its messages; it is logged only once
    must_reload: bool = False  # it has yet to show that it has read the conf again


class NodeSessions:
    """`on_message` gets each session's messages once and in order, and `on_end` is told when no more will come."""

    def __init__(
        self,
        transmit: Callable[[str, bytes], bool],
        on_message: Callable[[str, link.ToController], object],
        on_end: Callable[[str], object],
    ) -> None:
        self.conf_generation = 0  # how often the hosts have been told to read the conf again
        self._transmit = transmit
        self._on_message = on_message
        self._on_end = on_end
        self._hosts: dict[str, _ConnectedHost] = {}

    def send(self, host: str, message: link.ToNode) -> bool:
        """Returns whether the host has a session and is connected."""
        peer = self._hosts.get(host)
        if not peer or not peer.session:
            return False
        return self._transmit(host, peer.session.encode_next(message))

    def broadcast(self, message: link.ToNode) -> None:
        for host in self._hosts:
            self.send(host, message)

    def request_reload(self) -> set[str]:
        """Tell every host to read the conf again, and return those that were reached.

        One whose session ends before it has done so is told again in its next.
        """
        self.conf_generation += 1
        reached = set()
        for host, peer in self._hosts.items():
            peer.must_reload = True
            if self.send(host, link.ReloadConfig(self.conf_generation)):
                reached.add(host)
        return reached

    def end_session(self, host: str) -> None:
        """The host is invited to open another."""
        peer = self._hosts[host]
        session = peer.session
        if session:
            peer.session = None
            self._invite(host, session.id)
            self._on_end(host)

    def end_all_sessions(self) -> None:
        for host in self._hosts:
            self.end_session(host)

    def expire_silent_hosts(self, max_intervals: float) -> None:
        """Call it once in each heartbeat interval."""
        for host, peer in list(self._hosts.items()):
            peer.silent_intervals += 1
            if peer.silent_intervals > max_intervals:
                self.end_session(host)
                del self._hosts[host]

    def receive(self, host: str, data: bytes) -> None:
        if host not in self._hosts:
            self._hosts[host] = _ConnectedHost()
        peer = self._hosts[host]
        peer.silent_intervals = 0
        try:
            envelope = link.decode_envelope(data)
            if envelope.protocol != PROTOCOL:
                self._invite(host, envelope.session)  # from which it learns the controller's protocol
                raise MalformedMessage(f"it speaks protocol {envelope.protocol}, and this controller {PROTOCOL}")
            message: link.ToController = _decode_message(envelope.body)
        except MalformedMessage as error:
            if peer.last_error != str(error):
                peer.last_error = str(error)
                log.error("cannot understand %s: %s", host, error)
            return
        if isinstance(message, link.OpenSession) and message.invitation == peer.invitation:
            self._open_session(host, envelope.session)
            self._deliver(host, message)
        elif not peer.session or peer.session.id != envelope.session:
            self._invite(host, envelope.session)
        elif peer.session.receive_in_order(envelope):
            self._deliver(host, message)
        else:
            self.end_session(host)

    def _open_session(self, host: str, session_id: bytes) -> None:
        peer = self._hosts[host]
        if peer.session:
            self._on_end(host)
        peer.session = link.LinkSession(session_id, received=1)
        peer.invitation = _new_invitation()

    def _deliver(self, host: str, message: link.ToController) -> None:
        peer = self._hosts[host]
        if isinstance(message, Heartbeat):
            self.send(host, link.HeartbeatAck())
        elif isinstance(message, link.ConfigReloaded) and message.generation == self.conf_generation:
            peer.must_reload = False
        self._on_message(host, message)
        if peer.must_reload and isinstance(message, link.OpenSession):
            self.send(host, link.ReloadConfig(self.conf_generation))

    def _invite(self, host: str, old_session_id: bytes) -> None:
        invitation = link.SessionInvitation(self._hosts[host].invitation)
        self._transmit(host, link.encode_envelope(old_session_id, 0, invitation))
