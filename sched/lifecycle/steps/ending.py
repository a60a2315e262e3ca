"""What follows when a step ends on a node: for the step, for its job and for the node."""

from msgspec.structs import replace

from batchyard.sched import availability
from batchyard.sched.lifecycle import transitions
from batchyard.sched.lifecycle.steps import running, sampling
from batchyard.sched.lifecycle.waiting import PROLOG_HOLD
from batchyard.sched.model.events import Note, SaveStep
from batchyard.sched.model.job import Exit, Job, JobState, Kind
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.step import BATCH, HOOKS, OUT_OF_MEMORY, PROLOG, Result, Step, StepKey, step_label, worst
from batchyard.sched.model.usage import merged
from batchyard.sched.state.cluster import ClusterState


def expected_step(world: ClusterState, node: str, key: StepKey) -> Step | None:
    allocation = world.allocations.get(key.job)
    step = allocation.steps.get(key.step) if allocation else None
    return step if step and step.run == key.run and node in step.unfinished else None


def step_ended(world: ClusterState, node: str, result: Result) -> None:
    if not (step := expected_step(world, node, result.key)):
        return
    job, allocation = world.jobs[step.job], world.allocations[step.job]
    step.unfinished = tuple(name for name in step.unfinished if name != node)
    step.exit = worst(step.exit, result.exit)
    step.usage, step.failure = merged(step.usage, result.usage), step.failure or result.failure
    if node in world.fleet.nodes:
        world.fleet.nodes[node].steps.discard(step.key)
    if result.node_fault:
        _drain(world, node, result.node_fault)
    world.effects.append(SaveStep(step))
    sampling.sampled(world, node, step.key, result.usage)
    if step.id in HOOKS:
        _hook_ended(world, job, step, node, result)
    else:
        _tasks_ended(world, job, step, node, result)
    if step.unfinished:
        return
    step.end_time, step.state = world.now, _final_state(job, step)
    del allocation.steps[step.id]
    for pool in allocation.pools:
        pool.release(step.id)
    if step.id >= 0 and worst(job.derived_exit, step.exit) != job.derived_exit:
        job.derived_exit = step.exit
        world.save(job)
    if step.spec.ends_job and step.exit == OUT_OF_MEMORY:
        _out_of_memory(world, job)
    elif step.spec.ends_job:
        transitions.end_with(world, job, step.exit)
    running.tell_followers(world, step)
    allocation.retry = True
    world.revisit(job.id)


def _final_state(job: Job, step: Step) -> JobState:
    if step.stopping is JobState.NODE_FAIL or (step.stopping is JobState.TIMEOUT and job.state is not JobState.TIMEOUT):
        return step.stopping
    if step.exit == OUT_OF_MEMORY:
        return JobState.OUT_OF_MEMORY
    return (
        JobState.CANCELLED
        if step.stopping or step.exit.signal
        else JobState.FAILED
        if step.exit.code
        else JobState.COMPLETED
    )


def _out_of_memory(world: ClusterState, job: Job) -> None:
    transitions.end(world, job, JobState.OUT_OF_MEMORY, "OutOfMemory", OUT_OF_MEMORY)


def _drain(world: ClusterState, name: str, reason: str) -> None:
    if node := world.fleet.nodes.get(name):
        availability.set_status(world, node, replace(node.status, drain=True), reason)


def _tasks_ended(world: ClusterState, job: Job, step: Step, node: str, result: Result) -> None:
    if result.lost and job.active:
        world.effects.append(Note(f"step {step_label(step.id)} was lost: {result.failure}", job.id, world.now))
    if result.timed_out:
        own = step.spec.time_limit and step.start_time + step.spec.time_limit
        if job.limit_time and not 0 < own < running.job_deadline(world, job):
            transitions.end(world, job, JobState.TIMEOUT, "TimeLimit")
        running.stop(world, job, step, JobState.TIMEOUT)
    if result.lost and not step.spec.no_kill:
        running.stop(world, job, step, JobState.NODE_FAIL)
    elif result.failure and step.id != BATCH:  # the other nodes' tasks would wait for these for ever
        running.stop(world, job, step, JobState.FAILED)
    if step.id == BATCH:
        _script_ended(world, job, node, result)


def _script_ended(world: ClusterState, job: Job, node: str, result: Result) -> None:
    exit, settings = result.exit, world.settings
    job.exit = exit
    if job.state is not JobState.OUT_OF_MEMORY:  # which the controller may have found, and explained
        job.failure = result.failure
    world.save(job)
    if not job.active:
        return
    if result.lost:
        job.failed_node = node
        _run_again(world, job, node, result, JobState.NODE_FAIL, "NodeDown")
    elif result.failure:
        transitions.end(world, job, JobState.FAILED, "JobLaunchFailure")
    elif not exit.signal and exit.code in settings.requeue_exit + settings.requeue_exit_hold:
        transitions.requeue(world, job, hold="user" if exit.code in settings.requeue_exit_hold else "")
    elif exit.status == OUT_OF_MEMORY.status and OUT_OF_MEMORY in (exit, job.derived_exit):  # its own, or an srun's
        _out_of_memory(world, job)
    elif exit.status:
        transitions.end(world, job, JobState.FAILED, "RaisedSignal" if exit.signal else "NonZeroExitCode")
    else:
        transitions.end(world, job, JobState.COMPLETED)


def _run_again(world: ClusterState, job: Job, node: str, result: Result, state: JobState, reason: str) -> None:
    """A script that a broken node never began may wait again, whatever --no-requeue and MaxBatchRequeue say.

    That cannot go on for ever, since each such node is drained.
    """
    if result.lost and result.node_fault and node != CONTROLLER:
        transitions.requeue(world, job, reason, job.held)
    else:
        transitions.fail_or_requeue(world, job, state, reason)


def _hook_ended(world: ClusterState, job: Job, step: Step, node: str, result: Result) -> None:
    if step.stopping or not (result.exit.status or result.timed_out or result.lost):
        return
    name = step.spec.name.capitalize() + "Slurmctld" * (node == CONTROLLER)
    cause = result.failure or ("it timed out" if result.timed_out else f"exit status {result.exit.status}")
    problem = f"{name} failed{f' on {node}' if node else ''}: {cause}"
    world.effects.append(Note(problem, job.id, world.now))
    if not result.lost:
        _drain(world, node, f"{name} error")
    if step.id != PROLOG or not job.active:
        return
    job.failure = problem
    if job.spec.kind is not Kind.BATCH:
        transitions.end(
            world, job, JobState.CANCELLED if node == CONTROLLER else JobState.FAILED, "JobLaunchFailure", Exit(1)
        )
    elif node == CONTROLLER or result.lost or not job.spec.requeue:
        _run_again(world, job, node, result, JobState.FAILED, "JobLaunchFailure")
    else:
        transitions.requeue(world, job, PROLOG_HOLD, hold="user")
