"""Usage, fair share and priority, under a simulated clock."""

from datetime import datetime

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from pytest import approx
from sampling import sample_size
from simulation.accounting_rig import ANN, BOB, CAT, DAN, AccountingRig, gpu

from batchyard.conf.values.times import calendar_period
from batchyard.sched.lifecycle.clock import shift_clock
from batchyard.sched.lifecycle.usage_accounting import UsageSubsystem
from batchyard.sched.model.calls import JobAction
from batchyard.sched.model.fairshare import ListPriorityFactors, ListShares
from batchyard.sched.model.job import JobState

TREE = ("add account x fairshare=3", "add account y", "add user ann,bob account=x", "add user cat,dan account=y")
ALL = {"ntasks": 20}


def factors(rig, job):
    return rig.call(ListPriorityFactors((job.id,)))[0].factors[0]


def starting_order(rig, jobs):
    while rig.running:
        rig.finish(next(iter(rig.running))[1].job)
        rig.wait(1)
    return sorted(jobs, key=lambda job: job.start_time)


@settings(derandomize=True, database=None, deadline=None, max_examples=sample_size(8), phases=[Phase.generate])
@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                ["start", "start", "finish", "restart", "edit", "clock", *("requeue", "suspend", "resume")]
            ),
            st.sampled_from([0, 7, 100, 400]),
        ),
        min_size=15,
        max_size=30,
    )
)
def test_every_second_counts_once(events):
    rig, expected = AccountingRig(*TREE, decay_half_life=0, min_job_age=60), 0
    for number, (what, seconds) in enumerate(events):
        wanted = JobState.SUSPENDED if what == "resume" else JobState.RUNNING
        job = next((job for job in rig.cluster.jobs.values() if job.state is wanted), None)
        if what == "start":
            rig.job(ANN if number % 2 else BOB)
        elif what == "restart":
            rig.restart()
        elif what == "edit":
            rig.manage(f"modify account x set priority={number}")
        elif what == "clock":
            shift_clock(rig.cluster, step := seconds - 100)
            rig.now += step
            rig.wait(0)
        elif job:
            if what != "finish":
                rig.act(JobAction[what.upper()], job)
            if what in ("finish", "requeue"):
                rig.finish(job.id)
        before = {job.id: job.elapsed(rig.now) for job in rig.cluster.jobs.values() if job.active}
        rig.wait(seconds)
        expected += sum(job.elapsed(rig.now) - before.get(job.id, 0) for job in rig.cluster.jobs.values() if job.active)
        shares = rig.shares()
        assert [shares["ann"].usage + shares["bob"].usage, shares["[x]"].usage] == approx([expected] * 2, abs=1e-3)


def test_usage_decays_but_for_a_lasting_qos():
    rig = AccountingRig("modify qos normal set Flags=NoDecay UsageFactor=2", decay_half_life=3600)
    rig.use(ANN, 10, ntasks=5)
    rig.wait(7200)
    rig.restart()
    assert rig.shares()["ann"].usage == approx(25, rel=0.01)
    assert rig.cluster.usage.counter("qos normal").read("billing", rig.now) == 100


@pytest.mark.parametrize("away", [False, True])
def test_usage_is_cleared_when_a_period_ends(away):
    rig = AccountingRig(decay_half_life=0, usage_reset_period="DAILY")
    job, end = rig.job(), calendar_period("DAILY", rig.now)[1]
    if away:
        rig.now = end + 50
        rig.restart()
    else:
        rig.wait(end + 50 - rig.now)
    assert rig.cluster.jobs[job.id].active and rig.shares()["ann"].usage == approx(50)


@pytest.mark.parametrize(
    ("period", "start", "end"),
    [
        ("WEEKLY", (2026, 11, 15), (2026, 11, 22)),
        ("MONTHLY", (2026, 11, 1), (2026, 12, 1)),
        ("QUARTERLY", (2026, 10, 1), (2027, 1, 1)),
    ],
)
def test_periods(period, start, end):
    now = datetime(2026, 11, 18, 9).timestamp()
    assert calendar_period(period, now) == (datetime(*start).timestamp(), datetime(*end).timestamp())


def test_resetting_a_user_takes_their_use_from_the_account():
    rig = AccountingRig(*TREE, decay_half_life=0)
    rig.use(ANN, 10)
    rig.use(BOB, 30)
    rig.manage("modify user bob set RawUsage=0")
    rig.restart()
    assert [rig.shares()[name].usage for name in ("ann", "bob", "[x]", "[root]")] == [10, 0, 10, 10]


@pytest.mark.parametrize(("flags", "billing"), [((), 2 + 3 + 10), (("max_tres",), 10), (("max_tres_gres",), 3 + 10)])
def test_billing(flags, billing):
    weights = ("cpu", 1.0), ("mem", 0.01), ("gres/gpu", 10.0)
    rig = AccountingRig(partition={"billing_weights": weights}, priority_flags=flags, decay_half_life=0)
    assert rig.job(ntasks=2, mem_per_node=300, gres_per_job=gpu(1)).billing == billing
    rig.wait(10)
    assert rig.shares()["ann"].usage == approx(10 * billing)


def used(**settings):
    rig = AccountingRig(*TREE, decay_half_life=0, **settings)
    for user, seconds in ((ANN, 50), (BOB, 10), (CAT, 40)):
        rig.use(user, seconds)
    return rig


def test_fair_tree_ranks_accounts_before_their_users():
    shares = used().shares()
    assert [shares[name].factor for name in ("root", "bob", "ann", "dan", "cat")] == [1, 0.8, 0.6, 0.4, 0.2]
    assert [shares[name].level for name in ("[x]", "[y]", "bob")] == approx([1, 0.5, 3])


def test_an_account_may_give_way_to_its_users():
    rig = used()
    rig.manage("modify account x,y set fairshare=parent")
    assert [rig.shares()[name].factor for name in ("root", "dan", "bob", "cat", "ann")] == [1, 1, 0.6, 0.4, 0.2]


def test_classic_fair_share():
    ann = used(priority_flags=("no_fair_tree",), dampening_factor=2).shares()["ann"]
    assert (ann.norm_shares, ann.effective_usage, ann.factor) == approx((0.3, 0.55, 2 ** (-0.55 / 0.3 / 2)))
    ann = used(priority_flags=("depth_oblivious",)).shares()["ann"]
    assert ann.factor == approx(2 ** -(50 / 30))


def test_with_no_accounts_the_lightest_user_goes_first():
    rig = AccountingRig(weight_fairshare=1000)
    rig.use(BOB, 100)
    rig.job(ANN, **ALL)
    ann, bob, cat = jobs = [rig.job(user, **ALL) for user in (ANN, BOB, CAT)]
    rig.wait(301)
    assert starting_order(rig, jobs) == [cat, bob, ann]
    rig.wait(600)
    (usage,) = (each for each in rig.cluster.subsystems if isinstance(each, UsageSubsystem))
    assert rig.cluster.priorities.wake_time == usage.wake_time == float("inf")


@pytest.mark.parametrize("kind", ["priority/basic", "priority/multifactor"])
def test_without_weights_only_nice_and_top_change_the_order(kind):
    rig = AccountingRig(priority_type=kind)
    rig.job(**ALL)
    polite, first, other, last = jobs = [rig.job(nice=50, **ALL), *(rig.job(user, **ALL) for user in (ANN, BOB, ANN))]
    assert (first.priority == last.priority) == (kind == "priority/multifactor")
    rig.act(JobAction.TOP, last)
    assert starting_order(rig, jobs) == [last, other, first, polite]


def test_the_factors_add_up():
    weights = {"weight_age": 1000, "weight_association": 100, "weight_size": 60, "weight_partition": 7}
    rig = AccountingRig(
        *(*TREE, "modify account x set priority=1", "modify account y set priority=4", "add qos high priority=9"),
        **weights | {"weight_qos": 5000, "weight_tres": (("gres/gpu", 90.0),), "priority_max_age": 1200},
    )
    rig.job(DAN, **ALL)
    job = rig.job(ntasks=10, gres_per_job=gpu(3), qos="high", nice=2)
    assert job.priority == 25 + 35 + 7 + 5000 + 30 - 2
    rig.wait(601)
    rig.restart()
    assert factors(rig, job).priority == job.priority == 5095 + 500


def test_only_so_many_jobs_age():
    rig = AccountingRig("modify qos normal set MaxJobsAccruePerUser=1", weight_age=3000, priority_max_age=3000)
    rig.job(DAN, **ALL)
    first, second, other = rig.job(), rig.job(), rig.job(BOB)
    rig.wait(600)
    assert [job.priority for job in (first, second, other)] == [600, 1, 600]
    rig.act(JobAction.HOLD, first)
    rig.wait(600)
    assert [job.priority for job in (first, second, other)] == [0, 300, 1200]


@pytest.mark.parametrize(("flags", "priority"), [((), 1), (("accrue_always",), 600)])
def test_a_job_that_may_not_start_yet_does_not_age(flags, priority):
    rig = AccountingRig(weight_age=3000, priority_max_age=3000, priority_flags=flags)
    job = rig.job(begin=rig.now + 9000)
    rig.wait(600)
    assert job.priority == priority


@pytest.mark.parametrize(
    ("flags", "falls"), [(("calculate_running",), True), (("calculate_running", "incr_only"), False), ((), False)]
)
def test_whether_a_running_job_s_priority_falls(flags, falls):
    rig = AccountingRig(weight_fairshare=1000, priority_flags=flags)
    job = rig.job()
    rig.wait(600)
    assert job.priority == (500 if falls else 1000)


def test_a_job_has_a_priority_in_each_partition():
    rig = AccountingRig(weight_partition=1000)
    main = rig.config.partitions[0]
    rig.config = replace(rig.config, partitions=(main, replace(main, name="fast", job_factor=4, default=False)))
    rig.reconfigure()
    blocker = rig.job(**ALL)
    job = rig.job(partitions=("main", "fast"))
    assert [each.priority for each in rig.call(ListPriorityFactors((job.id,)))[0].factors] == [250, 1000]
    rig.finish(blocker.id)
    assert (job.partition, job.priority) == ("fast", 1000)


def test_a_heavy_user_waits_below_the_threshold():
    rig = used()
    rig.manage("modify qos normal set UsageThreshold=0.3 Flags=EnforceUsageThreshold")
    job = rig.job(CAT)
    assert (rig.reason(job), rig.job(ANN, ntasks=8).state) == ("QOSUsageThreshold", JobState.RUNNING)
    rig.wait(700)
    assert job.state is JobState.RUNNING


def test_private_data_hides_others():
    rig = used(private_data=("usage", "jobs"))
    assert [each.user or each.account for each in rig.call(ListShares(), ANN)[0].associations] == ["x", "ann"]
    rig.job(**ALL)
    ids = (rig.job(ANN).id, rig.job(BOB).id)
    assert [each.job for each in rig.call(ListPriorityFactors(ids), ANN)[0].factors] == [ids[0]]
