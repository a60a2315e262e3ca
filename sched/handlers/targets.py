"""Applies an action to the jobs that an RPC names, however many they are, with one step of work for each.

A target is one JobRef of the RPC. Other events come between the steps, so each record is looked up when its turn comes.
By then, tasks may have left a meta record, to start or to wait by themselves. Their new records are visited instead.

Invariant: no task of a target is missed, and none is visited twice.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.conf.values import ranges
from batchyard.sched.lifecycle import arrays
from batchyard.sched.lifecycle.lookup import find_jobs
from batchyard.sched.model.job import Identity, Job, JobRef, JobState
from batchyard.sched.model.replies import ALREADY_DONE, BAD_JOB, JobErrors, Refusal, Refused
from batchyard.sched.model.step import EXTERN_STEP, HOOKS, Step, names_step, step_number
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.slicing import Work

_UNKNOWN_JOB = Refusal(BAD_JOB)

# The action gets a job, and the part of the target that names it. It may raise Refused.
JobCallback = Callable[[Job, JobRef], None]


@dataclass(slots=True)
class _TargetResult:
    """A target fails only if none of its jobs could be acted on, since some tasks of an array may have finished."""

    ref: JobRef
    succeeded: bool = False
    first_refusal: Refusal | None = None
    refused_tasks: dict[str, list[ranges.Range]] = field(default_factory=dict)  # by the refusal's message

    def record_refusal(self, refused: Refused, tasks: ranges.Ranges = ()) -> None:
        if not self.first_refusal:
            self.first_refusal = Refusal(refused.message, refused.detail)
        if tasks:
            self.refused_tasks.setdefault(refused.message, []).extend(tasks)

    def task_failures(self) -> Iterator[tuple[JobRef, Refusal]]:
        for message, tasks in self.refused_tasks.items():
            yield JobRef(self.ref.id, tuple(sorted(tasks))), Refusal(message)


class _PostponedJob(NamedTuple):
    target: _TargetResult
    job_id: int
    ref: JobRef


def find_running_steps(cluster: ClusterState, job: Job, step_id: int) -> list[Step]:
    """The step that a target names, or its components. Users cannot name a prolog, an epilog or the extern step."""
    running = cluster.allocations[job.id].steps if job.holds_nodes and step_id not in (*HOOKS, EXTERN_STEP) else {}
    if step_id in running:
        return [running[step_id]]
    if components := [step for step in running.values() if names_step(step_id, step.id)]:
        return components
    has_existed = 0 <= step_number(step_id) < job.next_step_id
    raise Refused(ALREADY_DONE if has_existed else BAD_JOB)


def split_reference(cluster: ClusterState, ref: JobRef) -> Iterator[JobRef]:
    """One or more references that together name the same tasks, and that are each quick to look up."""
    if not (ref.tasks and ref.id in cluster.arrays and ranges.is_well_formed(ref.tasks)):
        yield ref
        return
    _, last_task_of_array, _ = cluster.jobs[ref.id].spec.array[-1]
    first_named_task, _, _ = ref.tasks[0]
    for tasks in ranges.chunks(ref.tasks, max(first_named_task, last_task_of_array), ranges.MAX_SPANS):
        yield replace(ref, tasks=tasks)


class JobVisitor:
    """Applies one RPC's action to its targets. A job that the caller may not manage is refused."""

    def __init__(self, cluster: ClusterState, caller: Identity, action: JobCallback) -> None:
        self._cluster = cluster
        self._caller = caller
        self._action = action
        self._failures: list[tuple[JobRef, Refusal]] = []

    def each_record(self, refs: Sequence[JobRef]) -> Work[JobErrors]:
        """Visit the targets in the order given. An array's pending tasks stay in their meta record."""
        for target in map(_TargetResult, refs):
            for job, ref in self._records_of(target.ref):
                if job:
                    self._apply(target, job, ref)
                yield
            self._record_result(target)
        return JobErrors(tuple(self._failures))

    def each_task(self, refs: Sequence[JobRef]) -> Work[JobErrors]:
        """Visit the targets in the order given. Each pending task that is named gets a record of its own."""
        task_failures: list[tuple[JobRef, Refusal]] = []
        for target in map(_TargetResult, refs):
            for job, ref in self._records_of(target.ref):
                if job and job.pending_tasks and ref.tasks and ref.step is None and not job.finished:
                    yield from self._split_and_apply(target, job, ref)
                elif job:
                    self._apply(target, job, ref)
                yield
            self._record_result(target)
            task_failures += target.task_failures()
        return JobErrors(tuple(self._failures), tuple(task_failures))

    def each_record_pending_first(self, refs: Sequence[JobRef]) -> Work[JobErrors]:
        """Visit the targets in an order for cancelling, which lets none of them start because another has ended.

        Jobs with dependencies go first, from the last named, since a job depends on earlier ones. The other pending
        jobs follow, and then those that have started, whose nodes they would take.
        """
        targets = []
        for target in map(_TargetResult, reversed(refs)):
            targets.append(target)
            for job, ref in self._records_of(target.ref):
                if job and job.state is JobState.PENDING and job.unmet_dependencies.items:
                    self._apply(target, job, ref)
                yield
        targets.reverse()

        not_pending = []
        for target in targets:
            for job, ref in self._records_of(target.ref):
                if job and job.state is JobState.PENDING:
                    self._apply(target, job, ref)
                elif job:
                    not_pending.append(_PostponedJob(target, job.id, ref))
                yield

        for postponed in not_pending:
            if job := self._cluster.jobs.get(postponed.job_id):
                self._apply(postponed.target, job, postponed.ref)
            yield

        for target in targets:
            self._record_result(target)
            yield
        return JobErrors(tuple(self._failures))

    def _records_of(self, target: JobRef) -> Iterator[tuple[Job | None, JobRef]]:
        """Each record, with the part of the target that names it. A look-up that finds nothing is a step too."""
        for ref in split_reference(self._cluster, target):
            found = find_jobs(self._cluster, ref)
            if not found:
                yield None, ref
            for job in self._current_records(found, ref):
                yield job, ref

    def _current_records(self, found: list[Job], ref: JobRef) -> Iterator[Job | None]:
        """The records that have the tasks of those found, as they are when their turn comes. Meta records go first."""
        cluster = self._cluster
        tasks_when_found = {job.id: job.pending_tasks for job in found if job.pending_tasks}
        for job_id, tasks in tasks_when_found.items():
            meta = cluster.jobs.get(job_id)
            if meta and meta.pending_tasks == tasks:
                yield meta
                continue
            if ref.tasks:
                tasks, _ = ranges.split_by(tasks, ref.tasks)
            parts = split_reference(cluster, JobRef(found[0].array_id, tasks))
            successors = {job.id: job for part in parts for job in arrays.find(cluster, part)}
            yield from self._current_records(list(successors.values()), ref)
        for job in found:
            if job.id not in tasks_when_found:
                yield cluster.jobs.get(job.id)

    def _split_and_apply(self, target: _TargetResult, meta: Job, ref: JobRef) -> Work[None]:
        named_tasks, _ = ranges.split_by(meta.pending_tasks, ref.tasks)
        try:
            self._cluster.auth.require_manager(self._caller, meta)
            arrays.require_queue_space(self._cluster, ranges.count(named_tasks))
        except Refused as refused:
            target.record_refusal(refused, named_tasks)
            return
        for task in ranges.members(named_tasks):
            if job := self._own_record(meta.array_id, task):
                self._apply(target, job, ref)
            yield

    def _own_record(self, array_id: int, task: int) -> Job | None:
        """Split the task off, unless it has started or been cancelled since the RPC named it."""
        found = arrays.find(self._cluster, JobRef(array_id, ((task, task, 1),)))
        if not found:
            return None
        job = found[0]
        if job.pending_tasks and not job.finished:
            return arrays.split_task(self._cluster, job, task)
        return job

    def _apply(self, target: _TargetResult, job: Job, ref: JobRef) -> None:
        try:
            self._cluster.auth.require_manager(self._caller, job)
            self._action(job, ref)
        except Refused as refused:
            target.record_refusal(refused, job.tasks if job.array_id == ref.id else ())
        else:
            target.succeeded = True

    def _record_result(self, target: _TargetResult) -> None:
        if not target.succeeded:
            self._failures.append((target.ref, target.first_refusal or _UNKNOWN_JOB))
