"""What goes into the core, and what comes out."""

from batchyard.conf.records import Config, Record
from batchyard.sched.model import accounts, elastic, fairshare, reservations
from batchyard.sched.model.calls import AnyCall
from batchyard.sched.model.job import Identity, Job
from batchyard.sched.model.job_progress import LookUpPurgedJob, PurgedJobInfo
from batchyard.sched.model.node import NodeFacts, NodeStatus, StoreId
from batchyard.sched.model.node_commands import AnyStepCommand, PowerDownNode
from batchyard.sched.model.replies import AnyAnswer
from batchyard.sched.model.step import Step, StepKey, StepResult
from batchyard.sched.model.telemetry import GpuProcess, GpuUtilization
from batchyard.sched.model.usage import Usage


class Called(Record, frozen=True):
    """A command's request. The ticket is where the replies go."""

    ticket: int
    caller: Identity
    call: AnyCall
    payload: tuple[bytes, ...] = ()


class HungUp(Record, frozen=True):
    ticket: int
    gone: bool = True  # the command itself ended, and not just the way to it


class Tick(Record, frozen=True):
    """The time that `Core.wake_time` named has come."""


class Reconfigured(Record, frozen=True):
    config: Config


class Report(Record, frozen=True, tag=True):
    node: str


class Registered(Report, frozen=True, tag="Registered"):
    """All that a node has in its spool. The core settles any difference from what it expects."""

    facts: NodeFacts
    running: tuple[StepKey, ...] = ()
    ended: tuple[StepResult, ...] = ()
    gpu_processes: tuple[GpuProcess, ...] = ()


class Heartbeat(Report, frozen=True, tag="Heartbeat"):
    load: float = 0
    free_memory: int = 0


class Metered(Report, frozen=True, tag="Metered"):
    use: tuple[GpuUtilization, ...]
    gpu_processes: tuple[GpuProcess, ...] = ()


class StepEnded(Report, frozen=True, tag="StepEnded"):
    result: StepResult


class Sampled(Report, frozen=True, tag="Sampled"):
    key: StepKey
    usage: Usage


class Absent(Report, frozen=True, tag="Absent"):
    """The node daemon is leaving, or was found not to be connected."""


class GpusLocked(Report, frozen=True, tag="GpusLocked"):
    """The GPUs of a node that other personal clusters on its machine have handed out. The controller finds these."""

    holders: dict[int, str]  # by position


AnyReport = Registered | Heartbeat | Metered | GpusLocked | StepEnded | Sampled | Absent
Event = Called | HungUp | Tick | Reconfigured | AnyReport | elastic.Provided | PurgedJobInfo


class Reply(Record, frozen=True):
    ticket: int
    answer: AnyAnswer
    last: bool = True


class Tell(Record, frozen=True):
    node: str
    order: AnyStepCommand | PowerDownNode


class Mail(Record, frozen=True):
    job: Job
    event: str  # such as "Began"


class SaveJob(Record, frozen=True):
    job: Job


class SaveStep(Record, frozen=True):
    step: Step


class SaveNode(Record, frozen=True):
    name: str
    status: NodeStatus


AnyEntry = accounts.AnyEntry | elastic.AnyEntry | reservations.AnyEntry | fairshare.AnyEntry | StoreId


class SaveEntry(Record, frozen=True):
    entry: AnyEntry
    gone: bool = False


class Keep(Record, frozen=True):
    """The job needs these payloads of the current call, until it retires."""

    job: int
    digests: tuple[bytes, ...]


class Retire(Record, frozen=True):
    """The job has left memory and can no longer be requeued, so its payloads must go."""

    job: int


class Note(Record, frozen=True):
    """A line for the log, and for the job's history if it names one."""

    text: str
    job: int = 0
    time: float = 0


class NodeChanged(Record, frozen=True):
    """In a way that is shown but not stored."""

    name: str


Write = SaveJob | SaveStep | SaveNode | SaveEntry | Keep | Retire | Note
Effect = Reply | Tell | Mail | NodeChanged | elastic.RunProgram | elastic.Errand | LookUpPurgedJob | Write


class Snapshot(Record, frozen=True):
    """What the store gives back after a restart."""

    jobs: list[Job] = []
    steps: list[Step] = []  # of the jobs that hold nodes
    nodes: dict[str, NodeStatus] = {}
    last_job_id: int = 0
    entries: list[AnyEntry] = []
