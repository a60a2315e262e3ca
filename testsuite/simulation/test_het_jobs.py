"""Heterogeneous jobs under a simulated clock. The invariants check after every event that components stay in step."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import sample_size
from simulation.accounting_rig import ANN, AccountingRig, gpu
from simulation.rig import NODES, requests

from batchyard.client.values import parse_job_ref
from batchyard.conf.values.dependency import SINGLETON, Dependencies
from batchyard.sched.model import calls
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.job import Exit, JobRef, JobSpec, JobState
from batchyard.sched.model.replies import NOT_WHOLE_HET_JOB, JobSubmitted, StepUpdate, StepWaiting
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.spec_fields import with_spec_fields
from batchyard.sched.model.step import PROLOG_STEP, StepSpec

HOUR = 3600
PENDING = JobState.PENDING
RUNNING = JobState.RUNNING


class HetRig(AccountingRig):
    def het_job(self, *components):
        """The leader's id, or the reason for the refusal. Each component is given by its fields."""
        first, *later = (with_spec_fields(JobSpec(time_limit=HOUR), fields) for fields in components)
        (answer,) = self.call(calls.SubmitJob(self.token(), first, tuple(later)), ANN)
        return answer.job if isinstance(answer, JobSubmitted) else answer.detail

    def components(self, leader_id):
        return self.cluster.components_of(self.cluster.jobs[leader_id])

    def states(self, leader_id):
        return [job.state for job in self.components(leader_id)]

    def cancel(self, text):
        return [refusal.message for _, refusal in self.call(calls.KillJobs((parse_job_ref(text),)))[0].failures]

    def end_script(self, leader_id):
        """Unlike `finish`, this leaves a next run alone."""
        self.end(*next((node, key) for node, key in self.running if key.job == leader_id))

    def finish_all(self, leader_id):
        for job in self.components(leader_id):
            self.finish(job.id)


def on(node, **fields):
    return {"nodelist": (node,), "min_nodes": 1, "max_nodes": 1, **fields}


def test_components_take_nodes_of_their_own_and_share_only_where_they_must():
    rig = HetRig()
    assert sorted(job.nodes[0] for job in rig.components(rig.het_job({}, {}, {}))) == NODES
    assert [job.nodes for job in rig.components(rig.het_job(on("c"), on("c")))] == [["c"], ["c"]]
    assert all(rig.components(rig.het_job({}, on(node)))[0].nodes != [node] for node in NODES)


def test_an_earlier_component_leaves_a_later_one_what_only_that_can_use():
    rig = HetRig()
    anywhere, on_a = rig.components(rig.het_job({"ntasks": 8, "max_nodes": 1, "min_nodes": 1}, on("a", ntasks=8)))
    assert (anywhere.nodes, on_a.nodes) == (["b"], ["a"])


@pytest.mark.parametrize(
    ("components", "cause"),
    [
        ([on("c", ntasks=3), on("c", ntasks=2)], "no room for all at once"),
        ([{"array": ((0, 1, 1),)}, {}], "an array cannot be heterogeneous"),
        ([{}, {"licenses": gpu(1, "cad")}], "only the first component"),
        ([{}, {"dependencies": Dependencies((SINGLETON,))}], "singleton"),
        ([{}] * 129, "at most 128"),
    ],
)
def test_what_could_never_run_is_refused_whole(components, cause):
    rig = HetRig()
    assert cause in rig.het_job(*components)
    assert not rig.cluster.jobs


def test_a_singleton_does_not_wait_for_its_own_components():
    rig = HetRig()
    singleton = {"dependencies": Dependencies((SINGLETON,))}
    first = rig.het_job(singleton, singleton)
    second = rig.het_job(singleton, singleton)
    assert rig.states(first) + rig.states(second) == [RUNNING, RUNNING, PENDING, PENDING]
    rig.finish_all(first)
    assert rig.states(second) == [RUNNING, RUNNING]


def test_backfill_keeps_every_components_nodes_for_the_time_at_which_the_last_has_room():
    rig = HetRig()
    blocker = rig.job(**on("b", ntasks=8), time_limit=HOUR)
    leader = rig.het_job(on("a", ntasks=8), on("b", ntasks=8))
    too_long = rig.job(**on("a"), time_limit=HOUR + 60)
    short = rig.job(**on("a"), time_limit=HOUR)
    assert (too_long.state, short.state) == (PENDING, RUNNING)
    starts = {each.job: each.start_time for each in rig.call(calls.ListExpectedStarts())[0].starts}
    assert starts == {leader: rig.now + HOUR, leader + 1: rig.now + HOUR, too_long.id: rig.now + 2 * HOUR}
    rig.finish(blocker.id)
    assert rig.states(leader) == [PENDING, PENDING]
    rig.finish(short.id)
    assert rig.states(leader) == [RUNNING, RUNNING]


def test_a_short_heterogeneous_job_is_backfilled_when_its_last_component_gains_room():
    rig = HetRig()
    rig.job(**on("a", ntasks=4), time_limit=2 * HOUR)
    on_c = rig.job(**on("c", ntasks=4), time_limit=HOUR)
    rig.job(ntasks=20, time_limit=HOUR)
    too_long = rig.het_job(on("a"), on("c", time_limit=3 * HOUR))
    short = rig.het_job(on("a"), on("c"))
    rig.finish(on_c.id)
    assert rig.states(too_long) == [PENDING, PENDING]
    assert [job.backfilled for job in rig.components(short)] == [True, True]


def test_a_held_component_keeps_the_others_from_starting_and_from_holding_nodes():
    rig = HetRig()
    leader = rig.het_job(on("a", ntasks=8), {"hold": True})
    assert [job.reason for job in rig.components(leader)] == ["WaitingForComponent", "JobHeldUser"]
    assert rig.job(**on("a")).state is RUNNING
    assert rig.cancel(f"{leader}+1") == [NOT_WHOLE_HET_JOB]
    assert rig.cancel(f"{leader}+0") == []
    assert rig.states(leader) == [JobState.CANCELLED] * 2


def test_a_job_that_loses_a_pending_component_leaves_the_queue_and_holds_no_nodes():
    rig = HetRig()
    running = rig.job(**on("a", ntasks=8))
    leader = rig.het_job(on("a"), on("b"))
    rig.call(calls.KillJobs((JobRef(leader + 1),), splits_het_jobs=True))
    rig.finish(running.id)
    assert rig.states(leader) == [PENDING, JobState.CANCELLED]
    assert rig.job(**on("a", ntasks=8)).state is RUNNING
    rig.restart()
    assert rig.cancel(f"{leader}+0") == []
    assert rig.states(leader) == [JobState.CANCELLED] * 2


def test_limits_count_the_components_together():
    rig = HetRig("modify qos normal set MaxTRESPerUser=gres/gpu=3")
    assert rig.het_job({"gres_per_job": gpu(2)}, {"gres_per_job": gpu(2)}) == "QOSMaxGRESPerUser"
    running = rig.job(gres_per_job=gpu(2))
    leader = rig.het_job({"gres_per_job": gpu(1)}, {"gres_per_job": gpu(1)})
    assert [job.reason for job in rig.components(leader)] == ["QOSMaxGRESPerUser"] * 2
    rig.finish(running.id)
    assert rig.states(leader) == [RUNNING, RUNNING]


def test_the_script_waits_for_every_prolog_and_its_exit_is_that_of_all():
    rig = HetRig(hooks=True)
    leader = rig.het_job({}, {})
    rig.finish(leader)
    assert [key.step for _, key in rig.running] == [PROLOG_STEP]
    rig.finish(leader + 1)
    ((node, script),) = rig.running
    rig.end(node, script, Exit(3))
    assert [(job.state, job.exit) for job in rig.components(leader)] == [(JobState.FAILED, Exit(3))] * 2


def test_a_cancelled_component_ends_alone_and_is_back_after_a_requeue():
    rig = HetRig()
    leader = rig.het_job({}, {})
    assert rig.cancel(f"{leader}+1") == []
    rig.wait(HOUR / 2)
    assert rig.states(leader) == [RUNNING, JobState.CANCELLED]
    rig.act(JobAction.REQUEUE, rig.cluster.jobs[leader])
    rig.end_script(leader)
    rig.wait(11)  # the requeue delay
    assert [(job.state, job.run) for job in rig.components(leader)] == [(RUNNING, 1)] * 2
    rig.finish_all(leader)
    rig.wait(HOUR)
    assert not rig.cluster.jobs


def test_the_failure_of_any_components_node_requeues_them_all():
    rig = HetRig()
    leader = rig.het_job(on("a"), {})
    rig.call(calls.UpdateNodes(tuple(rig.components(leader)[1].nodes), "DOWN", "fan"))
    rig.end_script(leader)
    assert [(job.state, job.run) for job in rig.components(leader)] == [(RUNNING, 1)] * 2


@pytest.mark.parametrize(("mode", "state"), [("requeue", PENDING), ("suspend", JobState.SUSPENDED)])
def test_it_is_preempted_whole(mode, state):
    rig = HetRig("add qos urgent preempt=normal", preempt_type="qos", preempt_mode=(mode,))
    leader = rig.het_job(on("a"), on("b"))
    urgent = rig.job(**on("b", ntasks=8), qos="urgent")
    if mode == "requeue":
        rig.end_script(leader)
    assert (urgent.state, rig.states(leader)) == (RUNNING, [state, state])
    rig.finish(urgent.id)
    assert rig.states(leader) == [RUNNING, RUNNING]


def test_a_steps_components_start_together_with_one_number_and_one_run_of_ranks():
    rig = HetRig()
    leader = rig.het_job({"ntasks": 2}, {"ntasks": 3})

    def spec(ntasks):
        return StepSpec(request=ResourceRequest(ntasks=ntasks))

    (in_the_way,) = rig.call(calls.CreateStep(rig.token(), leader + 1, spec(1)), ANN)
    later = calls.StepComponent(rig.token(), leader + 1, spec(3))
    answers = rig.call(calls.CreateStep(rig.token(), leader, spec(2), (later,)), ANN)
    assert isinstance(answers[-1], StepWaiting)
    assert not any(key.job == leader and key.step >= 0 for _, key in rig.running)
    rig.end(in_the_way.step.nodes[0], in_the_way.step.key)
    rig.wait(0)
    assert isinstance(answers[-1], StepUpdate)
    assert [(step.id, step.ranks) for step in rig.running.values() if step.is_numbered] == [
        (1, ((0, 1),)),
        (1, ((2, 3, 4),)),
    ]


_specs = st.builds(JobSpec, request=requests, time_limit=st.sampled_from([60, 600, HOUR]))
_job_ids = st.integers(1, 10)
_events = st.one_of(
    st.tuples(st.just("submit"), st.lists(_specs, min_size=1, max_size=3)),
    st.tuples(st.just("submit"), st.lists(_specs, min_size=2, max_size=2)),
    st.tuples(st.sampled_from(["finish", "cancel", "restart", *JobAction]), _job_ids),
    st.tuples(st.sampled_from(["DOWN", "RESUME"]), st.sampled_from(NODES)),
    st.tuples(st.just("wait"), st.sampled_from([1, 100, 1000])),
)


@settings(max_examples=sample_size(15), deadline=None)
@given(st.lists(_specs, min_size=3, max_size=3), st.lists(_events, min_size=10, max_size=30), st.booleans())
def test_whatever_happens_every_job_runs_in_the_end(first_jobs, events, hooks):
    rig = HetRig(hooks=hooks)
    for spec in first_jobs:
        rig.submit(spec)
    for kind, subject in events:
        if kind == "submit":
            later = tuple(with_spec_fields(spec, {"licenses": ()}) for spec in subject[1:])
            rig.call(calls.SubmitJob(rig.token(), subject[0], later))
        elif kind == "finish":
            rig.finish(subject)
        elif kind == "cancel":
            rig.cancel(str(subject))
        elif kind == "restart":
            rig.restart()
        elif kind == "wait":
            rig.wait(subject)
        elif kind in ("DOWN", "RESUME"):
            rig.call(calls.UpdateNodes((subject,), kind, "fan"))
        else:
            rig.call(calls.ControlJobs((JobRef(subject),), kind))
        rig.call(calls.ListExpectedStarts())

    for node in NODES:
        rig.call(calls.UpdateNodes((node,), "RESUME"))
        rig.register(node)
    everything = tuple(map(JobRef, rig.cluster.jobs))
    for action in (JobAction.RELEASE, JobAction.RESUME):
        rig.call(calls.ControlJobs(everything, action))
    rig.wait(200)
    while rig.running:
        rig.end(*next(iter(rig.running)))
        rig.wait(0)
    # A job is admitted with labels that leave its components no room together, since labels may change.
    for job in rig.cluster.jobs.values():
        assert job.finished or any(each.spec.request.select for each in rig.cluster.components_of(job))
