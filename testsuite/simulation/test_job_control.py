"""Signals, holds, requeues and updates of jobs, and the mails about them."""

import signal

import pytest
from msgspec.structs import replace
from simulation.accounting_rig import ANN, BOB, AccountingRig
from simulation.rig import ROOT

from batchyard.conf.values.ranges import parse_ranges
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import JobAction, SignalScope
from batchyard.sched.model.job import Exit, JobRef, JobSpec, JobState, StateFlag, WarningSignal
from batchyard.sched.model.mail import mail_subject
from batchyard.sched.model.node_commands import NotifyStep
from batchyard.sched.model.replies import ALREADY_DONE, JOB_PENDING, Refusal
from batchyard.sched.model.step import BATCH_STEP, EPILOG_STEP, PROLOG_STEP, StepKey, StepSpec


class ControlRig(AccountingRig):
    def __init__(self, **settings):
        self.subjects = []
        self.messages = []  # for the output of a batch script
        super().__init__(**settings)

    def _carry_out(self, event):
        effects = super()._carry_out(event)
        for effect in effects:
            if isinstance(effect, events.SendMail):
                self.subjects.append(mail_subject(effect.job, effect.event, effect.outcome, self.now))
        return effects

    def observe(self, effect):
        if isinstance(effect, events.SendToNode) and isinstance(effect.command, NotifyStep):
            self.messages.append(effect.command.text)

    def current(self, job):
        return self.cluster.jobs[job.id]

    def update(self, job, **fields):
        assert not self.call(calls.UpdateJobs((JobRef(job.id),), tuple(fields), JobSpec(**fields)))[0].failures

    def end_step(self, job, step_id, exit=Exit()):  # noqa: B008
        for node, key in [each for each in self.running if each[1] == StepKey(job.id, job.run, step_id)]:
            self.end(node, key, exit)


def test_a_job_shows_as_stopped_until_it_is_continued():
    rig = ControlRig()
    job = rig.job()
    rig.call(calls.KillJobs((JobRef(job.id),), signal.SIGSTOP))
    assert job.state_flag is StateFlag.STOPPED
    rig.call(calls.KillJobs((JobRef(job.id),), signal.SIGCONT))
    assert job.state_flag is None


@pytest.mark.parametrize(
    ("scope", "state"),
    [(SignalScope.STEPS, "CANCELLED"), (SignalScope.FULL, "CANCELLED"), (SignalScope.BATCH, "FAILED")],
)
def test_sigkill_cancels_a_job_unless_it_is_for_the_batch_shell(scope, state):
    rig = ControlRig()
    job = rig.job()
    rig.call(calls.KillJobs((JobRef(job.id),), signal.SIGKILL, scope))
    rig.finish(job.id, Exit(0, 9))
    assert job.state == state


def test_an_update_during_a_requeue_is_for_the_next_run():
    rig = ControlRig()
    job = rig.job(time_limit=60, requeue=True)
    rig.act(JobAction.REQUEUE, job)
    rig.update(job, time_limit=600, begin=rig.now + 100)
    rig.restart()
    ended = rig.current(job)
    rig.finish(job.id)
    assert (ended.spec.time_limit, rig.reason(job)) == (60, "BeginTime")
    rig.wait(100)
    assert (rig.current(job).active, rig.current(job).time_limit) == (True, 600)


@pytest.mark.parametrize(("parameters", "delay"), [((), 10), (("requeue_delay=0",), 0), (("requeue_delay=60",), 60)])
def test_a_requeued_job_waits_for_the_requeue_delay(parameters, delay):
    rig = ControlRig(scheduler_parameters=parameters)
    job = rig.job(requeue=True)
    rig.act(JobAction.REQUEUE, job)
    rig.finish(job.id)
    rig.wait(delay)
    assert rig.reason(job) == "BeginTime"
    rig.wait(1)
    assert rig.current(job).active


def test_a_suspended_job_is_held_when_it_is_requeued():
    rig = ControlRig()
    job = rig.job(requeue=True)
    rig.act(JobAction.SUSPEND, job)
    rig.act(JobAction.REQUEUE, job)
    rig.finish(job.id)
    assert rig.reason(job) == "JobHeldAdmin"


def test_its_owner_can_release_a_job_from_special_exit():
    rig = ControlRig()
    job = rig.job(requeue=True)
    rig.finish(job.id, Exit(3))
    rig.call(calls.ControlJobs((JobRef(job.id),), JobAction.REQUEUE_HOLD, special_exit=True), ROOT)
    rig.restart()
    assert (rig.current(job).state_flag, rig.current(job).previous_exit) == (StateFlag.SPECIAL_EXIT, Exit(3))
    rig.call(calls.ControlJobs((JobRef(job.id),), JobAction.RELEASE), ANN)
    assert (rig.current(job).state_flag, rig.current(job).active) == (None, True)


def test_a_hold_and_a_release_undo_a_fixed_priority():
    rig = ControlRig()
    job = rig.job(begin=rig.now + 100)
    usual = job.priority
    rig.update(job, priority=7)
    rig.act(JobAction.HOLD, job)
    rig.act(JobAction.RELEASE, job)
    assert job.priority == usual


def test_the_tasks_that_were_refused_are_named():
    rig = ControlRig()
    array = rig.job(array=parse_ranges("1-5"), array_throttle=1)
    (first,) = rig.cluster.arrays[array.id].running
    rig.finish(first)
    (errors,) = rig.call(calls.ControlJobs((JobRef(array.id),), JobAction.SUSPEND))
    assert not errors.failures
    assert set(errors.task_failures) == {
        (JobRef(array.id, parse_ranges("1")), Refusal(ALREADY_DONE)),
        (JobRef(array.id, parse_ranges("3-5")), Refusal(JOB_PENDING)),
    }


# Expedited requeue

EXPEDITED = {"controller_parameters": ("enable_expedited_requeue",)}


@pytest.mark.parametrize(("epilog_exit", "flag"), [(Exit(), StateFlag.REQUEUE_HOLD), (Exit(1), StateFlag.EXPEDITING)])
def test_the_epilog_decides_whether_a_failed_job_is_expedited_or_held(epilog_exit, flag):
    rig = ControlRig(hooks=True, **EXPEDITED)
    job = rig.job(requeue=True, expedite=True, nodelist=("a",))
    rig.end_step(job, PROLOG_STEP)
    rig.end_step(job, BATCH_STEP, Exit(2))
    rig.end_step(job, EPILOG_STEP, epilog_exit)
    assert (rig.current(job).state_flag, bool(rig.current(job).held)) == (flag, flag is StateFlag.REQUEUE_HOLD)


def test_a_job_whose_node_failed_passes_the_whole_queue():
    rig = ControlRig(**EXPEDITED)
    earlier = rig.job(BOB, hold=True, exclusive="NODE", exclude=("c",))
    job = rig.job(requeue=True, expedite=True, exclusive="NODE", exclude=("c",))
    blocker = rig.job(exclusive="NODE", exclude=("c",))
    rig.act(JobAction.RELEASE, earlier)
    rig.call(calls.UpdateNodes(tuple(job.nodes), "DOWN", "test"))
    rig.finish(job.id)
    rig.finish(blocker.id)
    assert (rig.current(job).state, earlier.state) == (JobState.RUNNING, JobState.PENDING)


def test_a_failed_job_just_fails_once_expedited_requeue_is_switched_off():
    rig = ControlRig(**EXPEDITED)
    job = rig.job(requeue=True, expedite=True)
    rig.config = replace(rig.config, settings=replace(rig.config.settings, controller_parameters=()))
    rig.reconfigure()
    rig.finish(job.id, Exit(2))
    assert rig.current(job).state is JobState.FAILED


# Mail and warnings


@pytest.mark.parametrize(
    ("mail_types", "exit", "ending"),
    [
        (("END", "FAIL"), Exit(), "Ended, Run time 00:00:05, COMPLETED, ExitCode 0"),
        (("END", "FAIL"), Exit(3), "Failed, Run time 00:00:05, FAILED, ExitCode 3"),
        (("END",), Exit(3), "Ended, Run time 00:00:05, FAILED, ExitCode 3"),
        (("FAIL",), Exit(0, 9), "Failed, Run time 00:00:05, FAILED"),
    ],
)
def test_the_subject_of_a_mail_about_a_job(mail_types, exit, ending):
    rig = ControlRig()
    job = rig.job(name="a\nb", mail_types=mail_types)
    rig.wait(5)
    rig.finish(job.id, exit)
    assert rig.subjects == [f"Slurm Job_id={job.id} Name=a b {ending}"]


@pytest.mark.parametrize(
    ("exits", "ending"),
    [
        ((Exit(), Exit()), "Ended, COMPLETED, ExitCode [0-0]"),
        ((Exit(1), Exit()), "Failed, Mixed, ExitCode [0-1]"),
        ((Exit(1), Exit(2)), "Failed, FAILED, ExitCode [1-2]"),
        ((Exit(0, 11), Exit()), "Failed, Mixed, MaxSignal [11]"),
    ],
)
def test_the_mails_about_an_array_sum_up_its_tasks_even_if_some_are_purged(exits, ending):
    rig = ControlRig(min_job_age=10)
    array = rig.job(name="x", array=parse_ranges("1-2"), mail_types=("BEGIN", "END", "FAIL"))
    for task, exit in enumerate(exits, 1):
        rig.wait(40)
        rig.finish(rig.cluster.arrays[array.id].record_of_task[task], exit)
    start = f"Slurm Array Summary Job_id={array.id}_* ({array.id}) Name=x"
    assert rig.subjects == [f"{start} Began", f"{start} {ending}"]


@pytest.mark.parametrize("has_step", [False, True])
def test_a_script_is_told_if_its_warning_signal_reaches_nothing(has_step):
    rig = ControlRig()
    job = rig.job(time_limit=120, warning=WarningSignal(signal.SIGUSR1))
    if has_step:
        rig.call(calls.CreateStep(rig.token(), job.id, StepSpec()), ANN)
    rig.wait(61)
    assert ["--signal=B:USR1" in text for text in rig.messages] == ([] if has_step else [True])
