"""Which records sacct shows of jobs that were requeued, resized or stopped, and what it says of them."""

import json

import pytest
from msgspec.structs import replace
from unit.cli.query.records import ALLOCATION, NOW, USAGE, job, started, step

from batchyard.sched.model.job import Exit, JobState, Resize
from batchyard.sched.model.retry import RetryCause
from batchyard.sched.model.sluid import format_sluid
from batchyard.sched.model.step import BATCH_STEP, EXTERN_STEP
from batchyard.sched.model.usage import StepProcess, task_usage

KILLED = Exit(0, 15)


def ended(id, state, **fields):
    return started(id, state=state, end_time=NOW - 30, **fields)


@pytest.mark.parametrize(
    ("state", "fields", "shown"),
    [
        (JobState.TIMEOUT, {"exit": Exit(143)}, "0:0"),
        (JobState.CANCELLED, {"exit": KILLED}, "0:0"),
        (JobState.REQUEUED, {"exit": KILLED}, "0:0"),
        (JobState.REQUEUED, {"exit": Exit(42)}, "42:0"),
        (JobState.REQUEUED, {"exit": Exit(0, 9), "retry_cause": next(iter(RetryCause))}, "0:9"),
        (JobState.CANCELLED, {"exit": Exit(1), "reason": "JobLaunchFailure"}, "1:0"),
        (JobState.FAILED, {"exit": KILLED}, "0:15"),
    ],
)
def test_a_job_that_was_stopped_has_no_exit_code_of_its_own(cluster, state, fields, shown):
    cluster.job_records = [ended(1, state, **fields)]
    cluster.steps = [step(1, BATCH_STEP, exit=fields["exit"])]
    assert cluster("sacct", "-nPo", "ExitCode", "-j1") == [shown, str(fields["exit"])]


@pytest.fixture
def requeued(cluster):
    second_run = replace(started(1, run=1, start_time=NOW - 10, eligible_time=NOW - 20), submit_time=NOW - 30)
    cluster.job_records = [ended(1, JobState.REQUEUED), second_run, started(2)]
    return cluster


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ([], ["2|0", "1|1"]),
        (["-D"], ["1|0", "2|0", "1|1"]),
        (["-s", "RQ", "-S", "now-1hour", "-E", "now"], ["1|0"]),
        (["-s", "RQ,R", "-S", "now-1hour", "-E", "now"], ["2|0", "1|1"]),
        (["-S", "now-1hour", "-E", "now-40"], ["1|0", "2|0"]),
        (["-j", format_sluid(1, 0)], ["1|0"]),
        (["-j", f"{format_sluid(1, 0)},{format_sluid(1, 1)}"], ["1|0", "1|1"]),
    ],
)
def test_the_latest_run_that_passes_the_filters_is_shown(requeued, options, shown):
    assert requeued("sacct", "-nPo", "JobID,Restarts", *options) == shown


def test_each_run_has_its_own_index(requeued):
    indexes = [int(line) for line in requeued("sacct", "-DnPo", "DBIndex", "-j1")]
    assert indexes[0] < indexes[1]


def test_a_state_that_is_not_accounted_is_refused(cluster):
    cluster("sacct", "-s", "R,CG", status=1)
    assert "COMPLETING is not supported" in cluster.errors


def test_a_resized_job_has_a_record_for_each_size(cluster):
    cluster.job_records = [started(1, resizes=(Resize(NOW - 20, (replace(ALLOCATION, node="n2"),)),))]
    first, second = format_sluid(1, 0), format_sluid(1, 0, resizes=1)
    assert cluster("sacct", "-XnPo", "State,NNodes,ElapsedRaw,SLUID,OriginalSLUID") == [
        f"RESIZING|2|45|{first}|{first}",
        f"RUNNING|1|20|{second}|{first}",
    ]
    cluster.steps = [step(1, 0), step(1, EXTERN_STEP), step(1, BATCH_STEP)]
    assert cluster("sacct", "-nPo", "JobID") == ["1", "1.batch", "1.extern", "1.0", "1"]
    assert cluster("sacct", "-nPo", "State", "-j", second) == ["RUNNING"]
    assert cluster("squeue", "-ho", "%s") == [first]


def test_the_reason_is_the_last_one_that_blocked_the_job(cluster):
    cluster.job_records = [
        ended(1, JobState.FAILED, reason="NonZeroExitCode", blocked_reason="Dependency"),
        job(2, reason="Priority"),
        job(3, reason="QOSMaxJobsPerUserLimit"),
    ]
    assert cluster("sacct", "-nPo", "Reason,AllocCPUS") == ["Dependency|2", "None|0", "QOSMaxJobsPerUserLimit|0"]
    assert cluster("sacct", "-nPo", "JobID", "-R", "dependency") == ["1"]


def test_a_steps_time_leaves_out_its_jobs_suspensions(cluster):
    cluster.job_records = [started(1, state=JobState.SUSPENDED, suspended_for=7, suspend_time=NOW - 10)]
    cluster.steps = [step(1, 0, job_suspended_before=2)]
    assert cluster("sacct", "-nPo", "ElapsedRaw,Suspended") == ["48|00:00:17", "45|00:00:15"]


def test_units_of_what_was_used(cluster):
    cluster.job_records = [started(1)]
    cluster.steps = [step(1, 0, usage=task_usage("n1", 0, {"rss": 12084 << 10, "read": 25545}))]
    fields = ("-nPo", "MaxRSS,MaxDiskRead", "-j1.0")
    assert cluster("sacct", *fields) == ["12084K|0.02M"]
    assert cluster("sacct", "--noconvert", *fields) == ["12374016|0.02M"]
    assert cluster("sstat", *fields) == ["12084K|25545"]


def test_json_says_which_task_used_the_most(cluster):
    cluster.job_records = [started(1)]
    cluster.steps = [step(1, 0, usage=USAGE)]
    (dumped,) = json.loads("\n".join(cluster("sacct", "--json")))["jobs"][0]["steps"]
    lowest = {item["type"]: (item["count"], item["task"]) for item in dumped["tres"]["requested"]["min"]}
    assert lowest["mem"] == (1 << 20, 1)


def test_sstat_lists_the_processes_of_each_node(cluster):
    cluster.job_records = [started(5, array_id=2, task_id=0)]
    processes = (StepProcess("n1", 10, 0), StepProcess("n1", 11, None), StepProcess("n2", 20, 1))
    cluster.steps = [replace(step(5, 0, processes=processes), placement=(ALLOCATION, replace(ALLOCATION, node="n2")))]
    assert cluster("sstat", "-nPi", "-j2_0") == ["5.0|n1|10,11", "5.0|n2|20"]
    assert cluster("sstat", "-nPi", "-j2_0.3") == []
    assert "StepId=2_0.3 not found running" in cluster.errors
