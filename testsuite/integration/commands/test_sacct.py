"""sacct on a running cluster."""

import json
import os

import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def failed():
    """A job whose second step failed."""
    atf.require_nodes(1, [("CPUs", 2)])
    atf.require_slurm_running()
    job = atf.submit_job_sbatch("-J fit -n2 -t5 --export=ALL,COLOUR=red --wrap \"srun true; srun -n1 sh -c 'exit 3'\"")
    atf.wait_for_job_state(job, "FAILED", fatal=True)
    return job


def rows(arguments):
    return atf.run_command_output(f"sacct -nP {arguments}", fatal=True).splitlines()


def test_a_job_and_its_steps(failed):
    assert rows(f"-j {failed} -o JobID,JobName,State,ExitCode,NTasks,NodeList,Timelimit") == [
        f"{failed}|fit|FAILED|3:0||node1|00:05:00",
        f"{failed}.batch|batch|FAILED|3:0|1|node1|",
        f"{failed}.0|true|COMPLETED|0:0|2|node1|",
        f"{failed}.1|sh|FAILED|3:0|1|node1|",
    ]


def test_usage_is_recorded(failed):
    assert all(rows(f"-j {failed}.0 -o MaxRSS,MaxRSSNode,AveCPU")[0].split("|"))


@pytest.mark.parametrize(
    ("arguments", "found"),
    [
        ("--clusters all --starttime now-1hour --endtime now", True),
        ("-s F -S now-1hour -E now", True),
        ("-s F -S now-1hour", False),
        ("-S now-2hours -E now-1hour", False),
        (f"-S now-1hour -u {os.getuid() + 1}", False),
    ],
)
def test_windows_and_filters(failed, arguments, found):
    assert rows(f"-X --name fit -o JobIdRaw {arguments}") == [str(failed)] * found


def test_an_arrays_id_selects_all_its_tasks(failed):
    array = atf.submit_job_sbatch("-H -a 0-3%2 --wrap true", fatal=True)
    atf.run_command(f"scontrol release {array}_0", fatal=True)
    atf.wait_for_job_state(f"{array}_0", "COMPLETED", fatal=True)
    listed = rows(f"-X -o JobID,State -j {failed} -j {array}")
    assert listed == [f"{failed}|FAILED", f"{array}_0|COMPLETED", f"{array}_[1-3%2]|PENDING"]


def test_earlier_runs_show_only_as_duplicates():
    job = atf.submit_job_sbatch()
    atf.wait_for_job_state(job, "RUNNING", fatal=True)
    atf.run_command(f"scontrol requeuehold {job}", fatal=True)
    atf.wait_for_job_state(job, "PENDING", fatal=True)
    assert rows(f"-Xj {job} -o State") == ["PENDING"]
    atf.run_command(f"scancel {job}", fatal=True)
    assert rows(f"-DXj {job} -o Restarts,State") == ["0|REQUEUED", f"1|CANCELLED by {os.getuid()}"]


def test_script_and_environment(failed):
    assert "srun true" in "".join(rows(f"-Bj {failed}"))
    assert "COLOUR=red" in rows(f"--env-vars -j {failed}")


def test_json(failed):
    (job,) = json.loads(atf.run_command_output(f"sacct --json -j {failed}", fatal=True))["jobs"]
    assert (job["state"]["current"], job["exit_code"]["return_code"]["number"], len(job["steps"])) == (["FAILED"], 3, 3)
