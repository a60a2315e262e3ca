"""Follows a pending job's dependencies back: can they still be met, and which failed jobs do they lead to?

A job may wait for one that itself waits for a job that has failed. squeue shows only Dependency for it, but it will
never start either.

Method: a breadth-first search collects the pending jobs that the job waits for. An item of a dependency list is dead
if its status is FAILED, or if it waits for a pending job that is stuck. A job is stuck if its reason is one that never
ends, or if its list is dead: by any item, or by all of them where one is enough. That is then spread from the parents
to the dependents.

Invariants: the search is bounded, and what it does not reach counts as able to start. It passes through no job that the
caller may not see.
"""

from collections import defaultdict
from itertools import islice
from typing import NamedTuple

from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import Dependency
from batchyard.conf.values.ranges import Ranges
from batchyard.sched.explain.reasons import REASONS
from batchyard.sched.lifecycle import arrays, dependency_rules
from batchyard.sched.model.explanation_text import NEVER_STARTS
from batchyard.sched.model.job import Identity, Job, JobRef, JobState
from batchyard.sched.model.reasons import NO_REASON, PendingReason
from batchyard.sched.state.cluster import ClusterState
from batchyard.sched.state.dependencies import DependencyStatus

_MAX_STEPS = 2000  # items and records
_MAX_FAILED_PARENTS = 10
_MAX_RECORDS_OF_ARRAY = 20  # of one parent array, that are looked at


class DependencyDeadEnds(NamedTuple):
    failed_parents: tuple[JobRef, ...]
    stuck_parent: Job | None  # a pending job that can never start, and so keeps this one from ever starting


class _Task(NamedTuple):
    """A pending job. For aftercorr, the tasks of one record wait for different parents."""

    record: int
    task: int | None


class DependencyDeadEndSearch:
    def __init__(self, cluster: ClusterState, caller: Identity) -> None:
        self._cluster = cluster
        self._caller = caller
        self._steps = 0
        self._failed_parents: dict[JobRef, None] = {}  # an ordered set
        self._waiting_items: dict[_Task, list[tuple[_Task, Dependency]]] = defaultdict(list)  # by their parent
        self._dead_items_needed: dict[_Task, int] = {}  # for each job that was reached to be stuck
        self._dead_items: dict[_Task, dict[Dependency, _Task | None]] = defaultdict(dict)  # each with its stuck parent

    def run(self, job: Job, task: int | None) -> DependencyDeadEnds:
        start = _Task(job.id, task)
        reached = [start]
        seen = {start}
        for dependent in reached:  # The list grows meanwhile.
            for parent in self._visit(dependent):
                if parent not in seen:
                    seen.add(parent)
                    reached.append(parent)
        self._spread([each for each in reached[1:] if self._is_stuck(each)])

        stuck_parents = [parent for parent in self._dead_items[start].values() if parent]
        is_stuck = stuck_parents and self._has_dead_list(start)
        stuck_parent = self._cluster.jobs[stuck_parents[0].record] if is_stuck else None
        return DependencyDeadEnds(tuple(self._failed_parents)[:_MAX_FAILED_PARENTS], stuck_parent)

    def _visit(self, dependent: _Task) -> list[_Task]:
        """Notes the job's dead items, and returns the pending jobs that its others wait for."""
        cluster = self._cluster
        job = cluster.jobs[dependent.record]
        unmet = cluster.dependencies.outstanding(job)
        self._dead_items_needed[dependent] = max(1, len(unmet.items)) if unmet.any else 1
        parents = []
        for item in unmet.items:
            self._steps += 1
            if self._steps > _MAX_STEPS:
                break
            if item.kind == "singleton":
                continue
            task = dependent.task if item.kind == "aftercorr" else item.task
            task = dependency_rules.named_task(cluster, Dependency(item.kind, item.job, task))
            is_dead = cluster.dependencies.item_status(job, item) is DependencyStatus.FAILED
            if is_dead:
                self._dead_items[dependent][item] = None
            if item.kind in ("afterok", "aftercorr") and (is_dead or self._has_failed_tasks(item.job, task)):
                self._failed_parents[JobRef(item.job, () if task is None else ((task, task, 1),))] = None
            for parent in self._pending_parents(item.job, task):
                self._steps += 1
                if not cluster.jobs[parent.record].spec.deadline:  # A deadline ends even a job that is stuck.
                    self._waiting_items[parent].append((dependent, item))
                parents.append(parent)
        return parents

    def _has_failed_tasks(self, job_id: int, task: int | None) -> bool:
        """A dependency on a whole array fails only once all the tasks have ended."""
        head = self._cluster.jobs.get(job_id)
        return bool(task is None and head and head.array_failed and self._cluster.auth.can_see(self._caller, head))

    def _pending_parents(self, job_id: int, task: int | None) -> list[_Task]:
        cluster = self._cluster
        if task is not None:
            records = [arrays.record_of_task(cluster, job_id, task)]
        elif array := cluster.arrays.get(job_id):
            records = [cluster.jobs[each] for each in islice(array.pending, _MAX_RECORDS_OF_ARRAY)]
        else:
            records = [cluster.jobs.get(job_id)]
        return [
            _Task(job.id, first_task(job.tasks) if task is None else task)
            for job in records
            if job and job.state is JobState.PENDING and cluster.auth.can_see(self._caller, job)
        ]

    def _has_dead_list(self, task: _Task) -> bool:
        return len(self._dead_items[task]) >= self._dead_items_needed[task]

    def _is_stuck(self, task: _Task) -> bool:
        """The reason of a job with several partitions tells of the first only."""
        job = self._cluster.jobs[task.record]
        if self._has_dead_list(task):
            return True
        if job.id in self._cluster.queue.classes_of or len(job.spec.partitions) > 1:
            return False
        reason = PendingReason.parse(job.reason)
        if reason is None:  # A limit keeps a job out of the queue only if the job alone is beyond it.
            return job.reason != NO_REASON
        return NEVER_STARTS in REASONS[reason]

    def _spread(self, stuck: list[_Task]) -> None:
        known = set(stuck)
        for parent in stuck:  # The list grows meanwhile.
            for dependent, item in self._waiting_items[parent]:
                self._dead_items[dependent].setdefault(item, parent)
                if dependent not in known and self._has_dead_list(dependent):
                    known.add(dependent)
                    stuck.append(dependent)


def first_task(tasks: Ranges) -> int | None:
    return next(ranges.members(tasks), None)
