"""Long requests, with a clock that ends a slice after every step or two, and with other events between the slices."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation.lab import ANN, BOB, Lab
from simulation.sky import Sky

from batchyard.client.transport.codec import encode
from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.sched.model import calls, events
from batchyard.sched.model.calls import ControlJobs, JobAction, KillJobs
from batchyard.sched.model.job import JobRef, JobSpec, JobState
from batchyard.sched.model.replies import JobErrors
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.state.slicing import SLICE_SECONDS, Backlog, TimeSlice

_tickets = itertools.count(10**6)


def short_slices():
    return itertools.count(step=SLICE_SECONDS * 0.6).__next__


def begin(rig, call, caller=ANN):
    """Gives the rpc_id. The invariants hold only between whole requests, so they are not checked."""
    rig.cluster.time_slice.clock = short_slices()
    rig._carry_out(events.RpcReceived(rpc_id := next(_tickets), caller, call))
    return rpc_id


def ticks(rig):
    while rig.core.wake_time <= rig.now:
        yield
        rig._carry_out(events.Tick())
    rig.cluster.time_slice.clock = None
    rig.core.check_invariants()


def in_slices(rig, call, caller=ANN):
    rpc_id = begin(rig, call, caller)
    assert len(list(ticks(rig))) > 1
    (answer,) = rig.replies[rpc_id]
    return answer


def full_lab(**settings):
    lab = Lab(**settings)
    return lab, lab.job(BOB, min_nodes=3, exclusive="NODE", time_limit=3600)


def refs(jobs):
    return tuple(JobRef(job.id) for job in jobs)


def order(lab):
    pending = (job for job in lab.cluster.jobs.values() if job.state is JobState.PENDING)
    return [job.id for job in sorted(pending, key=lambda job: job.priority_key, reverse=True)]


def test_users_take_turns_however_much_work_one_has():
    backlog, steps = Backlog(), []

    def work(name):
        for _ in range(3):
            steps.append(name)
            yield

    for user, name in (1, "a"), (1, "b"), (1, "c"), (2, "x"):
        backlog.add(user, name, work(name))
    backlog.advance(TimeSlice())
    assert "".join(steps) == "axbxcxabcabc" and not backlog


@settings(max_examples=30, derandomize=True)
@given(st.sets(st.integers(0, 40), min_size=1), st.integers(1, 4), st.integers(0, 40), st.integers(1, 5))
def test_the_pieces_of_a_range_hold_its_members(members, step, highest, size):
    whole = ranges.parse_ranges(",".join([*map(str, members), f"20-{10**3}:{step}"]))
    pieces = list(ranges.chunks(whole, highest, size))
    assert all(ranges.is_well_formed(piece) and len(piece) <= size for piece in pieces)
    assert [n for piece in pieces for n in ranges.members(piece)] == [n for n in ranges.members(whole) if n <= highest]


@pytest.mark.parametrize(
    "request_for",
    [
        KillJobs,
        lambda targets: ControlJobs(targets, JobAction.HOLD),
        lambda targets: ControlJobs(targets, JobAction.TOP),
        lambda targets: calls.UpdateJobs(targets, ("time_limit",), JobSpec(time_limit=60)),
    ],
)
def test_slices_change_no_result(request_for):
    results = []
    for ask in in_slices, lambda lab, call: lab.call(call, ANN)[0]:
        lab, blocker = full_lab()
        jobs = [lab.job(time_limit=600) for _ in range(50)]
        array = lab.job(array=((1, 30, 1),), time_limit=600)
        targets = *refs(jobs[40:]), JobRef(array.id, ((2, 20, 3),)), JobRef(blocker.id), JobRef(999)
        outcome = ask(lab, request_for(targets))
        assert [ref for ref, _ in outcome.failures] == [JobRef(blocker.id), JobRef(999)]
        results.append((outcome, encode(list(lab.core.list_jobs(ANN, calls.ListJobs())))))
    assert results[0] == results[1]


def test_cancelling_starts_none_of_the_jobs_that_it_names():
    lab = Lab()
    jobs = [lab.job(ntasks=8, max_nodes=1) for _ in range(5)]  # two run, and the small node stays free
    for _ in range(10):
        jobs.append(lab.job(dependencies=parse_dependencies(f"afterany:{jobs[-1].id}")))
    assert in_slices(lab, KillJobs(refs(jobs))) == JobErrors()
    assert {job.state for job in jobs} == {JobState.CANCELLED}
    assert [job for job in jobs if job.start_time] == jobs[:2]


@pytest.mark.parametrize("tasks", [(), ((1, 40, 1),)])
def test_no_task_escapes_by_starting_while_its_array_is_updated(tasks):
    lab = Lab()
    array = lab.job(array=((1, 40, 1),), cpus_per_task=4)
    begin(lab, calls.UpdateJobs((JobRef(array.id, tasks),), ("comment",), JobSpec(comment="new")))
    for _, running in zip(ticks(lab), itertools.chain(list(lab.running), itertools.repeat(None)), strict=False):
        if running:
            node, key = running
            lab._carry_out(events.StepEnded(node, events.Result(key)))
    assert len(lab.cluster.jobs) > 6
    assert {job.spec.comment for job in lab.cluster.jobs.values()} == {"new"}


def test_top_takes_an_ordered_list_and_two_at_once_move_nobody_else_back():
    lab, _ = full_lab()
    jobs = [lab.job(BOB if number % 3 == 1 else ANN) for number in range(90)]
    others = [(place, job.id) for place, job in enumerate(jobs) if job.owner is BOB]
    for job in jobs[-1], jobs[-3]:
        begin(lab, ControlJobs(refs([job]), JobAction.TOP))
    list(ticks(lab))
    assert [(place, order(lab)[place]) for place, _ in others] == others
    assert order(lab)[0] in (jobs[-1].id, jobs[-3].id)
    in_slices(lab, ControlJobs(refs([jobs[30], jobs[60]]), JobAction.TOP))
    assert order(lab)[:3] == [jobs[30].id, jobs[1].id, jobs[60].id]


def test_a_request_stops_when_its_caller_hangs_up():
    lab, _ = full_lab()
    jobs = [lab.job() for _ in range(20)]
    rpc_id = begin(lab, ControlJobs(refs(jobs), JobAction.HOLD))
    lab._carry_out(events.RpcClosed(rpc_id))
    list(ticks(lab))
    assert jobs[0].held and not jobs[-1].held and rpc_id not in lab.replies


@pytest.mark.parametrize("interruption", ["none", "cancel", "reconfigure"])
def test_a_forecast_outlives_changes_between_its_steps(interruption):
    lab, blocker = full_lab()
    jobs = [lab.job(min_nodes=3, exclusive="NODE", time_limit=600 + 60 * (n % 3)) for n in range(12)]
    rpc_id = begin(lab, calls.ListExpectedStarts())
    for number, _ in enumerate(ticks(lab)):
        if number == 3 and interruption == "cancel":
            lab._carry_out(events.RpcReceived(0, ANN, KillJobs(refs([jobs.pop()]))))
        elif number == 3 and interruption == "reconfigure":
            lab._carry_out(events.Reconfigured(lab.config))
    starts = itertools.accumulate((job.time_limit for job in jobs), initial=blocker.time_limit_end)
    forecasts = lab.replies[rpc_id][0].starts
    assert [(each.job, each.start_time) for each in forecasts] == list(zip([j.id for j in jobs], starts, strict=False))


def test_queries_leave_the_records_and_the_plans_as_they_were():
    lab, _ = full_lab()
    for _ in range(5):
        lab.job(min_nodes=2, licenses=lab.config.settings.licenses, time_limit=600)

    def state():
        return (
            encode(lab.cluster.jobs),
            dict(lab.cluster.timeline.reservations),
            lab.cluster.timeline.backfill.gained_room,
        )

    before = state()
    list(lab.core.list_jobs(ANN, calls.ListJobs()))
    in_slices(lab, calls.ListExpectedStarts())
    in_slices(lab, calls.WillRun(JobSpec()))
    assert state() == before


def test_the_autoscaler_launches_the_same_nodes_in_slices():
    launched = []
    for clock in None, short_slices():
        sky = Sky()
        for cpus in 1, 2, 3, 64:
            sky.submit(JobSpec(request=ResourceRequest(cpus_per_task=cpus), array=((1, 3, 1),)))
        sky.cluster.time_slice.clock = clock
        sky.now += 2
        list(ticks(sky))
        launched.append({node.name for node in sky.cluster.node_table.launched_nodes()})
    assert launched[0] == launched[1] != set()


def test_what_cannot_be_sliced_is_refused_by_its_limit():
    lab = Lab()
    assert "at most 2 selectors" in lab.job(ntasks=8000, select=("node=a", "node=b", "node=c"), hold=True)
    (refusal,) = lab.call(calls.NotifyJobs(refs([lab.job()]), "x" * 9000))
    assert "8192 characters" in refusal.detail
