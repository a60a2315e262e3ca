"""The controller's replies to the RPCs of calls.py, and the refusals that any RPC may get."""

from msgspec import field

from batchyard.conf.records import Amount, Device, PartitionConf, Settings
from batchyard.sched.model import (
    accounts,
    elastic,
    explanations,
    fairshare,
    feed,
    rerun,
    reservations,
    statistics,
    topology,
)
from batchyard.sched.model.job import Exit, Job, JobRef
from batchyard.sched.model.messages import Answer as Answer
from batchyard.sched.model.node import NodeInfo
from batchyard.sched.model.step import Step

# Slurm's words for the refusals that commands and scripts tell apart.
ACCESS_DENIED = "Access/permission denied"
ALREADY_DONE = "Job/step already completing or completed"
BAD_ARGUMENT = "Invalid argument"
BAD_ARRAY = "Invalid job array specification"
BAD_GRES = "Invalid generic resource (gres) specification"
BAD_JOB = "Invalid job id specified"
BAD_LICENSE = "Invalid license specification"
BAD_NODE = "Invalid node name specified"
BAD_NODE_COUNT = "Node count specification invalid"
BAD_PARTITION = "Invalid partition name specified"
BUSY = "Requested nodes are busy"
DISABLED = "Requested operation is presently disabled"
JOB_FINISHED = "Job has already finished"
JOB_NOT_PENDING = "Job is no longer pending execution"
JOB_PENDING = "Job is pending execution"
NOT_AVAILABLE = "Requested node configuration is not available"
NOT_SUPPORTED = "Requested operation not supported on this system"
NOT_WHOLE_HET_JOB = "Operation not permitted on individual component of heterogeneous job"
TOO_MANY_CPUS = "More processors requested than permitted"
UNREACHABLE = "Unable to contact slurm controller (connect failure)"


class Refused(Exception):
    """Raised to refuse an RPC. `message` is in Slurm's words, and `detail` gives the cause or the numbers."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.detail = detail


class Done(Answer, frozen=True, tag="Done"):
    """The RPC was carried out."""


class Refusal(Answer, frozen=True, tag="Refusal"):
    """The RPC was not carried out. This is a Refused, as it is sent."""

    message: str
    detail: str = ""


class JobErrors(Answer, frozen=True, tag="Outcome"):
    """The targets that an RPC could not act on. It has acted on all the others."""

    failures: tuple[tuple[JobRef, Refusal], ...] = ()
    # The array tasks that were refused, even where their target has not failed since it had others.
    task_failures: tuple[tuple[JobRef, Refusal], ...] = ()


class JobSubmitted(Answer, frozen=True, tag="Accepted"):
    """The job was admitted, and is stored."""

    job: int
    warning: str = ""


class ExpectedStart(Answer, frozen=True, tag="Forecast"):
    """When and where a pending job is expected to start."""

    job: int
    start_time: float
    cpus: int
    nodes: tuple[str, ...]
    partition: str


class ExpectedStarts(Answer, frozen=True, tag="Forecasts"):
    starts: list[ExpectedStart] = field(name="forecasts")


class JobUpdate(Answer, frozen=True, tag="JobUpdate"):
    """A job as it is now, for its salloc or srun."""

    job: Job
    settings: Settings
    hosts: tuple[str, ...] = ()  # the host ids of its nodes, and of those of its other components
    local_node: str = ""  # for a LookUpAllocation that names a host: the job's first node there, if it has one
    local_devices: tuple[Device, ...] = ()  # all that node's devices
    het_components: tuple[Job, ...] = ()  # all of them, if it is heterogeneous

    @property
    def components(self) -> tuple[Job, ...]:
        """A job that is not heterogeneous is its own only component."""
        return self.het_components or (self.job,)


class UserMessage(Answer, frozen=True, tag="Message"):
    """The text of an `scontrol notify`."""

    text: str


class JobEnded(Answer, frozen=True, tag="Ended"):
    """The exit of a job, or the worst of an array's tasks."""

    exit: Exit


class StepWaiting(Answer, frozen=True, tag="StepWaiting"):
    """A step is pending, because other steps hold what it needs or its job cannot run steps now."""

    # The id of each step in its way, and a description of what that step holds.
    blocking_steps: tuple[tuple[int, str], ...] = field(name="holders")
    retried: bool = False  # a step has just ended, and it was not enough


class StepUpdate(Answer, frozen=True, tag="StepUpdate"):
    """A step as it is now, for its srun."""

    step: Step


class JobsReply(Answer, frozen=True, tag="Jobs"):
    jobs: list[Job] = []
    steps: list[Step] = []  # of these jobs


class PayloadReply(Answer, frozen=True, tag="Payload"):
    script: bytes
    environment: bytes  # NAME=value, each ended by a NUL


class NodesReply(Answer, frozen=True, tag="Nodes"):
    nodes: list[NodeInfo]
    partitions: list[PartitionConf]


class LicensesReply(Answer, frozen=True, tag="Licenses"):
    licenses: list[tuple[str, Amount, Amount]]  # the name, the total, and what is used


class ConfigReply(Answer, frozen=True, tag="Configuration"):
    path: str
    settings: Settings
    shown: tuple[tuple[str, str], ...]
    cgroup_shown: tuple[tuple[str, str], ...]
    next_job_id: int
    boot_time: float


AnyAnswer = (
    Done
    | Refusal
    | JobErrors
    | JobSubmitted
    | ExpectedStart
    | ExpectedStarts
    | JobUpdate
    | UserMessage
    | JobEnded
    | StepWaiting
    | StepUpdate
    | JobsReply
    | PayloadReply
    | NodesReply
    | LicensesReply
    | ConfigReply
    | accounts.AnyAnswer
    | elastic.AnyAnswer
    | explanations.AnyAnswer
    | feed.AnyAnswer
    | rerun.AnyAnswer
    | reservations.AnyAnswer
    | fairshare.AnyAnswer
    | statistics.AnyAnswer
    | topology.TopologyList
)
