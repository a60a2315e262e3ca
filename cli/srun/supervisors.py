"""srun's connections to the supervisors of its step."""

import errno
import os
import socket
from collections.abc import Callable

from msgspec.structs import replace

from batchyard.client.transport import step_io
from batchyard.client.transport.channel import Channel, accept_connections, host_id, listen, peer_credentials
from batchyard.client.transport.codec import decoder
from batchyard.client.transport.loop import EventLoop
from batchyard.client.transport.program import SrunAddress, TunnelAddress
from batchyard.conf.records import Settings

_decode = decoder(step_io.ToSrun)


def _listen() -> tuple[socket.socket, int]:
    while True:
        number = 1024 + int.from_bytes(os.urandom(2)) % (65536 - 1024)  # tasks are told it as if it were a port
        try:
            return listen(step_io.srun_address(number)), number
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "localhost")


def _offer_tunnel(number: int, settings: Settings) -> TunnelAddress:
    from batchyard.client.transport import tunnel  # brings in ZeroMQ, which no step on one host needs

    local_address = step_io.srun_address(number)
    address = _own_address(settings)
    if _is_loopback(settings.controller_address) or not _is_loopback(address):
        return tunnel.start_tunnel_server(local_address, address, settings.srun_port_range)
    # This is the controller's host, and /etc/hosts gives its name a loopback address, as Debian's does with 127.0.1.1.
    # The nodes know the name by another address, so srun listens on all, like the controller, and gives them the name.
    offered = tunnel.start_tunnel_server(local_address, "::" if ":" in address else "0.0.0.0", settings.srun_port_range)
    return replace(offered, address=settings.controller_address)


def _own_address(settings: Settings) -> str:
    """The address by which this host reaches the controller, which the nodes can therefore reach too. Sends nothing."""
    family, *_, target = socket.getaddrinfo(
        settings.controller_address, settings.controller_port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


class Supervisors:
    """By their node's position in the step."""

    def __init__(self, loop: EventLoop, settings: Settings, hosts: tuple[str, ...]) -> None:
        self.open: dict[int, Channel] = {}
        self.seen: set[int] = set()
        self._loop, (self._listener, number) = loop, _listen()
        here, tunnel_address = host_id(), None
        if settings.controller_port and set(hosts) != {here}:
            tunnel_address = _offer_tunnel(number, settings)
        self.rendezvous = SrunAddress(here, number, os.urandom(16), tunnel_address)

    def start(self, on_message: Callable[[int, step_io.ToSrun], object], on_close: Callable[[int], object]) -> None:
        accept_connections(self._loop, self._listener, lambda sock: self._accept(sock, on_message, on_close))

    def send(self, node: int, message: step_io.FromSrun) -> None:
        if channel := self.open.get(node):
            channel.send(message)

    def broadcast(self, message: step_io.FromSrun) -> None:
        for channel in self.open.values():
            channel.send(message)

    def _accept(
        self,
        sock: socket.socket,
        on_message: Callable[[int, step_io.ToSrun], object],
        on_close: Callable[[int], object],
    ) -> None:
        node: int | None = None
        if peer_credentials(sock)[1] not in (0, os.getuid()):  # a supervisor is root's, or its user's own
            sock.close()
            return

        def receive(message: step_io.ToSrun) -> None:
            nonlocal node
            if node is None:
                if not isinstance(message, step_io.SupervisorHello) or message.token != self.rendezvous.token:
                    channel.close()
                    return
                node = message.node_id
                self.open[node] = channel
                self.seen.add(node)
            on_message(node, message)

        def closed() -> None:
            if node is not None:
                del self.open[node]
                on_close(node)

        channel = Channel(self._loop, sock, _decode, receive, closed)
