"""The singleton dependency: it is met when no job of that user and name holds nodes, and no earlier one is unfinished.

So only the earliest unfinished submission of a name can be released, and an end costs one look at the top of a heap.
An array is one submission. A name gets its queue when a job first waits on it, and keeps it while it has jobs.
"""

import heapq
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from batchyard.sched.model.job import Job
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work, batches

Waiter = TypeVar("Waiter")


class Name(NamedTuple):
    uid: int
    name: str

    @staticmethod
    def of(job: Job) -> "Name":
        return Name(job.owner.uid, job.spec.name)


class _NameQueue(Generic[Waiter]):
    """The unfinished jobs of one name. A submission is known by its job id, or by its array's."""

    def __init__(self) -> None:
        self.is_filled = False  # with the jobs that were there before it
        self.submissions: dict[int, int] = {}  # by job
        self.holding: set[int] = set()  # the jobs that hold nodes
        self.waiters: dict[int, list[Waiter]] = {}  # by submission
        self._heap: list[tuple[int, int]] = []  # of submissions and jobs, with some that have left

    def add(self, job: Job) -> None:
        if job.id not in self.submissions:
            self.submissions[job.id] = job.array_id or job.id
            heapq.heappush(self._heap, (job.array_id or job.id, job.id))
        if job.holds_nodes:
            self.holding.add(job.id)
        else:
            self.holding.discard(job.id)

    def remove(self, job_id: int) -> None:
        self.submissions.pop(job_id, None)
        self.holding.discard(job_id)
        while self._heap and self._heap[0][1] not in self.submissions:
            heapq.heappop(self._heap)
        if len(self._heap) > 2 * len(self.submissions) + 8:
            self._heap = sorted(zip(self.submissions.values(), self.submissions, strict=True))

    def next_in_turn(self) -> int | None:
        return self._heap[0][0] if self.is_filled and self._heap and not self.holding else None


class Singletons(Generic[Waiter]):
    def __init__(self, cluster: ClusterState, release: Callable[[Waiter], None]) -> None:
        self._cluster, self._release = cluster, release
        self.queues: dict[Name, _NameQueue[Waiter]] = {}

    def add(self, name: Name, submission: int, waiter: Waiter) -> None:
        if not (queue := self.queues.get(name)):
            queue = self.queues[name] = _NameQueue()
            self._cluster.changed.dependency_work.put(queue, self._fill(name, queue))
        queue.waiters.setdefault(submission, []).append(waiter)
        self._look_soon(name, queue)

    def discard(self, name: Name, submission: int, waiter: Waiter) -> None:
        if (queue := self.queues.get(name)) and waiter in queue.waiters.get(submission, ()):
            queue.waiters[submission].remove(waiter)
            if not queue.waiters[submission]:
                del queue.waiters[submission]

    def note(self, job: Job) -> None:
        if not job.finished and (queue := self.queues.get(name := Name.of(job))):
            queue.add(job)
            self._look_soon(name, queue)

    def remove(self, job: Job) -> None:
        if queue := self.queues.get(name := Name.of(job)):
            queue.remove(job.id)
            self._look_soon(name, queue)

    def _fill(self, name: Name, queue: _NameQueue[Waiter]) -> Work[None]:
        cluster = self._cluster
        for job_ids in batches(cluster.jobs_by_name.get(name, ())):
            for job_id in job_ids:
                if job_id in cluster.jobs_by_name.get(name, ()):
                    queue.add(cluster.jobs[job_id])
            yield
        queue.is_filled = True
        self._look_soon(name, queue)

    def _look_soon(self, name: Name, queue: _NameQueue[Waiter]) -> None:
        """Not now, since a job that is being updated or requeued leaves its name only for a moment."""
        if (queue.is_filled and not queue.submissions) or queue.next_in_turn() in queue.waiters:
            self._cluster.changed.dependency_work.put(name, self._look(name, queue))

    def _look(self, name: Name, queue: _NameQueue[Waiter]) -> Work[None]:
        if not queue.submissions:
            del self.queues[name]
        elif (submission := queue.next_in_turn()) is not None:
            for waiter in queue.waiters.pop(submission, ()):
                self._release(waiter)
        yield
