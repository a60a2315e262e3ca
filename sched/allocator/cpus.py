"""The CPUs of a node by socket, and the part of them that one partition's jobs may have."""

from batchyard.conf.records import Amount
from batchyard.sched.allocator.counting import lowest
from batchyard.sched.allocator.demand import Rules
from batchyard.sched.allocator.machine import Machine
from batchyard.sched.model.resources import Resources

# How many more CPUs the partition may take rides among a pool's free counters, under keys that no GRES can have. So the
# least over a stretch of time is worked out like any other, and the allocator still chooses which CPUs they are.
_NODE, _SOCKET = "node", "socket {}"


def allowances(rules: Rules, machine: Machine, used: int) -> dict[str, Amount]:
    """For a partition whose jobs have these CPUs."""
    left: dict[str, Amount] = {}
    if rules.most_cpus is not None:
        left[_NODE] = max(0, rules.most_cpus - used.bit_count())
    if (most := rules.most_socket_cpus) is not None:
        left |= {
            _SOCKET.format(at): max(0, most - (used & each).bit_count()) for at, each in enumerate(machine.sockets)
        }
    return left


def node_allowance(rules: Rules, machine: Machine, free: Resources) -> int:
    return machine.hardware.cpus if rules.most_cpus is None else int(free.counters.get(_NODE, rules.most_cpus))


def socket_allowance(most: int, machine: Machine, free: Resources, units: int, size: int) -> int:
    """As many of these units, each of `size` CPUs, as their sockets may give."""
    counts = (int(free.counters.get(_SOCKET.format(at), most)) // size for at in range(len(machine.sockets)))
    return sum(lowest(units & each, count) for each, count in zip(machine.sockets, counts, strict=True))


def within_allowances(rules: Rules, machine: Machine, used: int, cpus: int) -> int:
    """As many of these as a partition may add to those that it has."""
    free = Resources(counters=allowances(rules, machine, used))
    if rules.most_socket_cpus is not None:
        cpus = socket_allowance(rules.most_socket_cpus, machine, free, cpus, 1)
    return lowest(cpus, node_allowance(rules, machine, free))


def sockets_of(machine: Machine, cpus: int) -> int:
    """All the CPUs of the sockets that have any of these."""
    return sum(each for each in machine.sockets if each & cpus)
