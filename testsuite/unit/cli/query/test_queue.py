"""What squeue and scontrol say of jobs that wait, or have a flag, and the forms of their documents."""

import json

import pytest
import yaml
from unit.cli.query.records import NOW, job, started, step

from batchyard.sched.model.job import Exit, JobState, StateFlag
from batchyard.sched.model.partition_defaults import PartitionDefaults
from batchyard.sched.model.resources import ResourceRequest


@pytest.mark.parametrize(
    ("wanted", "defaults", "shown"),
    [
        ({"cpus_per_task": 2}, {"mem_per_cpu": 1000}, "1|1000M|cpu=2,mem=2000M,node=1,billing=2"),
        ({"min_nodes": 2}, {"mem_per_node": 0}, "2|0|cpu=2,mem=32000M,node=2,billing=2"),
        ({"mem_per_node": 0}, {}, "1|0|cpu=1,mem=16000M,node=1,billing=1"),
        ({"ntasks": 12}, {"min_nodes": 2}, "2|0|cpu=12,node=1,billing=12"),
    ],
)
def test_a_pending_job_shows_what_its_partition_adds(cluster, wanted, defaults, shown):
    added = PartitionDefaults(node_memory=16000, **defaults)
    cluster.job_records = [job(1, spec={"request": ResourceRequest(**wanted), "partition_defaults": added})]
    assert cluster("squeue", "-hO", "NumNodes:|,MinMemory:|,tres-alloc:") == [shown]
    assert cluster("sacct", "-nPo", "ReqMem") != ["0"]


def test_a_flag_takes_the_place_of_the_state(cluster):
    cluster.job_records = [started(1, state_flag=StateFlag.STOPPED)]
    assert cluster("squeue", "-ho", "%t %T") == ["ST STOPPED"]
    assert cluster("squeue", "-ho", "%i", "-t", "R,PD") == []
    assert cluster("squeue", "-ho", "%i", "-t", "R,st") == ["1"]
    assert json.loads("\n".join(cluster("squeue", "--json")))["jobs"][0]["job_state"] == ["RUNNING", "STOPPED"]
    assert cluster("sacct", "-nPo", "State") == ["RUNNING"]


def test_a_job_that_has_lost_its_reservation_is_not_shown_as_pending(cluster):
    cluster.job_records = [job(1, held="admin", reason="ReservationDeleted")]
    assert cluster("squeue", "-ho", "%t %R") == ["RD (ReservationDeleted)"]
    assert cluster("squeue", "-h", "-tPD") == []


def test_an_unknown_id_is_an_error_only_in_the_full_listing(cluster):
    assert cluster("squeue", "-h", "--only-job-state", "-j9") == []
    assert cluster("squeue", "-hs", "-j9") == []
    cluster("squeue", "-j9", status=1)


def test_only_a_whole_list_of_tasks_is_written_with_a_step(cluster):
    whole = job(1, array_id=1, pending_tasks=((1, 33, 4),), spec={"array_throttle": 2})
    cluster.job_records = [whole, job(2, array_id=2, pending_tasks=((0, 1, 1), (5, 29, 4)))]
    assert cluster("squeue", "-ho", "%i") == ["1_[1-33:4%2]", "2_[0-1,5,9,13,17,21,25,29]"]
    assert cluster("squeue", "-ho", "%i", "--only-job-state", "-j1") == ["1_[1,5,9,13,17,21,25,29,33]"]


def test_times_and_reasons(cluster):
    cluster.job_records = [
        job(1, reason="BeginTime", eligible_time=0, not_before=NOW + 60),
        started(2),
        started(3, state=JobState.FAILED, end_time=NOW, reason="RaisedSignal", exit=Exit(0, 9)),
    ]
    assert cluster("squeue", "-h", "-Si", "-O", "EligibleTime:|,EndTime:|,Reason:") == [
        f"{NOW + 60:.0f}|N/A|BeginTime",
        f"{NOW - 100:.0f}|NONE|None",
        f"{NOW - 100:.0f}|{NOW:.0f}|RaisedSignal:9(Killed)",
    ]


def test_steps_are_filtered_by_their_own_names(cluster):
    cluster.job_records = [started(1)]
    cluster.steps = [step(1, 0)]
    assert cluster("squeue", "-s", "-ho", "%i", "-n", "Python") == ["1.0"]
    assert cluster("squeue", "-s", "-ho", "%i", "-n", "other") == []


@pytest.mark.parametrize("argv", ["squeue", "squeue -s", "sacct", "sinfo", "scontrol show job"])
@pytest.mark.parametrize("style", ["pretty", "compact"])
def test_yaml_has_what_json_has(busy_cluster, monkeypatch, argv, style):
    monkeypatch.setenv("SLURM_YAML", style)
    busy_cluster.job_records.append(job(9, name="no\x1b: [é"))
    text = "\n".join(busy_cluster(*argv.split(), "--yaml"))
    from_yaml = yaml.safe_load(text)
    from_json = json.loads("\n".join(busy_cluster(*argv.split(), "--json")))
    assert "\x1b" not in text
    assert from_yaml["meta"].pop("command")[-1] == "--yaml"
    del from_json["meta"]["command"]
    assert from_yaml == from_json


def test_the_parameter_complex_gives_plain_numbers(cluster):
    cluster.job_records = [started(1)]
    document = json.loads("\n".join(cluster("squeue", "--json=v0.0.44+complex")))
    dumped = document["jobs"][0]
    assert (dumped["cpus"], dumped["time_limit"], dumped["array_task_id"], dumped["comment"]) == (
        2,
        "Infinity",
        None,
        None,
    )
    assert document["meta"]["plugin"]["data_parser"] == "data_parser/v0.0.44"
