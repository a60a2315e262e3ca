"""The main scheduling pass: start queued jobs in order.

Jobs that are alike form a job_class, so the pass tries only the first job of each job_class. A job that finds no room may preempt
others. If that does not help, it holds the nodes that it could use against all later jobs, and only backfill may pass
it. A job that waits for anything but room holds nothing: its job_class is parked until that very thing changes.
Without backfill, a job that lacks licences holds those against later jobs, and no nodes.

Preemptors whose victims have left start before the pass, on what was kept for them.
"""

import heapq
from enum import Enum, auto
from typing import NamedTuple

from batchyard.sched.lifecycle import limit_enforcement, reservation_schedule
from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Selection
from batchyard.sched.model.tres import requested_licenses
from batchyard.sched.scheduler import backfill, preempt, victims
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.job_start import limit_reached, missing_nodes, must_pause, start
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import NEXT_PASS, NODES_CHANGED, Blocked, JobClass, SortKey
from batchyard.sched.state.reservations import RESERVATIONS_CHANGED

_AWAITS_VICTIMS = Blocked("Resources", NEXT_PASS)  # in which it may also start elsewhere
_MAX_SKIPPED = 100  # lanes that every pass tries again although they hold no nodes


class _Progress(Enum):
    STARTED = auto()
    NOMINATED = auto()


class _NoRoom(NamedTuple):
    reason: str


_Outcome = _Progress | _NoRoom | Blocked


def wake_time(cluster: ClusterState) -> float | None:
    if cluster.node_table_stale or not (cluster.queue.classes_of or cluster.preemption.suspended_victims):
        return None
    if cluster.queue.changed or cluster.node_table.freed:
        return cluster.now
    recovery = cluster.timeline.recovery
    return backfill.wake_time(cluster) if recovery.over else recovery.deadline


def schedule(cluster: ClusterState) -> None:
    queue, node_table, timeline = cluster.queue, cluster.node_table, cluster.timeline
    if cluster.node_table_stale:
        return
    if not timeline.recovery.over:
        timeline.recovery.follow(node_table, cluster.boot_time, cluster.now)
        queue.changed |= timeline.recovery.over
    if queue.changed or node_table.freed:
        if cluster.preemption.nominees and not preempt.follow_up(cluster):
            queue.changed = True
            return
        if cluster.preemption.suspended_victims:
            cluster.preemption.resume()
            settle(cluster)
        if not is_settled(cluster) or not (queue.classes_of or cluster.preemption.suspended_victims):
            return
        if node_table.usable != cluster.last_usable:
            cluster.last_usable = node_table.usable
            queue.unblock([NODES_CHANGED, RESERVATIONS_CHANGED])
        queue.unblock([NEXT_PASS])
        timeline.note_freed(node_table.freed)
        node_table.freed = 0
        _in_order(cluster)
        timeline.pass_due = bool(queue.pass_reasons) and cluster.settings.backfill
        if timeline.reservations and not (timeline.pass_due or queue.changed):
            timeline.drop_all()
    settled = timeline.recovery.over and not (queue.changed or node_table.freed)
    if settled and (time := backfill.wake_time(cluster)) and time <= cluster.now:
        backfill.run(cluster)


def _in_order(cluster: ClusterState) -> None:
    queue = cluster.queue
    began = cluster.statistics.stopwatch()
    queued = len(queue.classes_of)
    arrivals = queue.arrivals
    this = _Pass(cluster)
    this.run()
    stale, queue.pass_reasons = queue.pass_reasons, this.blocked
    for job_id in (*stale, *this.blocked):
        if job_id in queue.classes_of:
            cluster.jobs[job_id].reason = queue.reason(job_id)
    # A start may have let a job into the queue, or taken one out of its turn that held nodes.
    queue.changed = (
        this.paused or queue.arrivals != arrivals or any(job_class.head != rank for rank, job_class in this.holders)
    )
    cluster.statistics.record_main_pass(cluster.now, began, queued, this.depth, this.starts, this.paused)


class _Pass:
    def __init__(self, cluster: ClusterState) -> None:
        self.depth = self.starts = 0
        self.paused = False  # it has stopped early, to give other requests a turn
        self.blocked: dict[int, str] = {}  # the reason of each job that holds nodes
        self.holders: list[tuple[SortKey, JobClass]] = []  # their places
        self._cluster = cluster
        self._held_nodes = 0
        self._held_licenses: set[str] = set()
        self._skipped = 0

    def run(self) -> None:
        cluster = self._cluster
        turns = [(each.heads[0], each) for each in cluster.queue.node_sets.values() if each.heads]
        heapq.heapify(turns)
        while turns and not self.paused:
            turn, node_set = heapq.heappop(turns)
            usable = node_set.nodes & cluster.node_table.usable
            if (usable and not usable & ~self._held_nodes) or not node_set.heads:
                continue
            rank, _, job_class = turn
            # A start may have changed who is first.
            if turn is node_set.heads[0] and not self._visit(rank, job_class, usable):
                continue
            if node_set.heads:
                heapq.heappush(turns, (node_set.heads[0], node_set))

    def _visit(self, rank: SortKey, job_class: JobClass, usable: int) -> bool:
        """Says whether the pass may go on to the next job of the node_set."""
        cluster, job_id = self._cluster, rank.job_id
        self.depth += 1
        nodes = usable & ~self._held_nodes
        outcome = (
            self._try(rank, job_class, nodes)
            if job_class.sched_class.needs_no_licenses
            else self._try_with_licenses(rank, job_class, nodes)
        )
        if isinstance(outcome, _NoRoom):
            is_behind = usable & self._held_nodes and outcome.reason == "Resources"
            self.blocked.setdefault(job_id, "Priority" if is_behind else outcome.reason)
            self.holders.append((rank, job_class))
            self._held_nodes |= usable
            return False
        if isinstance(outcome, Blocked):
            cluster.queue.block(job_class, outcome)
            cluster.jobs[job_id].reason = cluster.queue.reason(job_id)
            if outcome.wake_on == NEXT_PASS:  # after a pause here, the next pass would get no further
                self._skipped += 1
                return True
        elif outcome is _Progress.STARTED:
            self.starts += 1
        self.paused = must_pause(cluster, self.starts)
        return True

    def _try_with_licenses(self, rank: SortKey, job_class: JobClass, nodes: int) -> _Outcome:
        if self._cluster.settings.backfill:  # only that knows which licences are planned for the jobs that wait
            return self._try(rank, job_class, 0 if self.blocked else nodes)
        wanted = {each.name for each in requested_licenses(job_class.sched_class.resolved.request)}
        is_behind = not wanted.isdisjoint(self._held_licenses)
        outcome = self._try(rank, job_class, 0 if is_behind else nodes)
        if isinstance(outcome, _NoRoom):
            self._held_licenses |= wanted
            if (is_behind or outcome.reason == "Licenses") and self._skipped < _MAX_SKIPPED:
                return Blocked("Licenses", NEXT_PASS)
        return outcome

    def _try(self, rank: SortKey, job_class: JobClass, nodes: int) -> _Outcome:
        """Starts the job_class's first job on some of these nodes, or preempts for it, or says why it does neither."""
        cluster = self._cluster
        job, sched_class = cluster.jobs[rank.job_id], job_class.sched_class
        if wait := limit_reached(cluster, job, job_class):
            return wait
        outlook = AvailabilityWindow(cluster, job, sched_class, cluster.now, cluster.now + job_class.key.duration)
        if grant := outlook.grant(nodes):
            if wait := self._limit_with(job, outlook, grant):
                return wait
            start(cluster, job, rank, job_class, grant)
            return _Progress.STARTED
        if job.nomination:
            return _AWAITS_VICTIMS
        if not cluster.timeline.recovery.over:
            return _NoRoom("Resources")
        if cluster.settings.preempt_type and (choice := victims.choose(cluster, job, job_class, nodes)):
            if wait := self._limit_with(job, outlook, choice.grant):
                return wait
            if choice.at_once:
                preempt.start_preemptor(cluster, job, rank, job_class, choice)
                return _Progress.STARTED
            if preempt.may_nominate(cluster, choice):
                preempt.nominate(cluster, job, job_class, choice)
                return _Progress.NOMINATED
        if wait := missing_nodes(cluster, job_class) or reservation_schedule.block_on_reservation(
            cluster, job, job_class
        ):
            return wait
        return _NoRoom("Licenses" if outlook.licenses() is None else "Resources")

    def _limit_with(self, job: Job, outlook: AvailabilityWindow, grant: Selection) -> Blocked | None:
        """A limit that the job breaks with this placement. With the next pass's it may not."""
        wait = limit_enforcement.block_on_limit(self._cluster, job, outlook.sched_class, grant, outlook.plans)
        if wait and self._skipped < _MAX_SKIPPED:
            return limit_enforcement.register_wait(self._cluster, wait.reason, NEXT_PASS)
        return wait
