"""`batchyard usage`: who held what, how long they waited for it, and how much of it they used."""

import csv
import heapq
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from itertools import chain, groupby
from typing import Any, NamedTuple

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from batchyard.cli.batchyard.insight.drawing import (
    UNKNOWN,
    Bar,
    Terminal,
    bar_column,
    borderless_table,
    format_percent,
    format_short_duration,
    number_column,
    safe_text,
    text_column,
)
from batchyard.cli.batchyard.insight.usage_totals import ResourceTotals, RunUsage, UsageTotals, usage_within
from batchyard.cli.common.query import CommandContext
from batchyard.client import values
from batchyard.client.errors import Failure
from batchyard.client.insight.job_arguments import resolve_jobs
from batchyard.client.rpc_client import HistoryClient
from batchyard.client.views.accounting_row import TimeWindow
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import JobSelection
from batchyard.client.views.job_view import JobView
from batchyard.conf.values.times import format_time, parse_time
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import JobRef


class UsageRow(NamedTuple):
    labels: tuple[str, ...]  # one for each of its _LABELS
    totals: UsageTotals


# The columns that name a row, for each value of --by. These and _FIGURES are public, as the fields of CSV and JSON.
_LABELS: dict[str, dict[str, Callable[[JobView], str]]] = {
    "user": {"user": lambda view: view.user},
    "account": {"account": lambda view: view.job.spec.account},
    "job": {
        "job": lambda view: view.label,
        "name": lambda view: view.job.spec.name,
        "user": lambda view: view.user,
        "account": lambda view: view.job.spec.account,
        "state": lambda view: view.job.state.value,
    },
}
_FIGURES: dict[str, Callable[[UsageTotals], float | None]] = {
    "jobs": lambda totals: totals.jobs,
    "gpu_hours": lambda totals: totals.gpu.held / 3600,
    "cpu_hours": lambda totals: totals.cpu.held / 3600,
    "mean_wait_seconds": lambda totals: totals.mean_wait,
    "longest_wait_seconds": lambda totals: totals.longest_wait,
    "cpu_efficiency": lambda totals: totals.cpu.efficiency,
    "memory_efficiency": lambda totals: totals.memory.efficiency,
    "gpu_efficiency": lambda totals: totals.gpu.efficiency,
    "cpu_measured": lambda totals: totals.cpu.measured_fraction,
    "memory_measured": lambda totals: totals.memory.measured_fraction,
    "gpu_measured": lambda totals: totals.gpu.measured_fraction,
}
_DEFAULT_PERIOD = 30 * 86400
_DEFAULT_ROWS = 30  # in a table
_MAX_TABLE_WIDTH = 120
_MIN_MEASURED_FRACTION = 0.5  # An efficiency that rests on less of the time than this is marked.
_GOOD_EFFICIENCY = 0.5


def _parse_past_time(value: str) -> float:
    return parse_time(value, time.time(), past=True)


@click.command("usage", short_help="Report GPU-hours, waits and efficiency.")
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@click.option("--by", type=click.Choice(list(_LABELS)), help="A row for each.  [default: user, or with JOB, job]")
@click.option("-S", "--since", type=_parse_past_time, metavar="TIME", help="As in sacct: now-7days, 2026-01-31, today.")
@click.option("-E", "--until", type=_parse_past_time, metavar="TIME", help="The end of the period.  [default: now]")
@click.option("-u", "--user", "uids", type=values.parse_users, metavar="USERS", help="Only jobs of these users.")
@click.option(
    "-A", "--account", "accounts", type=values.parse_list, metavar="NAMES", help="Only jobs of these accounts."
)
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1),
    metavar="N",
    help=f"Only the N largest.  [default: {_DEFAULT_ROWS} in a table]",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(
    jobs: tuple[str, ...],
    by: str | None,
    since: float | None,
    until: float | None,
    uids: tuple[int, ...] | None,
    accounts: tuple[str, ...] | None,
    limit: int | None,
    as_csv: bool,
    as_json: bool,
) -> None:
    """Report GPU-hours, waits and efficiency: how much jobs used of the CPUs, memory and GPUs that they held.

    It covers the last 30 days, or all of each JOB that is named.
    """
    context = CommandContext({}, HistoryClient())
    refs = list(resolve_jobs(context.rpc, jobs, os.getuid())) if jobs else []
    if as_csv and as_json:
        raise Failure("choose one of --csv and --json")
    if any(ref.step is not None for ref in refs):
        raise Failure("usage is of whole jobs; sacct --long shows what a step used")
    if until is None:
        until = context.now
    if since is None:
        since = 0 if refs else max(0, until - _DEFAULT_PERIOD)
    if since > until:
        raise Failure(f"the period starts at {format_time(since)}, after its end at {format_time(until)}")
    window = TimeWindow(since, until)
    by = by or ("job" if refs else "user")
    runs = _read_runs(context, window, refs, uids or (), accounts or ())
    grand_total = UsageTotals()
    rows: Iterable[UsageRow] = _sum_into_rows(context, runs, by, grand_total)
    if limit or not (as_csv or as_json):
        with Console(stderr=True).status("reading the history") if os.isatty(2) else nullcontext():
            rows = heapq.nlargest(limit or _DEFAULT_ROWS, rows, key=_row_size)
    if as_json:
        _print_json(_export_rows(rows, by))
    elif as_csv:
        _print_csv([*_LABELS[by], *_FIGURES], _export_rows(rows, by))
    else:
        _print_table(list(rows), by, grand_total, window)


def _read_runs(
    context: CommandContext, window: TimeWindow, refs: list[JobRef], uids: tuple[int, ...], accounts: tuple[str, ...]
) -> Iterator[RunUsage]:
    """Reads the history a page at a time. At its end, fails if a job that was named has not been seen."""
    query = ListJobHistory(tuple({ref.id for ref in refs}), uids, window.since, window.until, every_run=True)
    selection = JobSelection(refs)
    wanted_accounts = {name.lower() for name in accounts}
    unseen = defaultdict[int, list[JobRef]](list)
    for ref in refs:
        unseen[ref.id].append(ref)
    for page in context.rpc.history_pages(query):
        for job, steps in selection.with_steps(page):
            for job_id in unseen.keys() & {job.id, job.array_id}:
                unseen[job_id] = [ref for ref in unseen[job_id] if not JobSelection([ref]).jobs([job])]
            if wanted_accounts and job.spec.account.lower() not in wanted_accounts:
                continue
            if run := usage_within(window, context.now, job, steps):
                yield run
    missing = next(chain.from_iterable(unseen.values()), None)
    if missing:
        scope = " of those users in that period" if uids or window.since else ""
        raise Failure(f"there is no job {values.format_job_ref(missing)}{scope}")


def _sum_into_rows(
    context: CommandContext, runs: Iterable[RunUsage], by: str, grand_total: UsageTotals
) -> Iterator[UsageRow]:
    """Rows of jobs come by id and are not kept, since there may be millions. Other rows come largest first."""
    label_getters = _LABELS[by].values()
    totals_by_labels = defaultdict[tuple[str, ...], UsageTotals](UsageTotals)
    for _, group in groupby(runs, key=lambda run: run.job.id):
        job_runs = list(group)
        latest = JobView.of(job_runs[-1].job, context)
        labels = tuple([get(latest) for get in label_getters])
        totals = UsageTotals() if by == "job" else totals_by_labels[labels]
        for run in job_runs:
            totals.add(run)
            grand_total.add(run)
        if by == "job":
            yield UsageRow(labels, totals)
    rows = [UsageRow(labels, totals) for labels, totals in totals_by_labels.items()]
    yield from sorted(rows, key=_row_size, reverse=True)


def _row_size(row: UsageRow) -> tuple[float, float]:
    return row.totals.gpu.held, row.totals.cpu.held


def _export_rows(rows: Iterable[UsageRow], by: str) -> Iterator[dict[str, Any]]:
    """The rows as the records of CSV and JSON."""
    for row in rows:
        record: dict[str, Any] = dict(zip(_LABELS[by], row.labels, strict=True))
        for name, get in _FIGURES.items():
            figure = get(row.totals)
            record[name] = None if figure is None else round(figure, 6)
        yield record


def _print_json(records: Iterable[dict[str, Any]]) -> None:
    """Prints one list, a record at a time."""
    is_empty = True
    for record in records:
        separator = "[" if is_empty else ","
        sys.stdout.write(f"{separator}\n{json.dumps(record)}")
        is_empty = False
    print("[]" if is_empty else "\n]", flush=True)


def _escape_for_spreadsheet(cell: object) -> object:
    """A spreadsheet would run a job's name that looks like a formula."""
    if not isinstance(cell, str):
        return cell
    prefix = "'" if cell.startswith(("=", "+", "-", "@")) else ""
    return prefix + printable(cell)


def _print_csv(names: list[str], records: Iterable[dict[str, Any]]) -> None:
    writer = csv.writer(Terminal().file, lineterminator="\n")
    writer.writerow(names)
    writer.writerows(map(_escape_for_spreadsheet, record.values()) for record in records)
    sys.stdout.flush()


def _print_table(rows: list[UsageRow], by: str, grand_total: UsageTotals, window: TimeWindow) -> None:
    terminal = Terminal()
    period = f"until {format_time(window.until)}"
    if window.since:
        period = f"from {format_time(window.since)} {period}"
    if not rows:
        terminal.print(f"No job ran {period}." if window.since else "No such job has started.", soft_wrap=True)
        return
    width = min(terminal.width, _MAX_TABLE_WIDTH)
    terminal.show(f"Jobs {period}\n", _make_table(rows, by, grand_total, width), width=width)
    resources = "CPU, MEM and GPU" if grand_total.gpu.held else "CPU and MEM"
    terminal.print(f"\nWAIT is the mean. {resources} are what was used of what was held:", style="dim")
    terminal.print(f"{UNKNOWN} not measured, ~ measured for under half of the time, - none held.", style="dim")


def _make_table(rows: list[UsageRow], by: str, grand_total: UsageTotals, width: int) -> Table:
    """The rows are compared by GPU-hours, or by CPU-hours if no job held a GPU."""
    has_gpus = bool(grand_total.gpu.held)

    def compared_amount(totals: UsageTotals) -> float:
        return totals.gpu.held if has_gpus else totals.cpu.held

    table = _empty_table(by, has_gpus, width)
    largest = max(compared_amount(row.totals) for row in rows) or 1
    for labels, totals in rows:
        names = labels[:3] if by == "job" else (labels[0] or "(none)", f"{totals.jobs:,}")
        size_bar = Bar(compared_amount(totals) / largest, "cyan")
        table.add_row(*map(safe_text, names), *_figure_cells(totals, has_gpus, size_bar))
    unlisted_jobs = grand_total.jobs - sum(row.totals.jobs for row in rows)
    if unlisted_jobs:
        table.caption = f"The total has {unlisted_jobs:,} more jobs; -n shows more rows."
        table.caption_justify = "left"
    if len(rows) > 1 or unlisted_jobs:
        names = ("total", "", "") if by == "job" else ("total", f"{grand_total.jobs:,}")
        table.add_row(*map(safe_text, names), *_figure_cells(grand_total, has_gpus, Bar(None)), style="bold")
    return table


def _empty_table(by: str, has_gpus: bool, width: int) -> Table:
    columns = [text_column(by.upper(), 16)]
    if by == "job":
        columns += [text_column("NAME", width // 7), text_column("USER", 10)]
    else:
        columns.append(number_column("JOBS"))
    size_bar_column = text_column(ratio=1)
    if has_gpus:
        columns += [number_column("GPU-H"), size_bar_column, number_column("CPU-H")]
    else:
        columns += [number_column("CPU-H"), size_bar_column]
    columns.append(number_column("WAIT"))
    text_width = 52 if by == "job" else 40
    for name in ("CPU", "MEM", "GPU") if has_gpus else ("CPU", "MEM"):
        columns += [number_column(f" {name}"), bar_column((width - text_width) // 8)]
    return borderless_table(*columns)


def _figure_cells(totals: UsageTotals, has_gpus: bool, size_bar: Bar) -> list[RenderableType]:
    """The cells after a row's names, in the order of the columns of `_empty_table`."""
    cells: list[RenderableType]
    if has_gpus:
        cells = [_format_hours(totals.gpu), size_bar, _format_hours(totals.cpu)]
    else:
        cells = [_format_hours(totals.cpu), size_bar]
    cells.append("-" if totals.mean_wait is None else format_short_duration(totals.mean_wait))
    cells += _efficiency_cells(totals.cpu)
    cells += _efficiency_cells(totals.memory)
    if has_gpus:
        cells += _efficiency_cells(totals.gpu)
    return cells


def _format_hours(resource: ResourceTotals) -> str:
    hours = resource.held / 3600
    if not hours:
        return "0"
    if hours < 0.005:
        return "<0.01"
    if hours < 10:
        return f"{hours:.2f}"
    if hours < 100:
        return f"{hours:.1f}"
    return f"{hours:,.0f}"


def _efficiency_cells(resource: ResourceTotals) -> list[RenderableType]:
    """The percentage and its bar."""
    if not resource.held:
        return ["-", Bar(None)]
    efficiency = resource.efficiency
    text = format_percent(efficiency)
    if 0 < resource.measured < _MIN_MEASURED_FRACTION * resource.held:
        text = f"~{text}"
    colour = "green" if (efficiency or 0) >= _GOOD_EFFICIENCY else "yellow"
    return [Text(text), Bar(efficiency, colour)]
