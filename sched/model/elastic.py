"""The RPCs, effects and events of nodes that come and go: dynamic nodes, power saving and the autoscaler."""

from enum import StrEnum

from msgspec import field

from batchyard.conf.records import LaunchTemplate, NodeConf, Record
from batchyard.sched.model.messages import Answer, Query, Rpc, StoredEntry
from batchyard.sched.model.resources import Count, ResourceRequest


class CreateNodes(Rpc, frozen=True, tag="CreateNodes"):
    """-> Done."""

    line: tuple[tuple[str, str], ...]  # the keys and values of a NodeName line


class DeleteNodes(Rpc, frozen=True, tag="DeleteNodes"):
    """-> Done."""

    names: tuple[str, ...]


class ClaimFutureNode(Rpc, frozen=True, tag="ClaimFutureNode"):
    """-> FutureNodeClaimed. For `slurmd -F`."""

    hostname: str
    layout: tuple[int, int, int]  # sockets, cores per socket, and threads per core
    feature: str = ""


class FutureNodeClaimed(Answer, frozen=True, tag="Claimed"):
    node: str


class UpdateSuspendExclusions(Rpc, frozen=True, tag="UpdateExclusions"):
    """-> Done."""

    values: dict[str, str]  # by SuspendExcNodes, SuspendExcParts or SuspendExcStates, perhaps followed by + or -


class ResourceBundle(Record, frozen=True):
    """Room for `count` jobs with this request, each on one node."""

    request: ResourceRequest
    count: Count = 1
    partition: str = ""


class RequestCapacity(Rpc, frozen=True, tag="RequestCapacity"):
    """-> Done. It replaces the standing request, or adds to it."""

    bundles: tuple[ResourceBundle, ...] = ()
    add: bool = False


class StandingRequest(StoredEntry, frozen=True, tag="StandingRequest"):
    """The capacity that the autoscaler keeps up, whether or not any job needs it."""

    bundles: tuple[ResourceBundle, ...] = ()

    @property
    def key(self) -> str:
        return ""


class WindDown(Rpc, frozen=True, tag="WindDown"):
    """-> Done. Terminates the nodes of every type, and launches none until the controller restarts."""


class ShowScaling(Query, frozen=True, tag="ShowScaling"):
    """-> ScalingStatus."""


class NodeTypeStatus(Record, frozen=True):
    name: str
    provider: str
    min_nodes: int
    max_nodes: int
    running: int
    starting: int
    leaving: int  # being terminated
    wanted: int  # in all, including the nodes that the type has
    retry_time: float = 0  # when its backoff ends; 0 if it is in none
    failure: str = ""  # of its last launch that failed


class UnmetDemand(Record, frozen=True):
    """Some jobs for which the autoscaler launches nothing."""

    what: str
    why: str


class ScalingStatus(Answer, frozen=True, tag="Scaling"):
    types: list[NodeTypeStatus]
    max_elastic_nodes: int | None = field(name="most_nodes")
    standing: tuple[ResourceBundle, ...]
    unmet: list[UnmetDemand]
    decisions: list[tuple[float, str]]  # the time and text of the autoscaler's last actions


class RunProgram(Record, frozen=True):
    """An effect: run a program of power saving or of a reservation, such as ResumeProgram, on the controller's host."""

    argv: tuple[str, ...]
    timeout: float
    resume_file: bytes = b""  # the contents of SLURM_RESUME_FILE


class ProviderAction(StrEnum):
    LAUNCH = "launch"
    LIST = "list"
    TERMINATE = "terminate"


class ProviderRequest(Record, frozen=True):
    """An effect: something for a node type's provider to do. A ProviderResponse follows."""

    action: ProviderAction
    type_name: str
    launch_template: LaunchTemplate
    timeout: float
    node: NodeConf | None = None  # None for LIST
    time: float = 0  # when the request was made


class ProviderResponse(Record, frozen=True):
    """An event: a provider has carried out a request, or has failed to."""

    request: ProviderRequest
    output: tuple[str, ...] = ()  # the instance id of what was launched, or the names that were listed
    failure: str = ""


AnyCall = (
    CreateNodes | DeleteNodes | ClaimFutureNode | UpdateSuspendExclusions | RequestCapacity | WindDown | ShowScaling
)
AnyAnswer = ScalingStatus | FutureNodeClaimed
AnyEntry = StandingRequest
