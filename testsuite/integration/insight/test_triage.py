"""From a sweep's failures to their repair: `why`, `wait`, `logs --failed` and `seff`, on two nodes of two GPUs."""

import os
import re
import sys
from pathlib import Path

import pytest

import atf
from batchyard.client.insight.why import explain
from batchyard.client.rpc_client import RpcClient
from batchyard.sched.model.job import JobRef

SWEEP = f"""
[ -e fixed ] && exit
case $SLURM_ARRAY_TASK_ID in
    1|3|4) exec {sys.executable} -Sc "raise MemoryError('no room for $SLURM_ARRAY_TASK_ID.5 GiB on GPU 0')" ;;
    5) pyton ;;
    6) echo no shard; exit 2 ;;
esac
"""


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_nodes(2, [("CPUs", 2), ("Gres", "gpu:2"), ("RealMemory", 20_000)])
    atf.require_slurm_running()


def output(command):
    return atf.run_command_output(command, fatal=True)


def failures(job):
    return [(group.cause, group.tasks) for group in explain(RpcClient(), JobRef(job)).failures]


def test_a_sweep_is_diagnosed_by_one_command_and_repaired_by_another():
    atf.make_bash_script("task", SWEEP)
    sweep = atf.submit_job_sbatch("-J sweep -H -a 0-7 task", fatal=True)
    report = atf.submit_job_sbatch(f"-d afterok:{sweep} --kill-on-invalid-dep=yes --wrap true", fatal=True)
    last = atf.submit_job_sbatch(f"-d afterok:{report} --wrap true", fatal=True)
    causes = [
        ("MemoryError: no room for N GiB on GPU 0", (1, 3, 4)),
        ("pyton: command not found", (5,)),
        ('it exited with status 2, after "no shard"', (6,)),
    ]
    output(f"scontrol release '{sweep}_[0-6]'")
    atf.repeat_until(lambda: failures(sweep) == causes, fatal=True)
    assert "(sweep) has not ended: 5 FAILED" in output("batchyard why sweep")

    output(f"scontrol release {sweep}")
    waited = atf.run_command("batchyard wait", xfail=True, fatal=True)
    assert waited["stdout"].startswith(f"{last} (wrap) can never start: DependencyNeverSatisfied")
    assert "can never start" in atf.run_command_error("batchyard logs -f", xfail=True, fatal=True)
    assert failures(sweep) == causes
    assert set(re.findall(r"(?m)^\d+_(\d)", output("batchyard logs --failed sweep"))) == set("13456")

    told = output("batchyard why")
    assert f"array {sweep} (sweep): 5 of 8 tasks did not complete" in told and f"3 tasks: {causes[0][0]}" in told
    assert told.endswith(f"batchyard rerun {sweep} --failed\n") and "Dependency=" not in told
    Path("fixed").touch()
    output(told.split("paste")[1])
    output(f"batchyard wait {last}")
    assert output("batchyard why sweep") == f"Array {sweep} (sweep) has ended: 8 COMPLETED\n"
    assert "no task of job" in atf.run_command_error("batchyard logs --failed sweep", xfail=True, fatal=True)


@pytest.mark.parametrize(
    ("place", "suspect"),
    [("node2.?", "node2"), ("node2.1", "GPU 1 of node2")],
)
def test_a_node_or_gpu_that_fails_its_tasks_is_named(place, suspect):
    body = f"case $SLURMD_NODENAME.$CUDA_VISIBLE_DEVICES in {place}) exit 1;; esac"
    array = atf.submit_job_sbatch(f"-H -a 0-11 -G1 --wrap '{body}'", fatal=True)
    for first in (0, 4, 8):  # four at a time, so that each GPU gets three
        tasks = f"'{array}_[{first}-{first + 3}]'"
        atf.run_command(f"scontrol release {tasks}; batchyard wait {tasks}")
    told = output(f"batchyard why {array}")
    assert re.search(rf"suspect +{suspect}: (\d) of the \1 tasks .* and none of the", told)
    assert told.endswith("--failed --exclude=node2\n")


def test_a_log_that_is_not_the_task_s_own_gives_no_cause():
    body = "'echo KeyError: $SLURM_ARRAY_TASK_ID; exit 1'"
    shared = atf.submit_job_sbatch(f"-a 0-1 -o all --wrap {body}", fatal=True)
    overwritten = atf.submit_job_sbatch(f"-a 0-1 -o %a --wrap {body}", fatal=True)
    atf.run_command(f"batchyard wait {shared} {overwritten}")
    os.utime("1", (2**32, 2**32))
    assert failures(shared) == [("it exited with status 1", (0, 1))]
    assert failures(overwritten) == [("KeyError: 0", (0,)), ("it exited with status 1", (1,))]


def test_use_is_compared_with_the_request_while_a_job_runs_and_afterwards():
    os.mkfifo("go")
    Path("fit.py").write_text("data = b'x' * (150 << 20)\nprint('ready', flush=True)\nopen('go').read()")
    job = atf.submit_job_sbatch(f"-c2 --mem=16G -o out --wrap 'srun {sys.executable} -S fit.py'", fatal=True)
    atf.wait_for_text("out", "ready")
    assert re.search(r"memory +peak [12]\d\dM of 16G so far", output("batchyard why"))
    Path("go").write_text("")
    output("batchyard wait")
    assert re.search(r"memory +peak [12]\d\dM of 16G; ask for (256|512)M\n", output("batchyard why"))
    fields = dict(line.split(": ") for line in output(f"seff {job}").splitlines())
    assert list(fields) == [
        *("Job ID", "Cluster", "User/Group", "State", "Nodes", "Cores per node", "CPU Utilized", "CPU Efficiency"),
        *("Job Wall-clock time", "Memory Utilized", "Memory Efficiency"),
    ]
    assert fields["State"] == "COMPLETED (exit code 0)" and fields["Cores per node"] == "2"
    assert re.fullmatch(r"[01]\.\d\d% of 16.00 GB \(16.00 GB/node\)", fields["Memory Efficiency"])
    assert "Job not found" in atf.run_command_error("seff 9999", xfail=True, fatal=True)
