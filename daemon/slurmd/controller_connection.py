"""A host's connection to the controller.

ControllerSocket carries bytes, encrypted, and connects again whenever it has to. ControllerConnection runs the sessions
of daemon/common/link.py over it:

1. The host sends a heartbeat in a session that the controller does not know.
2. The controller answers with an invitation.
3. The host opens a new session, with that invitation and its registration.
4. Messages flow, numbered. After a gap in the numbers or a broken connection, the host goes back to 1.

Nothing is queued or sent again. Whatever is dropped between two sessions is in the next registration.
"""

import os
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from batchyard.client.transport import curve
from batchyard.client.transport.codec import PROTOCOL, MalformedMessage, decoder
from batchyard.client.transport.local_rpc import NODE_SOCKET_SUFFIX, RpcRequest, RpcResponse
from batchyard.client.transport.loop import Callback, EventLoop, Timer
from batchyard.conf.records import Config
from batchyard.daemon.common import link
from batchyard.daemon.common.cluster_key import KEY_FILE, key_paths, read_keys
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.common.rpc_server import LocalRpcServer
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import heartbeat_interval
from batchyard.sched.model.node_reports import Heartbeat, NodeRegistered
from batchyard.sched.model.replies import UNREACHABLE, Refusal

_decode_message = decoder(link.ToNode)

_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_MAX_FAILED_HANDSHAKES = 2  # in a row; a dying controller could explain that many

# In milliseconds. Left to itself, TCP would wait minutes between its attempts, and be that late to notice that a
# network partition has healed.
_CONNECT_TIMEOUT = 3_000
_ACK_TIMEOUT = 20_000

# The seconds between two readings of the key file grow from the first of these to the last.
_FIRST_KEY_INTERVAL = 0.01
_KEY_IS_LATE_INTERVAL = 0.2  # beyond it, a missing key is reported
_MAX_KEY_INTERVAL = 1


class ControllerConnection:
    """`on_message` gets each session's messages once and in order. The host's RPCs are passed on, too."""

    def __init__(
        self,
        loop: EventLoop,
        config: Config,
        name: str,
        make_registration: Callable[[], NodeRegistered],
        make_heartbeat: Callable[[], Heartbeat],
        on_message: Callable[[link.ToNode], object],
    ) -> None:
        self.reject_reason = ""  # why the controller rejected the last registration, if it did
        self._loop = loop
        self._controller_host = config.settings.controller_host
        self._make_registration = make_registration
        self._make_heartbeat = make_heartbeat
        self._on_message = on_message
        self._session = link.LinkSession(os.urandom(8))
        self._session_is_open = False  # it was opened with an invitation
        self._last_problem = ""  # that was logged; the host's commands are told it too
        self._heartbeat_interval = heartbeat_interval(config.settings)
        self._heartbeat_timer = loop.after(self._heartbeat_interval, self._send_heartbeat)
        self._rpc_server = LocalRpcServer(
            loop, config.path, NODE_SOCKET_SUFFIX, self._forward_rpc, self._on_client_gone
        )
        self._socket = ControllerSocket(loop, config, name, self._receive, self._ask_for_session, self._report_problem)

    def send(self, message: link.ToController) -> None:
        if self._session_is_open:
            self._socket.send(self._session.encode_next(message))

    def register(self) -> None:
        if self._session_is_open:
            self.send(self._make_registration())

    def close(self) -> None:
        self._socket.close()

    def _ask_for_session(self) -> None:
        self._replace_session(is_open=False)
        self._send_heartbeat()

    def _replace_session(self, is_open: bool) -> None:
        """The replies to the old session's RPCs will never come, so their clients are made to try again."""
        self._session = link.LinkSession(os.urandom(8))
        self._session_is_open = is_open
        for connection_id in list(self._rpc_server.connections):
            self._rpc_server.disconnect(connection_id)

    def _send_heartbeat(self) -> None:
        self._socket.send(self._session.encode_next(self._make_heartbeat()))
        self._heartbeat_timer.cancel()
        self._heartbeat_timer = self._loop.after(self._heartbeat_interval, self._send_heartbeat)

    def _receive(self, data: bytes) -> None:
        try:
            envelope = link.decode_envelope(data)
            if envelope.protocol != PROTOCOL:
                self._report_problem(
                    f"the controller speaks protocol {envelope.protocol}, and this host {PROTOCOL}:"
                    " install the same batchyard on both"
                )
                return
            message: link.ToNode = _decode_message(envelope.body)
        except MalformedMessage as error:
            self._report_problem(f"cannot understand the controller: {error}")
            return
        if envelope.session != self._session.id:
            return
        if isinstance(message, link.SessionInvitation):
            self._replace_session(is_open=True)
            self.send(link.OpenSession(message.invitation, self._make_registration()))
        elif not self._session.receive_in_order(envelope):
            self._ask_for_session()
        elif isinstance(message, link.ForwardedResponse):
            self._rpc_server.respond(message.connection_id, message.response, message.last)
        elif isinstance(message, link.RegistrationAck):
            self._on_registration_ack(message)
            self._on_message(message)
        else:
            self._on_message(message)

    def _on_registration_ack(self, ack: link.RegistrationAck) -> None:
        if ack.reject_reason and ack.reject_reason != self.reject_reason:
            log.error("the controller will not use this host: %s", ack.reject_reason)
        self.reject_reason = ack.reject_reason
        self._last_problem = ""
        if ack.heartbeat_interval != self._heartbeat_interval:
            self._heartbeat_interval = ack.heartbeat_interval
            self._send_heartbeat()

    def _forward_rpc(self, connection_id: int, caller: Identity, request: RpcRequest) -> None:
        if self._session_is_open:
            self.send(link.ForwardedRpc(connection_id, caller, request))
            return
        unreachable = f"this host cannot reach the controller on {self._controller_host}, or it is not running"
        refusal = Refusal(UNREACHABLE, self._last_problem or unreachable)
        self._rpc_server.respond(connection_id, RpcResponse(refusal), last=True)

    def _on_client_gone(self, connection_id: int) -> None:
        self.send(link.ClientDisconnected(connection_id))

    def _report_problem(self, problem: str) -> None:
        if problem != self._last_problem:
            self._last_problem = problem
            log.error("%s", problem)


class ControllerSocket:
    """`on_change` is called when it connects or disconnects, and `on_problem` when waiting will not help."""

    def __init__(
        self,
        loop: EventLoop,
        config: Config,
        name: str,
        on_data: Callable[[bytes], object],
        on_change: Callback,
        on_problem: Callable[[str], object],
    ) -> None:
        self._loop = loop
        self._config = config
        self._name = name
        self._on_data = on_data
        self._on_change = on_change
        self._on_problem = on_problem
        self._zmq_context = zmq.Context()
        self._keys = read_keys(config)
        self._channel: curve.ZmqChannel | None = None  # None while this host has no key
        self._monitor: curve.ZmqChannel | None = None  # tells of the channel's handshakes and disconnections
        self._is_connected = False
        self._failed_handshakes = 0  # since the last connection
        self._key_timer: Timer | None = None
        self._open()
        self._watch_key(_FIRST_KEY_INTERVAL)

    def send(self, data: bytes) -> None:
        if self._channel and self._is_connected:
            self._channel.send(data)

    def close(self) -> None:
        self._close_channel()
        self._zmq_context.destroy(linger=0)

    def _watch_key(self, interval: float) -> None:
        """Read the key again until there is a connection, since it may yet be copied here, or put right."""
        problem = f"this host has no cluster key: copy the controller's to {key_paths(self._config)[0]}"
        try:
            keys = read_keys(self._config)
        except (FatalError, OSError) as error:
            keys = None
            problem = str(error)
        if keys and keys != self._keys:
            self._keys = keys
            self._open()
        elif not self._keys and interval > _KEY_IS_LATE_INTERVAL:
            self._on_problem(problem)
        next_interval = min(interval * 1.2, _MAX_KEY_INTERVAL)
        self._key_timer = self._loop.after(interval, lambda: self._watch_key(next_interval))

    def _open(self) -> None:
        self._close_channel()
        keys = self._keys
        if not keys:
            return
        address = link.endpoint(self._config, listening=False)
        sock = curve.client_socket(self._zmq_context, keys.server, keys.client, keys.client_secret)
        sock.routing_id = self._name.encode()
        sock.ipv6 = "[" in address
        sock.reconnect_ivl = 50
        sock.reconnect_ivl_max = 400
        sock.connect_timeout = _CONNECT_TIMEOUT
        sock.tcp_maxrt = _ACK_TIMEOUT
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
        monitor = sock.get_monitor_socket(events, f"inproc://monitor-{keys.client.hex()}-{sock.fileno()}")
        sock.connect(address)
        self._channel = curve.ZmqChannel(self._loop, sock, lambda frames: self._on_data(frames[-1]))
        self._monitor = curve.ZmqChannel(self._loop, monitor, self._on_socket_event)

    def _close_channel(self) -> None:
        if self._channel and self._monitor:
            linger = 200 if self._is_connected else 0  # milliseconds for the last messages to leave
            self._channel.raw.disable_monitor()
            self._channel.close(linger=linger)
            self._monitor.close(linger=linger)
        self._channel = None
        self._monitor = None
        self._failed_handshakes = 0

    def _on_socket_event(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        was_connected = self._is_connected
        self._is_connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if self._is_connected:
            self._failed_handshakes = 0
        elif event & _HANDSHAKE_FAILED:
            self._failed_handshakes += 1
            if self._failed_handshakes > _MAX_FAILED_HANDSHAKES:
                self._on_problem(f"the controller refuses this host's {KEY_FILE}: copy the controller's own here")
        if self._is_connected == was_connected:
            return
        if self._key_timer:
            self._key_timer.cancel()
        if not self._is_connected:
            self._watch_key(_MAX_KEY_INTERVAL)
        self._on_change()
