"""Backfill under a simulated clock. The invariants check every backfill reservation after every event."""

from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import sample_size
from simulation.cloud_rig import CloudRig
from simulation.rig import Rig, requests

from batchyard.conf.records import Gres
from batchyard.sched.model import calls
from batchyard.sched.model.job import JobRef, JobSpec, JobState
from batchyard.sched.model.resources import ResourceRequest

HOUR = 3600


def submit(rig, limit, time_min=0, **request):
    return rig.cluster.jobs[
        rig.submit(JobSpec(request=ResourceRequest(**request), time_limit=limit, time_min=time_min))
    ]


def on_c(rig, limit, time_min=0, **request):
    """That node has 4 CPUs, 2000 MiB and one GPU."""
    return submit(rig, limit, time_min, exclude=("a", "b"), **request)


def expected_starts(rig):
    return {each.job: each.start_time for each in rig.call(calls.ListExpectedStarts())[0].starts}


def gpu(amount):
    return (Gres("gpu", "", Decimal(amount) if isinstance(amount, str) else amount),)


@pytest.mark.parametrize(
    ("part", "whole"),
    [
        ({"ntasks": 2}, {"ntasks": 4}),
        ({"mem_per_node": 900}, {"mem_per_node": 1900}),
        ({"gres_per_job": gpu("0.5")}, {"gres_per_job": gpu(1)}),
        ({"gres_per_node": (Gres("disk", "", 5),)}, {"gres_per_node": (Gres("disk", "", 10),)}),
        ({"licenses": (Gres("cad"),)}, {"licenses": (Gres("cad", "", 3),)}),
    ],
)
def test_a_job_jumps_ahead_only_if_it_ends_in_time(part, whole):
    rig = Rig("cr_cpu_memory", default_mem_per_cpu=10)
    first, wide = on_c(rig, HOUR, **part), on_c(rig, HOUR, **whole)
    long, short = on_c(rig, HOUR + 60, **part), on_c(rig, HOUR, **part)
    assert [job.state for job in (wide, long, short)] == [JobState.PENDING, JobState.PENDING, JobState.RUNNING]
    assert expected_starts(rig) == {wide.id: rig.now + HOUR, long.id: rig.now + 2 * HOUR}
    rig.finish(first.id)
    rig.finish(short.id)
    assert (wide.state, long.state) == (JobState.RUNNING, JobState.PENDING)


def test_a_long_job_may_use_what_the_reservation_leaves_of_a_node():
    rig = Rig()
    on_c(rig, HOUR, gres_per_job=gpu(1))
    waiting, beside = on_c(rig, HOUR, gres_per_job=gpu(1), ntasks=2), on_c(rig, None, ntasks=2)
    assert (waiting.state, beside.state, on_c(rig, None).state) == (
        JobState.PENDING,
        JobState.RUNNING,
        JobState.PENDING,
    )


def test_nothing_jumps_ahead_under_the_builtin_scheduler():
    rig = Rig(backfill=False)
    on_c(rig, HOUR)
    assert [on_c(rig, 60, ntasks=tasks).reason for tasks in (4, 1)] == ["Resources", "Priority"]


def test_no_expected_start_jumps_ahead_under_the_builtin_scheduler():
    rig = Rig(backfill=False)
    running = on_c(rig, HOUR, ntasks=2)
    wide = on_c(rig, HOUR, ntasks=3)
    short = on_c(rig, 60)
    assert expected_starts(rig) == {wide.id: rig.now + HOUR, short.id: rig.now + HOUR}
    rig.finish(running.id)
    assert wide.state is short.state is JobState.RUNNING


def test_a_job_that_accepts_less_time_gets_what_is_left():
    rig = Rig()
    on_c(rig, HOUR)
    on_c(rig, HOUR, ntasks=4)
    rig.wait(90)
    flexible = on_c(rig, 5 * HOUR, time_min=600)
    assert (flexible.state, flexible.time_limit) == (JobState.RUNNING, HOUR - 120)
    assert on_c(rig, 5 * HOUR, time_min=HOUR).state is JobState.PENDING


def test_a_reservation_follows_a_change_of_time_limit():
    rig = Rig()
    first, wide, long = on_c(rig, HOUR), on_c(rig, HOUR, ntasks=4), on_c(rig, 2 * HOUR)
    rig.call(calls.UpdateJobs((JobRef(first.id),), ("time_limit",), JobSpec(time_limit=3 * HOUR)))
    assert expected_starts(rig)[wide.id] == rig.now + 3 * HOUR
    assert long.state is JobState.RUNNING


@pytest.mark.parametrize("limit", [600, None])
def test_a_whole_gpu_job_does_not_starve_behind_a_stream_of_fractions(limit):
    rig = Rig()
    fractions = [on_c(rig, limit, gres_per_job=gpu("0.5"))]
    whole = on_c(rig, 600, gres_per_job=gpu(1))
    while whole.state is JobState.PENDING:
        rig.wait(200)
        fractions.append(on_c(rig, limit, gres_per_job=gpu("0.5")))
        for job in fractions:
            if job.active and rig.now - job.start_time >= 400:
                rig.finish(job.id)
        assert len(fractions) < 5


def test_the_invariants_notice_a_delayed_reservation():
    rig = Rig()
    on_c(rig, HOUR)
    on_c(rig, HOUR, ntasks=4)
    short = on_c(rig, 60)
    rig.cluster.timeline.end_of[short.id] += HOUR
    rig.cluster.timeline.ends = sorted((end, job) for job, end in rig.cluster.timeline.end_of.items())
    with pytest.raises(AssertionError, match="is delayed"):
        rig.core.check_invariants()


arrivals = st.tuples(
    requests, st.sampled_from([60, 120, 600, HOUR]), st.floats(0.05, 1), st.sampled_from([0, 0, 7, 100])
)


@settings(max_examples=sample_size(30), derandomize=True, deadline=None)
@given(st.lists(arrivals, min_size=8, max_size=25), st.sampled_from(["cr_cpu", "cr_core_memory"]))
def test_the_first_job_in_the_queue_starts_by_every_time_that_it_was_promised(workload, select):
    rig, run_times, promised_starts = Rig(select, default_mem_per_cpu=100, min_job_age=0), {}, {}

    def step(until):
        """To the next end of a job, if that comes first."""
        if queued := expected_starts(rig):
            promised_starts[min(queued)] = min(queued[min(queued)], promised_starts.get(min(queued), float("inf")))
        running = (job for job in rig.cluster.jobs.values() if job.active)
        time, job = min(((job.start_time + run_times[job.id], job.id) for job in running), default=(until, 0))
        rig.wait(max(0, min(time, until) - rig.now))
        if time <= until:
            rig.finish(job)

    for request, limit, part, pause in workload:
        if job := rig.submit(JobSpec(request=request, time_limit=limit)):
            run_times[job] = (limit - 1) * part
        until = rig.now + pause
        while rig.now < until:
            step(until)
    while rig.cluster.allocations:
        step(rig.now + HOUR)
    assert not rig.cluster.queue.classes_of
    assert all(rig.cluster.jobs[job].start_time <= time + 0.01 for job, time in promised_starts.items())


class RigWithoutHeartbeats(CloudRig):
    watch_nodes = False


@pytest.mark.parametrize("ahead", [3, 4, 12])
@pytest.mark.parametrize("stream_limit", [HOUR, 40 * 24 * HOUR])
def test_a_job_deep_in_the_queue_is_not_passed_by_a_stream_of_small_ones(ahead, stream_limit):
    """The jobs before it wait a month for n1, and leave most of n2's CPUs unreserved."""
    rig = RigWithoutHeartbeats("NodeName=n[1-2] CPUs=32 Gres=gpu:1")
    rig.job(gres_per_node=gpu(1), time_limit=30 * 24 * HOUR)
    stream = [rig.job(nodelist=("n2",), cpus_per_task=8, time_limit=HOUR)]
    for number in range(ahead):
        rig.job(min_nodes=2, gres_per_node=gpu(1), time_limit=HOUR + 60 * number)
    deep = rig.job(cpus_per_task=32, time_limit=600)
    for _ in range(2):
        rig.wait(HOUR / 2 - 1)
        stream.append(rig.job(nodelist=("n2",), cpus_per_task=8, time_limit=stream_limit))
    assert [job.active for job in stream] == [True, False, False]
    rig.finish(stream[0].id)
    rig.wait(0)
    assert deep.active
    rig.finish(deep.id)
    rig.wait(0)
    assert stream[1].active, "the gap is still filled"


def test_a_long_queue_of_old_jobs_gets_few_reservations():
    rig = RigWithoutHeartbeats("NodeName=n1 CPUs=8")
    rig.job(cpus_per_task=4, time_limit=10 * HOUR)
    for number in range(30):
        rig.job(cpus_per_task=8, time_limit=HOUR + 60 * number)
    rig.wait(HOUR)
    short, long = rig.job(time_limit=60), rig.job(time_limit=20 * HOUR)
    rig.wait(0)
    assert (short.active, long.active, len(rig.cluster.timeline.reservations)) == (True, False, 4)


def test_no_job_passes_one_that_backfill_does_not_look_at():
    rig = RigWithoutHeartbeats("SchedulerParameters=bf_max_job_test=2\nNodeName=n[1-2] CPUs=8")
    rig.job(cpus_per_task=4, min_nodes=2, time_limit=HOUR)
    waiting = [rig.job(cpus_per_task=8, time_limit=HOUR + 60 * number) for number in range(3)]
    short = rig.job(nodelist=("n2",), max_nodes=1, time_limit=60)
    rig.wait(0)
    assert not short.active
    rig.call(calls.KillJobs((JobRef(waiting[0].id),)))
    rig.wait(0)
    assert short.active


@pytest.mark.parametrize(("time_min", "given"), [(10, 55), (56, None)])
def test_a_shortened_job_leaves_room_for_its_overrun_and_never_gets_more_than_it_asked_for(time_min, given):
    """The wide jobs have reservations from 85 and from 110 minutes, and every job may overrun by 30."""
    rig = RigWithoutHeartbeats("OverTimeLimit=30\nNodeName=n[1-2] CPUs=8")
    rig.job(nodelist=("n1",), cpus_per_task=4, time_limit=55 * 60)
    rig.job(nodelist=("n2",), cpus_per_task=8, time_limit=80 * 60)
    rig.job(nodelist=("n1",), cpus_per_task=8, time_limit=HOUR)
    rig.job(cpus_per_task=8, min_nodes=1, nodelist=("n2",), time_limit=HOUR)
    flexible = rig.job(time_limit=HOUR, time_min=time_min * 60)
    rig.wait(0)
    assert (flexible.time_limit // 60 if flexible.active else None) == given


def test_the_second_job_of_a_class_does_not_pass_one_that_backfill_does_not_look_at():
    rig = RigWithoutHeartbeats("SchedulerParameters=bf_max_job_test=2\nNodeName=n1 CPUs=8")
    rig.job(cpus_per_task=2, time_limit=HOUR)
    blocker = rig.job(cpus_per_task=6, time_limit=HOUR)
    rig.job(cpus_per_task=8, time_limit=HOUR)
    first = rig.job(time_limit=60)
    rig.job(cpus_per_task=8, time_limit=2 * HOUR)
    second = rig.job(time_limit=60)
    rig.finish(blocker.id)
    rig.wait(0)
    assert (first.active, second.active) == (True, False)


def test_without_backfill_later_jobs_leave_the_licenses_that_an_earlier_one_waits_for():
    rig = Rig(backfill=False)
    first, _ = (submit(rig, HOUR, licenses=(Gres("cad", "", count),)) for count in (1, 3))
    later, other = submit(rig, HOUR, licenses=(Gres("cad"),)), submit(rig, HOUR)
    assert (first.active, later.reason, other.active) == (True, "Licenses", True)


@pytest.mark.parametrize("returning", [("n1", "n2"), ("n1",)])
def test_a_job_keeps_its_place_while_nodes_register_after_a_restart(returning):
    rig = RigWithoutHeartbeats("NodeName=n[1-2] CPUs=8")
    rig.job(nodelist=("n2",), time_limit=HOUR)
    rig.job(min_nodes=2, cpus_per_task=8, time_limit=HOUR)
    long = rig.job(time_limit=2 * HOUR).id
    rig.load()
    for node in returning:
        rig.register(node)
        rig.wait(1)
        assert not rig.cluster.jobs[long].active
    rig.wait(5)
    assert rig.cluster.jobs[long].active == ("n2" not in returning)


@pytest.mark.parametrize("way_out", ["other partition", "array throttle"])
def test_the_next_job_is_not_passed_when_the_one_with_the_reservation_leaves_the_queue_in_mid_pass(way_out):
    """After the start on n3, `first` no longer waits for nodes. So `wide` is within the depth, and `long` must wait."""
    rig = RigWithoutHeartbeats(
        "SchedulerParameters=bf_plan_depth=1\nNodeName=n[1-4] CPUs=8\n"
        "PartitionName=pair Nodes=n[1-2]\nPartitionName=spare Nodes=n[3-4]"
    )
    rig.job(nodelist=("n1",), cpus_per_task=8, time_limit=HOUR)
    rig.job(nodelist=("n2",), time_limit=HOUR)
    rig.job(nodelist=("n4",), time_limit=10 * HOUR)
    rig.job(partitions=("spare",), min_nodes=2, cpus_per_task=8)  # so that only backfill starts a job on n3
    held = {"time_limit": 2 * HOUR, "hold": True}
    if way_out == "other partition":
        first = backfilled = rig.job(partitions=("pair", "spare"), cpus_per_task=8, **held)
    else:
        first = rig.job(partitions=("pair",), cpus_per_task=8, array=((0, 1, 1),), array_throttle=1, **held)
        last_task = JobRef(first.id, ((1, 1, 1),))
        rig.call(calls.UpdateJobs((last_task,), ("partitions",), JobSpec(partitions=("spare",))))
        backfilled = rig.cluster.jobs[first.id + 1]
    wide = rig.job(partitions=("pair",), min_nodes=2, cpus_per_task=8, **held)
    long = rig.job(partitions=("pair",), **held)
    rig.call(calls.ControlJobs((JobRef(first.id), JobRef(wide.id), JobRef(long.id)), calls.JobAction.RELEASE))
    rig.wait(0)
    assert (backfilled.backfilled, backfilled.nodes) == (True, ["n3"])
    assert not long.active
    assert expected_starts(rig)[wide.id] == pytest.approx(rig.now + HOUR, abs=1)


def test_without_backfill_a_job_behind_held_licenses_keeps_its_place_while_nodes_register():
    """Until the wait is over, nobody knows that the first job lacks its node and so holds no licenses."""
    rig = RigWithoutHeartbeats("SchedulerType=sched/builtin\nLicenses=cad:1\nNodeName=n[1-3] CPUs=8")
    cad = (Gres("cad"),)
    rig.call(calls.UpdateNodes(("n1",), "DRAIN", "test"))
    rig.job(nodelist=("n2",), max_nodes=1, time_limit=HOUR)
    rig.job(nodelist=("n1",), max_nodes=1, licenses=cad, time_limit=HOUR)
    rig.job(min_nodes=2, cpus_per_task=8, licenses=cad, time_limit=HOUR)
    later = rig.job(time_limit=HOUR).id
    rig.load()
    for node in ("n3", "n2", "n1"):
        rig.register(node)
        rig.wait(1)
        assert not rig.cluster.jobs[later].active


def test_without_backfill_no_later_job_takes_the_licenses_of_one_whose_node_has_yet_to_register():
    rig = RigWithoutHeartbeats("SchedulerType=sched/builtin\nLicenses=cad:1\nNodeName=n[1-3] CPUs=8")
    cad = (Gres("cad"),)
    rig.call(calls.UpdateNodes(("n1",), "DRAIN", "test"))
    rig.job(min_nodes=2, exclude=("n3",), time_limit=HOUR)
    earlier = rig.job(exclude=("n3",), licenses=cad, begin=rig.now + 60, time_limit=HOUR).id
    later = rig.job(exclude=("n1", "n2"), licenses=cad, begin=rig.now + 60, time_limit=HOUR).id
    rig.now += 60
    rig.load()
    for node in ("n3", "n2", "n1"):
        rig.register(node)
        rig.wait(1)
    assert (rig.cluster.jobs[earlier].active, rig.cluster.jobs[later].active) == (True, False)
