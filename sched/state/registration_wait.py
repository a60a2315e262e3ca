"""The moments after a controller's start, in which its nodes register one by one.

A job that waits for several of them must not lose its place to a later job that fits on the first. So until they are
back, jobs start only in order: there is no backfill, no new preemption, and no job is blocked for missing nodes.
"""

from math import inf

from batchyard.sched.model.bitmaps import NodeBitmap
from batchyard.sched.model.node import PowerState
from batchyard.sched.state.node import Node
from batchyard.sched.state.node_table import NodeTable

_QUIET_SECONDS = 5  # the wait ends when no node has come back for so long
_MAX_SECONDS = 60  # after the controller's start


class RegistrationWait:
    def __init__(self) -> None:
        self.over = False
        self.deadline = inf  # when it ends, although some nodes are not back
        self._awaited: list[str] | None = None  # names of nodes; None until the first update
        self._last_usable: NodeBitmap | None = None

    def update(self, node_table: NodeTable, boot_time: float, now: float) -> None:
        """Called after each event, until the wait is over."""
        if self._awaited is None:
            self._awaited = [node.name for node in node_table.by_index if _is_awaited(node)]
        while self._awaited and not _is_awaited(node_table.nodes.get(self._awaited[-1])):
            self._awaited.pop()
        if node_table.usable != self._last_usable:
            self._last_usable = node_table.usable
            self.deadline = now + _QUIET_SECONDS
        # The deadline is bounded each time, because the clock may have been set back.
        self.deadline = min(self.deadline, now + _QUIET_SECONDS, boot_time + _MAX_SECONDS)
        self.over = not self._awaited or now >= self.deadline


def _is_awaited(node: Node | None) -> bool:
    """Whether the node was up under the last controller, and has not registered with this one."""
    if not node or node.facts.start_time:
        return False
    return bool(node.status.incarnation) and node.power is PowerState.ON and node.in_service
