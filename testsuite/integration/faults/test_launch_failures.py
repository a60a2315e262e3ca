"""Launches that fail for the node's own reasons: they cost no job, and drain the node if they go on."""

from pathlib import Path

import pytest

import atf

# Runs first in every Python that slurmd starts. Each file in the directory `faults` breaks one thing.
FAULTS = """
import errno, os, sys
def present(name):
    return os.path.exists(f"{directory}/{{name}}")
def fork(real=os.fork):
    if present("fork") and sys._getframe(1).f_code.co_name == "spawn":
        if present("once"):
            os.unlink("{directory}/fork")
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
    return real()
os.fork = fork
if present("installation") and "batchyard.daemon.slurmstepd.slurmstepd" in sys.orig_argv:
    os._exit(1)
"""


@pytest.fixture(scope="module", autouse=True)
def setup():
    (atf.module_tmp_path / "faults").mkdir()
    (atf.module_tmp_path / "sitecustomize.py").write_text(FAULTS.format(directory=atf.module_tmp_path / "faults"))
    atf.require_nodes(1, [("CPUs", 1)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(atf.module_tmp_path))
        atf.require_slurm_running()


@pytest.fixture
def faults():
    directory = atf.module_tmp_path / "faults"
    yield directory
    for path in directory.iterdir():
        path.unlink()


def drained_for(reason):
    atf.repeat_until(lambda: reason in atf.run_command_output("sinfo -h -o %E", quiet=True), fatal=True)


def resume_and_finish(*jobs):
    atf.run_command("scontrol update NodeName=node1 State=RESUME", fatal=True)
    for job in jobs:
        atf.wait_for_job_state(job, "COMPLETED", fatal=True)


def test_a_passing_fault_costs_nothing(faults):
    (faults / "once").touch()
    (faults / "fork").touch()
    job = atf.submit_job_sbatch("-W --no-requeue --wrap 'echo ran >>runs'", fatal=True)
    assert not (faults / "fork").exists() and Path("runs").read_text() == "ran\n"
    assert atf.get_job_parameter(job, "Restarts") == "0" and "DRAIN" not in atf.get_node_parameter("node1", "State")


def test_a_broken_installation_drains_the_node_and_spares_the_queue(faults):
    (faults / "installation").touch()
    atf.set_config_parameter("KillWait", 7)  # which replaces slurmstepd
    jobs = [atf.submit_job_sbatch("--wrap true", fatal=True) for _ in range(2)]
    drained_for("slurmstepd")
    assert atf.get_job_parameter(jobs[1], "Restarts") == "0"
    (faults / "installation").unlink()
    resume_and_finish(*jobs)


def test_a_task_prolog_that_the_node_lacks_is_the_node_s_fault():
    atf.set_config_parameter("TaskProlog", Path.cwd() / "prolog")
    job = atf.submit_job_sbatch("--wrap true", fatal=True)
    drained_for("TaskProlog")
    atf.make_bash_script("prolog", "true")
    resume_and_finish(job)
    atf.set_config_parameter("TaskProlog", None)


def test_a_spool_that_users_cannot_enter_is_blamed_and_not_the_job():
    user = "setpriv --reuid=61101 --regid=61101 --clear-groups"
    atf.require_other_users()
    (atf.cluster_path / "spool").chmod(0o750)
    job = int(atf.run_command_output(f"{user} sbatch --parsable --wrap true", fatal=True))
    drained_for("users cannot run scripts in SlurmdSpoolDir")
    (atf.cluster_path / "spool").chmod(0o755)
    resume_and_finish(job)
