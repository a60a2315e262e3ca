"""What a job's user is told about it: by mail, --notify, the warning signal, and the commands that wait on it.

An array counts as one job for --notify, and for mail unless --mail-type has ARRAY_TASKS.
"""

from signal import SIGKILL

from batchyard.conf.values.signals import signal_name
from batchyard.sched.lifecycle import step_transitions
from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.events import LogEvent, SendMail, SendNotification, SendToNode
from batchyard.sched.model.explanation_text import format_job_id
from batchyard.sched.model.job import Exit, Job, JobRef, JobState
from batchyard.sched.model.mail import ArrayOutcome, MailEvent, is_about_whole_array
from batchyard.sched.model.node_commands import NotifyStep
from batchyard.sched.model.replies import JobEnded, JobUpdate
from batchyard.sched.model.step import BATCH_STEP
from batchyard.sched.model.summary import IDLE_GPU_SECONDS
from batchyard.sched.state.cluster import ClusterState

WARNING_SIGNAL = "signal"  # stands for --signal in `Job.warnings_sent`
_IDLE_GPU = "idle GPU"  # likewise for the notification of one
_TIME_LIMIT_MAILS = {"TIME_LIMIT_50": 50, "TIME_LIMIT_80": 80, "TIME_LIMIT_90": 90}  # percent of the time limit
_MAILS_WITH_SUMMARY = frozenset({"END", "FAIL", "TIME_LIMIT", "INVALID_DEPEND"})
_EARLIEST_SIGNAL_SECONDS = 10  # after the job's start


def mail(cluster: ClusterState, job: Job, mail_type: str, event: str, outcome: ArrayOutcome | None = None) -> None:
    """Send a mail about the event, if the job's --mail-type asks for it."""
    if mail_type in job.spec.mail_types:
        about = JobRef(job.array_id) if is_about_whole_array(job) else _reference_to(job)
        cluster.effects.append(SendMail(job, event, about if mail_type in _MAILS_WITH_SUMMARY else None, outcome))


def _reference_to(job: Job) -> JobRef:
    return JobRef(job.array_id, job.tasks) if job.array_id else JobRef(job.id)


def mail_begin(cluster: ClusterState, job: Job) -> None:
    if not job.retries and not (is_about_whole_array(job) and cluster.arrays[job.array_id].has_started):
        mail(cluster, job, "BEGIN", MailEvent.BEGAN)


def mail_end(cluster: ClusterState, job: Job) -> None:
    if not job.spec.mail_types:
        return
    outcome = None
    if not is_about_whole_array(job):
        failed = _counts_as_failure(job)
    elif cluster.arrays[job.array_id].finished:
        head = cluster.jobs[job.array_id]
        records = [cluster.jobs[job_id] for job_id in cluster.arrays[job.array_id].records]
        outcome = _array_outcome(head, records)
        has_purged_failure = bool(head.array_purged_exit and head.array_purged_exit.status)
        failed = has_purged_failure or any(map(_counts_as_failure, records))
    else:
        return
    if job.state is JobState.TIMEOUT:
        mail(cluster, job, "TIME_LIMIT", MailEvent.TIME_LIMIT)
    if failed and "FAIL" in job.spec.mail_types:
        mail(cluster, job, "FAIL", MailEvent.FAILED, outcome)
    else:
        mail(cluster, job, "END", MailEvent.ENDED, outcome)


def _counts_as_failure(job: Job) -> bool:
    return job.state not in (JobState.COMPLETED, JobState.CANCELLED)


def _array_outcome(head: Job, records: list[Job]) -> ArrayOutcome:
    """As in Slurm, a task that was ended without an exit of its own counts as killed."""
    failures = [record.exit for record in records if record.failed]
    if head.array_purged_exit:
        failures.append(head.array_purged_exit)
    return ArrayOutcome(
        lowest_code=head.array_lowest_code or 0,
        highest_code=max((exit.code for exit in failures), default=0),
        highest_signal=max((exit.signal or int(SIGKILL) for exit in failures if not exit.code), default=0),
        has_requeued_tasks=any(record.run for record in records),
    )


def notify_of_end(cluster: ClusterState, job: Job) -> None:
    """The job has just finished. An array is reported when its last task has."""
    if not job.spec.notify:
        return
    if not job.array_id:
        title = f"Job {job.id} ({job.spec.name}) has ended: {job.state}"
        cluster.effects.append(SendNotification(job, JobRef(job.id), title, is_bad_news=job.failed))
    elif cluster.arrays[job.array_id].finished:
        failed = cluster.jobs[job.array_id].array_failed
        outcome = "not all of its tasks have completed" if failed else "all of its tasks have completed"
        title = f"Array {job.array_id} ({job.spec.name}) has ended: {outcome}"
        cluster.effects.append(SendNotification(job, JobRef(job.array_id), title, is_bad_news=failed))
    elif job.start_time:  # cancelling the tasks that cannot start is no news
        notify_of_failed_dependency(cluster, job)


def notify_of_failed_dependency(cluster: ClusterState, job: Job) -> None:
    """The job stays pending, and so no end of it would ever be reported. An array waits until no task can go on."""
    if not job.spec.notify:
        return
    if not job.array_id:
        title = f"Job {job.id} ({job.spec.name}) cannot start: its dependency can never be met"
        cluster.effects.append(SendNotification(job, JobRef(job.id), title, is_bad_news=True))
    elif cluster.arrays[job.array_id].is_stuck:
        title = f"Array {job.array_id} ({job.spec.name}) cannot go on: its pending tasks' dependency can never be met"
        cluster.effects.append(SendNotification(job, JobRef(job.array_id), title, is_bad_news=True))


def notify_of_idle_gpu(cluster: ClusterState, job: Job) -> float | None:
    """Report a running job that has held a GPU idle for long, once for it or its array. Return when to look again.

    No report from a node need wake the job: a GPU that is busy now cannot have been idle for long any sooner than that.
    """
    array = cluster.arrays.get(job.array_id)
    if _IDLE_GPU in job.warnings_sent or (array and array.idle_gpu_reported):
        return None
    if not any(allocated.resources.touched_devices for allocated in job.placement):
        return None
    due = max(_earliest_idle_time(cluster, job), job.start_time + job.suspended_for) + IDLE_GPU_SECONDS
    if due > cluster.now:
        return due
    job.warnings_sent += (_IDLE_GPU,)
    cluster.mark_dirty(job)
    if array:
        array.idle_gpu_reported = True
    title = f"Job {format_job_id(job)} ({job.spec.name}) has held a GPU idle for {IDLE_GPU_SECONDS // 60} minutes"
    cluster.effects.append(SendNotification(job, _reference_to(job), title, is_bad_news=True))
    return None


def _earliest_idle_time(cluster: ClusterState, job: Job) -> float:
    """Since when the longest idle of the job's GPUs has been idle; now, if none is."""
    earliest = cluster.now
    for allocated in job.placement:
        node = cluster.node_table.nodes.get(allocated.node)
        for gpu in node.facts.use if node and node.responding else ():
            if gpu.idle_since and allocated.resources.touched_devices & (1 << gpu.device):
                earliest = min(earliest, gpu.idle_since)
    return earliest


def send_time_limit_warnings(cluster: ClusterState, job: Job) -> float | None:
    """Send the warning signal and the time-limit mails that are due. Return the time of the next, if one is left."""
    if not job.time_limit or job.awaiting_prolog or not (job.spec.warning or job.spec.mail_types):
        return None
    due_times = _warning_times(job, job.time_limit)
    for warning, due in due_times.items():
        if due <= cluster.now and warning not in job.warnings_sent:
            job.warnings_sent += (warning,)
            cluster.mark_dirty(job)
            _send_warning(cluster, job, warning)
    return min((due for due in due_times.values() if due > cluster.now), default=None)


def _warning_times(job: Job, time_limit: int) -> dict[str, float]:
    """When each warning that the job asks for is due, by its name in `Job.warnings_sent`."""
    due_times = {}
    for mail_type, percent in _TIME_LIMIT_MAILS.items():
        if mail_type in job.spec.mail_types:
            due_times[mail_type] = job.time_limit_end - time_limit * (100 - percent) / 100
    if signal := job.spec.warning:
        if signal.lead_time < time_limit:
            due_times[WARNING_SIGNAL] = job.time_limit_end - signal.lead_time
        else:  # it would arrive before the job could set its handler, or start its steps
            due_times[WARNING_SIGNAL] = job.start_time + _EARLIEST_SIGNAL_SECONDS
    return due_times


def _send_warning(cluster: ClusterState, job: Job, warning: str) -> None:
    if warning in _TIME_LIMIT_MAILS:
        mail(cluster, job, warning, f"Reached {_TIME_LIMIT_MAILS[warning]}% of time limit")
    elif signal := job.spec.warning:
        scope = SignalScope.BATCH if signal.batch_only else SignalScope.STEPS
        step_transitions.signal_job(cluster, job, signal.signal, scope)
        if not signal.batch_only:
            _report_if_nothing_is_signalled(cluster, job, signal.signal)


def _report_if_nothing_is_signalled(cluster: ClusterState, job: Job, signal: int) -> None:
    """Only steps get the warning signal by default, so a script without an srun would never know why it got none."""
    steps = cluster.allocations[job.id].steps
    script = steps.get(BATCH_STEP)
    if not script or any(step.is_numbered for step in steps.values()):
        return
    name = signal_name(signal)
    text = f"--signal={name} reached no process, since no srun step was running; --signal=B:{name} signals the script"
    cluster.effects.append(SendToNode(script.nodes[0], NotifyStep(script.key, text)))
    cluster.effects.append(LogEvent(text, job.id, cluster.now))


def notify_waiters(cluster: ClusterState, job: Job) -> None:
    """Tell the attached commands that the job has changed, and answer those that wait for its end or its array's."""
    waiters = cluster.waiters
    if job.id in waiters.attached:
        for rpc_id in waiters.attached[job.id]:
            waiters.reply(rpc_id, job_update_reply(cluster, job), last=job.finished)
        if job.finished:
            del waiters.attached[job.id]
    for awaited_id in (job.id, job.array_id):
        if awaited_id in waiters.awaiting_end and (reply := job_ended_reply(cluster, cluster.jobs[awaited_id])):
            for rpc_id in waiters.awaiting_end.pop(awaited_id):
                waiters.reply(rpc_id, reply)


def job_update_reply(cluster: ClusterState, job: Job) -> JobUpdate:
    nodes = cluster.node_table.nodes
    components = cluster.components_of(job)
    host_ids = {nodes[name].facts.host_id for each in components for name in each.nodes if name in nodes}
    return JobUpdate(job, cluster.settings, tuple(host_ids), het_components=tuple(components) if job.het_id else ())


def job_ended_reply(cluster: ClusterState, job: Job) -> JobEnded | None:
    """How the job, or the array that it heads, has ended; None if it has not."""
    if job.id in cluster.arrays:
        if not cluster.arrays[job.id].finished:
            return None
        exit = job.array_exit
        failed = job.array_failed
    elif job.finished:
        exit = job.exit
        failed = job.failed
    else:
        return None
    return JobEnded(Exit(1) if failed and not exit.status else exit)
