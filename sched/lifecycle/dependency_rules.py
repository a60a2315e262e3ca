"""What dependencies mean: which lists are accepted, and when an item or a list is met."""

from collections.abc import Collection, Iterator
from enum import Enum, auto
from itertools import islice

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import DEPENDENCY_TYPES, SINGLETON, Dependencies, Dependency
from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.job import Job, JobSpec
from batchyard.sched.model.job_progress import JobProgress, array_began, progress_of
from batchyard.sched.model.replies import Refused
from batchyard.sched.state.cluster import ClusterState

PROBLEM = "Job dependency problem"
MAX_AFTERCORR = 64  # each task of the array is judged against every one of them
_MAX_CYCLE_SEARCH = 2000  # records and items; Slurm too stops looking, after max_depend_depth jobs
_NEED_AN_OUTCOME = frozenset({"afterok", "afternotok", "aftercorr"})


class Verdict(Enum):
    MET = auto()  # which is final
    UNMET = auto()
    NEVER = auto()  # unless a job is requeued
    UNDECIDED = auto()  # for a moment, until the store has answered or a long list has been read


# The verdict on a list is the first of these that any of its items has.
_ALL_NEEDED = Verdict.NEVER, Verdict.UNDECIDED, Verdict.UNMET, Verdict.MET
_ONE_NEEDED = Verdict.MET, Verdict.UNDECIDED, Verdict.UNMET, Verdict.NEVER


def combine(verdicts: Collection[Verdict], one_is_enough: bool) -> Verdict:
    order = _ONE_NEEDED if one_is_enough else _ALL_NEEDED
    return next((verdict for verdict in order if verdict in verdicts), Verdict.MET)


def judge(item: Dependency, progress: JobProgress | None, now: float) -> Verdict:
    """For any kind but singleton. A job of which there is no record has no progress, and is over."""
    if progress is None:
        return Verdict.NEVER if item.kind in _NEED_AN_OUTCOME else Verdict.MET
    if item.kind == "after":
        return Verdict.MET if progress.began and progress.began + item.delay <= now else Verdict.UNMET
    if not progress.finished:
        return Verdict.UNMET
    if item.kind == "afterany":
        return Verdict.MET
    wants_failure = item.kind == "afternotok"
    return Verdict.MET if progress.failed == wants_failure else Verdict.NEVER


def needs_history(item: Dependency) -> bool:
    """Whether it is not enough to know that the job is over."""
    return bool(item.delay) or item.kind in _NEED_AN_OUTCOME


def named_task(cluster: ClusterState, item: Dependency) -> int | None:
    """A task that the job does not have stands for the whole job."""
    job = cluster.jobs.get(item.job)
    if job and item.task is not None and not (job.id == job.array_id and ranges.contains(job.spec.array, item.task)):
        return None
    return item.task


def progress_in_memory(cluster: ClusterState, job_id: int, task: int | None) -> JobProgress | None:
    """Of a job, a whole array or one of its tasks; None if that has left memory."""
    if task is not None:
        record = arrays.record_of_task(cluster, job_id, task)
        return progress_of(record) if record else None
    job, array = cluster.jobs.get(job_id), cluster.arrays.get(job_id)
    if not job:
        return None
    if not array:
        return progress_of(job)
    failed = array.finished and bool(array.failures or job.array_purged_exit is not None)
    return JobProgress(0 if array.pending else array_began(job), array.finished, failed)


def check(cluster: ClusterState, spec: JobSpec, job: Job | None = None) -> None:
    """At submission, or when the list of a pending `job` is updated."""
    items = spec.dependencies.items
    for item in items:
        if item.kind not in DEPENDENCY_TYPES and item != SINGLETON:
            raise Refused(PROBLEM, f"the kind is singleton or one of {', '.join(DEPENDENCY_TYPES)}")
        was_issued = cluster.settings.first_job_id <= item.job <= cluster.last_job_id or item.job in cluster.jobs
        if not was_issued and item.kind in _NEED_AN_OUTCOME:
            raise Refused(PROBLEM, f"job {item.job} does not exist")
    if spec.array and (count := sum(item.kind == "aftercorr" for item in items)) > MAX_AFTERCORR:
        raise Refused(PROBLEM, f"an array names at most {MAX_AFTERCORR} jobs with aftercorr, and not {count}")
    if job and any(other is job for other in islice(_awaited(cluster, job, spec.dependencies), _MAX_CYCLE_SEARCH)):
        raise Refused("Circular job dependency")


def at_first(cluster: ClusterState, dependencies: Dependencies) -> Dependencies:
    """What a job with this new list waits for. An id that is not given out yet names no job, now or later."""
    known = tuple(item for item in dependencies.items if item.job <= cluster.last_job_id)
    if len(known) == len(dependencies.items):
        return dependencies
    return Dependencies() if dependencies.any else Dependencies(known)


def _awaited(cluster: ClusterState, job: Job, dependencies: Dependencies) -> Iterator[Job | None]:
    """The records that the job would wait for, the nearest first. None stands for a look that found nothing new."""
    frontier, reached = [(job, dependencies)], set[int]()
    for dependent, needs in frontier:
        for item in needs.items:
            yield None
            for other in _records(cluster, dependent, item):
                yield other
                if other.id not in reached and not other.finished:
                    reached.add(other.id)
                    frontier.append((other, other.unmet_dependencies))


def _records(cluster: ClusterState, dependent: Job, item: Dependency) -> Iterator[Job]:
    if item.kind == "aftercorr":
        item = Dependency(item.kind, item.job, dependent.task_id)
    if (task := named_task(cluster, item)) is not None:
        records = [arrays.record_of_task(cluster, item.job, task)]
        return filter(None, records)
    if array := cluster.arrays.get(item.job):
        return (cluster.jobs[member] for member in array.pending)
    return filter(None, [cluster.jobs.get(item.job)])
