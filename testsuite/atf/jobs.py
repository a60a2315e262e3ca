"""Submitting jobs, and reading their state as a user would."""

import re
from pathlib import Path

import pytest

from atf.commands import make_bash_script, repeat_until, run_command, run_command_output

DONE = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "DEADLINE", "OUT_OF_MEMORY", "PREEMPTED"}


def _record(command):
    """The fields of the first line that `scontrol -o show` prints."""
    line = run_command_output(command, quiet=True).partition("\n")[0]
    parts = re.split(r"(?:^|\s+)([A-Z][\w:/]*)=", line.strip())
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def submit_job_sbatch(arguments='--wrap "sleep 600"', **options):
    """The job's id, or 0."""
    match = re.search(r"Submitted batch job (\d+)", run_command_output(f"sbatch {arguments}", **options))
    return int(match[1]) if match else 0


def run_batch(arguments, body):
    """Runs a script to its end, and gives its output."""
    make_bash_script("job.sh", body)
    run_command(f"sbatch --wait -o job.out {arguments} job.sh")
    output = Path("job.out").read_text()
    print(output)
    return output


def get_job(job_id):
    return _record(f"scontrol -d -o show job {job_id}")


def get_job_parameter(job_id, name, default=None):
    return get_job(job_id).get(name, default)


def get_node_parameter(node, name):
    return _record(f"scontrol -d -o show node {node}").get(name)


def wait_for_job_state(job_id, state, reason=None, fatal=False, **options):
    """`DONE` stands for every final state."""
    wanted = DONE if state == "DONE" else {state}
    seen = {}

    def reached():
        return seen.get("JobState") in wanted and reason in (None, seen.get("Reason"))

    def settled():
        seen.update(get_job(job_id))
        return reached() or seen.get("JobState") in DONE

    repeat_until(settled, **options)
    if fatal and not reached():
        pytest.fail(f"job {job_id} is {seen.get('JobState')} ({seen.get('Reason')}), and not {state}")
    return reached()


def wait_for_step(job_id, step_id, **options):
    listed = f"squeue -h -s -j {job_id} -o %i"
    return repeat_until(lambda: f"{job_id}.{step_id}" in run_command_output(listed, quiet=True).split(), **options)


def start_job(arguments):
    """The id of a job that now runs, and goes on until it is cancelled."""
    job_id = submit_job_sbatch(f"{arguments} --wrap 'sleep 600'", fatal=True)
    wait_for_job_state(job_id, "RUNNING", fatal=True)
    return job_id


def queue_job(arguments, reason):
    """The id of a job that now waits for this reason."""
    job_id = submit_job_sbatch(f"{arguments} --wrap 'sleep 600'", fatal=True)
    assert (get_job(job_id)["JobState"], get_job(job_id)["Reason"]) == ("PENDING", reason)
    return job_id


def cancel_all_jobs():
    run_command("scancel --me", quiet=True)
    repeat_until(lambda: not run_command_output("squeue -h", fatal=True, quiet=True), fatal=True)


def check_steps_delayed(job_id, output, expected):
    """Whether exactly this many steps had to wait, going by what `srun -vv` printed.

    srun announces a step only if it waited, and it must first have been woken by the end of another.
    """
    retries = created = 0
    for match in re.finditer(rf"Step (completed in JobId={job_id}, retrying|created for StepId={job_id}\.\d+)", output):
        if match[1].startswith("completed"):
            retries += 1
        else:
            created += 1
        if created > retries:
            return False
    return created == expected and (expected > 0 or retries == 0)
