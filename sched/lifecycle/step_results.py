"""What follows from a node's report on a step: for the step, for its job and for the node.

Each node of a step reports its own result, and the step finishes with the last. The result of a job's script ends the
job, and a failed prolog keeps it from running. A report that is repeated, or that is of an earlier run, is ignored.
"""

from batchyard.sched.lifecycle import job_transitions, node_transitions, step_transitions
from batchyard.sched.lifecycle.job_transitions import RequeueCause
from batchyard.sched.lifecycle.node_transitions import NodeTransition
from batchyard.sched.model.events import LogEvent, SaveStep
from batchyard.sched.model.job import NOT_HELD, USER_HOLD, Exit, Job, JobKind, JobState
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.reasons import EndReason
from batchyard.sched.model.replies import JobsReply, StepUpdate
from batchyard.sched.model.step import (
    BATCH_STEP,
    EPILOG_STEP,
    EXTERN_STEP,
    HOOKS,
    OUT_OF_MEMORY,
    PROLOG_STEP,
    Step,
    StepKey,
    StepResult,
    step_label,
    worst_exit,
)
from batchyard.sched.model.usage import StepProcess, Usage, merge_usage
from batchyard.sched.state.cluster import ClusterState


def expected_step(cluster: ClusterState, node: str, key: StepKey) -> Step | None:
    """The step with this key, if the node has yet to report its end."""
    allocation = cluster.allocations.get(key.job)
    step = allocation.steps.get(key.step) if allocation else None
    if step and step.run == key.run and node in step.unfinished_nodes:
        return step
    return None


def on_step_result(cluster: ClusterState, node: str, result: StepResult) -> None:
    step = expected_step(cluster, node, result.key)
    if not step:
        return
    job = cluster.jobs[step.job]
    step.unfinished_nodes = tuple(name for name in step.unfinished_nodes if name != node)
    step.exit = worst_exit(step.exit, result.exit)
    step.usage = merge_usage(step.usage, result.usage)
    step.failure = step.failure or result.failure
    if node in cluster.node_table.nodes:
        cluster.node_table.nodes[node].steps.discard(step.key)
    if result.node_fault:
        _drain(cluster, node, result.node_fault)
    cluster.effects.append(SaveStep(step))
    on_usage_sample(cluster, node, step.key, result.usage)  # an sstat that waits gets no other answer from this node
    if step.id in HOOKS:
        _on_hook_result(cluster, job, step, node, result)
    elif step.id != EXTERN_STEP:  # which goes on on its other nodes
        _on_tasks_result(cluster, job, step, result)
    if step.id == BATCH_STEP:
        _on_script_result(cluster, job, node, result)
    if not step.unfinished_nodes:
        _on_last_result(cluster, job, step)
    elif job.leaving_nodes:  # this may be one of them
        cluster.recheck(job.id)


def _on_last_result(cluster: ClusterState, job: Job, step: Step) -> None:
    step_transitions.finish(cluster, job, step)
    if step.is_numbered and worst_exit(job.derived_exit, step.exit) != job.derived_exit:
        job.derived_exit = step.exit
        cluster.mark_dirty(job)
    if step.spec.ends_job:
        job_transitions.end_with_exit(cluster, job, step.exit)
    attached_sruns = cluster.allocations[job.id].attached_sruns
    for rpc_id in [rpc_id for rpc_id, attached_to in attached_sruns.items() if attached_to is step]:
        cluster.waiters.reply(rpc_id, StepUpdate(step))
        del attached_sruns[rpc_id]
    cluster.recheck(job.id)


def _on_tasks_result(cluster: ClusterState, job: Job, step: Step, result: StepResult) -> None:
    """A timeout or a failure on one node stops the step on the others."""
    if result.lost and job.active:
        cluster.effects.append(LogEvent(f"step {step_label(step.id)} was lost: {result.failure}", job.id, cluster.now))
    if result.timed_out:
        own_limit_came_first = 0 < step.time_limit_end < step_transitions.job_kill_time(cluster, job)
        if job.time_limit_end and not own_limit_came_first:
            job_transitions.end_at_time_limit(cluster, job)
        step_transitions.stop(cluster, job, step, JobState.TIMEOUT)
    if result.lost:
        if not step.spec.no_kill:
            step_transitions.stop(cluster, job, step, JobState.NODE_FAIL)
    elif result.failure and step.id != BATCH_STEP:  # the other nodes' tasks would wait for these for ever
        step_transitions.stop(cluster, job, step, JobState.FAILED)


def _on_script_result(cluster: ClusterState, job: Job, node: str, result: StepResult) -> None:
    """End or requeue the job, according to how its batch script ended."""
    exit = result.exit
    job.exit = exit
    if job.state is not JobState.OUT_OF_MEMORY:  # the controller may have found that itself, and explained it
        job.failure = result.failure
    cluster.mark_dirty(job)
    if not job.active:
        return
    settings = cluster.settings
    if result.lost:
        job.failed_node = node
        _retry_after_fault(cluster, job, node, result, RequeueCause.NODE_FAILURE)
    elif result.failure:
        job_transitions.end(cluster, job, JobState.FAILED, EndReason.LAUNCH_FAILURE)
    elif not exit.signal and exit.code in settings.requeue_exit_hold:
        job_transitions.requeue(cluster, job, RequeueCause.SPECIAL_EXIT, USER_HOLD)
    elif not exit.signal and exit.code in settings.requeue_exit:
        job_transitions.requeue(cluster, job, RequeueCause.EXIT_CODE, NOT_HELD)
    elif exit.status == OUT_OF_MEMORY.status and OUT_OF_MEMORY in (exit, job.derived_exit):
        job_transitions.end_out_of_memory(cluster, job)  # the script ran out of memory, or passed on an srun's status
    elif exit.status and _is_requeued_on_failure(cluster, job):
        job_transitions.requeue(cluster, job, RequeueCause.SCRIPT_FAILURE, job.held or USER_HOLD)
    elif exit.signal:
        job_transitions.end(cluster, job, JobState.FAILED, EndReason.RAISED_SIGNAL)
    elif exit.code:
        job_transitions.end(cluster, job, JobState.FAILED, EndReason.NON_ZERO_EXIT_CODE)
    else:
        job_transitions.end(cluster, job, JobState.COMPLETED)


def _is_requeued_on_failure(cluster: ClusterState, job: Job) -> bool:
    """Under --requeue=expedite. A preemption or --retry decides for itself what becomes of the job."""
    return job_transitions.wants_expedited_requeue(cluster, job) and not (job.preempt_mode or job.spec.retry)


def _on_hook_result(cluster: ClusterState, job: Job, step: Step, node: str, result: StepResult) -> None:
    """A prolog or epilog that fails drains its node. A failed prolog also ends or requeues the job."""
    has_failed = result.exit.status or result.timed_out or result.lost
    if step.stop_cause or not has_failed:
        return
    program = step.spec.name.capitalize()
    if result.failure:
        cause = result.failure
    elif result.timed_out:
        cause = "it timed out"
    else:
        cause = f"exit status {result.exit.status}"
    problem = f"{program}Slurmctld failed: {cause}" if node == CONTROLLER else f"{program} failed on {node}: {cause}"
    cluster.effects.append(LogEvent(problem, job.id, cluster.now))
    if not result.lost:
        _drain(cluster, node, f"{program} error")
    if step.id == PROLOG_STEP and job.active:
        job.failure = problem
        _on_prolog_failure(cluster, job, node, result)
    elif step.id == EPILOG_STEP and node != CONTROLLER:
        job_transitions.on_epilog_failed(cluster, job)


def _on_prolog_failure(cluster: ClusterState, job: Job, node: str, result: StepResult) -> None:
    if job.spec.kind is not JobKind.BATCH:
        state = JobState.CANCELLED if node == CONTROLLER else JobState.FAILED
        job_transitions.end(cluster, job, state, EndReason.LAUNCH_FAILURE, Exit(1))
    elif node == CONTROLLER or result.lost or not job.spec.requeue:
        _retry_after_fault(cluster, job, node, result, RequeueCause.LAUNCH_FAILURE)
    elif "nohold_on_prolog_fail" in cluster.settings.scheduler_parameters:  # the node is drained, so this ends
        job_transitions.requeue(cluster, job, RequeueCause.PROLOG_FAILURE, job.held)
    else:
        job_transitions.requeue(cluster, job, RequeueCause.PROLOG_FAILURE, USER_HOLD)


def _retry_after_fault(cluster: ClusterState, job: Job, node: str, result: StepResult, cause: RequeueCause) -> None:
    """A script that a broken node never began is requeued, whatever --no-requeue and MaxBatchRequeue say.

    That cannot go on for ever, since each such node is drained.
    """
    if result.lost and result.node_fault and node != CONTROLLER:
        job_transitions.requeue(cluster, job, cause, job.held)
    else:
        job_transitions.fail_or_requeue(cluster, job, cause)


def _drain(cluster: ClusterState, name: str, reason: str) -> None:
    if node := cluster.node_table.nodes.get(name):
        node_transitions.transition(cluster, node, NodeTransition.DRAIN, reason)


def on_usage_sample(
    cluster: ClusterState, node: str, key: StepKey, usage: Usage, processes: tuple[StepProcess, ...] = ()
) -> None:
    """Add a node's figures to each sstat request that waits for them, and answer those that are then complete."""
    allocation = cluster.allocations.get(key.job)
    if not allocation:
        return
    for rpc_id, request in list(allocation.stat_requests.items()):
        if (key.step, node) not in request.unanswered:
            continue
        request.unanswered.remove((key.step, node))
        step = request.steps[key.step]
        step.usage = merge_usage(step.usage, usage)
        step.processes += processes
        if not request.unanswered:
            del allocation.stat_requests[rpc_id]
            cluster.waiters.reply(rpc_id, JobsReply([cluster.jobs[key.job]], list(request.steps.values())))
