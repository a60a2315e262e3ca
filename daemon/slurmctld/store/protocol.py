"""What the controller needs of a database."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Protocol

from batchyard.conf.digest import digest
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.events import StoredState, StoreWrite
from batchyard.sched.model.feed import JobChanges, JobLogLine
from batchyard.sched.model.job import Job
from batchyard.sched.model.job_progress import LookUpPurgedJob, PurgedJobInfo
from batchyard.sched.model.replies import JobsReply
from batchyard.sched.model.rerun import RecalledJobs


class StoreError(Exception):
    """The store cannot be opened, read or written. The text is one line for the administrator."""


def blob_digest(data: bytes) -> bytes:
    """The key of a blob, which is a job's script, environment or program. Jobs with equal blobs share one copy."""
    return digest(data, 20)


class Store(Protocol):
    """A store has one writer, the controller.

    A job is *live* from its first save until it is purged. Live jobs are loaded into memory at a start. A purged job
    loses the blobs that are not kept in the history, but all of its runs stay there. A rerun makes it live again.

    Every method but `read_history` is called on the controller's loop, and must take no more than milliseconds.
    """

    # The state that is in memory.

    def load(self) -> StoredState:
        """The live jobs and all else that the core starts from, as records that the caller may change."""

    def peek(self) -> StoredState:
        """What the next `load` will return. The caller must not change it."""

    def commit(self, writes: Iterable[StoreWrite], blobs: Mapping[bytes, bytes]) -> None:
        """Store all of the writes durably, or raise StoreError and store none.

        `blobs` has, by digest, the data that the writes name. The same transaction adds the saved jobs' changes of
        state to the change feed.
        """

    def read_blob(self, digest: bytes) -> bytes:
        """Raises KeyError if the store does not have it."""

    def digests_of(self, job_id: int) -> set[bytes]:
        """Those of the blobs that were saved under this id, and have not been given up since."""

    # The history.

    @property
    def reads_history_in_threads(self) -> bool:
        """Whether `read_history` may be advanced in other threads, while the loop commits."""

    def read_history(self, query: ListJobHistory) -> Iterator[JobsReply]:
        """The runs that sacct asks for, finished or not, by id and run, in pages of about a megabyte at most."""

    def latest_run(self, job_id: int) -> Job | None:
        """None if the store never had that job."""

    def read_job_events(self, job: Job) -> list[JobLogLine]:
        """The line of the job's submission, and then the latest of its other lines."""

    def look_up_purged_job(self, question: LookUpPurgedJob) -> PurgedJobInfo:
        """Tell the core what became of a purged job that a dependency names."""

    def recall_purged_jobs(self, job_ids: Collection[int]) -> RecalledJobs:
        """The latest runs of those of the jobs that are purged, and of their array's head if that is."""

    # The change feed. Its numbers only ever grow, so a reader's cursor stays valid across restarts and upgrades.

    def newest_change(self) -> int:
        """The number of the last change, or 0."""

    def read_changes(self, after: int, job_ids: tuple[int, ...]) -> JobChanges:
        """The next page of changes past the cursor `after`: of these jobs and arrays, or of all if none is named."""

    # Upkeep.

    @property
    def has_deferred_work(self) -> bool:
        """Whether commits have put off work, such as erasing large blobs, in order to stay short."""

    def do_deferred_work(self) -> None:
        """Do a short part of it."""

    def close(self) -> None: ...
