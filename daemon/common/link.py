"""The link between the controller and a host: its address and its messages.

Messages travel in sessions, and are numbered within each. A host opens a session with all that it is running, and
quotes an invitation that is good only once. So a late or repeated message can never be taken for news, and any gap
just ends the session.
"""

import ipaddress
import socket
from collections.abc import Callable

from msgspec import Raw, Struct, field
from msgspec.structs import replace

from batchyard.client.transport.codec import PROTOCOL, decoder, encode
from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.conf.location import socket_name
from batchyard.conf.records import Config, Record
from batchyard.sched.model.events import AnyNodeReport, NodeRegistered
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, PowerDownNode, SetStepState


class Envelope(Struct, array_like=True):
    """The same in every protocol, so that each side can tell the other that they differ."""

    protocol: int
    session: bytes
    sequence: int
    body: Raw


decode_envelope: Callable[[bytes], Envelope] = decoder(Envelope)


def encode_envelope(session: bytes, sequence: int, message: object) -> bytes:
    return encode((PROTOCOL, session, sequence, message))  # an Envelope, without copying its body twice


class LinkSession:
    """One side's numbering of what it sends, and its check of what it receives."""

    def __init__(self, session_id: bytes, received: int = 0) -> None:
        self.id, self._sent, self._received = session_id, 0, received

    def encode_next(self, message: object) -> bytes:
        self._sent += 1
        return encode_envelope(self.id, self._sent, message)

    def receive_in_order(self, envelope: Envelope) -> bool:
        self._received += 1
        return envelope.sequence == self._received


class LinkMessage(Record, frozen=True, tag=True):
    pass


class OpenSession(LinkMessage, frozen=True, tag="Join"):
    """The first message of a session."""

    invitation: bytes
    registration: NodeRegistered


class ForwardedRpc(LinkMessage, frozen=True, tag="Forwarded"):
    """A call from the node's door."""

    connection_id: int = field(name="number")
    caller: Identity
    request: RpcRequest = field(name="knock")


class ClientDisconnected(LinkMessage, frozen=True, tag="CallerLeft"):
    connection_id: int = field(name="number")


class SessionInvitation(LinkMessage, frozen=True, tag="Invite"):
    """The session that this is addressed to is over, or unknown."""

    invitation: bytes


class RegistrationAck(LinkMessage, frozen=True, tag="Welcome"):
    """Answers a registration."""

    heartbeat_interval: float = field(name="heartbeat")  # seconds
    reject_reason: str = field(name="objection", default="")  # why the host is unfit, if it is
    store_id: str = ""  # of the controller's store, which the node records with its next launch


class TimestampedCommand(LinkMessage, frozen=True, tag="Timed"):
    """An order with a deadline, and the controller's time, so that the two clocks need not agree."""

    command: LaunchStep | SetStepState = field(name="order")
    now: float

    def on_local_clock(self, now: float) -> LaunchStep | SetStepState:
        steer = self.command.desired_state if isinstance(self.command, LaunchStep) else self.command
        steer = replace(steer, deadline=steer.deadline + now - self.now)
        return replace(self.command, desired_state=steer) if isinstance(self.command, LaunchStep) else steer


def with_timestamp(
    order: AnyStepCommand | PowerDownNode, now: float
) -> AnyStepCommand | PowerDownNode | TimestampedCommand:
    match order:
        case LaunchStep(desired_state=SetStepState(deadline=deadline)) | SetStepState(deadline=deadline) if deadline:
            return TimestampedCommand(order, now)
    return order


class HeartbeatAck(LinkMessage, frozen=True, tag="Beat"):
    """Answers a heartbeat, so that the node notices if the last orders were lost."""


class ForwardedResponse(LinkMessage, frozen=True, tag="Relayed"):
    connection_id: int = field(name="number")
    response: Raw
    last: bool


class ReloadConfig(LinkMessage, frozen=True, tag="Reload"):
    generation: int = field(name="number", default=0)


class ConfigReloaded(LinkMessage, frozen=True, tag="Reloaded"):
    """Answers a Reload, after the registration that goes by the new conf."""

    generation: int = field(name="number")
    reject_reason: str = field(name="refusal", default="")  # why the host keeps its old conf, if it does


class ShutDownNode(LinkMessage, frozen=True, tag="Quit"):
    pass


ToController = AnyNodeReport | OpenSession | ForwardedRpc | ClientDisconnected | ConfigReloaded
ToNode = (
    AnyStepCommand
    | PowerDownNode
    | TimestampedCommand
    | SessionInvitation
    | RegistrationAck
    | HeartbeatAck
    | ForwardedResponse
    | ReloadConfig
    | ShutDownNode
)


def endpoint(config: Config, listening: bool) -> str:
    settings = config.settings
    if not settings.controller_port:
        return f"ipc://@{socket_name(config.path)}/link"
    host = "127.0.0.1" if settings.controller_address == "localhost" else settings.controller_address
    if listening and "noctldinaddrany" not in settings.communication_parameters and not _is_loopback(host):
        host = "*"
    elif listening:
        host = str(socket.getaddrinfo(host, None)[0][4][0])  # ZeroMQ binds only to addresses
    return f"tcp://{f'[{host}]' if ':' in host else host}:{settings.controller_port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
