"""MaxCPUsPerNode and MaxCPUsPerSocket: how many of a node's CPUs the jobs of one partition may have together.

What the partition may still take is its headroom. The headroom is kept among the counters of a node's free Resources,
under keys that no GRES can have. So its minimum over a stretch of time is worked out like that of any other counter,
and the allocator still chooses which CPUs to take.
"""

from batchyard.conf.records import Amount
from batchyard.sched.allocator.node_resources import NodeClass
from batchyard.sched.model.bitmaps import lowest_bits
from batchyard.sched.model.resolved_request import AllocationRules
from batchyard.sched.model.resources import Resources

_NODE_KEY = "node"
_SOCKET_KEY = "socket {}"


def headroom_counters(rules: AllocationRules, node_class: NodeClass, used_cpus: int) -> dict[str, Amount]:
    """The headroom of a partition whose jobs have `used_cpus`."""
    counters: dict[str, Amount] = {}
    if rules.max_cpus_per_node is not None:
        counters[_NODE_KEY] = max(0, rules.max_cpus_per_node - used_cpus.bit_count())
    if rules.max_cpus_per_socket is not None:
        for socket, cpus in enumerate(node_class.sockets):
            counters[_SOCKET_KEY.format(socket)] = max(0, rules.max_cpus_per_socket - (used_cpus & cpus).bit_count())
    return counters


def node_headroom(rules: AllocationRules, node_class: NodeClass, free: Resources) -> int:
    """How many more CPUs of the node the partition may take."""
    if rules.max_cpus_per_node is None:
        return node_class.hardware.cpus
    return int(free.counters.get(_NODE_KEY, rules.max_cpus_per_node))


def within_socket_caps(max_cpus: int, node_class: NodeClass, free: Resources, units: int, cpus_per_unit: int) -> int:
    """As many of these units (CPUs or cores) as the headroom on their sockets allows."""
    allowed = 0
    for socket, cpus in enumerate(node_class.sockets):
        headroom = int(free.counters.get(_SOCKET_KEY.format(socket), max_cpus))
        allowed |= lowest_bits(units & cpus, headroom // cpus_per_unit)
    return allowed


def within_cpu_caps(rules: AllocationRules, node_class: NodeClass, used_cpus: int, cpus: int) -> int:
    """As many of `cpus` as a partition may add to the `used_cpus` that its jobs have."""
    free = Resources(counters=headroom_counters(rules, node_class, used_cpus))
    if rules.max_cpus_per_socket is not None:
        cpus = within_socket_caps(rules.max_cpus_per_socket, node_class, free, cpus, cpus_per_unit=1)
    return lowest_bits(cpus, node_headroom(rules, node_class, free))
