"""The RPCs about steps: srun's to create one, sstat's to see what they have used, and those of sattach and swait."""

from copy import copy

from batchyard.sched.handlers.targets import find_running_steps
from batchyard.sched.lifecycle import async_steps, step_creation, step_transitions
from batchyard.sched.lifecycle.lookup import find_job
from batchyard.sched.model.calls import CreateStep, StatSteps, StepComponent
from batchyard.sched.model.events import RpcReceived, SavePayloads, SendToNode
from batchyard.sched.model.job import MAX_HET_COMPONENTS, Job, JobRef, JobState
from batchyard.sched.model.node_commands import ConnectToSattach, SampleStepUsage
from batchyard.sched.model.payload import split_by_component
from batchyard.sched.model.replies import (
    ACCESS_DENIED,
    ALREADY_DONE,
    BAD_ARGUMENT,
    BAD_JOB,
    DISABLED,
    JOB_PENDING,
    Done,
    JobsReply,
    Refused,
    StepUpdate,
)
from batchyard.sched.model.step import HOOKS, INTERACTIVE_STEP, StepPhase, names_step
from batchyard.sched.model.step_calls import AttachToStep, WaitForSteps
from batchyard.sched.policy import admission
from batchyard.sched.state.allocation import StatRequest, StepRequest
from batchyard.sched.state.cluster import ClusterState

_MAX_ADDRESS_SIZE = 4096  # bytes; a copy goes to each node of the step


def create_step(cluster: ClusterState, event: RpcReceived, rpc: CreateStep) -> None:
    job = find_job(cluster, JobRef(rpc.job))
    _require_owner_in_person(cluster, event, job, "start a step in")
    allocation = cluster.allocations.get(job.id)
    if allocation and rpc.token in allocation.step_of_token:  # this RPC is a retry, or follows a later component
        step_creation.attach_srun(cluster, event.rpc_id, allocation.step_of_token[rpc.token])
        return
    if rpc.must_exist or not job.active:
        raise Refused(JOB_PENDING if job.state is JobState.PENDING else ALREADY_DONE)

    components = [StepComponent(rpc.token, rpc.job, rpc.spec), *rpc.later_components]
    if rpc.later_components:
        _check_components(cluster, job, components)
    requests = []
    for component, payload in zip(components, split_by_component(event.payload, len(components)), strict=True):
        admission.admit_step(cluster, component.spec)
        requests.append(StepRequest(component.job, component.spec, component.token, payload))
    if rpc.spec.asynchronous:
        cluster.waiters.reply(event.rpc_id, StepUpdate(async_steps.submit(cluster, job, requests[0])))
    else:
        step_creation.start_or_queue(cluster, event.rpc_id, requests)
    cluster.effects.extend(SavePayloads(request.job, request.payload) for request in requests)


def _require_owner_in_person(cluster: ClusterState, event: RpcReceived, job: Job, action: str) -> None:
    """Not even a superuser will do, since a supervisor talks only to a command of the job's owner."""
    cluster.auth.require_owner(event.caller, job)
    if event.caller.uid != job.owner.uid:
        raise Refused(ACCESS_DENIED, f"only {job.owner.name} may {action} job {job.id}")


def _check_components(cluster: ClusterState, job: Job, components: list[StepComponent]) -> None:
    """A heterogeneous step runs in distinct components of a heterogeneous job, or all within one other job."""
    job_ids = {component.job for component in components}
    if len(components) > MAX_HET_COMPONENTS:
        raise Refused(BAD_ARGUMENT, f"a step has at most {MAX_HET_COMPONENTS} components")
    if any(spec.interactive or spec.asynchronous or spec.ends_job for spec in (each.spec for each in components)):
        raise Refused(BAD_ARGUMENT, "a heterogeneous step is not interactive or asynchronous, and does not end its job")
    if not job_ids.issubset(job.het_ids or [job.id]) or (job.het_id and len(job_ids) < len(components)):
        raise Refused(BAD_ARGUMENT, f"each component of the step needs its own component of job {job.het_id or job.id}")
    if job.het_id and "disable_hetjob_steps" in cluster.settings.scheduler_parameters:
        raise Refused(DISABLED, "disable_hetjob_steps keeps each step within one component of its job")


def stat_steps(cluster: ClusterState, event: RpcReceived, rpc: StatSteps) -> JobsReply | None:
    """Ask the nodes what the job's running steps have used so far. `step_results.on_usage_sample` replies."""
    job = find_job(cluster, rpc.job)
    cluster.auth.require_manager(event.caller, job)
    allocation = cluster.allocations.get(job.id)
    if not allocation:
        return JobsReply([job])
    request = StatRequest(steps={}, unanswered=set())
    for step in allocation.steps.values():
        is_named = rpc.job.step is None or names_step(rpc.job.step, step.id)
        if step.id in HOOKS or step.phase is StepPhase.PENDING or not is_named:
            continue
        request.steps[step.id] = copy(step)
        for name in step.unfinished_nodes:
            if cluster.node_table.nodes[name].responding:
                request.unanswered.add((step.id, name))
    if not request.unanswered:
        return JobsReply([job], list(request.steps.values()))
    allocation.stat_requests[event.rpc_id] = request
    cluster.waiters.job_of_rpc[event.rpc_id] = job.id
    for step_id, name in sorted(request.unanswered):
        cluster.effects.append(SendToNode(name, SampleStepUsage(request.steps[step_id].key)))
    return None


def attach_to_step(cluster: ClusterState, event: RpcReceived, rpc: AttachToStep) -> Done:
    job = find_job(cluster, rpc.step)
    _require_owner_in_person(cluster, event, job, "attach to a step of")
    if rpc.step.step is None or len(rpc.address) > _MAX_ADDRESS_SIZE:
        raise Refused(BAD_ARGUMENT)
    for step in find_running_steps(cluster, job, rpc.step.step):
        if not (step.is_numbered or step.id == INTERACTIVE_STEP):
            raise Refused(BAD_JOB)
        if step.spec.asynchronous:
            raise Refused(DISABLED, "an asynchronous step writes straight to its files")
        step_transitions.send_to_nodes(cluster, step, ConnectToSattach(step.key, rpc.address))
    return Done()


def wait_for_steps(cluster: ClusterState, event: RpcReceived, rpc: WaitForSteps) -> Done | None:
    """A job that holds no nodes has no steps. It may have been purged while the controller was away."""
    allocation = cluster.allocations.get(rpc.job)
    if not allocation:
        return Done()
    cluster.auth.require_manager(event.caller, cluster.jobs[rpc.job])
    if not async_steps.has_unfinished_step(allocation, rpc.step):
        return Done()
    allocation.step_waiters[event.rpc_id] = rpc.step
    cluster.waiters.job_of_rpc[event.rpc_id] = rpc.job
    return None


def on_step_rpc_closed(cluster: ClusterState, rpc_id: int, job: Job, client_exited: bool) -> None:
    """A command has exited or lost its connection. A step is cancelled when its last srun exits."""
    allocation = cluster.allocations.get(job.id)
    if not allocation:
        return
    allocation.pending_steps.pop(rpc_id, None)
    allocation.stat_requests.pop(rpc_id, None)
    allocation.step_waiters.pop(rpc_id, None)
    step = allocation.attached_sruns.pop(rpc_id, None)
    if step and client_exited and step not in allocation.attached_sruns.values():
        step_transitions.stop(cluster, job, step, JobState.CANCELLED)
