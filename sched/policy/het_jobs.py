"""Heterogeneous jobs: which are admitted, and how their components are fitted beside each other.

Each component is a job, with its own request, partitions and limits. To fit several requests at once is a packing
problem, so `place_together` is greedy. It places the components one by one, first those with the fewest nodes to choose
from. Each gets nodes of its own if it can, as in Slurm, and is otherwise put beside the earlier ones. If one finds no
room, it is moved to the front and all are tried again, since an earlier one may have taken what only this one can use.

Admission and the scheduler both go by `place_together`, so a job that is admitted starts on an idle cluster.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from batchyard.conf.values.dependency import SINGLETON
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.bitmaps import ALL_BITS, NO_BITS, NodeBitmap, union
from batchyard.sched.model.job import MAX_HET_COMPONENTS, Identity, JobSpec
from batchyard.sched.model.replies import BAD_ARGUMENT, BAD_ARRAY, BAD_LICENSE, NOT_AVAILABLE, Refused
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.spec_fields import with_spec_fields
from batchyard.sched.policy import admission, limits, partitions
from batchyard.sched.policy.sched_classes import idle_nodes, place_on
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.sched_class import SchedClass

_MAX_ORDERS = 4  # in which the components are tried


# Admission


def admit_components(cluster: ClusterState, requested: Sequence[JobSpec], owner: Identity) -> list[JobSpec]:
    """Admit a job with one component or more. Each is admitted as any job is, and then all are checked together."""
    if len(requested) > 1:
        _check_options(requested)
    leader = admission.admit(cluster, requested[0], owner, requested[0].is_submitted_held)
    specs = [leader]
    for spec in requested[1:]:
        specs.append(admission.admit(cluster, as_later_component(spec, leader), owner, spec.is_submitted_held))
    if len(specs) > 1:
        if cluster.limits.active:
            limits.admit_together(cluster, specs, owner)
        if not any(spec.is_submitted_held for spec in specs):
            _require_fit_together(cluster, specs)
    return specs


def _check_options(specs: Sequence[JobSpec]) -> None:
    if len(specs) > MAX_HET_COMPONENTS:
        raise Refused(BAD_ARGUMENT, f"a heterogeneous job has at most {MAX_HET_COMPONENTS} components")
    if any(spec.array for spec in specs):
        raise Refused(BAD_ARRAY, "an array cannot be heterogeneous")
    if any(spec.retry for spec in specs):
        raise Refused(BAD_ARGUMENT, "a heterogeneous job cannot be retried")
    for spec in specs[1:]:
        if spec.request.licenses or spec.request.licenses_per_task:
            raise Refused(BAD_LICENSE, "only the first component of a heterogeneous job may ask for licenses")


def as_later_component(spec: JobSpec, leader: JobSpec) -> JobSpec:
    """The leader decides what concerns the job as a whole: its kind, whether it is requeued, and who is told of it."""
    dependencies = spec.dependencies
    if SINGLETON in dependencies.items:  # it would wait for its own leader
        if SINGLETON not in leader.dependencies.items:
            raise Refused(BAD_ARGUMENT, "give the singleton dependency to the first component of a heterogeneous job")
        other_items = () if dependencies.any else tuple(item for item in dependencies.items if item != SINGLETON)
        dependencies = replace(dependencies, items=other_items, any=False)
    return replace(
        spec, kind=leader.kind, requeue=leader.requeue, dependencies=dependencies, mail_types=(), notify=False
    )


def _require_fit_together(cluster: ClusterState, specs: list[JobSpec]) -> None:
    known = cluster.node_table.partitions
    # Labels may change, and the wait for switches ends, so neither refuses.
    specs = [with_spec_fields(spec, {"select": (), "switches": 0}) for spec in specs]
    choices = [[partitions.sched_class_in(cluster, spec, known[name]) for name in spec.partitions] for spec in specs]
    # A component that fits nowhere by itself was admitted to wait, as for a partition's limits to be raised.
    each_fits = all(any(each.fits_when_idle for each in classes) for classes in choices)
    if each_fits and not fit_together_when_idle(cluster, choices, ALL_BITS):
        raise Refused(NOT_AVAILABLE, "each component fits by itself, but the nodes have no room for all at once")


# Placing


class OnNodes(Protocol):
    @property
    def nodes(self) -> NodeBitmap: ...


Placed = TypeVar("Placed", bound=OnNodes)


def place_together(
    choices: list[list[SchedClass]], place: Callable[[int, NodeBitmap, list[Placed]], Placed | None]
) -> list[Placed] | None:
    """Place all the components, and return them by offset; or None.

    `choices` has the classes of each. `place` gets a component's offset, the nodes that it may use, and the components
    that were placed before it.
    """
    count = len(choices)
    required = [union(sched_class.required for sched_class in classes) for classes in choices]
    required_by_any = union(required)
    candidate_counts = [union(sched_class.nodes for sched_class in classes).bit_count() for classes in choices]
    order = sorted(range(count), key=candidate_counts.__getitem__)
    for _ in range(_MAX_ORDERS):
        placed: dict[int, Placed] = {}
        for het_offset in order:
            earlier = list(placed.values())
            taken = union(each.nodes for each in earlier) | (required_by_any & ~required[het_offset])
            result = place(het_offset, ~taken, earlier)
            if not result and taken:
                result = place(het_offset, ALL_BITS, earlier)
            if not result:
                break
            placed[het_offset] = result
        if len(placed) == count:
            return [placed[het_offset] for het_offset in range(count)]
        if not placed:  # the first finds no room even by itself
            return None
        order.insert(0, order.pop(len(placed)))
    return None


class _IdlePlacement(NamedTuple):
    nodes: NodeBitmap
    by_node: dict[str, Resources]


def fit_together_when_idle(cluster: ClusterState, choices: list[list[SchedClass]], usable: NodeBitmap) -> bool:
    """Whether the components could all run on these nodes, were those idle. Each may take any of its classes."""

    def place(het_offset: int, nodes: NodeBitmap, earlier: list[_IdlePlacement]) -> _IdlePlacement | None:
        for sched_class in choices[het_offset]:
            if placed := _place_on_idle_nodes(cluster, sched_class, nodes & usable, earlier):
                return placed
        return None

    return place_together(choices, place) is not None


def _place_on_idle_nodes(
    cluster: ClusterState, sched_class: SchedClass, nodes: NodeBitmap, earlier: list[_IdlePlacement]
) -> _IdlePlacement | None:
    def resources_of(offered: NodeBitmap) -> Iterator[NodeResources]:
        for node in idle_nodes(cluster, offered, sched_class.required):
            for holder, placed in enumerate(earlier):
                if held := placed.by_node.get(node.name):
                    node.hold(holder, replace(held, cpus=NO_BITS) if sched_class.jobs_per_cpu else held)
            yield node

    placement = place_on(cluster, sched_class, nodes & sched_class.nodes, resources_of)
    if not placement:
        return None
    by_node = {allocated.node: allocated.resources for allocated in placement}
    return _IdlePlacement(cluster.node_table.bitmap_of(by_node), by_node)
