"""What happens as reservations are made, begin, recur and end, and what that does to their jobs.

All of it is level-triggered. Any change wakes the subsystem, and `tick` then compares each reservation with the clock:

    before its end   Note that it has begun, run ResvProlog, and replace nodes that are down (or under REPLACE, in use).
    after its end    Run ResvEpilog. Time out its running jobs, once ResvOverRun has passed. If it recurs, move to the
                     next occurrence. If not, take it from its pending jobs and hold them, and delete it when its last
                     job has ended.

Under PURGE_COMP, a reservation that has had no jobs for a while counts as ended.
"""

from math import inf

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.conf.values.times import next_occurrence
from batchyard.sched.lifecycle import job_transitions, step_transitions
from batchyard.sched.lifecycle.notifications import WARNING_SIGNAL
from batchyard.sched.model.bitmaps import ALL_BITS
from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.elastic import RunProgram
from batchyard.sched.model.events import LogEvent
from batchyard.sched.model.job import USER_HOLD, Identity, Job, JobSpec, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.reservations import FOLLOWING_FLAGS, Reservation
from batchyard.sched.policy import reservation_access, reservation_nodes
from batchyard.sched.policy.reservation_views import occurrence_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import Blocked, JobClass
from batchyard.sched.state.reservations import (
    RESERVATIONS_CHANGED,
    NodeReplacement,
    ReservationCache,
    ResolvedReservation,
)
from batchyard.sched.state.subsystem import Subsystem

_DAY = 86400
_DEFAULT_PROGRAM_TIMEOUT = _DAY  # for ResvProlog and ResvEpilog
_INSTANT = 0.001  # seconds
_OCCURRENCES_KEPT = 2000  # in the history
_PLANNING_HORIZON = 8 * _DAY  # a job that reservations keep out for longer gets no backfill reservation yet
_PROBATION = 10  # seconds before a node that has come back may replace another
_SEARCH_INTERVAL_PER_NODE = 1e-3  # seconds between searches for spare nodes, while jobs come and go


class ReservationSubsystem(Subsystem):
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._manager = cluster.reservations

    @property
    def wake_time(self) -> float:  # type: ignore[override]
        manager = self._manager
        if manager.by_name and manager.replacement.last_usable != self._cluster.node_table.usable:
            return self._cluster.now
        return manager.next_event

    def admit(self, spec: JobSpec, owner: Identity, job: Job | None) -> JobSpec:
        reservation_access.check_submission(self._cluster, spec, owner, job)
        return spec

    def pending_reason(self, job: Job, partition: PartitionConf) -> str:
        if not job.spec.reservation and not partition.requires_reservation:
            return ""
        return reservation_access.pending_reason(self._cluster, job, partition)

    def on_reconfigure(self) -> None:
        """Resolve each reservation against the new node table. It loses the nodes that are gone."""
        cluster = self._cluster
        node_table = cluster.node_table
        manager = self._manager
        manager.cache = ReservationCache()
        for name, old in manager.by_name.items():
            if old.flags & FOLLOWING_FLAGS:
                nodes = reservation_nodes.all_nodes(cluster, old.record)
            else:
                nodes = node_table.bitmap_of(old.record.nodes)
            partial_nodes = tuple(each for each in old.record.partial_nodes if each.node in node_table.nodes)
            record = replace(
                old.record, nodes=reservation_nodes.node_names(cluster, nodes), partial_nodes=partial_nodes
            )
            manager.by_name[name] = ResolvedReservation(record, node_table)
            manager.wake_by(cluster.now)

    def on_job_changed(self, job: Job) -> None:
        manager = self._manager
        if manager.replacement.next_search < manager.next_event:  # the job may have freed a spare node, or taken one
            manager.next_event = max(self._cluster.now, manager.replacement.next_search)
        if job.spec.warning and job.spec.warning.overlaps_reservation:
            if job.active and not job.grace_end_time:
                manager.borrowers.add(job.id)
            else:
                manager.borrowers.discard(job.id)
        if job.spec.reservation or job.reservation or job.id in manager.names_by_job:
            _index_job(self._cluster, job)

    def on_clock_shift(self, seconds: float) -> None:
        """Reservations are for times of day, so they keep their times."""
        manager = self._manager
        manager.idle_since = {name: time + seconds for name, time in manager.idle_since.items()}
        manager.wake_by(self._cluster.now)

    def tick(self) -> None:
        cluster = self._cluster
        manager = self._manager
        _watch_returning_nodes(cluster)
        manager.next_event = manager.replacement.probation_end
        cluster.queue.changed = True
        cluster.queue.unblock([RESERVATIONS_CHANGED])
        for job_id in sorted(manager.recalled & manager.borrowers):
            _preempt_borrower(cluster, cluster.jobs[job_id])
        manager.recalled.clear()
        for name in manager.jobs.keys() - manager.by_name.keys():  # a requeued job may name one that is gone
            _detach_pending_jobs(cluster, name, hold=True)
        for reservation in list(manager.by_name.values()):
            _time_out_jobs(cluster, reservation)
            _advance(cluster, reservation)


# Changing a reservation


def put_reservation(cluster: ClusterState, record: Reservation) -> None:
    """Add a reservation, or replace the one of that name."""
    manager = cluster.reservations
    if not manager.by_name:  # the nodes have not been watched meanwhile
        manager.replacement = NodeReplacement(cluster.node_table.usable)
    old = manager.by_name.get(record.name)
    new = ResolvedReservation(record, cluster.node_table)
    manager.by_name[record.name] = new
    manager.idle_since.setdefault(record.name, cluster.now)
    cluster.effects.save_entry(record)
    _reschedule(cluster, new, old)
    if old and (old.record.end != record.end or old.flags != new.flags):
        for job in jobs_of(cluster, record.name):
            if job.active:
                cluster.mark_dirty(job)  # which moves its latest end on the timeline


def delete_reservation(cluster: ClusterState, reservation: ResolvedReservation) -> None:
    manager = cluster.reservations
    if reservation.record.has_begun:
        _add_to_history(cluster, reservation)
    del manager.by_name[reservation.name]
    manager.idle_since.pop(reservation.name, None)
    manager.active.discard(reservation.name)
    cluster.effects.delete_entry(reservation.record)
    cluster.effects.append(LogEvent(f"reservation {reservation.name} is gone"))
    _reschedule(cluster, reservation)


def move_to_next_occurrence(cluster: ClusterState, reservation: ResolvedReservation, starting_after: float) -> None:
    record = _end_occurrence(cluster, reservation).record
    start = next_occurrence(record.start, reservation.recurrence, max(record.start, starting_after))
    if start == inf:  # no later date can be represented, so this occurrence is the last
        flags = tuple(flag for flag in record.flags if flag != reservation.recurrence)
        put_reservation(cluster, replace(record, flags=flags))
        return
    over_run = (cluster.settings.reservation_over_run or 0) * 60
    past_ends = tuple(end for end in (*record.past_ends, record.end) if end <= cluster.now < end + over_run)
    put_reservation(cluster, replace(record, start=start, end=start + reservation.duration, past_ends=past_ends))


def _add_to_history(cluster: ClusterState, reservation: ResolvedReservation) -> None:
    history = cluster.reservations.history
    occurrence = replace(occurrence_of(cluster, reservation), end=min(reservation.record.end, cluster.now))
    history.append(occurrence)
    cluster.effects.save_entry(occurrence)
    if len(history) > _OCCURRENCES_KEPT:
        cluster.effects.delete_entry(history.popleft())


def _reschedule(
    cluster: ClusterState, reservation: ResolvedReservation, old: ResolvedReservation | None = None
) -> None:
    """A reservation has changed, begun or ended: discard what the scheduler had worked out from it."""
    manager = cluster.reservations
    manager.cache = ReservationCache()
    affected_nodes = ALL_BITS
    if old and replace(old.record, nodes=reservation.record.nodes) == reservation.record:  # only nodes were replaced
        affected_nodes = old.nodes ^ reservation.nodes
    for planned in list(cluster.timeline.reservations.values()):
        if planned.nodes & affected_nodes:
            cluster.timeline.drop_reservation(planned.job)
    cluster.node_table.freed |= reservation.nodes | (old.nodes if old else 0)
    cluster.queue.changed = True
    cluster.queue.unblock([RESERVATIONS_CHANGED])
    # Only its own jobs need queueing again, unless it draws in others.
    job_ids = list(manager.jobs.get(reservation.name, ()))
    if "MAGNETIC" in reservation.flags or (old and "MAGNETIC" in old.flags):
        job_ids += cluster.queue.classes_of
    cluster.recheck_all(job_ids)
    manager.wake_by(cluster.now)


# The passing of time


def _advance(cluster: ClusterState, reservation: ResolvedReservation) -> None:
    """Do what is due for one reservation, and have the subsystem woken when more may be."""
    manager = cluster.reservations
    record = reservation.record
    now = cluster.now
    end = inf if reservation.floating and record.has_duration else record.end
    purge_time = inf
    if "PURGE_COMP" in reservation.flags and record.name not in manager.jobs and not reservation.floating:
        idle_since = manager.idle_since.get(record.name, cluster.boot_time)
        purge_time = max(record.start, idle_since) + record.purge_after

    if now < min(end, purge_time):
        _set_active(cluster, reservation, reservation.is_active(now))
        if reservation.is_active(now):
            reservation = _begin_occurrence(cluster, reservation)
        _replace_nodes(cluster, reservation)
    elif reservation.recurrence:
        # After its end, a later occurrence may be under way already. After a purge, the current one is skipped.
        move_to_next_occurrence(cluster, reservation, now - reservation.duration if end <= now else now)
    else:
        reservation = _end_occurrence(cluster, reservation)
        _detach_pending_jobs(cluster, record.name, hold="NO_HOLD_JOBS_AFTER_END" not in reservation.flags)
        if record.name in manager.jobs:  # its record stays for as long as jobs run in it
            _set_active(cluster, reservation, False)
        else:
            delete_reservation(cluster, reservation)

    for time in (record.start, end, purge_time):
        if time > now:
            manager.wake_by(time)


def _begin_occurrence(cluster: ClusterState, reservation: ResolvedReservation) -> ResolvedReservation:
    """Run ResvProlog once in each occurrence, even across a restart. Return the reservation as it is then."""
    settings = cluster.settings
    if reservation.record.has_begun:
        return reservation
    _run_program(cluster, settings.reservation_prolog, reservation.name, settings.prolog_timeout)
    put_reservation(cluster, replace(reservation.record, has_begun=True))
    return cluster.reservations.by_name[reservation.name]


def _end_occurrence(cluster: ClusterState, reservation: ResolvedReservation) -> ResolvedReservation:
    """Run ResvEpilog, and add to the history, once for an occurrence that began. Return the reservation as it is."""
    settings = cluster.settings
    if not reservation.record.has_begun:
        return reservation
    _run_program(cluster, settings.reservation_epilog, reservation.name, settings.epilog_timeout)
    _add_to_history(cluster, reservation)
    put_reservation(cluster, replace(reservation.record, has_begun=False))
    return cluster.reservations.by_name[reservation.name]


def _run_program(cluster: ClusterState, path: str, reservation_name: str, timeout: int | None) -> None:
    if path:
        cluster.effects.append(RunProgram((path, reservation_name), timeout or _DEFAULT_PROGRAM_TIMEOUT))


def _set_active(cluster: ClusterState, reservation: ResolvedReservation, is_active: bool) -> None:
    active = cluster.reservations.active
    if is_active == (reservation.name in active):
        return
    if is_active:
        active.add(reservation.name)
    else:
        active.remove(reservation.name)
    _reschedule(cluster, reservation)


def _watch_returning_nodes(cluster: ClusterState) -> None:
    """Put the nodes that have become usable since the last tick on probation, and end a probation that is over."""
    replacement = cluster.reservations.replacement
    if replacement.probation_end <= cluster.now:
        replacement.on_probation = 0
        replacement.probation_end = inf
    returned = cluster.node_table.usable & ~replacement.last_usable
    if returned:
        replacement.on_probation |= returned
        replacement.probation_end = min(replacement.probation_end, cluster.now + _PROBATION)
    replacement.last_usable = cluster.node_table.usable
    replacement.next_search = inf  # `_replace_nodes` sets it again if a reservation still wants nodes


def _replace_nodes(cluster: ClusterState, reservation: ResolvedReservation) -> None:
    unwanted = reservation_nodes.nodes_to_replace(cluster, reservation)
    if unwanted or reservation_nodes.replaces_busy_nodes(reservation, cluster.now):
        interval = len(cluster.node_table.nodes) * _SEARCH_INTERVAL_PER_NODE
        cluster.reservations.replacement.next_search = cluster.now + interval
    if unwanted and (record := reservation_nodes.replace_nodes(cluster, reservation, unwanted)):
        put_reservation(cluster, record)


# The jobs of a reservation


def jobs_of(cluster: ClusterState, name: str) -> list[Job]:
    """Return the unfinished jobs that wait for a reservation or run in it."""
    return [cluster.jobs[job_id] for job_id in sorted(cluster.reservations.jobs.get(name, ()))]


def _index_job(cluster: ClusterState, job: Job) -> None:
    """A job that holds nodes belongs to the reservation that it runs in, and a pending one to all that it names."""
    manager = cluster.reservations
    names = []
    if job.holds_nodes and job.reservation:
        names = [job.reservation]
    elif not job.holds_nodes and not job.finished and job.spec.reservation:
        names = job.spec.reservation.split(",")
    for name in set(manager.names_by_job.pop(job.id, ())).difference(names):
        manager.jobs[name].remove(job.id)
        if not manager.jobs[name]:
            del manager.jobs[name]
            if name in manager.by_name:
                manager.idle_since[name] = cluster.now
                manager.wake_by(cluster.now)
    if names:
        manager.names_by_job[job.id] = names
    for name in names:
        manager.jobs.setdefault(name, set()).add(job.id)
        if name not in manager.by_name or manager.by_name[name].record.end <= cluster.now:  # as after a requeue
            manager.wake_by(cluster.now)


def _time_out_jobs(cluster: ClusterState, reservation: ResolvedReservation) -> None:
    """End the running jobs whose occurrence is over, and have the subsystem woken when the others are due."""
    manager = cluster.reservations
    record = reservation.record
    if min((*record.past_ends, record.end)) > cluster.now:
        return
    for job in jobs_of(cluster, reservation.name):
        if not job.active:
            continue
        end_time = manager.job_end_time(job, cluster.settings)
        if end_time <= cluster.now:
            job_transitions.end_at_time_limit(cluster, job)
        else:
            manager.wake_by(end_time)


def _detach_pending_jobs(cluster: ClusterState, name: str, hold: bool) -> None:
    """Take an ended reservation from its pending jobs. One that has no other is held, so that its owner can decide."""
    for job in jobs_of(cluster, name):
        if job.state is not JobState.PENDING:
            continue
        others = ",".join(other for other in job.spec.reservation.split(",") if other != name)
        job.spec = replace(job.spec, reservation=others)
        if hold and not others:
            job.held = job.held or USER_HOLD
            job.reason = PendingReason.RESERVATION_DELETED
        cluster.job_changed(job, f"its reservation {name} has ended")


# Jobs that cannot start


def block_on_reservation(cluster: ClusterState, job: Job, job_class: JobClass) -> Blocked | None:
    """For a job that could not start now: if reservations alone keep it out for long, return what to block it on.

    A blocked job holds no nodes and gets no backfill reservation. If it is other jobs that are in its way, those of
    them that have borrowed its reservation are recalled.
    """
    manager = cluster.reservations
    now = cluster.now
    if not manager.by_name:
        return None
    reason = reservation_access.exclusion_reason(cluster, job, job_class, now)
    if not reason:
        _recall_borrowers(cluster, job, job_class)
        if not cluster.settings.backfill:  # once it could not end before a reservation, it must stop holding nodes
            last_starts = (start - job_class.key.min_duration for start in reservation_access.upcoming_starts(cluster))
            manager.wake_by(min((time for time in last_starts if time >= now), default=inf) + _INSTANT)
        return None
    if cluster.settings.backfill and reason != PendingReason.RESERVATION:
        for time in reservation_access.access_change_times(cluster, job):
            if time < now + _PLANNING_HORIZON and not reservation_access.exclusion_reason(
                cluster, job, job_class, time
            ):
                return None  # backfill can plan it for then
    manager.wake_by(now + _DAY)  # by then the horizon has moved
    return Blocked(reason, RESERVATIONS_CHANGED)


def _recall_borrowers(cluster: ClusterState, job: Job, job_class: JobClass) -> None:
    """Have the next tick preempt the outside jobs on the nodes of the active reservation that this job names."""
    manager = cluster.reservations
    own = manager.by_name.get(job_class.sched_class.advance_reservation)
    if not own or not own.is_active(cluster.now) or not job.spec.reservation:
        return
    for job_id in manager.borrowers:
        borrower = cluster.jobs[job_id]
        if (
            cluster.allocations[job_id].nodes & own.nodes
            and own.lends_to(borrower)
            and borrower.reservation != own.name
        ):
            manager.recalled.add(job_id)
    if manager.recalled:
        manager.wake_by(cluster.now)


def _preempt_borrower(cluster: ClusterState, job: Job) -> None:
    """The job gets the notice that it asked for with --signal=R:, and is then preempted."""
    warning = job.spec.warning
    assert warning
    job.preempt_time = cluster.now
    job.grace_end_time = cluster.now + warning.lead_time
    job.preempt_mode = "requeue" if job.spec.requeue else "cancel"
    if WARNING_SIGNAL not in job.warnings_sent:
        job.warnings_sent += (WARNING_SIGNAL,)
        scope = SignalScope.BATCH if warning.batch_only else SignalScope.STEPS
        step_transitions.signal_job(cluster, job, warning.signal, scope)
    cluster.job_changed(job, "must give back the reserved nodes that it borrowed")
