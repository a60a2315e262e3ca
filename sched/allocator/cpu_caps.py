"""The CPUs of a node by socket, and the part of them that one partition's jobs may have."""

from batchyard.conf.records import Amount
from batchyard.sched.allocator.node_resources import NodeClass
from batchyard.sched.model.bitmaps import lowest_bits
from batchyard.sched.model.resolved_request import AllocationRules
from batchyard.sched.model.resources import Resources

# How many more CPUs the partition may take rides among a pool's free counters, under keys that no GRES can have. So the
# least over a stretch of time is worked out like any other, and the allocator still chooses which CPUs they are.
_NODE, _SOCKET = "node", "socket {}"


def allowances(rules: AllocationRules, machine: NodeClass, used: int) -> dict[str, Amount]:
    """For a partition whose jobs have these CPUs."""
    left: dict[str, Amount] = {}
    if rules.max_cpus_per_node is not None:
        left[_NODE] = max(0, rules.max_cpus_per_node - used.bit_count())
    if (most := rules.max_cpus_per_socket) is not None:
        left |= {
            _SOCKET.format(at): max(0, most - (used & each).bit_count()) for at, each in enumerate(machine.sockets)
        }
    return left


def node_allowance(rules: AllocationRules, machine: NodeClass, free: Resources) -> int:
    return (
        machine.hardware.cpus
        if rules.max_cpus_per_node is None
        else int(free.counters.get(_NODE, rules.max_cpus_per_node))
    )


def socket_allowance(most: int, machine: NodeClass, free: Resources, units: int, size: int) -> int:
    """As many of these units, each of `size` CPUs, as their sockets may give."""
    counts = (int(free.counters.get(_SOCKET.format(at), most)) // size for at in range(len(machine.sockets)))
    return sum(lowest_bits(units & each, count) for each, count in zip(machine.sockets, counts, strict=True))


def within_allowances(rules: AllocationRules, machine: NodeClass, used: int, cpus: int) -> int:
    """As many of these as a partition may add to those that it has."""
    free = Resources(counters=allowances(rules, machine, used))
    if rules.max_cpus_per_socket is not None:
        cpus = socket_allowance(rules.max_cpus_per_socket, machine, free, cpus, 1)
    return lowest_bits(cpus, node_allowance(rules, machine, free))


def sockets_of(machine: NodeClass, cpus: int) -> int:
    """All the CPUs of the sockets that have any of these."""
    return sum(each for each in machine.sockets if each & cpus)
