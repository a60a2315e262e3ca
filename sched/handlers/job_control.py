"""The RPCs of scancel, and of scontrol's commands on jobs: hold, release, requeue, suspend, resume, notify and top.

A JobVisitor applies each action to the jobs that the RPC names, and first checks that the caller may manage each.
"""

import heapq
import signal
from collections.abc import Callable
from functools import cache

from msgspec.structs import replace

from batchyard.sched.handlers.targets import JobVisitor, find_running_steps
from batchyard.sched.lifecycle import advance, arrays, job_transitions, step_transitions
from batchyard.sched.lifecycle.job_transitions import RequeueCause
from batchyard.sched.model.calls import ControlJobs, JobAction, KillJobs, NotifyJobs, SignalScope
from batchyard.sched.model.events import RpcReceived, SendToNode
from batchyard.sched.model.job import (
    ADMIN_HOLD,
    NOT_HELD,
    SUCCESS,
    USER_HOLD,
    Identity,
    Job,
    JobKind,
    JobPhase,
    JobRef,
    JobState,
    StateFlag,
)
from batchyard.sched.model.node_commands import NotifyStep, SignalStep
from batchyard.sched.model.reasons import NO_REASON, PendingReason
from batchyard.sched.model.replies import (
    ACCESS_DENIED,
    ALREADY_DONE,
    BAD_JOB,
    DISABLED,
    JOB_FINISHED,
    JOB_NOT_PENDING,
    JOB_PENDING,
    NOT_WHOLE_HET_JOB,
    JobErrors,
    Refused,
    UserMessage,
)
from batchyard.sched.model.step import BATCH_STEP, INTERACTIVE_STEP, Step, StepPhase
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, batches

MAX_NOTIFY_LENGTH = 8192  # characters; a copy goes to each job
_ENDING_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
_FLAG_AFTER_SIGNAL: dict[int, StateFlag | None] = {signal.SIGSTOP: StateFlag.STOPPED, signal.SIGCONT: None}
_HOLD_ACTIONS = (JobAction.HOLD, JobAction.USER_HOLD, JobAction.RELEASE)
_PEERS_PASSED_PER_STEP = 20  # by a job that is moved to the top


# scancel and scontrol notify


def kill_jobs(cluster: ClusterState, event: RpcReceived, rpc: KillJobs) -> Work[JobErrors]:
    if rpc.signal is not None and rpc.signal >= signal.NSIG:
        raise Refused("Invalid signal number")

    targets = _widen_to_het_jobs(cluster, rpc.targets) if rpc.signal is None else rpc.targets

    @cache
    def named_ids() -> set[int]:
        return {ref.record_id for ref in targets if ref.step is None}

    def kill(job: Job, ref: JobRef) -> None:
        if ref.step is not None:
            for step in find_running_steps(cluster, job, ref.step):
                _kill_step(cluster, job, step, rpc)
        elif job.follows_leader and job.state is JobState.PENDING and job.het_id not in named_ids():
            if not (rpc.splits_het_jobs and _cancels(job, rpc)):
                raise Refused(NOT_WHOLE_HET_JOB)
            job_transitions.cancel_pending_component(cluster, job, event.caller.uid)
        else:
            _kill_job(cluster, job, ref, rpc, event.caller)

    return JobVisitor(cluster, event.caller, kill).each_record_pending_first(targets)


def _widen_to_het_jobs(cluster: ClusterState, targets: tuple[JobRef, ...]) -> tuple[JobRef, ...]:
    """Under whole_hetjob, the bare id of any component stands for them all."""
    if "whole_hetjob" not in cluster.settings.scheduler_parameters:
        return targets

    def widen(ref: JobRef) -> JobRef:
        job = cluster.jobs.get(ref.id)
        return JobRef(job.het_id) if job and job.het_id and ref == JobRef(job.id) else ref

    return tuple(map(widen, targets))


def _kill_job(cluster: ClusterState, job: Job, ref: JobRef, rpc: KillJobs, caller: Identity) -> None:
    cancels = _cancels(job, rpc)
    if job.finished or (cancels and job.phase is JobPhase.COMPLETING):
        raise Refused(ALREADY_DONE)
    if cancels:
        if ref.tasks and job.pending_tasks:
            job = arrays.split_tasks(cluster, job, ref.tasks)
        job_transitions.cancel(cluster, job, caller.uid)
    elif job.holds_nodes and rpc.signal is not None:
        _signal_job(cluster, job, rpc.signal, rpc.scope)
    else:
        raise Refused(JOB_PENDING)


def _cancels(job: Job, rpc: KillJobs) -> bool:
    """As in Slurm, SIGKILL cancels a job unless it is only for the batch shell. A job that has ended just gets it."""
    if rpc.signal != signal.SIGKILL:
        return rpc.signal is None
    if job.active:
        return rpc.scope is not SignalScope.BATCH
    return job.phase is not JobPhase.COMPLETING


def _signal_job(cluster: ClusterState, job: Job, number: int, scope: SignalScope) -> None:
    has_shell = job.spec.kind is JobKind.BATCH or INTERACTIVE_STEP in cluster.allocations[job.id].steps
    if scope is SignalScope.BATCH and not has_shell:
        raise Refused("Job script not specified", f"job {job.id} has no batch shell to signal")
    if number in _ENDING_SIGNALS:
        _bar_retry(cluster, job)
    step_transitions.signal_job(cluster, job, number, scope)
    if number in _FLAG_AFTER_SIGNAL and job.state is JobState.RUNNING:
        job.state_flag = _FLAG_AFTER_SIGNAL[number]
        cluster.job_changed(job)


def _kill_step(cluster: ClusterState, job: Job, step: Step, rpc: KillJobs) -> None:
    """Unlike a job, a step of srun's is cancelled with SIGKILL at once."""
    number = signal.SIGKILL if rpc.signal is None and step.is_numbered else rpc.signal
    cancels = number in (None, signal.SIGKILL)
    if step.phase is StepPhase.PENDING and not cancels:
        raise Refused(BAD_JOB)
    if step.id == BATCH_STEP and (cancels or number in _ENDING_SIGNALS):
        _bar_retry(cluster, job)
    if number is not None:
        step_transitions.send_to_nodes(cluster, step, SignalStep(step.key, int(number), children=step.id != BATCH_STEP))
    if cancels:
        step_transitions.stop(cluster, job, step, JobState.CANCELLED)


def _bar_retry(cluster: ClusterState, job: Job) -> None:
    """A job that dies of such a signal has FAILED, but its user meant to cancel it."""
    if job.spec.retry:
        job.killed_by_user = True
        cluster.mark_dirty(job)


def notify_jobs(cluster: ClusterState, event: RpcReceived, rpc: NotifyJobs) -> Work[JobErrors]:
    if len(rpc.text) > MAX_NOTIFY_LENGTH:
        raise Refused("Message too large", f"the limit for a message to jobs is {MAX_NOTIFY_LENGTH} characters")

    def notify(job: Job, _: JobRef) -> None:
        cluster.auth.require_owner(event.caller, job)
        if job.state is JobState.PENDING:
            raise Refused(DISABLED, f"job {job.id} is pending")
        _require_active(job)
        for rpc_id in cluster.waiters.attached.get(job.id, ()):
            cluster.waiters.reply(rpc_id, UserMessage(rpc.text), last=False)
        if step := cluster.allocations[job.id].steps.get(BATCH_STEP):
            cluster.effects.append(SendToNode(step.nodes[0], NotifyStep(step.key, rpc.text)))

    return JobVisitor(cluster, event.caller, notify).each_record(rpc.targets)


def _require_active(job: Job) -> None:
    if not job.active:
        raise Refused(JOB_PENDING if job.state is JobState.PENDING else ALREADY_DONE)


# scontrol hold, uhold, release, requeue, requeuehold, suspend and resume


def control_jobs(cluster: ClusterState, event: RpcReceived, rpc: ControlJobs) -> Work[JobErrors]:
    if rpc.action is JobAction.TOP:
        return _top(cluster, event.caller, rpc.targets)

    action = _requeue_as_special_exit if rpc.special_exit else _ACTIONS[rpc.action]

    def apply(job: Job, ref: JobRef) -> None:
        _require_whole_job(ref, rpc.action)
        if job.follows_leader and rpc.action not in _HOLD_ACTIONS:  # the other actions reach it through its leader
            raise Refused(NOT_WHOLE_HET_JOB)
        action(cluster, job, event.caller)

    targets = _widen_to_het_jobs(cluster, rpc.targets) if rpc.action in _HOLD_ACTIONS else rpc.targets
    return JobVisitor(cluster, event.caller, apply).each_task(targets)


def _require_whole_job(ref: JobRef, action: JobAction) -> None:
    if ref.step is not None:
        raise Refused(BAD_JOB, f"{action} takes a job, and not a step")


def _hold(cluster: ClusterState, job: Job, caller: Identity) -> None:
    _set_hold(cluster, job, _hold_by(cluster, job, caller))


def _user_hold(cluster: ClusterState, job: Job, caller: Identity) -> None:
    """Only an operator can turn an administrator's hold into one that the user may release."""
    keeps_hold = job.held and not cluster.auth.is_operator(caller)
    _set_hold(cluster, job, job.held if keeps_hold else USER_HOLD)


def _hold_by(cluster: ClusterState, job: Job, caller: Identity) -> str:
    """The kind of hold that this caller places on the job."""
    return ADMIN_HOLD if cluster.auth.is_operator(caller) or job.held == ADMIN_HOLD else USER_HOLD


def _set_hold(cluster: ClusterState, job: Job, hold: str) -> None:
    if job.finished:
        raise Refused(JOB_FINISHED)
    job.held = hold
    if job.phase is JobPhase.RUNNING:  # the reason of a pending job is worked out when it is advanced
        job.reason = PendingReason.HELD_BY_ADMIN if hold == ADMIN_HOLD else PendingReason.HELD_BY_USER
    cluster.job_changed(job, "held")


def _release(cluster: ClusterState, job: Job, caller: Identity) -> None:
    if job.finished:
        raise Refused(JOB_FINISHED)
    if job.held == ADMIN_HOLD and not cluster.auth.is_operator(caller):
        raise Refused(ACCESS_DENIED, f"job {job.id} was held by an administrator")
    if job.held and job.spec.priority and cluster.auth.is_operator(caller):  # the way to undo a fixed priority
        job.spec = replace(job.spec, priority=None)
    lift_hold(job)
    cluster.job_changed(job, "released")


def lift_hold(job: Job) -> None:
    job.held = NOT_HELD
    job.previous_exit = SUCCESS
    if job.active and job.reason != PendingReason.PROLOG:
        job.reason = NO_REASON
    if job.state_flag in (StateFlag.SPECIAL_EXIT, StateFlag.REQUEUE_HOLD):
        job.state_flag = None


def _requeue(cluster: ClusterState, job: Job, caller: Identity) -> None:
    _require_requeueable(cluster, job)
    hold = ADMIN_HOLD if job.state is JobState.SUSPENDED else job.held  # or its owner could undo a suspension
    job_transitions.requeue(cluster, job, RequeueCause.REQUESTED, hold)


def _requeue_and_hold(cluster: ClusterState, job: Job, caller: Identity) -> None:
    _require_requeueable(cluster, job)
    job_transitions.requeue(cluster, job, RequeueCause.REQUESTED_HOLD, _hold_on_requeue(job))


def _requeue_as_special_exit(cluster: ClusterState, job: Job, caller: Identity) -> None:
    _require_requeueable(cluster, job)
    job_transitions.requeue(cluster, job, RequeueCause.SPECIAL_EXIT, _hold_on_requeue(job))


def _hold_on_requeue(job: Job) -> str:
    """As in Slurm, the owner may release the job, whoever has requeued it."""
    return ADMIN_HOLD if job.state is JobState.SUSPENDED else job.held or USER_HOLD


def _require_requeueable(cluster: ClusterState, job: Job) -> None:
    if len(cluster.components_of(job)) < job.het_size:  # they are being purged
        raise Refused(BAD_JOB)
    if job.spec.kind is not JobKind.BATCH:
        raise Refused("Only batch jobs are accepted or processed")
    if job.state is JobState.PENDING:
        raise Refused(JOB_PENDING)
    if not job.spec.requeue:
        raise Refused(DISABLED, f"job {job.id} was submitted with --no-requeue")


def _suspend(cluster: ClusterState, job: Job, caller: Identity) -> None:
    _require_right_to_suspend(cluster, job, caller)
    _require_active(job)
    for component in cluster.components_of(job):
        if component.state is JobState.RUNNING:
            job_transitions.suspend(cluster, component)


def _resume(cluster: ClusterState, job: Job, caller: Identity) -> None:
    _require_right_to_suspend(cluster, job, caller)
    _require_active(job)
    if job.state is not JobState.SUSPENDED:
        raise Refused("Job is not suspended")
    for component in cluster.components_of(job):
        if component.state is JobState.SUSPENDED:
            job_transitions.resume(cluster, component)


def _require_right_to_suspend(cluster: ClusterState, job: Job, caller: Identity) -> None:
    """It takes an operator or a coordinator. To own the job is not enough."""
    if not cluster.auth.can_manage(caller, job):
        cluster.auth.require_operator(caller)


_ACTIONS: dict[JobAction, Callable[[ClusterState, Job, Identity], None]] = {
    JobAction.HOLD: _hold,
    JobAction.USER_HOLD: _user_hold,
    JobAction.RELEASE: _release,
    JobAction.REQUEUE: _requeue,
    JobAction.REQUEUE_HOLD: _requeue_and_hold,
    JobAction.SUSPEND: _suspend,
    JobAction.RESUME: _resume,
}


# scontrol top. A job's peers are the queued jobs that have its user, partitions, account and QOS.


def _top(cluster: ClusterState, caller: Identity, targets: tuple[JobRef, ...]) -> Work[JobErrors]:
    """Move jobs ahead of their peers. The first job that is named ends up first."""
    chosen_ids: list[int] = []

    def choose(job: Job, ref: JobRef) -> None:
        _require_whole_job(ref, JobAction.TOP)
        if job.held:
            raise Refused("Job is in held state, pending scheduler release")
        if job.state is not JobState.PENDING:
            raise Refused(JOB_NOT_PENDING)
        chosen_ids.append(job.id)

    errors = yield from JobVisitor(cluster, caller, choose).each_task(targets)
    for job_id in reversed(chosen_ids):
        yield from _move_to_top(cluster, job_id)
    return errors


def _move_to_top(cluster: ClusterState, job_id: int) -> Work[None]:
    """The job passes its peers a few at a time. They only trade places, so nobody else's job ever moves back."""
    ahead: list[tuple[tuple[int, int], int]] = []  # a heap of priority keys and job ids, the nearest first
    for queued_ids in batches(cluster.queue.classes_of):
        for peer in _peers_ahead(cluster, job_id, queued_ids):
            heapq.heappush(ahead, (peer.priority_key, peer.id))
        yield
    while ahead:
        nearest_ids: list[int] = []
        while ahead and len(nearest_ids) < _PEERS_PASSED_PER_STEP:
            _, peer_id = heapq.heappop(ahead)
            nearest_ids.append(peer_id)
        while job_id in cluster.changed.to_advance:  # its priority follows its nice value only once it is advanced
            advance.settle(cluster)
            yield
        if peers := _peers_ahead(cluster, job_id, nearest_ids):
            _rotate_priorities(cluster, cluster.jobs[job_id], sorted(peers, key=lambda peer: peer.priority_key))
        yield


def _peers_ahead(cluster: ClusterState, job_id: int, other_ids: list[int]) -> list[Job]:
    job = cluster.jobs.get(job_id)
    if not job or job.state is not JobState.PENDING:
        return []
    peer_group = _peer_group(job)
    priority_key = job.priority_key
    queued = (cluster.jobs[other_id] for other_id in other_ids if other_id in cluster.queue.classes_of)
    return [other for other in queued if _peer_group(other) == peer_group and other.priority_key > priority_key]


def _peer_group(job: Job) -> tuple[object, ...]:
    return job.owner.uid, job.spec.partitions, job.spec.account, job.spec.qos


def _rotate_priorities(cluster: ClusterState, job: Job, peers_ahead: list[Job]) -> None:
    """The job takes the place of the foremost of these peers, and each of them moves back by one place."""
    places = [each.priority_key for each in (job, *peers_ahead)]
    for each, (priority, minus_tie_breaker) in zip((*peers_ahead, job), places, strict=True):
        if each.spec.priority:
            each.spec = replace(each.spec, priority=max(1, priority))
        else:  # a nice value, unlike a fixed priority, lets the job go on ageing
            old_priority, _ = each.priority_key
            each.spec = replace(each.spec, nice=each.spec.nice + old_priority - priority)
        each.tie_breaker = -minus_tie_breaker
        cluster.job_changed(each)
