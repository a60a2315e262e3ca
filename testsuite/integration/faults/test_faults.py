"""Any daemon may die, and no acknowledged job is lost or run twice."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import atf

GATED = "until [ -e go ]; do sleep 0.05; done"
SETTABLE_CLOCK = """
import pathlib, sys, time
offset, real = pathlib.Path(sys.argv.pop()), time.time
time.time = lambda: real() + int(offset.read_text())
from batchyard.daemon.slurmctld.main import main
sys.exit(main())
"""


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_nodes(2, [("CPUs", 2)])
    atf.require_slurm_running()


@pytest.mark.parametrize("victim", [None, "node1"])
def test_a_stream_of_jobs_survives_a_daemon_s_deaths(victim):
    script = "-w node1 --wrap 'srun printenv SLURM_JOB_ID >> ran'"
    with ThreadPoolExecutor(3) as pool:
        submissions = [pool.submit(atf.submit_job_sbatch, script, fatal=True) for _ in range(18)]
        for index in (3, 10):
            submissions[index].result()
            atf.kill_daemon(victim)
            atf.start_daemons()
    jobs = sorted(each.result() for each in submissions)
    atf.repeat_until(lambda: not atf.run_command_output("squeue -h", quiet=True), fatal=True)
    assert sorted(map(int, Path("ran").read_text().split())) == jobs == list(range(jobs[0], jobs[0] + 18))


@pytest.mark.parametrize("victims", [[None], ["node1"], [None, "node1"]])
def test_a_job_that_ends_while_its_daemons_are_dead_keeps_its_result(victims):
    job = atf.submit_job_sbatch(f"-w node1 -o out --wrap 'echo $$; {GATED}; exit 7'", fatal=True)
    shell = psutil.Process(int(atf.wait_for_text("out")))
    for victim in victims:
        atf.kill_daemon(victim)
    Path("go").touch()
    atf.repeat_until(lambda: not shell.is_running(), fatal=True)
    atf.start_daemons()
    atf.wait_for_job_state(job, "FAILED", fatal=True)
    assert (atf.get_job_parameter(job, "ExitCode"), atf.get_job_parameter(job, "Restarts")) == ("7:0", "0")


def test_running_and_waiting_steps_ride_out_a_restart():
    atf.make_bash_script("job", f"srun sh -c 'echo first; {GATED}' &\nsrun sh -c 'echo first; {GATED}' &\nwait")
    waiter = subprocess.Popen(["sbatch", "-W", "-Q", "-o", "out", "job"])
    atf.wait_for_text("out", "temporarily disabled")
    atf.wait_for_text("out", "first")
    atf.kill_daemon()
    atf.start_daemons()
    Path("go").touch()
    assert waiter.wait(60) == 0 and Path("out").read_text().count("first") == 2


def test_a_lost_supervisor_s_tasks_are_killed_before_the_job_is_requeued():
    body = 'echo $PPID $$ >> pids; [ "$SLURM_RESTART_COUNT" ] || exec sleep 600'
    job = atf.submit_job_sbatch(f"--wrap '{body}'", fatal=True)
    supervisor, task = (psutil.Process(int(pid)) for pid in atf.wait_for_text("pids").split())
    supervisor.kill()
    atf.wait_for_text("pids", count=2)
    assert not task.is_running() or task.status() == psutil.STATUS_ZOMBIE
    atf.wait_for_job_state(job, "COMPLETED", fatal=True)


def test_the_forkserver_is_replaced():
    for child in psutil.Process(atf.daemon_pid("node1")).children():
        child.kill()
    assert atf.run_command_output("srun -w node1 echo ok", fatal=True) == "ok\n"


def test_a_paused_controller_delays_a_submission_and_takes_it_once():
    os.kill(atf.daemon_pid(), signal.SIGSTOP)
    try:
        sbatch = subprocess.Popen(["sbatch", "-Q", "-H", "-J", "paused", "--wrap", "true"])
        atf.repeat_until(lambda: psutil.Process(sbatch.pid).net_connections("unix"), fatal=True)
    finally:
        os.kill(atf.daemon_pid(), signal.SIGCONT)
    assert sbatch.wait(60) == 0
    assert len(atf.run_command_output("squeue -h -n paused").splitlines()) == 1
    atf.cancel_all_jobs()


def test_a_step_of_the_controller_s_clock_times_nothing_out_and_stalls_nothing():
    def step_clock(days):
        Path("new").write_text(str(days * 86400))
        Path("new").replace("offset")

    step_clock(0)
    atf.kill_daemon()
    subprocess.run([sys.executable, "-Pc", SETTABLE_CLOCK, Path("offset").resolve()], check=True)
    job = atf.submit_job_sbatch(f"-w node1 -t 10 -o out --wrap 'echo; {GATED}'", fatal=True)
    atf.wait_for_text("out")
    for count, days in enumerate((1, -1, 0), start=1):
        step_clock(days)
        assert atf.run_command_output("srun -t 1 sh -c 'sleep 0.1; echo ok'", fatal=True) == "ok\n"
        atf.wait_for_text(atf.cluster_path / "log/slurmctld.log", "the clock was set", count)
        assert atf.run_command_output("sinfo -h -N -o %T").split() == ["mixed", "idle"]
    Path("go").touch()
    atf.wait_for_job_state(job, "COMPLETED", fatal=True)
    assert atf.get_job_parameter(job, "RunTime").startswith("00:0")


def test_a_broken_conf_is_refused_and_the_old_one_stays():
    conf = Path(os.environ["SLURM_CONF"])
    good = conf.read_text()
    conf.write_text(good + "KilWait=3\n")
    try:
        assert "KillWait" in atf.run_command_error("scontrol reconfigure", fatal=True, xfail=True)
        atf.run_command("srun true", fatal=True)
    finally:
        conf.write_text(good)


def test_a_second_controller_is_refused():
    assert "already using" in atf.run_command_error("slurmctld", fatal=True, xfail=True)


def stored_blobs():
    store = sqlite3.connect(f"file:{atf.cluster_path}/state/batchyard.db?mode=ro", uri=True)
    with contextlib.closing(store):
        return b"".join(data for (data,) in store.execute("SELECT data FROM blobs"))


def test_history_outlives_memory_and_environments_do_not():
    job = atf.submit_job_sbatch("-W --wrap true", env_vars="SECRET=hunter2", fatal=True)
    assert b"hunter2" in stored_blobs()
    atf.kill_daemon()
    atf.run_command("slurmctld -c", fatal=True)
    atf.start_daemons()
    assert atf.run_command_output(f"sacct -nXP -j {job} -o State") == "COMPLETED\n"
    store = atf.cluster_path / "state/batchyard.db"
    assert store.stat().st_mode & 0o777 == 0o600
    assert b"hunter2" not in stored_blobs()
    assert atf.submit_job_sbatch("-W --wrap true") == job + 1


@pytest.mark.parametrize("damage", ["newer", "garbage"])
def test_an_unreadable_store_is_refused_untouched(damage):
    Path("state").mkdir()
    Path("slurm.conf").write_text(
        f"ClusterName=x\nSlurmctldHost=localhost\nSlurmctldPort=0\nStateSaveLocation={Path.cwd()}/state\n"
    )
    store = Path("state/batchyard.db")
    if damage == "newer":
        sqlite3.connect(store).execute("PRAGMA user_version = 999")
    else:
        store.write_bytes(b"not a database" * 100)
    before = store.read_bytes()
    assert "batchyard.db" in atf.run_command_error("slurmctld -f slurm.conf", fatal=True, xfail=True)
    assert store.read_bytes() == before
