"""All that the core knows, and the effects that the current event has produced so far.

A handler changes a job's record and calls `touch`. What follows from the change is worked out afterwards, by
`jobs.advance`, from the record alone; so a restart is no more than advancing every stored job.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from msgspec.msgpack import encode

from batchyard.conf.records import Config
from batchyard.sched.allocator.demand import Rules
from batchyard.sched.allocator.machine import Pool
from batchyard.sched.model.accounts import AdminLevel
from batchyard.sched.model.calls import CreateStep
from batchyard.sched.model.events import AnyEntry, Effect, Note, Reply, SaveEntry, Snapshot
from batchyard.sched.model.job import Exit, Identity, Job, JobSpec, JobState
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_JOB, AnyAnswer, Refused
from batchyard.sched.model.resources import Request, Resources
from batchyard.sched.model.step import Step
from batchyard.sched.policy.licenses import LicensePool
from batchyard.sched.state.node_table import NodeTable
from batchyard.sched.state.queue import LaneKey, Queue
from batchyard.sched.state.shape import Shape
from batchyard.sched.state.slicing import Backlog, TimeSlice
from batchyard.sched.state.timeline import FOREVER, LICENSES, Timeline
from batchyard.sched.state.timers import Timers
from batchyard.sched.state.work_queue import WorkQueue

if TYPE_CHECKING:
    from batchyard.sched.autoscale.saving import PowerSaving
    from batchyard.sched.autoscale.scaler import Scaler
    from batchyard.sched.lifecycle.dependencies import DependencyTracker
    from batchyard.sched.policy.accounts.directory import AssocManager
    from batchyard.sched.policy.base import Policy
    from batchyard.sched.policy.fairshare.priority import PriorityState
    from batchyard.sched.policy.fairshare.usage import UsageTracker
    from batchyard.sched.policy.limits.enforcement import LimitState
    from batchyard.sched.policy.preemption.rules import Preemption
    from batchyard.sched.policy.reservations.calendar import ReservationManager
    from batchyard.sched.statistics import Counts

_STORE_SECONDS_PER_BYTE = 1e-8
_SPECS_KEPT = 3  # of an array: as it waits, as it starts, and as it is being updated


@dataclass(slots=True)
class Sampling:
    """A request for what a job's steps have used, while the nodes answer."""

    steps: dict[int, Step]
    unanswered: set[tuple[int, str]]


@dataclass(slots=True)
class Allocation:
    """The steps of a job that holds nodes. Dictionaries that say so are by ticket."""

    steps: dict[int, Step] = field(default_factory=dict)  # running
    by_token: dict[bytes, Step] = field(default_factory=dict)  # ended ones too, so that a retry starts none again
    pools: list[Pool] = field(default_factory=list)  # made for the first step
    waiting: dict[int, tuple[CreateStep, tuple[bytes, ...]]] = field(default_factory=dict)  # by ticket
    followers: dict[int, Step] = field(default_factory=dict)  # by ticket
    samplings: dict[int, Sampling] = field(default_factory=dict)  # by ticket
    nodes: int = 0
    retry: bool = False  # the waiting steps may fit now


@dataclass(slots=True)
class Array:
    """The ids of an array's records in memory."""

    tasks: dict[int, int] = field(default_factory=dict)  # by task id
    members: set[int] = field(default_factory=set)
    bundles: set[int] = field(default_factory=set)  # those that have `pending_tasks`
    pending: set[int] = field(default_factory=set)
    running: set[int] = field(default_factory=set)  # or completing
    failures: Counter[Exit] = field(default_factory=Counter)  # how many finished records failed with each
    throttles: dict[LaneKey, int] = field(default_factory=dict)  # of the lanes that its tasks are or were in
    specs: tuple[JobSpec, ...] = ()  # the last few that its records were saved with
    began: bool = False

    @property
    def finished(self) -> bool:
        return not (self.pending or self.running)

    def share_spec(self, job: Job) -> bool:
        """Gives the task the spec of its siblings if that is equal, so that it is kept and encoded only once."""
        for spec in self.specs:
            if spec is job.spec or spec == job.spec:
                job.spec = spec
                return True
        self.specs = (job.spec, *self.specs[: _SPECS_KEPT - 1])
        return False


class ClusterState:
    # The core makes these, which all know the world.
    policies: "list[Policy]"
    notes: "list[Callable[[Job], None]]"  # of the policies that have one
    assoc_mgr: "AssocManager"
    reservations: "ReservationManager"
    usage: "UsageTracker"
    priorities: "PriorityState"
    limits: "LimitState"
    preemption: "Preemption"
    dependencies: "DependencyTracker"
    counts: "Counts"
    saving: "PowerSaving"
    scaler: "Scaler"

    def __init__(self, config: Config, admins: frozenset[int], stored: Snapshot, now: float) -> None:
        self.admins, self.licenses = admins, LicensePool()
        self.configure(config)
        self.now = self.boot_time = now
        self.node_table = NodeTable(config, stored.nodes)
        self.stale = False  # there are nodes or devices that the fleet does not know yet
        self.newcomers: dict[str, NodeStatus] = {}  # those nodes
        self.next_resume = min(filter(None, (each.resume_time for each in stored.nodes.values())), default=inf)
        self.fallbacks: set[int] = set()  # pending jobs whose selector depends on which nodes are in service
        self.queue, self.timeline, self.timers = Queue(), Timeline(), Timers()
        self.last_usable = 0  # the nodes, at the last pass
        self.shapes: dict[tuple[str, Request], Shape] = {}
        self.last_job_id = max(stored.last_job_id, config.settings.first_job_id - 1)
        self.jobs: dict[int, Job] = {}
        self.tokens: dict[bytes, int] = {}
        self.arrays: dict[int, Array] = defaultdict(Array)
        self.allocations: dict[int, Allocation] = {}
        self.namesakes: dict[tuple[int, str], dict[int, None]] = defaultdict(dict)  # unfinished jobs, by user and name
        self.unfinished = 0  # how many those are
        self.attached: dict[int, set[int]] = {}  # tickets, by job
        self.awaited: dict[int, set[int]] = {}
        self.abandoned: dict[int, float] = {}  # when an attached job that has no command is given up
        self.tickets: dict[int, int] = {}  # the job of each call that stays open
        self.effects: list[Effect] = []
        self.touched: dict[tuple[int, int], Job] = {}  # to save
        self.revisits: OrderedDict[int, bool] = OrderedDict()  # to advance, and whether the job changed
        self.unreviewed: deque[int] = deque()  # to advance after those, for a change that may matter to many jobs
        self.dependency_work = WorkQueue()
        self.dependency_work_since: float | None = None  # since when some has been left over
        self.time_slice = TimeSlice()
        self.backlog = Backlog()  # long requests, and the autoscaler's decision

    def configure(self, config: Config) -> None:
        self.config, self.settings = config, config.settings
        flags, linear = self.settings.select_parameters, self.settings.select_type.endswith("linear")
        self.licenses.total = Resources(counters={item.name: item.count for item in self.settings.licenses})
        self.rules = Rules(
            by_core=not any(flag.startswith("cr_cpu") for flag in flags),
            count_memory=any(flag.endswith("memory") for flag in flags),
            whole_cpus=linear,
            whole_node=linear,
            max_tasks_per_node=self.settings.max_tasks_per_node,
            enforce_binding="enforce_binding_gres" in flags,
            one_task_per_gpu="one_task_per_sharing_gres" in flags,
            spanning_shards="multiple_sharing_gres_pj" in flags,
            least_loaded_shards="ll_shared_gres" in flags,
        )

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.token:
            self.tokens[job.token] = job.id
        if job.array_id:
            array = self.arrays[job.array_id]
            array.members.add(job.id)
            if job.task_id is None:
                array.bundles.add(job.id)
            else:
                array.bundles.discard(job.id)
                array.tasks[job.task_id] = job.id
            if job.failed:
                array.failures[job.exit] += 1
        self.index(job)

    def index(self, job: Job) -> None:
        """Files a job under its state. Other jobs' dependencies read these, so they must never lag."""
        finished = job.finished
        if (self.licenses.holders or job.licenses) and self.licenses.note(job):
            self.queue.unpark([LICENSES])
        for note in self.notes:
            note(job)
        if self.fallbacks:
            self.fallbacks.discard(job.id)
        if finished:
            self.drop_name(job)
        elif job.id not in (namesakes := self.namesakes[job.owner.uid, job.spec.name]):
            namesakes[job.id] = None
            self.unfinished += 1
        if job.array_id:
            array = self.arrays[job.array_id]
            array.pending.discard(job.id)
            array.running.discard(job.id)
            if not finished:
                (array.running if job.holds_nodes else array.pending).add(job.id)

    def drop_name(self, job: Job) -> None:
        """The job has finished, or is about to be updated."""
        name = job.owner.uid, job.spec.name
        if job.id in self.namesakes.get(name, ()):
            del self.namesakes[name][job.id]
            self.unfinished -= 1
            if not self.namesakes[name]:
                del self.namesakes[name]
            self.dependencies.drop_name(job)

    def new_job_id(self) -> int:
        self.last_job_id += 1
        return self.last_job_id

    def touch(self, job: Job, note: str = "") -> None:
        self.index(job)
        self.save(job)
        self.revisits[job.id] = True
        if note:
            self.effects.append(Note(note, job.id, self.now))

    def save(self, job: Job) -> None:
        is_spec_stored = bool(job.array_id) and self.arrays[job.array_id].share_spec(job)
        if self.time_slice.clock:
            self._charge_for_storing(job, is_spec_stored)
        self.touched[job.id, job.run] = job
        if job.start_time and not job.completing:  # most complete at once, and `advance` notes those that linger
            self.note_end(job)

    def _charge_for_storing(self, job: Job, is_spec_stored: bool) -> None:
        is_new = (job.id, job.run) not in self.touched
        size = 100 * len(job.placement) + 12 * len(job.pending_tasks) if is_new else 0
        if not is_spec_stored and (is_new or job.array_id):
            size += len(encode(job.spec))
        self.time_slice.charge(_STORE_SECONDS_PER_BYTE * size)

    def note_end(self, job: Job) -> None:
        if (end := self.latest_end(job)) != self.timeline.end_of.get(job.id, 0):
            self.timeline.note(job.id, end, job.nodes + [LICENSES] * bool(job.licenses))

    def overrun(self, partition: str) -> float:
        """How long past its limit a job is taken to run."""
        return min(self.node_table.overrun(partition), FOREVER)

    def latest_end(self, job: Job) -> float:
        """When it is sure to give its nodes back; 0 if it holds none."""
        if not job.active:
            return job.end_time if job.completing else 0
        limited = job.time_limit and job.state is not JobState.SUSPENDED
        end = job.time_limit_end + self.overrun(job.partition) if limited else job.start_time + FOREVER
        return min(end, job.grace_end_time or end, self.reservations.cutoff(job) if job.reservation else end)

    def store(self, entry: AnyEntry, gone: bool = False) -> None:
        self.effects.append(SaveEntry(entry, gone))

    def review_all(self) -> None:
        """For a change that may matter to any job."""
        self.shapes.clear()
        self.queue = Queue()
        self.timeline.plans.clear()
        for policy in self.policies:
            policy.configure()
        self.unreviewed = deque(self.jobs)

    def revisit_all(self, jobs: Iterable[int]) -> None:
        """For many jobs. Others go first meanwhile, and none starts until the last has been advanced."""
        self.unreviewed.extend(jobs)
        if len(self.unreviewed) > 2 * len(self.jobs):
            self.unreviewed = deque(self.jobs)

    def revisit(self, job: int) -> None:
        self.revisits.setdefault(job, False)

    def reply(self, ticket: int, answer: AnyAnswer, last: bool = True) -> None:
        self.effects.append(Reply(ticket, answer, last))
        if last:
            self.tickets.pop(ticket, None)

    def is_admin(self, caller: Identity, level: AdminLevel = AdminLevel.OPERATOR) -> bool:
        """Root and SlurmUser have the highest AdminLevel."""
        return self.assoc_mgr.level(caller) >= level

    def require_admin(self, caller: Identity, level: AdminLevel = AdminLevel.OPERATOR) -> None:
        if not self.is_admin(caller, level):
            raise Refused(ACCESS_DENIED, f"only root, SlurmUser and {level.name.lower()}s may do that")

    def manages(self, caller: Identity, job: Job) -> bool:
        """An operator, or a coordinator of its account."""
        return self.is_admin(caller) or self.assoc_mgr.coordinates(caller, job.spec.account)

    def require_manager(self, caller: Identity, job: Job) -> None:
        if caller.uid != job.owner.uid and not self.manages(caller, job):
            self.require_owner(caller, job)

    def require_owner(self, caller: Identity, job: Job) -> None:
        """For acting as the job's user, which no AdminLevel allows."""
        if caller.uid != job.owner.uid and caller.uid not in self.admins:
            owner = "another user" if self.hides("jobs", caller) else job.owner.name
            raise Refused(ACCESS_DENIED, f"job {job.id} belongs to {owner}")

    def hides(self, data: str, caller: Identity) -> bool:
        """By PrivateData."""
        return data in self.settings.private_data and not self.is_admin(caller)

    def shows(self, caller: Identity, job: Job) -> bool:
        return caller.uid == job.owner.uid or not self.hides("jobs", caller) or self.manages(caller, job)

    def require_visible(self, caller: Identity, job: Job) -> None:
        if not self.shows(caller, job):
            raise Refused(BAD_JOB)
