"""What scancel and scontrol do to jobs."""

import heapq
import signal
from collections.abc import Callable

from msgspec.structs import replace

from batchyard.sched.handlers.targets import JobVisitor
from batchyard.sched.lifecycle import advance, arrays, job_transitions, step_transitions
from batchyard.sched.model.calls import ControlJobs, JobAction, KillJobs, NotifyJobs
from batchyard.sched.model.events import RpcReceived, SendToNode
from batchyard.sched.model.job import Identity, Job, JobKind, JobRef, JobState
from batchyard.sched.model.node_commands import NotifyStep, SignalStep
from batchyard.sched.model.replies import (
    ACCESS_DENIED,
    ALREADY_DONE,
    BAD_JOB,
    JOB_FINISHED,
    JOB_PENDING,
    JobErrors,
    Refused,
    UserMessage,
)
from batchyard.sched.model.step import BATCH, HOOKS, Step
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, batches

_DISABLED = "Requested operation is presently disabled"
_PASSED_PER_STEP = 20
MAX_NOTIFY_LENGTH = 8192  # characters; a copy goes to each job


def running_step(cluster: ClusterState, job: Job, step_id: int) -> Step:
    step = cluster.allocations[job.id].steps.get(step_id) if job.holds_nodes and step_id not in HOOKS else None
    if not step:
        raise Refused(ALREADY_DONE if 0 <= step_id < job.next_step_id else BAD_JOB)
    return step


def kill(cluster: ClusterState, event: RpcReceived, call: KillJobs) -> Work[JobErrors]:
    if call.signal is not None and call.signal >= signal.NSIG:
        raise Refused("Invalid signal number")

    def act(job: Job, ref: JobRef) -> None:
        if ref.step is not None:
            step = running_step(cluster, job, ref.step)
            if call.signal is None:
                step_transitions.stop(cluster, job, step, JobState.CANCELLED)
            else:
                step_transitions.send_to_nodes(
                    cluster, step, SignalStep(step.key, call.signal, children=step.id != BATCH)
                )
        elif job.finished or (job.completing and job.state is not JobState.REQUEUED and call.signal is None):
            raise Refused(ALREADY_DONE)
        elif call.signal is None or (call.signal == signal.SIGKILL and not job.holds_nodes):
            named = arrays.split_tasks(cluster, job, ref.tasks) if ref.tasks and job.pending_tasks else job
            job_transitions.cancel(cluster, named, event.caller.uid)
        elif job.holds_nodes:
            step_transitions.signal_job(cluster, job, call.signal, call.scope)
        else:
            raise Refused(JOB_PENDING)

    return JobVisitor(cluster, event.caller, act).pending_first(call.targets)


def notify(cluster: ClusterState, event: RpcReceived, call: NotifyJobs) -> Work[JobErrors]:
    if len(call.text) > MAX_NOTIFY_LENGTH:
        raise Refused("Message too large", f"the limit for a message to jobs is {MAX_NOTIFY_LENGTH} characters")

    def act(job: Job, _: JobRef) -> None:
        cluster.auth.require_owner(event.caller, job)
        if not job.active:
            raise Refused(JOB_PENDING if job.state is JobState.PENDING else ALREADY_DONE)
        for rpc_id in cluster.waiters.attached.get(job.id, ()):
            cluster.waiters.reply(rpc_id, UserMessage(call.text), last=False)
        if step := cluster.allocations[job.id].steps.get(BATCH):
            cluster.effects.append(SendToNode(step.nodes[0], NotifyStep(step.key, call.text)))

    return JobVisitor(cluster, event.caller, act).each_record(call.targets)


def act(cluster: ClusterState, event: RpcReceived, call: ControlJobs) -> Work[JobErrors]:
    def apply(job: Job, ref: JobRef) -> None:
        _require_job(ref, call.action)
        _ACTIONS[call.action](cluster, job, event.caller)

    if call.action is JobAction.TOP:
        return _top(cluster, event.caller, call.targets)
    return JobVisitor(cluster, event.caller, apply).each_task(call.targets)


def _require_job(ref: JobRef, action: JobAction) -> None:
    if ref.step is not None:
        raise Refused(BAD_JOB, f"{action} takes a job, and not a step")


def _holder(cluster: ClusterState, job: Job, caller: Identity) -> str:
    return (
        "admin" if job.held == "admin" or (cluster.auth.is_operator(caller) and caller.uid != job.owner.uid) else "user"
    )


def hold(cluster: ClusterState, job: Job, holder: str) -> None:
    if job.finished:
        raise Refused(JOB_FINISHED)
    job.held = holder
    cluster.job_changed(job, "held")


def release(cluster: ClusterState, job: Job, caller: Identity) -> None:
    if job.finished:
        raise Refused(JOB_FINISHED)
    if job.held == "admin" and not cluster.auth.is_operator(caller):
        raise Refused(ACCESS_DENIED, f"job {job.id} was held by an administrator")
    job.held = ""
    cluster.job_changed(job, "released")


def _user_hold(cluster: ClusterState, job: Job, caller: Identity) -> None:
    hold(cluster, job, "user" if cluster.auth.is_operator(caller) else job.held or "user")


def _requeue(cluster: ClusterState, job: Job, holder: str) -> None:
    if job.spec.kind is not JobKind.BATCH:
        raise Refused("Only batch jobs are accepted or processed")
    if job.state is JobState.PENDING:
        raise Refused(JOB_PENDING)
    if not job.spec.requeue:
        raise Refused(_DISABLED, f"job {job.id} was submitted with --no-requeue")
    job_transitions.requeue(cluster, job, hold=holder or job.held)


def _suspend_or_resume(cluster: ClusterState, job: Job, caller: Identity, suspended: bool) -> None:
    if not cluster.auth.can_manage(caller, job):
        cluster.auth.require_operator(caller)
    if not job.active:
        raise Refused(JOB_PENDING if job.state is JobState.PENDING else ALREADY_DONE)
    if (job.state is JobState.SUSPENDED) == suspended:
        raise Refused("Job is current not running" if suspended else "Job is current not suspended")
    set_suspended(cluster, job, suspended)


def set_suspended(cluster: ClusterState, job: Job, suspended: bool) -> None:
    if not suspended:
        job.suspended_by = 0
        job.suspended_for += cluster.now - job.suspend_time
    job.state, job.suspend_time = (JobState.SUSPENDED, cluster.now) if suspended else (JobState.RUNNING, 0)
    job_transitions.allocate_nodes(cluster, job)
    step_transitions.send_desired_states(cluster, job)
    cluster.allocations[job.id].retry = True
    cluster.job_changed(job, "suspended" if suspended else "resumed")


def _top(cluster: ClusterState, caller: Identity, targets: tuple[JobRef, ...]) -> Work[JobErrors]:
    """The first job that is named ends up first."""
    chosen: list[int] = []

    def choose(job: Job, ref: JobRef) -> None:
        _require_job(ref, JobAction.TOP)
        if job.state is not JobState.PENDING or job.held:
            raise Refused("Job is held" if job.held else "Job is no longer pending execution")
        chosen.append(job.id)

    outcome = yield from JobVisitor(cluster, caller, choose).each_task(targets)
    for job_id in reversed(chosen):
        yield from _move_to_top(cluster, job_id)
    return outcome


def _move_to_top(cluster: ClusterState, job_id: int) -> Work[None]:
    """The job passes its peers a few at a time, and they trade places, so that nobody else's job ever moves back."""
    ahead: list[tuple[tuple[int, int], int]] = []  # a heap of standings and ids, the nearest first
    for others in batches(cluster.queue.classes_of):
        for other in _peers_ahead(cluster, job_id, others):
            heapq.heappush(ahead, (other.priority_key, other.id))
        yield
    while ahead:
        nearest = [heapq.heappop(ahead)[1] for _ in range(min(len(ahead), _PASSED_PER_STEP))]
        while (
            job_id in cluster.changed.to_advance
        ):  # its standing follows its nice value only once it has been advanced
            advance.settle(cluster)
            yield
        if passed := sorted(_peers_ahead(cluster, job_id, nearest), key=lambda other: other.priority_key):
            _trade_places(cluster, cluster.jobs[job_id], passed)
        yield


def _peers_ahead(cluster: ClusterState, job_id: int, others: list[int]) -> list[Job]:
    """Those that are queued before the job, and have its user, partitions, account and QOS."""
    job = cluster.jobs.get(job_id)
    if not job or job.state is not JobState.PENDING:
        return []
    peers, standing = _peer_group(job), job.priority_key
    queued = (cluster.jobs[other] for other in others if other in cluster.queue.classes_of)
    return [other for other in queued if _peer_group(other) == peers and other.priority_key > standing]


def _peer_group(job: Job) -> tuple[object, ...]:
    return job.owner.uid, job.spec.partitions, job.spec.account, job.spec.qos


def _trade_places(cluster: ClusterState, job: Job, ahead: list[Job]) -> None:
    """The job takes the standing of the last of these, and each of them takes that of the one before it."""
    standings = [other.priority_key for other in (job, *ahead)]
    for other, (level, turn) in zip((*ahead, job), standings, strict=True):
        nice = other.spec.nice + other.priority_key[0] - level  # and not a fixed priority, so that it goes on ageing
        change = {"priority": max(1, level)} if other.spec.priority else {"nice": nice}
        other.spec, other.tie_breaker = replace(other.spec, **change), -turn
        cluster.job_changed(other)


_ACTIONS: dict[JobAction, Callable[[ClusterState, Job, Identity], None]] = {
    JobAction.HOLD: lambda cluster, job, caller: hold(cluster, job, _holder(cluster, job, caller)),
    JobAction.USER_HOLD: _user_hold,
    JobAction.RELEASE: release,
    JobAction.REQUEUE: lambda cluster, job, _: _requeue(cluster, job, ""),
    JobAction.REQUEUE_HOLD: lambda cluster, job, caller: _requeue(cluster, job, _holder(cluster, job, caller)),
    JobAction.SUSPEND: lambda cluster, job, caller: _suspend_or_resume(cluster, job, caller, True),
    JobAction.RESUME: lambda cluster, job, caller: _suspend_or_resume(cluster, job, caller, False),
}
