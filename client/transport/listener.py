"""The socket on which srun or sbcast waits for processes on the nodes.

It is an abstract Unix socket. Processes on other hosts reach the same socket through an encrypted tunnel.
"""

import errno
import os
import socket
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from batchyard.client.transport import step_io
from batchyard.client.transport.channel import host_id, listen
from batchyard.client.transport.program import SrunAddress, TunnelAddress
from batchyard.conf.records import Settings

if TYPE_CHECKING:
    from batchyard.client.transport.tunnel import LocalAddress


class Listener(NamedTuple):
    sock: socket.socket
    address: SrunAddress


def listen_for_nodes(settings: Settings, hosts: tuple[str, ...]) -> Listener:
    """`hosts` has the host ids of the nodes. It is empty if they are not known."""
    sock, number = _listen_on_random_number()
    this_host = host_id()
    tunnel = None
    if settings.controller_port and set(hosts) != {this_host}:
        tunnel = start_tunnel(step_io.srun_address(number), settings)
    return Listener(sock, SrunAddress(this_host, number, os.urandom(16), tunnel))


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
    """Let the other hosts reach a socket of this one."""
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
