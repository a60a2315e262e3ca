"""A job's request as a partition sees it: with that partition's defaults, and the nodes that could serve it."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from batchyard.conf.records import PartitionConf
from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched.allocator.demand import ANY_NUMBER, Demand, Rules
from batchyard.sched.allocator.fit import Misfit, fit
from batchyard.sched.allocator.machine import Machine, Pool
from batchyard.sched.allocator.price import Price
from batchyard.sched.allocator.room import Room
from batchyard.sched.allocator.switches import Pools, Search
from batchyard.sched.model.resources import Placement, Request
from batchyard.sched.policy.defaults import partition_rules, with_defaults
from batchyard.sched.policy.sharing import jobs_per_cpu
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.shape import Attempt, Shape

_CACHED_SHAPES = 20_000
_CROWDINGS = 3  # a job that shares CPUs looks on every node for those with no job, then with one, and so on this far

# Limits of a partition that a shape can leave out. The first two are flags of a QOS.
MAX_NODES, MIN_NODES, MAX_MEMORY, MEMBERS = "PartitionMaxNodes", "PartitionMinNodes", "MaxMemPerNode", "Nodes"
_WITHOUT: dict[str, dict[str, object]] = {MAX_NODES: {"max_nodes": None}, MIN_NODES: {"min_nodes": 0}}


def idle_nodes(cluster: ClusterState, nodes: int, first: int) -> Iterator[Pool]:
    """As configured, so with any devices that are withdrawn."""
    return (Pool(node.name, node.pool.index, node.pool.machine) for node in cluster.node_table.in_order(nodes, first))


def choose_placement(
    cluster: ClusterState,
    shape: Shape,
    demand: Demand,
    nodes: int,
    pools: Pools,
    on_full: Callable[[Pool], object] = id,
) -> Placement | None:
    """On these nodes, and under a tree's switches if there is one."""
    if (tree := cluster.node_table.tree) and not (demand.max_nodes == 1 and shape.least_loaded):
        return Search(tree, demand, nodes, shape.required, pools, on_full).run()
    placement = fit(demand, pools(nodes), on_full)
    return None if isinstance(placement, Misfit) else placement


def _could_run(cluster: ClusterState, shape: Shape, nodes: int, pools: Pools) -> bool:
    # An attempt that only joins a GPU in use improves on a later one.
    attempts = (attempt for attempt in reversed(shape.attempts) if not attempt.demand.rules.joining)
    return any(choose_placement(cluster, shape, demand, suitable & nodes, pools) for suitable, demand in attempts)


def sched_class_of(cluster: ClusterState, partition: str, request: Request, waived: tuple[str, ...] = ()) -> Shape:
    if len(cluster.shapes) > _CACHED_SHAPES:
        cluster.shapes.clear()
    key = " ".join((partition, *waived)) if waived else partition, request
    return cluster.shapes.get(key) or cluster.shapes.setdefault(key, _work_out(cluster, partition, request, waived))


def _work_out(cluster: ClusterState, name: str, request: Request, waived: tuple[str, ...]) -> Shape:
    node_table, partition = cluster.node_table, cluster.node_table.partitions[name]
    for limit in _WITHOUT.keys() & waived:
        partition = replace(partition, **_WITHOUT[limit])
    rules, shares = partition_rules(cluster, partition), jobs_per_cpu(partition, request)
    request = with_defaults(cluster, partition, rules, request)
    rules = replace(
        rules, crowding=ANY_NUMBER if shares else None, most_memory=rules.most_memory * (MAX_MEMORY not in waived)
    )
    rules = replace(rules, whole_cpus=True, whole_node=True) if request.exclusive == "NODE" else rules
    least_loaded = partition.least_loaded or "cr_lln" in cluster.settings.select_parameters
    demand, prices = _demand(request, rules, partition), list[Price]()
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
        if node_table.tree and suitable and not plain.layout:
            capacities = (Room(plain, Pool("", 0, machine)).capacity() for machine in suitable)
            plain.most_per_node = tuple(map(max, zip(*capacities, strict=True)))
        for narrowed in _narrowings(plain, suitable, least_loaded):
            each = plain if narrowed is rules else _demand(plain.request, narrowed, partition)
            each.most_per_node = plain.most_per_node
            for variant in parse_constraint(constraint).alternatives:
                nodes = sum(bits for machine, bits in suitable.items() if variant.matches(machine.hardware.features))
                ways.append(Attempt(nodes & allowed, each))
    selections = map(node_table.matching_selector, request.select or ("",))
    attempts = [Attempt(nodes & chosen, each) for chosen in selections for nodes, each in ways if nodes & chosen]
    shape = Shape(demand, partition, attempts, required)
    shape.least_loaded, shape.jobs_per_cpu = least_loaded, shares
    shape.choosy = bool(request.exclusive == "USER" or shares or rules.capped)
    shape.plain = not (request.licenses or request.licenses_per_task)
    shape.least_cpus = 0 if shares else min((price.cpus for price in prices), default=1)
    shape.least_gpus = min((int(price.gpus) for price in prices if not any(n.shared for n in demand.needs)), default=0)
    shape.fits = _could_run(cluster, shape, -1, lambda nodes: idle_nodes(cluster, nodes, required))
    return shape


def _demand(request: Request, rules: Rules, partition: PartitionConf) -> Demand:
    demand = Demand(request, rules)
    if partition.max_nodes and demand.min_nodes <= partition.max_nodes:
        demand.max_nodes, demand.wanted = (min(n, partition.max_nodes) for n in (demand.max_nodes, demand.wanted))
    return demand


def _suits(demand: Demand, machine: Machine, prices: list[Price]) -> bool:
    room = Room(demand, Pool("", 0, machine))
    if suits := bool(demand.layout or not room.shortage):
        prices.append(room.price)
    return suits


def _narrowings(demand: Demand, machines: Iterable[Machine], least_loaded: bool) -> list[Rules]:
    """Idle CPUs come first; then GPUs that are shared already, and then the smallest that have enough memory."""
    rules, least = demand.rules, demand.request.gpu_memory
    sizes = {device.memory for machine in machines for device in machine.hardware.devices if 0 < least <= device.memory}
    by_size = [*(replace(rules, most_gpu_memory=size) for size in sorted(sizes)[:-1]), rules]
    packs = any(need.shared for need in demand.needs) and not (least_loaded or rules.least_loaded_shards)
    ways = [replace(each, joining=True) for each in by_size if packs] + by_size
    return [replace(each, crowding=jobs) for jobs in range(_CROWDINGS) for each in ways if rules.crowding] + ways


def fits_within(cluster: ClusterState, shape: Shape, usable: int) -> bool:
    """Whether it could run on these nodes, were they idle."""

    def pools(bits: int) -> Iterator[Pool]:
        return (node.pool.emptied() for node in cluster.node_table.in_order(bits, shape.required))

    nodes, (tried, fitted) = shape.nodes & usable, shape.fits_within
    if fitted and not tried & ~nodes:  # more nodes cannot hurt, and they come one by one when a cluster starts
        return True
    if nodes != tried:
        shape.fits_within = nodes, _could_run(cluster, shape, nodes, pools)
    return shape.fits_within[1]
