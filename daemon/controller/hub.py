"""The controller's end of the links to its nodes."""

import os
from collections.abc import Callable

import zmq

from batchyard.client.wire import curve
from batchyard.client.wire.codec import PROTOCOL, Malformed, decoder
from batchyard.client.wire.loop import Loop
from batchyard.conf.records import Config
from batchyard.daemon import link
from batchyard.daemon.process import Fatal, log
from batchyard.sched.model.events import Heartbeat, Registered

_decode_envelope, _decode_body = decoder(link.Envelope), decoder(link.Upward)


class Hub:
    def __init__(self, loop: Loop, config: Config, on_message: Callable[[str, link.Upward], object]) -> None:
        self.peers: dict[str, link.Sequence] = {}
        self._start, self._on_message = os.urandom(8), on_message
        if not link.read_keys(config):
            link.make_key(config)
        keys = link.read_keys(config)
        assert keys
        self._context = zmq.Context()
        raw = curve.server(self._context, loop, keys.server_secret, keys.client)
        address = link.endpoint(config, listening=True)
        raw.ipv6 = "[" in address
        try:
            raw.bind(address)
        except zmq.ZMQError as error:
            raise Fatal(f"cannot listen on {address}: {os.strerror(error.errno or 0)}") from None
        self._socket = curve.Socket(loop, raw, self._receive)

    def send(self, node: str, message: link.Downward) -> bool:
        return node in self.peers and self._socket.send(node.encode(), self.peers[node].seal(message))

    def broadcast(self, message: link.Downward) -> None:
        for node in self.peers:
            self.send(node, message)

    def close(self) -> None:
        self._socket.close(linger=1000)
        self._context.destroy(linger=0)

    def _receive(self, frames: list[bytes]) -> None:
        node = frames[0].decode(errors="replace")
        try:
            envelope: link.Envelope = _decode_envelope(frames[-1])
            if envelope.protocol != PROTOCOL:
                raise Malformed(f"it speaks protocol {envelope.protocol}, and this controller {PROTOCOL}")
            message: link.Upward = _decode_body(envelope.body)
        except Malformed as error:
            log.error("ignoring a message from node %s: %s", node, error)
            return
        peer = self.peers.get(node) or self.peers.setdefault(node, link.Sequence(self._start))
        if not peer.follows(envelope, afresh=isinstance(message, Registered)):
            self.send(node, link.Resync())
            return
        if isinstance(message, Registered | Heartbeat):
            self.send(node, link.Welcome() if isinstance(message, Registered) else link.Beat())
        self._on_message(node, message)
