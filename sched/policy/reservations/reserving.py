"""What reservations mean for a job.

A job queues once for each reservation that it could run in, with a sched_class that has only that reservation's nodes. So the
jobs inside and those outside stand in different node_sets, and neither waits behind the other.
"""

from collections.abc import Iterable
from copy import copy
from itertools import islice
from math import inf

from batchyard.sched.model.job import Job
from batchyard.sched.policy.reservations import rights
from batchyard.sched.policy.reservations.booking import ResolvedReservation
from batchyard.sched.policy.reservations.bounds import (
    FULL_ACCESS,
    NO_ACCESS,
    REMEMBERED,
    ReservationAccess,
    combined,
    fits,
    roams,
)
from batchyard.sched.policy.reservations.bounds import access as access
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import Blocked, JobClass
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import LICENSES

CAUSE = "reservations"
WAITING = "Reservation"
PRECEDENCE = 1 << 48  # of the jobs in a reservation
_DAY = 86400
_INSTANT = 0.001  # seconds
_HORIZON = 8 * _DAY  # a job that reservations keep out for longer gets no plan yet
_OCCURRENCES = 16  # that are planned around, of each reservation that repeats


def requested_reservations(cluster: ClusterState, job: Job, partition: str) -> list[ResolvedReservation]:
    found = filter(None, map(cluster.reservations.by_name.get, dict.fromkeys(job.spec.reservation.split(","))))
    return [each for each in found if rights.may_run(cluster, each.record, job.spec, job.owner, partition)]


def sched_classes(cluster: ClusterState, job: Job, sched_class: SchedClass) -> list[SchedClass]:
    """Those that it queues with in one partition."""
    if job.spec.reservation:
        return [
            within(cluster, sched_class, each) for each in requested_reservations(cluster, job, sched_class.partition)
        ]
    found = [sched_class]
    for each in cluster.reservations.by_name.values():
        draws = "MAGNETIC" in each.flags and each.open(cluster.now)
        if draws and rights.may_run(cluster, each.record, job.spec, job.owner, sched_class.partition):
            found += [inside] if (inside := within(cluster, sched_class, each)).fits_when_idle else []
    return found


def within(cluster: ClusterState, sched_class: SchedClass, booking: ResolvedReservation) -> SchedClass:
    known = cluster.reservations.memo.shapes
    if inside := known.get((sched_class, booking)):
        return inside
    if len(known) > REMEMBERED:
        known.clear()
    inside = known[sched_class, booking] = copy(sched_class)
    inside.reservation, inside.full, inside.fits_within = booking.name, {}, (-1, False)
    inside.options = [
        each._replace(nodes=nodes) for each in sched_class.options if (nodes := each.nodes & booking.nodes)
    ]
    if roams(booking):
        inside.options += sched_class.options
    else:
        inside.nodes &= booking.nodes
        inside.fits_when_idle = sched_class.fits_when_idle and fits(
            cluster, inside, combined(cluster, booking, [], {}), -1
        )
    return inside


def _shut_out(cluster: ClusterState, job: Job, job_class: JobClass, time: float) -> str:
    """Why reservations alone would keep it from starting then, if they would."""
    given = access(cluster, job, job_class.sched_class, time, time + job_class.key.min_duration)
    if given is FULL_ACCESS or given is NO_ACCESS:
        return WAITING if given is NO_ACCESS else ""
    known, usable = cluster.reservations.memo.fits, cluster.node_table.usable
    if len(known) > REMEMBERED:
        known.clear()
    if (key := (job_class.sched_class, given, usable)) not in known:
        known[key] = fits(cluster, job_class.sched_class, given, usable)
    if known[key]:
        return ""
    if LICENSES in given.withheld and not fits(
        cluster, job_class.sched_class, ReservationAccess(-1, {LICENSES: given.withheld[LICENSES]}), -1
    ):
        return "Licenses"
    return f"ReqNodeNotAvail, {'Reserved for maintenance' if given.maintenance else 'May be reserved for other job'}"


def queued_reason(cluster: ClusterState, job: Job) -> str:
    """Of a queued job that is not parked: it has a plan, but for after a reservation."""
    reasons = [_shut_out(cluster, job, job_class, cluster.now) for job_class in cluster.queue.classes_of[job.id]]
    return reasons[0] if all(reasons) else ""


def block_on_reservation(cluster: ClusterState, job: Job, job_class: JobClass) -> Blocked | None:
    """Asked of a job that could not start now. A Wait takes it out of the way, with no plan, until it is unparked."""
    calendar, now = cluster.reservations, cluster.now
    if not calendar.by_name:
        return None
    if not (why := _shut_out(cluster, job, job_class, now)):
        if (
            (own := calendar.by_name.get(job_class.sched_class.reservation))
            and own.active(now)
            and job.spec.reservation
        ):
            there = (each for each in calendar.borrowers if cluster.allocations[each].nodes & own.nodes)
            calendar.recalled.update(each for each in there if _has_borrowed(own, cluster.jobs[each]))
            if calendar.recalled:
                calendar.wake_by(now)
        if not cluster.settings.backfill:  # once it could not end before a reservation, it must stop holding nodes
            last_starts = (start - job_class.key.min_duration for start in upcoming_starts(cluster))
            calendar.wake_by(min((time for time in last_starts if time >= now), default=inf) + _INSTANT)
        return None
    soon = (time for time in access_change_times(cluster, job) if time < now + _HORIZON)
    if (
        cluster.settings.backfill
        and why != WAITING
        and not all(_shut_out(cluster, job, job_class, time) for time in soon)
    ):
        return None
    calendar.wake_by(now + _DAY)
    return Blocked(why, CAUSE)


def block_if_excluded(cluster: ClusterState, job: Job, job_class: JobClass) -> Blocked | None:
    """Asked in a long queue of a job that gets no plan, so that backfill can look past it."""
    why = _shut_out(cluster, job, job_class, cluster.now)
    return Blocked(why, CAUSE) if why else None


def _has_borrowed(booking: ResolvedReservation, job: Job) -> bool:
    return booking.lends_to(job) and job.reservation != booking.name


def access_change_times(cluster: ClusterState, job: Job) -> Iterable[float]:
    """The times to come, in order, at which its access may grow."""
    times, now = set[float](), cluster.now
    for each in cluster.reservations.by_name.values():
        for start in islice(each.starts(now), 0 if each.floating and each.record.timed else _OCCURRENCES):
            times |= {start + each.length, start if each.name in job.spec.reservation else now}
    return sorted(time for time in times if time > now)


def upcoming_starts(cluster: ClusterState) -> Iterable[float]:
    """Of the reservations to come."""
    for each in cluster.reservations.by_name.values():
        times = [each.window(cluster.now)[0]] if each.floating else islice(each.starts(cluster.now), 2)
        yield from (time for time in times if time > cluster.now)
