"""Dependencies on jobs that only the store still knows."""

import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_nodes(1, [("CPUs", 4)])
    atf.require_slurm_running()


def test_a_dependency_on_tasks_that_have_left_memory():
    gate = atf.submit_job_sbatch("--hold --array=0-3 --wrap true", fatal=True)
    atf.run_command(f"scancel {gate}_[1-2]", fatal=True)  # whose record leaves memory at once
    cleanup = atf.submit_job_sbatch(f"-d afternotok:{gate}_2 --wrap true", fatal=True)
    paired = atf.submit_job_sbatch(f"--array=0-3 -d aftercorr:{gate} --wrap true", fatal=True)
    atf.wait_for_job_state(cleanup, "COMPLETED", fatal=True)
    atf.run_command(f"scontrol release {gate}", fatal=True)
    for task in (0, 3):
        atf.wait_for_job_state(f"{paired}_{task}", "COMPLETED", fatal=True)
    left = atf.run_command_output(f"squeue -h -j {paired} -o '%i %r %E'", fatal=True)
    assert left == f"{paired}_[1-2] DependencyNeverSatisfied aftercorr:{gate}(failed)\n"
