"""What the core does with the reports of nodes: registrations, heartbeats, the results of steps and measurements.

Commands to a node can be lost, and either daemon can restart. There is one way to recover from all of that: the node
registers with everything in its spool, and `_reconcile` compares this with the steps that the node should have.

    on the node     expected    what is done
    running         yes         The step's desired state is sent again.
    running         no          It is an orphan: it is killed, and the node gets no job until it has ended.
    ended           either      Its result is taken, and acknowledged.
    absent          yes         It is launched again; or given up, if the node may have run it and forgotten.
"""

from msgspec.structs import replace

from batchyard.sched.lifecycle import node_failures, node_gpu_use, node_power, step_results, step_transitions
from batchyard.sched.lifecycle.node_failures import step_order
from batchyard.sched.lifecycle.node_transitions import NodeTransition, transition, update_status
from batchyard.sched.lifecycle.step_results import expected_step, on_step_result
from batchyard.sched.model.events import LogEvent, NodeChanged, SendToNode
from batchyard.sched.model.job import JobState
from batchyard.sched.model.node import CONTROLLER, NodeFacts
from batchyard.sched.model.node_commands import AckResult, SampleStepUsage, SetStepState
from batchyard.sched.model.node_reports import (
    AnyNodeReport,
    GpusLocked,
    GpuUtilizationMeasured,
    Heartbeat,
    NodeDisconnected,
    NodeRegistered,
    StepEnded,
    StepUsageSampled,
)
from batchyard.sched.model.node_validation import invalid_reason, is_drained_as_invalid, resource_shortfalls
from batchyard.sched.model.step import StepKey, StepResult
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node


def on_report(cluster: ClusterState, report: AnyNodeReport) -> None:
    """A report from a host that is no node, such as a login host, is ignored."""
    if node := cluster.node_table.nodes.get(report.node):
        _on_node_report(cluster, node, report)
    elif report.node == CONTROLLER:
        _on_controller_report(cluster, report)


def _on_node_report(cluster: ClusterState, node: Node, report: AnyNodeReport) -> None:
    slurmd_restarted = False
    match report:
        case StepEnded():
            _on_step_ended(cluster, node, report.result)
        case Heartbeat():
            node.facts = replace(node.facts, load=report.load, free_memory=report.free_memory)
        case NodeRegistered():
            node_power.on_registration(cluster, node, report.facts)
            _record_devices(cluster, node, report.facts)
            slurmd_restarted = _has_slurmd_restarted(node, report.facts)
            if report.facts.foreign_jobs:  # these must not be killed as orphans, so the node is only drained
                _accept_facts(cluster, node, report.facts)
            else:
                _reconcile(cluster, node, report)
        case StepUsageSampled():
            step_results.on_usage_sample(cluster, node.name, report.key, report.usage, report.processes)
        case GpuUtilizationMeasured():
            if report.use != node.facts.use:
                node.facts = replace(node.facts, use=report.use)
                cluster.effects.append(NodeChanged(node.name))
            node_gpu_use.check_processes(cluster, node, report.gpu_processes)
        case GpusLocked():
            node.locked_gpus = report.holders
            node_gpu_use.record_outside_use(cluster, node)
            return  # the controller found this out by itself, so it does not show that the node responds

    if node.displaced_jobs:
        node_failures.adopt_device_ids(cluster, node)
    if isinstance(report, NodeRegistered | NodeDisconnected) or not node.responding:
        cluster.effects.append(NodeChanged(node.name))
    node.responding = not isinstance(report, NodeDisconnected)
    if node.responding:
        node.missed_heartbeats = 0
        node_failures.return_to_service(cluster, node, slurmd_restarted)
    cluster.node_table.reindex(node)


def _on_controller_report(cluster: ClusterState, report: AnyNodeReport) -> None:
    """The controller's host runs PrologSlurmctld and EpilogSlurmctld as steps, and reports on them as a node would."""
    match report:
        case StepEnded():
            _accept_result(cluster, CONTROLLER, report.result)
        case StepUsageSampled():
            step_results.on_usage_sample(cluster, CONTROLLER, report.key, report.usage)
        case NodeRegistered():
            for result in report.ended:
                _accept_result(cluster, CONTROLLER, result)
            present = set(report.running)
            keys = {step.key for allocation in cluster.allocations.values() for step in allocation.steps.values()}
            for key in sorted(keys, key=step_order):
                _resend_step(cluster, CONTROLLER, key, is_present=key in present)


def _reconcile(cluster: ClusterState, node: Node, registration: NodeRegistered) -> None:
    facts = registration.facts
    present = set(registration.running)
    node.responding = True
    _kill_orphans(cluster, node, present - node.steps)
    for result in registration.ended:
        _on_step_ended(cluster, node, result)

    has_forgotten = node.status.incarnation not in ("", facts.incarnation)
    has_rebooted = _has_rebooted(node, facts)
    for key in sorted(node.steps, key=step_order):
        if has_forgotten and key not in present:  # the step may have run before, so it must not be launched again
            node_failures.give_up_step(cluster, node.name, key, "was rebooted" if has_rebooted else "has a new spool")
        else:
            _resend_step(cluster, node.name, key, is_present=key in present)

    _accept_facts(cluster, node, facts)
    node_failures.adopt_device_ids(cluster, node)
    node_gpu_use.check_processes(cluster, node, registration.gpu_processes)
    if has_rebooted:
        node_failures.set_down_after_reboot(cluster, node)


def _kill_orphans(cluster: ClusterState, node: Node, orphans: set[StepKey]) -> None:
    node.orphan_steps = orphans
    for job_id in sorted({key.job for key in orphans}):
        cluster.effects.append(LogEvent(f"JobId={job_id} is killed on {node.name}, where it is no longer meant to run"))
    for key in sorted(orphans, key=step_order):
        cluster.effects.append(SendToNode(node.name, SetStepState(key, stop=JobState.NODE_FAIL)))


def _on_step_ended(cluster: ClusterState, node: Node, result: StepResult) -> None:
    _accept_result(cluster, node.name, result)
    if result.key in node.orphan_steps:
        node.orphan_steps.remove(result.key)
        # The steps of the job's next run were held back until its orphans had gone.
        held_back = [key for key in node.steps if key.job == result.key.job]
        for key in sorted(held_back, key=step_order):
            _resend_step(cluster, node.name, key, is_present=False)


def _accept_result(cluster: ClusterState, node_name: str, result: StepResult) -> None:
    on_step_result(cluster, node_name, result)
    cluster.effects.append(SendToNode(node_name, AckResult(result.key)))


def _resend_step(cluster: ClusterState, node_name: str, key: StepKey, is_present: bool) -> None:
    """Tell the node again what it should be doing about a step."""
    step = expected_step(cluster, node_name, key)
    if not step:
        return
    job = cluster.jobs[key.job]
    if is_present:
        cluster.effects.append(SendToNode(node_name, step_transitions.desired_state(cluster, job, step)))
    elif step_transitions.may_launch(cluster, job.id, node_name):
        cluster.effects.append(SendToNode(node_name, step_transitions.launch_command(cluster, job, step)))
    if any((key.step, node_name) in each.unanswered for each in cluster.allocations[job.id].stat_requests.values()):
        cluster.effects.append(SendToNode(node_name, SampleStepUsage(key)))
    cluster.recheck(job.id)  # enforcing its time limit may have been waiting for this node's word


def _accept_facts(cluster: ClusterState, node: Node, facts: NodeFacts) -> None:
    """Take in what a node says about itself. It is drained, or stays so, only if that is invalid."""
    node.facts = replace(facts, devices=())  # the devices are in the status
    if is_drained_as_invalid(node.status):
        transition(cluster, node, NodeTransition.UNDRAIN, incarnation=facts.incarnation)
    else:
        update_status(cluster, node, incarnation=facts.incarnation)
    if not invalid_reason(cluster.config, node.conf, facts):
        for shortfall in resource_shortfalls(cluster.settings, node.conf, facts):
            cluster.effects.append(LogEvent(f"warning: node {node.name}: {shortfall}"))


def _record_devices(cluster: ClusterState, node: Node, facts: NodeFacts) -> None:
    """The node table is rebuilt at the next Tick, and so only once for all the nodes that start together."""
    if facts.devices == node.status.devices:
        return
    old_faults = {(device.name, device.index): device.fault for device in node.status.devices}
    for device in facts.devices:
        if device.fault != old_faults.get((device.name, device.index), ""):
            change = f"is withdrawn: {device.fault}" if device.fault else "is back"
            cluster.effects.append(LogEvent(f"{device.name} {device.index} of {node.name} {change}"))
    update_status(cluster, node, devices=facts.devices)
    cluster.node_table_stale = True


def _has_slurmd_restarted(node: Node, facts: NodeFacts) -> bool:
    if node.facts.start_time:
        return facts.start_time != node.facts.start_time
    # The controller has itself restarted, and must fall back on comparing the two hosts' clocks.
    return facts.start_time > node.status.reason_time


def _has_rebooted(node: Node, facts: NodeFacts) -> bool:
    return _boot_id(node.status.incarnation) not in ("", _boot_id(facts.incarnation))


def _boot_id(incarnation: str) -> str:
    _spool_id, _, boot_id = incarnation.partition("/")
    return boot_id
