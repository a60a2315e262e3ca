"""The controller's socket, which admits only those who hold the cluster key."""

import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

import zmq

from batchyard.client.transport import curve
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Config
from batchyard.daemon.common import link
from batchyard.daemon.common.cluster_key import make_key, read_keys
from batchyard.daemon.common.process import FatalError

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.metrics.gate import Gate
    from batchyard.daemon.slurmctld.metrics.http import Server


def _listen(address: str) -> socket.socket:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    family, *_, place = socket.getaddrinfo("0.0.0.0" if host == "*" else host.strip("[]"), port)[0]
    six = family == socket.AF_INET6
    listener = socket.create_server(place, family=family, backlog=curve.BACKLOG, dualstack_ipv6=six)
    listener.setblocking(False)
    return listener


class Port:
    """The TCP listener is ours and only lent to ZeroMQ, so that it can change hands without ever being closed."""

    def __init__(self, loop: EventLoop, config: Config, on_data: Callable[[str, bytes], object]) -> None:
        if not read_keys(config):
            make_key(config)
        keys = read_keys(config)
        assert keys
        self._loop, self._context = loop, zmq.Context()
        self._gate: Gate | None = None
        raw = self._raw = curve.server_socket(self._context, loop, keys.server_secret, keys.client)
        self._address = link.endpoint(config, listening=True)
        raw.ipv6 = "[" in self._address
        try:
            self._listener = _listen(self._address) if config.settings.controller_port else None
            self._bind(self._address, self._listener)
        except (OSError, zmq.ZMQError) as error:
            raise FatalError(f"cannot listen on {self._address}: {os.strerror(error.errno or 0)}") from None
        self._socket = curve.ZmqChannel(
            loop, raw, lambda frames: on_data(frames[0].decode(errors="replace"), frames[-1])
        )

    def send(self, host: str, data: bytes) -> bool:
        return self._socket.send(host.encode(), data)

    def share(self, server: "Server | None") -> None:
        """With HTTP, if it is a TCP port. None gives it back to ZeroMQ alone."""
        if server and self._listener and not self._gate:
            from batchyard.daemon.slurmctld.metrics.gate import Gate

            name = f"batchyard/{os.urandom(16).hex()}"
            self._move(f"ipc://@{name}", None)
            self._gate = Gate(self._loop, self._listener, f"\0{name}", server)
        elif self._gate and not server:
            self._move(self._address, self._listener)
            self._gate.close()
            self._gate = None

    def close(self) -> None:
        self._socket.close(linger=1000)
        self._context.destroy(linger=0)
        if self._gate:
            self._gate.close()
        if self._listener:
            self._listener.close()

    def _move(self, address: str, listener: socket.socket | None) -> None:
        """It breaks the hosts' connections, which they make again."""
        self._raw.unbind(self._raw.get_string(zmq.LAST_ENDPOINT))
        self._bind(address, listener)
        self._socket.check()

    def _bind(self, address: str, listener: socket.socket | None) -> None:
        self._raw.use_fd = os.dup(listener.fileno()) if listener else -1
        self._raw.bind(address)
