"""Makes a SchedClass: a job's request as one partition sees it, with its defaults and the nodes that could serve it.

Method. The partition and the cluster give the request its defaults and its AllocationRules. The class then lists the
ways to place the job, best first. Each such PlacementOption is a set of nodes and a resolved request. They are ordered:

1. by selector: --select, and then each --fallback;
2. by features: --prefer, and then --constraint;
3. by preference among resources: idle CPUs, GPUs that are shared already, the smallest GPUs with enough memory;
4. by the alternatives of a constraint such as [rack1|rack2].

Nodes are tested by NodeClass, so the work does not grow with their number.

Invariant: what is worked out here depends only on the request and the configuration, and not on what is free. Equal
requests therefore share one class, which is cached until the configuration changes.
"""

from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from math import ceil
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Config, PartitionConf
from batchyard.conf.values.constraint import parse_constraint
from batchyard.conf.values.gres import GPU
from batchyard.sched.allocator.blocks import BlockSearch
from batchyard.sched.allocator.failure import FitFailure
from batchyard.sched.allocator.fit import fit
from batchyard.sched.allocator.footprint import Footprint
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeClass, NodeResources
from batchyard.sched.allocator.switches import ResourcesOfNodes, SwitchSearch
from batchyard.sched.model.bitmaps import ALL_BITS, NodeBitmap
from batchyard.sched.model.node import is_personal
from batchyard.sched.model.resolved_request import ANY_NUMBER, AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import Placement, ResourceRequest
from batchyard.sched.policy.oversubscribe import jobs_per_cpu
from batchyard.sched.policy.topology import is_exclusive_topo
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import IdleNodesFitResult, PlacementOption, SchedClass
from batchyard.sched.state.topology import Topology

_MAX_CACHED_CLASSES = 20_000
_COTENANT_LEVELS = 3  # a job that oversubscribes looks for CPUs with no job, then with one, then two, and then for any

# The limits of a partition that can be waived. A QOS has flags for the first two.
MAX_NODES = "PartitionMaxNodes"
MIN_NODES = "PartitionMinNodes"
MAX_MEMORY = "MaxMemPerNode"
MEMBERS = "Nodes"  # without it, the job may use any node of the cluster


def sched_class_of(
    cluster: ClusterState, partition: str, request: ResourceRequest, waived: tuple[str, ...] = ()
) -> SchedClass:
    """The class of the request in the partition, apart from the `waived` limits of that."""
    cache = cluster.sched_classes
    if len(cache) > _MAX_CACHED_CLASSES:
        cache.clear()
    key = (" ".join((partition, *waived)) if waived else partition, request)
    sched_class = cache.get(key)
    if not sched_class:
        sched_class = _build_sched_class(cluster, cluster.node_table.partitions[partition], request, waived)
        cache[key] = sched_class
    return sched_class


def _build_sched_class(
    cluster: ClusterState, partition: PartitionConf, request: ResourceRequest, waived: tuple[str, ...]
) -> SchedClass:
    if MAX_NODES in waived:
        partition = replace(partition, max_nodes=None)
    if MIN_NODES in waived:
        partition = replace(partition, min_nodes=0)
    exclusive_topo = is_exclusive_topo(partition, request)
    oversubscription = 0 if exclusive_topo else jobs_per_cpu(partition, request)
    rules = partition_rules(cluster, partition)
    request = _with_defaults(cluster, partition, rules, request)
    if oversubscription:
        rules = replace(rules, max_cotenants=ANY_NUMBER)
    if MAX_MEMORY in waived:
        rules = replace(rules, max_mem_per_node=0)
    if request.exclusive == "NODE" or partition.exclusive == "TOPO":
        rules = replace(rules, whole_cpus=True, whole_node=True)
    resolved = _resolve(request, rules, partition)
    required = cluster.node_table.bitmap_of(resolved.required)
    topology = cluster.node_table.topology_of(partition.name)
    least_loaded = partition.least_loaded or "cr_lln" in cluster.settings.select_parameters

    options: list[PlacementOption] = []
    footprints: list[Footprint] = []
    for constraint in (request.prefer, request.constraint) if request.prefer else (request.constraint,):
        constrained = _resolve(replace(request, constraint=constraint), rules, partition)
        suitable = _suitable_node_classes(cluster, constrained, topology)
        options += _placement_options(constrained, partition, suitable, least_loaded)
        footprints += [node_fit.footprint for node_fit in suitable.fits]
    options = _on_allowed_nodes(cluster, options, _allowed_nodes(cluster, partition, resolved, waived), request.select)

    sched_class = SchedClass(resolved, partition, topology, options, required)
    if exclusive_topo:
        sched_class.exclusive_topo = True
        sched_class.nodes = topology.with_leaves_of(sched_class.nodes)
    sched_class.least_loaded = least_loaded
    sched_class.jobs_per_cpu = oversubscription
    sched_class.depends_on_cotenants = bool(request.exclusive == "USER" or oversubscription or rules.has_cpu_caps)
    sched_class.needs_no_licenses = not (request.licenses or request.licenses_per_task)
    sched_class.min_cpus = 0 if oversubscription else min((footprint.cpus for footprint in footprints), default=1)
    if not any(gres.fractional for gres in resolved.gres):
        sched_class.min_gpus = min((int(footprint.gpus) for footprint in footprints), default=0)
    placement = place_on(cluster, sched_class, ALL_BITS, lambda nodes: idle_nodes(cluster, nodes, required))
    sched_class.fits_when_idle = placement is not None
    return sched_class


def _resolve(request: ResourceRequest, rules: AllocationRules, partition: PartitionConf) -> ResolvedRequest:
    """Resolve the request, and cut its range of node counts down to the partition's MaxNodes."""
    resolved = ResolvedRequest(request, rules)
    if partition.max_nodes and resolved.min_nodes <= partition.max_nodes:
        resolved.max_nodes = min(resolved.max_nodes, partition.max_nodes)
        resolved.target_nodes = min(resolved.target_nodes, partition.max_nodes)
    return resolved


# Placement options


class _SuitableNodes(NamedTuple):
    """The nodes that could each take a part of a request, were they idle."""

    by_class: dict[NodeClass, int]  # the bitmap of each class's nodes
    fits: list[NodeFit]  # how the request fits an idle node of each of those classes


def _suitable_node_classes(cluster: ClusterState, resolved: ResolvedRequest, topology: Topology) -> _SuitableNodes:
    """Under a tree or blocks, this also tells `resolved` the most that any one of these nodes could take."""
    suitable = _SuitableNodes({}, [])
    for node_class, nodes in cluster.node_table.node_classes.items():
        node_fit = NodeFit(resolved, NodeResources("", 0, node_class))
        if resolved.tasks_by_node or not node_fit.shortage:
            suitable.by_class[node_class] = nodes
            suitable.fits.append(node_fit)
    if topology.steers_placement and suitable.fits and not resolved.tasks_by_node:
        capacities = [node_fit.capacity() for node_fit in suitable.fits]
        resolved.max_per_node = tuple(max(amounts) for amounts in zip(*capacities, strict=True))
    return suitable


def _placement_options(
    resolved: ResolvedRequest, partition: PartitionConf, suitable: _SuitableNodes, least_loaded: bool
) -> Iterator[PlacementOption]:
    """The options for one constraint, by preference among resources and then by the constraint's alternatives."""
    for rules in _rules_by_preference(resolved, suitable.by_class, least_loaded):
        narrowed = resolved if rules is resolved.rules else _resolve(resolved.request, rules, partition)
        narrowed.max_per_node = resolved.max_per_node
        for alternative in parse_constraint(resolved.request.constraint).alternatives:
            matching = 0
            for node_class, nodes in suitable.by_class.items():
                if alternative.matches(node_class.hardware.features):
                    matching |= nodes
            yield PlacementOption(matching, narrowed)


def _rules_by_preference(
    resolved: ResolvedRequest, node_classes: Iterable[NodeClass], least_loaded: bool
) -> list[AllocationRules]:
    """Narrower versions of the request's rules, the most preferred first. The rules themselves come last."""
    rules = resolved.rules

    # The smallest GPUs that have enough memory come first.
    needed = resolved.request.gpu_memory
    sizes = {device.memory for each in node_classes for device in each.hardware.devices if 0 < needed <= device.memory}
    preferences = [replace(rules, max_gpu_memory=size) for size in sorted(sizes)[:-1]]
    preferences.append(rules)

    # It matters more to put a fraction on a GPU that is shared already.
    spreads_fractions = least_loaded or rules.least_loaded_shards
    if any(gres.fractional for gres in resolved.gres) and not spreads_fractions:
        preferences = [replace(each, only_shared_gpus=True) for each in preferences] + preferences

    # It matters most to get the CPUs with the fewest other jobs.
    if rules.max_cotenants:
        less_shared = [replace(each, max_cotenants=jobs) for jobs in range(_COTENANT_LEVELS) for each in preferences]
        preferences = less_shared + preferences
    return preferences


def _allowed_nodes(
    cluster: ClusterState, partition: PartitionConf, resolved: ResolvedRequest, waived: tuple[str, ...]
) -> int:
    """The nodes of the partition that --exclude and --nodelist leave."""
    node_table = cluster.node_table
    allowed = ALL_BITS if MEMBERS in waived else node_table.partition_nodes[partition.name]
    allowed &= ~node_table.bitmap_of(resolved.excluded)
    if resolved.allowed or len(resolved.required) == resolved.max_nodes:
        allowed &= node_table.bitmap_of(resolved.allowed) | node_table.bitmap_of(resolved.required)
    return allowed


def _on_allowed_nodes(
    cluster: ClusterState, options: list[PlacementOption], allowed: int, selectors: tuple[str, ...]
) -> list[PlacementOption]:
    """The options on the allowed nodes of each selector in turn. Those that are left with no nodes are dropped."""
    narrowed = []
    for selector in selectors or ("",):
        selected = allowed & cluster.node_table.matching_selector(selector)
        for option in options:
            if nodes := option.nodes & selected:
                narrowed.append(PlacementOption(nodes, option.resolved))
    return narrowed


# Placing a class


def choose_placement(
    cluster: ClusterState,
    sched_class: SchedClass,
    resolved: ResolvedRequest,
    nodes: NodeBitmap,
    resources_of: ResourcesOfNodes,
    on_full: Callable[[NodeResources], object] = id,
) -> Placement | None:
    """Place one option's request on these nodes, as the topology of its partition demands."""
    topology = sched_class.topology
    wants_least_loaded_node = resolved.max_nodes == 1 and sched_class.least_loaded
    if topology.tree and not wants_least_loaded_node:
        return SwitchSearch(topology.tree, resolved, nodes, sched_class.required, resources_of, on_full).run()
    if topology.blocks and not wants_least_loaded_node:
        return BlockSearch(topology.blocks, resolved, nodes, sched_class.required, resources_of, on_full).run()
    outcome = fit(resolved, resources_of(nodes), on_full)
    return None if isinstance(outcome, FitFailure) else outcome


def place_on(
    cluster: ClusterState, sched_class: SchedClass, nodes: NodeBitmap, resources_of: ResourcesOfNodes
) -> Placement | None:
    """Some placement of the class on these nodes, without regard to its preferences."""
    for option in reversed(sched_class.options):  # the widest options come last
        if option.resolved.rules.only_shared_gpus:  # it fits only where a later option does too
            continue
        if placement := choose_placement(cluster, sched_class, option.resolved, option.nodes & nodes, resources_of):
            return placement
    return None


def idle_nodes(cluster: ClusterState, nodes: NodeBitmap, first: NodeBitmap) -> Iterator[NodeResources]:
    """The nodes as they are configured, so with any devices that are withdrawn. Those in `first` come first."""
    for node in cluster.node_table.in_order(nodes, first):
        yield NodeResources(node.name, node.resources.index, node.resources.node_class)


def fits_within(cluster: ClusterState, sched_class: SchedClass, usable: NodeBitmap) -> bool:
    """Whether the class could run on these nodes, with the devices that they have now, were they idle."""

    def idle_resources_of(nodes: NodeBitmap) -> Iterator[NodeResources]:
        return (node.resources.idle_copy() for node in cluster.node_table.in_order(nodes, sched_class.required))

    nodes = sched_class.nodes & usable
    if last := sched_class.last_idle_fit:
        if last.nodes == nodes:
            return last.fits
        lost_nodes = last.nodes & ~nodes
        if last.fits and not lost_nodes:  # more nodes cannot hurt, and they come one by one at a start
            return True
    fits = bool(place_on(cluster, sched_class, nodes, idle_resources_of))
    sched_class.last_idle_fit = IdleNodesFitResult(nodes, fits)
    return fits


# What the partition and the cluster add to a request


class MemoryLimits(NamedTuple):
    """MaxMemPerCPU and MaxMemPerNode, in MiB; 0 is no limit."""

    per_cpu: int
    per_node: int


def memory_limits(cluster: ClusterState, partition: PartitionConf) -> MemoryLimits:
    """A partition that sets either limit overrides both of the cluster's."""
    source = partition if partition.max_mem_per_cpu or partition.max_mem_per_node else cluster.settings
    return MemoryLimits(source.max_mem_per_cpu or 0, source.max_mem_per_node or 0)


def min_gpu_share(cluster: ClusterState, partition: PartitionConf) -> Decimal:
    return cluster.settings.min_gpu_share if partition.min_gpu_share is None else partition.min_gpu_share


def partition_rules(cluster: ClusterState, partition: PartitionConf) -> AllocationRules:
    """The cluster's rules, with the partition's limits and its own SelectTypeParameters."""
    rules = cluster.rules
    select_parameters = cluster.settings.select_parameters
    count_memory = rules.count_memory
    if partition.select_parameters and rules.by_core and not rules.whole_node:  # only where cores are handed out
        select_parameters = (partition.select_parameters,)
        count_memory = partition.select_parameters.endswith("memory")
    limits = memory_limits(cluster, partition)
    return replace(
        rules,
        by_socket=any(flag.startswith("cr_socket") for flag in select_parameters),
        count_memory=count_memory,
        max_cpus_per_node=partition.max_cpus_per_node,
        max_cpus_per_socket=partition.max_cpus_per_socket,
        max_mem_per_node=limits.per_node,
        max_mem_per_cpu=limits.per_cpu,
        min_gpu_share=min_gpu_share(cluster, partition),
    )


def _with_defaults(
    cluster: ClusterState, partition: PartitionConf, rules: AllocationRules, request: ResourceRequest
) -> ResourceRequest:
    has_gpus = bool(request.ntasks_per_gpu) or any(item.name == GPU and item.count for item in request.gres)
    if has_gpus and not (request.cpus_per_task or request.cpus_per_gpu):
        cpus_per_gpu = partition.default_cpus_per_gpu or cluster.settings.default_cpus_per_gpu
        request = replace(request, cpus_per_gpu=cpus_per_gpu or 0)
    if request.mem_per_node is None and request.mem_per_cpu is None and request.mem_per_gpu is None:
        request = _with_default_memory(cluster, partition, rules, request, has_gpus)
    if rules.by_core and "cr_one_task_per_core" in cluster.settings.select_parameters:
        request = replace(request, ntasks_per_core=request.ntasks_per_core or 1)
    if partition.exclusive != "NO" and request.exclusive != "NODE":
        request = replace(request, exclusive=partition.exclusive)
    if partition.min_nodes > max(1, request.min_nodes) and not request.max_nodes:
        request = replace(request, min_nodes=partition.min_nodes)
    return within_max_mem_per_cpu(request, rules.max_mem_per_cpu)


def _with_default_memory(
    cluster: ClusterState, partition: PartitionConf, rules: AllocationRules, request: ResourceRequest, has_gpus: bool
) -> ResourceRequest:
    """For a request that names no memory. DefMemPerGPU comes first, and the partition comes before the cluster."""
    default_per_gpu = partition.default_mem_per_gpu or cluster.settings.default_mem_per_gpu
    if has_gpus and default_per_gpu:
        return replace(request, mem_per_gpu=default_per_gpu)
    for source in (partition, cluster.settings):
        if source.default_mem_per_cpu:
            return replace(request, mem_per_cpu=source.default_mem_per_cpu)
        if source.default_mem_per_node:
            return replace(request, mem_per_node=source.default_mem_per_node)
    if not rules.count_memory or _is_users_own_machine(cluster.config):
        return request

    # As in Slurm: where memory is counted and nobody says how much, a job takes all that its nodes have.
    if not (rules.max_mem_per_node or rules.max_mem_per_cpu):
        return replace(request, mem_per_node=0)
    # Under a limit, it takes all that it may have and that every node of the partition could give.
    partition_nodes = cluster.node_table.partition_nodes[partition.name]
    node_classes = [each for each, nodes in cluster.node_table.node_classes.items() if nodes & partition_nodes]
    if rules.max_mem_per_node:
        sizes = [each.total.memory for each in node_classes]
        return replace(request, mem_per_node=min([rules.max_mem_per_node, *sizes]))
    sizes = [max(1, each.total.memory // each.hardware.cpus) for each in node_classes]
    return replace(request, mem_per_cpu=min([rules.max_mem_per_cpu, *sizes]))


def _is_users_own_machine(config: Config) -> bool:
    """There a job that names no memory holds none, as the user's other programs do, and so never waits for any.

    An ordinary user's virtual cluster serves only them too, but it stands in for a real one and keeps Slurm's rule.
    """
    if not is_personal(config.settings):
        return False
    has_virtual_nodes = any(node.hostname != node.name for node in config.nodes)
    return not has_virtual_nodes


def within_max_mem_per_cpu(request: ResourceRequest, max_mem_per_cpu: int) -> ResourceRequest:
    """A request for more memory per CPU than MaxMemPerCPU becomes one for the same memory over more CPUs."""
    mem_per_cpu = request.mem_per_cpu or 0
    if not 0 < max_mem_per_cpu < mem_per_cpu:
        return request
    factor = ceil(mem_per_cpu / max_mem_per_cpu)
    request = replace(request, mem_per_cpu=ceil(mem_per_cpu / factor))
    if request.cpus_per_gpu:
        return replace(request, cpus_per_gpu=min(ANY_NUMBER, factor * request.cpus_per_gpu))
    return replace(request, cpus_per_task=min(ANY_NUMBER, factor * (request.cpus_per_task or 1)))
