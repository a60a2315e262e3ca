"""The gauges of one node, and of a set of nodes."""

from collections import Counter
from collections.abc import Iterator
from operator import add, attrgetter
from typing import NamedTuple

from batchyard.conf.values.gres import SHARED_GRES
from batchyard.daemon.slurmctld.metrics.gauges import MIB, Gauge
from batchyard.sched.core import Core
from batchyard.sched.model.calls import ListNodes
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import NodeInfo

_STATES = {
    "alloc": "ALLOCATED",
    "cloud": "CLOUD",
    "completing": "COMPLETING",
    "down": "DOWN",
    "drain": "DRAIN",
    "drained": "DRAINED",
    "draining": "DRAINING",
    "dyn_normal": "DYNAMIC_NORM",
    "fail": "FAIL",
    "future": "FUTURE",
    "idle": "IDLE",
    "maint": "MAINTENANCE",
    "mixed": "MIXED",
    "noresp": "NOT_RESPONDING",
    "power_down": "POWER_DOWN",
    "power_up": "POWER_UP",
    "powered_down": "POWERED_DOWN",
    "powering_down": "POWERING_DOWN",
    "powering_up": "POWERING_UP",
    "resv": "RESERVED",
    "unknown": "UNKNOWN",
}
_BUSY = frozenset({"ALLOCATED", "MIXED", "COMPLETING"})


class Amounts(NamedTuple):
    """Of one node, or added up. Memory is in bytes."""

    nodes: int = 0
    cpus: int = 0
    cpus_held: int = 0
    cpus_idle: int = 0
    memory: int = 0
    memory_for_jobs: int = 0
    memory_held: int = 0
    memory_free: int = 0
    gpus: float = 0
    gpus_held: float = 0
    gpus_withdrawn: int = 0
    gpus_metered: int = 0
    gpus_busy: float = 0
    gpus_held_idle: int = 0
    gpu_memory_used: int = 0


def amounts(node: NodeInfo) -> Amounts:
    hardware, used = node.conf.hardware, node.used_gres
    gpus = {position: each for position, each in enumerate(hardware.devices) if each.name == "gpu"}
    taken = {index for each in used if each.name in ("gpu", *SHARED_GRES) for index in each.indexes}
    metered = [use for use in node.facts.use if use.device in gpus and "NOT_RESPONDING" not in node.state]
    return Amounts(
        nodes=1,
        cpus=hardware.cpus,
        cpus_held=node.used_cpus,
        cpus_idle=hardware.cpus - node.used_cpus,
        memory=hardware.memory * MIB,
        memory_for_jobs=(hardware.memory - hardware.reserved_memory) * MIB,
        memory_held=node.used_memory * MIB,
        memory_free=node.facts.free_memory * MIB,
        gpus=len(gpus) + sum(float(each.count) for each in hardware.counters if each.name == "gpu"),
        gpus_held=sum(each.gpus for each in used),
        gpus_withdrawn=sum(bool(each.fault) for each in gpus.values()),
        gpus_metered=sum(use.busy is not None for use in metered),
        gpus_busy=sum(use.busy or 0 for use in metered) / 100,
        gpus_held_idle=sum(bool(use.idle_since) and gpus[use.device].index in taken for use in metered),
        gpu_memory_used=sum(use.memory or 0 for use in metered) * MIB,
    )


class Nodes:
    def __init__(self) -> None:
        self.states, self.sum = Counter[str](), Amounts()

    def add(self, node: NodeInfo, own: Amounts) -> None:
        self.states.update(node.state)
        if "DRAIN" in node.state:
            self.states["DRAINED" if _BUSY.isdisjoint(node.state) else "DRAINING"] += 1
        self.sum = Amounts(*map(add, self.sum, own))


def each_node(core: Core) -> Iterator[NodeInfo]:
    return (node for part in core.list_nodes(Identity(0, 0), ListNodes()) for node in part.nodes)


def _in_state(word: str, state: str) -> Gauge[Nodes]:
    return Gauge(f"slurm_{{}}nodes_{word}", f"Nodes that are {state}", lambda nodes: nodes.states[state])


# The field, its name for one node, its name for a partition, and the help.
_AMOUNTS = (
    ("cpus", "slurm_node_cpus", "slurm_partition_cpus", "CPUs"),
    ("cpus", "slurm_node_cpus_effective", "slurm_partition_nodes_cpus_efctv", "CPUs that jobs may use"),
    ("cpus_held", "slurm_node_cpus_alloc", "slurm_partition_nodes_cpus_alloc", "CPUs that jobs hold"),
    ("cpus_idle", "slurm_node_cpus_idle", "slurm_partition_nodes_cpus_idle", "CPUs that no job holds"),
    ("memory", "slurm_node_memory_bytes", "slurm_partition_nodes_mem_tot", "Bytes of memory"),
    ("memory_for_jobs", "slurm_node_memory_effective_bytes", "slurm_partition_nodes_mem_avail", "Bytes for jobs"),
    ("memory_held", "slurm_node_memory_alloc_bytes", "slurm_partition_nodes_mem_alloc", "Bytes that jobs hold"),
    ("memory_free", "slurm_node_memory_free_bytes", "slurm_partition_nodes_mem_free", "Bytes that the kernel has free"),
    ("gpus", "slurm_node_gpus", "slurm_partition_gpus", "GPUs"),
    ("gpus_held", "slurm_node_gpus_alloc", "batchyard_partition_gpus_alloc", "GPUs that jobs hold"),
    *(
        (field, f"batchyard_node_{word}", f"batchyard_partition_{word}", help)
        for field, word, help in (
            ("gpus_withdrawn", "gpus_withdrawn", "GPUs that are withdrawn for a fault"),
            ("gpus_metered", "gpus_metered", "GPUs whose driver tells how busy they are"),
            ("gpus_busy", "gpus_busy", "The sum of the shares of their time that GPUs are busy"),
            ("gpus_held_idle", "gpus_alloc_idle", "GPUs that jobs hold and leave idle"),
            ("gpu_memory_used", "gpu_memory_used_bytes", "Bytes in use on GPUs"),
        )
    ),
)

STATE_GAUGES: list[Gauge[Nodes]] = [
    Gauge("slurm_{}nodes", "Nodes", lambda nodes: nodes.sum.nodes),
    *(_in_state(*row) for row in _STATES.items()),
]
NODE_GAUGES: list[Gauge[Amounts]] = [Gauge(name, help, attrgetter(field)) for field, name, _, help in _AMOUNTS]
PARTITION_GAUGES: list[Gauge[Nodes]] = [
    Gauge(name, help, attrgetter(f"sum.{field}")) for field, _, name, help in _AMOUNTS
]
