"""Which type suits some work best. Lower scores are better."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from batchyard.conf.records import NodeType
from batchyard.sched.model.resources import Resources

Score = tuple[float, ...]


class Size(NamedTuple):
    devices: float
    cpus: float
    memory: float  # 0 where it is not counted


class Load(NamedTuple):
    size: Size  # of one job, on this kind of node
    jobs: int
    work: float  # of one job, on any


def size_of(resources: Resources, count_memory: bool) -> Size:
    devices = resources.devices.bit_count() + sum(float(part.amount) / part.whole for part in resources.fractions)
    return Size(devices, resources.cpus.bit_count(), resources.memory * count_memory)


def _waste(total: Size, free: Sequence[float]) -> Score:
    devices, cpus, memory = (round(left / whole, 6) if whole else 0 for left, whole in zip(free, total, strict=True))
    return devices, cpus + memory


def of_node(kind: NodeType, total: Size, loads: Sequence[Load]) -> tuple[Score, int]:
    """For one node that is filled with these in turn; and how many could be filled just so."""
    free, work, copies = list(total), 0.0, loads[0].jobs
    for size, jobs, each in loads:
        if taken := int(min(jobs, *((left + 1e-9) // need for left, need in zip(free, size, strict=True) if need))):
            free = [left - taken * need for left, need in zip(free, size, strict=True)]
            work, copies = work + taken * each, min(copies, jobs // taken)
    needless = bool(total.devices) and not loads[0].size.devices
    return (needless, round(kind.price / (work or 1), 9), *_waste(total, free), -work), copies


def of_nodes(nodes: Iterable[tuple[NodeType, Size, Size]]) -> Score:
    """For the nodes of one job, each with its total and the job's part. Few nodes come before little waste."""
    kinds, totals, parts = zip(*nodes, strict=True)
    total, used = (Size(*map(sum, zip(*sizes, strict=True))) for sizes in (totals, parts))
    free = [whole - part for whole, part in zip(total, used, strict=True)]
    return bool(total.devices) and not used.devices, sum(kind.price for kind in kinds), len(kinds), *_waste(total, free)
