"""Backfill, preemption and `batchyard simulate`, through the commands."""

import gzip
import json
from pathlib import Path

import pytest

import atf

pytestmark = pytest.mark.usefixtures("empty_queue")


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_config_parameter("PreemptType", "preempt/partition_prio")
    atf.require_config_parameter("PreemptMode", "REQUEUE")
    atf.require_nodes(1, [("CPUs", 4), ("Gres", "gpu:2")])
    partitions = {
        "main": {"Default": "YES", "GraceTime": 1},
        "nap": {"PreemptMode": "SUSPEND"},
        "urgent": {"PriorityTier": 2},
    }
    atf.require_config_parameter("PartitionName", {name: {"Nodes": "ALL", **each} for name, each in partitions.items()})
    atf.require_slurm_running()


def test_a_short_job_jumps_ahead_and_the_expected_start_is_shown():
    first = atf.start_job("-t60 --gpus=1")
    wide, long = atf.queue_job("-t60 --gpus=2", "Resources"), atf.queue_job("-t90 --gpus=1", "Priority")
    short = atf.start_job("-t30 --gpus=1")
    assert (
        atf.run_command_output("sacct -nXP -F SchedBackfill -o JobID,Flags") == f"{short}|SchedBackfill,StartReceived\n"
    )
    assert [atf.get_job_parameter(job, "Scheduler") for job in (first, short)] == ["Main", "Backfill"]
    shown = atf.run_command_output("squeue -h --start -o '%i %S %Y'", env_vars="SLURM_TIME_FORMAT=%s").splitlines()
    began = int(atf.run_command_output(f"squeue -h -j {first} -o %S", env_vars="SLURM_TIME_FORMAT=%s"))
    assert shown == [f"{wide} {began + 3600} node1", f"{long} {began + 7200} node1"]
    forecast = atf.run_command_error("sbatch --test-only -t5 --gpus=2 --wrap true", env_vars="SLURM_TIME_FORMAT=%s")
    assert f"to start at {began + 7200 + 5400} " in forecast


def test_a_preempted_job_gets_notice_and_runs_again():
    atf.make_bash_script("task", "trap 'echo notice' TERM; echo run $SLURM_RESTART_COUNT; sleep 600 & wait")
    victim = atf.submit_job_sbatch("--gpus=2 -o out --open-mode=append --wrap 'srun ./task; sleep 600'", fatal=True)
    atf.wait_for_text("out", "run")
    assert atf.run_command_output("srun -p urgent --gpus=1 printenv CUDA_VISIBLE_DEVICES", fatal=True) == "0\n"
    assert "notice" in atf.wait_for_text("out", "run 1")
    assert atf.run_command_output(f"sacct -nXPD -j {victim} -o State").split() == ["REQUEUED", "RUNNING"]


def test_a_job_is_suspended_for_as_long_as_another_needs_its_cpus():
    victim = atf.start_job("-p nap -c4")
    assert atf.run_command_output(f"srun -p urgent squeue -h -j {victim} -o %T", fatal=True) == "SUSPENDED\n"
    atf.wait_for_job_state(victim, "RUNNING", fatal=True)


SACCT = """\
JobID|User|Submit|Elapsed|Timelimit|ReqTRES
1|zoé|2026-01-01T00:00:00|01:00:00|02:00:00|cpu=1,gres/gpu=1,mem=0.50G,node=1
1.batch||2026-01-01T00:00:00|01:00:00||
2|bo|2026-01-01T00:00:00|01:00:00|02:00:00|cpu=1,gres/gpu=2,node=1
3|zoé|2026-01-01T00:00:00|01:00:00|01:00:00|cpu=1,gres/gpu=1,node=1
4|bo|2026-01-01T00:00:00|00:00:00|01:00:00|cpu=1,node=1
5|bo|2026-01-01T01:30:00|00:10:00|01:00:00|cpu=1,gres/gpu=3,node=1
"""


def simulate(arguments):
    return json.loads(atf.run_command_output(f"batchyard simulate --json {arguments}", fatal=True))


def test_a_replay_shows_what_a_policy_changes():
    Path("trace").write_text(SACCT.replace("01:00:00|01:00:00", "00:59:59|01:00:00"), "utf-8-sig", newline="\r\n")
    Path("fifo.conf").write_text(f"Include {atf.cluster_path}/etc/slurm.conf\nSchedulerType=sched/builtin\n")
    backfill, fifo = simulate("trace"), simulate("trace fifo.conf")
    assert (backfill["jobs"], sum(backfill["refused"].values())) == ({"COMPLETED": 3}, 1)
    assert (backfill["makespan"], fifo["makespan"]) == (7200, 10799)
    assert backfill["utilisation"]["gpu"] == pytest.approx(1, abs=0.001)
    assert fifo["utilisation_while_waiting"]["gpu"] == pytest.approx(2 / 3)
    assert (fifo["wait"]["most"], fifo["bounded_slowdown"]["median"]) == (7200, 2)
    assert {each["user"]: round(each["share"], 2) for each in backfill["users"]} == {"zoé": 0.5, "bo": 0.5}
    text = atf.run_command_output("batchyard simulate trace", fatal=True)
    assert "3 completed, 1 refused, over 2:00:00" in text and "it needs 3 gpu" in text


def test_the_standard_workload_format():
    rest = "1 7 1 -1 1 -1 -1 -1"
    lines = [
        "; a comment",
        f"1 0 0 100 4 -1 -1 4 50 -1 {rest}",
        f"2 10 0 100 2 -1 -1 -1 -1 -1 {rest}",
        f"3 20 0 -1 2 -1 -1 2 9 -1 {rest}",
    ]
    Path("trace.swf.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    report = simulate("trace.swf.gz")
    assert (report["jobs"], report["makespan"]) == ({"COMPLETED": 1, "TIMEOUT": 1}, 150)


def test_the_cluster_s_own_history_can_be_replayed():
    atf.run_command("srun --gpus=0.5 sleep 1.1", fatal=True)
    fields = "JobID,User,Account,QOS,Partition,Submit,Elapsed,Timelimit,ReqTRES"
    atf.run_command(f"sacct -aXP -s CD -S now-1hour -E now+1 -o {fields} > trace")
    report = simulate("--accounts trace")
    assert report["jobs"]["COMPLETED"] and not report["refused"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "trace has no job that ran"),
        ("1 2 3", "trace:1: a line of the Standard Workload Format has 18 numbers"),
        ("JobID|State\n1|x", "trace:1: the heading has no submit column"),
        (SACCT.replace("2|bo|2026", "2|bo|soon"), "trace:4: "),
        (SACCT + "6|bo", "trace:8: it has 2 fields"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(text, problem):
    Path("trace").write_text(text)
    assert problem in atf.run_command_error("batchyard simulate trace", fatal=True, xfail=True)
