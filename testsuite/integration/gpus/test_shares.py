"""Parts of GPUs: fractions, shards and MPS; and GPUs chosen by their memory."""

import json
from collections import Counter

import pytest

import atf

pytestmark = pytest.mark.usefixtures("empty_queue")


@pytest.fixture(scope="module", autouse=True)
def setup():
    for number in range(3):
        atf.require_tty(number)
    atf.require_config_parameter("GresTypes", "gpu,shard,mps")
    nodes = {
        "plain": {"Gres": "gpu:3"},
        "sharded": {"Gres": "gpu:2,shard:6"},
        "threaded": {"Gres": "gpu:2,mps:200"},
        "sized": {"Gres": "gpu:2"},
        "vast": {"Gres": "gpu:1"},
    }
    atf.require_config_parameter(
        "NodeName",
        {name: {"NodeHostname": "localhost", "CPUs": 8, "RealMemory": 8000, **each} for name, each in nodes.items()},
    )
    files = {
        "plain,sharded,threaded": {"File": "/dev/tty[0-2]"},
        "sized Memory=80G": {"File": "/dev/tty0"},
        "sized Memory=16G": {"File": "/dev/tty1"},
        "vast Memory=24G": {"File": "/dev/tty0"},
    }
    atf.require_config_parameter("NodeName", {name: {"Name": "gpu", **each} for name, each in files.items()}, "gres")
    atf.require_slurm_running()


def devices(job):
    return atf.get_job_parameter(job, "Devices")


def test_six_halves_land_two_on_each_of_three_gpus():
    jobs = [atf.start_job("-w plain --gpus=0.5") for _ in range(6)]
    assert Counter(map(devices, jobs)) == {f"plain:gpu{index}=0.5": 2 for index in range(3)}
    seventh = atf.queue_job("-w plain --gpus=0.5", "Resources")
    atf.run_command(f"scancel {jobs[3]}", fatal=True)
    atf.wait_for_job_state(seventh, "RUNNING", fatal=True)
    assert devices(seventh) == devices(jobs[3])


def test_the_arithmetic_is_exact_and_a_share_never_spans_two_gpus():
    assert {devices(atf.start_job(f"-w sized --gpus={share}")).partition("=")[0] for share in (0.1, 0.2, 0.7)} == {
        "sized:gpu0"
    }
    atf.cancel_all_jobs()
    for _ in range(2):
        atf.start_job("-w sized --gres=gpu:0.7")
    atf.queue_job("-w sized --gpus-per-node=0.6", "Resources")


def test_shares_and_whole_gpus_never_meet():
    share, whole = atf.start_job("-w sized --gpus=0.25"), atf.start_job("-w sized --gpus=1")
    assert (devices(share), devices(whole)) == ("sized:gpu0=0.25", "sized:gpu1")
    assert devices(atf.start_job("-w sized --gpus=0.75")) == "sized:gpu0=0.75"
    atf.queue_job("-w sized --gpus=0.1", "Resources")


def test_a_share_joins_a_shared_gpu_on_any_node():
    atf.start_job("-w vast --gpus=0.5")
    assert devices(atf.start_job("--gpus=0.5")) == "vast:gpu0=0.5"


def test_steps_divide_a_whole_gpu_and_wait_for_their_part():
    job = atf.start_job("-w vast --gpus=1 -n3")
    for step in range(2):
        atf.run_command(f"srun --jobid={job} --exact -n1 --gpus=0.5 sleep 600 &> /dev/null &")
        atf.wait_for_step(job, step, fatal=True)
    assert atf.run_command_output(f"squeue -h -s -j {job}.1 -O Devices").strip() == "vast:gpu0=0.5"
    assert "busy" in atf.run_command_error(f"srun --jobid={job} --exact -n1 --gpus=0.1 --immediate true")


def test_shares_are_shown_and_outlive_a_restart():
    job = atf.start_job("-w plain -n3 --gpus-per-task=0.5")
    atf.kill_daemon()
    atf.start_daemons()
    assert atf.get_job_parameter(job, "GRES") == "gpu:1.5(IDX:0-1)"
    assert (
        atf.run_command_output("sinfo -h -n plain -O 'GresUsed:|,Devices:'").strip() == "gpu:1.5(IDX:0-1)|gpu0,gpu1=0.5"
    )
    shown = atf.run_command_output(f"sacct -nXP -j {job} -o Devices,AllocTRES").strip()
    assert shown.startswith("plain:gpu0,gpu1=0.5|") and "gres/gpu=1.5" in shown
    (record,) = json.loads(atf.run_command_output(f"sacct --json -j {job}"))["jobs"]
    assert [each["count"] for each in record["tres"]["allocated"] if each["name"] == "gpu"] == [1.5]


def test_a_share_gets_its_part_of_what_goes_with_a_gpu():
    job = atf.start_job("-w plain --gpus=0.5 --cpus-per-gpu=4 --mem-per-gpu=1000")
    assert atf.get_job_parameter(job, "AllocTRES").startswith("cpu=2,mem=500M,")


def test_shards_fill_one_gpu_at_a_time_and_keep_whole_jobs_off_it():
    jobs = [atf.start_job(f"--gres=shard:{count}") for count in (2, 2, 1)]
    assert [atf.get_job_parameter(job, "GRES") for job in jobs] == [
        "shard:2(2/3,0/3)",
        "shard:2(0/3,2/3)",
        "shard:1(1/3,0/3)",
    ]
    assert atf.get_node_parameter("sharded", "GresUsed") == "gpu:0(IDX:N/A),shard:5(3/3,2/3)"
    atf.queue_job("-w sharded --gpus=1", "Resources")


def test_shards_span_gpus_only_where_the_conf_allows_it():
    assert "4 shard of one GPU" in atf.run_command_error("srun --gres=shard:4 true", fatal=True, xfail=True)
    atf.set_config_parameter("SelectTypeParameters", "CR_CPU,MULTIPLE_SHARING_GRES_PJ")
    apart = atf.start_job("-n2 --tres-per-task=gres/shard=1 --gres-flags=one-task-per-sharing")
    assert [devices(job) for job in (apart, atf.start_job("--gres=shard:4"))] == [
        "sharded:gpu0=1/3,gpu1=1/3",
        "sharded:gpu0=2/3,gpu1=2/3",
    ]
    atf.set_config_parameter("SelectTypeParameters", "CR_CPU")


def test_mps_uses_one_gpu_of_a_node_at_a_time():
    atf.start_job("--gres=mps:60")
    assert devices(atf.start_job("-w threaded --gpus=1")) == "threaded:gpu1"
    atf.cancel_all_jobs()
    atf.start_job("--gres=mps:60")
    atf.queue_job("--gres=mps:60", "Resources")


def test_the_smallest_gpu_with_enough_memory_is_taken_first():
    assert [devices(atf.start_job("--gpu-mem=20G")) for _ in range(2)] == ["vast:gpu0", "sized:gpu0"]
    assert devices(atf.start_job("--gpu-mem=10G --gpus=0.5")) == "sized:gpu1=0.5"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--gpus=1.5", "1.5 gpu: ask for whole ones"),
        ("--gres=gpu:2.5", "2.5 gpu: ask for whole ones"),
        ("--gpus=0.5 -N2", "--gpus < -N"),
        ("--gres=shard:0.5", "whole numbers"),
        ("--gres=shard:1,gpu:1", "use one of them"),
        ("--gpus-per-node=1 --gpus-per-task=0.3 -n2", "not multiple of --gpus-per-task"),
        ("--gpu-mem=100G", "1 gpu with 100G of memory"),
        ("--gpu-m=1G", "unrecognized option"),
    ],
)
def test_refusals(options, cause):
    assert cause in atf.run_command_error(f"sbatch {options} --wrap true", fatal=True, xfail=True)
