"""Changes to a partition, as `scontrol update` makes them."""

import pytest

from batchyard.conf.files.partitions import update_partition
from batchyard.conf.records import PartitionConf

NODES = ["n1", "n2", "n3"]


def updated(*changes):
    partition = PartitionConf("p")
    for values in changes:
        partition = update_partition(partition, values, NODES)
    return partition


def test_a_new_partition_shows_its_defaults():
    shown = dict(updated({}).shown)
    wanted = {"AllowGroups": "ALL", "DefaultTime": "NONE", "Nodes": "(null)", "DefMemPerNode": "UNLIMITED"}
    assert wanted.items() <= shown.items()
    assert not shown.keys() & {"DenyAccounts", "DefMemPerCPU", "Priority"}


def test_changes_add_up():
    partition = updated({"maxtime": "1-0", "GRACETIME": "5"}, {"state": "drain", "Priority": "7"})
    assert (partition.max_time, partition.state, partition.priority_tier) == (86400, "DRAIN", 7)
    wanted = {"MaxTime": "1-00:00:00", "GraceTime": "5", "State": "DRAIN", "PriorityJobFactor": "7"}
    assert wanted.items() <= dict(partition.shown).items()


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ({"Nodes": "all"}, "n[1-3]"),
        ({"Nodes": ""}, "(null)"),
        ({"nodes+": "n1"}, "n[1-2]"),
        ({"Nodes-": "n2", "Nodes+": "n3"}, "n3"),
        ({"Nodes": "+n[1,3],-n2"}, "n[1,3]"),
    ],
)
def test_nodes(values, shown):
    assert dict(updated({"Nodes": "n2"}, values).shown)["Nodes"] == shown


def test_one_memory_default_replaces_the_other():
    partition = updated({"DefMemPerNode": "100"}, {"DefMemPerCPU": "5"})
    assert (partition.default_mem_per_cpu, partition.default_mem_per_node) == (5, None)
    assert "DefMemPerNode" not in dict(partition.shown)


def test_job_defaults():
    partition = updated({"JobDefaults": "DefMemPerGPU=9"}, {"JobDefaults": "defcpupergpu=2"})
    assert (partition.default_cpus_per_gpu, partition.default_mem_per_gpu) == (2, None)
    assert dict(partition.shown)["JobDefaults"] == "DefCpuPerGPU=2"


def test_exclusivity():
    assert updated({"OverSubscribe": "exclusive"}).exclusive == "NODE"
    assert updated({"OverSubscribe": "exclusive"}, {"OverSubscribe": "no"}).exclusive == "NO"
    assert updated({"ExclusiveUser": "yes"}, {"OverSubscribe": "no"}).exclusive == "USER"


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"MaxTim": "1"}, "did you mean MaxTime"),
        ({"MaxTime": "2h"}, "write 2:00:00"),
        ({"Nodes": "n4"}, "no node n4"),
        ({"JobDefaults": "Colour=1"}, "not known"),
    ],
)
def test_refusals(values, cause):
    with pytest.raises(ValueError, match=cause):
        updated(values)
