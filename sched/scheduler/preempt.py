"""Carries preemption out, and keeps what the victims give up for the preemptor until it starts.

Victims that are suspended stop in the event in which the preemptor starts. Victims that are cancelled or requeued take
time to leave. Meanwhile the preemptor has a nomination: the very resources that it will get. Any victims that are to be
suspended run on until those others have left.

One victim may make room for several jobs. Those that need no victims of their own are nominated too, so that the jobs
behind them can preempt at the same time. Their nominations end when the room is free, and they start in their turn.

Invariants:
- A nomination is in the job's record, so it outlives a restart. The timeline has it as a BackfillReservation.
- Every AvailabilityWindow counts it as taken. So no other job starts or resumes in its way, whatever that job's
  priority. Limits count the nominee as running.
- It is withdrawn only if the job leaves the queue, or could no longer start on the nominated nodes.
"""

import signal
from math import inf

from msgspec.structs import replace

from batchyard.sched.lifecycle import arrays, job_transitions, limit_enforcement, step_transitions
from batchyard.sched.lifecycle.advance import is_settled, settle
from batchyard.sched.lifecycle.notifications import WARNING_SIGNAL
from batchyard.sched.model.bitmaps import NodeBitmap
from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.job import Job, JobState, Nomination
from batchyard.sched.model.resources import Selection
from batchyard.sched.policy import preemption
from batchyard.sched.policy.preemption import PreemptMode
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.scheduler.earliest_start import new_reservation
from batchyard.sched.scheduler.job_start import commit
from batchyard.sched.scheduler.victims import VictimChoice, VictimSearch
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import JobClass, QueueEntry
from batchyard.sched.state.subsystem import Subsystem
from batchyard.sched.state.timeline import FIRST_IN_QUEUE, LICENSES, BackfillReservation

_MAX_NOMINEES = 100  # every try at a start looks at them all


# Preempting.


def choose_victims(cluster: ClusterState, job: Job, job_class: JobClass, nodes: NodeBitmap) -> VictimChoice | None:
    """For a job that does not fit on these nodes as things are. No job is changed."""
    if not nodes or not preemption.preemptable_classes(cluster, job, job_class.sched_class):
        return None
    if _fits_in_another_class(cluster, job, job_class):
        return None
    return _run_search(cluster, VictimSearch(cluster, job, job_class, nodes, may_evict=True))


def _run_search(cluster: ClusterState, search: VictimSearch) -> VictimChoice | None:
    """Also has the main pass run again when a job that was exempt can be preempted."""
    choice = search.choose()
    cluster.preemption.retry_time = min(cluster.preemption.retry_time, search.first_exemption_end)
    return choice


def _fits_in_another_class(cluster: ClusterState, job: Job, job_class: JobClass) -> bool:
    """Whether the job could start without preemption in another of its partitions or reservations."""
    for other in cluster.queue.classes_of[job.id]:
        if other is job_class or other.blocked or limit_enforcement.block_on_limit(cluster, job, other.sched_class):
            continue
        nodes = other.sched_class.nodes
        if not cluster.settings.backfill:  # then the job itself holds these against its later entries
            nodes &= ~job_class.sched_class.nodes
        window = AvailabilityWindow(cluster, job, other.sched_class, cluster.now, cluster.now + other.key.duration)
        if window.choose(nodes):
            return True
    return False


def start_preemptor(cluster: ClusterState, entry: QueueEntry, choice: VictimChoice) -> None:
    """For a choice that `starts_at_once`, and so has only victims to suspend."""
    for victim_id in choice.victims:
        for victim in cluster.components_of(cluster.jobs[victim_id]):
            if victim.state is JobState.RUNNING:
                victim.suspended_by = entry.job_id
                victim.preempt_time = cluster.now
                job_transitions.suspend(cluster, victim)
    commit(cluster, entry, choice.selection)


def may_nominate(cluster: ClusterState, choice: VictimChoice) -> bool:
    """A nomination without victims changes nothing else, so one that has failed must not be made again at once."""
    state = cluster.preemption
    if len(state.nominees) >= _MAX_NOMINEES:
        return False
    if choice.evicts:
        return True
    return bool(state.nominees) and state.last_failed_nomination != cluster.timeline.changes


def nominate(cluster: ClusterState, entry: QueueEntry, choice: VictimChoice) -> None:
    """Gives notice to the victims that must leave, and keeps the chosen resources for the job."""
    job = cluster.jobs[entry.job_id]
    if job.pending_tasks:  # the next task may then choose its own victims
        job = arrays.split_task(cluster, job, job.pending_tasks[0][0])
    for victim_id, mode in choice.victims.items():
        for victim in cluster.components_of(cluster.jobs[victim_id]):
            if mode is not PreemptMode.SUSPEND and victim.active and not victim.grace_end_time:
                _give_notice(cluster, victim, mode, job)
    sched_class = entry.job_class.sched_class
    placement, licenses = choice.selection
    job.nomination = Nomination(
        sched_class.partition, sched_class.advance_reservation, placement, licenses, choice.evicts
    )
    cluster.job_changed(job)
    _put_on_timeline(cluster, job, entry)
    settle(cluster)


def _give_notice(cluster: ClusterState, victim: Job, mode: PreemptMode, preemptor: Job) -> None:
    """Starts the victim's grace time, and warns it with signals."""
    grace_time = preemption.grace_time(cluster, victim)
    victim.preempt_time = cluster.now
    victim.grace_end_time = cluster.now + grace_time
    victim.preempt_mode = mode.value
    cluster.job_changed(victim, f"is preempted by job {preemptor.id}")
    warning = victim.spec.warning
    if (
        warning
        and "send_user_signal" in cluster.settings.preempt_parameters
        and WARNING_SIGNAL not in victim.warnings_sent
    ):
        victim.warnings_sent += (WARNING_SIGNAL,)
        scope = SignalScope.BATCH if warning.batch_only else SignalScope.STEPS
        step_transitions.signal_job(cluster, victim, warning.signal, scope)
    elif grace_time and victim.state is JobState.RUNNING:
        for number in (signal.SIGCONT, signal.SIGTERM):
            step_transitions.signal_job(cluster, victim, number, SignalScope.STEPS)
    if not grace_time:
        job_transitions.preempt(cluster, victim)


def resume_victims(cluster: ClusterState) -> None:
    """Resumes each suspended victim whose CPUs are its own again, the longest suspended first."""
    victims = [cluster.jobs[job_id] for job_id in cluster.preemption.suspended_victims]
    for victim in sorted(victims, key=preemption.suspension_order):
        suspended = [each for each in cluster.components_of(victim) if each.state is JobState.SUSPENDED]
        if all(preemption.may_resume(cluster, each) for each in suspended):
            for each in suspended:
                job_transitions.resume(cluster, each)
    settle(cluster)


# Following nominations up.


def start_ready_nominees(cluster: ClusterState) -> bool:
    """Starts each nominee whose victims have left. Returns whether it has come to them all."""
    nominations = cluster.timeline.nominations
    for job_id in sorted(cluster.preemption.nominees):
        _restore_nomination(cluster, cluster.jobs[job_id])
        if not is_settled(cluster):
            return False
    for job_id in sorted(nominations):
        reservation = nominations.get(job_id)
        if not reservation:  # the start of another nominee has ended it
            continue
        awaited = reservation.nodes | reservation.blocked
        may_have_gained = awaited & cluster.node_table.freed or LICENSES in reservation.by_node
        if may_have_gained or job_id in cluster.preemption.unconfirmed:
            _review_nomination(cluster, cluster.jobs[job_id], reservation)
            has_progressed = job_id not in nominations
            if not is_settled(cluster) or (cluster.time_slice.spent and has_progressed):
                return False
    return True


def _restore_nomination(cluster: ClusterState, job: Job) -> None:
    """Brings the timeline into line with the job's record, as after a restart or an update."""
    job_class = _nominated_class(cluster, job)
    reservation = cluster.timeline.nominations.get(job.id)
    if not job_class or not (reservation or _nominated_hardware_exists(cluster, job)):
        _withdraw_nomination(cluster, job)
    elif not reservation or reservation.job_class is not job_class:
        _put_on_timeline(cluster, job, QueueEntry(job_class.members[job.id], job_class))
        cluster.preemption.unconfirmed.add(job.id)


def _nominated_class(cluster: ClusterState, job: Job) -> JobClass | None:
    """The job's class in the partition and reservation of its nomination, if it is still queued there."""
    if not job.nomination:
        return None
    for job_class in cluster.queue.classes_of.get(job.id, ()):
        sched_class = job_class.sched_class
        if (
            sched_class.partition == job.nomination.partition
            and sched_class.advance_reservation == job.nomination.reservation
        ):
            return job_class
    return None


def _nominated_hardware_exists(cluster: ClusterState, job: Job) -> bool:
    """Whether the conf still has the nominated nodes and devices."""
    assert job.nomination
    for allocation in job.nomination.placement:
        node = cluster.node_table.nodes.get(allocation.node)
        if not node or any(each.device >= len(node.conf.hardware.devices) for each in allocation.resources.fractions):
            return False
    return True


def _review_nomination(cluster: ClusterState, job: Job, reservation: BackfillReservation) -> None:
    """Starts the nominee if its victims have left. Otherwise its nomination is kept, moved or withdrawn."""
    assert job.nomination
    state = cluster.preemption
    job_class = reservation.job_class
    usable = reservation.nodes & cluster.node_table.usable
    awaits_nodes = usable != reservation.nodes and not cluster.registration_wait.over
    has_changed_class = job.id not in job_class.members  # by the start of another nominee
    if awaits_nodes or has_changed_class:
        state.unconfirmed.add(job.id)
        return
    state.unconfirmed.discard(job.id)

    # The job has given notice to its victims, and may now only suspend others.
    search = VictimSearch(cluster, job, job_class, usable, may_evict=False)
    choice = search.start_at_once({}) or _run_search(cluster, search)
    nominations = list(cluster.timeline.nominations.values())
    if not choice or limit_enforcement.block_on_limit(
        cluster, job, job_class.sched_class, choice.selection, nominations
    ):
        state.last_failed_nomination = cluster.timeline.changes
        _withdraw_nomination(cluster, job)
    elif choice.starts_at_once and not job.nomination.has_victims:  # nothing was given up for it, so it takes its turn
        if choice.victims:  # the pass may choose others, and must then not nominate it again
            state.last_failed_nomination = cluster.timeline.changes
        _withdraw_nomination(cluster, job)
    elif choice.starts_at_once:
        start_preemptor(cluster, QueueEntry(job_class.members[job.id], job_class), choice)
        cluster.statistics.period(cluster.now).started += 1
    else:
        nomination = replace(job.nomination, placement=choice.selection.placement, licenses=choice.selection.licenses)
        if nomination != job.nomination:
            job.nomination = nomination
            cluster.mark_dirty(job)
        _put_on_timeline(cluster, job, QueueEntry(reservation.sort_key, job_class))


def _put_on_timeline(cluster: ClusterState, job: Job, entry: QueueEntry) -> None:
    """The nominee is expected to start when the last job that is leaving its resources has left."""
    assert job.nomination
    selection = Selection(job.nomination.placement, job.nomination.licenses)
    nodes = cluster.node_table.nodes
    holders = [job_id for allocation in selection.placement for job_id in nodes[allocation.node].resources.holders]
    if selection.licenses:
        holders += cluster.licenses.holders
    ends = (cluster.timeline.end_of[job_id] for job_id in holders if job_id in cluster.preemption.leaving)
    start = max(ends, default=cluster.now)
    reservation = new_reservation(cluster, job, entry, selection, start, start + entry.job_class.key.duration)
    cluster.node_table.freed |= cluster.timeline.nominate(reservation)


def _withdraw_nomination(cluster: ClusterState, job: Job) -> None:
    job.nomination = None
    cluster.job_changed(job)
    settle(cluster)


class PreemptionTracker(Subsystem):
    """Keeps the PreemptionState in line with the jobs' records, and ends each victim when its grace time is over."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._state = cluster.preemption
        self._suspended: set[int] = set()  # by anyone, and not only by preemption

    def on_reconfigure(self) -> None:
        cluster = self._cluster
        self._state.qos_levels = preemption.qos_levels(cluster)
        self._state.running = {}
        cluster.timeline.nominations.clear()  # the next pass restores them from the records
        for job_id in cluster.allocations:
            self.on_job_changed(cluster.jobs[job_id])

    def on_job_changed(self, job: Job) -> None:
        if job.nomination or job.id in self._state.nominees:
            self._track_nominee(job)
        if job.suspend_time or job.id in self._suspended:
            self._replan_after_suspension(job)
        if job.start_time and (self._cluster.settings.preempt_type or job.preempt_time):
            self._track_running_job(job)
            self._track_victim(job)

    def tick(self) -> None:
        cluster = self._cluster
        for victim in [cluster.jobs[job_id] for job_id in self._state.leaving]:
            if victim.active and victim.grace_end_time <= cluster.now:
                job_transitions.preempt(cluster, victim)
            self.on_job_changed(victim)
        self.wake_time = min(self._state.leaving.values(), default=inf)

    def _track_nominee(self, job: Job) -> None:
        cluster = self._cluster
        if job.nomination and job.state is JobState.PENDING:
            self._state.nominees.add(job.id)
            return
        job.nomination = None
        self._state.nominees.discard(job.id)
        self._state.unconfirmed.discard(job.id)
        if reservation := cluster.timeline.nominations.pop(job.id, None):
            cluster.node_table.freed |= reservation.nodes | reservation.blocked
            cluster.timeline.drop_reservations_behind(FIRST_IN_QUEUE, reservation.names, 0, inf)
            if not job.active and (cluster.limits.active or job.spec.array_throttle):  # it has counted as running
                cluster.queue.unblock()

    def _replan_after_suspension(self, job: Job) -> None:
        """Backfill takes no account of a suspended job's CPUs, which may be kept for it until it resumes or ends."""
        cluster = self._cluster
        if job.state is JobState.SUSPENDED:
            self._suspended.add(job.id)
        elif job.id in self._suspended:
            self._suspended.remove(job.id)
            cluster.timeline.drop_reservations_behind(FIRST_IN_QUEUE, job.nodes, 0, inf)
            cluster.node_table.freed |= cluster.node_table.bitmap_of(job.nodes)

    def _track_running_job(self, job: Job) -> None:
        cluster = self._cluster
        priorities = self._state.running.setdefault(preemption.preemption_class(cluster, job), {})
        if job.active:
            if job.priority < priorities.get(job.id, 0):  # it may have become preemptable
                cluster.queue.changed = True
            priorities[job.id] = job.priority
        elif job.id in priorities:
            del priorities[job.id]
            cluster.queue.changed = True  # a preemptor need no longer preempt it, and may now count on its resources
            nominations = cluster.timeline.nominations.values()
            self._state.unconfirmed.update(each.job for each in nominations if each.uses_any(job.nodes))

    def _track_victim(self, job: Job) -> None:
        state = self._state
        if job.suspended_by and job.state is JobState.SUSPENDED:
            state.suspended_victims.add(job.id)
        else:
            state.suspended_victims.discard(job.id)
        if job.grace_end_time and job.active:
            state.leaving[job.id] = job.grace_end_time
        else:
            state.leaving.pop(job.id, None)
        self.wake_time = min(state.leaving.values(), default=inf)
