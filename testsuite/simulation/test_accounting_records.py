"""Who may modify a job's record, the usage that `scontrol show assoc_mgr` shows, and which QOS exempts a job."""

import pytest
from simulation.accounting_rig import ANN, BOB, CAT, AccountingRig, gpu
from simulation.rig import ROOT

from batchyard.sched.model.accounts import JobRecordChanges, ModifyJobRecords
from batchyard.sched.model.events import PurgeJob, RpcReceived, SaveJob
from batchyard.sched.model.fairshare import ListLimitUsage
from batchyard.sched.model.replies import ACCESS_DENIED, BAD_JOB, Done
from batchyard.sched.model.rerun import RecalledJobs
from batchyard.sched.policy.preemption import exempt_until

LAB = ("add account lab,other", "add user ann,bob Account=lab", "add user cat Account=other")


def test_an_owner_modifies_only_some_fields_of_their_own_jobs():
    rig = AccountingRig(*LAB)
    own, others = rig.job(ANN), rig.job(BOB)

    def modify(caller, jobs, **fields):
        (answer,) = rig.call(ModifyJobRecords(jobs, JobRecordChanges(**fields)), caller)
        return "" if answer == Done() else answer.message

    assert modify(ANN, (own.id, others.id), comment="both") == ACCESS_DENIED
    assert modify(ANN, (own.id,), wckey="free") == modify(ANN, (own.id,), tres={"cpu": 0}) == ACCESS_DENIED
    assert modify(ROOT, (own.id, 99), comment="some") == BAD_JOB
    assert modify(ANN, (own.id,), extra="mine") == modify(ROOT, (own.id,), system_comment="root's") == ""
    rig.restart()
    job = rig.cluster.jobs[own.id]
    assert (job.spec.comment, job.spec.extra, job.system_comment) == ("", "mine", "root's")


def test_a_purged_job_is_stored_with_its_change_and_stays_purged():
    rig = AccountingRig()
    job = rig.job(comment="old")
    rig.finish(job.id)
    rig.wait(3600)
    assert job.id not in rig.cluster.jobs
    rpc = ModifyJobRecords((job.id,), JobRecordChanges(comment="new"))
    effects = rig.core.handle(RpcReceived(0, ANN, rpc, recalled=RecalledJobs((job,))), rig.now)
    save, purge = (effect for effect in effects if isinstance(effect, SaveJob | PurgeJob))
    assert (save.job.spec.comment, purge) == ("new", PurgeJob(job.id))
    assert job.id not in rig.cluster.jobs


def test_usage_is_counted_without_any_limit_and_can_be_private():
    rig = AccountingRig(*LAB, "modify qos normal set UsageFactor=2", private_data=("usage",), decay_half_life=0)
    rig.job(ANN, time_limit=600, gres_per_node=gpu(2))
    rig.job(BOB, hold=True, array=((0, 2, 1),))
    rig.job(CAT, time_limit=600)
    rig.wait(60)
    database = rig.cluster.assoc_mgr.database

    (usage,) = rig.call(ListLimitUsage(), ANN)
    lab = usage.associations[database.find("cluster", "lab").id]
    assert (lab.running, lab.accruing, lab.submitted, lab.in_use["gres/gpu"]) == (1, 0, 4, 2)
    assert (lab.seconds_used["gres/gpu"], lab.seconds_to_run["gres/gpu"]) == (2 * 2 * 60, 2 * 2 * 540)
    assert len(usage.associations) == 2  # her own, and her account's
    normal = usage.qos["normal"]
    assert (normal.total.running, list(normal.by_uid), list(normal.by_account)) == (2, [ANN.uid], ["lab"])


@pytest.mark.parametrize(
    ("of_partition", "of_job", "minutes"),
    [
        ("Priority=1", "Priority=1", 1),
        ("Priority=1", "PreemptExemptTime=0", 0),
        ("PreemptExemptTime=2", "PreemptExemptTime=3", 2),
        ("PreemptExemptTime=2", "PreemptExemptTime=3 Flags=OverPartQOS", 3),
    ],
)
def test_the_first_qos_with_a_preempt_exempt_time_counts(of_partition, of_job, minutes):
    commands = f"add qos part {of_partition}", f"modify qos normal set {of_job}"
    rig = AccountingRig(*commands, partition={"qos": "part"}, preempt_exempt_time=60)
    job = rig.job()
    assert exempt_until(rig.cluster, job) == job.start_time + minutes * 60
