"""The RPCs of sbatch, salloc and srun about a job as a whole: submitting it, attaching to it, and waiting for its end.

The job of an salloc or srun lasts only as long as its command. The command keeps an AttachToJob RPC open, and a job
that has none is cancelled at its deadline in `waiters.attach_deadlines`.
"""

from msgspec.structs import replace

from batchyard.conf.values.dependency import Dependencies
from batchyard.sched.lifecycle import arrays, dependency_rules, job_transitions, notifications
from batchyard.sched.lifecycle.lookup import find_job
from batchyard.sched.model.calls import AttachToJob, CompleteAllocation, LookUpAllocation, SubmitJob, WaitForJob
from batchyard.sched.model.events import RpcReceived, SavePayloads
from batchyard.sched.model.job import USER_HOLD, Identity, Job, JobKind, JobRef, JobSpec, JobState
from batchyard.sched.model.payload import kept_in_history
from batchyard.sched.model.replies import NOT_SUPPORTED, Done, JobEnded, JobSubmitted, JobUpdate, Refused
from batchyard.sched.policy import het_jobs, selectors
from batchyard.sched.state.cluster import ClusterState

FIRST_ATTACH_TIMEOUT = 15  # seconds after the submission; the command attaches at once, unless it was killed
REATTACH_TIMEOUT = 120  # seconds for the command to find its job again, after a lost connection or a restart


def submit_job(cluster: ClusterState, event: RpcReceived, rpc: SubmitJob) -> JobSubmitted:
    """Admit a new job, and make its record or one for each of its components. `advance` then queues it."""
    caller = event.caller
    earlier_id = cluster.job_of_token.get(rpc.token)
    if earlier_id and cluster.jobs[earlier_id].owner.uid == caller.uid:  # this RPC is a retry
        return JobSubmitted(earlier_id)
    requested = (rpc.spec, *rpc.later_components)
    if any(map(_has_privileged_options, requested)):
        cluster.auth.require_operator(caller)
    is_expedited = any(spec.expedite for spec in requested)
    if is_expedited and "enable_expedited_requeue" not in cluster.settings.controller_parameters:
        raise Refused(NOT_SUPPORTED, "--requeue=expedite needs SlurmctldParameters=enable_expedited_requeue")
    arrays.require_queue_space(cluster, len(requested))
    specs = het_jobs.admit_components(cluster, requested, caller)
    for spec in specs:
        if spec.dependencies.items:
            dependency_rules.check_dependencies(cluster, spec)

    unmet = [dependency_rules.initially_unmet(cluster, spec.dependencies) for spec in specs]  # before any id is issued
    jobs = [_new_job(cluster, spec, caller, each) for spec, each in zip(specs, unmet, strict=True)]
    leader = jobs[0]
    leader.token = rpc.token
    leader.payload = event.payload
    if leader.spec.kind is JobKind.ATTACHED:
        cluster.waiters.attach_deadlines[leader.id] = cluster.now + FIRST_ATTACH_TIMEOUT
    cluster.effects.append(SavePayloads(leader.id, event.payload, kept_in_history(event.payload)))
    for job in jobs:
        if len(jobs) > 1:
            job.het_id = leader.id
            job.het_size = len(jobs)
        cluster.add_job(job)
        cluster.statistics.count_submission(cluster.now, job)
        cluster.job_changed(job, f"submitted by {caller.name}")
    return JobSubmitted(leader.id, warning="" if leader.held else selectors.no_match_warning(cluster, leader.spec))


def _new_job(cluster: ClusterState, spec: JobSpec, owner: Identity, unmet_dependencies: Dependencies) -> Job:
    job = Job(cluster.new_job_id(), spec, owner, cluster.now)
    job.unmet_dependencies = unmet_dependencies
    job.not_before = spec.begin
    if spec.is_submitted_held:
        job.held = USER_HOLD
    if spec.array:
        job.array_id = job.id
        job.pending_tasks = spec.array
    return job


def _has_privileged_options(spec: JobSpec) -> bool:
    return bool(spec.nice < 0 or spec.priority or spec.site_factor or spec.admin_comment)


def attach_to_job(cluster: ClusterState, event: RpcReceived, rpc: AttachToJob) -> None:
    job = _find_own_job(cluster, event, JobRef(rpc.job))
    waiters = cluster.waiters
    waiters.reply(event.rpc_id, notifications.job_update_reply(cluster, job), last=job.finished)
    if not job.finished:
        waiters.attach_deadlines.pop(job.id, None)
        waiters.attached.setdefault(job.id, set()).add(event.rpc_id)
        waiters.job_of_rpc[event.rpc_id] = job.id


def wait_for_job(cluster: ClusterState, event: RpcReceived, rpc: WaitForJob) -> JobEnded | None:
    job = find_job(cluster, JobRef(rpc.job))
    cluster.auth.require_visible(event.caller, job)
    reply = notifications.job_ended_reply(cluster, job)
    if not reply:
        cluster.waiters.awaiting_end.setdefault(job.id, set()).add(event.rpc_id)
        cluster.waiters.job_of_rpc[event.rpc_id] = job.id
    return reply


def look_up_allocation(cluster: ClusterState, event: RpcReceived, rpc: LookUpAllocation) -> JobUpdate:
    job = _find_own_job(cluster, event, rpc.job)
    reply = notifications.job_update_reply(cluster, job)
    if not rpc.host_id:
        return reply
    for name in job.nodes:
        node = cluster.node_table.nodes.get(name)
        if node and node.facts.host_id == rpc.host_id:
            return replace(reply, local_node=name, local_devices=node.status.devices or node.conf.hardware.devices)
    return reply


def complete_allocation(cluster: ClusterState, event: RpcReceived, rpc: CompleteAllocation) -> Done:
    job = _find_own_job(cluster, event, JobRef(rpc.job))
    if job.state is JobState.PENDING:
        job_transitions.cancel(cluster, job, event.caller.uid)
    else:
        job_transitions.end_with_exit(cluster, job, rpc.exit)
    return Done()


def on_job_rpc_closed(cluster: ClusterState, rpc_id: int, job: Job, client_exited: bool) -> None:
    """A command that waited on the job, or was attached to it, has exited or lost its connection."""
    waiters = cluster.waiters
    waiters.awaiting_end.get(job.id, set()).discard(rpc_id)
    if rpc_id not in waiters.attached.get(job.id, ()):
        return
    waiters.attached[job.id].remove(rpc_id)
    if not waiters.attached[job.id] and job.spec.kind is JobKind.ATTACHED:
        waiters.attach_deadlines[job.id] = cluster.now if client_exited else cluster.now + REATTACH_TIMEOUT
        cluster.recheck(job.id)


def _find_own_job(cluster: ClusterState, event: RpcReceived, ref: JobRef) -> Job:
    job = find_job(cluster, ref)
    cluster.auth.require_owner(event.caller, job)
    return job
