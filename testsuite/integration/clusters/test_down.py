"""`batchyard down` stops everything or says what is left, whatever has happened round the cluster."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import atf


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def daemon(name):
    return psutil.Process(int(Path(f"c/run/{name}.pid").read_text()))


@pytest.fixture
def cluster():
    """Every process of a cluster in the directory c, which has a job running and a spool elsewhere."""
    atf.run_command(f"batchyard up --dir c --cpus 1 --conf SlurmdSpoolDir={Path.cwd()}/spool", fatal=True)
    atf.run_command(". c/env; sbatch -o out --wrap 'echo $$; exec sleep 600'", fatal=True)
    task = psutil.Process(int(atf.wait_for_text("out")))
    daemons = [daemon("slurmctld"), daemon("slurmd-node1")]
    everything = [*daemons, *(child for each in daemons for child in each.children(recursive=True))]
    assert task in everything
    yield everything
    for process in alive(everything):
        process.kill()


def test_with_a_broken_conf_no_lock_and_pid_files_that_name_a_stranger(cluster):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        Path("c/run/slurmctld.pid").write_text(f"{stranger.pid}\n")
        Path("c/run/slurmd-node1.pid").unlink()
        assert not atf.run_command_error("batchyard up --dir c", fatal=True)  # which finds both running
        Path("c/etc/slurm.conf").write_bytes(b"\xff\0NodeName=")
        Path("c/lock").unlink()
        Path("c/lock").mkdir()
        assert "stop it first" not in atf.run_command_error("batchyard up --dir c --cpus 2", fatal=True, xfail=True)
        daemon_free = "mkdir gone; cd gone; rmdir ../gone"
        assert "absolute" in atf.run_command_error(f"{daemon_free}; batchyard down --dir ../c", fatal=True, xfail=True)
        atf.run_command(f"{daemon_free}; batchyard down --dir {Path.cwd()}/c", fatal=True)
        assert alive(cluster) == [] and stranger.poll() is None


def test_after_the_directory_was_deleted_and_with_a_stopped_daemon(cluster):
    daemon("slurmctld").suspend()
    shutil.rmtree("c")
    atf.run_command("batchyard down --dir c", fatal=True)
    assert alive(cluster) == [] and not Path("c").exists()
    assert "holds no cluster" in atf.run_command_error("batchyard down --dir c", fatal=True, xfail=True)


def test_after_the_directory_was_renamed_but_not_for_a_copy_of_it(cluster):
    atf.run_command("mkdir copy; cp -r c/etc c/run copy; batchyard down --dir copy", fatal=True)
    assert atf.run_command_output(". c/env; squeue -h -o %T") == "RUNNING\n"
    Path("c").rename("moved")
    atf.run_command("batchyard down --dir moved", fatal=True)
    assert alive(cluster) == []


def test_a_job_whose_daemons_and_supervisors_were_all_killed(cluster):
    task = psutil.Process(int(Path("out").read_text()))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in alive(set(cluster) - {task}):
            process.send_signal(number)
    atf.repeat_until(lambda: alive(cluster) == [task], fatal=True)
    Path("c/etc/slurm.conf").write_text("NodeName=")  # so that no slurmd can be started to find it
    atf.run_command("batchyard down --dir c", fatal=True)
    assert alive(cluster) == []


def test_after_the_controller_has_crashed_the_job_is_recorded_as_cancelled(cluster):
    atf.run_command(". c/env; sbatch -o second --wrap 'echo ran'", fatal=True)
    daemon("slurmctld").kill()
    atf.run_command("batchyard down --dir c", fatal=True)
    assert alive(cluster) == [] and list(Path("spool").glob("job*")) == [] and not Path("second").exists()
    atf.run_command("batchyard up --dir c --cpus 1", fatal=True)
    assert atf.wait_for_text("second") == "ran\n"
    assert atf.run_command_output(". c/env; sacct -nXP -j 1 -o State").startswith("CANCELLED")
    atf.run_command("batchyard down --dir c", fatal=True)


def test_a_job_of_the_cluster_and_another_user_are_refused(cluster):
    said = atf.run_command_error(". c/env; srun --jobid=1 --overlap batchyard down --dir c", fatal=True, xfail=True)
    assert "runs in a job of the cluster" in said
    stranger = "setpriv --reuid=61101 --regid=61101 --clear-groups env batchyard"
    if os.getuid() == 0 and not atf.run_command_exit(f"{stranger} -V"):
        assert "another user's" in atf.run_command_error(f"{stranger} down --dir c", fatal=True, xfail=True)
    assert atf.run_command_output(". c/env; squeue -h -o %T; sinfo -h -o %a") == "RUNNING\nup\n"
    atf.run_command("batchyard down --dir c", fatal=True)


@pytest.mark.parametrize(
    ("module", "argument"), [("daemon.step.slurmstepd", "spool/node1"), ("cli.warm.server", "etc/slurm.conf")]
)
def test_a_helper_whose_release_kept_its_module_in_another_package(tmp_path, module, argument):
    source = tmp_path / "release/batchyard" / f"{module.replace('.', '/')}.py"
    source.parent.mkdir(parents=True)
    source.write_text("print(flush=True); input()")
    (tmp_path / "ours/etc").mkdir(parents=True)
    (tmp_path / "ours/etc/slurm.conf").touch()

    def start(cluster):
        argv = [sys.executable, "-S", "-m", f"batchyard.{module}", tmp_path / cluster / argument]
        helper = subprocess.Popen(argv, cwd=tmp_path / "release", env={}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert helper.stdout.readline()
        return helper

    with start("ours") as ours, start("another") as of_another_cluster:
        atf.run_command(f"batchyard down --dir {tmp_path}/ours", fatal=True)
        assert ours.poll() == -signal.SIGTERM
        assert of_another_cluster.poll() is None
