"""The RPCs about jobs, steps, nodes, partitions and the configuration. Other subjects keep theirs in their own module.

Each docstring names the replies after an arrow, and any RPC may get a Refusal. handlers/dispatch.py has the handlers.
"""

from enum import StrEnum

from batchyard.conf.records import Record
from batchyard.sched.model import (
    accounts,
    elastic,
    explanations,
    fairshare,
    feed,
    rerun,
    reservations,
    statistics,
    step_calls,
    topology,
)
from batchyard.sched.model.broadcast import StartBroadcast
from batchyard.sched.model.job import Exit, JobRef, JobSpec
from batchyard.sched.model.messages import Query, Rpc
from batchyard.sched.model.resources import Count
from batchyard.sched.model.step import StepSpec


class Ping(Query, frozen=True, tag="Ping"):
    """See whether the controller answers. -> Done."""

    from_rate_limit: bool = False  # a daemon sent it for a user, so sdiag does not count it


class SubmitJob(Rpc, frozen=True, tag="Submit"):
    """Submit a job of sbatch, salloc or srun. A retry with the same token makes no second job. -> JobSubmitted."""

    token: bytes
    spec: JobSpec
    later_components: tuple[JobSpec, ...] = ()  # of a heterogeneous job


class WillRun(Query, frozen=True, tag="Estimate"):
    """Ask when a new `spec`, or a pending `job`, would start. -> ExpectedStart."""

    spec: JobSpec = JobSpec()
    job: JobRef | None = None
    later_components: tuple[JobSpec, ...] = ()  # of a new heterogeneous job


class ListExpectedStarts(Query, frozen=True, tag="ListPlans"):
    """Ask when the first of the queued jobs are expected to start. -> ExpectedStarts."""


class AttachToJob(Rpc, frozen=True, tag="Attach"):
    """Follow a job. That of an salloc or srun ends when this RPC closes. -> JobUpdate at each change; UserMessage."""

    job: int


class WaitForJob(Rpc, frozen=True, tag="Wait"):
    """Wait until the job, or every task of the array, has finished. -> JobEnded."""

    job: int


class CompleteAllocation(Rpc, frozen=True, tag="Release"):
    """Report that the command of an salloc or srun has ended, which ends its job. -> Done."""

    job: int
    exit: Exit


class LookUpAllocation(Rpc, frozen=True, tag="Locate"):
    """Fetch the job that a step is to run in. -> JobUpdate."""

    job: JobRef
    host_id: str = ""  # asks also for the job's first node on this host


class StepComponent(Record, frozen=True):
    """A later component of a heterogeneous step."""

    token: bytes
    job: int
    spec: StepSpec


class CreateStep(Rpc, frozen=True, tag="CreateStep"):
    """Start a step. -> StepWaiting while it is pending; StepUpdate when it starts, is stopped and finishes.

    The components of a heterogeneous step start together, and the payload has the blobs of each in turn. The replies
    are about the first. srun follows each later one with an RPC of its own, which has that component's token.
    """

    token: bytes
    job: int
    spec: StepSpec
    later_components: tuple[StepComponent, ...] = ()
    must_exist: bool = False  # it only follows a step, and starts none


class SignalScope(StrEnum):
    """Which of a job's processes get a signal."""

    STEPS = "steps"  # those that srun started
    BATCH = "batch"  # the batch shell alone
    FULL = "full"  # the steps, the batch shell and its children


class KillJobs(Rpc, frozen=True, tag="Kill"):
    """Cancel jobs or steps, or only send them the signal. -> JobErrors."""

    targets: tuple[JobRef, ...]
    signal: Count | None = None
    scope: SignalScope = SignalScope.STEPS
    splits_het_jobs: bool = False  # a later component may be cancelled alone although its job is pending


class JobAction(StrEnum):
    """The scontrol commands that take only a list of jobs."""

    HOLD = "hold"
    USER_HOLD = "uhold"
    RELEASE = "release"
    REQUEUE = "requeue"
    REQUEUE_HOLD = "requeuehold"
    SUSPEND = "suspend"
    RESUME = "resume"
    TOP = "top"


class ControlJobs(Rpc, frozen=True, tag="Act"):
    """Hold, release, requeue, suspend, resume or move up jobs. -> JobErrors."""

    targets: tuple[JobRef, ...]
    action: JobAction
    special_exit: bool = False  # requeuehold's State=SpecialExit


class UpdateJobs(Rpc, frozen=True, tag="UpdateJobs"):
    """Copy the named fields from `spec`, or from its request. Of a step, only time_limit can change. -> JobErrors."""

    targets: tuple[JobRef, ...]
    fields: tuple[str, ...]
    spec: JobSpec
    extend_by: int = 0  # seconds to add to the time limit
    reset_age: bool = False  # ResetAccrueTime


class NotifyJobs(Rpc, frozen=True, tag="Notify"):
    """Show a text on each job's srun or salloc, or in its batch output. -> JobErrors."""

    targets: tuple[JobRef, ...]
    text: str


class UpdateNodes(Rpc, frozen=True, tag="UpdateNodes"):
    """Change nodes. A name may be ALL, or that of a node set. None leaves a field as it is. -> Done."""

    names: tuple[str, ...]
    state: str | None = None  # as scontrol has it, in capitals
    reason: str | None = None
    comment: str | None = None
    extra: str | None = None
    features: tuple[str, ...] | None = None
    weight: Count | None = None
    labels: str | None = None  # as in slurm.conf
    topology: str | None = None  # as in slurm.conf; empty takes the nodes out of every topology
    address: tuple[str, ...] | None = None  # these four have a value for each node, or one for all
    hostname: tuple[str, ...] | None = None
    instance_id: tuple[str, ...] | None = None
    instance_type: tuple[str, ...] | None = None
    resume_after: int | None = None
    action: str = ""  # a PowerAction
    active_features: tuple[str, ...] | None = None


class UpdatePartition(Rpc, frozen=True, tag="UpdatePartition"):
    """Change or create a partition, until the conf is next read. The values are as in slurm.conf. -> Done."""

    name: str
    values: dict[str, str]
    create: bool = False


class DeletePartition(Rpc, frozen=True, tag="DeletePartition"):
    """Delete a partition, until the conf is next read. -> Done."""

    name: str


class JobFilter(Record, frozen=True):
    """Selects jobs. Every field that is not empty must match."""

    jobs: tuple[JobRef, ...] = ()
    uids: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    lower_case_names: tuple[str, ...] = ()  # these match a name in any case
    partitions: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    states: tuple[str, ...] = ()  # as in Job.shown_state
    nodes: tuple[str, ...] = ()
    licenses: tuple[str, ...] = ()
    reservations: tuple[str, ...] = ()


class ListJobs(Query, frozen=True, tag="ListJobs"):
    """List the jobs in memory, which finished ones leave after MinJobAge. -> JobsReply, in several parts."""

    filter: JobFilter = JobFilter()
    steps: bool = False  # also their running steps


class ListJobHistory(Query, frozen=True, tag="History"):
    """List the stored runs that were unfinished at some time in the window, by id. -> JobsReply, in several parts."""

    jobs: tuple[int, ...] = ()  # ids of jobs or of whole arrays
    uids: tuple[int, ...] = ()
    since: float = 0
    until: float | None = None
    every_run: bool = False  # otherwise a requeued job has only its last
    steps: bool = True
    only_last: bool = False  # only the job that was submitted last; of an array, only its head record
    name: str = ""  # with `only_last`: the last job of this name


class StatSteps(Rpc, frozen=True, tag="MeasureSteps"):
    """Ask what a job's running steps have used so far. -> JobsReply, with the job and those steps."""

    job: JobRef


class ReadPayload(Query, frozen=True, tag="ReadPayload"):
    """Fetch a job's script and environment, until it is purged. Only its owner and operators may. -> PayloadReply."""

    job: JobRef


class ListNodes(Query, frozen=True, tag="ListNodes"):
    """List the nodes and partitions. -> NodesReply, in several parts."""

    partitions_only: bool = False  # leaves out the nodes, which on a large cluster are many
    names: tuple[str, ...] = ()  # only these nodes, and no partitions


class ListLicenses(Query, frozen=True, tag="ListLicenses"):
    """List the licenses and their use. -> LicensesReply."""


class ReadConfig(Query, frozen=True, tag="ReadConfig"):
    """Fetch the configuration that is in force. -> ConfigReply."""


class Reconfigure(Rpc, frozen=True, tag="Reconfigure"):
    """Have the controller and the nodes read the conf again. -> Done."""


class SetLogLevel(Rpc, frozen=True, tag="SetLogLevel"):
    """Change the controller's log level, or else that of these nodes, until the conf is next read. -> Done."""

    level: str  # a name, as in SlurmctldDebug
    nodes: tuple[str, ...] = ()


class Shutdown(Rpc, frozen=True, tag="Shutdown"):
    """Stop the controller. -> Done."""

    nodes_too: bool = True


# These RPCs may stay open for as long as a job runs, or a node does not respond.
WAITING_CALLS = (
    AttachToJob,
    WaitForJob,
    CreateStep,
    StatSteps,
    step_calls.WaitForSteps,
    feed.WatchCluster,
    feed.ReadJobChanges,
)

AnyCall = (
    Ping
    | SubmitJob
    | WillRun
    | ListExpectedStarts
    | AttachToJob
    | WaitForJob
    | CompleteAllocation
    | LookUpAllocation
    | CreateStep
    | StartBroadcast
    | KillJobs
    | ControlJobs
    | UpdateJobs
    | NotifyJobs
    | UpdateNodes
    | UpdatePartition
    | DeletePartition
    | ListJobs
    | ListJobHistory
    | StatSteps
    | ReadPayload
    | ListNodes
    | ListLicenses
    | ReadConfig
    | Reconfigure
    | SetLogLevel
    | Shutdown
    | accounts.AnyCall
    | elastic.AnyCall
    | explanations.AnyCall
    | feed.AnyCall
    | rerun.AnyCall
    | reservations.AnyCall
    | fairshare.AnyCall
    | statistics.AnyCall
    | step_calls.AnyCall
    | topology.ListTopologies
)
