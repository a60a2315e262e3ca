"""The RPCs that scancel and scontrol make."""

import io

import pytest

from batchyard.sched.model import calls, replies
from batchyard.sched.model.job import JobRef, JobSpec
from batchyard.sched.model.resources import ResourceRequest


def test_scancel_by_filter_names_array_tasks_exactly(busy_cluster):
    busy_cluster("scancel", "-n", "fit", "-fs", "KILL", "2")
    assert busy_cluster.rpcs[-1] == calls.KillJobs(
        (JobRef(2, ((1, 4, 1),)), JobRef(2, ((0, 0, 1),))), 9, calls.SignalScope.FULL
    )


def test_scancel_asks_first(busy_cluster, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"what\ny\n")))
    busy_cluster("scancel", "-i", "1", "4")
    assert busy_cluster.rpcs[-1].targets == (JobRef(1),)


@pytest.mark.parametrize("argv", [[], ["-u", ""], ["-t", "PD", "--name="], ["-p", ","], ["x"], ["0"], ["-t", "x"]])
def test_scancel_cancels_nothing_on_bad_input(busy_cluster, argv):
    busy_cluster("scancel", *argv, status=1)
    assert not busy_cluster.rpcs


@pytest.mark.parametrize(
    ("message", "argv", "status"),
    [
        (replies.BAD_JOB, [], 0),
        (replies.BAD_JOB, ["-sUSR1"], 1),
        (replies.BAD_JOB, ["--ctld", "-sUSR1"], 0),
        (replies.ACCESS_DENIED, [], 1),
    ],
)
def test_scancel_is_silent_about_a_job_that_is_gone(cluster, message, argv, status):
    cluster.failures = ((JobRef(9), replies.Refusal(message)),)
    cluster("scancel", "9", *argv, status=status)
    assert cluster.errors == f"scancel: error: Kill job error on job id 9: {message}\n" * status


def test_a_quiet_scancel_still_fails_for_a_job_that_got_no_signal(cluster):
    cluster.failures = ((JobRef(9), replies.Refusal(replies.BAD_JOB)),)
    cluster("scancel", "-QsUSR1", "9", status=1)
    assert not cluster.errors


@pytest.mark.parametrize(
    ("argv", "said", "signal"),
    [
        ("1", "Terminating job 1", None),
        ("-b 1", "Terminating batch job 1", 9),
        ("-fb -s HUP 1", "Signal 1 to full job 1", 1),
        ("-b -s HUP 1.0", "Signal 1 to step 1.0", 1),
    ],
)
def test_a_verbose_scancel_names_what_it_signals(busy_cluster, argv, said, signal):
    busy_cluster("scancel", "-v", *argv.split())
    assert (busy_cluster.errors, busy_cluster.rpcs[-1].signal) == (f"scancel: {said}\n", signal)


def test_scancel_says_when_its_filters_match_nothing(busy_cluster):
    busy_cluster("scancel", "-v", "-t", "CD", "-u", "0", "-n", "fit")
    assert busy_cluster.errors.endswith("ALL job filters, including: job_name=fit state=COMPLETED user_name=root\n")
    assert not any(isinstance(rpc, calls.KillJobs) for rpc in busy_cluster.rpcs)


def update(*fields, extend_by=0, target=JobRef(1), **spec):  # noqa: B008
    return calls.UpdateJobs((target,), fields or tuple(spec), JobSpec(**spec), extend_by)


@pytest.mark.parametrize(
    ("command", "call"),
    [
        ("update jobid=1 timelimit=5", update(time_limit=300)),
        ("update job 1 TimeLimit+=5", update(extend_by=300)),
        ("update JobId=1 TimeLimit=-5", update(extend_by=-300)),
        ("update JobId=1 TimeLimit=-1", update(extend_by=-60)),
        ("update JobId=1 TimeLimit=UNLIMITED", update(time_limit=0)),
        ("update JobId=1 NumCPUs=64", update("min_cpus", request=ResourceRequest(min_cpus=64))),
        ("update JobId=1 NodeList=n1", update("nodelist", request=ResourceRequest(nodelist=("n1",)))),
        ("requeuehold State=SpecialExit 1", calls.ControlJobs((JobRef(1),), calls.JobAction.REQUEUE_HOLD, True)),
        ("setdebug 5 nodes=n[1-2]", calls.SetLogLevel("debug", ("n1", "n2"))),
        ("update JobId=1 EndTime=now+2", update(time_limit=67)),
        ("update partition=a,b job=1 name=x", update(partitions=("a", "b"), name="x")),
        ("update job=1 numtasks=3", update("ntasks", request=ResourceRequest(ntasks=3))),
        ("update StepId=1 Time=1", update(target=JobRef(1, step=0), time_limit=60)),
        ("update node=n[1-2] state=drain reason=disk", calls.UpdateNodes(("n1", "n2"), "DRAIN", "disk")),
        ("update part=main Nodes+=n3", calls.UpdatePartition("main", {"Nodes+": "n3"})),
        ("create PartitionName=new Nodes=n1", calls.UpdatePartition("new", {"Nodes": "n1"}, True)),
        ("delete partition new", calls.DeletePartition("new")),
        ("HOLD 1,2 3", calls.ControlJobs((JobRef(1), JobRef(2), JobRef(3)), calls.JobAction.HOLD)),
        ("rel jobname=fit", calls.ControlJobs((JobRef(1),), calls.JobAction.RELEASE)),
        ("notify 1 two words", calls.NotifyJobs((JobRef(1),), "two words")),
        ("reconfig", calls.Reconfigure()),
        ("shutdown slurmctld", calls.Shutdown(nodes_too=False)),
    ],
)
def test_scontrol_calls(busy_cluster, command, call):
    del busy_cluster.job_records[1:]
    busy_cluster("scontrol", *command.split())
    assert busy_cluster.rpcs[-1] == call


@pytest.mark.parametrize(
    ("words", "output"),
    [
        ("hostnames n[08-10]", "n08 n09 n10"),
        ("hostnames [6821]", "6821"),
        ("hostlist n2,n1,n2", "n[2,1-2]"),
        ("hostlistsorted n2,n1,n2", "n[1-2,2]"),
        ("hostlistsorted 3,1,2", "[1-3]"),
    ],
)
def test_host_lists_need_no_controller(cluster, words, output):
    assert (cluster("scontrol", "show", *words.split()), cluster.rpcs) == (output.split(), [])
