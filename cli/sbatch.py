"""sbatch: submits a script. client/submit/batch.py makes the job; this module sends it and reports."""

from batchyard.cli import submission
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.submit.batch import SBATCH_OPTIONS, BatchJob, build_batch_job, build_payload, needs_snapshot
from batchyard.client.submit.components import split_options
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.job_options import HELP_HEADINGS
from batchyard.client.submit.script import read_script
from batchyard.client.transport.loop import EventLoop
from batchyard.sched.model import calls
from batchyard.sched.model.replies import AnyAnswer, JobEnded, Refusal

COMMAND = Command(
    "sbatch",
    "Usage: sbatch [OPTIONS] [script [args...]]",
    SBATCH_OPTIONS.options,
    operands="executable [args...]",
    options_first=True,
    headings=HELP_HEADINGS,
    epilogue="Options may also stand in the script, on #SBATCH lines before its first command.",
)


def main(argv: list[str], console: Console) -> int:
    context = submission.command_context(argv, console)
    job = read_batch_job(argv, context, console)
    if "uid" not in job.values and "gid" not in job.values:
        return _submit(job, context, console)
    from batchyard.cli.other_user import acting_as

    with acting_as(job.values.get("uid"), job.values.get("gid")):
        return _submit(job, context, console)


def _submit(job: BatchJob, context: SubmitContext, console: Console) -> int:
    client = submission.connect_for_submission(job.fields, console)
    if "test-only" in job.values:
        submission.show_expected_start(client, calls.WillRun(job.spec, later_components=job.later_specs), console)
        return 0
    if needs_snapshot(job):
        from batchyard.client.submit.snapshot import SnapshotTaker

        job = SnapshotTaker(context).freeze(job)
    payload = build_payload(job, context, extra_variables={})
    job_id = submission.submit_job(client, [job.spec, *job.later_specs], console, payload)
    if not job.values.get("quiet"):
        write_lines([str(job_id) if "parsable" in job.values else f"Submitted batch job {job_id}"])
    return _wait_for_job(client, job_id) if job.values.get("wait") else 0


def read_batch_job(argv: list[str], context: SubmitContext, console: Console) -> BatchJob:
    command_lines = split_options(COMMAND, COMMAND.scan(argv, context), context)
    given, operands = command_lines[-1]
    COMMAND.exit_if_help_requested(given)
    submission.set_verbosity(given, given, console)  # for the warnings about the script, which may itself say more
    job = build_batch_job(command_lines, context, read_text=None if operands else _read_standard_input)
    submission.set_verbosity(job.values, given, console)
    if console.verbosity > 0:
        from batchyard.cli.defined_options import show_defined_options

        show_defined_options(COMMAND, split_options, context, console, job.script if "wrap" not in given else b"")
    return job


def _read_standard_input() -> bytes:
    return read_script(0, "on standard input")


def _wait_for_job(client: RpcClient, job_id: int) -> int:
    """Return the status with which --wait exits."""
    loop = EventLoop()
    answers: list[AnyAnswer] = []
    Subscription(client, loop, calls.WaitForJob(job_id), answers.append)
    loop.run(until=lambda: answers)
    answer = answers[0]
    if isinstance(answer, Refusal):
        raise Failure(f"Job {job_id} can no longer be waited for: {answer.message}")
    assert isinstance(answer, JobEnded)
    return 1 if answer.exit.signal else answer.exit.code
