"""The moments after a controller's start, in which its nodes register one by one.

A job that waits for several of them must not lose its place to a later job that fits on the first. So until they are
back, jobs start only in order: there is no backfill, no new preemption, and no job is set aside for missing nodes.
"""

from math import inf

from batchyard.sched.model.node import PowerState
from batchyard.sched.state.node import Node
from batchyard.sched.state.node_table import NodeTable

_PATIENCE = 5  # seconds after the last node that came back
_LONGEST = 60


class RegistrationWait:
    def __init__(self) -> None:
        self.over = False
        self.deadline = inf
        self._awaited: list[str] | None = None
        self._usable = -1

    def follow(self, node_table: NodeTable, boot_time: float, now: float) -> None:
        """After each event, until it is over."""
        if self._awaited is None:
            self._awaited = [node.name for node in node_table.by_index if _is_awaited(node)]
        while self._awaited and not _is_awaited(node_table.nodes.get(self._awaited[-1])):
            self._awaited.pop()
        if node_table.usable != self._usable:
            self._usable = node_table.usable
            self.deadline = now + _PATIENCE
        self.deadline = min(self.deadline, now + _PATIENCE, boot_time + _LONGEST)  # also if the clock was set back
        self.over = not self._awaited or now >= self.deadline


def _is_awaited(node: Node | None) -> bool:
    """It was up under the last controller, and this one has not heard of it."""
    if not node or node.facts.start_time:
        return False
    return bool(node.status.incarnation) and node.power is PowerState.ON and node.in_service
