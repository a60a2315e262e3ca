"""A node that finds its own GPUs, through the real NVML binding and a stand-in library."""

import os
from pathlib import Path

import pytest
from stand_in import LIBRARY_NOT_FOUND, Machine

import atf
from batchyard.conf.location import find_real_slurm_conf

V100 = "Tesla V100-SXM2-16GB"
SHOW = "printenv CUDA_VISIBLE_DEVICES"


@pytest.fixture(scope="module")
def machine():
    with pytest.MonkeyPatch.context() as patch:
        machine = Machine(atf.module_tmp_path / "machine", patch)
        for name, uuid, minor in ((V100, "GPU-a", 2), (V100, "GPU-b", 0), ("Tesla T4", "GPU-c", 1)):
            machine.nvidia(name, uuid, minor)
        atf.require_config_parameter("GresTypes", "gpu")
        atf.require_config_parameter("AutoDetect", "nvml", source="gres")
        atf.require_nodes(1, [("CPUs", 4), ("Gres", "gpu:3")])
        atf.require_slurm_running()
        yield machine


def srun(options):
    return atf.run_command_output(f"srun {options} {SHOW}", fatal=True).strip()


def wait_until_withdrawn(reason):
    """None waits until no device is."""

    def reached(shown):
        return reason in shown if reason else "WithdrawnGres=gpu" not in shown

    atf.repeat_until(lambda: atf.run_command_output("scontrol show node node1", quiet=True), reached, fatal=True)


def look_again(reason):
    atf.run_command("scontrol reconfigure", fatal=True)
    wait_until_withdrawn(reason)


def restart():
    atf.kill_daemon("node1")
    atf.start_daemons()


def test_a_gpu_answers_to_a_word_of_its_model_and_to_its_memory(machine):
    assert [srun(each) for each in ("--gpus=t4:1", "--gpus=v100:2", "--gpus=3 --gpu-mem=16G")] == ["2", "0,1", "0,1,2"]
    assert "Gres=gpu:tesla_v100-sxm2-16gb:2,gpu:tesla_t4:1\n" in atf.run_command_output("slurmd -C")
    assert f"Index=0 File={machine.root}/dev/nvidia2" in atf.run_command_output("slurmd -G -N node1")


def test_a_gpu_with_uncorrectable_errors_is_withdrawn_alone_until_an_administrator_clears_it(machine):
    atf.set_config_parameter("SlurmdTimeout", 6)  # for a quicker heartbeat
    machine.tell(1, errors=3)
    wait_until_withdrawn("3 uncorrectable memory errors")
    assert srun("--gpus=2") == "1,2"
    waiting = atf.submit_job_sbatch(f"--gpus=3 -o out --wrap '{SHOW}'", fatal=True)
    assert atf.get_job_parameter(waiting, "JobState") == "PENDING"
    machine.tell(1, errors=0)  # as without persistence mode, once nothing has the GPU open
    restart()
    look_again("after a reset, delete")
    (atf.cluster.current.directory / "spool/node1/memory-errors.json").unlink()
    assert atf.wait_for_text("out") == "0,1,2\n"
    atf.set_config_parameter("SlurmdTimeout", None)


def test_a_gpu_that_vanishes_moves_no_other_even_over_a_restart(machine):
    body = f"{SHOW}; until [ -e go ]; do sleep 0.05; done; srun {SHOW}; sleep 600"
    atf.submit_job_sbatch(f"--gpus=t4:1 -o out --wrap '{body}'", fatal=True)
    atf.wait_for_text("out")
    machine.plug([2, 3])
    look_again("it has vanished")
    assert srun("--gpus=1") == "GPU-b"
    restart()
    Path("go").touch()
    assert atf.wait_for_text("out", count=2) == "2\nGPU-c\n"
    assert srun("--gpus=1") == "GPU-b"
    machine.plug([1, 2, 3])
    look_again(None)
    assert srun("--gpus=2") == "0,1"
    atf.cancel_all_jobs()


def test_jobs_run_while_the_driver_hangs(machine):
    machine.tell(0, hang="")
    try:
        atf.run_command("scontrol reconfigure", fatal=True)
        atf.wait_for_file(machine.root / "nvml/0/hung", fatal=True)
        assert atf.run_command_output("srun echo ran", fatal=True) == "ran\n"
    finally:
        machine.tell(0, hang=None)


def test_a_daemon_hands_out_only_what_its_own_variable_names(machine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "GPU-c,GPU-b")
        restart()
    wait_until_withdrawn("left out of CUDA_VISIBLE_DEVICES")
    assert srun("--gpus=2") == "GPU-b,GPU-c"
    restart()
    wait_until_withdrawn(None)


def test_new_slices_are_taken_up_on_an_idle_node(machine):
    machine.slice_up(1, 2, "NVIDIA A100", {"MIG-x": "3g.20gb"})
    atf.run_command("scontrol reconfigure", fatal=True)
    atf.repeat_until(lambda: atf.run_command_output(f"srun -I --gpus=3g.20gb:1 {SHOW}") == "MIG-x\n", fatal=True)


def test_a_personal_cluster_in_a_container_takes_its_limits_and_its_gpus(machine, monkeypatch):
    if os.path.exists("/etc/batchyard/slurm.conf") or find_real_slurm_conf():
        pytest.skip("this machine has a system-wide cluster")
    container = Machine(Path.cwd() / "container", monkeypatch)
    container.cgroups("v2", "app", {"app/cpu.max": "42000 100000", "app/memory.max": 512 << 20})
    container.neuron(0)
    for minor in range(3):
        container.nvidia(V100, f"GPU-{minor}", minor)
    container.tell(0, init=LIBRARY_NOT_FOUND)  # so the driver's files must do
    monkeypatch.delenv("SLURM_CONF")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path.cwd()))
    show = f"{SHOW} NEURON_RT_VISIBLE_CORES"
    try:
        result = atf.run_command(f"CUDA_VISIBLE_DEVICES=2 srun --gres=gpu:v100:1,neuron:2 {show}", fatal=True)
        assert result["stdout"] == "2\n0,1\n"
        assert "(1 CPUs, 0 GiB, 1 GPUs, 2 neuron)" in result["stderr"]
        assert atf.run_command_output("sinfo -h -o '%c %m'") == "1 512\n"
        assert "warning" not in atf.run_command_output("batchyard check", fatal=True)
    finally:
        atf.run_command("batchyard down", fatal=True)


def test_a_cpuset_limits_the_cpus_that_are_found():
    assert " CPUs=1 " in atf.run_command_output(f"taskset -c {min(os.sched_getaffinity(0))} slurmd -C")
