"""What reservations mean for a job: which it may use, and what the others leave to it.

A job queues once for each reservation that it could run in, with a `SchedClass` that has only that reservation's nodes.
So the jobs inside and those outside are in different node sets of the queue, and neither waits behind the other.

Whenever the scheduler tries a job over a span of time, `access` says what reservations leave it then: a set of nodes,
and cores, devices and licenses to take off what is free. The invariant is that a job never gets anything of another
reservation whose time its own span meets, unless its own reservation takes precedence (MAINT or OVERLAP), or it has
agreed to be preempted (--signal=R:).
"""

from collections.abc import Iterator
from itertools import islice, product
from math import inf

from batchyard.conf.records import Amount, PartitionConf
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import ALL_BITS, NO_BITS, Bits, NodeBitmap
from batchyard.sched.model.job import Identity, Job, JobSpec
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import ACCESS_DENIED, NOT_AVAILABLE, Refused
from batchyard.sched.model.reservations import BAD_RESERVATION, UNLIMITED_DURATION, Reservation, list_admits
from batchyard.sched.model.resources import Resources
from batchyard.sched.policy.licenses import select_licenses
from batchyard.sched.policy.partitions import sched_class_in, time_limit
from batchyard.sched.policy.sched_classes import choose_placement
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import Blocked, JobClass
from batchyard.sched.state.reservations import (
    FULL_ACCESS,
    NO_ACCESS,
    RESERVATIONS_CHANGED,
    ReservationAccess,
    ResolvedReservation,
)
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import LICENSES

RESERVATION_PRECEDENCE = 1 << 48  # a job in a reservation comes before those of any partition's tier

_MAX_CACHED = 20_000
_OCCURRENCES_PLANNED_AROUND = 16  # of each recurring reservation


def find_reservation(cluster: ClusterState, name: str) -> ResolvedReservation:
    reservation = cluster.reservations.by_name.get(name)
    if not reservation:
        raise Refused(BAD_RESERVATION, f"there is no reservation {name}")
    return reservation


# Who may use a reservation


def may_run(cluster: ClusterState, record: Reservation, spec: JobSpec, owner: Identity, partition: str) -> bool:
    """Whether the job may run in the reservation. Each of the reservation's lists must admit it."""
    if "TIME_FLOAT" in record.flags:
        return False
    if owner.uid in cluster.auth.superusers:
        return True
    if record.accounts and not list_admits(record.accounts, cluster.assoc_mgr.account_lineage(spec.account.lower())):
        return False
    return (
        _admits_user(record, owner)
        and list_admits(record.qos, (spec.qos.lower(),))
        and list_admits(record.partitions, (partition,))
    )


def may_use(cluster: ClusterState, record: Reservation, user: Identity) -> bool:
    """Whether some job of the user's could run in the reservation."""
    if cluster.auth.is_operator(user):
        return True
    if not _admits_user(record, user):
        return False
    assoc_mgr = cluster.assoc_mgr
    if not record.accounts or not assoc_mgr.in_use:  # where no accounts are kept, a user may name any
        return True
    accounts = (association.account for association in assoc_mgr.associations.values() if association.user == user.name)
    return any(list_admits(record.accounts, assoc_mgr.account_lineage(account)) for account in accounts)


def may_see(cluster: ClusterState, record: Reservation, user: Identity) -> bool:
    return not cluster.auth.hides("reservations", user) or may_use(cluster, record, user)


def _admits_user(record: Reservation, user: Identity) -> bool:
    return list_admits(record.users, (user.name,)) and list_admits(record.groups, user.group_names)


# Submission and queueing


def default_partitions(cluster: ClusterState, spec: JobSpec) -> tuple[str, ...]:
    """Return the partitions of the job's reservations, for a job that names no partition."""
    named = (cluster.reservations.by_name.get(name) for name in spec.reservation.split(","))
    partitions = (reservation.record.partition for reservation in named if reservation)
    return tuple(name for name in partitions if name in cluster.node_table.partitions)


def check_submission(cluster: ClusterState, spec: JobSpec, owner: Identity, job: Job | None) -> None:
    """Refuse a submission, or an update of `job`, that names a reservation that it may not use, or lacks one."""
    if not spec.reservation:
        if not job and all(cluster.node_table.partitions[name].requires_reservation for name in spec.partitions):
            raise Refused(ACCESS_DENIED, f"partition {spec.partitions[0]} takes only jobs that name a reservation")
        return
    if job and spec.reservation == job.spec.reservation:
        return
    for name in spec.reservation.split(","):
        record = find_reservation(cluster, name).record
        if not any(may_run(cluster, record, spec, owner, partition) for partition in spec.partitions):
            why = "floats, so no job runs in it" if "TIME_FLOAT" in record.flags else "does not admit this job"
            raise Refused("Access denied to requested reservation", f"{name} {why}")
        if record.end <= cluster.now:
            raise Refused("Requested reservation not usable now", f"{name} has ended")
    if not job and not spec.is_submitted_held and _is_too_large(cluster, spec):
        raise Refused(NOT_AVAILABLE, f"the job does not fit in the reservation {spec.reservation}")


def _is_too_large(cluster: ClusterState, spec: JobSpec) -> bool:
    """Whether only the size of its reservations keeps the job from ever starting. One that has not begun may grow."""
    reservations = [find_reservation(cluster, name) for name in spec.reservation.split(",")]
    if not all(reservation.lets_jobs_start(cluster.now) for reservation in reservations):
        return False
    classes = [sched_class_in(cluster, spec, cluster.node_table.partitions[name]) for name in spec.partitions]
    if not all(sched_class.fits_when_idle for sched_class in classes):  # the partition's rules decide
        return False
    return not any(_narrow_to(cluster, *pair).fits_when_idle for pair in product(classes, reservations))


def pending_reason(cluster: ClusterState, job: Job, partition: PartitionConf) -> str:
    """Return why the job's reservations, or its lack of one, keep it out of the partition's queue, if they do."""
    if not job.spec.reservation:
        return PendingReason.RESERVATION if partition.requires_reservation else ""
    requested = requested_reservations(cluster, job, partition.name)
    if not requested:
        return PendingReason.RESERVATION_INVALID
    begun = [reservation for reservation in requested if reservation.lets_jobs_start(cluster.now)]
    if not begun:
        return PendingReason.RESERVATION
    sched_class = sched_class_in(cluster, job.spec, partition)
    if sched_class.fits_when_idle and not any(_narrow_to(cluster, sched_class, each).fits_when_idle for each in begun):
        return PendingReason.RESOURCES  # it would fit in the partition, but is too large for the reservations
    return ""


def requested_reservations(cluster: ClusterState, job: Job, partition: str) -> list[ResolvedReservation]:
    """Return those of the reservations that the job names that exist and admit it."""
    named = (cluster.reservations.by_name.get(name) for name in dict.fromkeys(job.spec.reservation.split(",")))
    return [each for each in named if each and may_run(cluster, each.record, job.spec, job.owner, partition)]


def queued_sched_classes(cluster: ClusterState, job: Job, sched_class: SchedClass) -> list[SchedClass]:
    """Return the classes with which the job queues in one partition.

    There is one for each reservation that it names. A job that names none keeps `sched_class`, and gains one for each
    MAGNETIC reservation that it could run in.
    """
    if job.spec.reservation:
        requested = requested_reservations(cluster, job, sched_class.partition)
        return [_narrow_to(cluster, sched_class, reservation) for reservation in requested]
    classes = [sched_class]
    if job.het_id:  # as in Slurm, no reservation attracts a heterogeneous job
        return classes
    for reservation in cluster.reservations.by_name.values():
        attracts = "MAGNETIC" in reservation.flags and reservation.lets_jobs_start(cluster.now)
        if not attracts or _would_outlast(cluster, job, sched_class, reservation, cluster.now):
            continue
        if may_run(cluster, reservation.record, job.spec, job.owner, sched_class.partition):
            inside = _narrow_to(cluster, sched_class, reservation)
            if inside.fits_when_idle:
                classes.append(inside)
    return classes


def _would_outlast(
    cluster: ClusterState, job: Job, sched_class: SchedClass, magnetic: ResolvedReservation, start: float
) -> bool:
    """Whether the job's time limit is too long for a MAGNETIC reservation to attract it."""
    if magnetic.flexible or magnetic.duration >= UNLIMITED_DURATION:
        return False
    limit = time_limit(job.spec, cluster.node_table.partitions[sched_class.partition])
    occurrence_end = next(magnetic.occurrence_starts(start), -inf) + magnetic.duration
    return limit is None or start + limit > occurrence_end


def _narrow_to(cluster: ClusterState, sched_class: SchedClass, reservation: ResolvedReservation) -> SchedClass:
    """Return the class for running in a reservation: on its nodes only, or under FLEX and ANY_NODES on those first."""
    cache = cluster.reservations.cache.sched_classes
    if inside := cache.get((sched_class, reservation)):
        return inside
    if len(cache) > _MAX_CACHED:
        cache.clear()
    inside = cache[sched_class, reservation] = sched_class.copy_without_caches()
    inside.advance_reservation = reservation.name
    narrowed = (option._replace(nodes=option.nodes & reservation.nodes) for option in sched_class.options)
    inside.options = [option for option in narrowed if option.nodes]
    if not reservation.confines_jobs:
        inside.options += sched_class.options
        return inside
    inside.nodes &= reservation.nodes
    if sched_class.fits_when_idle:
        own_access = _combine_access(cluster, reservation, [], {})
        inside.fits_when_idle = _fits_when_idle(cluster, inside, own_access, ALL_BITS)
    return inside


# What reservations leave to a job


def access(cluster: ClusterState, job: Job, sched_class: SchedClass, start: float, end: float) -> ReservationAccess:
    """Return what the job may use if it runs from `start` to `end`."""
    by_name = cluster.reservations.by_name
    if not by_name and not sched_class.advance_reservation:
        return FULL_ACCESS
    own = by_name.get(sched_class.advance_reservation)
    if sched_class.advance_reservation and not own:
        return NO_ACCESS
    if own and not own.flexible:
        occurrence_start = next(own.occurrence_starts(start), end)
        if occurrence_start > start:
            return NO_ACCESS
        if not job.spec.reservation and _would_outlast(cluster, job, sched_class, own, start):
            return NO_ACCESS
        over_run = cluster.settings.reservation_over_run
        if own.ends_job(job) and over_run is not None:  # it will be ended then, so what comes later is not in its way
            end = min(end, occurrence_start + own.duration + over_run * 60)
    others = [each for each in by_name.values() if each is not own and each.intersects(start, end)]
    if job.spec.warning:
        others = [other for other in others if not other.lends_to(job)]
    if not own and not others:
        return FULL_ACCESS

    licenses: dict[str, Amount] = {}
    if not sched_class.needs_no_licenses:
        binding = [other for other in others if not (own and own.takes_precedence_over(other))]
        licenses = _unused_reserved_licenses(cluster, binding, start)
    cache = cluster.reservations.cache.accesses
    key = own, *others, *licenses.items()
    if key not in cache:
        if len(cache) > _MAX_CACHED:
            cache.clear()
        cache[key] = _combine_access(cluster, own, others, licenses)
    return cache[key]


def _unused_reserved_licenses(
    cluster: ClusterState, reservations: list[ResolvedReservation], time: float
) -> dict[str, Amount]:
    """Return the licenses to withhold at a time. Those that a reservation's own jobs hold then are not free anyway."""
    unused: dict[str, Amount] = {}
    for reservation in reservations:
        if not reservation.record.licenses:
            continue
        held = [
            licenses
            for job_id, licenses in cluster.licenses.holders.items()
            if cluster.jobs[job_id].reservation == reservation.name
            and (time <= cluster.now or cluster.timeline.end_of[job_id] > time)
        ]
        reserved = Resources(counters=dict(reservation.record.licenses))
        for name, count in reserved.without(held).counters.items():
            unused[name] = unused.get(name, 0) + max(0, count)
    return unused


def _combine_access(
    cluster: ClusterState,
    own: ResolvedReservation | None,
    others: list[ResolvedReservation],
    licenses: dict[str, Amount],
) -> ReservationAccess:
    """Return the access of a job that runs in `own`, while the `others` hold and withhold these licenses."""
    node_table = cluster.node_table
    nodes = ALL_BITS
    withheld = {LICENSES: Resources(counters=licenses)} if licenses else {}

    def withhold(node: str, resources: Resources) -> None:
        old = withheld.get(node, Resources())
        withheld[node] = Resources(Bits(old.cpus | resources.cpus), devices=Bits(old.devices | resources.devices))

    if own and own.confines_jobs:
        nodes = own.nodes
        for name, reserved in own.partial_nodes.items():
            # The job is confined only in the kinds of resource that are reserved. With GPUs alone, it may use any CPU.
            node_class = node_table.nodes[name].resources.node_class
            gres_names = {gres.name for gres in node_class.gres_allocations(reserved)}
            devices = node_class.only_gres(gres_names, node_class.total).devices
            cpus = node_class.total.cpus if own.record.cores else NO_BITS
            withhold(name, Resources(cpus, devices=devices).without([reserved]))

    for other in others:
        # What the job's own reservation has too stays open to it, if its own takes precedence.
        open_nodes = own.nodes if own and own.takes_precedence_over(other) else 0
        if not other.partial_nodes:
            nodes &= ~other.nodes | open_nodes
        for name, reserved in other.partial_nodes.items():
            if own and open_nodes & node_table.nodes[name].bit:
                reserved = reserved.without([own.partial_nodes.get(name, reserved)])
            withhold(name, reserved)
    return ReservationAccess(nodes, withheld, maintenance=any("MAINT" in other.flags for other in others))


def _fits_when_idle(
    cluster: ClusterState, sched_class: SchedClass, allowed: ReservationAccess, usable: NodeBitmap
) -> bool:
    """Whether a job of this class could run with this access, if no other job ran."""

    def idle_resources(nodes: NodeBitmap) -> Iterator[NodeResources]:
        for node in cluster.node_table.in_order(nodes, sched_class.required):
            resources = node.resources.idle_copy()
            resources.free = resources.free.without([allowed.withheld.get(node.name, Resources())])
            yield resources

    licenses = cluster.licenses.total.without([allowed.withheld.get(LICENSES, Resources())]).counters
    if select_licenses(sched_class.resolved.request, licenses) is None:
        return False
    for option in reversed(sched_class.options):  # the last is the least particular, and so the likeliest to fit
        if option.resolved.rules.only_shared_gpus:
            continue
        if choose_placement(
            cluster, sched_class, option.resolved, option.nodes & allowed.nodes & usable, idle_resources
        ):
            return True
    return False


# Jobs that reservations keep from starting


def exclusion_reason(cluster: ClusterState, job: Job, job_class: JobClass, time: float) -> str:
    """Return why reservations alone would keep the job from starting at this time, if they would."""
    sched_class = job_class.sched_class
    allowed = access(cluster, job, sched_class, time, time + job_class.key.min_duration)
    if allowed is FULL_ACCESS:
        return ""
    if allowed is NO_ACCESS:
        return PendingReason.RESERVATION
    cache = cluster.reservations.cache.fits
    key = sched_class, allowed, cluster.node_table.usable
    if key not in cache:
        if len(cache) > _MAX_CACHED:
            cache.clear()
        cache[key] = _fits_when_idle(cluster, sched_class, allowed, cluster.node_table.usable)
    if cache[key]:
        return ""
    if LICENSES in allowed.withheld:
        all_but_licenses = ReservationAccess(withheld={LICENSES: allowed.withheld[LICENSES]})
        if not _fits_when_idle(cluster, sched_class, all_but_licenses, ALL_BITS):
            return PendingReason.LICENSES
    return PendingReason.RESERVED_FOR_MAINTENANCE if allowed.maintenance else PendingReason.RESERVED_FOR_OTHERS


def queued_reason(cluster: ClusterState, job: Job) -> str:
    """Return the reason to show for a queued job that is not blocked, if reservations keep it out of all its classes.

    Such a job has a backfill reservation for after those reservations.
    """
    reasons = [exclusion_reason(cluster, job, each, cluster.now) for each in cluster.queue.classes_of[job.id]]
    return reasons[0] if all(reasons) else ""


def block_if_excluded(cluster: ClusterState, job: Job, job_class: JobClass) -> Blocked | None:
    """Backfill asks this of a job that it has not planned, so that in a long queue it can look past the job."""
    reason = exclusion_reason(cluster, job, job_class, cluster.now)
    return Blocked(reason, RESERVATIONS_CHANGED) if reason else None


def access_change_times(cluster: ClusterState, job: Job) -> list[float]:
    """Return the times to come, in order, when the job's access may grow: a reservation ends, or its own begins."""
    now = cluster.now
    times: set[float] = set()
    for reservation in cluster.reservations.by_name.values():
        if reservation.floating and reservation.record.has_duration:  # it never ends
            continue
        for start in islice(reservation.occurrence_starts(now), _OCCURRENCES_PLANNED_AROUND):
            times.add(start + reservation.duration)
            if reservation.name in job.spec.reservation:
                times.add(start)
    return sorted(time for time in times if time > now)


def upcoming_starts(cluster: ClusterState) -> Iterator[float]:
    """Yield the times at which each reservation next begins."""
    now = cluster.now
    for reservation in cluster.reservations.by_name.values():
        # The first occurrence may be under way, so the second is needed too.
        starts = (
            [reservation.start_time(now)] if reservation.floating else islice(reservation.occurrence_starts(now), 2)
        )
        yield from (start for start in starts if start > now)
