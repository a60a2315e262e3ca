"""A job's request as a partition sees it: with that partition's defaults, and the nodes that could serve it."""

from collections.abc import Iterator

from msgspec.structs import replace

from batchyard.conf.constraint import parse_constraint
from batchyard.conf.records import PartitionConf
from batchyard.sched.allocator.demand import GPU, Demand
from batchyard.sched.allocator.fit import Misfit, fit
from batchyard.sched.allocator.machine import Pool
from batchyard.sched.allocator.price import Price
from batchyard.sched.allocator.room import Room
from batchyard.sched.model.resources import Request
from batchyard.sched.queue import Shape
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
    return (node.pool.emptied() for node in world.fleet.in_order(nodes, first))


def shape_of(world: World, partition: str, request: Request) -> Shape:
    if len(world.shapes) > _CACHED_SHAPES:
        world.shapes.clear()
    key = partition, request
    return world.shapes.get(key) or world.shapes.setdefault(key, _work_out(world, partition, request))


def _work_out(world: World, name: str, request: Request) -> Shape:
    fleet, partition = world.fleet, world.fleet.partitions[name]
    request = with_defaults(world, partition, request)
    rules = replace(world.rules, whole_cpus=True, whole_node=True) if request.exclusive == "NODE" else world.rules
    demand = Demand(request, rules)
    if partition.max_nodes and demand.min_nodes <= partition.max_nodes:
        demand.max_nodes, demand.wanted = (min(n, partition.max_nodes) for n in (demand.max_nodes, demand.wanted))
    nodes, preferred, prices = 0, 0, list[Price]()
    for machine, bits in fleet.kinds.items():
        room = Room(demand, Pool("", 0, machine))
        if demand.layout or not room.shortage:
            prices.append(room.price)
            nodes |= bits
            if request.prefer and parse_constraint(request.prefer).matches(machine.hardware.features):
                preferred |= bits
    required = fleet.bits(demand.required)
    nodes &= fleet.members[name] & ~fleet.bits(demand.excluded)
    if demand.allowed or len(demand.required) == demand.max_nodes:
        nodes &= fleet.bits(demand.allowed) | required
    shape = Shape(demand, name, partition.priority_tier, nodes, preferred & nodes, required)
    shape.least_cpus = min((price.cpus for price in prices), default=1)
    shape.least_gpus = min((price.gpus for price in prices), default=0)
    shape.fits = fits_within(world, shape, nodes)
    return shape


def fits_within(world: World, shape: Shape, usable: int) -> bool:
    """Whether it could run on these nodes, were they idle."""
    nodes = shape.nodes & usable
    if nodes == shape.nodes and shape.fits:
        return True
    if nodes != shape.fits_within[0]:
        shape.fits_within = nodes, not isinstance(fit(shape.demand, empty_pools(world, nodes, shape.required)), Misfit)
    return shape.fits_within[1]
