"""The records of a job: what its user asked for (JobSpec), and what has become of it (Job).

Times are seconds since the epoch, with 0 for "not yet". Durations are seconds. The legal changes of a job's phase are
listed in lifecycle/job_transitions.py.
"""

from enum import StrEnum

from msgspec import Struct, field

from batchyard.conf.records import Amount, Gres, Record
from batchyard.conf.values.dependency import Dependencies
from batchyard.conf.values.ranges import Ranges, count
from batchyard.sched.model.container import Container
from batchyard.sched.model.partition_defaults import PartitionDefaults
from batchyard.sched.model.reasons import NO_REASON, PendingReason
from batchyard.sched.model.resources import Count, NodeAllocation, Placement, ResourceRequest
from batchyard.sched.model.retry import RetryCause, RetryPolicy
from batchyard.sched.model.snapshot import Snapshot

TOP_PRIORITY = 2**31 - 1
MAX_HET_COMPONENTS = 128  # of a heterogeneous job or step


class JobState(StrEnum):
    """The state of a job or a step, as Slurm shows it."""

    PENDING = "PENDING"
    RUNNING = "RUNNING"
    SUSPENDED = "SUSPENDED"
    REQUEUED = "REQUEUED"  # this run is over, and another follows
    COMPLETED = "COMPLETED"
    CANCELLED = "CANCELLED"
    FAILED = "FAILED"
    TIMEOUT = "TIMEOUT"
    NODE_FAIL = "NODE_FAIL"
    DEADLINE = "DEADLINE"
    PREEMPTED = "PREEMPTED"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"


_ACTIVE = frozenset({JobState.RUNNING, JobState.SUSPENDED})
_UNFINISHED = _ACTIVE | {JobState.PENDING}


class StateFlag(StrEnum):
    """What squeue and scontrol show in place of a job's state. It changes nothing about the job's phase."""

    STOPPED = "STOPPED"  # running, and it was sent SIGSTOP
    REQUEUE_HOLD = "REQUEUE_HOLD"  # pending, and held after it failed under --requeue=expedite
    SPECIAL_EXIT = "SPECIAL_EXIT"  # pending, and held by RequeueExitHold or by requeuehold State=SpecialExit
    EXPEDITING = "EXPEDITING"  # pending, and first in the queue after an expedited requeue


class JobPhase(StrEnum):
    """Where a run of a job is in its life. The phase is not stored: it follows from the job's state and flags."""

    PENDING = "pending"  # it waits in the queue
    CONFIGURING = "configuring"  # it has its nodes, and some of them are still powering up
    PROLOG = "prolog"  # its nodes are up, and its prologs have not ended
    RUNNING = "running"  # its script and its steps may run
    SUSPENDED = "suspended"  # its processes are stopped, and other jobs may use its CPUs
    COMPLETING = "completing"  # it has ended, and keeps its nodes until its steps and epilogs have
    REQUEUING = "requeuing"  # as COMPLETING, but another run follows
    FINISHED = "finished"  # it holds nothing


class JobKind(StrEnum):
    BATCH = "batch"
    ATTACHED = "attached"  # lasts as long as its srun or salloc
    DETACHED = "detached"  # salloc --no-shell


# The values of `Job.held`. Only an administrator may release an administrator's hold.
NOT_HELD = ""
USER_HOLD = "user"
ADMIN_HOLD = "admin"


class Identity(Record, frozen=True, cache_hash=True):
    """A user, as the kernel identified them to the local RPC server."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    name: str = ""
    group_names: tuple[str, ...] = ()  # the primary group first


class Exit(Record, frozen=True, order=True):
    """How a process ended: with an exit code, or by a signal."""

    code: int = 0
    signal: int = 0

    def __str__(self) -> str:
        return f"{self.code}:{self.signal}"

    @property
    def status(self) -> int:
        """The exit status, as a shell would report it."""
        return 128 + self.signal if self.signal else self.code


SUCCESS = Exit()


class WarningSignal(Record, frozen=True):
    """The signal that --signal asks for, ahead of the job's time limit."""

    signal: Count
    lead_time: Count = field(name="lead", default=60)  # seconds before the limit
    batch_only: bool = False  # B: only the batch shell gets it
    # R: the job may borrow the nodes of a reservation that has a MaxStartDelay.
    overlaps_reservation: bool = field(name="yields", default=False)


class JobRef(Record, frozen=True):
    """A job as a user names it: `7`, `7_3`, `7_[1-3]`, `7+1`, `7.0` or a SLUID.

    The bare id of an array stands for all its tasks, and that of a heterogeneous job for all its components.
    """

    id: int
    tasks: Ranges = ()
    step: int | None = None
    het_offset: int | None = None
    run: int | None = None  # a SLUID names one run of one record
    resizes: int = 0  # how often that run had been resized when it got the SLUID

    @property
    def is_bare(self) -> bool:
        """Whether it says no more of the job than its id."""
        return not self.tasks and self.het_offset is None and self.run is None

    @property
    def record_id(self) -> int:
        """The id of the record that it names, unless it names array tasks."""
        return self.id + (self.het_offset or 0)

    def admits(self, job: "Job") -> bool:
        """Whether its component and its run, as far as it names those, are the job's."""
        if self.het_offset is not None and (job.het_id, job.het_offset) != (self.id, self.het_offset):
            return False
        return self.run is None or (job.id, job.run) == (self.id, self.run)


class JobSpec(Record, frozen=True):
    """What the user asked for. Paths are bytes, because they need not be UTF-8."""

    kind: JobKind = JobKind.BATCH
    name: str = ""
    request: ResourceRequest = ResourceRequest()
    partitions: tuple[str, ...] = ()
    partition_defaults: PartitionDefaults = PartitionDefaults()  # admission fills it in
    time_limit: Count | None = None  # None takes the partition's, and 0 is unlimited
    time_min: Count = 0
    begin: float = 0
    deadline: float = 0
    nice: int = 0
    site_factor: int = 0
    priority: Count | None = None
    hold: bool = False
    dependencies: Dependencies = Dependencies()
    kill_on_invalid_dependency: bool | None = None
    array: Ranges = ()
    array_throttle: Count = 0
    requeue: bool | None = None  # admission fills in the cluster's default
    expedite: bool = False  # --requeue=expedite
    retry: RetryPolicy | None = None
    warning: WarningSignal | None = None
    mail_types: tuple[str, ...] = ()
    mail_user: str = ""
    notify: bool = False  # its payload has URLs to notify; they are secret, and a spec is not
    account: str = ""
    qos: str = ""
    association: int = 0  # admission fills it in, if there is one
    wckey: str = ""
    reservation: str = ""  # one name, or several with commas
    comment: str = ""
    admin_comment: str = ""
    extra: str = ""
    network: str = ""
    batch_features: str = ""  # --batch: a constraint on the node that runs the script
    sample_interval: Count | None = None  # --acctg-freq; None leaves it to JobAcctGatherFrequency, and 0 is never
    no_kill: bool = False
    oversubscribe: bool = False
    switch_wait: Count | None = None  # how long the job waits for nodes under few enough switches
    gres_text: str = ""  # --gres as it was spelt, which is how it is shown
    tres_bind: str = ""
    tres_freq: str = ""
    fallback_after: Count = 0  # how long each selector is waited for before the next is added; 0 is for ever
    container: Container | None = None
    snapshot: Snapshot | None = None
    work_dir: bytes = b"/"
    stdin: bytes = b""  # a filename pattern; only batch jobs have these three
    stdout: bytes = b""
    stderr: bytes = b""  # empty means the file of stdout
    append: bool | None = None
    command: bytes = b""
    submit_line: bytes = b""
    submit_host: str = ""
    submit_session: int = 0

    @property
    def is_submitted_held(self) -> bool:
        return self.hold or self.priority == 0


class Nomination(Record, frozen=True):
    """The resources that are kept for a pending job while the jobs that it has preempted leave."""

    partition: str
    reservation: str
    placement: Placement
    licenses: tuple[Gres, ...] = ()
    has_victims: bool = True  # False if it only counts on jobs that were leaving anyway


class Rerun(Record, frozen=True):
    """A finished job was queued again as if it had just been submitted."""

    run: int  # the first run that came of it
    next_job_id: int  # it queues where a new job with this id would, and not ahead of all that came after its own


class Resize(Record, frozen=True):
    """Nodes were taken from a running job."""

    time: float
    removed: Placement
    billing: float | None = None  # the job's until then


class LeavingNode(Record, frozen=True):
    """A node that was taken from a job, which holds it until its steps and its epilog there have ended."""

    allocated: NodeAllocation
    epilog_started: bool = False  # also set if it needs no epilog


class Job(Struct, omit_defaults=True, gc=False):
    """One run of a job. A requeue ends the run, and makes a new record with the same id.

    While `pending_tasks` is set, the record stands for all those tasks of an array.
    """

    id: int
    spec: JobSpec
    owner: Identity
    submit_time: float
    token: bytes = b""  # of the RPC that submitted it, so that a repeated RPC makes no second job
    payload: tuple[bytes, ...] = ()  # the digests of its program, environment and script
    run: int = 0  # how many runs came before this one
    spec_as_run: JobSpec | None = None  # set if `spec` was updated for the next run while this one was being requeued
    rerun: Rerun | None = None  # the latest `batchyard rerun` of it
    retries: int = 0  # how many of its retries it has used, since its submission or that rerun
    state: JobState = JobState.PENDING  # only lifecycle/job_transitions.py changes it
    state_flag: StateFlag | None = None  # while the job is REQUEUED, the flag of its next run
    reason: str = NO_REASON  # the text of a PendingReason, of a limit, or of an EndReason
    blocked_reason: str = NO_REASON  # the last reason that kept this run out of the queue, which sacct shows
    held: str = NOT_HELD  # or USER_HOLD or ADMIN_HOLD

    # The list may still have dependencies that were met since it was last pruned.
    unmet_dependencies: Dependencies = field(name="waiting_for", default=Dependencies())
    # The ids of the jobs on which the aftercorr dependency of this record's tasks is met.
    met_aftercorr: tuple[int, ...] = field(name="paired", default=())

    array_id: int = 0  # the id of its array's head record; 0 if it is in no array
    task_id: int | None = None  # None for a record that has `pending_tasks`, or is in no array
    pending_tasks: Ranges = ()  # the array tasks that have no record of their own yet

    # The components of a heterogeneous job have consecutive ids. The first is its leader.
    het_id: int = 0  # the id of its leader; 0 if it is no component
    het_size: int = 0  # how many components there are

    # The head record of an array sums up all its tasks in these five fields.
    array_exit: Exit = SUCCESS  # the worst exit of a failed task
    array_lowest_code: int | None = None  # among the exit codes of its finished tasks
    array_failed: bool = False  # the latest run of some task has failed
    # The worst exit among the failed tasks that have been purged from memory.
    array_purged_exit: Exit | None = field(name="array_retired_exit", default=None)
    array_start_time: float = 0  # when a task last started, or ended without a start

    not_before: float = 0  # --begin, or the end of a requeued job's backoff
    eligible_time: float = 0  # when no hold, dependency or begin time kept it back any more
    accrue_time: float | None = None  # since when its age counts; None is its eligible time, and 0 is not at present
    # Where backfill has a reservation for it. Only the copies that answer a ListJobs have these two.
    expected_start: float = 0
    expected_nodes: tuple[str, ...] = ()
    start_time: float = 0
    end_time: float = 0
    suspend_time: float = 0  # when its present suspension began
    suspended_for: float = 0  # the length of its earlier suspensions

    partition: str = ""  # the one that it runs in
    time_limit: int | None = None  # the limit in force; None is unlimited
    placement: Placement = ()  # its resources on each node
    resizes: tuple[Resize, ...] = ()  # of this run, the earliest first
    leaving_nodes: tuple[LeavingNode, ...] = ()  # these are no longer in `placement`
    licenses: tuple[Gres, ...] = ()  # those that it was given
    exclusive: str = "NO"  # this and the next are as node_access.py gave them when it started
    oversubscribe: str = "NO"
    chosen_batch_host: str = ""  # the node that --batch chose for its script, if any
    backfilled: bool = False
    awaiting_prolog: bool = field(name="starting", default=False)  # it has its nodes, and its prologs have not ended
    configuring: bool = False  # its prologs have not begun, since some of its nodes are still powering up
    reservation: str = ""  # the one that it runs in
    billing: float | None = None  # under TRESBillingWeights; None stands for its number of CPUs

    # Under PriorityType=priority/multifactor. A nice value may make it negative.
    multifactor_priority: int = field(name="worked_out_priority", default=0)
    # Its place among jobs of equal priority, where `scontrol top` has changed that; 0 stands for its id.
    tie_breaker: int = field(name="turn", default=0)

    suspended_by: int = 0  # the job that preempted it by suspension
    preempt_time: float = 0  # when it was chosen for preemption
    grace_end_time: float = field(name="evict_time", default=0)  # when the preemption is carried out
    preempt_mode: str = field(name="evict_mode", default="")  # what happens then: "cancel" or "requeue"
    nomination: Nomination | None = None  # set while it waits for the jobs that it has preempted

    completing: bool = False  # it has ended, and still holds its nodes
    epilog_started: bool = field(name="cleaned", default=False)  # also set if it needs no epilog
    next_step_id: int = field(name="next_step", default=0)
    exit: Exit = SUCCESS  # of its script, or of its allocation's command
    previous_exit: Exit = SUCCESS  # of the run before, which scontrol shows until the job is released or starts
    derived_exit: Exit = SUCCESS  # the worst exit of its steps
    cancelled_by: int | None = None  # a uid
    killed_by_user: bool = False  # scancel has stopped its script, or sent it a signal that asks it to end
    retry_cause: RetryCause | None = None  # set if this run ended so, and is REQUEUED for a retry
    failed_node: str = ""  # the node whose failure ended it
    failure: str = ""  # why it could not start, in plain words
    system_comment: str = ""  # from `sacctmgr modify job`; without one, SystemComment shows `failure`
    modified_tres: dict[str, Amount] = {}  # likewise; sacct shows these amounts in place of the allocated ones
    # The time-limit mails that were sent, by their types, and the other warnings of lifecycle/notifications.py.
    warnings_sent: tuple[str, ...] = field(name="alerts", default=())
    quick_failures: int = 0  # how many runs in a row were requeued soon after their start

    @property
    def phase(self) -> JobPhase:
        state = self.state
        if state is JobState.PENDING:
            return JobPhase.PENDING
        if state is JobState.SUSPENDED:
            return JobPhase.SUSPENDED
        if state is JobState.RUNNING:
            if self.configuring:
                return JobPhase.CONFIGURING
            return JobPhase.PROLOG if self.awaiting_prolog else JobPhase.RUNNING
        if self.completing:
            return JobPhase.REQUEUING if state is JobState.REQUEUED else JobPhase.COMPLETING
        return JobPhase.FINISHED

    @property
    def active(self) -> bool:
        """Whether it has started, and has not ended."""
        return self.state in _ACTIVE

    @property
    def holds_nodes(self) -> bool:
        return self.completing or self.state in _ACTIVE

    @property
    def finished(self) -> bool:
        """Whether it has ended, and holds nothing."""
        return not (self.completing or self.state in _UNFINISHED)

    @property
    def failed(self) -> bool:
        """Whether it has finished in any state but COMPLETED."""
        return self.state is not JobState.COMPLETED and self.finished

    @property
    def was_cancelled_for_dependency(self) -> bool:
        return self.state is JobState.CANCELLED and self.reason == PendingReason.DEPENDENCY_NEVER_SATISFIED

    @property
    def shown_state(self) -> str:
        """The state that squeue shows."""
        if self.completing:
            return "COMPLETING"
        if self.configuring:
            return "CONFIGURING"
        return self.state.value

    @property
    def requeues(self) -> int:
        """How often it has been requeued since its submission or its latest rerun. Retries do not count."""
        first_run = self.rerun.run if self.rerun else 0
        return self.run - first_run - self.retries

    @property
    def tasks(self) -> Ranges:
        """The array task ids that this record stands for."""
        if self.task_id is None:
            return self.pending_tasks
        return ((self.task_id, self.task_id, 1),)

    @property
    def task_count(self) -> int:
        """How many jobs this record stands for."""
        return count(self.pending_tasks) if self.pending_tasks else 1

    @property
    def het_offset(self) -> int | None:
        """Its place among the components of its heterogeneous job, from 0."""
        return self.id - self.het_id if self.het_id else None

    @property
    def het_ids(self) -> range:
        """The ids of all the components of its heterogeneous job."""
        return range(self.het_id, self.het_id + self.het_size)

    @property
    def follows_leader(self) -> bool:
        """Whether it is a later component of a heterogeneous job. Those have no script, and no srun or salloc."""
        return 0 < self.het_id < self.id

    @property
    def nodes(self) -> list[str]:
        return [allocated.node for allocated in self.placement]

    @property
    def held_placement(self) -> Placement:
        """Its placement, and the nodes that it has yet to give back after a resize."""
        if not self.leaving_nodes:
            return self.placement
        return self.placement + tuple(leaving.allocated for leaving in self.leaving_nodes)

    @property
    def batch_host(self) -> str:
        """The node that runs its script; empty until it starts."""
        return self.chosen_batch_host or (self.placement[0].node if self.placement else "")

    @property
    def priority(self) -> int:
        """The priority that is shown: 0 for a held job, and at least 1 for any other."""
        if self.held:
            return 0
        priority, _ = self.priority_key
        return max(1, priority)

    @property
    def priority_key(self) -> tuple[int, int]:
        """Orders pending jobs, the highest first: by priority, and then by age.

        This priority may be below 1, so nice values still order the jobs that all show the lowest priority.
        """
        first_id = self.rerun.next_job_id if self.rerun else self.array_id or self.id
        priority = self.spec.priority or self.multifactor_priority or TOP_PRIORITY - first_id - self.spec.nice
        if self.state_flag is StateFlag.EXPEDITING:
            priority = TOP_PRIORITY
        return priority, -(self.tie_breaker or first_id)

    @property
    def time_limit_end(self) -> float:
        """When a running job reaches its time limit; 0 if never."""
        if not (self.time_limit and self.start_time):
            return 0
        return self.start_time + self.suspended_for + self.time_limit

    def elapsed(self, now: float) -> float:
        """How long it has run, without its suspensions."""
        if not self.start_time:
            return 0
        if self.end_time:
            until = self.end_time
        elif self.state is JobState.SUSPENDED:
            until = self.suspend_time
        else:
            until = now
        return max(0, until - self.start_time - self.suspended_for)
