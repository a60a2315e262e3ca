"""sacct: the history of jobs and their steps."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.layouts import REPORT_OPTIONS, ReportLayout, helpformat_lines
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.values import groups, nodes, one_of, users, words
from batchyard.client.views.accounting_row import AccountingRow, TimeWindow
from batchyard.client.views.fields.accounting import ACCOUNTING_FIELDS
from batchyard.client.views.job_selection import JobSelection, exact_ref, parse_job_ids
from batchyard.client.views.job_view import JobView, StepView
from batchyard.client.views.states import job_states
from batchyard.conf.values.sizes import parse_count
from batchyard.conf.values.times import format_time, parse_duration, parse_time
from batchyard.sched.model.calls import ListJobHistory, ReadPayload
from batchyard.sched.model.replies import JobsReply, PayloadReply, Refused

_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_PRESETS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,"
    "MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,"
    "AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,"
    "MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,"
    "AveDiskWrite,ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,"
    "TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,"
    "TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot",
}
_NO_LOG = "there is no job completion log; the accounting store has every job"


def _past(text: str) -> float:
    return parse_time(text, time.time(), past=True)


def _counts(text: str) -> range:
    least, dash, most = text.partition("-")
    if not (counts := range(parse_count(least), parse_count(most if dash else least) + 1)):
        raise ValueError(f"the range '{text}' runs backwards")
    return counts


def _users(text: str) -> tuple[int, ...]:
    return () if text == "-1" else users(text)


def _ids(text: str) -> tuple[int, ...]:
    return tuple(map(parse_count, words(text)))


def _flags(text: str) -> tuple[str, ...]:
    return tuple(map(one_of("schedsubmit", "schedmain", "schedbackfill", "startreceived"), words(text)))


def _list(
    name: str, short: str, value: str, help: str, parse: Callable[[str], object] = words, *aliases: str
) -> Option:
    return Option(name, short, value, help, parse, accumulates=True, aliases=aliases)


def _help(command: Command) -> Iterator[str]:
    yield from (command.synopsis, "  Valid <OPTION> values are:")
    for option in command.options:
        head = f"-{option.short}, --{option.name}:" if option.short else f"    --{option.name}:"
        reason = f"not supported: {option.refused}" if option.refused else f"no effect: {option.no_effect}"
        yield f"    {head:<22}{option.metavar:<11}{option.help or reason}"
    yield from ("", command.epilogue)


COMMAND = Command(
    "sacct",
    "sacct [<OPTION>]",
    (
        _list("accounts", "A", "NAMES", "only jobs of these accounts"),
        Option("allclusters", "L", help="jobs of all clusters, of which there is one"),
        Option("allocations", "X", help="leave out steps"),
        Option("allusers", "a", help="jobs of all users, and not only yours"),
        Option("array", help="give each pending array task a line"),
        _list("associations", "x", "IDS", "only jobs of these associations", _ids),
        Option("batch-script", "B", help="print the scripts of the jobs given by -j"),
        Option("brief", "b", help="show ids, states and exit codes"),
        Option("completion", "c", refused=_NO_LOG),
        _list("constraints", "C", "FEATURES", "only jobs that asked for all of these"),
        Option("delimiter", "", "TEXT", "what -p and -P print in place of '|'"),
        Option("duplicates", "D", help="show every run of a requeued job"),
        Option("endtime", "E", "TIME", "the end of the window: by default now, or with -s, its start", _past),
        Option("env-vars", help="print the environments of the jobs given by -j"),
        Option("expand-patterns", help="fill in %j and the like in file names"),
        Option("file", "f", "FILE", refused=_NO_LOG),
        _list("flags", "F", "FLAGS", "only jobs that were started in any of these ways", _flags),
        _list("group", "g", "GROUPS", "only jobs of these groups", groups, "gid"),
        _list("jobs", "j", "IDS", "only these jobs or steps, however old", parse_job_ids),
        Option("long", "l", help="show what the steps used"),
        _list("name", "", "NAMES", "only jobs with these names"),
        Option("ncpus", "I", "MIN[-MAX]", "only jobs that had this many CPUs", _counts),
        Option("nnodes", "i", "MIN[-MAX]", "only jobs that had this many nodes", _counts),
        _list("nodelist", "N", "NODES", "only jobs that ran on any of these nodes", nodes),
        _list("partition", "r", "NAMES", "only jobs in these partitions"),
        _list("qos", "q", "NAMES", "only jobs of these qualities of service"),
        _list("reason", "R", "REASONS", "only jobs with these reasons"),
        Option("starttime", "S", "TIME", "the start of the window: by default midnight, or with -s, now", _past),
        _list("state", "s", "STATES", "only jobs that were in these states within the window", job_states),
        Option("timelimit-max", "K", "TIME", "with -k, only jobs whose limit is at most this", parse_duration),
        Option("timelimit-min", "k", "TIME", "only jobs with this limit, or with -K, at least this", parse_duration),
        Option("truncate", "T", help="cut starts and ends to the window"),
        Option("units", "", "K|M|G|T|P", "show sizes in this unit", one_of("k", "m", "g", "t", "p")),
        Option("use-local-uid", no_effect="the recorded uids are this cluster's own"),
        _list("user", "u", "USERS", "only jobs of these users", _users, "uid"),
        _list("wckeys", "W", "KEYS", "only jobs with these workload keys"),
        Option("whole-hetjob", metavar="yes|no", implicit_value="yes", refused="there are no heterogeneous jobs"),
        *REPORT_OPTIONS,
        *query.query_options("SACCT"),
        *help_options("h"),
    ),
    epilogue="valid start/end time formats are...\n"
    "    HH:MM[:SS][AM|PM], MM/DD[/YY][-HH:MM[:SS]], YYYY-MM-DD[THH:MM[:SS]], today, noon, now[-COUNT[UNIT]]",
    help_text=_help,
)

# By option: whether a job passes, given the option's value.
_FILTERS: dict[str, Callable[..., object]] = {
    "accounts": lambda view, names: view.job.spec.account.lower() in map(str.lower, names),
    "associations": lambda view, ids: view.job.spec.association in ids,
    "constraints": lambda view, features: all(feature in view.request.constraint for feature in features),
    "flags": lambda view, flags: view.scheduler and {"startreceived", f"sched{view.scheduler.lower()}"} & set(flags),
    "group": lambda view, gids: view.job.owner.gid in gids,
    "name": lambda view, names: view.job.spec.name in names,
    "ncpus": lambda view, counts: view.allocated.get("cpu", 0) in counts,
    "nnodes": lambda view, counts: len(view.job.placement) in counts,
    "nodelist": lambda view, names: not set(names).isdisjoint(view.job.nodes),
    "partition": lambda view, names: not set(names).isdisjoint(view.partition.split(",")),
    "qos": lambda view, names: view.job.spec.qos in names,
    "reason": lambda view, reasons: view.job.reason.lower() in map(str.lower, reasons),
    "wckeys": lambda view, keys: view.job.spec.wckey in keys or view.job.spec.wckey.removeprefix("*") in keys,
}
_PAYLOADS = {"batch-script": "Batch Script for", "env-vars": "Environment used for"}
_WHOLE_JOBS = ("allocations", "json", *_PAYLOADS)  # with these, a step's id selects its job


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    query.refuse_operands(operands)
    if "helpformat" in values:
        write_lines(helpformat_lines(ACCOUNTING_FIELDS))
        return 0
    payloads = [name for name in _PAYLOADS if name in values]
    if payloads and not values.get("jobs"):
        raise Failure(f"--{payloads[0]} needs the jobs, given with -j", level="fatal")
    report = ReportLayout(_field_names(values), ACCOUNTING_FIELDS, values)
    context = CommandContext(values)
    window = chosen_window(values, context.now)
    console.info(f"Jobs in the time window from {format_time(window.since)} to {format_time(window.until)}", 1)
    rows = entries(context, window, context.rpc.jobs(_history(values, window)))
    if payloads:
        _print_payloads(context, rows, payloads)
    elif "json" in values:
        from batchyard.client.views.data_parser import accounting

        write_lines(context.json_lines(["sacct", *argv], accounting.jobs(rows)))
    else:
        write_lines(report.lines(rows))
    return 0


def _field_names(values: OptionValues) -> list[str]:
    chosen = [
        name
        for option in values
        for name in (values[option] if option == "format" else words(_PRESETS.get(option, "")))
    ]
    return chosen or list(words(os.environ.get("SACCT_FORMAT") or _DEFAULT))


def chosen_window(values: OptionValues, now: float) -> TimeWindow:
    by_state = bool(values.get("state"))
    since: float = values.get("starttime", 0 if values.get("jobs") else now if by_state else parse_time("today", now))
    until: float = values.get("endtime", since if by_state and "starttime" in values else now)
    if int(since) > until:
        raise Failure(f"Start time ({format_time(since)}) requested is after end time ({format_time(until)}).")
    return TimeWindow(int(since), int(until))


def _history(values: OptionValues, window: TimeWindow) -> ListJobHistory:
    everyone = "allusers" in values or values.get("jobs") or os.getuid() == 0
    return ListJobHistory(
        jobs=tuple({ref.id for ref in values.get("jobs", ())}),
        uids=values.get("user", () if everyone else (os.getuid(),)),
        since=window.since,
        until=window.until + 1,  # to the end of its last second
        every_run="duplicates" in values,
        steps="allocations" not in values,
    )


def _passes(view: JobView, values: OptionValues, window: TimeWindow) -> bool:
    job = view.job
    if values.get("state"):
        if not any(window.saw(job, state) for state in values["state"]):
            return False
    elif not values.get("jobs") and not window.meets(job.eligible_time or job.start_time, job.end_time):
        return False
    if "timelimit-min" in values:
        least = values["timelimit-min"] or inf
        if not least <= (job.time_limit or inf) <= (values.get("timelimit-max", least) or inf):
            return False
    return all(test(view, values[name]) for name, test in _FILTERS.items() if values.get(name))


def entries(context: CommandContext, window: TimeWindow, found: JobsReply) -> list[AccountingRow]:
    values = context.values
    selection, cut = JobSelection(values.get("jobs", ())), window if "truncate" in values else None
    listed = [(JobView.of(job, context), steps) for job, steps in selection.with_steps(found)]
    rows: list[AccountingRow] = []
    for view, steps in listed:
        if not _passes(view, values, window):
            continue
        if None in selection.steps_named(view.job) or not values.keys().isdisjoint(_WHOLE_JOBS):
            rows += [AccountingRow(task, None, steps, cut) for task in (view.tasks() if "array" in values else [view])]
        within = (step for step in steps if not cut or cut.meets(step.start_time, step.end_time))
        rows += [AccountingRow(view, StepView(step, view), [step], cut) for step in within]
    return sorted(rows, key=lambda row: (row.view.position, row.job.run))


def _print_payloads(context: CommandContext, rows: list[AccountingRow], options: list[str]) -> None:
    for view in (row.view for row in rows if not row.step):
        payload = PayloadReply(b"", b"")
        with suppress(Refused):  # it is another user's, or was dropped when the job left memory
            if view.is_batch:
                payload = context.rpc.call(ReadPayload(exact_ref(view.job)), PayloadReply)
        for option in options:
            if "noheader" not in context.values:
                write_lines([f"{_PAYLOADS[option]} {view.label}", "-" * 80])
            text = payload.script if option == "batch-script" else payload.environment.replace(b"\0", b"\n")
            sys.stdout.buffer.write(text or b"NONE\n")
            write_lines([""])
