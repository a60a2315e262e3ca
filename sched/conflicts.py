"""Keeps what running jobs hold theirs when the conf or the hardware changes.

A job holds CPUs by id and devices by position, so a change can make those mean something else, or nothing. There are
two guards. The controller refuses a conf that would take anything from a job, both at a reconfigure and at its start.
And when a node registers with other devices in a job's positions, that job is ended, and the node gets no other until
it has gone.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache

from msgspec.structs import replace

from batchyard.conf.records import Config, Device
from batchyard.sched.allocator.node_resources import NodeClass
from batchyard.sched.availability import set_status
from batchyard.sched.lifecycle import job_transitions
from batchyard.sched.lifecycle.job_transitions import RequeueCause
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.events import LogEvent
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import DeviceId, NodeStatus
from batchyard.sched.model.resources import GresAllocation, NodeAllocation, device_capacity
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node, definitions

_NAMED = 10  # jobs, and nodes, in one message


def with_running_jobs(cluster: ClusterState, config: Config) -> str | None:
    statuses = {name: node.status for name, node in cluster.node_table.nodes.items()}
    return with_jobs(config, statuses, (cluster.jobs[job] for job in cluster.allocations))


def with_jobs(config: Config, statuses: dict[str, NodeStatus], jobs: Iterable[Job]) -> str | None:
    """What this conf would take from which jobs, in words."""
    holders: dict[str, dict[int, NodeAllocation]] = defaultdict(dict)
    for job in jobs:
        for share in job.placement if job.holds_nodes else ():
            holders[share.node][job.id] = share
    nodes = {conf.name: conf for conf, _, _ in definitions(config, statuses)}
    machine_of = cache(NodeClass)
    problems = []
    for name, shares in holders.items():
        if name not in nodes:
            problems.append(f"{name} is removed, but runs {_jobs(shares)}")
            continue
        machine, known = machine_of(nodes[name].hardware), statuses.get(name, NodeStatus()).device_ids
        for what, losers in _losses(machine, known, shares).items():
            problems.append(f"{name} loses {what}, held by {_jobs(losers)}")
    more = [f"and {len(problems) - _NAMED} more"] if len(problems) > _NAMED else []
    return "; ".join(problems[:_NAMED] + more) or None


def _losses(
    machine: NodeClass, known: tuple[DeviceId, ...], shares: Mapping[int, NodeAllocation]
) -> dict[str, list[int]]:
    """The jobs that lose something, by what it is."""
    losses = defaultdict(list)
    for job, share in shares.items():
        if share.resources.cpus & ~machine.total.cpus:
            losses["CPUs"].append(job)
        if not _keeps_gres(machine, known, share):
            losses["generic resources"].append(job)
    left = machine.total.without(machine.consumed(share.resources) for share in shares.values())
    if any(count < 0 for count in left.counters.values()):
        losses["generic resources"] = [job for job, share in shares.items() if share.gres]
    if too_large := [job for job, share in shares.items() if share.resources.memory > machine.total.memory]:
        losses["memory"] = too_large
    return losses


def _keeps_gres(machine: NodeClass, known: tuple[DeviceId, ...], share: NodeAllocation) -> bool:
    devices, resources = machine.hardware.devices, share.resources
    for position in set_bits(resources.touched_devices):
        if position >= len(devices) or (position < len(known) and _names_another(devices[position], known[position])):
            return False
    if any(part.whole != device_capacity(devices[part.device], part.name) for part in resources.fractions):
        return False
    return _amounts(machine.gres_allocations(resources)) == _amounts(share.gres)


def _names_another(configured: Device, known: DeviceId) -> bool:
    return bool(known.files) and not set(configured.files) <= set(known.files)


def _amounts(holdings: Iterable[GresAllocation]) -> Counter[tuple[str, str, object]]:
    return Counter((each.name, each.type.lower(), each.count) for each in holdings)


def _jobs(ids: Iterable[int]) -> str:
    ordered = sorted(ids)
    named = ",".join(map(str, ordered[:_NAMED]))
    if len(ordered) > _NAMED:
        return f"jobs {named} and {len(ordered) - _NAMED} more"
    return f"job {named}" if len(ordered) == 1 else f"jobs {named}"


def adopt_device_ids(cluster: ClusterState, node: Node) -> None:
    """Takes on the node's word for which device is where, once no job runs on a position that has changed."""
    old, new = node.status.device_ids, node.facts.device_ids
    moved = 0
    for position, device in enumerate(old):
        if position >= len(new) or device.differs_from(new[position]):
            moved |= 1 << position
    holders = {job for job, held in node.resources.holders.items() if held.touched_devices & moved}
    node.displaced_jobs = holders & {key.job for key in node.steps}
    for job in (cluster.jobs[job_id] for job_id in sorted(holders)):
        if job.active:
            cluster.effects.append(
                LogEvent(f"is ended, since {node.name} has other devices than it had", job.id, cluster.now)
            )
            job.failed_node = node.name
            job_transitions.fail_or_requeue(cluster, job, RequeueCause.NODE_FAILURE)
    set_status(cluster, node, node.status if node.displaced_jobs else replace(node.status, device_ids=new))
