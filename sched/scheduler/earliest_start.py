"""Finds the earliest time at which a job is sure of its resources, if every running job uses all its time.

Method: room grows only where something ends: a running job, an earlier backfill reservation, or an advance reservation.
The search goes through those times in order. At each it looks again only at the nodes that gain something, and keeps a
running total of their capacities. The allocator is asked only when that total could be enough.

Without backfill, the result is only an estimate for users. No job then passes an earlier one, so each job ahead holds
all the nodes that it could use until its own start, as in the main pass.

Nothing is changed here. The caller decides whether the reservation goes on the timeline.
"""

from collections.abc import Iterator
from itertools import chain
from math import inf
from operator import add, sub

from msgspec import Struct

from batchyard.sched.allocator.node_fit import NodeCapacity
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap
from batchyard.sched.model.job import Job
from batchyard.sched.model.resources import Resources, Selection
from batchyard.sched.policy import reservation_access
from batchyard.sched.scheduler.availability import AvailabilityWindow
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.pending_queue import QueueEntry
from batchyard.sched.state.sched_class import SchedClass
from batchyard.sched.state.timeline import LICENSES, BackfillReservation

SOON = 0.001  # seconds from now, at which a job that is past its end is taken to free its nodes


def earliest_reservation(
    cluster: ClusterState,
    job: Job,
    entry: QueueEntry,
    ahead: list[BackfillReservation],
    not_before: float = 0,
    until: float = inf,
) -> BackfillReservation | None:
    """The earliest reservation that fits beside those `ahead`, if there is one that starts before `until`."""
    node_table = cluster.node_table
    sched_class = entry.job_class.sched_class
    duration = entry.job_class.key.duration
    total = _CapacityTotal(sched_class)
    holders = [] if cluster.settings.backfill else ahead
    for release in _releases(cluster, job, sched_class, ahead, max(not_before, cluster.now), until):
        window = AvailabilityWindow(cluster, job, sched_class, release.time, release.time + duration, ahead)
        if not sched_class.needs_no_licenses and window.lacks_licenses():
            continue
        candidates = release.nodes & window.access.nodes & ~window.exhausted_nodes()
        for holder in holders:
            if holder.start > release.time:
                candidates &= ~holder.job_class.node_set.nodes
        unseen = node_table.in_order(candidates, sched_class.required)
        # The allocator is asked as soon as the nodes may be enough, and then once more with all the rest.
        for stop_when_enough in (True, False):
            if not total.update(window, unseen, stop_when_enough):
                continue
            if selection := window.choose(total.nodes):
                return new_reservation(cluster, job, entry, selection, window.start, window.end)
            # The total was too hopeful: since a node was looked at, the window may have come to overlap a reservation.
            contested = node_table.in_order(total.nodes & window.contested_nodes())
            total.update(window, contested, stop_when_enough=False)
    return None


def new_reservation(
    cluster: ClusterState, job: Job, entry: QueueEntry, selection: Selection, start: float, end: float
) -> BackfillReservation:
    by_node = {}
    nodes = 0
    for allocation in selection.placement:
        node = cluster.node_table.nodes[allocation.node]
        by_node[node.name] = node.resources.node_class.consumed(allocation.resources)
        nodes |= node.bit
    if selection.licenses:
        by_node[LICENSES] = Resources(counters={item.name: item.count for item in selection.licenses})
    changes = cluster.timeline.changes
    reservation = BackfillReservation(job.id, entry.sort_key, entry.job_class, start, end, nodes, by_node, changes)
    sched_class = entry.job_class.sched_class
    if sched_class.exclusive_topo:
        reservation.blocked = sched_class.topology.with_leaves_of(nodes)
        reservation.blocked_names = frozenset(node.name for node in cluster.node_table.nodes_of(reservation.blocked))
    return reservation


class _CapacityTotal:
    """The nodes that had room for a part of the job when they were last looked at, and what they lack together."""

    def __init__(self, sched_class: SchedClass) -> None:
        self.nodes = 0
        self._sched_class = sched_class
        self._missing = list(sched_class.resolved.totals)
        self._capacities: dict[Node, NodeCapacity] = {}

    def update(self, window: AvailabilityWindow, nodes: Iterator[Node], stop_when_enough: bool) -> bool:
        """Looks at these nodes again. Returns whether one of them had room while the total was enough for the job."""
        was_enough = False
        for node in nodes:
            if old := self._capacities.pop(node, None):
                self.nodes &= ~node.bit
                self._missing = list(map(add, self._missing, old))
            node_fit = window.node_fit(node)
            if not node_fit:
                continue
            capacity = self._capacities[node] = node_fit.capacity()
            self.nodes |= node.bit
            self._missing = list(map(sub, self._missing, capacity))
            if len(self._capacities) >= self._sched_class.resolved.min_nodes and max(self._missing) <= 0:
                was_enough = True
                if stop_when_enough:
                    break
        return was_enough and not self._sched_class.required & ~self.nodes


class _Release(Struct, order=True):
    """A time at which room may grow."""

    time: float
    nodes: NodeBitmap  # on which it may then be enough


def _releases(
    cluster: ClusterState,
    job: Job,
    sched_class: SchedClass,
    ahead: list[BackfillReservation],
    first: float,
    until: float,
) -> Iterator[_Release]:
    """From the time `first` and before `until`, in order: merges the running jobs' ends with the reservations' ends."""
    if first >= until:
        return
    timeline = cluster.timeline
    free_counts = _FreeCounts(cluster, sched_class)
    yield _Release(first, free_counts.nodes_with_enough)

    reservations = (*ahead, *timeline.nominations.values())
    reservation_ends = [_Release(each.end, each.nodes | each.blocked) for each in reservations]
    reservation_ends += [_Release(time, ALL_BITS) for time in reservation_access.access_change_times(cluster, job)]
    if not cluster.settings.backfill:  # a job that starts stops holding nodes
        reservation_ends += [_Release(each.start, each.job_class.node_set.nodes) for each in ahead]
    reservation_ends.sort(reverse=True)
    soonest = max(first, cluster.now + SOON)
    needs_licenses = not sched_class.needs_no_licenses  # any end may free those, and so make every node of use

    def with_dependent_nodes(freed: NodeBitmap) -> NodeBitmap:
        """Under --exclusive=topo, a node that is freed may be all that kept the job off the others of its leaf."""
        return sched_class.topology.with_leaves_of(freed) if sched_class.exclusive_topo else freed

    after_the_last_job = inf, 0
    for job_end, job_id in chain(timeline.ends, [after_the_last_job]):
        while reservation_ends and reservation_ends[-1].time <= job_end:
            ended = reservation_ends.pop()
            time = max(ended.time, soonest)
            if time >= until:
                return
            nodes = ALL_BITS if needs_licenses else with_dependent_nodes(ended.nodes)
            yield _Release(time, nodes & free_counts.nodes_with_enough)
        time = max(job_end, soonest)
        if time >= until:
            return
        gained = free_counts.release(cluster.jobs[job_id])
        if sched_class.exclusive_topo or job_id in cluster.node_table.blocked_by_job:
            freed = cluster.node_table.blocked_by_job.get(job_id) or cluster.allocations[job_id].nodes
            gained |= with_dependent_nodes(freed) & free_counts.nodes_with_enough
        if needs_licenses and job_id in cluster.licenses.holders:
            yield _Release(time, free_counts.nodes_with_enough)
        elif gained:
            yield _Release(time, gained)


class _FreeCounts:
    """Counts each node's free CPUs and devices as running jobs end, to rule nodes out without the allocator."""

    def __init__(self, cluster: ClusterState, sched_class: SchedClass) -> None:
        node_table = cluster.node_table
        self._nodes = node_table.nodes
        self._sched_class = sched_class
        self._usable = sched_class.nodes & node_table.usable
        self._counts: dict[Node, tuple[int, int]] = {}  # of CPUs and of devices, where some job has ended
        self.nodes_with_enough = self._usable & node_table.with_at_least(sched_class.min_cpus, sched_class.min_gpus)
        if sched_class.depends_on_cotenants:  # then a node's idle CPUs say little
            sched_class.full_nodes.catch_up(cluster.timeline.freed_log)
            self.nodes_with_enough &= sched_class.nodes_not_known_full | node_table.freed

    def release(self, job: Job) -> int:
        """Counts the job as ended. Returns those of its nodes that then have enough."""
        gained = 0
        for allocation in job.placement:
            node = self._nodes.get(allocation.node)
            if not node or not node.bit & self._usable:
                continue
            free = node.resources.free
            held = allocation.resources
            cpus, devices = self._counts.get(node) or (free.cpus.bit_count(), free.devices.bit_count())
            cpus += held.cpus.bit_count()
            devices += held.devices.bit_count() + len(held.fractions)
            self._counts[node] = cpus, devices
            if cpus >= self._sched_class.min_cpus and devices >= self._sched_class.min_gpus:
                gained |= node.bit
        self.nodes_with_enough |= gained
        return gained
