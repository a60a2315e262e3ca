"""The RPCs about steps: srun's to create one, and sstat's to see what they have used."""

from copy import copy

from batchyard.sched.lifecycle import arrays, step_creation, step_transitions
from batchyard.sched.model.calls import CreateStep, StatSteps
from batchyard.sched.model.events import RpcReceived, SavePayloads, SendToNode
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.node_commands import SampleStepUsage
from batchyard.sched.model.replies import ACCESS_DENIED, ALREADY_DONE, JOB_PENDING, JobsReply, Refused
from batchyard.sched.model.step import HOOKS
from batchyard.sched.policy import admission
from batchyard.sched.state.allocation import StatRequest, StepRequest
from batchyard.sched.state.cluster import ClusterState


def create_step(cluster: ClusterState, event: RpcReceived, rpc: CreateStep) -> None:
    job = arrays.find_one(cluster, JobRef(rpc.job))
    cluster.auth.require_owner(event.caller, job)
    if event.caller.uid != job.owner.uid:  # not even a superuser
        raise Refused(ACCESS_DENIED, f"only {job.owner.name} may start a step in job {job.id}")
    allocation = cluster.allocations.get(job.id)
    if allocation and rpc.token in allocation.step_of_token:  # this RPC is a retry
        step_creation.attach_srun(cluster, event.rpc_id, allocation.step_of_token[rpc.token])
        return
    if not job.active:
        raise Refused(JOB_PENDING if job.state is JobState.PENDING else ALREADY_DONE)
    admission.admit_step(cluster, rpc.spec)
    step_creation.start_or_queue(cluster, job, event.rpc_id, StepRequest(rpc.spec, rpc.token, event.payload))
    cluster.effects.append(SavePayloads(job.id, event.payload))


def stat_steps(cluster: ClusterState, event: RpcReceived, rpc: StatSteps) -> JobsReply | None:
    """Ask the nodes what the job's running steps have used so far. `step_results.on_usage_sample` replies."""
    job = arrays.find_one(cluster, rpc.job)
    cluster.auth.require_manager(event.caller, job)
    allocation = cluster.allocations.get(job.id)
    if not allocation:
        return JobsReply([job])
    request = StatRequest(steps={}, unanswered=set())
    for step in allocation.steps.values():
        if step.id in HOOKS or rpc.job.step not in (None, step.id):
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


def on_step_rpc_closed(cluster: ClusterState, rpc_id: int, job: Job, client_exited: bool) -> None:
    """An srun or sstat has exited or lost its connection. A step is cancelled when its last srun exits."""
    allocation = cluster.allocations.get(job.id)
    if not allocation:
        return
    allocation.pending_steps.pop(rpc_id, None)
    allocation.stat_requests.pop(rpc_id, None)
    step = allocation.attached_sruns.pop(rpc_id, None)
    if step and client_exited and step not in allocation.attached_sruns.values():
        step_transitions.stop(cluster, job, step, JobState.CANCELLED)
