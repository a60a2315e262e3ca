"""What a shared cluster does about processes outside it, and about jobs that overrun their share of a GPU."""

import os
import subprocess

import pytest
from stand_in import Machine

import atf

GIB = 1 << 30
HOLD = "--wrap 'echo $$; exec sleep 600'"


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
def machine(cluster, empty_queue):
    yield cluster
    for handle in cluster.gpus:
        cluster.tell(handle, processes=[], busy=0)
    wait_for_node(lambda shown: "GresUsedOutside" not in shown)


def wait_for_node(condition):
    atf.repeat_until(lambda: atf.run_command_output("scontrol show node", quiet=True), condition, fatal=True)


def test_a_gpu_that_is_in_use_outside_is_taken_last(machine):
    machine.tell(1, processes=[os.getpid(), 90, GIB])
    wait_for_node(lambda shown: f"GresUsedOutside=gpu0(process {os.getpid()} " in shown)
    assert atf.run_command_output("srun --gpus=1 printenv SLURM_STEP_GPUS", fatal=True) == "1\n"
    assert atf.run_command_output("srun --gpus=0.5 printenv SLURM_STEP_GPUS", fatal=True) == "1\n"
    assert atf.run_command_output("srun --gpus=2 printenv SLURM_STEP_GPUS", fatal=True) == "0,1\n"


def test_a_job_s_process_on_a_gpu_that_it_does_not_hold_is_outside_use(machine):
    job = atf.submit_job_sbatch("-o out --wrap 'echo $$; exec env -i sleep 600'", fatal=True)
    machine.tell(1, processes=[int(atf.wait_for_text("out")), 90, GIB])
    wait_for_node(lambda shown: f"of job {job}, which does not hold it" in shown)


def test_salloc_s_command_must_keep_to_its_share_too(machine):
    atf.submit_job_sbatch(f"--gpus=0.25 -o modest {HOLD}", fatal=True)
    with subprocess.Popen(["salloc", "-K", "--gpus=0.25", "sh", "-c", "echo $SLURM_JOB_ID $$ > ids; exec sleep 600"]):
        job, pid = map(int, atf.wait_for_text("ids").split())
        machine.tell(1, processes=[pid, 50, 30 * GIB])
        atf.wait_for_job_state(job, "OUT_OF_MEMORY", fatal=True)


def test_a_job_over_its_share_is_ended_once_the_gpu_has_another_tenant(machine):
    greedy = atf.submit_job_sbatch(f"--gpus=0.25 -o greedy {HOLD}", fatal=True)
    processes = [int(atf.wait_for_text("greedy")), 50, 12 * GIB]
    machine.tell(1, processes=processes, busy=50)
    atf.repeat_until(lambda: "gpumem=12G" in atf.run_command_output(f"sstat -aP -j {greedy}", quiet=True), fatal=True)
    assert atf.get_job_parameter(greedy, "JobState") == "RUNNING"

    modest = atf.submit_job_sbatch(f"--gpus=0.25 -o modest {HOLD}", fatal=True)
    machine.tell(1, processes=[*processes, int(atf.wait_for_text("modest")), 10, 10 * GIB + GIB // 2])
    atf.wait_for_job_state(greedy, "OUT_OF_MEMORY", fatal=True)
    reason = "held 12G of GPU 0 on node1, which it shares with another job, but its share is 10G"
    assert reason in atf.wait_for_text("greedy", "share")
    assert reason in " ".join(atf.run_command_output(f"batchyard why {greedy}").split()).partition("history")[0]
    assert atf.get_job_parameter(modest, "JobState") == "RUNNING"
