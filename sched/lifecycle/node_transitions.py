"""A node's life: the table of its legal transitions, and the only functions that change its stored status.

As in Slurm, a node has a power state and, independently of that, the flags DOWN, DRAIN, FAIL and FUTURE. A node that
is never powered down stays ON. Any other goes round this cycle, by power saving or by the autoscaler:

    OFF --> STARTING --> ON --> STOPPING --> OFF

Each NodeTransition names a cause. Its row in `_TRANSITIONS` gives the power states in which it may happen, and what it
does to the power state and the flags. `transition` applies a row, and raises IllegalNodeTransition for any other edge.
`update_status` changes the rest of the status, and refuses those fields.

Invariants:
- A node whose registration is invalid is out of service, whoever resumes it.
- A node has a reason only while it is out of service, has a power request or is powering down.
- Every change is saved, and indexed in the node table, before the function returns.

IDLE, MIXED, ALLOCATED and COMPLETING are not stored. `node_state` derives them from the node's jobs.
"""

from collections.abc import Mapping
from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchyard.sched.model.events import LogEvent, SaveNode
from batchyard.sched.model.node import POWER_DOWN_REQUESTS, NodeStatus, PowerRequest, PowerState
from batchyard.sched.model.node_validation import invalid_reason, is_drained_as_invalid
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node


class NodeTransition(Enum):
    # Power saving and the autoscaler.
    POWER_UP = auto()  # ResumeProgram is run, or a provider launches the node
    BOOTED = auto()  # a new slurmd has registered, whether or not the node was asked to power up
    RESUME_TIMEOUT = auto()
    POWER_DOWN = auto()  # SuspendProgram is run, or a provider terminates the node
    POWER_DOWN_AND_RESUME = auto()  # for POWER_DOWN_FORCE and idle_on_node_suspend
    POWERED_DOWN = auto()  # SuspendTimeout has passed
    TERMINATED = auto()  # the provider has removed the machine, so its faults are gone too

    # Faults, and recovery from them.
    NOT_RESPONDING = auto()  # for SlurmdTimeout
    INSTANCE_LOST = auto()  # the node's provider no longer lists it
    UNEXPECTED_REBOOT = auto()
    RETURN_TO_SERVICE = auto()

    # `scontrol update State=`. DRAIN also follows a failed prolog or an invalid registration.
    DOWN = auto()
    DRAIN = auto()
    UNDRAIN = auto()
    FAIL = auto()
    RESUME = auto()  # also by ResumeAfter
    ENTER_FUTURE = auto()
    LEAVE_FUTURE = auto()  # also by `slurmd -F`
    RESET_FUTURE = auto()  # the conf's State says again whether the node is FUTURE


class _TransitionRule(NamedTuple):
    legal_in: tuple[PowerState, ...]
    power: PowerState | None  # the power state afterwards; None if it stays
    flags: Mapping[str, bool | None]  # the fields of NodeStatus that are set


_OFF = PowerState.OFF
_STARTING = PowerState.STARTING
_ON = PowerState.ON
_STOPPING = PowerState.STOPPING
_ANY = tuple(PowerState)
_IN_SERVICE = {"down": False, "drain": False, "fail": False}

# fmt: off
_TRANSITIONS = {
    NodeTransition.POWER_UP:              _TransitionRule((_OFF,),                 _STARTING, {}),
    NodeTransition.BOOTED:                _TransitionRule((_OFF, _STARTING),       _ON,       {}),
    NodeTransition.RESUME_TIMEOUT:        _TransitionRule((_STARTING,),            _OFF,      {"down": True}),
    NodeTransition.POWER_DOWN:            _TransitionRule((_OFF, _STARTING, _ON),  _STOPPING, {}),
    NodeTransition.POWER_DOWN_AND_RESUME: _TransitionRule((_OFF, _STARTING, _ON),  _STOPPING, _IN_SERVICE),
    NodeTransition.POWERED_DOWN:          _TransitionRule((_STOPPING,),            _OFF,      {}),
    NodeTransition.TERMINATED:            _TransitionRule((_STOPPING,),            _OFF,      _IN_SERVICE),
    NodeTransition.NOT_RESPONDING:        _TransitionRule((_ON,),                  None,      {"down": True}),
    NodeTransition.INSTANCE_LOST:         _TransitionRule((_ON,),                  None,      {"down": True}),
    NodeTransition.UNEXPECTED_REBOOT:     _TransitionRule((_OFF, _ON, _STOPPING),  None,      {"down": True}),
    NodeTransition.RETURN_TO_SERVICE:     _TransitionRule(_ANY,                    None,      {"down": False}),
    NodeTransition.DOWN:                  _TransitionRule(_ANY,                    None,      {"down": True}),
    NodeTransition.DRAIN:                 _TransitionRule(_ANY,                    None,      {"drain": True}),
    NodeTransition.UNDRAIN:               _TransitionRule(_ANY,                    None,      {"drain": False}),
    NodeTransition.FAIL:                  _TransitionRule(_ANY,                    None,      {"fail": True}),
    NodeTransition.RESUME:                _TransitionRule(_ANY,                    None,      _IN_SERVICE),
    NodeTransition.ENTER_FUTURE:          _TransitionRule(_ANY,                    None,      {"future": True}),
    NodeTransition.LEAVE_FUTURE:          _TransitionRule(_ANY,                    None,      {"future": False}),
    NodeTransition.RESET_FUTURE:          _TransitionRule(_ANY,                    None,      {"future": None}),
}
# fmt: on

_STATE_FIELDS = frozenset({"power", "down", "drain", "fail", "future"})


class IllegalNodeTransition(AssertionError):
    """A fault of the core: it tried to change a node's state in a way that the table does not have."""


def transition(
    cluster: ClusterState, node: Node, cause: NodeTransition, reason: str | None = None, uid: int = 0, **fields: Any
) -> None:
    """Change the node's state by the table. `fields` are other fields of its status that change at the same time."""
    rule = _TRANSITIONS[cause]
    if node.power not in rule.legal_in:
        raise IllegalNodeTransition(f"{cause.name} cannot happen to node {node.name}, which is {node.power}")
    _refuse_state_fields(node, fields)
    status = replace(node.status, **rule.flags, **fields)
    if rule.power:
        status = replace(status, power=rule.power, power_time=cluster.now)
    if rule.power is PowerState.OFF:
        status = _forget_last_boot(cluster, node, status)
    _store_status(cluster, node, status, reason, uid)
    if rule.power is PowerState.ON:
        for job_id in node.job_uids:  # they are CONFIGURING until all their nodes are up
            cluster.recheck(job_id)


def update_status(cluster: ClusterState, node: Node, reason: str | None = None, uid: int = 0, **fields: Any) -> None:
    """Change fields of the node's status other than its power state and flags."""
    _refuse_state_fields(node, fields)
    _store_status(cluster, node, replace(node.status, **fields), reason, uid)


def _refuse_state_fields(node: Node, fields: Mapping[str, object]) -> None:
    if not _STATE_FIELDS.isdisjoint(fields):
        raise IllegalNodeTransition(f"only a transition may change the state of node {node.name}")


def _forget_last_boot(cluster: ClusterState, node: Node, status: NodeStatus) -> NodeStatus:
    """Drop what was true only while the node was up, since it may come back as another machine."""
    devices = tuple(replace(device, fault="") for device in status.devices)
    if devices != status.devices:
        cluster.node_table_stale = True
    status = replace(status, active_features=(), lease_end=0, devices=devices, last_slurmd_start=node.facts.start_time)
    if node.defined.state == "CLOUD":
        status = replace(status, hostname="", address="", instance_id="", instance_type="")
    node.facts = replace(node.facts, conf_digest="", cpus=0, memory=0, definition=None, use=())
    return status


def _store_status(cluster: ClusterState, node: Node, status: NodeStatus, reason: str | None, uid: int) -> None:
    """Make the module's invariants true of the status, and give it to the node. A reason of None keeps the old one."""
    if not _is_down_or_drained(status) and (invalid := invalid_reason(cluster.config, node.conf, node.facts)):
        status = replace(status, **_TRANSITIONS[NodeTransition.DRAIN].flags)
        reason = None if invalid == status.reason else invalid
        uid = 0

    if not (_is_down_or_drained(status) or status.power_request or status.power is PowerState.STOPPING):
        status = replace(status, reason="", reason_uid=0, reason_time=0, resume_time=0)
    elif reason is not None:
        status = replace(status, reason=reason, reason_uid=uid, reason_time=cluster.now)
        cluster.effects.append(LogEvent(f"node {node.name} is out of service: {reason}"))

    if node.status.down and not status.down:
        for job_id in node.job_uids:  # under --no-kill, steps may be waiting for the node
            cluster.allocations[job_id].retry_pending_steps = True
            cluster.recheck(job_id)

    if status.power is PowerState.OFF and node.power is not PowerState.OFF and node.defined.state == "CLOUD":
        status = replace(status, topology=None)  # its next machine may be anywhere
    if status.topology != node.status.topology:
        cluster.node_table_stale = True

    if status != node.status:
        cluster.node_table.set_status(node, status)
        cluster.effects.append(SaveNode(node.name, status))
        if status.resume_time:
            cluster.next_resume_time = min(cluster.next_resume_time, status.resume_time)
    cluster.node_table.reindex(node)


def _is_down_or_drained(status: NodeStatus) -> bool:
    return status.down or status.drain or status.fail


def resume_due_nodes(cluster: ClusterState) -> None:
    """Resume the nodes whose ResumeAfter has passed."""
    nodes = cluster.node_table.by_index
    for node in nodes:
        if 0 < node.status.resume_time <= cluster.now:
            node.missed_heartbeats = 0
            transition(cluster, node, NodeTransition.RESUME, resume_time=0)
    cluster.next_resume_time = min((node.status.resume_time for node in nodes if node.status.resume_time), default=inf)


def node_state(cluster: ClusterState, node: Node) -> tuple[str, ...]:
    """The node's state as Slurm shows it: the base state, and then the flags."""
    status = node.status
    reservations = [
        reservation
        for reservation in cluster.reservations.by_name.values()
        if reservation.nodes & node.bit and reservation.is_active(cluster.now)
    ]
    has_registered = bool(node.facts.start_time)
    is_completing = [cluster.jobs[job_id].completing for job_id in node.job_uids]
    if node.future:
        base = "FUTURE"
    elif status.down:
        base = "DOWN"
    elif not all(is_completing):
        base = "MIXED" if node.resources.free.cpus else "ALLOCATED"
    elif has_registered or status.power or node.power is PowerState.OFF:
        base = "IDLE"
    else:
        base = "UNKNOWN"
    should_respond = node.power is PowerState.ON and not node.future and (has_registered or node.missed_heartbeats > 0)
    has_room = base in ("IDLE", "MIXED") and node.usable
    flags = {
        "BLOCKED": base == "IDLE" and any(nodes & node.bit for nodes in cluster.node_table.blocked_by_job.values()),
        "CLOUD": node.conf.state == "CLOUD",
        "COMPLETING": bool(node.orphan_steps) or any(is_completing),
        "DRAIN": status.drain or status.power_request is PowerRequest.ASAP,
        "DYNAMIC_FUTURE": status.claimed,
        "DYNAMIC_NORM": node.dynamic,
        "FAIL": status.fail,
        "INVALID_REG": is_drained_as_invalid(status),
        "MAINTENANCE": any("MAINT" in reservation.flags for reservation in reservations),
        "RESERVED": bool(reservations),
        "PLANNED": has_room and any(each.nodes & node.bit for each in cluster.timeline.reservations.values()),
        "POWER_DOWN": status.power_request in POWER_DOWN_REQUESTS,
        "POWER_UP": status.power_request is PowerRequest.UP,
        "POWERED_DOWN": node.power is PowerState.OFF,
        "POWERING_UP": node.power is PowerState.STARTING,
        "POWERING_DOWN": node.power is PowerState.STOPPING,
        "NOT_RESPONDING": should_respond and not node.responding,
    }
    return base, *(flag for flag, is_set in flags.items() if is_set)
