"""A job's request as a partition sees it: with that partition's defaults, and the nodes that could serve it."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from batchyard.conf.constraint import parse_constraint
from batchyard.conf.records import PartitionConf
from batchyard.sched.allocator.demand import GPU, Demand, Rules
from batchyard.sched.allocator.fit import Misfit, fit
from batchyard.sched.allocator.machine import Machine, Pool
from batchyard.sched.allocator.price import Price
from batchyard.sched.allocator.room import Room
from batchyard.sched.model.resources import Placement, Request
from batchyard.sched.scheduling.shape import Attempt, Shape
from batchyard.sched.world import World

_CACHED_SHAPES = 20_000


def with_defaults(world: World, partition: PartitionConf, request: Request) -> Request:
    sources = (partition, world.settings)
    gpus = bool(request.ntasks_per_gpu) or any(item.name == GPU and item.count for item in request.gres)
    if gpus and not (request.cpus_per_task or request.cpus_per_gpu):
        request = replace(request, cpus_per_gpu=next(filter(None, (s.default_cpus_per_gpu for s in sources)), 0))
    if (request.mem_per_node, request.mem_per_cpu, request.mem_per_gpu) == (None, None, None):
        defaults = [("mem_per_gpu", source.default_mem_per_gpu) for source in sources if gpus]
        for source in sources:
            defaults += [("mem_per_cpu", source.default_mem_per_cpu), ("mem_per_node", source.default_mem_per_node)]
        # As in Slurm: where memory is counted and nobody says how much, a job takes all that its nodes have.
        name, size = next((pair for pair in defaults if pair[1]), ("mem_per_node", 0))
        if size or world.rules.count_memory:
            request = replace(request, **{name: size})
    if partition.exclusive != "NO" and request.exclusive != "NODE":
        request = replace(request, exclusive=partition.exclusive)
    if partition.min_nodes > max(1, request.min_nodes) and not request.max_nodes:
        request = replace(request, min_nodes=partition.min_nodes)
    return request


def empty_pools(world: World, nodes: int, first: int) -> Iterator[Pool]:
    """As configured, so with any devices that are withdrawn."""
    return (Pool(node.name, node.pool.index, node.pool.machine) for node in world.fleet.in_order(nodes, first))


def place(shape: Shape, pools: Callable[[Attempt], Iterable[Pool]]) -> Placement | None:
    """Some placement, if there is one."""
    for attempt in shape.attempts:
        if attempt.demand.rules.joining:  # it only improves on a later attempt
            continue
        if not isinstance(placement := fit(attempt.demand, pools(attempt)), Misfit):
            return placement
    return None


def shape_of(world: World, partition: str, request: Request) -> Shape:
    if len(world.shapes) > _CACHED_SHAPES:
        world.shapes.clear()
    key = partition, request
    return world.shapes.get(key) or world.shapes.setdefault(key, _work_out(world, partition, request))


def _work_out(world: World, name: str, request: Request) -> Shape:
    fleet, partition = world.fleet, world.fleet.partitions[name]
    request = with_defaults(world, partition, request)
    rules = replace(world.rules, whole_cpus=True, whole_node=True) if request.exclusive == "NODE" else world.rules
    least_loaded = partition.least_loaded or "cr_lln" in world.settings.select_parameters
    demand, prices = _demand(request, rules, partition), list[Price]()
    required, allowed = fleet.bits(demand.required), fleet.members[name] & ~fleet.bits(demand.excluded)
    if demand.allowed or len(demand.required) == demand.max_nodes:
        allowed &= fleet.bits(demand.allowed) | required
    ways = []
    for constraint in [request.prefer] * bool(request.prefer) + [request.constraint]:
        plain = _demand(replace(request, constraint=constraint), rules, partition)
        suitable = {machine: bits for machine, bits in fleet.kinds.items() if _suits(plain, machine, prices)}
        for narrowed in _narrowings(plain, suitable, least_loaded):
            each = plain if narrowed is rules else _demand(plain.request, narrowed, partition)
            for variant in parse_constraint(constraint).variants:
                nodes = sum(bits for machine, bits in suitable.items() if variant.matches(machine.hardware.features))
                ways.append(Attempt(nodes & allowed, each))
    selections = map(fleet.selected, request.select or ("",))
    attempts = [Attempt(nodes & chosen, each) for chosen in selections for nodes, each in ways if nodes & chosen]
    shape = Shape(demand, partition, attempts, required)
    shape.least_loaded, shape.choosy = least_loaded, request.exclusive == "USER"
    shape.plain = not (request.licenses or request.licenses_per_task)
    shape.least_cpus = min((price.cpus for price in prices), default=1)
    shape.least_gpus = min((int(price.gpus) for price in prices if not any(n.shared for n in demand.needs)), default=0)
    shape.fits = place(shape, lambda attempt: empty_pools(world, attempt.nodes, required)) is not None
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
    """GPUs that are shared already come before whole ones, and the smallest that have enough memory before others."""
    rules, least = demand.rules, demand.request.gpu_memory
    sizes = {device.memory for machine in machines for device in machine.hardware.devices if 0 < least <= device.memory}
    by_size = [*(replace(rules, most_gpu_memory=size) for size in sorted(sizes)[:-1]), rules]
    packs = any(need.shared for need in demand.needs) and not (least_loaded or rules.least_loaded_shards)
    return [replace(each, joining=True) for each in by_size if packs] + by_size


def fits_within(world: World, shape: Shape, usable: int) -> bool:
    """Whether it could run on these nodes, were they idle."""

    def pools(attempt: Attempt) -> Iterator[Pool]:
        return (node.pool.emptied() for node in world.fleet.in_order(attempt.nodes & nodes, shape.required))

    if (nodes := shape.nodes & usable) != shape.fits_within[0]:
        shape.fits_within = nodes, place(shape, pools) is not None
    return shape.fits_within[1]
