"""Which node type suits some jobs best. A score is a tuple that is compared field by field, and lower is better."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from batchyard.conf.records import NodeType
from batchyard.sched.model.resources import Resources

_TOLERANCE = 1e-9  # for fractions of devices


class ResourceVector(NamedTuple):
    """Resources as plain amounts, with no regard to which CPUs or devices they are."""

    devices: float
    cpus: float
    memory: float  # 0 where memory is not counted

    @staticmethod
    def of(resources: Resources, count_memory: bool) -> "ResourceVector":
        fractions = sum(float(fraction.amount) / fraction.whole for fraction in resources.fractions)
        memory = resources.memory if count_memory else 0
        return ResourceVector(resources.devices.bit_count() + fractions, resources.cpus.bit_count(), memory)

    @staticmethod
    def total(vectors: Iterable["ResourceVector"]) -> "ResourceVector":
        return ResourceVector(*(sum(amounts) for amounts in zip(*vectors, strict=True)))

    def minus(self, other: "ResourceVector", times: int = 1) -> "ResourceVector":
        return ResourceVector(
            self.devices - times * other.devices, self.cpus - times * other.cpus, self.memory - times * other.memory
        )

    def times_holding(self, size: "ResourceVector") -> float:
        """How many times `size` fits into this."""
        return min((have + _TOLERANCE) // need for have, need in zip(self, size, strict=True) if need)


class JobsToPack(NamedTuple):
    size: ResourceVector  # of one job, on the node that is being scored
    job_count: int
    weight: float  # of one job, on any node


class SingleNodeScore(NamedTuple):
    has_needless_devices: bool  # the first job uses none of them
    price_per_weight: float
    wasted_devices: float  # as a fraction of the node's
    wasted_cpus_and_memory: float  # the sum of those two fractions
    negated_weight: float  # of the jobs that the node takes, so that more is better


class MultiNodeScore(NamedTuple):
    has_needless_devices: bool
    price: float
    node_count: int  # few nodes come before little waste
    wasted_devices: float
    wasted_cpus_and_memory: float


class NodeFill(NamedTuple):
    score: SingleNodeScore
    copies: int  # how many nodes the jobs would fill in just this way


class NodeOfJob(NamedTuple):
    node_type: NodeType
    total: ResourceVector
    used: ResourceVector


def score_single_node(node_type: NodeType, total: ResourceVector, jobs: Sequence[JobsToPack]) -> NodeFill:
    """Fill one new node of the type with these jobs, in turn, and score the result."""
    free = total
    weight = 0.0
    copies = jobs[0].job_count
    for each in jobs:
        taken = int(min(each.job_count, free.times_holding(each.size)))
        if taken:
            free = free.minus(each.size, taken)
            weight += taken * each.weight
            copies = min(copies, each.job_count // taken)
    waste = _free_fractions(total, free)
    score = SingleNodeScore(
        has_needless_devices=bool(total.devices) and not jobs[0].size.devices,
        price_per_weight=round(node_type.price / (weight or 1), 9),
        wasted_devices=waste.devices,
        wasted_cpus_and_memory=waste.cpus + waste.memory,
        negated_weight=-weight,
    )
    return NodeFill(score, copies)


def score_multi_node(nodes: Sequence[NodeOfJob]) -> MultiNodeScore:
    """Score the new nodes that one job would take."""
    total = ResourceVector.total(node.total for node in nodes)
    used = ResourceVector.total(node.used for node in nodes)
    waste = _free_fractions(total, total.minus(used))
    return MultiNodeScore(
        has_needless_devices=bool(total.devices) and not used.devices,
        price=sum(node.node_type.price for node in nodes),
        node_count=len(nodes),
        wasted_devices=waste.devices,
        wasted_cpus_and_memory=waste.cpus + waste.memory,
    )


def _free_fractions(total: ResourceVector, free: ResourceVector) -> ResourceVector:
    """They are rounded, so that equal waste compares as equal."""
    return ResourceVector(*(round(left / whole, 6) if whole else 0 for left, whole in zip(free, total, strict=True)))
