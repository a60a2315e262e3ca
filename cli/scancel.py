"""scancel: cancels or signals jobs and steps."""

import sys
from signal import SIGKILL
from typing import NamedTuple

from msgspec.structs import replace

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import format_job_ref, parse_job_refs, parse_list, parse_nodes, parse_text, parse_users
from batchyard.client.views.context import user_name
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import JobSelection, exact_ref, parse_job_states
from batchyard.conf.values.signals import parse_signal
from batchyard.sched.model.calls import JobFilter, KillJobs, ListJobs, SignalScope, UpdateJobs
from batchyard.sched.model.feed import UNFINISHED_STATES
from batchyard.sched.model.job import Job, JobRef, JobSpec
from batchyard.sched.model.replies import ALREADY_DONE, BAD_JOB, JOB_FINISHED, JobErrors, Refusal

# The filters that take text, and what --verbose calls each.
_FILTER_KEYS = {
    "account": "account",
    "name": "job_name",
    "nodelist": "nodelist",
    "partition": "partition",
    "qos": "qos",
    "reservation": "reservation",
    "state": "state",
    "wckey": "wckey",
}
_FILTER_OPTIONS = (*_FILTER_KEYS, "me", "user")
_JOB_IS_GONE = (ALREADY_DONE, BAD_JOB, JOB_FINISHED)


def _parse_signal(value: str) -> int:
    try:
        return parse_signal(value)
    except ValueError:
        raise ValueError(f"Unknown job signal: {value}") from None


def _parse_users(value: str) -> tuple[int, ...]:
    try:
        return parse_users(value)
    except ValueError:
        raise ValueError(f"Invalid user name: {value}") from None


COMMAND = Command(
    "scancel",
    "Usage: scancel [OPTIONS] [job_id[_array_id][.step_id]]...",
    (
        Option("account", "A", "NAME", "only jobs of this account", parse_list, variables=("SCANCEL_ACCOUNT",)),
        Option("admin-comment", "", "TEXT", "record this with each job; for administrators", parse_text),
        Option("batch", "b", help="signal the batch shell alone", variables=("SCANCEL_BATCH",)),
        Option("cron", "c", no_effect="there is no scrontab", variables=("SCANCEL_CRON",)),
        Option("ctld", help="say nothing about jobs that are unknown", variables=("SCANCEL_CTLD",)),
        Option("full", "f", help="signal the batch shell and its children too", variables=("SCANCEL_FULL",)),
        Option("hurry", "H", no_effect=query.NO_BURST_BUFFERS, variables=("SCANCEL_HURRY",)),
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
        Option("signal", "s", "SIGNAL", "send this signal, and do not cancel", _parse_signal),
        Option(
            "state",
            "t",
            "STATE",
            "only PENDING, RUNNING or SUSPENDED jobs",
            parse_job_states,
            variables=("SCANCEL_STATE",),
        ),
        Option("user", "u", "USER", "only jobs of this user", _parse_users, variables=("SCANCEL_USER",)),
        Option("verbose", "v", help="say what is being done", accumulates=True, variables=("SCANCEL_VERBOSE",)),
        Option("wckey", "", "KEY", "only jobs with this workload key", parse_text, variables=("SCANCEL_WCKEY",)),
        query.CLUSTERS,
        *help_options(),
    ),
    operands="[job_id[_array_id][.step_id]]...",
)


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    targets = _parse_targets(operands)
    filters = [option for option in _FILTER_OPTIONS if option in values]
    _check_options(values, filters, targets)
    context = CommandContext(values)
    unknown: list[JobRef] = []
    if filters or values.get("interactive"):
        targets, unknown = _match_targets(context, targets)
    for ref in unknown:
        _report_refusal(ref, Refusal(BAD_JOB), console)
    status = 1 if unknown else 0
    if not targets:
        if filters and console.verbosity > 0:
            console.error(f"No active jobs match ALL job filters, including: {_describe_filters(context)}")
        return status

    for ref in targets:
        console.info(_describe_action(values, ref), 1)
    for ref, refusal in _kill(context, targets, is_filtered=bool(filters)).failures:
        is_gone = refusal.message in _JOB_IS_GONE
        if is_gone and _may_be_gone(values, ref, is_filtered=bool(filters)):
            is_reported = console.verbosity > 0
        else:
            is_reported = not (is_gone and values.get("quiet"))
            status = 1
        if is_reported:
            _report_refusal(ref, refusal, console)
    return status


def _parse_targets(operands: list[str]) -> tuple[JobRef, ...]:
    try:
        targets = tuple(ref for word in operands for ref in parse_job_refs(word))
    except ValueError as error:
        raise Failure(str(error)) from None
    for ref in targets:
        if not ref.id:
            raise Failure(f"Invalid job id {format_job_ref(ref)}")
    return targets


def _job_or_step(ref: JobRef) -> str:
    return "job" if ref.step is None else "step"


def _describe_action(values: OptionValues, ref: JobRef) -> str:
    action = f"Signal {values['signal']} to" if "signal" in values else "Terminating"
    scope = _signal_scope(values)
    noun = f"{scope} job" if ref.step is None and scope is not SignalScope.STEPS else _job_or_step(ref)
    return f"{action} {noun} {format_job_ref(ref)}"


def _check_options(values: OptionValues, filters: list[str], targets: tuple[JobRef, ...]) -> None:
    for option in filters:
        if not values[option]:  # An empty filter, as from an unset shell variable, must not match every job.
            raise Failure(f"--{option} needs a value")
    if not filters and not targets:
        raise Failure("No job identification provided")
    if values.get("quiet") and values.get("verbose"):
        raise Failure("don't specify both --verbose (-v) and --quiet (-Q)")


# Filters


class _MatchedTargets(NamedTuple):
    matched: tuple[JobRef, ...]  # the jobs and steps that pass the filters, and under --interactive are confirmed
    unknown: list[JobRef]  # the ids that name no unfinished job at all


def _match_targets(context: CommandContext, refs: tuple[JobRef, ...]) -> _MatchedTargets:
    values = context.values
    selection = JobSelection(refs)
    job_filter = JobFilter(
        jobs=selection.whole_jobs,
        uids=_user_ids(context),
        names=(values["name"],) if "name" in values else (),
        partitions=values.get("partition", ()),
        states=UNFINISHED_STATES,
        nodes=values.get("nodelist", ()),
        reservations=values.get("reservation", ()),
    )
    verb = "Signal" if "signal" in values else "Cancel"
    matched = []
    for job in selection.jobs(context.rpc.list_jobs(ListJobs(job_filter)).jobs):
        if not _passes_own_filters(job, values):
            continue
        for step in selection.steps_named(job):
            ref = exact_ref(job, step)
            if not values.get("interactive") or _ask_to_confirm(job, ref, verb):
                matched.append(ref)
    return _MatchedTargets(tuple(matched), _unknown_targets(context, refs))


def _user_ids(context: CommandContext) -> tuple[int, ...]:
    return (context.viewer.uid,) if "me" in context.values else context.values.get("user", ())


def _passes_own_filters(job: Job, values: OptionValues) -> bool:
    """The filters that the controller does not apply. Accounts and QOSs match in any case."""
    if "account" in values and job.spec.account.lower() not in map(str.lower, values["account"]):
        return False
    if "qos" in values and job.spec.qos.lower() != values["qos"].lower():
        return False
    if "wckey" in values and job.spec.wckey != values["wckey"]:
        return False
    if "state" in values:
        return not {job.state, job.shown_state, job.state_flag}.isdisjoint(values["state"])
    return job.active or values.get("signal") in (None, SIGKILL)  # No other signal means anything to a pending job.


def _unknown_targets(context: CommandContext, refs: tuple[JobRef, ...]) -> list[JobRef]:
    if not refs or context.values.get("ctld"):
        return []
    job_filter = JobFilter(jobs=JobSelection(refs).whole_jobs, states=UNFINISHED_STATES)
    jobs = context.rpc.list_jobs(ListJobs(job_filter)).jobs
    known_ids = {job_id for job in jobs for job_id in (job.id, job.array_id, job.het_id)}
    return [ref for ref in refs if ref.id not in known_ids]


def _describe_filters(context: CommandContext) -> str:
    values = context.values
    words = []
    for option, key in _FILTER_KEYS.items():
        if option in values:
            value = values[option]
            words.append(f"{key}={value if isinstance(value, str) else ','.join(value)}")
    if uids := _user_ids(context):
        words.append(f"user_name={','.join(map(user_name, uids))}")
    return " ".join(sorted(words))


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


# Signalling


def _kill(context: CommandContext, targets: tuple[JobRef, ...], is_filtered: bool) -> JobErrors:
    """Records any --admin-comment, and then signals or cancels. If the comment is refused, nothing more is done."""
    values = context.values
    if "admin-comment" in values:
        whole_jobs = tuple(replace(ref, step=None) for ref in targets)
        update = UpdateJobs(whole_jobs, ("admin_comment",), JobSpec(admin_comment=values["admin-comment"]))
        errors = context.rpc.call(update, JobErrors)
        if any(refusal.message not in _JOB_IS_GONE for _, refusal in errors.failures):
            return errors
    scope = _signal_scope(values)
    default_signal = int(SIGKILL) if scope is SignalScope.BATCH else None
    splits_het_jobs = bool(values.get("ctld")) and is_filtered
    kill = KillJobs(targets, values.get("signal", default_signal), scope, splits_het_jobs)
    return context.rpc.call(kill, JobErrors)


def _signal_scope(values: OptionValues) -> SignalScope:
    if values.get("full"):
        return SignalScope.FULL
    if values.get("batch"):
        return SignalScope.BATCH
    return SignalScope.STEPS


def _may_be_gone(values: OptionValues, ref: JobRef, is_filtered: bool) -> bool:
    """That a job is gone is what cancelling wanted, and a job that a filter found may have ended since."""
    if ref.step is not None:
        return False
    return "signal" not in values or is_filtered or bool(values.get("ctld"))


def _report_refusal(ref: JobRef, refusal: Refusal, console: Console) -> None:
    kind = "job" if ref.step is None else "job step"
    console.error(f"Kill job error on {kind} id {format_job_ref(ref)}: {refusal.message}")
    if refusal.detail:
        console.error(refusal.detail)
