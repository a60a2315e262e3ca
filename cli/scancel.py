"""scancel: cancels or signals jobs and steps."""

import os
import sys
from collections.abc import Iterator

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import format_job_ref, nodes, text, users, words
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import JobSelection, exact_ref, parse_job_ids
from batchyard.client.views.states import LIVE, job_states
from batchyard.conf.values.signals import parse_signal
from batchyard.sched.model.calls import JobFilter, KillJobs, ListJobs, SignalScope, UpdateJobs
from batchyard.sched.model.feed import UNFINISHED_STATES
from batchyard.sched.model.job import Job, JobRef, JobSpec
from batchyard.sched.model.replies import ALREADY_DONE, BAD_JOB, JOB_FINISHED, JobErrors, Refusal

_FILTERS = ("account", "me", "name", "nodelist", "partition", "qos", "reservation", "state", "user", "wckey")
_GONE = (ALREADY_DONE, BAD_JOB, JOB_FINISHED)


def _states(value: str) -> tuple[str, ...]:
    if not set(states := job_states(value)) <= set(LIVE):
        raise ValueError(f"Valid job states are {', '.join(LIVE)}")
    return states


COMMAND = Command(
    "scancel",
    "Usage: scancel [OPTIONS] [job_id[_array_id][.step_id]]...",
    (
        Option("account", "A", "NAME", "only jobs of this account", words, variables=("SCANCEL_ACCOUNT",)),
        Option("admin-comment", "", "TEXT", "record this with each job; for administrators", text),
        Option("batch", "b", help="signal the batch shell alone", variables=("SCANCEL_BATCH",)),
        Option("cron", "c", no_effect="there is no scrontab", variables=("SCANCEL_CRON",)),
        Option("ctld", help="send one request to the controller, as is always done", variables=("SCANCEL_CTLD",)),
        Option("full", "f", help="signal the batch shell and its children too", variables=("SCANCEL_FULL",)),
        Option("hurry", "H", refused=query.NO_BURST_BUFFERS, variables=("SCANCEL_HURRY",)),
        Option("interactive", "i", help="ask before each job", variables=("SCANCEL_INTERACTIVE",)),
        Option("me", help="only your jobs"),
        Option(
            "name", "n", "NAME", "only jobs with this name", text, aliases=("jobname",), variables=("SCANCEL_NAME",)
        ),
        Option("nodelist", "w", "NODES", "only jobs on any of these nodes", nodes),
        Option("partition", "p", "NAME", "only jobs in this partition", words, variables=("SCANCEL_PARTITION",)),
        Option("qos", "q", "NAME", "only jobs of this quality of service", text, variables=("SCANCEL_QOS",)),
        Option("quiet", "Q", help="say nothing about jobs that have already ended"),
        Option("reservation", "R", "NAME", "only jobs of this reservation", words),
        Option("sibling", "", "NAME", refused=query.NO_FEDERATION),
        Option("signal", "s", "SIGNAL", "send this signal, and do not cancel", parse_signal),
        Option("state", "t", "STATE", "only PENDING, RUNNING or SUSPENDED jobs", _states, variables=("SCANCEL_STATE",)),
        Option("user", "u", "USER", "only jobs of this user", users, variables=("SCANCEL_USER",)),
        Option("verbose", "v", help="say what is being done", accumulates=True, variables=("SCANCEL_VERBOSE",)),
        Option("wckey", "", "KEY", "only jobs with this workload key", text, variables=("SCANCEL_WCKEY",)),
        query.CLUSTERS,
        *help_options(),
    ),
    operands="[job_id[_array_id][.step_id]]...",
)


def main(argv: list[str], console: Console) -> int:
    values, operands = COMMAND.parse(argv, console)
    try:
        targets = tuple(ref for word in operands for ref in parse_job_ids(word))
    except ValueError as error:
        raise Failure(str(error)) from None
    filtered = _check(values, targets)
    context = CommandContext(values)
    if filtered or values.get("interactive"):
        targets = tuple(_matching(context, targets))
    if not targets:
        return 0
    signal = values.get("signal")
    for ref in targets:
        kind = "job" if ref.step is None else "step"
        console.info(f"{'Terminating' if signal is None else f'Signal {signal} to'} {kind} {format_job_ref(ref)}", 1)
    failures: list[tuple[JobRef, Refusal]] = []
    if "admin-comment" in values:
        whole = tuple(JobRef(ref.id, ref.tasks) for ref in targets)
        update = UpdateJobs(whole, ("admin_comment",), JobSpec(admin_comment=values["admin-comment"]))
        failures += context.rpc.call(update, JobErrors).failures
    if all(refusal.message in _GONE for _, refusal in failures):
        scope = (
            SignalScope.FULL if values.get("full") else SignalScope.BATCH if values.get("batch") else SignalScope.STEPS
        )
        failures = list(context.rpc.call(KillJobs(targets, signal, scope), JobErrors).failures)
    # That a job is gone is what cancelling wanted, and one that a filter found may have ended since.
    return max([_report(*failure, filtered or signal is None, console) for failure in failures], default=0)


def _check(values: OptionValues, targets: tuple[JobRef, ...]) -> bool:
    """Whether there is a filter. An empty one, as from an unset shell variable, must not match every job."""
    filters = [name for name in _FILTERS if name in values]
    if empty := [name for name in filters if not values[name]]:
        raise Failure(f"--{empty[0]} needs a value")
    if not filters and not targets:
        raise Failure("No job identification provided")
    if values.get("quiet") and values.get("verbose"):
        raise Failure("don't specify both --verbose (-v) and --quiet (-Q)")
    return bool(filters)


def _matching(context: CommandContext, refs: tuple[JobRef, ...]) -> Iterator[JobRef]:
    values, selection = context.values, JobSelection(refs)
    wanted = JobFilter(
        jobs=selection.whole_jobs,
        uids=(os.getuid(),) if "me" in values else values.get("user", ()),
        names=(values["name"],) if "name" in values else (),
        partitions=values.get("partition", ()),
        accounts=values.get("account", ()),
        states=values.get("state", ("RUNNING", "SUSPENDED") if "signal" in values else UNFINISHED_STATES),
        nodes=values.get("nodelist", ()),
        reservations=values.get("reservation", ()),
    )
    for job in selection.jobs(context.rpc.jobs(ListJobs(wanted)).jobs):
        if values.get("qos", job.spec.qos) == job.spec.qos and values.get("wckey", job.spec.wckey) == job.spec.wckey:
            for ref in (exact_ref(job, step) for step in selection.steps_named(job)):
                if not values.get("interactive") or _confirmed(job, ref, "Signal" if "signal" in values else "Cancel"):
                    yield ref


def _confirmed(job: Job, ref: JobRef, verb: str) -> bool:
    kind = "job" if ref.step is None else "step"
    partition = job.partition or ",".join(job.spec.partitions)
    question = printable(f"{verb} {kind}_id={format_job_ref(ref)} name={job.spec.name} partition={partition} [y/n]? ")
    while True:
        print(question, end="", flush=True)
        line = sys.stdin.buffer.readline()
        if not line or (answer := line.strip().lower()[:1]) == b"n":
            return False
        if answer == b"y":
            return True


def _report(ref: JobRef, refusal: Refusal, may_be_gone: bool, console: Console) -> int:
    harmless = refusal.message in _GONE and (console.verbosity < 0 or (may_be_gone and ref.step is None))
    if not harmless or console.verbosity > 0:
        kind = "job" if ref.step is None else "job step"
        console.error(f"Kill job error on {kind} id {format_job_ref(ref)}: {refusal.message}")
        if refusal.detail:
            console.error(refusal.detail)
    return int(not harmless)
