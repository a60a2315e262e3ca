"""Nodes that come and go, through real daemons: each provider, dynamic nodes and power saving."""

import json
import sys
from pathlib import Path

import psutil
import pytest

import atf

PROVIDER = """\
#!/bin/sh
cd "$(dirname "$0")"
case $1 in
launch) env | grep ^BATCHYARD_ >launch.env; echo x >>launches; until [ -e go ]; do sleep 0.05; done
  eval "$BATCHYARD_SLURMD"; touch "up-$BATCHYARD_NODE_NAME"; echo i-42 ;;
list) ls | sed -n 's/^up-//p' ;;
terminate) kill "$(cat "../cluster/run/slurmd-$BATCHYARD_NODE_NAME.pid")"; rm -f "up-$BATCHYARD_NODE_NAME" ;;
esac
"""
RESUME = '#!/bin/sh\ncp "$SLURM_RESUME_FILE" "$(dirname "$0")/resumed.json"\nslurmd -b -N "$1" --instance-type=m7\n'


def script(name, text):
    (path := atf.module_tmp_path / name).write_text(text)
    path.chmod(0o755)
    return path


def outer():
    return atf.module_tmp_path / "outer"


def on_outer(command):
    return atf.run_command_output(f". {outer()}/env; {command}", fatal=True, quiet=True)


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.run_batchyard("up", "--dir", outer(), "--cpus=4", "--gpus=4")
    types = {
        "DEFAULT": {"MaxNodes": 2, "IdleTime": 1, "Provider": "local", "SetupCommands": '"export WHO=default"'},
        "eight": {"CPUs": 32, "Gres": "gpu:8", "Labels": "market=spot", "InitCommands": f'"touch {outer()}.init"'},
        "broken": {"CPUs": 3, "SetupCommands": '"echo no quota >&2; false"'},
        "four": {"CPUs": 4},
        "own": {"Features": "own", "Provider": "command", "Program": script("provider", PROVIDER), "Image": "img:1"},
        "a100": {
            **{"CPUs": 2, "Gres": "gpu:2", "Features": "away", "Provider": "slurm", "MaxTime": 30},
            **{"OuterConf": outer() / "etc/slurm.conf", "OuterCommands": Path(sys.executable).parent},
        },
    }
    types["bare"] = types["a100"] | {"Features": "bare", "ProviderOptions": "--gres=none", "MaxNodes": 1}
    machine = dict(pair.split("=") for pair in atf.run_command_output("slurmd -C", fatal=True).split()[1:6])
    settings = {
        "NodeType": types,
        "GresTypes": "gpu",
        "MaxNodeCount": 16,
        "ResumeProgram": script("resume", RESUME),
        "SuspendProgram": script("suspend", '#!/bin/sh\necho "$1" >"$(dirname "$0")/suspended"\n'),
        "NodeName": {
            "node1": {"NodeHostname": "localhost"},
            "cloud": {"State": "CLOUD", "Features": "cloud", "Weight": 9},
            "later": {"State": "FUTURE", "Features": "later", **machine},
        },
        "PartitionName": {
            "main": {"Nodes": "node1,eight,broken,four,own,a100,bare", "Default": "YES"},
            "all": {"Nodes": "ALL"},
        },
    }
    for name, value in settings.items():
        atf.require_config_parameter(name, value)
    atf.require_slurm_running()
    yield
    atf.run_batchyard("down", "--dir", outer())


def output(command):
    return atf.run_command_output(command, fatal=True, quiet=True)


def wait_for_state(node, state):
    atf.repeat_until(lambda: output(f"sinfo -p all -hn {node} -o %T").strip(), state.__eq__, fatal=True)


def test_a_job_that_fits_no_node_gets_one_which_leaves_again():
    shown = output("srun --gpus=8 --select=market=spot sh -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES'")
    assert shown == "eight1 0,1,2,3,4,5,6,7\n" and Path(f"{outer()}.init").exists()
    wait_for_state("eight1", "idle~")
    assert not (atf.cluster_path / "run/slurmd-eight1.pid").exists()
    assert "launching eight1: for job 1" in output("batchyard scale") and "idle for 1 s" in output("batchyard scale")


def test_a_job_moves_when_its_type_cannot_be_launched():
    assert output("srun -c3 printenv SLURMD_NODENAME") == "four1\n"
    assert "broken, for" in output("batchyard scale") and "sh exited with 1: no quota" in output("batchyard scale")


def test_a_local_node_takes_its_processes_with_it():
    job = atf.submit_job_sbatch("-w four2 --no-requeue --wrap 'echo pid $$; exec sleep 60' -o lost", fatal=True)
    atf.wait_for_text("lost", "pid")
    task = psutil.Process(int(Path("lost").read_text().split()[1]))
    psutil.Process(atf.daemon_pid("four2")).terminate()
    atf.repeat_until(lambda: output("sinfo -p all -hn four2 -o %T"), lambda state: "*" in state, fatal=True)
    output("scontrol power down force four2")
    wait_for_state("four2", "idle~")
    assert atf.get_job_parameter(job, "JobState") == "NODE_FAIL"
    atf.repeat_until(lambda: task.is_running() and task.status() != psutil.STATUS_ZOMBIE, False.__eq__, fatal=True)


def test_a_program_is_told_all_and_a_crash_does_not_repeat_its_launch():
    job = atf.submit_job_sbatch("-C own --wrap 'printenv SLURMD_NODENAME' -o out", fatal=True)
    atf.wait_for_file(atf.module_tmp_path / "launches", fatal=True)
    assert "coming" in output(f"batchyard why {job}")
    atf.kill_daemon()
    atf.start_daemons()
    (atf.module_tmp_path / "go").touch()
    atf.wait_for_text("out", "own1")
    told = dict(line.split("=", 1) for line in (atf.module_tmp_path / "launch.env").read_text().splitlines())
    wanted = {"NODE_NAME": "own1", "CPUS": "1", "IMAGE": "img:1", "SETUP_COMMANDS": "export WHO=default", "GPUS": "0"}
    assert {name: told[f"BATCHYARD_{name}"] for name in wanted} == wanted
    wait_for_state("own1", "idle~")
    assert (atf.module_tmp_path / "launches").read_text() == "x\n" and not list(atf.module_tmp_path.glob("up-*"))


def test_a_node_is_a_job_on_the_outer_cluster_and_keeps_to_what_it_was_given():
    on_outer("sbatch --gpus=2 -o /dev/null --wrap 'sleep 60'")
    endless = atf.submit_job_sbatch("-C away --wrap true", fatal=True)
    variables = output("srun -C away -t 20 --gpus=2 env").splitlines()
    assert {"SLURMD_NODENAME=a100-1", "CUDA_VISIBLE_DEVICES=2,3", "SLURM_CLUSTER_NAME=test"} <= set(variables)
    assert atf.get_job_parameter(endless, "Reason") == "TimeLimitOutlastsNodes"
    wait_for_state("a100-1", "idle~")
    assert on_outer("sacct -nXP -j 2 -o AllocCPUS,Timelimit,State").startswith("2|00:30:00|CANCELLED")
    output(f"scancel {endless}")


def test_a_node_whose_outer_job_has_no_gpus_hands_out_none():
    job = atf.submit_job_sbatch("-C bare -t5 --gpus=1 --wrap true", fatal=True)
    atf.wait_for_text(atf.cluster_path / "log/slurmctld.log", "bare1: its launch failed: gpu 0")
    assert atf.get_job_parameter(job, "JobState") == "PENDING"
    output(f"scancel {job}")


def test_a_machine_becomes_a_future_node():
    output("slurmd -Flater")
    daemon = psutil.Process(atf.daemon_pid("later"))
    try:
        assert output("srun -p all -C later printenv SLURMD_NODENAME") == "later\n"
        assert "+DYNAMIC_FUTURE" in output("scontrol show node later")
    finally:
        daemon.terminate()


def test_a_dynamic_node_joins_as_it_says_it_is():
    output("slurmd -Z -N dyn --conf 'CPUs=5 RealMemory=100 Feature=new Gres=gpu:1' --instance-id=i-1 --time-left=10:00")
    daemon = psutil.Process(atf.daemon_pid("dyn"))
    try:
        wait_for_state("dyn", "idle")
        output("scontrol reconfigure")
        assert output("srun -p all -t1 -C new -c5 --gpus=1 printenv SLURMD_NODENAME") == "dyn\n"
        (node,) = json.loads(output("scontrol --json show node dyn"))["nodes"]
        assert (node["state"], node["partitions"], node["instance_id"]) == (["IDLE", "DYNAMIC_NORM"], ["all"], "i-1")
    finally:
        daemon.terminate()
    output("scontrol delete NodeName=dyn")


def test_the_sites_programs_power_a_cloud_node_up_and_down():
    assert output("srun -p all -C cloud printenv SLURMD_NODENAME") == "cloud\n"
    assert json.loads((atf.module_tmp_path / "resumed.json").read_text())["jobs"][0]["features"] == "cloud"
    assert "InstanceType=m7" in output("scontrol show node cloud")
    output("scontrol power down cloud Reason=night")
    atf.wait_for_text(atf.module_tmp_path / "suspended", "cloud")
    assert output("sinfo -p all -hn cloud -o '%T %E'") == "idle% night\n"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("scontrol create NodeName=d[1-9] State=CLOUD", "MaxNodeCount"),
        ("scontrol update NodeName=node1 InstanceId=a,b", "2 values of instance id for 1 nodes"),
        ("scontrol power up asap cloud", "usage"),
        ("scontrol update SuspendExcStates=sleepy", "'sleepy' is not known"),
        ("slurmd -Z -N x --conf NodeName=y", "NodeName cannot be set"),
        ("slurmd -Fnone", "no FUTURE node has Sockets="),
        ("scontrol update NodeName=node1 ActiveFeatures=x", "not subset of available"),
        ("batchyard scale request --gpus x:y", "--gpus"),
    ],
)
def test_bad_input_is_named(command, words):
    assert words in atf.run_command_error(command, xfail=True, fatal=True)


def test_the_standing_request_holds_nodes_until_the_cluster_is_stopped():
    assert "2 x gpu:8 in partition main" in output("batchyard scale request --count 2 --gpus 8")

    def eight():
        return next(each for each in json.loads(output("batchyard scale --json"))["types"] if each["name"] == "eight")

    atf.repeat_until(eight, lambda kind: (kind["running"], kind["wanted"]) == (2, 2), fatal=True)
    atf.kill_daemon()  # so `down` must start a controller to terminate them
    output(f"batchyard down --dir {atf.cluster_path}")
    assert "terminating eight2" in (atf.cluster_path / "log/slurmctld.log").read_text()
    assert not list(atf.cluster_path.glob("run/*"))
