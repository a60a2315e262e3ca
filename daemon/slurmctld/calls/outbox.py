"""The committed replies and orders that have yet to be sent.

One event may wake thousands of waiting commands, or start a hundred jobs with scripts of megabytes. So sending is done
in slices too. Replies keep their order, and so do orders to nodes, but neither kind waits for the other.
"""

from collections import deque
from collections.abc import Callable

from batchyard.sched.model.events import SendReply, SendToNode
from batchyard.sched.state.slicing import TimeSlice


class Outbox:
    def __init__(self, send: Callable[[SendReply | SendToNode], object]) -> None:
        self._send = send
        self._replies: deque[SendReply] = deque()
        self._orders: deque[SendToNode] = deque()
        self._nodes: set[str] = set()  # every node that has an order waiting, and perhaps others

    def __bool__(self) -> bool:
        return bool(self._replies or self._orders)

    def add(self, effect: SendReply | SendToNode) -> None:
        if isinstance(effect, SendReply):
            self._replies.append(effect)
        else:
            self._orders.append(effect)
            self._nodes.add(effect.node)

    def drop_orders(self, node: str) -> None:
        if node in self._nodes:
            self._nodes.remove(node)
            self._orders = deque(each for each in self._orders if each.node != node)

    def send(self, time_slice: TimeSlice) -> None:
        """At least one of each kind, and then until the slice is spent."""
        while self:
            if self._orders:
                self._send(self._orders.popleft())
            if self._replies:
                self._send(self._replies.popleft())
            if time_slice.spent:
                return
        self._nodes.clear()
