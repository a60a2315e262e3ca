"""PMI: which steps get it, and that MPICH's ranks meet through it."""

import shutil
import sys
from pathlib import Path

import pytest

import atf

needs_mpich = pytest.mark.skipif(not shutil.which("mpicc.mpich"), reason="needs MPICH")
# Each rank prints the size of its world.
WORLD_SIZE = """
#include <mpi.h>
#include <stdio.h>
int main() {
    int size;
    MPI_Init(0, 0);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("%d\\n", size);
    return MPI_Finalize();
}
"""


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_nodes(2, [("CPUs", 2)])
    atf.require_slurm_running()


@pytest.fixture(scope="module")
def program():
    path = atf.module_tmp_path / "world_size"
    atf.run_command(f"mpicc.mpich -x c -o {path} -", input=WORLD_SIZE, fatal=True)
    return path


@pytest.fixture
def mpi_default():
    yield lambda value: atf.set_config_parameter("MpiDefault", value)
    atf.set_config_parameter("MpiDefault", None)


def words(command):
    return atf.run_command_output(command, fatal=True).split()


def pmi_variables(options):
    return {word.partition("=")[0] for word in words(f"srun -n2 {options} env") if word.startswith("PMI_")}


def test_ranks_meet_through_pmi():
    body = """
        ask() { echo "$1" >&$PMI_FD; read -r reply <&$PMI_FD; }
        ask "cmd=init pmi_version=1 pmi_subversion=1"
        ask "cmd=put kvsname=x key=k$PMI_RANK value=v$PMI_RANK"
        ask "cmd=barrier_in"
        ask "cmd=get kvsname=x key=k$(( (PMI_RANK + 1) % PMI_SIZE ))"; echo -n "${reply##*=} "
        ask "cmd=get kvsname=x key=PMI_process_mapping"; echo "${reply##*=}"
        ask "cmd=finalize"
    """
    atf.make_bash_script("rank", body)
    output = atf.run_command_output("srun --mpi=pmi2 -l -N2 -n3 ./rank", fatal=True)
    assert sorted(output.splitlines()) == [f"{n}: v{(n + 1) % 3} (vector,(0,1,2),(1,1,1))" for n in range(3)]


def test_a_rank_that_never_comes_ends_the_ranks_that_wait_for_it():
    atf.make_bash_script("rank", "[ $PMI_RANK = 1 ] && exit; echo cmd=barrier_in >&$PMI_FD; read -r <&$PMI_FD")
    assert "task 1 ended without finalizing MPI" in atf.run_command_error("srun --mpi=pmi2 -n2 ./rank", xfail=True)


def test_a_step_that_does_not_ask_has_no_pmi():
    assert pmi_variables("") == set()
    assert pmi_variables("--mpi=pmi2") == {"PMI_FD", "PMI_RANK", "PMI_SIZE", "PMI_JOBID"}


def test_the_option_beats_mpi_default(mpi_default):
    mpi_default("pmi2")
    assert "PMI_FD" in pmi_variables("")
    assert pmi_variables("--mpi=none") == set()


def test_a_step_keeps_the_user_s_pmi_settings_but_not_another_step_s():
    output = words("PMI_DEBUG=0 PMI_SIZE=9 srun env")
    assert [word for word in output if word.startswith("PMI_")] == ["PMI_DEBUG=0"]


def test_a_damaged_executable_fails_as_any_other():
    Path("damaged").write_bytes(b"\x7fELF\x02\x01" + b"\xff" * 200)
    Path("damaged").chmod(0o755)
    assert "Exec format error" in atf.run_command_error("srun ./damaged")


@needs_mpich
def test_a_command_linked_to_mpich_needs_no_option(program):
    assert words(f"srun -N2 {program}") == ["2", "2"]
    assert words(f"PATH={program.parent}:$PATH srun -n2 {program.name}") == ["2", "2"]
    assert words(f"srun -n2 --chdir={program.parent} ./{program.name}") == ["2", "2"]


@needs_mpich
def test_mpi_default_none_leaves_each_task_alone(program, mpi_default):
    mpi_default("none")
    assert words(f"srun -n2 {program}") == ["1", "1"]
    assert words(f"srun -n2 --mpi=pmi2 env {program}") == ["2", "2"]


@needs_mpich
def test_mpich_programs_that_a_task_starts_run_alone(program):
    Path("starter.py").write_text(f"import subprocess; subprocess.run(['{program}'], check=True)")
    assert words(f"srun -n2 {sys.executable} starter.py") == ["1", "1"]
    assert words(f"srun -n2 sh -c '{program} && {program}'") == ["1"] * 4
    assert words(f"srun -n2 sh -c '[ $SLURM_PROCID = 1 ] || {program}'") == ["1"]
