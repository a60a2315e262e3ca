"""Preemption under a simulated clock."""

import itertools
import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from simulation.rig import NODES, Rig

from batchyard.conf.records import Gres, PartitionConf
from batchyard.sched.model.job import Exit, JobSpec, State
from batchyard.sched.model.resources import Request
from batchyard.sched.model.step import BATCH, StepKey


def cluster(mode="cancel", grace=0, nodes=("a",), **more):
    """Node a has 8 CPUs and 4 GPUs."""
    rig = Rig(preempt_type="partition_prio", preempt_mode=(mode,), **more)
    tiers = {"lowest": 0, "low": 1, "high": 2}
    partitions = [PartitionConf(name, nodes, priority_tier=tier, grace_time=grace) for name, tier in tiers.items()]
    safe, other = PartitionConf("safe", nodes, preempt_mode=()), PartitionConf("other", ("c",))
    rig.config = replace(rig.config, partitions=(*partitions, safe, other))
    rig.reconfigure()
    return rig


def submit(rig, partitions, cpus=1, gpus=0, requeue=True, **request):
    request = Request(cpus_per_task=cpus, gres_per_node=(Gres("gpu", "", gpus),) * bool(gpus), **request)
    return rig.world.jobs[
        rig.submit(JobSpec(request=request, partitions=tuple(partitions.split(",")), requeue=requeue))
    ]


def states(*jobs):
    return " ".join(job.state.value.lower() for job in jobs)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=8), st.integers(1, 8))
def test_it_evicts_the_fewest_cpus_that_make_room(sizes, wanted):
    rig = cluster(nodes=("a", "b"), backfill=False)
    jobs = [job for size in sizes if (job := submit(rig, "low", size)).active]
    least = []
    for node in "ab":
        there = [job.placement[0].cpu_count for job in jobs if job.nodes == [node]]
        subsets = (each for size in range(len(there) + 1) for each in itertools.combinations(there, size))
        least.append(min(sum(each) for each in subsets if 8 - sum(there) + sum(each) >= wanted))
    urgent = submit(rig, "high", wanted)
    victims = [job for job in jobs if job.state is State.PREEMPTED]
    assert sum(job.placement[0].cpu_count for job in victims) == min(least)
    for job in victims:
        rig.finish(job.id)
    assert urgent.active and all(job.active for job in jobs if job not in victims)


def test_a_wide_job_clears_as_few_nodes_as_it_needs():
    rig = cluster(nodes=tuple(NODES))
    jobs = [submit(rig, "low", cpus, nodelist=(node,)) for node, cpus in (("a", 6), ("a", 1), ("b", 8), ("c", 1))]
    submit(rig, "high", 3, min_nodes=2, max_nodes=2)
    assert states(*jobs) == "preempted running running running"


def test_the_lowest_tier_goes_first_and_a_partition_may_be_safe():
    rig = cluster()
    jobs = [submit(rig, name, cpus) for name, cpus in (("safe", 2), ("low", 2), ("lowest", 4))]
    assert submit(rig, "low", 5).reason == "Resources" and states(*jobs) == "running running running"
    submit(rig, "high", 2)
    assert states(*jobs) == "running running preempted"


def test_nothing_is_evicted_if_the_job_fits_in_another_of_its_partitions():
    rig = cluster()
    victim, urgent = submit(rig, "low", 8), submit(rig, "high,other", 2)
    assert (states(victim, urgent), urgent.partition) == ("running running", "other")


def test_a_requeued_job_runs_again_however_often_and_one_that_may_not_be_requeued_is_cancelled():
    rig = cluster("requeue")
    patient, once = submit(rig, "low", 4).id, submit(rig, "low", 4, requeue=False)
    for run in range(1, 8):
        urgent = submit(rig, "high", 8)
        for job in (patient, once.id, urgent.id):
            rig.finish(job)
        assert (rig.world.jobs[patient].state, rig.world.jobs[patient].run) == (State.RUNNING, run)
    assert once.state is State.PREEMPTED


def test_graces_run_together_and_outlive_a_restart():
    rig = cluster(grace=60)
    victims = [submit(rig, "low", 2).id for _ in range(4)]
    urgent = [submit(rig, "high", 2).id for _ in range(3)]
    rig.wait(30)
    rig.restart()
    rig.wait(29)
    assert all(rig.world.jobs[job].active for job in victims)
    rig.wait(2)
    assert sorted(states(*map(rig.world.jobs.get, victims)).split()) == ["preempted"] * 3 + ["running"]
    for job in victims:
        if not rig.world.jobs[job].active:
            rig.finish(job)
    assert all(rig.world.jobs[job].active for job in urgent)


def test_tasks_get_notice_and_a_job_that_then_exits_is_requeued():
    rig = cluster("requeue", grace=60)
    victim = submit(rig, "low", 8, 1)
    rig.gpu_step(victim)
    urgent = submit(rig, "high")
    assert [(each.key.step, each.signal) for _, each in rig.signals] == [(0, signal.SIGCONT), (0, signal.SIGTERM)]
    rig.end("a", StepKey(victim.id, 0, BATCH), Exit(1))
    rig.finish(victim.id)
    assert states(rig.world.jobs[victim.id], urgent) == "pending running"


def test_a_job_is_exempt_for_a_time():
    rig = cluster(preempt_exempt_time=300)
    victim = submit(rig, "low", 8)
    submit(rig, "high")
    rig.wait(299)
    assert victim.active
    rig.wait(2)
    assert victim.state is State.PREEMPTED


def test_a_suspended_job_keeps_its_gpus_and_has_its_cpus_back():
    rig = cluster("suspend")
    victim = submit(rig, "low", 8, 4)
    greedy = submit(rig, "high", 1, 1)
    assert states(victim, greedy) == "running pending"
    rig.finish(victim.id)
    rig.finish(greedy.id)
    victim, urgent, later = submit(rig, "low", 8, 4), submit(rig, "high"), submit(rig, "low")
    assert states(victim, urgent, later) == "suspended running pending"
    rig.wait(5)
    rig.restart()
    rig.finish(urgent.id)
    assert states(rig.world.jobs[victim.id], rig.world.jobs[later.id]) == "running pending"


@pytest.mark.parametrize(("parameters", "state"), [((), "running"), (("reclaim_licenses",), "preempted")])
def test_licences_are_reclaimed_only_if_the_conf_says_so(parameters, state):
    rig, licenses = cluster(preempt_parameters=parameters), (Gres("cad", "", 2),)
    holder, bystander = submit(rig, "low", licenses=licenses), submit(rig, "low")
    submit(rig, "high", licenses=licenses)
    assert states(holder, bystander) == f"{state} running"
