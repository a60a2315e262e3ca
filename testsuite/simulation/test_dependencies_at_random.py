"""Random dependencies, with requests that arrive between the slices of the work that earlier ones left.

A job may be released only if each item it needs was met at some moment, and must be once each was met while the core
was at rest. The items are judged here from every task's latest record.
"""

import itertools
import random

import pytest
from simulation.test_dependencies import FAILURE, NEVER, Yard

from batchyard.conf.values import ranges
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.job import SUCCESS, JobState

KINDS = "after", "afterany", "afterok", "afternotok", "aftercorr", "aftercorr", "singleton"
ARRAYS = "", "", "0-3", "1-5:2", "2-6"


class Watched(Yard):
    def __init__(self):
        self.latest = {}  # by job or array, and then by task
        self.may, self.must = set(), set()  # the met items, each with its job and task
        super().__init__()

    def load(self):
        super().load()
        self.core.check_invariants = lambda: None
        self.cluster.time_slice.clock = itertools.count(0, 0.006).__next__
        save = self.cluster.mark_dirty

        def save_and_judge(job):
            save(job)
            self.note(job)
            self.may |= self.met()

        self.cluster.mark_dirty = save_and_judge
        for job in self.cluster.jobs.values():
            self.note(job)

    def note(self, job):
        for task in ranges.members(job.tasks) if job.array_id else [None]:
            self.latest.setdefault(job.array_id or job.id, {})[task] = job

    def records(self):
        return ((job_id, task, job) for job_id, tasks in self.latest.items() for task, job in tasks.items())

    def met(self):
        waiting = (each for each in self.records() if each[2].spec.dependencies.items)
        items = ((job_id, task, job, item) for job_id, task, job in waiting for item in job.spec.dependencies.items)
        return {(job_id, task, item) for job_id, task, job, item in items if self.judge(job, task, item)}

    def judge(self, job, task, item):
        """True if it is met, False if it cannot be, and None if it may yet."""
        if item.kind == "singleton":
            others = [(job_id, each) for job_id, _, each in self.records() if each.spec.name == job.spec.name]
            own = job.array_id or job.id
            return not any(each.holds_nodes or (job_id < own and not each.finished) for job_id, each in others) or None
        tasks = self.latest[item.job]
        named = task if item.kind == "aftercorr" and task is not None else item.task
        parents = [tasks[named]] if named in tasks else tasks.values()
        if item.kind == "after":
            return all(each.state is not JobState.PENDING for each in parents) or None
        if not all(each.finished for each in parents):
            return None
        return item.kind == "afterany" or any(each.failed for each in parents) == (item.kind == "afternotok")

    def check(self):
        self.wait(0)
        met = self.met()
        self.may |= met
        self.must |= {each for each in met if self.latest[each[0]][each[1]].state is JobState.PENDING}
        for job_id, task, job in self.records():
            needs = job.spec.dependencies
            if not needs.items or (job.state is not JobState.PENDING and not job.start_time):
                continue
            enough = any if needs.any else all
            if not job.unmet_dependencies.items:
                assert enough((job_id, task, item) in self.may for item in needs.items), "released too soon"
                continue
            assert not enough((job_id, task, item) in self.must for item in needs.items), "not released"
            left = self.cluster.dependencies.outstanding(job).items
            never = (all if needs.any else any)(self.judge(job, task, item) is False for item in left)
            assert job.held or job.reason == (NEVER if never else "Dependency")


def name_of(rng, yard):
    job_id, task, _ = rng.choice(list(yard.records()))
    return rng.choice([job_id, f"{job_id}_{task}", f"{job_id}_{task}-{task + 2}"]) if task is not None else job_id


def submit(rng, yard):
    items = []
    for kind in rng.choices(KINDS, k=rng.randrange(4) if yard.latest else 0):
        parent = str(name_of(rng, yard)).partition("_" if kind == "aftercorr" else "-")[0]
        items.append(kind if kind == "singleton" else f"{kind}:{parent}")
    fields = {"name": rng.choice("ab"), "array_throttle": rng.choice([0, 2]), "hold": rng.random() < 0.2}
    yard.add(rng.choice(",,?").join(items), rng.choice(ARRAYS), **fields)


def end(rng, yard):
    if yard.running:
        yard.end(*rng.choice(list(yard.running)), exit=rng.choice([SUCCESS, SUCCESS, FAILURE]))


def act(rng, yard):
    action = rng.choice(
        [JobAction.HOLD, JobAction.RELEASE, JobAction.RELEASE, JobAction.REQUEUE, JobAction.REQUEUE, None]
    )
    targets = (yard.ref(name_of(rng, yard)),)
    yard.call(calls.ControlJobs(targets, action) if action else calls.KillJobs(targets))


def tick(_, yard):
    yard.handle(events.Tick())


@pytest.mark.parametrize("seed", range(12))
def test_jobs_are_released_by_what_happened(seed):
    rng, yard = random.Random(seed), Watched()
    submit(rng, yard)
    for _ in range(25):
        for change in rng.choices([submit, end, act, tick], [2, 4, 3, 3], k=rng.randrange(1, 6)):
            change(rng, yard)
        yard.check()
        if upheaval := rng.choice([None, None, None, yard.restart, yard.reconfigure, yard.forget]):
            upheaval()
            yard.check()
