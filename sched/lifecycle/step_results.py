"""What follows when a step ends on a node: for the step, for its job and for the node."""

from msgspec.structs import replace

from batchyard.sched import availability
from batchyard.sched.lifecycle import job_transitions, step_sampling, step_transitions
from batchyard.sched.lifecycle.eligibility import PROLOG_HOLD
from batchyard.sched.model.events import LogEvent, SaveStep
from batchyard.sched.model.job import Exit, Job, JobKind, JobState
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.step import (
    BATCH,
    HOOKS,
    OUT_OF_MEMORY,
    PROLOG,
    Step,
    StepKey,
    StepResult,
    step_label,
    worst_exit,
)
from batchyard.sched.model.usage import merge_usage
from batchyard.sched.state.cluster import ClusterState


def expected_step(cluster: ClusterState, node: str, key: StepKey) -> Step | None:
    allocation = cluster.allocations.get(key.job)
    step = allocation.steps.get(key.step) if allocation else None
    return step if step and step.run == key.run and node in step.unfinished_nodes else None


def on_step_result(cluster: ClusterState, node: str, result: StepResult) -> None:
    if not (step := expected_step(cluster, node, result.key)):
        return
    job, allocation = cluster.jobs[step.job], cluster.allocations[step.job]
    step.unfinished_nodes = tuple(name for name in step.unfinished_nodes if name != node)
    step.exit = worst_exit(step.exit, result.exit)
    step.usage, step.failure = merge_usage(step.usage, result.usage), step.failure or result.failure
    if node in cluster.node_table.nodes:
        cluster.node_table.nodes[node].steps.discard(step.key)
    if result.node_fault:
        _drain(cluster, node, result.node_fault)
    cluster.effects.append(SaveStep(step))
    step_sampling.on_usage_sample(cluster, node, step.key, result.usage)
    if step.id in HOOKS:
        _hook_ended(cluster, job, step, node, result)
    else:
        _tasks_ended(cluster, job, step, node, result)
    if step.unfinished_nodes:
        return
    step.end_time, step.state = cluster.now, _final_state(job, step)
    del allocation.steps[step.id]
    for pool in allocation.pools:
        pool.release(step.id)
    if step.id >= 0 and worst_exit(job.derived_exit, step.exit) != job.derived_exit:
        job.derived_exit = step.exit
        cluster.mark_dirty(job)
    if step.spec.ends_job and step.exit == OUT_OF_MEMORY:
        _out_of_memory(cluster, job)
    elif step.spec.ends_job:
        job_transitions.end_with(cluster, job, step.exit)
    step_transitions.tell_followers(cluster, step)
    allocation.retry = True
    cluster.recheck(job.id)


def _final_state(job: Job, step: Step) -> JobState:
    if step.stop_cause is JobState.NODE_FAIL or (
        step.stop_cause is JobState.TIMEOUT and job.state is not JobState.TIMEOUT
    ):
        return step.stop_cause
    if step.exit == OUT_OF_MEMORY:
        return JobState.OUT_OF_MEMORY
    return (
        JobState.CANCELLED
        if step.stop_cause or step.exit.signal
        else JobState.FAILED
        if step.exit.code
        else JobState.COMPLETED
    )


def _out_of_memory(cluster: ClusterState, job: Job) -> None:
    job_transitions.end(cluster, job, JobState.OUT_OF_MEMORY, "OutOfMemory", OUT_OF_MEMORY)


def _drain(cluster: ClusterState, name: str, reason: str) -> None:
    if node := cluster.node_table.nodes.get(name):
        availability.set_status(cluster, node, replace(node.status, drain=True), reason)


def _tasks_ended(cluster: ClusterState, job: Job, step: Step, node: str, result: StepResult) -> None:
    if result.lost and job.active:
        cluster.effects.append(LogEvent(f"step {step_label(step.id)} was lost: {result.failure}", job.id, cluster.now))
    if result.timed_out:
        own = step.spec.time_limit and step.start_time + step.spec.time_limit
        if job.time_limit_end and not 0 < own < step_transitions.job_deadline(cluster, job):
            job_transitions.end(cluster, job, JobState.TIMEOUT, "TimeLimit")
        step_transitions.stop(cluster, job, step, JobState.TIMEOUT)
    if result.lost and not step.spec.no_kill:
        step_transitions.stop(cluster, job, step, JobState.NODE_FAIL)
    elif result.failure and step.id != BATCH:  # the other nodes' tasks would wait for these for ever
        step_transitions.stop(cluster, job, step, JobState.FAILED)
    if step.id == BATCH:
        _script_ended(cluster, job, node, result)


def _script_ended(cluster: ClusterState, job: Job, node: str, result: StepResult) -> None:
    exit, settings = result.exit, cluster.settings
    job.exit = exit
    if job.state is not JobState.OUT_OF_MEMORY:  # which the controller may have found, and explained
        job.failure = result.failure
    cluster.mark_dirty(job)
    if not job.active:
        return
    if result.lost:
        job.failed_node = node
        _run_again(cluster, job, node, result, JobState.NODE_FAIL, "NodeDown")
    elif result.failure:
        job_transitions.end(cluster, job, JobState.FAILED, "JobLaunchFailure")
    elif not exit.signal and exit.code in settings.requeue_exit + settings.requeue_exit_hold:
        job_transitions.requeue(cluster, job, hold="user" if exit.code in settings.requeue_exit_hold else "")
    elif exit.status == OUT_OF_MEMORY.status and OUT_OF_MEMORY in (exit, job.derived_exit):  # its own, or an srun's
        _out_of_memory(cluster, job)
    elif exit.status:
        job_transitions.end(cluster, job, JobState.FAILED, "RaisedSignal" if exit.signal else "NonZeroExitCode")
    else:
        job_transitions.end(cluster, job, JobState.COMPLETED)


def _run_again(cluster: ClusterState, job: Job, node: str, result: StepResult, state: JobState, reason: str) -> None:
    """A script that a broken node never began may wait again, whatever --no-requeue and MaxBatchRequeue say.

    That cannot go on for ever, since each such node is drained.
    """
    if result.lost and result.node_fault and node != CONTROLLER:
        job_transitions.requeue(cluster, job, reason, job.held)
    else:
        job_transitions.fail_or_requeue(cluster, job, state, reason)


def _hook_ended(cluster: ClusterState, job: Job, step: Step, node: str, result: StepResult) -> None:
    if step.stop_cause or not (result.exit.status or result.timed_out or result.lost):
        return
    name = step.spec.name.capitalize() + "Slurmctld" * (node == CONTROLLER)
    cause = result.failure or ("it timed out" if result.timed_out else f"exit status {result.exit.status}")
    problem = f"{name} failed{f' on {node}' if node else ''}: {cause}"
    cluster.effects.append(LogEvent(problem, job.id, cluster.now))
    if not result.lost:
        _drain(cluster, node, f"{name} error")
    if step.id != PROLOG or not job.active:
        return
    job.failure = problem
    if job.spec.kind is not JobKind.BATCH:
        job_transitions.end(
            cluster, job, JobState.CANCELLED if node == CONTROLLER else JobState.FAILED, "JobLaunchFailure", Exit(1)
        )
    elif node == CONTROLLER or result.lost or not job.spec.requeue:
        _run_again(cluster, job, node, result, JobState.FAILED, "JobLaunchFailure")
    else:
        job_transitions.requeue(cluster, job, PROLOG_HOLD, hold="user")
