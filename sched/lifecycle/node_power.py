"""How jobs, administrators and registrations bear on a node's power.

These only record what is wanted, or what has happened. Power saving and the autoscaler, in sched/autoscale, then power
the node up or down.
"""

from typing import Any

from batchyard.conf.values.constraint import parse_constraint
from batchyard.sched.lifecycle import node_failures
from batchyard.sched.lifecycle.node_transitions import NodeTransition, transition, update_status
from batchyard.sched.model.job import Job
from batchyard.sched.model.node import NodeFacts, PowerRequest, PowerState
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node

_MAX_KILL_WAIT = 30  # seconds by which a lease is shortened, so that the node's last job can be ended


def prepare_for_job(cluster: ClusterState, job: Job) -> None:
    """A job that has just been given its nodes may decide their active features, and have them powered down after."""
    request = job.spec.request
    wanted_features = parse_constraint(request.prefer).names | parse_constraint(request.constraint).names
    partition = cluster.node_table.partitions[job.partition]
    power_down_after = partition.power_down_on_idle and cluster.settings.suspend_program
    for name in job.nodes:
        node = cluster.node_table.nodes[name]
        fields: dict[str, Any] = {}
        if node.power is PowerState.OFF and len(node.job_uids) == 1:  # its first job chooses how it boots
            fields["active_features"] = tuple(each for each in node.conf.changeable if each in wanted_features)
        if power_down_after and not node.conf.type:
            fields["power_request"] = PowerRequest.DOWN
        update_status(cluster, node, **fields)


def request_power(
    cluster: ClusterState, node: Node, request: PowerRequest, action: str = "", requeue_delay: float = 0
) -> None:
    """FORCE ends the node's jobs. Those that are requeued wait for `requeue_delay`, or they would power it up again."""
    if request is PowerRequest.UP and node.power in (PowerState.ON, PowerState.STARTING):
        request = PowerRequest.NONE
    update_status(cluster, node, power_request=request, power_action=action)
    if request is PowerRequest.FORCE:
        node_failures.end_jobs_on_node(cluster, node, requeue_delay)


def request_after_power_up(node: Node) -> PowerRequest:
    """Powering up fulfils a request to power up. A request to power down afterwards stays."""
    return PowerRequest.NONE if node.status.power_request is PowerRequest.UP else node.status.power_request


def on_registration(cluster: ClusterState, node: Node, facts: NodeFacts) -> None:
    """A registration powers a node on, unless it is from a slurmd that has outlived the node's powering down."""
    is_new_slurmd = facts.start_time != (node.facts.start_time or node.status.last_slurmd_start)
    fields = _machine_fields(node, facts)
    if facts.topology is not None and node.defined.state == "CLOUD":
        fields["topology"] = facts.topology
    if node.power is PowerState.STARTING or (node.power is PowerState.OFF and is_new_slurmd):
        fields["incarnation"] = facts.incarnation  # so that this boot is not taken for an unexpected reboot
        fields["power_request"] = request_after_power_up(node)
        fields["lease_end"] = _lease_end(cluster, node, facts)
        transition(cluster, node, NodeTransition.BOOTED, **fields)
    elif node.power is PowerState.ON and is_new_slurmd:
        if not node.conf.type:  # an autoscaled node's lease runs from its launch
            fields["lease_end"] = _lease_end(cluster, node, facts)
        update_status(cluster, node, **fields)


def _machine_fields(node: Node, facts: NodeFacts) -> dict[str, Any]:
    """The fields of the node's status that say which machine it now is."""
    reported = {"instance_id": facts.instance_id, "instance_type": facts.instance_type, "extra": facts.extra}
    fields = {name: value for name, value in reported.items() if value}
    if node.defined.state == "CLOUD" or node.dynamic:
        fields["hostname"] = node.status.hostname or facts.hostname
        fields["address"] = node.status.address or facts.hostname
    return fields


def _lease_end(cluster: ClusterState, node: Node, facts: NodeFacts) -> float:
    """When the node's last job must have ended, because its machine is taken away; 0 if it never is."""
    template = node.status.launch_template
    limits = [facts.time_left, template.lifetime if template else None]
    seconds_left = min((limit for limit in limits if limit is not None), default=None)
    if seconds_left is None:
        return 0
    return cluster.now + seconds_left - min(cluster.settings.kill_wait, _MAX_KILL_WAIT)
