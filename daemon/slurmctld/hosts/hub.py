"""The controller's end of the sessions with its hosts. It knows no sockets."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder
from batchyard.daemon.common import link
from batchyard.daemon.common.process import log
from batchyard.sched.model.events import Heartbeat

_decode = decoder(link.ToController)


def _invitation() -> bytes:
    return os.urandom(8)


@dataclass(slots=True)
class _Peer:
    invitation: bytes = field(default_factory=_invitation)
    session: link.LinkSession | None = None
    silence: int = 0  # sweeps since its last message
    complaint: str = ""
    outdated: bool = False  # it has yet to show that it has read the conf again


class Hub:
    """`on_message` gets each session's messages once and in order, and `on_end` is told when no more will come."""

    def __init__(
        self,
        transmit: Callable[[str, bytes], bool],
        on_message: Callable[[str, link.ToController], object],
        on_end: Callable[[str], object],
    ) -> None:
        self._transmit, self._on_message, self._on_end = transmit, on_message, on_end
        self._peers: dict[str, _Peer] = {}
        self.reloads = 0

    def send(self, host: str, message: link.ToNode) -> bool:
        peer = self._peers.get(host)
        return bool(peer and peer.session and self._transmit(host, peer.session.encode_next(message)))

    def broadcast(self, message: link.ToNode) -> None:
        for host in self._peers:
            self.send(host, message)

    def reload(self) -> set[str]:
        """Gives the hosts that were told. One whose session ends before it has obeyed is told again in the next."""
        self.reloads += 1
        for peer in self._peers.values():
            peer.outdated = True
        return {host for host in self._peers if self.send(host, link.ReloadConfig(self.reloads))}

    def expel(self, host: str) -> None:
        """Ends the host's session, and invites it to another."""
        peer = self._peers[host]
        if session := peer.session:
            peer.session = None
            self._invite(host, session.id)
            self._on_end(host)

    def expel_all(self) -> None:
        for host in self._peers:
            self.expel(host)

    def sweep(self, patience: float) -> None:
        """Forgets the hosts that have been silent for more than this many sweeps."""
        for host, peer in list(self._peers.items()):
            peer.silence += 1
            if peer.silence > patience:
                self.expel(host)
                del self._peers[host]

    def receive(self, host: str, data: bytes) -> None:
        peer = self._peers.get(host) or self._peers.setdefault(host, _Peer())
        peer.silence = 0
        try:
            envelope = link.decode_envelope(data)
            if envelope.protocol != PROTOCOL:
                self._invite(host, envelope.session)  # from which it learns our protocol
                raise MalformedMessage(f"it speaks protocol {envelope.protocol}, and this controller {PROTOCOL}")
            message: link.ToController = _decode(envelope.body)
        except MalformedMessage as error:
            if peer.complaint != str(error):
                peer.complaint = str(error)
                log.error("cannot understand %s: %s", host, error)
            return
        if isinstance(message, link.OpenSession) and message.invitation == peer.invitation:
            if peer.session:
                self._on_end(host)
            peer.session, peer.invitation = link.LinkSession(envelope.session, received=1), _invitation()
        elif not peer.session or peer.session.id != envelope.session:
            self._invite(host, envelope.session)
            return
        elif not peer.session.receive_in_order(envelope):
            self.expel(host)
            return
        if isinstance(message, Heartbeat):
            self.send(host, link.HeartbeatAck())
        elif isinstance(message, link.ConfigReloaded) and message.generation == self.reloads:
            peer.outdated = False
        self._on_message(host, message)
        if peer.outdated and isinstance(message, link.OpenSession):
            self.send(host, link.ReloadConfig(self.reloads))

    def _invite(self, host: str, session: bytes) -> None:
        self._transmit(host, link.encode_envelope(session, 0, link.SessionInvitation(self._peers[host].invitation)))
