"""Running jobs keep what they hold when the conf, the spool or the state directory changes under them."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import atf
from batchyard.client.rpc_client import RpcClient
from batchyard.client.transport.local_rpc import Unreachable
from batchyard.sched.model import calls
from batchyard.sched.model.job import JobSpec
from batchyard.sched.model.replies import JobSubmitted

HOLD = "--wrap 'echo $$ >> pids$SLURM_JOB_ID; exec sleep 600'"


class VirtualCluster:
    def __init__(self, directory):
        self.directory = directory

    def edit(self, file, old, new):
        path = self.directory / "etc" / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def kill(self, daemon):
        process = psutil.Process(int((self.directory / f"run/{daemon}.pid").read_text()))
        process.send_signal(signal.SIGKILL)
        atf.repeat_until(lambda: not is_alive(process.pid), fatal=True)

    def start(self):
        atf.run_batchyard("up", "--dir", self.directory)

    def log(self, daemon):
        return (self.directory / f"log/{daemon}.log").read_text()


def is_alive(pid):
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def lab(monkeypatch):
    directory = Path.cwd() / "lab"
    atf.run_batchyard("up", "--dir", directory, "--nodes=2", "--cpus=4", "--gpus=4")
    monkeypatch.setenv("SLURM_CONF", str(directory / "etc/slurm.conf"))
    yield VirtualCluster(directory)
    atf.run_batchyard("down", "--dir", directory)
    assert not any("Traceback" in log.read_text() for log in directory.glob("log/*"))


def start(options):
    job = atf.submit_job_sbatch(f"{options} {HOLD}", fatal=True)
    return job, int(atf.wait_for_text(f"pids{job}"))


def second_run(job):
    return int(atf.wait_for_text(f"pids{job}", count=2).split()[1])


def test_a_conf_that_takes_from_a_running_job_is_refused_with_its_id(lab):
    job, pid = start("-w node2 -c4 --gpus=2")
    for file, old, new, loss in [
        ("slurm.conf", "node[1-2]", "node1", "node2 is removed, but runs job 1"),
        ("slurm.conf", "CPUs=4", "CPUs=2", "node2 loses CPUs, held by job 1"),
        ("slurm.conf", "gpu:4", "gpu:1", "node2 loses generic resources, held by job 1"),
        ("gres.conf", "node2/gpu[0-3]", "node2/gpu[1-4]", "node2 loses generic resources, held by job 1"),
    ]:
        lab.edit(file, old, new)
        assert loss in atf.run_command_error("scontrol reconfigure", xfail=True, fatal=True)
        lab.edit(file, new, old)
    lab.edit("slurm.conf", "gpu:4", "gpu:2")
    lab.edit("slurm.conf", "CPUs=4", "CPUs=6")
    atf.run_command("scontrol reconfigure", fatal=True)

    lab.kill("slurmctld")
    lab.edit("slurm.conf", "node[1-2]", "node1")
    assert "node2 is removed, but runs job 1" in atf.run_command_error("slurmctld", xfail=True, fatal=True)
    lab.edit("slurm.conf", "NodeName=node1", "NodeName=node[1-2]")
    lab.start()
    assert is_alive(pid) and atf.get_job_parameter(job, "JobState") == "RUNNING"


def test_a_job_is_ended_before_its_gpu_is_given_away_under_another_number(lab):
    job, pid = start("-w node1 --gpus=1")
    lab.kill("slurmd-node1")
    lab.edit("gres.conf", "node1/gpu[0-3]", "node1/gpu[1-4]")
    lab.start()
    second_run(job)
    assert not is_alive(pid)
    assert f"JobId={job} is ended, since node1 has other devices than it had" in lab.log("slurmctld")
    assert "gpu4 does not exist" in atf.run_command_output("scontrol show node node1")


@pytest.mark.parametrize("loss", ["moved", "deleted"])
def test_a_job_does_not_run_twice_when_its_spool_is_lost(lab, loss):
    job, pid = start("-w node1")
    if loss == "moved":
        lab.edit("slurm.conf", "spool/%n", "spool/new-%n")
        atf.run_command("scontrol reconfigure", fatal=True)
        assert is_alive(pid)
    lab.kill("slurmd-node1")
    if loss == "deleted":
        shutil.rmtree(lab.directory / "spool/node1")
    lab.start()
    second_run(job)
    assert not is_alive(pid)
    assert f"JobId={job} step batch was lost: node1 has a new spool" in lab.log("slurmctld")


def wait_for_drain(text):
    atf.repeat_until(lambda: text in atf.run_command_output("scontrol show node node1", quiet=True), fatal=True)


def assert_nothing_is_submitted():
    """A new job would get a running one's id, and overwrite its output."""
    with pytest.raises(Unreachable) as refusal:
        RpcClient(retry_seconds=0).call(calls.SubmitJob(b"token", JobSpec()), JobSubmitted)
    assert "StateSaveLocation does not hold" in refusal.value.detail


def test_an_allocation_without_a_step_outlives_an_empty_state_directory(lab):
    atf.run_command("srun -N2 true", fatal=True)
    with subprocess.Popen(["salloc", "sh", "-c", "echo > begun; until [ -e go ]; do sleep 0.1; done"]) as salloc:
        atf.wait_for_text("begun")
        lab.kill("slurmctld")
        (lab.directory / "state").rename("unmounted")
        lab.start()
        assert_nothing_is_submitted()
        lab.kill("slurmctld")
        shutil.rmtree(lab.directory / "state")
        Path("unmounted").rename(lab.directory / "state")
        lab.start()
        Path("go").touch()
    assert salloc.returncode == 0 and atf.get_job_parameter(2, "JobState") == "COMPLETED"


def test_a_state_directory_that_was_emptied_with_no_job_running_is_taken_as_it_is(lab):
    atf.run_command(f"srun -N2 true; batchyard down --dir {lab.directory}", fatal=True)
    shutil.rmtree(lab.directory / "state")
    lab.start()
    assert atf.run_command_output("srun printenv SLURM_JOB_ID", fatal=True) == "1\n"


def test_an_empty_state_directory_costs_no_job_and_no_result(lab):
    atf.make_bash_script("job.sh", "srun sh -c 'echo $$ > step; exec sleep 600'")
    running = atf.submit_job_sbatch("-w node1 job.sh", fatal=True)
    pid = int(atf.wait_for_text("step"))
    ending, ending_pid = start("-w node1")
    lab.kill("slurmctld")
    (lab.directory / "state").rename("unmounted")
    lab.start()
    wait_for_drain(f"Has jobs that StateSaveLocation does not hold ({running}-{ending})")
    os.kill(ending_pid, signal.SIGKILL)
    assert_nothing_is_submitted()

    lab.kill("slurmctld")
    shutil.rmtree(lab.directory / "state")
    Path("unmounted").rename(lab.directory / "state")
    lab.start()
    atf.wait_for_job_state(ending, "FAILED", fatal=True)
    assert is_alive(pid) and atf.get_job_parameter(running, "JobState") == "RUNNING"
    assert "DRAIN" not in atf.run_command_output("scontrol show nodes")


def test_a_cold_start_kills_the_jobs_of_another_store_and_names_them(lab):
    job, pid = start("-w node1")
    lab.kill("slurmctld")
    shutil.rmtree(lab.directory / "state")
    atf.run_command("slurmctld -c", fatal=True)
    atf.run_command("srun -w node1 true", fatal=True)
    assert not is_alive(pid)
    assert f"JobId={job} is killed on node1" in lab.log("slurmctld")


def test_reconfigure_names_the_nodes_that_refuse_and_they_are_drained(lab):
    lab.edit("gres.conf", f"NodeName=node1 Name=gpu File={lab.directory}/dev/node1/gpu[0-3]", "")
    assert "Enforces=none" in atf.run_command_output("scontrol reconfigure && scontrol show node node1", fatal=True)
    lab.edit("cgroup.conf", "ConstrainDevices=no", "ConstrainDevices=yes")
    error = atf.run_command_error("scontrol reconfigure", xfail=True, fatal=True)
    assert "refused it: ConstrainDevices=yes, but gres.conf gives no File for gpu 0 of node1" in error
    wait_for_drain("Does not enforce ConstrainDevices")
    lab.edit("cgroup.conf", "ConstrainDevices=yes", "ConstrainDevices=no")
    assert "DRAIN" not in atf.run_command_output("scontrol reconfigure && scontrol show node node1", fatal=True)
