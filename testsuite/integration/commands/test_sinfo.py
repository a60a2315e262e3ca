"""sinfo on a running cluster."""

import json

import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """node1 is half in use, node2 is idle and node3 is drained."""
    atf.require_nodes(3, [("CPUs", 2)])
    short = {"Nodes": "node2", "MaxTime": 30, "PriorityJobFactor": 7, "TRESBillingWeights": "CPU=0.5"}
    atf.require_config_parameter("PartitionName", {"main": {"Nodes": "ALL", "Default": "YES"}, "short": short})
    atf.require_slurm_running()
    atf.run_command("scontrol update NodeName=node3 State=DRAIN Reason='bad disk'", fatal=True)
    atf.wait_for_job_state(atf.submit_job_sbatch("-w node1 --wrap 'sleep 600'"), "RUNNING", fatal=True)


def test_default_listing():
    assert atf.run_command_output("sinfo", fatal=True).splitlines() == [
        "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
        "main*        up   infinite      1  drain node3",
        "main*        up   infinite      1    mix node1",
        "main*        up   infinite      1   idle node2",
        "short        up      30:00      1   idle node2",
    ]


@pytest.mark.parametrize(
    ("arguments", "lines"),
    [
        ("-o %P", ["main*", "short"]),
        ("-o '%F %C %N'", ["1/1/1/3 1/3/2/6 node[1-3]"]),
        ("-N -n node2 -o '%N %R'", ["node2 main", "node2 short"]),
        ("-N -p main --state=idle -O 'NodeList: ,StateComplete:'", ["node2 idle", "node3 idle+drain"]),
        ("-R -o '%E|%N'", ["bad disk|node3"]),
    ],
)
def test_formats_and_filters(arguments, lines):
    assert atf.run_command_output(f"sinfo -h {arguments}", fatal=True).splitlines() == lines


def test_json():
    (line,) = json.loads(atf.run_command_output("sinfo --json -p short", fatal=True))["sinfo"]
    assert (line["nodes"]["nodes"], line["partition"]["maximums"]["time"]["number"]) == (["node2"], 30)


def test_json_has_each_partitions_factor_and_billing_weights():
    partitions = json.loads(atf.run_command_output("scontrol show partition --json", fatal=True))["partitions"]
    shown = [(each["priority"]["job_factor"], each["tres"]["billing_weights"]) for each in partitions]
    assert shown == [(1, ""), (7, "CPU=0.5")]
