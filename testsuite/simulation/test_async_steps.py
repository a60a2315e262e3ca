"""Asynchronous steps, swait's RPC and the extern step, in the core."""

from simulation.accounting_rig import ANN
from simulation.cloud_rig import CloudRig

from batchyard.sched.model import calls
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.job import SUCCESS, Exit, JobRef, JobState
from batchyard.sched.model.replies import TOO_MANY_CPUS, Done
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import BATCH_STEP, EXTERN_STEP, PROLOG_STEP, StepSpec
from batchyard.sched.model.step_calls import AttachToStep, WaitForSteps


class RunningJob:
    """A batch job with all the CPUs of a node."""

    def __init__(self, conf="", cpus=2):
        self.rig = CloudRig(f"NodeName=static CPUs={cpus}\n{conf}")
        self.id = self.rig.job(ntasks=cpus).id

    @property
    def steps(self):
        return self.rig.cluster.allocations[self.id].steps

    @property
    def running(self):
        return sorted(key.step for _, key in self.rig.running if key.step >= 0)

    def srun(self, ntasks=2, asynchronous=True, token=None):
        spec = StepSpec(request=ResourceRequest(ntasks=ntasks), exact=True, asynchronous=asynchronous)
        return self.rig.call(calls.CreateStep(token or self.rig.token(), self.id, spec), ANN)

    def swait(self):
        return self.rig.call(WaitForSteps(self.id), ANN)

    def end(self, step_id, exit=SUCCESS):
        (running,) = (each for each in self.rig.running if each[1].step == step_id)
        self.rig.end(*running, exit)


def test_steps_start_in_order_and_a_small_one_may_pass_one_that_does_not_fit():
    job = RunningJob()
    assert [job.srun(ntasks)[0].step.id for ntasks in (1, 2, 2, 1, 1)] == [0, 1, 2, 3, 4]
    assert job.running == [0, 3]
    for ending, then_running in [(0, [3, 4]), (3, [4]), (4, [1]), (1, [2]), (2, [])]:
        job.end(ending)
        assert job.running == then_running


def test_a_step_that_can_never_fit_is_refused_and_takes_no_number():
    job = RunningJob()
    assert job.srun(ntasks=3)[0].message == TOO_MANY_CPUS
    assert job.srun()[0].step.id == 0


def test_a_pending_step_outlives_a_restart_and_a_repeated_rpc_makes_no_second():
    job = RunningJob()
    job.srun()
    job.srun(token=b"again")
    job.rig.restart()
    job.rig.reconfigure()
    assert job.srun(token=b"again")[0].step.state is JobState.PENDING
    job.end(0)
    assert job.running == [1]
    assert job.steps.keys() == {BATCH_STEP, 1}


def test_steps_wait_for_the_prolog_and_for_a_suspended_job():
    job = RunningJob("Prolog=/prolog")
    job.srun(1)
    assert job.running == []
    job.end(PROLOG_STEP)
    assert job.running == [0]
    job.rig.act(JobAction.SUSPEND, job.rig.cluster.jobs[job.id])
    job.srun(1)
    assert job.running == [0]
    job.rig.act(JobAction.RESUME, job.rig.cluster.jobs[job.id])
    assert job.running == [0, 1]


def test_pending_steps_are_cancelled_by_scancel_and_by_the_end_of_their_job():
    job = RunningJob()
    job.srun()
    cancelled, left = job.srun()[0].step, job.srun()[0].step
    job.rig.call(calls.KillJobs((JobRef(job.id, step=1),)))
    assert (cancelled.state, left.state) == (JobState.CANCELLED, JobState.PENDING)
    waiting = job.swait()
    job.end(BATCH_STEP)
    assert (left.state, left.start_time) == (JobState.CANCELLED, 0)
    assert waiting == []
    job.end(0, Exit(0, 15))
    assert waiting == [Done()]
    assert job.rig.cluster.jobs[job.id].finished


def test_swait_waits_for_pending_asynchronous_steps_and_not_for_waiting_sruns():
    job = RunningJob()
    assert job.swait() == [Done()]
    job.srun(asynchronous=False)
    job.srun(asynchronous=False)
    job.srun()
    waiting = job.swait()
    job.end(0)
    assert job.steps[1].spec.asynchronous and waiting == []
    job.end(1)
    assert waiting == [Done()]
    assert job.running == [2]


def test_a_step_waits_for_the_ports_that_a_step_of_another_job_has():
    rig = CloudRig("NodeName=static CPUs=2\nMpiParams=ports=7000-7002")
    first, second = rig.job(), rig.job()

    def srun(job, **fields):
        return rig.call(calls.CreateStep(rig.token(), job.id, StepSpec(overlap=True, **fields)), ANN)

    assert srun(first)[0].step.ports == (7000, 7001)
    assert srun(second, port_count=4)[0].message == "Requires more ports than can be reserved"
    assert srun(second, port_count=0)[0].step.ports == ()
    waiting = srun(second)
    assert srun(second, port_count=1)[0].step.ports == (7002,)
    rig.finish(first.id)
    assert waiting[-1].step.ports == (7000, 7001)


def test_not_even_root_may_attach_to_the_step_of_another():
    job = RunningJob()
    job.srun(asynchronous=False)
    attach = AttachToStep(JobRef(job.id, step=0), b"")
    assert job.rig.call(attach)[0].detail.startswith("only ann may")
    assert job.rig.call(attach, ANN) == [Done()]


def test_the_extern_step_holds_nothing_delays_nobody_and_completes_with_its_job():
    job = RunningJob("PrologFlags=Contain")
    extern = job.steps[EXTERN_STEP]
    assert job.swait() == [Done()]
    job.srun()
    assert job.running == [0]
    assert job.rig.call(calls.KillJobs((JobRef(job.id, step=EXTERN_STEP),)))[0].failures
    job.rig.call(calls.KillJobs((JobRef(job.id),)))
    job.rig.finish(job.id)
    assert extern.state is JobState.COMPLETED
