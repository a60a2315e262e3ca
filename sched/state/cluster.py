"""ClusterState: everything that the core knows.

Code that changes a job's record then calls `job_changed`. What follows from the change, such as queueing the job or
launching its script, is worked out afterwards by `lifecycle.advance`, from the record alone. A restart is therefore
no more than advancing every stored job.

`job_changed` does three things, which can also be asked for separately:

    reindex      Bring the indexes up to date with the record, now.
    mark_dirty   Save the record at the end of the current event.
    recheck      Advance the job, because something that it depends on has changed.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from math import inf

from msgspec.msgpack import encode

from batchyard.conf.records import Config, Settings
from batchyard.sched.model.events import LogEvent, StoredState
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import NodeStatus
from batchyard.sched.model.resolved_request import AllocationRules
from batchyard.sched.model.resources import ResourceRequest, Resources
from batchyard.sched.state.allocation import JobAllocation
from batchyard.sched.state.associations import AssocManager
from batchyard.sched.state.authorizer import Authorizer
from batchyard.sched.state.autoscaler import AutoscalerState
from batchyard.sched.state.changed_jobs import ChangedJobs
from batchyard.sched.state.dependencies import DependencyIndex
from batchyard.sched.state.effects import Effects
from batchyard.sched.state.job_array import JobArray
from batchyard.sched.state.licenses import LicensePool
from batchyard.sched.state.limits import LimitState
from batchyard.sched.state.node_table import NodeTable
from batchyard.sched.state.pending_queue import PendingQueue
from batchyard.sched.state.preemption import PreemptionState
from batchyard.sched.state.priority import PriorityState
from batchyard.sched.state.registration_wait import RegistrationWait
from batchyard.sched.state.reservations import ReservationManager
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.slicing import Backlog, TimeSlice
from batchyard.sched.state.statistics import StatisticsCollector
from batchyard.sched.state.subsystem import Subsystem
from batchyard.sched.state.timeline import FOREVER, LICENSES, Timeline
from batchyard.sched.state.timers import TimerHeap
from batchyard.sched.state.usage import UsageTracker
from batchyard.sched.state.waiters import Waiters

# An estimate of the time that the store takes to save a job, which is charged to the current time slice.
_STORE_SECONDS_PER_BYTE = 1e-8
_BYTES_PER_NODE = 100
_BYTES_PER_PENDING_TASK = 12


class ClusterState:
    def __init__(self, config: Config, superusers: frozenset[int], stored: StoredState, now: float) -> None:
        # The event that is being handled.
        self.now = now
        self.effects = Effects()
        self.time_slice = TimeSlice()

        # The controller, its configuration and its accounts.
        self.boot_time = now
        self.assoc_mgr = AssocManager(stored.entries, config.settings.cluster_name, superusers, self.effects)
        self.auth = Authorizer(superusers, config.settings, self.assoc_mgr)
        self.licenses = LicensePool()
        self.statistics = StatisticsCollector(now)
        self.configure(config)

        # Nodes.
        self.node_table = NodeTable(config, stored.nodes)
        self.node_table_stale = False  # nodes or devices have changed, so the next Tick rebuilds the table
        self.new_nodes: dict[str, NodeStatus] = {}  # the dynamic nodes that this rebuild will add
        resume_times = [status.resume_time for status in stored.nodes.values() if status.resume_time]
        self.next_resume_time = min(resume_times, default=inf)  # the earliest ResumeAfter of any node
        self.power_save_stale = False  # an RPC has changed what power saving must do, so it must look at every node
        self.autoscaler = AutoscalerState(stored)

        # Policy.
        self.reservations = ReservationManager(stored.entries, self.node_table)
        self.usage = UsageTracker(stored.entries)
        self.priorities = PriorityState()
        self.limits = LimitState()

        # Jobs, and their indexes.
        self.jobs: dict[int, Job] = {}  # by job id; a finished job stays for MinJobAge
        self.last_job_id = max(stored.last_job_id, config.settings.first_job_id - 1)
        self.job_of_token: dict[bytes, int] = {}  # so that a retried submission makes no second job
        self.arrays: dict[int, JobArray] = defaultdict(JobArray)  # by the array's job id
        self.allocations: dict[int, JobAllocation] = {}  # by job id, for the jobs that hold nodes
        self.jobs_by_name: dict[tuple[int, str], dict[int, None]] = defaultdict(dict)  # unfinished, by uid and name
        self.unfinished_count = 0  # the number of jobs in `jobs_by_name`
        self.dependencies = DependencyIndex()  # what the pending jobs wait for
        self.selector_fallback_jobs: set[int] = set()  # pending jobs whose selector depends on the nodes in service

        # Scheduling.
        self.queue = PendingQueue()
        self.timeline = Timeline()
        self.preemption = PreemptionState()
        self.registration_wait = RegistrationWait()
        self.sched_classes: dict[tuple[str, ResourceRequest], SchedClass] = {}  # a cache, by partition and request
        self.last_usable = 0  # the nodes that were usable at the last scheduling pass

        # Work that is still to be done.
        self.changed = ChangedJobs()
        self.timers = TimerHeap()  # when each job must next be advanced
        self.backlog = Backlog()  # long RPCs, and the autoscaler's decision
        self.waiters = Waiters(self.effects)

        # The subsystems' hooks.
        self.subsystems: list[Subsystem] = []
        self._job_observers: list[Callable[[Job], None]] = []  # the `on_job_changed` of those that override it

    def configure(self, config: Config) -> None:
        """Take over a configuration. The caller rebuilds the node table."""
        self.config = config
        self.settings = config.settings
        self.auth.settings = config.settings
        self.licenses.total = Resources(counters={item.name: item.count for item in config.settings.licenses})
        self.rules = _allocation_rules(config.settings)

    def register(self, subsystem: Subsystem) -> None:
        self.subsystems.append(subsystem)
        if type(subsystem).on_job_changed is not Subsystem.on_job_changed:
            self._job_observers.append(subsystem.on_job_changed)

    def new_job_id(self) -> int:
        self.last_job_id += 1
        return self.last_job_id

    def add_job(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.token:
            self.job_of_token[job.token] = job.id
        if job.array_id:
            array = self.arrays[job.array_id]
            array.records.add(job.id)
            if job.task_id is None:
                array.meta_records.add(job.id)
            else:
                array.meta_records.discard(job.id)
                array.record_of_task[job.task_id] = job.id
            if job.failed:
                array.failures[job.exit] += 1
        self.reindex(job)

    def components_of(self, job: Job) -> list[Job]:
        """The components of the job's heterogeneous job that are in memory, the leader first; or else the job alone."""
        if not job.het_id:
            return [job]
        return [self.jobs[job_id] for job_id in job.het_ids if job_id in self.jobs]

    def job_changed(self, job: Job, log_line: str = "") -> None:
        """The job's record has changed: index it, save it and advance it. A `log_line` goes to its history."""
        self.reindex(job)
        self.mark_dirty(job)
        self.changed.to_advance[job.id] = True
        if log_line:
            self.effects.append(LogEvent(log_line, job.id, self.now))

    def reindex(self, job: Job) -> None:
        """Index the job under its current state. Other jobs' dependencies read the indexes, so they must never lag."""
        finished = job.finished
        if (self.licenses.holders or job.licenses) and self.licenses.update(job):
            self.queue.unblock([LICENSES])
        for observer in self._job_observers:
            observer(job)
        if self.selector_fallback_jobs:
            self.selector_fallback_jobs.discard(job.id)
        if finished:
            self.unindex_name(job)
        else:
            same_name = self.jobs_by_name[job.owner.uid, job.spec.name]
            if job.id not in same_name:
                same_name[job.id] = None
                self.unfinished_count += 1
        if job.array_id:
            array = self.arrays[job.array_id]
            array.pending.discard(job.id)
            array.running.discard(job.id)
            if finished:
                array.never_satisfied.discard(job.id)
                return
            if job.holds_nodes:
                array.running.add(job.id)
            else:
                array.pending.add(job.id)

    def unindex_name(self, job: Job) -> None:
        """Remove the job from `jobs_by_name`, because it has finished or is about to be updated."""
        key = job.owner.uid, job.spec.name
        if job.id in self.jobs_by_name.get(key, ()):
            del self.jobs_by_name[key][job.id]
            self.unfinished_count -= 1
            if not self.jobs_by_name[key]:
                del self.jobs_by_name[key]

    def mark_dirty(self, job: Job) -> None:
        """Have the job's record saved at the end of the current event."""
        is_spec_stored = bool(job.array_id) and self.arrays[job.array_id].share_spec(job)
        if self.time_slice.clock:
            self._charge_for_storing(job, is_spec_stored)
        self.changed.dirty[job.id, job.run] = job
        # Most jobs complete at once. `advance` puts those that linger in COMPLETING on the timeline.
        if job.start_time and not job.completing:
            self.update_timeline(job)

    def _charge_for_storing(self, job: Job, is_spec_stored: bool) -> None:
        is_newly_dirty = (job.id, job.run) not in self.changed.dirty
        size = 0
        if is_newly_dirty:
            size += _BYTES_PER_NODE * len(job.placement) + _BYTES_PER_PENDING_TASK * len(job.pending_tasks)
        if not is_spec_stored and (is_newly_dirty or job.array_id):
            size += len(encode(job.spec))
        self.time_slice.charge(_STORE_SECONDS_PER_BYTE * size)

    def recheck(self, job_id: int) -> None:
        """Have the job advanced, although its own record has not changed."""
        self.changed.to_advance.setdefault(job_id, False)

    def recheck_all(self, job_ids: Iterable[int]) -> None:
        """Recheck many jobs. Changed jobs go first meanwhile, and no job starts until the last has been advanced."""
        self.changed.to_review.extend(job_ids)
        if len(self.changed.to_review) > 2 * len(self.jobs):
            self.changed.to_review = deque(self.jobs)

    def review_all(self) -> None:
        """Empty the queue and recheck every job, after a change that may matter to any of them."""
        self.sched_classes.clear()
        self.queue = PendingQueue()
        self.timeline.reservations.clear()
        for subsystem in self.subsystems:
            subsystem.on_reconfigure()
        self.changed.to_review = deque(self.jobs)

    def update_timeline(self, job: Job) -> None:
        """Record on the timeline when the job will give back its nodes and licenses."""
        end = self.latest_end(job)
        if end != self.timeline.end_of.get(job.id, 0):
            self.timeline.set_end(job.id, end, self.names_held_by(job))

    def names_held_by(self, job: Job) -> list[str]:
        """As the timeline has them: the job's nodes, those that it blocks with --exclusive=topo, and LICENSES."""
        names = [*job.nodes, LICENSES] if job.licenses else job.nodes
        if blocked := self.node_table.blocked_by_job.get(job.id):
            return [*names, *(node.name for node in self.node_table.nodes_of(blocked))]
        return names

    def latest_end(self, job: Job) -> float:
        """When the job is sure to give its nodes back; 0 if it holds none."""
        if not job.active:
            return job.end_time if job.completing else 0
        if job.time_limit and job.state is not JobState.SUSPENDED:
            end = job.time_limit_end + self.over_time_limit(job.partition)
        else:
            end = job.start_time + FOREVER
        if job.grace_end_time:
            end = min(end, job.grace_end_time)
        if job.reservation:
            end = min(end, self.reservations.job_end_time(job, self.settings))
        return end

    def over_time_limit(self, partition: str) -> float:
        """How long past its time limit a job of the partition is assumed to run. It is always finite."""
        return min(self.node_table.over_time_limit(partition), FOREVER)


def _allocation_rules(settings: Settings) -> AllocationRules:
    """What SelectType and SelectTypeParameters mean to the allocator."""
    flags = settings.select_parameters
    is_linear = settings.select_type.endswith("linear")
    return AllocationRules(
        by_core=not any(flag.startswith("cr_cpu") for flag in flags),
        count_memory=any(flag.endswith("memory") for flag in flags),
        whole_cpus=is_linear,
        whole_node=is_linear,
        max_tasks_per_node=settings.max_tasks_per_node,
        enforce_binding="enforce_binding_gres" in flags,
        one_task_per_gpu="one_task_per_sharing_gres" in flags,
        spanning_shards="multiple_sharing_gres_pj" in flags,
        least_loaded_shards="ll_shared_gres" in flags,
    )
