"""A job's request as a partition sees it: with that partition's defaults, and the nodes that could serve it."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.footprint import Footprint
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeClass, NodeResources
from batchyard.sched.allocator.switches import ResourcesOfNodes, SwitchSearch
from batchyard.sched.model.resolved_request import ANY_NUMBER, AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import Placement, ResourceRequest
from batchyard.sched.policy.defaults import partition_rules, with_defaults
from batchyard.sched.policy.oversubscribe import jobs_per_cpu
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import PlacementOption, SchedClass

_CACHED_SHAPES = 20_000
_CROWDINGS = 3  # a job that shares CPUs looks on every node for those with no job, then with one, and so on this far

# Limits of a partition that a sched_class can leave out. The first two are flags of a QOS.
MAX_NODES, MIN_NODES, MAX_MEMORY, MEMBERS = "PartitionMaxNodes", "PartitionMinNodes", "MaxMemPerNode", "Nodes"
_WITHOUT: dict[str, dict[str, object]] = {MAX_NODES: {"max_nodes": None}, MIN_NODES: {"min_nodes": 0}}


def idle_nodes(cluster: ClusterState, nodes: int, first: int) -> Iterator[NodeResources]:
    """As configured, so with any devices that are withdrawn."""
    return (
        NodeResources(node.name, node.resources.index, node.resources.node_class)
        for node in cluster.node_table.in_order(nodes, first)
    )


def choose_placement(
    cluster: ClusterState,
    sched_class: SchedClass,
    demand: ResolvedRequest,
    nodes: int,
    pools: ResourcesOfNodes,
    on_full: Callable[[NodeResources], object] = id,
) -> Placement | None:
    """On these nodes, and under a tree's switches if there is one."""
    if (tree := cluster.node_table.tree) and not (demand.max_nodes == 1 and sched_class.least_loaded):
        return SwitchSearch(tree, demand, nodes, sched_class.required, pools, on_full).run()
    placement = fit(demand, pools(nodes), on_full)
    return None if isinstance(placement, FitFailure) else placement


def _could_run(cluster: ClusterState, sched_class: SchedClass, nodes: int, pools: ResourcesOfNodes) -> bool:
    # An attempt that only joins a GPU in use improves on a later one.
    attempts = (attempt for attempt in reversed(sched_class.options) if not attempt.resolved.rules.only_shared_gpus)
    return any(choose_placement(cluster, sched_class, demand, suitable & nodes, pools) for suitable, demand in attempts)


def sched_class_of(
    cluster: ClusterState, partition: str, request: ResourceRequest, waived: tuple[str, ...] = ()
) -> SchedClass:
    if len(cluster.shapes) > _CACHED_SHAPES:
        cluster.shapes.clear()
    key = " ".join((partition, *waived)) if waived else partition, request
    return cluster.shapes.get(key) or cluster.shapes.setdefault(key, _work_out(cluster, partition, request, waived))


def _work_out(cluster: ClusterState, name: str, request: ResourceRequest, waived: tuple[str, ...]) -> SchedClass:
    node_table, partition = cluster.node_table, cluster.node_table.partitions[name]
    for limit in _WITHOUT.keys() & waived:
        partition = replace(partition, **_WITHOUT[limit])
    rules, shares = partition_rules(cluster, partition), jobs_per_cpu(partition, request)
    request = with_defaults(cluster, partition, rules, request)
    rules = replace(
        rules,
        max_cotenants=ANY_NUMBER if shares else None,
        max_mem_per_node=rules.max_mem_per_node * (MAX_MEMORY not in waived),
    )
    rules = replace(rules, whole_cpus=True, whole_node=True) if request.exclusive == "NODE" else rules
    least_loaded = partition.least_loaded or "cr_lln" in cluster.settings.select_parameters
    demand, prices = _demand(request, rules, partition), list[Footprint]()
    required = node_table.bitmap_of(demand.required)
    allowed = (-1 if MEMBERS in waived else node_table.partition_nodes[name]) & ~node_table.bitmap_of(demand.excluded)
    if demand.allowed or len(demand.required) == demand.max_nodes:
        allowed &= node_table.bitmap_of(demand.allowed) | required
    ways = []
    for constraint in [request.prefer] * bool(request.prefer) + [request.constraint]:
        plain = _demand(replace(request, constraint=constraint), rules, partition)
        suitable = {
            machine: bits for machine, bits in node_table.node_classes.items() if _suits(plain, machine, prices)
        }
        if node_table.tree and suitable and not plain.tasks_by_node:
            capacities = (NodeFit(plain, NodeResources("", 0, machine)).capacity() for machine in suitable)
            plain.max_per_node = tuple(map(max, zip(*capacities, strict=True)))
        for narrowed in _narrowings(plain, suitable, least_loaded):
            each = plain if narrowed is rules else _demand(plain.request, narrowed, partition)
            each.max_per_node = plain.max_per_node
            for variant in parse_constraint(constraint).alternatives:
                nodes = sum(bits for machine, bits in suitable.items() if variant.matches(machine.hardware.features))
                ways.append(PlacementOption(nodes & allowed, each))
    selections = map(node_table.matching_selector, request.select or ("",))
    attempts = [
        PlacementOption(nodes & chosen, each) for chosen in selections for nodes, each in ways if nodes & chosen
    ]
    sched_class = SchedClass(demand, partition, attempts, required)
    sched_class.least_loaded, sched_class.jobs_per_cpu = least_loaded, shares
    sched_class.depends_on_cotenants = bool(request.exclusive == "USER" or shares or rules.has_cpu_caps)
    sched_class.needs_no_licenses = not (request.licenses or request.licenses_per_task)
    sched_class.min_cpus = 0 if shares else min((price.cpus for price in prices), default=1)
    sched_class.min_gpus = min(
        (int(price.gpus) for price in prices if not any(n.fractional for n in demand.gres)), default=0
    )
    sched_class.fits_when_idle = _could_run(
        cluster, sched_class, -1, lambda nodes: idle_nodes(cluster, nodes, required)
    )
    return sched_class


def _demand(request: ResourceRequest, rules: AllocationRules, partition: PartitionConf) -> ResolvedRequest:
    demand = ResolvedRequest(request, rules)
    if partition.max_nodes and demand.min_nodes <= partition.max_nodes:
        demand.max_nodes, demand.target_nodes = (
            min(n, partition.max_nodes) for n in (demand.max_nodes, demand.target_nodes)
        )
    return demand


def _suits(demand: ResolvedRequest, machine: NodeClass, prices: list[Footprint]) -> bool:
    room = NodeFit(demand, NodeResources("", 0, machine))
    if suits := bool(demand.tasks_by_node or not room.shortage):
        prices.append(room.footprint)
    return suits


def _narrowings(demand: ResolvedRequest, machines: Iterable[NodeClass], least_loaded: bool) -> list[AllocationRules]:
    """Idle CPUs come first; then GPUs that are shared already, and then the smallest that have enough memory."""
    rules, least = demand.rules, demand.request.gpu_memory
    sizes = {device.memory for machine in machines for device in machine.hardware.devices if 0 < least <= device.memory}
    by_size = [*(replace(rules, max_gpu_memory=size) for size in sorted(sizes)[:-1]), rules]
    packs = any(need.fractional for need in demand.gres) and not (least_loaded or rules.least_loaded_shards)
    ways = [replace(each, only_shared_gpus=True) for each in by_size if packs] + by_size
    return [
        replace(each, max_cotenants=jobs) for jobs in range(_CROWDINGS) for each in ways if rules.max_cotenants
    ] + ways


def fits_within(cluster: ClusterState, sched_class: SchedClass, usable: int) -> bool:
    """Whether it could run on these nodes, were they idle."""

    def pools(bits: int) -> Iterator[NodeResources]:
        return (node.resources.idle_copy() for node in cluster.node_table.in_order(bits, sched_class.required))

    nodes, (tried, fitted) = sched_class.nodes & usable, sched_class.fits_within
    if fitted and not tried & ~nodes:  # more nodes cannot hurt, and they come one by one when a cluster starts
        return True
    if nodes != tried:
        sched_class.fits_within = nodes, _could_run(cluster, sched_class, nodes, pools)
    return sched_class.fits_within[1]
