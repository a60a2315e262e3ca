"""One decision of the autoscaler: which nodes to launch, and which idle nodes are needed. It changes nothing.

Nodes are chosen first for MinNodes, then for the standing request, and then for the queue. Each stage counts the nodes
of the stages before it as present.

A decision is made in slices. It notes what is free before it counts the jobs that wait, so a job that starts meanwhile
is never counted both as running and as waiting. Its bitmaps hold only while the node table and the queue are not
rebuilt, so the caller wraps it in `restart_on_rebuild`.
"""

from typing import NamedTuple

from batchyard.sched.autoscale.demand import ScaleDemand, demand_of_queue, demand_of_standing_request
from batchyard.sched.autoscale.packing import MAX_EFFORT, BinPacker, LaunchOffer, NodeBin, PlannedLaunch
from batchyard.sched.model.bitmaps import NodeBitmap, lowest_bits, union
from batchyard.sched.model.elastic import ResourceBundle, UnmetDemand
from batchyard.sched.model.node import PowerState
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

RECONNECT_GRACE = 10  # seconds after the controller's start in which a silent node is assumed to be coming back


class ScaleDecision(NamedTuple):
    launches: list[PlannedLaunch]
    needed_nodes: NodeBitmap  # these must not be terminated, even if they are idle
    unmet: list[UnmetDemand]
    limited_by_max_elastic_nodes: bool  # some demand is unmet for that limit
    effort: float  # in calls of the allocator


def decide(cluster: ClusterState, standing_request: tuple[ResourceBundle, ...]) -> Work[ScaleDecision]:
    node_table = cluster.node_table
    packer = BinPacker(cluster, _launch_offers(cluster))
    live = live_nodes(cluster)

    for node_type in cluster.config.node_types:
        members = node_table.of_type[node_type.name]
        missing = node_type.min_nodes - (live & members).bit_count()
        nodes = lowest_bits(packer.launchable & members, min(missing, packer.launch_headroom))
        packer.plan_launch(nodes, f"for MinNodes={node_type.min_nodes}")

    # The standing request is a floor under the cluster's size, so for it every node counts as idle.
    present = _present_nodes(cluster, live)
    bins = _make_bins(cluster, present | packer.planned_nodes, busy=0)
    demands = yield from demand_of_standing_request(cluster, standing_request)
    yield from packer.pack(demands, bins)

    bins = _make_bins(cluster, present | packer.planned_nodes, busy=node_table.with_jobs())
    demands = yield from demand_of_queue(cluster)
    yield from packer.pack(demands, bins)

    unmet = []
    for demand, count in packer.unmet:
        unmet.append(UnmetDemand(demand.describe(count), _why_unmet(cluster, demand, packer)))
        yield
    if packer.effort >= MAX_EFFORT:
        unmet.append(UnmetDemand("the rest of the queue", "it is looked at once the jobs before it have started"))
    is_limited = any(_is_limited_by_max_elastic_nodes(demand, packer) for demand, _ in packer.unmet)
    return ScaleDecision(packer.launches, packer.used_nodes, unmet, is_limited, packer.effort)


def live_nodes(cluster: ClusterState) -> NodeBitmap:
    """The autoscaled nodes that are up or starting, and will take jobs."""
    return union(
        node.bit
        for node in cluster.node_table.launched_nodes()
        if node.power in (PowerState.ON, PowerState.STARTING) and not node.out_of_service
    )


def _present_nodes(cluster: ClusterState, live: NodeBitmap) -> NodeBitmap:
    """The nodes that can take jobs now or soon, with no further launch."""
    node_table = cluster.node_table
    starting = live & node_table.not_powered_on
    present = node_table.usable | starting
    if cluster.now < cluster.boot_time + RECONNECT_GRACE:
        present |= node_table.in_service & ~node_table.not_powered_on
    return present


def _launch_offers(cluster: ClusterState) -> list[LaunchOffer]:
    node_table = cluster.node_table
    offers = []
    for node_type in cluster.config.node_types:
        launchable = node_table.launchable & node_table.of_type[node_type.name]
        for node_class, members in node_table.node_classes.items():
            if members & launchable:
                offers.append(LaunchOffer(node_type, node_class, members & launchable))
    return offers


def _make_bins(cluster: ClusterState, nodes: NodeBitmap, busy: NodeBitmap) -> list[NodeBin]:
    """Busy nodes come first, and idle nodes with accelerators last, so that those stay for the jobs that need them."""
    node_table = cluster.node_table
    bins = []
    for node in node_table.nodes_of(nodes & busy):
        if node.resources.free.cpus:
            bins.append(NodeBin(node.bit, node.resources.free))
    smallest_first = sorted(node_table.node_classes, key=lambda each: (len(each.hardware.devices), each.hardware.cpus))
    for node_class in smallest_first:
        if idle := node_table.node_classes[node_class] & nodes & ~busy:
            bins.append(NodeBin(idle, node_class.healthy))
    return bins


def _is_limited_by_max_elastic_nodes(demand: ScaleDemand, packer: BinPacker) -> bool:
    if not demand.sched_class.fits_when_idle or _requires_unavailable_nodes(demand, packer):
        return False
    launchable = demand.sched_class.nodes & demand.allowed_nodes & packer.launchable
    return bool(launchable) and packer.launch_headroom < launchable.bit_count()


def _requires_unavailable_nodes(demand: ScaleDemand, packer: BinPacker) -> bool:
    return bool(demand.sched_class.required & demand.allowed_nodes & ~packer.launchable)


def _why_unmet(cluster: ClusterState, demand: ScaleDemand, packer: BinPacker) -> str:
    node_table = cluster.node_table
    nodes = demand.sched_class.nodes & node_table.autoscaled
    allowed = nodes & demand.allowed_nodes

    def types_of(bitmap: int) -> str:
        return ", ".join(name for name, members in node_table.of_type.items() if members & bitmap)

    if not nodes or not demand.sched_class.fits_when_idle:
        return f"no node type of partition {demand.sched_class.partition} fits it"
    if _requires_unavailable_nodes(demand, packer):
        return "it names nodes that are busy or out of service"
    if not allowed:
        return f"its time limit is beyond the MaxTime of {types_of(nodes)}, or those nodes are reserved"
    if in_backoff := allowed & cluster.autoscaler.nodes_in_backoff(node_table, cluster.now):
        return f"launches of {types_of(in_backoff)} have failed, and are put off"
    if _is_limited_by_max_elastic_nodes(demand, packer):
        return f"MaxElasticNodes={cluster.settings.max_elastic_nodes} allows no more"
    return f"MaxNodes allows no more of {types_of(allowed)}"
