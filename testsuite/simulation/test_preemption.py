"""Preemption under a simulated clock."""

import itertools
import signal
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from sampling import sample_size
from simulation.accounting_rig import BOB, CAT
from simulation.cloud_rig import CloudRig
from simulation.rig import NODES, Rig

from batchyard.conf.records import Gres, PartitionConf
from batchyard.sched.model import calls
from batchyard.sched.model.explanations import Explain
from batchyard.sched.model.job import Exit, JobRef, JobSpec, JobState
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import BATCH_STEP, StepKey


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
    request = ResourceRequest(cpus_per_task=cpus, gres_per_node=(Gres("gpu", "", gpus),) * bool(gpus), **request)
    return rig.cluster.jobs[
        rig.submit(JobSpec(request=request, partitions=tuple(partitions.split(",")), requeue=requeue))
    ]


def states(*jobs):
    return " ".join(job.state.value.lower() for job in jobs)


@settings(max_examples=sample_size(20), derandomize=True, deadline=None)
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
    victims = [job for job in jobs if job.state is JobState.PREEMPTED]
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
        assert (rig.cluster.jobs[patient].state, rig.cluster.jobs[patient].run) == (JobState.RUNNING, run)
    assert once.state is JobState.PREEMPTED


def test_graces_run_together_and_outlive_a_restart():
    rig = cluster(grace=60)
    victims = [submit(rig, "low", 2).id for _ in range(4)]
    urgent = [submit(rig, "high", 2).id for _ in range(3)]
    rig.wait(30)
    rig.restart()
    rig.wait(29)
    assert all(rig.cluster.jobs[job].active for job in victims)
    rig.wait(2)
    assert sorted(states(*map(rig.cluster.jobs.get, victims)).split()) == ["preempted"] * 3 + ["running"]
    for job in victims:
        if not rig.cluster.jobs[job].active:
            rig.finish(job)
    assert all(rig.cluster.jobs[job].active for job in urgent)


def test_tasks_get_notice_and_a_job_that_then_exits_is_requeued():
    rig = cluster("requeue", grace=60)
    victim = submit(rig, "low", 8, 1)
    rig.gpu_step(victim)
    urgent = submit(rig, "high")
    assert [(each.key.step, each.signal) for _, each in rig.signals] == [(0, signal.SIGCONT), (0, signal.SIGTERM)]
    rig.end("a", StepKey(victim.id, 0, BATCH_STEP), Exit(1))
    rig.finish(victim.id)
    assert states(rig.cluster.jobs[victim.id], urgent) == "pending running"


def test_a_job_is_exempt_for_a_time():
    rig = cluster(preempt_exempt_time=300)
    victim = submit(rig, "low", 8)
    submit(rig, "high")
    rig.wait(299)
    assert victim.active
    rig.wait(2)
    assert victim.state is JobState.PREEMPTED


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
    assert states(rig.cluster.jobs[victim.id], rig.cluster.jobs[later.id]) == "running pending"


@pytest.mark.parametrize(("parameters", "state"), [((), "running"), (("reclaim_licenses",), "preempted")])
def test_licences_are_reclaimed_only_if_the_conf_says_so(parameters, state):
    rig, licenses = cluster(preempt_parameters=parameters), (Gres("cad", "", 2),)
    holder, bystander = submit(rig, "low", licenses=licenses), submit(rig, "low")
    submit(rig, "high", licenses=licenses)
    assert states(holder, bystander) == f"{state} running"


def tiers(*partitions, text="", commands=()):
    """Two nodes of 8 CPUs. Each partition is its name and its keys."""
    lines = [f"PartitionName={each} Nodes=n[1-2]" for each in partitions]
    conf = f"PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n{text}\nNodeName=n[1-2] CPUs=8\n"
    return CloudRig(conf + "\n".join(lines), *commands)


def on_n1(rig, partition, cpus, limit=600, **fields):
    return rig.job(
        partitions=(partition,), nodelist=("n1",), max_nodes=1, cpus_per_task=cpus, time_limit=limit, **fields
    )


def latest(rig, *jobs):
    return states(*(rig.cluster.jobs[job.id] for job in jobs))


@pytest.mark.parametrize("sharing", ["NO", "FORCE:1", "FORCE:2"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_job_that_suspends_one_victim_and_requeues_others_preempts_each_once(sharing, restart):
    rig = tiers(
        f"nap PreemptMode=SUSPEND OverSubscribe={sharing}", "low", f"high PriorityTier=2 OverSubscribe={sharing}"
    )
    sleeper, first, second = on_n1(rig, "nap", 3, 6000), on_n1(rig, "low", 3, 60), on_n1(rig, "low", 2, 60)
    urgent = on_n1(rig, "high", 8)
    rig.finish(first.id)
    if restart:
        rig.restart()
    rig.wait(1)
    assert latest(rig, sleeper, first, urgent) == "running pending pending"
    rig.finish(second.id)
    rig.wait(1)
    assert latest(rig, sleeper, first, second, urgent) == "suspended pending pending running"
    rig.finish(urgent.id)
    rig.wait(1)
    assert latest(rig, sleeper, first, second) == "running running running"
    assert [rig.cluster.jobs[job.id].run for job in (first, second)] == [1, 1]


@pytest.mark.parametrize("sharing", ["FORCE:1", "YES:2"])
def test_a_suspension_lasts_where_cpus_may_be_shared(sharing):
    rig = tiers(f"nap PreemptMode=SUSPEND OverSubscribe={sharing}", f"high PriorityTier=2 OverSubscribe={sharing}")
    sleeper = on_n1(rig, "nap", 8, oversubscribe=True)
    urgent = on_n1(rig, "high", 2, oversubscribe=True)
    rig.wait(5)
    assert (states(sleeper, urgent), sleeper.suspended_for) == ("suspended running", 0)


def test_what_victims_give_up_is_kept_also_from_a_job_that_comes_first():
    rig = tiers("low GraceTime=60", "high PriorityTier=2 PreemptMode=OFF", "top PriorityTier=3")
    first, second = on_n1(rig, "low", 4), on_n1(rig, "low", 4)
    urgent = on_n1(rig, "high", 8)
    rig.finish(first.id)
    later = on_n1(rig, "top", 2, 10)
    rig.wait(1)
    assert states(urgent, later) == "pending pending"
    assert "its resources are kept for it" in rig.call(Explain(JobRef(urgent.id)))[0].lines[0].text
    assert any(f"kept for job {urgent.id}" in line.text for line in rig.call(Explain(JobRef(later.id)))[0].lines)
    rig.finish(second.id)
    assert states(urgent, later) == "running pending"


@pytest.mark.parametrize("call", [calls.KillJobs, partial(calls.ControlJobs, action=calls.JobAction.HOLD)])
def test_it_is_kept_no_longer_than_the_preemptor_is_queued(call):
    rig = tiers("low GraceTime=60", "high PriorityTier=2")
    first, _, urgent = on_n1(rig, "low", 4), on_n1(rig, "low", 4), on_n1(rig, "high", 8)
    rig.finish(first.id)
    assert latest(rig, first) == "pending"
    rig.call(call((JobRef(urgent.id),)))
    assert latest(rig, first) == "running"


@pytest.mark.parametrize("throttled", [False, True])
def test_a_preemptor_keeps_its_place_under_a_limit(throttled):
    commands = ["modify qos normal set MaxJobsPerUser=1"] * (not throttled)
    rig = tiers("low GraceTime=60", "high PriorityTier=2", commands=commands)
    victims = [rig.job(owner, partitions=("low",), cpus_per_task=8) for owner in (BOB, CAT)]
    rig.job(partitions=("high",), cpus_per_task=8, array=((0, 1, 1),), array_throttle=int(throttled))
    assert sum(bool(job.grace_end_time) for job in victims) == 1
    rig.finish(next(job.id for job in victims if not job.grace_end_time))
    rig.wait(1)
    assert [job.task_id for job in rig.cluster.jobs.values() if job.array_id and job.active] == [0]


def test_nothing_is_preempted_for_a_job_that_could_not_start_after_the_grace():
    rig = tiers("low GraceTime=300", "high PriorityTier=2")
    victim = on_n1(rig, "low", 8, 650)
    rig.reserve("n1", after=700)
    on_n1(rig, "high", 8, 600)
    on_n1(rig, "high", 8, 60, deadline=rig.now + 200)
    assert not victim.grace_end_time


def test_a_suspended_preemptor_goes_on_before_its_own_victim():
    rig = tiers("low PreemptMode=SUSPEND", "mid PriorityTier=2 PreemptMode=SUSPEND", "top PriorityTier=3")
    jobs = []
    for partition, cpus in (("top", 4), ("low", 4), ("mid", 4)):
        jobs.append(on_n1(rig, partition, cpus))
        rig.wait(1)
    rig.finish(jobs[0].id)
    wide = on_n1(rig, "top", 5)
    rig.wait(1)
    rig.finish(wide.id)
    assert states(*jobs[1:]) == "suspended running"


def test_within_one_qos_later_jobs_leave_a_suspended_job_its_cpus():
    rig = CloudRig(
        "PriorityType=priority/basic\nPreemptType=preempt/qos\nPreemptMode=SUSPEND,WITHIN\nNodeName=n1 CPUs=8"
    )
    victim = rig.job(cpus_per_task=8, nice=10)
    urgent, later = rig.job(cpus_per_task=2), rig.job(cpus_per_task=2, nice=20)
    rig.wait(1)
    assert states(victim, urgent, later) == "suspended running pending"
