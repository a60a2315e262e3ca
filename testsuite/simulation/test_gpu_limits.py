"""Shares of GPUs under limits, and the smallest share. Nodes a and b have two big and two small GPUs of 3 shards."""

from decimal import Decimal

import pytest
from msgspec.structs import replace
from simulation.accounting_rig import ANN, BOB, CAT, AccountingRig

from batchyard.conf.records import Gres
from batchyard.sched.model import calls
from batchyard.sched.model.job import JobRef, JobSpec, JobState
from batchyard.sched.model.resources import ResourceRequest

PEOPLE = ("add account team", "add user ann,bob account=team", "add account other", "add user cat account=other")
NORMAL, TEAM = "modify qos normal set ", "modify account team set "


def lab(*commands, **settings):
    return AccountingRig(
        *PEOPLE, *commands, enforce=("associations", "limits", *settings.pop("enforce", ())), **settings
    )


def share(amount="0.25", name="gpu", kind=""):
    return (Gres(name, kind, Decimal(amount) if name == "gpu" else int(amount)),)


def gpus_of(job):
    return {(each.node, part.device) for each in job.placement for part in each.resources.fractions}


@pytest.mark.parametrize("wanted", [share(), share(kind="big"), share("1", "shard"), share("1", "shard", "big")])
@pytest.mark.parametrize(
    "limit",
    [
        NORMAL + "MaxTRESPerUser=gres/gpu=1",
        NORMAL + "MaxTRESPerUser=gres/gpu:big=1",
        NORMAL + "MaxTRESPerAccount=gres/gpu=1",
        TEAM + "GrpTRES=gres/gpu=1",
        TEAM + "GrpTRESRunMins=gres/gpu=15",
    ],
)
def test_a_share_counts_as_the_gpu_that_it_touches(limit, wanted):
    rig = lab(limit)
    first, elsewhere, beside = (rig.job(gres_per_node=wanted, nodelist=(node,), time_limit=600) for node in "aba")
    assert (first.state, elsewhere.state, beside.state) == (JobState.RUNNING, JobState.PENDING, JobState.RUNNING)
    assert gpus_of(first) == gpus_of(beside) and "GRES" in rig.reason(elsewhere)
    rig.restart()
    rig.finish(first.id)
    assert rig.cluster.jobs[elsewhere.id].state is JobState.PENDING
    rig.finish(beside.id)
    assert rig.cluster.jobs[elsewhere.id].state is JobState.RUNNING


@pytest.mark.parametrize(
    ("limit", "fields"),
    [
        ("MaxTRES=gres/gpu=1", {"gres_per_node": share(), "min_nodes": 2}),
        ("MaxTRES=gres/gpu=2", {"gres_per_task": share("0.6"), "ntasks": 3}),
        ("MaxTRESPerNode=gres/gpu=1", {"gres_per_task": share("0.3"), "ntasks": 4, "max_nodes": 1}),
        ("MaxTRESPerUser=gres/gpu=1", {"gres_per_node": share("1", "shard"), "min_nodes": 2}),
        ("MaxTRESMins=gres/gpu=5", {"gres_per_node": share(), "time_limit": 600}),
    ],
)
def test_one_jobs_shares_count_as_the_gpus_that_they_need(limit, fields):
    assert "GRES" in lab(f"{NORMAL}{limit} Flags=DenyOnLimit").job(**fields)


def test_a_share_at_the_limit_joins_its_owners_gpu_and_not_a_fuller_one():
    rig = lab(NORMAL + "MaxTRESPerUser=gres/gpu=1")
    rig.job(BOB, gres_per_node=share("0.7"), nodelist=("a",))
    first, second = rig.job(gres_per_node=share("0.4"), nodelist=("a",)), rig.job(gres_per_node=share("0.25"))
    assert second.state is JobState.RUNNING and gpus_of(second) == gpus_of(first)


def test_a_share_at_the_limit_starts_when_another_user_leaves_its_owners_gpu():
    rig = lab(NORMAL + "MaxTRESPerUser=gres/gpu=1")
    first, other, second = (rig.job(owner, gres_per_node=share("0.5")) for owner in (ANN, CAT, ANN))
    assert gpus_of(first) == gpus_of(other) and rig.reason(second) == "QOSMaxGRESPerUser"
    assert rig.job(BOB, gres_per_node=share("0.5")).state is JobState.RUNNING
    rig.finish(other.id)
    assert gpus_of(second) == gpus_of(first)


def test_a_budget_of_gpu_minutes_pays_for_a_shared_gpu_whole_and_once():
    rig = lab(TEAM + "GrpTRESMins=gres/gpu=10", decay_half_life=0)
    first, second = (rig.job(owner, gres_per_node=share("0.1")) for owner in (ANN, BOB))
    rig.wait(200)
    rig.finish(first.id)
    rig.restart()
    rig.wait(340)
    assert rig.cluster.jobs[second.id].state is JobState.RUNNING
    assert rig.shares()["[team]"].seconds["gres/gpu"] == pytest.approx(0.1 * (200 + 540))
    rig.wait(100)
    assert rig.cluster.jobs[second.id].state is JobState.TIMEOUT


@pytest.mark.parametrize(
    ("least", "wanted", "refusal"),
    [
        ("0.5", share("0.5"), None),
        ("0.5", share("0.4"), "partition main hands out no less than 0.5 of a GPU (MinGpuShare)"),
        ("0.5", share("2", "shard"), None),
        (
            "0.5",
            share("1", "shard"),
            "partition main hands out no less than 0.5 of a GPU (MinGpuShare), which is shard:2",
        ),
        ("1", share("2"), None),
        ("1", share("0.9"), "partition main hands out only whole GPUs (MinGpuShare=1)"),
        ("1", share("3", "shard"), "partition main hands out only whole GPUs (MinGpuShare=1)"),
    ],
)
def test_the_smallest_share(least, wanted, refusal):
    rig = AccountingRig(min_gpu_share=Decimal(least))
    answer = rig.job(gres_per_node=wanted)
    assert answer == refusal if refusal else answer.state is JobState.RUNNING
    held = rig.job(hold=True)
    update = calls.UpdateJobs(
        (JobRef(held.id),), ("gres_per_node",), JobSpec(request=ResourceRequest(gres_per_node=wanted))
    )
    assert [each.detail for _, each in rig.call(update, ANN)[0].failures] == ([refusal] if refusal else [])


def test_a_partitions_smallest_share_replaces_the_clusters_and_binds_waiting_jobs():
    rig = AccountingRig(min_gpu_share=Decimal(1), partition={"min_gpu_share": Decimal(0)})
    job = rig.job(gres_per_node=share(), begin=rig.now + 10)
    rig.config = replace(rig.config, partitions=(replace(rig.config.partitions[0], min_gpu_share=None),))
    rig.reconfigure()
    rig.wait(20)
    assert (job.state, job.reason) == (JobState.PENDING, "PartitionConfig")


def test_shards_keep_off_the_gpus_of_which_they_are_too_small_a_share():
    rig = AccountingRig(min_gpu_share=Decimal("0.3"))
    node = rig.config.nodes[0]
    fine = tuple(replace(device, shards=12 if device.index else 3) for device in node.hardware.devices)
    rig.config = replace(
        rig.config, nodes=(replace(node, hardware=replace(node.hardware, devices=fine)), *rig.config.nodes[1:])
    )
    rig.reconfigure()
    jobs = [rig.job(gres_per_node=share("1", "shard"), nodelist=("a",)) for _ in range(4)]
    assert [gpus_of(job) for job in jobs] == [{("a", 0)}] * 3 + [set()]


def test_shards_that_span_gpus_leave_no_sliver():
    rig = AccountingRig(min_gpu_share=Decimal("0.5"))
    flags = (*rig.config.settings.select_parameters, "multiple_sharing_gres_pj")
    rig.config = replace(rig.config, settings=replace(rig.config.settings, select_parameters=flags))
    rig.reconfigure()
    jobs = [rig.job(gres_per_node=share(count, "shard"), nodelist=("a",)) for count in ("2", "4")]
    assert [[part.amount for part in job.placement[0].resources.fractions] for job in jobs] == [[2], [2, 2]]
