"""Which CPUs each task is bound to, on a node with two sockets of two cores of two threads."""

import pytest

from batchyard.conf.records import Settings
from batchyard.daemon.slurmstepd.binding import bind_tasks
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.sched.model.bitmaps import Bits
from batchyard.sched.model.resources import NodeAllocation, ResourceRequest, Resources
from batchyard.sched.model.step import StepSpec

NODE = NodeContext(
    "", Settings(task_plugins=("affinity",)), "", cpu_numbers=tuple(range(8)), cpus_per_core=2, cpus_per_socket=4
)


def bound(ntasks, cpu_bind="", spec=None, **request):
    """Each task's CPUs as digits, with a blank between two tasks."""
    allocation = NodeAllocation("a", ntasks, Resources(cpus=Bits(0xFF)))
    step = StepSpec(request=ResourceRequest(**request), **spec or {})
    bindings = bind_tasks(NODE, allocation, step, cpu_bind, ntasks)
    return " ".join("".join(map(str, sorted(binding.cpus or "-"))) for binding in bindings)


@pytest.mark.parametrize(
    ("over_sockets", "over_cores", "cpus_per_task", "expected"),
    [
        ("", "", 1, "0 4 2 6"),
        ("block", "", 1, "0 1 2 3"),
        ("block", "cyclic", 1, "0 2 1 3"),
        ("cyclic", "block", 1, "0 4 1 5"),
        ("", "", 2, "01 45 23 67"),
        ("block", "", 2, "01 23 45 67"),
        ("block", "fcyclic", 2, "02 13 46 57"),
        ("fcyclic", "", 2, "04 26 15 37"),
        ("fcyclic", "block", 2, "04 15 26 37"),
        ("", "", 3, "012 456"),
    ],
)
def test_the_levels_of_the_distribution(over_sockets, over_cores, cpus_per_task, expected):
    levels = {"socket_distribution": over_sockets, "core_distribution": over_cores}
    assert bound(len(expected.split()), "threads", levels, cpus_per_task=cpus_per_task) == expected


@pytest.mark.parametrize(
    ("ntasks", "expected"),
    [(2, "0123 4567"), (4, "01 45 23 67"), (8, "0 4 2 6 1 5 3 7"), (3, "01234567 01234567 01234567")],
)
def test_binding_is_automatic_where_the_tasks_match_the_sockets_cores_or_threads(ntasks, expected):
    assert bound(ntasks) == expected


def test_options_imply_a_binding_and_cpu_bind_beats_them_all():
    sockets = {"default_cpu_bind": "sockets"}
    assert bound(3, spec=sockets) == "0123 4567 0123"
    assert bound(3, spec=sockets, ntasks_per_core=1) == "01 45 23"
    assert bound(2, spec=sockets, threads_per_core=1, cpus_per_task=2) == "02 46"
    assert bound(2, "none", sockets, threads_per_core=1) == "- -"


def test_a_task_has_a_core_for_each_cpu_where_it_uses_one_thread_of_each():
    assert bound(1, "cores", threads_per_core=1, cpus_per_task=2) == "02"


def test_cpus_for_each_gpu_are_divided_among_the_tasks():
    assert bound(2, "threads", cpus_per_gpu=4) == "0123 4567"


@pytest.mark.parametrize(
    ("cpu_bind", "expected"), [("map_ldom:1,0", "4567 0123"), ("mask_ldom:0x3,2", "01234567 4567")]
)
def test_numa_domains_can_be_listed(cpu_bind, expected):
    assert bound(2, cpu_bind) == expected
