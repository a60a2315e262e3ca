"""scancel on a running cluster."""

import pytest

import atf

pytestmark = pytest.mark.usefixtures("empty_queue")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    atf.require_nodes(1, [("CPUs", 2)])
    atf.require_slurm_running()


def queued():
    return atf.run_command_output("squeue -hr -o %i -S i", fatal=True).split()


def test_all_filters_must_match():
    jobs = [atf.submit_job_sbatch(f"-H {options} --wrap true") for options in ("-J a -A x", "-J a", "-J b -A x")]
    atf.run_command("scancel --me -t PENDING -p main -n a -A x --clusters=all", fatal=True)
    assert queued() == list(map(str, jobs[1:]))


def test_array_tasks_and_questions():
    array = atf.submit_job_sbatch("-H -a 0-4 --wrap true")
    atf.run_command(f"scancel {array}_[0-1] {array}_4", fatal=True)
    atf.run_command(f"scancel -i {array}", input="n\n", fatal=True)
    atf.run_command(f"scancel -i {array}_3", input="y\n", fatal=True)
    assert queued() == [f"{array}_2"]


def test_cancelling_a_step_spares_its_job():
    job = atf.submit_job_sbatch("-o out --wrap 'srun sleep 600 2>/dev/null; echo survived; sleep 600'")
    atf.wait_for_step(job, 0, fatal=True)
    atf.run_command(f"scancel {job}.0", fatal=True)
    atf.wait_for_text("out", "survived")
    assert "Kill job error on job step id" in atf.run_command_error(f"scancel {job}.7", fatal=True, xfail=True)


def test_a_signal_reaches_the_steps_or_the_batch_shell():
    listen = "trap 'echo $1 USR1' USR1; trap 'echo $1 USR2' USR2; echo ready; while :; do sleep 600 & wait $!; done"
    atf.make_bash_script("step.sh", listen)
    atf.make_bash_script("job.sh", f"srun ./step.sh step &\n{listen}")
    job = atf.submit_job_sbatch("-o out job.sh shell")
    atf.wait_for_text("out", "ready", 2)
    atf.run_command(f"scancel {job} --signal USR1 && scancel -b -s SIGUSR2 {job}", fatal=True)
    assert sorted(atf.wait_for_text("out", "USR", 2).splitlines()) == ["ready", "ready", "shell USR2", "step USR1"]


def test_a_job_that_is_gone_can_be_cancelled_but_not_signalled():
    assert atf.run_command_error("scancel 9999", fatal=True) == ""
    assert "Invalid job id specified" in atf.run_command_error("scancel -s USR1 9999", fatal=True, xfail=True)
