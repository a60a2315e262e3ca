"""Reservations under a simulated clock. Nodes a and b have 4 cores of 2 threads and 4 GPUs; c has 4 CPUs and 1 GPU."""

import time
from datetime import datetime
from decimal import Decimal

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from simulation.rig import NODES, ROOT, Rig, requests

from batchyard.conf.records import Gres, PartitionConf
from batchyard.conf.values.times import next_occurrence
from batchyard.sched.model import calls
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

HOUR, DAY = 3600, 86400
ANN, BOB = Identity(1001, 1, name="ann", group_names=("bio",)), Identity(1002, 2, name="bob", group_names=("chem",))
ALL = ("ALL",)


class Desk(Rig):
    def ask(self, call, caller=ROOT):
        """The refusal's message, if there is one."""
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

    def why(self, job):
        return next(self.core.list_jobs(ROOT, calls.ListJobs(calls.JobFilter((JobRef(job.id),))))).jobs[0].reason

    def reap(self):
        """Does for the jobs that were ended what their nodes would."""
        for job in [job for job in self.cluster.jobs.values() if job.completing]:
            self.finish(job.id)
        self.wait(0)


def gpus(count):
    return (Gres("gpu", "", count),)


@pytest.mark.parametrize("backfill", [True, False])
def test_only_jobs_that_end_in_time_start_before_maintenance(backfill):
    desk = Desk(backfill=backfill)
    desk.reserve(after=HOUR, nodes=ALL, flags=("MAINT",))
    long, short = desk.job(limit=HOUR + 60), desk.job(limit=HOUR)
    assert (desk.why(long), short.state) == ("ReqNodeNotAvail, Reserved for maintenance", JobState.RUNNING)
    if backfill:
        assert desk.call(calls.ListExpectedStarts())[0].starts[0].start_time == desk.now + 2 * HOUR
    desk.wait(2 * HOUR - 1)
    assert long.state is JobState.PENDING
    desk.wait(1)
    assert long.state is JobState.RUNNING and not desk.records()


def test_a_wide_job_keeps_its_turn_across_a_reservation():
    desk = Desk()
    desk.reserve(nodes=("a",))
    wide = desk.job(min_nodes=3, exclusive="NODE")
    assert (desk.job(limit=2 * HOUR).state, desk.job(limit=HOUR).state) == (JobState.PENDING, JobState.RUNNING)
    assert desk.why(wide) == "ReqNodeNotAvail, May be reserved for other job"


@pytest.mark.parametrize("backfill", [True, False])
def test_jobs_inside_and_outside_do_not_wait_behind_each_other(backfill):
    desk = Desk(backfill=backfill)
    desk.reserve(nodes=("a",))
    outside = [desk.job(exclusive="NODE", limit=None) for _ in range(3)]
    inside = [desk.job(ANN, inside="r", exclusive="NODE") for _ in range(2)]
    assert [job.nodes for job in outside + inside] == [["b"], ["c"], [], ["a"], []]
    desk.finish(outside[0].id)
    assert outside[2].nodes == ["b"]


@pytest.mark.parametrize(("over_run", "lasts"), [(0, HOUR), (5, HOUR + 300)])
@pytest.mark.parametrize("flags", [(), ("HOURLY",), ("NO_HOLD_JOBS_AFTER_END",)])
def test_jobs_wait_for_it_and_end_with_it(flags, over_run, lasts):
    desk = Desk(reservation_over_run=over_run)
    desk.reserve(after=600, nodes=("a",), flags=flags)
    ids = [desk.job(ANN, None, "r", exclusive="NODE").id for _ in range(2)]
    assert desk.why(desk.cluster.jobs[ids[0]]) == "Reservation"
    assert desk.ask(DeleteReservation("r")) == "Requested reservation is in use"
    desk.wait(600 + lasts - 1)
    desk.restart()
    first, second = map(desk.cluster.jobs.get, ids)
    assert (first.state, first.reservation) == (JobState.RUNNING, "r")
    desk.wait(1)
    desk.reap()
    assert first.state is JobState.TIMEOUT and bool(desk.records()) == ("HOURLY" in flags)
    assert (second.state, desk.why(second)) == (
        (JobState.RUNNING, "None") if flags else (JobState.PENDING, "ReservationDeleted")
    )


def test_cores_gpus_and_licences_are_reserved_singly():
    desk = Desk()
    desk.reserve(nodes=("a",), cores=1, gres={"gpu:big": 1}, licenses={"cad": 2})
    half, cad = {"nodelist": ("a",), "gres_per_node": gpus(Decimal("0.5"))}, {"licenses": (Gres("cad"),)}
    mine = desk.job(ANN, inside="r", **half, **cad)
    others = [desk.job(**half) for _ in range(7)]
    assert [job.active for job in (mine, *others)] == [True] * 7 + [False]
    held = [job.placement[0].resources.fractions[0].device for job in (mine, *others[:6])]
    assert held[0] not in held[1:]
    assert [desk.job(**cad).active for _ in range(2)] == [True, False]
    assert desk.job(ANN, inside="r", **cad).active
    assert not desk.job(ANN, inside="r").active


def test_cores_are_spread_over_the_nodes_asked_for():
    desk = Desk()
    assert [part.cpu_count for part in desk.reserve(node_count=2, cores=4).partial_nodes] == [4, 4]
    assert [
        len(part.gres[0].indexes) for part in desk.reserve("g", node_count=2, gres_per_node={"gpu": 2}).partial_nodes
    ] == [
        2,
        2,
    ]
    assert desk.reserve("whole", node_count=1).nodes == ("c",)
    assert desk.try_reserve("more", cores=3) == "Requested nodes are busy"


def test_overlap_and_running_jobs_need_flags():
    desk = Desk()
    desk.job(nodelist=("a",))
    assert desk.try_reserve(nodes=("a",)) == "Requested nodes are busy"
    desk.reserve("later", 600, nodes=("a",))
    assert "overlaps" in desk.try_reserve(nodes=("a", "b"), flags=("IGNORE_JOBS",))
    desk.reserve(nodes=("a", "b"), flags=("IGNORE_JOBS", "MAINT"))
    desk.wait(600)
    assert "maintenance" in desk.why(desk.job(ANN, inside="later"))
    assert desk.job(ANN, inside="r", nodelist=("a",)).active


def test_lists_allow_or_deny():
    desk = Desk()
    desk.reserve(node_count=1, accounts=("-x",), partitions=("main",))

    def admitted(account=""):
        return [bool(desk.job(each, inside="r", spec=JobSpec(account=account))) for each in (ROOT, ANN, BOB)]

    assert (admitted(), admitted("x")) == ([True, True, False], [True, False, False])
    assert desk.change(users=("-bob",)) == desk.change(users=("+bob", "-ann", "-cy")) != ""
    for users, expected in [("-ann", [True, True, True]), ("-ann", [True, False, True]), ("ann", [True, True, False])]:
        assert (desk.change(users=(users,)), admitted()) == ("", expected)
    assert (desk.change(users=(), groups=("chem",)), admitted()) == ("", [True, False, True])


def test_users_see_and_delete_only_their_own():
    desk = Desk(private_data=("reservations",))
    desk.reserve(node_count=1)
    assert (list(desk.records(ANN)), list(desk.records(BOB))) == (["r"], [])
    assert desk.ask(DeleteReservation("r"), ANN) and desk.ask(
        UpdateReservation("r", ReservationChanges(duration=60)), ANN
    )
    desk.change(flags=("USER_DELETE",))
    assert desk.ask(DeleteReservation("r"), BOB) and not desk.ask(DeleteReservation("r"), ANN)


def test_magnetic_and_flex_jobs_prefer_it_and_outlive_it():
    desk = Desk()
    desk.reserve(nodes=("c",), flags=("MAGNETIC",))
    desk.reserve("flex", 60, nodes=("b",), flags=("FLEX",))
    jobs = [desk.job(ANN, DAY, inside, exclusive="NODE") for inside in ("", "flex", "flex")]
    desk.wait(2 * HOUR)
    assert [(job.active, job.reservation, job.nodes) for job in jobs] == [
        (True, "r", ["c"]),
        (True, "flex", ["b"]),
        (True, "flex", ["a"]),
    ]


def test_a_floating_reservation_keeps_nodes_for_short_jobs():
    desk = Desk()
    desk.reserve(after=600, nodes=ALL, flags=("TIME_FLOAT",))
    desk.wait(2 * HOUR)
    assert desk.records()["r"].start == desk.now + 600
    assert [desk.job(limit=limit).active for limit in (660, 600)] == [False, True]
    assert desk.job(limit=HOUR, spec=JobSpec(time_min=60)).time_limit == 600


@pytest.mark.parametrize(
    ("flag", "after_job", "after_drain"), [("REPLACE", "b", "c"), ("", "a", "b"), ("STATIC", "a", "a")]
)
def test_nodes_are_replaced(flag, after_job, after_drain):
    desk = Desk()
    desk.reserve(node_count=1, flags=(flag,) * bool(flag))
    desk.job(ANN, inside="r")
    desk.wait(1)
    assert desk.records()["r"].nodes == (after_job,)
    desk.ask(calls.UpdateNodes((after_job,), "DRAIN", "test"))
    assert desk.records()["r"].nodes == (after_drain,)


def test_nodes_that_its_own_jobs_have_taken_replace_none():
    desk = Desk()
    desk.reserve(node_count=1, flags=("REPLACE",))
    for _ in NODES:
        desk.job(ANN, inside="r")
        desk.wait(1)
    assert desk.records()["r"].nodes == ("c",)


def test_a_node_that_comes_back_stands_in_after_a_while():
    desk = Desk()
    desk.reserve(node_count=1)
    desk.ask(calls.UpdateNodes(tuple(NODES), "DOWN", "test"))
    desk.ask(calls.UpdateNodes(("c",), "RESUME"))
    assert desk.records()["r"].nodes == ("a",)
    desk.wait(10)
    assert desk.records()["r"].nodes == ("c",)


def test_backfill_looks_past_a_crowd_that_maintenance_keeps_out():
    desk = Desk(backfill_tries=6)
    desk.reserve(after=HOUR, nodes=ALL, flags=("MAINT",))
    assert not any(desk.job(limit=HOUR + 60 * more).active for more in range(1, 20))
    assert desk.job(limit=HOUR).active


def test_an_idle_reservation_is_purged():
    desk = Desk()
    desk.reserve(node_count=1, flags=("PURGE_COMP",), purge_after=60)
    job = desk.job(ANN, inside="r")
    desk.wait(300)
    desk.finish(job.id)
    desk.wait(59)
    assert desk.records()
    desk.wait(1)
    assert not desk.records()


def test_borrowed_nodes_are_given_back_after_the_notice():
    desk = Desk()
    desk.reserve(nodes=ALL, max_start_delay=60)
    slow, quick = (
        desk.job(spec=JobSpec(warning=WarningSignal(10, lead, True, True)), min_nodes=3) for lead in (61, 60)
    )
    assert (slow.active, quick.active) == (False, True)
    owner = desk.job(ANN, inside="r", exclusive="NODE")
    assert [signal.signal for _, signal in desk.signals] == [10]
    desk.wait(60)
    desk.reap()
    assert owner.start_time == desk.now and quick.state is JobState.REQUEUED


def test_a_partition_gives_its_nodes_and_may_require_a_reservation():
    desk = Desk()
    closed = PartitionConf("closed", ("c",), requires_reservation=True)
    desk.config = replace(desk.config, partitions=(*desk.config.partitions, closed))
    desk.reconfigure()
    assert desk.reserve(partition="closed").nodes == ("c",)
    assert not desk.job(ANN, spec=JobSpec(partitions=("closed",)))
    assert desk.job(ANN, inside="r").partition == "closed"
    desk.ask(calls.UpdatePartition("closed", {"Nodes": "b,c"}))
    assert desk.records()["r"].nodes == ("b", "c")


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


_WHAT = [
    *({"nodes": nodes} for nodes in (("a",), ("b", "c"))),
    *({"node_count": 1}, {"cores": 3}, {"gres": {"gpu": 2}}, {"nodes": ("a",), "cores": 2, "gres": {"gpu:big": 1}}),
    *({"licenses": {"cad": 2}, "flags": ("ANY_NODES",)}, {"node_count": 1, "flags": ("REPLACE",)}),
]
_NAMES = st.sampled_from("pq")
_JOBS = st.one_of(requests, st.sampled_from([ResourceRequest(licenses=(Gres("cad", "", count),)) for count in (1, 2)]))
_EVENTS = st.one_of(
    st.tuples(
        st.just("reserve"),
        _NAMES,
        st.sampled_from([0, 600, 1500]),
        st.sampled_from(_WHAT),
        st.sampled_from([(), (), ("HOURLY",), ("MAGNETIC",), ("FLEX",), ("NO_HOLD_JOBS_AFTER_END",)]),
    ),
    *[st.tuples(st.just("submit"), st.sampled_from(["", "", "p", "q", "p,q"]), st.integers(1, 8), _JOBS)] * 2,
    st.tuples(st.just("wait"), st.sampled_from([300, 600, 900])),
    st.tuples(st.sampled_from(["finish", "restart", "drain", "delete"]), st.integers(0, 5)),
)


def check_nobody_intrudes(desk):
    jobs = [job for job in desk.cluster.jobs.values() if job.active]
    kept = 0
    for record in (each for each in desk.records().values() if each.start <= desk.now < each.end):
        parts = {share.node: share.resources for share in record.partial_nodes}
        for share in (share for job in jobs if job.reservation != record.name for share in job.placement):
            held, part = share.resources, parts.get(share.node)
            devices = held.devices | sum(1 << each.device for each in held.fractions)
            assert share.node not in record.nodes or (part and not held.cpus & part.cpus and not devices & part.devices)
        inside = sum(each.count for job in jobs if job.reservation == record.name for each in job.licenses)
        kept += max(0, record.licenses.get("cad", 0) - inside)
    assert kept + sum(each.count for job in jobs for each in job.licenses) <= 3
    assert all(job.owner == ANN for job in jobs if job.reservation)


@settings(derandomize=True, database=None, deadline=None, max_examples=100, phases=[Phase.generate])
@given(st.booleans(), st.lists(_EVENTS, min_size=25, max_size=40))
def test_no_job_ever_runs_on_what_is_reserved_for_others(backfill, events):
    desk = Desk(backfill=backfill)
    for event in events:
        match event:
            case "reserve", name, after, what, flags:
                fields = what | {"flags": what.get("flags", ()) + flags, "duration": 1200}
                _ = desk.try_reserve(name, after, **fields) and desk.change(name, **what)
            case "submit", inside, length, request:
                desk.submit(
                    JobSpec(request=request, time_limit=length * 300, reservation=inside), [ANN, BOB][length % 3 == 0]
                )
            case "wait", seconds:
                for _ in range(seconds // 300):
                    desk.wait(300)
                    desk.reap()
                    check_nobody_intrudes(desk)
            case "finish", at:
                for job in list(desk.cluster.allocations)[at : at + 1]:
                    desk.finish(job)
            case "restart", _:
                desk.restart()
            case "drain", at:
                desk.ask(calls.UpdateNodes((NODES[at % 3],), "DRAIN" if at < 3 else "RESUME", "test"))
            case "delete", at:
                desk.ask(DeleteReservation("pq"[at % 2], skip=at > 2))
        desk.wait(0)
        check_nobody_intrudes(desk)
