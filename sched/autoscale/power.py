"""The power states of a node, which power saving and the scaler both take it through."""

from typing import Any

from msgspec.structs import replace

from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched import nodes
from batchyard.sched.availability import set_status
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import NodeFacts, PowerRequest, PowerState
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

_LONGEST_ENDING = 30  # seconds


def switch(cluster: ClusterState, node: Node, power: PowerState, reason: str | None = None, **fields: Any) -> None:
    """A node that is off forgets what held for only one of its lives."""
    status = replace(node.status, power=power, power_time=cluster.now, **fields)
    if power is PowerState.OFF:
        healed = tuple(replace(device, fault="") for device in status.devices)
        cluster.node_table_stale |= healed != status.devices
        status = replace(status, active=(), lease=0, devices=healed, last_start=node.facts.start_time)
        if node.defined.state == "CLOUD":
            status = replace(status, hostname="", address="", instance_id="", instance_type="")
        node.facts = replace(node.facts, conf_digest="", cpus=0, memory=0, definition=None, use=())
    set_status(cluster, node, status, reason)
    for job in node.job_uids if power is PowerState.ON else ():
        cluster.recheck(job)


def take_in(cluster: ClusterState, node: Node, facts: NodeFacts) -> None:
    """What a registration means for a node's power. The daemon of its last life may not have been ended."""
    stated = {name: value for name in ("instance_id", "instance_type", "extra") if (value := getattr(facts, name))}
    if node.defined.state == "CLOUD" or node.dynamic:
        stated |= {name: facts.hostname for name in ("hostname", "address") if not getattr(node.status, name)}
    is_new = facts.start_time != (node.facts.start_time or node.status.last_start)
    if node.power is PowerState.STARTING or (node.power is PowerState.OFF and is_new):
        wish = PowerRequest.NONE if node.status.wish is PowerRequest.UP else node.status.wish
        stated["incarnation"] = facts.incarnation  # its boot was asked for, so it is no unexpected reboot
        switch(cluster, node, PowerState.ON, wish=wish, lease=_lease(cluster, node, facts), **stated)
    elif node.power is PowerState.ON and is_new:
        lease = node.status.lease if node.conf.type else _lease(cluster, node, facts)
        set_status(cluster, node, replace(node.status, lease=lease, **stated))


def _lease(cluster: ClusterState, node: Node, facts: NodeFacts) -> float:
    """It leaves time for the last job to be ended."""
    limits = facts.time_left, node.status.recipe and node.status.recipe.lifetime
    left = min((each for each in limits if isinstance(each, int | float)), default=None)
    return 0 if left is None else cluster.now + left - min(cluster.settings.kill_wait, _LONGEST_ENDING)


def claim(cluster: ClusterState, job: Job) -> None:
    """For a job that has just been given its nodes."""
    named = parse_constraint(job.spec.request.prefer).names | parse_constraint(job.spec.request.constraint).names
    leaves = cluster.node_table.partitions[job.partition].power_down_on_idle and cluster.settings.suspend_program
    for node in (cluster.node_table.nodes[name] for name in job.nodes):
        status = node.status
        if node.power is PowerState.OFF and len(node.job_uids) == 1:
            status = replace(status, active=tuple(name for name in node.conf.changeable if name in named))
        if leaves and not node.conf.type:
            status = replace(status, wish=PowerRequest.DOWN)
        set_status(cluster, node, status)


def wish(cluster: ClusterState, node: Node, wanted: PowerRequest, action: str = "", delay: float = 0) -> None:
    """FORCE ends its jobs, and those that are requeued wait for `delay`, or they would wake it again."""
    if wanted is PowerRequest.UP and node.power in (PowerState.ON, PowerState.STARTING):
        wanted = PowerRequest.NONE
    set_status(cluster, node, replace(node.status, wish=wanted, action=action))
    if wanted is PowerRequest.FORCE:
        nodes.evacuate(cluster, node, delay)
