"""Takes each changed job as far as it can go now, and tells those who wait on it."""

from batchyard.sched.lifecycle import mail, throttle, transitions, waiting
from batchyard.sched.lifecycle.steps import granting, running
from batchyard.sched.model.calls import Scope
from batchyard.sched.model.events import Retire
from batchyard.sched.model.job import Exit, Job, JobState, Kind
from batchyard.sched.model.replies import Ended, JobUpdate
from batchyard.sched.model.step import BATCH, EPILOG, PROLOG
from batchyard.sched.state.cluster import ClusterState

_LIMIT_MAILS = (50, 80, 90)  # percent of the time limit
_EARLIEST_WARNING = 10  # seconds after the start
_AFTER_RESTART = 30  # seconds that finished jobs stay, so that the commands that wait on them can come back
_RETRIES_END = 150  # likewise for a job from before the restart, whose submission may yet be repeated
_RECHECK = 30  # seconds
_LONGEST_RELEASE = 5  # seconds


def settle(world: ClusterState) -> None:
    """Takes at least one step, and then goes on until nothing is left or the time slice is spent.

    Changed jobs come first, so that dependencies are always judged from records that have been advanced.
    """
    while has_work(world):
        if not world.revisits and world.unreviewed:
            _review(world, world.unreviewed.popleft())
        elif not world.revisits:
            world.dependency_work.step()
        if world.revisits:
            job_id, changed = world.revisits.popitem(last=False)
            if job := world.jobs.get(job_id):
                _advance(world, job, changed)
        if world.time_slice.spent:
            break
    if not world.dependency_work:
        world.dependency_work_since = None
    elif world.dependency_work_since is None:
        world.dependency_work_since = world.now


def is_settled(world: ClusterState) -> bool:
    """Whether the queue shows the jobs as they are, so that a scheduling pass may run.

    A pass also waits for the jobs that are being released, so that they start in order of priority. That wait is
    bounded, or one user could keep all jobs from starting by requeueing a job on which very many depend.
    """
    if world.revisits or world.unreviewed:
        return False
    since = world.dependency_work_since
    return not world.dependency_work or (since is not None and world.now > since + _LONGEST_RELEASE)


def has_work(world: ClusterState) -> bool:
    """Whether `settle` has anything left to do."""
    return bool(world.revisits or world.unreviewed or world.dependency_work)


def _review(world: ClusterState, job_id: int) -> None:
    if job := world.jobs.get(job_id):
        for policy in world.policies:
            policy.review(job)
        world.revisit(job_id)


def job_update(world: ClusterState, job: Job) -> JobUpdate:
    nodes = world.fleet.nodes
    return JobUpdate(job, world.settings, tuple({nodes[name].facts.host_id for name in job.nodes if name in nodes}))


def ended(world: ClusterState, job: Job) -> Ended | None:
    """How a job, or the array that it heads, ended; None if it has not."""
    if job.id in world.arrays:
        finished, exit, failed = world.arrays[job.id].finished, job.array_exit, job.array_failed
    else:
        finished, exit, failed = job.finished, job.exit, job.state is not JobState.COMPLETED
    return Ended(Exit(1) if failed and not exit.status else exit) if finished else None


def _advance(world: ClusterState, job: Job, changed: bool) -> None:
    given_up = world.abandoned.get(job.id)
    if given_up and given_up <= world.now:
        del world.abandoned[job.id]
        transitions.cancel(world, job, job.owner.uid)
    wake = None
    if job.active:
        wake = _run(world, job)
    elif job.state is JobState.PENDING:
        wake = waiting.review(world, job)
    if job.completing:
        wake = _complete(world, job)
    if world.jobs[job.id] is not job:  # it was requeued, and its next run has a turn of its own
        return
    # Whatever it has just changed about itself, the phases above have already followed up.
    if world.revisits.pop(job.id, False) or changed:
        _announce(world, job)
    if job.finished:
        wake = _retire(world, job)
    elif given_up := world.abandoned.get(job.id):
        wake = min(given_up, wake or given_up)
    world.timers.set(job.id, wake)


def _announce(world: ClusterState, job: Job) -> None:
    world.dependencies.job_changed(job)
    if job.array_id and world.arrays[job.array_id].throttles:
        throttle.note_running(world, job.array_id)
    for ticket in world.attached.pop(job.id, ()) if job.finished else world.attached.get(job.id, ()):
        world.reply(ticket, job_update(world, job), last=job.finished)
    for awaited in (job.id, job.array_id):
        if awaited in world.awaited and (answer := ended(world, world.jobs[awaited])):
            for ticket in world.awaited.pop(awaited):
                world.reply(ticket, answer)


def _run(world: ClusterState, job: Job) -> float | None:
    allocation = world.allocations[job.id]
    if job.configuring:
        if allocation.nodes & world.fleet.unpowered or job.state is JobState.SUSPENDED:
            return None
        job.configuring, job.start_time, job.suspended_for = False, world.now, 0  # the wait is not of its time limit
        world.touch(job, "its nodes are up")
        running.launch_prolog(world, job)
    if job.starting and PROLOG not in allocation.steps:
        job.starting, job.reason, job.failure, allocation.retry = False, "None", "", bool(allocation.waiting)
        world.touch(job)
        if job.spec.kind is Kind.BATCH:
            running.launch_script(world, job)
    if job.state is JobState.SUSPENDED:
        return None
    if allocation.retry and not job.starting:
        granting.retry_waiting(world, job)
    deadline = running.job_deadline(world, job)
    if 0 < deadline <= world.now:
        if _may_have_ended_in_time(world, job):
            return world.now + _RECHECK
        transitions.end(world, job, JobState.TIMEOUT, "TimeLimit")
    return min(filter(None, (deadline, _alert(world, job))), default=None)


def _may_have_ended_in_time(world: ClusterState, job: Job) -> bool:
    """Supervisors keep the limit too. So while the node that runs the job's script is away, its word can wait."""
    steps = world.allocations[job.id].steps.values()
    deciding = (name for step in steps if step.id == BATCH or step.spec.ends_job for name in step.unfinished)
    return any(name in world.fleet.nodes and not world.fleet.nodes[name].responding for name in deciding)


def _alert(world: ClusterState, job: Job) -> float | None:
    """Sends the warning signal and the time-limit mails that are due, and gives the time of the next."""
    if not job.time_limit or job.starting or not (job.spec.warning or job.spec.mail_types):
        return None
    warning = job.spec.warning
    due = {
        f"TIME_LIMIT_{percent}": job.limit_time - job.time_limit * (100 - percent) / 100
        for percent in _LIMIT_MAILS
        if f"TIME_LIMIT_{percent}" in job.spec.mail_types
    }
    if warning:
        # A lead longer than the limit would strike before the job could set its handler, or start its steps.
        too_early = warning.lead >= job.time_limit
        due["signal"] = job.start_time + _EARLIEST_WARNING if too_early else job.limit_time - warning.lead
    for alert, time in due.items():
        if time <= world.now and alert not in job.alerts:
            job.alerts += (alert,)
            world.save(job)
            if alert == "signal" and warning:
                running.signal_job(world, job, warning.signal, Scope.BATCH if warning.batch_only else Scope.STEPS)
            else:
                mail.send(world, job, alert, f"Reached {alert[-2:]}% of time limit")
    return min((time for time in due.values() if time > world.now), default=None)


def _complete(world: ClusterState, job: Job) -> float | None:
    """Its steps end, then its epilogs run, and only then are its resources free."""
    allocation = world.allocations[job.id]
    granting.refuse_waiting(world, job)
    cause = JobState.CANCELLED if job.state in (JobState.COMPLETED, JobState.FAILED) else job.state
    running.stop_all(world, job, [step for step in allocation.steps.values() if step.id != EPILOG], cause)
    if not allocation.steps and not job.cleaned:
        job.cleaned = True
        world.save(job)
        running.launch_hook(world, job, EPILOG)
    if allocation.steps:
        world.note_end(job)
        return None
    del world.allocations[job.id]
    for name in job.nodes:
        if node := world.fleet.nodes.get(name):
            node.last_busy = world.now
            world.fleet.release(node, job.id)
    job.completing = False
    if job.state is JobState.REQUEUED:
        transitions.next_run(world, job)
    else:
        world.touch(job)
        transitions.conclude(world, job)
    return None


def _retire(world: ClusterState, job: Job) -> float | None:
    """An array's own record goes last, because it holds the summary and the payload of all its tasks."""
    world.abandoned.pop(job.id, None)
    grace = _RETRIES_END if job.submit_time < world.boot_time else _AFTER_RESTART
    leave = max(job.end_time + world.settings.min_job_age, world.boot_time + grace)
    never_started = job.pending_tasks and job.id != job.array_id
    if not never_started and (not world.settings.min_job_age or world.now < leave):
        return leave if world.settings.min_job_age else None
    if job.array_id:
        array = world.arrays[job.array_id]
        if job.id == job.array_id and len(array.members) > 1:
            return None
        array.members.remove(job.id)
        array.bundles.discard(job.id)
        if job.task_id is not None:
            del array.tasks[job.task_id]
        if job.failed and array.members:
            transitions.retire_failure(world, job)
        if array.members:
            world.revisit(job.array_id)
        else:
            del world.arrays[job.array_id]
    del world.jobs[job.id]
    world.tokens.pop(job.token, None)
    world.effects.append(Retire(job.id))
    return None
