"""Which of a user's jobs follow a rerun because they depend on it, and which still cannot start.

Method. The history gives the jobs that are pending, or were cancelled for their dependency, and the latest run of each
job that those name. A dependent *follows* if it names a job that runs again and its list can then be met. It is
*blocked* if it names one and the list still cannot be met. A cancelled job that follows is revived, and so runs again
itself; this repeats until no more are revived. Under aftercorr, each task of an array is judged by itself.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.client.rpc_client import RpcClient
from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import SINGLETON, Dependencies, Dependency
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import Job, JobRef, JobState

_TaskId = int | None  # None for a job that is no array


class BlockedJob(NamedTuple):
    job: Job
    by: JobRef  # the job or tasks that have ended in a way that its dependency does not accept


class Dependents(NamedTuple):
    """A record of several tasks is cut down to those that are meant."""

    to_revive: list[Job]
    waiting: list[Job]  # pending
    blocked: list[BlockedJob]  # pending, cancelled, or among the jobs that are rerun


def find_dependents(client: RpcClient, rerun: list[Job]) -> Dependents:
    """`rerun` has the finished records that are to run again, each with the spec of its next run."""
    candidates = _candidates(client, rerun)
    parents = _Parents(client, {item.job for job in rerun + candidates for item in job.spec.dependencies.items})
    for job in rerun:
        parents.add_rerun(job)

    _revive([job for job in candidates if job.finished], parents)

    dependents = Dependents([], [], [])
    for job in rerun:
        dependents.blocked.extend(BlockedJob(part.job, part.blocker) for part in parents.divide(job) if part.blocker)
    for job in candidates:
        following = dependents.to_revive if job.finished else dependents.waiting
        for part in parents.divide(job):
            if part.names_rerun and part.blocker:
                dependents.blocked.append(BlockedJob(part.job, part.blocker))
            elif part.names_rerun:
                following.append(part.job)
    return dependents


def _revive(cancelled: list[Job], parents: "_Parents") -> None:
    """Count those that follow among the jobs that run again."""
    has_revived_more = True
    while has_revived_more:
        has_revived_more = False
        for job in cancelled:
            for part in parents.divide(job):
                if part.names_rerun and not part.blocker and not parents.is_rerun(part.job):
                    parents.add_rerun(part.job)
                    has_revived_more = True


def _candidates(client: RpcClient, rerun: list[Job]) -> list[Job]:
    """The jobs that name one of these or a task of its array, and those behind the cancelled ones. Oldest first."""
    runs = rerun
    if any(job.run for job in rerun):
        runs = client.list_jobs(ListJobHistory(tuple(by_submission(rerun)), every_run=True, steps=False)).jobs
    query = ListJobHistory(uids=(rerun[0].owner.uid,), since=min(job.submit_time for job in runs), steps=False)
    children: dict[int, list[Job]] = {}  # by the id that their dependencies name
    for page in client.history_pages(query):
        for job in page.jobs:
            if job.state is JobState.PENDING or job.was_cancelled_for_dependency:
                for parent_id in {item.job for item in job.spec.dependencies.items} - {SINGLETON.job}:
                    children.setdefault(parent_id, []).append(job)

    rerun_ids = {job.id for job in rerun}
    found: dict[int, Job] = {}
    to_visit = list(rerun)
    for parent in to_visit:
        for job in children.pop(parent.id, []) + children.pop(parent.array_id, []):
            if job.id not in found and job.id not in rerun_ids:
                found[job.id] = job
                if job.finished:
                    to_visit.append(job)
    return sorted(found.values(), key=lambda job: job.array_id or job.id)


def by_submission(jobs: Iterable[Job]) -> dict[int, list[Job]]:
    """By the id of the job, or of its array."""
    groups: dict[int, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.array_id or job.id, []).append(job)
    return groups


@dataclass
class _Submission:
    """The tasks of one array, or one job, as they will be once the rerun has been sent."""

    id: int
    tasks: set[_TaskId] = field(default_factory=set)
    failed: set[_TaskId] = field(default_factory=set)
    completed: set[_TaskId] = field(default_factory=set)
    rerun: set[_TaskId] = field(default_factory=set)


class _Verdict(NamedTuple):
    names_rerun: bool
    blocker: JobRef | None


class _Part(NamedTuple):
    job: Job
    names_rerun: bool
    blocker: JobRef | None


class _Parents:
    def __init__(self, client: RpcClient, ids: set[int]) -> None:
        ids = ids - {SINGLETON.job}
        jobs = client.list_jobs(ListJobHistory(tuple(ids), steps=False)).jobs if ids else []
        self._submissions: dict[int, _Submission] = {}
        self._tasks_by_own_id = {job.id: job for job in jobs if job.array_id not in (0, job.id)}
        for job in jobs:
            submission = self._submission_of(job)
            submission.tasks.update(_task_ids(job))
            if job.finished:
                ended_alike = submission.failed if job.failed else submission.completed
                ended_alike.update(_task_ids(job))

    def _submission_of(self, job: Job) -> _Submission:
        submission_id = job.array_id or job.id
        return self._submissions.setdefault(submission_id, _Submission(submission_id))

    def add_rerun(self, job: Job) -> None:
        submission = self._submission_of(job)
        submission.rerun.update(_task_ids(job))
        submission.failed.difference_update(_task_ids(job))
        submission.completed.difference_update(_task_ids(job))

    def is_rerun(self, job: Job) -> bool:
        return self._submission_of(job).rerun.issuperset(_task_ids(job))

    def divide(self, job: Job) -> Iterator[_Part]:
        """The record, or its parts if its tasks differ in their verdicts."""
        dependencies = job.spec.dependencies
        if not job.pending_tasks or all(item.kind != "aftercorr" for item in dependencies.items):
            verdict = self._judge(dependencies, job.task_id)
            yield _Part(job, verdict.names_rerun, verdict.blocker)
            return
        tasks_by_verdict: dict[_Verdict, list[int]] = {}
        for task in ranges.members(job.pending_tasks):
            tasks_by_verdict.setdefault(self._judge(dependencies, task), []).append(task)
        for verdict, tasks in tasks_by_verdict.items():
            part = replace(job, pending_tasks=ranges.parse_ranges(ranges.format_ids(tasks)))
            yield _Part(part, verdict.names_rerun, verdict.blocker)

    def _judge(self, dependencies: Dependencies, own_task: _TaskId) -> _Verdict:
        verdicts = [self._judge_item(item, own_task) for item in dependencies.items]
        blockers = [verdict.blocker for verdict in verdicts if verdict.blocker]
        has_unblocked_alternative = dependencies.any and len(blockers) < len(verdicts)
        blocker = blockers[0] if blockers and not has_unblocked_alternative else None
        return _Verdict(any(verdict.names_rerun for verdict in verdicts), blocker)

    def _judge_item(self, item: Dependency, own_task: _TaskId) -> _Verdict:
        if named := self._tasks_by_own_id.get(item.job):
            item = Dependency(item.kind, named.array_id, named.task_id)
        parent = self._submissions.get(item.job)
        if not parent:  # singleton, or a job of which there is no record
            return _Verdict(names_rerun=False, blocker=None)
        task = own_task if item.kind == "aftercorr" else item.task
        if task is None or task not in parent.tasks:
            reference = JobRef(parent.id)
            names_rerun = bool(parent.rerun)
            has_failed = bool(parent.failed)
            has_completed = len(parent.completed) == len(parent.tasks)
        else:
            reference = JobRef(parent.id, ((task, task, 1),))
            names_rerun = task in parent.rerun
            has_failed = task in parent.failed
            has_completed = task in parent.completed
        needs_success = item.kind in ("afterok", "aftercorr")
        needs_failure = item.kind == "afternotok"
        is_blocked = (needs_success and has_failed) or (needs_failure and has_completed)
        return _Verdict(names_rerun, reference if is_blocked else None)


def _task_ids(job: Job) -> Iterable[_TaskId]:
    return ranges.members(job.tasks) if job.array_id else [None]
