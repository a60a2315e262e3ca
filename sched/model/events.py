"""What goes into the core (events), what comes out (effects), and what the store gives it at a start.

An event is named for what has happened, and an effect for what the controller must do.
"""

from batchyard.conf.records import Config, Record
from batchyard.sched.model import accounts, elastic, fairshare, reservations
from batchyard.sched.model.calls import AnyCall
from batchyard.sched.model.job import Identity, Job, JobRef
from batchyard.sched.model.job_progress import LookUpPurgedJob, PurgedJobInfo
from batchyard.sched.model.mail import ArrayOutcome
from batchyard.sched.model.node import NodeStatus, StoreId
from batchyard.sched.model.node_commands import AnyDaemonCommand, AnyStepCommand
from batchyard.sched.model.node_reports import AnyNodeReport
from batchyard.sched.model.replies import AnyAnswer
from batchyard.sched.model.rerun import RecalledJobs
from batchyard.sched.model.step import Step

# Events


class RpcReceived(Record, frozen=True):
    rpc_id: int  # the core's replies name this
    caller: Identity
    rpc: AnyCall
    payload: tuple[bytes, ...] = ()  # the digests of its payloads, such as a script and an environment
    recalled: RecalledJobs = RecalledJobs()  # from the store, for a RerunJobs


class RpcClosed(Record, frozen=True):
    """The caller of an RPC that is still open can no longer be answered."""

    rpc_id: int
    client_exited: bool = True  # False if only the connection was lost, so that the client may come back


class Tick(Record, frozen=True):
    """The time that `Core.wake_time` named has come."""


class Reconfigured(Record, frozen=True):
    config: Config


Event = RpcReceived | RpcClosed | Tick | Reconfigured | AnyNodeReport | elastic.ProviderResponse | PurgedJobInfo


# Effects


class SendReply(Record, frozen=True):
    rpc_id: int
    answer: AnyAnswer
    last: bool = True  # it closes the RPC


class SendToNode(Record, frozen=True):
    node: str
    command: AnyStepCommand | AnyDaemonCommand


class SendMail(Record, frozen=True):
    job: Job
    event: str  # such as "Began"
    about: JobRef | None = None  # the job, task or array whose summary is to be the body
    outcome: ArrayOutcome | None = None  # for a mail about the end of a whole array


class SendNotification(Record, frozen=True):
    """Send a summary to the URLs of the job's --notify."""

    job: Job
    about: JobRef  # the job, a task or a whole array
    title: str
    is_bad_news: bool


class SaveJob(Record, frozen=True):
    job: Job


class SaveStep(Record, frozen=True):
    step: Step


class SaveNode(Record, frozen=True):
    name: str
    status: NodeStatus


AnyEntry = accounts.AnyEntry | elastic.AnyEntry | reservations.AnyEntry | fairshare.AnyEntry | StoreId


class SaveEntry(Record, frozen=True):
    """Store or delete a record that is of no job or node, such as an association or a reservation."""

    entry: AnyEntry
    deleted: bool = False


class SavePayloads(Record, frozen=True):
    """Store these payloads of the current RPC, and keep them until the job is purged."""

    job: int
    digests: tuple[bytes, ...]
    kept_in_history: tuple[bytes, ...] = ()  # those of them that stay even then


class PurgeJob(Record, frozen=True):
    """The job has left memory and can no longer be requeued, so its environment must go."""

    job: int


class RestoreJob(Record, frozen=True):
    """A purged job is back in memory, to be rerun."""

    job: int


class LogEvent(Record, frozen=True):
    """A line for the log, and for the job's history if it names one."""

    text: str
    job: int = 0
    time: float = 0


class NodeChanged(Record, frozen=True):
    """Tell the watchers that a node has changed in a way that is shown but not stored."""

    name: str


StoreWrite = SaveJob | SaveStep | SaveNode | SaveEntry | SavePayloads | PurgeJob | RestoreJob | LogEvent
Effect = (
    SendReply
    | SendToNode
    | SendMail
    | SendNotification
    | NodeChanged
    | elastic.RunProgram
    | elastic.ProviderRequest
    | LookUpPurgedJob
    | StoreWrite
)


class StoredState(Record, frozen=True):
    """What the store gives back after a restart."""

    jobs: list[Job] = []
    steps: list[Step] = []  # of the jobs that hold nodes
    nodes: dict[str, NodeStatus] = {}
    last_job_id: int = 0
    entries: list[AnyEntry] = []
