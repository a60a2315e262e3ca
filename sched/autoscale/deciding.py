"""What to launch: first for MinNodes, then for the standing request, and then for the queue. It changes nothing.

A decision is made in slices. It notes what is free before it counts the jobs that wait, so a job that starts meanwhile
is never counted both as running and as waiting. Its steps hold only while the nodes and the queue are not made afresh.
"""

from typing import NamedTuple

from batchyard.sched.autoscale import wants
from batchyard.sched.autoscale.packing import MOST_WORK, Bin, Offer, Packing
from batchyard.sched.autoscale.wants import Want
from batchyard.sched.model.bitmaps import lowest_bits, set_bits
from batchyard.sched.model.elastic import Bundle, Unmet
from batchyard.sched.model.node import PowerState
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_LEAST_AT_ONCE = 5
RETURN_TIME = 10  # seconds after the controller's start in which a silent node is taken to be coming back


class Decision(NamedTuple):
    launches: list[tuple[int, str]]  # nodes, and why
    needed: int  # the nodes that must not go, even if they are idle
    unmet: list[Unmet]
    cramped: bool  # some of that is for MaxElasticNodes
    work: float


def allowance(running: int, starting: int) -> int:
    """How many more nodes of a type may be launched now."""
    return max(0, max(_LEAST_AT_ONCE, running) - starting)


def room(cluster: ClusterState) -> int:
    """Under MaxElasticNodes."""
    node_table, most = cluster.node_table, cluster.settings.max_elastic_nodes
    return (
        len(node_table.nodes)
        if most is None
        else most - (node_table.autoscaled & ~node_table.idle_powered_off).bit_count()
    )


def decide(cluster: ClusterState, standing: tuple[Bundle, ...]) -> Work[Decision]:
    node_table, kinds = cluster.node_table, cluster.config.node_types
    dormant = node_table.launchable
    offers = [
        Offer(kind, machine, nodes)
        for kind in kinds
        for machine, bits in node_table.node_classes.items()
        if (nodes := bits & dormant & node_table.of_type[kind.name])
    ]
    packing, live = Packing(cluster, offers, dormant, room(cluster)), alive(cluster)
    for kind in kinds:
        missing = kind.min_nodes - (live & node_table.of_type[kind.name]).bit_count()
        nodes = lowest_bits(packing.dormant & node_table.of_type[kind.name], min(missing, packing.room))
        packing.launch(nodes, f"for MinNodes={kind.min_nodes}")
    present = _present(cluster, live)
    # The standing request is a floor under the cluster's size, so what runs does not count against it.
    bins = _bins(cluster, present | dormant ^ packing.dormant, busy=0)
    yield from packing.pack((yield from wants.of_request(cluster, standing)), bins)
    bins = _bins(cluster, present | dormant ^ packing.dormant, node_table.with_jobs())
    yield from packing.pack((yield from wants.of_queue(cluster)), bins)
    unmet = []
    for want, count in packing.unmet:
        unmet.append(Unmet(want.describe(count), _why_unmet(cluster, want, packing)))
        yield
    if packing.work >= MOST_WORK:
        unmet.append(Unmet("the rest of the queue", "it is looked at once the jobs before it have started"))
    cramped = any(_is_cramped(want, packing) for want, _ in packing.unmet)
    return Decision(packing.launches, packing.used, unmet, cramped, packing.work)


def alive(cluster: ClusterState) -> int:
    """The types' nodes that are up or coming up, and will take jobs."""
    return sum(
        n.bit
        for n in cluster.node_table.launched_nodes()
        if n.power in (PowerState.ON, PowerState.STARTING) and not n.withheld
    )


def _present(cluster: ClusterState, live: int) -> int:
    node_table = cluster.node_table
    returning = (
        node_table.in_service & ~node_table.not_powered_on if cluster.now < cluster.boot_time + RETURN_TIME else 0
    )
    return node_table.usable | live & node_table.not_powered_on | returning


def _bins(cluster: ClusterState, nodes: int, busy: int) -> list[Bin]:
    """Busy nodes come first, and idle accelerators last, so that those stay for the jobs that need them."""
    node_table = cluster.node_table
    pools = (node_table.by_index[index].resources for index in set_bits(nodes & busy))
    bins = [Bin(1 << pool.index, pool.free) for pool in pools if pool.free.cpus]
    machines = sorted(
        node_table.node_classes, key=lambda machine: (len(machine.hardware.devices), machine.hardware.cpus)
    )
    return bins + [
        Bin(idle, each.healthy) for each in machines if (idle := node_table.node_classes[each] & nodes & ~busy)
    ]


def _is_cramped(want: Want, packing: Packing) -> bool:
    dormant = want.sched_class.nodes & want.allowed & packing.dormant
    return (
        want.sched_class.fits_when_idle
        and bool(dormant)
        and packing.room < dormant.bit_count()
        and not _names_busy(want, packing)
    )


def _names_busy(want: Want, packing: Packing) -> bool:
    return bool(want.sched_class.required & want.allowed & ~packing.dormant)


def _why_unmet(cluster: ClusterState, want: Want, packing: Packing) -> str:
    node_table, nodes = cluster.node_table, want.sched_class.nodes & cluster.node_table.autoscaled

    def types(bits: int) -> str:
        return ", ".join(name for name, members in node_table.of_type.items() if members & bits)

    if not nodes or not want.sched_class.fits_when_idle:
        return f"no node type of partition {want.sched_class.partition} fits it"
    if _names_busy(want, packing):
        return "it names nodes that are busy or out of service"
    if not nodes & want.allowed:
        return f"its time limit is beyond the MaxTime of {types(nodes)}, or those nodes are reserved"
    if resting := nodes & want.allowed & cluster.scaler.resting:
        return f"launches of {types(resting)} have failed, and are put off"
    if _is_cramped(want, packing):
        return f"MaxElasticNodes={cluster.settings.max_elastic_nodes} allows no more"
    return f"MaxNodes allows no more of {types(nodes & want.allowed)}"
