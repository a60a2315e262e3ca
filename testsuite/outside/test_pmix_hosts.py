"""Open MPI under `srun --mpi=pmix`, on two hosts that are network namespaces."""

import shutil

import pytest
from integration.clusters import test_hosts
from integration.clusters.test_hosts import LOGIN, NODE1
from outside.tools import PROGRAMS

import atf

pytestmark = [
    test_hosts.pytestmark,
    pytest.mark.skipif(not shutil.which("mpicc.openmpi"), reason="needs mpicc.openmpi"),
]
hosts = test_hosts.setup  # the fixture that makes the hosts, and starts their daemons

# The hosts have more CPUs than the machine may.
SRUN = "env OMPI_MCA_mpi_yield_when_idle=1 srun --mpi=pmix"


@pytest.fixture(scope="module")
def ring():
    path = atf.module_tmp_path / "ring"
    atf.run_command(f"mpicc.openmpi -o {path} {PROGRAMS}/ring.c", fatal=True)
    return path


@pytest.mark.parametrize("host", [LOGIN, NODE1], ids=["from a login host", "from a node"])
def test_a_token_goes_around_the_ranks_of_two_hosts(host, ring):
    assert host.output(f"{SRUN} -N2 -n4 {ring}") == "4 ranks: node1 node1 node2 node2\n"


def test_the_components_of_a_step_on_two_hosts_make_one_world(ring):
    assert LOGIN.output(f"{SRUN} -wnode2 -n2 {ring} : -wnode1 {ring}") == "3 ranks: node2 node2 node1\n"


def test_an_abort_on_one_host_ends_the_ranks_on_the_other(ring):
    assert LOGIN.run(f"{SRUN} -N2 -n4 {ring} abort")["exit_code"] == 7
