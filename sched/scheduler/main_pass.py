"""The main scheduling pass: start pending jobs in the order of the queue.

Method: jobs that are alike form a JobClass, so the pass tries only the first job of each class, in order.
- A job that fits is started.
- A job that finds no room may preempt others. If that does not help, it holds the nodes that it could use against all
  later jobs in this pass. Only backfill may pass it.
- A job that waits for anything but room holds nothing. Its class is blocked until that very thing changes.
- Without backfill, a job that lacks licenses holds those against later jobs, and no nodes.
- The components of a heterogeneous job are tried together (het_job.py).
- Until the nodes have registered with a new controller, a job that finds no room holds its nodes and all licenses.

Before the pass, preemptors whose victims have left start on what was kept for them, and suspended victims resume. After
it, if some job holds nodes, a backfill pass is due.

Invariants: the pass starts no job on a node that an earlier job is waiting for. It runs only when the queue has changed
or something was freed, and it pauses after STARTS_PER_PASS starts or one time slice.
"""

import heapq
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from batchyard.sched.lifecycle import limit_enforcement, reservation_schedule
from batchyard.sched.lifecycle.advance import is_settled
from batchyard.sched.model.bitmaps import NodeBitmap
from batchyard.sched.model.job import Job
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.resources import Selection
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.policy.limits import LimitViolation
from batchyard.sched.scheduler import backfill, preempt
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.het_job import HetJob
from batchyard.sched.scheduler.job_start import (
    blocked_by_limit,
    blocked_by_missing_nodes,
    commit,
    find_violation_with,
    must_pause,
    select,
)
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import NEXT_PASS, NODES_CHANGED, Blocked, JobClass, QueueEntry
from batchyard.sched.state.reservations import RESERVATIONS_CHANGED

_MAX_SKIPPED = 100  # classes that are blocked only until the next pass, so that every pass tries them again


def wake_time(cluster: ClusterState) -> float | None:
    """When `schedule` next has something to do, if no event comes first."""
    if cluster.node_table_stale or not (cluster.queue.classes_of or cluster.preemption.suspended_victims):
        return None
    if cluster.queue.changed or cluster.node_table.freed:
        return cluster.now
    registration_wait = cluster.registration_wait
    time = backfill.wake_time(cluster) if registration_wait.over else registration_wait.deadline
    return min(time, cluster.preemption.retry_time)


def schedule(cluster: ClusterState) -> None:
    """Runs the passes that are due. The core calls this after each event."""
    if cluster.node_table_stale:
        return
    queue = cluster.queue
    node_table = cluster.node_table
    registration_wait = cluster.registration_wait
    if not registration_wait.over:
        registration_wait.update(node_table, cluster.boot_time, cluster.now)
        if registration_wait.over:
            queue.changed = True
    if cluster.preemption.retry_time <= cluster.now:
        cluster.preemption.retry_time = inf
        queue.changed = True

    if queue.changed or node_table.freed:
        if cluster.preemption.nominees and not preempt.start_ready_nominees(cluster):
            queue.changed = True
            return
        if cluster.preemption.suspended_victims:
            preempt.resume_victims(cluster)
        if not is_settled(cluster) or not (queue.classes_of or cluster.preemption.suspended_victims):
            return
        _run_main_pass(cluster)

    main_pass_is_done = not (queue.changed or node_table.freed)
    if main_pass_is_done and registration_wait.over and backfill.wake_time(cluster) <= cluster.now:
        backfill.run(cluster)


def _run_main_pass(cluster: ClusterState) -> None:
    queue = cluster.queue
    node_table = cluster.node_table
    timeline = cluster.timeline
    if node_table.usable != cluster.last_usable:
        cluster.last_usable = node_table.usable
        queue.unblock([NODES_CHANGED, RESERVATIONS_CHANGED])
    queue.unblock([NEXT_PASS])
    timeline.note_freed(node_table.freed)
    node_table.freed = 0

    began = cluster.statistics.stopwatch()
    queued = len(queue.classes_of)
    arrivals = queue.arrivals
    main_pass = _MainPass(cluster)
    main_pass.run()

    old_reasons = queue.pass_reasons
    queue.pass_reasons = main_pass.reasons
    for job_id in (*old_reasons, *main_pass.reasons):
        if job_id in queue.classes_of:
            cluster.jobs[job_id].reason = queue.reason(job_id)
    # A start may have let a job into the queue, or removed one that held nodes. Then the pass must run again.
    holder_has_left = not all(entry.is_head for entry in main_pass.held.entries)
    queue.changed = main_pass.paused or queue.arrivals != arrivals or holder_has_left
    cluster.statistics.record_main_pass(cluster.now, began, queued, main_pass.depth, main_pass.starts, main_pass.paused)

    timeline.backfill.pass_due = bool(main_pass.reasons) and cluster.settings.backfill
    if timeline.reservations and not (timeline.backfill.pass_due or queue.changed):
        timeline.drop_all_reservations()


class HeldResources:
    """What the jobs that could not start hold against the later jobs of one main pass."""

    def __init__(self, cluster: ClusterState) -> None:
        self.entries: list[QueueEntry] = []  # of the jobs that hold nodes
        self.nodes = 0
        self._license_names: set[str] = set()  # only without backfill
        self._cluster = cluster

    def hold(self, entry: QueueEntry) -> None:
        self.entries.append(entry)
        self.nodes |= entry.job_class.node_set.nodes & self._cluster.node_table.usable
        self.hold_licenses(entry.job_class)

    def hold_licenses(self, job_class: JobClass) -> None:
        if not (job_class.sched_class.needs_no_licenses or self._cluster.settings.backfill):
            self._license_names |= _license_names(job_class)

    def holds_licenses_of(self, job_class: JobClass) -> bool:
        if job_class.sched_class.needs_no_licenses:
            return False
        # Only backfill knows which licenses are reserved for the jobs that wait. And while nodes register, a job that
        # the pass has not come to may be about to take some.
        if self._cluster.settings.backfill or not self._cluster.registration_wait.over:
            return bool(self.entries)
        return not self._license_names.isdisjoint(_license_names(job_class))

    def nodes_open_to(self, job_class: JobClass) -> NodeBitmap:
        if self.holds_licenses_of(job_class):
            return 0
        return job_class.node_set.nodes & self._cluster.node_table.usable & ~self.nodes


def _license_names(job_class: JobClass) -> set[str]:
    return {each.name for each in requested_licenses(job_class.sched_class.resolved.request)}


class _Progress(Enum):
    STARTED = auto()
    NOMINATED = auto()  # it starts when its victims have left


class _HoldsNodes(NamedTuple):
    """The job waits for room, and later jobs wait behind it."""

    reason: str


_Outcome = _Progress | _HoldsNodes | Blocked


class _MainPass:
    def __init__(self, cluster: ClusterState) -> None:
        self.held = HeldResources(cluster)
        self.reasons: dict[int, str] = {}  # by job id, for the jobs that hold nodes
        self.depth = 0  # how many jobs were tried
        self.starts = 0
        self.paused = False  # it has stopped early, to give other requests a turn
        self._cluster = cluster
        self._skipped = 0  # how many classes were blocked until the next pass

    def run(self) -> None:
        """Merges the NodeSetQueues. One drops out when a job of it holds nodes, or when all its nodes are held."""
        cluster = self._cluster
        heap = [node_set.heads[0] for node_set in cluster.queue.node_sets.values() if node_set.heads]
        heapq.heapify(heap)
        while heap and not self.paused:
            entry = heapq.heappop(heap)
            node_set = entry.job_class.node_set
            usable = node_set.nodes & cluster.node_table.usable
            all_are_held = usable and not usable & ~self.held.nodes
            if all_are_held or not node_set.heads:
                continue
            if entry is node_set.heads[0]:  # or else a start has changed who is first
                outcome = self._try_job(entry)
                self._record(entry, outcome, usable)
                if isinstance(outcome, _HoldsNodes):
                    continue
            if node_set.heads:
                heapq.heappush(heap, node_set.heads[0])

    def _try_job(self, entry: QueueEntry) -> _Outcome:
        """Starts the job, or preempts for it, or says why it does neither."""
        cluster = self._cluster
        job = cluster.jobs[entry.job_id]
        job_class = entry.job_class
        if job.het_id:
            return self._try_het_job(job)
        if blocked := blocked_by_limit(cluster, job, job_class):
            return blocked

        nodes = self.held.nodes_open_to(job_class)
        window = AvailabilityWindow(
            cluster, job, job_class.sched_class, cluster.now, cluster.now + job_class.key.duration
        )
        selected = select(cluster, window, nodes)
        if isinstance(selected, Selection):
            commit(cluster, entry, selected)
            return _Progress.STARTED
        if isinstance(selected, LimitViolation):
            return self._block_on_violation(selected)

        if job.nomination:  # it awaits its victims, but the next pass may start it elsewhere
            return Blocked(PendingReason.RESOURCES, NEXT_PASS)
        if not cluster.registration_wait.over:  # what the job will really wait for is not known yet
            return _HoldsNodes(PendingReason.RESOURCES)
        if cluster.settings.preempt_type and (outcome := self._try_preemption(job, entry, window, nodes)):
            return outcome
        if blocked := blocked_by_missing_nodes(cluster, job_class) or reservation_schedule.block_on_reservation(
            cluster, job, job_class
        ):
            return blocked
        return self._wait_for_room(
            job_class, PendingReason.LICENSES if window.lacks_licenses() else PendingReason.RESOURCES
        )

    def _try_het_job(self, job: Job) -> _Outcome:
        """Starts or blocks all the components. If they wait for room, each holds its nodes in its own turn."""
        het_job = HetJob.from_queue(self._cluster, job)
        if not het_job:
            return Blocked(PendingReason.WAITING_FOR_COMPONENT, NEXT_PASS)
        selected = het_job.select(lambda entry: self.held.nodes_open_to(entry.job_class))
        if isinstance(selected, list):
            het_job.commit(selected)
            return _Progress.STARTED
        blocked = het_job.find_block() if self._cluster.registration_wait.over else None
        if not blocked and isinstance(selected, LimitViolation):
            blocked = self._block_on_violation(selected)
        if blocked:
            het_job.block(blocked)
            return blocked
        is_behind = any(entry.job_class.node_set.nodes & self.held.nodes for entry in het_job.entries)
        for job_id in het_job.ids:
            self.reasons.setdefault(job_id, PendingReason.PRIORITY if is_behind else PendingReason.RESOURCES)
        return _HoldsNodes(PendingReason.RESOURCES)

    def _try_preemption(
        self, job: Job, entry: QueueEntry, window: AvailabilityWindow, nodes: NodeBitmap
    ) -> _Outcome | None:
        cluster = self._cluster
        choice = preempt.choose_victims(cluster, job, entry.job_class, nodes)
        if not choice:
            return None
        if violation := find_violation_with(cluster, window, choice.selection):
            return self._block_on_violation(violation)
        if choice.starts_at_once:
            preempt.start_preemptor(cluster, entry, choice)
            return _Progress.STARTED
        if preempt.may_nominate(cluster, choice):
            preempt.nominate(cluster, entry, choice)
            return _Progress.NOMINATED
        return None

    def _block_on_violation(self, violation: LimitViolation) -> Blocked:
        """The job breaks a limit with the resources that this pass chose. With those of the next pass it may not."""
        cluster = self._cluster
        until_the_limit_changes = limit_enforcement.register_wait(cluster, *violation)
        if self._skipped < _MAX_SKIPPED:
            return limit_enforcement.register_wait(cluster, violation.reason, NEXT_PASS)
        return until_the_limit_changes

    def _wait_for_room(self, job_class: JobClass, reason: PendingReason) -> _HoldsNodes | Blocked:
        """Without backfill, a job that waits for licenses holds those and no nodes."""
        cluster = self._cluster
        if cluster.settings.backfill or self._skipped >= _MAX_SKIPPED:
            return _HoldsNodes(reason)
        if reason is PendingReason.LICENSES or self.held.holds_licenses_of(job_class):
            self.held.hold_licenses(job_class)
            return Blocked(PendingReason.LICENSES, NEXT_PASS)
        return _HoldsNodes(reason)

    def _record(self, entry: QueueEntry, outcome: _Outcome, usable: NodeBitmap) -> None:
        cluster = self._cluster
        self.depth += 1
        if isinstance(outcome, _HoldsNodes):
            is_behind = usable & self.held.nodes and outcome.reason == PendingReason.RESOURCES
            self.reasons.setdefault(entry.job_id, PendingReason.PRIORITY if is_behind else outcome.reason)
            self.held.hold(entry)
            return
        if isinstance(outcome, Blocked):
            cluster.queue.block(entry.job_class, outcome)
            cluster.jobs[entry.job_id].reason = cluster.queue.reason(entry.job_id)
            if outcome.wake_on == NEXT_PASS:  # no pause here, since the next pass would get no further
                self._skipped += 1
                return
        elif outcome is _Progress.STARTED:
            self.starts += 1
        self.paused = must_pause(cluster, self.starts)
