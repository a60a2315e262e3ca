"""`batchyard why`, on a real cluster of one node with 4 CPUs and 4 GPUs."""

import os
import re
from pathlib import Path

import pexpect
import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("SchedulerParameters", "requeue_delay=0")
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_nodes(1, [("CPUs", 4), ("Gres", "gpu:4")])
    atf.require_slurm_running()


@pytest.fixture(autouse=True)
def empty_queue():
    yield
    atf.cancel_all_jobs()


def why(job):
    return atf.run_command_output(f"batchyard why {job}", fatal=True, env_vars="SLURM_TIME_FORMAT=%s")


def test_the_pasted_line_starts_the_job():
    first = atf.start_job("-t60 --gpus=3")
    job = atf.queue_job("-J 'a\x1b[2J\u202eb' -t10 --gpus=2", "Resources")
    end = atf.run_command_output(f"squeue -h -j {first} -o %e", env_vars="SLURM_TIME_FORMAT=%s").strip()
    told = why(job)
    assert re.sub(r" \(in [\d:]+\)| of \S+(?=:)", "", told).splitlines() == [
        f"Job {job} (a\\x1b[2J\\u202eb) is waiting: Resources",
        "  because    it needs 2 gpu, but partition main has room for 1 on 1 node now",
        f"  held by    job {first}: 3 gpu on node1, until {end}",
        "  nodes      1 in partition main: 1 with room for only a part",
        f"  start      if jobs use all their time, on node1 at {end}",
        "  start now  with --gpus=1",
        f"  paste      scontrol update JobId={job} TresPerJob=gpu:1",
    ]
    atf.run_command(told.split("paste")[1], fatal=True)
    assert "node1, with 1 gpu" in why(job)


def test_a_terminal_gets_wrapped_lines_but_a_whole_command():
    job = atf.queue_job("-H --begin=now+600 --gres=gpu:9", "JobHeldUser")
    shown = pexpect.run(f"batchyard why {job}", dimensions=(24, 50), env=os.environ | {"COLUMNS": "50"}).decode()
    *lines, paste = re.sub(r"\x1b\[\d+m", "", shown).splitlines()
    assert "\x1b[1m" in shown and "can never start" in lines[0] and max(map(len, lines[1:])) <= 50
    assert "before" in shown and not re.search(r"\d{4}-\d\d-\d\d|\(in\r", shown)
    atf.run_command(paste.removeprefix("  paste"), fatal=True)
    atf.wait_for_job_state(job, "RUNNING", fatal=True)


def test_a_step_waits_for_another():
    atf.make_bash_script("steps", "srun --exact -n1 -G3 sh -c 'echo; sleep 600' | { read; srun --exact -n1 -G2 true; }")
    job = atf.submit_job_sbatch("-n2 -G4 -o out steps", fatal=True)
    atf.wait_for_text("out", "waiting")
    told = why(f"{job}.1")
    assert f"step {job}.0 (sh): 1 CPUs, gpu 0-2 on node1" in told and "run it again with --gpus=1\n" in told


def test_a_requeued_job_that_failed_shows_its_history_and_the_end_of_its_stderr():
    atf.make_bash_script(
        "task",
        r"""
        [ -z "$SLURM_RESTART_COUNT" ] && scontrol requeue $SLURM_JOB_ID && sleep 600
        seq 30 >&2; printf '10%%\r99%% \033[31mred\033]0;title\a\n' >&2
        srun -Q sh -c 'exit 2' 2>/dev/null; exit 3
        """,
    )
    job = atf.submit_job_sbatch("-e err task", fatal=True)
    atf.wait_for_job_state(job, "FAILED", fatal=True)
    told = why(job)
    assert "it exited with status 3" in told and f"{job}.0 (sh) FAILED: it exited with status 2" in told
    assert re.search(r"submitted by.*started.*REQUEUED.*back in the queue.*started.*FAILED", told, re.S)
    assert re.findall(r"\| (.*)", told) == [*map(str, range(22, 31)), r"99% red\x1b]0;title\x07"]
    Path("err").unlink()
    os.mkfifo("err")
    assert "err cannot be read here: Not a regular file" in why(f"{job}.0")


def test_an_array_shows_the_task_that_failed_and_one_that_has_left_memory():
    job = atf.submit_job_sbatch("-H -a1-5 --wrap 'echo task $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 2 ]'")
    atf.run_command(f"scancel '{job}_[4-5]'", fatal=True)  # tasks that never started leave memory at once
    assert re.match(rf"Job {job}_4 .* CANCELLED\n.*cancelled by \S+ before it started", why(f"{job}_4"))
    atf.run_command(f"scontrol release {job}", fatal=True)
    atf.repeat_until(lambda: not atf.run_command_output("squeue -h"), fatal=True)
    told = why(job)
    assert told.startswith(f"Array {job} (wrap) has ended: 2 COMPLETED, 2 CANCELLED, 1 FAILED\n")
    assert f"CANCELLED: {job}_[4-5]\n" in told and '1 task: it exited with status 1, after "task 2"' in told


@pytest.mark.parametrize(
    ("job", "said"), [("999", "there is no job 999"), ("x", "you have no job named x"), ("1,2", "one job")]
)
def test_a_bad_id_is_refused(job, said):
    assert said in atf.run_command_error(f"batchyard why {job}", xfail=True, fatal=True)
