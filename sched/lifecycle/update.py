"""`scontrol update` of jobs and steps."""

from msgspec.structs import replace

from batchyard.sched.handlers.targets import JobVisitor
from batchyard.sched.lifecycle import control, dependency_rules, step_transitions
from batchyard.sched.model.calls import UpdateJobs
from batchyard.sched.model.events import RpcReceived, SaveStep
from batchyard.sched.model.job import Identity, Job, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import ACCESS_DENIED, JOB_FINISHED, JobErrors, Refused
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.spec_fields import spec_field, with_spec_fields
from batchyard.sched.policy.admission import BAD_TIME_LIMIT, admit
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_AT_ANY_TIME = frozenset({"comment", "admin_comment", "extra"})
_WHILE_RUNNING = _AT_ANY_TIME | {
    "name",
    "time_limit",
    "mail_types",
    "mail_user",
    "requeue",
    "wckey",
    "nice",
    "site_factor",
    "priority",
    "array_throttle",
}
_NEVER = frozenset({"kind", "request", "array", "hold", "command", "submit_line", "submit_host", "submit_session"})
_OF_REQUEST = frozenset(ResourceRequest.__struct_fields__)
_FIELDS = _OF_REQUEST.union(JobSpec.__struct_fields__) - _NEVER


def update_jobs(cluster: ClusterState, event: RpcReceived, call: UpdateJobs) -> Work[JobErrors]:
    if unknown := set(call.fields) - _FIELDS:
        raise Refused(f"Update of this parameter is not supported: {min(unknown)}")

    call = replace(call, fields=tuple(set(call.fields)))  # they are read again for each job

    def apply(job: Job, ref: JobRef) -> None:
        if ref.step is None:
            _update(cluster, job, call, event.caller)
        else:
            _update_step(cluster, job, ref.step, call)

    return JobVisitor(cluster, event.caller, apply).each_task(call.targets)


def _update_step(cluster: ClusterState, job: Job, step_id: int, call: UpdateJobs) -> None:
    if set(call.fields) - {"time_limit"}:
        raise Refused("Only a step's time limit can be updated")
    step = control.running_step(cluster, job, step_id)
    limit = _extended(step.spec.time_limit, call.extend_by) if call.extend_by else call.spec.time_limit or 0
    step.spec = replace(step.spec, time_limit=limit)
    cluster.effects.append(SaveStep(step))
    step_transitions.send_to_nodes(cluster, step, step_transitions.desired_state(cluster, job, step))


def _extended(limit: int | None, seconds: int) -> int:
    if not limit or not 0 < limit + seconds < 2**31:
        raise Refused(BAD_TIME_LIMIT, "only a finite time limit can be moved, and not to zero")
    return limit + seconds


def _update(cluster: ClusterState, job: Job, call: UpdateJobs, caller: Identity) -> None:
    fields = set(call.fields) | ({"time_limit"} if call.extend_by else set())
    if job.state is not JobState.PENDING and not fields <= (_WHILE_RUNNING if job.active else _AT_ANY_TIME):
        raise Refused("Job is no longer pending execution" if job.active else JOB_FINISHED)
    sched_class = fields & _OF_REQUEST
    spec = with_spec_fields(job.spec, {name: spec_field(call.spec, name) for name in fields})
    if call.extend_by:
        spec = replace(spec, time_limit=_extended(job.time_limit, call.extend_by))
    if not cluster.auth.is_operator(caller):
        _check_privileges(job, spec, fields)
    if "dependencies" in fields:
        dependency_rules.check(cluster, spec, job)
    if job.state is JobState.PENDING:
        spec = admit(
            cluster, spec, job.owner, held=bool(job.held) or not (sched_class or "partitions" in fields), job=job
        )
    cluster.unindex_name(job)
    job.spec = spec
    if "dependencies" in fields:
        cluster.dependencies.restart(job)
    if call.reset_age and job.state is JobState.PENDING:
        job.accrue_time = 0  # it starts afresh, once the accrual limits let it
    if "begin" in fields:
        job.not_before = spec.begin
    if "priority" in fields:
        job.held = "" if spec.priority else job.held or ("admin" if cluster.auth.is_operator(caller) else "user")
    if "time_limit" in fields and job.active:
        job.time_limit, job.warnings_sent = spec.time_limit or None, ()
        step_transitions.send_desired_states(cluster, job)
    cluster.job_changed(job, f"updated: {', '.join(sorted(fields))}")


def _check_privileges(job: Job, spec: JobSpec, fields: set[str]) -> None:
    """Users may only give ground."""
    for field, what, gains in (
        ("time_limit", "raise a time limit", (spec.time_limit or 2**31) > (job.time_limit or 2**31)),
        ("priority", "raise a priority", (spec.priority or 0) > job.priority),
        ("nice", "set a negative nice value", spec.nice < 0),
        ("site_factor", "set SiteFactor", True),
        ("admin_comment", "set AdminComment", True),
    ):
        if field in fields and gains:
            raise Refused(ACCESS_DENIED, f"only an administrator may {what}")
