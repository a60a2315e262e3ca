"""srun's connections to the supervisors of its step. sattach has the same.

srun listens on an abstract Unix socket, and each supervisor connects to it and proves itself with the step's token.
Supervisors on other hosts reach the same socket through an encrypted tunnel.
"""

import os
import socket
from collections.abc import Callable

from batchyard.cli.srun.streams import LocalStreams
from batchyard.client.transport import step_io
from batchyard.client.transport.channel import Channel, accept_connections, peer_credentials
from batchyard.client.transport.codec import decoder
from batchyard.client.transport.listener import listen_for_nodes
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Settings

OnMessage = Callable[[int, step_io.ToSrun], object]
OnClose = Callable[[int], object]

_decode = decoder(step_io.ToSrun)


class SupervisorConnections:
    """Nodes are numbered by their position in the step's layout."""

    def __init__(self, loop: EventLoop, settings: Settings, hosts: tuple[str, ...]) -> None:
        self.channels: dict[int, Channel] = {}  # the open ones, by node
        self.ever_connected: set[int] = set()
        self._loop = loop
        self._listener, self.srun_address = listen_for_nodes(settings, hosts)

    def start(self, on_message: OnMessage, on_close: OnClose) -> None:
        accept_connections(self._loop, self._listener, lambda sock: self._accept(sock, on_message, on_close))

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
