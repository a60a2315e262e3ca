"""How a step's devices, shares of GPUs and CPUs are laid over its tasks."""

import os

import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def setup():
    for number in range(6):
        atf.require_tty(number)
    atf.require_config_parameter("GresTypes", "gpu,nic,shard,mps")
    atf.require_config_parameter("SelectTypeParameters", "CR_CPU,MULTIPLE_SHARING_GRES_PJ")
    atf.require_config_parameter("Licenses", "solver:4")
    atf.require_config_parameter("TaskPlugin", "task/affinity")
    # The first GPUs and the second NIC are on the second socket.
    devices = {
        "gpu File=/dev/tty[0-1]": {"Cores": "1"},
        "gpu File=/dev/tty[2-3]": {"Cores": "0"},
        "nic File=/dev/tty4": {"Cores": "0"},
        "nic File=/dev/tty5": {"Cores": "1"},
    }
    atf.require_config_parameter("Name", devices, source="gres")
    shape = [("CPUs", 2), ("Sockets", 2), ("CoresPerSocket", 1), ("ThreadsPerCore", 1)]
    atf.require_nodes(1, [*shape, ("Gres", "gpu:4,nic:2,shard:16")])
    atf.require_slurm_running()


def by_task(options, *variables):
    words = " ".join(f"${{{name}-unset}}" for name in variables or ["CUDA_VISIBLE_DEVICES"])
    output = atf.run_command_output(f"srun -l {options} sh -c 'echo {words}'", fatal=True)
    return [line.partition(": ")[2] for line in sorted(output.splitlines())]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-n2 --gpu-bind=closest", ["2,3", "0,1"]),
        ("-n2 --gpu-bind=closest --cpu-bind=none", ["0,1,2,3", "0,1,2,3"]),
        ("-n2 --gpu-bind=per_task:1", ["2", "0"]),
        ("-n2 --gpu-bind=single:2", ["2", "0"]),
        ("-n2 --gpu-bind=single:2 --cpu-bind=none", ["0", "0"]),
        ("-n3 -O --tres-bind=gres/gpu:map:3*2,1", ["3", "3", "1"]),
        ("-n2 --tres-bind=gres/gpu:mask:0x5,a", ["0,2", "1,3"]),
        ("-n2 --tres-bind=gres/gpu:map:", ["0,1,2,3", "0,1,2,3"]),
    ],
)
def test_gpus_are_bound(options, expected):
    assert by_task(f"--gpus=4 {options}") == expected


CAPS = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "PYTORCH_ALLOC_CONF")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gpus=1", ["unset unset"]),
        ("--gpus=0.25", ["0.25 per_process_memory_fraction:0.25"]),
        ("-n2 --gpus=0.5", ["0.25 per_process_memory_fraction:0.25"] * 2),
        ("-n2 --gpus-per-task=0.5", ["0.5 per_process_memory_fraction:0.5"] * 2),
    ],
)
def test_a_share_caps_jax_and_pytorch(options, expected):
    assert by_task(options, *CAPS) == expected


def test_a_share_s_caps_join_the_user_s_options_and_stay_out_of_other_steps_and_jobs():
    show = f"printenv {' '.join(CAPS)}"
    body = f"{show}; srun --gpus=0.1 {show}; srun --gres=none {show}; sbatch -QW --gpus=1 -o inner --wrap '{show}'"
    own = "--export=ALL,XLA_PYTHON_CLIENT_MEM_FRACTION=0.9,PYTORCH_ALLOC_CONF=backend:native"
    assert atf.run_batch(f"--gpus=0.5 {own}", f"{body}; cat inner").split() == [
        *("0.5", "backend:native,per_process_memory_fraction:0.5"),
        *("0.1", "backend:native,per_process_memory_fraction:0.1"),
        *("0.9", "backend:native") * 2,
    ]


def test_a_map_holds_global_ids_and_never_reaches_another_job_s_gpu():
    atf.submit_job_sbatch("--gpus=1 -o out --wrap 'printenv SLURM_JOB_GPUS; sleep 600'", fatal=True)
    taken = atf.wait_for_text("out").strip()
    free = [gpu for gpu in "0123" if gpu != taken]
    assert by_task(f"-O -n3 --gpus=3 --gpu-bind=map:{','.join(free[::-1])}") == free[::-1]
    assert taken not in by_task("-O -n4 --gpus=3 --gpu-bind=map:0,1,2,3")
    atf.cancel_all_jobs()


def test_any_device_can_be_bound_and_says_so():
    options = "-n2 --gres=gpu:4,nic:2 --tres-bind=gres/gpu:verbose,map:3,0+gres/nic:verbose,closest"
    assert by_task(options, "CUDA_VISIBLE_DEVICES", "BATCHYARD_GRES_NIC") == ["3 0", "0 1"]
    remarks = atf.run_command_error(f"srun {options} true", fatal=True)
    assert "gpu-bind: usable_gres=0x8; bit_alloc=0xF; local_inx=0; global_list=3; local_list=3\n" in remarks
    assert "nic-bind: usable_gres=0x2; bit_alloc=0x3; local_inx=0; global_list=1; local_list=1\n" in remarks


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two CPUs")
def test_tasks_move_to_the_cpus_near_their_gpus():
    plain = by_task("-n2", "SLURM_CPU_BIND_LIST")
    assert len(set(plain)) == 2
    assert by_task("-n2 --gpus=4 --gpu-bind=map:0,2", "SLURM_CPU_BIND_LIST") == plain[::-1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gpus=1", ["unset unset"]),
        ("--gpus=0.25", ["0.25 unset"]),
        ("--gres=shard:3", ["0.75 3"]),
        ("-n2 --tres-per-task=gres/shard=1", ["0.25 2"] * 2),
        ("-n2 --tres-per-task=gres/shard=1 --tres-bind=gres/shard:none", ["0.5 2"] * 2),
        ("-n2 --gres=shard:4 --tres-bind=gres/shard:per_task:2", ["0.5 4"] * 2),
    ],
)
def test_a_task_learns_its_share(options, expected):
    assert by_task(options, "BATCHYARD_GPU_SHARE", "SLURM_SHARDS_ON_NODE") == expected


def test_tasks_with_shares_see_only_their_own_gpu():
    seen = by_task("-O -n3 --gpus-per-task=0.5", "CUDA_VISIBLE_DEVICES", "BATCHYARD_GPU_SHARE", "SLURM_GPUS_PER_TASK")
    assert [line[1:] for line in seen] == [" 0.5 0.5"] * 3 and seen[0] == seen[1] != seen[2]
    assert len(set(by_task("-n2 --tres-per-task=gres/shard=1 --gres-flags=one-task-per-sharing"))) == 2


def test_a_job_s_requests_are_passed_on_plainly():
    options = "-L solver:2 --gpus=0.50 --tres-per-task=cpu:1"
    assert by_task(options, "SLURM_JOB_LICENSES", "SLURM_GPUS", "SLURM_TRES_PER_TASK") == ["solver:2 0.5 cpu:1"]


def test_a_step_without_the_share_does_not_inherit_its_variables():
    show = "sh -c 'echo ${BATCHYARD_GPU_SHARE-unset} ${SLURM_SHARDS_ON_NODE-unset}'"
    assert atf.run_batch("--gres=shard:2", f"{show}; srun --gres=none {show}") == "0.5 2\nunset unset\n"


@pytest.mark.parametrize("text", ["gpu:closest", "gres/gpu:map:0x1", "gres/gpu:single:1,2", "gres/shard:closest"])
def test_a_bad_binding_is_refused(text):
    assert "--tres-bind" in atf.run_command_error(f"srun --tres-bind={text} true", fatal=True, xfail=True)


def test_mps_gives_its_percentage():
    atf.cancel_all_jobs()
    atf.require_nodes(1, [("Gres", "gpu:4,nic:2,mps:800")])
    atf.set_config_parameter("GresTypes", "gpu,nic,mps")
    assert by_task("--gres=mps:50", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "BATCHYARD_GPU_SHARE") == ["25 0.25"]


def test_a_task_s_step_gpus_are_those_that_it_is_bound_to():
    assert by_task("-n2 --gpus=4 --gpu-bind=map:3,1", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE") == ["3 4", "1 4"]
