"""The RPCs that change nodes: `scontrol update`, `power`, `create` and `delete`, and `slurmd -F`.

Each checks the whole request before it changes any node.
"""

import re
from typing import Any

from msgspec.structs import replace

from batchyard.conf.files.key_table import KeyValuePair
from batchyard.conf.files.nodes import define_nodes
from batchyard.conf.files.value_types import split_list
from batchyard.conf.values import hostlist
from batchyard.conf.values.integers import integer_parameter
from batchyard.conf.values.labels import parse_labels
from batchyard.conf.values.topology import check_node_units, expand_hostlist_functions
from batchyard.sched.autoscale import launcher
from batchyard.sched.lifecycle import node_failures, node_power, reconfigure
from batchyard.sched.lifecycle.node_transitions import NodeTransition, transition, update_status
from batchyard.sched.model.bitmaps import union
from batchyard.sched.model.calls import UpdateNodes
from batchyard.sched.model.elastic import (
    ClaimFutureNode,
    CreateNodes,
    DeleteNodes,
    FutureNodeClaimed,
    UpdateSuspendExclusions,
)
from batchyard.sched.model.events import LogEvent, RpcReceived, SaveNode
from batchyard.sched.model.node import NodeStatus, PowerRequest, PowerState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import BAD_NODE, Done, Refused
from batchyard.sched.model.topology import BAD_TOPOLOGY
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node

_BAD_STATE = "Invalid node state specified"
_DEFAULT_REQUEUE_DELAY = 120  # seconds

# The values of `State=`. FUTURE and NORESP change none of the flags DOWN, DRAIN and FAIL.
_STATE_TRANSITIONS = {
    "DOWN": NodeTransition.DOWN,
    "DRAIN": NodeTransition.DRAIN,
    "FAIL": NodeTransition.FAIL,
    "UNDRAIN": NodeTransition.UNDRAIN,
    "IDLE": NodeTransition.RESUME,
    "RESUME": NodeTransition.RESUME,
}
_POWER_REQUESTS = {
    "POWER_UP": PowerRequest.UP,
    "POWER_DOWN": PowerRequest.DOWN,
    "POWER_DOWN_ASAP": PowerRequest.ASAP,
    "POWER_DOWN_FORCE": PowerRequest.FORCE,
}
_STATES = (*_STATE_TRANSITIONS, "FUTURE", "NORESP", *_POWER_REQUESTS)

# UpdateNodes and NodeStatus have these fields under the same names.
_COMMON_FIELDS = ("comment", "extra", "features", "topology", "weight")
_PER_NODE_FIELDS = ("address", "hostname", "instance_id", "instance_type")
_FIELDS_OF_NODE_TABLE = frozenset({"labels", "topology", "weight"})  # a change of these makes a new table


def named_nodes(cluster: ClusterState, names: tuple[str, ...]) -> list[Node]:
    """The nodes in the order of the names, each once. A name may also be that of a node set, or ALL."""
    node_table = cluster.node_table
    node_sets = {node_set.name for node_set in cluster.config.node_sets}
    nodes = []
    for name in dict.fromkeys(expand_hostlist_functions(node_table.topology_confs, names)):
        if name not in node_table.nodes and name not in node_sets and name.upper() != "ALL":
            raise Refused(BAD_NODE, f"there is no node {name}")
        nodes += node_table.nodes_of(node_table.resolve_names([name]))
    return list(dict.fromkeys(nodes))


def update_nodes(cluster: ClusterState, event: RpcReceived, rpc: UpdateNodes) -> Done:
    cluster.auth.require_administrator(event.caller)
    nodes = named_nodes(cluster, rpc.names)
    state = rpc.state or ""
    _check_state(cluster, nodes, rpc, state)
    common_fields = _common_fields(cluster, rpc)
    per_node_values = _per_node_values(rpc, len(nodes))
    feature_fields = [_feature_fields(node, rpc) for node in nodes]
    requeue_delay = integer_parameter(cluster.settings.scheduler_parameters, "requeue_delay", _DEFAULT_REQUEUE_DELAY)

    for index, node in enumerate(nodes):
        if state in _POWER_REQUESTS:
            node_power.request_power(cluster, node, _POWER_REQUESTS[state], rpc.action, requeue_delay)
        fields = common_fields | feature_fields[index]
        for name, values in per_node_values.items():
            fields[name] = values[index]
        if state in _STATE_TRANSITIONS:
            transition(cluster, node, _STATE_TRANSITIONS[state], rpc.reason, event.caller.uid, **fields)
        else:
            update_status(cluster, node, rpc.reason, event.caller.uid, **fields)
        _finish_state_change(cluster, node, state)

    if common_fields.keys() & _FIELDS_OF_NODE_TABLE or any(feature_fields):
        reconfigure.rebuild_node_table(cluster)
    cluster.power_save_stale = True
    return Done()


def _check_state(cluster: ClusterState, nodes: list[Node], rpc: UpdateNodes, state: str) -> None:
    if state and state not in _STATES:
        raise Refused(_BAD_STATE, f"use one of {', '.join(_STATES)}")
    if state in ("DOWN", "DRAIN", "FAIL") and not rpc.reason:
        raise Refused("You must specify a reason when DOWNING or DRAINING a node. Request denied")
    if (rpc.resume_after or 0) > 0 and state not in ("DOWN", "DRAIN"):
        raise Refused("Invalid argument", "ResumeAfter goes with State=DOWN or State=DRAIN")
    if state in _POWER_REQUESTS:
        _check_power_request(cluster, nodes, _POWER_REQUESTS[state], rpc.action)
    if state == "FUTURE":
        for node in nodes:
            if node.job_uids or node.conf.type:
                raise Refused(_BAD_STATE, f"{node.name} has jobs, or is of a NodeType")


def _check_power_request(cluster: ClusterState, nodes: list[Node], request: PowerRequest, action_name: str) -> None:
    is_up = request is PowerRequest.UP
    if action_name:
        action = {each.name: each for each in cluster.config.power_actions}.get(action_name)
        if not action or (is_up and action.on_node):
            location = " with Location=slurmctld" if is_up else ""
            raise Refused("Invalid argument", f"there is no PowerAction {action_name}{location}")
        if any(node.conf.type for node in nodes):
            raise Refused("Invalid argument", "the nodes of a NodeType are switched by its provider, and by no action")
    elif not all(node.conf.type for node in nodes):
        if is_up and not cluster.settings.resume_program:
            raise Refused("Power saving is disabled", "slurm.conf has no ResumeProgram")
        if not is_up and not cluster.settings.suspend_program:
            raise Refused("Power saving is disabled", "slurm.conf has no SuspendProgram")
    if is_up:
        node_table = cluster.node_table
        to_power_up = union(node.bit for node in nodes) & node_table.idle_powered_off
        message = PendingReason.MAX_POWERED_UP_NODES
        if to_power_up.bit_count() > node_table.power_up_headroom:
            raise Refused(message, "SlurmctldParameters=max_powered_nodes allows no more")
        if (to_power_up & node_table.autoscaled).bit_count() > max(0, node_table.launch_headroom):
            raise Refused(message, "MaxElasticNodes allows no more")


def _common_fields(cluster: ClusterState, rpc: UpdateNodes) -> dict[str, Any]:
    """The fields of NodeStatus that the RPC sets alike for all its nodes."""
    fields = {name: getattr(rpc, name) for name in _COMMON_FIELDS if getattr(rpc, name) is not None}
    if rpc.resume_after is not None:
        fields["resume_time"] = cluster.now + rpc.resume_after if rpc.resume_after >= 0 else 0
    if rpc.labels is not None:
        try:
            fields["labels"] = parse_labels(rpc.labels)
        except ValueError as error:
            raise Refused("Invalid argument", str(error)) from None
    try:
        check_node_units(cluster.node_table.topology_confs, rpc.topology or "")
    except ValueError as error:
        raise Refused(BAD_TOPOLOGY, str(error)) from None
    return fields


def _per_node_values(rpc: UpdateNodes, node_count: int) -> dict[str, tuple[str, ...]]:
    """For each such field that the RPC sets, a value for each node. One value serves all, and none clears them."""
    per_node = {}
    for name in _PER_NODE_FIELDS:
        values = getattr(rpc, name)
        if values is None:
            continue
        if len(values) <= 1:
            values = (values or ("",)) * node_count
        if len(values) != node_count:
            what = name.replace("_", " ")
            raise Refused("Invalid argument", f"{len(values)} values of {what} for {node_count} nodes")
        per_node[name] = values
    return per_node


def _feature_fields(node: Node, rpc: UpdateNodes) -> dict[str, Any]:
    """New features are all active, unless the RPC says which are."""
    if rpc.active_features is None:
        return {} if rpc.features is None else {"inactive_features": ()}
    available = node.conf.hardware.features if rpc.features is None else rpc.features
    for feature in rpc.active_features:
        if feature not in available:
            raise Refused("Active features not subset of available features", f"{node.name} has no feature {feature}")
    inactive = tuple(feature for feature in available if feature not in rpc.active_features)
    return {"active_features": rpc.active_features, "inactive_features": inactive}


def _finish_state_change(cluster: ClusterState, node: Node, state: str) -> None:
    """Do what a new `State=` means beyond the flags DOWN, DRAIN and FAIL."""
    if state == "DOWN":
        node_failures.end_jobs_on_node(cluster, node)
    elif state == "NORESP":
        node.responding = False
    elif state:
        node.missed_heartbeats = 0

    if state in ("FUTURE", "IDLE", "RESUME"):
        cause = _future_transition(node, wants_future=state == "FUTURE")
        transition(cluster, node, cause, power_request=PowerRequest.NONE, power_action="")
    if state == "FUTURE" and node.status.claimed:
        update_status(cluster, node, claimed=False, hostname="", address="")
    if state == "RESUME" and node.power is PowerState.STOPPING:
        if node.conf.type:
            launcher.mark_terminated(cluster, node)
        else:
            transition(cluster, node, NodeTransition.POWERED_DOWN)
    cluster.node_table.reindex(node)


def _future_transition(node: Node, wants_future: bool) -> NodeTransition:
    if wants_future == (node.defined.state == "FUTURE"):
        return NodeTransition.RESET_FUTURE
    return NodeTransition.ENTER_FUTURE if wants_future else NodeTransition.LEAVE_FUTURE


def create_nodes(cluster: ClusterState, event: RpcReceived, rpc: CreateNodes) -> Done:
    cluster.auth.require_administrator(event.caller)
    try:
        definitions = define_nodes((KeyValuePair(*pair) for pair in rpc.line), cluster.settings.node_port)
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None
    if definitions[0].state not in ("CLOUD", "FUTURE"):
        raise Refused(_BAD_STATE, "a node is created with State=CLOUD or State=FUTURE")
    if reject_reason := reconfigure.new_nodes_reject_reason(cluster, definitions):
        raise Refused("Invalid node name specified", reject_reason)
    for definition in definitions:
        reconfigure.add_dynamic_node(cluster, definition)
    reconfigure.rebuild_node_table(cluster)
    return Done()


def delete_nodes(cluster: ClusterState, event: RpcReceived, rpc: DeleteNodes) -> Done:
    cluster.auth.require_administrator(event.caller)
    nodes = named_nodes(cluster, rpc.names)
    for node in nodes:
        if not node.dynamic:
            raise Refused(BAD_NODE, f"{node.name} is not a dynamic node: take it out of slurm.conf")
        if node.job_uids:
            raise Refused("Requested nodes are busy", f"job {min(node.job_uids)} is on {node.name}")
        for name, reservation in cluster.reservations.by_name.items():
            if reservation.nodes & node.bit:
                raise Refused("Requested nodes are busy", f"{node.name} is in the reservation {name}")
    for node in nodes:
        node.status = replace(node.status, definition=None)  # so that the next node table leaves it out
        cluster.effects.append(SaveNode(node.name, NodeStatus()))
        cluster.effects.append(LogEvent(f"node {node.name} is deleted"))
    reconfigure.rebuild_node_table(cluster)
    return Done()


def claim_future_node(cluster: ClusterState, event: RpcReceived, rpc: ClaimFutureNode) -> FutureNodeClaimed:
    """Give a host the first FUTURE node that matches it. A host whose slurmd was restarted gets its own node back."""
    cluster.auth.require_administrator(event.caller)
    matching = [
        node
        for node in cluster.node_table.by_index
        if node.conf.hardware.layout == rpc.layout and rpc.feature in ("", *node.conf.hardware.features)
    ]
    for node in matching:
        status = node.status
        if status.claimed and status.hostname == rpc.hostname and status.incarnation and not node.responding:
            return FutureNodeClaimed(node.name)
    for node in matching:
        if node.future:
            _claim(cluster, node, rpc.hostname)
            return FutureNodeClaimed(node.name)
    wanted = "Sockets={} CoresPerSocket={} ThreadsPerCore={}".format(*rpc.layout)
    if rpc.feature:
        wanted += f" Feature={rpc.feature}"
    raise Refused(BAD_NODE, f"no FUTURE node has {wanted}")


def _claim(cluster: ClusterState, node: Node, host: str) -> None:
    node.responding = False
    node.missed_heartbeats = 0
    transition(cluster, node, NodeTransition.LEAVE_FUTURE, claimed=True, hostname=host, address=host, incarnation="")
    cluster.effects.append(LogEvent(f"node {node.name} is claimed by {host}"))


def update_suspend_exclusions(cluster: ClusterState, event: RpcReceived, rpc: UpdateSuspendExclusions) -> Done:
    cluster.auth.require_administrator(event.caller)
    texts = reconfigure.suspend_exclusions(cluster.config)
    try:
        for key_and_operator, text in rpc.values.items():
            key = key_and_operator.rstrip("+-")
            if key not in texts:
                raise ValueError(f"{key} is none of {', '.join(texts)}")
            operator = key_and_operator.removeprefix(key)
            texts[key] = _edit_exclusions(key, texts[key], operator, text) if operator else text
        cluster.configure(reconfigure.with_suspend_exclusions(cluster.config, texts))
    except ValueError as error:
        raise Refused("Invalid argument", str(error)) from None
    cluster.power_save_stale = True
    return Done()


def _edit_exclusions(key: str, old_text: str, operator: str, text: str) -> str:
    """Apply += or -= to one of the lists."""
    if key == "SuspendExcNodes":
        if re.search(r":\d", old_text + text):
            raise ValueError("+= and -= cannot change a list that has counts")
        return hostlist.compress(_edit_list(list(hostlist.expand(old_text)), operator, list(hostlist.expand(text))))
    if key == "SuspendExcStates":
        old_text = old_text.upper()
        text = text.upper()
    return ",".join(_edit_list(list(split_list(old_text)), operator, list(split_list(text))))


def _edit_list(items: list[str], operator: str, given: list[str]) -> list[str]:
    if operator == "+":
        return list(dict.fromkeys(items + given))
    return [item for item in items if item not in given]
