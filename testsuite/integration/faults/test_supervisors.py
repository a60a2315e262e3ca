"""No process outlives its job, and no fault round a step hangs it or loses its result. All without cgroups."""

import contextlib
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from processes import has_ended

import atf
from batchyard.client.rpc_client import RpcClient
from batchyard.sched.model.calls import UpdateJobs
from batchyard.sched.model.job import JobRef, JobSpec
from batchyard.sched.model.replies import JobErrors

GATED = "until [ -e go ]; do sleep 0.05; done"
HOPPER = """
import os, time
end = time.time() + 60
while time.time() < end and not os.fork():
    os.setsid()
os._exit(0)
"""
FLOOD = """
import os, select
sent, line = 0, b"x" * 4095 + b"\\n"
while sent < 40 << 20 and select.select([], [1], [], 0.5)[1]:
    sent += os.write(1, line)
print(sent, os.getpid(), file=open("stalled", "w"), flush=True)
while sent < 40 << 20:
    sent += os.write(1, line)
"""
CLOCK = """
import pathlib, time
real = time.time
time.time = lambda: real() + float(pathlib.Path(__file__).with_name("offset").readlink().name)
"""


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("KillWait", 1)
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_nodes(1, [("CPUs", 4), ("Gres", "gpu:1")])
    atf.require_slurm_running()


def set_time_limit(job, seconds):
    """The commands count in minutes, which is too long for a test."""
    update = UpdateJobs((JobRef(job),), ("time_limit",), JobSpec(time_limit=seconds))
    assert RpcClient().call(update, JobErrors) == JobErrors()


@contextlib.contextmanager
def small_disk(directory):
    if os.getuid() or atf.run_command_exit(f"mount -t tmpfs -o size=256k test {directory}"):
        pytest.skip("needs root, and a tmpfs of its own")
    try:
        yield lambda: atf.run_command(f"cat /dev/zero > {directory}/filler", fatal=True, xfail=True)
    finally:
        atf.run_command(f"umount --lazy {directory}", fatal=True)


@pytest.mark.parametrize(
    "end", ["exit", "scancel", "srun", "supervisor", "supervisor, slurmd", "supervisor, slurmstepd"]
)
def test_the_gpu_is_handed_on_only_when_every_process_has_gone(end):
    """Each of the job's processes shares a lock, which the next job on the GPU must find free."""
    Path("hopper.py").write_text(HOPPER)
    # Once slurmstepd has gone too, only a cgroup could find one that hides on purpose.
    hider = "" if "slurmstepd" in end else f"(ulimit -x unlimited; env -i {sys.executable} -S hopper.py &)"
    body = f"""
        exec 9> lock > /dev/null 2>&1; flock 9; trap '' TERM
        (setsid env -i sh -c 'sleep 600 & sleep 600 &' &)
        {hider}
        echo $SLURM_JOB_ID $PPID > started; {GATED}
    """
    atf.make_bash_script("job", body)
    srun = subprocess.Popen(["srun", "--gpus=1", "./job"], stdin=subprocess.DEVNULL)
    job, pid = map(int, atf.wait_for_text("started").split())
    supervisor = psutil.Process(pid)
    successor = atf.submit_job_sbatch("--gpus=1 --wrap 'flock -n lock true'", fatal=True)
    actions = {
        "exit": Path("go").touch,
        "scancel": lambda: atf.run_command(f"scancel {job}", fatal=True),
        "srun": srun.kill,
        "supervisor": supervisor.kill,
        "slurmstepd": supervisor.parent().kill,
        "slurmd": lambda: atf.kill_daemon("node1"),
    }
    for name in reversed(end.split(", ")):
        actions[name]()
    if "slurmd" in end:
        atf.run_command("flock lock true", fatal=True)  # with no slurmd to see to it
        atf.start_daemons()
    atf.wait_for_job_state(successor, "COMPLETED", fatal=True)
    assert bool(srun.wait(60)) == (end != "exit")


def test_a_lost_supervisor_takes_no_other_job_with_it_and_a_lost_slurmstepd_none():
    jobs = [atf.submit_job_sbatch(f"--no-requeue -o {n} --wrap 'echo $PPID; {GATED}'", fatal=True) for n in "ab"]
    first, second = (psutil.Process(int(atf.wait_for_text(name))) for name in "ab")
    first.kill()
    atf.wait_for_job_state(jobs[0], "NODE_FAIL", fatal=True)
    second.parent().kill()
    Path("go").touch()
    atf.wait_for_job_state(jobs[1], "COMPLETED", fatal=True)


def test_every_job_finishes_once_while_supervisors_are_killed_at_any_moment():
    atf.set_config_parameter("MaxBatchRequeue", 100)
    alone = 'flock -n lock$SLURM_JOB_ID sh -c "echo $SLURM_ARRAY_TASK_ID >> ran" || touch overlapped'
    array = atf.submit_job_sbatch(f"-o /dev/null --array=0-59 --wrap '{alone}'", fatal=True)
    slurmd, chance = psutil.Process(atf.daemon_pid("node1")), random.Random(0)
    for count in range(1, 60, 3):
        atf.repeat_until(lambda count=count: Path("ran").exists() and len(Path("ran").read_text().split()) >= count)
        with contextlib.suppress(psutil.Error, IndexError):
            slurmstepd = [each for each in slurmd.children() if each.name() == "slurmstepd"][-1]
            chance.choice([slurmstepd, *slurmstepd.children()]).kill()
    atf.repeat_until(lambda: not atf.run_command_output("squeue -h", quiet=True), fatal=True)
    states = atf.run_command_output(f"sacct -nXP -j {array} -o State").split()
    assert states == ["COMPLETED"] * 60 and not Path("overlapped").exists()
    assert set(map(int, Path("ran").read_text().split())) == set(range(60))


def test_a_job_whose_output_has_a_stalled_reader_can_be_cancelled():
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)):
        fill = "dd if=/dev/zero of=fifo oflag=nonblock bs=4k 2> /dev/null"
        job = atf.submit_job_sbatch(f"-o fifo --wrap '{fill}; touch full; yes'", fatal=True)
        atf.wait_for_file("full", fatal=True)
        atf.run_command(f"scancel {job}", fatal=True)
        atf.wait_for_job_state(job, "CANCELLED", fatal=True)


def start_flood():
    """An srun whose task can no longer get rid of its output, since nobody reads it."""
    Path("flood.py").write_text(FLOOD)
    srun = subprocess.Popen(["srun", sys.executable, "flood.py"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    sent, pid = map(int, atf.wait_for_text("stalled").split())
    assert sent < 16 << 20
    return srun, psutil.Process(pid)


def test_a_stalled_reader_holds_the_tasks_back_and_loses_nothing():
    srun, _ = start_flood()
    assert len(srun.communicate(timeout=60)[0]) == 40 << 20 and srun.returncode == 0


def test_an_srun_with_a_stalled_reader_obeys_signals():
    srun, task = start_flood()
    srun.terminate()
    atf.repeat_until(lambda: has_ended(task), fatal=True)
    srun.terminate()
    assert srun.wait(60) == 128 + signal.SIGTERM
    atf.cancel_all_jobs()


@pytest.mark.parametrize("options", ["-o disk/out", "-o disk/out%t", "-l -o disk/out%t"])
def test_output_on_a_full_disk_fails_the_step_and_not_the_node(options):
    Path("disk").mkdir()
    with small_disk("disk"):
        assert "No space left" in atf.run_command_error(f"srun {options} -e all seq 200000", fatal=True, xfail=True)
    atf.run_command("srun true", fatal=True)


def test_a_full_spool_drains_its_node_and_loses_no_job():
    spool = atf.cluster_path / "spool/node1"
    atf.cancel_all_jobs()
    atf.kill_daemon("node1")
    atf.run_command(f"cp -a {spool} saved", fatal=True)
    try:
        with small_disk(spool) as fill:
            atf.run_command(f"cp -a saved/. {spool}", fatal=True)
            atf.start_daemons()
            running = atf.submit_job_sbatch(f"-o out --wrap 'echo $PPID; {GATED}; exit 7'", fatal=True)
            supervisor = psutil.Process(int(atf.wait_for_text("out")))
            fill()
            atf.kill_daemon("node1")  # so that only the spool can keep the result
            Path("go").touch()
            atf.repeat_until(lambda: has_ended(supervisor), fatal=True)
            atf.start_daemons()
            atf.wait_for_job_state(running, "FAILED", fatal=True)
            assert atf.get_job_parameter(running, "ExitCode") == "7:0"
            atf.repeat_until(lambda: not list(spool.glob("job*")), fatal=True)
            fill()
            job = atf.submit_job_sbatch("--wrap true", fatal=True)
            reason = "SlurmdSpoolDir cannot be written: No space left on device"
            atf.repeat_until(lambda: reason in atf.run_command_output("sinfo -h -o %E", quiet=True), fatal=True)
            (spool / "filler").unlink()
            atf.run_command("scontrol update NodeName=node1 State=RESUME", fatal=True)
            atf.wait_for_job_state(job, "COMPLETED", fatal=True)
            atf.kill_daemon("node1")
    finally:
        atf.start_daemons()


def test_setting_a_node_s_clock_does_not_postpone_a_time_limit():
    Path("sitecustomize.py").write_text(CLOCK)
    Path("offset").symlink_to("0")
    atf.kill_daemon("node1")
    atf.run_command(f"PYTHONPATH={Path.cwd()} slurmd -N node1", fatal=True)
    job = atf.submit_job_sbatch("-t 5 -o out --wrap 'echo $$; exec sleep 600'", fatal=True)
    task = psutil.Process(int(atf.wait_for_text("out")))
    set_time_limit(job, 2)
    atf.run_command(f"sstat -j {job}.batch", quiet=True)  # its answer comes after the new limit has arrived
    atf.kill_daemon("node1")  # so that only the supervisor can end it
    atf.run_command("ln -sfn -- -86400 offset", fatal=True)
    atf.repeat_until(lambda: has_ended(task), fatal=True)
    atf.start_daemons()
    atf.wait_for_job_state(job, "TIMEOUT", fatal=True)
