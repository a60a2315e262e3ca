"""MPICH and Open MPI, each under the launchers that docs/user/mpi.md gives for it.

The programs go by Debian's full names, since a plain `mpicc` or `mpirun` may be either's.
"""

import shutil

import pytest
from outside.tools import PROGRAMS, wait_for_empty_queue

import atf

pytestmark = pytest.mark.usefixtures("virtual_cluster", "empty_queue")

# Open MPI leaves loopback out unless it is named. The virtual nodes have more CPUs than the machine may.
OPEN_MPI_OPTIONS = (
    "--allow-run-as-root --bind-to none --mca mpi_yield_when_idle 1"
    " --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
)
LAUNCHERS = [
    pytest.param("mpicc.mpich", "srun", id="MPICH under srun"),
    # Without -genvnone, every rank would get the batch script's SLURMD_NODENAME.
    pytest.param("mpicc.mpich", "mpiexec.mpich -genvnone", id="MPICH under mpiexec"),
    pytest.param("mpicc.openmpi", f"mpirun.openmpi {OPEN_MPI_OPTIONS}", id="Open MPI under mpirun"),
]


@pytest.fixture
def program(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    atf.run_command(f"{compiler} -o ranks {PROGRAMS}/ranks.c", fatal=True)
    return "./ranks"


@pytest.mark.parametrize(("compiler", "launcher"), LAUNCHERS)
def test_the_ranks_of_a_batch_job_meet_across_its_nodes(program, launcher):
    assert atf.run_batch("-N2 --ntasks-per-node=2", f"{launcher} {program}") == "node1\nnode1\nnode2\nnode2\n"


@pytest.mark.parametrize(("compiler", "launcher"), LAUNCHERS)
def test_the_ranks_meet_under_salloc(program, launcher):
    output = atf.run_command_output(f"salloc -N2 -n2 {launcher} {program}", fatal=True)
    assert output == "node1\nnode2\n"


@pytest.mark.parametrize(("compiler", "launcher"), LAUNCHERS)
def test_a_rank_that_aborts_fails_the_job_and_frees_its_nodes(program, launcher):
    job_id = atf.submit_job_sbatch(f"-N2 -n2 --wrap '{launcher} {program} 7'", fatal=True)
    atf.wait_for_job_state(job_id, "FAILED", fatal=True)
    wait_for_empty_queue()
