"""CPUs near their GPUs, and GPUs that are linked to each other."""

import pytest

import atf

pytestmark = pytest.mark.usefixtures("empty_queue")
LINKS = ("-1,0,2,0", "0,-1,0,2", "2,0,-1,0", "0,2,0,-1")


@pytest.fixture(scope="module", autouse=True)
def setup():
    for number in range(4):
        atf.require_tty(number)
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_config_parameter("DefCpuPerGPU", 1)
    shape = {"NodeHostname": "localhost", "Sockets": 2, "CoresPerSocket": 4, "RealMemory": 8000, "Gres": "gpu:4"}
    atf.require_config_parameter("NodeName", {"near,linked": shape})
    rich = {"Nodes": "near", "DefCpuPerGPU": 3, "DefMemPerGPU": 700}
    atf.require_config_parameter("PartitionName", {"main": {"Nodes": "ALL", "Default": "YES"}, "rich": rich})
    lines = {"near Cores=4-7": "/dev/tty[0-1]", "near Cores=0-3": "/dev/tty[2-3]"}
    lines |= {f"linked Links={links}": f"/dev/tty{index}" for index, links in enumerate(LINKS)}
    atf.require_config_parameter(
        "NodeName", {key: {"Name": "gpu", "File": file} for key, file in lines.items()}, "gres"
    )
    atf.require_slurm_running()


def held(options):
    job = atf.get_job(atf.start_job(options))
    return job["CPU_IDs"], job["Devices"].partition(":")[2]


@pytest.mark.parametrize(
    ("options", "cpus", "gpus"),
    [
        ("--gpus=1 -c2", "4-5", "gpu0"),
        ("--gpus=0.5", "4", "gpu0=0.5"),
        ("--gpus=1 -c6", "0-1,4-7", "gpu0"),
        ("--gpus=1 -c2 --gres-flags=disable-binding", "0-1", "gpu0"),
        ("--gpus=3 -c1 --gres-flags=enforce-binding", "0,4", "gpu0,gpu1,gpu2"),
        ("--gpus=2 -c6 --gres-flags=enforce-binding", "0-2,4-6", "gpu0,gpu2"),
        ("--gpus-per-socket=1 --sockets-per-node=2", "0,4", "gpu0,gpu2"),
    ],
)
def test_cpus_are_near_their_gpus(options, cpus, gpus):
    assert held(f"-w near {options}") == (cpus, gpus)


def test_a_gpu_whose_cpus_are_busy_is_passed_over_and_under_enforcement_waited_for():
    assert held("-w near --gpus=1 -c4") == ("4-7", "gpu0")
    assert held("-w near --gpus=2 -c1") == ("0", "gpu2,gpu3")
    strict = atf.queue_job("-w near --gpus=1 --gres-flags=enforce-binding", "Resources")
    atf.run_command(f"scancel {strict}", fatal=True)
    assert held("-w near --gpus=1") == ("1", "gpu1")


def test_more_cpus_than_are_near_are_refused_under_enforcement():
    errors = atf.run_command_error(
        "srun -w near --gpus=1 -c5 --gres-flags=enforce-binding true", fatal=True, xfail=True
    )
    assert "needs 5 CPUs near its GPUs on near, but partition main has 4" in errors


def test_the_best_linked_gpus_go_together():
    assert [held("-w linked --gpus=2")[1] for _ in range(2)] == ["gpu0,gpu2", "gpu1,gpu3"]


def test_a_partition_s_defaults_for_each_gpu():
    assert atf.get_job_parameter(atf.start_job("-p rich --gpus=2"), "AllocTRES").startswith("cpu=6,mem=1400M,")
