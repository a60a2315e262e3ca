"""Finds the earliest time at which a job is sure of its resources, if every running job uses all its time."""

from collections.abc import Iterator
from itertools import chain
from math import inf
from operator import add, sub

from batchyard.conf.records import Amount
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.model.job import Job
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import Resources, Selection
from batchyard.sched.policy import reservation_access
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.pending_queue import JobClass, SortKey
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import LICENSES, BackfillReservation

_SOON = 0.001  # seconds; when a job that is past its end is taken to free its nodes


def plan(
    cluster: ClusterState,
    job: Job,
    rank: SortKey,
    job_class: JobClass,
    before: list[BackfillReservation],
    earliest: float = 0,
    until: float = inf,
) -> BackfillReservation | None:
    """The earliest that starts before `until`. Room grows only where something ends, so only there it looks again."""
    sched_class, node_table, tally = job_class.sched_class, cluster.node_table, _Tally(job_class.sched_class.resolved)
    for time, nodes in _releases(cluster, job, sched_class, before, max(earliest, cluster.now), until):
        outlook = AvailabilityWindow(cluster, job, sched_class, time, time + job_class.key.duration, before)
        if not sched_class.needs_no_licenses and outlook.licenses() is None:
            continue
        left = node_table.in_order(nodes & outlook.access.nodes & ~outlook.filled(), sched_class.required)
        for enough in (any, sum):  # first as soon as it may fit, and then with all the rest
            if (
                enough(tally.note(node, outlook.room(node)) for node in left)
                and not sched_class.required & ~tally.nodes
            ):
                if grant := outlook.grant(tally.nodes):
                    return plan_of(cluster, job, rank, job_class, outlook, grant)
                for node in node_table.in_order(tally.nodes & outlook.encumbered):  # it may since have come to overlap
                    tally.note(node, outlook.room(node))
    return None


class _Tally:
    """The nodes that had room when they were last looked at, and how much in all."""

    def __init__(self, demand: ResolvedRequest) -> None:
        self.nodes, self._least, self._missing = 0, demand.min_nodes, list(demand.totals)
        self._capacities: dict[Node, tuple[Amount, ...]] = {}

    def note(self, node: Node, room: NodeFit | None) -> bool:
        """Says whether a fit is worth trying."""
        if old := self._capacities.pop(node, None):
            self.nodes, self._missing = self.nodes ^ node.bit, list(map(add, self._missing, old))
        if not room:
            return False
        new = self._capacities[node] = room.capacity()
        self.nodes, self._missing = self.nodes | node.bit, list(map(sub, self._missing, new))
        return len(self._capacities) >= self._least and max(self._missing) <= 0


def _releases(
    cluster: ClusterState,
    job: Job,
    sched_class: SchedClass,
    before: list[BackfillReservation],
    earliest: float,
    until: float,
) -> Iterator[tuple[float, int]]:
    """The times at which room may grow, in order, each with the nodes where it may then be enough."""
    node_table, usable = cluster.node_table, sched_class.nodes & cluster.node_table.usable
    roomy = usable & node_table.with_at_least(sched_class.min_cpus, sched_class.min_gpus)
    if sched_class.depends_on_cotenants:  # its idle CPUs say little about a node
        cluster.timeline.catch_up(sched_class)
        roomy &= sched_class.unfilled | node_table.freed
    others = [(each.end, each.nodes) for each in (*before, *cluster.timeline.nominations.values())]
    others += [(time, -1) for time in reservation_access.access_change_times(cluster, job)]
    others.sort(reverse=True)
    later, free = max(earliest, cluster.now + _SOON), dict[Node, tuple[int, int]]()
    if earliest >= until:
        return
    yield earliest, roomy
    for end, other in chain(cluster.timeline.ends, [(inf, 0)]):
        while others and others[-1][0] <= end:
            time, nodes = others.pop()
            if max(time, later) >= until:
                return
            yield max(time, later), roomy & (nodes if sched_class.needs_no_licenses else -1)
        if max(end, later) >= until:
            return
        gained = 0
        for share in cluster.jobs[other].placement if other else ():
            if (node := node_table.nodes.get(share.node)) and node.bit & usable:
                cpus, devices = free.get(node) or (
                    node.resources.free.cpus.bit_count(),
                    node.resources.free.devices.bit_count(),
                )
                held = share.resources
                cpus, devices = free[node] = (
                    cpus + held.cpus.bit_count(),
                    devices + held.devices.bit_count() + len(held.fractions),
                )
                if cpus >= sched_class.min_cpus and devices >= sched_class.min_gpus:
                    gained |= node.bit
        roomy |= gained
        if not sched_class.needs_no_licenses and other in cluster.licenses.holders:
            yield max(end, later), roomy
        elif gained:
            yield max(end, later), gained


def plan_of(
    cluster: ClusterState, job: Job, rank: SortKey, job_class: JobClass, outlook: AvailabilityWindow, grant: Selection
) -> BackfillReservation:
    return plan_over(cluster, job, rank, job_class, outlook.start, outlook.end, grant)


def plan_over(
    cluster: ClusterState, job: Job, rank: SortKey, job_class: JobClass, start: float, end: float, grant: Selection
) -> BackfillReservation:
    nodes = cluster.node_table.nodes
    shares = {share.node: nodes[share.node].resources.node_class.consumed(share.resources) for share in grant.placement}
    bits = cluster.node_table.bitmap_of(shares)
    if grant.licenses:
        shares[LICENSES] = Resources(counters={item.name: item.count for item in grant.licenses})
    return BackfillReservation(job.id, rank, job_class, start, end, bits, shares, cluster.timeline.changes)
