"""sprio, sshare and a limit, on real daemons."""

import json
import re

import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("GresTypes", "gpu")
    atf.require_config_parameter("PriorityWeightJobSize", "1000")
    atf.require_config_parameter("PriorityWeightTRES", "GRES/gpu=400")
    atf.require_config_parameter("PriorityDecayHalfLife", "0")
    atf.require_nodes(1, [("CPUs", 4), ("Gres", "gpu:4")])
    atf.require_slurm_running()


def output(command):
    return atf.run_command_output(command, fatal=True)


def usage():
    rows = json.loads(output("sshare -U --json"))["shares"]["shares"]
    return {each["name"]: each["value"] for each in rows[0]["tres"]["usage"]}


def test_a_limit_on_gpus_and_what_the_commands_show():
    output("sacctmgr -i modify qos normal set MaxTRESPerUser=gres/gpu=2 MaxSubmitJobsPerUser=2")
    first, second = atf.start_job("--gpus=2"), atf.queue_job("--gpus=1 -n2 --nice=5", "QOSMaxGRESPerUser")
    assert "QOSMaxSubmitJobPerUserLimit" in atf.run_command_error("sbatch --wrap true", fatal=True, xfail=True)
    heading, line = map(str.split, output("sprio").splitlines())
    assert heading == ["JOBID", "PARTITION", "PRIORITY", "SITE", "JOBSIZE", "TRES"]
    assert [line[0], *line[2:]] == [str(second), "845", "0", "750", "gres/gpu=100"]
    assert output("sprio -h -o '%j|%t|%N|%n'") == "0.7500000|gres/gpu=0.25|5|normal\n"
    assert output("sprio -hw").split()[:3] == ["Weights", "1", "1000"]
    assert output(f"sprio -h -j {first}") == ""
    assert re.match(r"Account +User +RawShares +NormShares +RawUsage +EffectvUsage +FairShare \n", output("sshare"))
    output(f"scancel {first}")
    atf.wait_for_job_state(second, "RUNNING", fatal=True)
    atf.cancel_all_jobs()
    before = usage()
    atf.kill_daemon()
    atf.start_daemons()
    assert before["gres/gpu"] > 0 and usage() == pytest.approx(before, abs=0.01)


@pytest.mark.parametrize("command", ["sprio -o %z", "sprio -S z", "sprio 2", "sshare -o nonsense", "sshare --yaml=v1"])
def test_bad_input_gets_one_line(command):
    assert atf.run_command_error(command, fatal=True, xfail=True).count("\n") == 1
