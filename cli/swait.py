"""swait: waits until a job has no running step and no pending asynchronous one."""

import os
from collections.abc import Iterator

from batchyard.cli.common.command import Command, format_help
from batchyard.cli.common.console import Console, write_lines
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.rpc_client import RpcClient, Subscription
from batchyard.client.transport.loop import EventLoop
from batchyard.client.values import at_least, parse_job_ref
from batchyard.conf.values import ranges
from batchyard.sched.model.calls import JobFilter, ListJobs
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.replies import BAD_JOB, AnyAnswer, Refusal, Refused
from batchyard.sched.model.step_calls import WaitForSteps

_TIMED_OUT = 1  # the exit statuses
_ERROR = 2
_OPERAND = "[jobid[_task] | sluid]"
_JOB_VARIABLES = ("SLURM_JOB_SLUID", "SLURM_JOB_ID")


def _help_text(command: Command) -> Iterator[str]:
    synopsis, blank, *options = format_help(command)
    yield from (synopsis, blank, "Options:", *options)


COMMAND = Command(
    "swait",
    f"Usage: swait [OPTIONS] {_OPERAND}",
    (
        Option("timeout", metavar="SECS", help="give up after this long; 0 is never"),
        Option("quiet", "Q", help="print errors only"),
        Option("verbose", "v", help="say more", accumulates=True),
        Option("autocomplete", metavar="PREFIX", help="list the options that begin so, for a shell's completion"),
        *help_options("h"),
    ),
    epilogue="Exit status: 0 once the steps have ended, whatever their results; 1 after the timeout; 2 for an error.",
    help_text=_help_text,
)


def main(argv: list[str], console: Console) -> int:
    try:
        return _run(argv, console)
    except Refused as refused:
        raise Failure(refused.message, refused.detail, status=_ERROR) from None
    except Failure as failure:
        failure.status = _ERROR
        raise


def _run(argv: list[str], console: Console) -> int:
    if "usage" in COMMAND.scan(argv).values:
        write_lines([f"Usage: swait [-hQvV] [--timeout=SECS] [--usage] {_OPERAND}"])
        return 0
    values, operands = COMMAND.parse(argv, console)
    if "autocomplete" in values:
        spellings = (f"--{option.name}{'' if option.is_flag else '='}" for option in COMMAND.options)
        write_lines(spelling for spelling in spellings if spelling.startswith(values["autocomplete"]))
        return 0
    if "quiet" in values and "verbose" in values:
        raise Failure("--quiet and --verbose are mutually exclusive")
    timeout = _read_timeout(values)
    text = _job_text(operands)
    client = RpcClient()
    jobs = _find_jobs(client, _parse_target(text), text)

    console.info(f"waiting for the steps of job {text}", verbosity=1)
    if not _wait(client, jobs, timeout):
        console.info(f"the steps of job {text} have not ended after {timeout} s")
        return _TIMED_OUT
    console.info(f"the steps of job {text} have ended", verbosity=1)
    return 0


def _read_timeout(values: OptionValues) -> int:
    text = values.get("timeout", "0")
    try:
        return at_least(0)(text)
    except ValueError:
        raise Failure(f"--timeout: invalid value '{text}': it must be a non-negative integer") from None


def _job_text(operands: list[str]) -> str:
    if len(operands) > 1:
        raise Failure("too many positional arguments")
    for text in (*operands, *map(os.environ.get, _JOB_VARIABLES)):
        if text is not None:
            return text
    raise Failure("no job id given, and swait does not run inside a job")


def _parse_target(text: str) -> JobRef:
    try:
        ref = parse_job_ref(text)
    except ValueError:
        raise Failure(f"cannot parse job id '{text}'") from None
    if ref.step is not None:
        raise Failure(f"{text}: swait operates on a job, not a step")
    if ref.het_offset is not None:
        raise Failure(f"{text}: het-job offsets are not supported")
    if ranges.count(ref.tasks) > 1:
        raise Failure(f"{text}: array-task ranges are not supported")
    return ref


def _find_jobs(client: RpcClient, ref: JobRef, text: str) -> list[Job]:
    """The one job or task that is named, or all the components of a heterogeneous job."""
    jobs = _list_jobs(client, ref)
    if not jobs:
        raise Failure(_describe_absence(client, ref, text))
    if ref.is_bare and jobs[0].array_id == ref.id and (len(jobs) > 1 or ranges.count(jobs[0].pending_tasks) > 1):
        raise Failure(f"job {text} is an array: pass a specific task offset, as in {text}_0")
    if jobs[0].state is JobState.PENDING:
        raise Failure(f"job {text} is still pending")
    return jobs


def _list_jobs(client: RpcClient, ref: JobRef) -> list[Job]:
    return client.list_jobs(ListJobs(JobFilter(jobs=(ref,)))).jobs


def _describe_absence(client: RpcClient, ref: JobRef, text: str) -> str:
    if ref.run is not None:
        return f"SLUID {text}: {BAD_JOB}"
    records = _list_jobs(client, JobRef(ref.id)) if ref.tasks else []
    if not records:
        return f"JobId={ref.id}: {BAD_JOB}"
    return f"array task {text} not found" if records[0].array_id else f"job {ref.id} is not an array job"


def _wait(client: RpcClient, jobs: list[Job], timeout: int) -> bool:
    """Returns whether the steps have ended in time. The wait outlasts a restart of the controller."""
    loop = EventLoop()
    has_timed_out = False

    def on_timeout() -> None:
        nonlocal has_timed_out
        has_timed_out = True

    def on_answer(answer: AnyAnswer) -> None:
        if isinstance(answer, Refusal):
            raise Refused(answer.message, answer.detail)

    calls = [Subscription(client, loop, WaitForSteps(job.id), on_answer) for job in jobs]
    if timeout:
        loop.after(timeout, on_timeout)
    loop.run(until=lambda: has_timed_out or all(call.done for call in calls))
    return all(call.done for call in calls)
