"""Partitions and switches, through the commands."""

import getpass

import pytest

import atf

pytestmark = pytest.mark.usefixtures("empty_queue")


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("SelectTypeParameters", "CR_CPU_Memory,CR_Pack_Nodes")
    atf.require_config_parameter("TopologyPlugin", "topology/tree")
    atf.require_config_parameter("EnforcePartLimits", "ALL")
    atf.require_nodes(3, [("CPUs", 4), ("RealMemory", 1000)])
    (atf.cluster_path / "etc").mkdir(parents=True)
    (atf.cluster_path / "etc/topology.conf").write_text(
        "SwitchName=s1 Nodes=node1\nSwitchName=s2 Nodes=node[2-3]\nSwitchName=top Switches=s[1-2]\n"
    )
    partitions = {
        "main": {"Default": "YES", "MaxMemPerCPU": 100},
        "lab": {"AllowAccounts": "physics", "MaxTime": 1, "MaxNodes": 1},
    }
    atf.require_config_parameter("PartitionName", {name: {"Nodes": "ALL", **each} for name, each in partitions.items()})
    atf.require_slurm_running()


def output(command):
    return atf.run_command_output(command, fatal=True)


def test_tasks_know_their_switches():
    seen = output("srun -N2 sh -c 'echo $SLURM_TOPOLOGY_ADDR $SLURM_TOPOLOGY_ADDR_PATTERN'")
    assert sorted(seen.splitlines()) == ["top.s2.node2 switch.switch.node", "top.s2.node3 switch.switch.node"]


def test_a_node_is_moved_to_a_new_switch():
    output("scontrol update NodeName=switch{s1} Topology=default:top:s3")
    assert output("srun -w node1 printenv SLURM_TOPOLOGY_ADDR") == "top.s3.node1\n"
    assert output("scontrol show topology node=node1").splitlines() == [
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=node[1-3] Switches=s[1-3]",
        "SwitchName=s3 Level=0 LinkSpeed=0 Nodes=node1",
    ]
    assert "- switch: s3\n      nodes: node1\n" in output("scontrol show topoconf")


def test_a_job_stops_holding_out_when_it_is_told_to():
    job = atf.queue_job("-N3 --switches=1@60", "Resources")
    assert atf.get_job_parameter(job, "Switches") == "1@00:05:00"
    output(f"scontrol update JobId={job} Switches=2")
    atf.wait_for_job_state(job, "RUNNING", fatal=True)


def test_a_task_that_wants_more_memory_gets_more_cpus():
    assert output("srun --mem-per-cpu=250 printenv SLURM_CPUS_ON_NODE SLURM_MEM_PER_CPU") == "3\n84\n"
    assert atf.run_batch("-n2 --mem-per-cpu=150", "srun printenv SLURM_CPUS_PER_TASK") == "2\n2\n"


def test_steps_are_packed_unless_they_say_otherwise():
    steps = "for how in block block,nopack; do srun -n6 -m $how printenv SLURM_STEP_TASKS_PER_NODE | uniq; done"
    assert atf.run_batch("-N2 --exclusive", steps).split() == ["4,2", "3(x2)"]


def test_a_new_partition_shows_and_follows_its_keys():
    keys = "OverSubscribe=FORCE:2 MaxCPUsPerNode=1 OverTimeLimit=5 Alternate=main SelectTypeParameters=CR_SOCKET"
    output(f"scontrol create PartitionName=busy Nodes=node1 DefMemPerNode=1 {keys}")
    assert set(keys.split()) <= set(output("scontrol show partition busy").split())
    first, _ = atf.start_job("-p busy"), atf.start_job("-p busy")
    atf.queue_job("-p busy", "Resources")
    assert output(f"squeue -h -j {first} -o %h") == "YES\n"
    output("scontrol update PartitionName=busy AllocNodes=login[1-2]")
    assert output("sinfo -h -p busy -o '%h %B %S'") == "FORCE:2 1 login[1-2]\n"
    assert "AllocNodes" in atf.run_command_error("sbatch -p busy --wrap true")
    assert "not known" in atf.run_command_error("scontrol update PartitionName=busy SelectTypeParameters=CR_LLN")


def test_a_subaccount_is_let_in_and_a_qos_may_lift_limits():
    output("sacctmgr -i add account physics,art")
    output("sacctmgr -i add account optics parent=physics")
    output(f"sacctmgr -i add user {getpass.getuser()} account=optics,art")
    output("sacctmgr -i add qos free flags=PartitionTimeLimit,PartitionMaxNodes")
    for options, refusal in (("-A art", "account"), ("-A optics -t5", "time limit"), ("-A optics -n5", "Node count")):
        assert refusal in atf.run_command_error(f"sbatch -p lab {options} --wrap true")
    job = atf.get_job(atf.start_job("-p lab -A optics --qos=free -t5 -n5"))
    assert (job["TimeLimit"], str(job["NumNodes"])) == ("00:05:00", "2")
