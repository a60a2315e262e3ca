"""Job arrays: splitting tasks off, finding the jobs that a user names, summing up the tasks, and the task limit.

As in Slurm, an array begins as one record, and a task gets a record of its own only when it starts or must be treated
apart. A record that stands for several pending tasks is a meta record. The first one has the array's id, and is called
its head. More come from cancelling a range of tasks, and from aftercorr dependencies (aftercorr.py).

Invariants:
- Each task that has not been purged is in exactly one record.
- The head is purged last, because it holds the summary and the payload of all the tasks.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from copy import copy
from operator import itemgetter

from batchyard.conf.values import ranges
from batchyard.conf.values.ranges import Ranges
from batchyard.sched.model.job import SUCCESS, Exit, Job, JobRef
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import BAD_ARRAY, Refused
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.pending_queue import Blocked
from batchyard.sched.state.timeline import BackfillReservation

_last_task_of_run = itemgetter(1)


# Splitting


def split_task(cluster: ClusterState, meta: Job, task: int) -> Job:
    """Give a pending task a record of its own. As in Slurm, the last task keeps the meta record's id."""
    remaining = ranges.without(meta.pending_tasks, task)
    job = _copy_with_new_id(cluster, meta) if remaining else meta
    meta.pending_tasks = remaining
    job.pending_tasks = ()
    job.task_id = task
    _register_split(cluster, meta, job)
    return job


def split_tasks(cluster: ClusterState, meta: Job, tasks: Ranges) -> Job:
    """Move some pending tasks to one new meta record, so that they can be dealt with at once."""
    moved, remaining = divide(meta.pending_tasks, tasks)
    if not remaining:
        return meta
    job = _copy_with_new_id(cluster, meta)
    job.pending_tasks = moved
    meta.pending_tasks = remaining
    _register_split(cluster, meta, job)
    return job


def _copy_with_new_id(cluster: ClusterState, meta: Job) -> Job:
    job = copy(meta)
    job.id = cluster.new_job_id()
    job.token = b""
    job.array_start_time = 0
    job.array_lowest_code = None
    return job


def _register_split(cluster: ClusterState, meta: Job, job: Job) -> None:
    cluster.add_job(job)
    for subsystem in cluster.subsystems:
        subsystem.on_array_split(meta, job)
    cluster.mark_dirty(meta)
    cluster.mark_dirty(job)
    cluster.changed.to_advance[job.id] = True  # as `job_changed` does, but `add_job` has indexed it already


def require_queue_space(cluster: ClusterState, new_records: int) -> None:
    """Enforce MaxJobCount. Finished jobs do not count, so a fast cluster is never refused for what it has done."""
    limit = cluster.settings.max_job_count
    if cluster.unfinished_count + new_records > limit:
        raise Refused("Resource temporarily unavailable", f"the queue is full: MaxJobCount={limit}")


# Finding


def find(cluster: ClusterState, ref: JobRef) -> list[Job]:
    """The records of the named tasks, or of all. Where tasks are named, meta records come last, and may hold others."""
    if ref.id not in cluster.arrays or not ranges.is_well_formed(ref.tasks):
        return []
    if ranges.count_spans(ref.tasks) > ranges.MAX_SPANS:
        raise Refused(BAD_ARRAY, f"this request may name at most {ranges.MAX_SPANS} separate tasks or ranges")
    array = cluster.arrays[ref.id]
    if not ref.tasks:
        return [cluster.jobs[job_id] for job_id in sorted(array.records)]

    # Go through the named tasks or the tasks that have records, whichever are fewer.
    if ranges.count(ref.tasks) <= len(array.record_of_task):
        tasks = ranges.members(ref.tasks)
    else:
        tasks = _named_among(sorted(array.record_of_task), ref.tasks)
    found = [cluster.jobs[array.record_of_task[task]] for task in tasks if task in array.record_of_task]
    for job_id in sorted(array.meta_records):
        meta = cluster.jobs[job_id]
        if _overlap(meta.pending_tasks, ref.tasks):
            found.append(meta)
    return found


def record_of_task(cluster: ClusterState, array_id: int, task: int) -> Job | None:
    """The task's own record, or the meta record that has it."""
    array = cluster.arrays.get(array_id)
    if not array:
        return None
    if task in array.record_of_task:
        return cluster.jobs[array.record_of_task[task]]
    for job_id in array.meta_records:
        meta = cluster.jobs[job_id]
        if ranges.contains(meta.pending_tasks, task):
            return meta
    return None


def _named_among(sorted_tasks: list[int], named: Ranges) -> Iterator[int]:
    for first, last, step in named:
        within = sorted_tasks[bisect_left(sorted_tasks, first) : bisect_right(sorted_tasks, last)]
        yield from (task for task in within if (task - first) % step == 0)


def _overlap(pending: Ranges, named: Ranges) -> bool:
    """Whether any of the named tasks is pending."""
    for run in named:
        first, _, step = run
        candidates = pending
        if step == 1:  # consecutive tasks that miss the first pending run that they reach end before the next
            reached = bisect_left(pending, first, key=_last_task_of_run)
            candidates = pending[reached : reached + 1]
        common, _ = divide(candidates, (run,))
        if common:
            return True
    return False


def divide(pending: Ranges, named: Ranges) -> tuple[Ranges, Ranges]:
    """The pending tasks that are named, and those that are not."""
    try:
        return ranges.split_by(pending, named)
    except ValueError as error:
        raise Refused(BAD_ARRAY, str(error)) from None


# The summary on the head. An array has failed for as long as the latest run of any of its tasks has.


def on_task_started(cluster: ClusterState, job: Job) -> None:
    cluster.arrays[job.array_id].has_started = True
    _update_start_time(cluster, job)


def on_task_finished(cluster: ClusterState, job: Job) -> None:
    if not job.start_time:
        _update_start_time(cluster, job)
    head = cluster.jobs[job.array_id]
    if head.array_lowest_code is None or job.exit.code < head.array_lowest_code:
        head.array_lowest_code = job.exit.code
        cluster.mark_dirty(head)
    if job.failed:
        _count_failure(cluster, job, +1)


def on_failed_task_requeued(cluster: ClusterState, job: Job) -> None:
    _count_failure(cluster, job, -1)


def must_outlive_tasks(cluster: ClusterState, job: Job) -> bool:
    """Whether the job is the head of an array that still has other records."""
    return job.id == job.array_id and len(cluster.arrays[job.id].records) > 1


def on_record_purged(cluster: ClusterState, job: Job) -> None:
    array = cluster.arrays[job.array_id]
    array.records.remove(job.id)
    array.meta_records.discard(job.id)
    if job.task_id is not None:
        del array.record_of_task[job.task_id]
    if not array.records:
        del cluster.arrays[job.array_id]
        return
    if job.failed:  # only a rerun can undo this failure now
        head = cluster.jobs[job.array_id]
        head.array_purged_exit = max(head.array_purged_exit or job.exit, job.exit, key=_severity)
        _count_failure(cluster, job, -1)
    cluster.recheck(job.array_id)  # the head may have waited only for this record


def on_records_restored(cluster: ClusterState, head: Job, has_purged_failures: bool) -> None:
    """Purged records are back in memory, where their failures are counted again."""
    head.array_purged_exit = (head.array_purged_exit or head.array_exit) if has_purged_failures else None
    _sum_up(cluster, head)


def _update_start_time(cluster: ClusterState, job: Job) -> None:
    head = cluster.jobs[job.array_id]
    head.array_start_time = cluster.now
    cluster.mark_dirty(head)


def _count_failure(cluster: ClusterState, job: Job, change: int) -> None:
    """Add a failed record to those in memory or take it away, and sum the array up again."""
    failures = cluster.arrays[job.array_id].failures
    failures[job.exit] += change
    if not failures[job.exit]:
        del failures[job.exit]
    _sum_up(cluster, cluster.jobs[job.array_id])


def _sum_up(cluster: ClusterState, head: Job) -> None:
    exits = list(cluster.arrays[head.id].failures)
    if head.array_purged_exit is not None:
        exits.append(head.array_purged_exit)
    head.array_exit = max(exits, key=_severity, default=SUCCESS)
    head.array_failed = bool(exits)
    cluster.mark_dirty(head)


def _severity(exit: Exit) -> tuple[int, Exit]:
    return exit.status, exit


# The throttle: the limit on the tasks that run at once, as in --array=1-100%4.
#
# A throttled array's pending records stay in the queue, in job classes of their own. Those classes are blocked while
# the array is at its limit, so the start or end of a task costs the same however many records wait.


def check_throttle(cluster: ClusterState, job: Job, planned: Sequence[BackfillReservation] = ()) -> Blocked | None:
    """Whether the job's array is at its limit. A task that waits for the jobs that it preempted counts as running."""
    if not (job.array_id and job.spec.array_throttle):
        return None
    array = cluster.arrays[job.array_id]
    running = len(array.running)
    for reservation in planned:
        if reservation.nominated and reservation.job != job.id and reservation.job in array.pending:
            running += 1
    return _blocked_by_throttle(job.array_id) if running >= job.spec.array_throttle else None


def on_throttled_task_queued(cluster: ClusterState, job: Job) -> None:
    blocked = check_throttle(cluster, job)
    for job_class in cluster.queue.classes_of[job.id]:
        cluster.arrays[job.array_id].throttled_classes[job_class.key] = job.spec.array_throttle
        if blocked and not job_class.blocked:
            cluster.queue.block(job_class, blocked)


def apply_throttle(cluster: ClusterState, array_id: int) -> None:
    """Block or unblock the array's job classes, since the number of its tasks that hold nodes may have changed."""
    array = cluster.arrays[array_id]
    queue = cluster.queue
    blocked = _blocked_by_throttle(array_id)
    array.throttled_classes = {key: limit for key, limit in array.throttled_classes.items() if key in queue.job_classes}
    is_full = {queue.job_classes[key]: len(array.running) >= limit for key, limit in array.throttled_classes.items()}
    if any(job_class.blocked == blocked and not full for job_class, full in is_full.items()):
        queue.unblock([blocked.wake_on])
    for job_class, full in is_full.items():
        if full and not job_class.blocked:
            queue.block(job_class, blocked)
        first_job_id = job_class.first_key.job_id
        cluster.jobs[first_job_id].reason = queue.reason(first_job_id)


def _blocked_by_throttle(array_id: int) -> Blocked:
    reason = PendingReason.ARRAY_TASK_LIMIT
    return Blocked(reason, wake_on=(reason, array_id))
