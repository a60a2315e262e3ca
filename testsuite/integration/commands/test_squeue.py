"""squeue on a running cluster, as people and workflow tools call it."""

import json
import os
import subprocess

import pytest

import atf


@pytest.fixture(scope="module", autouse=True)
def jobs():
    """One job that fills the node and runs a step, one behind it, and a held array."""
    atf.require_nodes(1, [("CPUs", 2)])
    atf.require_slurm_running()
    running = atf.submit_job_sbatch("-J first -c2 -t10 -A lab --wrap 'srun -J worker sleep 600'", fatal=True)
    waiting = atf.submit_job_sbatch("-J second -t5 --wrap true", fatal=True)
    array = atf.submit_job_sbatch("-J sweep -H -a 0-4%2 --wrap true", fatal=True)
    atf.wait_for_step(running, 0, fatal=True)
    return running, waiting, array


def lines(arguments, **options):
    return atf.run_command_output(f"squeue {arguments}", fatal=True, **options).splitlines()


def test_default_listing(jobs):
    running, waiting, array = jobs
    heading, *rows = (line.split() for line in lines(""))
    assert heading == ["JOBID", "PARTITION", "NAME", "USER", "ST", "TIME", "NODES", "NODELIST(REASON)"]
    assert [(row[0], row[4], row[7]) for row in rows] == [
        (str(waiting), "PD", "(Resources)"),
        (f"{array}_[0-4%2]", "PD", "(JobHeldUser)"),
        (str(running), "R", "node1"),
    ]


@pytest.mark.parametrize(
    ("filters", "names"),
    [
        (f"-t all -p main -u {os.getuid()}", "first second sweep"),
        ("--states=pd --name second,first", "second"),
        ("-w localhost -A lab --me", "first"),
        ("--notme", ""),
    ],
)
def test_filters(filters, names):
    assert lines(f"-h -o %j -S j {filters}") == names.split()


def test_array_tasks(jobs):
    array = jobs[2]
    assert lines(f"-h -o %i -j {array}_[1,3-4]", env_vars="SQUEUE_ARRAY=1") == [f"{array}_{task}" for task in (1, 3, 4)]


def test_steps(jobs):
    assert lines("-h -s -o '%i %j'") == [f"{jobs[0]}.0 worker", f"{jobs[0]}.batch batch"]


def test_expected_start_is_when_the_running_job_must_end(jobs):
    (end,) = lines(f"-h -j {jobs[0]} -o %e")
    assert lines("-h --start -o '%j %S %Y'") == [f"second {end} node1", "sweep N/A (null)"]


def test_json(jobs):
    (job,) = json.loads("".join(lines(f"--json -j {jobs[0]}")))["jobs"]
    assert (job["job_id"], job["job_state"], job["time_limit"]["number"]) == (jobs[0], ["RUNNING"], 10)


def test_iterate_prints_until_its_reader_leaves():
    with subprocess.Popen(["squeue", "-hi1", "-tR", "-o%j"], stdout=subprocess.PIPE, text=True) as process:
        assert [process.stdout.readline() for _ in range(3)] == ["first\n", "\n", "first\n"]
        process.terminate()


def test_a_job_that_is_gone_differs_from_an_outage():
    gone = atf.run_command_error("squeue -h -j 9999", fatal=True, xfail=True)
    assert gone == "slurm_load_jobs error: Invalid job id specified\n"
    outage = atf.run_command_error("squeue -h -j 9999", env_vars="SLURM_CONF=$PWD/none.conf", fatal=True, xfail=True)
    assert outage.startswith("slurm_load_jobs error: Unable to contact slurm controller")
