"""What has really happened to every job and task, however long ago, and what that means for dependencies.

A dependency that is met stays met. Where the manual leaves room, or the order of things within one event decides, an
item is possibly met before it is surely met. A job may start only in the first case, and must be woken in the second.
"""

from copy import copy
from typing import NamedTuple

from batchyard.conf.values import ranges
from batchyard.sched.model.job import JobState


class Task(NamedTuple):
    job: int  # the array's id, for a task of one
    number: int | None


class Verdict(NamedTuple):
    """Whether one item of a dependency list is met now."""

    surely: bool
    possibly: bool


def tasks_of(job):
    numbers = ranges.members(job.pending_tasks) if job.pending_tasks else [job.task_id]
    return [Task(job.array_id or job.id, number) for number in numbers]


class TaskDependencies:
    """The dependencies of one task."""

    def __init__(self, dependencies):
        self.items = dependencies.items
        self.any = dependencies.any
        self.surely = set()
        self.possibly = set()

    def is_satisfied_by(self, met):
        return bool(met) if self.any else len(met) == len(self.items)


class History:
    def __init__(self):
        self.records = {}  # the latest of each task
        self.unreleased = {}  # the dependencies of each task that may still wait for some
        self.changes = 0  # how often a job was saved

    def on_job_saved(self, job):
        record = copy(job)
        self.changes += 1
        for task in tasks_of(job):
            old = self.records.get(task)
            if not old or record.run >= old.run:
                self.records[task] = record
            if not old and job.spec.dependencies.items:
                self.unreleased[task] = TaskDependencies(job.spec.dependencies)
            elif old and task in self.unreleased and record.run and old.start_time:  # it has been released once
                del self.unreleased[task]

    def review(self, now, settled):
        """Notes the items that are met. Call this after each event."""
        for task, dependencies in list(self.unreleased.items()):
            for item in dependencies.items:
                if item not in dependencies.surely:
                    surely, possibly = self._evaluate(task, item, now)
                    if surely and settled:
                        dependencies.surely.add(item)
                    if possibly:
                        dependencies.possibly.add(item)
            if dependencies.is_satisfied_by(dependencies.surely):
                del self.unreleased[task]

    def surely_released(self, job):
        """Whether some task of this record waits for no other job."""
        return any(task not in self.unreleased for task in tasks_of(job))

    def possibly_released(self, job):
        unreleased = map(self.unreleased.get, tasks_of(job))
        return any(
            not dependencies or dependencies.is_satisfied_by(dependencies.possibly) for dependencies in unreleased
        )

    def _evaluate(self, task, item, now):
        if item.kind == "singleton":
            name = self.records[task].owner, self.records[task].spec.name
            unfinished = [each for each in self.records.values() if not each.finished]
            same_name = [each for each in unfinished if (each.owner, each.spec.name) == name]
            earlier = any((each.array_id or each.id) < task.job for each in same_name)
            one_runs = any(each.holds_nodes for each in same_name)
            return Verdict(surely=not earlier and not one_runs, possibly=not earlier)
        number = task.number if item.kind == "aftercorr" else item.task
        named = self.records.get(Task(item.job, number))
        parents = [named] if named else [each for key, each in self.records.items() if key.job == item.job]
        finished = all(each.finished for each in parents)
        succeeded = finished and all(each.state is JobState.COMPLETED for each in parents)
        if item.kind == "after":
            times = [each.start_time or each.end_time for each in parents]
            return Verdict(
                surely=all(times) and max(times) + item.delay <= now,
                possibly=any(times) or any(each.run for each in parents),
            )
        met = {"afterany": finished, "afternotok": finished and not succeeded}.get(item.kind, succeeded)
        return Verdict(surely=met, possibly=met)
