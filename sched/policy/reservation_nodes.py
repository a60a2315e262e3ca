"""Chooses the nodes, cores and devices of a reservation, and replacements for those that fail. It changes nothing.

Method. The administrator either names the nodes (Nodes=, which sets SPEC_NODES) or says how much is wanted (NodeCnt,
CoreCnt, TRES, or counts in Features). In the second case the amount becomes a `ResourceRequest`, and the allocator that
places jobs places it. The allocator is offered what the running jobs and the other reservations leave at the
reservation's times, in this order of preference:

    1. the nodes that the reservation has already, or that were named
    2. nodes that respond, and that no other reservation has then
    3. nodes that do not respond
    4. nodes of which another reservation has a part, or that it may overlap

Invariants, which are checked on the result however it was chosen. Two reservations whose times meet have no node, core,
device or license in common, unless one has OVERLAP or MAINT. No outside job may still be running on a reservation's
resources when it starts, unless it has IGNORE_JOBS or the job has agreed to be preempted (--signal=R:).
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from msgspec.structs import replace

from batchyard.conf.records import Amount, Gres
from batchyard.conf.values import hostlist
from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import Bits, NodeBitmap, union
from batchyard.sched.model.replies import BAD_LICENSE, BAD_NODE, BUSY, NOT_AVAILABLE, Refused
from batchyard.sched.model.reservations import (
    BAD_RESERVATION,
    FOLLOWING_FLAGS,
    Counts,
    Reservation,
    ReservationChanges,
    sorted_flags,
)
from batchyard.sched.model.resolved_request import ANY_NUMBER, AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import NodeAllocation, Placement, ResourceRequest, Resources
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node
from batchyard.sched.state.reservations import ResolvedReservation

_OVERLAP = "Requested reservation overlaps with another reservation"
_ALLOCATION_RULES = AllocationRules(by_core=True, pack=False, max_tasks_per_node=ANY_NUMBER)
_MAINTENANCE_HORIZON = 7 * 86400
# A change to any of these has the nodes chosen again.
_NODE_FIELDS = ("nodes", "node_count", "cores", "cores_per_node", "gres", "gres_per_node", "features", "partition")


class _Availability:
    """What the running jobs and the other reservations leave of the cluster, at the times of one reservation."""

    def __init__(self, cluster: ClusterState, record: Reservation, old: ResolvedReservation | None) -> None:
        now = cluster.now
        reservation = ResolvedReservation(record, cluster.node_table)
        others = (other for other in cluster.reservations.by_name.values() if other.name != reservation.name)
        self._cluster = cluster
        self._reservation = reservation
        self._simultaneous = [other for other in others if other.overlaps_in_time(reservation, now)]
        # Of those, the ones with which it may share nothing.
        self._exclusive = [other for other in self._simultaneous if not (reservation.may_overlap or other.may_overlap)]
        self._start = max(now, reservation.start_time(now))
        # Jobs that were once tolerated on its resources must not make every later update fail, unless it starts sooner.
        self._old = old if old and old.start_time(now) <= self._start else None

    def place(self, request: ResourceRequest, partial: bool, preferred: int, spare: int) -> Placement:
        """Place a request on the `preferred` nodes and then on `spare` ones. The result is empty if it does not fit.

        Unless the reservation is of `partial` nodes, a node must be wholly available.
        """
        node_table = self._cluster.node_table
        reserved = union(other.nodes for other in self._simultaneous)
        spare &= ~preferred
        unreserved = spare & ~reserved
        by_preference = preferred, unreserved & node_table.usable, unreserved & ~node_table.usable, spare & reserved

        def offers() -> Iterator[NodeResources]:
            for nodes in by_preference:
                for node in node_table.in_order(nodes):
                    resources = node.resources
                    taken = self._reserved_on(node) + self._busy_on(node)
                    if not taken:
                        yield resources.idle_copy()
                    elif partial:
                        left = resources.total.without(taken)
                        yield NodeResources(node.name, resources.index, resources.node_class, left)

        placement = fit(ResolvedRequest(request, _ALLOCATION_RULES), offers())
        if isinstance(placement, FitFailure) or len(placement) < request.min_nodes:
            return ()
        return tuple(replace(each, resources=replace(each.resources, memory=0)) for each in placement)

    def find_replacement(self, node: Node, part: NodeAllocation | None, spare: int) -> NodeAllocation | None:
        """Find a spare node to take the place of `node`, or of this part of it.

        The replacement must meet every term of the reservation's Features that the node meets.
        """
        constraint = parse_constraint(self._reservation.record.features)
        terms = (*constraint.alternatives, *(term for term, _ in constraint.node_counts))
        terms_met = [term for term in terms if term.matches(node.conf.hardware.features)]
        spare &= _nodes_matching(self._cluster, lambda features: all(term.matches(features) for term in terms_met))
        spare &= ~union(other.nodes for other in self._simultaneous if self._keeps_from_replacing(other))
        request = ResourceRequest(min_nodes=1, max_nodes=1, ntasks=0, ntasks_per_core=1)
        if part:
            cores = part.cpu_count // node.resources.node_class.threads
            gres = tuple(Gres(each.name, each.type, each.count) for each in part.gres)
            request = replace(request, ntasks=cores, gres_per_node=gres)
        placement = self.place(request, partial=bool(part), preferred=0, spare=spare)
        return placement[0] if placement else None

    def _keeps_from_replacing(self, other: ResolvedReservation) -> bool:
        """Whether another reservation's nodes are no replacements. Those of one with OVERLAP are, as a last resort.

        As in Slurm, maintenance counts only within a week. A reservation that repeats would meet any sooner or later.
        """
        if "MAINT" in other.flags:
            horizon = max(self._cluster.now, self._start) + _MAINTENANCE_HORIZON
            return not self._reservation.recurrence or other.start_time(self._cluster.now) < horizon
        return not other.partial_nodes and "OVERLAP" not in other.flags

    def check(self, record: Reservation) -> None:
        """Raise Refused unless the reservation's final nodes and licenses are available."""
        reservation = ResolvedReservation(record, self._cluster.node_table)
        for node in self._cluster.node_table.in_order(reservation.nodes):
            part = reservation.partial_nodes.get(node.name)
            if _conflicts(part, self._reserved_on(node)):
                raise Refused(_OVERLAP, f"{node.name} is reserved then; OVERLAP or MAINT would share it")
            if _conflicts(part, self._busy_on(node)):
                raise Refused(BUSY, f"a job may still run on {node.name} then; IGNORE_JOBS would let it")
        for name, count in record.licenses.items():
            unreserved = self._cluster.licenses.total.counters.get(name, 0)
            unreserved -= sum(other.record.licenses.get(name, 0) for other in self._exclusive)
            if count > unreserved:
                raise Refused(BAD_LICENSE, f"only {max(0, unreserved)} of {name} can be reserved then")
            had = self._old.record.licenses.get(name, 0) if self._old else 0
            if count > max(had, unreserved - self._licenses_busy(name)) and "IGNORE_JOBS" not in record.flags:
                raise Refused(BAD_LICENSE, f"jobs may still hold too many of {name} then; IGNORE_JOBS would let them")

    def _reserved_on(self, node: Node) -> list[Resources]:
        """Return what other reservations have of the node, and may not share."""
        there = (other for other in self._exclusive if other.nodes & node.bit)
        return [other.partial_nodes.get(node.name, node.resources.total) for other in there]

    def _busy_on(self, node: Node) -> list[Resources]:
        """Return the CPUs and devices that outside jobs may still hold on the node when the reservation starts."""
        cluster = self._cluster
        reservation = self._reservation
        if "IGNORE_JOBS" in reservation.flags:
            return []
        had = []
        if self._old and self._old.nodes & node.bit:
            had.append(self._old.partial_nodes.get(node.name, node.resources.node_class.total))
        busy = []
        for job_id in node.resources.holders:
            job = cluster.jobs[job_id]
            if cluster.timeline.end_of[job_id] <= self._start:
                continue
            if job.reservation == reservation.name or reservation.lends_to(job):
                continue
            for allocation in job.placement:
                if allocation.node == node.name:
                    # A device of which the job has a fraction is busy as a whole.
                    held = Resources(allocation.resources.cpus, devices=Bits(allocation.resources.touched_devices))
                    busy.append(held.without(had))
        return [held for held in busy if held.cpus or held.devices]

    def _licenses_busy(self, name: str) -> Amount:
        """Return how many of a license outside jobs may still hold then, beyond what their own reservations have."""
        cluster = self._cluster
        held_by_reservation: dict[str, Amount] = defaultdict(int)
        for job_id, licenses in cluster.licenses.holders.items():
            if cluster.timeline.end_of[job_id] > self._start:
                held_by_reservation[cluster.jobs[job_id].reservation] += licenses.counters.get(name, 0)
        held_by_reservation.pop(self._reservation.name, None)
        reserved = {other.name: other.record.licenses.get(name, 0) for other in self._exclusive}
        return sum(max(0, held - reserved.get(reservation, 0)) for reservation, held in held_by_reservation.items())


def _conflicts(part: Resources | None, taken: list[Resources]) -> bool:
    """Whether anything that is taken of a node is in the way of this part of it; None stands for the whole node."""
    return any(part is None or part.cpus & each.cpus or part.devices & each.devices for each in taken)


# Creating and updating


def assign_nodes(
    cluster: ClusterState, record: Reservation, old: ResolvedReservation | None, changes: ReservationChanges
) -> Reservation:
    """Return the record with the nodes that the changes ask for, or raise Refused. It keeps what nodes it can."""
    availability = _Availability(cluster, record, old)
    if any(getattr(changes, name) is not None for name in _NODE_FIELDS):
        record = _choose_nodes(cluster, availability, record, changes)
    flags = set(record.flags)
    if not record.nodes and not (record.licenses and "ANY_NODES" in flags):
        detail = "CoreCnt, Nodes, NodeCnt, TRES or a partition must be specified, or Licenses with ANY_NODES"
        raise Refused(BAD_NODE, detail)
    asks_for_part_nodes = "PART_NODES" in changes.flags or "+PART_NODES" in changes.flags
    if asks_for_part_nodes and not ("PART_NODES" in flags and _has_whole_partition(cluster, record)):
        raise Refused(BAD_RESERVATION, "PART_NODES flag requires specifying a Partition and ALL nodes")
    if "SPEC_NODES" in flags and flags & {"REPLACE", "REPLACE_DOWN"}:
        detail = (
            "REPLACE or REPLACE_DOWN flags should be used with the NodeCnt reservation option; do not specify Nodes"
        )
        raise Refused(BAD_NODE, detail)
    availability.check(record)
    return record


def _has_whole_partition(cluster: ClusterState, record: Reservation) -> bool:
    if not record.partition or "SPEC_NODES" not in record.flags:
        return False
    return cluster.node_table.bitmap_of(record.nodes) == all_nodes(cluster, record)


def _choose_nodes(
    cluster: ClusterState, availability: _Availability, record: Reservation, changes: ReservationChanges
) -> Reservation:
    """Work out which nodes are preferred and how many are wanted, and set the flags that say how they were given."""
    flags = set(record.flags)
    partial = bool(record.cores or record.gres or record.gres_per_node or changes.cores_per_node)
    preferred = cluster.node_table.bitmap_of(record.nodes)
    node_count = changes.node_count or 0
    gives_amount = bool(node_count or partial or parse_constraint(record.features).node_counts)

    if changes.nodes is not None or node_count or partial:
        flags -= FOLLOWING_FLAGS
    if changes.nodes == ():  # Nodes="": choose as many again, afresh
        flags.discard("SPEC_NODES")
        preferred = 0
        node_count = node_count or len(record.nodes)
    elif changes.nodes == ("ALL",) or (changes.nodes is None and flags & FOLLOWING_FLAGS):
        flags.add("SPEC_NODES")
        if not node_count and not partial:
            flags.discard("ALL_NODES")
            flags.add("PART_NODES" if record.partition else "ALL_NODES")
        preferred = all_nodes(cluster, record)
    elif changes.nodes:
        flags.add("SPEC_NODES")
        preferred = _change_node_list(cluster, preferred, changes.nodes)
    elif record.partition and not (preferred or gives_amount or record.licenses):  # a partition alone means all of it
        flags |= {"SPEC_NODES", "PART_NODES"}
        preferred = all_nodes(cluster, record)
    record = replace(record, flags=sorted_flags(flags))

    if "SPEC_NODES" in flags and not node_count and not partial:  # just the nodes that are named
        lacking = preferred & ~_nodes_matching(cluster, parse_constraint(record.features).matches)
        if lacking:
            raise Refused(NOT_AVAILABLE, f"{hostlist.compress(node_names(cluster, lacking))} lack {record.features}")
        return replace(record, nodes=node_names(cluster, preferred), partial_nodes=())
    if not (node_count or preferred or gives_amount):  # it has only licenses
        return record

    # The number of nodes stays as it is, unless a new total of cores, devices or features is to decide it.
    has_new_total = changes.cores or changes.gres or "*" in (changes.features or "")
    if "SPEC_NODES" in flags or not has_new_total:
        node_count = node_count or preferred.bit_count()
    if changes.cores_per_node:
        node_count = node_count or 1
        record = replace(record, cores=changes.cores_per_node * node_count)
    return _allocate(cluster, availability, record, node_count, partial, preferred)


def _allocate(
    cluster: ClusterState,
    availability: _Availability,
    record: Reservation,
    node_count: int,
    partial: bool,
    preferred: int,
) -> Reservation:
    """Have the allocator choose. With a `node_count` of 0 it takes as many nodes as the rest of the request needs."""
    node_table = cluster.node_table
    are_named = "SPEC_NODES" in record.flags
    spare = 0
    if not are_named or node_count > preferred.bit_count():
        default_partition = next((each.name for each in node_table.partitions.values() if each.default), "")
        record = replace(record, partition=record.partition or default_partition)
        partition_nodes = node_table.partition_nodes.get(record.partition, 0)
        spare = partition_nodes & node_table.in_service
        if not are_named:
            preferred &= partition_nodes
    request = ResourceRequest(
        min_nodes=node_count,
        max_nodes=node_count,
        ntasks=record.cores,  # one task stands for each core
        ntasks_per_core=1,
        constraint=record.features,
        gres_per_job=_as_gres(record.gres),
        gres_per_node=_as_gres(record.gres_per_node),
    )
    for alternative in parse_constraint(record.features).alternatives:
        suitable = _nodes_matching(cluster, alternative.matches)
        if placement := availability.place(request, partial, preferred & suitable, spare & suitable):
            nodes = tuple(allocation.node for allocation in placement)
            return replace(record, nodes=nodes, partial_nodes=placement if partial else ())
    where = f"partition {record.partition}" if spare else "the nodes named"
    raise Refused(BUSY, f"too little of {where} is suitable, in service, and free of jobs and reservations then")


def _change_node_list(cluster: ClusterState, nodes: NodeBitmap, words: tuple[str, ...]) -> NodeBitmap:
    """Names without signs replace the nodes. With signs they are added or removed."""
    if not any(word.startswith(("+", "-")) for word in words):
        nodes = 0
    for word in words:
        name = word.lstrip("+-")
        node = cluster.node_table.nodes.get(name)
        if not node:
            raise Refused(BAD_NODE, f"there is no node {name}")
        if word.startswith("-"):
            nodes &= ~node.bit
        else:
            nodes |= node.bit
    return nodes


def _as_gres(counts: Counts) -> tuple[Gres, ...]:
    gres = []
    for name_and_type, count in counts.items():
        name, _, gres_type = name_and_type.partition(":")
        gres.append(Gres(name, gres_type, count))
    return tuple(gres)


def all_nodes(cluster: ClusterState, record: Reservation) -> NodeBitmap:
    """Return what Nodes=ALL stands for: the nodes that have its features, in its partition if it has one."""
    nodes = _nodes_matching(cluster, parse_constraint(record.features).matches)
    if record.partition:
        nodes &= cluster.node_table.partition_nodes.get(record.partition, 0)
    return nodes


def node_names(cluster: ClusterState, nodes: NodeBitmap) -> tuple[str, ...]:
    return tuple(sorted((node.name for node in cluster.node_table.in_order(nodes)), key=hostlist.sort_key))


def _nodes_matching(cluster: ClusterState, matches: Callable[[Collection[str]], bool]) -> NodeBitmap:
    """Return the nodes whose features pass a test."""
    node_classes = cluster.node_table.node_classes
    return union(nodes for node_class, nodes in node_classes.items() if matches(node_class.hardware.features))


# Replacing


def nodes_to_replace(cluster: ClusterState, reservation: ResolvedReservation) -> NodeBitmap:
    """Return the reservation's nodes that are out of service; and under REPLACE, while it is active, those in use."""
    node_table = cluster.node_table
    nodes = reservation.nodes & ~node_table.in_service if reservation.replaces_down_nodes else 0
    if replaces_busy_nodes(reservation, cluster.now):
        nodes |= union(node.bit for node in node_table.in_order(reservation.nodes) if _is_in_use(reservation, node))
    return nodes


def replaces_busy_nodes(reservation: ResolvedReservation, now: float) -> bool:
    return "REPLACE" in reservation.flags and reservation.is_active(now)


def _is_in_use(reservation: ResolvedReservation, node: Node) -> bool:
    part = reservation.partial_nodes.get(node.name)
    return any(not part or held.cpus & part.cpus for held in node.resources.holders.values())


def replace_nodes(cluster: ClusterState, reservation: ResolvedReservation, unwanted: int) -> Reservation | None:
    """Return the record with as many of the unwanted nodes replaced as there are spare ones for; None if none is."""
    node_table = cluster.node_table
    record = reservation.record
    spare = node_table.partition_nodes.get(record.partition, 0) & node_table.usable
    spare &= ~reservation.nodes & ~cluster.reservations.replacement.on_probation
    if replaces_busy_nodes(reservation, cluster.now):  # or it would trade one busy node for another for ever
        spare = union(node.bit for node in node_table.in_order(spare) if not node.resources.holders)
    if not spare:
        return None

    # A replacement must be free of jobs, even if the reservation was made with IGNORE_JOBS.
    heeding_jobs = replace(record, flags=sorted_flags(reservation.flags - {"IGNORE_JOBS"}))
    availability = _Availability(cluster, heeding_jobs, None)
    nodes = reservation.nodes
    parts = {allocation.node: allocation for allocation in record.partial_nodes}
    irreplaceable: set[object] = set()  # the kinds of node or part for which a search has failed
    for node in node_table.in_order(unwanted):
        part = parts.get(node.name)
        kind = node.resources.node_class, (part.cpu_count, part.gres) if part else None
        if kind in irreplaceable:
            continue
        replacement = availability.find_replacement(node, part, spare & ~nodes)
        if not replacement:
            irreplaceable.add(kind)
            continue
        nodes = nodes & ~node.bit | node_table.nodes[replacement.node].bit
        if part:
            del parts[node.name]
            parts[replacement.node] = replacement
    if nodes == reservation.nodes:
        return None
    return replace(record, nodes=node_names(cluster, nodes), partial_nodes=tuple(parts.values()))
