"""The room that there is for a reservation, found with the allocator that places jobs."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from operator import or_

from msgspec.structs import replace

from batchyard.conf.records import Amount, Gres
from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.replies import BAD_LICENSE, BUSY, Refused
from batchyard.sched.model.resolved_request import ANY_NUMBER, AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import NodeAllocation, Placement, ResourceRequest, Resources
from batchyard.sched.policy.reservations.booking import ResolvedReservation
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

OVERLAPS = "Requested reservation overlaps with another reservation"
_RULES = AllocationRules(by_core=True, pack=False, max_tasks_per_node=ANY_NUMBER)


class Site:
    """What the jobs and the other reservations leave of the cluster, for the times of one reservation."""

    def __init__(self, cluster: ClusterState, booking: ResolvedReservation, old: ResolvedReservation | None) -> None:
        self._cluster, self._booking = cluster, booking
        others = (each for each in cluster.reservations.by_name.values() if each.name != booking.name)
        self._others = [each for each in others if each.coincides(booking, cluster.now)]
        self._rivals = [each for each in self._others if not (booking.overlaps or each.overlaps)]
        self._start = max(cluster.now, booking.window(cluster.now)[0])
        # Jobs that were let be on its nodes do not make every later update fail.
        self._old = old if old and old.window(cluster.now)[0] <= self._start else None

    def find(self, request: ResourceRequest, partial: bool, keep: int, spare: int) -> Placement:
        """Those in `keep` come first, and then those that respond and that no other reservation has."""
        node_table, taken = self._cluster.node_table, reduce(or_, (each.nodes for each in self._others), 0)
        spare &= ~keep
        groups = keep, spare & ~taken & node_table.usable, spare & ~taken & ~node_table.usable, spare & taken

        def pools() -> Iterator[NodeResources]:
            for node in (node for group in groups for node in node_table.in_order(group)):
                if held := self._reserved(node) + self._busy(node):
                    if partial:
                        yield NodeResources(
                            node.name,
                            node.resources.index,
                            node.resources.node_class,
                            node.resources.total.without(held),
                        )
                else:
                    yield node.resources.idle_copy()

        placement = fit(ResolvedRequest(request, _RULES), pools())
        if isinstance(placement, FitFailure) or len(placement) < request.min_nodes:
            return ()
        return tuple(replace(each, resources=replace(each.resources, memory=0)) for each in placement)

    def check(self, booking: ResolvedReservation) -> None:
        for node in self._cluster.node_table.in_order(booking.nodes):
            part = booking.parts.get(node.name)
            if _clash(part, self._reserved(node)):
                raise Refused(OVERLAPS, f"{node.name} is reserved then; OVERLAP or MAINT would share it")
            if _clash(part, self._busy(node)):
                raise Refused(BUSY, f"a job may still run on {node.name} then; IGNORE_JOBS would let it")
        for name, count in booking.record.licenses.items():
            left = self._cluster.licenses.total.counters.get(name, 0)
            left -= sum(each.record.licenses.get(name, 0) for each in self._rivals)
            if count > left:
                raise Refused(BAD_LICENSE, f"only {max(0, left)} of {name} can be reserved then")
            had = self._old.record.licenses.get(name, 0) if self._old else 0
            if count > max(had, left - self._in_use(name)) and "IGNORE_JOBS" not in booking.flags:
                raise Refused(BAD_LICENSE, f"jobs may still hold too many of {name} then; IGNORE_JOBS would let them")

    def stand_in(self, node: Node, part: NodeAllocation | None, spare: int) -> NodeAllocation | None:
        """A node that can take another's place, and is idle if the reservation has begun."""
        constraint, node_table = parse_constraint(self._booking.record.features), self._cluster.node_table
        tests = (*constraint.alternatives, *(each for each, _ in constraint.node_counts))
        met = [test for test in tests if test.matches(node.conf.hardware.features)]
        spare &= sum(
            bits
            for kind, bits in node_table.node_classes.items()
            if all(t.matches(kind.hardware.features) for t in met)
        )
        spare &= ~reduce(or_, (each.nodes for each in self._others if not each.parts), 0)
        cores = part.cpu_count // node.resources.node_class.threads if part else 0
        gres = tuple(Gres(each.name, each.type, each.count) for each in part.gres) if part else ()
        request = ResourceRequest(1, 1, ntasks=cores, ntasks_per_core=1, gres_per_node=gres)
        return next(iter(self.find(request, bool(part), 0, spare)), None)

    def _in_use(self, license: str) -> Amount:
        """Beyond what the reservations of its holders have."""
        cluster, held = self._cluster, defaultdict[str, Amount](int)
        for job, each in cluster.licenses.holders.items():
            if cluster.timeline.end_of[job] > self._start:
                held[cluster.jobs[job].reservation] += each.counters.get(license, 0)
        held.pop(self._booking.name, None)
        reserved = {each.name: each.record.licenses.get(license, 0) for each in self._rivals}
        return sum(max(0, count - reserved.get(name, 0)) for name, count in held.items())

    def _reserved(self, node: Node) -> list[Resources]:
        return [each.parts.get(node.name, node.resources.total) for each in self._rivals if each.nodes & node.bit]

    def _busy(self, node: Node) -> list[Resources]:
        cluster, booking, old = self._cluster, self._booking, self._old
        had = old.parts.get(node.name, node.resources.node_class.total) if old and old.nodes & node.bit else None
        if "IGNORE_JOBS" in booking.flags:
            return []
        jobs = (cluster.jobs[job] for job in node.resources.holders if cluster.timeline.end_of[job] > self._start)
        others = (job for job in jobs if job.reservation != booking.name and not booking.lends_to(job))
        held = (share.resources for job in others for share in job.placement if share.node == node.name)
        wholes = (_with_shared_devices(each).without([had] if had else []) for each in held)
        return [each for each in wholes if each.cpus or each.devices]


def _with_shared_devices(held: Resources) -> Resources:
    shared = reduce(or_, (1 << part.device for part in held.fractions), held.devices)
    return Resources(held.cpus, devices=Bits(shared))


def _clash(part: Resources | None, others: list[Resources]) -> bool:
    return any(part is None or part.cpus & each.cpus or part.devices & each.devices for each in others)
