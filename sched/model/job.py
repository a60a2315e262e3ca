"""Jobs. Times are seconds since the epoch, with 0 for "not yet"; durations are seconds."""

from enum import StrEnum

from msgspec import Struct

from batchyard.conf.records import Gres, Record
from batchyard.conf.values.dependency import Dependencies
from batchyard.conf.values.ranges import Ranges, count
from batchyard.sched.model.resources import Count, Placement, Request

TOP_PRIORITY = 2**31 - 1


class JobState(StrEnum):
    """Of a job or a step."""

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


class Kind(StrEnum):
    BATCH = "batch"
    ATTACHED = "attached"  # lasts as long as its srun or salloc
    DETACHED = "detached"  # salloc --no-shell


class Identity(Record, frozen=True, cache_hash=True):
    """A user, as the kernel told a door."""

    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    name: str = ""
    group_names: tuple[str, ...] = ()  # the primary group first


class Exit(Record, frozen=True, order=True):
    code: int = 0
    signal: int = 0

    def __str__(self) -> str:
        return f"{self.code}:{self.signal}"

    @property
    def status(self) -> int:
        """As a shell would report it."""
        return 128 + self.signal if self.signal else self.code


SUCCESS = Exit()


class WarningSignal(Record, frozen=True):
    signal: Count
    lead: Count = 60
    batch_only: bool = False
    yields: bool = False  # R: it may borrow the nodes of a reservation that has a MaxStartDelay


class JobRef(Record, frozen=True):
    """A job as a user names it: `7`, `7_3`, `7_[1-3]` or `7.0`. A bare array id stands for all its tasks."""

    id: int
    tasks: Ranges = ()
    step: int | None = None


class JobSpec(Record, frozen=True):
    """What the user asked for. Paths are bytes, because they need not be UTF-8."""

    kind: Kind = Kind.BATCH
    name: str = ""
    request: Request = Request()
    partitions: tuple[str, ...] = ()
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
    warning: WarningSignal | None = None
    mail_types: tuple[str, ...] = ()
    mail_user: str = ""
    account: str = ""
    qos: str = ""
    association: int = 0  # admission fills it in, if there is one
    wckey: str = ""
    reservation: str = ""  # or several, with commas
    comment: str = ""
    admin_comment: str = ""
    extra: str = ""
    no_kill: bool = False
    oversubscribe: bool = False
    switch_wait: Count | None = None  # how long it holds out for its switches
    gres_text: str = ""  # --gres as it was spelt, which is how it is shown
    tres_bind: str = ""
    tres_freq: str = ""
    fallback_after: Count = 0  # the wait on each selector's busy nodes before the next is tried too; 0 is for ever
    work_dir: bytes = b"/"
    stdin: bytes = b""  # these three are patterns, and only for batch jobs; no stderr means stdout's file
    stdout: bytes = b""
    stderr: bytes = b""
    append: bool | None = None
    command: bytes = b""
    submit_line: bytes = b""
    submit_host: str = ""
    submit_session: int = 0


class Nomination(Record, frozen=True):
    """What is kept for a pending job while the jobs that it has preempted leave."""

    partition: str
    reservation: str
    placement: Placement
    licenses: tuple[Gres, ...] = ()
    has_victims: bool = True  # or else it only counts on jobs that were leaving anyway


class Job(Struct, omit_defaults=True, gc=False):
    """One run of a job. While `pending_tasks` is set, it stands for those tasks of an array."""

    id: int
    spec: JobSpec
    owner: Identity
    submit_time: float
    token: bytes = b""  # of the request that made it
    payload: tuple[bytes, ...] = ()  # digests of its program, environment and script
    run: int = 0  # how often it was requeued
    state: JobState = JobState.PENDING
    reason: str = "None"
    held: str = ""  # or "user", "admin"
    waiting_for: Dependencies = Dependencies()  # those not yet met, and maybe some that were: see dependency_lists.py
    paired: tuple[int, ...] = ()  # the jobs whose aftercorr dependency is met for its tasks
    array_id: int = 0
    task_id: int | None = None
    pending_tasks: Ranges = ()
    array_exit: Exit = SUCCESS  # these four sum up an array's tasks, on the record with the array's own id
    array_failed: bool = False
    array_retired_exit: Exit | None = None  # the worst of the failed tasks that have left memory
    array_start_time: float = 0  # when a task last started, or ended without a start
    not_before: float = 0  # --begin, or the pause before a requeued job starts again
    eligible_time: float = 0
    accrue_time: float | None = None  # since when its age counts; None is its eligible time, and 0 is not now
    start_time: float = 0
    end_time: float = 0
    suspend_time: float = 0
    suspended_for: float = 0
    partition: str = ""  # the one that it runs in
    time_limit: int | None = None  # in force; None is unlimited
    placement: Placement = ()
    licenses: tuple[Gres, ...] = ()  # that it was given
    backfilled: bool = False
    starting: bool = False  # running, but its prologs have not ended
    configuring: bool = False  # and they have not begun, since some of its nodes are still powering up
    reservation: str = ""  # the one that it runs in
    billing: float | None = None  # under TRESBillingWeights; None is its CPUs
    worked_out_priority: int = 0  # under PriorityType=priority/multifactor; nice may make it negative
    turn: int = 0  # among jobs of equal priority, where `scontrol top` has made that other than its id
    suspended_by: int = 0  # the job that it made room for
    preempt_time: float = 0  # when it was chosen to make room
    evict_time: float = 0  # when its grace ends
    evict_mode: str = ""  # what happens then: cancel or requeue
    nomination: Nomination | None = None
    completing: bool = False  # over, but it still holds its nodes
    cleaned: bool = False  # its epilogs were started
    next_step: int = 0
    exit: Exit = SUCCESS
    derived_exit: Exit = SUCCESS
    cancelled_by: int | None = None
    failed_node: str = ""
    failure: str = ""  # why it could not start, in plain words
    alerts: tuple[str, ...] = ()  # the warning signal and the time-limit mails that were sent
    quick_failures: int = 0  # runs in a row that were requeued soon after their start

    @property
    def active(self) -> bool:
        return self.state in _ACTIVE

    @property
    def holds_nodes(self) -> bool:
        return self.completing or self.state in _ACTIVE

    @property
    def finished(self) -> bool:
        return not (self.completing or self.state in _UNFINISHED)

    @property
    def failed(self) -> bool:
        return self.state is not JobState.COMPLETED and self.finished

    @property
    def shown_state(self) -> str:
        return "COMPLETING" if self.completing else "CONFIGURING" if self.configuring else self.state.value

    @property
    def tasks(self) -> Ranges:
        """The task ids that this record stands for."""
        return self.pending_tasks if self.task_id is None else ((self.task_id, self.task_id, 1),)

    @property
    def task_count(self) -> int:
        """How many jobs this record stands for."""
        return count(self.pending_tasks) if self.pending_tasks else 1

    @property
    def nodes(self) -> list[str]:
        return [share.node for share in self.placement]

    @property
    def priority(self) -> int:
        return 0 if self.held else max(1, self.standing[0])

    @property
    def standing(self) -> tuple[int, int]:
        """Higher comes first. So nice still orders the jobs that all show the least priority, and then their age."""
        first = self.array_id or self.id
        level = self.spec.priority or self.worked_out_priority or TOP_PRIORITY - first - self.spec.nice
        return level, -(self.turn or first)

    @property
    def limit_time(self) -> float:
        """When a running job reaches its time limit; 0 if never."""
        return self.start_time + self.suspended_for + self.time_limit if self.time_limit and self.start_time else 0

    def elapsed(self, now: float) -> float:
        if not self.start_time:
            return 0
        until = self.end_time or (self.suspend_time if self.state is JobState.SUSPENDED else now)
        return max(0, until - self.start_time - self.suspended_for)
