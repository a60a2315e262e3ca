"""A node's transitions, and what the core makes of one that has rebooted, cannot launch, or has other devices."""

import contextlib
import itertools

import pytest
from msgspec.structs import replace
from simulation.rig import Rig

from batchyard.sched.lifecycle.node_transitions import IllegalNodeTransition, NodeTransition, transition, update_status
from batchyard.sched.model import node_reports
from batchyard.sched.model.job import Exit, JobSpec, JobState
from batchyard.sched.model.node import DeviceId, NodeFacts, PowerState
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.step import StepResult
from batchyard.sched.model.telemetry import GpuProcess


def on(node, request=None, **fields):
    return JobSpec(request=replace(request or ResourceRequest(), nodelist=(node,)), **fields)


def register(rig, node, incarnation="first", **facts):
    keys = tuple(key for name, key in rig.running if name == node)
    rig.handle(node_reports.NodeRegistered(node, NodeFacts(incarnation, start_time=1, **facts), keys))
    rig.wait(0)


@pytest.mark.parametrize(("policy", "down"), [(0, True), (1, True), (2, False)])
@pytest.mark.parametrize("was_silent", [False, True])
def test_a_rebooted_node_follows_return_to_service(policy, down, was_silent):
    rig = Rig(return_to_service=policy)
    register(rig, "a", "spool/boot")
    if was_silent:
        rig.silent.add("a")
        rig.wait(400)
    register(rig, "a", "spool/next boot")
    status = rig.cluster.node_table.nodes["a"].status
    assert (status.down, status.reason) == (down, "Node unexpectedly rebooted" if down else "")


def test_a_new_spool_is_no_reboot_and_a_one_machine_cluster_returns_after_one():
    rig = Rig()
    rig.config = replace(rig.config, nodes=(replace(rig.config.nodes[0], address="127.0.0.1"), *rig.config.nodes[1:]))
    rig.reconfigure()
    for node, second in (("a", "spool/next boot"), ("b", "new spool/boot")):
        register(rig, node, "spool/boot")
        register(rig, node, second)
        assert rig.cluster.node_table.nodes[node].usable


def test_a_job_that_a_broken_node_never_began_runs_elsewhere_even_under_no_requeue():
    rig = Rig(max_batch_requeue=0)
    job = rig.submit(JobSpec(requeue=False))
    node, key = next(iter(rig.running))
    del rig.running[node, key]
    rig.handle(
        node_reports.StepEnded(node, StepResult(key, Exit(1), lost=True, failure="no python", node_fault="no python"))
    )
    rig.wait(1)
    again = rig.cluster.jobs[job]
    assert again.state is JobState.RUNNING and again.nodes != [node]
    assert rig.cluster.node_table.nodes[node].status.reason == "no python"


def test_a_node_gets_no_job_until_those_whose_devices_have_moved_are_gone():
    def gpus_with_uuids(*uuids):
        return tuple(DeviceId("gpu", uuid) for uuid in uuids)

    rig = Rig()
    register(rig, "a", device_ids=gpus_with_uuids("w", "x", "y", "z"))
    kept, moved = (rig.submit(on("a", rig.gpus(1), requeue=False)) for _ in range(2))
    register(rig, "a", device_ids=gpus_with_uuids("w", "y", "x", "z"))
    waiting = rig.submit(on("a", rig.gpus(1)))
    rig.load()
    register(rig, "a", device_ids=gpus_with_uuids("w", "y", "x", "z"))
    assert [rig.cluster.jobs[job].state for job in (kept, moved, waiting)] == ["RUNNING", "NODE_FAIL", "PENDING"]
    rig.finish(moved)
    assert rig.cluster.jobs[waiting].state is JobState.RUNNING


def test_in_a_container_a_process_is_outside_use_only_if_it_was_there_without_a_job():
    rig = Rig()
    rig.submit(on("a", rig.gpus(1)))
    rig.handle(
        node_reports.GpuUtilizationMeasured("a", (), tuple(GpuProcess(at, 70 + at, in_container=True) for at in (0, 1)))
    )
    assert rig.cluster.node_table.nodes["a"].status.outside_use == {1: "process 71 of the host"}
    job = rig.submit(on("a", rig.gpus(1)))
    assert rig.cluster.jobs[job].placement[0].gres[0].indexes == (2,)


@pytest.mark.parametrize(
    "cause",
    [
        NodeTransition.POWER_UP,
        NodeTransition.BOOTED,
        NodeTransition.RESUME_TIMEOUT,
        NodeTransition.POWERED_DOWN,
        NodeTransition.TERMINATED,
    ],
)
def test_a_transition_that_a_running_node_cannot_make_is_an_error_and_changes_nothing(cause):
    rig = Rig()
    node = rig.cluster.node_table.nodes["a"]
    before = node.status
    with pytest.raises(IllegalNodeTransition, match=f"{cause.name} cannot happen to node a, which is on"):
        transition(rig.cluster, node, cause)
    assert node.status is before and not rig.cluster.effects


def test_every_transition_is_legal_in_some_power_state():
    legal = set()
    for cause, power in itertools.product(NodeTransition, PowerState):
        cluster = Rig().cluster
        node = cluster.node_table.nodes["a"]
        cluster.node_table.set_status(node, replace(node.status, power=power))
        with contextlib.suppress(IllegalNodeTransition):
            transition(cluster, node, cause)
            legal.add((cause, power, node.power))
    assert {cause for cause, _, _ in legal} == set(NodeTransition)
    assert {(before, after) for _, before, after in legal if before != after} == {
        ("off", "starting"),
        ("off", "on"),
        ("off", "stopping"),
        ("starting", "on"),
        ("starting", "off"),
        ("starting", "stopping"),
        ("on", "stopping"),
        ("stopping", "off"),
    }


@pytest.mark.parametrize("field", ["power", "down", "drain", "fail", "future"])
def test_only_a_transition_changes_a_node_s_state(field):
    cluster = Rig().cluster
    with pytest.raises(IllegalNodeTransition):
        update_status(cluster, cluster.node_table.nodes["a"], **{field: True})
