"""How far a job has got, as dependencies see it, and how the core asks the store about a job that it has purged."""

from batchyard.conf.records import Record
from batchyard.conf.values.ranges import Ranges
from batchyard.sched.model.job import Job


class JobProgress(Record, frozen=True):
    """All that a dependency asks about a job, a task or a whole array. The latest run counts."""

    start_time: float = 0  # when it started, or ended without a start; for an array, when its last task did
    finished: bool = False
    failed: bool = False  # only once it has finished


def progress_of(job: Job) -> JobProgress:
    """The progress of one record, even if that is also the head of an array."""
    return JobProgress(job.start_time or job.end_time, job.finished, job.failed)


def array_start_time(head: Job) -> float:
    """When the last task started, for an array none of whose tasks is pending."""
    return max(head.array_start_time, head.start_time or head.end_time)


FIRST_PAGE = (-1, 0)  # the cursor at the start of an array's failed tasks


class LookUpPurgedJob(Record, frozen=True):
    """An effect. The store answers it with a PurgedJobInfo, once the writes before it are committed."""

    job: int
    task: int | None = None  # None, or a task that the job does not have, stands for the whole job or array
    failures_after: tuple[int, int] | None = None  # asks also for the array's failed tasks, from this cursor on


class PurgedJobInfo(Record, frozen=True):
    """An event: the store's answer. The last three fields are filled in only for `failures_after`."""

    lookup: LookUpPurgedJob
    progress: JobProgress | None = None  # None if the store has no such job
    tasks: Ranges = ()  # all the tasks of the array
    failures: tuple[Ranges, ...] = ()  # one page of the failed tasks that have been purged
    next_page: tuple[int, int] | None = None  # the cursor to ask with next, if there are more
