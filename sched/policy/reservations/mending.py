"""Replaces the nodes of a reservation that are out of service, or under REPLACE, in use."""

from math import inf

from msgspec.structs import replace

from batchyard.sched.model.reservations import Reservation
from batchyard.sched.policy.reservations.booking import ResolvedReservation
from batchyard.sched.policy.reservations.choosing import names
from batchyard.sched.policy.reservations.editing import in_order
from batchyard.sched.policy.reservations.site import Site
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

_PROBATION = 10  # seconds before a node that has come back may stand in for another
_PAUSE_PER_NODE = 1e-3  # seconds between searches for spare nodes, while jobs come and go


class Mender:
    def __init__(self, cluster: ClusterState) -> None:
        self._cluster, self.usable = cluster, cluster.node_table.usable  # when it last looked
        self._returned, self._trusted_at = 0, inf
        self.next_search = inf  # the earliest, if it has a reason to search when a job changes

    def look(self) -> float:
        """Before each round of `mended`. Gives the time at which it wants another."""
        now, usable = self._cluster.now, self._cluster.node_table.usable
        if self._trusted_at <= now:
            self._returned, self._trusted_at = 0, inf
        if returned := usable & ~self.usable:
            self._returned, self._trusted_at = self._returned | returned, min(self._trusted_at, now + _PROBATION)
        self.usable, self.next_search = usable, inf
        return self._trusted_at

    def mended(self, booking: ResolvedReservation) -> Reservation | None:
        cluster, node_table = self._cluster, self._cluster.node_table
        unwanted = booking.nodes & ~node_table.in_service if booking.mends else 0
        if replenishes := "REPLACE" in booking.flags and booking.active(cluster.now):
            unwanted |= sum(node.bit for node in node_table.in_order(booking.nodes) if _in_use(booking, node))
        if unwanted or replenishes:
            self.next_search = cluster.now + len(node_table.nodes) * _PAUSE_PER_NODE
        spare = (
            node_table.partition_nodes.get(booking.record.partition, 0)
            & node_table.usable
            & ~self._returned
            & ~booking.nodes
        )
        if replenishes and unwanted:  # or it would trade one busy node for another for ever
            spare = sum(node.bit for node in node_table.in_order(spare) if not node.resources.holders)
        return _exchanged(cluster, booking, unwanted, spare) if unwanted and spare else None


def _in_use(booking: ResolvedReservation, node: Node) -> bool:
    part = booking.parts.get(node.name)
    return any(not part or held.cpus & part.cpus for held in node.resources.holders.values())


def _exchanged(cluster: ClusterState, booking: ResolvedReservation, unwanted: int, spare: int) -> Reservation | None:
    """As many as there are spare ones for."""
    node_table, record = cluster.node_table, booking.record
    site = Site(
        cluster,
        ResolvedReservation(replace(record, flags=in_order(set(record.flags) - {"IGNORE_JOBS"})), node_table),
        None,
    )
    nodes, parts, hopeless = booking.nodes, {share.node: share for share in record.parts}, set[object]()
    for node in node_table.in_order(unwanted):
        part = parts.get(node.name)
        if (kind := (node.resources.node_class, part and (part.cpu_count, part.gres))) in hopeless:
            continue
        if share := site.stand_in(node, part, spare & ~nodes):
            nodes ^= node.bit | node_table.nodes[share.node].bit
            parts |= {share.node: share} if parts.pop(node.name, None) else {}
        else:
            hopeless.add(kind)
    return None if nodes == booking.nodes else replace(record, nodes=names(cluster, nodes), parts=tuple(parts.values()))
