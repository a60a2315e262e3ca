"""What sbatch, salloc and srun tell a job and its hooks, and what they say while the job waits."""

import os
import pwd
from pathlib import Path

import pytest

import atf
from batchyard.sched.model.environment import unpack


@pytest.fixture(scope="module", autouse=True)
def setup():
    hook = atf.module_tmp_path / "hook"
    atf.make_bash_script(hook, '[ "$SLURM_JOB_NAME" != hooked ] || env -0 > "$SLURM_JOB_WORK_DIR/prolog"')
    atf.require_config_parameter("Prolog", hook)
    atf.require_slurm_running()


def variables_in(path, *names):
    variables = unpack(Path(path).read_bytes())
    return [variables.get(name) for name in names]


def test_the_variables_of_a_script_a_task_and_their_hooks():
    atf.make_bash_script("own-hook", "env -0 > $SLURM_SCRIPT_CONTEXT")
    step = "srun -l --epilog=./own-hook --task-prolog=./own-hook sh -c 'env -0 > task'"
    atf.make_bash_script("job", f"env -0 > script; {step}")
    atf.run_command("env -u LC_ALL -u LC_CTYPE LANG=C sbatch -W -J hooked --exclusive -o %j.log job", fatal=True)

    names = ("SLURM_STEP_ID", "SLURM_JOB_EXCLUSIVE", "SLURM_JOB_OVERSUBSCRIBE", "SLURM_DISTRIBUTION", "LC_CTYPE")
    assert variables_in("script", *names) == ["-5", "NODE", "NO", None, None]
    assert variables_in("task", *names) == ["0", "NODE", "NO", "cyclic", None]
    assert variables_in("prolog", "SLURM_JOB_STDOUT", "SLURM_UID") == ["%j.log", str(os.getuid())]
    assert variables_in("epilog_srun", "SLURM_STEP_ID") == ["0"]
    assert variables_in("prolog_task", "SLURM_RLIMIT_NOFILE") != [None]
    assert variables_in("task", "SLURM_RLIMIT_NOFILE") == [None]
    assert variables_in("prolog", "SLURM_JOB_SLUID") == variables_in("task", "SLURM_JOB_SLUID") != [None]


def test_immediate_names_the_cause():
    assert "Job dependency problem" in atf.run_command_error("srun --immediate --begin=tomorrow true", xfail=True)
    error = atf.run_command_error("salloc --immediate=2 --hold true", xfail=True)
    assert "Job is in held state" in error and "Unable to allocate resources" in error


def test_salloc_looks_for_its_command_in_its_directory_and_checks_that_first():
    Path("work").mkdir()
    atf.make_bash_script("work/hello", "echo hello")
    assert atf.run_command_output("salloc -D work hello", fatal=True) == "hello\n"
    error = atf.run_command_error("salloc -D missing true", xfail=True)
    assert "missing): No such file" in error and "Granted" not in error


def test_help_lists_the_clusters_generic_resources():
    assert atf.run_command_output("sbatch --gres=help", fatal=True).startswith("Valid gres options are:\n")


def test_root_submits_for_another_user_and_is_root_again_afterwards():
    atf.require_other_users()
    daemon = pwd.getpwnam("daemon")
    job = atf.submit_job_sbatch("--hold --uid=daemon --gid=0 --wrap=true", fatal=True)
    assert atf.run_command_output(f"squeue -h -j {job} -o %U,%G") == f"{daemon.pw_uid},0\n"
    job = atf.submit_job_sbatch("--hold --wrap=true", fatal=True)
    assert atf.run_command_output(f"squeue -h -j {job} -o %U") == "0\n"
    as_daemon = f"setpriv --reuid={daemon.pw_uid} --regid={daemon.pw_gid} --clear-groups env"
    assert "only permitted by root" in atf.run_command_error(f"{as_daemon} sbatch --uid=0 --wrap=true", xfail=True)
