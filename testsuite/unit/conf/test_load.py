"""Loading conf files: values, leniency and errors."""

from decimal import Decimal

import pytest

from batchyard.conf.files.load import load
from batchyard.conf.files.problems import ConfError
from batchyard.conf.files.settings import SETTINGS
from batchyard.conf.records import Device, GresCounter, Settings


def test_defaults(site):
    config, warnings, _ = site()
    assert warnings == []
    assert config.settings == Settings(
        cluster_name="lab", controller_host="head", controller_address="head", max_node_count=len(config.nodes)
    )
    wanted = {"SlurmctldHost[0]": "head", "SlurmctldPort": "6817", "MinJobAge": "300 sec", "Licenses": "(null)"}
    assert wanted.items() <= dict(config.shown).items()


def test_the_tables_defaults_are_the_records(site):
    spelt_out = "".join(f'{key.name}="{key.default}"\n' for key in SETTINGS.keys if key.default)
    loaded = site(spelt_out + "ClusterName=lab").config
    assert loaded.settings == site().config.settings


def test_settings(site, tmp_path):
    config = site("""
        selecttypeparameters = cr_cpu
        SlurmctldPort=0
        SlurmdLogFile=/log/%n.log
        TaskPlugin=task/CGROUP,affinity
        OverTimeLimit=2
        MaxArraySize=0x10
        MaxJobCount=2k
        RequeueExit=1-3,9
        Prolog=/a
        Prolog=b/*
        TaskProlog=c
        PrologEpilogTimeout=9
        EpilogTimeout=4
        JobAcctGatherFrequency=energy=1,task=5
        AccountingStoragePass=secret
    """).config
    settings = config.settings
    assert (settings.select_parameters, settings.task_plugins) == (("cr_cpu",), ("cgroup", "affinity"))
    assert (settings.controller_port, settings.node_log_file) == (0, "/log/%n.log")
    assert (settings.over_time_limit, settings.max_array_size, settings.max_job_count) == (120, 16, 2048)
    assert (settings.requeue_exit, settings.sample_interval) == ((1, 2, 3, 9), 5)
    assert (settings.prolog, settings.prolog_timeout, settings.epilog_timeout) == (("/a", f"{tmp_path}/b/*"), 9, 4)
    assert settings.task_prolog == f"{tmp_path}/c"
    assert "secret" not in str(config)


def test_syntax(site):
    node = site('nodename = a \\  \n  Features=x,\\\ny Reason="bug \\#1" Weight=3#4\r\n').config.nodes[0]
    assert (node.hardware.features, node.reason, node.weight) == (("x", "y"), "bug #1", 3)


def test_a_reason_may_look_like_a_setting(site):
    assert site('NodeName=a Reason="low RealMemory=5"').config.nodes[0].reason == "low RealMemory=5"


def test_single_quotes_get_a_warning(site):
    (warning,) = site("GresTypes=gpu\nNodeName=a Gres=gpu:1", gres="Name=gpu File='/g0'").warnings
    assert "File: single quotes are part of the value" in warning.message


def test_nodes_that_share_a_host(site):
    nodes = site("NodeName=n[9-11] NodeHostname=localhost NodeAddr=127.0.0.1 Port=6822-6824").config.nodes
    assert [(node.name, node.port) for node in nodes] == [("n9", 6822), ("n10", 6823), ("n11", 6824), ("zz", 6818)]
    assert (nodes[2].hostname, nodes[2].address) == ("localhost", "127.0.0.1")


@pytest.mark.parametrize(
    ("keys", "shape", "warned"),
    [
        ("", (1, 1, 1, 1), False),
        ("CPUs=8", (8, 8, 1, 1), False),
        ("CPUs=8 ThreadsPerCore=2", (8, 4, 1, 2), False),
        ("Boards=2 SocketsPerBoard=2 CoresPerSocket=3", (12, 4, 3, 1), False),
        ("CPUs=4 Sockets=1 CoresPerSocket=4 ThreadsPerCore=2", (4, 1, 4, 2), False),
        ("CPUs=8 Sockets=2", (8, 2, 4, 1), True),
        ("CPUs=7 Sockets=2 CoresPerSocket=2", (4, 2, 2, 1), True),
    ],
)
def test_processors(site, keys, shape, warned):
    config, warnings, _ = site(f"NodeName=a {keys}")
    hardware = config.nodes[0].hardware
    assert (hardware.cpus, hardware.sockets, hardware.cores_per_socket, hardware.threads_per_core) == shape
    assert bool(warnings) == warned


def test_equal_nodes_share_their_hardware(site):
    text = "GresTypes=gpu\nNodeName=DEFAULT Gres=gpu:2\nNodeName=a[1-5000]\nNodeName=b[1-5000]"
    nodes = site(
        text, gres="NodeName=a[1-5000] Name=gpu File=/g[0-1]\nNodeName=b[1-5000] Name=gpu File=/g[0-1]"
    ).config.nodes
    assert len(nodes) == 10001
    assert len({id(node.hardware) for node in nodes}) == 2


@pytest.mark.parametrize(
    ("offers", "gres", "devices", "counters"),
    [
        ("gpu:2", "", [Device("gpu"), Device("gpu", index=1)], []),
        ("gpu:1", "Name=gpu Type=t File=/g[0-7]", [Device("gpu", "t", files=("/g0",))], []),
        (
            "gpu:b:1,gpu:a:1",
            "Name=gpu Type=b File=/g10\nName=gpu Type=a File=/g9",
            [Device("gpu", "a", 0, ("/g9",)), Device("gpu", "b", 1, ("/g10",))],
            [],
        ),
        ("r1:1,r2:a:1", "Name=r1 File=/x\nName=r2 Type=a", [Device("r1", files=("/x",))], [GresCounter("r2", "a")]),
        ("r1:no_consume:2K", "Name=r1 Flags=CountOnly", [], [GresCounter("r1", "", 2048, True, ("countonly",))]),
        (
            "gpu:2,shard:5",
            "",
            [Device("gpu", shards=3), Device("gpu", index=1, shards=2)],
            [GresCounter("shard", "", 5)],
        ),
    ],
)
def test_generic_resources(site, offers, gres, devices, counters):
    hardware = site(f"NodeName=a Gres={offers}", gres=gres).config.nodes[0].hardware
    assert (list(hardware.devices), list(hardware.counters)) == (devices, counters)


def test_partitions_and_node_sets(site):
    config = site(
        """
        PartitionName=DEFAULT MaxTime=90 DefMemPerNode=100 OverSubscribe=EXCLUSIVE
        PartitionName=p Nodes=fast,zz Default=YES
        PartitionName=q Nodes=feature{y} Default=YES DefMemPerCPU=5 OverSubscribe=NO
        NodeSet=fast Feature=x
        NodeName=a Features=x
        NodeName=b Features=y
        DownNodes=b Reason=fan
        """
    ).config
    _, p, q = config.partitions
    assert (p.nodes, p.default, p.max_time, p.exclusive) == (("a", "zz"), False, 5400, "NODE")
    assert (q.nodes, q.default, q.exclusive) == (("b",), True, "NO")
    assert (q.default_mem_per_cpu, q.default_mem_per_node) == (5, None)
    assert (config.nodes[1].state, config.nodes[1].reason) == ("DOWN", "fan")


def test_topology(site):
    topology = "SwitchName=top Switches=s[1-2]\nSwitchName=s1 Nodes=zz\nSwitchName=s2 Nodes=a"
    assert site("NodeName=a\nTopologyPlugin=tree", topology=topology).config.topologies[0].units[0].nodes == ("a", "zz")


@pytest.mark.parametrize(
    ("text", "same_as", "warning"),
    [
        ("FastSchedule=1", "", "retired"),
        ("SelectType=select/cons_res", "", "read as SelectType=select/cons_tres"),
        ("NodeName=a RealMemory=64G", "NodeName=a RealMemory=65536", "read as RealMemory=65536"),
        ("JobFileAppend=on", "JobFileAppend=1", "read as"),
        ("KillWait=1 WaitTime=2", "KillWait=1\nWaitTime=2", "only one"),
        ("NodeName=a Features=x, y ,z Weight=2", "NodeName=a Features=x,y,z Weight=2", "comma"),
        ("SchedulerParameters=a, b=1", "SchedulerParameters=a,b=1", "comma"),
        ("NodeName=a\u00a0CPUs=2", "NodeName=a CPUs=2", "no-break"),
        ("NodeName=a Reason=\u201cno fan\u201d", 'NodeName=a Reason="no fan"', "curly"),
        ("MailDomain=", "", "no value"),
        ("NodeName=a Gres=gpu:1", "GresTypes=gpu\nNodeName=a Gres=gpu:1", "GresTypes"),
        ("Include lab-*.conf", "Include %c-more.conf", "glob"),
    ],
)
def test_plain_meanings_load_with_a_warning(site, text, same_as, warning):
    loaded, proper = (site(each, **{"lab-more": "NodeName=a"}) for each in (text, same_as))
    assert loaded.config == proper.config
    assert warning in loaded.warnings[0].message
    assert not proper.warnings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1"])
def test_encodings(site, encoding):
    config, warnings, _ = site(
        "ClusterName=a\nSlurmctldHost=h\nPartitionName=p\nNodeName=a Reason=café".encode(encoding)
    )
    assert config.nodes[0].reason == "café"
    assert len(warnings) == 1


@pytest.mark.parametrize(
    ("text", "others", "message"),
    [
        ("KilWait=3", {}, "slurm.conf:5: unknown key KilWait; did you mean KillWait?"),
        ("NodeName=a \\\n CPUs=two", {}, "slurm.conf:6: CPUs: 'two' is not a whole number"),
        ("SelectTypeParameters=CR_Cor", {}, "did you mean CR_Core?"),
        ("PartitionName=p Nodes=zzz", {}, "there is no node zzz; did you mean zz?"),
        ("NodeName=zz", {}, "zz is already defined at"),
        ("PartitionName=all", {}, "already defined"),
        ("RealMemory=5", {}, "belongs on a line that starts with NodeName"),
        ("NodeName=a Features= Weight=2", {}, "Features has no value"),
        ("NodeName=a Reason=no spare fan", {}, "needs double quotes"),
        ('NodeName=a Reason="bug #1"', {}, "quote is not closed"),
        ("NodeName=a[1-3] Port=1-2", {}, "2 values for 3 nodes"),
        ("NodeName=a Gres=gpu:1T", {}, "at most 1024"),
        ("NodeName=a Gres=gpu:2", {"gres": "Name=gpu File=/g0"}, "gres.conf describes 1"),
        ("", {"gres": "Name=gpu Count=3 File=/g[0-1]"}, "gres.conf:1: Count is 3"),
        ("", {"gres": '"Name=gpu File=/g0"'}, "gres.conf:1: the line starts with a quote"),
        ("", {"gres": 'NodeName="zz Name=gpu File=/g0"'}, "the quotes after NodeName= also take in Name="),
        ("", {"gres": 'Name=gpu Type="a100 File=/g0"'}, "the quotes after Type= also take in File="),
        ('NodeName=a Features="x RealMemory=9"', {}, "also take in RealMemory="),
        ("Include more.conf", {"more": "Include slurm.conf"}, "cycle"),
        ("Include absent.conf", {}, "slurm.conf:5: cannot include"),
        ("TopologyPlugin=tree", {"topology": "SwitchName=s Switches=s"}, "cycle"),
        (b"\x7fELF\0\0", {}, "not a text file"),
    ],
)
def test_errors(site, text, others, message):
    with pytest.raises(ConfError) as caught:
        site(text, **others)
    (line,) = str(caught.value).splitlines()
    assert message in line


def test_all_problems_come_at_once(site):
    with pytest.raises(ConfError) as caught:
        site("Nonsense=1\nFastSchedule=1\nKillWait=soon")
    assert [(each.line, each.severity) for each in caught.value.problems] == [
        (5, "error"),
        (6, "warning"),
        (7, "error"),
    ]


def test_a_missing_file(tmp_path):
    with pytest.raises(ConfError, match="No such file"):
        load(str(tmp_path / "slurm.conf"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("NodeType=t MaxNodes=1", "needs Provider"),
        ("NodeType=t Provider=local", "needs MaxNodes"),
        ("NodeType=t Provider=command MaxNodes=1", "needs Program for Provider=command"),
        ("NodeType=t Provider=slurm MaxNodes=1", "needs MaxTime"),
        ("NodeType=t Provider=local MaxNodes=1 Image=x", "Image needs Provider=command"),
        ("NodeType=t Provider=local MaxNodes=1 MinNodes=2", "above MaxNodes"),
        ("NodeType=t Provider=locl MaxNodes=1", "did you mean local"),
        ("NodeType=t Provider=local MaxNodes=1 Price=$3", "not a number"),
        ("NodeName=t2\nNodeType=t Provider=local MaxNodes=2", "t2, a node of this type, is already defined"),
        ("NodeType=t;x Provider=local MaxNodes=1", "cannot name nodes"),
        ("NodeName=n\nNodeType=t Provider=local MaxNodes=65536", "at most 65536 nodes"),
        ("NodeName=n1\nSuspendExcNodes=n2", "there is no node n2"),
        ("PowerAction=a Location=slurmd Program=/x\nResumeProgram=a", "cannot have Location=slurmd"),
    ],
)
def test_a_bad_elastic_line_gets_one_error(tmp_path, line, words):
    (tmp_path / "slurm.conf").write_text(f"{line}\n")
    with pytest.raises(ConfError) as caught:
        load(str(tmp_path / "slurm.conf"))
    (error,) = str(caught.value).splitlines()
    assert f"slurm.conf:{len(line.splitlines())}: " in error and words in error


def test_the_smallest_gpu_share(site):
    config = site("MinGpuShare=.25\nPartitionName=whole MinGpuShare=1").config
    assert (config.settings.min_gpu_share, dict(config.shown)["MinGpuShare"]) == (Decimal("0.25"), "0.25")
    assert [partition.min_gpu_share for partition in config.partitions] == [None, 1]
    assert [dict(partition.shown).get("MinGpuShare") for partition in config.partitions] == [None, "1"]
    with pytest.raises(ConfError, match="from 0 to 1"):
        site("MinGpuShare=1.5")
