"""Advancing jobs: doing whatever each changed job's phase calls for.

Handlers and transitions only change a job's record and call `job_changed`. `settle` then advances each such job:

    PENDING                 Give it a reason to wait, or put it in the queue (eligibility.py).
    CONFIGURING             Once its nodes are up, launch its prologs.
    PROLOG                  Once its prologs have ended, launch its extern step and its script.
    RUNNING                 Retry its pending steps, send its warnings, and end it at its time limit.
    COMPLETING, REQUEUING   Stop its steps, then run its epilogs, and then release its nodes.
    SUSPENDED               Nothing, but its script is launched if its prologs end meanwhile.
    FINISHED                Purge it from memory after MinJobAge.

The code tests the flags from which `Job.phase` is worked out, since a suspended job keeps those of the phase that it
will resume in: `configuring` for CONFIGURING, `awaiting_prolog` for that and PROLOG, and `completing` for COMPLETING
and REQUEUING. `active` covers CONFIGURING, PROLOG, RUNNING and SUSPENDED.

The leader of a heterogeneous job leaves PROLOG last, and its components are purged together.

A job passes through as many phases as it can in one call. It then gets a timer for the next time at which it needs to
be advanced, and those who wait on it are told.

Invariant: advancing is level-triggered. It looks only at the job's present state, and never at what changed. So it is
harmless to advance a job twice, and recovery after a restart is no more than advancing every job.
"""

from batchyard.sched.lifecycle import (
    arrays,
    async_steps,
    dependencies,
    eligibility,
    job_transitions,
    notifications,
    resize,
    step_creation,
    step_retries,
    step_transitions,
)
from batchyard.sched.model.events import PurgeJob
from batchyard.sched.model.job import Job, JobKind, JobState
from batchyard.sched.model.step import BATCH_STEP, EPILOG_STEP, PROLOG_STEP
from batchyard.sched.state.cluster import ClusterState

_EXTERN_STEP_FLAGS = {"contain", "x11"}  # of PrologFlags; X11 implies Contain

# All of these are seconds.
_KEEP_AFTER_RESTART = 30  # no job is purged this soon after a restart, so that the commands that wait can come back
_KEEP_FOR_RESUBMISSION = 150  # the same for a job from before the restart, whose submission may yet be retried
_TIME_LIMIT_RECHECK = 30  # between looks at a job that is past its limit on a node that does not respond
_MAX_DEPENDENCY_WAIT = 5  # that a scheduling pass waits for jobs to be released by their dependencies


def settle(cluster: ClusterState) -> None:
    """Advance jobs until none is left or the time slice is spent. At least one piece of work is done.

    Changed jobs come first, so that dependencies are always evaluated on records that have been advanced.
    """
    changed = cluster.changed
    while has_work(cluster):
        if not changed.to_advance:
            if changed.to_review:
                _review(cluster, changed.to_review.popleft())
            else:
                changed.dependency_work.step()
        if changed.to_advance:
            job_id, record_changed = changed.to_advance.popitem(last=False)
            if job := cluster.jobs.get(job_id):
                _advance(cluster, job, record_changed)
        if cluster.time_slice.spent:
            break
    if not changed.dependency_work:
        changed.dependency_work_since = None
    elif changed.dependency_work_since is None:
        changed.dependency_work_since = cluster.now


def has_work(cluster: ClusterState) -> bool:
    """Whether `settle` has anything left to do."""
    changed = cluster.changed
    return bool(changed.to_advance or changed.to_review or changed.dependency_work)


def is_settled(cluster: ClusterState) -> bool:
    """Whether the queue shows the jobs as they are, so that a scheduling pass may run.

    A pass also waits for the jobs that their dependencies are releasing, so that they start in order of priority. That
    wait is bounded, or one user could keep all jobs from starting by requeueing a job on which very many depend.
    """
    changed = cluster.changed
    if changed.to_advance or changed.to_review:
        return False
    if not changed.dependency_work:
        return True
    since = changed.dependency_work_since
    return since is not None and cluster.now > since + _MAX_DEPENDENCY_WAIT


def _review(cluster: ClusterState, job_id: int) -> None:
    """Let the subsystems look at the job after a change of the configuration, and then have it advanced."""
    if job := cluster.jobs.get(job_id):
        for subsystem in cluster.subsystems:
            subsystem.review_job(job)
        cluster.recheck(job_id)


def _advance(cluster: ClusterState, job: Job, record_changed: bool) -> None:
    attach_deadlines = cluster.waiters.attach_deadlines
    if job.id in attach_deadlines and attach_deadlines[job.id] <= cluster.now:  # its srun or salloc is gone
        del attach_deadlines[job.id]
        job_transitions.cancel(cluster, job, job.owner.uid)

    if allocation := cluster.allocations.get(job.id):  # before any waiting srun can start its step
        async_steps.answer_step_waiters(cluster, allocation)

    if job.leaving_nodes:
        resize.advance_leaving_nodes(cluster, job)
    wake_time = None
    if job.active:
        wake_time = _advance_active(cluster, job)
    elif job.state is JobState.PENDING:
        wake_time = eligibility.review(cluster, job)
    if job.completing:
        wake_time = None
        _advance_completing(cluster, job)
    if cluster.jobs[job.id] is not job:  # it was requeued, and its next run is advanced in its own turn
        return

    # The code above has followed up on the changes that it made itself, so the job needs no second turn for them.
    changed_just_now = cluster.changed.to_advance.pop(job.id, False)
    if record_changed or changed_just_now:
        dependencies.on_job_advanced(cluster, job)
        if job.array_id and cluster.arrays[job.array_id].throttled_classes:
            arrays.apply_throttle(cluster, job.array_id)
        notifications.notify_waiters(cluster, job)
    if job.het_id:
        _recheck_components(cluster, job, record_changed or changed_just_now)

    if job.finished:
        attach_deadlines.pop(job.id, None)
        wake_time = _advance_finished(cluster, job)
    elif attach_deadline := attach_deadlines.get(job.id):
        wake_time = min(attach_deadline, wake_time or attach_deadline)
    cluster.timers.set(job.id, wake_time)


def _recheck_components(cluster: ClusterState, job: Job, record_changed: bool) -> None:
    """Have those components of the job's heterogeneous job advanced that may be waiting for this one."""
    if job.follows_leader and (allocation := cluster.allocations.get(job.het_id)):
        allocation.retry_pending_steps = bool(allocation.pending_steps)
        cluster.recheck(job.het_id)
    if record_changed and job.finished:
        for job_id in job.het_ids:
            if job_id != job.id:
                cluster.recheck(job_id)


def _advance_active(cluster: ClusterState, job: Job) -> float | None:
    """Advance a job that has started and not ended. Return when to look at it again."""
    allocation = cluster.allocations[job.id]
    is_suspended = job.state is JobState.SUSPENDED
    if job.configuring:
        if is_suspended or allocation.nodes & cluster.node_table.not_powered_on:
            return None
        job_transitions.on_nodes_powered_up(cluster, job)
        step_transitions.launch_prolog(cluster, job)
    if job.awaiting_prolog and PROLOG_STEP not in allocation.steps and not _awaits_other_components(cluster, job):
        job_transitions.on_prologs_ended(cluster, job)
        if not _EXTERN_STEP_FLAGS.isdisjoint(cluster.settings.prolog_flags):
            step_transitions.launch_extern(cluster, job)
        if job.spec.kind is JobKind.BATCH and not job.follows_leader:
            step_transitions.launch_script(cluster, job)
    if is_suspended:
        return None
    if allocation.retry_pending_steps and not job.awaiting_prolog:
        step_retries.retry_pending_steps(cluster, job)

    kill_time = step_transitions.job_kill_time(cluster, job)
    if 0 < kill_time <= cluster.now:
        if _may_have_ended_in_time(cluster, job):
            return cluster.now + _TIME_LIMIT_RECHECK
        job_transitions.end_at_time_limit(cluster, job)
    next_warning_time = notifications.send_time_limit_warnings(cluster, job)
    next_idle_check = notifications.notify_of_idle_gpu(cluster, job) if job.spec.notify and job.active else None
    return min(filter(None, (kill_time, next_warning_time, next_idle_check)), default=None)


def _awaits_other_components(cluster: ClusterState, job: Job) -> bool:
    return job.id == job.het_id and any(each.awaiting_prolog for each in cluster.components_of(job) if each is not job)


def _may_have_ended_in_time(cluster: ClusterState, job: Job) -> bool:
    """Whether a node that decides the job's outcome does not respond.

    Supervisors enforce the time limit too, so the controller can wait for that node's report.
    """
    nodes = cluster.node_table.nodes
    for step in cluster.allocations[job.id].steps.values():
        decides_outcome = step.id == BATCH_STEP or step.spec.ends_job
        if decides_outcome and any(name in nodes and not nodes[name].responding for name in step.unfinished_nodes):
            return True
    return False


def _advance_completing(cluster: ClusterState, job: Job) -> None:
    """The job's steps end, then its epilogs run, and only then are its resources free."""
    allocation = cluster.allocations[job.id]
    step_creation.refuse_pending_steps(cluster, job)
    if allocation.steps:
        ended_by_itself = job.state in (JobState.COMPLETED, JobState.FAILED)
        leftover_steps = [step for step in allocation.steps.values() if step.id != EPILOG_STEP]
        step_transitions.stop_all(cluster, job, leftover_steps, JobState.CANCELLED if ended_by_itself else job.state)
    async_steps.answer_step_waiters(cluster, allocation)
    if not allocation.steps and not job.epilog_started:
        job.epilog_started = True
        cluster.mark_dirty(job)
        step_transitions.launch_epilog(cluster, job)
    if allocation.steps:
        cluster.update_timeline(job)
    else:
        job_transitions.on_cleanup_done(cluster, job)


def _advance_finished(cluster: ClusterState, job: Job) -> float | None:
    """Purge the job from memory if its time has come. Otherwise return that time, if there is one."""
    is_cancelled_task_range = job.pending_tasks and job.id != job.array_id
    if not is_cancelled_task_range:  # those never started, and go at once
        components = cluster.components_of(job)
        if not cluster.settings.min_job_age or not all(each.finished for each in components):
            return None
        end_time = max(each.end_time for each in components)
        after_restart = _KEEP_FOR_RESUBMISSION if job.submit_time < cluster.boot_time else _KEEP_AFTER_RESTART
        purge_time = max(end_time + cluster.settings.min_job_age, cluster.boot_time + after_restart)
        if cluster.now < purge_time:
            return purge_time
    if job.array_id:
        if arrays.must_outlive_tasks(cluster, job):
            return None
        arrays.on_record_purged(cluster, job)
    del cluster.jobs[job.id]
    cluster.job_of_token.pop(job.token, None)
    cluster.effects.append(PurgeJob(job.id))
    return None
