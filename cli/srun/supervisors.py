"""srun's connections to the supervisors of its step. sattach has the same.

srun listens on an abstract Unix socket, and each supervisor connects to it and proves itself with the step's token.
Supervisors on other hosts reach the same socket through an encrypted tunnel.
"""

import errno
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from batchyard.cli.srun.streams import LocalStreams
from batchyard.client.transport import step_io
from batchyard.client.transport.channel import Channel, accept_connections, host_id, listen, peer_credentials
from batchyard.client.transport.codec import decoder
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import SrunAddress, TunnelAddress
from batchyard.conf.records import Settings

if TYPE_CHECKING:
    from batchyard.client.transport.tunnel import LocalAddress

OnMessage = Callable[[int, step_io.ToSrun], object]
OnClose = Callable[[int], object]

_decode = decoder(step_io.ToSrun)


class SupervisorConnections:
    """Nodes are numbered by their position in the step's layout."""

    def __init__(self, loop: EventLoop, settings: Settings, hosts: tuple[str, ...]) -> None:
        self.channels: dict[int, Channel] = {}  # the open ones, by node
        self.ever_connected: set[int] = set()
        self._loop = loop
        self._listener = _listen_on_random_number()
        this_host = host_id()
        tunnel = None
        if settings.controller_port and set(hosts) != {this_host}:
            tunnel = start_tunnel(step_io.srun_address(self._listener.number), settings)
        self.srun_address = SrunAddress(this_host, self._listener.number, os.urandom(16), tunnel)

    def start(self, on_message: OnMessage, on_close: OnClose) -> None:
        accept_connections(self._loop, self._listener.sock, lambda sock: self._accept(sock, on_message, on_close))

    def send(self, node: int, message: step_io.FromSrun) -> None:
        if channel := self.channels.get(node):
            channel.send(message)

    def broadcast(self, message: step_io.FromSrun) -> None:
        for channel in self.channels.values():
            channel.send(message)

    def _accept(self, sock: socket.socket, on_message: OnMessage, on_close: OnClose) -> None:
        _pid, uid, _gid = peer_credentials(sock)
        if uid not in (0, os.getuid()):  # a supervisor runs as root, or as the step's own user
            sock.close()
            return
        node: int | None = None  # known from the first message

        def receive(message: step_io.ToSrun) -> None:
            nonlocal node
            if node is None:
                if not isinstance(message, step_io.SupervisorHello) or message.token != self.srun_address.token:
                    channel.close()
                    return
                node = message.node_id
                self.channels[node] = channel
                self.ever_connected.add(node)
            on_message(node, message)

        def closed() -> None:
            if node is not None:
                del self.channels[node]
                on_close(node)

        channel = Channel(self._loop, sock, _decode, receive, closed)


class InputForwarder:
    """Sends standard input to every node. It reads the next chunk only when all have consumed the last."""

    def __init__(
        self, streams: LocalStreams, supervisors: SupervisorConnections, node_count: int, task: int | None = None
    ) -> None:
        """`task` is the only one that gets the input, if it is given."""
        self.is_enabled = False  # until the step runs, and again after the end of the input
        self._streams = streams
        self._supervisors = supervisors
        self._node_count = node_count
        self._task = task
        self._is_reading = False
        self._unacknowledged: set[int] = set()  # the nodes that still hold the last chunk

    def read_if_ready(self) -> None:
        if not self.is_enabled or self._is_reading or self._unacknowledged:
            return
        if len(self._supervisors.ever_connected) >= self._node_count and self._supervisors.channels:
            self._is_reading = True
            self._streams.read_once(self._send)

    def give_up_nodes(self, count: int) -> None:
        """So many nodes will never connect."""
        self._node_count -= count
        self.read_if_ready()

    def acknowledge(self, node: int) -> None:
        """The node has consumed the last chunk, or has closed its connection."""
        if self._unacknowledged:
            self._unacknowledged.discard(node)
            self.read_if_ready()

    def _send(self, data: bytes) -> None:
        self.is_enabled = bool(data)
        self._is_reading = False
        self._unacknowledged = set(self._supervisors.channels)
        self._supervisors.broadcast(step_io.TaskInput(data, task=self._task))


class _NumberedListener(NamedTuple):
    sock: socket.socket
    number: int  # in the socket's name; tasks are told it as if it were a port


def _listen_on_random_number() -> _NumberedListener:
    while True:
        number = 1024 + int.from_bytes(os.urandom(2)) % (65536 - 1024)
        try:
            return _NumberedListener(listen(step_io.srun_address(number)), number)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def start_tunnel(local_address: "LocalAddress", settings: Settings) -> TunnelAddress:
    """Let the step's other hosts reach a socket of this one."""
    from batchyard.client.transport import tunnel  # brings in ZeroMQ, which no step on one host needs

    address = _address_towards_controller(settings)
    if _is_loopback(settings.controller_address) or not _is_loopback(address):
        return tunnel.start_tunnel_server(local_address, address, settings.srun_port_range)
    # This is the controller's host, and /etc/hosts gives its name a loopback address, as Debian's does with 127.0.1.1.
    # The nodes know the name by another address, so srun listens on all, like the controller, and gives them the name.
    any_address = "::" if ":" in address else "0.0.0.0"
    started = tunnel.start_tunnel_server(local_address, any_address, settings.srun_port_range)
    return replace(started, address=settings.controller_address)


def _address_towards_controller(settings: Settings) -> str:
    """The address by which this host reaches the controller, which the nodes can therefore reach too. Sends nothing."""
    addresses = socket.getaddrinfo(settings.controller_address, settings.controller_port, type=socket.SOCK_DGRAM)
    family, _type, _protocol, _name, controller = addresses[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(controller)
        own_address, *_ = probe.getsockname()
        return str(own_address)


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "localhost")
