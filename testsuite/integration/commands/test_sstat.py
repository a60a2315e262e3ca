"""sstat on a running cluster."""

import sys

import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def job():
    """Its step holds 64 MiB."""
    atf.require_slurm_running()
    program = "import time; held = b'x' * (64 << 20); print(flush=True); time.sleep(600)"
    atf.make_bash_script("job.sh", f'srun {sys.executable} -c "{program}"')
    job = atf.submit_job_sbatch("-o job.out job.sh", fatal=True)
    atf.wait_for_text("job.out")
    return job


def test_memory_is_measured_on_demand(job):
    output = atf.run_command_output(f"sstat -nP --noconvert -o JobID,MaxRSSNode,MaxRSS -j {job}", fatal=True)
    step, node, size = output.strip().split("|")
    assert (step, node) == (f"{job}.0", "node1")
    assert int(size) >= 64 << 20


def test_all_steps(job):
    assert atf.run_command_output(f"sstat -anP -o JobID {job}", fatal=True).split() == [f"{job}.batch", f"{job}.0"]


def test_jobs_without_steps():
    held = atf.submit_job_sbatch("-H --wrap true", fatal=True)
    assert atf.run_command_error(f"sstat -j {held},9999").splitlines() == [
        f"sstat: error: No steps running for JobId={held}",
        "sstat: error: couldn't get steps for JobId=9999",
    ]
