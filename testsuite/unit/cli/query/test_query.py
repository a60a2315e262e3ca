"""What the commands print for given records."""

import json

import pytest
from msgspec.structs import replace
from unit.cli.query.records import NOW, job, node

from batchyard.client.views.fields.reference import field_reference
from batchyard.conf.records import Gres, PartitionConf
from batchyard.conf.values.dependency import parse_dependencies
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.model.sluid import sluid


def test_squeue_default(busy_cluster):
    assert busy_cluster("squeue") == [
        "             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)",
        "                 4      main      fit      ada CG       1:00      1 n1",
        "         2_[1-4%1]      main      fit      ada PD       0:00      1 (JobArrayTaskLimit)",
        "                 1      main      fit      ada  R       1:05      1 n1",
        "               2_0      main      fit      ada  R       1:05      1 n1",
    ]


@pytest.mark.parametrize(
    ("argv", "ids"),
    [
        ("-r -j 2", "2_1 2_2 2_3 2_4 2_0"),
        ("-r -S -i", "4 2_4 2_3 2_2 2_1 2_0 1"),
        ("-j2_3", "2_3"),
        ("--jobs=2_[0,2-3],1", "2_[2-3%1] 1 2_0"),
        ("-j 3", "2_0"),
        (f"-j {sluid(job(1))}", "1"),
        ("--running-over=1:00", "1 2_0"),
        ("-s", "1.0 1.batch"),
        ("-s 1.batch", "1.batch"),
    ],
)
def test_squeue_selection(busy_cluster, argv, ids):
    assert busy_cluster("squeue", "-h", "-o", "%i", *argv.split()) == ids.split()


def test_squeue_cuts_long_task_lists(cluster, monkeypatch):
    cluster.job_records = [job(2, array_id=2, pending_tasks=tuple((n * n, n * n, 1) for n in range(2, 40)))]
    assert cluster("squeue", "-ho%K")[0].endswith("...")
    monkeypatch.setenv("SLURM_BITSTR_LEN", "0")
    assert cluster("squeue", "-ho%K")[0].endswith(",1521")


def test_squeue_start_estimates_only_jobs_that_are_free_to_run(cluster):
    cluster.job_records = [job(1, held="user"), job(2)]
    assert cluster("squeue", "--start", "-ho%i %S %Y") == [f"2 {NOW + 60:.0f} n[1-2]", "1 N/A (null)"]


def test_squeue_priority_lists_each_partition_by_tier(cluster):
    cluster.partitions.append(PartitionConf("fast", priority_tier=9))
    cluster.job_records = [job(1), job(2)]
    cluster.job_records[1].spec = replace(cluster.job_records[1].spec, partitions=("fast", "main"))
    assert cluster("squeue", "-P", "-S-p", "-ho%i %P") == ["2 fast", "1 main", "2 main"]


def test_hidden_partitions_show_only_when_asked_for(cluster, monkeypatch):
    monkeypatch.setattr("os.getuid", lambda: 1000)
    cluster.job_records, cluster.partitions = [job(1)], [PartitionConf("main", hidden=True)]
    assert [len(cluster("squeue", "-h", *argv)) for argv in ([], ["-a"], ["-j1"], ["-pmain"])] == [0, 1, 1, 1]
    assert [len(cluster("sinfo", "-h", *argv)) for argv in ([], ["-a"], ["-pmain"])] == [0, 1, 1]


@pytest.mark.parametrize(
    ("command", "prefix"),
    [("squeue", ["-O"]), ("squeue --steps", ["-O"]), ("sinfo", ["-O"]), ("sacct", ["-o"]), ("sstat", ["-j1", "-o"])],
)
def test_every_field_prints(busy_cluster, command, prefix):
    names = [name.split()[0] for owner, name, _ in field_reference() if owner == command]
    assert len(busy_cluster(*command.split(), *prefix, ",".join(names))) > 1


@pytest.mark.parametrize("command", ["squeue", "squeue -s", "sinfo"])
def test_every_field_sorts(busy_cluster, command):
    owner = command.replace("-s", "--steps")
    busy_cluster(
        *command.split(), "-S", ",".join(name.split()[0] for each, name, _ in field_reference() if each == owner)
    )


def test_show_job(busy_cluster):
    fields = busy_cluster.fields("-d", "show", "job", "1")
    assert fields.items() >= {
        ("UserId", "ada(1000)"),
        ("RunTime", "00:01:05"),
        ("TimeLimit", "00:10:00"),
        ("EndTime", f"{NOW + 535:.0f}"),
        ("NumNodes", "1"),
        ("AllocTRES", "cpu=2,mem=2G,node=1,billing=2,gres/gpu=1,gres/gpu:a100=1"),
        ("CPU_IDs", "0-1"),
        ("GRES", "gpu:a100:1(IDX:3)"),
        ("MinMemoryCPU", "1G"),
        ("StdErr", ""),
        ("StdOut", "/w/slurm-1.out"),
        ("TresPerNode", "gres/gpu:1"),
    }
    assert not fields.keys() & {"MinMemoryNode", "ArrayJobId", "Comment", "SystemComment"}


def test_show_pending_job(cluster):
    waiting = parse_dependencies("afterok:5_1?after:6+10?singleton")
    spec = {"request": ResourceRequest(gres_per_node=(Gres("gpu"),)), "gres_text": "gpu"}
    cluster.job_records = [
        job(1, unmet_dependencies=waiting, reason="launch failed requeued held", failure="/x:missing", spec=spec)
    ]
    assert cluster.fields("show", "jobid=1").items() >= {
        ("Dependency", "afterok:5_1(unfulfilled)?after:6+10(unfulfilled)?singleton(unfulfilled)"),
        ("NumNodes", "1-1"),
        ("Reason", "launch_failed_requeued_held"),
        ("StartTime", "Unknown"),
        ("SystemComment", "/x:missing"),
        ("TresPerNode", "gres/gpu"),
    }


def test_show_node(busy_cluster):
    assert busy_cluster.fields("-d", "show", "node").items() >= {
        ("State", "MIXED"),
        ("GresUsed", "gpu:a100:1(IDX:1)"),
        ("CfgTRES", "cpu=8,mem=16000M,billing=8,gres/gpu=2,gres/gpu:a100=2"),
    }


@pytest.mark.parametrize(
    ("command", "key"),
    [
        ("squeue", "jobs"),
        ("squeue --only-job-state", "jobs"),
        ("squeue -s", "steps"),
        ("sinfo", "sinfo"),
        ("sacct", "jobs"),
        *((f"scontrol show {key}", key) for key in ("jobs", "steps", "nodes", "partitions")),
    ],
)
def test_json(busy_cluster, command, key):
    busy_cluster.job_records[0].spec = replace(busy_cluster.job_records[0].spec, work_dir=b"/\xff")
    answer = json.loads("".join(busy_cluster(*command.split(), "--json")))
    assert answer[key]
    assert (answer["meta"]["command"], answer["errors"]) == ([*command.split(), "--json"], [])


@pytest.mark.parametrize(
    ("argv", "lines"),
    [
        (["-o%P %D %t %N"], ["main* 1 down* n3", "main* 1 drng n5", "main* 1 mix n1", "main* 2 idle n[2,10]"]),
        (["-o%P %c %F %C"], ["main* 4+ 2/2/1/5 3/18/15/36"]),
        (["-e", "-S", "c", "-o%c %N"], ["4 n10", "8 n[1-3,5]"]),
        (["-N", "-tidle", "-o%N"], ["n2", "n10"]),
        (["-t", "mix+~drain", "-o%N"], ["n1"]),
        (["-t", "drng,down", "-r", "-o%N %T"], ["n5 draining"]),
        (["-R", "-o%E|%N"], ["silent|n3", "disk|n5"]),
        (["-t", "future", "-o%N"], ["n6"]),
        (["-n", "nowhere", "-o%P %D %t"], ["main* 0 n/a"]),
    ],
)
def test_sinfo(cluster, argv, lines):
    cluster.nodes = [
        node("n10", "IDLE", cpus=4),
        node("n1", "MIXED", used_cpus=2),
        node("n2", "IDLE"),
        node("n3", "DOWN", "NOT_RESPONDING", reason="silent"),
        node("n5", "MIXED", "DRAIN", reason="disk", used_cpus=1),
        node("n6", "FUTURE"),
    ]
    assert cluster("sinfo", "-h", *argv) == lines


def test_sacct_rows(busy_cluster):
    assert busy_cluster(
        "sacct", "-nP", "-o", "JobID,JobIDRaw,State,ExitCode,MaxRSS,AveRSS,MaxRSSTask,TotalCPU,Timelimit"
    ) == [
        "1|1|RUNNING|0:0||||00:02.000|00:10:00",
        "1.batch|1.batch|RUNNING|0:0||||00:00:00|",
        "1.0|1.0|RUNNING|0:0|3M|2M|0|00:02.000|",
        "2_0|3|RUNNING|0:0||||00:00:00|UNLIMITED",
        "2_[1-4%1]|2|PENDING|0:0||||00:00:00|Partition_Limit",
        "4|4|CANCELLED by 1000|0:0||||00:00:00|UNLIMITED",
    ]


@pytest.mark.parametrize(
    ("argv", "ids"),
    [
        ("-j 1.0", "1.0"),
        ("-j 2 -j 4 --array", "2_0 2_1 2_2 2_3 2_4 4"),
        ("-s R", "1 2_0"),
        ("-s CA", ""),
        ("-s CA -S now-10 -E now", "4"),
        ("-s PD -S now-80", "1 2_0 2_[1-4%1] 4"),
        ("-s PD -S now-60", "2_[1-4%1]"),
        ("-E now-200", ""),
        ("-k 10", "1"),
        ("-I 1-2 -N n1 -r main --name fit", "1 2_0 4"),
    ],
)
def test_sacct_selection(busy_cluster, argv, ids):
    busy_cluster.steps = busy_cluster.steps[:1] if "." in argv else []
    assert busy_cluster("sacct", "-nPo", "jobid", *argv.split()) == ids.split()


def test_sacct_truncates_to_the_window(busy_cluster):
    lines = busy_cluster("sacct", "-nPTj4", "-S", "now-30", "-E", "now-10", "-o", "start,end,elapsedraw")
    assert lines == [f"{NOW - 30:.0f}|{NOW - 10:.0f}|20"]


def test_sacct_shows_a_job_that_was_never_eligible_only_by_id(cluster):
    cluster.job_records = [job(1, eligible_time=0)]
    assert (cluster("sacct", "-nPojobid"), cluster("sacct", "-nPojobid", "-j1")) == ([], ["1"])


def test_sstat_shows_the_first_step_unless_told_otherwise(busy_cluster):
    shown = [busy_cluster("sstat", "-nPo", "jobid,averss", *argv) for argv in (["1"], ["-aj1"], ["-j", "1.batch"])]
    assert shown == [["1.0|2M"], ["1.batch|", "1.0|2M"], ["1.batch|"]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("squeue -M other", "No cluster 'other'"),
        ("squeue -t nonsense", "Invalid job state"),
        ("squeue -j 5+1_2", "Invalid job id"),
        ("squeue -j 9", "slurm_load_jobs error: Invalid job id specified"),
        ("sacct -o nonsense", 'Invalid field requested: "nonsense"'),
        ("sacct -S now -E now-1day", "is after end time"),
        ("sacct -nu root -o Account%256 | tail -1", "invalid option -- '1'"),
        ("sacct -i 3-1", "runs backwards"),
        ("scontrol requeue 1.0", "acts on whole jobs"),
        ("scontrol frobnicate", "invalid keyword: frobnicate"),
        ("scontrol hold", "too few arguments for keyword:hold"),
        ("scontrol show job 9", "slurm_load_jobs error: Invalid job id specified"),
        ("scontrol show hostnames n[2-1]", "runs backwards"),
        ("scontrol update jobid=1", "No changes specified"),
        ("scontrol update jobid=1 colour=red", "not supported: colour=red"),
        ("scontrol update jobid=1 timelimit=2h", "write 2:00:00"),
        ("scontrol update jobid=1 burstbuffer=a", "burst buffers"),
        ("scontrol update nodename=n1 state=asleep", "Valid states are"),
        ("scontrol create reservation=a", "A start time must be given"),
    ],
)
def test_refusals(cluster, command, message):
    cluster(*command.split(), status=1)
    assert message in cluster.errors
