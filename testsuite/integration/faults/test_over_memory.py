"""JobAcctGatherParams=OverMemoryKill, which needs neither root nor a cgroup."""

import sys
from pathlib import Path

import pytest

import atf

HOG = f"{sys.executable} -c 'import time; held = b\"x\" * (90 << 20); time.sleep(600)'"
FORKS = """
import os, time
held = b"x" * (40 << 20)
for _ in range(3):
    os.fork()
while not os.path.exists("gate"):
    time.sleep(0.1)
"""


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("SelectTypeParameters", "CR_CPU_Memory")
    atf.require_config_parameter("JobAcctGatherParams", "OverMemoryKill")
    atf.require_config_parameter("JobAcctGatherFrequency", 1)
    atf.require_nodes(2, [("CPUs", 2), ("RealMemory", 500)])
    atf.require_slurm_running()


def outcome(job):
    return atf.run_command_output(f"sacct -nP -j {job} -o State,ExitCode", fatal=True).split()


def test_a_script_is_ended_for_what_its_orphans_hold_and_not_for_pages_that_they_share():
    Path("forks.py").write_text(FORKS)
    modest = atf.submit_job_sbatch(f"--mem=120 -o modest --wrap '{sys.executable} forks.py'", fatal=True)
    atf.wait_for_job_state(modest, "RUNNING", fatal=True)
    atf.make_bash_script("job", f"(setsid {HOG} &); (setsid {HOG} &); sleep 600")
    job = int(atf.run_command_output("sbatch --parsable -W --mem=150 -o out job"))
    assert outcome(job) == ["OUT_OF_MEMORY|0:125"] * 2 and atf.get_job_parameter(job, "Reason") == "OutOfMemory"
    said = Path("out").read_text()
    assert f"StepId={job}.batch exceeded memory limit (" in said and f" > {150 << 20}), being killed" in said
    Path("gate").touch()
    atf.wait_for_job_state(modest, "COMPLETED", fatal=True)


def test_a_job_s_steps_count_together():
    atf.make_bash_script("job", f"srun --overlap {HOG} & {HOG}")
    job = int(atf.run_command_output("sbatch --parsable -W --mem=180 -o out job"))
    assert outcome(job)[0] == "OUT_OF_MEMORY|0:125" and f"JobId={job} exceeded memory limit" in Path("out").read_text()


def test_a_step_is_ended_on_all_its_nodes():
    atf.make_bash_script("task", f"[ $SLURM_PROCID = 1 ] && echo $SLURM_JOB_ID && exec {HOG}; exec sleep 600")
    result = atf.run_command("srun -N2 --mem=50 ./task")
    assert result["exit_code"] == 253 and result["stderr"].count("Exceeded job memory limit") == 1
    atf.wait_for_job_state(int(result["stdout"]), "OUT_OF_MEMORY", fatal=True)
