"""Every key, value and file has a class, and a loss is an error until it is accepted."""

import re
from pathlib import Path

import pytest

from batchyard.conf.files import parameters
from batchyard.conf.files.key_table import KeyValuePair
from batchyard.conf.files.load import load_strictly
from batchyard.conf.files.nodes import define_nodes
from batchyard.conf.files.problems import ConfError
from batchyard.conf.files.reference import TABLES, file_reference, key_reference
from batchyard.conf.files.support import UNKNOWN, SupportLevel

ROOT = Path(__file__).resolve().parents[3]
# Those of Slurm's section 5 that have no table of keys.
OTHER_PAGES = """acct_gather.conf burst_buffer.conf ext_sensors.conf job_container.conf mpi.conf namespace.yaml
    resources.yaml slurmdbd.conf topology.yaml plugstack.conf"""


def manual():
    """The section, key and values of each entry of slurm_names.txt."""
    text = (Path(__file__).parent / "slurm_names.txt").read_text().replace("\n    ", " ")
    for line in text.splitlines()[1:]:
        key, colon, values = line.partition(":")
        if line.startswith("["):
            section = line.strip("[]")
        elif colon:
            yield section, key, values.split()
        else:
            yield from ((section, key, []) for key in line.split())


def key_in(section, name):
    tables = (table for table in TABLES if section in (table.file, table.opening_key))
    return next(table[name] for table in tables if name in table)


def losses(loaded):
    return [found.name for found in loaded.findings if found.support.level is SupportLevel.LOSS]


def levels_on_line(loaded, line):
    chosen = (
        found for found in loaded.findings if found.position.line == line and found.position.path.endswith("slurm.conf")
    )
    return {found.name: found.support.level for found in chosen}


def test_every_key_and_value_has_a_support_level_and_a_reason():
    unclassified = [key.name for key in key_reference() if key.support is UNKNOWN]
    unexplained = [
        key.name for key in key_reference() if key.support.level is not SupportLevel.WORKS and not key.support.reason
    ]
    assert unclassified == unexplained == []


def test_so_has_all_that_slurm_s_manual_names():
    entries = list(manual())
    assert len(entries) > 300
    unclassified = []
    for section, name, values in entries:
        key = key_in(section, name)
        for value in values:
            spelt = f"{value}=1" if {f"{value}=#", f"{value}=#-#"} & key.values.keys() else value
            key.type.parse(spelt)
            unclassified += [f"{name}={value}" for _, support in key.support_by_value(spelt) if support is UNKNOWN]
    assert unclassified == []
    assert set(OTHER_PAGES.split()) <= {name.partition("=")[0] for name, _ in file_reference()}


def test_a_parameter_works_exactly_if_the_code_reads_it():
    paths = [path for directory in ("cli", "client", "daemon", "sched") for path in (ROOT / directory).rglob("*.py")]
    paths += [ROOT / "conf/files" / name for name in ("settings.py", "policy_keys.py", "ignored_keys.py")]
    source = "".join(path.read_text() for path in paths)
    read = set(re.findall(r'"(\w+)=?"', source))
    tables = (parameters.COMMUNICATION, parameters.DEPENDENCY, parameters.JOB_ACCT_GATHER, parameters.LAUNCH)
    tables += (parameters.PREEMPT, parameters.RECONFIG, parameters.SCHEDULER, parameters.SLURMCTLD, parameters.SLURMD)
    levels = {
        name.lower().removesuffix("-#").removesuffix("=#"): support.level
        for table in tables
        for name, support in table.items()
    }
    assert [name for name, level in levels.items() if level is SupportLevel.WORKS and name not in read] == []
    assert [name for name, level in levels.items() if level is SupportLevel.LOSS and name in read] == []


@pytest.mark.parametrize(
    ("text", "others", "names"),
    [
        ("HealthCheckProgram=/usr/sbin/nhc\nHealthCheckInterval=300", {}, ["HealthCheckProgram"]),
        ("PrologFlags=alloc,serial,RunInJob", {}, ["PrologFlags=Serial", "PrologFlags=RunInJob"]),
        ("SchedulerParameters=bf_window=60,max_array_tasks=5", {}, ["SchedulerParameters=max_array_tasks"]),
        ("SchedulerParameters=bf_interval=-1", {}, ["SchedulerParameters=bf_interval=-1"]),
        ("JobSubmitPlugins=lua,our_own", {}, ["JobSubmitPlugins=job_submit/lua", "JobSubmitPlugins=our_own"]),
        ("JobContainerType=job_container/tmpfs", {}, ["NamespaceType=job_container/tmpfs"]),
        ("MpiDefault=cray_shasta", {}, ["MpiDefault=cray_shasta"]),
        ("UsePAM=yes", {}, ["UsePAM"]),
        ("MemLimitEnforce=yes", {}, ["MemLimitEnforce"]),
        ("SlurmctldHost=second\nSlurmctldHost=third", {}, ["SlurmctldHost"] * 2),
        ("TopologyPlugin=ring", {}, ["TopologyPlugin=topology/ring"]),
        (
            "NodeName=a CoreSpecCount=2 Parameters=config_overrides",
            {},
            ["CoreSpecCount", "Parameters=config_overrides"],
        ),
        ("", {"cgroup": "CgroupSlice=jobs.slice"}, ["CgroupSlice"]),
        ("", {"plugstack": "optional /lib/pyxis.so a=1"}, ["plugstack.conf=pyxis.so"]),
        ("", {"slurmdbd": "StoragePass=x\nPrivateData=jobs"}, ["slurmdbd.conf=PrivateData"]),
        ("PreemptMode=GANG\nPartitionName=p OverSubscribe=FORCE:2", {}, ["PreemptMode=GANG"]),
        ("JobAcctGatherParams=noshared,OverMemoryKill", {}, ["JobAcctGatherParams=NoShared"]),
        ("TLSType=tls/s2n\nMetricsType=metrics/openmetrics", {}, ["TLSType"]),
        ("NodeFeaturesPlugins=helpers\nNodeName=a Features=mig", {"helpers": "Feature=mig Helper=/h"}, ["Helper"]),
        ("NamespaceType=tmpfs", {"job_container": "BasePath=/x"}, ["NamespaceType=tmpfs"] * 2),
    ],
)
def test_a_loss_is_an_error_until_it_is_accepted(site, text, others, names):
    loaded = site(text, **others)
    assert losses(loaded) == names
    with pytest.raises(ConfError) as caught:
        load_strictly(loaded.config.path)
    advice = re.findall(r"is not supported: .+ add (AcceptLoss=\S+) to slurm.conf", str(caught.value))
    assert advice == [f"AcceptLoss={name}" for name in dict.fromkeys(names)]

    site("\n".join([text, *advice]), **others)
    warnings = [warning.message for warning in load_strictly(loaded.config.path).warnings]
    assert all(any(message.startswith(f"{name} is not supported") for message in warnings) for name in names)
    assert not any("AcceptLoss" in message for message in warnings)


@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("UsePAM=no\nVSizeFactor=0\nPropagatePrioProcess=0\nNodeName=a CoreSpecCount=0", {}),
        ("SwitchType=switch/none\nJobCompType=jobcomp/none\nMCSPlugin=mcs/none\nMpiDefault=none", {}),
        ('HealthCheckProgram=""\nPrologFlags=""', {}),
        ("MemLimitEnforce=no\nCheckpointType=checkpoint/none", {}),
        ("PrologFlags=Serial\nPrologFlags=Alloc", {}),
        ("SchedulerParameters==bf_continue,bf_interval=1,sched_interval=-1", {}),
        ("PreemptMode=SUSPEND,GANG\nPartitionName=p OverSubscribe=FORCE:1", {}),
        ("JobAcctGatherParams=NoShared\nTLSType=tls/s2n\nInactiveLimit=90", {}),
        ("", {"job_container": "BasePath=/x", "mpi": "PMIxTimeout=9", "helpers": "AllowUserBoot=root"}),
        ("", {"oci": "# nothing yet\n", "plugstack": "include plugstack.d/*.conf"}),
        ("PrivateData=jobs,usage", {"slurmdbd": "PrivateData=events,jobs\nDisableCoordDBD=no"}),
        ("NodeFeaturesPlugins=helpers\nNodeName=a Features=f State=CLOUD", {"helpers": "Feature=f Helper=/h"}),
    ],
)
def test_what_turns_nothing_on_is_no_loss(site, text, others):
    assert losses(site(text, **others)) == []


@pytest.mark.parametrize(
    ("value", "hint"),
    [("owner_onyl", "owner_only"), ("owner_only=yes", "owner_only"), ("max_powered_nodes=ten", "max_powered_nodes=#")],
)
def test_a_value_that_would_not_be_read_is_a_loss(site, value, hint):
    found = site(f"SlurmctldParameters={value}").findings[-1]
    assert found.support.level is SupportLevel.LOSS
    assert found.support.reason.endswith(f"did you mean {hint}?")


def test_each_value_of_a_list_has_its_own_class(site):
    loaded = site(
        "LaunchParameters=use_interactive_step,lustre_no_flush,enable_nss_slurm,cray_net_exclusive\n"
        "AcceptLoss=launchparameters=ENABLE_NSS_SLURM"
    )
    assert list(levels_on_line(loaded, 5).values()) == [
        SupportLevel.WORKS,
        SupportLevel.HARMLESS,
        SupportLevel.ACCEPTED,
        SupportLevel.LOSS,
    ]


def test_a_key_is_accepted_with_all_its_values(site):
    assert losses(site("PrologFlags=Serial,RunInJob\nAcceptLoss=PrologFlags")) == []


def test_a_needless_acceptance_gets_a_warning(site):
    (warning,) = site("TreeWidth=3\nAcceptLoss=TreeWidth,UsePAM").warnings
    assert warning.message.endswith("no loss here: TreeWidth,UsePAM")


def test_bcast_parameters_keep_the_case_of_their_path(site):
    loaded = site("BcastParameters=DestDir=/Scratch/a,Compression=lz4,send_libs\nTaskPluginParam=OOMKillStep")
    assert losses(loaded) == []
    assert loaded.config.settings.bcast_parameters == ("DestDir=/Scratch/a", "Compression=lz4", "send_libs")
    assert loaded.config.settings.task_plugin_parameters == ("oomkillstep",)


def test_switches_without_their_plugin_do_not_count_as_working(site):
    findings = site(topology="SwitchName=s Nodes=zz").findings
    assert {found.support.level for found in findings if found.position.path.endswith("topology.conf")} == {
        SupportLevel.HARMLESS
    }


def test_spank_plugins_are_found_through_includes(site, tmp_path):
    (tmp_path / "spank.d").mkdir()
    (tmp_path / "spank.d/a.conf").write_text(f"include {tmp_path}/plugstack.conf\n\nrequired site.so  # ours\n")
    (found,) = (each for each in site(plugstack="include spank.d/*").findings if each.key == "plugstack.conf")
    assert (found.value, found.position, found.support.level) == (
        "site.so",
        (f"{tmp_path}/spank.d/a.conf", 3),
        SupportLevel.LOSS,
    )


@pytest.mark.parametrize("name", ["plugstack.conf", "resources.yaml"])
def test_an_unreadable_file_is_a_loss_and_stops_no_command(site, tmp_path, name):
    (tmp_path / name).write_bytes(b"\x7fELF\0\0")
    assert losses(site()) == [name]


def test_no_secret_is_reported(site):
    text = "AccountingStoragePass=hunter2\nSlurmctldParameters=token=hunter2"
    loaded = site(text, slurmdbd='StoragePass=hunter2 hunter2\nArchiveScript="hunter2')
    assert "hunter2" not in str((loaded.warnings, loaded.findings))


def test_unknown_values_have_a_limit(site):
    with pytest.raises(ConfError, match="at most 1,000 unknown values"):
        site("SchedulerParameters=" + ",".join(f"x{number}" for number in range(50_000)))


def test_a_command_cannot_define_a_node_with_a_loss():
    with pytest.raises(ValueError, match="CpuSpecList is not supported"):
        define_nodes([KeyValuePair("NodeName", "a"), KeyValuePair("CpuSpecList", "0")], 6818)


FIRST_RELEASE = """\
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=0  # 0: no TCP port
StateSaveLocation="/c/state"
SlurmdSpoolDir="/c/spool/%n"
SlurmctldPidFile="/c/run/slurmctld.pid"
SlurmdPidFile="/c/run/slurmd-%n.pid"
SlurmctldLogFile="/c/log/slurmctld.log"
SlurmdLogFile="/c/log/slurmd-%n.log"
GresTypes=gpu
ReturnToService=1
MaxJobCount=1000000
MaxArraySize=1000001
ClusterName=personal
GresTypes=gpu,tpu
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=900
NodeName=a NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 Boards=1 SocketsPerBoard=1 CoresPerSocket=2 \\
    ThreadsPerCore=2 RealMemory=3600 Gres=gpu:2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def test_all_that_up_and_init_have_ever_written_still_loads(site):
    gres = 'AutoDetect=full\nNodeName=a Name=gpu File="/c/dev/a/gpu[0-1]"'
    path = site(FIRST_RELEASE.encode(), gres=gres, cgroup="ConstrainDevices=yes").config.path
    assert load_strictly(path).warnings == []
