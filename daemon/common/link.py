"""The link between the controller and a host (a slurmd or a sackd): its address and its messages.

Messages travel in sessions, and are numbered within each. A host opens a session with all that it is running, and
quotes an invitation that is good only once. So a late or repeated message can never be taken for a new one, and any gap
just ends the session. Nothing is ever retransmitted, since the next session's registration makes up for what was lost.

The two ends are slurmctld/nodes/sessions.py and slurmd/controller_connection.py.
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
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node_commands import AnyDaemonCommand, AnyStepCommand, LaunchStep, SetStepState
from batchyard.sched.model.node_reports import AnyNodeReport, NodeRegistered
from batchyard.sched.model.summary import SummaryRequest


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
        self.id = session_id
        self._sent = 0  # how many messages
        self._received = received

    def encode_next(self, message: object) -> bytes:
        self._sent += 1
        return encode_envelope(self.id, self._sent, message)

    def receive_in_order(self, envelope: Envelope) -> bool:
        """Count a message, and say whether it is the one that was due."""
        self._received += 1
        return envelope.sequence == self._received


class LinkMessage(Record, frozen=True, tag=True):
    pass


class OpenSession(LinkMessage, frozen=True, tag="Join"):
    """The first message of a session."""

    invitation: bytes
    registration: NodeRegistered


class ForwardedRpc(LinkMessage, frozen=True, tag="Forwarded"):
    """An RPC from a command on the host, which the host's daemon has authenticated."""

    connection_id: int = field(name="number")
    caller: Identity
    request: RpcRequest = field(name="knock")


class ClientDisconnected(LinkMessage, frozen=True, tag="CallerLeft"):
    """The command of a ForwardedRpc has hung up before its last response."""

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
    """A command with a deadline, and the controller's time, so that the two clocks need not agree."""

    command: LaunchStep | SetStepState = field(name="order")
    now: float

    def on_local_clock(self, now: float) -> LaunchStep | SetStepState:
        """The command, with its deadline moved to the clock that shows `now`."""

        def shifted(state: SetStepState) -> SetStepState:
            return replace(state, deadline=state.deadline + now - self.now)

        if isinstance(self.command, LaunchStep):
            return replace(self.command, desired_state=shifted(self.command.desired_state))
        return shifted(self.command)


def with_timestamp(
    command: AnyStepCommand | AnyDaemonCommand, now: float
) -> AnyStepCommand | AnyDaemonCommand | TimestampedCommand:
    """Only a command that has a deadline needs one."""
    if isinstance(command, LaunchStep) and command.desired_state.deadline:
        return TimestampedCommand(command, now)
    if isinstance(command, SetStepState) and command.deadline:
        return TimestampedCommand(command, now)
    return command


class HeartbeatAck(LinkMessage, frozen=True, tag="Beat"):
    """Answers a heartbeat, so that the node notices if the last commands were lost."""


class ForwardedResponse(LinkMessage, frozen=True, tag="Relayed"):
    connection_id: int = field(name="number")
    response: Raw
    last: bool


class ReloadConfig(LinkMessage, frozen=True, tag="Reload"):
    """Read slurm.conf again. The generation counts the controller's reconfigurations."""

    generation: int = field(name="number", default=0)


class ConfigReloaded(LinkMessage, frozen=True, tag="Reloaded"):
    """Answers a ReloadConfig, after the registration that goes by the new conf."""

    generation: int = field(name="number")
    reject_reason: str = field(name="refusal", default="")  # why the host keeps its old conf, if it does


class SetNodeLogLevel(LinkMessage, frozen=True, tag="SetLogLevel"):
    level: str  # as in SlurmdDebug


class ShutDownNode(LinkMessage, frozen=True, tag="Quit"):
    pass


class SummarizeJob(LinkMessage, frozen=True, tag="Summarize"):
    """Write a job's summary as its user, and send it to the request's targets."""

    number: int
    user: Identity
    request: SummaryRequest


class JobSummarized(LinkMessage, frozen=True, tag="Summarized"):
    """Answers the SummarizeJob of that number."""

    number: int
    summary: str = ""
    problem: str = ""  # why there is none, or why it was not sent


ToController = AnyNodeReport | OpenSession | ForwardedRpc | ClientDisconnected | ConfigReloaded | JobSummarized
ToNode = (
    AnyStepCommand
    | AnyDaemonCommand
    | TimestampedCommand
    | SessionInvitation
    | RegistrationAck
    | HeartbeatAck
    | ForwardedResponse
    | ReloadConfig
    | SetNodeLogLevel
    | ShutDownNode
    | SummarizeJob
)


def endpoint(config: Config, listening: bool) -> str:
    """The ZeroMQ address that the controller listens on, or that a host connects to."""
    settings = config.settings
    if not settings.controller_port:
        return f"ipc://@{socket_name(config.path)}/link"
    host = "127.0.0.1" if settings.controller_address == "localhost" else settings.controller_address
    if listening:
        on_all_interfaces = "noctldinaddrany" not in settings.communication_parameters and not _is_loopback(host)
        host = "*" if on_all_interfaces else _resolve(host)  # ZeroMQ binds only to addresses
    if ":" in host:
        host = f"[{host}]"
    return f"tcp://{host}:{settings.controller_port}"


def _resolve(host: str) -> str:
    *_, socket_address = socket.getaddrinfo(host, None)[0]
    return str(socket_address[0])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
