"""Reservations under a simulated clock. Nodes a and b have 4 cores of 2 threads and 4 GPUs; c has 4 CPUs and 1 GPU."""

import time
from datetime import datetime
from decimal import Decimal

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sampling import sample_size
from simulation.rig import NODES, ROOT, Rig, requests

from batchyard.conf.records import Gres, PartitionConf
from batchyard.conf.values.times import next_occurrence
from batchyard.sched.model import calls
from batchyard.sched.model.elastic import RunProgram
from batchyard.sched.model.job import Identity, JobRef, JobSpec, JobState, WarningSignal
from batchyard.sched.model.replies import Refusal
from batchyard.sched.model.reservations import (
    CreateReservation,
    DeleteReservation,
    ListReservations,
    ReservationChanges,
    UpdateReservation,
)
from batchyard.sched.model.resources import ResourceRequest

HOUR = 3600
DAY = 86400
ANN = Identity(1001, 1, name="ann", group_names=("bio",))
BOB = Identity(1002, 2, name="bob", group_names=("chem",))
ALL = ("ALL",)


class ReservationRig(Rig):
    """A reservation is named r, is for ann and lasts an hour, and a job is bob's, unless a test says otherwise."""

    def ask(self, call, caller=ROOT):
        """Makes the call. Returns the refusal's message, or "" if there is none."""
        (answer,) = self.call(call, caller)
        self.wait(0)
        return answer.message if isinstance(answer, Refusal) else ""

    def try_reserve(self, name="r", after=0, **fields):
        fields = {"start": self.now + after, "duration": HOUR, "users": ("ann",)} | fields
        return self.ask(CreateReservation(name, ReservationChanges(**fields)))

    def reserve(self, name="r", after=0, **fields):
        assert self.try_reserve(name, after, **fields) == ""
        return self.records()[name]

    def change(self, name="r", **fields):
        return self.ask(UpdateReservation(name, ReservationChanges(**fields)))

    def records(self, caller=ROOT):
        return {each.record.name: each.record for each in self.call(ListReservations(), caller)[0].reservations}

    def job(self, owner=BOB, limit=600, inside="", spec=None, **request):
        spec = replace(spec or JobSpec(), request=ResourceRequest(**request), time_limit=limit, reservation=inside)
        job = self.submit(spec, owner)
        self.wait(0)
        return job and self.cluster.jobs[job]

    def reason(self, job):
        listing = next(self.core.list_jobs(ROOT, calls.ListJobs(calls.JobFilter((JobRef(job.id),)))))
        return listing.jobs[0].reason

    def finish_completing_jobs(self):
        """Does for the jobs that were ended what their nodes would."""
        for job in [job for job in self.cluster.jobs.values() if job.completing]:
            self.finish(job.id)
        self.wait(0)


def gpus(count):
    return (Gres("gpu", "", count),)


@pytest.mark.parametrize("backfill", [True, False])
def test_only_jobs_that_end_in_time_start_before_maintenance(backfill):
    rig = ReservationRig(backfill=backfill)
    rig.reserve(after=HOUR, nodes=ALL, flags=("MAINT",))
    long = rig.job(limit=HOUR + 60)
    short = rig.job(limit=HOUR)
    assert (rig.reason(long), short.state) == ("ReqNodeNotAvail, Reserved for maintenance", JobState.RUNNING)
    if backfill:
        assert rig.call(calls.ListExpectedStarts())[0].starts[0].start_time == rig.now + 2 * HOUR
    rig.wait(2 * HOUR - 1)
    assert long.state is JobState.PENDING
    rig.wait(1)
    assert long.state is JobState.RUNNING and not rig.records()


def test_a_wide_job_keeps_its_turn_across_a_reservation():
    rig = ReservationRig()
    rig.reserve(nodes=("a",))
    wide = rig.job(min_nodes=3, exclusive="NODE")
    assert (rig.job(limit=2 * HOUR).state, rig.job(limit=HOUR).state) == (JobState.PENDING, JobState.RUNNING)
    assert rig.reason(wide) == "ReqNodeNotAvail, May be reserved for other job"


@pytest.mark.parametrize("backfill", [True, False])
def test_jobs_inside_and_outside_do_not_wait_behind_each_other(backfill):
    rig = ReservationRig(backfill=backfill)
    rig.reserve(nodes=("a",))
    outside = [rig.job(exclusive="NODE", limit=None) for _ in range(3)]
    inside = [rig.job(ANN, inside="r", exclusive="NODE") for _ in range(2)]
    assert [job.nodes for job in outside + inside] == [["b"], ["c"], [], ["a"], []]
    rig.finish(outside[0].id)
    assert outside[2].nodes == ["b"]


@pytest.mark.parametrize(("over_run", "lasts"), [(0, HOUR), (5, HOUR + 300)])
@pytest.mark.parametrize("flags", [(), ("HOURLY",), ("NO_HOLD_JOBS_AFTER_END",)])
def test_jobs_wait_for_their_reservation_and_end_with_it(flags, over_run, lasts):
    rig = ReservationRig(reservation_over_run=over_run)
    rig.reserve(after=600, nodes=("a",), flags=flags)
    ids = [rig.job(ANN, None, "r", exclusive="NODE").id for _ in range(2)]
    assert rig.reason(rig.cluster.jobs[ids[0]]) == "Reservation"
    assert rig.ask(DeleteReservation("r")) == "Requested reservation is in use"
    rig.wait(600 + lasts - 1)
    rig.restart()
    first, second = map(rig.cluster.jobs.get, ids)
    assert (first.state, first.reservation) == (JobState.RUNNING, "r")
    rig.wait(1)
    rig.finish_completing_jobs()
    assert first.state is JobState.TIMEOUT and bool(rig.records()) == ("HOURLY" in flags)
    assert (second.state, rig.reason(second)) == (
        (JobState.RUNNING, "None") if flags else (JobState.PENDING, "ReservationDeleted")
    )


def test_cores_gpus_and_licenses_are_reserved_singly():
    rig = ReservationRig()
    rig.reserve(nodes=("a",), cores=1, gres={"gpu:big": 1}, licenses={"cad": 2})
    half = {"nodelist": ("a",), "gres_per_node": gpus(Decimal("0.5"))}
    cad = {"licenses": (Gres("cad"),)}
    mine = rig.job(ANN, inside="r", **half, **cad)
    others = [rig.job(**half) for _ in range(7)]
    assert [job.active for job in (mine, *others)] == [True] * 7 + [False]
    held = [job.placement[0].resources.fractions[0].device for job in (mine, *others[:6])]
    assert held[0] not in held[1:]
    assert [rig.job(**cad).active for _ in range(2)] == [True, False]
    assert rig.job(ANN, inside="r", **cad).active
    assert not rig.job(ANN, inside="r").active


def test_cores_are_spread_over_the_nodes_asked_for():
    rig = ReservationRig()
    assert [part.cpu_count for part in rig.reserve(node_count=2, cores=4).partial_nodes] == [4, 4]
    with_gpus = rig.reserve("g", node_count=2, gres_per_node={"gpu": 2})
    assert [len(part.gres[0].indexes) for part in with_gpus.partial_nodes] == [2, 2]
    assert rig.reserve("whole", node_count=1).nodes == ("c",)
    assert rig.try_reserve("more", cores=3) == "Requested nodes are busy"


def test_overlap_and_running_jobs_need_flags():
    rig = ReservationRig()
    rig.job(nodelist=("a",))
    assert rig.try_reserve(nodes=("a",)) == "Requested nodes are busy"
    rig.reserve("later", 600, nodes=("a",))
    assert "overlaps" in rig.try_reserve(nodes=("a", "b"), flags=("IGNORE_JOBS",))
    rig.reserve(nodes=("a", "b"), flags=("IGNORE_JOBS", "MAINT"))
    rig.wait(600)
    assert "maintenance" in rig.reason(rig.job(ANN, inside="later"))
    assert rig.job(ANN, inside="r", nodelist=("a",)).active


def test_access_lists_allow_or_deny():
    rig = ReservationRig()
    rig.reserve(node_count=1, accounts=("-x",), partitions=("main",))

    def admitted(account=""):
        return [bool(rig.job(each, inside="r", spec=JobSpec(account=account))) for each in (ROOT, ANN, BOB)]

    assert (admitted(), admitted("x")) == ([True, True, False], [True, False, False])
    assert rig.change(users=("-bob",)) == rig.change(users=("+bob", "-ann", "-cy")) != ""
    for users, expected in [("-ann", [True, True, True]), ("-ann", [True, False, True]), ("ann", [True, True, False])]:
        assert (rig.change(users=(users,)), admitted()) == ("", expected)
    assert (rig.change(users=(), groups=("chem",)), admitted()) == ("", [True, False, True])


def test_users_see_and_delete_only_their_own():
    rig = ReservationRig(private_data=("reservations",))
    rig.reserve(node_count=1)
    assert (list(rig.records(ANN)), list(rig.records(BOB))) == (["r"], [])
    assert rig.ask(DeleteReservation("r"), ANN)
    assert rig.ask(UpdateReservation("r", ReservationChanges(duration=60)), ANN)
    rig.change(flags=("USER_DELETE",))
    assert rig.ask(DeleteReservation("r"), BOB) and not rig.ask(DeleteReservation("r"), ANN)


@pytest.mark.parametrize(
    ("fields", "limit", "attracted"),
    [
        ({}, HOUR, True),
        ({}, HOUR + 60, False),
        ({}, None, False),
        ({"duration": 365 * DAY}, None, True),
        ({"flags": ("MAGNETIC", "DAILY")}, 2 * HOUR, False),
        ({"flags": ("MAGNETIC", "FLEX")}, DAY, True),
    ],
)
def test_a_magnetic_reservation_attracts_the_jobs_that_end_within_it(fields, limit, attracted):
    rig = ReservationRig()
    rig.reserve(**{"nodes": ("c",), "flags": ("MAGNETIC",)} | fields)
    job = rig.job(ANN, limit)
    assert (job.reservation, job.nodes) == (("r", ["c"]) if attracted else ("", ["a"]))


def test_a_job_that_has_waited_too_long_for_a_magnetic_reservation_runs_outside():
    rig = ReservationRig()
    rig.reserve(nodes=("c",), flags=("MAGNETIC",))
    inside, outside, _, late = (rig.job(ANN, HOUR - 60, exclusive="NODE") for _ in range(4))
    rig.wait(120)
    rig.finish(inside.id)
    rig.wait(1)
    assert (late.state, rig.reason(late)) == (JobState.PENDING, "Resources")
    rig.finish(outside.id)
    assert (late.active, late.reservation) == (True, "")


def test_a_job_too_large_for_its_reservation_is_refused_once_that_has_begun():
    rig = ReservationRig()
    rig.reserve(after=60, nodes=("a",))
    early = rig.job(ANN, inside="r", min_nodes=2)
    rig.wait(60)
    assert rig.reason(early) == "Resources"
    assert not rig.job(ANN, inside="r", min_nodes=2) and not rig.job(ANN, inside="r", nodelist=("b",))
    assert rig.job(ANN, inside="r", min_nodes=2, spec=JobSpec(hold=True))


@pytest.mark.parametrize(
    ("other", "own_flags", "replaced"),
    [
        ({}, (), False),
        ({}, ("OVERLAP",), False),
        ({"flags": ("OVERLAP",)}, (), True),
        ({"flags": ("MAINT", "OVERLAP")}, (), False),
        ({"flags": ("MAINT",), "after": DAY}, ("DAILY",), False),
        ({"flags": ("MAINT",), "after": 8 * DAY}, ("DAILY",), True),
    ],
)
def test_a_replacement_may_come_from_a_reservation_with_overlap(other, own_flags, replaced):
    rig = ReservationRig()
    rig.reserve("other", nodes=("b", "c"), **other)
    assert rig.reserve(node_count=1, flags=own_flags).nodes == ("a",)
    rig.ask(calls.UpdateNodes(("a",), "DRAIN", "test"))
    assert rig.records()["r"].nodes == (("b",) if replaced else ("a",))


@pytest.mark.parametrize(("flags", "expected"), [((), "begin end"), (("DAILY",), "begin end begin")])
def test_the_prolog_and_the_epilog_run_once_for_each_occurrence(flags, expected):
    rig = ReservationRig(reservation_prolog="begin", reservation_epilog="end", reservation_over_run=5)
    effects = []
    rig.observe = effects.append
    rig.reserve(after=60, node_count=1, flags=flags)
    rig.job(ANN, None, "r")
    for seconds in (60, HOUR, DAY - HOUR):
        rig.wait(seconds)
        rig.restart()
    rig.finish_completing_jobs()
    rig.ask(DeleteReservation("r"))
    commands = [effect.argv for effect in effects if isinstance(effect, RunProgram)]
    assert commands == [(program, "r") for program in expected.split()]


def test_the_history_keeps_each_occurrence_that_began():
    rig = ReservationRig(private_data=("reservations",))
    start = rig.reserve(node_count=1, flags=("HOURLY",), duration=600).start
    rig.reserve("never", DAY, node_count=1)
    rig.ask(DeleteReservation("never"))
    rig.wait(HOUR + 60)
    rig.ask(DeleteReservation("r"))
    rig.restart()
    history = rig.call(ListReservations(history=True), ROOT)[0].history
    spans = [(each.name, each.start - start, each.end - start) for each in history]
    assert spans == [("r", 0, 600), ("r", HOUR, HOUR + 60)]
    assert not rig.call(ListReservations(history=True), ANN)[0].history


def test_the_duration_grows_and_shrinks():
    rig = ReservationRig()
    start = rig.reserve(node_count=1).start
    assert rig.change(duration_change=600) == rig.change(duration_change=-60) == ""
    assert rig.change(duration_change=-DAY) == rig.change(duration=60, end=start + 120) == "Invalid time specified"
    assert rig.records()["r"].end == start + HOUR + 540


def test_magnetic_and_flex_jobs_prefer_the_reservation_and_outlive_it():
    rig = ReservationRig()
    rig.reserve(nodes=("c",), flags=("MAGNETIC", "FLEX"))
    rig.reserve("flex", 60, nodes=("b",), flags=("FLEX",))
    jobs = [rig.job(ANN, DAY, inside, exclusive="NODE") for inside in ("", "flex", "flex")]
    rig.wait(2 * HOUR)
    assert [(job.active, job.reservation, job.nodes) for job in jobs] == [
        (True, "r", ["c"]),
        (True, "flex", ["b"]),
        (True, "flex", ["a"]),
    ]


def test_a_floating_reservation_keeps_nodes_for_short_jobs():
    rig = ReservationRig()
    rig.reserve(after=600, nodes=ALL, flags=("TIME_FLOAT",))
    rig.wait(2 * HOUR)
    assert rig.records()["r"].start == rig.now + 600
    assert [rig.job(limit=limit).active for limit in (660, 600)] == [False, True]
    assert rig.job(limit=HOUR, spec=JobSpec(time_min=60)).time_limit == 600


@pytest.mark.parametrize(
    ("flag", "after_job", "after_drain"), [("REPLACE", "b", "c"), ("", "a", "b"), ("STATIC", "a", "a")]
)
def test_nodes_are_replaced(flag, after_job, after_drain):
    rig = ReservationRig()
    rig.reserve(node_count=1, flags=(flag,) if flag else ())
    rig.job(ANN, inside="r")
    rig.wait(1)
    assert rig.records()["r"].nodes == (after_job,)
    rig.ask(calls.UpdateNodes((after_job,), "DRAIN", "test"))
    assert rig.records()["r"].nodes == (after_drain,)


def test_nodes_that_its_own_jobs_have_taken_replace_none():
    rig = ReservationRig()
    rig.reserve(node_count=1, flags=("REPLACE",))
    for _ in NODES:
        rig.job(ANN, inside="r")
        rig.wait(1)
    assert rig.records()["r"].nodes == ("c",)


def test_a_node_that_comes_back_replaces_a_down_one_after_a_while():
    rig = ReservationRig()
    rig.reserve(node_count=1)
    rig.ask(calls.UpdateNodes(tuple(NODES), "DOWN", "test"))
    rig.ask(calls.UpdateNodes(("c",), "RESUME"))
    assert rig.records()["r"].nodes == ("a",)
    rig.wait(10)
    assert rig.records()["r"].nodes == ("c",)


def test_backfill_looks_past_many_jobs_that_maintenance_keeps_out():
    rig = ReservationRig(backfill_tries=6)
    rig.reserve(after=HOUR, nodes=ALL, flags=("MAINT",))
    assert not any(rig.job(limit=HOUR + 60 * more).active for more in range(1, 20))
    assert rig.job(limit=HOUR).active


def test_an_idle_reservation_is_purged():
    rig = ReservationRig()
    rig.reserve(node_count=1, flags=("PURGE_COMP",), purge_after=60)
    job = rig.job(ANN, inside="r")
    rig.wait(300)
    rig.finish(job.id)
    rig.wait(59)
    assert rig.records()
    rig.wait(1)
    assert not rig.records()


def test_under_max_start_delay_a_job_gives_the_nodes_back_after_its_warning_signal():
    rig = ReservationRig()
    rig.reserve(nodes=ALL, max_start_delay=60)
    slow, quick = (rig.job(spec=JobSpec(warning=WarningSignal(10, lead, True, True)), min_nodes=3) for lead in (61, 60))
    assert (slow.active, quick.active) == (False, True)
    owner = rig.job(ANN, inside="r", exclusive="NODE")
    assert [signal.signal for _, signal in rig.signals] == [10]
    rig.wait(60)
    rig.finish_completing_jobs()
    assert owner.start_time == rig.now and quick.state is JobState.REQUEUED


def test_a_partition_gives_its_nodes_and_may_require_a_reservation():
    rig = ReservationRig()
    closed = PartitionConf("closed", ("c",), requires_reservation=True)
    rig.config = replace(rig.config, partitions=(*rig.config.partitions, closed))
    rig.reconfigure()
    assert rig.try_reserve(partition="closed", nodes=("a",), flags=("PART_NODES",))
    record = rig.reserve(partition="closed")
    assert (record.nodes, record.flags) == (("c",), ("SPEC_NODES", "PART_NODES"))
    assert not rig.job(ANN, spec=JobSpec(partitions=("closed",)))
    assert rig.job(ANN, inside="r").partition == "closed"
    rig.ask(calls.UpdatePartition("closed", {"Nodes": "b,c"}))
    assert rig.records()["r"].nodes == ("b", "c")


def test_repeats_keep_the_time_on_the_clock(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        friday = datetime(2027, 3, 26, 9).timestamp()
        found = [
            datetime.fromtimestamp(next_occurrence(friday, each, friday)) for each in ("WEEKEND", "WEEKDAY", "WEEKLY")
        ]
    time.tzset()
    assert found == [datetime(2027, 3, 27, 9), datetime(2027, 3, 29, 9), datetime(2027, 4, 2, 9)]


_RESOURCES = [
    {"nodes": ("a",)},
    {"nodes": ("b", "c")},
    {"node_count": 1},
    {"cores": 3},
    {"gres": {"gpu": 2}},
    {"nodes": ("a",), "cores": 2, "gres": {"gpu:big": 1}},
    {"licenses": {"cad": 2}, "flags": ("ANY_NODES",)},
    {"node_count": 1, "flags": ("REPLACE",)},
]
_NAMES = st.sampled_from("pq")
_JOBS = st.one_of(requests, st.sampled_from([ResourceRequest(licenses=(Gres("cad", "", count),)) for count in (1, 2)]))
_EVENTS = st.one_of(
    st.tuples(
        st.just("reserve"),
        _NAMES,
        st.sampled_from([0, 600, 1500]),
        st.sampled_from(_RESOURCES),
        st.sampled_from([(), (), ("HOURLY",), ("MAGNETIC",), ("FLEX",), ("NO_HOLD_JOBS_AFTER_END",)]),
    ),
    *[st.tuples(st.just("submit"), st.sampled_from(["", "", "p", "q", "p,q"]), st.integers(1, 8), _JOBS)] * 2,
    st.tuples(st.just("wait"), st.sampled_from([300, 600, 900])),
    st.tuples(st.sampled_from(["finish", "restart", "drain", "delete"]), st.integers(0, 5)),
)


def check_reserved_nodes_are_free_of(record, job):
    partial_nodes = {each.node: each.resources for each in record.partial_nodes}
    for allocated in job.placement:
        if allocated.node in record.nodes:
            reserved = partial_nodes.get(allocated.node)
            assert reserved, "the whole node is reserved"
            held = allocated.resources
            held_devices = held.devices | sum(1 << each.device for each in held.fractions)
            assert not held.cpus & reserved.cpus
            assert not held_devices & reserved.devices


def check_no_job_uses_what_others_reserved(rig):
    jobs = [job for job in rig.cluster.jobs.values() if job.active]
    active_reservations = [each for each in rig.records().values() if each.start <= rig.now < each.end]
    unused_reserved_licenses = 0
    for record in active_reservations:
        for job in jobs:
            if job.reservation != record.name:
                check_reserved_nodes_are_free_of(record, job)
        used_inside = sum(each.count for job in jobs if job.reservation == record.name for each in job.licenses)
        unused_reserved_licenses += max(0, record.licenses.get("cad", 0) - used_inside)
    assert unused_reserved_licenses + sum(each.count for job in jobs for each in job.licenses) <= 3
    assert all(job.owner == ANN for job in jobs if job.reservation)


@settings(derandomize=True, database=None, deadline=None, max_examples=sample_size(20), phases=[Phase.generate])
@given(st.booleans(), st.lists(_EVENTS, min_size=25, max_size=40))
def test_no_job_ever_runs_on_what_is_reserved_for_others(backfill, events):
    rig = ReservationRig(backfill=backfill)
    for event in events:
        match event:
            case "reserve", name, after, resources, flags:
                fields = resources | {"flags": resources.get("flags", ()) + flags, "duration": 1200}
                refusal = rig.try_reserve(name, after, **fields)
                if refusal:  # it may exist already
                    rig.change(name, **resources)
            case "submit", inside, length, request:
                owner = BOB if length % 3 == 0 else ANN
                rig.submit(JobSpec(request=request, time_limit=length * 300, reservation=inside), owner)
            case "wait", seconds:
                for _ in range(seconds // 300):
                    rig.wait(300)
                    rig.finish_completing_jobs()
                    check_no_job_uses_what_others_reserved(rig)
            case "finish", index:
                for job in list(rig.cluster.allocations)[index : index + 1]:
                    rig.finish(job)
            case "restart", _:
                rig.restart()
            case "drain", index:
                rig.ask(calls.UpdateNodes((NODES[index % 3],), "DRAIN" if index < 3 else "RESUME", "test"))
            case "delete", index:
                rig.ask(DeleteReservation("pq"[index % 2], skip=index > 2))
        rig.wait(0)
        check_no_job_uses_what_others_reserved(rig)
