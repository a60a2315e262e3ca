"""A reservation as the commands are told of it, and as the history keeps it."""

from msgspec.structs import replace

from batchyard.conf.values import hostlist
from batchyard.sched.model.reservations import ReservationInfo, ReservationOccurrence
from batchyard.sched.model.tres import TresCounts, add_gres
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.reservations import ResolvedReservation


def reservation_info(cluster: ClusterState, reservation: ResolvedReservation) -> ReservationInfo:
    now = cluster.now
    cores = 0
    cpus = 0
    for node in cluster.node_table.in_order(reservation.nodes):
        node_class = node.resources.node_class
        node_cpus = reservation.partial_nodes.get(node.name, node_class.total).cpus.bit_count()
        cpus += node_cpus
        cores += node_cpus // node_class.threads
    record = replace(reservation.record, start=reservation.start_time(now), end=reservation.end_time(now))
    return ReservationInfo(record, record.start <= now < record.end, cores, cpus)


def occurrence_of(cluster: ClusterState, reservation: ResolvedReservation) -> ReservationOccurrence:
    """Return its current or next occurrence."""
    info = reservation_info(cluster, reservation)
    record = info.record
    tres: TresCounts = {"cpu": info.cpus} if info.cpus else {}
    add_gres(tres, (item for allocation in record.partial_nodes for item in allocation.gres))
    tres |= {f"license/{name}": count for name, count in record.licenses.items()}
    return ReservationOccurrence(
        serial=record.serial,
        name=record.name,
        start=record.start,
        end=record.end,
        flags=record.flags,
        users=record.users,
        accounts=record.accounts,
        nodes=hostlist.compress(record.nodes),
        tres=tres,
    )
