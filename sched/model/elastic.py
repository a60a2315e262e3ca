"""The calls, effects and events of nodes that come and go."""

from enum import StrEnum

from batchyard.conf.records import LaunchTemplate, NodeConf, Record
from batchyard.sched.model.messages import Answer, Query, Rpc, StoredEntry
from batchyard.sched.model.resources import Count, ResourceRequest

STARTING_NODES = "WaitingForNodes"  # the reason of a job that needs nodes which have yet to be launched
OUTLASTS_NODES = "TimeLimitOutlastsNodes"
MOST_POWERED = "MaxPoweredUpNodes"
INACTIVE_FEATURES = "FeaturesNotActive"


class CreateNodes(Rpc, frozen=True, tag="CreateNodes"):
    """-> Done. The pairs of a NodeName line."""

    line: tuple[tuple[str, str], ...]


class DeleteNodes(Rpc, frozen=True, tag="DeleteNodes"):
    """-> Done."""

    names: tuple[str, ...]


class ClaimFutureNode(Rpc, frozen=True, tag="ClaimFutureNode"):
    """-> Claimed. For `slurmd -F`."""

    hostname: str
    layout: tuple[int, int, int]  # sockets, cores of each, and threads of each
    feature: str = ""


class Claimed(Answer, frozen=True, tag="Claimed"):
    node: str


class UpdateExclusions(Rpc, frozen=True, tag="UpdateExclusions"):
    """-> Done. SuspendExcNodes and its like, each perhaps with + or - after it, and their text."""

    values: dict[str, str]


class Bundle(Record, frozen=True):
    """So many times a request, each on one node."""

    request: ResourceRequest
    count: Count = 1
    partition: str = ""


class RequestCapacity(Rpc, frozen=True, tag="RequestCapacity"):
    """-> Done. It replaces the standing request, or adds to it."""

    bundles: tuple[Bundle, ...] = ()
    add: bool = False


class StandingRequest(StoredEntry, frozen=True, tag="StandingRequest"):
    bundles: tuple[Bundle, ...] = ()

    @property
    def key(self) -> str:
        return ""


class WindDown(Rpc, frozen=True, tag="WindDown"):
    """-> Done. Terminates the nodes of every type, and launches none until the controller restarts."""


class ShowScaling(Query, frozen=True, tag="ShowScaling"):
    """-> Scaling."""


class TypeInfo(Record, frozen=True):
    name: str
    provider: str
    min_nodes: int
    max_nodes: int
    running: int
    starting: int
    leaving: int
    wanted: int  # in all, with those that it has
    retry_time: float = 0  # while it backs off
    failure: str = ""


class Unmet(Record, frozen=True):
    what: str
    why: str


class Scaling(Answer, frozen=True, tag="Scaling"):
    types: list[TypeInfo]
    most_nodes: int | None
    standing: tuple[Bundle, ...]
    unmet: list[Unmet]
    decisions: list[tuple[float, str]]


class RunProgram(Record, frozen=True):
    """An effect: ResumeProgram or one of its like, on the controller's host."""

    words: tuple[str, ...]
    timeout: float
    resume_file: bytes = b""


class ProviderAction(StrEnum):
    LAUNCH = "launch"
    LIST = "list"
    TERMINATE = "terminate"


class ProviderRequest(Record, frozen=True):
    """An effect: something for a provider to do. It is answered with Provided."""

    verb: ProviderAction
    type: str
    recipe: LaunchTemplate
    timeout: float
    node: NodeConf | None = None  # but for a listing
    time: float = 0


class ProviderResponse(Record, frozen=True):
    """An event."""

    errand: ProviderRequest
    words: tuple[str, ...] = ()  # the id of what was launched, or the names that were listed
    failure: str = ""


AnyCall = CreateNodes | DeleteNodes | ClaimFutureNode | UpdateExclusions | RequestCapacity | WindDown | ShowScaling
AnyAnswer = Scaling | Claimed
AnyEntry = StandingRequest
