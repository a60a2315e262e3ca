"""What the autoscaler shares with the scheduler, `why` and the RPC handlers. Its logic is in sched/autoscale."""

from collections import deque
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from batchyard.conf.records import Config, NodeConf, NodeType
from batchyard.sched.model.bitmaps import NodeBitmap, union
from batchyard.sched.model.elastic import StandingRequest
from batchyard.sched.model.events import StoredState
from batchyard.sched.state.node_table import NodeTable

LEASE_MARGIN = 60  # seconds at the end of a node's lease, in which no job could run

_OBSERVED_LEASE_TTL = 3600  # seconds for which a type is assumed to give no longer a lease than its last node had
_LOG_LENGTH = 20


@dataclass(slots=True)
class LaunchBackoff:
    """Launches of a node type have failed, so the next is put off."""

    failures: int = 0  # in a row
    until: float = 0
    cause: str = ""  # of the last failure


class ObservedLease(NamedTuple):
    seconds: float  # that a node really had left when it registered
    time: float  # when that was seen


class AutoscalerState:
    def __init__(self, stored: StoredState) -> None:
        requests = (entry for entry in stored.entries if isinstance(entry, StandingRequest))
        self.standing_request = next(requests, StandingRequest())  # by `batchyard scale`
        self.winding_down = False  # every node is terminated, and none is launched
        self.decision_requested = False  # an RPC has changed one of those two, so the autoscaler must decide again
        self.node_types: dict[str, NodeType] = {}  # by name
        self.configured_nodes: dict[str, NodeConf] = {}  # the types' nodes as the conf has them now, by name
        self.backoffs: dict[str, LaunchBackoff] = {}  # by type
        self.observed_leases: dict[str, ObservedLease] = {}  # by type, of its last node
        self.log: deque[tuple[float, str]] = deque(maxlen=_LOG_LENGTH)  # the time and text of its last actions

    def configure(self, config: Config) -> None:
        """What was learnt about a type is forgotten if its line has changed."""
        old_types = self.node_types
        self.node_types = {node_type.name: node_type for node_type in config.node_types}
        self.configured_nodes = {conf.name: conf for conf in config.nodes if conf.type}
        for name, old_type in old_types.items():
            if self.node_types.get(name) != old_type:
                self.backoffs.pop(name, None)
                self.observed_leases.pop(name, None)

    def backoff_of(self, type_name: str) -> LaunchBackoff:
        return self.backoffs.get(type_name) or LaunchBackoff()

    def nodes_in_backoff(self, node_table: NodeTable, now: float) -> NodeBitmap:
        return union(node_table.of_type.get(name, 0) for name, backoff in self.backoffs.items() if backoff.until > now)

    def nodes_lasting(self, node_table: NodeTable, now: float, duration: float) -> NodeBitmap:
        """The nodes of the types that, once launched, would live long enough for a job of this duration."""
        nodes = 0
        for name, node_type in self.node_types.items():
            if duration <= self._max_job_duration(node_type, now):
                nodes |= node_table.of_type[name]
        return nodes

    def _max_job_duration(self, node_type: NodeType, now: float) -> float:
        configured = (node_type.launch_template.lifetime or inf) - LEASE_MARGIN
        observed = self.observed_leases.get(node_type.name)
        if observed and now < observed.time + _OBSERVED_LEASE_TTL:
            return min(configured, observed.seconds)
        return configured
