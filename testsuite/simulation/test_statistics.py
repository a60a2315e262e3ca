"""What the core counts, and the gauges that are made from its state."""

import itertools
from decimal import Decimal
from types import SimpleNamespace as Stub

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from simulation.accounting_rig import ANN, BOB, AccountingRig, gpu
from simulation.rig import NODES, Rig, requests

from batchyard.client.transport.loop import EventLoop
from batchyard.conf.values.ranges import parse_ranges
from batchyard.daemon.slurmctld import pauses
from batchyard.daemon.slurmctld.metrics import node_gauges, pages
from batchyard.daemon.slurmctld.metrics.exposition import GaugeGroup
from batchyard.daemon.slurmctld.rpc.streaming import CoalescedQuery, ReplyStreamer
from batchyard.sched.model import calls, node_reports
from batchyard.sched.model.job import Exit, Identity, JobKind, JobRef, JobSpec
from batchyard.sched.model.statistics import RECENT_SECONDS, LoopPause
from batchyard.sched.model.telemetry import GpuUtilization


def period(rig):
    return rig.cluster.statistics.period(rig.now)


def read(page, rig):
    """By name, or by name and label."""
    work = page(rig.core)
    with pytest.raises(StopIteration) as end:
        while True:
            next(work)
    samples = (each for family in text_string_to_metric_families(end.value.value.decode()) for each in family.samples)
    return {(each.name, *each.labels.values()) if each.labels else each.name: each.value for each in samples}


def test_each_end_is_counted_by_whose_fault_it_was():
    rig = AccountingRig()
    good, bad, lost, cancelled = (rig.job(nodelist=(node,), requeue=False) for node in "aabc")
    array = rig.job(array=parse_ranges("1-7"), hold=True)
    rig.finish(good.id)
    rig.finish(bad.id, Exit(1))
    rig.call(calls.UpdateNodes(("b",), "DOWN", "broken"))
    rig.call(calls.KillJobs((JobRef(cancelled.id), JobRef(array.id, parse_ranges("1-3")))))
    assert lost.state == "NODE_FAIL"
    counts = period(rig)
    assert (counts.submitted, counts.started, counts.completed, counts.cancelled, counts.failed) == (11, 4, 2, 4, 1)


def test_passes_are_timed_and_backfill_s_total_outlives_midnight():
    rig = AccountingRig()
    rig.cluster.statistics.stopwatch = itertools.count(step=7000).__next__
    rig.job(nodelist=("c",), time_limit=600)
    rig.job(nodelist=("c",), exclusive="NODE")
    assert rig.job(nodelist=("c",), time_limit=60).backfilled
    today = period(rig)
    assert (today.started, today.backfilled, today.backfill.plans_sum > 0) == (2, 1, True)
    for passes in today.main, today.backfill:
        assert (passes.time, passes.time_max, passes.time_mean, passes.time_sum) == (7, 7, 7, 7 * passes.count)
    tomorrow = rig.cluster.statistics.period(rig.now + 86400)
    assert (tomorrow.since % 86400, tomorrow.started, tomorrow.backfill.count) == (0, 0, 0)
    assert rig.cluster.statistics.ever_backfilled == 1


def test_jobs_are_counted_by_task_owner_and_partition():
    rig, odd = (
        AccountingRig("add account physics", "add user ann account=physics"),
        Identity(3000, 3000, name='a"b\\c\nd'),
    )
    for _ in range(2):
        rig.job(ANN, nodelist=("c",), gres_per_job=gpu(Decimal("0.25")))
    rig.job(BOB, nodelist=("c",), gres_per_job=gpu(1), array=parse_ranges("1-5"))
    rig.job(odd, min_nodes=2, max_nodes=3, gres_per_node=gpu(1), hold=True)
    jobs, owners, partitions = (
        read(page, rig) for page in (pages.jobs_page, pages.users_and_accounts_page, pages.partitions_page)
    )
    names = "", "_running", "_pending", "_hold", "_gpus_alloc", "_nodes_alloc"
    assert [jobs[f"slurm_jobs{name}"] for name in names] == [8, 2, 6, 1, 0.5, 1]
    assert jobs["batchyard_jobs_gpus_pending"] == 5
    assert owners["slurm_account_jobs_running", "physics"] == owners["slurm_user_jobs", "ann"] == 2
    assert (owners["slurm_user_jobs_pending", "bob"], owners["slurm_user_jobs_hold", odd.name]) == (5, 1)
    sizes = "max_job_nodes", "min_job_nodes", "max_job_nodes_nohold", "min_job_nodes_nohold"
    assert [partitions[f"slurm_partition_jobs_{name}", "main"] for name in sizes] == [3, 2, 1, 1]


def test_nodes_show_their_states_and_how_their_gpus_are_used():
    rig = AccountingRig()
    rig.register("b", broken=1)
    (allocation,) = rig.job(nodelist=("a",), gres_per_job=gpu(2)).placement
    first, second = (index for held in allocation.gres for index in held.indexes)
    spare = min({0, 1, 2, 3} - {first, second})
    rig.handle(
        node_reports.GpuUtilizationMeasured(
            "a", (GpuUtilization(first, 80, 3), GpuUtilization(second, 0, 1, 5), GpuUtilization(spare, 0, 0, 5))
        )
    )
    rig.call(calls.UpdateNodes(("a", "c"), "DRAIN", "soon"))
    seen = read(pages.nodes_page, rig)
    assert [seen[f"slurm_nodes{name}"] for name in ("", "_mixed", "_drain", "_draining", "_drained")] == [3, 1, 2, 1, 1]
    own = "gpus_metered", "gpus_busy", "gpus_alloc_idle", "gpu_memory_used_bytes"
    assert [seen[f"batchyard_node_{name}", "a"] for name in own] == [3, 0.8, 1, 4 << 20]
    assert [seen["batchyard_node_gpus_withdrawn", node] for node in NODES] == [0, 1, 0]
    assert seen["slurm_node_memory_bytes", "c"] == 2000 << 20


@pytest.mark.parametrize(
    "flag", ["CLOUD", "DYNAMIC_NORM", "POWER_DOWN", "POWER_UP", "POWERED_DOWN", "POWERING_UP", "POWERING_DOWN"]
)
def test_power_states_are_counted(flag):
    node, group = replace(next(node_gauges.all_nodes(Rig().core)), state=("IDLE", flag)), node_gauges.NodeTotals()
    group.add(node, node_gauges.node_amounts(node))
    word = "dyn_normal" if flag == "DYNAMIC_NORM" else flag.lower()
    assert f"\nslurm_nodes_{word} 1\n".encode() in b"".join(
        GaugeGroup(node_gauges.NODE_STATE_GAUGES).add(group).texts()
    )


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(requests, min_size=1, max_size=6))
def test_jobs_and_nodes_agree_on_what_is_held(asked):
    rig = Rig("cr_cpu_memory")
    accepted = [job for each in asked if (job := rig.submit(JobSpec(kind=JobKind.DETACHED, request=each)))]
    jobs, by_node = read(pages.jobs_page, rig), read(pages.nodes_page, rig)
    assert period(rig).submitted == jobs["slurm_jobs"] == len(accepted)
    assert period(rig).started == jobs["slurm_jobs_running"]
    for ours, theirs in (("cpus_alloc",) * 2, ("gpus_alloc",) * 2, ("memory_alloc", "memory_alloc_bytes")):
        total = sum(by_node[f"slurm_node_{theirs}", node] for node in NODES)
        assert jobs[f"slurm_jobs_{ours}"] == pytest.approx(total, abs=1e-5)


def test_a_coalesced_query_gives_way_is_shared_and_survives_a_failure():
    loop, runs, results, turns = EventLoop(), itertools.count(1), [], itertools.count()

    def work():
        run = next(runs)
        yield from [None] * 10
        if run == 1:
            query.request(results.append)
            query.request(results.append)
            raise ValueError
        return run

    streamer = ReplyStreamer(loop, rpcs=None)
    streamer.time_slice.clock = itertools.count(step=0.0015).__next__
    loop.before_sleep.append(streamer.advance)
    query = CoalescedQuery(streamer, "test", work)
    query.request(results.append)
    loop.before_sleep.append(turns.__next__)
    loop.run(until=lambda: len(results) == 3)
    assert results == [None, 2, 2]
    assert next(turns) > 10


def test_a_pause_is_put_down_to_what_took_most_of_it_and_is_forgotten_in_time(monkeypatch):
    clock = Stub(now=1.0)
    monkeypatch.setattr(pauses, "time", Stub(perf_counter=lambda: clock.now, thread_time=lambda: clock.now / 2))
    meter = pauses.PauseMeter()
    for when, work in (100, [("scheduling", 1), (calls.ListJobs(), 3), ("scheduling", 1)]), (200, [("timers", 2)]):
        meter.begin_turn()
        for cause, seconds in work:
            meter.work_on(cause)
            clock.now += seconds
        meter.end_turn(when)
    assert meter.by_elapsed.longest(300) == LoopPause(100, 5_000_000, 2_500_000, "REQUEST_JOB_INFO")
    assert meter.by_cpu.longest(101 + RECENT_SECONDS) == LoopPause(200, 2_000_000, 1_000_000, "timers")
    assert meter.by_elapsed.longest(201 + RECENT_SECONDS) == LoopPause()
