"""`batchyard rerun` and `sbatch --retry`, through real daemons."""

import os
from pathlib import Path

import pytest

import atf
from batchyard.client import Batch, Cluster, Error, State

FAILS_UNTIL_FIXED = "echo $SLURM_ARRAY_TASK_ID >> runs; [ $((SLURM_ARRAY_TASK_ID % 3)) != 0 ] || [ -e fixed ]"


@pytest.fixture(scope="module", autouse=True)
def setup():
    atf.require_config_parameter("MinJobAge", 2)
    atf.require_nodes(1, [("CPUs", 4), ("RealMemory", 1000), ("Gres", "gpu:2")])
    atf.require_slurm_running()


def sbatch(options, env=""):
    return int(atf.run_command(f"{env} sbatch --parsable {options}")["stdout"])


def rerun(arguments, env=""):
    return atf.run_command(f"{env} batchyard rerun {arguments}", fatal=True)


def wait(*jobs):
    return atf.run_command_exit(f"batchyard wait {' '.join(map(str, jobs))}")


def history(job, fields="State"):
    return atf.run_command_output(f"sacct -DXnP -j {job} -o {fields}", fatal=True).splitlines()


def refusal(arguments, env=""):
    result = atf.run_command(f"{env} batchyard rerun {arguments}", fatal=True, xfail=True)
    return result["stderr"]


@pytest.fixture(scope="module")
def purged(setup):
    """Jobs that have left the controller's memory. A new controller keeps all jobs for half a minute."""
    directory = atf.module_tmp_path / "purged"
    directory.mkdir()
    where = f"-D {directory}"
    show = "--wrap 'echo $COLOUR-$RATE-$TOKEN >> colours$SLURM_JOB_NAME'"
    jobs = {"sweep": sbatch(f"{where} -a 0-5 --wrap '{FAILS_UNTIL_FIXED}'")}
    jobs["waiting"] = sbatch(f"{where} -d afterok:{jobs['sweep']} --wrap true")
    jobs["killed"] = sbatch(f"{where} -d afterok:{jobs['sweep']} --kill-on-invalid-dep=yes --wrap true")
    jobs["behind"] = sbatch(f"{where} -a 0-1 -d afterok:{jobs['killed']} --kill-on-invalid-dep=yes --wrap true")
    jobs["unwanted"] = sbatch(f"{where} -d afterok:{jobs['sweep']} --wrap true")
    atf.run_command(f"scancel {jobs['unwanted']}", fatal=True)
    jobs["all"] = sbatch(f"{where} -J all --export=ALL,RATE=0.1 {show}", "COLOUR=secret-red")
    jobs["named"] = sbatch(f"{where} -J named --export=TOKEN {show}", "COLOUR=red TOKEN=secret-token")
    listed = [f"{jobs['waiting']}\n"]
    atf.repeat_until(lambda: [atf.run_command_output("squeue -h -t all -o %i", quiet=True)] == listed, fatal=True)
    return jobs | {"directory": directory}


def test_options_replace_those_that_the_job_had():
    job = sbatch(
        "-W -J sized --mem-per-cpu=10 --gres=gpu:1 -t 5 --wrap 'echo $COLOUR $CUDA_VISIBLE_DEVICES'", "COLOUR=red"
    )
    result = rerun("sized --mem 20 --gpus=2 -t 7", "COLOUR=blue")
    assert (result["stdout"], result["stderr"]) == (f"Rerunning job {job}\n", "")
    assert wait(job) == 0
    assert history(job, "ReqMem,Timelimit") == ["10M|00:05:00", "20M|00:07:00"]
    first, _, header, second = Path(f"slurm-{job}.out").read_text().splitlines()
    assert (first, second) == ("red 0", "red 0,1")
    assert header.startswith(f"--- batchyard: run 2 of job {job} on node1 at ")


def test_a_job_that_was_just_cancelled_and_a_changed_script():
    atf.make_bash_script("my job.sh", "[ -e again ] || { echo started; sleep 600; }")
    job = sbatch("-o out 'my job.sh' argument")
    atf.wait_for_text("out")
    assert "has not finished: it is RUNNING" in refusal(job)
    Path("again").touch()
    atf.make_bash_script("my job.sh", "exit 1")
    result = atf.run_command(f"scancel {job}; batchyard rerun", fatal=True)
    assert "what runs is the script as it was submitted" in result["stderr"]
    assert wait(job) == 0
    assert rerun(f"{job} --failed")["stdout"] == "Nothing has failed, so nothing was rerun\n"


def test_a_queued_dependent_waits_for_the_new_run_too():
    parent = sbatch("-W --wrap true")
    child = sbatch(f"-a 0-1 -b now+1hour -d afterany:{parent} --wrap true")
    assert f"Waiting for the rerun: 2 tasks, {child}_[0-1]" in rerun(f"{parent} --hold")["stdout"]
    assert atf.run_command_output(f"squeue -h -j {child} -o %r") == "Dependency\n"
    atf.run_command(f"scancel {child} {parent}", fatal=True)


def test_one_task_of_a_cancelled_range():
    sweep = sbatch(f"-H -a 0-3 --wrap '{FAILS_UNTIL_FIXED}'")
    atf.run_command(f"scancel {sweep}", fatal=True)
    rerun(f"{sweep}_2")
    wait(sweep)
    assert Path("runs").read_text() == "2\n"


def test_only_the_dependents_that_can_then_start_are_revived():
    kill = "--kill-on-invalid-dep=yes --wrap true"
    sweep = sbatch(f"-H -a 0-3 --wrap '{FAILS_UNTIL_FIXED}'")
    report = sbatch(f"-d afterok:{sweep} {kill}")
    behind = sbatch(f"-d afterok:{report} {kill}")
    paired = sbatch(f"-a 0-3 -d aftercorr:{sweep} {kill}")
    atf.run_command(f"scontrol release {sweep}", fatal=True)
    wait(sweep, behind, paired)
    Path("fixed").touch()
    result = rerun(f"{sweep}_0")
    assert result["stdout"].splitlines()[1:] == [f"Revived job {paired}_0, whose dependency had failed"]
    assert f"job {report} still cannot start: its dependency on {sweep} cannot be met" in result["stderr"]
    assert f"job {behind} still cannot start: its dependency on {report} cannot" in rerun(behind)["stderr"]
    wait(f"{sweep}_0", behind)
    assert rerun(f"{sweep} --failed")["stdout"].count("Revived") == 3
    assert wait(sweep, behind, paired) == 0
    assert history(report) == ["CANCELLED by 0", "COMPLETED"]


@pytest.mark.parametrize(
    "arguments, problem",
    [
        ("999999", "there is no job 999999"),
        ("{job}.0", "not steps"),
        ("{job} --fail", "unrecognized option '--fail'"),
        ("{job} --mem=1T", "Requested node configuration is not available"),
        ("{job} --array=1", "does not take --array"),
        ("{job} --retry-on=oom", "needs --retry"),
        ("{job} -d afterok:{job}", "Circular job dependency"),
    ],
)
def test_a_mistake_changes_nothing(arguments, problem):
    job = sbatch("-W --wrap true")
    assert problem in refusal(arguments.format(job=job))
    assert history(job) == ["COMPLETED"]


def test_from_python():
    cluster = Cluster()
    sweep = cluster.submit(Batch(FAILS_UNTIL_FIXED, array=range(4)))
    report = cluster.submit(Batch("true", dependency=f"afterok:{sweep}", options=["--kill-on-invalid-dep=yes"]))
    cluster.wait(sweep, report)
    (cause,) = cluster.why(sweep).causes
    assert (cause.ids, cause.state, cause.exit_code) == ((f"{sweep}_0", f"{sweep}_3"), State.FAILED, 1)
    with pytest.raises(Error, match="Invalid --mem"):
        cluster.rerun(sweep, mem="lots")
    Path("fixed").touch()
    assert cluster.rerun(sweep, failed=True, mem=30) == [*cause.ids, report]
    assert [job.restarts for job in cluster.wait(sweep, report) if job.state is State.COMPLETED] == [1, 0, 0, 1, 1]


def test_a_retry_keeps_each_runs_output_and_gives_the_last_result():
    steps = "srun -o step echo step $SLURM_RESTART_COUNT"
    result = atf.run_command(f"sbatch -W --parsable --retry=1 -o out --wrap 'printf open; {steps}; exit 4'")
    assert result["exit_code"] == 4
    assert history(result["stdout"].strip(), "State,ExitCode") == ["REQUEUED|4:0", "FAILED|4:0"]
    first, header, second = Path("out").read_text().splitlines()
    assert (first, second) == ("open", "open") and "run 2 of job" in header
    assert Path("step").read_text() == "step\nstep 1\n"


@pytest.mark.parametrize(
    "options, problem",
    [
        ("--retr=1", "unrecognized option"),
        ("--retry=101", "the largest allowed is 100"),
        ("--retry=1 --retry-on=cancel", "failure, oom, timeout, node"),
        ("--retry=1 --retry-grow=cpu:2", "factors for mem and time"),
        ("--retry=1 --retry-grow=mem:0.5", "between 1 and 100"),
        ("--retry=1 --retry-on=failure --retry-grow=mem:2", "which --retry-on leaves out"),
    ],
)
def test_bad_retry_options(options, problem):
    assert problem in atf.run_command_error(f"sbatch {options} --wrap true", fatal=True, xfail=True)


def test_failed_tasks_and_their_dependents_long_afterwards(purged):
    sweep, waiting, killed, behind = (purged[name] for name in ("sweep", "waiting", "killed", "behind"))
    (purged["directory"] / "fixed").touch()
    result = rerun(f"{sweep} --failed")
    assert result["stdout"].splitlines() == [
        f"Rerunning 2 tasks, {sweep}_[0,3]",
        f"Revived job {killed}, whose dependency had failed",
        f"Revived 2 tasks, {behind}_[0-1], whose dependency had failed",
        f"Waiting for the rerun: job {waiting}",
    ]
    assert f"the environment of jobs {sweep}, {killed}, {behind} was deleted" in result["stderr"]
    assert wait(sweep, waiting, killed, behind) == 0
    assert sorted((purged["directory"] / "runs").read_text().split()) == list("00123345")
    assert history(f"{sweep}_3") == ["FAILED", "COMPLETED"]
    assert history(purged["unwanted"]) == [f"CANCELLED by {os.getuid()}"]


def test_a_deleted_environment_is_made_again_by_the_jobs_own_rule(purged):
    directory = purged["directory"]
    assert "the variable TOKEN, which is no longer stored" in refusal(purged["named"])
    assert "your present one is used" in rerun("all named", "COLOUR=blue RATE=9 TOKEN=new")["stderr"]
    assert wait(purged["all"], purged["named"]) == 0
    assert (directory / "coloursall").read_text() == "secret-red-0.1-\nblue-0.1-new\n"
    assert (directory / "coloursnamed").read_text() == "--secret-token\n--new\n"
    rerun("all --export=ALL,RATE=0.2", "COLOUR=green")
    assert wait(purged["all"]) == 0
    assert (directory / "coloursall").read_text().splitlines()[-1].startswith("green-0.2-")
