"""The aftercorr dependency of an array: each task waits for the parent's task of the same id to succeed.

A task for which the parent has no counterpart waits for the whole parent, as with afterok.

Method. An AftercorrParent has one byte for each of its tasks, so the statuses of a run of tasks are one slice. The
dependent's pending tasks stay in one meta record for as long as they all have the same status. When one task of the
parent ends, the task that waited for it is split off. When a whole range changes, the meta record is divided by status.
The dependent records are indexed by the span of their tasks, so an end costs nothing for those that wait for others.

Invariants:
- A meta record's status changes only when it is divided, so one task's counterpart can never release the other tasks.
- MET is final, and is stored in `Job.met_aftercorr`.
"""

from bisect import bisect_left
from itertools import islice
from operator import itemgetter

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import Dependency
from batchyard.conf.values.ranges import Ranges
from batchyard.sched.lifecycle import arrays, dependency_rules
from batchyard.sched.model.job import Job
from batchyard.sched.model.job_progress import FIRST_PAGE, JobProgress, LookUpPurgedJob, PurgedJobInfo, progress_of
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.dependencies import FAILED, MET, UNMET, AftercorrParent, DependencyStatus, TaskSpan
from batchyard.sched.state.slicing import Work

_AFTERCORR = Dependency("aftercorr")
_SPANS_PER_STEP = 1000
_last_task_of_run = itemgetter(1)


# The dependent records


def review(cluster: ClusterState, job: Job, parent_ids: tuple[int, ...]) -> None:
    """Index a pending record if it is new, and store in it the parents that it no longer waits for."""
    index = cluster.dependencies
    if job.id not in index.aftercorr_parents_of_job:
        _add_dependent(cluster, job, [parent_id for parent_id in parent_ids if parent_id not in job.met_aftercorr])
    for parent_id in index.aftercorr_parents_of_job[job.id]:
        if parent_id not in job.met_aftercorr and index.aftercorr_status(job, parent_id) is MET:
            job.met_aftercorr += (parent_id,)
            cluster.mark_dirty(job)


def on_array_split(cluster: ClusterState, meta: Job, job: Job) -> None:
    """A new meta record has the statuses of the one that it came from, until it is divided in its own right."""
    index = cluster.dependencies
    if job is meta or meta.id not in index.aftercorr_parents_of_job:
        return
    parent_ids = index.aftercorr_parents_of_job[meta.id]
    _add_dependent(cluster, job, list(parent_ids))
    for parent_id in parent_ids:
        statuses = index.aftercorr_parents[parent_id].meta_statuses
        if job.pending_tasks and meta.id in statuses:
            statuses[job.id] = statuses[meta.id]


def _add_dependent(cluster: ClusterState, job: Job, parent_ids: list[int]) -> None:
    index = cluster.dependencies
    work = cluster.changed.dependency_work
    index.aftercorr_parents_of_job[job.id] = parent_ids
    for parent_id in parent_ids:
        parent = index.aftercorr_parents.get(parent_id)
        if not parent:
            parent = AftercorrParent()
            index.aftercorr_parents[parent_id] = parent
            work.put((parent, "look up"), _look_up_tasks(cluster, parent_id, parent))
        parent.add_dependent(job.id, job.tasks)
        if parent.is_known and job.pending_tasks:
            work.put((parent, "record", job.id), _divide_by_status(cluster, parent, job.id))


def remove_dependent(cluster: ClusterState, job_id: int) -> None:
    index = cluster.dependencies
    for parent_id in index.aftercorr_parents_of_job.pop(job_id, ()):
        parent = index.aftercorr_parents[parent_id]
        parent.remove_dependent(job_id)
        if not parent.dependents:
            del index.aftercorr_parents[parent_id]


# The parents' tasks


def on_job_advanced(cluster: ClusterState, job: Job) -> None:
    """A job that may be a parent, or a task of one, has changed."""
    work = cluster.changed.dependency_work
    for parent_id in {job.id, job.array_id}:
        parent = cluster.dependencies.aftercorr_parents.get(parent_id)
        if not parent:
            continue
        whole_status = _whole_status(cluster, parent_id)
        tasks_changed = False
        if parent_id == job.array_id:
            tasks_changed = parent.set_status(job.tasks, _status_after(cluster, progress_of(job)))
        if whole_status is not parent.whole_status or (tasks_changed and job.task_id is None):
            parent.whole_status = whole_status
            work.put(parent, _divide_all_dependents(cluster, parent))
        elif tasks_changed and job.task_id is not None:
            work.put((parent, "task", job.task_id), _update_counterparts(cluster, parent, job.task_id))


def _look_up_tasks(cluster: ClusterState, parent_id: int, parent: AftercorrParent) -> Work[None]:
    """Find the status that each task of a new parent gives.

    A task is taken to have succeeded, until its record or the store's list of failures says otherwise. The records that
    are split off or change meanwhile come through `on_job_advanced`.
    """
    parent.task_codes.clear()
    if head := cluster.jobs.get(parent_id):
        parent.whole_status = _whole_status(cluster, parent_id)
    if head and (array := cluster.arrays.get(parent_id)):
        parent.set_status(head.spec.array, MET)
        for job_id in list(array.records):
            yield
            if job := cluster.jobs.get(job_id):
                parent.set_status(job.tasks, _status_after(cluster, progress_of(job)))

    head = cluster.jobs.get(parent_id)  # it may have been purged meanwhile
    has_purged_failures = head and head.id == head.array_id and head.array_purged_exit is not None
    if not head or has_purged_failures:
        _ask_store(cluster, parent, LookUpPurgedJob(parent_id, failures_after=FIRST_PAGE))
    else:
        parent.is_known = True
        yield from _divide_all_dependents(cluster, parent)


def _ask_store(cluster: ClusterState, parent: AftercorrParent, lookup: LookUpPurgedJob) -> None:
    parent.lookup = lookup
    cluster.effects.append(lookup)


def on_purged_job_info(cluster: ClusterState, info: PurgedJobInfo) -> None:
    """The store has answered with one page of a parent's failed tasks."""
    parent_id = info.lookup.job
    parent = cluster.dependencies.aftercorr_parents.get(parent_id)
    if not parent or parent.lookup != info.lookup:
        return
    if parent_id not in cluster.jobs:
        parent.whole_status = _status_after(cluster, info.progress)
        if not parent.task_codes:
            parent.set_status(info.tasks, MET)
    for tasks in info.failures:
        parent.set_status(tasks, FAILED)
    if info.next_page:
        _ask_store(cluster, parent, LookUpPurgedJob(parent_id, failures_after=info.next_page))
    else:
        parent.is_known = True
        cluster.changed.dependency_work.put(parent, _divide_all_dependents(cluster, parent))


def _whole_status(cluster: ClusterState, parent_id: int) -> DependencyStatus:
    return _status_after(cluster, dependency_rules.progress_in_memory(cluster, parent_id, None))


def _status_after(cluster: ClusterState, progress: JobProgress | None) -> DependencyStatus:
    """The status of a task whose counterpart has made this progress."""
    return dependency_rules.evaluate(_AFTERCORR, progress, cluster.now)


# Dividing the dependent records


def _update_counterparts(cluster: ClusterState, parent: AftercorrParent, task: int) -> Work[None]:
    """One task of the parent has changed. Advance each task that waits for it, in a record of its own."""
    if not parent.is_known:
        return
    for job_id in parent.dependents_near(task):
        if job_id in parent.dependents:
            job = cluster.jobs[job_id]
            if job.task_id == task:
                cluster.recheck(job_id)
            elif ranges.contains(job.pending_tasks, task):
                meta_status = parent.meta_statuses.get(job_id)
                if meta_status is not MET and meta_status is not parent.task_status(task):
                    arrays.split_task(cluster, job, task)
        yield


def _divide_all_dependents(cluster: ClusterState, parent: AftercorrParent) -> Work[None]:
    if not parent.is_known:
        return
    for job_id in sorted(parent.dependents):
        yield from _divide_by_status(cluster, parent, job_id)


def _divide_by_status(cluster: ClusterState, parent: AftercorrParent, job_id: int) -> Work[None]:
    """Move the tasks whose status differs from their record's to other records, some spans in each step."""
    next_task = 0
    while job_id in parent.dependents:
        record = cluster.jobs[job_id]
        status = parent.meta_statuses.get(job_id, UNMET)
        spans = [] if status is MET else _next_spans(parent, record.pending_tasks, next_task)
        if not spans:  # all its tasks now have its status, or it is a single task
            if job_id not in parent.meta_statuses or not record.pending_tasks:
                parent.meta_statuses[job_id] = status
                cluster.recheck(job_id)
            break
        for other_status in (MET, UNMET, FAILED):
            if other_status is status:
                continue
            if tasks := tuple((span.first, span.last, 1) for span in spans if span.status is other_status):
                moved = arrays.split_tasks(cluster, record, tasks)
                parent.meta_statuses[moved.id] = other_status
                cluster.recheck(moved.id)
        next_task = spans[-1].last + 1
        yield
    yield


def _next_spans(parent: AftercorrParent, tasks: Ranges, next_task: int) -> list[TaskSpan]:
    """As many spans as one step may handle, from this task on."""
    first_run = bisect_left(tasks, next_task, key=_last_task_of_run)
    runs = tasks[first_run : first_run + _SPANS_PER_STEP]
    spans = (span for run in runs for span in parent.spans(run, next_task))
    return list(islice(spans, _SPANS_PER_STEP))
