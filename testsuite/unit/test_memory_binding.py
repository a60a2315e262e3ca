"""--mem-bind: its value, and the NUMA nodes that it chooses on a made-up machine with three of them."""

import pytest

from batchyard.conf.values.memory_binding import format_memory_binding, parse_memory_binding
from batchyard.daemon.slurmstepd import memory_policy


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for numa_node, cpus in {0: (0, 1), 1: (2, 3), 4: (4, 5)}.items():
        for cpu in cpus:
            (tmp_path / f"node{numa_node}" / f"cpu{cpu}").mkdir(parents=True)
    monkeypatch.setattr(memory_policy, "NUMA_DIRECTORY", tmp_path)


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("no", "quiet,none"),
        ("V,Local", "verbose,local"),
        ("p,map_mem:0x10*2,3", "quiet,prefer,map_mem:16,16,3"),
        ("mask_mem=0x3,f0,verbose", "verbose,mask_mem:3,f0"),
        ("verbose,map_mem:1,2,rank", "verbose,rank"),
    ],
)
def test_a_value_reads_back_from_its_variable(text, canonical):
    binding = parse_memory_binding(text)
    assert format_memory_binding(binding) == canonical
    assert parse_memory_binding(canonical) == binding


@pytest.mark.parametrize(
    "text", ["near", "map_mem", "map_mem:", "map_mem:a", "map_mem:1024", "mask_mem:0", "local:1", "map_mem:1*9999"]
)
def test_a_bad_value_is_refused(text):
    with pytest.raises(ValueError, match=r"not|list|range"):
        parse_memory_binding(text)


@pytest.mark.parametrize(
    ("text", "by_task"),
    [
        ("none", [[], [], [], []]),
        ("local", [[0], [0, 1], [1], [1, 4]]),
        ("rank", [[0], [1], [4], [0]]),
        ("map_mem:4,1*2", [[4], [1], [1], [4]]),
        ("mask_mem:11,2", [[0, 4], [1], [0, 4], [1]]),
    ],
)
def test_each_task_s_numa_nodes(machine, text, by_task):
    binding = parse_memory_binding(text)
    assert [memory_policy.choose_numa_nodes(binding, task, {task, task + 1}) for task in range(4)] == by_task


def test_a_numa_node_that_is_not_there_is_refused(machine):
    with pytest.raises(OSError, match="NUMA node 2 does not exist"):
        memory_policy.choose_numa_nodes(parse_memory_binding("mask_mem:7"), 0, {0})
