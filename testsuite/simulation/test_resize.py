"""Shrinking a running job."""

from random import Random

import pytest
from sampling import sample_size
from simulation.accounting_rig import ANN, BOB, AccountingRig
from simulation.rig import NODES, ROOT

from batchyard.conf.records import Gres
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.job import Exit, JobRef, JobSpec, JobState
from batchyard.sched.model.node_commands import SetStepState
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_LICENSE, BAD_NODE, NOT_SUPPORTED
from batchyard.sched.model.resize import is_earlier_size, mean_held, records_by_size
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.sluid import original_sluid, parse_sluid, sluid
from batchyard.sched.model.step import BATCH_STEP, EPILOG_STEP, PROLOG_STEP, StepKey, StepSpec

WHOLE_CLUSTER = {"min_nodes": 3, "max_nodes": 3, "exclusive": "NODE"}


class ResizeRig(AccountingRig):
    def __init__(self, *commands, **settings):
        self.stopped = set()  # the node and step id of each step that was told to stop there
        super().__init__(*commands, **settings)

    def observe(self, effect):
        if isinstance(effect, events.SendToNode) and isinstance(effect.command, SetStepState) and effect.command.stop:
            self.stopped.add((effect.node, effect.command.key.step))

    def shrink(self, job, **request):
        """The refusal's message, if there is one."""
        rpc = calls.UpdateJobs((JobRef(job.id),), tuple(request), JobSpec(request=ResourceRequest(**request)))
        return next((refusal.message for _, refusal in self.call(rpc, ANN)[0].failures), None)

    def end_everywhere(self, step_id):
        for node, key in [each for each in self.running if each[1].step == step_id]:
            self.end(node, key)


@pytest.mark.parametrize("restart", [False, True])
def test_a_node_is_given_back_after_its_tasks_and_its_epilog(restart):
    rig = ResizeRig(hooks=True)
    job = rig.job(**WHOLE_CLUSTER)
    rig.end_everywhere(PROLOG_STEP)
    rig.call(calls.CreateStep(rig.token(), job.id, StepSpec()), ANN)
    waiting = rig.job(BOB, nodelist=("c",))

    assert not rig.shrink(job, min_nodes=2, max_nodes=2)
    for step_id in (0, EPILOG_STEP):
        if restart:
            rig.restart()
        assert rig.cluster.jobs[waiting.id].state is JobState.PENDING
        rig.end("c", StepKey(job.id, 0, step_id), Exit(0, 15) if step_id == 0 else Exit())
    rig.wait(1)
    assert rig.stopped == {("c", 0)}
    assert rig.cluster.jobs[job.id].nodes == ["a", "b"]
    assert rig.cluster.jobs[waiting.id].nodes == ["c"]

    rig.finish(job.id)  # the rig fails if the epilog is launched on a node twice
    assert {node for node, key in rig.launched if key.step == EPILOG_STEP} >= {"a", "b", "c"}


def test_a_job_that_ends_while_a_node_is_leaving_frees_them_all():
    rig = ResizeRig(hooks=True)
    job = rig.job(**WHOLE_CLUSTER)
    rig.end_everywhere(PROLOG_STEP)
    rig.shrink(job, nodelist=("a", "c"))
    rig.end("a", StepKey(job.id, 0, BATCH_STEP))
    rig.finish(job.id)
    assert job.state is JobState.COMPLETED
    assert not any(node.job_uids for node in rig.cluster.node_table.by_index)


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"nodelist": ("b",)}, BAD_NODE),
        ({"nodelist": ("a", "c")}, BAD_NODE),
        ({"nodelist": ()}, BAD_NODE),
        ({"min_nodes": 3, "max_nodes": 3}, NOT_SUPPORTED),
        ({"min_nodes": 2, "max_nodes": 2}, None),
    ],
)
def test_a_job_keeps_its_batch_host_and_never_grows(change, refusal):
    rig = ResizeRig()
    job = rig.job(nodelist=("a", "b"), min_nodes=2, max_nodes=2)
    assert rig.shrink(job, **change) == refusal
    assert (job.nodes, job.resizes) == (["a", "b"], ())


def test_shrinking_can_be_switched_off():
    rig = ResizeRig(scheduler_parameters=("disable_job_shrink",))
    assert rig.shrink(rig.job(**WHOLE_CLUSTER), nodelist=("a",)) == NOT_SUPPORTED


def test_limits_and_usage_follow_the_new_size():
    accounts = "add account lab GrpTRES=cpu=20", "add user ann account=lab"
    rig = ResizeRig(*accounts, enforce=("associations", "limits"), decay_half_life=0)
    job = rig.job(time_limit=600, **WHOLE_CLUSTER)
    rig.wait(100)
    rig.shrink(job, nodelist=("a",))
    rig.wait(100)
    rig.restart()
    assert rig.shares()["ann"].usage == pytest.approx(20 * 100 + 8 * 100)
    assert rig.job(time_limit=60, ntasks=12).active


def test_an_operator_can_change_a_running_job_s_licenses():
    def ask_for(count, caller):
        request = ResourceRequest(licenses=(Gres("cad", "", count),))
        rpc = calls.UpdateJobs((JobRef(job.id),), ("licenses",), JobSpec(request=request))
        return [refusal.message for _, refusal in rig.call(rpc, caller)[0].failures]

    rig = ResizeRig()
    job, waiting = (rig.job(licenses=(Gres("cad", "", 2),)) for _ in range(2))
    assert ask_for(1, ANN) == [ACCESS_DENIED]
    assert not waiting.active
    assert ask_for(1, ROOT) == []
    rig.wait(1)
    assert waiting.active
    assert ask_for(2, ROOT) == [BAD_LICENSE]


def test_each_size_has_a_record_and_a_sluid_of_its_own():
    rig = ResizeRig()
    job = rig.job(**WHOLE_CLUSTER)
    for nodes in (("a", "c"), ("a",)):
        rig.wait(10)
        rig.shrink(job, nodelist=nodes)
    rig.wait(5)
    rig.finish(job.id)
    records = records_by_size(job)
    assert [("".join(each.nodes), each.elapsed(rig.now), is_earlier_size(each)) for each in records] == [
        ("abc", 10, True),
        ("ac", 10, True),
        ("a", 5, False),
    ]
    assert mean_held(job, rig.now, lambda allocated: allocated.cpu_count) * 25 == pytest.approx(200 + 120 + 40)
    assert [parse_sluid(sluid(each)) for each in records] == [JobRef(job.id, run=0, resizes=n) for n in range(3)]
    assert {original_sluid(each) for each in records} == {sluid(records[0])}


@pytest.mark.parametrize("seed", range(sample_size(3)))
def test_shrinking_amid_other_events_leaks_no_node(seed):
    """The rig checks the core's invariants after each event."""
    random = Random(seed)
    rig = ResizeRig(hooks=bool(seed % 3))

    def some_job():
        return random.choice(list(rig.cluster.jobs.values()))

    def shrink():
        job = some_job()
        rig.shrink(job, nodelist=tuple(name for name in job.nodes if name == job.nodes[0] or random.random() < 0.5))

    def start_step():
        spec = StepSpec(overlap=random.random() < 0.5, no_kill=random.random() < 0.5)
        rig.call(calls.CreateStep(rig.token(), some_job().id, spec), ANN)

    def end_step():
        if others := [each for each in rig.running if each[1].step != BATCH_STEP]:
            rig.end(*random.choice(others))

    def change_node():
        rig.call(calls.UpdateNodes((random.choice(NODES),), random.choice(("DOWN", "RESUME", "RESUME")), "test"))

    def control():
        action = random.choice((JobAction.SUSPEND, JobAction.RESUME, JobAction.RESUME, JobAction.REQUEUE))
        rig.call(calls.ControlJobs((JobRef(some_job().id),), action))

    for _ in range(3):
        rig.job(min_nodes=3, max_nodes=3, no_kill=random.random() < 0.5, requeue=True, time_limit=600)
    actions = (shrink, shrink, start_step, start_step, *[end_step] * 5, change_node, control, rig.restart)
    for _ in range(40):
        random.choice(actions)()
        rig.wait(1)

    rig.call(calls.KillJobs(tuple(map(JobRef, rig.cluster.jobs))))
    for job_id in list(rig.cluster.jobs):
        rig.finish(job_id)
    assert not any(node.job_uids for node in rig.cluster.node_table.by_index)
