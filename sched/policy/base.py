"""What the core asks of each policy that has state of its own."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from batchyard.sched.model.events import RpcReceived, StoredState
from batchyard.sched.model.replies import AnyAnswer
from batchyard.sched.state.slicing import Work
from batchyard.sched.state.subsystem import Subsystem

if TYPE_CHECKING:
    from batchyard.sched.state.cluster import ClusterState

Handlers = Mapping[type, Callable[[RpcReceived, Any], AnyAnswer | Work[AnyAnswer] | None]]


class Policy(Subsystem):
    def __init__(self, cluster: "ClusterState", stored: StoredState) -> None:
        self.cluster = cluster

    def handlers(self) -> Handlers:
        return {}
