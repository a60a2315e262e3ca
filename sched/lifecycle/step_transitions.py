"""The life of a step: its launch, the legal transitions between its phases, and the commands to its nodes.

    RUNNING -> FINISHED                 a step whose tasks exit
    RUNNING -> STOPPING -> FINISHED     a step that is killed
    PENDING -> RUNNING                  an asynchronous step that has found its resources (async_steps.py)
    PENDING -> FINISHED                 one that is cancelled before that

Any other step that waits for resources has no record yet: it is a StepRequest in step_creation.py. `launch` takes the
new record, which is RUNNING. TRANSITIONS lists every edge, and in the core only this module changes the fields from
which `Step.phase` follows: `state` and `stop_cause`. step_results.py takes in the nodes' reports.

A job's script, prolog and epilog are steps too, so that one mechanism launches, limits and recovers them all.

Nodes are sent a step's desired state, and not a change to it. So a command may be repeated, or replaced by a later one,
and a node that registers again needs only the latest.
"""

from math import inf

from msgspec.structs import replace

from batchyard.sched.lifecycle import step_ports
from batchyard.sched.lifecycle.step_placement import hold_resources, node_resources_of
from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.events import SaveStep, SendToNode
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.node import CONTROLLER
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, SetStepState, SignalStep
from batchyard.sched.model.payload import for_launch
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import StepUpdate
from batchyard.sched.model.resources import NodeAllocation, Placement
from batchyard.sched.model.step import (
    BATCH_STEP,
    EPILOG_STEP,
    EXTERN_STEP,
    FORWARDED_SIGNALS,
    HOOKS,
    INTERACTIVE_STEP,
    OUT_OF_MEMORY,
    PROLOG_STEP,
    Step,
    StepPhase,
    StepSpec,
    step_label,
)
from batchyard.sched.state.allocation import JobAllocation, fit_key
from batchyard.sched.state.cluster import ClusterState

# Each legal change of phase, with the function that makes it. Any other change raises IllegalStepTransition.
TRANSITIONS: dict[tuple[StepPhase, StepPhase], str] = {
    (StepPhase.PENDING, StepPhase.RUNNING): "start_pending",
    (StepPhase.PENDING, StepPhase.FINISHED): "finish",
    (StepPhase.RUNNING, StepPhase.STOPPING): "stop",  # scancel, its job's end, its time limit, or a failure on one node
    (StepPhase.RUNNING, StepPhase.FINISHED): "finish",
    (StepPhase.STOPPING, StepPhase.FINISHED): "finish",
}

ONE_TASK = ((0,),)  # the ranks of a step that has one task


class IllegalStepTransition(Exception):
    """A change of a step's phase that TRANSITIONS does not list. It is a bug in the caller."""


def _check_transition(step: Step, phase: StepPhase) -> None:
    if (step.phase, phase) not in TRANSITIONS:
        name = f"{step.job}.{step_label(step.id)}"
        raise IllegalStepTransition(f"step {name} cannot go from {step.phase.name} to {phase.name}")


# Launching


def launch(cluster: ClusterState, job: Job, step: Step) -> None:
    step.unfinished_nodes = tuple(step.nodes)
    step.job_suspended_before = _total_suspension(cluster, job)
    index_step(cluster, step)
    cluster.effects.append(SaveStep(step))
    command = launch_command(cluster, job, step)
    for name in step.unfinished_nodes:
        if may_launch(cluster, job.id, name):
            cluster.effects.append(SendToNode(name, command))


def start_pending(cluster: ClusterState, job: Job, step: Step, placed: Step) -> None:
    """Launch an asynchronous step. `placed` is its record with the resources that it has found."""
    _check_transition(step, StepPhase.RUNNING)
    _leave_queue(cluster.allocations[job.id], step)
    hold_resources(node_resources_of(cluster, job), placed)
    launch(cluster, job, placed)


def _leave_queue(allocation: JobAllocation, step: Step) -> None:
    key = fit_key(step.spec)
    del allocation.async_queues[key][step.id]
    if not allocation.async_queues[key]:
        del allocation.async_queues[key]


def launch_command(cluster: ClusterState, job: Job, step: Step) -> LaunchStep:
    components = cluster.components_of(job) if job.het_id and step.id == BATCH_STEP else ()
    addresses = cluster.node_table.default_topology.addresses(allocated.node for allocated in step.placement)
    state = desired_state(cluster, job, step)
    return LaunchStep(job, step, state, het_components=tuple(components), topology_addresses=addresses)


def index_step(cluster: ClusterState, step: Step) -> None:
    """Enter a new or stored step in its job's allocation, and on the nodes that have yet to report its end."""
    allocation = cluster.allocations[step.job]
    if step.token:
        allocation.step_of_token[step.token] = step
    if step.phase is not StepPhase.FINISHED:
        allocation.steps[step.id] = step
    if step.phase is StepPhase.PENDING:
        allocation.async_queues.setdefault(fit_key(step.spec), {})[step.id] = step
        allocation.retry_pending_steps = True
    for name in step.unfinished_nodes:
        if node := cluster.node_table.nodes.get(name):
            node.steps.add(step.key)


def may_launch(cluster: ClusterState, job_id: int, node_name: str) -> bool:
    """Whether a launch can be sent to the node now. If not, it is sent when the node is next reconciled.

    An orphan step of the same job may still hold some of the job's resources there, so it must end first.
    """
    node = cluster.node_table.nodes.get(node_name)
    if not node:  # the controller's own host, for PrologSlurmctld and EpilogSlurmctld
        return True
    return node.responding and not any(key.job == job_id for key in node.orphan_steps)


def one_task_on_batch_host(job: Job) -> Placement:
    """The placement of the batch step and the interactive step, which see all that the job has on that node."""
    return tuple(replace(allocated, tasks=1) for allocated in job.placement if allocated.node == job.batch_host)


def launch_script(cluster: ClusterState, job: Job) -> None:
    placement = one_task_on_batch_host(job)
    payload = for_launch(job.payload)
    step = Step(job.id, job.run, BATCH_STEP, StepSpec("batch"), placement, cluster.now, payload=payload, ranks=ONE_TASK)
    launch(cluster, job, step)


def launch_extern(cluster: ClusterState, job: Job) -> None:
    """It is counted as one task on each node, as in Slurm."""
    placement = tuple(replace(allocated, tasks=1) for allocated in job.placement)
    ranks = tuple((rank,) for rank in range(len(placement)))
    spec = StepSpec(step_label(EXTERN_STEP))
    launch(cluster, job, Step(job.id, job.run, EXTERN_STEP, spec, placement, cluster.now, ranks=ranks))


def launch_prolog(cluster: ClusterState, job: Job) -> None:
    """Launch Prolog and PrologSlurmctld, as far as they are configured."""
    settings = cluster.settings
    placement = _hook_placement(cluster, job.placement, bool(settings.controller_prolog), bool(settings.prolog))
    if placement:
        _launch_hook(cluster, job, PROLOG_STEP, placement, settings.prolog_timeout)
        job.reason = PendingReason.PROLOG


def launch_epilog(cluster: ClusterState, job: Job) -> None:
    """Launch Epilog and EpilogSlurmctld, as far as they are configured."""
    settings = cluster.settings
    placement = _hook_placement(cluster, job.placement, bool(settings.controller_epilog), bool(settings.epilog))
    if placement:
        _launch_hook(cluster, job, EPILOG_STEP, placement, settings.epilog_timeout)


def launch_node_epilog(cluster: ClusterState, job: Job, nodes: Placement) -> None:
    """Launch Epilog, if it is configured, on nodes that leave a job that runs on."""
    placement = _hook_placement(cluster, nodes, on_controller=False, on_nodes=bool(cluster.settings.epilog))
    if placement:
        _launch_hook(cluster, job, EPILOG_STEP, placement, cluster.settings.epilog_timeout)


def _hook_placement(cluster: ClusterState, nodes: Placement, on_controller: bool, on_nodes: bool) -> Placement:
    """Where a prolog or epilog runs. A node that is down and does not respond is left out."""
    placement = [NodeAllocation(CONTROLLER)] if on_controller else []
    if on_nodes:
        for allocated in nodes:
            node = cluster.node_table.nodes.get(allocated.node)
            if node and (node.responding or not node.status.down):
                placement.append(allocated)
    return tuple(placement)


def _launch_hook(cluster: ClusterState, job: Job, step_id: int, placement: Placement, timeout: int | None) -> None:
    spec = StepSpec(step_label(step_id), time_limit=timeout or 0)
    launch(cluster, job, Step(job.id, job.run, step_id, spec, placement, cluster.now))


# Commands to a step's nodes


def job_kill_time(cluster: ClusterState, job: Job) -> float:
    """When the job is killed for its time limit, which is after any OverTimeLimit; 0 if never."""
    over_time_limit = cluster.node_table.over_time_limit(job.partition)
    if not job.time_limit_end or over_time_limit == inf:
        return 0
    return job.time_limit_end + over_time_limit


def desired_state(cluster: ClusterState, job: Job, step: Step) -> SetStepState:
    """The state that the step's supervisors must bring it to.

    Hooks ignore their job's suspension and time limit. So does the extern step, or it would report a timeout for a job
    that has ended in time while the controller was away.
    """
    kill_time = step.time_limit_end
    if step.id in (*HOOKS, EXTERN_STEP):
        return SetStepState(step.key, kill_time, stop=step.stop_cause)
    if job.state is JobState.SUSPENDED:
        return SetStepState(step.key, suspended=True, stop=step.stop_cause)
    if kill_time_of_job := job_kill_time(cluster, job):
        kill_time = min(kill_time or inf, kill_time_of_job)
    return SetStepState(step.key, kill_time, stop=step.stop_cause)


def send_desired_states(cluster: ClusterState, job: Job) -> None:
    """For all the job's steps, after a change to its suspension or its time limit."""
    for step in cluster.allocations[job.id].steps.values():
        send_to_nodes(cluster, step, desired_state(cluster, job, step))


def signal_job(cluster: ClusterState, job: Job, signal: int, scope: SignalScope) -> None:
    """Signal the job's steps within the scope. Its prologs and epilogs are never signalled."""
    reaches_shell = scope is not SignalScope.STEPS
    reaches_steps = scope is not SignalScope.BATCH
    for step in cluster.allocations[job.id].steps.values():
        if step.is_numbered and reaches_steps:
            send_to_nodes(cluster, step, SignalStep(step.key, signal))
        elif step.id in (BATCH_STEP, INTERACTIVE_STEP) and reaches_shell:
            # The steps get the signal directly, and their sruns would pass it on a second time.
            spared = _sruns_beside(cluster, step) if reaches_steps and signal in FORWARDED_SIGNALS else ()
            send_to_nodes(cluster, step, SignalStep(step.key, signal, children=reaches_steps, spared=spared))


def _sruns_beside(cluster: ClusterState, shell: Step) -> tuple[int, ...]:
    """The pids of the job's sruns that run on the host of its batch or interactive step."""
    host = cluster.node_table.nodes[shell.nodes[0]].facts.hostname
    specs = (step.spec for step in cluster.allocations[shell.job].steps.values() if step.is_numbered)
    return tuple(spec.srun_pid for spec in specs if spec.srun_host == host and not spec.asynchronous)


def send_to_nodes(cluster: ClusterState, step: Step, command: AnyStepCommand) -> None:
    for name in step.unfinished_nodes:
        cluster.effects.append(SendToNode(name, command))


# Stopping and finishing


def stop(cluster: ClusterState, job: Job, step: Step, cause: JobState) -> None:
    """Have the step killed on its nodes. The first cause stands."""
    stop_all(cluster, job, [step], cause)


def stop_all(cluster: ClusterState, job: Job, steps: list[Step], cause: JobState) -> None:
    """Stop several steps. This goes through the job's sruns only once, since there may be thousands of each."""
    stopped_ids = set()
    for step in steps:
        if step.stop_cause:
            continue
        if step.phase is StepPhase.PENDING:
            _cancel_pending(cluster, job, step, cause)
            continue
        _check_transition(step, StepPhase.STOPPING)
        step.stop_cause = cause
        stopped_ids.add(step.id)
        cluster.effects.append(SaveStep(step))
        send_to_nodes(cluster, step, desired_state(cluster, job, step))
    if not stopped_ids:
        return
    for rpc_id, step in cluster.allocations[job.id].attached_sruns.items():
        if step.id in stopped_ids:
            cluster.waiters.reply(rpc_id, StepUpdate(step), last=False)


def _cancel_pending(cluster: ClusterState, job: Job, step: Step, cause: JobState) -> None:
    """No node knows of the step, so it finishes at once."""
    _leave_queue(cluster.allocations[job.id], step)
    step.stop_cause = cause
    finish(cluster, job, step)
    cluster.effects.append(SaveStep(step))
    cluster.recheck(job.id)


def finish(cluster: ClusterState, job: Job, step: Step) -> None:
    """Every node has reported the step's end, so it gets its final state and gives its resources back to the job."""
    _check_transition(step, StepPhase.FINISHED)
    step.state = _final_state(job, step)
    step.end_time = cluster.now
    if step.start_time:
        step.suspended_for = _total_suspension(cluster, job) - step.job_suspended_before
    allocation = cluster.allocations[job.id]
    del allocation.steps[step.id]
    for node_resources in allocation.node_resources:
        node_resources.release(step.id)
    allocation.retry_pending_steps = True
    if step.ports:
        step_ports.on_release(cluster, step)


def _total_suspension(cluster: ClusterState, job: Job) -> float:
    """For how many seconds the job has been suspended, up to now."""
    present_suspension = cluster.now - job.suspend_time if job.state is JobState.SUSPENDED else 0
    return job.suspended_for + present_suspension


def _final_state(job: Job, step: Step) -> JobState:
    if step.phase is StepPhase.PENDING:
        return JobState.FAILED if step.failure else JobState.CANCELLED
    if step.id == EXTERN_STEP:  # being stopped is its ordinary end
        return JobState.NODE_FAIL if step.failure else JobState.COMPLETED
    if step.stop_cause is JobState.NODE_FAIL:
        return JobState.NODE_FAIL
    if step.stop_cause is JobState.TIMEOUT and job.state is not JobState.TIMEOUT:  # by its own limit
        return JobState.TIMEOUT
    if step.exit == OUT_OF_MEMORY:
        return JobState.OUT_OF_MEMORY
    if step.exit.signal or step.stop_cause is JobState.FAILED:
        return JobState.CANCELLED
    # As in Slurm, a step that was stopped but then exited by itself is judged by its exit code.
    return JobState.FAILED if step.exit.code else JobState.COMPLETED
