"""The nodes, cores, devices and licences that reservations leave a job, over a stretch of time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from batchyard.conf.records import Amount
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import NO_BITS, Bits
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Resources
from batchyard.sched.policy import licenses
from batchyard.sched.policy.reservations.booking import ResolvedReservation
from batchyard.sched.policy.sched_classes import choose_placement
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import LICENSES

REMEMBERED = 20_000


@dataclass(frozen=True, eq=False, slots=True)
class ReservationAccess:
    """Jobs that have the same access should get the same object: backfill then tries only one of them."""

    nodes: int = -1
    withheld: dict[str, Resources] = field(default_factory=dict)  # from what is free; by node, or LICENSES
    maintenance: bool = False  # is among the reasons


FULL_ACCESS, NO_ACCESS = ReservationAccess(), ReservationAccess(0)


class Memo:
    """What holds until a reservation or the configuration changes."""

    def __init__(self) -> None:
        self.shapes: dict[tuple[SchedClass, ResolvedReservation], SchedClass] = {}
        self.accesses: dict[tuple[object, ...], ReservationAccess] = {}
        self.fits: dict[tuple[SchedClass, ReservationAccess, int], bool] = {}


def roams(booking: ResolvedReservation) -> bool:
    return booking.flexible or "ANY_NODES" in booking.flags


def access(cluster: ClusterState, job: Job, sched_class: SchedClass, start: float, end: float) -> ReservationAccess:
    calendar = cluster.reservations
    if not (calendar.by_name or sched_class.reservation):
        return FULL_ACCESS
    own = calendar.by_name.get(sched_class.reservation)
    if sched_class.reservation:
        if not own or not (own.flexible or (begun := next(own.starts(start), end)) <= start):
            return NO_ACCESS
        if own.binds(job) and (over_run := cluster.settings.reservation_over_run) is not None:
            end = min(end, begun + own.length + over_run * 60)
    others = [b for b in calendar.by_name.values() if b is not own and b.meets(start, end) and not b.lends_to(job)]
    if not (own or others):
        return FULL_ACCESS
    kept = (
        {}
        if sched_class.needs_no_licenses
        else _unused_licenses(cluster, [b for b in others if not own or not own.outranks(b)], start)
    )
    key, known = (own, *others, *kept.items()), calendar.memo.accesses
    if len(known) > REMEMBERED:
        known.clear()
    return known.get(key) or known.setdefault(key, combined(cluster, own, others, kept))


def _unused_licenses(cluster: ClusterState, bookings: list[ResolvedReservation], time: float) -> dict[str, Amount]:
    """What a reservation's own jobs hold is not free, and so need not be withheld."""
    kept, holders = dict[str, Amount](), cluster.licenses.holders
    for booking in (each for each in bookings if each.record.licenses):
        inside = (job for job in holders if cluster.jobs[job].reservation == booking.name)
        held = [holders[job] for job in inside if time <= cluster.now or cluster.timeline.end_of[job] > time]
        for name, count in Resources(counters=dict(booking.record.licenses)).without(held).counters.items():
            kept[name] = kept.get(name, 0) + max(0, count)
    return kept


def combined(
    cluster: ClusterState, own: ResolvedReservation | None, others: list[ResolvedReservation], kept: dict[str, Amount]
) -> ReservationAccess:
    node_table, nodes = cluster.node_table, own.nodes if own and not roams(own) else -1
    withheld = {LICENSES: Resources(counters=kept)} if kept else {}

    def withhold(node: str, part: Resources) -> None:
        old = withheld.get(node, Resources())
        withheld[node] = Resources(Bits(old.cpus | part.cpus), devices=Bits(old.devices | part.devices))

    for name, part in own.parts.items() if own and not roams(own) else ():  # only of the kinds that it reserves
        machine = node_table.nodes[name].resources.node_class
        devices = machine.only_gres({each.name for each in machine.gres_allocations(part)}, machine.total).devices
        cpus = machine.total.cpus if own and own.record.cores else NO_BITS
        withhold(name, Resources(cpus, devices=devices).without([part]))
    for other in others:
        mine = own if own and own.outranks(other) else None
        nodes &= -1 if other.parts else ~other.nodes | (mine.nodes if mine else 0)
        for name, part in other.parts.items():
            shared = [mine.parts.get(name, part)] if mine and mine.nodes & node_table.nodes[name].bit else []
            withhold(name, part.without(shared))
    return ReservationAccess(nodes, withheld, any("MAINT" in each.flags for each in others))


def fits(cluster: ClusterState, sched_class: SchedClass, given: ReservationAccess, usable: int) -> bool:
    """Whether it could run there if no other job did."""

    def pools(nodes: int) -> Iterator[NodeResources]:
        for node in cluster.node_table.in_order(nodes, sched_class.required):
            pool = node.resources.idle_copy()
            pool.free = pool.free.without([given.withheld.get(node.name, Resources())])
            yield pool

    left = cluster.licenses.total.without([given.withheld.get(LICENSES, Resources())]).counters
    ways = ((demand, nodes & given.nodes & usable) for nodes, demand in reversed(sched_class.options))
    placements = (
        choose_placement(cluster, sched_class, demand, nodes, pools)
        for demand, nodes in ways
        if not demand.rules.only_shared_gpus
    )
    return licenses.select_licenses(sched_class.resolved.request, left) is not None and any(placements)
