"""`sbatch --retry` in the core: which ends are retried, when, and with what."""

import pytest
from simulation.accounting_rig import ANN
from simulation.test_dependencies import FAILURE, NEVER, DependencyRig

from batchyard.sched.model import calls
from batchyard.sched.model.calls import SignalScope
from batchyard.sched.model.job import SUCCESS, Exit, JobState
from batchyard.sched.model.replies import JobEnded
from batchyard.sched.model.retry import RetryCause, RetryPolicy
from batchyard.sched.model.step import BATCH_STEP, OUT_OF_MEMORY


def time_out(rig, job):
    rig.wait(rig.cluster.jobs[job].time_limit_end - rig.now)
    rig.finish(job, Exit(0, 15))


def lose_node(rig, job):
    rig.end(*next(iter(rig.running)), lost=True)


ENDS = {
    RetryCause.FAILURE: (lambda rig, job: rig.finish(job, FAILURE), JobState.FAILED),
    RetryCause.OUT_OF_MEMORY: (lambda rig, job: rig.finish(job, OUT_OF_MEMORY), JobState.OUT_OF_MEMORY),
    RetryCause.TIMEOUT: (time_out, JobState.TIMEOUT),
    RetryCause.NODE_FAILURE: (lose_node, JobState.NODE_FAIL),
}


@pytest.mark.parametrize("cause", RetryCause)
@pytest.mark.parametrize("retried_cause", RetryCause)
def test_only_the_named_ends_are_retried(cause, retried_cause):
    rig = DependencyRig()
    job = rig.add(retry=RetryPolicy(1, (retried_cause,)), time_limit=60, requeue=False)
    end, state = ENDS[cause]
    end(rig, job)
    if cause is retried_cause:
        assert rig.status(job) == "BeginTime"
        rig.wait(4)
        end(rig, job)
    assert rig.status(job) is state


def test_the_backoff_doubles_and_survives_a_restart():
    rig = DependencyRig()
    job = rig.add(retry=RetryPolicy(3))
    for backoff in (4, 8, 16):
        rig.finish(job, FAILURE)
        rig.restart()
        rig.wait(backoff - 0.5)
        assert rig.status(job) == "BeginTime"
        rig.wait(0.5)
        assert rig.status(job) is JobState.RUNNING
    rig.finish(job, FAILURE)
    assert rig.status(job) is JobState.FAILED


@pytest.mark.parametrize("array", ["", "0-0"])
@pytest.mark.parametrize("last_exit", [SUCCESS, Exit(4)])
def test_others_see_only_the_last_result(array, last_exit):
    rig = DependencyRig()
    job = rig.add(array=array, retry=RetryPolicy(1), mail_types=("BEGIN", "END", "FAIL", "REQUEUE"))
    dependents = [rig.add(f"{kind}:{job}") for kind in ("afterok", "afternotok", "afterany")]
    answers = rig.call(calls.WaitForJob(job))
    rig.finish(job, FAILURE)
    rig.wait(4)
    assert [rig.status(each) for each in dependents] == ["Dependency"] * 3
    assert not answers
    rig.finish(job, last_exit)
    assert answers == [JobEnded(last_exit)]
    assert rig.mails == [(job, "Began"), (job, "Failed" if last_exit.code else "Ended")]
    expected = [NEVER, "RUNNING", "RUNNING"] if last_exit.code else ["RUNNING", NEVER, "RUNNING"]
    assert [rig.status(each) for each in dependents] == expected


@pytest.mark.parametrize(
    "step, signal", [(None, None), (None, 9), (None, 15), (None, 2), (BATCH_STEP, None), (BATCH_STEP, 9)]
)
def test_a_job_that_scancel_ends_is_not_retried(step, signal):
    rig = DependencyRig()
    job = rig.add(retry=RetryPolicy(3))
    rig.call(calls.KillJobs((calls.JobRef(job, step=step),), signal, SignalScope.FULL), ANN)
    rig.restart()
    rig.finish(job, Exit(0, signal or 15))
    assert rig.cluster.jobs[job].finished


@pytest.mark.parametrize("hooks", [False, True])
def test_a_job_can_be_cancelled_between_its_runs(hooks):
    rig = DependencyRig(hooks=hooks)
    job = rig.add(retry=RetryPolicy(3))
    while not (script := [each for each in rig.running if each[1].step == BATCH_STEP]):
        rig.end(*next(iter(rig.running)))
    rig.end(*script[0], exit=FAILURE)
    rig.cancel(job)
    rig.finish(job)
    rig.wait(30)
    assert rig.status(job) is JobState.CANCELLED


def test_retries_do_not_use_up_the_requeues_after_faults():
    rig = DependencyRig(max_batch_requeue=1)
    job = rig.add(retry=RetryPolicy(2))
    for _ in range(2):
        rig.finish(job, FAILURE)
        rig.wait(10)
    lose_node(rig, job)
    assert not rig.cluster.jobs[job].held


def grown(rig, end, read, **fields):
    job = rig.add(retry=RetryPolicy(3, memory_growth=2, time_growth=1.5), **fields)
    values = []
    for _ in range(3):
        end(rig, job)
        rig.wait(20)
        assert rig.status(job) is JobState.RUNNING
        values.append(read(rig.cluster.jobs[job].spec))
    return values


@pytest.mark.parametrize(
    "commands, fields, expected",
    [
        ((), {"mem_per_node": 1500}, [3000, 6000, 8000]),  # which is all that a node has
        ((), {"mem_per_cpu": 700, "cpus_per_task": 4}, [1400, 2000, 2000]),
        (("modify qos normal set MaxTRES=mem=5000M",), {"mem_per_node": 1500}, [3000, 5000, 5000]),
    ],
)
def test_memory_grows_as_far_as_the_job_could_start(commands, fields, expected):
    rig = DependencyRig(*commands, select="cr_cpu_memory", enforce=("limits", "qos") if commands else ())
    owner_commands = ("add account lab", "add user ann account=lab") if commands else ()
    rig.manage(*owner_commands)
    run_out, _ = ENDS[RetryCause.OUT_OF_MEMORY]
    assert grown(rig, run_out, lambda spec: spec.request.mem_per_node or spec.request.mem_per_cpu, **fields) == expected


def test_time_grows_in_whole_minutes_up_to_the_partitions_limit():
    rig = DependencyRig(partition={"max_time": 600})
    assert grown(rig, time_out, lambda spec: spec.time_limit, time_limit=180) == [300, 480, 600]


def test_only_what_ran_out_grows():
    rig = DependencyRig(select="cr_cpu_memory")
    fail, _ = ENDS[RetryCause.FAILURE]
    sizes = grown(rig, fail, lambda spec: (spec.time_limit, spec.request.mem_per_node), time_limit=60, mem_per_node=10)
    assert sizes == [(60, 10)] * 3


def test_a_job_that_could_not_meet_its_deadline_keeps_its_result():
    rig = DependencyRig()
    job = rig.add(retry=RetryPolicy(1), time_limit=60, deadline=rig.now + 100)
    time_out(rig, job)
    assert rig.status(job) is JobState.TIMEOUT


@pytest.mark.parametrize(
    "policy", [RetryPolicy(101), RetryPolicy(1, time_growth=0.5), RetryPolicy(1, (), float("nan"))]
)
def test_the_controller_checks_a_policy(policy):
    assert isinstance(DependencyRig().add(retry=policy), str)
