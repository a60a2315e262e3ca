"""The limits of associations and QOS, under a simulated clock."""

from decimal import Decimal

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sampling import sample_size
from simulation.accounting_rig import ANN, BOB, CAT, DAN, AccountingRig, gpu
from simulation.rig import requests

from batchyard.conf.records import Gres
from batchyard.conf.values import ranges
from batchyard.sched.model import calls
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.job import JobRef, JobSpec, JobState

PEOPLE = ("add account lab", "add account team parent=lab", "add user ann,bob account=team", "add user cat account=lab")
LIMITS = ("associations", "limits")
NORMAL, TEAM, LAB = "modify qos normal set ", "modify account team set ", "modify account lab set "


def lab(*commands, **settings):
    return AccountingRig(*PEOPLE, *commands, **{"enforce": LIMITS} | settings)


@pytest.mark.parametrize(
    ("command", "reason", "spared"),
    [
        (NORMAL + "MaxTRESPerUser=gres/gpu=1", "QOSMaxGRESPerUser", BOB),
        (NORMAL + "MaxTRESPerUser=cpu=3", "QOSMaxCpuPerUserLimit", BOB),
        (NORMAL + "MaxTRESPerAccount=mem=150", "MaxMemoryPerAccount", CAT),
        (NORMAL + "MaxJobsPerUser=1", "QOSMaxJobsPerUserLimit", BOB),
        (NORMAL + "MaxJobsPerAccount=1", "MaxJobsPerAccount", CAT),
        (NORMAL + "MaxTRESRunMinsPerUser=cpu=30", "MaxCpuRunMinsPerUser", BOB),
        (NORMAL + "GrpTRES=mem=150", "QOSGrpMemLimit", None),
        (NORMAL + "GrpTRES=license/cad=1", "QOSGrpLicense", None),
        (NORMAL + "GrpJobs=1", "QOSGrpJobsLimit", None),
        (NORMAL + "Flags=Relative GrpTRES=cpu=15", "QOSGrpCpuLimit", None),
        (TEAM + "MaxJobs=1", "AssocMaxJobsLimit", BOB),
        (TEAM + "GrpTRES=cpu=3", "AssocGrpCpuLimit", CAT),
        (TEAM + "GrpTRESRunMins=cpu=30", "AssocGrpCPURunMinutesLimit", CAT),
        (LAB + "GrpTRES=billing=3", "AssocGrpBilling", None),
    ],
)
def test_a_second_job_waits_for_the_first(command, reason, spared):
    rig = lab(command)
    asked = {"ntasks": 2, "gres_per_job": gpu(1), "mem_per_node": 100, "licenses": (Gres("cad"),), "time_limit": 600}
    first, second = rig.job(**asked), rig.job(**asked)
    assert (first.state, rig.reason(second)) == (JobState.RUNNING, reason)
    assert rig.job(spared or CAT, **asked).state is (JobState.RUNNING if spared else JobState.PENDING)
    rig.restart()
    assert rig.reason(second) == reason
    rig.finish(first.id)
    assert rig.cluster.jobs[second.id].state is JobState.RUNNING


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (NORMAL + "MaxWall=5", "QOSMaxWallDurationPerJobLimit"),
        (NORMAL + "MaxTRES=node=1", "QOSMaxNodePerJobLimit"),
        (NORMAL + "MaxTRESPerNode=cpu=4", "QOSMaxCpuPerNode"),
        (NORMAL + "MaxTRESMins=cpu=99", "QOSMaxCpuMinutesPerJobLimit"),
        (NORMAL + "MinTRES=gres/gpu=1", "QOSMinGRES"),
        (NORMAL + "GrpTRES=cpu=9", "QOSGrpCpuLimit"),
        (LAB + "MaxTRES=cpu=9", "AssocMaxCpuPerJobLimit"),
        (LAB + "MaxWall=5", "AssocMaxWallDurationPerJobLimit"),
    ],
)
def test_a_job_that_is_too_much_by_itself_waits_or_is_denied(command, reason):
    rig = lab(command)
    job = rig.job(ntasks=10, time_limit=600)
    assert job.reason == reason
    rig.manage(NORMAL + "Flags=DenyOnLimit")
    assert rig.job(ntasks=10, time_limit=600) == reason
    rig.manage(command.rpartition("=")[0] + "=-1")
    assert job.state is JobState.RUNNING


def test_only_a_qos_binds_without_enforcement():
    rig = AccountingRig(*PEOPLE, TEAM + "MaxJobs=1", NORMAL + "MaxJobsPerAccount=2")
    assert [rig.job().reason for _ in range(3)] == ["None", "None", "MaxJobsPerAccount"]


def running(rig, **fields):
    return sum(rig.job(**fields).state is JobState.RUNNING for _ in range(6))


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ([LAB + "MaxJobs=1", "modify user ann set MaxJobs=2"], 2),
        ([LAB + "GrpJobs=1", "modify user ann set GrpJobs=2"], 1),
        ([LAB + "MaxJobs=1", NORMAL + "MaxJobsPerUser=3"], 3),
        ([NORMAL + "MaxJobsPerUser=3", "modify qos wall set MaxJobsPerUser=4"], 4),
        ([NORMAL + "MaxJobsPerUser=3 Flags=OverPartQOS", "modify qos wall set MaxJobsPerUser=4"], 3),
        ([LAB + "GrpTRES=cpu=2", NORMAL + "LimitFactor=2.5"], 5),
    ],
)
def test_precedence(commands, expected):
    assert running(lab("add qos wall", *commands, partition={"qos": "wall"})) == expected


@pytest.mark.parametrize(("share", "expected"), [(gpu(Decimal("0.3")), 3), (gpu(1, "shard"), 3), (gpu(2, "shard"), 1)])
def test_the_shares_that_fit_on_one_gpu_count_as_one(share, expected):
    assert running(AccountingRig(NORMAL + "MaxTRESPerUser=gres/gpu=1"), gres_per_node=share) == expected


def test_jobs_on_one_node_count_it_once():
    rig = lab(TEAM + "GrpTRES=node=1")
    assert running(rig, ntasks=2) == 4


def test_each_task_of_an_array_counts_as_submitted():
    rig = lab(NORMAL + "MaxSubmitJobsPerUser=5 MaxJobsPerUser=2")
    assert rig.job(array=((1, 6, 1),)) == "QOSMaxSubmitJobPerUserLimit"
    array = rig.job(array=((1, 5, 1),))
    assert (len(rig.cluster.allocations), rig.job()) == (2, "QOSMaxSubmitJobPerUserLimit")
    assert not rig.call(calls.UpdateJobs((JobRef(array.id),), ("nice",), JobSpec(nice=1)), ANN)[0].failures
    rig.call(calls.KillJobs((JobRef(array.id, ((4, 5, 1),)),)))
    assert [isinstance(rig.job(), str) for _ in range(3)] == [False, False, True]


def test_limits_fill_in_what_was_left_open():
    rig = lab()
    earlier = rig.job(hold=True)
    rig.manage(NORMAL + "MaxWall=30 MaxTRES=node=2 MaxTRESMins=cpu=100")
    jobs = earlier, rig.job(), rig.job(ntasks=5), rig.job(time_limit=7200, time_min=60), rig.job(time_limit=60)
    assert [job.time_limit for job in jobs] == [1800, 1800, 1200, 1800, 60]
    assert len(rig.job(min_nodes=1, max_nodes=3).nodes) == 2


@pytest.mark.parametrize(
    ("command", "reason"),
    [(TEAM + "GrpTRESMins=cpu=20", "AssocGrpCPUMinutesLimit"), (NORMAL + "GrpWall=10", "QOSGrpWallLimit")],
)
def test_jobs_end_when_the_minutes_are_used_up(command, reason):
    rig = lab(command, decay_half_life=0)
    jobs = rig.job(ntasks=2), rig.job(BOB, ntasks=2)
    rig.wait(329)  # the 300 s that the limit allows, and 30 s of grace
    assert all(job.active for job in jobs)
    rig.wait(2)
    assert all(job.state is JobState.TIMEOUT for job in jobs)
    assert rig.reason(later := rig.job()) == reason
    rig.manage(command.partition("Grp")[0] + "RawUsage=0")
    assert later.state is JobState.RUNNING


def test_under_safe_a_job_starts_only_if_it_can_finish():
    rig = lab(TEAM + "GrpTRESMins=cpu=20", enforce=(*LIMITS, "safe"), decay_half_life=0)
    first, second = rig.job(time_limit=900), rig.job(BOB, time_limit=600)
    rig.wait(60)
    assert rig.reason(second) == "AssocGrpCPUMinutesLimit"
    rig.finish(first.id)
    rig.manage(TEAM + "GrpTRESMins=cpu=2")
    rig.wait(500)
    assert second.state is JobState.RUNNING


def test_minutes_to_run_come_free_as_they_pass():
    rig = lab(TEAM + "GrpTRESRunMins=cpu=100")
    _, second = rig.job(time_limit=3600), rig.job(time_limit=3600)
    rig.wait(19 * 60)
    assert second.state is JobState.PENDING
    rig.wait(6 * 60)
    assert second.state is JobState.RUNNING


def test_backfill_leaves_a_planned_job_its_allowance():
    rig = AccountingRig(NORMAL + "MaxTRESPerUser=cpu=4")
    rig.job(BOB, ntasks=4, nodelist=("a",), time_limit=600)
    rig.job(CAT, ntasks=4, nodelist=("a",), time_limit=600)
    planned = rig.job(ntasks=4, nodelist=("a",), time_limit=600)
    wide = rig.job(DAN, min_nodes=3, time_limit=60)
    long, short = rig.job(time_limit=6000), rig.job(time_limit=60)
    assert [job.state for job in (planned, wide, long, short)] == [JobState.PENDING] * 3 + [JobState.RUNNING]


def _check(rig):
    """From the jobs' records alone."""
    jobs = [job for job in rig.cluster.jobs.values() if job.holds_nodes]
    team = [job for job in jobs if job.spec.account == "team"]

    def cpus(job):
        return sum(share.cpu_count for share in job.placement)

    for user in (ANN, BOB, CAT):
        own = [job for job in jobs if job.owner == user]
        assert len(own) <= 3
        assert sum(held.gpus for job in own for share in job.placement for held in share.gres) <= 2 + 1e-6
        live = [job for job in rig.cluster.jobs.values() if job.owner == user and (job.active or not job.start_time)]
        assert sum(ranges.count(job.pending_tasks) or 1 for job in live if not job.finished) <= 8
    assert sum(map(cpus, team)) <= 9 and len({name for job in team for name in job.nodes}) <= 2
    assert all(share.cpu_count <= 6 for job in jobs for share in job.placement)
    assert (
        sum(cpus(job) * (job.time_limit_end - rig.now) for job in jobs if job.state is JobState.RUNNING) <= 400 * 60 + 1
    )


_submit = st.tuples(
    st.just("submit"),
    st.tuples(st.sampled_from([ANN, BOB, CAT]), requests, st.sampled_from([60, 600, 3000]), st.sampled_from([0, 0, 4])),
)
_other = st.tuples(
    st.sampled_from(["finish", "finish", "requeue", "wait", "restart", "reconfigure"]), st.integers(0, 9)
)


@settings(derandomize=True, database=None, deadline=None, max_examples=sample_size(8), phases=[Phase.generate])
@given(st.lists(st.one_of(_submit, _submit, _other), min_size=30, max_size=50), st.sampled_from(["cr_cpu", "cr_core"]))
def test_no_limit_is_ever_exceeded(events, select):
    rig = lab(
        NORMAL + "MaxTRESPerUser=gres/gpu=2 MaxSubmitJobsPerUser=8 MaxTRESPerNode=cpu=6",
        TEAM + "GrpTRES=cpu=9,node=2",
        LAB + "MaxJobs=3 GrpTRESRunMins=cpu=400",
        select=select,
        weight_fairshare=1000,
        weight_age=100,
    )
    for what, detail in events:
        active = [job for job in rig.cluster.jobs.values() if job.active]
        if what == "submit":
            owner, request, limit, tasks = detail
            rig.submit(JobSpec(request=request, time_limit=limit, array=((1, tasks, 1),) * bool(tasks)), owner)
        elif what == "wait":
            rig.wait(detail * 40)
        elif what in ("restart", "reconfigure"):
            getattr(rig, what)()
        elif active:
            job = active[detail % len(active)]
            if what == "requeue":
                rig.call(
                    calls.ControlJobs(
                        (JobRef(job.array_id or job.id, ((job.task_id,) * 2 + (1,),) * bool(job.array_id)),),
                        JobAction.REQUEUE,
                    )
                )
            rig.finish(job.id)
        _check(rig)
    while rig.running:  # and nothing is left waiting for an allowance that has come back
        rig.finish(next(iter(rig.running))[1].job)
        rig.wait(0 if rig.running else 130)
        _check(rig)
    assert all(not usage.nodes for usage in rig.cluster.limits.groups.values())
    assert not [job for job in rig.cluster.queue.classes_of if rig.cluster.queue.reason(job) == "AssocMaxJobsLimit"]
