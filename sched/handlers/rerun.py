"""The RPC of `batchyard rerun`: finished jobs get a new run under their old ids, however long ago they ended.

A rerun is checked like a new submission. Its client sends the spec and the payload, so that any option can change.

A job that has been purged comes with the event, recalled from the store. It is first restored to memory as the finished
job that it was, so that what follows is the same at any age. A task brings its array's head with it, since that holds
the summary and the payload of all the tasks. Jobs that wait for the rerun follow by themselves (dependencies.py).

Invariants:
- Nothing changes unless every run of the RPC is accepted.
- A head's `array_purged_exit` is set exactly while the store has a purged task of that array that failed.
"""

from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.sched.lifecycle import arrays, dependency_rules, job_transitions
from batchyard.sched.model.events import RestoreJob, RpcReceived, SavePayloads
from batchyard.sched.model.job import Identity, Job, JobKind, JobSpec
from batchyard.sched.model.payload import Payload, kept_in_history
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_ARGUMENT, BAD_ARRAY, BAD_JOB, Done, Refused
from batchyard.sched.model.rerun import MAX_RUNS_PER_RPC, EndedRun, RecalledJobs, RerunJobs
from batchyard.sched.policy import admission
from batchyard.sched.state.cluster import ClusterState


def rerun_jobs(cluster: ClusterState, event: RpcReceived, rpc: RerunJobs) -> Done:
    if len(rpc.runs) > MAX_RUNS_PER_RPC:
        raise Refused(BAD_ARGUMENT, f"one request reruns at most {MAX_RUNS_PER_RPC} records")
    recalled = {job.id: job for job in event.recalled.jobs}
    chosen: dict[int, EndedRun] = {}  # by job id
    records = []
    for run in rpc.runs:
        job = cluster.jobs.get(run.job) or recalled.get(run.job)
        if not job:
            raise Refused(BAD_JOB)
        _check_record(cluster, event.caller, job)
        if job.id not in chosen and _is_still_to_do(job, run):
            chosen[job.id] = run
            records.append(job)
    if not records:
        return Done()
    task_count = sum(_task_count(job, chosen[job.id]) for job in records)
    spec = _admit(cluster, event, rpc.spec, records, task_count)

    first = records[0]
    submission_id = first.array_id or first.id
    cluster.effects.append(SavePayloads(submission_id, event.payload, kept_in_history(event.payload)))
    _restore(cluster, event.recalled, event.payload, submission_id)
    for job in records:
        if job.pending_tasks and chosen[job.id].tasks:
            job = arrays.split_tasks(cluster, job, chosen[job.id].tasks)
        job_transitions.rerun(cluster, job, spec, event.caller, event.payload)
    return Done()


def _check_record(cluster: ClusterState, caller: Identity, job: Job) -> None:
    """Not even root may rerun another user's job, which would then run with a payload of root's choosing."""
    cluster.auth.require_visible(caller, job)
    if caller.uid != job.owner.uid:
        raise Refused(ACCESS_DENIED, f"job {job.id} belongs to {job.owner.name}")
    if job.spec.kind is not JobKind.BATCH:
        raise Refused("Only batch jobs are accepted or processed")
    if job.het_id:
        raise Refused(BAD_ARGUMENT, f"job {job.het_id} is heterogeneous: requeue it with scontrol, or submit it again")


def _is_still_to_do(job: Job, run: EndedRun) -> bool:
    if job.run != run.run:
        return False
    if not job.finished:
        raise Refused(BAD_JOB, f"job {job.id} has not finished")
    return _task_count(job, run) > 0


def _task_count(job: Job, run: EndedRun) -> int:
    if not (job.pending_tasks and run.tasks):
        return job.task_count
    if not ranges.is_well_formed(run.tasks):
        raise Refused(BAD_ARRAY)
    named, _ = arrays.divide(job.pending_tasks, run.tasks)
    return ranges.count(named)


def _admit(cluster: ClusterState, event: RpcReceived, spec: JobSpec, records: list[Job], task_count: int) -> JobSpec:
    first = records[0]
    if any((job.array_id or job.id) != (first.array_id or first.id) for job in records):
        raise Refused(BAD_ARGUMENT, "one request reruns one job, or tasks of one array")
    if spec.kind is not JobKind.BATCH or not Payload.of(event.payload).script:
        raise Refused(BAD_ARGUMENT, "a rerun is a batch job, with a script")
    if spec.nice < 0 or spec.priority or spec.site_factor:
        cluster.auth.require_operator(event.caller)
    arrays.require_queue_space(cluster, len(records))
    # The limits on submitted jobs count the tasks of the spec, and only these are submitted again.
    counted_tasks = ((0, task_count - 1, 1),) if first.array_id else ()
    spec = replace(spec, array=counted_tasks, admin_comment=first.spec.admin_comment)
    spec = admission.admit(cluster, spec, event.caller, held=spec.hold)
    dependency_rules.check_dependencies(cluster, spec, first)
    return replace(spec, array=first.spec.array)


def _restore(cluster: ClusterState, recalled: RecalledJobs, payload: tuple[bytes, ...], submission_id: int) -> None:
    """Each record gets the new payload, since `scontrol requeue` could else launch it without an environment."""
    for job in recalled.jobs:
        job.payload = payload
        cluster.effects.append(RestoreJob(job.id))
        cluster.add_job(job)
        cluster.job_changed(job)
    if recalled.jobs and submission_id in cluster.arrays:
        arrays.on_records_restored(cluster, cluster.jobs[submission_id], recalled.has_other_failures)
