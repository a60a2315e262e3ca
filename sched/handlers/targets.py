"""Visits the jobs that a request names, however many they are, one step for each.

Events come between the steps, so each record is looked up when its turn comes. Tasks may have left a record by then, to
start or to wait by themselves. Their new records are then visited too, so no task is missed, and none is met twice.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.sched.lifecycle import arrays
from batchyard.sched.model.job import Identity, Job, JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, JobErrors, Refusal, Refused
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_UNKNOWN_JOB = Refusal(BAD_JOB)

JobCallback = Callable[[Job, JobRef], None]  # it gets the part of the target that names the job, and may raise Refused


@dataclass(slots=True)
class _Target:
    """A target fails only if none of its jobs could be acted on, since some tasks of an array may have finished."""

    ref: JobRef
    succeeded: bool = False
    refusal: Refusal | None = None  # the first

    def refuse(self, refused: Refused) -> None:
        self.refusal = self.refusal or Refusal(refused.message, refused.detail)


def split_reference(cluster: ClusterState, ref: JobRef) -> Iterator[JobRef]:
    """One or more references that together name the same tasks, and that are each quick to look up."""
    if not (ref.tasks and ref.id in cluster.arrays and ranges.is_well_formed(ref.tasks)):
        yield ref
        return
    _, last_task, _ = cluster.jobs[ref.id].spec.array[-1]
    first_task, _, _ = ref.tasks[0]
    for tasks in ranges.chunks(ref.tasks, max(first_task, last_task), ranges.MAX_SPANS):
        yield replace(ref, tasks=tasks)


class JobVisitor:
    """One request's visit to its targets."""

    def __init__(self, cluster: ClusterState, caller: Identity, action: JobCallback) -> None:
        self._cluster, self._caller, self._action = cluster, caller, action
        self._failures: list[tuple[JobRef, Refusal]] = []

    def each_record(self, refs: Sequence[JobRef]) -> Work[JobErrors]:
        """In the order given. An array's pending tasks stay in one record."""
        for ref in refs:
            target = _Target(ref)
            for job, piece in self._records(ref):
                if job:
                    self._act(target, job, piece)
                yield
            self._conclude(target)
        return JobErrors(tuple(self._failures))

    def each_task(self, refs: Sequence[JobRef]) -> Work[JobErrors]:
        """In the order given. Each pending task that is named gets a record of its own."""
        for ref in refs:
            target = _Target(ref)
            for job, piece in self._records(ref):
                if job and job.pending_tasks and piece.tasks and piece.step is None and not job.finished:
                    yield from self._split_and_act(target, job, piece)
                elif job:
                    self._act(target, job, piece)
                yield
            self._conclude(target)
        return JobErrors(tuple(self._failures))

    def pending_first(self, refs: Sequence[JobRef]) -> Work[JobErrors]:
        """For cancelling, in an order that lets none of the targets start because another has ended.

        Jobs that wait for others go first, from the last named, since a job depends on earlier ones. The other pending
        jobs follow, and then those that run, whose nodes they would take.
        """
        targets = []
        for ref in reversed(refs):
            targets.append(target := _Target(ref))
            for job, piece in self._records(ref):
                if job and job.state is JobState.PENDING and job.unmet_dependencies.items:
                    self._act(target, job, piece)
                yield
        targets.reverse()
        running: list[tuple[_Target, int, JobRef]] = []
        for target in targets:
            for job, piece in self._records(target.ref):
                if job and job.state is JobState.PENDING:
                    self._act(target, job, piece)
                elif job:
                    running.append((target, job.id, piece))
                yield
        for target, job_id, piece in running:
            if job := self._cluster.jobs.get(job_id):
                self._act(target, job, piece)
            yield
        for target in targets:
            self._conclude(target)
            yield
        return JobErrors(tuple(self._failures))

    def _records(self, ref: JobRef) -> Iterator[tuple[Job | None, JobRef]]:
        """None stands for a look-up that found nothing, and still took its time."""
        for piece in split_reference(self._cluster, ref):
            if not (found := arrays.find(self._cluster, piece)):
                yield None, piece
            yield from self._in_turn(found, piece)

    def _in_turn(self, found: list[Job], piece: JobRef) -> Iterator[tuple[Job | None, JobRef]]:
        cluster = self._cluster
        listed_tasks = {job.id: job.pending_tasks for job in found if job.pending_tasks}
        for job_id, tasks in listed_tasks.items():
            job = cluster.jobs.get(job_id)
            if job and job.pending_tasks == tasks:
                yield job, piece
                continue
            named = ranges.split_by(tasks, piece.tasks)[0] if piece.tasks else tasks
            parts = split_reference(cluster, JobRef(found[0].array_id, named))
            heirs = {heir.id: heir for part in parts for heir in arrays.find(cluster, part)}
            yield from self._in_turn(list(heirs.values()), piece)
        for job in found:
            if job.id not in listed_tasks:
                yield cluster.jobs.get(job.id), piece

    def _split_and_act(self, target: _Target, head: Job, piece: JobRef) -> Work[None]:
        cluster = self._cluster
        named, _ = ranges.split_by(head.pending_tasks, piece.tasks)
        try:
            cluster.auth.require_manager(self._caller, head)
            arrays.require_queue_space(cluster, ranges.count(named))
        except Refused as refused:
            target.refuse(refused)
            return
        for task in ranges.members(named):
            if job := self._task(head.array_id, task):
                self._act(target, job, piece)
            yield

    def _task(self, array_id: int, task: int) -> Job | None:
        """The task's own record. It may have started, or been cancelled, since the request named it."""
        for job in arrays.find(self._cluster, JobRef(array_id, ((task, task, 1),))):
            return arrays.split_task(self._cluster, job, task) if job.pending_tasks and not job.finished else job
        return None

    def _act(self, target: _Target, job: Job, piece: JobRef) -> None:
        try:
            self._cluster.auth.require_manager(self._caller, job)
            self._action(job, piece)
        except Refused as refused:
            target.refuse(refused)
        else:
            target.succeeded = True

    def _conclude(self, target: _Target) -> None:
        if not target.succeeded:
            self._failures.append((target.ref, target.refusal or _UNKNOWN_JOB))
