"""The real daemons under simulated faults: some seeds, some chosen faults, and proof that the seeds can fail."""

from typing import get_args

import pytest
from sampling import sample_size
from simulation.faults.seeds import SimulatedCluster, run_seed
from simulation.faults.workload import FakeCommand

from batchyard.client.transport.loop import do_nothing
from batchyard.daemon.common import link
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmd.spool import Spool
from batchyard.sched.core import Core
from batchyard.sched.handlers.dispatch import RPC_HANDLERS
from batchyard.sched.lifecycle import node_reports
from batchyard.sched.model import calls
from batchyard.sched.model.events import SendReply, Tick
from batchyard.sched.model.job import Exit, JobKind, JobSpec, JobState
from batchyard.sched.model.step import BATCH_STEP
from batchyard.sched.state.node import Node


@pytest.mark.parametrize("seed", [*range(sample_size(8)), 1072, 3769])
def test_nothing_is_lost_or_done_twice_and_everything_ends(seed):
    run_seed(seed)


def _reply_before_the_commit(self, event):
    for effect in self.core.handle(event, self.clock.now()):
        if isinstance(effect, SendReply):
            self._carry_out(effect)
        else:
            self._batch.append(effect)


def _forget_at_once(self, result, finish=Spool._finish):
    finish(self, result)
    self._ended.pop(result.key)
    self._remove_directory(result.key)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "finding", "first_seed"),
    [
        (Engine, "handle", _reply_before_the_commit, "handed out twice|is lost", 1),
        (Spool, "_finish", _forget_at_once, "launched twice", 0),
        (Node, "orphan_steps", property(lambda _: set(), lambda *_: None), "hold the same resource", 34),
        (link.LinkSession, "receive_in_order", lambda *_: True, "not everything has ended", 13),
    ],
)
def test_the_seeds_notice_broken_logic(monkeypatch, owner, name, broken, finding, first_seed):
    """The search starts at a seed that has noticed it before, which saves time for as long as that one still does."""
    monkeypatch.setattr(owner, name, broken, raising=name != "orphan_steps")
    findings = []
    for seed in range(first_seed, 200):
        try:
            run_seed(seed)
        except Exception as error:  # what is broken may fail in other ways too
            if any(words in str(error) for words in finding.split("|")):
                return
            findings.append(error)
    pytest.fail(f"only {findings}")


@pytest.fixture
def cluster():
    """It has no random faults, and its scripts take 30 s."""
    with SimulatedCluster(0) as cluster:
        cluster.simulator.faults_enabled = False

        def run_step(_host, launch, finish):
            cluster.simulator.after(30 if launch.step.id == BATCH_STEP else 0, lambda: finish(Exit()))
            return do_nothing

        cluster.workload.run_step = run_step
        cluster.simulator.run(10)
        yield cluster


def submit(cluster, **spec):
    answers = []
    FakeCommand(cluster.controller, calls.SubmitJob(b"%f" % cluster.simulator.now, JobSpec(**spec)), answers.append)
    cluster.simulator.run(5)
    return answers[0].job


def job(cluster, job_id):
    return cluster.controller.daemon.engine.cluster.jobs[job_id]


@pytest.mark.parametrize("fault", ["pause", "death"])
def test_a_job_that_ended_in_time_is_not_timed_out_by_a_controller_that_was_away(cluster, fault):
    job_id = submit(cluster, time_limit=60)
    if fault == "pause":
        cluster.simulator.run(20)
        cluster.controller.loop.paused_until = cluster.simulator.now + 100
        cluster.nodes["a"].partitioned_until = cluster.simulator.now + 100.2
        cluster.nodes["a"].partition_delays_messages = True  # so the result is still in the socket
    else:
        cluster.controller.stop()
    cluster.simulator.run(100)
    cluster.controller.start()
    cluster.simulator.run(10)
    assert job(cluster, job_id).state is JobState.COMPLETED


@pytest.mark.parametrize("step", [-86400, 86400])
def test_a_stepped_clock_leaves_durations_as_they_are(cluster, step):
    short, long = submit(cluster, time_limit=20), submit(cluster, time_limit=60)
    cluster.clock_error = step
    cluster.simulator.run(40)
    assert (job(cluster, short).state, round(job(cluster, short).elapsed(0))) == (JobState.TIMEOUT, 20)
    assert (job(cluster, long).state, round(job(cluster, long).elapsed(0))) == (JobState.COMPLETED, 30)


def test_the_allocation_of_a_command_whose_host_is_cut_off_is_cancelled(cluster):
    job_id = submit(cluster, kind=JobKind.ATTACHED)
    FakeCommand(cluster.nodes["c"], calls.AttachToJob(job_id), waits_for_ever=True)
    cluster.simulator.run(500)
    assert job(cluster, job_id).state is JobState.RUNNING
    cluster.nodes["c"].partitioned_until = float("inf")
    cluster.simulator.run(350)
    assert job(cluster, job_id).state is JobState.CANCELLED


def test_a_report_that_raises_costs_only_its_node(cluster, monkeypatch):
    report = node_reports.on_report
    monkeypatch.setattr(
        node_reports, "on_report", lambda state, event: 1 / 0 if event.node == "a" else report(state, event)
    )
    cluster.simulator.run(40)
    job_id = submit(cluster)
    cluster.simulator.run(40)
    assert (job(cluster, job_id).state, job(cluster, job_id).nodes) == (JobState.COMPLETED, ["b"])
    assert {type(error) for error in cluster.exceptions} == {ZeroDivisionError}
    monkeypatch.setattr(node_reports, "on_report", report)
    cluster.drain_and_check()


def test_a_tick_that_raises_costs_no_job(cluster, monkeypatch):
    job_id, handle = submit(cluster), Core.handle
    with monkeypatch.context() as patch:
        patch.setattr(Core, "handle", lambda core, event, now: 1 / 0 if event == Tick() else handle(core, event, now))
        cluster.simulator.run(100)
    cluster.drain_and_check()
    assert cluster.exceptions and (job(cluster, job_id).state, job(cluster, job_id).run) == (JobState.COMPLETED, 0)


def test_every_rpc_is_answered_by_the_core_or_by_the_controller(cluster):
    controller = cluster.controller.daemon
    assert {*RPC_HANDLERS, *controller.dispatcher.handlers} == set(get_args(calls.AnyCall))
