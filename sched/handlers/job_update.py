"""The RPC of `scontrol update` for jobs and steps.

An updated pending job goes through admission again, and so does one that is being requeued, for its next run. A new
node count or node list shrinks a running job.
"""

from msgspec.structs import replace

from batchyard.conf.records import Gres
from batchyard.conf.values import hostlist
from batchyard.sched.handlers.job_control import lift_hold
from batchyard.sched.handlers.targets import JobVisitor, find_running_steps
from batchyard.sched.lifecycle import dependencies, dependency_rules, resize, step_transitions
from batchyard.sched.model.calls import UpdateJobs
from batchyard.sched.model.events import RpcReceived, SaveStep
from batchyard.sched.model.job import ADMIN_HOLD, USER_HOLD, Identity, Job, JobKind, JobPhase, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import (
    ACCESS_DENIED,
    BAD_LICENSE,
    BAD_NODE,
    DISABLED,
    JOB_FINISHED,
    JOB_NOT_PENDING,
    NOT_SUPPORTED,
    JobErrors,
    Refused,
)
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.spec_fields import REQUEST_FIELDS, spec_field, with_spec_fields
from batchyard.sched.policy import admission, het_jobs, licenses
from batchyard.sched.policy.partitions import BAD_TIME_LIMIT
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_BAD_TIME = "Invalid time specified"
_UNLIMITED = 2**31  # stands for no time limit, where two limits are compared

_NEVER_UPDATED = {
    "kind",
    "request",
    "array",
    "hold",
    "retry",
    "notify",
    "partition_defaults",
    "container",
    "snapshot",
    "command",
    "submit_line",
    "submit_host",
    "submit_session",
}
_UPDATABLE_WHILE_PENDING = REQUEST_FIELDS.union(JobSpec.__struct_fields__) - _NEVER_UPDATED
_UPDATABLE_AFTER_END = frozenset({"comment", "admin_comment", "extra"})
_UPDATABLE_WHILE_RUNNING = _UPDATABLE_AFTER_END | {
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
    "licenses",
    "any_license",
    # These matter only if the job is requeued.
    "deadline",
    "time_min",
    "switches",
    "switch_wait",
}
_LICENSE_FIELDS = frozenset({"licenses", "any_license"})
_SIZE_FIELDS = frozenset({"min_nodes", "max_nodes", "node_counts", "nodelist"})


def update_jobs(cluster: ClusterState, event: RpcReceived, rpc: UpdateJobs) -> Work[JobErrors]:
    fields = set(rpc.fields)
    if unknown := fields - _UPDATABLE_WHILE_PENDING:
        raise Refused(f"Update of this parameter is not supported: {min(unknown)}")
    if rpc.extend_by:
        fields.add("time_limit")

    def update(job: Job, ref: JobRef) -> None:
        if ref.step is None:
            _update_job(cluster, job, rpc, fields, event.caller)
        else:
            _update_step(cluster, job, ref.step, rpc, fields)

    return JobVisitor(cluster, event.caller, update).each_task(rpc.targets)


def _update_step(cluster: ClusterState, job: Job, step_id: int, rpc: UpdateJobs, fields: set[str]) -> None:
    if fields - {"time_limit"}:
        raise Refused("Only a step's time limit can be updated")
    for step in find_running_steps(cluster, job, step_id):
        time_limit = _extended_limit(step.spec.time_limit, rpc.extend_by) if rpc.extend_by else rpc.spec.time_limit
        step.spec = replace(step.spec, time_limit=time_limit or 0)
        cluster.effects.append(SaveStep(step))
        step_transitions.send_to_nodes(cluster, step, step_transitions.desired_state(cluster, job, step))


def _extended_limit(time_limit: int | None, seconds: int) -> int:
    if not time_limit or not 0 < time_limit + seconds < _UNLIMITED:
        raise Refused(BAD_TIME_LIMIT, "only a finite time limit can be moved, and not to zero")
    return time_limit + seconds


def _update_job(cluster: ClusterState, job: Job, rpc: UpdateJobs, fields: set[str], caller: Identity) -> None:
    """Nothing changes until the whole update has passed every check."""
    removed_nodes: set[str] = set()
    if job.active:
        if fields & _SIZE_FIELDS:
            removed_nodes = _nodes_to_remove(cluster, job, rpc.spec.request, fields)
        fields = {name for name in fields - _SIZE_FIELDS if not _is_unchanged(job, rpc.spec, name)}
    spec = _checked_spec(cluster, job, rpc, fields, caller)
    new_licenses = _new_licenses(cluster, job, spec, caller) if job.active and fields & _LICENSE_FIELDS else None

    dependencies.before_job_update(cluster, job)
    cluster.unindex_name(job)
    if job.phase is JobPhase.REQUEUING:
        job.spec_as_run = job.spec_as_run or job.spec
    job.spec = spec
    if "dependencies" in fields:
        dependencies.on_list_replaced(cluster, job)
    if rpc.reset_age and job.state is JobState.PENDING:
        job.accrue_time = 0  # its age starts afresh, once the accrual limits let it
    if "begin" in fields:
        job.not_before = spec.begin
    if "priority" in fields:  # a priority of 0 holds the job, and any other releases it
        if spec.priority:
            lift_hold(job)
        elif not job.held:
            job.held = ADMIN_HOLD if cluster.auth.is_operator(caller) else USER_HOLD
    if "time_limit" in fields and job.active:
        job.time_limit = spec.time_limit or None
        job.warnings_sent = ()
        step_transitions.send_desired_states(cluster, job)
    if new_licenses is not None and new_licenses != job.licenses:
        resize.replace_licenses(cluster, job, new_licenses)
    if removed_nodes:
        resize.remove_nodes(cluster, job, removed_nodes, step_cause=None)
    cluster.job_changed(job, f"updated: {', '.join(sorted(fields))}" if fields else "")


def _is_unchanged(job: Job, new: JobSpec, name: str) -> bool:
    """Whether a field that is fixed while the job runs is given the value that it has."""
    if name == "partitions":
        return new.partitions == (job.partition,)
    return name not in _UPDATABLE_WHILE_RUNNING and spec_field(new, name) == spec_field(job.spec, name)


def _new_licenses(cluster: ClusterState, job: Job, spec: JobSpec, caller: Identity) -> tuple[Gres, ...]:
    """What a running job would hold with this spec. It may keep its own licenses, and add those that are free."""
    if spec.request == job.spec.request:
        return job.licenses
    cluster.auth.require_operator(caller)
    if reason := licenses.reject_reason(cluster, spec.request):
        raise Refused(BAD_LICENSE, reason)
    pool = cluster.licenses
    held_by_others = [held for job_id, held in pool.holders.items() if job_id != job.id]
    selected = licenses.select_licenses(spec.request, pool.total.without(held_by_others).counters)
    if selected is None:
        raise Refused(BAD_LICENSE, "other jobs are using those licences")
    return selected


def _nodes_to_remove(cluster: ClusterState, job: Job, request: ResourceRequest, fields: set[str]) -> set[str]:
    """The nodes of a running job that its new node list leaves out, or else those beyond its new node count."""
    nodes = job.nodes
    if "nodelist" in fields:
        kept = set(request.nodelist)
        if not kept or not kept.issubset(nodes):
            raise Refused(BAD_NODE, f"name some of the job's nodes, which are {hostlist.compress(nodes)}")
    elif request.min_nodes > len(nodes):
        raise Refused(NOT_SUPPORTED, "a running job can shrink, but not grow")
    else:
        batch_host_first = sorted(nodes, key=lambda name: name != job.batch_host)
        kept = set(batch_host_first[: request.max_nodes or None])
    removed = set(nodes) - kept
    if removed:
        _require_shrinkable(cluster, job, removed)
    return removed


def _require_shrinkable(cluster: ClusterState, job: Job, removed: set[str]) -> None:
    if "disable_job_shrink" in cluster.settings.scheduler_parameters:
        raise Refused(NOT_SUPPORTED, "SchedulerParameters has disable_job_shrink")
    if job.spec.request.layout:
        raise Refused(NOT_SUPPORTED, "a job with an arbitrary distribution cannot shrink")
    if job.configuring:
        raise Refused(DISABLED, "the job's nodes are still powering up")
    has_script = job.spec.kind is JobKind.BATCH and not job.follows_leader
    if has_script and job.batch_host in removed:
        raise Refused(BAD_NODE, f"the job must keep {job.batch_host}, where its script runs")


def _checked_spec(cluster: ClusterState, job: Job, rpc: UpdateJobs, fields: set[str], caller: Identity) -> JobSpec:
    """The job's spec with the update applied. Raise Refused if the update is not allowed."""
    has_run_ahead = job.phase in (JobPhase.PENDING, JobPhase.REQUEUING)
    if job.active:
        if not fields <= _UPDATABLE_WHILE_RUNNING:
            raise Refused(JOB_NOT_PENDING)
    elif not has_run_ahead and not fields <= _UPDATABLE_AFTER_END:
        raise Refused(JOB_FINISHED)
    if "array_throttle" in fields and not job.array_id:
        raise Refused(NOT_SUPPORTED, "only an array has an ArrayTaskThrottle")
    if "deadline" in fields and 0 < rpc.spec.deadline < cluster.now:
        raise Refused(_BAD_TIME, "the deadline has passed")

    spec = with_spec_fields(job.spec, {name: spec_field(rpc.spec, name) for name in fields})
    if rpc.extend_by:
        spec = replace(spec, time_limit=_extended_limit(job.time_limit, rpc.extend_by))
    if "time_min" in fields and spec.time_min > (spec.time_limit or _UNLIMITED):
        raise Refused("Invalid time-min specification (exceeds job's time or other limits)")
    if "priority" in fields and spec.priority and "nice" not in fields:
        spec = replace(spec, nice=0)
    if not cluster.auth.is_operator(caller):
        _refuse_privileged_changes(job, spec, fields)
    if job.follows_leader:
        spec = het_jobs.as_later_component(spec, cluster.jobs.get(job.het_id, job).spec)
    if "dependencies" in fields:
        dependency_rules.check_dependencies(cluster, spec, job)
    if not has_run_ahead:
        return spec
    # A job whose request and partitions stay as they are is not checked against the nodes, just as a held one is not.
    changes_fit = "partitions" in fields or not fields.isdisjoint(REQUEST_FIELDS)
    return admission.admit(cluster, spec, job.owner, held=bool(job.held) or not changes_fit, job=job)


def _refuse_privileged_changes(job: Job, spec: JobSpec, fields: set[str]) -> None:
    """A user may not change a job to its advantage."""
    if "time_limit" in fields and (spec.time_limit or _UNLIMITED) > (job.time_limit or _UNLIMITED):
        change = "raise a time limit"
    elif "priority" in fields and (spec.priority or 0) > job.priority:
        change = "raise a priority"
    elif "nice" in fields and spec.nice < 0:
        change = "set a negative nice value"
    elif "site_factor" in fields:
        change = "set SiteFactor"
    elif "admin_comment" in fields:
        change = "set AdminComment"
    else:
        return
    raise Refused(ACCESS_DENIED, f"only an administrator may {change}")
