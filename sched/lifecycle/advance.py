"""Takes each changed job as far as it can go now, and tells those who wait on it."""

from batchyard.sched.lifecycle import (
    array_throttle,
    eligibility,
    job_transitions,
    mail,
    step_creation,
    step_transitions,
)
from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.events import PurgeJob
from batchyard.sched.model.job import Exit, Job, JobKind, JobState
from batchyard.sched.model.replies import JobEnded, JobUpdate
from batchyard.sched.model.step import BATCH, EPILOG, PROLOG
from batchyard.sched.state.cluster import ClusterState

_LIMIT_MAILS = (50, 80, 90)  # percent of the time limit
_EARLIEST_WARNING = 10  # seconds after the start
_AFTER_RESTART = 30  # seconds that finished jobs stay, so that the commands that wait on them can come back
_RETRIES_END = 150  # likewise for a job from before the restart, whose submission may yet be repeated
_RECHECK = 30  # seconds
_LONGEST_RELEASE = 5  # seconds


def settle(cluster: ClusterState) -> None:
    """Takes at least one step, and then goes on until nothing is left or the time slice is spent.

    Changed jobs come first, so that dependencies are always judged from records that have been advanced.
    """
    while has_work(cluster):
        if not cluster.changed.to_advance and cluster.changed.to_review:
            _review(cluster, cluster.changed.to_review.popleft())
        elif not cluster.changed.to_advance:
            cluster.changed.dependency_work.step()
        if cluster.changed.to_advance:
            job_id, changed = cluster.changed.to_advance.popitem(last=False)
            if job := cluster.jobs.get(job_id):
                _advance(cluster, job, changed)
        if cluster.time_slice.spent:
            break
    if not cluster.changed.dependency_work:
        cluster.changed.dependency_work_since = None
    elif cluster.changed.dependency_work_since is None:
        cluster.changed.dependency_work_since = cluster.now


def is_settled(cluster: ClusterState) -> bool:
    """Whether the queue shows the jobs as they are, so that a scheduling pass may run.

    A pass also waits for the jobs that are being released, so that they start in order of priority. That wait is
    bounded, or one user could keep all jobs from starting by requeueing a job on which very many depend.
    """
    if cluster.changed.to_advance or cluster.changed.to_review:
        return False
    since = cluster.changed.dependency_work_since
    return not cluster.changed.dependency_work or (since is not None and cluster.now > since + _LONGEST_RELEASE)


def has_work(cluster: ClusterState) -> bool:
    """Whether `settle` has anything left to do."""
    return bool(cluster.changed.to_advance or cluster.changed.to_review or cluster.changed.dependency_work)


def _review(cluster: ClusterState, job_id: int) -> None:
    if job := cluster.jobs.get(job_id):
        for policy in cluster.subsystems:
            policy.review_job(job)
        cluster.recheck(job_id)


def job_update(cluster: ClusterState, job: Job) -> JobUpdate:
    nodes = cluster.node_table.nodes
    return JobUpdate(job, cluster.settings, tuple({nodes[name].facts.host_id for name in job.nodes if name in nodes}))


def ended(cluster: ClusterState, job: Job) -> JobEnded | None:
    """How a job, or the array that it heads, ended; None if it has not."""
    if job.id in cluster.arrays:
        finished, exit, failed = cluster.arrays[job.id].finished, job.array_exit, job.array_failed
    else:
        finished, exit, failed = job.finished, job.exit, job.state is not JobState.COMPLETED
    return JobEnded(Exit(1) if failed and not exit.status else exit) if finished else None


def _advance(cluster: ClusterState, job: Job, changed: bool) -> None:
    given_up = cluster.waiters.attach_deadlines.get(job.id)
    if given_up and given_up <= cluster.now:
        del cluster.waiters.attach_deadlines[job.id]
        job_transitions.cancel(cluster, job, job.owner.uid)
    wake = None
    if job.active:
        wake = _run(cluster, job)
    elif job.state is JobState.PENDING:
        wake = eligibility.review(cluster, job)
    if job.completing:
        wake = _complete(cluster, job)
    if cluster.jobs[job.id] is not job:  # it was requeued, and its next run has a turn of its own
        return
    # Whatever it has just changed about itself, the phases above have already followed up.
    if cluster.changed.to_advance.pop(job.id, False) or changed:
        _announce(cluster, job)
    if job.finished:
        wake = _retire(cluster, job)
    elif given_up := cluster.waiters.attach_deadlines.get(job.id):
        wake = min(given_up, wake or given_up)
    cluster.timers.set(job.id, wake)


def _announce(cluster: ClusterState, job: Job) -> None:
    cluster.dependencies.job_changed(job)
    if job.array_id and cluster.arrays[job.array_id].throttles:
        array_throttle.note_running(cluster, job.array_id)
    for rpc_id in (
        cluster.waiters.attached.pop(job.id, ()) if job.finished else cluster.waiters.attached.get(job.id, ())
    ):
        cluster.waiters.reply(rpc_id, job_update(cluster, job), last=job.finished)
    for awaited in (job.id, job.array_id):
        if awaited in cluster.waiters.awaiting_end and (answer := ended(cluster, cluster.jobs[awaited])):
            for rpc_id in cluster.waiters.awaiting_end.pop(awaited):
                cluster.waiters.reply(rpc_id, answer)


def _run(cluster: ClusterState, job: Job) -> float | None:
    allocation = cluster.allocations[job.id]
    if job.configuring:
        if allocation.nodes & cluster.node_table.not_powered_on or job.state is JobState.SUSPENDED:
            return None
        job.configuring, job.start_time, job.suspended_for = False, cluster.now, 0  # the wait is not of its time limit
        cluster.job_changed(job, "its nodes are up")
        step_transitions.launch_prolog(cluster, job)
    if job.awaiting_prolog and PROLOG not in allocation.steps:
        job.awaiting_prolog, job.reason, job.failure, allocation.retry = False, "None", "", bool(allocation.waiting)
        cluster.job_changed(job)
        if job.spec.kind is JobKind.BATCH:
            step_transitions.launch_script(cluster, job)
    if job.state is JobState.SUSPENDED:
        return None
    if allocation.retry and not job.awaiting_prolog:
        step_creation.retry_waiting(cluster, job)
    deadline = step_transitions.job_deadline(cluster, job)
    if 0 < deadline <= cluster.now:
        if _may_have_ended_in_time(cluster, job):
            return cluster.now + _RECHECK
        job_transitions.end(cluster, job, JobState.TIMEOUT, "TimeLimit")
    return min(filter(None, (deadline, _alert(cluster, job))), default=None)


def _may_have_ended_in_time(cluster: ClusterState, job: Job) -> bool:
    """Supervisors keep the limit too. So while the node that runs the job's script is away, its word can wait."""
    steps = cluster.allocations[job.id].steps.values()
    deciding = (name for step in steps if step.id == BATCH or step.spec.ends_job for name in step.unfinished_nodes)
    return any(name in cluster.node_table.nodes and not cluster.node_table.nodes[name].responding for name in deciding)


def _alert(cluster: ClusterState, job: Job) -> float | None:
    """Sends the warning signal and the time-limit mails that are due, and gives the time of the next."""
    if not job.time_limit or job.awaiting_prolog or not (job.spec.warning or job.spec.mail_types):
        return None
    warning = job.spec.warning
    due = {
        f"TIME_LIMIT_{percent}": job.time_limit_end - job.time_limit * (100 - percent) / 100
        for percent in _LIMIT_MAILS
        if f"TIME_LIMIT_{percent}" in job.spec.mail_types
    }
    if warning:
        # A lead longer than the limit would strike before the job could set its handler, or start its steps.
        too_early = warning.lead_time >= job.time_limit
        due["signal"] = job.start_time + _EARLIEST_WARNING if too_early else job.time_limit_end - warning.lead_time
    for alert, time in due.items():
        if time <= cluster.now and alert not in job.warnings_sent:
            job.warnings_sent += (alert,)
            cluster.mark_dirty(job)
            if alert == "signal" and warning:
                step_transitions.signal_job(
                    cluster, job, warning.signal, SignalScope.BATCH if warning.batch_only else SignalScope.STEPS
                )
            else:
                mail.send(cluster, job, alert, f"Reached {alert[-2:]}% of time limit")
    return min((time for time in due.values() if time > cluster.now), default=None)


def _complete(cluster: ClusterState, job: Job) -> float | None:
    """Its steps end, then its epilogs run, and only then are its resources free."""
    allocation = cluster.allocations[job.id]
    step_creation.refuse_waiting(cluster, job)
    cause = JobState.CANCELLED if job.state in (JobState.COMPLETED, JobState.FAILED) else job.state
    step_transitions.stop_all(cluster, job, [step for step in allocation.steps.values() if step.id != EPILOG], cause)
    if not allocation.steps and not job.epilog_started:
        job.epilog_started = True
        cluster.mark_dirty(job)
        step_transitions.launch_hook(cluster, job, EPILOG)
    if allocation.steps:
        cluster.update_timeline(job)
        return None
    del cluster.allocations[job.id]
    for name in job.nodes:
        if node := cluster.node_table.nodes.get(name):
            node.last_busy = cluster.now
            cluster.node_table.release(node, job.id)
    job.completing = False
    if job.state is JobState.REQUEUED:
        job_transitions.next_run(cluster, job)
    else:
        cluster.job_changed(job)
        job_transitions.conclude(cluster, job)
    return None


def _retire(cluster: ClusterState, job: Job) -> float | None:
    """An array's own record goes last, because it holds the summary and the payload of all its tasks."""
    cluster.waiters.attach_deadlines.pop(job.id, None)
    grace = _RETRIES_END if job.submit_time < cluster.boot_time else _AFTER_RESTART
    leave = max(job.end_time + cluster.settings.min_job_age, cluster.boot_time + grace)
    never_started = job.pending_tasks and job.id != job.array_id
    if not never_started and (not cluster.settings.min_job_age or cluster.now < leave):
        return leave if cluster.settings.min_job_age else None
    if job.array_id:
        array = cluster.arrays[job.array_id]
        if job.id == job.array_id and len(array.members) > 1:
            return None
        array.members.remove(job.id)
        array.bundles.discard(job.id)
        if job.task_id is not None:
            del array.tasks[job.task_id]
        if job.failed and array.members:
            job_transitions.retire_failure(cluster, job)
        if array.members:
            cluster.recheck(job.array_id)
        else:
            del cluster.arrays[job.array_id]
    del cluster.jobs[job.id]
    cluster.job_of_token.pop(job.token, None)
    cluster.effects.append(PurgeJob(job.id))
    return None
