"""The autoscaler, with a pretend provider."""

from decimal import Decimal
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation.lab import ANN, gpu
from simulation.sky import TYPES, Sky, read

from batchyard.conf.files.problems import ConfError
from batchyard.conf.records import Device, Gres
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.sched.autoscale import autoscaler
from batchyard.sched.autoscale.autoscaler import max_new_launches
from batchyard.sched.autoscale.decision import ScaleDecision
from batchyard.sched.model import calls, elastic, events
from batchyard.sched.model.elastic import ProviderAction
from batchyard.sched.model.job import JobRef, JobSpec, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import ExpectedStart, Refusal
from batchyard.sched.model.resources import ResourceRequest

CPU, GPU, EIGHT_GPUS = {"cpus_per_task": 1}, {"gres_per_node": gpu(1)}, {"gres_per_job": gpu(8)}
PAIRS = {"gres_per_task": gpu(2)}
CASES = [
    ([(1, CPU)], {"small": 1}),
    ([(1, {"cpus_per_task": 16})], {"medium": 1}),
    ([(4, {"cpus_per_task": 32})], {"large": 2}),
    ([(1, GPU)], {"one": 1}),
    ([(1, EIGHT_GPUS)], {"eight": 1}),
    ([(9, GPU)], {"eight": 1, "one": 1}),
    ([(1, GPU), (1, {"cpus_per_task": 16})], {"one": 1, "medium": 1}),
    ([(3, {"gres_per_node": gpu(Decimal("0.3"))})], {"one": 1}),
]


def typed(**lines):
    """The usual types, with more keys on some lines."""
    rows = [f"{line} {lines.get(line.split()[0].partition('=')[2], '')}" for line in TYPES.splitlines()]
    return "".join(f"{row}\n" for row in rows)


def launches(sky):
    return [errand.node.name for errand in sky.sent if errand.action is ProviderAction.LAUNCH]


@pytest.mark.parametrize(("demand", "expected"), CASES)
def test_pending_jobs_get_the_types_that_waste_least(demand, expected):
    sky = Sky()
    jobs = [sky.job(**fields) for count, fields in demand for _ in range(count)]
    assert {sky.reason(job) for job in jobs} == {PendingReason.WAITING_FOR_NODES}
    assert sky.grown() == expected
    assert all(job.state is JobState.RUNNING for job in jobs)


@pytest.mark.parametrize(("demand", "expected"), CASES)
def test_so_does_a_standing_request(demand, expected):
    sky = Sky()
    sky.request(*demand)
    assert sky.grown() == expected
    sky.restart()
    sky.wait(1000)
    assert sky.census() == expected
    sky.request()
    sky.wait(2)
    assert sky.census() == {}


def test_unlike_jobs_that_come_together_share_a_node():
    sky = Sky()
    for cpus in (1, 2, 3, 4) * 2:
        sky.job(cpus_per_task=cpus, **GPU)
    assert sky.grown() == {"eight": 1}


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_placements_are_respected_and_what_no_type_can_meet_blocks_nothing(order):
    sky = Sky(TYPES + "NodeName=head CPUs=16\n")
    sky.job(select=("market=none",), **GPU)
    kinds = (
        {"ntasks": 3, "placement": "strict-spread", **PAIRS},
        {"ntasks": 5, "placement": "pack", **PAIRS},
        EIGHT_GPUS,
    )
    jobs = [sky.job(**kinds[index]) for index in order]
    sky.wait(2)
    assert sky.census() == {"eight": 4}
    assert [each.what for each in sky.status().unmet] == ["job 1"]
    sky.grown()
    assert all(job.state is JobState.RUNNING for job in jobs)


def test_a_strict_pack_takes_one_node_and_a_loose_spread_needs_no_more():
    sky = Sky()
    sky.job(ntasks=4, placement="strict-pack", **PAIRS)
    sky.job(ntasks=2, placement="spread", **PAIRS)
    assert sky.grown() == {"eight": 2}


def test_a_cluster_starts_with_its_head_and_its_minimum_and_stays_so():
    sky = Sky(typed(small="MinNodes=2") + "NodeName=head CPUs=1\n")
    assert sky.grown() == {"small": 2}
    sky.wait(1000)
    assert launches(sky) == ["small1", "small2"] and sky.state("head") == "IDLE"


def test_idle_nodes_leave_but_never_below_the_minimum_or_with_a_job():
    sky = Sky(typed(small="MinNodes=1", eight="MinNodes=1"))
    jobs = [sky.job(**fields) for fields in [EIGHT_GPUS] * 3 + [{"cpus_per_task": 64}] * 2]
    assert sky.grown() == {"small": 1, "eight": 3, "large": 2}
    for job in jobs[:-1]:
        sky.finish(job.id)
    sky.wait(59)
    assert len(sky.machines) == 6
    sky.wait(2)
    assert sky.census() == {"small": 1, "eight": 1, "large": 1}
    sky.finish(jobs[-1].id)
    sky.wait(61)
    assert sky.census() == {"small": 1, "eight": 1}


def test_what_is_in_use_does_not_count():
    sky = Sky(TYPES + "NodeName=head CPUs=4 Gres=gpu:1\n")
    sky.job(**GPU)
    assert sky.grown() == {}
    sky.job(**GPU)
    assert sky.grown() == {"one": 1}


def test_the_head_counts_first():
    sky = Sky(TYPES + "NodeName=head CPUs=32 Gres=gpu:8\n")
    for bundle, expected in [((1, CPU), {}), ((1, EIGHT_GPUS), {}), ((2, EIGHT_GPUS), {"eight": 1})]:
        sky.request(bundle)
        assert sky.grown() == expected


def test_each_request_replaces_the_last_and_uses_the_nodes_that_there_are():
    sky = Sky()
    sky.request((1, CPU))
    assert sky.grown() == {"small": 1}
    sky.request((1, EIGHT_GPUS))
    assert sky.grown() == {"small": 1, "eight": 1}
    sky.request((9, GPU))
    assert sky.grown() == {"small": 1, "eight": 1, "one": 1}
    sky.request(*((1, {"cpus_per_task": cpus}) for cpus in (2, 16, 32, 2)))
    assert sky.grown() == {"small": 2, "eight": 1, "one": 1}
    sky.request((5, {"cpus_per_task": 32}))
    assert sky.grown() == {"small": 2, "eight": 1, "one": 1, "large": 2}


def test_a_type_replaces_the_defaults_that_it_states():
    sky = Sky(
        typed(
            DEFAULT='InitCommands=init SetupCommands=setup Image=usual RunOptions="-v /a:/a"',
            eight="SetupCommands=own Image=big RunOptions=--gpus",
            one="InitCommands=own Image=little",
        )
    )
    sky.request((1, CPU), (1, EIGHT_GPUS), (1, {**GPU, "cpus_per_task": 16}), (1, {"cpus_per_task": 64}))
    sky.grown()
    recipes = {each.type_name: each.launch_template for each in sky.sent}
    assert {name: (r.init_commands, r.setup_commands, r.image, r.run_options) for name, r in recipes.items()} == {
        "large": ("init", "setup", "usual", "-v /a:/a"),
        "eight": ("init", "own", "big", "--gpus"),
        "one": ("own", "setup", "little", "-v /a:/a"),
    }


def test_a_type_needs_no_image_and_its_nodes_are_given_its_resources():
    sky = Sky(typed(eight="Labels=market=spot"))
    job = sky.job(select=("market=spot",))
    sky.grown()
    ((node, recipe),) = [(each.node, each.launch_template) for each in sky.sent]
    assert (node.name, node.hardware.cpus, node.gres, recipe.image) == ("eight1", 32, "gpu:8", "")
    assert job.nodes == ["eight1"]


def test_a_changed_type_is_drained_and_replaced():
    sky = Sky(typed(small="MinNodes=2"))
    sky.grown()
    job = sky.job(cpus_per_task=2)
    sky.change(typed(small="MinNodes=2 IdleTime=5 Price=1"))
    assert sky.grown() == {"small": 2} and len(launches(sky)) == 2
    sky.change(typed(small="MinNodes=2 CPUs=4"))
    assert sky.grown() == {"small": 3} and "DRAIN" in sky.state("small1") and job.state is JobState.RUNNING
    sky.restart()
    assert sky.cluster.node_table.nodes["small1"].conf.hardware.cpus == 2
    sky.finish(job.id)
    assert sky.grown() == {"small": 2}
    assert {node.conf.hardware.cpus for node in sky.cluster.node_table.by_index if node.conf.type == "small"} == {4}
    sky.change(typed(small="CPUs=4 ProviderOptions=--zone=b"))
    assert sky.grown() == {}


def test_a_type_that_is_taken_out_keeps_its_jobs_and_then_goes():
    sky = Sky()
    job = sky.job(**EIGHT_GPUS)
    sky.grown()
    sky.change(TYPES.replace("NodeType=eight", "# "))
    sky.restart()
    assert sky.grown() == {"eight": 1} and job.state is JobState.RUNNING
    sky.finish(job.id)
    assert sky.grown() == {} and "eight1" not in sky.cluster.node_table.nodes


@pytest.mark.parametrize(
    ("running", "starting", "more"),
    [(0, 2, 3), (0, 3, 2), (1, 1, 4), (2, 1, 4), (2, 5, 0), (7, 0, 7), (7, 8, 0), (14, 1, 13)],
)
def test_how_many_may_start_at_a_time(running, starting, more):
    assert max_new_launches(running, starting) == more


def test_a_type_at_most_doubles():
    sky, waves = Sky(typed(large="MaxNodes=50")), []
    sky.job(cpus_per_task=64, array=((1, 43, 1),))
    sky.wait(30)
    while count := sky.starting():
        waves.append(count)
        sky.boot()
    assert waves == [5, 5, 10, 20, 3]


def test_a_wide_job_keeps_its_first_nodes_while_the_rest_start():
    sky = Sky(typed(large="IdleTime=1"))
    job = sky.job(min_nodes=8, max_nodes=20, cpus_per_task=64)
    sky.wait(2)
    sky.boot()
    sky.wait(100)
    assert sky.grown() == {"large": 8} and job.state is JobState.RUNNING and len(launches(sky)) == 8


def test_the_caps_hold_and_the_rest_is_reported():
    sky = Sky(typed(eight="MaxNodes=2") + "MaxElasticNodes=3\n")
    for _ in range(3):
        sky.job(gres_per_node=gpu(8))
    assert sky.grown() == {"eight": 2}
    assert [each.why for each in sky.status().unmet] == ["MaxNodes allows no more of eight"]
    sky.job(cpus_per_task=64, array=((1, 2, 1),))
    assert sky.grown() == {"eight": 2, "large": 1}
    assert sky.status().unmet[-1].why == "MaxElasticNodes=3 allows no more"


def test_prices_go_before_waste_but_cpu_work_stays_off_gpus():
    prices = {"small": "Price=1", "medium": "Price=0.9", "large": "Price=9", "one": "Price=0.5", "eight": "Price=5"}
    sky = Sky(typed(**prices))
    sky.job(**CPU)
    assert sky.grown() == {"medium": 1}
    sky.job(**GPU, array=((1, 8, 1),))
    assert sky.grown() == {"medium": 1, "one": 8}


def test_cpu_work_takes_a_gpu_type_if_it_must():
    sky = Sky(typed(large="MaxNodes=0"))
    sky.job(cpus_per_task=32)
    assert sky.grown() == {"eight": 1}


def test_jobs_that_could_not_run_anyway_launch_nothing():
    sky = Sky(TYPES + "Licenses=cad:2\n", "modify qos normal set MaxJobsPerUser=3")
    whole = {"cpus_per_task": 64}
    held = sky.job(hold=True, **whole)
    sky.job(dependencies=parse_dependencies(f"afterok:{held.id}"), **whole)
    sky.job(begin=sky.now + 5000, **whole)
    assert sky.grown() == {}
    for fields, expected in [({"array_throttle": 1}, 1), ({"licenses": gpu(1, "cad")}, 2), ({}, 3)]:
        job = sky.job(array=((1, 20, 1),), **whole, **fields)
        assert sky.grown() == {"large": expected}
        sky.call(calls.KillJobs((JobRef(job.array_id),)))
        for each in list(sky.cluster.allocations):
            sky.finish(each)


def test_a_job_goes_only_to_the_types_of_its_partitions():
    sky = Sky(TYPES + "NodeName=head CPUs=1\nPartitionName=here Nodes=head\nPartitionName=away Nodes=medium\n")
    jobs = [sky.job(partitions=("here", "away"), cpus_per_task=1) for _ in range(3)]
    assert sky.grown() == {"medium": 1} and [job.partition for job in jobs] == ["here", "away", "away"]


def test_a_failed_launch_backs_off_and_the_job_moves():
    sky = Sky()
    sky.broken.add("one")
    job = sky.job(**GPU)
    assert sky.grown() == {"eight": 1} and job.state is JobState.RUNNING
    assert [each.failure for each in sky.status().types if each.retry_time] == ["no capacity"]


def test_the_pauses_grow_and_end_with_a_success():
    sky = Sky()
    sky.broken.add("large")
    job = sky.job(cpus_per_task=64)
    sky.wait(200)
    times = [each.time for each in sky.sent if each.action is ProviderAction.LAUNCH]
    assert [round(later - first, -1) for first, later in pairwise(times)] == [10, 20, 40, 80]
    assert "have failed" in sky.status().unmet[0].why
    sky.broken.clear()
    sky.wait(200)
    assert sky.grown() == {"large": 1} and job.state is JobState.RUNNING
    assert not any(each.failure for each in sky.status().types)


def test_a_fallback_is_taken_only_when_the_first_choice_fails():
    text = typed(small="Labels=market=demand", medium="Labels=market=spot LaunchTimeout=30")
    sky = Sky(text)
    job = sky.job(select=("market=spot", "market=demand"))
    sky.wait(29)
    assert sky.census() == {"medium": 1}
    sky.wait(3)
    assert sky.grown() == {"small": 1} and job.nodes == ["small1"]


def test_an_unfit_node_is_a_failed_launch():
    sky = Sky(typed(large="RealMemory=1000"))
    sky.job(cpus_per_task=64)
    sky.wait(2)
    sky.boot(memory=10)
    assert not sky.machines and "Low RealMemory" in sky.status().decisions[-1][1]


@pytest.mark.parametrize("made", [True, False])
def test_a_crash_neither_leaks_a_launch_nor_repeats_it(made):
    sky = Sky(typed(large="LaunchTimeout=100"))
    job = sky.job(cpus_per_task=64)
    while not launches(sky):
        sky.now = sky.core.wake_time
        sky.handle(events.Tick())
    sky.machines |= {"large1"} if made else set()
    sky.restart()
    sky.wait(90)
    assert launches(sky) == ["large1"]
    sky.boot() if made else sky.wait(30)
    assert sky.grown() == {"large": 1} and sky.cluster.jobs[job.id].state is JobState.RUNNING
    assert [each.action for each in sky.sent] == [ProviderAction.LAUNCH] + [
        ProviderAction.TERMINATE,
        ProviderAction.LAUNCH,
    ] * (not made)


def test_strays_are_terminated_until_they_go_and_others_machines_are_left():
    sky = Sky()
    sky.machines, sky.stuck = {"small7", "small9", "database"}, {"small7"}
    sky.wait(100)
    assert sky.machines == {"small7", "database"} and "POWERING_DOWN" in sky.state("small7")
    sky.stuck.clear()
    sky.restart()
    sky.wait(1)
    assert sky.machines == {"database"}


def test_the_job_of_a_lost_machine_runs_again_on_another():
    sky = Sky()
    job = sky.job(cpus_per_task=64)
    sky.grown()
    sky.lose("large1")
    sky.handle(events.NodeDisconnected("large1"))
    sky.wait(10)
    assert sky.grown() == {"large": 1}
    assert (sky.cluster.jobs[job.id].run, sky.cluster.jobs[job.id].state) == (1, JobState.RUNNING)


def test_a_restart_launches_nothing_for_nodes_that_are_coming_back():
    sky = Sky(TYPES + "NodeName=head CPUs=1\n")
    sky.request((1, CPU))
    sky.load()
    sky.wait(5)
    assert not sky.machines
    sky.wait(6)
    assert sky.census() == {"small": 1}


def test_a_node_takes_no_job_that_would_outlast_it():
    sky = Sky(typed(large="MaxTime=60"))
    endless, first = sky.job(cpus_per_task=64), sky.job(cpus_per_task=40, time_limit=50 * 60)
    assert sky.grown() == {"large": 1} and first.state is JobState.RUNNING
    assert sky.reason(endless) == PendingReason.TIME_LIMIT_OUTLASTS_NODES and "MaxTime" in sky.status().unmet[0].why
    sky.wait(20 * 60)
    short, long = (sky.job(cpus_per_task=cpus, time_limit=minutes * 60) for cpus, minutes in ((20, 30), (40, 50)))
    sky.finish(first.id)
    assert sky.grown() == {"large": 2} and (short.nodes, long.nodes) == (["large1"], ["large2"])


def test_a_type_whose_nodes_come_with_less_time_is_not_launched_in_vain():
    sky = Sky(typed(large="MaxTime=60"))
    job = sky.job(cpus_per_task=64, time_limit=50 * 60)
    sky.wait(2)
    sky.boot(time_left=600)
    sky.wait(2000)
    assert launches(sky) == ["large1"] and not sky.machines and "MaxTime" in sky.status().unmet[0].why
    assert job.state is JobState.PENDING


def test_an_administrator_switches_nodes_and_winds_the_cluster_down():
    sky = Sky()
    sky.update("eight2", "small", state="DRAIN", reason="not now")
    sky.update("one3", state="POWER_UP")
    assert sky.grown() == {"one": 1}
    job = sky.job(cpus_per_task=2, exclude=("one3",))
    assert sky.grown() == {"one": 1, "medium": 1}
    assert isinstance(sky.call(elastic.WindDown(), ANN)[0], Refusal)
    sky.call(elastic.WindDown())
    sky.finish(job.id)
    assert sky.grown() == {} and sky.cluster.jobs[job.id].state is JobState.PENDING


def test_a_forecast_counts_on_a_launch():
    (answer,) = Sky().call(calls.WillRun(JobSpec(request=ResourceRequest(cpus_per_task=64))))
    assert isinstance(answer, ExpectedStart) and answer.nodes == ("large1",)


def test_a_request_is_for_operators_and_is_checked():
    sky = Sky()
    for bundle, caller in [
        (elastic.ResourceBundle(ResourceRequest()), ANN),
        (elastic.ResourceBundle(ResourceRequest(), partition="none"), None),
    ]:
        assert isinstance(sky.call(elastic.RequestCapacity((bundle,)), *filter(None, [caller]))[0], Refusal)
    sky.request((1, {"cpus_per_task": 65}), (1, CPU))
    assert sky.grown() == {"small": 1}
    assert sky.status().unmet == [
        elastic.UnmetDemand("1 of the standing request", "no node type of partition main fits it")
    ]


_SHAPES = [CPU, GPU, EIGHT_GPUS, {"ntasks": 70}, {"min_nodes": 2, **GPU}, {"exclusive": "USER"}, {"ntasks": 5, **PAIRS}]
_MOVES = st.one_of(
    st.tuples(st.just("job"), st.sampled_from(_SHAPES)),
    st.tuples(st.just("wait"), st.sampled_from([0.1, 1, 70])),
    st.tuples(st.sampled_from(["boot", "finish", "restart", "lose", "break", "change", "tick"]), st.integers(0, 9)),
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(_MOVES, min_size=10, max_size=30))
def test_whatever_happens_every_job_runs_and_no_machine_is_left(moves):
    lines = {"DEFAULT": "MaxNodes=3 LaunchTimeout=50"}
    sky = Sky(typed(**lines) + "MaxElasticNodes=5\nNodeName=head CPUs=2\nMaxBatchRequeue=99\nMinJobAge=0\n")
    for move, value in moves:
        machine, running = (
            [*sorted(each), None][value % (len(each) + 1)] if move not in ("job", "wait") else None
            for each in (sky.machines, sky.cluster.allocations)
        )
        if move == "job":
            sky.job(**value)
        elif move == "wait":
            sky.wait(value)
        elif move == "tick":  # and its errands stay undone for now
            sky.now = max(sky.now, sky.core.wake_time)
            sky.handle(events.Tick())
        elif move == "boot" and machine and machine not in sky.daemons:
            sky.boot(machine)
        elif move == "finish" and running:
            sky.finish(running)
        elif move == "restart":
            sky.restart()
        elif move == "lose" and machine:
            sky.lose(machine)
        elif move == "break":
            sky.broken ^= {"eight", "large"}
        elif move == "change":
            sky.change(
                typed(**lines, eight=f"Image=v{value}") + "MaxElasticNodes=5\nNodeName=head CPUs=2\nMinJobAge=0\n"
            )
        assert len(sky.machines) <= 5
    sky.broken.clear()
    for _ in range(200):
        if all(job.finished for job in sky.cluster.jobs.values()) and not sky.machines:
            return
        sky.boot()
        for job in list(sky.cluster.allocations):
            sky.finish(job)
        sky.wait(25)
    pytest.fail(f"left: {sky.machines}, {sky.status()}")


def test_a_providers_answer_does_not_put_a_decision_off():
    sky = Sky()
    while not sky.errands:
        sky.now = sky.core.wake_time
        sky.handle(events.Tick())
    sky.job(**CPU)
    sky.wait(1)
    assert sky.census() == {"small": 1}


def test_a_node_that_is_no_longer_wanted_does_not_wait_to_start():
    sky = Sky()
    first = sky.job(**CPU)
    sky.wait(200)
    sky.call(calls.KillJobs((JobRef(first.id),)))
    sky.wait(50)
    second = sky.job(**CPU)
    sky.wait(200)
    sky.call(calls.KillJobs((JobRef(second.id),)))
    sky.wait(59)
    assert sky.machines == {"small1"}
    sky.wait(3)
    assert not sky.machines and launches(sky) == ["small1"]


def test_a_job_of_two_partitions_moves_to_the_second():
    sky = Sky(typed(small="MaxNodes=1") + "PartitionName=a Nodes=small,large\nPartitionName=b Nodes=medium\n")
    sky.broken.add("large")
    jobs = [sky.job(partitions=("a", "b"), cpus_per_task=2) for _ in range(2)]
    sky.grown()
    assert sky.grown() == {"small": 1, "medium": 1} and all(job.state is JobState.RUNNING for job in jobs)


def test_a_job_behind_one_that_waits_for_a_fixed_node_gets_its_own():
    sky = Sky(TYPES + "NodeName=head CPUs=4\n")
    sky.job(cpus_per_task=2, time_limit=3600)
    sky.job(cpus_per_task=4, nodelist=("head",))
    job = sky.job(cpus_per_task=2)
    assert sky.grown() == {"small": 1} and job.state is JobState.RUNNING
    assert "it names nodes" in sky.status().unmet[0].why


def test_a_node_whose_job_waits_behind_another_is_not_launched_over_and_over():
    sky = Sky(typed(large="MaxNodes=2 Features=l"))
    wide = {"constraint": "l", "cpus_per_task": 64}
    sky.job(time_limit=3600, **wide)
    sky.grown()
    sky.job(min_nodes=2, **wide)
    sky.job(**wide)
    for _ in range(5):
        sky.boot()
        sky.wait(61)
    assert launches(sky) == ["large1", "large2"]


def test_a_job_that_a_reservation_keeps_off_the_fixed_nodes_gets_its_own():
    sky = Sky(TYPES + "NodeName=head CPUs=4\n")
    sky.reserve("head", duration=30 * 86400)
    job = sky.job(**CPU)
    assert sky.grown() == {"small": 1} and job.state is JobState.RUNNING


def test_a_mended_type_frees_the_nodes_that_its_broken_program_could_not_terminate():
    sky = Sky(typed(large="MaxNodes=2 Program=/missing"))
    job = sky.job(cpus_per_task=64)
    sky.wait(100)
    assert [each.leaving for each in sky.status().types if each.name == "large"] == [2]
    assert sum("cannot terminate large1" in text for _, text in sky.status().decisions) == 1
    assert sky.reason(sky.job(cpus_per_task=63)) == PendingReason.WAITING_FOR_NODES
    sky.restart()
    sky.change(typed(large="MaxNodes=2"))
    sky.wait(11)
    assert sky.grown() == {"large": 2} and sky.cluster.jobs[job.id].state is JobState.RUNNING


def test_an_administrator_gives_up_a_node_that_cannot_be_terminated():
    sky = Sky()
    sky.update("large1", state="POWER_UP")
    sky.grown()
    sky.stuck.add("large1")
    sky.wait(70)
    sky.lose("large1")
    sky.change(TYPES.replace("NodeType=large", "# "))
    sky.update("large1", state="RESUME")
    sky.wait(1)
    assert "large1" not in sky.cluster.node_table.nodes


@pytest.mark.parametrize(
    ("facts", "cause"), [({"time_left": 80}, "time"), ({"devices": (Device("gpu", fault="hidden"),)}, "gpu 0")]
)
def test_a_node_that_comes_up_useless_is_a_failed_launch(facts, cause):
    sky = Sky(typed(one="MinNodes=1"))
    for _ in range(50):
        sky.boot(**facts)
    assert len(launches(sky)) == 4 and cause in next(each.failure for each in sky.status().types if each.failure)


def test_one_short_lived_node_does_not_bar_its_type_for_ever():
    sky = Sky(typed(large="MaxTime=60"))
    job = sky.job(cpus_per_task=64, time_limit=50 * 60)
    sky.wait(2)
    sky.boot(time_left=600)
    sky.wait(3700)
    assert sky.grown() == {"large": 1} and job.state is JobState.RUNNING


def test_the_cap_holds_for_an_administrator_too():
    sky = Sky(TYPES + "MaxElasticNodes=1\n")
    assert "MaxElasticNodes" in sky.update("small1", "small2", state="POWER_UP")
    assert sky.grown() == {}


def test_one_decision_covers_many_wide_jobs():
    sky = Sky(typed(large="MaxNodes=400 Features=l"))
    sky.job(min_nodes=2, constraint="l", array=((1, 12_000, 1),))
    status = sky.status()
    assert [each.wanted for each in status.types if each.name == "large"] == [376] and not status.unmet


def test_idle_nodes_make_way_under_the_cap():
    sky = Sky(typed(DEFAULT="IdleTime=INFINITE", medium="MinNodes=1") + "MaxElasticNodes=3\n")
    sky.update("small1", "small2", state="POWER_UP")
    assert sky.grown() == {"small": 2, "medium": 1}
    job = sky.job(**GPU)
    assert sky.grown() == {"small": 1, "medium": 1, "one": 1} and job.state is JobState.RUNNING


def test_a_provider_is_asked_less_often_while_a_launch_takes_long():
    sky = Sky(typed(small="LaunchTimeout=INFINITE"))
    sky.job(**CPU)
    sky.wait(3600)
    assert 60 < sky.listings["small"] < 100


def test_a_timeout_with_which_no_launch_could_succeed_is_refused():
    with pytest.raises(ConfError, match="LaunchTimeout is at least"):
        read(typed(small="LaunchTimeout=0"))


def test_a_hard_decision_is_followed_by_a_rest_even_if_a_deadline_comes(monkeypatch):
    sky, times = Sky(), []
    for name in ("small1", "small2", "small3"):
        sky.update(name, state="POWER_UP")
        sky.wait(1)
        sky.boot()

    def hard_decision(*_):
        times.append(sky.now)
        yield
        return ScaleDecision([], 0, [], False, 8000)

    monkeypatch.setattr(autoscaler, "decide", hard_decision)
    sky.wait(100)
    assert not sky.machines and min(later - first for first, later in pairwise(times)) >= 4


def test_a_job_that_can_get_no_nodes_takes_no_licence_from_those_that_can():
    sky = Sky(f"Licenses=cad:1\n{TYPES}")
    sky.update("large", state="DRAIN", reason="test")
    for cpus in 64, 1:
        sky.submit(JobSpec(request=ResourceRequest(cpus_per_task=cpus, licenses=(Gres("cad"),))))
    sky.wait(2)
    assert sky.machines == {"small1"}
