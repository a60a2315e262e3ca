"""The sattach commands of a step on this node.

Each gets the step's latest output, and from then on a copy of all that srun is sent, without labels. It may also write
to the tasks' input.

Invariant: an sattach never holds the step back. One that falls too far behind is cut off, and it then reports that.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from batchyard.client.transport import step_io
from batchyard.client.transport.codec import MalformedMessage, decoder
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.client.transport.program import SrunAddress
from batchyard.daemon.slurmstepd.local_step import LocalStep
from batchyard.daemon.slurmstepd.stdio.connection import ClientConnection

_MAX_CONNECTIONS = 16
_MAX_BACKLOG = 16 << 20  # bytes that one sattach has yet to take
_RECENT_BYTES = 128 << 10
_RECENT_MESSAGES = 1024
_FLUSH_TIMEOUT = 5  # seconds for which the step's end waits for the last output to be taken


class SattachConnections:
    def __init__(
        self, loop: EventLoop, local: LocalStep, on_input: Callable[[ClientConnection, step_io.TaskInput], object]
    ) -> None:
        self._loop = loop
        self._local = local
        self._on_input = on_input
        self._connections: dict[bytes, ClientConnection] = {}  # by the token of their address
        self._recent_output: deque[step_io.TaskOutput] = deque()
        self._recent_bytes = 0
        self._task_ends: list[step_io.TasksEnded] = []
        self._is_closing = False
        self._on_closed: Callback | None = None

    def connect(self, encoded_address: bytes) -> None:
        """Nothing is reported if this fails: the sattach finds that the node has not answered."""
        if self._is_closing or len(self._connections) >= _MAX_CONNECTIONS:
            return
        try:
            address: SrunAddress = decoder(SrunAddress)(encoded_address)
            if address.token in self._connections:  # its RPC was repeated
                return
            on_close = partial(self._disconnect, address.token)
            connection = ClientConnection(self._loop, self._local, address, self._receive, on_close)
        except (OSError, ValueError, MalformedMessage):
            return
        self._connections[address.token] = connection
        for message in (*self._recent_output, *self._task_ends):
            connection.send(message)

    def copy_output(self, rank: int, stream: int, data: bytes) -> None:
        output = step_io.TaskOutput(rank, stream, data)
        self._recent_output.append(output)
        self._recent_bytes += len(data)
        while len(self._recent_output) > 1 and self._keeps_too_much():
            self._recent_bytes -= len(self._recent_output.popleft().data)
        self._broadcast(output)

    def copy_report(self, message: step_io.TasksEnded | step_io.SupervisorNotice) -> None:
        if isinstance(message, step_io.TasksEnded):
            self._task_ends.append(message)
        self._broadcast(message)

    def close(self, then: Callback) -> None:
        """Call `then` once each sattach has had the last output, or its time to take it."""
        self._is_closing = True
        if not self._connections:
            then()
            return
        self._on_closed = then
        for token, connection in list(self._connections.items()):
            self._loop.after(_FLUSH_TIMEOUT, partial(self._disconnect, token))
            connection.flush(then=partial(self._disconnect, token))

    def _keeps_too_much(self) -> bool:
        return self._recent_bytes > _RECENT_BYTES or len(self._recent_output) > _RECENT_MESSAGES

    def _broadcast(self, message: step_io.ToSrun) -> None:
        for token, connection in list(self._connections.items()):
            connection.send(message)
            if len(connection.unsent) > _MAX_BACKLOG:
                self._disconnect(token)

    def _receive(self, connection: ClientConnection, message: step_io.FromSrun) -> None:
        if isinstance(message, step_io.TaskInput) and message.stream == step_io.STDIN:
            self._on_input(connection, message)

    def _disconnect(self, token: bytes) -> None:
        if connection := self._connections.pop(token, None):
            connection.close()
            if self._on_closed and not self._connections:
                self._on_closed()
