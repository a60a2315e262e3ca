"""What happens when a node stops responding, reboots or has its devices changed under its jobs."""

from batchyard.sched.lifecycle import job_transitions, resize
from batchyard.sched.lifecycle.job_transitions import RequeueCause
from batchyard.sched.lifecycle.node_transitions import NodeTransition, transition, update_status
from batchyard.sched.lifecycle.step_results import on_step_result
from batchyard.sched.model.events import LogEvent, NodeChanged
from batchyard.sched.model.job import Exit, Job, JobKind
from batchyard.sched.model.node import PowerState
from batchyard.sched.model.node_validation import is_drained_as_invalid
from batchyard.sched.model.replies import UserMessage
from batchyard.sched.model.step import StepKey, StepResult
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.node import Node

NOT_RESPONDING = "Not responding"
REBOOTED = "Node unexpectedly rebooted"

_MAX_MISSED_HEARTBEATS = 3  # after more, a node gets no new work


def check_heartbeats(cluster: ClusterState, interval: float) -> None:
    """Called every `interval` seconds. It sets a node DOWN after SlurmdTimeout.

    It counts checks and not seconds, so that neither a paused controller nor a stepped clock sets a node DOWN.
    """
    timeout = cluster.settings.node_timeout
    for node in cluster.node_table.by_index:
        node.missed_heartbeats += 1
        if node.missed_heartbeats > _MAX_MISSED_HEARTBEATS and node.responding:
            node.responding = False
            cluster.effects.append(NodeChanged(node.name))
            cluster.node_table.reindex(node)
        if timeout and node.missed_heartbeats * interval > timeout and _is_expected_to_respond(node):
            _set_down_as_not_responding(cluster, node)
        if node.status.down and not node.responding:
            end_jobs_on_node(cluster, node)


def _is_expected_to_respond(node: Node) -> bool:
    has_ever_registered = bool(node.status.incarnation)
    return has_ever_registered and node.power is PowerState.ON and not (node.status.down or node.future)


def _set_down_as_not_responding(cluster: ClusterState, node: Node) -> None:
    was_invalid = is_drained_as_invalid(node.status)
    node.responding = False
    transition(cluster, node, NodeTransition.NOT_RESPONDING, NOT_RESPONDING)
    if was_invalid:  # the node is validated again when it returns
        transition(cluster, node, NodeTransition.UNDRAIN)


def set_down_after_reboot(cluster: ClusterState, node: Node) -> None:
    """A machine that has crashed may do so again. A one-machine cluster is exempt, or a laptop's would never return."""
    if cluster.settings.return_to_service == 2 or node.on_controller_host:
        return
    has_other_reason = node.status.reason not in ("", NOT_RESPONDING) and not is_drained_as_invalid(node.status)
    transition(cluster, node, NodeTransition.UNEXPECTED_REBOOT, None if has_other_reason else REBOOTED)
    end_jobs_on_node(cluster, node)


def return_to_service(cluster: ClusterState, node: Node, slurmd_restarted: bool) -> None:
    """Apply ReturnToService to a node that has just been heard from."""
    policy = cluster.settings.return_to_service
    if not (node.status.down and policy):
        return
    was_not_responding = node.status.reason == NOT_RESPONDING
    if was_not_responding or (policy == 2 and slurmd_restarted and node.conf.state != "DOWN"):
        transition(cluster, node, NodeTransition.RETURN_TO_SERVICE)


def end_jobs_on_node(cluster: ClusterState, node: Node, requeue_delay: float = 0) -> None:
    """End or requeue the jobs of a node that is down. If the node does not respond, its steps are given up as lost."""
    for job in [cluster.jobs[job_id] for job_id in node.job_uids]:
        if not _runs_on(job, node):
            continue
        cause = node.status.reason or "it is being powered down"
        for rpc_id in cluster.waiters.attached.get(job.het_id or job.id, ()):
            cluster.waiters.reply(rpc_id, UserMessage(f"Node failure on {node.name}"), last=False)
        if _survives_loss_of(job, node):
            cluster.effects.append(
                LogEvent(f"goes on without {node.name}, which is down: {cause}", job.id, cluster.now)
            )
            resize.remove_nodes(cluster, job, [node.name])
            continue
        if requeue_delay:
            job.not_before = cluster.now + requeue_delay
        _fail_job(cluster, job, node, f"is down: {cause}")
    if not node.responding:
        for key in sorted(node.steps, key=step_order):
            give_up_step(cluster, node.name, key, "is down")


def _runs_on(job: Job, node: Node) -> bool:
    """A node that a job has given up still lists the job, until the job's steps and epilog there have ended."""
    return job.active and node.name in job.nodes


def _survives_loss_of(job: Job, node: Node) -> bool:
    """Under --no-kill, a job that has begun needs only the node of its batch script."""
    is_only_node = len(job.placement) == 1
    is_batch_host = job.spec.kind is JobKind.BATCH and job.batch_host == node.name
    return job.spec.no_kill and not (is_only_node or is_batch_host or job.configuring)


def _fail_job(cluster: ClusterState, job: Job, node: Node, what_happened: str) -> None:
    job.failed_node = node.name
    cluster.effects.append(LogEvent(f"is ended, since {node.name} {what_happened}", job.id, cluster.now))
    job_transitions.fail_or_requeue(cluster, job, RequeueCause.NODE_FAILURE)


def give_up_step(cluster: ClusterState, node_name: str, key: StepKey, what_happened: str) -> None:
    """End the node's part of a step, although the node has not reported its result."""
    result = StepResult(key, Exit(1), lost=True, failure=f"{node_name} {what_happened}")
    on_step_result(cluster, node_name, result)


def step_order(key: StepKey) -> tuple[int, int]:
    """A sort key, so that the order of effects does not depend on the order of a set."""
    return key.job, key.step


def adopt_device_ids(cluster: ClusterState, node: Node) -> None:
    """Accept the node's word for which device is at which position.

    A job holds devices by position. If a position now has another device, the job is ended. The node gets no other job,
    and the old ids stay in its status, until that job's steps have gone.
    """
    reported = node.facts.device_ids
    changed_positions = 0
    for position, device in enumerate(node.status.device_ids):
        if position >= len(reported) or device.differs_from(reported[position]):
            changed_positions |= 1 << position
    affected = {job_id for job_id, held in node.resources.holders.items() if held.touched_devices & changed_positions}
    node.displaced_jobs = affected & {key.job for key in node.steps}
    for job_id in sorted(affected):
        job = cluster.jobs[job_id]
        if _runs_on(job, node):
            _fail_job(cluster, job, node, "has other devices than it had")
    update_status(cluster, node, device_ids=node.status.device_ids if node.displaced_jobs else reported)
