"""A node that has less than slurm.conf says."""

import psutil
import pytest

import atf

REAL = psutil.virtual_memory().total >> 20


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_nodes(1, [("NodeHostname", "elsewhere")])
    atf.require_slurm_running()


def claim(memory, cpus=1, parameters=None):
    atf.require_nodes(1, [("RealMemory", memory), ("CPUs", cpus)])
    atf.set_config_parameter("SlurmdParameters", parameters)


def wait_for_node(shown):
    atf.repeat_until(lambda: atf.run_command_output("sinfo -h -o %T/%E", quiet=True), f"{shown}\n".__eq__, fatal=True)


def test_a_slight_shortage_of_memory_or_any_of_cpus_is_only_a_warning():
    claim(REAL + 1, cpus=2000)
    for log in ("slurmctld.log", "slurmd-node1.log"):
        text = atf.wait_for_text(atf.cluster_path / "log" / log, "configured:2000")
        assert f"Low RealMemory (reported:{REAL} < configured:{REAL + 1})" in text
    atf.run_command("srun true", fatal=True)


@pytest.mark.parametrize("fix", [{"memory": REAL}, {"memory": 2 * REAL, "parameters": "config_overrides"}])
def test_a_real_shortage_drains_the_node_until_it_is_put_right(fix):
    claim(2 * REAL)
    job = atf.submit_job_sbatch("--wrap true", fatal=True)
    wait_for_node(f"inval/Low RealMemory (reported:{REAL} < configured:{2 * REAL})")
    assert atf.get_job_parameter(job, "JobState") == "PENDING"
    claim(**fix)
    atf.wait_for_job_state(job, "COMPLETED", fatal=True)
    wait_for_node("idle/none")


def test_the_share_of_memory_that_must_be_there_can_be_set():
    claim(REAL + 2)
    atf.set_config_parameter("SlurmctldParameters", "node_reg_mem_percent=100")
    wait_for_node(f"inval/Low RealMemory (reported:{REAL} < configured:{REAL + 2})")
    atf.set_config_parameter("SlurmctldParameters", None)
    wait_for_node("idle/none")


def test_an_administrator_s_drain_outlasts_a_shortage():
    atf.run_command("scontrol update NodeName=node1 State=DRAIN Reason=fans", fatal=True)
    claim(3 * REAL)
    atf.wait_for_text(
        atf.cluster_path / "log/slurmd-node1.log", f"host: Low RealMemory (reported:{REAL} < configured:{3 * REAL})"
    )
    claim(REAL)
    wait_for_node("drained/fans")
