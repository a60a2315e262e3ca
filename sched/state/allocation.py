"""What the core keeps, and does not store, about the steps of a job that holds nodes."""

from dataclasses import dataclass, field

from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.calls import CreateStep
from batchyard.sched.model.step import Step


@dataclass(slots=True)
class Sampling:
    """A request for what a job's steps have used, while the nodes answer."""

    steps: dict[int, Step]
    unanswered: set[tuple[int, str]]


@dataclass(slots=True)
class Allocation:
    """The steps of a job that holds nodes. Dictionaries that say so are by rpc_id."""

    steps: dict[int, Step] = field(default_factory=dict)  # running
    by_token: dict[bytes, Step] = field(default_factory=dict)  # ended ones too, so that a retry starts none again
    pools: list[NodeResources] = field(default_factory=list)  # made for the first step
    waiting: dict[int, tuple[CreateStep, tuple[bytes, ...]]] = field(default_factory=dict)  # by rpc_id
    followers: dict[int, Step] = field(default_factory=dict)  # by rpc_id
    samplings: dict[int, Sampling] = field(default_factory=dict)  # by rpc_id
    nodes: int = 0
    retry: bool = False  # the waiting steps may fit now
