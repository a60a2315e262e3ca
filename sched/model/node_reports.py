"""What a node tells the controller. Each report is a message on the wire, and an event for the core."""

from batchyard.conf.records import Record
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.step import StepKey, StepResult
from batchyard.sched.model.telemetry import GpuProcess, GpuUtilization
from batchyard.sched.model.usage import StepProcess, Usage


class NodeReport(Record, frozen=True, tag=True):
    node: str


class NodeRegistered(NodeReport, frozen=True, tag="Registered"):
    """slurmd has connected, and lists all that is in its spool. The core reconciles that with what it expects."""

    facts: NodeFacts
    running: tuple[StepKey, ...] = ()
    ended: tuple[StepResult, ...] = ()
    gpu_processes: tuple[GpuProcess, ...] = ()


class Heartbeat(NodeReport, frozen=True, tag="Heartbeat"):
    load: float = 0
    free_memory: int = 0


class GpuUtilizationMeasured(NodeReport, frozen=True, tag="Metered"):
    use: tuple[GpuUtilization, ...]
    gpu_processes: tuple[GpuProcess, ...] = ()


class StepEnded(NodeReport, frozen=True, tag="StepEnded"):
    result: StepResult


class StepUsageSampled(NodeReport, frozen=True, tag="Sampled"):
    key: StepKey
    usage: Usage
    processes: tuple[StepProcess, ...] = ()


class NodeDisconnected(NodeReport, frozen=True, tag="Absent"):
    """slurmd is shutting down, or was found not to be connected."""


class GpusLocked(NodeReport, frozen=True, tag="GpusLocked"):
    """The GPUs of a node that other personal clusters on its machine have handed out. The controller finds these."""

    holders: dict[int, str]  # the name of the other cluster, by the GPU's position


AnyNodeReport = (
    NodeRegistered | Heartbeat | GpuUtilizationMeasured | GpusLocked | StepEnded | StepUsageSampled | NodeDisconnected
)
