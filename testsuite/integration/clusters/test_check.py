"""A loss in the conf files, as `batchyard check`, the daemons and the commands meet it."""

import os
import re
from pathlib import Path

import pytest

import atf

HEAD = "ClusterName=x\nSlurmctldHost=h\nNodeName=n CPUs=2\nPartitionName=p Nodes=n\n"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_slurm_running()


def check(text, options=""):
    Path("slurm.conf").write_text(HEAD + text)
    result = atf.run_command(f"batchyard check {options} slurm.conf")
    return result["exit_code"], result["stdout"].splitlines()


def test_each_line_has_a_label_and_the_verdict_comes_last():
    code, lines = check("UsePAM=1\nKilWait=1\nTreeWidth=5\nJobFileAppend=on\n")
    labels = [re.match(r"slurm.conf:(\d+): ([a-z ]+):", line).groups() for line in lines[:-2]]
    assert labels == [
        *((number, "works") for number in "12348"),
        *(("7", "harmless"), ("8", "warning"), ("5", "loss"), ("6", "error")),
    ]
    assert (code, lines[-1]) == (1, "slurm.conf cannot be used: 1 error, 1 loss")


def test_the_line_that_check_suggests_makes_the_conf_usable():
    Path("plugstack.conf").write_text("required /lib/site.so\n")
    lossy = "PrologFlags=Alloc,Serial\nHealthCheckProgram=/bin/true\n"
    code, lines = check(lossy, "-q")
    assert (code, len(lines)) == (1, 5)
    code, lines = check(lossy + lines[-2].split()[-1], "-q")
    assert code == 0
    assert all(": accepted loss: " in line for line in lines[:-1])
    assert lines[-1].endswith("is usable: 1 node, 1 partition, 3 accepted losses")


@pytest.mark.parametrize("daemon", ["slurmctld", "slurmd -N n", "sackd"])
def test_no_daemon_starts_with_a_loss(daemon):
    Path("slurm.conf").write_text(f"{HEAD}SlurmctldPort=0\nStateSaveLocation=state\nVSizeFactor=110\n")
    error = atf.run_command_error(f"{daemon} -D -f slurm.conf", fatal=True, xfail=True)
    assert "slurm.conf:7: VSizeFactor is not supported: virtual memory is not limited" in error
    assert not Path("state").exists()


def test_a_running_cluster_refuses_a_new_loss_and_goes_on():
    conf = Path(os.environ["SLURM_CONF"])
    conf.with_name("topology.yaml").write_text("- {topology: pods, torus3d: {toruses: []}}\n")
    assert "AcceptLoss=topology.yaml" in atf.run_command_error("scontrol reconfigure", fatal=True, xfail=True)
    assert atf.run_command_output("srun echo still", fatal=True) == "still\n"

    conf.write_text(f"{conf.read_text()}\nAcceptLoss=topology.yaml\n")
    atf.run_command("scontrol reconfigure", fatal=True)
    assert re.search(r"AcceptLoss\S* += topology.yaml", atf.run_command_output("scontrol show config"))
