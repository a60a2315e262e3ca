"""The autoscaler, with a fake provider."""

from decimal import Decimal
from itertools import pairwise
from operator import attrgetter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sampling import sample_size
from simulation.accounting_rig import ANN, gpu
from simulation.cloud_rig import TYPES, CloudRig, load_conf
from simulation.rig import ROOT

from batchyard.conf.files.problems import ConfError
from batchyard.conf.records import Device, Gres
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.sched.autoscale import autoscaler
from batchyard.sched.autoscale.autoscaler import max_new_launches
from batchyard.sched.autoscale.decision import ScaleDecision
from batchyard.sched.model import calls, elastic, events, node_reports
from batchyard.sched.model.elastic import ProviderAction
from batchyard.sched.model.job import JobRef, JobSpec, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import ExpectedStart, Refusal
from batchyard.sched.model.resources import ResourceRequest

CPU = {"cpus_per_task": 1}
GPU = {"gres_per_node": gpu(1)}
EIGHT_GPUS = {"gres_per_job": gpu(8)}
TWO_GPUS_PER_TASK = {"gres_per_task": gpu(2)}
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


def types_with(**keys_by_type):
    """The usual types, with more keys on some lines."""
    text = ""
    for line in TYPES.splitlines():
        name = line.split()[0].removeprefix("NodeType=")
        text += f"{line} {keys_by_type.get(name, '')}\n"
    return text


def launches(rig):
    return [request.node.name for request in rig.sent if request.action is ProviderAction.LAUNCH]


@pytest.mark.parametrize(("demand", "expected"), CASES)
def test_pending_jobs_get_the_types_that_waste_least(demand, expected):
    rig = CloudRig()
    jobs = [rig.job(**fields) for count, fields in demand for _ in range(count)]
    assert {rig.reason(job) for job in jobs} == {PendingReason.WAITING_FOR_NODES}
    assert rig.scale_up_fully() == expected
    assert all(job.state is JobState.RUNNING for job in jobs)


@pytest.mark.parametrize(("demand", "expected"), CASES)
def test_a_standing_request_gets_the_types_that_waste_least(demand, expected):
    rig = CloudRig()
    rig.request(*demand)
    assert rig.scale_up_fully() == expected
    rig.restart()
    rig.wait(1000)
    assert rig.machines_by_type() == expected
    rig.request()
    rig.wait(2)
    assert rig.machines_by_type() == {}


def test_unlike_jobs_that_come_together_share_a_node():
    rig = CloudRig()
    for cpus in (1, 2, 3, 4) * 2:
        rig.job(cpus_per_task=cpus, **GPU)
    assert rig.scale_up_fully() == {"eight": 1}


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_placements_are_respected_and_what_no_type_can_meet_blocks_nothing(order):
    rig = CloudRig(TYPES + "NodeName=head CPUs=16\n")
    rig.job(select=("market=none",), **GPU)
    kinds = (
        {"ntasks": 3, "placement": "strict-spread", **TWO_GPUS_PER_TASK},
        {"ntasks": 5, "placement": "pack", **TWO_GPUS_PER_TASK},
        EIGHT_GPUS,
    )
    jobs = [rig.job(**kinds[index]) for index in order]
    rig.wait(2)
    assert rig.machines_by_type() == {"eight": 4}
    assert [each.what for each in rig.status().unmet] == ["job 1"]
    rig.scale_up_fully()
    assert all(job.state is JobState.RUNNING for job in jobs)


def test_a_strict_pack_takes_one_node_and_a_loose_spread_needs_no_more():
    rig = CloudRig()
    rig.job(ntasks=4, placement="strict-pack", **TWO_GPUS_PER_TASK)
    rig.job(ntasks=2, placement="spread", **TWO_GPUS_PER_TASK)
    assert rig.scale_up_fully() == {"eight": 2}


def test_a_cluster_starts_with_its_head_and_its_minimum_and_stays_so():
    rig = CloudRig(types_with(small="MinNodes=2") + "NodeName=head CPUs=1\n")
    assert rig.scale_up_fully() == {"small": 2}
    rig.wait(1000)
    assert launches(rig) == ["small1", "small2"] and rig.state("head") == "IDLE"


def test_idle_nodes_leave_but_never_below_the_minimum_or_with_a_job():
    rig = CloudRig(types_with(small="MinNodes=1", eight="MinNodes=1"))
    jobs = [rig.job(**fields) for fields in [EIGHT_GPUS] * 3 + [{"cpus_per_task": 64}] * 2]
    assert rig.scale_up_fully() == {"small": 1, "eight": 3, "large": 2}
    for job in jobs[:-1]:
        rig.finish(job.id)
    rig.wait(59)
    assert len(rig.machines) == 6
    rig.wait(2)
    assert rig.machines_by_type() == {"small": 1, "eight": 1, "large": 1}
    rig.finish(jobs[-1].id)
    rig.wait(61)
    assert rig.machines_by_type() == {"small": 1, "eight": 1}


def test_what_is_in_use_does_not_count():
    rig = CloudRig(TYPES + "NodeName=head CPUs=4 Gres=gpu:1\n")
    rig.job(**GPU)
    assert rig.scale_up_fully() == {}
    rig.job(**GPU)
    assert rig.scale_up_fully() == {"one": 1}


def test_the_head_counts_first():
    rig = CloudRig(TYPES + "NodeName=head CPUs=32 Gres=gpu:8\n")
    for bundle, expected in [((1, CPU), {}), ((1, EIGHT_GPUS), {}), ((2, EIGHT_GPUS), {"eight": 1})]:
        rig.request(bundle)
        assert rig.scale_up_fully() == expected


def test_each_request_replaces_the_last_and_uses_the_nodes_that_there_are():
    rig = CloudRig()
    rig.request((1, CPU))
    assert rig.scale_up_fully() == {"small": 1}
    rig.request((1, EIGHT_GPUS))
    assert rig.scale_up_fully() == {"small": 1, "eight": 1}
    rig.request((9, GPU))
    assert rig.scale_up_fully() == {"small": 1, "eight": 1, "one": 1}
    rig.request(*((1, {"cpus_per_task": cpus}) for cpus in (2, 16, 32, 2)))
    assert rig.scale_up_fully() == {"small": 2, "eight": 1, "one": 1}
    rig.request((5, {"cpus_per_task": 32}))
    assert rig.scale_up_fully() == {"small": 2, "eight": 1, "one": 1, "large": 2}


def test_a_type_replaces_the_defaults_that_it_states():
    rig = CloudRig(
        types_with(
            DEFAULT='InitCommands=init SetupCommands=setup Image=usual RunOptions="-v /a:/a"',
            eight="SetupCommands=own Image=big RunOptions=--gpus",
            one="InitCommands=own Image=little",
        )
    )
    rig.request((1, CPU), (1, EIGHT_GPUS), (1, {**GPU, "cpus_per_task": 16}), (1, {"cpus_per_task": 64}))
    rig.scale_up_fully()
    launch_settings = attrgetter("init_commands", "setup_commands", "image", "run_options")
    assert {each.type_name: launch_settings(each.launch_template) for each in rig.sent} == {
        "large": ("init", "setup", "usual", "-v /a:/a"),
        "eight": ("init", "own", "big", "--gpus"),
        "one": ("own", "setup", "little", "-v /a:/a"),
    }


def test_a_type_needs_no_image_and_its_nodes_are_given_its_resources():
    rig = CloudRig(types_with(eight="Labels=market=spot"))
    job = rig.job(select=("market=spot",))
    rig.scale_up_fully()
    ((node, template),) = [(each.node, each.launch_template) for each in rig.sent]
    assert (node.name, node.hardware.cpus, node.gres, template.image) == ("eight1", 32, "gpu:8", "")
    assert job.nodes == ["eight1"]


def test_a_changed_type_is_drained_and_replaced():
    rig = CloudRig(types_with(small="MinNodes=2"))
    rig.scale_up_fully()
    job = rig.job(cpus_per_task=2)
    rig.change(types_with(small="MinNodes=2 IdleTime=5 Price=1"))
    assert rig.scale_up_fully() == {"small": 2} and len(launches(rig)) == 2
    rig.change(types_with(small="MinNodes=2 CPUs=4"))
    assert rig.scale_up_fully() == {"small": 3} and "DRAIN" in rig.state("small1") and job.state is JobState.RUNNING
    rig.restart()
    assert rig.cluster.node_table.nodes["small1"].conf.hardware.cpus == 2
    rig.finish(job.id)
    assert rig.scale_up_fully() == {"small": 2}
    assert {node.conf.hardware.cpus for node in rig.cluster.node_table.by_index if node.conf.type == "small"} == {4}
    rig.change(types_with(small="CPUs=4 ProviderOptions=--zone=b"))
    assert rig.scale_up_fully() == {}


def test_a_type_that_is_taken_out_keeps_its_jobs_and_then_goes():
    rig = CloudRig()
    job = rig.job(**EIGHT_GPUS)
    rig.scale_up_fully()
    rig.change(TYPES.replace("NodeType=eight", "# "))
    rig.restart()
    assert rig.scale_up_fully() == {"eight": 1} and job.state is JobState.RUNNING
    rig.finish(job.id)
    assert rig.scale_up_fully() == {} and "eight1" not in rig.cluster.node_table.nodes


@pytest.mark.parametrize(
    ("running", "starting", "more"),
    [(0, 2, 3), (0, 3, 2), (1, 1, 4), (2, 1, 4), (2, 5, 0), (7, 0, 7), (7, 8, 0), (14, 1, 13)],
)
def test_how_many_may_start_at_a_time(running, starting, more):
    assert max_new_launches(running, starting) == more


def test_a_type_at_most_doubles():
    rig = CloudRig(types_with(large="MaxNodes=50"))
    waves = []
    rig.job(cpus_per_task=64, array=((1, 43, 1),))
    rig.wait(30)
    while count := rig.starting():
        waves.append(count)
        rig.boot()
    assert waves == [5, 5, 10, 20, 3]


def test_a_wide_job_keeps_its_first_nodes_while_the_rest_start():
    rig = CloudRig(types_with(large="IdleTime=1"))
    job = rig.job(min_nodes=8, max_nodes=20, cpus_per_task=64)
    rig.wait(2)
    rig.boot()
    rig.wait(100)
    assert rig.scale_up_fully() == {"large": 8} and job.state is JobState.RUNNING and len(launches(rig)) == 8


def test_the_caps_hold_and_the_rest_is_reported():
    rig = CloudRig(types_with(eight="MaxNodes=2") + "MaxElasticNodes=3\n")
    for _ in range(3):
        rig.job(gres_per_node=gpu(8))
    assert rig.scale_up_fully() == {"eight": 2}
    assert [each.why for each in rig.status().unmet] == ["MaxNodes allows no more of eight"]
    rig.job(cpus_per_task=64, array=((1, 2, 1),))
    assert rig.scale_up_fully() == {"eight": 2, "large": 1}
    assert rig.status().unmet[-1].why == "MaxElasticNodes=3 allows no more"


def test_prices_go_before_waste_but_cpu_work_stays_off_gpus():
    prices = {"small": "Price=1", "medium": "Price=0.9", "large": "Price=9", "one": "Price=0.5", "eight": "Price=5"}
    rig = CloudRig(types_with(**prices))
    rig.job(**CPU)
    assert rig.scale_up_fully() == {"medium": 1}
    rig.job(**GPU, array=((1, 8, 1),))
    assert rig.scale_up_fully() == {"medium": 1, "one": 8}


def test_cpu_work_takes_a_gpu_type_if_it_must():
    rig = CloudRig(types_with(large="MaxNodes=0"))
    rig.job(cpus_per_task=32)
    assert rig.scale_up_fully() == {"eight": 1}


def test_jobs_that_could_not_run_anyway_launch_nothing():
    rig = CloudRig(TYPES + "Licenses=cad:2\n", "modify qos normal set MaxJobsPerUser=3")
    whole = {"cpus_per_task": 64}
    held = rig.job(hold=True, **whole)
    rig.job(dependencies=parse_dependencies(f"afterok:{held.id}"), **whole)
    rig.job(begin=rig.now + 5000, **whole)
    assert rig.scale_up_fully() == {}
    for fields, expected in [({"array_throttle": 1}, 1), ({"licenses": gpu(1, "cad")}, 2), ({}, 3)]:
        job = rig.job(array=((1, 20, 1),), **whole, **fields)
        assert rig.scale_up_fully() == {"large": expected}
        rig.call(calls.KillJobs((JobRef(job.array_id),)))
        for each in list(rig.cluster.allocations):
            rig.finish(each)


def test_a_job_goes_only_to_the_types_of_its_partitions():
    rig = CloudRig(TYPES + "NodeName=head CPUs=1\nPartitionName=here Nodes=head\nPartitionName=away Nodes=medium\n")
    jobs = [rig.job(partitions=("here", "away"), cpus_per_task=1) for _ in range(3)]
    assert rig.scale_up_fully() == {"medium": 1} and [job.partition for job in jobs] == ["here", "away", "away"]


def test_a_failed_launch_backs_off_and_the_job_moves():
    rig = CloudRig()
    rig.broken.add("one")
    job = rig.job(**GPU)
    assert rig.scale_up_fully() == {"eight": 1} and job.state is JobState.RUNNING
    assert [each.failure for each in rig.status().types if each.retry_time] == ["no capacity"]


def test_the_backoff_grows_and_ends_with_a_success():
    rig = CloudRig()
    rig.broken.add("large")
    job = rig.job(cpus_per_task=64)
    rig.wait(200)
    times = [each.time for each in rig.sent if each.action is ProviderAction.LAUNCH]
    assert [round(later - first, -1) for first, later in pairwise(times)] == [10, 20, 40, 80]
    assert "have failed" in rig.status().unmet[0].why
    rig.broken.clear()
    rig.wait(200)
    assert rig.scale_up_fully() == {"large": 1} and job.state is JobState.RUNNING
    assert not any(each.failure for each in rig.status().types)


def test_a_fallback_is_taken_only_when_the_first_choice_fails():
    text = types_with(small="Labels=market=demand", medium="Labels=market=spot LaunchTimeout=30")
    rig = CloudRig(text)
    job = rig.job(select=("market=spot", "market=demand"))
    rig.wait(29)
    assert rig.machines_by_type() == {"medium": 1}
    rig.wait(3)
    assert rig.scale_up_fully() == {"small": 1} and job.nodes == ["small1"]


def test_an_invalid_node_is_a_failed_launch():
    rig = CloudRig(types_with(large="RealMemory=1000"))
    rig.job(cpus_per_task=64)
    rig.wait(2)
    rig.boot(memory=10)
    assert not rig.machines and "Low RealMemory" in rig.status().decisions[-1][1]


@pytest.mark.parametrize("made", [True, False])
def test_a_crash_neither_leaks_a_launch_nor_repeats_it(made):
    rig = CloudRig(types_with(large="LaunchTimeout=100"))
    job = rig.job(cpus_per_task=64)
    while not launches(rig):
        rig.now = rig.core.wake_time
        rig.handle(events.Tick())
    if made:
        rig.machines.add("large1")
    rig.restart()
    rig.wait(90)
    assert launches(rig) == ["large1"]
    if made:
        rig.boot()
    else:
        rig.wait(30)
    assert rig.scale_up_fully() == {"large": 1} and rig.cluster.jobs[job.id].state is JobState.RUNNING
    retry = [] if made else [ProviderAction.TERMINATE, ProviderAction.LAUNCH]
    assert [each.action for each in rig.sent] == [ProviderAction.LAUNCH, *retry]


def test_orphan_machines_are_terminated_until_they_go_and_others_machines_are_left():
    rig = CloudRig()
    rig.machines = {"small7", "small9", "database"}
    rig.stuck = {"small7"}
    rig.wait(100)
    assert rig.machines == {"small7", "database"} and "POWERING_DOWN" in rig.state("small7")
    rig.stuck.clear()
    rig.restart()
    rig.wait(1)
    assert rig.machines == {"database"}


def test_the_job_of_a_lost_machine_runs_again_on_another():
    rig = CloudRig()
    job = rig.job(cpus_per_task=64)
    rig.scale_up_fully()
    rig.lose("large1")
    rig.handle(node_reports.NodeDisconnected("large1"))
    rig.wait(10)
    assert rig.scale_up_fully() == {"large": 1}
    assert (rig.cluster.jobs[job.id].run, rig.cluster.jobs[job.id].state) == (1, JobState.RUNNING)


def test_a_restart_launches_nothing_for_nodes_that_are_coming_back():
    rig = CloudRig(TYPES + "NodeName=head CPUs=1\n")
    rig.request((1, CPU))
    rig.load()
    rig.wait(5)
    assert not rig.machines
    rig.wait(6)
    assert rig.machines_by_type() == {"small": 1}


def test_a_node_takes_no_job_that_would_outlast_it():
    rig = CloudRig(types_with(large="MaxTime=60"))
    endless = rig.job(cpus_per_task=64)
    first = rig.job(cpus_per_task=40, time_limit=50 * 60)
    assert rig.scale_up_fully() == {"large": 1} and first.state is JobState.RUNNING
    assert rig.reason(endless) == PendingReason.TIME_LIMIT_OUTLASTS_NODES and "MaxTime" in rig.status().unmet[0].why
    rig.wait(20 * 60)
    short, long = (rig.job(cpus_per_task=cpus, time_limit=minutes * 60) for cpus, minutes in ((20, 30), (40, 50)))
    rig.finish(first.id)
    assert rig.scale_up_fully() == {"large": 2} and (short.nodes, long.nodes) == (["large1"], ["large2"])


def test_a_type_whose_nodes_come_with_less_time_is_not_launched_in_vain():
    rig = CloudRig(types_with(large="MaxTime=60"))
    job = rig.job(cpus_per_task=64, time_limit=50 * 60)
    rig.wait(2)
    rig.boot(time_left=600)
    rig.wait(2000)
    assert launches(rig) == ["large1"] and not rig.machines and "MaxTime" in rig.status().unmet[0].why
    assert job.state is JobState.PENDING


def test_an_administrator_switches_nodes_and_winds_the_cluster_down():
    rig = CloudRig()
    rig.update("eight2", "small", state="DRAIN", reason="not now")
    rig.update("one3", state="POWER_UP")
    assert rig.scale_up_fully() == {"one": 1}
    job = rig.job(cpus_per_task=2, exclude=("one3",))
    assert rig.scale_up_fully() == {"one": 1, "medium": 1}
    assert isinstance(rig.call(elastic.WindDown(), ANN)[0], Refusal)
    rig.call(elastic.WindDown())
    rig.finish(job.id)
    assert rig.scale_up_fully() == {} and rig.cluster.jobs[job.id].state is JobState.PENDING


def test_will_run_counts_on_a_launch():
    (answer,) = CloudRig().call(calls.WillRun(JobSpec(request=ResourceRequest(cpus_per_task=64))))
    assert isinstance(answer, ExpectedStart) and answer.nodes == ("large1",)


def test_a_request_is_for_operators_and_is_checked():
    rig = CloudRig()
    for bundle, caller in [
        (elastic.ResourceBundle(ResourceRequest()), ANN),
        (elastic.ResourceBundle(ResourceRequest(), partition="none"), ROOT),
    ]:
        assert isinstance(rig.call(elastic.RequestCapacity((bundle,)), caller)[0], Refusal)
    rig.request((1, {"cpus_per_task": 65}), (1, CPU))
    assert rig.scale_up_fully() == {"small": 1}
    assert rig.status().unmet == [
        elastic.UnmetDemand("1 of the standing request", "no node type of partition main fits it")
    ]


_REQUESTS = [
    CPU,
    GPU,
    EIGHT_GPUS,
    {"ntasks": 70},
    {"min_nodes": 2, **GPU},
    {"exclusive": "USER"},
    {"ntasks": 5, **TWO_GPUS_PER_TASK},
]
_ACTIONS = st.one_of(
    st.tuples(st.just("job"), st.sampled_from(_REQUESTS)),
    st.tuples(st.just("wait"), st.sampled_from([0.1, 1, 70])),
    st.tuples(st.sampled_from(["boot", "finish", "restart", "lose", "break", "change", "tick"]), st.integers(0, 9)),
)


def pick(items, number):
    """One of the items, or None, by any number."""
    choices = [*sorted(items), None]
    return choices[number % len(choices)]


@settings(max_examples=sample_size(5), derandomize=True, deadline=None)
@given(st.lists(_ACTIONS, min_size=10, max_size=30))
def test_whatever_happens_every_job_runs_and_no_machine_is_left(actions):
    lines = {"DEFAULT": "MaxNodes=3 LaunchTimeout=50"}
    rig = CloudRig(types_with(**lines) + "MaxElasticNodes=5\nNodeName=head CPUs=2\nMaxBatchRequeue=99\nMinJobAge=0\n")
    for action, value in actions:
        if action == "job":
            rig.job(**value)
        elif action == "wait":
            rig.wait(value)
        elif action == "tick":  # and its provider requests stay unanswered for now
            rig.now = max(rig.now, rig.core.wake_time)
            rig.handle(events.Tick())
        elif action == "boot" and (machine := pick(rig.machines, value)) and machine not in rig.daemons:
            rig.boot(machine)
        elif action == "finish" and (job_id := pick(rig.cluster.allocations, value)):
            rig.finish(job_id)
        elif action == "restart":
            rig.restart()
        elif action == "lose" and (machine := pick(rig.machines, value)):
            rig.lose(machine)
        elif action == "break":
            rig.broken ^= {"eight", "large"}
        elif action == "change":
            rig.change(
                types_with(**lines, eight=f"Image=v{value}") + "MaxElasticNodes=5\nNodeName=head CPUs=2\nMinJobAge=0\n"
            )
        assert len(rig.machines) <= 5
    rig.broken.clear()
    for _ in range(200):
        if all(job.finished for job in rig.cluster.jobs.values()) and not rig.machines:
            return
        rig.boot()
        for job in list(rig.cluster.allocations):
            rig.finish(job)
        rig.wait(25)
    pytest.fail(f"left: {rig.machines}, {rig.status()}")


def test_a_providers_answer_does_not_put_a_decision_off():
    rig = CloudRig()
    while not rig.pending_requests:
        rig.now = rig.core.wake_time
        rig.handle(events.Tick())
    rig.job(**CPU)
    rig.wait(1)
    assert rig.machines_by_type() == {"small": 1}


def test_a_node_that_is_no_longer_wanted_does_not_wait_to_start():
    rig = CloudRig()
    first = rig.job(**CPU)
    rig.wait(200)
    rig.call(calls.KillJobs((JobRef(first.id),)))
    rig.wait(50)
    second = rig.job(**CPU)
    rig.wait(200)
    rig.call(calls.KillJobs((JobRef(second.id),)))
    rig.wait(59)
    assert rig.machines == {"small1"}
    rig.wait(3)
    assert not rig.machines and launches(rig) == ["small1"]


def test_a_job_of_two_partitions_moves_to_the_second():
    rig = CloudRig(types_with(small="MaxNodes=1") + "PartitionName=a Nodes=small,large\nPartitionName=b Nodes=medium\n")
    rig.broken.add("large")
    jobs = [rig.job(partitions=("a", "b"), cpus_per_task=2) for _ in range(2)]
    rig.scale_up_fully()
    assert rig.scale_up_fully() == {"small": 1, "medium": 1} and all(job.state is JobState.RUNNING for job in jobs)


def test_a_job_behind_one_that_waits_for_a_fixed_node_gets_its_own():
    rig = CloudRig(TYPES + "NodeName=head CPUs=4\n")
    rig.job(cpus_per_task=2, time_limit=3600)
    rig.job(cpus_per_task=4, nodelist=("head",))
    job = rig.job(cpus_per_task=2)
    assert rig.scale_up_fully() == {"small": 1} and job.state is JobState.RUNNING
    assert "it names nodes" in rig.status().unmet[0].why


def test_a_node_whose_job_waits_behind_another_is_not_launched_over_and_over():
    rig = CloudRig(types_with(large="MaxNodes=2 Features=l"))
    wide = {"constraint": "l", "cpus_per_task": 64}
    rig.job(time_limit=3600, **wide)
    rig.scale_up_fully()
    rig.job(min_nodes=2, **wide)
    rig.job(**wide)
    for _ in range(5):
        rig.boot()
        rig.wait(61)
    assert launches(rig) == ["large1", "large2"]


def test_a_job_that_a_reservation_keeps_off_the_fixed_nodes_gets_its_own():
    rig = CloudRig(TYPES + "NodeName=head CPUs=4\n")
    rig.reserve("head", duration=30 * 86400)
    job = rig.job(**CPU)
    assert rig.scale_up_fully() == {"small": 1} and job.state is JobState.RUNNING


def test_a_corrected_type_frees_the_nodes_that_its_broken_program_could_not_terminate():
    rig = CloudRig(types_with(large="MaxNodes=2 Program=/missing"))
    job = rig.job(cpus_per_task=64)
    rig.wait(100)
    assert [each.leaving for each in rig.status().types if each.name == "large"] == [2]
    assert sum("cannot terminate large1" in text for _, text in rig.status().decisions) == 1
    assert rig.reason(rig.job(cpus_per_task=63)) == PendingReason.WAITING_FOR_NODES
    rig.restart()
    rig.change(types_with(large="MaxNodes=2"))
    rig.wait(11)
    assert rig.scale_up_fully() == {"large": 2} and rig.cluster.jobs[job.id].state is JobState.RUNNING


def test_an_administrator_gives_up_a_node_that_cannot_be_terminated():
    rig = CloudRig()
    rig.update("large1", state="POWER_UP")
    rig.scale_up_fully()
    rig.stuck.add("large1")
    rig.wait(70)
    rig.lose("large1")
    rig.change(TYPES.replace("NodeType=large", "# "))
    rig.update("large1", state="RESUME")
    rig.wait(1)
    assert "large1" not in rig.cluster.node_table.nodes


@pytest.mark.parametrize(
    ("facts", "cause"), [({"time_left": 80}, "time"), ({"devices": (Device("gpu", fault="hidden"),)}, "gpu 0")]
)
def test_a_node_that_comes_up_useless_is_a_failed_launch(facts, cause):
    rig = CloudRig(types_with(one="MinNodes=1"))
    for _ in range(50):
        rig.boot(**facts)
    assert len(launches(rig)) == 4 and cause in next(each.failure for each in rig.status().types if each.failure)


def test_one_short_lived_node_does_not_bar_its_type_for_ever():
    rig = CloudRig(types_with(large="MaxTime=60"))
    job = rig.job(cpus_per_task=64, time_limit=50 * 60)
    rig.wait(2)
    rig.boot(time_left=600)
    rig.wait(3700)
    assert rig.scale_up_fully() == {"large": 1} and job.state is JobState.RUNNING


def test_the_cap_holds_for_an_administrator_too():
    rig = CloudRig(TYPES + "MaxElasticNodes=1\n")
    assert "MaxElasticNodes" in rig.update("small1", "small2", state="POWER_UP")
    assert rig.scale_up_fully() == {}


def test_one_decision_covers_many_wide_jobs():
    rig = CloudRig(types_with(large="MaxNodes=400 Features=l"))
    rig.job(min_nodes=2, constraint="l", array=((1, 12_000, 1),))
    status = rig.status()
    assert [each.wanted for each in status.types if each.name == "large"] == [376] and not status.unmet


def test_idle_nodes_make_way_under_the_cap():
    rig = CloudRig(types_with(DEFAULT="IdleTime=INFINITE", medium="MinNodes=1") + "MaxElasticNodes=3\n")
    rig.update("small1", "small2", state="POWER_UP")
    assert rig.scale_up_fully() == {"small": 2, "medium": 1}
    job = rig.job(**GPU)
    assert rig.scale_up_fully() == {"small": 1, "medium": 1, "one": 1} and job.state is JobState.RUNNING


def test_a_provider_is_asked_less_often_while_a_launch_takes_long():
    rig = CloudRig(types_with(small="LaunchTimeout=INFINITE"))
    rig.job(**CPU)
    rig.wait(3600)
    assert 60 < rig.listings["small"] < 100


def test_a_timeout_with_which_no_launch_could_succeed_is_refused():
    with pytest.raises(ConfError, match="LaunchTimeout is at least"):
        load_conf(types_with(small="LaunchTimeout=0"))


def test_a_hard_decision_is_followed_by_a_cooldown_even_if_a_deadline_comes(monkeypatch):
    rig = CloudRig()
    times = []
    for name in ("small1", "small2", "small3"):
        rig.update(name, state="POWER_UP")
        rig.wait(1)
        rig.boot()

    def hard_decision(*_):
        times.append(rig.now)
        yield
        return ScaleDecision([], 0, [], False, 8000)

    monkeypatch.setattr(autoscaler, "decide", hard_decision)
    rig.wait(100)
    assert not rig.machines and min(later - first for first, later in pairwise(times)) >= 4


def test_a_job_that_can_get_no_nodes_takes_no_license_from_those_that_can():
    rig = CloudRig(f"Licenses=cad:1\n{TYPES}")
    rig.update("large", state="DRAIN", reason="test")
    for cpus in 64, 1:
        rig.submit(JobSpec(request=ResourceRequest(cpus_per_task=cpus, licenses=(Gres("cad"),))))
    rig.wait(2)
    assert rig.machines == {"small1"}
