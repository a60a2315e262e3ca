"""--no-kill, --batch, --deadline, --time-min and --acctg-freq."""

import pytest
from simulation.accounting_rig import ANN, AccountingRig

from batchyard.sched.model import calls
from batchyard.sched.model.job import Exit, JobSpec, JobState
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import BATCH_STEP, StepSpec

HOUR = 3600


def set_down(rig, node):
    rig.call(calls.UpdateNodes((node,), state="DOWN", reason="broken"))


def batch_hosts(rig):
    return [node for node, key in rig.running if key.step == BATCH_STEP]


def test_a_no_kill_job_goes_on_with_the_nodes_that_are_left():
    rig = AccountingRig()
    job = rig.job(min_nodes=3, max_nodes=3, no_kill=True)
    rig.call(calls.CreateStep(rig.token(), job.id, StepSpec()), ANN)
    set_down(rig, "c")
    set_down(rig, "c")  # while the job still holds it
    for node, key in [each for each in rig.running if each[1].step == 0]:
        rig.end(node, key, Exit(0, 15))
    assert (job.state, job.nodes, job.leaving_nodes) == (JobState.RUNNING, ["a", "b"], ())

    rig.call(calls.CreateStep(rig.token(), job.id, StepSpec()), ANN)
    assert [node for node, key in rig.running if key.step == 1] == ["a", "b"]


def test_a_no_kill_job_outlives_a_node_that_stops_responding():
    rig = AccountingRig(node_timeout=30)
    job = rig.job(min_nodes=2, max_nodes=2, no_kill=True)
    rig.call(calls.CreateStep(rig.token(), job.id, StepSpec(no_kill=True)), ANN)
    rig.silent.add("b")
    rig.wait(60)
    assert (job.state, job.nodes, job.leaving_nodes) == (JobState.RUNNING, ["a"], ())
    assert not rig.cluster.allocations[job.id].steps[0].stop_cause


@pytest.mark.parametrize(("lost", "state"), [("a", JobState.RUNNING), ("b", JobState.NODE_FAIL)])
def test_the_script_runs_on_a_node_with_its_features_and_needs_only_that(lost, state):
    rig = AccountingRig()
    rig.call(calls.UpdateNodes(("a",), features=("slow",)))
    rig.call(calls.UpdateNodes(("b",), features=("fast",)))
    options = {"constraint": "slow|fast", "min_nodes": 2, "no_kill": True, "requeue": False}
    assert rig.job(batch_features="other", **options) == "--constraint does not name other"
    job = rig.job(batch_features="fast", **options)
    assert (job.nodes, batch_hosts(rig)) == (["a", "b"], ["b"])
    set_down(rig, lost)
    assert job.state is state


@pytest.mark.parametrize(("seconds_left", "time_limit"), [(HOUR, HOUR), (HOUR - 1, HOUR - 60), (45, 45)])
def test_a_deadline_cuts_the_time_limit_to_whole_minutes(seconds_left, time_limit):
    rig = AccountingRig()
    assert rig.job(deadline=rig.now + seconds_left).time_limit == time_limit


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"begin": 2e6, "deadline": 1.5e6}, "Incompatible begin and deadline"),
        ({"deadline": 1e6 + HOUR, "time_limit": 2 * HOUR}, "Requested time limit is invalid"),
        ({"deadline": 1e6 + HOUR, "time_min": 2 * HOUR}, "Invalid time-min"),
        ({"time_limit": 60, "time_min": 120}, "Invalid time-min"),
        ({"sample_interval": 31, "request": ResourceRequest(mem_per_node=1)}, "Invalid accounting frequency"),
        ({"sample_interval": 0, "request": ResourceRequest(mem_per_cpu=1)}, "Invalid accounting frequency"),
    ],
)
def test_times_that_disagree_are_refused(fields, message):
    rig = AccountingRig()
    (refusal,) = rig.call(calls.SubmitJob(rig.token(), JobSpec(**fields)))
    assert refusal.message.startswith(message)
