"""`sacctmgr modify job`: changes to what the history says of a job."""

from msgspec.structs import replace

from batchyard.sched.model.accounts import JobRecordChanges, ModifyJobRecords
from batchyard.sched.model.events import LogEvent, PurgeJob, RpcReceived, SaveJob
from batchyard.sched.model.job import Identity, Job
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_JOB, Done, Refused
from batchyard.sched.state.cluster import ClusterState

_SPEC_FIELDS = ("comment", "extra", "admin_comment", "wckey")
_OPERATOR_FIELDS = ("admin_comment", "system_comment", "wckey", "tres")


def modify_job_records(cluster: ClusterState, event: RpcReceived, rpc: ModifyJobRecords) -> Done:
    purged = {job.id: job for job in event.recalled.jobs}
    jobs = []
    for job_id in dict.fromkeys(rpc.jobs):
        job = cluster.jobs.get(job_id) or purged.get(job_id)
        if not job:
            raise Refused(BAD_JOB)
        _authorize(cluster, event.caller, job, rpc.changes)
        jobs.append(job)
    for job in jobs:
        _apply(job, rpc.changes)
        cluster.effects.append(LogEvent(f"its record was modified by {event.caller.name}", job.id, cluster.now))
        if job.id in cluster.jobs:
            cluster.mark_dirty(job)
        else:  # saving a job makes it live in the store, so it is purged again in the same commit
            cluster.effects.append(SaveJob(job))
            cluster.effects.append(PurgeJob(job.id))
    return Done()


def _authorize(cluster: ClusterState, caller: Identity, job: Job, changes: JobRecordChanges) -> None:
    if cluster.auth.is_operator(caller):
        return
    cluster.auth.require_visible(caller, job)
    cluster.auth.require_owner(caller, job)
    if any(getattr(changes, name) is not None for name in _OPERATOR_FIELDS):
        raise Refused(ACCESS_DENIED, "a job's owner may set only its Comment, Extra and DerivedExitCode")


def _apply(job: Job, changes: JobRecordChanges) -> None:
    spec_changes = {name: getattr(changes, name) for name in _SPEC_FIELDS if getattr(changes, name) is not None}
    if spec_changes:
        job.spec = replace(job.spec, **spec_changes)
    if changes.derived_exit is not None:
        job.derived_exit = changes.derived_exit
    if changes.system_comment is not None:
        job.system_comment = changes.system_comment
    if changes.tres:
        job.modified_tres = job.modified_tres | changes.tres
