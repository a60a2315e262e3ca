"""Power saving and dynamic nodes."""

import json

import pytest
from simulation.lab import ANN
from simulation.sky import Sky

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


def up(sky, *names):
    sky.update(*names, state="POWER_UP")
    sky.wait(2)
    sky.boot(*names)
    sky.ran()


def test_a_job_wakes_its_nodes_and_they_sleep_again():
    sky = Sky(CLOUD + "Prolog=/prolog\n")
    job = sky.job(min_nodes=2, time_limit=60, extra="hello")
    assert (job.shown_state, sky.state("c1")) == ("CONFIGURING", "MIXED+CLOUD+POWERED_DOWN")
    sky.wait(50)
    resumed = json.loads(sky.programs[0].resume_file)
    assert (resumed["all_nodes_resume"], resumed["jobs"][0]["extra"]) == ("c[1-2]", "hello")
    assert sky.ran() == ["/up c[1-2]"] and sky.state("c1") == "MIXED+CLOUD+POWERING_UP"
    sky.restart()
    sky.boot("c1", hostname="vm7", instance_id="i-7")
    assert not sky.running
    sky.boot("c2")
    job = sky.cluster.jobs[job.id]
    assert (job.shown_state, job.reason) == ("RUNNING", "Prolog") and job.time_limit_end > sky.now + 55
    assert (
        sky.cluster.node_table.nodes["c1"].status.hostname,
        sky.cluster.node_table.nodes["c1"].status.instance_id,
    ) == (
        "vm7",
        "i-7",
    )
    sky.finish(job.id)
    sky.wait(99)
    assert (sky.ran(), sky.state("c1")) == ([], "IDLE+CLOUD")
    sky.wait(2)
    assert (sky.ran(), sky.state("c1")) == (["/down c[1-2]"], "IDLE+CLOUD+POWERING_DOWN")
    assert sky.job().nodes == ["c3"]
    sky.wait(30)
    sky.restart()  # the old daemon is still there, which is no news
    assert sky.state("c1") == OFF and not sky.cluster.node_table.nodes["c1"].status.instance_id


def test_nodes_that_are_up_come_first():
    sky = Sky(CLOUD)
    up(sky, "c3")
    sky.update("c2", state="POWER_UP")
    sky.wait(2)
    assert [sky.job(cpus_per_task=2).nodes for _ in range(3)] == [["c3"], ["c2"], ["c1"]]


@pytest.mark.parametrize(
    ("line", "requeue", "state"),
    [
        ("", True, "CONFIGURING"),
        ("", False, "NODE_FAIL"),
        ("SchedulerParameters=requeue_on_resume_failure\n", False, "CONFIGURING"),
    ],
)
def test_a_node_that_does_not_come_up_is_down(line, requeue, state):
    sky = Sky(CLOUD + "Epilog=/epilog\n" + line)
    (accepted,) = sky.call(calls.SubmitJob(b"token", JobSpec(requeue=requeue)))
    sky.cluster.jobs[accepted.job].payload = (b"script",)
    sky.wait(63)
    assert sky.ran()[:2] == ["/up c1", "/failed c1"] and sky.state("c1") == "DOWN+CLOUD+POWERED_DOWN"
    assert sky.cluster.jobs[accepted.job].shown_state == state and not sky.running


def test_a_job_that_is_cancelled_while_it_configures_is_over_at_once():
    sky = Sky(CLOUD + "Epilog=/epilog\n")
    job = sky.job()
    sky.call(calls.KillJobs((JobRef(job.id),)))
    sky.wait(5)
    assert job.finished and job.shown_state == "CANCELLED" and (sky.ran(), sky.state("c1")) == ([], OFF)


def test_the_ways_to_power_down():
    sky = Sky(CLOUD + "SchedulerParameters=requeue_delay=20\n")
    up(sky, "c1", "c2", "c3")
    jobs = [sky.job(nodelist=(name,)) for name in ("c1", "c2", "c3")]
    for name, manner in (("c1", ""), ("c2", "_ASAP"), ("c3", "_FORCE")):
        sky.update(name, state=f"POWER_DOWN{manner}", reason="why")
    assert [sky.state(name) for name in ("c1", "c2", "c3")] == [
        "MIXED+CLOUD+POWER_DOWN",
        "MIXED+CLOUD+DRAIN+POWER_DOWN",
        "IDLE+CLOUD+COMPLETING+POWER_DOWN",
    ]
    assert sky.job(nodelist=("c2",)).state is JobState.PENDING
    for job in jobs:
        sky.finish(job.id)
    sky.wait(3)
    assert sky.ran() == ["/down c[1-3]"] and sky.reason(jobs[2]) == "BeginTime"
    sky.update("c3", state="RESUME")
    assert sky.state("c3") == OFF
    sky.wait(20)
    assert sky.ran() == ["/up c3"]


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
    sky = Sky(f"{CLOUD}{line}\n")
    up(sky, "c1", "c2", "c3", "c4")
    sky.update("c4", state="DRAIN", reason="broken")
    sky.wait(500)
    assert " ".join(each.split()[1] for each in sky.ran()) == down


def test_exclusions_change_by_command_until_the_conf_is_read():
    sky = Sky(CLOUD)
    up(sky, "c1", "c2", "c3")
    for values in ({"SuspendExcNodes": "c[1-2]"}, {"SuspendExcNodes+": "c3"}, {"SuspendExcNodes-": "c2"}):
        assert sky.call(elastic.UpdateSuspendExclusions(values)) == [Done()]
    assert ("SuspendExcNodes", "c[1,3]") in sky.cluster.config.shown
    sky.change(CLOUD + "ReconfigFlags=KeepPowerSaveSettings\n")
    sky.wait(200)
    assert sky.ran() == ["/down c2"]
    sky.change(CLOUD)
    sky.wait(3)
    assert sky.ran() == ["/down c[1,3]"]


def test_a_node_has_its_own_time_and_a_partition_may_want_none():
    sky = Sky(CLOUD + "NodeName=own SuspendTime=7\nPartitionName=once Nodes=c1 PowerDownOnIdle=YES\n")
    assert sky.ran() == ["/down own"]
    up(sky, "c1")
    sky.finish(sky.job(partitions=("once",)).id)
    sky.wait(2)
    assert sky.ran() == ["/down c1"]


def test_the_rate_and_the_most_powered_nodes_hold():
    sky = Sky(CLOUD + "ResumeRate=2\nSlurmctldParameters=max_powered_nodes=3\n")
    wide, *jobs = [sky.job(min_nodes=4), *(sky.job(cpus_per_task=2) for _ in range(4))]
    sky.wait(29)
    assert (
        sky.ran() == ["/up c[1-2]"]
        and sky.reason(wide) == PendingReason.MAX_POWERED_UP_NODES
        and jobs[3].state is JobState.PENDING
    )
    sky.wait(5)
    assert sky.ran() == ["/up c3"] and "max_powered_nodes" in sky.update("c4", state="POWER_UP")


def test_power_actions():
    actions = 'PowerAction=cold Program="/cold -x"\nPowerAction=halt Location=slurmd Program="/halt now"\n'
    sky = Sky(CLOUD + actions + "SuspendProgram=halt\n")
    assert "no PowerAction halt" in sky.update("c1", state="POWER_UP", action="halt")
    sky.update("c1", state="POWER_UP", action="cold")
    sky.wait(2)
    sky.boot("c1")
    sky.wait(102)
    assert sky.ran() == ["/cold -x c1", "/halt now c1"]
    assert "no SuspendProgram" in Sky("NodeName=plain\n").update("plain", state="POWER_DOWN")


def test_changeable_features_are_fixed_while_a_node_is_up():
    sky = Sky(CLOUD + "NodeFeaturesPlugins=node_features/helpers\n", helpers="Feature=a,b Helper=/bin/true\n")
    first = sky.job(constraint="a")
    sky.boot("c1")
    assert sky.job(constraint="b").nodes == ["c2"] and sky.job(constraint="a&fixed").nodes == first.nodes
    node = sky.cluster.node_table.nodes["c1"]
    assert node.conf.active_features(node.status.active_features) == ("a", "fixed")


def test_dynamic_nodes_join_their_partitions_and_are_kept():
    sky = Sky("MaxNodeCount=4\nNodeName=head\nNodeSet=fast Feature=f\nPartitionName=fast Nodes=fast\n")

    def create(names, **keys):
        return getattr(sky.call(elastic.CreateNodes((("NodeName", names), *keys.items())))[0], "detail", "")

    assert "State=CLOUD" in create("d1") and "already" in create("head", State="CLOUD")
    assert "CPUs" in create("d1", CPUs="x") and "MaxNodeCount" in create("d[1-4]", State="CLOUD")
    assert create("d[1-2]", State="FUTURE", Feature="f", CPUs="4") == ""
    own = NodeConf("z", "z", "z", hardware=Hardware(2, sockets=2))
    sky.boot("z", definition=own)
    sky.boot("late", definition=own)
    del sky.daemons["late"]
    sky.restart()
    assert {name: each.nodes for name, each in sky.cluster.node_table.partitions.items()} == {
        "main": ("d1", "d2", "head", "z"),
        "fast": ("d1", "d2"),
    }
    job = sky.job(partitions=("fast",))
    sky.boot("d1")
    assert (sky.state("d1"), job.state) == ("FUTURE+DYNAMIC_NORM", JobState.PENDING)
    sky.update("d1", state="RESUME")
    assert job.nodes == ["d1"]
    for name, caller, words in [("d1", None, "job 1"), ("head", None, "slurm.conf"), ("z", ANN, "only root")]:
        assert words in sky.call(elastic.DeleteNodes((name,)), *filter(None, [caller]))[0].detail
    sky.call(elastic.DeleteNodes(("z", "d2")))
    del sky.daemons["z"]
    sky.restart()
    assert sky.cluster.node_table.partitions["main"].nodes == ("d1", "head")


def test_a_dynamic_node_must_have_the_devices_that_it_was_created_with():
    sky = Sky("MaxNodeCount=2\n")
    sky.call(elastic.CreateNodes((("NodeName", "d[1-2]"), ("State", "CLOUD"), ("Gres", "gpu:1"))))
    sky.boot("d1", definition=NodeConf("d1", "", "", hardware=Hardware()))
    sky.boot("d2", definition=NodeConf("d2", "", "", hardware=Hardware(8, devices=(Device("gpu"),))))
    assert ["DRAIN" in sky.state(name) for name in ("d1", "d2")] == [True, False]


def test_a_node_resumes_by_itself():
    sky = Sky("NodeName=head\n")
    sky.update("head", state="DRAIN", reason="cooling", resume_after=100)
    sky.restart()
    sky.wait(99)
    assert sky.state("head") == "IDLE+DRAIN"
    sky.wait(2)
    assert sky.state("head") == "IDLE"


def test_active_features_are_some_of_the_available_ones():
    sky = Sky("NodeName=head Features=a,b\n")
    assert "no feature c" in sky.update("head", active_features=("c",))
    sky.update("head", active_features=("a",))
    sky.restart()
    job = sky.job(constraint="b")
    assert sky.reason(job) == PendingReason.FEATURES_NOT_ACTIVE
    sky.update("head", features=("b", "c"), active_features=("c",))
    node = sky.cluster.node_table.nodes["head"]
    assert (node.conf.hardware.features, node.conf.active_features(node.status.active_features)) == (("b", "c"), ("c",))
    sky.update("head", active_features=("b",))
    assert job.state is JobState.RUNNING


def test_a_machine_claims_a_future_node_that_is_like_it():
    sky = Sky("NodeName=f[1-2] CPUs=2 State=FUTURE\nNodeName=g CPUs=2 State=FUTURE Features=x\n")

    def claim(host, sockets=2, feature=""):
        (answer,) = sky.call(elastic.ClaimFutureNode(host, (sockets, 1, 1), feature))
        return getattr(answer, "node", None) or answer.detail

    assert (claim("a", feature="x"), claim("b")) == ("g", "f1") and "Sockets=3" in claim("c", 3)
    sky.boot("f1")
    assert sky.state("f1") == "IDLE+DYNAMIC_FUTURE"
    sky.load()
    assert (claim("b"), claim("c")) == ("f1", "f2") and "no FUTURE node" in claim("d")
    sky.update("f1", state="FUTURE")
    assert (sky.state("f1"), sky.cluster.node_table.nodes["f1"].status.hostname) == ("FUTURE", "")


def test_a_partition_is_given_node_sets_and_types():
    sky = Sky("MaxNodeCount=9\nNodeName=head\nNodeSet=fast Feature=f\nNodeType=t Provider=local MaxNodes=2\n")

    def members(**values):
        assert sky.call(calls.UpdatePartition("main", values)) == [Done()]
        return sky.cluster.node_table.partitions["main"].nodes

    assert members(Nodes="fast,t") == ("t1", "t2") and members(**{"Nodes+": "head"}) == ("head", "t1", "t2")
    sky.boot("z", definition=NodeConf("z", "z", "z", hardware=Hardware(features=("f",))))
    assert members(Nodes="-t") == ("head", "z") and members(Nodes="-fast") == ("head",)
