"""Several users on a cluster that root runs, and a cluster of an ordinary user."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import atf

pytestmark = pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
ALICE = "setpriv --reuid=61101 --regid=61101 --groups=61200 env HOME=$PWD/home"
BOB = "setpriv --reuid=61102 --regid=61102 --clear-groups"


@pytest.fixture(scope="module", autouse=True)
def setup():
    if subprocess.run(f"{BOB} sbatch -V", shell=True, capture_output=True).returncode:
        pytest.skip("other users cannot run this Python")
    atf.require_nodes(1, [("CPUs", 4)])
    atf.require_slurm_running()


def test_a_job_runs_as_its_submitter():
    identity = "sh -c 'id -u; id -G'"
    assert atf.run_command_output(f"{ALICE} srun {identity}", fatal=True) == "61101\n61101 61200\n"
    atf.run_command(f'{ALICE} sbatch -W -o new/out --wrap "{identity}"', fatal=True)
    assert Path("new/out").read_text() == "61101\n61101 61200\n"
    assert Path("new").stat().st_uid == Path("new/out").stat().st_uid == 61101


def test_an_output_file_is_opened_with_the_user_s_rights():
    Path("precious").write_text("kept")
    Path("link").symlink_to("precious")
    atf.run_command(f"{ALICE} sbatch -W -o link --wrap 'echo lost'", fatal=True, xfail=True)
    assert Path("precious").read_text() == "kept"


def test_one_user_cannot_touch_another_s_job_or_administer():
    job = int(atf.run_command_output(f"{ALICE} sbatch --parsable --wrap 'sleep 600'", fatal=True))
    for command in (
        f"scancel {job}",
        f"srun --jobid={job} --overlap true",
        f"scontrol update JobId={job} Comment=mine",
        f"scontrol write batch_script {job} -",
        "scontrol update NodeName=node1 State=DRAIN Reason=no",
        "scontrol shutdown",
    ):
        assert "permission denied" in atf.run_command_error(f"{BOB} {command}")
    assert atf.get_job_parameter(job, "JobState") == "RUNNING"
    atf.run_command(f"{ALICE} scancel {job}", fatal=True)
    atf.wait_for_job_state(job, "CANCELLED", fatal=True)


def test_an_ordinary_user_s_cluster_masks_devices_and_serves_nobody_else():
    if atf.run_command_exit(f"{ALICE} unshare -Urm true"):
        pytest.skip("this machine allows no user namespaces")
    try:
        atf.run_command(f"{ALICE} batchyard up --dir c --cpus 2 --gpus 2 --constrain-devices", fatal=True)
        atf.make_bash_script("job", "srun sh -c 'id -u; cat c/dev/node1/gpu[01]' 2>&1")
        atf.run_command(f". c/env; {ALICE} sbatch -W --gpus=1 -o out job")
        assert Path("out").read_text().startswith("61101\ncat: c/dev/node1/gpu1: Permission denied\n")
        atf.run_command(f". c/env; {BOB} scontrol ping", fatal=True, xfail=True)
    finally:
        atf.run_command(f"{ALICE} batchyard down --dir c", fatal=True)
