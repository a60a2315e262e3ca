"""The changes of a job's state. Each only marks the record; `advance` does what follows."""

from msgspec.structs import replace

from batchyard.conf.values import hostlist
from batchyard.sched.lifecycle import mail
from batchyard.sched.model.bitmaps import NO_BITS
from batchyard.sched.model.job import SUCCESS, Exit, Job, JobState
from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import OUT_OF_MEMORY
from batchyard.sched.policy.admission import time_limit
from batchyard.sched.state.allocation import Allocation
from batchyard.sched.state.cluster import ClusterState

QUICK_RUN = 10  # seconds; a job that keeps being requeued sooner than this is failing in a loop
REQUEUES_WITHOUT_BACKOFF = 3
LONGEST_PAUSE = 120
_KEPT_ON_REQUEUE = (
    *("token", "payload", "held", "failure"),
    *("unmet_dependencies", "met_aftercorr"),  # of a job that was cancelled before it could start
    *("array_id", "task_id", "pending_tasks"),
    *("array_exit", "array_failed", "array_purged_exit", "array_start_time"),
)


def start(cluster: ClusterState, job: Job, partition: str, placement: Placement, shortened: int | None = None) -> None:
    cluster.queue.remove(job.id)
    job.state, job.reason, job.awaiting_prolog, job.start_time = JobState.RUNNING, "None", True, cluster.now
    job.partition, job.placement = partition, placement
    job.time_limit = shortened or time_limit(job.spec, cluster.node_table.partitions[partition])
    if job.spec.deadline:
        job.time_limit = max(1, min(job.time_limit or 2**31, int(job.spec.deadline - cluster.now)))
    cluster.allocations[job.id] = Allocation()
    allocate_nodes(cluster, job)
    mail.began(cluster, job)
    if job.array_id:
        cluster.arrays[job.array_id].began = True
        _note_array_start(cluster, job)
    cluster.job_changed(job, f"started on {placement[0].node if len(placement) == 1 else hostlist.compress(job.nodes)}")


def allocate_nodes(cluster: ClusterState, job: Job) -> None:
    """Takes the job's resources from its nodes. A suspended job gives up its CPUs, and keeps the rest."""
    partition = cluster.node_table.partitions.get(job.partition)
    guards = "USER" in (job.spec.request.exclusive, partition and partition.exclusive)
    allocation = cluster.allocations[job.id]
    allocation.nodes = 0
    for share in job.placement:
        if node := cluster.node_table.nodes.get(share.node):
            allocation.nodes |= node.bit
            held = replace(share.resources, cpus=NO_BITS) if job.suspend_time else share.resources
            cluster.node_table.allocate(node, job.id, held, job.owner.uid, guards)


def end(cluster: ClusterState, job: Job, state: JobState, reason: str = "None", exit: Exit | None = None) -> None:
    """The first cause of an end stands, except that a job can still be cancelled on its way back to the queue."""
    if job.finished or (job.completing and (job.state, state) != (JobState.REQUEUED, JobState.CANCELLED)):
        return
    if job.preempt_mode and job.active and state in (JobState.COMPLETED, JobState.FAILED):  # its notice may be why
        job.exit = exit or job.exit
        preempt(cluster, job)
        return
    cluster.queue.remove(job.id)
    if job.state is JobState.SUSPENDED:
        job.suspended_for += cluster.now - job.suspend_time
    job.epilog_started |= job.configuring  # no prolog has run, so no epilog must
    job.completing, job.awaiting_prolog, job.configuring = job.holds_nodes, False, False
    job.state, job.reason, job.end_time, job.exit = state, reason, cluster.now, exit or job.exit
    cluster.statistics.ended(job)
    cluster.job_changed(job, f"{state}" + f" ({reason})" * (reason != "None"))
    if job.finished:
        conclude(cluster, job)


def end_with(cluster: ClusterState, job: Job, exit: Exit) -> None:
    """An allocation's command has ended."""
    if exit == OUT_OF_MEMORY:
        end(cluster, job, JobState.OUT_OF_MEMORY, "OutOfMemory", exit)
    else:
        end(
            cluster, job, *((JobState.FAILED, "NonZeroExitCode") if exit.status else (JobState.COMPLETED, "None")), exit
        )


def cancel(cluster: ClusterState, job: Job, by: int, reason: str = "None") -> None:
    if job.state in (JobState.PENDING, JobState.RUNNING, JobState.SUSPENDED, JobState.REQUEUED):
        job.cancelled_by = by
        end(cluster, job, JobState.CANCELLED, reason)


def conclude(cluster: ClusterState, job: Job) -> None:
    """Happens once for each run, when the job has finished and holds nothing."""
    if job.array_id and not job.start_time:
        _note_array_start(cluster, job)
    if job.array_id and job.failed:
        _count_failure(cluster, job, 1)
    mail.finished(cluster, job)


def retire_failure(cluster: ClusterState, job: Job) -> None:
    """A failed task leaves memory, so its failure can no longer be undone by a requeue."""
    head = cluster.jobs[job.array_id]
    head.array_purged_exit = max(head.array_purged_exit or job.exit, job.exit, key=_severity)
    _count_failure(cluster, job, -1)


def _count_failure(cluster: ClusterState, job: Job, change: int) -> None:
    """An array has failed as long as the latest run of any task has."""
    head, failures = cluster.jobs[job.array_id], cluster.arrays[job.array_id].failures
    failures[job.exit] += change
    if not failures[job.exit]:
        del failures[job.exit]
    exits = [*failures] if head.array_purged_exit is None else [*failures, head.array_purged_exit]
    head.array_exit, head.array_failed = max(exits, key=_severity, default=SUCCESS), bool(exits)
    cluster.mark_dirty(head)


def _severity(exit: Exit) -> tuple[int, Exit]:
    return exit.status, exit


def _note_array_start(cluster: ClusterState, job: Job) -> None:
    head = cluster.jobs[job.array_id]
    head.array_start_time = cluster.now
    cluster.mark_dirty(head)


def requeue(cluster: ClusterState, job: Job, reason: str = "None", hold: str = "") -> None:
    job.held = hold
    mail.send(cluster, job, "REQUEUE", "Requeued")
    if job.finished:
        if job.array_id and job.failed:
            _count_failure(cluster, job, -1)
        job.reason = reason
        next_run(cluster, job)
    elif job.completing:
        job.state, job.reason = JobState.REQUEUED, reason
        cluster.job_changed(job, "REQUEUED")
    else:
        end(cluster, job, JobState.REQUEUED, reason)


def preempt(cluster: ClusterState, job: Job) -> None:
    if job.preempt_mode == "requeue":
        requeue(cluster, job, "Preempted", job.held)
    else:
        end(cluster, job, JobState.PREEMPTED)


def fail_or_requeue(cluster: ClusterState, job: Job, state: JobState, reason: str) -> None:
    """For a fault that is not the job's own."""
    if job.active and job.spec.requeue:
        exhausted = job.run >= cluster.settings.max_batch_requeue
        requeue(cluster, job, reason, hold="admin" if exhausted else job.held)
    else:
        end(cluster, job, state, reason, Exit(1))


def next_run(cluster: ClusterState, job: Job) -> None:
    """The ended run stays in the history, and a fresh record takes its id."""
    quick = job.quick_failures + 1 if job.elapsed(cluster.now) < QUICK_RUN and not job.preempt_mode else 0
    pause = (
        min(LONGEST_PAUSE, 2 ** min(quick - REQUEUES_WITHOUT_BACKOFF, 10)) if quick > REQUEUES_WITHOUT_BACKOFF else 0
    )
    fresh = Job(job.id, job.spec, job.owner, cluster.now, **{name: getattr(job, name) for name in _KEPT_ON_REQUEUE})
    fresh.run, fresh.quick_failures, fresh.not_before = job.run + 1, quick, cluster.now + pause if pause else 0
    if job.failed_node and job.not_before > cluster.now:
        fresh.not_before = max(fresh.not_before, job.not_before)
    fresh.reason = job.reason
    cluster.mark_dirty(job)
    cluster.add_job(fresh)
    cluster.job_changed(fresh, "is back in the queue")
