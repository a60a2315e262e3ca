"""scontrol on a running cluster."""

import json
from pathlib import Path

import pytest

import atf
from batchyard.conf.files.load import load_strictly


@pytest.fixture(scope="module", autouse=True)
def cluster():
    atf.require_nodes(2)
    atf.require_slurm_running()


@pytest.fixture
def running():
    job = atf.submit_job_sbatch("-t10 -o out --wrap 'srun sleep 600'", fatal=True)
    atf.wait_for_step(job, 0, fatal=True)
    yield job
    atf.cancel_all_jobs()


def script(*commands):
    """Runs commands from stdin, in one process."""
    return atf.run_command_output("scontrol -o", input="\n".join(commands), fatal=True)


def test_configuration():
    output = script("ping", "show config")
    assert output.startswith("Slurmctld(primary) at localhost is UP\nConfiguration data as of ")
    assert "\nMinJobAge               = 300 sec\n" in output


def test_a_pending_job_is_updated_and_released():
    job = atf.submit_job_sbatch("-H --wrap true", fatal=True)
    script(f"update JobId={job} Name=new Comment='two words' NumNodes=2 TimeLimit=5 StdOut=%x.log MailType=end")
    shown = atf.get_job(job)
    assert shown.items() >= {
        ("Comment", "two words"),
        ("NumNodes", "2-2"),
        ("TimeLimit", "00:05:00"),
        ("MailType", "END"),
    }
    assert shown["StdOut"].endswith("/new.log")
    script("update JobName=new MailType=none", "release name=new")
    atf.wait_for_job_state(job, "COMPLETED", fatal=True)
    refusal = atf.run_command_error(f"scontrol hold {job}", fatal=True, xfail=True)
    assert refusal == f"Job has already finished for job {job}\n"


def test_time_limits_of_a_running_job(running):
    shown = script(
        f"update job {running} TimeLimit+=5", "!!", f"update StepId={running}.0 TimeLimit=3", "show job", "show step"
    )
    assert "TimeLimit=00:20:00" in shown
    assert "TimeLimit=00:03:00" in shown
    script(f"update JobId={running} EndTime=now")
    atf.wait_for_job_state(running, "TIMEOUT", fatal=True)


def test_suspend_notify_and_requeue(running):
    assert "JobState=SUSPENDED" in script(f"wait_job {running}", f"suspend {running}", f"show job={running}")
    assert "srun sleep 600" in script(
        f"resume {running}", f"notify {running} hello there", f"write batch_script {running} -"
    )
    atf.wait_for_text("out", "hello there")
    script(f"requeuehold {running}")
    atf.wait_for_job_state(running, "PENDING", fatal=True)
    script(f"update JobId={running} StartTime=now", f"release {running}")
    atf.wait_for_job_state(running, "RUNNING", fatal=True)
    assert atf.get_job_parameter(running, "Restarts") == "1"


def test_a_job_shrinks_itself_and_corrects_its_environment():
    atf.make_bash_script(
        "shrink.sh",
        """scontrol update JobId=$SLURM_JOB_ID NumNodes=1 && . ./slurm_job_${SLURM_JOB_ID}_resize.sh
        srun printenv SLURMD_NODENAME SLURM_JOB_NODELIST""",
    )
    job = atf.submit_job_sbatch("-W -N2 -o shrunk shrink.sh", fatal=True)
    assert Path("shrunk").read_text().splitlines()[-2:] == ["node1", "node1"]
    records = atf.run_command_output(f"sacct -XnP -o state,nodelist -j {job}", fatal=True)
    assert records.split() == ["RESIZING|node[1-2]", "COMPLETED|node1"]


def test_a_log_level_lasts_until_a_reconfigure():
    level = "show config SlurmctldDebug"
    shown = script("setdebug 6", "setdebug debug nodes=node1", level, "reconfigure", level)
    assert [line.split()[-1] for line in shown.splitlines()] == ["debug2", "info"]


def test_nodes():
    script("update NodeName=ALL State=DRAIN Reason='new disks' Weight=5", "update NodeName=node1 State=RESUME")
    nodes = json.loads(atf.run_command_output("scontrol show nodes --json -F", fatal=True))["nodes"]
    script("update NodeName=node2 State=RESUME")
    assert [(node["name"], node["state"], node["reason"], node["weight"]) for node in nodes] == [
        ("node1", ["IDLE"], "", 5),
        ("node2", ["IDLE", "DRAIN"], "new disks", 5),
    ]


def test_partitions():
    shown = script(
        "create PartitionName=extra Nodes=node1", "update Partition=extra Nodes+=node2 MaxTime=30", "show part extra"
    )
    assert {"Nodes=node[1-2]", "MaxTime=00:30:00", "TotalCPUs=2"} <= set(shown.split())
    script("delete PartitionName=extra")
    assert (
        atf.run_command_output("scontrol show partition extra", fatal=True, xfail=True) == "Partition extra not found\n"
    )


def test_a_written_configuration_has_the_partitions_that_are_in_force():
    script("create PartitionName=extra Nodes=node1 MaxTime=30 DefMemPerCPU=5 OverSubscribe=FORCE:2 State=DOWN")
    shown = script("show partition")
    path = script("write config saved").split()[-1]
    script("delete PartitionName=extra")
    config = load_strictly(path).config
    assert [each.name for each in config.partitions] == ["main", "extra"]
    assert {f"{key}={value}" for each in config.partitions for key, value in each.shown} <= set(shown.split())
    assert [node.name for node in config.nodes] == ["node1", "node2"]


def test_a_failed_command_does_not_end_the_script():
    result = atf.run_command("scontrol", input="nonsense\nshow 'job\nversion\nquit\nversion\n", fatal=True, xfail=True)
    assert result["stdout"] == "slurm 26.05.3\n"


def test_shutdown_of_the_controller():
    script("reconfigure", "shutdown slurmctld")
    atf.repeat_until(lambda: "is DOWN" in atf.run_command_output("scontrol ping"), fatal=True)
    assert atf.run_command_exit("scontrol ping") == 1
