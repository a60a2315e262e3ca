"""A host's connection to the controller's port. It is made again whenever it breaks."""

from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from batchyard.client.transport import curve
from batchyard.client.transport.loop import Callback, EventLoop, Timer
from batchyard.conf.records import Config
from batchyard.daemon.common import link
from batchyard.daemon.common.cluster_key import KEY_FILE, key_paths, read_keys
from batchyard.daemon.common.process import FatalError

_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_BAD_LUCK = 2  # refusals in a row that a dying controller could explain
# Left to itself, TCP would wait minutes between its attempts, and be that late to notice that a partition has healed.
_CONNECT_TIMEOUT, _ACK_TIMEOUT = 3_000, 20_000  # ms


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
        self._loop, self._config, self._name = loop, config, name
        self._on_data, self._on_change, self._on_problem = on_data, on_change, on_problem
        self._context, self._keys = zmq.Context(), read_keys(config)
        self._sockets: tuple[curve.ZmqChannel, ...] = ()  # for messages, and for the events of that one
        self._connected, self._refusals = False, 0
        self._next_look: Timer | None = None
        self._open()
        self._look_for_key(0.01)

    def send(self, data: bytes) -> None:
        if self._connected:
            self._sockets[0].send(data)

    def close(self) -> None:
        self._close_sockets()
        self._context.destroy(linger=0)

    def _look_for_key(self, pause: float) -> None:
        """Until there is a connection, since the key may yet be copied here, or put right."""
        problem = f"this host has no cluster key: copy the controller's to {key_paths(self._config)[0]}"
        try:
            keys = read_keys(self._config)
        except (FatalError, OSError) as error:
            keys, problem = None, str(error)
        if keys and keys != self._keys:
            self._keys = keys
            self._open()
        elif not self._keys and pause > 0.2:
            self._on_problem(problem)
        self._next_look = self._loop.after(pause, lambda: self._look_for_key(min(1, pause * 1.2)))

    def _open(self) -> None:
        self._close_sockets()
        if keys := self._keys:
            address = link.endpoint(self._config, listening=False)
            raw = curve.client_socket(self._context, keys.server, keys.client, keys.client_secret)
            raw.routing_id, raw.ipv6 = self._name.encode(), "[" in address
            raw.reconnect_ivl, raw.reconnect_ivl_max = 50, 400
            raw.connect_timeout, raw.tcp_maxrt = _CONNECT_TIMEOUT, _ACK_TIMEOUT
            events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSALS
            monitor = raw.get_monitor_socket(events, f"inproc://monitor-{keys.client.hex()}-{raw.fileno()}")
            raw.connect(address)
            self._sockets = (
                curve.ZmqChannel(self._loop, raw, lambda frames: self._on_data(frames[-1])),
                curve.ZmqChannel(self._loop, monitor, self._connection_changed),
            )

    def _close_sockets(self) -> None:
        if self._sockets:
            self._sockets[0].raw.disable_monitor()
        for each in self._sockets:
            each.close(linger=200 if self._connected else 0)
        self._sockets, self._refusals = (), 0

    def _connection_changed(self, frames: list[bytes]) -> None:
        event, was_connected = parse_monitor_message(frames)["event"], self._connected
        self._connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        self._refusals = 0 if self._connected else self._refusals + bool(event & _REFUSALS)
        if event & _REFUSALS and self._refusals > _BAD_LUCK:
            self._on_problem(f"the controller refuses this host's {KEY_FILE}: copy the controller's own here")
        if self._connected != was_connected:
            if self._next_look:
                self._next_look.cancel()
            if not self._connected:
                self._look_for_key(1)
            self._on_change()
