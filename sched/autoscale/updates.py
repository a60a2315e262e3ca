"""`scontrol update NodeName=` and `scontrol power`."""

from typing import Any

from msgspec.structs import replace

from batchyard.conf.values.integers import integer_parameter
from batchyard.conf.values.labels import parse_labels
from batchyard.sched import layout, nodes
from batchyard.sched.autoscale import deciding, power
from batchyard.sched.availability import set_status
from batchyard.sched.model.calls import UpdateNodes
from batchyard.sched.model.elastic import MOST_POWERED
from batchyard.sched.model.events import RpcReceived
from batchyard.sched.model.node import PowerRequest, PowerState
from batchyard.sched.model.replies import Done, Refused
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

_BAD_STATE = "Invalid node state specified"
_WELL = {"down": False, "drain": False, "fail": False}
_FLAGS = {"DOWN": {"down": True}, "DRAIN": {"drain": True}, "FAIL": {"fail": True}, "UNDRAIN": {"drain": False}}
_FLAGS |= {"IDLE": _WELL, "RESUME": _WELL, "FUTURE": {}, "NORESP": {}}
_WISHES = {
    "POWER_UP": PowerRequest.UP,
    "POWER_DOWN": PowerRequest.DOWN,
    "POWER_DOWN_ASAP": PowerRequest.ASAP,
    "POWER_DOWN_FORCE": PowerRequest.FORCE,
}
_FOR_EACH = ("address", "hostname", "instance_id", "instance_type")
_REQUEUE_DELAY = 120


def update_nodes(cluster: ClusterState, event: RpcReceived, call: UpdateNodes) -> Done:
    cluster.auth.require_administrator(event.caller)
    chosen, state = layout.named_nodes(cluster, call.names), call.state or ""
    if state and state not in (*_FLAGS, *_WISHES):
        raise Refused(_BAD_STATE, f"use one of {', '.join((*_FLAGS, *_WISHES))}")
    flags = _FLAGS.get(state, {})
    if any(flags.values()) and not call.reason:
        raise Refused("You must specify a reason when DOWNING or DRAINING a node. Request denied")
    if (call.resume_after or 0) > 0 and state not in ("DOWN", "DRAIN"):
        raise Refused("Invalid argument", "ResumeAfter goes with State=DOWN or State=DRAIN")
    if state in _WISHES:
        _check_wish(cluster, chosen, _WISHES[state], call.action)
    if state == "FUTURE" and (busy := [node.name for node in chosen if node.job_uids or node.conf.type]):
        raise Refused(_BAD_STATE, f"{busy[0]} has jobs, or is of a NodeType")
    fields, columns = _fields(cluster, call), _columns(call, len(chosen))
    activity = [_activity(node, call) for node in chosen]
    for index, node in enumerate(chosen):
        if state in _WISHES:
            delay = integer_parameter(cluster.settings.scheduler_parameters, "requeue_delay", _REQUEUE_DELAY)
            power.wish(cluster, node, _WISHES[state], call.action, delay)
        own = {name: values[index] for name, values in columns.items()} | activity[index]
        set_status(cluster, node, replace(node.status, **flags, **fields, **own), call.reason, event.caller.uid)
        _follow_up(cluster, node, state)
    if fields.keys() & {"weight", "labels"} or any(activity):
        layout.rebuild(cluster)
    cluster.saving.on_reconfigure()
    return Done()


def _fields(cluster: ClusterState, call: UpdateNodes) -> dict[str, Any]:
    names = "comment", "extra", "features", "weight"
    fields = {name: value for name in names if (value := getattr(call, name)) is not None}
    if call.resume_after is not None:
        fields["resume_time"] = cluster.now + call.resume_after if call.resume_after >= 0 else 0
    if call.labels is not None:
        try:
            fields["labels"] = parse_labels(call.labels)
        except ValueError as error:
            raise Refused("Invalid argument", str(error)) from None
    return fields


def _activity(node: Node, call: UpdateNodes) -> dict[str, Any]:
    """New features are all active, unless the call says which are."""
    if call.active_features is None:
        return {} if call.features is None else {"inactive": ()}
    available = node.conf.hardware.features if call.features is None else call.features
    if unknown := [name for name in call.active_features if name not in available]:
        raise Refused("Active features not subset of available features", f"{node.name} has no feature {unknown[0]}")
    return {"active": call.active_features, "inactive": tuple(n for n in available if n not in call.active_features)}


def _columns(call: UpdateNodes, count: int) -> dict[str, tuple[str, ...]]:
    """One value serves all the nodes, and none clears them."""
    columns = {name: values or ("",) for name in _FOR_EACH if (values := getattr(call, name)) is not None}
    for name, values in columns.items():
        if len(values) not in (1, count):
            raise Refused("Invalid argument", f"{len(values)} values of {name.replace('_', ' ')} for {count} nodes")
    return {name: values * (count // len(values)) for name, values in columns.items()}


def _check_wish(cluster: ClusterState, chosen: list[Node], wish: PowerRequest, action: str) -> None:
    known, up = {each.name: each for each in cluster.config.power_actions}, wish is PowerRequest.UP
    if action and (action not in known or (up and known[action].on_node)):
        raise Refused("Invalid argument", f"there is no PowerAction {action}" + " with Location=slurmctld" * up)
    if action and any(node.conf.type for node in chosen):
        raise Refused("Invalid argument", "the nodes of a NodeType are switched by its provider, and by no action")
    program = action or (cluster.settings.resume_program if up else cluster.settings.suspend_program)
    if not (program or all(node.conf.type for node in chosen)):
        raise Refused("Power saving is disabled", f"slurm.conf has no {'Resume' if up else 'Suspend'}Program")
    woken = sum(node.bit for node in chosen) & cluster.node_table.idle_powered_off if up else 0
    if woken.bit_count() > cluster.node_table.power_up_headroom:
        raise Refused(MOST_POWERED, "SlurmctldParameters=max_powered_nodes allows no more")
    if (woken & cluster.node_table.autoscaled).bit_count() > max(0, deciding.room(cluster)):
        raise Refused(MOST_POWERED, "MaxElasticNodes allows no more")


def _follow_up(cluster: ClusterState, node: Node, state: str) -> None:
    if state == "DOWN":
        nodes.evacuate(cluster, node)
    elif state == "NORESP":
        node.responding = False
    elif state:
        node.missed_heartbeats = 0
    if state in ("FUTURE", "IDLE", "RESUME"):
        future = state == "FUTURE"
        stated = None if future == (node.defined.state == "FUTURE") else future
        set_status(cluster, node, replace(node.status, future=stated, wish=PowerRequest.NONE, action=""))
    if state == "FUTURE" and node.status.claimed:
        set_status(cluster, node, replace(node.status, claimed=False, hostname="", address=""))
    if state == "RESUME" and node.power is PowerState.STOPPING:
        cluster.scaler.forget(node) if node.conf.type else power.switch(cluster, node, PowerState.OFF)
    cluster.node_table.reindex(node)
