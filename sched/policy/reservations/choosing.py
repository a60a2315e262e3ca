"""Works out which nodes, cores and devices a reservation is to have."""

from msgspec.structs import replace

from batchyard.conf.records import Gres
from batchyard.conf.values import hostlist
from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched.model.replies import BAD_NODE, BUSY, NOT_AVAILABLE, Refused
from batchyard.sched.model.reservations import Counts, Reservation, ReservationChanges
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.policy.reservations.booking import ResolvedReservation
from batchyard.sched.policy.reservations.editing import INVALID, in_order
from batchyard.sched.policy.reservations.site import Site
from batchyard.sched.state.cluster import ClusterState

_OF_NODES = ("nodes", "node_count", "cores", "cores_per_node", "gres", "gres_per_node", "features", "partition")


def _gres(counts: Counts) -> tuple[Gres, ...]:
    return tuple(Gres(*kind.partition(":")[::2], count) for kind, count in counts.items())


def _having(cluster: ClusterState, features: str) -> int:
    constraint = parse_constraint(features)
    return sum(
        bits
        for machine, bits in cluster.node_table.node_classes.items()
        if constraint.matches(machine.hardware.features)
    )


def everything(cluster: ClusterState, record: Reservation) -> int:
    """What Nodes=ALL stands for."""
    node_table = cluster.node_table
    nodes = (
        node_table.partition_nodes.get(record.partition, 0) if record.partition else (1 << len(node_table.nodes)) - 1
    )
    return nodes & _having(cluster, record.features)


def names(cluster: ClusterState, nodes: int) -> tuple[str, ...]:
    return tuple(sorted((node.name for node in cluster.node_table.in_order(nodes)), key=hostlist.sort_key))


def placed(
    cluster: ClusterState, record: Reservation, old: ResolvedReservation | None, changes: ReservationChanges
) -> Reservation:
    """With the nodes that the changes ask for. It keeps as many as it can of those that it has."""
    site = Site(cluster, ResolvedReservation(record, cluster.node_table), old)
    if any(getattr(changes, name) is not None for name in _OF_NODES):
        record = _chosen(cluster, site, record, changes)
    flags = set(record.flags)
    if not (record.nodes or (record.licenses and "ANY_NODES" in flags)):
        raise Refused(INVALID, "it needs Nodes, NodeCnt, CoreCnt, TRES or a partition, or Licenses with ANY_NODES")
    if "PART_NODES" in flags and not (record.partition and "ALL_NODES" in flags):
        raise Refused(INVALID, "PART_NODES needs PartitionName and Nodes=ALL")
    if "SPEC_NODES" in flags and flags & {"REPLACE", "REPLACE_DOWN"}:
        raise Refused(INVALID, "nodes that are named are never replaced; use NodeCnt")
    site.check(ResolvedReservation(record, cluster.node_table))
    return record


def _chosen(cluster: ClusterState, site: Site, record: Reservation, changes: ReservationChanges) -> Reservation:
    node_table, flags = cluster.node_table, set(record.flags)
    partial = bool(record.cores or record.gres or record.gres_per_node or changes.cores_per_node)
    keep, count = node_table.bitmap_of(record.nodes), changes.node_count or 0
    counted = bool(count or partial or parse_constraint(record.features).node_counts)
    if changes.nodes is not None or count:
        flags.discard("ALL_NODES")
    if changes.nodes == ():
        flags.discard("SPEC_NODES")
        keep, count = 0, count or len(record.nodes)
    elif changes.nodes == ("ALL",) or (not changes.nodes and "ALL_NODES" in flags):
        flags |= {"SPEC_NODES"} if count or partial else {"SPEC_NODES", "ALL_NODES"}
        keep = everything(cluster, record)
    elif changes.nodes:
        flags.add("SPEC_NODES")
        keep = _named(cluster, keep, changes.nodes)
    elif record.partition and not (keep or counted or record.licenses):
        flags |= {"SPEC_NODES", "ALL_NODES", "PART_NODES"}
        keep = everything(cluster, record)
    record = replace(record, flags=in_order(flags))
    if "SPEC_NODES" in flags and not (count or partial):
        if lacking := keep & ~_having(cluster, record.features):
            raise Refused(NOT_AVAILABLE, f"{hostlist.compress(names(cluster, lacking))} lack {record.features}")
        return replace(record, nodes=names(cluster, keep), parts=())
    if not (count or keep or counted):
        return record
    if "SPEC_NODES" in flags or not (changes.cores or changes.gres or "*" in (changes.features or "")):
        count = count or keep.bit_count()
    if changes.cores_per_node:
        record = replace(record, cores=changes.cores_per_node * (count := count or 1))
    if "SPEC_NODES" not in flags or count > keep.bit_count():
        default = next((each.name for each in node_table.partitions.values() if each.default), "")
        record = replace(record, partition=record.partition or default)
        spare = node_table.partition_nodes.get(record.partition, 0) & node_table.in_service
        keep &= -1 if "SPEC_NODES" in flags else node_table.partition_nodes.get(record.partition, 0)
    else:
        spare = 0
    request = ResourceRequest(count, count, ntasks=record.cores, ntasks_per_core=1, constraint=record.features)
    request = replace(request, gres_per_job=_gres(record.gres), gres_per_node=_gres(record.gres_per_node))
    for variant in parse_constraint(record.features).alternatives:
        suitable = sum(
            bits for machine, bits in node_table.node_classes.items() if variant.matches(machine.hardware.features)
        )
        if found := site.find(request, partial, keep & suitable, spare & suitable):
            return replace(record, nodes=tuple(share.node for share in found), parts=found if partial else ())
    where = f"partition {record.partition}" if spare else "the nodes named"
    raise Refused(BUSY, f"too little of {where} is suitable, in service, and free of jobs and reservations then")


def _named(cluster: ClusterState, nodes: int, words: tuple[str, ...]) -> int:
    nodes = nodes if any(word.startswith(("+", "-")) for word in words) else 0
    for word in words:
        if not (node := cluster.node_table.nodes.get(word.lstrip("+-"))):
            raise Refused(BAD_NODE, f"there is no node {word.lstrip('+-')}")
        nodes = nodes & ~node.bit if word[0] == "-" else nodes | node.bit
    return nodes
