"""Keeps the status of every pending job's dependencies up to date.

Method. Jobs that wait for equal lists share one DependencyList, and so do the tasks that are split from an array. Each
job or task that a list names has one DependencyParent, which holds its progress. A change to a job costs one look at
its parent object. Only if the progress differs are the items that name it evaluated again, and only if a list's status
differs are that list's jobs advanced. Both are put in `changed.dependency_work`, which `advance.settle` does in steps.
A parent that has been purged from memory is looked up in the store.

A singleton dependency is met when no job of that user and name holds nodes, and no earlier submission is unfinished.
So only the earliest submission of a name can be released, and a job's end costs one look at the top of a heap.
The aftercorr dependency of an array is in aftercorr.py, and the data of all this is in state/dependencies.py.

Invariants:
- A status follows from the parents' latest runs, except that an item that was met stays met, as in Slurm.
- `Job.unmet_dependencies` is not rewritten as each item is met. It keeps the met items that a restart would find met
  again. When one no longer would be, because its parent was requeued, the list's jobs are saved without it.
- A job never joins a list that remembers what is no longer true.
"""

from math import inf

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import SINGLETON, Dependencies, Dependency
from batchyard.sched.lifecycle import aftercorr, dependency_rules
from batchyard.sched.model.job import Job, JobState
from batchyard.sched.model.job_progress import JobProgress, LookUpPurgedJob, PurgedJobInfo
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.dependencies import (
    MET,
    UNMET,
    DependencyList,
    DependencyListKey,
    DependencyParent,
    DependencyStatus,
    SingletonQueue,
    UserAndJobName,
)
from batchyard.sched.state.slicing import Work, batches, finish
from batchyard.sched.state.subsystem import Subsystem

_NO_DEPENDENCIES = Dependencies()
_SHORT_LIST = 16  # a list with no more items than this is indexed at once, and not in steps
_FEW_TASKS = 100  # the tasks of a meta record with no more than this are refreshed one by one
_TIMERS_PER_TICK = 1000


class DependencyTracker(Subsystem):
    """The hooks by which the dependency index follows the jobs and the clock."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self._index = cluster.dependencies

    @property
    def wake_time(self) -> float:  # type: ignore[override]
        return self._index.delay_timers.earliest() or inf

    def on_job_changed(self, job: Job) -> None:
        if job.id in self._index.list_of_job and job.state is not JobState.PENDING:
            _leave_list(self._cluster, job)
        if self._index.singleton_queues:
            _update_singleton_queue(self._cluster, job)

    def on_array_split(self, meta: Job, job: Job) -> None:
        if dependency_list := self._index.list_of_job.get(meta.id):
            self._index.list_of_job[job.id] = dependency_list
            dependency_list.jobs.add(job.id)
            aftercorr.on_array_split(self._cluster, meta, job)

    def on_clock_shift(self, seconds: float) -> None:
        self._cluster.changed.dependency_work.put("all parents", _refresh_all_parents(self._cluster))

    def tick(self) -> None:
        cluster = self._cluster
        for serial in self._index.delay_timers.pop_due(cluster.now, _TIMERS_PER_TICK):
            dependency_list = self._index.delayed_lists.pop(serial)
            cluster.changed.dependency_work.put(("delays", serial), _evaluate_delayed_items(cluster, dependency_list))


# The dependent jobs, and their lists


def review(cluster: ClusterState, job: Job) -> DependencyStatus:
    """Bring a pending job's record into line with its list, which it first joins if it is new. Return its status."""
    if not job.unmet_dependencies.items:
        return MET
    index = cluster.dependencies
    dependency_list = index.list_of_job.get(job.id)
    if dependency_list and dependency_list.key.singleton_name not in (None, UserAndJobName.of(job)):
        _leave_list(cluster, job)  # the job has been renamed
        dependency_list = None
    if not dependency_list:
        dependency_list = _join_list(cluster, job)
    if dependency_list.aftercorr_parents:
        aftercorr.review(cluster, job, dependency_list.aftercorr_parents)

    status = index.status(job)
    if status is MET:
        _remove_from_index(cluster, job)
        job.unmet_dependencies = _NO_DEPENDENCIES
        job.met_aftercorr = ()
        cluster.mark_dirty(job)
    elif job.unmet_dependencies is not dependency_list.stored:
        job.unmet_dependencies = dependency_list.stored
        cluster.mark_dirty(job)
    return status


def on_list_replaced(cluster: ClusterState, job: Job) -> None:
    """The job's spec has a new list, of which nothing is met yet."""
    _remove_from_index(cluster, job)
    job.unmet_dependencies = dependency_rules.initially_unmet(cluster, job.spec.dependencies)
    job.met_aftercorr = ()


def _join_list(cluster: ClusterState, job: Job) -> DependencyList:
    index = cluster.dependencies
    key = DependencyListKey(job.unmet_dependencies, is_array=bool(job.array_id))
    singleton_key = key._replace(singleton_name=UserAndJobName.of(job), submission=job.array_id or job.id)
    # Both keys are tried, since a search for singleton in a long list would cost each job the list's length.
    dependency_list = index.joinable_lists.get(key) or index.joinable_lists.get(singleton_key)
    is_new = dependency_list is None
    if dependency_list is None:
        if SINGLETON in job.unmet_dependencies.items:
            key = singleton_key
        dependency_list = DependencyList(key, next(index.list_serials))
        index.joinable_lists[key] = dependency_list
    job.unmet_dependencies = dependency_list.stored  # it is equal, and is then in memory only once
    index.list_of_job[job.id] = dependency_list
    dependency_list.jobs.add(job.id)
    if is_new:
        _do_now_if_short(cluster, dependency_list, _watch_parents(cluster, dependency_list))
    return dependency_list


def _leave_list(cluster: ClusterState, job: Job) -> None:
    """The job's record keeps what is unmet, for when it is requeued or joins the list for its new name."""
    index = cluster.dependencies
    job.unmet_dependencies = _NO_DEPENDENCIES if index.status(job) is MET else index.outstanding(job)
    cluster.mark_dirty(job)
    _remove_from_index(cluster, job)


def _remove_from_index(cluster: ClusterState, job: Job) -> None:
    """The job's list goes too, if no other job shares it."""
    index = cluster.dependencies
    dependency_list = index.list_of_job.pop(job.id, None)
    if not dependency_list:
        return
    aftercorr.remove_dependent(cluster, job.id)
    dependency_list.jobs.remove(job.id)
    if not dependency_list.jobs:
        _close_to_new_jobs(cluster, dependency_list)
        index.delay_timers.set(dependency_list.serial, None)
        index.delayed_lists.pop(dependency_list.serial, None)
        _do_now_if_short(cluster, dependency_list, _unwatch_parents(cluster, dependency_list))


def _close_to_new_jobs(cluster: ClusterState, dependency_list: DependencyList) -> None:
    joinable = cluster.dependencies.joinable_lists
    if joinable.get(dependency_list.key) is dependency_list:
        del joinable[dependency_list.key]


def _do_now_if_short(cluster: ClusterState, dependency_list: DependencyList, work: Work[None]) -> None:
    if len(dependency_list.key.dependencies.items) <= _SHORT_LIST:
        finish(work)
    else:
        cluster.changed.dependency_work.put(object(), work)  # under a subject of its own, so that nothing replaces it


def _watch_parents(cluster: ClusterState, dependency_list: DependencyList) -> Work[None]:
    """Enter a new list's items under their parents, and evaluate them for the first time."""
    for items in batches(item for item in dependency_list.unmet if not dependency_list.is_per_task(item)):
        if not dependency_list.jobs:
            return
        for item in items:
            _watch_parent(cluster, dependency_list, item)
        yield


def _watch_parent(cluster: ClusterState, dependency_list: DependencyList, item: Dependency) -> None:
    singleton_name = dependency_list.key.singleton_name
    if singleton_name and item.kind == "singleton":
        _set_status(cluster, dependency_list, item, UNMET)
        _wait_for_singleton(cluster, singleton_name, dependency_list)
    elif item.job in cluster.jobs or dependency_rules.needs_history(item):
        task = dependency_rules.named_task(cluster, item)
        parent_of_task = cluster.dependencies.parents.setdefault(item.job, {})
        if task not in parent_of_task:
            parent_of_task[task] = DependencyParent()
        parent = parent_of_task[task]
        _refresh_parent(cluster, item.job, task)
        parent.dependents[dependency_list, item] = None
        if parent.is_known:
            _evaluate_item(cluster, dependency_list, item, parent)
    else:  # the parent has been purged, so it is over
        _set_status(cluster, dependency_list, item, MET)


def _unwatch_parents(cluster: ClusterState, dependency_list: DependencyList) -> Work[None]:
    if singleton_name := dependency_list.key.singleton_name:
        _stop_waiting_for_singleton(cluster, singleton_name, dependency_list)
    for items in batches(dependency_list.key.dependencies.items):
        for item in items:
            _unwatch_parent(cluster, dependency_list, item)
        yield


def _unwatch_parent(cluster: ClusterState, dependency_list: DependencyList, item: Dependency) -> None:
    parent_of_task = cluster.dependencies.parents.get(item.job, {})
    for task in (item.task, None):  # an item that names a task which its job lacks is under the whole job
        if parent := parent_of_task.get(task):
            parent.dependents.pop((dependency_list, item), None)
            if not parent.dependents:
                del parent_of_task[task]
    if not parent_of_task:
        cluster.dependencies.parents.pop(item.job, None)


# The parents, and their progress


def on_job_advanced(cluster: ClusterState, job: Job) -> None:
    """A job that may be a parent has changed, and has been advanced as far as it can go."""
    index = cluster.dependencies
    if index.parents:
        _refresh_parent(cluster, job.id, None)
        if job.array_id in index.parents:
            _on_array_record_advanced(cluster, job)
    if index.aftercorr_parents:
        aftercorr.on_job_advanced(cluster, job)


def _on_array_record_advanced(cluster: ClusterState, job: Job) -> None:
    _refresh_parent(cluster, job.array_id, None)
    if job.task_count <= _FEW_TASKS:
        for task in ranges.members(job.tasks):
            _refresh_parent(cluster, job.array_id, task)
    elif job.finished or job.run:  # a range of tasks was cancelled, or is back in the queue
        if not job.finished:  # until the refresh is done, any list may remember the earlier run
            cluster.dependencies.joinable_lists = {}
        cluster.changed.dependency_work.put(("tasks", job.array_id), _refresh_tasks(cluster, job.array_id))


def on_purged_job_info(cluster: ClusterState, info: PurgedJobInfo) -> None:
    """The store has answered a LookUpPurgedJob."""
    lookup = info.lookup
    if lookup.failures_after:
        aftercorr.on_purged_job_info(cluster, info)
        return
    parent = cluster.dependencies.parents.get(lookup.job, {}).get(lookup.task)
    if parent and parent.store_was_asked:
        _set_progress(cluster, parent, info.progress)


def _refresh_all_parents(cluster: ClusterState) -> Work[None]:
    for job_id in list(cluster.dependencies.parents):
        yield from _refresh_tasks(cluster, job_id)


def _refresh_tasks(cluster: ClusterState, job_id: int) -> Work[None]:
    for task in list(cluster.dependencies.parents.get(job_id, ())):
        _refresh_parent(cluster, job_id, task)
        yield


def _refresh_parent(cluster: ClusterState, job_id: int, task: int | None) -> None:
    """If any list names this job or task, read its progress again, from memory or from the store."""
    parent_of_task = cluster.dependencies.parents.get(job_id)
    parent = parent_of_task.get(task) if parent_of_task else None
    if not parent:
        return
    if progress := dependency_rules.progress_in_memory(cluster, job_id, task):
        parent.store_was_asked = False
        _set_progress(cluster, parent, progress)
    elif not parent.store_was_asked and not (parent.progress and parent.progress.finished):
        parent.store_was_asked = True
        cluster.effects.append(LookUpPurgedJob(job_id, task))


def _set_progress(cluster: ClusterState, parent: DependencyParent, progress: JobProgress | None) -> None:
    old = parent.progress
    if parent.is_known and progress == old:
        return
    was_requeued = old and progress and (old.finished or old.start_time not in (0, progress.start_time))
    if was_requeued:  # what the lists have seen of its earlier run does not hold for a new job
        cluster.dependencies.joinable_lists = {}
    parent.progress = progress
    parent.is_known = True
    if parent.dependents:
        cluster.changed.dependency_work.put(parent, _evaluate_dependents(cluster, parent))


# Evaluating items


def _evaluate_dependents(cluster: ClusterState, parent: DependencyParent) -> Work[None]:
    for dependency_list, item in list(parent.dependents):
        _evaluate_item(cluster, dependency_list, item, parent)
        yield


def _evaluate_item(
    cluster: ClusterState, dependency_list: DependencyList, item: Dependency, parent: DependencyParent
) -> None:
    status = dependency_rules.evaluate(item, parent.progress, cluster.now)
    if item not in dependency_list.unmet:  # it was met before, and stays met
        if status is not MET:
            _drop_met_items_from_records(cluster, dependency_list)
        return
    _set_status(cluster, dependency_list, item, status)
    start_time = parent.progress.start_time if parent.progress else 0
    if status is UNMET and item.delay and start_time and dependency_list.jobs:
        _set_delay_timer(cluster, dependency_list, item, parent, start_time + item.delay)


def _set_delay_timer(
    cluster: ClusterState, dependency_list: DependencyList, item: Dependency, parent: DependencyParent, due: float
) -> None:
    index = cluster.dependencies
    serial = dependency_list.serial
    if dependency_list.delayed is None:
        dependency_list.delayed = {}
    dependency_list.delayed[item] = parent
    index.delayed_lists[serial] = dependency_list
    index.delay_timers.set(serial, min(due, index.delay_timers.get(serial) or inf))


def _evaluate_delayed_items(cluster: ClusterState, dependency_list: DependencyList) -> Work[None]:
    delayed = dependency_list.delayed or {}
    for items in batches(delayed):
        for item in items:
            _evaluate_item(cluster, dependency_list, item, delayed.pop(item))
        yield


def _set_status(
    cluster: ClusterState, dependency_list: DependencyList, item: Dependency, status: DependencyStatus
) -> None:
    """Record an unmet item's status, and have the list's jobs advanced if that changes the status of the whole."""
    if item not in dependency_list.unmet or dependency_list.unmet[item] is status:
        return
    old_list_status = dependency_list.status
    dependency_list.set_status(item, status)
    if dependency_list.status is not old_list_status:
        _recheck_jobs(cluster, dependency_list)


def _drop_met_items_from_records(cluster: ClusterState, dependency_list: DependencyList) -> None:
    """An item that is met would not be found met again, neither after a restart nor by a job that joined now."""
    _close_to_new_jobs(cluster, dependency_list)
    if dependency_list.unmet and len(dependency_list.stored.items) > len(dependency_list.unmet):
        dependency_list.stored = dependency_list.outstanding()
        _recheck_jobs(cluster, dependency_list)


def _recheck_jobs(cluster: ClusterState, dependency_list: DependencyList) -> None:
    if len(dependency_list.jobs) > 1:
        cluster.changed.dependency_work.put(dependency_list, _recheck_jobs_in_order(cluster, dependency_list))
        return
    for job_id in dependency_list.jobs:
        cluster.recheck(job_id)


def _recheck_jobs_in_order(cluster: ClusterState, dependency_list: DependencyList) -> Work[None]:
    for job_id in sorted(dependency_list.jobs):
        cluster.recheck(job_id)
        yield


# Singleton. A name gets its queue when a job first waits on it, and keeps it while it has unfinished jobs.


def before_job_update(cluster: ClusterState, job: Job) -> None:
    """The job may be about to get another name. It returns to the queue of its name when it has changed."""
    name = UserAndJobName.of(job)
    queue = cluster.dependencies.singleton_queues.get(name)
    if queue and job.id in queue.submission_of_job:
        queue.remove(job.id)
        _schedule_singleton_release(cluster, name, queue)


def _update_singleton_queue(cluster: ClusterState, job: Job) -> None:
    name = UserAndJobName.of(job)
    queue = cluster.dependencies.singleton_queues.get(name)
    if not queue:
        return
    if not job.finished:
        queue.add(job)
    elif job.id in queue.submission_of_job:
        queue.remove(job.id)
    else:
        return
    _schedule_singleton_release(cluster, name, queue)


def _wait_for_singleton(cluster: ClusterState, name: UserAndJobName, dependency_list: DependencyList) -> None:
    queue = cluster.dependencies.singleton_queues.get(name)
    if not queue:
        queue = SingletonQueue()
        cluster.dependencies.singleton_queues[name] = queue
        cluster.changed.dependency_work.put(queue, _fill_singleton_queue(cluster, name, queue))
    queue.waiting_lists.setdefault(dependency_list.key.submission, []).append(dependency_list)
    _schedule_singleton_release(cluster, name, queue)


def _stop_waiting_for_singleton(cluster: ClusterState, name: UserAndJobName, dependency_list: DependencyList) -> None:
    queue = cluster.dependencies.singleton_queues.get(name)
    submission = dependency_list.key.submission
    if queue and dependency_list in queue.waiting_lists.get(submission, ()):
        queue.waiting_lists[submission].remove(dependency_list)
        if not queue.waiting_lists[submission]:
            del queue.waiting_lists[submission]


def _fill_singleton_queue(cluster: ClusterState, name: UserAndJobName, queue: SingletonQueue) -> Work[None]:
    for job_ids in batches(cluster.jobs_by_name.get(name, ())):
        for job_id in job_ids:
            if job_id in cluster.jobs_by_name.get(name, ()):
                queue.add(cluster.jobs[job_id])
        yield
    queue.is_filled = True
    _schedule_singleton_release(cluster, name, queue)


def _schedule_singleton_release(cluster: ClusterState, name: UserAndJobName, queue: SingletonQueue) -> None:
    """The release is not done at once, since a job that is being updated or requeued is absent only for a moment."""
    is_empty = queue.is_filled and not queue.submission_of_job
    if is_empty or queue.releasable_submission() in queue.waiting_lists:
        cluster.changed.dependency_work.put(name, _release_singleton(cluster, name, queue))


def _release_singleton(cluster: ClusterState, name: UserAndJobName, queue: SingletonQueue) -> Work[None]:
    """Meet the dependency of the submission whose turn it is, or drop a queue that has no jobs left."""
    submission = queue.releasable_submission()
    if not queue.submission_of_job:
        del cluster.dependencies.singleton_queues[name]
    elif submission is not None:
        for dependency_list in queue.waiting_lists.pop(submission, ()):
            _set_status(cluster, dependency_list, SINGLETON, MET)
            _drop_met_items_from_records(cluster, dependency_list)
    yield
