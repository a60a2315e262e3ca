"""The real daemons under simulated faults: some seeds, some chosen faults, and proof that the seeds can fail."""

from typing import get_args

import pytest
from simulation.faults.seeds import Site, play
from simulation.faults.users import Command

from batchyard.daemon.common import link
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmd.spool import Spool
from batchyard.sched.core import Core
from batchyard.sched.lifecycle import node_reports
from batchyard.sched.model import calls
from batchyard.sched.model.events import SendReply, Tick
from batchyard.sched.model.job import Exit, JobKind, JobSpec, JobState
from batchyard.sched.state.node import Node


@pytest.mark.parametrize("seed", [*range(40), 1072, 3769])
def test_nothing_is_lost_or_done_twice_and_everything_ends(seed):
    play(seed)


def _reply_before_the_commit(self, event):
    for effect in self.core.handle(event, self.clock.now()):
        (self._carry_out if isinstance(effect, SendReply) else self._batch.append)(effect)


def _forget_at_once(self, result, finish=Spool._finish):
    finish(self, result)
    self._ended.pop(result.key)
    self._remove_directory(result.key)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "finding"),
    [
        (Engine, "handle", _reply_before_the_commit, "handed out twice|is lost"),
        (Spool, "_finish", _forget_at_once, "launched twice"),
        (Node, "strays", property(lambda _: set(), lambda *_: None), "hold the same resource"),
        (link.LinkSession, "receive_in_order", lambda *_: True, "not everything has ended"),
    ],
)
def test_the_seeds_notice_broken_logic(monkeypatch, owner, name, broken, finding):
    monkeypatch.setattr(owner, name, broken, raising=name != "strays")
    findings = []
    for seed in range(200):
        try:
            play(seed)
        except Exception as error:  # what is broken may fail in other ways too
            if any(words in str(error) for words in finding.split("|")):
                return
            findings.append(error)
    pytest.fail(f"only {findings}")


@pytest.fixture
def site():
    """Calm, and its scripts take 30 s."""
    with Site(0) as site:
        site.stage.rough = False
        site.users.run = lambda _, launch, finish: (
            site.stage.after(30 * (launch.step.id == -1), lambda: finish(Exit())) or list
        )
        site.stage.run(10)
        yield site


def submit(site, **spec):
    answers = []
    Command(site.users, site.head, calls.SubmitJob(b"%f" % site.stage.now, JobSpec(**spec)), answers.append)
    site.stage.run(5)
    return answers[0].job


def job(site, job_id):
    return site.head.daemon.engine.core.cluster.jobs[job_id]


@pytest.mark.parametrize("fault", ["pause", "death"])
def test_a_job_that_ended_in_time_is_not_timed_out_by_a_controller_that_was_away(site, fault):
    job_id = submit(site, time_limit=60)
    if fault == "pause":
        site.stage.run(20)
        site.head.life.paused_until = site.stage.now + 100
        site.nodes["a"].cut_until, site.nodes["a"].holds_back = site.stage.now + 100.2, True  # still in the socket
    else:
        site.head.stop()
    site.stage.run(100)
    site.head.start()
    site.stage.run(10)
    assert job(site, job_id).state is JobState.COMPLETED


@pytest.mark.parametrize("step", [-86400, 86400])
def test_a_stepped_clock_leaves_durations_as_they_are(site, step):
    short, long = submit(site, time_limit=20), submit(site, time_limit=60)
    site.clock_error = step
    site.stage.run(40)
    assert (job(site, short).state, round(job(site, short).elapsed(0))) == (JobState.TIMEOUT, 20)
    assert (job(site, long).state, round(job(site, long).elapsed(0))) == (JobState.COMPLETED, 30)


def test_the_allocation_of_a_command_whose_host_is_cut_off_is_cancelled(site):
    job_id = submit(site, kind=JobKind.ATTACHED)
    Command(site.users, site.nodes["c"], calls.AttachToJob(job_id), patient=True)
    site.stage.run(500)
    assert job(site, job_id).state is JobState.RUNNING
    site.nodes["c"].cut_until = float("inf")
    site.stage.run(350)
    assert job(site, job_id).state is JobState.CANCELLED


def test_a_report_that_raises_costs_only_its_node(site, monkeypatch):
    report = node_reports.on_report
    monkeypatch.setattr(
        node_reports, "on_report", lambda cluster, event: 1 / 0 if event.node == "a" else report(cluster, event)
    )
    site.stage.run(40)
    job_id = submit(site)
    site.stage.run(40)
    assert (job(site, job_id).state, job(site, job_id).nodes) == (JobState.COMPLETED, ["b"])
    assert {type(error) for error in site.exceptions} == {ZeroDivisionError}
    monkeypatch.setattr(node_reports, "on_report", report)
    site.finish()


def test_a_tick_that_raises_costs_no_job(site, monkeypatch):
    job_id, handle = submit(site), Core.handle
    with monkeypatch.context() as patch:
        patch.setattr(Core, "handle", lambda core, event, now: 1 / 0 if event == Tick() else handle(core, event, now))
        site.stage.run(100)
    site.finish()
    assert site.exceptions and (job(site, job_id).state, job(site, job_id).run) == (JobState.COMPLETED, 0)


def test_every_rpc_is_answered_by_the_core_or_by_the_controller(site):
    controller = site.head.daemon
    assert {*controller.engine.core._handlers, *controller.dispatcher.handlers} == set(get_args(calls.AnyCall))
