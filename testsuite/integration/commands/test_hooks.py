"""The administrator's programs: prologs, epilogs and mail."""

import re
from pathlib import Path

import pytest

import atf

HOOKS = ("Prolog", "Epilog", "PrologSlurmctld", "EpilogSlurmctld")


@pytest.fixture(scope="module", autouse=True)
def setup():
    """Each hook leaves a line in the job's directory, and then does what a file there tells it to."""
    hook, mail = atf.module_tmp_path / "hook", atf.module_tmp_path / "mail"
    body = 'cd "$SLURM_JOB_WORK_DIR"; echo $SLURM_SCRIPT_CONTEXT >> log; '
    body += "[ ! -e $SLURM_SCRIPT_CONTEXT ] || . ./$SLURM_SCRIPT_CONTEXT"
    atf.make_bash_script(hook, body)
    atf.make_bash_script(mail, 'echo "$*|$SLURM_JOB_MAIL_TYPE" >> "$SLURM_JOB_WORK_DIR/mail"')
    for name in HOOKS:
        atf.require_config_parameter(name, hook)
    atf.require_config_parameter("MailProg", mail)
    atf.require_slurm_running()


@pytest.fixture(autouse=True)
def fresh_node():
    yield
    atf.cancel_all_jobs()
    atf.run_command("scontrol update NodeName=node1 State=RESUME", fatal=True)


@pytest.mark.parametrize("command", ["sbatch -W --wrap 'echo job >> log'", "srun sh -c 'echo job >> log'"])
def test_hooks_surround_the_job(command):
    atf.run_command(command, fatal=True)
    log = atf.wait_for_text("log", count=5).split()
    assert [line.partition("_")[0] for line in log] == ["prolog", "prolog", "job", "epilog", "epilog"] and len(
        set(log)
    ) == 5


def test_a_failed_prolog_drains_the_node_and_holds_the_job():
    Path("prolog_slurmd").write_text("exit 1")
    job = atf.submit_job_sbatch("--wrap 'touch ran'", fatal=True)
    atf.wait_for_job_state(job, "PENDING", "launch_failed_requeued_held", fatal=True)
    assert "DRAIN" in atf.get_node_parameter("node1", "State") and not Path("ran").exists()
    assert "Prolog failed on node1" in atf.get_job_parameter(job, "SystemComment")


@pytest.mark.parametrize(("hook", "log"), [("epilog_slurmd", "slurmd-node1"), ("epilog_slurmctld", "slurmctld")])
def test_the_end_of_a_failed_hook_s_output_is_in_the_log(hook, log):
    Path("prolog_slurmd").write_text("echo all is well")
    Path(hook).write_text(r"seq 100000; printf 'no \033[2Jdisk' >&2; exit 1")
    job = atf.submit_job_sbatch("-W --wrap true", fatal=True)
    logged = atf.wait_for_text(atf.cluster_path / f"log/{log}.log", rf"JobId={job}: its failed epilog wrote: 'no \x1b")
    assert "wrote: '100000'" in logged and "wrote: '5'" not in logged and "all is well" not in logged


def test_a_failed_controller_prolog_requeues_a_batch_job_and_cancels_an_srun():
    Path("prolog_slurmctld").write_text("rm prolog_slurmctld; exit 1")
    job = atf.submit_job_sbatch("-W --wrap true", fatal=True)
    assert atf.get_job_parameter(job, "Restarts") == "1"
    Path("prolog_slurmctld").write_text("exit 1")
    assert "PrologSlurmctld failed" in atf.run_command_error("srun true", fatal=True, xfail=True)


def test_an_epilog_keeps_the_node_until_it_ends_and_drains_it_if_it_fails():
    Path("epilog_slurmd").write_text("until [ -e go ]; do sleep 0.05; done; exit 1")
    first, second = atf.submit_job_sbatch("--wrap true"), atf.submit_job_sbatch("--wrap true")
    atf.wait_for_job_state(first, "COMPLETING", fatal=True)
    assert atf.get_job_parameter(second, "JobState") == "PENDING"
    Path("go").touch()
    atf.wait_for_job_state(first, "COMPLETED", fatal=True)
    assert atf.get_node_parameter("node1", "Reason").startswith("Epilog error")


def test_an_array_is_mailed_about_as_one_job():
    atf.run_command("sbatch -W -J 'a;b' --array=0-2 --mail-type=ALL --mail-user=me --wrap 'exit $SLURM_ARRAY_TASK_ID'")
    mails = sorted(atf.wait_for_text("mail", count=2).splitlines(), key=lambda line: line.rpartition("|")[2])
    assert [re.fullmatch(r"-s Slurm Array Summary .* Name=a;b (.*)", line)[1] for line in mails] == [
        "Began me|Began",
        "Failed, Mixed, ExitCode [0-2] me|Failed",
    ]
