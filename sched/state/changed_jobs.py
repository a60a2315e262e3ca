"""The jobs on which the core still has work to do."""

from collections import OrderedDict, deque

from batchyard.sched.model.job import Job
from batchyard.sched.state.slicing import WorkQueue


class ChangedJobs:
    """ClusterState's `job_changed`, `mark_dirty`, `recheck` and `review_all` add to these."""

    def __init__(self) -> None:
        # The records to save at the end of the current event, by job id and run.
        self.dirty: dict[tuple[int, int], Job] = {}
        # The ids of the jobs to advance, in order. True if the job itself has changed, which its waiters must learn.
        self.to_advance: OrderedDict[int, bool] = OrderedDict()
        # The ids of the jobs to review and then advance, after a change that may matter to many. They come second.
        self.to_review: deque[int] = deque()
        # The work of telling jobs that their dependencies have changed. It comes last.
        self.dependency_work = WorkQueue()
        # Since when some of that work has been left over at the end of every time slice.
        self.dependency_work_since: float | None = None
