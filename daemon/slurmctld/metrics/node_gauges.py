"""The gauges of one node, and of a set of nodes."""

from collections import Counter
from collections.abc import Iterator
from operator import add, attrgetter
from typing import NamedTuple

from batchyard.conf.values.gres import SHARED_GRES
from batchyard.daemon.slurmctld.metrics.exposition import MIB, Gauge
from batchyard.sched.core import Core
from batchyard.sched.model.calls import ListNodes
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import NodeInfo

_STATES = {  # by the suffix of their gauges' names
    "alloc": "ALLOCATED",
    "blocked": "BLOCKED",
    "cloud": "CLOUD",
    "completing": "COMPLETING",
    "down": "DOWN",
    "drain": "DRAIN",
    "drained": "DRAINED",
    "draining": "DRAINING",
    "dyn_future": "DYNAMIC_FUTURE",
    "dyn_normal": "DYNAMIC_NORM",
    "external": "EXTERNAL",
    "fail": "FAIL",
    "future": "FUTURE",
    "idle": "IDLE",
    "invalid_reg": "INVALID_REG",
    "maint": "MAINTENANCE",
    "mixed": "MIXED",
    "noresp": "NOT_RESPONDING",
    "planned": "PLANNED",
    "power_down": "POWER_DOWN",
    "power_up": "POWER_UP",
    "powered_down": "POWERED_DOWN",
    "powering_down": "POWERING_DOWN",
    "powering_up": "POWERING_UP",
    "reboot_issued": "REBOOT_ISSUED",
    "reboot_req": "REBOOT_REQUESTED",
    "resv": "RESERVED",
    "unknown": "UNKNOWN",
}
# Slurm spells these otherwise for a partition. Both spellings are served.
_PARTITION_STATES = {"cg": "COMPLETING", "no_resp": "NOT_RESPONDING", "reboot_requested": "REBOOT_REQUESTED"}
_BUSY_STATES = frozenset({"ALLOCATED", "MIXED", "COMPLETING"})


class NodeAmounts(NamedTuple):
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


def node_amounts(node: NodeInfo) -> NodeAmounts:
    hardware = node.conf.hardware
    gpus = {position: device for position, device in enumerate(hardware.devices) if device.name == "gpu"}
    held_indexes = {index for gres in node.used_gres if gres.name in ("gpu", *SHARED_GRES) for index in gres.indexes}
    metered = [use for use in node.facts.use if use.device in gpus and "NOT_RESPONDING" not in node.state]
    return NodeAmounts(
        nodes=1,
        cpus=hardware.cpus,
        cpus_held=node.used_cpus,
        cpus_idle=hardware.cpus - node.used_cpus,
        memory=hardware.memory * MIB,
        memory_for_jobs=(hardware.memory - hardware.reserved_memory) * MIB,
        memory_held=node.used_memory * MIB,
        memory_free=node.facts.free_memory * MIB,
        gpus=len(gpus) + sum(float(each.count) for each in hardware.counters if each.name == "gpu"),
        gpus_held=sum(each.gpus for each in node.used_gres),
        gpus_withdrawn=sum(1 for gpu in gpus.values() if gpu.fault),
        gpus_metered=sum(1 for use in metered if use.busy is not None),
        gpus_busy=sum(use.busy or 0 for use in metered) / 100,
        gpus_held_idle=sum(1 for use in metered if use.idle_since and gpus[use.device].index in held_indexes),
        gpu_memory_used=sum(use.memory or 0 for use in metered) * MIB,
    )


class NodeTotals:
    def __init__(self) -> None:
        self.by_state: Counter[str] = Counter()  # a node counts in its base state, and in each of its flags
        self.sum = NodeAmounts()

    def add(self, node: NodeInfo, amounts: NodeAmounts) -> None:
        self.by_state.update(node.state)
        if "DRAIN" in node.state:
            self.by_state["DRAINED" if _BUSY_STATES.isdisjoint(node.state) else "DRAINING"] += 1
        self.sum = NodeAmounts(*map(add, self.sum, amounts))


def all_nodes(core: Core) -> Iterator[NodeInfo]:
    root = Identity(0, 0)
    return (node for part in core.list_nodes(root, ListNodes()) for node in part.nodes)


def _state_gauge(suffix: str, state: str) -> Gauge[NodeTotals]:
    return Gauge(f"slurm_{{}}nodes_{suffix}", f"Nodes that are {state}", lambda nodes: nodes.by_state[state])


# The field of NodeAmounts, its gauge's name for one node, its gauge's name for a partition, and the help.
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

NODE_STATE_GAUGES: list[Gauge[NodeTotals]] = [
    Gauge("slurm_{}nodes", "Nodes", lambda nodes: nodes.sum.nodes),
    *(_state_gauge(suffix, state) for suffix, state in _STATES.items()),
]
NODE_GAUGES: list[Gauge[NodeAmounts]] = [Gauge(name, help, attrgetter(field)) for field, name, _, help in _AMOUNTS]
PARTITION_GAUGES: list[Gauge[NodeTotals]] = [
    *(_state_gauge(suffix, state) for suffix, state in _PARTITION_STATES.items()),
    *(Gauge(name, help, attrgetter(f"sum.{field}")) for field, _, name, help in _AMOUNTS),
]
