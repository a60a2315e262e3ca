"""One user's requests at a door. They are read and handed on within limits, so that a flood holds up only its sender.

What must wait is not refused: it stays in the kernel's buffers, which stop the sender when they are full.
"""

import socket
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from batchyard.client.transport.channel import BufferedConnection, frame_body, frame_size
from batchyard.client.transport.codec import MAX_MESSAGE
from batchyard.client.transport.local_rpc import RpcResponse
from batchyard.client.transport.loop import Callback, EventLoop
from batchyard.sched.model.job import Identity
from batchyard.sched.model.replies import Refusal

MAX_REQUEST = MAX_MESSAGE // 2 + 1024  # what a command will send, and its wrapping
_MAX_ARRIVING = 2 * MAX_REQUEST  # bytes of requests that are partly here
_PATIENCE = 60  # seconds for one of those to arrive
_MAX_UNREAD, _MAX_SLOW_READERS = 256 << 20, 1024  # bytes of answers, and their connections
_TURN_CALLS, _TURN_SECONDS = 128, 0.02  # a turn is over after either, or after MAX_REQUEST bytes
_TURN_HANGUPS = 32

_scratch = memoryview(bytearray(256 << 10))


class RpcConnection(BufferedConnection):
    def __init__(
        self,
        loop: EventLoop,
        sock: socket.socket,
        number: int,
        identity: Identity,
        intake: "UserRateLimiter",
        on_close: Callable[[int], None],
    ) -> None:
        super().__init__(loop, sock)
        self.number, self.identity, self._intake, self._on_close = number, identity, intake, on_close
        self._waits = False
        intake.busy += 1

    @property
    def others_waiting(self) -> int:
        """How many of its user's calls wait."""
        return self._intake.waiting

    def begin_waiting(self) -> None:
        """Its call may stay open for as long as a job runs."""
        self._waits = True
        self._intake.busy -= 1
        self._intake.waiting += 1

    def receive(self, most: int, flags: int = 0) -> memoryview | None:
        """Good until the next call. None if nothing has come, and empty if nothing more will."""
        try:
            return _scratch[: self.sock.recv_into(_scratch[:most], 0, flags)]
        except BlockingIOError:
            return None
        except OSError:
            return _scratch[:0]

    def send(self, message: object) -> None:
        super().send(message)
        if self.unsent:
            self._intake.limit_unread(self)

    def refuse(self, message: str, detail: str) -> None:
        self.send(RpcResponse(Refusal(message, detail)))
        self.close()

    def close(self) -> None:
        if self.open:
            super().close()
            if self._waits:
                self._intake.waiting -= 1
            else:
                self._intake.busy -= 1
            self._on_close(self.number)


class UserRateLimiter:
    """After each turn it has `echo` send a call of the door's own, and waits for that to end.

    So the pace is the controller's, also where the door is on another host.
    """

    def __init__(
        self, loop: EventLoop, deliver: Callable[[RpcConnection, memoryview], None], echo: Callable[[Callback], None]
    ) -> None:
        self.waiting = 0  # connections whose call may stay open for long
        self.busy = 0  # all its other connections
        self._loop, self._deliver, self._echo = loop, deliver, echo
        self._partial: deque[tuple[RpcConnection, int]] = deque()  # with their sizes, until there is room for them
        self._whole: deque[tuple[RpcConnection, int, bytearray | None]] = deque()  # None while the kernel has the bytes
        self._ended: deque[RpcConnection] = deque()  # to close
        self._slow_readers: dict[RpcConnection, None] = {}
        self._silent: RpcConnection | None = None  # the latest, until its request begins to arrive
        self._reserved, self._spent, self._pausing = 0, 0.0, False

    def add(self, caller: RpcConnection) -> None:
        if self._silent:  # it will have spoken by now, and a program's calls should keep their order
            self._look_at(self._silent)
        self._silent = caller
        self._look_at(caller)

    def limit_unread(self, caller: RpcConnection) -> None:
        """Hangs up on those that have been slow for longest. They will call again."""
        self._slow_readers = {each: None for each in (*self._slow_readers, caller) if each.unsent}
        count, unread = len(self._slow_readers), sum(len(each.unsent) for each in self._slow_readers)
        for oldest in self._slow_readers:
            if unread <= _MAX_UNREAD and count <= _MAX_SLOW_READERS:
                return
            count, unread = count - 1, unread - len(oldest.unsent)
            oldest.close()

    def _look_at(self, caller: RpcConnection) -> None:
        if (start := caller.receive(len(_scratch), socket.MSG_PEEK)) is None:
            caller.on_readable(partial(self._look_at, caller))
            return
        if caller is self._silent:
            self._silent = None
        caller.on_readable(None)
        if size := _size(caller, start, ended=not start):
            if len(start) >= size:
                self._whole.append((caller, size, None))
            else:
                self._partial.append((caller, size))
            self._advance()

    def _advance(self) -> None:
        while self._whole and self._spent < 1:
            self._hand_on(*self._whole.popleft())
        while self._partial and self._reserved + self._partial[0][1] <= _MAX_ARRIVING:
            self._gather(*self._partial.popleft())
        if self._whole and not self._pausing:
            self._pausing = True
            self._echo(lambda: self._loop.after(0, self._next_turn))

    def _next_turn(self) -> None:
        self._spent, self._pausing = 0, False
        self._advance()

    def _end(self, caller: RpcConnection) -> None:
        """Thousands may hang up together, as when their job script is killed, so they are closed in turns."""
        caller.on_readable(None)
        self._ended.append(caller)
        if len(self._ended) == 1:
            self._loop.after(0, self._close_ended)

    def _close_ended(self) -> None:
        for _ in range(min(_TURN_HANGUPS, len(self._ended))):
            self._ended.popleft().close()
        if self._ended:
            self._loop.after(0, self._close_ended)

    def _gather(self, caller: RpcConnection, reserved: int) -> None:
        data = bytearray()

        def read() -> None:
            if (more := caller.receive((frame_size(data) or reserved) - len(data))) is None:
                return
            data.extend(more)
            if not (size := _size(caller, data, ended=not more)):
                give_up()
            elif len(data) >= size:
                timer.cancel()
                caller.on_readable(None)
                self._whole.append((caller, reserved, data))
                self._advance()

        def give_up() -> None:
            timer.cancel()
            caller.close()
            self._reserved -= reserved
            self._advance()

        self._reserved += reserved
        timer = self._loop.after(_PATIENCE, give_up)
        caller.on_readable(read)

    def _hand_on(self, caller: RpcConnection, size: int, data: bytearray | None) -> None:
        began = time.perf_counter()
        if data is not None:
            self._reserved -= size
        self._deliver(caller, frame_body(data or bytes(caller.receive(size) or b"")))
        caller.on_readable(partial(self._end, caller))  # it has made its one call, so whatever comes now is its end
        self._spent += max(1 / _TURN_CALLS, size / MAX_REQUEST, (time.perf_counter() - began) / _TURN_SECONDS)


def _size(caller: RpcConnection, start: memoryview | bytearray, ended: bool) -> int:
    """The most that its request can come to; or 0, having closed the connection."""
    size = frame_size(start) or MAX_REQUEST
    if size > MAX_REQUEST:
        caller.refuse("Message too large", f"the limit for one request is {MAX_REQUEST >> 20} MiB")
    elif ended:
        caller.close()
    return size if caller.open else 0
