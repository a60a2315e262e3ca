"""What the core does about nodes: their reports and their silence."""

from msgspec.structs import replace

from batchyard.sched import conflicts, gpu_use
from batchyard.sched.availability import admit, is_drained_as_unfit, set_status
from batchyard.sched.lifecycle import job_transitions, step_results, step_transitions
from batchyard.sched.lifecycle.job_transitions import RequeueCause
from batchyard.sched.lifecycle.step_results import expected_step, on_step_result
from batchyard.sched.model.events import (
    AnyNodeReport,
    DeviceUseMeasured,
    GpusLocked,
    Heartbeat,
    LogEvent,
    NodeChanged,
    NodeDisconnected,
    NodeRegistered,
    SendToNode,
    StepEnded,
    StepUsageSampled,
)
from batchyard.sched.model.job import Exit, JobKind, JobState
from batchyard.sched.model.node import CONTROLLER, NodeFacts, PowerState
from batchyard.sched.model.node_commands import AckResult, LaunchStep, SampleStepUsage, SetStepState
from batchyard.sched.model.step import StepKey, StepResult
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node_table import Node

NOT_RESPONDING, REBOOTED = "Not responding", "Node unexpectedly rebooted"
_SILENT_CHECKS = 3  # after this many, a node gets no new work


def report(cluster: ClusterState, event: AnyNodeReport) -> None:
    node = cluster.node_table.nodes.get(event.node)
    if not node and event.node != CONTROLLER:
        return
    if node and isinstance(event, GpusLocked):  # not the node's own word, so no sign of life
        node.locked_gpus = event.holders
        gpu_use.note_outside_use(cluster, node)
        return
    restarted = isinstance(event, NodeRegistered) and node is not None and _has_restarted(node, event)
    match event:
        case NodeRegistered() if node and event.facts.foreign_jobs:
            admit(cluster, node, event.facts)  # which drains it
        case NodeRegistered():
            _reconcile(cluster, node, event)
        case StepEnded():
            _ended(cluster, node, event.result)
        case StepUsageSampled():
            step_results.on_usage_sample(cluster, event.node, event.key, event.usage)
        case Heartbeat() if node:
            node.facts = replace(node.facts, load=event.load, free_memory=event.free_memory)
        case DeviceUseMeasured() if node:
            if event.use != node.facts.use:
                node.facts = replace(node.facts, use=event.use)
                cluster.effects.append(NodeChanged(node.name))
            gpu_use.note_processes(cluster, node, event.gpu_processes)
    if node:
        if node.displaced_jobs:
            conflicts.adopt_device_ids(cluster, node)
        if isinstance(event, NodeRegistered | NodeDisconnected) or not node.responding:
            cluster.effects.append(NodeChanged(node.name))
        node.responding = not isinstance(event, NodeDisconnected)
        if node.responding:
            node.missed_heartbeats = 0
            _return_to_service(cluster, node, restarted)
        cluster.node_table.reindex(node)


def _has_restarted(node: Node, event: NodeRegistered) -> bool:
    """Only a controller that has itself restarted must fall back on comparing the two hosts' clocks."""
    started, known = event.facts.start_time, node.facts.start_time
    return started != known if known else started > node.status.reason_time


def _ended(cluster: ClusterState, node: Node | None, result: StepResult) -> None:
    name = node.name if node else CONTROLLER
    on_step_result(cluster, name, result)
    cluster.effects.append(SendToNode(name, AckResult(result.key)))
    if node and result.key in node.orphan_steps:
        node.orphan_steps.remove(result.key)
        for key in sorted((key for key in node.steps if key.job == result.key.job), key=_order):
            _renew(cluster, name, key, present=False)


def _reconcile(cluster: ClusterState, node: Node | None, event: NodeRegistered) -> None:
    """The one recovery mechanism: compares what a node has with what it should have, and settles the difference."""
    present = set(event.running)
    if node:
        node.responding, node.orphan_steps = True, present - node.steps
        for job in sorted({key.job for key in node.orphan_steps}):
            cluster.effects.append(
                LogEvent(f"JobId={job} is killed on {node.name}, where it is no longer meant to run")
            )
        cluster.effects += [
            SendToNode(node.name, SetStepState(key, stop=JobState.NODE_FAIL))
            for key in sorted(node.orphan_steps, key=_order)
        ]
    for result in event.ended:
        _ended(cluster, node, result)
    expected = node.steps if node else {s.key for each in cluster.allocations.values() for s in each.steps.values()}
    forgetful = node is not None and node.status.incarnation not in ("", event.facts.incarnation)
    rebooted = node is not None and _has_rebooted(node, event.facts)
    for key in sorted(expected, key=_order):
        if forgetful and key not in present:  # it may have run before, so it must not be launched again
            cause = "was rebooted" if rebooted else "has a new spool"
            on_step_result(cluster, event.node, _lost(key, f"{event.node} {cause}"))
        else:
            _renew(cluster, event.node, key, key in present)
    if node:
        admit(cluster, node, event.facts)
        conflicts.adopt_device_ids(cluster, node)
        gpu_use.note_processes(cluster, node, event.gpu_processes)
        if rebooted:
            _take_down_after_reboot(cluster, node)


def _has_rebooted(node: Node, facts: NodeFacts) -> bool:
    last_boot, boot = node.status.incarnation.partition("/")[2], facts.incarnation.partition("/")[2]
    return last_boot not in ("", boot)


def _take_down_after_reboot(cluster: ClusterState, node: Node) -> None:
    """A machine that has crashed may do so again. A one-machine cluster is exempt, or a laptop's would never return."""
    if cluster.settings.return_to_service == 2 or node.on_controller_host:
        return
    has_other_reason = node.status.reason not in ("", NOT_RESPONDING) and not is_drained_as_unfit(node.status)
    set_status(cluster, node, replace(node.status, down=True), None if has_other_reason else REBOOTED)
    evacuate(cluster, node)


def _renew(cluster: ClusterState, name: str, key: StepKey, present: bool) -> None:
    """Says again what the node should be doing about this step."""
    if not (step := expected_step(cluster, name, key)):
        return
    job = cluster.jobs[key.job]
    steer = step_transitions.desired_state(cluster, job, step)
    if present:
        cluster.effects.append(SendToNode(name, steer))
    elif step_transitions.may_launch(cluster, job.id, name):
        cluster.effects.append(SendToNode(name, LaunchStep(job, step, steer)))
    if any((key.step, name) in each.unanswered for each in cluster.allocations[job.id].stat_requests.values()):
        cluster.effects.append(SendToNode(name, SampleStepUsage(key)))
    cluster.recheck(job.id)  # its time limit may have been waiting for this node's word


def _order(key: StepKey) -> tuple[int, int]:
    return key.job, key.step


def _lost(key: StepKey, why: str) -> StepResult:
    return StepResult(key, Exit(1), lost=True, failure=why)


def _return_to_service(cluster: ClusterState, node: Node, restarted: bool) -> None:
    policy = cluster.settings.return_to_service
    silenced = node.status.reason == NOT_RESPONDING
    if node.status.down and policy and (silenced or (policy == 2 and restarted and node.conf.state != "DOWN")):
        set_status(cluster, node, replace(node.status, down=False))


def check_silence(cluster: ClusterState, interval: float) -> None:
    """Counts checks and not seconds, so that a paused controller or a stepped clock condemns no node."""
    timeout = cluster.settings.node_timeout
    for node in cluster.node_table.by_index:
        node.missed_heartbeats += 1
        if node.missed_heartbeats > _SILENT_CHECKS and node.responding:
            node.responding = False
            cluster.effects.append(NodeChanged(node.name))
            cluster.node_table.reindex(node)
        expected = node.status.incarnation and node.power is PowerState.ON and not (node.status.down or node.future)
        if timeout and node.missed_heartbeats * interval > timeout and expected:
            node.responding = False
            drain = node.status.drain and not is_drained_as_unfit(node.status)  # that is judged again on its return
            set_status(cluster, node, replace(node.status, down=True, drain=drain), NOT_RESPONDING)
        if node.status.down and not node.responding:
            evacuate(cluster, node)


def evacuate(cluster: ClusterState, node: Node, delay: float = 0) -> None:
    """Ends the work on a node that is down. Where the node cannot be asked, its steps are given up."""
    for job in [cluster.jobs[job_id] for job_id in node.job_uids]:
        essential = len(job.placement) == 1 or (job.spec.kind is JobKind.BATCH and job.nodes[0] == node.name)
        if job.active and (essential or job.configuring or not job.spec.no_kill):
            job.failed_node, job.not_before = node.name, cluster.now + delay if delay else job.not_before
            cause = node.status.reason or "it is being powered down"
            cluster.effects.append(LogEvent(f"is ended, since {node.name} is down: {cause}", job.id, cluster.now))
            job_transitions.fail_or_requeue(cluster, job, RequeueCause.NODE_FAILURE)
    if not node.responding:
        for key in sorted(node.steps, key=_order):
            on_step_result(cluster, node.name, _lost(key, f"{node.name} is down"))
