"""How a task's devices are named to it, and how its share of a GPU caps its allocators."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchyard.conf.records import Device
from batchyard.sched.model import memory_fraction
from batchyard.sched.model.environment import device_variables, global_ids
from batchyard.sched.model.resources import GpuFraction

JAX, JAX_NEWER, PYTORCH = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION", "PYTORCH_ALLOC_CONF"


def gpu(index, uuid="", flag="nvidia_gpu_env"):
    return Device("gpu", index=index, uuid=uuid, flags=(flag,))


def whole(*positions):
    return [GpuFraction(position, "gpu", 1) for position in positions]


def test_global_ids_are_the_maker_s_numbers_unless_those_repeat():
    assert global_ids([gpu(3), gpu(1), gpu(2)], whole(0, 1)) == "1,3"
    assert global_ids([gpu(0), gpu(1), gpu(0, flag="amd_gpu_env")], whole(2)) == "2"


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ([gpu(1), gpu(2)], "1"),  # GPU 0 is not in the conf, so it is not denied
        ([gpu(1, "GPU-b"), gpu(2, "GPU-c")], "GPU-c"),
        ([gpu(0, "GPU-a"), gpu(1, "GPU-b")], "0"),
    ],
)
def test_under_confinement_the_second_of_two_gpus_is_still_the_one_named(node, expected):
    assert device_variables(node, whole(1), denied=node[:1])["CUDA_VISIBLE_DEVICES"] == expected


def test_a_node_without_devices_sets_no_variable():
    assert device_variables([], []) == {}


def test_the_cap_is_the_smallest_share_less_the_memory_of_a_context():
    node = [Device("gpu", memory=16384)] * 2
    assert memory_fraction.allocator_fraction(node, {0: 1, 1: 0.5}) == 0.5 - 512 / 16384
    assert memory_fraction.allocator_fraction(node, {0: 0.02}) == 0.01
    assert memory_fraction.allocator_fraction(node, {0: 1}) is None


def test_a_smaller_cap_of_the_user_s_stays_and_jax_gets_only_one_of_its_two_variables():
    own = {JAX_NEWER: ".1", PYTORCH: "per_process_memory_fraction:0.2,backend:native"}
    capped = memory_fraction.apply(own, 0.5)
    assert own.items() <= capped.items()
    assert JAX not in capped


def test_a_value_that_the_job_set_itself_outlives_the_cap():
    assert memory_fraction.undo(memory_fraction.apply({}, 0.5) | {JAX: "0.3"}) == {JAX: "0.3"}


VALUES = st.sampled_from(["", "0.1", "0.95", "junk", "backend:native,", "per_process_memory_fraction:0.9,a:[1:2,3:4]"])


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from([JAX, JAX_NEWER, PYTORCH, "OTHER"]), VALUES), st.floats(1e-6, 0.999))
def test_undoing_a_cap_gives_the_user_s_environment(own, fraction):
    assert memory_fraction.undo(memory_fraction.apply(own, fraction)) == own
