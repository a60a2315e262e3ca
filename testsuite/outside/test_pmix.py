"""Open MPI under `srun --mpi=pmix` on a virtual cluster, and MPICH in a heterogeneous step."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from outside.tools import PROGRAMS

import atf

pytestmark = pytest.mark.usefixtures("virtual_cluster", "empty_queue")

# Open MPI leaves loopback out unless it is named. The virtual nodes have more CPUs than the machine may.
SRUN = "OMPI_MCA_btl_tcp_if_include=lo OMPI_MCA_mpi_yield_when_idle=1 srun --mpi=pmix"
SERVER = "batchyard.daemon.slurmstepd.pmix.server"


def compile_ring(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    path = atf.module_tmp_path / f"ring-{compiler}"
    atf.run_command(f"{compiler} -o {path} {PROGRAMS}/ring.c", fatal=True)
    return path


@pytest.fixture(scope="module")
def ring(virtual_cluster):
    return compile_ring("mpicc.openmpi")


def servers():
    """This cluster's PMIx servers."""
    found = [each for each in psutil.process_iter(["cmdline"]) if SERVER in (each.info["cmdline"] or ())]
    return [each for each in found if str(atf.cluster_path) in each.parent().cmdline()[-1]]


def test_the_list_of_types_has_pmix(ring):
    assert "\tpmix\nspecific pmix plugin versions available: pmix_v" in atf.run_command_output("srun --mpi=list")


def test_a_token_goes_around_the_ranks(ring):
    output = atf.run_command_output(f"{SRUN} -N2 --ntasks-per-node=2 -m cyclic {ring}", fatal=True)
    assert output == "4 ranks: node1 node2 node1 node2\n"


def test_a_rank_fetches_another_node_s_address_when_it_needs_it(ring):
    on_demand = "OMPI_MCA_pmix_base_async_modex=1 OMPI_MCA_pmix_base_collect_data=0"
    assert atf.run_command_output(f"{on_demand} {SRUN} -N2 {ring}", fatal=True) == "2 ranks: node1 node2\n"


def test_components_that_share_a_node_make_one_world(ring):
    output = atf.run_command_output(f"{SRUN} -wnode1 -n2 {ring} : -wnode1 -n2 {ring} : -wnode2 {ring}", fatal=True)
    assert output == "5 ranks: node1 node1 node1 node1 node2\n"


def test_mpich_makes_one_world_of_components_too():
    ring = compile_ring("mpicc.mpich")
    output = atf.run_command_output(f"srun -wnode1 -n2 {ring} : -wnode1 -n2 {ring} : -wnode2 {ring}", fatal=True)
    assert output == "5 ranks: node1 node1 node1 node1 node2\n"


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("exec {ring} abort", 7, "task 2 aborted the MPI job"),
        ("exec {ring} kill", 143, "task 2: Killed"),
        ("exec {ring} exit", 143, "task 2 ended without finalizing MPI"),
        ("test $SLURM_PROCID = 1 || exec {ring}", 143, "task 1 ended without finalizing MPI"),
    ],
)
def test_a_rank_that_leaves_ends_the_step_and_nothing_stays(ring, command, status, message):
    atf.make_bash_script("task", "echo $PMIX_SERVER_TMPDIR; " + command.format(ring=ring))
    result = atf.run_command(f"{SRUN} -N2 -n3 ./task")
    assert message in result["stderr"]
    assert result["exit_code"] == status
    directories = set(result["stdout"].split())
    assert len(directories) == 2 and not any(map(os.path.exists, directories))
    assert servers() == []


def test_a_lost_supervisor_leaves_no_server_and_no_files(ring):
    command = f"{SRUN} sh -c 'echo $PPID $PMIX_SERVER_TMPDIR; exec sleep 600'"
    with subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, text=True) as srun:
        supervisor, directory = srun.stdout.readline().split()
        [server] = servers()
        assert os.path.isdir(directory)
        os.kill(int(supervisor), signal.SIGKILL)
        assert srun.wait() != 0
    atf.repeat_until(lambda: os.path.exists(directory), lambda exists: not exists, fatal=True)
    assert not server.is_running()


def test_a_step_inside_a_rank_inherits_nothing_that_leads_to_its_server(ring):
    output = atf.run_command_output(f"PMIX_MCA_psec=native {SRUN} srun --overlap --mpi=none env", fatal=True)
    assert [line for line in output.splitlines() if line.startswith("PMIX_")] == ["PMIX_MCA_psec=native"]
    assert "backing_directory" not in output


@pytest.mark.skipif(os.getuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_the_server_is_a_process_of_the_job_s_user(ring):
    atf.require_other_users()
    atf.make_bash_script("task", f"stat -c %u /proc/$(echo $PMIX_SERVER_URI2 | grep -Po '(?<=server.)[0-9]+'); {ring}")
    nameless_user = "setpriv --reuid=61101 --regid=61101 --clear-groups env HOME=$PWD"
    assert atf.run_command_output(f"{nameless_user} {SRUN} ./task", fatal=True) == "61101\n1 ranks: node1\n"


def test_another_version_of_libpmix_is_refused_in_one_line(ring):
    [line] = atf.run_command_error("srun --mpi=pmix_v99 true", xfail=True, fatal=True).splitlines()
    assert line.endswith("and not for pmix_v99")


def test_a_node_without_libpmix_says_so_in_one_line(monkeypatch):
    Path("libpmix.so.2").touch()  # which cannot be loaded, and hides the real one
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd())
    atf.run_command("batchyard up --dir bare --conf MpiDefault=pmix", fatal=True)
    try:
        [line] = atf.run_command_error(". bare/env; srun true", xfail=True, fatal=True).splitlines()
        assert line.endswith("libpmix.so.2 is not installed there")
        assert "pmix" not in atf.run_command_output(". bare/env; srun --mpi=list", fatal=True)
        atf.run_command(". bare/env; srun --mpi=none true", fatal=True)
    finally:
        atf.run_command("batchyard down --dir bare", fatal=True)
