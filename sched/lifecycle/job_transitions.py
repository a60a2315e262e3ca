"""The life of a job: the legal transitions between its phases, and the functions that make them.

    PENDING -> CONFIGURING -> PROLOG -> RUNNING -> COMPLETING -> FINISHED     a job that ends
    PENDING -> CONFIGURING -> PROLOG -> RUNNING -> REQUEUING -> PENDING       a job that is requeued

A job whose nodes are all up skips CONFIGURING. From CONFIGURING to RUNNING, it can be SUSPENDED and resumed.

TRANSITIONS lists every edge. The ways back to PENDING are a requeue for a RequeueCause, a retry under `sbatch --retry`,
and `rerun`. In the core, only this module writes the fields from which `Job.phase` follows: `state`, `configuring`,
`awaiting_prolog` and `completing`.

Most transitions only change the record. advance.py then does what the new phase calls for, such as launching the script
or stopping the steps, and makes the transitions that no request or report causes.

The components of a heterogeneous job are requeued together, and mostly end together (`_ending_together`).

Invariants:
- A job holds its nodes in every phase but PENDING and FINISHED.
- The first cause of an end stands. Only a requeue, and a cancellation during a requeue, replace it.
- A record never returns to PENDING. It stays in the history, and a new record with the same id takes its place.
"""

from enum import Enum, auto

from msgspec.structs import replace

from batchyard.conf.values import hostlist
from batchyard.conf.values.integers import integer_parameter
from batchyard.sched.lifecycle import arrays, dependency_rules, notifications, step_transitions
from batchyard.sched.model.bitmaps import NO_BITS
from batchyard.sched.model.job import (
    ADMIN_HOLD,
    NOT_HELD,
    USER_HOLD,
    Exit,
    Identity,
    Job,
    JobPhase,
    JobSpec,
    JobState,
    Rerun,
    StateFlag,
)
from batchyard.sched.model.mail import MailEvent
from batchyard.sched.model.node import PowerState
from batchyard.sched.model.node_access import exclusive_mode, oversubscribe_mode
from batchyard.sched.model.reasons import NO_REASON, EndReason, PendingReason
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import OUT_OF_MEMORY
from batchyard.sched.policy import partitions, retry
from batchyard.sched.policy.batch_host import choose_batch_host
from batchyard.sched.policy.time_options import time_until_deadline
from batchyard.sched.policy.topology import is_exclusive_topo
from batchyard.sched.state.allocation import JobAllocation
from batchyard.sched.state.cluster import ClusterState

PENDING = JobPhase.PENDING
CONFIGURING = JobPhase.CONFIGURING
PROLOG = JobPhase.PROLOG
RUNNING = JobPhase.RUNNING
SUSPENDED = JobPhase.SUSPENDED
COMPLETING = JobPhase.COMPLETING
REQUEUING = JobPhase.REQUEUING
FINISHED = JobPhase.FINISHED

# Each legal change of phase, with the function that makes it. Any other change raises IllegalTransition.
TRANSITIONS: dict[tuple[JobPhase, JobPhase], str] = {
    (PENDING, CONFIGURING): "start",  # some of its nodes must first power up
    (PENDING, PROLOG): "start",
    (PENDING, FINISHED): "end",  # it was cancelled, or has missed its deadline
    (CONFIGURING, PROLOG): "on_nodes_powered_up",
    (CONFIGURING, SUSPENDED): "suspend",
    (CONFIGURING, COMPLETING): "end",
    (CONFIGURING, REQUEUING): "requeue",
    (PROLOG, RUNNING): "on_prologs_ended",  # at once, if no prolog is configured
    (PROLOG, SUSPENDED): "suspend",
    (PROLOG, COMPLETING): "end",
    (PROLOG, REQUEUING): "requeue",
    (RUNNING, SUSPENDED): "suspend",
    (RUNNING, COMPLETING): "end",
    (RUNNING, REQUEUING): "requeue",
    (SUSPENDED, CONFIGURING): "resume",
    (SUSPENDED, PROLOG): "resume",
    (SUSPENDED, RUNNING): "resume",
    (SUSPENDED, SUSPENDED): "on_prologs_ended",  # prologs are not suspended with their job
    (SUSPENDED, COMPLETING): "end",
    (SUSPENDED, REQUEUING): "requeue",
    (COMPLETING, FINISHED): "on_cleanup_done",
    (COMPLETING, REQUEUING): "requeue",
    (REQUEUING, PENDING): "on_cleanup_done",
    (REQUEUING, COMPLETING): "end",  # it was cancelled on its way back to the queue
    (REQUEUING, REQUEUING): "requeue",  # a second requeue may change its hold
    (FINISHED, PENDING): "requeue",  # a rerun too
}


class RequeueCause(Enum):
    """Why a job is requeued."""

    # Only these three apply to a job that has ended already.
    REQUESTED = auto()  # scontrol requeue
    REQUESTED_HOLD = auto()  # scontrol requeuehold
    SPECIAL_EXIT = auto()  # requeuehold State=SpecialExit, or its script exited with a code in RequeueExitHold

    EXIT_CODE = auto()  # its script exited with a code in RequeueExit
    SCRIPT_FAILURE = auto()  # under --requeue=expedite; it is held, unless an epilog then finds a node at fault
    PREEMPTION = auto()  # at or before the end of its grace time, for a job or a reservation that needs its nodes
    NODE_FAILURE = auto()  # a node went down or has other devices than it had, or its script's supervisor was lost
    POWER_UP_FAILURE = auto()  # a node missed its ResumeTimeout, under requeue_on_resume_failure
    LAUNCH_FAILURE = auto()  # PrologSlurmctld failed, or a node could not run the Prolog at all
    PROLOG_FAILURE = auto()  # a node's Prolog failed, which by default also holds the job


_REQUEUE_REASONS: dict[RequeueCause, str] = {
    RequeueCause.REQUESTED: NO_REASON,
    RequeueCause.REQUESTED_HOLD: PendingReason.HELD_AFTER_REQUEUE,
    RequeueCause.SPECIAL_EXIT: NO_REASON,
    RequeueCause.EXIT_CODE: NO_REASON,
    RequeueCause.SCRIPT_FAILURE: PendingReason.HELD_AFTER_REQUEUE,
    RequeueCause.PREEMPTION: EndReason.PREEMPTED,
    RequeueCause.NODE_FAILURE: EndReason.NODE_DOWN,
    RequeueCause.POWER_UP_FAILURE: EndReason.NODE_DOWN,
    RequeueCause.LAUNCH_FAILURE: EndReason.LAUNCH_FAILURE,
    RequeueCause.PROLOG_FAILURE: PendingReason.HELD_AFTER_PROLOG_FAILURE,
}

_REQUEUE_FLAGS = {
    RequeueCause.SPECIAL_EXIT: StateFlag.SPECIAL_EXIT,
    RequeueCause.SCRIPT_FAILURE: StateFlag.REQUEUE_HOLD,
}
_EXPEDITED_CAUSES = (RequeueCause.NODE_FAILURE, RequeueCause.POWER_UP_FAILURE, RequeueCause.LAUNCH_FAILURE)

# How a job that may not be requeued ends after one of these faults.
_STATE_WITHOUT_REQUEUE = {
    RequeueCause.NODE_FAILURE: JobState.NODE_FAIL,
    RequeueCause.LAUNCH_FAILURE: JobState.FAILED,
}

# Without requeue_delay, only `scontrol requeue` makes a job wait: for long enough that a script can see it pending, and
# hold or update it.
DEFAULT_REQUEUE_DELAY = 10  # seconds

# A job that keeps being requeued soon after its start is failing in a loop, so it waits longer each time.
QUICK_FAILURE_SECONDS = 10
REQUEUES_WITHOUT_BACKOFF = 3
MAX_BACKOFF_SECONDS = 120

_FIELDS_KEPT_ON_REQUEUE = (
    "token",
    "payload",
    "rerun",
    "retries",
    "reason",
    "held",
    "state_flag",
    "failure",
    "unmet_dependencies",  # a job that was cancelled before it could start may have some
    "met_aftercorr",
    "het_id",
    "het_size",
    "array_id",
    "task_id",
    "pending_tasks",
    "array_exit",
    "array_lowest_code",
    "array_failed",
    "array_purged_exit",
    "array_start_time",
)


class IllegalTransition(Exception):
    """A bug: TRANSITIONS does not list this change of a job's phase, or lists it for another function."""


def _check_transition(job: Job, phase: JobPhase, by: str) -> None:
    if TRANSITIONS.get((job.phase, phase)) != by:
        raise IllegalTransition(f"job {job.id} cannot go from {job.phase.name} to {phase.name} by {by}")


def _enter(job: Job, phase: JobPhase, state: JobState, by: str) -> None:
    """Set the job's state and flags to those of the phase. `by` names the function that makes the transition."""
    _check_transition(job, phase, by=by)
    job.state = state
    job.completing = phase is COMPLETING or phase is REQUEUING
    if phase is not SUSPENDED:  # a suspended job keeps these two, which say in what phase it resumes
        job.configuring = phase is CONFIGURING
        job.awaiting_prolog = phase is CONFIGURING or phase is PROLOG


# Starting


def start(
    cluster: ClusterState, job: Job, partition: str, placement: Placement, shortened_limit: int | None = None
) -> None:
    """Give a pending job its resources. Backfill passes a `shortened_limit` where --time-min lets the job fit."""
    _enter(job, CONFIGURING if _must_power_up(cluster, placement) else PROLOG, JobState.RUNNING, by="start")
    cluster.queue.remove(job.id)
    job.state_flag = None
    job.reason = NO_REASON
    job.start_time = cluster.now
    job.partition = partition
    job.placement = placement
    job.chosen_batch_host = choose_batch_host(cluster, job.spec, placement)
    partition_conf = cluster.node_table.partitions[partition]
    job.exclusive = exclusive_mode(job.spec.request, partition_conf)
    job.oversubscribe = oversubscribe_mode(job.spec.request, partition_conf)
    job.time_limit = shortened_limit or partitions.time_limit(job.spec, partition_conf)
    if job.spec.deadline:
        until_deadline = time_until_deadline(job.spec, cluster.now)
        job.time_limit = min(job.time_limit or 2**31, until_deadline)
    cluster.allocations[job.id] = JobAllocation()
    allocate_nodes(cluster, job)
    notifications.mail_begin(cluster, job)
    if job.array_id:
        arrays.on_task_started(cluster, job)
    nodes = placement[0].node if len(placement) == 1 else hostlist.compress(job.nodes)
    cluster.job_changed(job, f"started on {nodes}")


def _must_power_up(cluster: ClusterState, placement: Placement) -> bool:
    if not (cluster.settings.resume_program or cluster.settings.suspend_program):
        return False
    nodes = cluster.node_table.nodes
    return any(nodes[allocated.node].power is not PowerState.ON for allocated in placement)


def allocate_nodes(cluster: ClusterState, job: Job) -> None:
    """Take the job's resources from its nodes. A suspended job gives up its CPUs, and keeps the rest."""
    partition = cluster.node_table.partitions.get(job.partition)
    excludes_other_users = job.spec.request.exclusive == "USER" or bool(partition and partition.exclusive == "USER")
    allocation = cluster.allocations[job.id]
    allocation.nodes = 0
    for allocated in job.held_placement:
        if node := cluster.node_table.nodes.get(allocated.node):
            allocation.nodes |= node.bit
            held = replace(allocated.resources, cpus=NO_BITS) if job.suspend_time else allocated.resources
            cluster.node_table.allocate(node, job.id, held, job.owner.uid, excludes_other_users)
    if is_exclusive_topo(partition, job.spec.request):
        cluster.node_table.block_leaves(job.id, job.partition, allocation.nodes)


def on_nodes_powered_up(cluster: ClusterState, job: Job) -> None:
    _enter(job, PROLOG, JobState.RUNNING, by="on_nodes_powered_up")
    job.start_time = cluster.now  # the wait for its nodes does not count against its time limit
    job.suspended_for = 0
    cluster.job_changed(job, "its nodes are up")


def on_prologs_ended(cluster: ClusterState, job: Job) -> None:
    if job.state is JobState.SUSPENDED:
        _enter(job, SUSPENDED, JobState.SUSPENDED, by="on_prologs_ended")
        job.awaiting_prolog = False
    else:
        _enter(job, RUNNING, JobState.RUNNING, by="on_prologs_ended")
    job.reason = NO_REASON
    job.failure = ""
    allocation = cluster.allocations[job.id]
    allocation.retry_pending_steps = bool(allocation.pending_steps or allocation.async_queues)
    cluster.job_changed(job)


# Suspending


def suspend(cluster: ClusterState, job: Job) -> None:
    _enter(job, SUSPENDED, JobState.SUSPENDED, by="suspend")
    job.state_flag = None  # a job that was stopped runs again when it is resumed
    job.suspend_time = cluster.now
    _apply_suspend_or_resume(cluster, job, "suspended")


def resume(cluster: ClusterState, job: Job) -> None:
    """The job returns to the phase in which it was suspended."""
    if job.configuring:
        phase = CONFIGURING
    elif job.awaiting_prolog:
        phase = PROLOG
    else:
        phase = RUNNING
    _enter(job, phase, JobState.RUNNING, by="resume")
    job.suspended_by = 0
    job.suspended_for += cluster.now - job.suspend_time
    job.suspend_time = 0
    _apply_suspend_or_resume(cluster, job, "resumed")


def _apply_suspend_or_resume(cluster: ClusterState, job: Job, log_line: str) -> None:
    allocate_nodes(cluster, job)
    step_transitions.send_desired_states(cluster, job)
    cluster.allocations[job.id].retry_pending_steps = True
    cluster.job_changed(job, log_line)


# Ending


def end(cluster: ClusterState, job: Job, state: JobState, reason: str = NO_REASON, exit: Exit | None = None) -> None:
    """End the job in a final `state`, unless it has ended already. A job that is being requeued can be cancelled.

    A job that exits during the grace time of its preemption counts as preempted instead, and so may be requeued. One
    that has a retry left for such an end is requeued too.
    """
    if not _can_end(job, state):
        return
    exit = exit or job.exit
    for component in _ending_together(cluster, job, state, reason):
        if _can_end(component, state):
            component.exit = exit
            component.cancelled_by = job.cancelled_by
            _end_component(cluster, component, state, reason)


def _can_end(job: Job, state: JobState) -> bool:
    cancels_requeue = job.completing and job.state is JobState.REQUEUED and state is JobState.CANCELLED
    return cancels_requeue or not (job.finished or job.completing)


def _ending_together(cluster: ClusterState, job: Job, state: JobState, reason: str) -> list[Job]:
    """A later component that runs is cancelled, or reaches its time limit, alone. Any other end is that of them all."""
    is_own_end = state in (JobState.CANCELLED, JobState.TIMEOUT) and reason != EndReason.LAUNCH_FAILURE
    if job.follows_leader and job.active and is_own_end:
        return [job]
    return cluster.components_of(job)


def _end_component(cluster: ClusterState, job: Job, state: JobState, reason: str) -> None:
    job.retry_cause = None
    if job.preempt_mode and job.active and state in (JobState.COMPLETED, JobState.FAILED):
        preempt(cluster, job)  # it has exited during its grace time, perhaps because of the warning
    elif job.spec.retry and job.active and (cause := retry.cause_to_retry(job, state, cluster.now)):
        job.retry_cause = cause
        _end_run(cluster, job, REQUEUING, JobState.REQUEUED, reason)
    elif job.holds_nodes:
        _end_run(cluster, job, COMPLETING, state, reason)
    else:
        _end_run(cluster, job, FINISHED, state, reason)
        _on_finished(cluster, job)


def _end_run(cluster: ClusterState, job: Job, phase: JobPhase, state: JobState, reason: str) -> None:
    was_suspended = job.state is JobState.SUSPENDED
    was_configuring = job.configuring
    _enter(job, phase, state, by="requeue" if phase is REQUEUING else "end")
    cluster.queue.remove(job.id)
    if was_suspended:
        job.suspended_for += cluster.now - job.suspend_time
    if was_configuring:
        job.epilog_started = True  # no prolog has run, so no epilog must
    job.state_flag = None
    job.reason = reason
    job.end_time = cluster.now
    cluster.statistics.count_end(cluster.now, job)
    cluster.job_changed(job, f"{state}" if reason == NO_REASON else f"{state} ({reason})")


def end_with_exit(cluster: ClusterState, job: Job, exit: Exit) -> None:
    """The command of the job's srun or salloc has ended."""
    if exit == OUT_OF_MEMORY:
        end_out_of_memory(cluster, job)
    elif exit.signal:
        end(cluster, job, JobState.FAILED, EndReason.RAISED_SIGNAL, exit)
    elif exit.code:
        end(cluster, job, JobState.FAILED, EndReason.NON_ZERO_EXIT_CODE, exit)
    else:
        end(cluster, job, JobState.COMPLETED, NO_REASON, exit)


def end_at_time_limit(cluster: ClusterState, job: Job) -> None:
    end(cluster, job, JobState.TIMEOUT, EndReason.TIME_LIMIT)


def end_out_of_memory(cluster: ClusterState, job: Job) -> None:
    end(cluster, job, JobState.OUT_OF_MEMORY, EndReason.OUT_OF_MEMORY, OUT_OF_MEMORY)


def cancel(cluster: ClusterState, job: Job, by_uid: int, reason: str = NO_REASON) -> None:
    if job.state in (JobState.PENDING, JobState.RUNNING, JobState.SUSPENDED, JobState.REQUEUED):
        job.cancelled_by = by_uid
        end(cluster, job, JobState.CANCELLED, reason)


def cancel_pending_component(cluster: ClusterState, job: Job, by_uid: int) -> None:
    """Cancel one later component of a heterogeneous job. The others stay pending, and can never start."""
    job.cancelled_by = by_uid
    _end_component(cluster, job, JobState.CANCELLED, NO_REASON)


def preempt(cluster: ClusterState, job: Job) -> None:
    """Carry out the preemption of a job whose grace time is over."""
    if job.preempt_mode == "requeue":
        requeue(cluster, job, RequeueCause.PREEMPTION, job.held)
    else:
        end(cluster, job, JobState.PREEMPTED)


def on_cleanup_done(cluster: ClusterState, job: Job) -> None:
    """The last step and epilog of a completing job have ended, so it gives back its nodes."""
    is_requeued = job.state is JobState.REQUEUED
    if is_requeued:
        _check_transition(job, PENDING, by="on_cleanup_done")
    else:
        _enter(job, FINISHED, job.state, by="on_cleanup_done")
    del cluster.allocations[job.id]
    for name in job.nodes:
        if node := cluster.node_table.nodes.get(name):
            node.last_busy = cluster.now
            cluster.node_table.release(node, job.id)
    if is_requeued:
        _queue_next_run(cluster, job)
    else:
        cluster.job_changed(job)
        _on_finished(cluster, job)


def _on_finished(cluster: ClusterState, job: Job) -> None:
    if job.array_id:
        arrays.on_task_finished(cluster, job)
    notifications.mail_end(cluster, job)
    notifications.notify_of_end(cluster, job)


# Requeueing


def requeue(cluster: ClusterState, job: Job, cause: RequeueCause, hold: str) -> None:
    """End the job's run, and have it queued again once it has given back its nodes. `hold` is the next run's."""
    _check_transition(job, PENDING if job.finished else REQUEUING, by="requeue")
    for component in cluster.components_of(job):
        if component.state is not JobState.PENDING:  # or else it is back in the queue already
            _requeue_component(cluster, component, cause, hold)


def _requeue_component(cluster: ClusterState, job: Job, cause: RequeueCause, hold: str) -> None:
    reason = _REQUEUE_REASONS[cause]
    is_expedited = cause in _EXPEDITED_CAUSES and wants_expedited_requeue(cluster, job) and not hold
    job.held = hold
    if not is_expedited and job.not_before <= cluster.now:
        job.not_before = _end_of_requeue_delay(cluster, cause)
    notifications.mail(cluster, job, "REQUEUE", MailEvent.REQUEUED)
    if job.finished:
        if job.array_id and job.failed:
            arrays.on_failed_task_requeued(cluster, job)
        job.reason = reason
        _queue_next_run(cluster, job)
    elif job.completing:
        _enter(job, REQUEUING, JobState.REQUEUED, by="requeue")
        job.reason = reason
        cluster.job_changed(job, "REQUEUED")
    else:
        _end_run(cluster, job, REQUEUING, JobState.REQUEUED, reason)
    cluster.jobs[job.id].state_flag = StateFlag.EXPEDITING if is_expedited else _REQUEUE_FLAGS.get(cause)


def _end_of_requeue_delay(cluster: ClusterState, cause: RequeueCause) -> float:
    """As in Slurm, the delay ends only at the next whole second. 0 says that there is none."""
    parameters = cluster.settings.scheduler_parameters
    is_configured = any(item.startswith("requeue_delay=") for item in parameters)
    if not is_configured and cause is not RequeueCause.REQUESTED:
        return 0
    return int(cluster.now) + integer_parameter(parameters, "requeue_delay", DEFAULT_REQUEUE_DELAY) + 1


def wants_expedited_requeue(cluster: ClusterState, job: Job) -> bool:
    is_enabled = "enable_expedited_requeue" in cluster.settings.controller_parameters
    return is_enabled and job.spec.expedite and bool(job.spec.requeue)


def on_epilog_failed(cluster: ClusterState, job: Job) -> None:
    """If the job's script has failed under --requeue=expedite, a node is now to blame, so the job is not held."""
    for component in cluster.components_of(job):
        if component.state_flag is StateFlag.REQUEUE_HOLD and component.held == USER_HOLD:
            component.state_flag = StateFlag.EXPEDITING
            component.held = NOT_HELD
            cluster.job_changed(component, "its requeue is expedited")


def fail_or_requeue(cluster: ClusterState, job: Job, cause: RequeueCause) -> None:
    """After a fault that is not the job's own. A job that has used up MaxBatchRequeue is held as well.

    Requeues of every cause count towards that limit, though retries do not. Only a fault holds a job for it.
    """
    if job.active and job.spec.requeue:
        has_requeues_left = job.requeues < cluster.settings.max_batch_requeue
        requeue(cluster, job, cause, job.held if has_requeues_left else ADMIN_HOLD)
    else:
        end(cluster, job, _STATE_WITHOUT_REQUEUE[cause], _REQUEUE_REASONS[cause], Exit(1))


def _queue_next_run(cluster: ClusterState, ended: Job) -> None:
    job = _next_run(cluster, ended)
    if not (ended.exit.signal and ended.state is JobState.REQUEUED):  # that would be the requeue's own doing
        job.previous_exit = ended.exit
    if ended.retry_cause:
        job.spec = retry.spec_for_retry(cluster, ended)
        job.retries += 1
        job.not_before = cluster.now + retry.backoff_seconds(job.retries)
    elif ended.elapsed(cluster.now) < QUICK_FAILURE_SECONDS and not ended.preempt_mode:
        job.quick_failures = ended.quick_failures + 1
    backoff = _backoff_seconds(job.quick_failures)
    if backoff and job.state_flag is not StateFlag.EXPEDITING:
        job.not_before = cluster.now + backoff
    if ended.not_before > cluster.now:  # its requeue delay, or a StartTime that was set meanwhile
        job.not_before = max(job.not_before, ended.not_before)
    log_line = f"is back in the queue, for retry {job.retries}" if ended.retry_cause else "is back in the queue"
    _replace_run(cluster, ended, job, log_line)


def rerun(cluster: ClusterState, ended: Job, spec: JobSpec, owner: Identity, payload: tuple[bytes, ...]) -> None:
    """Queue a finished job as if it had just been submitted with this spec. A hold stays if its owner can't lift it."""
    _check_transition(ended, PENDING, by="requeue")
    if ended.array_id and ended.failed:
        arrays.on_failed_task_requeued(cluster, ended)
    job = _next_run(cluster, ended)
    job.spec = spec
    job.owner = owner  # who may be in other groups by now
    job.payload = payload
    job.rerun = Rerun(job.run, next_job_id=cluster.last_job_id + 1)
    job.retries = 0
    job.failure = ""
    job.reason = NO_REASON
    job.not_before = spec.begin
    job.unmet_dependencies = dependency_rules.initially_unmet(cluster, spec.dependencies)
    job.met_aftercorr = ()
    if job.held != ADMIN_HOLD or cluster.auth.is_operator(owner):
        job.held = USER_HOLD if spec.hold else NOT_HELD
    _replace_run(cluster, ended, job, f"rerun by {owner.name}")


def _next_run(cluster: ClusterState, ended: Job) -> Job:
    kept = {name: getattr(ended, name) for name in _FIELDS_KEPT_ON_REQUEUE}
    return Job(ended.id, ended.spec, ended.owner, cluster.now, run=ended.run + 1, **kept)


def _replace_run(cluster: ClusterState, ended: Job, job: Job, log_line: str) -> None:
    """The run that has ended stays in the history, and the new pending record takes its id."""
    ended.completing = False
    ended.state_flag = None
    ended.spec = ended.spec_as_run or ended.spec
    ended.spec_as_run = None
    cluster.mark_dirty(ended)
    cluster.add_job(job)
    cluster.job_changed(job, log_line)


def _backoff_seconds(quick_failures: int) -> int:
    doublings = quick_failures - REQUEUES_WITHOUT_BACKOFF
    if doublings <= 0:
        return 0
    return min(MAX_BACKOFF_SECONDS, 1 << min(doublings, 10))
