"""Random dependencies, with requests that arrive between the slices of the work that earlier ones left.

A job may be released only if each item it needs was met at some moment, and must be once each was met while the core
was at rest. The items are evaluated here from every task's latest record.
"""

import itertools
import random

import pytest
from sampling import sample_size
from simulation.test_dependencies import FAILURE, NEVER, DependencyRig

from batchyard.conf.values import ranges
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.job import SUCCESS, JobState

KINDS = "after", "afterany", "afterok", "afternotok", "aftercorr", "aftercorr", "singleton"
ARRAYS = "", "", "0-3", "1-5:2", "2-6"


class ObservedRig(DependencyRig):
    def __init__(self):
        self.latest = {}  # by job or array, and then by task
        self.possibly_met = set()  # the items that were met at some moment, each with its job and task
        self.surely_met = set()  # those that were met while the core was at rest
        super().__init__()

    def load(self):
        super().load()
        self.core.check_invariants = lambda: None
        self.cluster.time_slice.clock = itertools.count(0, 0.006).__next__
        save = self.cluster.mark_dirty

        def save_and_evaluate(job):
            save(job)
            self.record_latest(job)
            self.possibly_met |= self.met()

        self.cluster.mark_dirty = save_and_evaluate
        for job in self.cluster.jobs.values():
            self.record_latest(job)

    def record_latest(self, job):
        for task in ranges.members(job.tasks) if job.array_id else [None]:
            self.latest.setdefault(job.array_id or job.id, {})[task] = job

    def records(self):
        return ((job_id, task, job) for job_id, tasks in self.latest.items() for task, job in tasks.items())

    def met(self):
        return {
            (job_id, task, item)
            for job_id, task, job in self.records()
            for item in job.spec.dependencies.items
            if self.evaluate(job, task, item)
        }

    def evaluate(self, job, task, item):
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
        self.possibly_met |= met
        self.surely_met |= {
            (job_id, task, item) for job_id, task, item in met if self.latest[job_id][task].state is JobState.PENDING
        }
        for job_id, task, job in self.records():
            dependencies = job.spec.dependencies
            if not dependencies.items or (job.state is not JobState.PENDING and not job.start_time):
                continue
            enough = any if dependencies.any else all
            if not job.unmet_dependencies.items:
                assert enough((job_id, task, item) in self.possibly_met for item in dependencies.items), (
                    "released too soon"
                )
                continue
            assert not enough((job_id, task, item) in self.surely_met for item in dependencies.items), "not released"
            outstanding = self.cluster.dependencies.outstanding(job).items
            never = (all if dependencies.any else any)(self.evaluate(job, task, item) is False for item in outstanding)
            assert job.held or job.reason == (NEVER if never else "Dependency")


def name_of(rng, rig):
    job_id, task, _ = rng.choice(list(rig.records()))
    return rng.choice([job_id, f"{job_id}_{task}", f"{job_id}_{task}-{task + 2}"]) if task is not None else job_id


def submit(rng, rig):
    items = []
    for kind in rng.choices(KINDS, k=rng.randrange(4) if rig.latest else 0):
        parent = str(name_of(rng, rig)).partition("_" if kind == "aftercorr" else "-")[0]
        items.append(kind if kind == "singleton" else f"{kind}:{parent}")
    fields = {"name": rng.choice("ab"), "array_throttle": rng.choice([0, 2]), "hold": rng.random() < 0.2}
    rig.add(rng.choice(",,?").join(items), rng.choice(ARRAYS), **fields)


def end(rng, rig):
    if rig.running:
        rig.end(*rng.choice(list(rig.running)), exit=rng.choice([SUCCESS, SUCCESS, FAILURE]))


def act(rng, rig):
    action = rng.choice(
        [JobAction.HOLD, JobAction.RELEASE, JobAction.RELEASE, JobAction.REQUEUE, JobAction.REQUEUE, None]
    )
    targets = (rig.ref(name_of(rng, rig)),)
    rig.call(calls.ControlJobs(targets, action) if action else calls.KillJobs(targets))


def tick(_, rig):
    rig.handle(events.Tick())


@pytest.mark.parametrize("seed", range(sample_size(3)))
def test_jobs_are_released_by_what_happened(seed):
    rng, rig = random.Random(seed), ObservedRig()
    submit(rng, rig)
    for _ in range(25):
        for change in rng.choices([submit, end, act, tick], [2, 4, 3, 3], k=rng.randrange(1, 6)):
            change(rng, rig)
        rig.check()
        if disruption := rng.choice([None, None, None, rig.restart, rig.reconfigure, rig.purge]):
            disruption()
            rig.check()
