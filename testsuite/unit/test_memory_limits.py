"""From cgroup.conf and an allocation to the kernel's limits."""

import pytest

from batchyard.conf.records import CgroupConf
from batchyard.daemon.slurmstepd.containment.cgroups import V1, V2
from batchyard.daemon.slurmstepd.containment.confinement import memory_limit_files

BOTH = {"constrain_ram_space": True, "constrain_swap_space": True}


@pytest.mark.parametrize(
    ("keys", "allocated", "ram", "with_swap"),
    [
        ({"constrain_ram_space": True}, 200, 200, None),
        (BOTH, 200, 200, 200),
        (BOTH | {"allowed_ram_space": 101.5, "allowed_swap_space": 50}, 200, 203, 303),
        (BOTH | {"allowed_ram_space": 200, "max_ram_percent": 90}, 600, 900, 1000),
        (BOTH | {"allowed_swap_space": 100, "max_swap_percent": 30}, 200, 200, 300),
        (BOTH | {"max_swap_percent": 10}, 200, 100, 100),
        (BOTH | {"max_ram_percent": 80}, 0, 800, 1000),
        (BOTH, 1, 30, 30),
        (BOTH | {"min_ram_space": 64}, 1, 64, 64),
        ({"constrain_swap_space": True, "allowed_ram_space": 10, "allowed_swap_space": 50}, 200, 300, 300),
    ],
)
def test_limits_on_a_node_of_1000_mib(keys, allocated, ram, with_swap):
    v1, v2 = (memory_limit_files(version, CgroupConf(**keys), allocated, 1000) for version in (V1, V2))
    assert v1["memory.limit_in_bytes"] == v2["memory.max"] == ram << 20
    assert v1.get("memory.memsw.limit_in_bytes") == (with_swap and with_swap << 20)
    assert v2.get("memory.swap.max") == (with_swap and (with_swap - ram) << 20)


def test_swappiness_needs_v1_and_a_limit_on_swap():
    assert memory_limit_files(V1, CgroupConf(**BOTH, memory_swappiness=0), 1, 1)["memory.swappiness"] == 0
    assert "memory.swappiness" not in memory_limit_files(V2, CgroupConf(**BOTH, memory_swappiness=0), 1, 1)
    assert "memory.swappiness" not in memory_limit_files(
        V1, CgroupConf(constrain_ram_space=True, memory_swappiness=0), 1, 1
    )
