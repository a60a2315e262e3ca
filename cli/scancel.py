"""scancel: cancels or signals jobs and steps."""

import sys
from collections.abc import Iterator

from msgspec.structs import replace

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import format_job_ref, parse_job_refs, parse_list, parse_nodes, parse_text, parse_users
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import LIVE_STATES, JobSelection, exact_ref, parse_job_states
from batchyard.conf.values.signals import parse_signal
from batchyard.sched.model.calls import JobFilter, KillJobs, ListJobs, SignalScope, UpdateJobs
from batchyard.sched.model.feed import UNFINISHED_STATES
from batchyard.sched.model.job import Job, JobRef, JobSpec
from batchyard.sched.model.replies import ALREADY_DONE, BAD_JOB, JOB_FINISHED, JobErrors, Refusal

_FILTER_OPTIONS = ("account", "me", "name", "nodelist", "partition", "qos", "reservation", "state", "user", "wckey")
_JOB_IS_GONE = (ALREADY_DONE, BAD_JOB, JOB_FINISHED)


def _parse_live_states(value: str) -> tuple[str, ...]:
    states = parse_job_states(value)
    if not set(states).issubset(LIVE_STATES):
        raise ValueError(f"Valid job states are {', '.join(LIVE_STATES)}")
    return states


COMMAND = Command(
    "scancel",
    "Usage: scancel [OPTIONS] [job_id[_array_id][.step_id]]...",
    (
        Option("account", "A", "NAME", "only jobs of this account", parse_list, variables=("SCANCEL_ACCOUNT",)),
        Option("admin-comment", "", "TEXT", "record this with each job; for administrators", parse_text),
        Option("batch", "b", help="signal the batch shell alone", variables=("SCANCEL_BATCH",)),
        Option("cron", "c", no_effect="there is no scrontab", variables=("SCANCEL_CRON",)),
        Option("ctld", help="send one request to the controller, as is always done", variables=("SCANCEL_CTLD",)),
        Option("full", "f", help="signal the batch shell and its children too", variables=("SCANCEL_FULL",)),
        Option("hurry", "H", refused=query.NO_BURST_BUFFERS, variables=("SCANCEL_HURRY",)),
        Option("interactive", "i", help="ask before each job", variables=("SCANCEL_INTERACTIVE",)),
        Option("me", help="only your jobs"),
        Option(
            "name",
            "n",
            "NAME",
            "only jobs with this name",
            parse_text,
            aliases=("jobname",),
            variables=("SCANCEL_NAME",),
        ),
        Option("nodelist", "w", "NODES", "only jobs on any of these nodes", parse_nodes),
        Option("partition", "p", "NAME", "only jobs in this partition", parse_list, variables=("SCANCEL_PARTITION",)),
        Option("qos", "q", "NAME", "only jobs of this quality of service", parse_text, variables=("SCANCEL_QOS",)),
        Option("quiet", "Q", help="say nothing about jobs that have already ended"),
        Option("reservation", "R", "NAME", "only jobs of this reservation", parse_list),
        Option("sibling", "", "NAME", refused=query.NO_FEDERATION),
        Option("signal", "s", "SIGNAL", "send this signal, and do not cancel", parse_signal),
        Option(
            "state",
            "t",
            "STATE",
            "only PENDING, RUNNING or SUSPENDED jobs",
            _parse_live_states,
            variables=("SCANCEL_STATE",),
        ),
        Option("user", "u", "USER", "only jobs of this user", parse_users, variables=("SCANCEL_USER",)),
        Option("verbose", "v", help="say what is being done", accumulates=True, variables=("SCANCEL_VERBOSE",)),
        Option("wckey", "", "KEY", "only jobs with this workload key", parse_text, variables=("SCANCEL_WCKEY",)),
        query.CLUSTERS,
        *help_options(),
    ),
    operands="[job_id[_array_id][.step_id]]...",
)


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    try:
        targets = tuple(ref for word in operands for ref in parse_job_refs(word))
    except ValueError as error:
        raise Failure(str(error)) from None
    filters = [option for option in _FILTER_OPTIONS if option in values]
    _check_options(values, filters, targets)
    context = CommandContext(values)
    if filters or values.get("interactive"):
        targets = tuple(_matching_targets(context, targets))
    if not targets:
        return 0
    signal = values.get("signal")
    action = "Terminating" if signal is None else f"Signal {signal} to"
    for ref in targets:
        console.info(f"{action} {_job_or_step(ref)} {format_job_ref(ref)}", 1)
    # That a job is gone is what cancelling wanted, and a job that a filter found may have ended since.
    may_be_gone = signal is None or bool(filters)
    status = 0
    for ref, refusal in _kill(context, targets).failures:
        harmless = _is_harmless(ref, refusal, may_be_gone, quiet=console.verbosity < 0)
        if not harmless:
            status = 1
        if not harmless or console.verbosity > 0:
            _report_refusal(ref, refusal, console)
    return status


def _job_or_step(ref: JobRef) -> str:
    return "job" if ref.step is None else "step"


def _check_options(values: OptionValues, filters: list[str], targets: tuple[JobRef, ...]) -> None:
    for option in filters:
        if not values[option]:  # An empty filter, as from an unset shell variable, must not match every job.
            raise Failure(f"--{option} needs a value")
    if not filters and not targets:
        raise Failure("No job identification provided")
    if values.get("quiet") and values.get("verbose"):
        raise Failure("don't specify both --verbose (-v) and --quiet (-Q)")


def _matching_targets(context: CommandContext, refs: tuple[JobRef, ...]) -> Iterator[JobRef]:
    """The jobs and steps that pass the filters, and under --interactive are confirmed."""
    values = context.values
    selection = JobSelection(refs)
    default_states = ("RUNNING", "SUSPENDED") if "signal" in values else UNFINISHED_STATES
    job_filter = JobFilter(
        jobs=selection.whole_jobs,
        uids=(context.viewer.uid,) if "me" in values else values.get("user", ()),
        names=(values["name"],) if "name" in values else (),
        partitions=values.get("partition", ()),
        accounts=values.get("account", ()),
        states=values.get("state", default_states),
        nodes=values.get("nodelist", ()),
        reservations=values.get("reservation", ()),
    )
    verb = "Signal" if "signal" in values else "Cancel"
    for job in selection.jobs(context.rpc.list_jobs(ListJobs(job_filter)).jobs):
        if "qos" in values and job.spec.qos != values["qos"]:
            continue
        if "wckey" in values and job.spec.wckey != values["wckey"]:
            continue
        for step in selection.steps_named(job):
            ref = exact_ref(job, step)
            if not values.get("interactive") or _ask_to_confirm(job, ref, verb):
                yield ref


def _ask_to_confirm(job: Job, ref: JobRef, verb: str) -> bool:
    partition = job.partition or ",".join(job.spec.partitions)
    question = f"{verb} {_job_or_step(ref)}_id={format_job_ref(ref)} name={job.spec.name} partition={partition} [y/n]? "
    while True:
        print(printable(question), end="", flush=True)
        line = sys.stdin.buffer.readline()
        answer = line.strip().lower()
        if not line or answer.startswith(b"n"):
            return False
        if answer.startswith(b"y"):
            return True


def _kill(context: CommandContext, targets: tuple[JobRef, ...]) -> JobErrors:
    """Records any --admin-comment, and then signals or cancels. If the comment is refused, nothing more is done."""
    values = context.values
    if "admin-comment" in values:
        whole_jobs = tuple(replace(ref, step=None) for ref in targets)
        update = UpdateJobs(whole_jobs, ("admin_comment",), JobSpec(admin_comment=values["admin-comment"]))
        errors = context.rpc.call(update, JobErrors)
        if any(refusal.message not in _JOB_IS_GONE for _, refusal in errors.failures):
            return errors
    return context.rpc.call(KillJobs(targets, values.get("signal"), _signal_scope(values)), JobErrors)


def _signal_scope(values: OptionValues) -> SignalScope:
    if values.get("full"):
        return SignalScope.FULL
    if values.get("batch"):
        return SignalScope.BATCH
    return SignalScope.STEPS


def _is_harmless(ref: JobRef, refusal: Refusal, may_be_gone: bool, quiet: bool) -> bool:
    if refusal.message not in _JOB_IS_GONE:
        return False
    return quiet or (may_be_gone and ref.step is None)


def _report_refusal(ref: JobRef, refusal: Refusal, console: Console) -> None:
    kind = "job" if ref.step is None else "job step"
    console.error(f"Kill job error on {kind} id {format_job_ref(ref)}: {refusal.message}")
    if refusal.detail:
        console.error(refusal.detail)
