"""The GPUs of salloc's command, and its interactive step."""

import os

import pexpect
import pytest

import atf

SHOW = "sh -c 'echo \"${CUDA_VISIBLE_DEVICES-unset}/${SLURM_JOB_GPUS-unset}\"'"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_config_parameter("LaunchParameters", "use_interactive_step")
    atf.require_config_parameter("PrivateData", "nodes")
    atf.require_nodes(2, [("CPUs", 2), ("Gres", "gpu:2")])
    atf.require_slurm_running()


@pytest.fixture
def first_gpu_taken(empty_queue):
    job = atf.submit_job_sbatch("-w node2 --gpus=1 --wrap 'sleep 600'", fatal=True)
    atf.wait_for_job_state(job, "RUNNING", fatal=True)


def output(command, **options):
    return atf.run_command_output(command, fatal=True, **options)


def test_a_command_on_one_of_its_job_s_nodes_sees_the_job_s_gpus_or_none(first_gpu_taken):
    assert output(f"salloc -w node2 --gpus=1 {SHOW}", env_vars="CUDA_VISIBLE_DEVICES=0") == "1/1\n"
    assert output(f"salloc -w node2 {SHOW}") == "/unset\n"


def test_a_command_with_a_share_is_capped():
    assert output("salloc --gpus=0.5 printenv BATCHYARD_GPU_SHARE XLA_PYTHON_CLIENT_MEM_FRACTION") == "0.5\n0.5\n"


def test_a_command_does_not_run_in_the_interactive_step():
    assert output("salloc sh -c 'squeue -hs -j $SLURM_JOB_ID'") == ""


def test_the_shell_is_on_the_job_s_node_with_its_gpus_and_holds_none_of_them(first_gpu_taken):
    environ = dict(os.environ, SHELL="/bin/sh")
    with pexpect.spawn("salloc -w node2 --gpus=1", env=environ, encoding="utf-8", timeout=60) as shell:
        shell.expect(r"Granted job allocation (\d+)")
        job = shell.match[1]
        shell.sendline('echo "[$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $SLURM_JOB_GPUS $SLURM_STEP_ID]"')
        shell.expect_exact("[node2 1 1 -6]")
        shell.sendline("""srun sh -c 'echo "[step $SLURM_STEP_ID $CUDA_VISIBLE_DEVICES]"'""")
        shell.expect_exact("[step 0 1]")
        shell.sendline("exit 3")
        shell.expect(pexpect.EOF)
    assert shell.exitstatus == 3
    steps = output(f"sacct -nP -j {job} -o JobID,JobName").split()
    assert steps == [f"{job}|interactive", f"{job}.interactive|interactive", f"{job}.0|sh"]


def test_the_interactive_step_has_one_task_and_keeps_its_job_s_counts():
    script = "echo $SLURM_NTASKS $SLURM_NNODES $SLURM_STEP_NUM_TASKS; srun true && echo ran"
    assert output("SHELL=/bin/sh salloc -N2 -n4 --gpus-per-task=1", input=script) == "4 2 1\nran\n"


def test_a_job_has_only_one_interactive_step():
    error = atf.run_command_error("salloc sh -c 'srun --interactive true && srun --interactive true'")
    assert "Duplicate job step id" in error


def test_a_user_with_no_passwd_entry_and_no_shell_gets_sh():
    stranger = "cd /; env -u SHELL setpriv --reuid=54321 --regid=54321 --clear-groups"
    atf.require_other_users()
    command = f"{stranger} salloc"
    assert output(command, input="echo $0") == "/bin/sh\n"


def test_interactive_step_options_are_srun_s_arguments():
    atf.set_config_parameter("InteractiveStepOptions", '"--interactive --label echo $SLURM_JOB_NAME"')
    assert output("salloc -J chosen") == "0: chosen\n"
