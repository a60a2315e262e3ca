"""What the controller tells a node to do. LaunchStep and SetStepState may be repeated safely."""

from msgspec import field

from batchyard.conf.records import Record
from batchyard.sched.model.broadcast import ReceiveBroadcast
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.step import Step, StepKey
from batchyard.sched.model.topology import TopologyAddress


class NodeCommand(Record, frozen=True, tag=True):
    pass


class SetStepState(NodeCommand, frozen=True, tag="Steer"):
    """The state that a running step should be in."""

    key: StepKey
    deadline: float = 0  # when it reaches its time limit; 0 is never
    suspended: bool = False
    stop: JobState | None = None  # end it: SIGTERM, and SIGKILL after KillWait


class LaunchStep(NodeCommand, frozen=True, tag="Launch"):
    job: Job
    step: Step
    desired_state: SetStepState = field(name="steer")
    blobs: tuple[bytes, ...] = ()  # the step's payload, which the controller fills in as it sends
    het_components: tuple[Job, ...] = ()  # for the script of a heterogeneous job, which is told of them all
    topology_addresses: dict[str, TopologyAddress] = {}  # of its nodes that are beneath a switch or in a block


class SignalStep(NodeCommand, frozen=True, tag="Signal"):
    key: StepKey
    signal: int
    children: bool = True
    spared: tuple[int, ...] = ()  # the pids of those children that do not get it


class NotifyStep(NodeCommand, frozen=True, tag="Say"):
    """Write a message to the step's standard error."""

    key: StepKey
    text: str


class ConnectToSattach(NodeCommand, frozen=True, tag="ConnectToSattach"):
    """Share the step's streams with an sattach."""

    key: StepKey
    address: bytes  # an encoded SrunAddress


class SampleStepUsage(NodeCommand, frozen=True, tag="Sample"):
    """Report what the step has used so far."""

    key: StepKey


class AckResult(NodeCommand, frozen=True, tag="Forget"):
    """The step's result is on the controller's disk, so the node may forget it."""

    key: StepKey


class PowerDownNode(Record, frozen=True, tag="PowerDown"):
    """Run a PowerAction's program. It is for the daemon, and not for a step."""

    argv: tuple[str, ...] = field(name="words")
    timeout: float


AnyDaemonCommand = PowerDownNode | ReceiveBroadcast
AnyStepCommand = LaunchStep | SetStepState | SignalStep | NotifyStep | ConnectToSattach | SampleStepUsage | AckResult
