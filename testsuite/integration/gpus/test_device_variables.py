"""A node with every kind of accelerator. A task gets the variables of what it was given, and sees no others."""

import re

import pytest
from stand_in import Machine

import atf

OURS = re.compile("CUDA_|ROCR_|HIP_|ZE_|GPU_DEVICE|NEURON_|TPU_")
STALE = "CUDA_VISIBLE_DEVICES=9 HIP_VISIBLE_DEVICES=9 NEURON_RT_VISIBLE_CORES=9 TPU_HOST_BOUNDS=2,2,1"
CUDA = "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES"
NONE = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "ROCR_VISIBLE_DEVICES": "",
    "ZE_AFFINITY_MASK": "9999",
    "NEURON_RT_VISIBLE_CORES": "9999",
    "TPU_VISIBLE_CHIPS": "9999",
}


@pytest.fixture(scope="module", autouse=True)
def setup():
    with pytest.MonkeyPatch.context() as patch:
        machine = Machine(atf.module_tmp_path / "machine", patch)
        machine.intel("0000:29:00.0", 140)
        for number in range(2):
            machine.nvidia("Tesla T4", f"GPU-{number}", number)
            machine.amd("AMD Instinct MI210")
            machine.neuron(number)
        for number in range(4):
            machine.tpu(number)
        atf.require_config_parameter("GresTypes", "gpu,neuron,tpu")
        atf.require_config_parameter("AutoDetect", "full", source="gres")
        atf.require_nodes(1, [("CPUs", 4), ("Gres", "gpu:t4:2,gpu:mi210:2,gpu:intel:1,neuron:4,tpu:4")])
        atf.require_slurm_running()
        yield


def variables(output):
    return dict(line.split("=", 1) for line in output.splitlines() if OURS.match(line))


def only(assignments):
    return NONE | dict(word.split("=") for word in assignments.split())


@pytest.mark.parametrize(
    ("gres", "expected"),
    [
        ("none", ""),
        ("gpu:t4:2", f"{CUDA}=0,1"),
        ("gpu:mi210:1", "HIP_VISIBLE_DEVICES=0 ROCR_VISIBLE_DEVICES=0"),
        ("gpu:t4:1,gpu:mi210:2", f"{CUDA}=0 HIP_VISIBLE_DEVICES=0,1 ROCR_VISIBLE_DEVICES=0,1"),
        ("gpu:intel:1", "ZE_AFFINITY_MASK=0 ZE_ENABLE_PCI_ID_DEVICE_ORDER=1 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE"),
        ("neuron:2", "NEURON_RT_VISIBLE_CORES=0,1"),
        ("neuron:1,gpu:t4:1", f"{CUDA}=0 NEURON_RT_VISIBLE_CORES=0"),
        ("tpu:2", "TPU_CHIPS_PER_HOST_BOUNDS=1,2,1 TPU_HOST_BOUNDS=1,1,1 TPU_VISIBLE_CHIPS=0,1"),
        ("tpu:4", "TPU_VISIBLE_CHIPS=0,1,2,3"),
    ],
)
def test_a_job_sees_only_what_it_was_given(gres, expected):
    assert variables(atf.run_command_output(f"srun --gres={gres} env", env_vars=STALE, fatal=True)) == only(expected)


def test_a_number_of_tpu_chips_that_cannot_work_is_pointed_out():
    assert "has 3 TPU chips" in atf.run_command_error("srun --gres=tpu:4 --tres-bind=gres/tpu:mask:7 true", fatal=True)


def test_steps_and_tasks_divide_a_job_s_cores():
    show = "sh -c 'echo ${NEURON_RT_VISIBLE_CORES-unset}'"
    body = f"{show}; srun -n1 --gres=none {show}; srun -n2 --tres-per-task=gres/neuron=2 {show} | sort"
    assert atf.run_batch("-n2 --gres=neuron:4", body).split() == ["0,1,2,3", "9999", "0,1", "2,3"]


def test_jobs_that_run_together_have_different_ones():
    for job in "ab":
        show = "printenv CUDA_VISIBLE_DEVICES NEURON_RT_VISIBLE_CORES"
        atf.submit_job_sbatch(f"--gres=gpu:t4:1,neuron:2 -o {job} --wrap '{show}; sleep 600'", fatal=True)
    assert [atf.wait_for_text(job, count=2) for job in "ab"] == ["0\n0,1\n", "1\n2,3\n"]
    atf.cancel_all_jobs()


def test_flags_choose_the_variables():
    lines = {"gpu Type=t4 Count=2": {"Flags": "env_uuid"}, "gpu Type=mi210 Count=2": {"Flags": "no_gpu_env"}}
    atf.set_config_parameter("Name", lines, source="gres")
    asked = "srun --gres=gpu:t4:1,gpu:mi210:1 env"
    seen = variables(atf.run_command_output(asked, fatal=True))
    assert seen["CUDA_VISIBLE_DEVICES"] == "GPU-0"
    assert "ROCR_VISIBLE_DEVICES" not in seen


def test_under_confinement_a_runtime_counts_only_what_it_can_open():
    atf.run_command(f"batchyard down --dir {atf.cluster_path}", fatal=True)
    atf.require_config_parameter("Name", {}, source="gres")
    atf.require_config_parameter("ConstrainDevices", "yes", source="cgroup")
    if atf.run_command_exit("unshare -rm true"):
        pytest.skip("devices cannot be masked here")
    atf.require_slurm_running()
    holder = atf.submit_job_sbatch("--gres=gpu:t4:1,neuron:3 --wrap 'sleep 600'", fatal=True)
    atf.wait_for_job_state(holder, "RUNNING", fatal=True)
    output = atf.run_command_output("srun --gres=gpu:t4:1,neuron:1 env", fatal=True)
    assert variables(output) == only(f"{CUDA}=0 NEURON_RT_VISIBLE_CORES=1")  # the second core of the second device
    assert "SLURM_STEP_GPUS=1\n" in output
    atf.cancel_all_jobs()


def test_a_virtual_node_takes_the_names_in_its_daemon_s_variable():
    try:
        atf.run_command("CUDA_VISIBLE_DEVICES=uuid1,uuid2 batchyard up --dir c --gpus 1", fatal=True)
        assert atf.run_command_output(". c/env; srun --gpus=1 printenv CUDA_VISIBLE_DEVICES") == "uuid1\n"
    finally:
        atf.run_command("batchyard down --dir c")
