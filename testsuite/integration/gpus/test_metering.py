"""What GPUs are measured to do, through the real NVML binding and a stand-in library."""

import json
import re
from pathlib import Path

import pytest
from stand_in import Machine

import atf
from batchyard.client.rpc_client import RpcClient
from batchyard.sched.model.calls import ListJobHistory, ListNodes
from batchyard.sched.model.replies import NodesReply

GIB = 1 << 30
HOLD = "sh -c 'echo $$ > pid$SLURM_JOB_ID.$SLURM_PROCID; until [ -e go ]; do sleep 0.2; done'"


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        machine = Machine(atf.module_tmp_path / "machine", patch)
        machine.leave_container()
        for minor in range(2):
            machine.nvidia("NVIDIA A100-SXM4-40GB", f"GPU-{minor}", minor)
        atf.require_config_parameter("GresTypes", "gpu")
        atf.require_config_parameter("JobAcctGatherFrequency", 1)
        atf.require_config_parameter("AutoDetect", "nvml", source="gres")
        atf.require_nodes(1, [("CPUs", 4), ("Gres", "gpu:2")])
        atf.require_slurm_running()
        yield machine


@pytest.fixture
def machine(cluster):
    for handle in cluster.gpus:
        cluster.tell(handle, busy=0, used=0, processes=[])
    wait_for_use((0, 0), (0, 0))
    return cluster


def use():
    return RpcClient().call(ListNodes(), NodesReply).nodes[0].facts.use


def wait_for_use(*expected):
    atf.repeat_until(
        lambda: tuple((each.busy, each.memory) for each in use()), lambda seen: seen == expected, fatal=True
    )


def start(options, tasks=1):
    job = atf.submit_job_sbatch(f'-n{tasks} {options} --wrap "srun {HOLD.replace("$", chr(92) + "$")}"', fatal=True)
    return job, [int(atf.wait_for_text(f"pid{job}.{task}")) for task in range(tasks)]


def gpu_figures(command):
    return re.findall(r"gres/(gpu\w+=\w+)", atf.run_command_output(command, fatal=True, quiet=True))


def wait_for_figures(job, *wanted):
    command = f"sstat -nP -j {job}.0 -o TRESUsageInTot"
    atf.repeat_until(lambda: gpu_figures(command), lambda seen: seen == list(wanted), poll_interval=0.5, fatal=True)


def finish(*jobs):
    Path("go").touch()
    for job in jobs:
        atf.wait_for_job_state(job, "COMPLETED", fatal=True)


def counters(job):
    return [step.id for step in RpcClient().list_jobs(ListJobHistory((job,))).steps if "gputime" in step.usage]


def test_each_task_is_charged_with_its_own_processes_and_the_job_with_each_gpu_once(machine):
    job, pids = start("--gpus=2", tasks=2)
    machine.tell(1, busy=90, used=31 * GIB, processes=[pids[0], 90, 30 * GIB])
    machine.tell(2, busy=40, used=11 * GIB, processes=[pids[1], 40, 10 * GIB])
    wait_for_use((90, 31 << 10), (40, 11 << 10))
    wait_for_figures(job, "gpumem=40G", "gpuutil=130")
    machine.tell(1, processes=[])
    atf.kill_daemon("node1")  # and the peaks stay
    atf.start_daemons()
    finish(job)
    shown = gpu_figures(f"sacct -nP -j {job}.0 -o TRESUsageInMax,TRESUsageInMinTask")
    assert shown == ["gpumem=30G", "gpuutil=90", "gpumem=1", "gpuutil=1"]
    step = json.loads(atf.run_command_output(f"sacct --json -j {job}"))["jobs"][0]["steps"][1]
    assert {"type": "gres", "name": "gpuutil", "id": 0, "count": 65} in step["tres"]["requested"]["average"]
    assert counters(job) == [-1]
    told = atf.run_command_output(f"batchyard why {job}", fatal=True)
    figures = re.findall(r"(\d) of node1: (\d+)% busy, peak (\w+) of (\w+)", told)
    assert [(gpu, peak, size) for gpu, _, peak, size in figures] == [("0", "31G", "40G"), ("1", "11G", "40G")]
    assert 90 >= int(figures[0][1]) > int(figures[1][1]) > 0
    assert "busy, memory 11.00 GB of 40.00 GB\n" in atf.run_command_output(f"seff {job}", fatal=True)
    (row,) = json.loads(atf.run_command_output(f"batchyard usage --json {job}", fatal=True))
    assert row["gpu_efficiency"] > 0 and row["gpu_measured"] == 1


def test_jobs_that_share_a_gpu_are_told_apart(machine):
    (first, [one]), (second, [other]) = start("--gpus=0.5"), start("--gpus=0.5")
    machine.tell(1, busy=70, used=9 * GIB, processes=[one, 70, 8 * GIB, other, 0, GIB])
    wait_for_figures(first, "gpumem=8G", "gpuutil=70")
    wait_for_figures(second, "gpumem=1G", "gpuutil=0")
    told = atf.run_command_output(f"batchyard why {second}", fatal=True)
    assert "0 of node1: 0% busy with a share of 50%, peak 1G of 20G" in told
    finish(first, second)


def test_without_processes_a_whole_gpu_is_measured_and_a_share_is_unknown(machine):
    for handle in machine.gpus:
        machine.tell(handle, busy=60, used=4 * GIB, processes=None)
    wait_for_use((60, 4 << 10), (60, 4 << 10))
    (share, _), (whole, _) = start("--gpus=0.5"), start("--gpus=1", tasks=2)
    wait_for_figures(whole, "gpumem=4G", "gpuutil=60")
    finish(whole, share)
    assert gpu_figures(f"sacct -nP -j {share} -o TRESUsageInTot") == counters(share) == []


def test_only_real_changes_are_reported(machine):
    idle_since = use()[1].idle_since
    machine.tell(1, busy=50)
    wait_for_use((50, 0), (0, 0))
    assert [each.idle_since for each in use()] == [0, idle_since] != [0, 0]
    machine.tell(1, busy=53, used=100 << 20, processes=None)
    job, _ = start("--gpus=1")
    wait_for_figures(job, "gpumem=100M", "gpuutil=53")
    assert (use()[0].busy, use()[0].memory) == (50, 0)
    finish(job)
    machine.tell(1, busy=None)
    wait_for_use((None, 100), (0, 0))


def test_top_marks_a_gpu_that_is_held_but_idle(machine):
    machine.tell(1, busy=80, used=20 * GIB)
    wait_for_use((80, 20 << 10), (0, 0))
    job, _ = start("--gpus=2")
    assert "idle" not in atf.run_command_output("batchyard top", fatal=True)
    shown = atf.run_command_output("COLUMNS=99 batchyard top --idle-after 0", fatal=True)
    assert "! 1 GPU held but idle" in shown
    assert re.search(rf"node1 +0 +80% \S+ +20/40G \S+ +all \S+ +{job} wrap *\n +1 +0% .* all ! idle \d+s ", shown)
    finish(job)


def test_it_can_be_turned_off(machine):
    atf.set_config_parameter("JobAcctGatherParams", "DisableGPUAcct")
    wait_for_use()
