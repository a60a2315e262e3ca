"""A node's end of the link to the controller."""

import os
from collections.abc import Callable

import zmq
from zmq.utils.monitor import parse_monitor_message

from batchyard.client.wire import curve
from batchyard.client.wire.codec import PROTOCOL, Malformed, decoder
from batchyard.client.wire.loop import Callback, Loop
from batchyard.conf.records import Config
from batchyard.daemon import link
from batchyard.daemon.process import log
from batchyard.sched.model.events import Registered

_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_decode_envelope, _decode_body = decoder(link.Envelope), decoder(link.Downward)


class Uplink:
    """`in_step` is true from the controller's welcome until the next gap or disconnection."""

    def __init__(
        self,
        loop: Loop,
        config: Config,
        node: str,
        registration: Callable[[], Registered],
        on_message: Callable[[link.Downward], object],
        on_gap: Callback,
    ) -> None:
        self.in_step = False
        self._loop, self._config, self._node = loop, config, node
        self._registration, self._on_message, self._on_gap = registration, on_message, on_gap
        self._sequence = link.Sequence(os.urandom(8))
        self._context = zmq.Context()
        self._socket: curve.Socket | None = None
        self._connected = self._complained = False
        self._connect(0.01)

    def send(self, message: link.Upward) -> None:
        """What is dropped here is in the next registration."""
        if self._socket and self._connected:
            self._socket.send(self._sequence.seal(message))

    def register(self) -> None:
        self.in_step = False
        self._on_gap()
        self.send(self._registration())

    def close(self) -> None:
        if self._socket:
            self._socket.close(linger=200 if self._connected else 0)
        self._context.destroy(linger=0)

    def _connect(self, pause: float) -> None:
        if not (keys := link.read_keys(self._config)):
            if pause > 1:
                self._complain(
                    f"waiting for the cluster key: copy the controller's to {link.key_paths(self._config)[0]}"
                )
            self._loop.after(pause, lambda: self._connect(min(2, pause * 1.2)))
            return
        address = link.endpoint(self._config, listening=False)
        raw = curve.client(self._context, keys.server, keys.client, keys.client_secret)
        raw.routing_id, raw.ipv6, raw.reconnect_ivl = self._node.encode(), "[" in address, 50
        raw.reconnect_ivl_max = 400
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | _REFUSALS
        curve.Socket(self._loop, raw.get_monitor_socket(events), self._connection_changed)
        raw.connect(address)
        self._socket = curve.Socket(self._loop, raw, self._receive)

    def _connection_changed(self, frames: list[bytes]) -> None:
        event = parse_monitor_message(frames)["event"]
        self._connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if event & _REFUSALS:
            self._complain(f"the controller refused the handshake: is {link.KEY_FILE} the same on both hosts?")
        self.register()

    def _receive(self, frames: list[bytes]) -> None:
        try:
            envelope: link.Envelope = _decode_envelope(frames[-1])
            if envelope.protocol != PROTOCOL:
                raise Malformed(f"it speaks protocol {envelope.protocol}, and this node {PROTOCOL}")
            message: link.Downward = _decode_body(envelope.body)
        except Malformed as error:
            self._complain(f"cannot understand the controller: {error}")
            return
        welcome = isinstance(message, link.Welcome)
        in_order = self._sequence.follows(envelope, afresh=welcome)
        if welcome:
            self.in_step, self._complained = True, False
        elif isinstance(message, link.Resync) or (self.in_step and not in_order):
            self.register()
        elif self.in_step or isinstance(message, link.Quit | link.Reload):
            self._on_message(message)

    def _complain(self, text: str) -> None:
        if not self._complained:
            self._complained = True
            log.error("%s", text)
