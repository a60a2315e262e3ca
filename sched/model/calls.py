"""What a command may ask of the controller. Each docstring names the replies; any request may get a Refusal."""

from enum import StrEnum

from batchyard.conf.records import Record
from batchyard.sched.model import accounts, elastic, explanations, fairshare, feed, reservations, statistics
from batchyard.sched.model.job import Exit, JobRef, JobSpec
from batchyard.sched.model.messages import Query, Rpc
from batchyard.sched.model.resources import Count
from batchyard.sched.model.step import StepSpec


class Ping(Query, frozen=True, tag="Ping"):
    """-> Done."""


class SubmitJob(Rpc, frozen=True, tag="Submit"):
    """-> Accepted. A repeated token gives the same job."""

    token: bytes
    spec: JobSpec


class WillRun(Query, frozen=True, tag="Estimate"):
    """-> Forecast, for a job that would be submitted or for one that is pending."""

    spec: JobSpec = JobSpec()
    job: JobRef | None = None


class ListExpectedStarts(Query, frozen=True, tag="ListPlans"):
    """-> Forecasts, for the first of the queued jobs."""


class AttachToJob(Rpc, frozen=True, tag="Attach"):
    """-> JobUpdate at each change, and Message. An attached job ends when its command hangs up."""

    job: int


class WaitForJob(Rpc, frozen=True, tag="Wait"):
    """-> Ended, once the job or every task of the array has finished."""

    job: int


class CompleteAllocation(Rpc, frozen=True, tag="Release"):
    """-> Done. The end of an allocation's command."""

    job: int
    exit: Exit


class LookUpAllocation(Rpc, frozen=True, tag="Locate"):
    """-> JobUpdate, for the allocation that a step is to run in."""

    job: JobRef
    host_id: str = ""  # asks also for the job's first node on this host


class CreateStep(Rpc, frozen=True, tag="CreateStep"):
    """-> StepWaiting while it must, then StepUpdate at its start, when it is stopped and at its end."""

    token: bytes
    job: int
    spec: StepSpec


class SignalScope(StrEnum):
    STEPS = "steps"
    BATCH = "batch"  # the batch shell alone
    FULL = "full"  # the steps, the batch shell and its children


class KillJobs(Rpc, frozen=True, tag="Kill"):
    """-> Outcome. Cancels the jobs or steps, or only sends them the signal."""

    targets: tuple[JobRef, ...]
    signal: Count | None = None
    scope: SignalScope = SignalScope.STEPS


class JobAction(StrEnum):
    HOLD = "hold"
    USER_HOLD = "uhold"
    RELEASE = "release"
    REQUEUE = "requeue"
    REQUEUE_HOLD = "requeuehold"
    SUSPEND = "suspend"
    RESUME = "resume"
    TOP = "top"


class ControlJobs(Rpc, frozen=True, tag="Act"):
    """-> Outcome."""

    targets: tuple[JobRef, ...]
    action: JobAction


class UpdateJobs(Rpc, frozen=True, tag="UpdateJobs"):
    """-> Outcome. Copies the named fields from `spec`, or from its request; of a step, only time_limit."""

    targets: tuple[JobRef, ...]
    fields: tuple[str, ...]
    spec: JobSpec
    extend_by: int = 0  # seconds to add to the time limit
    reset_age: bool = False  # ResetAccrueTime


class NotifyJobs(Rpc, frozen=True, tag="Notify"):
    """-> Outcome. Shows a text on the job's srun or salloc, or in its batch output."""

    targets: tuple[JobRef, ...]
    text: str


class UpdateNodes(Rpc, frozen=True, tag="UpdateNodes"):
    """-> Done. A name may be ALL, or that of a node set. None leaves a field as it is."""

    names: tuple[str, ...]
    state: str | None = None  # as scontrol has it, in capitals
    reason: str | None = None
    comment: str | None = None
    extra: str | None = None
    features: tuple[str, ...] | None = None
    weight: Count | None = None
    labels: str | None = None  # as in slurm.conf
    address: tuple[str, ...] | None = None  # these four have a value for each node, or one for all
    hostname: tuple[str, ...] | None = None
    instance_id: tuple[str, ...] | None = None
    instance_type: tuple[str, ...] | None = None
    resume_after: int | None = None
    action: str = ""  # a PowerAction
    active_features: tuple[str, ...] | None = None


class UpdatePartition(Rpc, frozen=True, tag="UpdatePartition"):
    """-> Done. The values are slurm.conf's keys and text; they last until the conf is next read."""

    name: str
    values: dict[str, str]
    create: bool = False


class DeletePartition(Rpc, frozen=True, tag="DeletePartition"):
    """-> Done."""

    name: str


class JobFilter(Record, frozen=True):
    """Every field that is not empty must match."""

    jobs: tuple[JobRef, ...] = ()
    uids: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    partitions: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()
    states: tuple[str, ...] = ()  # as in Job.shown_state
    nodes: tuple[str, ...] = ()
    licenses: tuple[str, ...] = ()
    reservations: tuple[str, ...] = ()


class ListJobs(Query, frozen=True, tag="ListJobs"):
    """-> Jobs, in several parts: the jobs in memory, which the finished ones leave after MinJobAge."""

    filter: JobFilter = JobFilter()
    steps: bool = False  # also their running steps


class ListJobHistory(Query, frozen=True, tag="History"):
    """-> Jobs, in several parts, by id: the stored runs that were unfinished at some time in the window."""

    jobs: tuple[int, ...] = ()  # ids of jobs or of whole arrays
    uids: tuple[int, ...] = ()
    since: float = 0
    until: float | None = None
    every_run: bool = False  # and not only the last of a requeued job
    steps: bool = True


class StatSteps(Rpc, frozen=True, tag="MeasureSteps"):
    """-> Jobs: the job, and its running steps with what they have used so far."""

    job: JobRef


class ReadPayload(Query, frozen=True, tag="ReadPayload"):
    """-> Payload. Only for the job's owner and administrators, and until the job leaves memory."""

    job: JobRef


class ListNodes(Query, frozen=True, tag="ListNodes"):
    """-> Nodes, in several parts."""

    partitions_only: bool = False  # and those without their nodes, which on a large cluster are many
    names: tuple[str, ...] = ()  # only these nodes, and no partitions


class ListLicenses(Query, frozen=True, tag="ListLicenses"):
    """-> Licenses."""


class ReadConfig(Query, frozen=True, tag="ReadConfig"):
    """-> Configuration."""


class Reconfigure(Rpc, frozen=True, tag="Reconfigure"):
    """-> Done."""


class Shutdown(Rpc, frozen=True, tag="Shutdown"):
    """-> Done."""

    nodes_too: bool = True


# These may stay open for as long as a job runs, or a node is away.
WAITING_CALLS = AttachToJob, WaitForJob, CreateStep, StatSteps, feed.WatchCluster, feed.ReadJobChanges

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
    | Shutdown
    | accounts.AnyCall
    | elastic.AnyCall
    | explanations.AnyCall
    | feed.AnyCall
    | reservations.AnyCall
    | fairshare.AnyCall
    | statistics.AnyCall
)
