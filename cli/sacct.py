"""sacct: the history of jobs and their steps."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any, NamedTuple

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import REPORT_OPTIONS, ReportLayout, helpformat_lines, report_help_lines
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.rpc_client import HistoryClient
from batchyard.client.values import (
    one_of,
    parse_boolean,
    parse_groups,
    parse_list,
    parse_nodes,
    parse_users,
)
from batchyard.client.views.accounting_row import AccountingRow, TimeWindow, accounted_reason
from batchyard.client.views.fields.accounting import SACCT_FIELDS
from batchyard.client.views.job_selection import JobSelection, JobWithSteps, exact_ref, parse_job_states
from batchyard.client.views.job_view import JobView, StepView
from batchyard.conf.values.sizes import parse_count
from batchyard.conf.values.times import format_time, parse_duration, parse_time
from batchyard.sched.model.calls import ListJobHistory, ReadPayload
from batchyard.sched.model.job import Job, JobRef, JobState
from batchyard.sched.model.replies import JobsReply, PayloadReply, Refused
from batchyard.sched.model.resize import records_by_size
from batchyard.sched.model.step import Step, step_number

_DEFAULT_FORMAT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_FORMATS_BY_OPTION = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,"
    "MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,"
    "AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,"
    "MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,"
    "AveDiskWrite,ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,"
    "TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,"
    "TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot",
}
_NO_COMPLETION_LOG = "there is no job completion log; the accounting store has every job"
_ACCOUNTED_STATES = (*JobState, "BOOT_FAIL", "RESIZING", "REVOKED")


def _parse_past_time(text: str) -> float:
    return parse_time(text, time.time(), past=True)


def _parse_count_range(text: str) -> range:
    first, dash, last = text.partition("-")
    minimum = parse_count(first)
    maximum = parse_count(last) if dash else minimum
    if minimum > maximum:
        raise ValueError(f"the range '{text}' runs backwards")
    return range(minimum, maximum + 1)


def _parse_states(text: str) -> tuple[str, ...]:
    if text.lower() == "all":
        return _ACCOUNTED_STATES
    states = parse_job_states(text)
    for state in states:
        if state not in _ACCOUNTED_STATES:
            raise ValueError(f"job state {state} is not supported / accounted; only squeue shows it")
    return states


def _parse_users_or_all(text: str) -> tuple[int, ...]:
    return () if text == "-1" else parse_users(text)


def _parse_ids(text: str) -> tuple[int, ...]:
    return tuple(map(parse_count, parse_list(text)))


def _parse_flags(text: str) -> tuple[str, ...]:
    return tuple(map(one_of("schedsubmit", "schedmain", "schedbackfill", "startreceived"), parse_list(text)))


def _list_option(
    name: str, short: str, value: str, help: str, parse: Callable[[str], object] = parse_list, *aliases: str
) -> Option:
    """An option that takes a list, and whose repeats add to it."""
    return Option(name, short, value, help, parse, accumulates=True, aliases=aliases)


COMMAND = Command(
    "sacct",
    "sacct [<OPTION>]",
    (
        _list_option("accounts", "A", "NAMES", "only jobs of these accounts"),
        Option("allclusters", "L", help="jobs of all clusters, of which there is one"),
        Option("allocations", "X", help="leave out steps"),
        Option("allusers", "a", help="jobs of all users, and not only yours"),
        Option("array", help="give each pending array task a line"),
        _list_option("associations", "x", "IDS", "only jobs of these associations", _parse_ids),
        Option("batch-script", "B", help="print the scripts of the jobs given by -j"),
        Option("brief", "b", help="show ids, states and exit codes"),
        Option("completion", "c", refused=_NO_COMPLETION_LOG),
        _list_option("constraints", "C", "FEATURES", "only jobs that asked for all of these"),
        Option("delimiter", "", "TEXT", "what -p and -P print in place of '|'"),
        Option("duplicates", "D", help="show every run of a requeued job"),
        Option(
            "endtime", "E", "TIME", "the end of the window: by default now, or with -s, its start", _parse_past_time
        ),
        Option("env-vars", help="print the environments of the jobs given by -j"),
        Option("expand-patterns", help="fill in %j and the like in file names"),
        Option("file", "f", "FILE", refused=_NO_COMPLETION_LOG),
        _list_option("flags", "F", "FLAGS", "only jobs that were started in any of these ways", _parse_flags),
        _list_option("group", "g", "GROUPS", "only jobs of these groups", parse_groups, "gid"),
        _list_option("jobs", "j", "IDS", "only these jobs or steps, however old", query.parse_accounted_ids),
        Option("long", "l", help="show what the steps used"),
        _list_option("name", "", "NAMES", "only jobs with these names"),
        Option("ncpus", "I", "MIN[-MAX]", "only jobs that had this many CPUs", _parse_count_range),
        Option("nnodes", "i", "MIN[-MAX]", "only jobs that had this many nodes", _parse_count_range),
        _list_option("nodelist", "N", "NODES", "only jobs that ran on any of these nodes", parse_nodes),
        _list_option("partition", "r", "NAMES", "only jobs in these partitions"),
        _list_option("qos", "q", "NAMES", "only jobs of these qualities of service"),
        _list_option("reason", "R", "REASONS", "only jobs with these reasons"),
        Option(
            "starttime", "S", "TIME", "the start of the window: by default midnight, or with -s, now", _parse_past_time
        ),
        _list_option("state", "s", "STATES", "only jobs that were in these states within the window", _parse_states),
        Option("timelimit-max", "K", "TIME", "with -k, only jobs whose limit is at most this", parse_duration),
        Option("timelimit-min", "k", "TIME", "only jobs with this limit, or with -K, at least this", parse_duration),
        Option("truncate", "T", help="cut starts and ends to the window"),
        Option("units", "", "K|M|G|T|P", "show sizes in this unit", one_of("k", "m", "g", "t", "p")),
        Option("use-local-uid", no_effect="the recorded uids are this cluster's own"),
        _list_option("user", "u", "USERS", "only jobs of these users", _parse_users_or_all, "uid"),
        _list_option("wckeys", "W", "KEYS", "only jobs with these workload keys"),
        Option(
            "whole-hetjob",
            "",
            "yes|no",
            "with -j, show all components, or only those named",
            parse_boolean,
            implicit_value="yes",
        ),
        *REPORT_OPTIONS,
        *query.query_options("SACCT"),
        *help_options("h"),
    ),
    epilogue="valid start/end time formats are...\n"
    "    HH:MM[:SS][AM|PM], MM/DD[/YY][-HH:MM[:SS]], YYYY-MM-DD[THH:MM[:SS]], today, noon, now[-COUNT[UNIT]]",
    help_text=report_help_lines,
)


def _has_any_flag(view: JobView, flags: tuple[str, ...]) -> bool:
    """Every job has StartReceived, which in Slurm says only that the database has its record."""
    return "startreceived" in flags or f"sched{view.scheduler.lower()}" in flags


def _is_among(name: str, names: tuple[str, ...]) -> bool:
    """Slurm's database compares names in any case."""
    return name.lower() in map(str.lower, names)


# For each option that filters: whether a job passes, given its view and the option's value.
_FILTERS: dict[str, Callable[[JobView, Any], bool]] = {
    "accounts": lambda view, names: _is_among(view.job.spec.account, names),
    "associations": lambda view, ids: view.job.spec.association in ids,
    "constraints": lambda view, features: all(feature in view.request.constraint for feature in features),
    "flags": _has_any_flag,
    "group": lambda view, gids: view.job.owner.gid in gids,
    "name": lambda view, names: _is_among(view.job.spec.name, names),
    "ncpus": lambda view, counts: view.allocated_tres.get("cpu", 0) in counts,
    "nnodes": lambda view, counts: len(view.job.placement) in counts,
    "nodelist": lambda view, names: not set(names).isdisjoint(view.job.nodes),
    "partition": lambda view, names: any(_is_among(name, names) for name in view.partition.split(",")),
    "qos": lambda view, names: _is_among(view.job.spec.qos, names),
    "reason": lambda view, reasons: _is_among(accounted_reason(view.job), reasons),
    "wckeys": lambda view, keys: view.job.spec.wckey in keys or view.job.spec.wckey.removeprefix("*") in keys,
}
# The options that print what a job was submitted with, and the start of the title above that.
_PAYLOAD_TITLES = {"batch-script": "Batch Script for", "env-vars": "Environment used for"}
# With these options, the id of a step selects its job too.
_WHOLE_JOB_OPTIONS = ("allocations", "json", *_PAYLOAD_TITLES)


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    query.refuse_operands(operands)
    if "helpformat" in values:
        write_lines(helpformat_lines(SACCT_FIELDS))
        return 0
    payload_options = [option for option in _PAYLOAD_TITLES if option in values]
    if payload_options and not values.get("jobs"):
        raise Failure(f"--{payload_options[0]} needs the jobs, given with -j", level="fatal")
    layout = ReportLayout(_field_names(values), SACCT_FIELDS, values)
    context = CommandContext(values, HistoryClient())
    window = _time_window(values, context.now)
    console.info(_describe_window(values, window), 1)
    refs = values.get("jobs", ())
    history = context.rpc.list_jobs(_history_query(context, window, refs))
    if refs and any(job.het_id for job in history.jobs):
        refs = _component_refs(refs, history.jobs, values.get("whole-hetjob"))
        history = context.rpc.list_jobs(_history_query(context, window, refs))
    rows = _make_rows(context, window, JobSelection(refs), history)
    if payload_options:
        _print_payloads(context, rows, payload_options)
    elif "json" in values:
        from batchyard.client.views.data_parser.accounting import dump_job_history

        write_lines(context.json_lines(["sacct", *argv], dump_job_history(rows)))
    else:
        write_lines(layout.lines(rows))
    return 0


def _field_names(values: OptionValues) -> list[str]:
    """--format, --brief and --long add up."""
    names = list(values.get("format", ()))
    for option, text in _FORMATS_BY_OPTION.items():
        if option in values:
            names += parse_list(text)
    return names or list(parse_list(os.environ.get("SACCT_FORMAT") or _DEFAULT_FORMAT))


def _time_window(values: OptionValues, now: float) -> TimeWindow:
    """The window, with the defaults that sacct's manual gives under DEFAULT TIME WINDOW."""
    if "starttime" in values:
        since = values["starttime"]
    elif values.get("jobs"):
        since = 0
    elif values.get("state"):
        since = now
    else:
        since = parse_time("today", now)
    if "endtime" in values:
        until = values["endtime"]
    elif values.get("state") and "starttime" in values:
        until = since
    else:
        until = now
    if int(since) > until:
        raise Failure(f"Start time ({format_time(since)}) requested is after end time ({format_time(until)}).")
    return TimeWindow(int(since), int(until))


def _describe_window(values: OptionValues, window: TimeWindow) -> str:
    states = ",".join(values.get("state", ())) or "Eligible"
    since = time.ctime(window.since) if window.since else "Epoch 0"
    return f"Jobs {states} in the time window from {since} to {time.ctime(window.until)}"


def _component_refs(refs: tuple[JobRef, ...], jobs: list[Job], whole_hetjob: bool | None) -> tuple[JobRef, ...]:
    """Replace each id of a heterogeneous job with those of the components to show. A leader's bare id means all."""
    components = {job.id: job for job in jobs if job.het_id}
    result = []
    for ref in refs:
        job = components.get(ref.record_id)
        if not job or not ref.admits(job):
            result.append(ref)
        elif whole_hetjob or (whole_hetjob is None and ref.is_bare and job.id == job.het_id):
            result += [JobRef(job.het_id, step=ref.step, het_offset=offset) for offset in range(job.het_size)]
        else:
            result.append(exact_ref(job, ref.step) if ref.is_bare else ref)
    return tuple(result)


def _history_query(context: CommandContext, window: TimeWindow, refs: tuple[JobRef, ...]) -> ListJobHistory:
    values = context.values
    all_users = "allusers" in values or values.get("jobs") or context.viewer.uid == 0
    default_uids = () if all_users else (context.viewer.uid,)
    return ListJobHistory(
        jobs=tuple({ref.record_id for ref in refs}),
        uids=values.get("user", default_uids),
        since=window.since,
        until=window.until + 1,  # to the end of its last second
        every_run=True,  # the latest may not be the one that passes the filters
        steps="allocations" not in values,
    )


def _is_in_window(view: JobView, values: OptionValues, window: TimeWindow) -> bool:
    if values.get("state"):
        return any(window.saw_job_in_state(view, state) for state in values["state"])
    if values.get("jobs"):
        return True
    return window.overlaps(view.eligible_time or view.job.start_time, view.job.end_time)


def _has_wanted_time_limit(job: Job, values: OptionValues) -> bool:
    if "timelimit-min" not in values:
        return True
    minimum: float = values["timelimit-min"] or inf
    maximum: float = values.get("timelimit-max", minimum) or inf
    return minimum <= (job.time_limit or inf) <= maximum


def _passes_filters(view: JobView, values: OptionValues, window: TimeWindow) -> bool:
    if not _is_in_window(view, values, window) or not _has_wanted_time_limit(view.job, values):
        return False
    return all(passes(view, values[option]) for option, passes in _FILTERS.items() if values.get(option))


class _Entry(NamedTuple):
    """One record of the accounting, which is a run of a job at one size, with the steps that are listed under it."""

    view: JobView
    steps: list[Step]


def _entries_of_run(context: CommandContext, selection: JobSelection, run: JobWithSteps) -> list[_Entry]:
    """As in Slurm, all the steps of a run that was resized are under its first record. A SLUID names one record."""
    steps = sorted(run.steps, key=lambda step: (step.is_numbered, abs(step_number(step.id))))
    first, *later = [JobView.of(record, context) for record in records_by_size(run.job)]
    entries = [_Entry(first, steps), *(_Entry(view, []) for view in later)]
    if selection.names_only_by_sluid(run.job):
        named = {ref.resizes for ref in selection.sluids_naming(run.job)}
        return [entry for entry in entries if len(entry.view.job.resizes) in named]
    return entries


def _select_entries(
    context: CommandContext, window: TimeWindow, selection: JobSelection, history: JobsReply
) -> list[_Entry]:
    """The records that pass the filters, in the order of their submission.

    Without --duplicates, a job has only the latest of its runs that pass, and those that a SLUID names.
    """
    values = context.values
    entries = []
    latest_runs: dict[int, int] = {}
    for run in selection.with_steps(history):
        for entry in _entries_of_run(context, selection, run):
            if _passes_filters(entry.view, values, window):
                entries.append(entry)
                latest_runs[run.job.id] = max(run.job.run, latest_runs.get(run.job.id, 0))

    def is_shown(job: Job) -> bool:
        return "duplicates" in values or job.run == latest_runs[job.id] or bool(selection.sluids_naming(job))

    shown = [entry for entry in entries if is_shown(entry.view.job)]
    return sorted(shown, key=lambda entry: (int(entry.view.job.submit_time), entry.view.id_order, entry.view.job.run))


def _is_step_shown(step: Step, values: OptionValues, window: TimeWindow) -> bool:
    if values.get("nodelist") and set(values["nodelist"]).isdisjoint(step.nodes):
        return False
    return "truncate" not in values or window.overlaps(step.start_time, step.end_time)


def _make_rows(
    context: CommandContext, window: TimeWindow, selection: JobSelection, history: JobsReply
) -> list[AccountingRow]:
    """The row of each selected record, followed by the rows of its steps."""
    values = context.values
    truncate_to = window if "truncate" in values else None
    shows_whole_jobs = any(option in values for option in _WHOLE_JOB_OPTIONS)
    rows = []
    for view, steps in _select_entries(context, window, selection, history):
        if shows_whole_jobs or None in selection.steps_named(view.job):
            for task_view in view.split_by_task() if "array" in values else [view]:
                rows.append(AccountingRow(task_view, None, steps, truncate_to))
        for step in steps:
            if _is_step_shown(step, values, window):
                rows.append(AccountingRow(view, StepView(step, view), [step], truncate_to))
    return rows


def _read_payload(context: CommandContext, view: JobView) -> PayloadReply:
    if view.is_batch:
        with suppress(Refused):  # It is another user's, or it was dropped when the job left memory.
            return context.rpc.call(ReadPayload(exact_ref(view.job)), PayloadReply)
    return PayloadReply(b"", b"")


def _print_payloads(context: CommandContext, rows: list[AccountingRow], options: list[str]) -> None:
    for row in rows:
        if row.step_view:
            continue
        payload = _read_payload(context, row.job_view)
        for option in options:
            if "noheader" not in context.values:
                write_lines([f"{_PAYLOAD_TITLES[option]} {row.job_view.label}", "-" * 80])
            data = payload.script if option == "batch-script" else payload.environment.replace(b"\0", b"\n")
            sys.stdout.buffer.write(data or b"NONE\n")
            write_lines([""])
