"""New jobs, and the commands that stay with them."""

from msgspec.structs import replace

from batchyard.sched.lifecycle import arrays, dependency_rules, job_transitions
from batchyard.sched.lifecycle.advance import ended, job_update
from batchyard.sched.model.calls import AttachToJob, CompleteAllocation, LookUpAllocation, SubmitJob, WaitForJob
from batchyard.sched.model.events import RpcReceived, SavePayloads
from batchyard.sched.model.job import Job, JobKind, JobRef, JobState
from batchyard.sched.model.replies import Done, JobEnded, JobSubmitted, JobUpdate
from batchyard.sched.policy import selectors
from batchyard.sched.policy.admission import admit
from batchyard.sched.state.cluster import ClusterState

ATTACH_GRACE = 120  # seconds for an srun or salloc to find its job again
FIRST_ATTACH_GRACE = 15  # it attaches at once, unless it was killed


def submit(cluster: ClusterState, event: RpcReceived, call: SubmitJob) -> JobSubmitted:
    caller = event.caller
    if (earlier := cluster.job_of_token.get(call.token)) and cluster.jobs[earlier].owner.uid == caller.uid:
        return JobSubmitted(earlier)
    if call.spec.nice < 0 or call.spec.priority or call.spec.site_factor or call.spec.admin_comment:
        cluster.auth.require_operator(caller)
    arrays.require_queue_space(cluster, 1)
    held = call.spec.hold or call.spec.priority == 0
    spec = admit(cluster, call.spec, caller, held)
    waiting_for = spec.dependencies
    if waiting_for.items:
        dependency_rules.check(cluster, spec)
        waiting_for = dependency_rules.at_first(cluster, waiting_for)
    job = Job(cluster.new_job_id(), spec, caller, cluster.now, call.token, event.payload)
    job.held, job.unmet_dependencies, job.not_before = "user" if held else "", waiting_for, spec.begin
    if spec.array:
        job.array_id, job.pending_tasks = job.id, spec.array
    if spec.kind is JobKind.ATTACHED:
        cluster.waiters.attach_deadlines[job.id] = cluster.now + FIRST_ATTACH_GRACE
    cluster.add_job(job)
    cluster.statistics.submitted(job)
    cluster.effects.append(SavePayloads(job.id, event.payload))
    cluster.job_changed(job, f"submitted by {caller.name}")
    return JobSubmitted(job.id, "" if held else selectors.warning(cluster, spec))


def attach(cluster: ClusterState, event: RpcReceived, call: AttachToJob) -> None:
    job = _own_job(cluster, event, JobRef(call.job))
    cluster.waiters.reply(event.rpc_id, job_update(cluster, job), last=job.finished)
    if not job.finished:
        cluster.waiters.attach_deadlines.pop(job.id, None)
        cluster.waiters.attached.setdefault(job.id, set()).add(event.rpc_id)
        cluster.waiters.job_of_rpc[event.rpc_id] = job.id


def wait(cluster: ClusterState, event: RpcReceived, call: WaitForJob) -> JobEnded | None:
    job = arrays.find_one(cluster, JobRef(call.job))
    cluster.auth.require_visible(event.caller, job)
    if not (answer := ended(cluster, job)):
        cluster.waiters.awaiting_end.setdefault(job.id, set()).add(event.rpc_id)
        cluster.waiters.job_of_rpc[event.rpc_id] = job.id
    return answer


def locate(cluster: ClusterState, event: RpcReceived, call: LookUpAllocation) -> JobUpdate:
    job = _own_job(cluster, event, call.job)
    update = job_update(cluster, job)
    if not call.host_id:
        return update
    for name in job.nodes:
        node = cluster.node_table.nodes.get(name)
        if node and node.facts.host_id == call.host_id:
            return replace(update, local_node=name, local_devices=node.status.devices or node.conf.hardware.devices)
    return update


def release(cluster: ClusterState, event: RpcReceived, call: CompleteAllocation) -> Done:
    job = _own_job(cluster, event, JobRef(call.job))
    if job.state is JobState.PENDING:
        job_transitions.cancel(cluster, job, event.caller.uid)
    else:
        job_transitions.end_with(cluster, job, call.exit)
    return Done()


def hang_up(cluster: ClusterState, rpc_id: int, job: Job, gone: bool) -> None:
    cluster.waiters.awaiting_end.get(job.id, set()).discard(rpc_id)
    if rpc_id not in cluster.waiters.attached.get(job.id, ()):
        return
    cluster.waiters.attached[job.id].remove(rpc_id)
    if not cluster.waiters.attached[job.id] and job.spec.kind is JobKind.ATTACHED:
        cluster.waiters.attach_deadlines[job.id] = cluster.now + (0 if gone else ATTACH_GRACE)
        cluster.recheck(job.id)


def _own_job(cluster: ClusterState, event: RpcReceived, ref: JobRef) -> Job:
    job = arrays.find_one(cluster, ref)
    cluster.auth.require_owner(event.caller, job)
    return job
