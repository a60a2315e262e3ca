"""Power saving and dynamic nodes."""

import json

import pytest
from simulation.accounting_rig import ANN
from simulation.cloud_rig import CloudRig
from simulation.rig import ROOT

from batchyard.conf.records import Device, Hardware, NodeConf
from batchyard.sched.model import calls, elastic
from batchyard.sched.model.job import JobRef, JobSpec, JobState
from batchyard.sched.model.reasons import PendingReason
from batchyard.sched.model.replies import Done

CLOUD = """\
ResumeProgram=/up
SuspendProgram=/down
ResumeFailProgram=/failed
SuspendTime=100
SuspendTimeout=30
ResumeTimeout=60
NodeName=c[1-4] CPUs=2 State=CLOUD Features=a,b,fixed
"""
OFF = "IDLE+CLOUD+POWERED_DOWN"


def power_up(rig, *names):
    rig.update(*names, state="POWER_UP")
    rig.wait(2)
    rig.boot(*names)
    rig.programs_run()


def test_a_job_powers_its_nodes_up_and_they_are_suspended_again():
    rig = CloudRig(CLOUD + "Prolog=/prolog\n")
    job = rig.job(min_nodes=2, time_limit=60, extra="hello")
    assert (job.shown_state, rig.state("c1")) == ("CONFIGURING", "MIXED+CLOUD+POWERED_DOWN")
    rig.wait(50)
    resumed = json.loads(rig.programs[0].resume_file)
    assert (resumed["all_nodes_resume"], resumed["jobs"][0]["extra"]) == ("c[1-2]", "hello")
    assert rig.programs_run() == ["/up c[1-2]"] and rig.state("c1") == "MIXED+CLOUD+POWERING_UP"
    rig.restart()
    rig.boot("c1", hostname="vm7", instance_id="i-7")
    assert not rig.running
    rig.boot("c2")
    job = rig.cluster.jobs[job.id]
    assert (job.shown_state, job.reason) == ("RUNNING", "Prolog") and job.time_limit_end > rig.now + 55
    status = rig.cluster.node_table.nodes["c1"].status
    assert (status.hostname, status.instance_id) == ("vm7", "i-7")
    rig.finish(job.id)
    rig.wait(99)
    assert (rig.programs_run(), rig.state("c1")) == ([], "IDLE+CLOUD")
    rig.wait(2)
    assert (rig.programs_run(), rig.state("c1")) == (["/down c[1-2]"], "IDLE+CLOUD+POWERING_DOWN")
    assert rig.job().nodes == ["c3"]
    rig.wait(30)
    rig.restart()  # the old daemon is still there, which is no news
    assert rig.state("c1") == OFF and not rig.cluster.node_table.nodes["c1"].status.instance_id


def test_nodes_that_are_up_come_first():
    rig = CloudRig(CLOUD)
    power_up(rig, "c3")
    rig.update("c2", state="POWER_UP")
    rig.wait(2)
    assert [rig.job(cpus_per_task=2).nodes for _ in range(3)] == [["c3"], ["c2"], ["c1"]]


@pytest.mark.parametrize(
    ("line", "requeue", "state"),
    [
        ("", True, "CONFIGURING"),
        ("", False, "NODE_FAIL"),
        ("SchedulerParameters=requeue_on_resume_failure\n", False, "CONFIGURING"),
    ],
)
def test_a_node_that_does_not_come_up_is_down(line, requeue, state):
    rig = CloudRig(CLOUD + "Epilog=/epilog\n" + line)
    (accepted,) = rig.call(calls.SubmitJob(b"token", JobSpec(requeue=requeue)))
    rig.cluster.jobs[accepted.job].payload = (b"script",)
    rig.wait(63)
    assert rig.programs_run()[:2] == ["/up c1", "/failed c1"] and rig.state("c1") == "DOWN+CLOUD+POWERED_DOWN"
    assert rig.cluster.jobs[accepted.job].shown_state == state and not rig.running


def test_a_job_that_is_cancelled_while_it_configures_is_over_at_once():
    rig = CloudRig(CLOUD + "Epilog=/epilog\n")
    job = rig.job()
    rig.call(calls.KillJobs((JobRef(job.id),)))
    rig.wait(5)
    assert job.finished and job.shown_state == "CANCELLED" and (rig.programs_run(), rig.state("c1")) == ([], OFF)


def test_the_ways_to_power_down():
    rig = CloudRig(CLOUD + "SchedulerParameters=requeue_delay=20\n")
    power_up(rig, "c1", "c2", "c3")
    jobs = [rig.job(nodelist=(name,)) for name in ("c1", "c2", "c3")]
    for name, manner in (("c1", ""), ("c2", "_ASAP"), ("c3", "_FORCE")):
        rig.update(name, state=f"POWER_DOWN{manner}", reason="why")
    assert [rig.state(name) for name in ("c1", "c2", "c3")] == [
        "MIXED+CLOUD+POWER_DOWN",
        "MIXED+CLOUD+DRAIN+POWER_DOWN",
        "IDLE+CLOUD+COMPLETING+POWER_DOWN",
    ]
    assert rig.job(nodelist=("c2",)).state is JobState.PENDING
    for job in jobs:
        rig.finish(job.id)
    rig.wait(3)
    assert rig.programs_run() == ["/down c[1-3]"] and rig.reason(jobs[2]) == "BeginTime"
    rig.update("c3", state="RESUME")
    assert rig.state("c3") == OFF
    rig.wait(20)
    assert rig.programs_run() == ["/up c3"]


@pytest.mark.parametrize(
    ("line", "down"),
    [
        ("SuspendExcNodes=c[1-2]", "c[3-4]"),
        ("SuspendExcNodes=c[1-3]:1,c4", "c[2-3]"),
        ("NodeSet=some Nodes=c2\nSuspendExcNodes=some", "c[1,3-4]"),
        ("PartitionName=kept Nodes=c[2-4]\nSuspendExcParts=kept", "c1"),
        ("SuspendExcStates=drain", "c[1-3]"),
        (
            "PartitionName=long Nodes=c[1-2] SuspendTime=INFINITE\nPartitionName=short Nodes=c[2-3] SuspendTime=5",
            "c3 c4",
        ),
    ],
)
def test_exclusions(line, down):
    rig = CloudRig(f"{CLOUD}{line}\n")
    power_up(rig, "c1", "c2", "c3", "c4")
    rig.update("c4", state="DRAIN", reason="broken")
    rig.wait(500)
    assert " ".join(each.split()[1] for each in rig.programs_run()) == down


def test_exclusions_change_by_command_until_the_conf_is_read():
    rig = CloudRig(CLOUD)
    power_up(rig, "c1", "c2", "c3")
    for values in ({"SuspendExcNodes": "c[1-2]"}, {"SuspendExcNodes+": "c3"}, {"SuspendExcNodes-": "c2"}):
        assert rig.call(elastic.UpdateSuspendExclusions(values)) == [Done()]
    assert ("SuspendExcNodes", "c[1,3]") in rig.cluster.config.shown
    rig.change(CLOUD + "ReconfigFlags=KeepPowerSaveSettings\n")
    rig.wait(200)
    assert rig.programs_run() == ["/down c2"]
    rig.change(CLOUD)
    rig.wait(3)
    assert rig.programs_run() == ["/down c[1,3]"]


def test_a_node_has_its_own_time_and_a_partition_may_want_none():
    rig = CloudRig(CLOUD + "NodeName=own SuspendTime=7\nPartitionName=once Nodes=c1 PowerDownOnIdle=YES\n")
    assert rig.programs_run() == ["/down own"]
    power_up(rig, "c1")
    rig.finish(rig.job(partitions=("once",)).id)
    rig.wait(2)
    assert rig.programs_run() == ["/down c1"]


def test_the_rate_and_max_powered_nodes_hold():
    rig = CloudRig(CLOUD + "ResumeRate=2\nSlurmctldParameters=max_powered_nodes=3\n")
    wide, *jobs = [rig.job(min_nodes=4), *(rig.job(cpus_per_task=2) for _ in range(4))]
    rig.wait(29)
    assert rig.programs_run() == ["/up c[1-2]"]
    assert rig.reason(wide) == PendingReason.MAX_POWERED_UP_NODES
    assert jobs[3].state is JobState.PENDING
    rig.wait(5)
    assert rig.programs_run() == ["/up c3"] and "max_powered_nodes" in rig.update("c4", state="POWER_UP")


def test_power_actions():
    actions = 'PowerAction=cold Program="/cold -x"\nPowerAction=halt Location=slurmd Program="/halt now"\n'
    rig = CloudRig(CLOUD + actions + "SuspendProgram=halt\n")
    assert "no PowerAction halt" in rig.update("c1", state="POWER_UP", action="halt")
    rig.update("c1", state="POWER_UP", action="cold")
    rig.wait(2)
    rig.boot("c1")
    rig.wait(102)
    assert rig.programs_run() == ["/cold -x c1", "/halt now c1"]
    assert "no SuspendProgram" in CloudRig("NodeName=plain\n").update("plain", state="POWER_DOWN")


def test_changeable_features_are_fixed_while_a_node_is_up():
    rig = CloudRig(CLOUD + "NodeFeaturesPlugins=node_features/helpers\n", helpers="Feature=a,b Helper=/bin/true\n")
    first = rig.job(constraint="a")
    rig.boot("c1")
    assert rig.job(constraint="b").nodes == ["c2"] and rig.job(constraint="a&fixed").nodes == first.nodes
    node = rig.cluster.node_table.nodes["c1"]
    assert node.conf.active_features(node.status.active_features) == ("a", "fixed")


def test_dynamic_nodes_join_their_partitions_and_are_kept():
    rig = CloudRig("MaxNodeCount=4\nNodeName=head\nNodeSet=fast Feature=f\nPartitionName=fast Nodes=fast\n")

    def create(names, **keys):
        return getattr(rig.call(elastic.CreateNodes((("NodeName", names), *keys.items())))[0], "detail", "")

    assert "State=CLOUD" in create("d1") and "already" in create("head", State="CLOUD")
    assert "CPUs" in create("d1", CPUs="x") and "MaxNodeCount" in create("d[1-4]", State="CLOUD")
    assert create("d[1-2]", State="FUTURE", Feature="f", CPUs="4") == ""
    own = NodeConf("z", "z", "z", hardware=Hardware(2, sockets=2))
    rig.boot("z", definition=own)
    rig.boot("late", definition=own)
    del rig.daemons["late"]
    rig.restart()
    assert {name: each.nodes for name, each in rig.cluster.node_table.partitions.items()} == {
        "main": ("d1", "d2", "head", "z"),
        "fast": ("d1", "d2"),
    }
    job = rig.job(partitions=("fast",))
    rig.boot("d1")
    assert (rig.state("d1"), job.state) == ("FUTURE+DYNAMIC_NORM", JobState.PENDING)
    rig.update("d1", state="RESUME")
    assert job.nodes == ["d1"]
    for name, caller, words in [("d1", ROOT, "job 1"), ("head", ROOT, "slurm.conf"), ("z", ANN, "only root")]:
        assert words in rig.call(elastic.DeleteNodes((name,)), caller)[0].detail
    rig.call(elastic.DeleteNodes(("z", "d2")))
    del rig.daemons["z"]
    rig.restart()
    assert rig.cluster.node_table.partitions["main"].nodes == ("d1", "head")


def test_a_dynamic_node_must_have_the_devices_that_it_was_created_with():
    rig = CloudRig("MaxNodeCount=2\n")
    rig.call(elastic.CreateNodes((("NodeName", "d[1-2]"), ("State", "CLOUD"), ("Gres", "gpu:1"))))
    rig.boot("d1", definition=NodeConf("d1", "", "", hardware=Hardware()))
    rig.boot("d2", definition=NodeConf("d2", "", "", hardware=Hardware(8, devices=(Device("gpu"),))))
    assert ["DRAIN" in rig.state(name) for name in ("d1", "d2")] == [True, False]


def test_a_node_resumes_by_itself():
    rig = CloudRig("NodeName=head\n")
    rig.update("head", state="DRAIN", reason="cooling", resume_after=100)
    rig.restart()
    rig.wait(99)
    assert rig.state("head") == "IDLE+DRAIN"
    rig.wait(2)
    assert rig.state("head") == "IDLE"


def test_active_features_are_some_of_the_available_ones():
    rig = CloudRig("NodeName=head Features=a,b\n")
    assert "no feature c" in rig.update("head", active_features=("c",))
    rig.update("head", active_features=("a",))
    rig.restart()
    job = rig.job(constraint="b")
    assert rig.reason(job) == PendingReason.FEATURES_NOT_ACTIVE
    rig.update("head", features=("b", "c"), active_features=("c",))
    node = rig.cluster.node_table.nodes["head"]
    assert (node.conf.hardware.features, node.conf.active_features(node.status.active_features)) == (("b", "c"), ("c",))
    rig.update("head", active_features=("b",))
    assert job.state is JobState.RUNNING


def test_a_machine_claims_a_future_node_that_is_like_it():
    rig = CloudRig("NodeName=f[1-2] CPUs=2 State=FUTURE\nNodeName=g CPUs=2 State=FUTURE Features=x\n")

    def claim(host, sockets=2, feature=""):
        (answer,) = rig.call(elastic.ClaimFutureNode(host, (sockets, 1, 1), feature))
        return getattr(answer, "node", None) or answer.detail

    assert (claim("a", feature="x"), claim("b")) == ("g", "f1") and "Sockets=3" in claim("c", 3)
    rig.boot("f1")
    assert rig.state("f1") == "IDLE+DYNAMIC_FUTURE"
    rig.load()
    assert (claim("b"), claim("c")) == ("f1", "f2") and "no FUTURE node" in claim("d")
    rig.update("f1", state="FUTURE")
    assert (rig.state("f1"), rig.cluster.node_table.nodes["f1"].status.hostname) == ("FUTURE", "")


def test_a_partition_is_given_node_sets_and_types():
    rig = CloudRig("MaxNodeCount=9\nNodeName=head\nNodeSet=fast Feature=f\nNodeType=t Provider=local MaxNodes=2\n")

    def members(**values):
        assert rig.call(calls.UpdatePartition("main", values)) == [Done()]
        return rig.cluster.node_table.partitions["main"].nodes

    assert members(Nodes="fast,t") == ("t1", "t2") and members(**{"Nodes+": "head"}) == ("head", "t1", "t2")
    rig.boot("z", definition=NodeConf("z", "z", "z", hardware=Hardware(features=("f",))))
    assert members(Nodes="-t") == ("head", "z") and members(Nodes="-fast") == ("head",)
