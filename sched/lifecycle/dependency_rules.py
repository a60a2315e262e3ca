"""What dependencies mean: which lists are accepted, and when an item is met. Nothing here changes anything."""

from collections.abc import Iterable
from typing import NamedTuple

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import DEPENDENCY_TYPES, SINGLETON, Dependencies, Dependency
from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.job_progress import JobProgress, array_start_time, progress_of
from batchyard.sched.model.replies import Refused
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.dependencies import FAILED, MET, UNMET, DependencyStatus

BAD_DEPENDENCY = "Job dependency problem"
MAX_AFTERCORR = 64  # each task of the array is evaluated against every one of them
_MAX_CYCLE_SEARCH = 2000  # records and items; Slurm too stops looking, after max_depend_depth jobs
_TYPES_THAT_NEED_AN_OUTCOME = frozenset({"afterok", "afternotok", "aftercorr"})


def evaluate(item: Dependency, progress: JobProgress | None, now: float) -> DependencyStatus:
    """The status of any item but singleton. A parent of which there is no record has no progress, and is over."""
    if progress is None:
        return FAILED if item.kind in _TYPES_THAT_NEED_AN_OUTCOME else MET
    if item.kind == "after":
        return MET if progress.start_time and progress.start_time + item.delay <= now else UNMET
    if not progress.finished:
        return UNMET
    if item.kind == "afterany":
        return MET
    wants_failure = item.kind == "afternotok"
    return MET if progress.failed == wants_failure else FAILED


def needs_history(item: Dependency) -> bool:
    """Whether the store must be asked about a purged parent, since it is not enough to know that it is over."""
    return bool(item.delay) or item.kind in _TYPES_THAT_NEED_AN_OUTCOME


def named_task(cluster: ClusterState, item: Dependency) -> int | None:
    """The task that the item names, or None for the whole job. A task that the job does not have means the whole."""
    job = cluster.jobs.get(item.job)
    if not job or item.task is None:
        return item.task
    has_task = job.id == job.array_id and ranges.contains(job.spec.array, item.task)
    return item.task if has_task else None


def progress_in_memory(cluster: ClusterState, job_id: int, task: int | None) -> JobProgress | None:
    """The progress of a job, a whole array or one of its tasks; None if that has been purged."""
    if task is not None:
        record = arrays.record_of_task(cluster, job_id, task)
        return progress_of(record) if record else None
    job = cluster.jobs.get(job_id)
    if not job:
        return None
    array = cluster.arrays.get(job_id)
    if not array:
        return progress_of(job)
    has_failed_tasks = bool(array.failures) or job.array_purged_exit is not None
    start_time = 0 if array.pending else array_start_time(job)
    return JobProgress(start_time, array.finished, failed=array.finished and has_failed_tasks)


def initially_unmet(cluster: ClusterState, dependencies: Dependencies) -> Dependencies:
    """What a job with this new list waits for. An id that has not been issued names no job, and so counts as met."""
    issued = tuple(item for item in dependencies.items if item.job <= cluster.last_job_id)
    if len(issued) == len(dependencies.items):
        return dependencies
    return Dependencies() if dependencies.any else Dependencies(issued)


def check_dependencies(cluster: ClusterState, spec: JobSpec, job: Job | None = None) -> None:
    """Refuse a bad list, at submission or when the list of a pending `job` is updated."""
    items = spec.dependencies.items
    for item in items:
        if item.kind not in DEPENDENCY_TYPES and item != SINGLETON:
            raise Refused(BAD_DEPENDENCY, f"the kind is singleton or one of {', '.join(DEPENDENCY_TYPES)}")
        was_issued = cluster.settings.first_job_id <= item.job <= cluster.last_job_id or item.job in cluster.jobs
        if not was_issued and item.kind in _TYPES_THAT_NEED_AN_OUTCOME:
            raise Refused(BAD_DEPENDENCY, f"job {item.job} does not exist")
    if spec.array:
        count = sum(1 for item in items if item.kind == "aftercorr")
        if count > MAX_AFTERCORR:
            detail = f"an array names at most {MAX_AFTERCORR} jobs with aftercorr, and not {count}"
            raise Refused(BAD_DEPENDENCY, detail)
    if job and _would_wait_for_itself(cluster, job, spec.dependencies):
        raise Refused("Circular job dependency")


class _Dependent(NamedTuple):
    job: Job
    dependencies: Dependencies


def _would_wait_for_itself(cluster: ClusterState, job: Job, dependencies: Dependencies) -> bool:
    """A breadth-first search of the records that the job would wait for. It gives up after _MAX_CYCLE_SEARCH steps."""
    frontier = [_Dependent(job, dependencies)]
    reached: set[int] = set()
    steps = 0
    for dependent in frontier:
        for item in dependent.dependencies.items:
            steps += 1
            if steps > _MAX_CYCLE_SEARCH:
                return False
            for parent in _parent_records(cluster, dependent.job, item):
                steps += 1
                if steps > _MAX_CYCLE_SEARCH:
                    return False
                if parent is job:
                    return True
                if parent.id not in reached and not parent.finished:
                    reached.add(parent.id)
                    frontier.append(_Dependent(parent, parent.unmet_dependencies))
    return False


def _parent_records(cluster: ClusterState, dependent: Job, item: Dependency) -> Iterable[Job]:
    """The records that the item makes the dependent wait for. Of a whole array, only the pending ones matter."""
    if item.kind == "aftercorr":
        item = Dependency(item.kind, item.job, dependent.task_id)
    task = named_task(cluster, item)
    if task is not None:
        record = arrays.record_of_task(cluster, item.job, task)
    elif array := cluster.arrays.get(item.job):
        return (cluster.jobs[job_id] for job_id in array.pending)
    else:
        record = cluster.jobs.get(item.job)
    return [record] if record else []
