"""Reruns in the core: the same whether a job is in memory or has been purged, and followed by its dependents."""

import random

import pytest
from msgspec.structs import replace
from simulation.accounting_rig import ANN, BOB
from simulation.rig import ROOT
from simulation.test_dependencies import FAILURE, NEVER, DependencyRig, disruptions

from batchyard.conf.values import ranges
from batchyard.sched.model import events
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.job import SUCCESS, JobState
from batchyard.sched.model.replies import Done
from batchyard.sched.model.rerun import EndedRun, RecalledJobs, RerunJobs
from batchyard.sched.model.spec_fields import with_spec_fields

PAYLOAD = (b"program", b"environment", b"script")


class RerunRig(DependencyRig):
    def records(self, name):
        ref = self.ref(name)
        named = [job for job in self.stored_jobs().values() if (job.array_id or job.id) == ref.id]
        return [job for job in named if not ref.tasks or ranges.split_by(job.tasks, ref.tasks)[0]]

    def request(self, name, **fields):
        jobs = [job for job in self.records(name) if job.finished]
        runs = tuple(EndedRun(job.id, job.run, self.ref(name).tasks) for job in jobs)
        return RerunJobs(runs, with_spec_fields(jobs[0].spec, {"hold": False} | fields))

    def send(self, rpc, caller=ANN):
        purged = {job_id: job for job_id, job in self.stored_jobs().items() if job_id not in self.cluster.jobs}
        array_id = self.stored_jobs()[rpc.runs[0].job].array_id
        wanted = {run.job for run in rpc.runs} | {array_id}
        others = (job for job in purged.values() if array_id and job.array_id == array_id and job.id not in wanted)
        jobs = tuple(replace(purged[job_id]) for job_id in sorted(wanted & purged.keys()))
        rpc_id = next(self._numbers)
        recalled = RecalledJobs(jobs, any(job.failed for job in others))
        self.handle(events.RpcReceived(rpc_id, caller, rpc, PAYLOAD, recalled))
        (answer,) = self.replies[rpc_id]
        return answer

    def rerun(self, name, **fields):
        assert self.send(self.request(name, **fields)) == Done()


@disruptions
def test_a_dependent_follows_the_rerun_of_its_parent(disruption):
    rig = RerunRig()
    parent = rig.add(requeue=False)
    child = rig.add(f"afterok:{parent}")
    rig.finish(parent, FAILURE)
    disruption(rig)
    rig.rerun(parent, time_limit=120)
    assert (rig.status(parent), rig.status(child)) == (JobState.RUNNING, "Dependency")
    assert (rig.cluster.jobs[parent].run, rig.cluster.jobs[parent].time_limit) == (1, 120)
    rig.finish(parent)
    assert rig.status(child) is JobState.RUNNING


@disruptions
def test_an_array_has_failed_until_each_failed_task_has_been_rerun(disruption):
    rig = RerunRig()
    sweep = rig.add(array="0-3")
    report = rig.add(f"afterok:{sweep}")
    paired = rig.add(f"aftercorr:{sweep}", array="0-3")
    rig.end_jobs(f"{sweep}_0")
    rig.end_jobs(sweep, FAILURE)
    for task, expected in ((2, NEVER), (3, NEVER), (1, JobState.RUNNING)):  # task 3 has the array's own record
        disruption(rig)
        rig.rerun(f"{sweep}_{task}")
        assert (rig.status(report), rig.status(f"{paired}_{task}")) == ("Dependency", "Dependency")
        rig.end_jobs(f"{sweep}_{task}")
        assert (rig.status(report), rig.status(f"{paired}_{task}")) == (expected, JobState.RUNNING)


@disruptions
@pytest.mark.parametrize("cancelled", ["_1-4", ""])
def test_some_tasks_of_a_cancelled_range(disruption, cancelled):
    rig = RerunRig()
    sweep = rig.add(array="0-5", hold=True)
    rig.cancel(f"{sweep}{cancelled}")
    disruption(rig)
    request = rig.request(f"{sweep}_2-3")
    for _ in range(2):  # a repeated RPC changes nothing
        assert rig.send(request) == Done()
        assert rig.tasks(sweep)[JobState.RUNNING] == "2-3"
    left = [job for job in rig.records(sweep) if job.state is JobState.CANCELLED]
    assert ranges.format_ids(task for job in left for task in ranges.members(job.tasks)) == (
        "1,4" if cancelled else "0-1,4-5"
    )


@disruptions
def test_a_rerun_waits_for_its_own_dependencies_again(disruption):
    rig = RerunRig()
    parent = rig.add()
    child = rig.add(f"afterok:{parent}")
    rig.finish(parent)
    rig.finish(child)
    disruption(rig)
    rig.rerun(parent)
    rig.rerun(child)
    assert rig.status(child) == "Dependency"


def test_a_rerun_queues_behind_the_jobs_that_came_before_it():
    rig = RerunRig()
    alone = {"nodelist": ("a",), "exclusive": "NODE"}
    oldest, running, earlier = (rig.add(**alone) for _ in range(3))
    rig.finish(oldest, FAILURE)
    rig.rerun(oldest)
    later = rig.add(**alone)
    for ending, starting in ((running, earlier), (earlier, oldest), (oldest, later)):
        rig.finish(ending)
        assert rig.status(starting) is JobState.RUNNING


@disruptions
def test_a_rerun_is_checked_like_a_submission(disruption):
    rig = RerunRig("add account lab", "add user ann account=lab MaxSubmitJobs=3", enforce=("associations", "limits"))
    sweep = rig.add(array="0-2")
    rig.end_jobs(sweep, FAILURE)
    rig.add()
    disruption(rig)
    assert rig.send(rig.request(sweep)).detail == "AssocMaxSubmitJobLimit"
    assert "not available" in rig.send(rig.request(f"{sweep}_0", min_cpus=9)).message
    assert "denied" in rig.send(rig.request(f"{sweep}_0", nice=-1)).message
    for caller in (BOB, ROOT):
        assert "denied" in rig.send(rig.request(f"{sweep}_0"), caller).message
    assert all(job.run == 0 for job in rig.records(sweep))
    rig.rerun(f"{sweep}_0-1")


def test_a_rerun_does_not_lift_an_administrators_hold():
    rig = RerunRig()
    job = rig.add(hold=True)
    rig.act(JobAction.HOLD, rig.cluster.jobs[job])
    rig.cancel(job)
    rig.purge()
    rig.rerun(job)
    assert rig.status(job) == "JobHeldAdmin"


def test_a_restored_head_adds_no_usage_after_a_restart():
    rig = RerunRig("add account lab", "add user ann account=lab", decay_half_life=0)
    sweep = rig.add(array="0-1")
    rig.wait(100)
    rig.end_jobs(sweep, FAILURE)
    rig.purge()
    rig.rerun(f"{sweep}_0", hold=True)
    before = rig.shares()["ann"]
    rig.restart()
    assert rig.shares()["ann"] == before


@pytest.mark.parametrize("seed", range(8))
def test_a_report_runs_only_once_every_task_has_succeeded(seed):
    rng, rig = random.Random(seed), RerunRig()
    sweep = rig.add(array="0-5", array_throttle=2)
    report = rig.add(f"afterok:{sweep}")
    while rig.status(report) is not JobState.RUNNING:
        failed = [task for job in rig.records(sweep) if job.failed for task in ranges.members(job.tasks)]
        pending = [job for job in rig.records(sweep) if job.state is JobState.PENDING]
        roll = rng.random()
        if roll < 0.3 and failed:
            rig.rerun(f"{sweep}_{ranges.format_ids(rng.sample(failed, rng.randint(1, len(failed))))}")
        elif roll < 0.4 and pending:
            rig.cancel(f"{sweep}_{ranges.format_ranges(rng.choice(pending).tasks)}")
        elif roll < 0.6:
            rng.choice([rig.purge, rig.restart])()
        elif rig.running:
            rig.end(*rng.choice(list(rig.running)), exit=rng.choice([SUCCESS, FAILURE]))
        records = rig.records(sweep)
        assert sorted(task for job in records for task in ranges.members(job.tasks)) == list(range(6))
        if not all(job.finished for job in records):
            assert rig.status(report) == "Dependency"
        else:
            assert rig.status(report) == (NEVER if any(job.failed for job in records) else JobState.RUNNING)
