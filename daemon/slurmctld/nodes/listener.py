"""The controller's socket for the hosts, which admits only those that hold the cluster key.

The listening TCP socket belongs to this module, and ZeroMQ only borrows it. So it can be handed to the PortMultiplexer
and back, as metrics are switched on and off, without ever being closed.
"""

import os
import socket
from collections.abc import Callable

import zmq

from batchyard.client.transport import curve
from batchyard.client.transport.channel import LISTEN_BACKLOG
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Config
from batchyard.daemon.common import link
from batchyard.daemon.common.cluster_key import make_key, read_keys
from batchyard.daemon.common.process import FatalError
from batchyard.daemon.slurmctld.http import HttpHandler
from batchyard.daemon.slurmctld.nodes.port_sharing import PortMultiplexer

_LINGER_MILLISECONDS = 1000  # for the last messages, such as the command to shut down


class NodeListener:
    """`on_data` gets the name of a host, and one message from it."""

    def __init__(self, loop: EventLoop, config: Config, on_data: Callable[[str, bytes], object]) -> None:
        if not read_keys(config):
            make_key(config)
        keys = read_keys(config)
        assert keys
        self._loop = loop
        self._on_data = on_data
        self._context: curve.ZmqContext = zmq.Context()
        self._multiplexer: PortMultiplexer | None = None  # while the port also serves HTTP
        self._address = link.endpoint(config, listening=True)
        self._raw = curve.server_socket(self._context, loop, keys.server_secret, keys.client)
        self._raw.ipv6 = "[" in self._address
        try:
            # With SlurmctldPort=0 the address is a Unix socket's, and nothing listens on TCP.
            self._tcp_listener = _listen(self._address) if config.settings.controller_port else None
            self._bind(self._address, self._tcp_listener)
        except (OSError, zmq.ZMQError) as error:
            raise FatalError(f"cannot listen on {self._address}: {os.strerror(error.errno or 0)}") from None
        self._channel = curve.ZmqChannel(loop, self._raw, self._receive)

    def send(self, host: str, data: bytes) -> bool:
        """Returns whether the host is connected."""
        return self._channel.send(host.encode(), data)

    def start_http(self, handler: HttpHandler) -> None:
        """Serve HTTP on the same port too, if it is a TCP port. ZeroMQ moves to a Unix socket behind it."""
        if self._tcp_listener and not self._multiplexer:
            name = f"batchyard/{os.urandom(16).hex()}"
            self._rebind(f"ipc://@{name}", None)
            self._multiplexer = PortMultiplexer(self._loop, self._tcp_listener, f"\0{name}", handler)

    def stop_http(self) -> None:
        if self._multiplexer:
            self._rebind(self._address, self._tcp_listener)
            self._multiplexer.close()
            self._multiplexer = None

    def close(self) -> None:
        self._channel.close(linger=_LINGER_MILLISECONDS)
        self._context.destroy(linger=0)
        if self._multiplexer:
            self._multiplexer.close()
        if self._tcp_listener:
            self._tcp_listener.close()

    def _receive(self, frames: list[bytes]) -> None:
        host = frames[0].decode(errors="replace")
        self._on_data(host, frames[-1])

    def _rebind(self, address: str, listener: socket.socket | None) -> None:
        """This breaks the hosts' connections, which they make again."""
        self._raw.unbind(self._raw.get_string(zmq.LAST_ENDPOINT))
        self._bind(address, listener)
        self._channel.check()

    def _bind(self, address: str, listener: socket.socket | None) -> None:
        self._raw.use_fd = os.dup(listener.fileno()) if listener else -1
        self._raw.bind(address)


def _listen(address: str) -> socket.socket:
    """A listening socket for one of ZeroMQ's TCP addresses."""
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    host = "0.0.0.0" if host == "*" else host.strip("[]")
    family, _, _, _, socket_address = socket.getaddrinfo(host, port)[0]
    is_ipv6 = family == socket.AF_INET6
    listener = socket.create_server(socket_address, family=family, backlog=LISTEN_BACKLOG, dualstack_ipv6=is_ipv6)
    listener.setblocking(False)
    return listener
