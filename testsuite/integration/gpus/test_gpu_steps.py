"""A job shares its GPUs among its steps."""

import re

import pytest

import atf

SHOW = "sh -c 'echo $SLURM_PROCID $SLURMD_NODENAME ${CUDA_VISIBLE_DEVICES-unset}'"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_config_parameter("SelectTypeParameters", "CR_CPU_Memory")
    atf.require_config_parameter("DefMemPerCPU", 10)
    atf.require_nodes(2, [("CPUs", 8), ("Gres", "gpu:big:2,gpu:small:2")])
    atf.require_slurm_running()


def lines(output):
    return sorted(line for line in output.splitlines() if not line.startswith("srun:"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", ["0 node1"]),
        ("--gpus=7 -n2", ["0 node1 0,1,2,3", "1 node2 0,1,2"]),
        ("-n2 --gpus-per-task=2", ["0 node1 0,1", "1 node1 2,3"]),
        ("-n2 --gpus-per-task=1 --gpu-bind=none", ["0 node1 0,1", "1 node1 0,1"]),
        ("-n2 --gpus=2 --gpu-bind=map_gpu:1,0", ["0 node1 1", "1 node1 0"]),
        ("--gres=gpu:small:1", ["0 node1 2"]),
        ("--gpus=big:3", ["0 node1 0,1", "1 node2 0"]),
        ("--gpus=2 --ntasks-per-gpu=2", ["0 node1 0", "1 node1 0", "2 node1 1", "3 node1 1"]),
        ("--gpus=4 --gpus-per-node=2", ["0 node1 0,1", "1 node2 0,1"]),
        ("--gpus=3 --cpus-per-gpu=4", ["0 node1 0,1", "1 node2 0"]),
        ("--gpus=3 --mem-per-gpu=500", ["0 node1 0,1", "1 node2 0"]),
    ],
)
def test_each_task_sees_its_gpus(options, expected):
    assert lines(atf.run_command_output(f"srun {options} {SHOW}", env_vars="CUDA_VISIBLE_DEVICES=9")) == expected


@pytest.mark.parametrize(
    ("job", "step", "expected"),
    [
        ("-N2 --gpus-per-node=2", "", ["0 node1 0,1", "1 node2 0,1"]),
        ("-N2 --gpus-per-node=2", "-N1 --gpus-per-node=0", ["0 node1"]),
        ("-N2 --gpus-per-node=2", "-n1 --gpus=1", ["0 node1 0"]),
        ("--gres=gpu:3", "", ["0 node1 0,1,2"]),
        ("--gres=gpu:3", "--gres=none", ["0 node1"]),
        ("-n2 --gpus-per-task=1", "", ["0 node1 0", "1 node1 1"]),
        ("--gpus=6", "-n1", ["0 node1 0,1,2,3"]),
        ("--exclusive", "", ["0 node1"]),
        ("--exclusive", "--gpus=4", ["0 node1 0,1,2,3"]),
    ],
)
def test_steps_inherit_from_their_job(job, step, expected):
    assert lines(atf.run_batch(job, f"srun {step} {SHOW}")) == expected


def run_contending_steps(gpus):
    """Three steps of one GPU each. None ends until all three have asked."""
    atf.make_bash_script("task", 'echo "GPU $CUDA_VISIBLE_DEVICES"; until [ -e go ]; do sleep 0.05; done')
    atf.make_bash_script("job", "for i in 1 2 3; do srun -vv --exact -n1 --gpus=1 ./task & done; wait")
    job = atf.submit_job_sbatch(f"-n3 --gpus={gpus} -o out job", fatal=True)
    atf.wait_for_text("out", "GPU ", gpus)
    output = atf.wait_for_text("out", "step creation temporarily disabled", 3 - gpus)
    assert sorted(re.findall(r"GPU (\d)", output)) == [str(index) for index in range(gpus)]
    atf.run_command("touch go")
    atf.wait_for_job_state(job, "COMPLETED", fatal=True)
    return job, atf.wait_for_text("out", "GPU ", 3)


@pytest.mark.parametrize("delayed", [0, 1, 2])
def test_check_steps_delayed_tells_the_counts_apart(delayed):
    job, output = run_contending_steps(gpus=3 - delayed)
    assert [atf.check_steps_delayed(job, output, count) for count in range(4)] == [n == delayed for n in range(4)]
    assert not atf.check_steps_delayed(job + 1, output, 1)


def test_a_step_that_can_never_fit_is_refused_with_the_numbers():
    output = atf.run_batch(
        "-n2 --gpus=1 --mem=100", "srun -n3 true; srun --gpus=2 true; srun --mem=200 true; srun -N2 true"
    )
    for message, numbers in (
        ("More processors requested than permitted", "needs 3 tasks, but job \\d+ has room for 2"),
        (
            "Invalid generic resource \\(gres\\) specification",
            "needs 2 gpu on one node, but no node of job \\d+ has more than 1",
        ),
        ("Memory required by task is not available", "needs 200 MiB of memory .* more than 100"),
    ):
        assert re.search(f"Unable to create step for job \\d+: {message}\nsrun: error: it {numbers}", output)
    assert "Only allocated 1 nodes asked for 2" in output


@pytest.mark.parametrize(
    ("options", "message", "numbers"),
    [
        ("--gpus=9", "Requested node configuration is not available", "needs 9 gpu, but partition main has room for 8"),
        ("--gres=gpu:big:3", "Requested node configuration is not available", "3 gpu:big on one node"),
        ("-c9", "CPU count per node can not be satisfied", "no node of partition main has more than 8"),
        ("--mem=2G", "Memory specification can not be satisfied", "needs 2048 MiB"),
        ("-n17", "More processors requested than permitted", "room for 16 on 2 nodes"),
        ("-N3", "Node count specification invalid", "needs 3 nodes"),
        ("-p nope", "Invalid partition name specified", "there is main"),
        ("-w node9", "Invalid node name specified", "no node node9"),
    ],
)
def test_a_job_that_can_never_fit_is_refused_with_the_numbers(options, message, numbers):
    error = atf.run_command_error(f"sbatch {options} --wrap true", fatal=True, xfail=True)
    assert message in error and numbers in error.splitlines()[-1]


def test_memory_makes_steps_wait_unless_they_overlap_or_take_none():
    body = """
        srun --exact -n1 sh -c 'touch up; exec sleep 600' &
        until [ -e up ]; do sleep 0.05; done
        srun --exact -n1 --immediate echo plain
        srun --exact -n1 --immediate --mem=0 echo zero
        srun --immediate --overlap -n1 echo overlap
    """
    output = atf.run_batch("-n2 --mem=100", body)
    assert "Requested nodes are busy" in output
    assert [word for word in ("plain", "zero", "overlap") if f"{word}\n" in output] == ["zero", "overlap"]


def test_a_step_that_waits_for_its_own_parent_is_told_so():
    job = atf.submit_job_sbatch("--gpus=1 -o out --wrap 'srun srun true'", fatal=True)
    assert f"its own parent, step {job}.0, holds 1 CPUs, 10 MiB, gpu 0 on node1" in atf.wait_for_text(
        "out", "--overlap"
    )
    atf.cancel_all_jobs()


def test_a_job_from_a_job_starts_afresh():
    inner = "sbatch --wait -Q --mem=20 -o inner --wrap 'srun env'"
    atf.run_batch("-n2 -c2 --gpus-per-task=1 --mem-per-cpu=5", f"srun -n1 --cpu-bind=none {inner}")
    variables = atf.wait_for_text("inner", "SLURM_NTASKS=1\n")
    assert not re.search("CUDA_VISIBLE_DEVICES=.|_GPUS|PER_TASK|MEM_PER_CPU|CPU_BIND", variables)
