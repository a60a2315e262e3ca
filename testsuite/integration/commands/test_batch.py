"""Batch jobs: scripts, files, exits, limits and clean-up."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest

import atf
from batchyard.client.rpc_client import RpcClient
from batchyard.sched.model.calls import UpdateJobs
from batchyard.sched.model.job import JobRef, JobSpec, WarningSignal
from batchyard.sched.model.replies import JobErrors


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("SchedulerParameters", "requeue_delay=0")
    atf.require_config_parameter("KillWait", 1)
    atf.require_nodes(2, [("CPUs", 4)])
    atf.require_slurm_running()


def update(job, **fields):
    """The commands count time limits in minutes, which is too long for a test."""
    assert RpcClient().call(UpdateJobs((JobRef(job),), tuple(fields), JobSpec(**fields)), JobErrors) == JobErrors()


def alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("script", "status", "state", "code"),
    [("true", 0, "COMPLETED", "0:0"), ("exit 3", 3, "FAILED", "3:0"), ("kill -9 $$", 1, "FAILED", "0:9")],
)
def test_the_exit_reaches_sbatch_and_the_record(script, status, state, code):
    result = atf.run_command(f"sbatch --wait --parsable --wrap '{script}'")
    job = atf.get_job(int(result["stdout"]))
    assert (result["exit_code"], job["JobState"], job["ExitCode"]) == (status, state, code)


def test_directives_arguments_and_a_script_from_stdin():
    script = '#!/bin/sh\n#SBATCH -J "two words" -N2 # note\n#SBATCH --ntasks-per-node=2 -o out\n'
    script += 'echo "$SLURM_JOB_NAME|$SLURM_NTASKS|$SLURM_TASKS_PER_NODE|$SLURM_JOB_NODELIST|$*"\n'
    Path("job").write_text(script)
    atf.run_command("sbatch -W job -x 'a b'", fatal=True)
    assert Path("out").read_text() == "two words|4|2(x2)|node[1-2]|-x a b\n"
    atf.run_command("sbatch -W -N1", input=script, env_vars="SBATCH_JOB_NAME=env", fatal=True)
    assert Path("out").read_text() == "env|2|2|node1|\n"


@pytest.mark.parametrize("output", ["", "-o logs/out", "-o $PWD/gone/logs/out"])
def test_a_missing_working_directory_is_not_made_for_the_output(output):
    job = atf.submit_job_sbatch(f"-D gone {output} --wrap true", fatal=True)
    atf.wait_for_job_state(job, "FAILED", fatal=True)
    assert f"working directory {Path.cwd()}/gone does not exist" in atf.run_command_output(f"scontrol show job {job}")
    assert not Path("gone").exists()


def test_output_patterns_make_their_directories():
    job = atf.submit_job_sbatch("-W -J n -o 'a/%x/%5j.%N.%%' -e b/%u.err --wrap 'echo out; echo err >&2'", fatal=True)
    assert Path(f"a/n/{job:05}.node1.%").read_text() == "out\n"
    assert [path.read_text() for path in Path("b").iterdir()] == ["err\n"]


def test_open_mode_and_input():
    Path("in").write_text("text\n")
    for mode, expected in (("append", 1), ("append", 2), ("truncate", 1)):
        atf.run_command(f"sbatch -W -i in -o out --open-mode={mode} --wrap cat", fatal=True)
        assert Path("out").read_text() == "text\n" * expected


@pytest.mark.parametrize(
    ("options", "script", "cause"),
    [
        ("-o /proc/none/out", "#!/bin/sh\n", "cannot open the output file /proc/none/out: No such file"),
        ("-o /dev/null -D /none", "#!/bin/sh\n", "couldn't chdir to `/none': No such file"),
        ("", "#!/no/such/shell\n", "interpreter /no/such/shell: No such file"),
    ],
)
def test_a_job_that_cannot_start_says_why(options, script, cause):
    result = atf.run_command(f"sbatch -W --parsable {options}", input=script, fatal=True, xfail=True)
    job = atf.get_job(int(result["stdout"]))
    assert job["JobState"] == "FAILED" and cause in job["SystemComment"]


def test_a_script_saved_on_windows_runs_with_one_warning():
    Path("job").write_bytes(b"\xef\xbb\xbf#!/bin/sh\r\n#SBATCH -o out\r\necho ok\r\n")
    assert len(atf.run_command_error("sbatch -W job", fatal=True).splitlines()) == 1
    assert Path("out").read_bytes() == b"ok\n"


def test_bytes_that_are_not_utf8_pass_through():
    os.mkdir(b"\xe9")
    Path("job").write_text('#!/bin/sh\nsrun printf "%s|%s|%s" "$1" "$ODD" "$(basename "$PWD")"\n')
    atf.run_command(
        r"cd $'\xe9'; ODD=$'\xff' sbatch -W -J $'\xfd' -o $'\xfc' ../job $'\xfe'; squeue -t all", fatal=True
    )
    assert Path(os.fsdecode(b"\xe9/\xfc")).read_bytes() == b"\xfe|\xff|\xe9"


@pytest.mark.parametrize(
    ("export", "expected"),
    [("ALL", "1 2 -"), ("ALL,A=9", "9 2 -"), ("A,C=3", "1 - 3"), ("NONE", "- - -"), ("NIL", "- - -")],
)
def test_export(export, expected):
    atf.run_command(
        f"A=1 B=2 sbatch -W -o out --export={export} --wrap 'echo ${{A:--}} ${{B:--}} ${{C:--}}'", fatal=True
    )
    assert Path("out").read_text() == f"{expected}\n"


def test_a_login_environment_still_finds_our_commands():
    atf.run_command("sbatch -W -o out --export=NONE --get-user-env=L --wrap 'srun sinfo -V; echo $HOME'", fatal=True)
    assert re.fullmatch(r"slurm 26\S+\n/\S*\n", Path("out").read_text())


def test_commands_find_their_cluster_without_any_slurm_variable():
    body = 'job=$SLURM_JOB_ID; unset "${!SLURM_@}"; SLURM_JOB_ID=$job srun printenv SLURMD_NODENAME'
    assert sorted(atf.run_batch("-N2", body).split()) == ["node1", "node2"]


def test_umask_and_limits_are_the_submitter_s():
    atf.run_command(
        "umask 027; ulimit -Sn 321; sbatch -W -o out --wrap 'srun bash -c \"umask; ulimit -n\"'", fatal=True
    )
    assert (Path("out").read_text(), Path("out").stat().st_mode & 0o777) == ("0027\n321\n", 0o640)


def test_a_job_gets_only_its_three_streams_and_default_signals():
    output = atf.run_batch("", "grep SigIgn /proc/self/status; ls /proc/$$/fd")
    _, ignored, *descriptors = output.split()
    # The C library keeps two signals to itself, and posix_spawn leaves those ignored.
    assert not [number for number in signal.valid_signals() if int(ignored, 16) >> number - 1 & 1]
    assert descriptors == ["0", "1", "2", "255"]


def test_no_process_outlives_its_job():
    stubborn = "sh -c 'trap \"\" TERM; echo $$ >> pids; exec sleep 600'"
    atf.run_batch(
        "", f"(setsid {stubborn} &); srun {stubborn} &\nuntil [ $(cat pids | wc -l) = 2 ]; do sleep 0.05; done"
    )
    assert not any(alive(int(pid)) for pid in Path("pids").read_text().split())


def test_the_time_limit_ends_a_job_that_ignores_sigterm():
    atf.make_bash_script("job", "trap 'echo term' TERM; echo $$; while :; do sleep 0.1; done")
    job = atf.submit_job_sbatch("-t 5 -o out job", fatal=True)
    pid = int(atf.wait_for_text("out"))
    update(job, time_limit=1)
    atf.wait_for_job_state(job, "TIMEOUT", fatal=True)
    assert re.search(rf"\*\*\* JOB {job} ON node1 CANCELLED AT \S+ DUE TO TIME LIMIT \*\*\*", Path("out").read_text())
    assert "term\n" in Path("out").read_text() and not alive(pid)


@pytest.mark.parametrize(("batch_only", "receiver"), [(True, "shell"), (False, "task")])
def test_the_warning_signal_goes_to_the_shell_or_to_the_steps(batch_only, receiver):
    atf.make_bash_script("task", "trap 'echo task; exit' USR1; echo; while :; do sleep 0.1; done 2>/dev/null")
    atf.make_bash_script("job", "trap 'echo shell; exit' USR1; srun ./task & wait")
    job = atf.submit_job_sbatch("--hold -t 5 -o out job", fatal=True)
    update(job, warning=WarningSignal(10, 59, batch_only))
    atf.run_command(f"scontrol release {job}", fatal=True)
    atf.wait_for_text("out")  # both traps are set
    update(job, time_limit=60)
    atf.wait_for_job_state(job, "COMPLETED", fatal=True)
    assert re.findall("(?m)^(shell|task)$", Path("out").read_text()) == [receiver]


def test_a_job_requeues_itself():
    body = """
        echo "run ${SLURM_RESTART_COUNT:-0}"
        [ "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 600; }
    """
    assert re.findall(r"run \d", atf.run_batch("--open-mode=append", body)) == ["run 0", "run 1"]


def test_an_array_keeps_to_its_throttle_and_reports_its_worst_exit():
    body = (
        "mkdir lock || exit 9; echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT; rmdir lock; exit $SLURM_ARRAY_TASK_ID"
    )
    result = atf.run_command(f"sbatch -W --parsable --array=0-4:2%1 --wrap '{body}'")
    assert result["exit_code"] == 4
    assert [Path(f"slurm-{int(result['stdout'])}_{n}.out").read_text() for n in (0, 2, 4)] == [
        "0/3\n",
        "2/3\n",
        "4/3\n",
    ]


def test_dependencies():
    gate = atf.submit_job_sbatch("--hold --array=0-1 --wrap 'exit $SLURM_ARRAY_TASK_ID'", fatal=True)
    cases = {
        f"afterany:{gate}": "COMPLETED",
        f"afternotok:{gate}": "COMPLETED",
        f"afterok:{gate}_0": "COMPLETED",
        f"afterok:{gate}?after:{gate}": "COMPLETED",
        f"afterok:{gate},after:{gate}": "CANCELLED",
    }
    jobs = {
        atf.submit_job_sbatch(f"-d '{text}' --kill-on-invalid-dep=yes --wrap true"): end for text, end in cases.items()
    }
    paired = atf.submit_job_sbatch(f"--array=0-1 -d aftercorr:{gate} --wrap true")
    assert atf.get_job_parameter(min(jobs), "Reason") == "Dependency"
    atf.run_command(f"scontrol release {gate}", fatal=True)
    for job, state in jobs.items():
        atf.wait_for_job_state(job, state, fatal=True)
    atf.wait_for_job_state(f"{paired}_0", "COMPLETED", fatal=True)
    atf.wait_for_job_state(f"{paired}_1", "PENDING", "DependencyNeverSatisfied", fatal=True)
    atf.cancel_all_jobs()


def test_singleton_waits_for_its_namesake():
    first = atf.submit_job_sbatch("-J only --wrap 'sleep 600'")
    second = atf.submit_job_sbatch("-J only -d singleton --wrap true")
    assert atf.get_job_parameter(second, "Reason") == "Dependency"
    atf.run_command(f"scancel {first}", fatal=True)
    atf.wait_for_job_state(second, "COMPLETED", fatal=True)


def test_suspension_stops_the_processes_and_frees_the_cpus():
    job = atf.submit_job_sbatch("-N2 --exclusive -o out --wrap 'echo $$; exec sleep 600'", fatal=True)
    process = psutil.Process(int(atf.wait_for_text("out")))
    assert "Job" in atf.run_command_error("sbatch --test-only --wrap true", fatal=True)
    atf.run_command(f"scontrol suspend {job} && srun true", fatal=True)
    atf.repeat_until(lambda: process.status() == psutil.STATUS_STOPPED, fatal=True)
    atf.run_command(f"scontrol resume {job}", fatal=True)
    atf.repeat_until(lambda: process.status() == psutil.STATUS_SLEEPING, fatal=True)
    atf.cancel_all_jobs()


def test_cpu_time_and_peak_memory_are_measured():
    Path("work.py").write_text("import time\nheld = b'x' * (100 << 20)\nwhile time.process_time() < 1: pass\n")
    job = atf.submit_job_sbatch("-W --wrap 'srun python work.py'", fatal=True)
    rss, cpu = atf.run_command_output(f"sacct -nP --units=M -j {job}.0 -o MaxRSS,TotalCPU").split()[-1].split("|")
    assert 100 < float(rss.rstrip("M")) < 150 and re.fullmatch(r"00:0[01]\.\d+", cpu) and cpu > "00:00.9"
