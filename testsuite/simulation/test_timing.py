"""What happens over minutes and hours, under the simulated clock."""

from simulation.rig import USERS, Rig

from batchyard.conf.values.dependency import Dependencies, Dependency
from batchyard.sched.model import calls
from batchyard.sched.model.job import Exit, JobKind, JobRef, JobSpec, JobState, WarningSignal
from batchyard.sched.model.replies import JobSubmitted, StepUpdate, StepWaiting
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepSpec

EVERYTHING = ResourceRequest(3, 3, exclusive="NODE")


def job_of(rig, **fields):
    return rig.cluster.jobs[rig.submit(JobSpec(**fields))]


def test_the_warning_signal_and_the_limit_come_on_the_second():
    rig = Rig()
    job = job_of(rig, time_limit=120, warning=WarningSignal(10, 90, True), mail_types=("TIME_LIMIT_50", "FAIL"))
    rig.wait(119.5)
    assert [(time - job.start_time, signal.signal) for time, signal in rig.signals] == [(30, 10)]
    assert job.state is JobState.RUNNING
    rig.wait(0.5)
    assert job.state is JobState.TIMEOUT
    rig.finish(job.id, Exit(0, 15))
    assert rig.mails == [(job.id, "Reached 50% of time limit"), (job.id, "Failed")]


def test_only_a_lead_as_long_as_the_limit_is_put_off():
    rig = Rig()
    start = rig.now
    for lead in (58, 90):
        job_of(rig, time_limit=60, warning=WarningSignal(10, lead, True))
    rig.wait(30)
    assert [time - start for time, _ in rig.signals] == [2, 10]


def test_time_spent_suspended_does_not_count():
    rig = Rig()
    job = job_of(rig, time_limit=60)
    rig.call(calls.ControlJobs((JobRef(job.id),), calls.JobAction.SUSPEND))
    rig.wait(1000)
    rig.call(calls.ControlJobs((JobRef(job.id),), calls.JobAction.RESUME))
    rig.wait(59)
    assert job.state is JobState.RUNNING
    rig.wait(1)
    assert job.state is JobState.TIMEOUT


def test_begin_deadline_and_a_delayed_dependency():
    rig = Rig()
    start = rig.now
    late = job_of(rig, begin=start + 500)
    follower = job_of(rig, dependencies=Dependencies((Dependency("after", late.id, delay=60),)))
    doomed = job_of(rig, hold=True, deadline=start + 200, time_limit=60)
    assert (late.reason, follower.reason) == ("BeginTime", "Dependency")
    rig.wait(600)
    assert (late.start_time - start, follower.start_time - start) == (500, 560)
    assert (doomed.state, doomed.end_time - start) == (JobState.DEADLINE, 140)


def test_a_requeued_job_starts_at_once_until_it_loops():
    rig = Rig(requeue_exit=(7,))
    job, pauses = rig.submit(), []
    for _ in range(6):
        ended = rig.now
        rig.end(*next(iter(rig.running)), exit=Exit(7))
        while not rig.running:
            rig.wait(1)
        pauses.append(rig.cluster.jobs[job].start_time - ended)
    assert pauses == [0, 0, 0, 2, 4, 8]


def test_a_silent_node_is_given_up_and_its_old_copy_is_stopped_before_it_is_used_again():
    rig = Rig(return_to_service=1)
    job = rig.submit()
    (old,) = rig.running
    rig.silent.add("a")
    rig.wait(400)
    assert (rig.cluster.jobs[job].run, rig.cluster.jobs[job].nodes) == (1, ["b"])
    rig.silent.clear()
    rig.register("a")
    assert not rig.cluster.node_table.nodes["a"].usable
    rig.end(*old)
    assert rig.cluster.node_table.nodes["a"].usable


def test_a_rebooted_node_s_job_is_requeued_and_not_launched_again():
    rig = Rig()
    job = rig.submit()
    rig.running.clear()
    rig.register("a", incarnation="second")
    assert rig.cluster.jobs[job].run == 1


def test_a_repeated_request_makes_nothing_twice_even_after_a_restart():
    rig = Rig()
    submit = calls.SubmitJob(b"same", JobSpec(request=rig.gpus(1)))
    step = calls.CreateStep(b"step", 1, StepSpec())
    rig.call(submit)
    rig.call(step)
    rig.end(*list(rig.running)[-1])
    rig.restart()
    assert rig.call(submit) == [JobSubmitted(1)]
    assert [(reply.step.id, reply.step.state) for reply in rig.call(step)] == [(0, JobState.COMPLETED)]


def test_a_waiting_step_takes_its_id_when_it_starts():
    rig = Rig()
    job = job_of(rig, request=ResourceRequest(ntasks=3, gres_per_job=rig.gpus(1).gres_per_job))
    rig.gpu_step(job)
    waiting = rig.gpu_step(job)
    rig.call(calls.CreateStep(rig.token(), job.id, StepSpec(overlap=True)))
    rig.end(*next(each for each in rig.running if each[1].step == 0))
    assert [type(reply) for reply in waiting] == [StepWaiting, StepWaiting, StepUpdate]
    assert waiting[-1].step.id == 2


def test_a_wide_job_is_not_starved_by_later_ones():
    rig = Rig()
    first, wide, small = job_of(rig), job_of(rig, request=EVERYTHING), job_of(rig)
    assert (wide.reason, small.reason) == ("Resources", "Priority")
    rig.finish(first.id)
    assert (wide.state, small.reason) == (JobState.RUNNING, "Resources")


def test_an_allocation_whose_command_never_comes_back_is_cancelled():
    rig = Rig()
    job = rig.submit(JobSpec(JobKind.ATTACHED))
    rig.call(calls.AttachToJob(job))
    rig.wait(1000)
    rig.restart()
    rig.wait(100)
    assert rig.cluster.jobs[job].state is JobState.RUNNING
    rig.wait(100)
    assert rig.cluster.jobs[job].state is JobState.CANCELLED


def test_exclusive_user_keeps_other_users_off_the_node():
    rig = Rig()
    alone = job_of(rig, request=ResourceRequest(exclusive="USER"))
    same, other = job_of(rig), rig.cluster.jobs[rig.submit(caller=USERS[1])]
    assert alone.nodes == same.nodes != other.nodes


def test_a_million_tasks_are_one_record():
    rig = Rig(max_array_size=10**6 + 1)
    job = rig.submit(JobSpec(array=((1, 10**6, 1),), array_throttle=2))
    assert len(rig.cluster.jobs) == 3
    assert rig.cluster.jobs[job].reason == "JobArrayTaskLimit"


def test_a_million_tasks_are_cancelled_by_the_range_and_never_split_at_once():
    rig = Rig(max_array_size=2_000_000)
    array, half = rig.submit(JobSpec(array=((1, 1_000_000, 1),), hold=True)), ((2, 500_000, 1),)
    ((_, refusal),) = rig.call(calls.ControlJobs((JobRef(array, half),), calls.JobAction.RELEASE))[0].failures
    assert "MaxJobCount" in refusal.detail
    rig.call(calls.KillJobs((JobRef(array, half),)))
    assert rig.cluster.jobs[array].pending_tasks == ((1, 1, 1), (500_001, 1_000_000, 1))


def test_an_allocation_whose_command_died_before_it_attached_is_cancelled_soon():
    rig = Rig()
    job = rig.submit(JobSpec(JobKind.ATTACHED))
    rig.wait(10)
    assert rig.cluster.jobs[job].state is JobState.RUNNING
    rig.wait(10)
    assert rig.cluster.jobs[job].state is JobState.CANCELLED
