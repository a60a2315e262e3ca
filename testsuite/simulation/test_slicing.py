"""Long requests, with a clock that ends a slice after every step or two, and with other events between the slices."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation.accounting_rig import ANN, BOB, AccountingRig
from simulation.cloud_rig import CloudRig

from batchyard.client.transport.codec import encode
from batchyard.conf.values import ranges
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.sched.model import calls, events, node_reports
from batchyard.sched.model.calls import ControlJobs, JobAction, KillJobs
from batchyard.sched.model.job import JobRef, JobSpec, JobState
from batchyard.sched.model.replies import JobErrors
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepResult
from batchyard.sched.state.slicing import SLICE_SECONDS, Backlog, TimeSlice

_rpc_ids = itertools.count(10**6)


def short_slices():
    return itertools.count(step=SLICE_SECONDS * 0.6).__next__


def begin(rig, call, caller=ANN):
    """Returns the id of the RPC. The invariants hold only between whole requests, so they are not checked."""
    rig.cluster.time_slice.clock = short_slices()
    rig._carry_out(events.RpcReceived(rpc_id := next(_rpc_ids), caller, call))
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


def full_cluster(**settings):
    rig = AccountingRig(**settings)
    return rig, rig.job(BOB, min_nodes=3, exclusive="NODE", time_limit=3600)


def refs(jobs):
    return tuple(JobRef(job.id) for job in jobs)


def order(rig):
    pending = (job for job in rig.cluster.jobs.values() if job.state is JobState.PENDING)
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
    for ask in in_slices, lambda rig, call: rig.call(call, ANN)[0]:
        rig, blocker = full_cluster()
        jobs = [rig.job(time_limit=600) for _ in range(50)]
        array = rig.job(array=((1, 30, 1),), time_limit=600)
        targets = *refs(jobs[40:]), JobRef(array.id, ((2, 20, 3),)), JobRef(blocker.id), JobRef(999)
        outcome = ask(rig, request_for(targets))
        assert [ref for ref, _ in outcome.failures] == [JobRef(blocker.id), JobRef(999)]
        results.append((outcome, encode(list(rig.core.list_jobs(ANN, calls.ListJobs())))))
    assert results[0] == results[1]


def test_cancelling_starts_none_of_the_jobs_that_it_names():
    rig = AccountingRig()
    jobs = [rig.job(ntasks=8, max_nodes=1) for _ in range(5)]  # two run, and the small node stays free
    for _ in range(10):
        jobs.append(rig.job(dependencies=parse_dependencies(f"afterany:{jobs[-1].id}")))
    assert in_slices(rig, KillJobs(refs(jobs))) == JobErrors()
    assert {job.state for job in jobs} == {JobState.CANCELLED}
    assert [job for job in jobs if job.start_time] == jobs[:2]


@pytest.mark.parametrize("tasks", [(), ((1, 40, 1),)])
def test_no_task_escapes_by_starting_while_its_array_is_updated(tasks):
    rig = AccountingRig()
    array = rig.job(array=((1, 40, 1),), cpus_per_task=4)
    begin(rig, calls.UpdateJobs((JobRef(array.id, tasks),), ("comment",), JobSpec(comment="new")))
    for _, running in zip(ticks(rig), itertools.chain(list(rig.running), itertools.repeat(None)), strict=False):
        if running:
            node, key = running
            rig._carry_out(node_reports.StepEnded(node, StepResult(key)))
    assert len(rig.cluster.jobs) > 6
    assert {job.spec.comment for job in rig.cluster.jobs.values()} == {"new"}


def test_top_takes_an_ordered_list_and_two_at_once_move_nobody_else_back():
    rig, _ = full_cluster()
    jobs = [rig.job(BOB if number % 3 == 1 else ANN) for number in range(90)]
    others = [(place, job.id) for place, job in enumerate(jobs) if job.owner is BOB]
    for job in jobs[-1], jobs[-3]:
        begin(rig, ControlJobs(refs([job]), JobAction.TOP))
    list(ticks(rig))
    assert [(place, order(rig)[place]) for place, _ in others] == others
    assert order(rig)[0] in (jobs[-1].id, jobs[-3].id)
    in_slices(rig, ControlJobs(refs([jobs[30], jobs[60]]), JobAction.TOP))
    assert order(rig)[:3] == [jobs[30].id, jobs[1].id, jobs[60].id]


def test_a_request_stops_when_its_caller_hangs_up():
    rig, _ = full_cluster()
    jobs = [rig.job() for _ in range(20)]
    rpc_id = begin(rig, ControlJobs(refs(jobs), JobAction.HOLD))
    rig._carry_out(events.RpcClosed(rpc_id))
    list(ticks(rig))
    assert jobs[0].held and not jobs[-1].held and rpc_id not in rig.replies


@pytest.mark.parametrize("interruption", ["none", "cancel", "reconfigure"])
def test_a_long_query_outlives_changes_between_its_slices(interruption):
    rig, blocker = full_cluster()
    jobs = [rig.job(min_nodes=3, exclusive="NODE", time_limit=600 + 60 * (n % 3)) for n in range(12)]
    rpc_id = begin(rig, calls.ListExpectedStarts())
    for number, _ in enumerate(ticks(rig)):
        if number == 3 and interruption == "cancel":
            rig._carry_out(events.RpcReceived(0, ANN, KillJobs(refs([jobs.pop()]))))
        elif number == 3 and interruption == "reconfigure":
            rig._carry_out(events.Reconfigured(rig.config))
    starts = itertools.accumulate((job.time_limit for job in jobs), initial=blocker.time_limit_end)
    forecasts = rig.replies[rpc_id][0].starts
    assert [(each.job, each.start_time) for each in forecasts] == list(zip([j.id for j in jobs], starts, strict=False))


def test_queries_leave_the_records_and_the_backfill_reservations_as_they_were():
    rig, _ = full_cluster()
    for _ in range(5):
        rig.job(min_nodes=2, licenses=rig.config.settings.licenses, time_limit=600)

    def state():
        return (
            encode(rig.cluster.jobs),
            dict(rig.cluster.timeline.reservations),
            rig.cluster.timeline.backfill.gained_room,
        )

    before = state()
    list(rig.core.list_jobs(ANN, calls.ListJobs()))
    in_slices(rig, calls.ListExpectedStarts())
    in_slices(rig, calls.WillRun(JobSpec()))
    assert state() == before


def test_the_autoscaler_launches_the_same_nodes_in_slices():
    launched = []
    for clock in None, short_slices():
        rig = CloudRig()
        for cpus in 1, 2, 3, 64:
            rig.submit(JobSpec(request=ResourceRequest(cpus_per_task=cpus), array=((1, 3, 1),)))
        rig.cluster.time_slice.clock = clock
        rig.now += 2
        list(ticks(rig))
        launched.append({node.name for node in rig.cluster.node_table.launched_nodes()})
    assert launched[0] == launched[1] != set()


def test_what_cannot_be_sliced_is_refused_by_its_limit():
    rig = AccountingRig()
    assert "at most 2 selectors" in rig.job(ntasks=8000, select=("node=a", "node=b", "node=c"), hold=True)
    (refusal,) = rig.call(calls.NotifyJobs(refs([rig.job()]), "x" * 9000))
    assert "8192 characters" in refusal.detail
