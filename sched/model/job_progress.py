"""What has become of a job, and how the core asks the store about one that has left memory."""

from batchyard.conf.records import Record
from batchyard.conf.values.ranges import Ranges
from batchyard.sched.model.job import Job


class JobProgress(Record, frozen=True):
    """All that a dependency asks about a job, a task or a whole array. The latest run counts."""

    began: float = 0  # when it started, or ended without a start; for an array, when its last task did
    finished: bool = False
    failed: bool = False  # only once it has finished


def progress_of(job: Job) -> JobProgress:
    """Of one record, even where that also heads an array."""
    return JobProgress(job.start_time or job.end_time, job.finished, job.failed)


def array_began(head: Job) -> float:
    """For an array none of whose tasks is pending."""
    return max(head.array_start_time, head.start_time or head.end_time)


class LookUpPurgedJob(Record, frozen=True):
    """An effect, which is answered by a Recalled once the writes before it are committed."""

    job: int
    task: int | None = None  # None, or a task that the job does not have, stands for the whole job or array
    failures_after: tuple[int, int] | None = None  # also list the array's failed tasks, from this cursor on


FIRST_PAGE = (-1, 0)


class PurgedJobInfo(Record, frozen=True):
    question: LookUpPurgedJob
    progress: JobProgress | None = None  # None if the store has no such job
    tasks: Ranges = ()  # all of the array's; these three are only for `failures_after`
    failures: tuple[Ranges, ...] = ()  # of the tasks that have left memory
    next_page: tuple[int, int] | None = None
