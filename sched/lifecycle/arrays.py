"""Job arrays, and finding the jobs that a user names.

An array is one record, its head, until its tasks are split off. A record that stands for several pending tasks is a
bundle. Other bundles than the head come from cancelling a range, or from aftercorr (see aftercorr.py).
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from copy import copy
from operator import itemgetter

from batchyard.conf.values import ranges
from batchyard.sched.model.job import Job, JobRef
from batchyard.sched.model.replies import BAD_JOB, Refused
from batchyard.sched.state.cluster import ClusterState

BAD_ARRAY = "Invalid job array specification"


def split_task(cluster: ClusterState, bundle: Job, task: int) -> Job:
    """Gives a pending task a record of its own. As in Slurm, the last one keeps the bundle's id."""
    rest = ranges.without(bundle.pending_tasks, task)
    job = _sibling(cluster, bundle) if rest else bundle
    bundle.pending_tasks = rest
    job.pending_tasks, job.task_id = (), task
    _adopt(cluster, bundle, job)
    return job


def split_tasks(cluster: ClusterState, bundle: Job, tasks: ranges.Ranges) -> Job:
    """Moves some pending tasks to one record, so that they can be dealt with at once."""
    moved, rest = _divide(bundle.pending_tasks, tasks)
    if not rest:
        return bundle
    job = _sibling(cluster, bundle)
    job.pending_tasks, bundle.pending_tasks = moved, rest
    _adopt(cluster, bundle, job)
    return job


def find(cluster: ClusterState, ref: JobRef) -> list[Job]:
    """The records that hold the named jobs. Bundles come last, and may hold other tasks too."""
    if ref.id not in cluster.arrays:
        job = cluster.jobs.get(ref.id)
        return [job] if job and not ref.tasks else []
    if not ranges.is_well_formed(ref.tasks):
        return []
    if ranges.count_spans(ref.tasks) > ranges.MAX_SPANS:
        raise Refused(BAD_ARRAY, f"this request may name at most {ranges.MAX_SPANS} separate tasks or ranges")
    array = cluster.arrays[ref.id]
    if not ref.tasks:
        return [cluster.jobs[member] for member in sorted(array.members)]
    few = ranges.count(ref.tasks) <= len(array.tasks)
    tasks = ranges.members(ref.tasks) if few else _among(sorted(array.tasks), ref.tasks)
    found = [cluster.jobs[array.tasks[task]] for task in tasks if task in array.tasks]
    bundles = (cluster.jobs[bundle] for bundle in sorted(array.bundles))
    return found + [bundle for bundle in bundles if _has_any(bundle.pending_tasks, ref.tasks)]


def record_of_task(cluster: ClusterState, array_id: int, task: int) -> Job | None:
    """The task's own record, or the bundle that has it."""
    if not (array := cluster.arrays.get(array_id)):
        return None
    if task in array.tasks:
        return cluster.jobs[array.tasks[task]]
    bundles = (cluster.jobs[bundle] for bundle in array.bundles)
    return next((bundle for bundle in bundles if ranges.contains(bundle.pending_tasks, task)), None)


def find_one(cluster: ClusterState, ref: JobRef) -> Job:
    """Here a bare id is that of one record, even where it is also an array's."""
    found = find(cluster, ref) if ref.tasks else [job for job in [cluster.jobs.get(ref.id)] if job]
    if not found:
        raise Refused(BAD_JOB)
    return found[0]


def require_queue_space(cluster: ClusterState, count: int) -> None:
    """Finished jobs do not count, so that a fast cluster is never refused for what it has already done."""
    limit = cluster.settings.max_job_count
    if cluster.unfinished_count + count > limit:
        raise Refused("Resource temporarily unavailable", f"the queue is full: MaxJobCount={limit}")


def _among(tasks: list[int], named: ranges.Ranges) -> Iterator[int]:
    """Those of the sorted tasks that are named."""
    for first, last, step in named:
        within = tasks[bisect_left(tasks, first) : bisect_right(tasks, last)]
        yield from (task for task in within if (task - first) % step == 0)


def _has_any(pending: ranges.Ranges, named: ranges.Ranges) -> bool:
    for run in named:
        first, _, step = run
        reached = bisect_left(pending, first, key=itemgetter(1))
        # Consecutive tasks that miss the first run that they reach end before the next.
        inside, _ = _divide(pending[reached : reached + 1] if step == 1 else pending, (run,))
        if inside:
            return True
    return False


def _divide(pending: ranges.Ranges, named: ranges.Ranges) -> tuple[ranges.Ranges, ranges.Ranges]:
    try:
        return ranges.split_by(pending, named)
    except ValueError as error:
        raise Refused(BAD_ARRAY, str(error)) from None


def _sibling(cluster: ClusterState, bundle: Job) -> Job:
    job = copy(bundle)
    job.id, job.token, job.array_start_time = cluster.new_job_id(), b"", 0
    return job


def _adopt(cluster: ClusterState, bundle: Job, job: Job) -> None:
    cluster.add_job(job)
    cluster.dependencies.split(bundle, job)
    cluster.limits.on_job_changed(bundle)
    cluster.mark_dirty(bundle)
    cluster.mark_dirty(job)
    cluster.changed.to_advance[job.id] = True  # as `touch` does, but `add` has indexed it already
