"""batchyard usage: who held what, how long they waited for it, and how much of it they used."""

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
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.text import Text

from batchyard.cli.batchyard.insight.drawing import (
    UNKNOWN,
    Bar,
    Terminal,
    bars,
    brief,
    figures,
    grid,
    percent,
    text,
    words,
)
from batchyard.cli.batchyard.insight.tally import Resource, Run, Tally, run_within
from batchyard.cli.batchyard.insight.wait import named_jobs
from batchyard.cli.common.query import CommandContext
from batchyard.client import values
from batchyard.client.errors import Failure
from batchyard.client.views.accounting_row import TimeWindow
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_selection import JobSelection
from batchyard.client.views.job_view import JobView
from batchyard.conf.values.times import format_time, parse_time
from batchyard.sched.model.calls import ListJobHistory
from batchyard.sched.model.job import JobRef

Row = tuple[tuple[str, ...], Tally]

# What rows can be of, and the columns that name each. These and _FIGURES are public, as the fields of CSV and JSON.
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
_FIGURES: dict[str, Callable[[Tally], float | None]] = {
    "jobs": lambda tally: tally.jobs,
    "gpu_hours": lambda tally: tally.gpu.held / 3600,
    "cpu_hours": lambda tally: tally.cpu.held / 3600,
    "mean_wait_seconds": lambda tally: tally.mean_wait,
    "longest_wait_seconds": lambda tally: tally.longest_wait,
    "cpu_efficiency": lambda tally: tally.cpu.efficiency,
    "memory_efficiency": lambda tally: tally.memory.efficiency,
    "gpu_efficiency": lambda tally: tally.gpu.efficiency,
    "cpu_measured": lambda tally: tally.cpu.coverage,
    "memory_measured": lambda tally: tally.memory.coverage,
    "gpu_measured": lambda tally: tally.gpu.coverage,
}
_PERIOD, _ROWS, _WIDEST = 30 * 86400, 30, 120
_THIN = 0.5  # an efficiency that rests on less of the time than this is marked


def _past(value: str) -> float:
    return parse_time(value, time.time(), past=True)


@click.command("usage", short_help="Report GPU-hours, waits and efficiency.")
@click.argument("jobs", metavar="[JOB]...", nargs=-1)
@click.option("--by", type=click.Choice(list(_LABELS)), help="A row for each.  [default: user, or with JOB, job]")
@click.option("-S", "--since", type=_past, metavar="TIME", help="As in sacct: now-7days, 2026-01-31, today.")
@click.option("-E", "--until", type=_past, metavar="TIME", help="The end of the period.  [default: now]")
@click.option("-u", "--user", "uids", type=values.parse_users, metavar="USERS", help="Only jobs of these users.")
@click.option(
    "-A", "--account", "accounts", type=values.parse_list, metavar="NAMES", help="Only jobs of these accounts."
)
@click.option(
    "-n", "--limit", type=click.IntRange(1), metavar="N", help=f"Only the N largest.  [default: {_ROWS} in a table]"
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
    refs, context = [ref for each in jobs for ref in named_jobs(each)], CommandContext({})
    if as_csv and as_json:
        raise Failure("choose one of --csv and --json")
    if any(ref.step is not None for ref in refs):
        raise Failure("usage is of whole jobs; sacct --long shows what a step used")
    until = context.now if until is None else until
    window = TimeWindow((0 if refs else max(0, until - _PERIOD)) if since is None else since, until)
    if window.since > window.until:
        raise Failure(f"the period starts at {format_time(window.since)}, after its end at {format_time(until)}")
    by, total = by or ("job" if refs else "user"), Tally()
    rows: Iterable[Row] = _rows(context, _runs(context, window, refs, uids or (), accounts or ()), by, total)
    if limit or not (as_csv or as_json):
        with Console(stderr=True).status("reading the history") if os.isatty(2) else nullcontext():
            rows = heapq.nlargest(limit or _ROWS, rows, key=_size)
    if as_json:
        _print_json(_records(rows, by))
    elif as_csv:
        _print_csv([*_LABELS[by], *_FIGURES], _records(rows, by))
    else:
        _print_table(list(rows), by, total, window)


def _runs(
    context: CommandContext, window: TimeWindow, refs: list[JobRef], uids: tuple[int, ...], accounts: tuple[str, ...]
) -> Iterator[Run]:
    call = ListJobHistory(tuple({ref.id for ref in refs}), uids, window.since, window.until, every_run=True)
    selection, wanted = JobSelection(refs), {name.lower() for name in accounts}
    unseen = defaultdict[int, list[JobRef]](list)
    for ref in refs:
        unseen[ref.id].append(ref)
    for page in context.rpc.pages(call):
        for job, steps in selection.with_steps(page):
            for number in unseen.keys() & {job.id, job.array_id}:
                unseen[number] = [ref for ref in unseen[number] if not JobSelection([ref]).jobs([job])]
            if (not wanted or job.spec.account.lower() in wanted) and (
                run := run_within(window, context.now, job, steps)
            ):
                yield run
    for ref in chain.from_iterable(unseen.values()):
        narrowed = " of those users in that period" * bool(uids or window.since)
        raise Failure(f"there is no job {values.format_job_ref(ref)}{narrowed}")


def _rows(context: CommandContext, runs: Iterable[Run], by: str, total: Tally) -> Iterator[Row]:
    """Jobs come by id, one at a time, since there may be millions. Other rows come largest first."""
    labels, tallies = _LABELS[by].values(), defaultdict[tuple[str, ...], Tally](Tally)
    for _, group in groupby(runs, key=lambda run: run.job.id):
        mine = list(group)
        view = JobView.of(mine[-1].job, context)
        tally = tallies[tuple([label(view) for label in labels])]
        for run in mine:
            tally.add(run)
            total.add(run)
        if by == "job":
            yield tallies.popitem()
    yield from sorted(tallies.items(), key=_size, reverse=True)


def _size(row: Row) -> tuple[float, float]:
    return row[1].gpu.held, row[1].cpu.held


def _records(rows: Iterable[Row], by: str) -> Iterator[dict[str, Any]]:
    for labels, tally in rows:
        numbers = {name: (value := get(tally)) and round(value, 6) for name, get in _FIGURES.items()}
        yield dict(zip(_LABELS[by], labels, strict=True)) | numbers


def _print_json(records: Iterable[dict[str, Any]]) -> None:
    before = "["
    for record in records:
        sys.stdout.write(f"{before}\n{json.dumps(record)}")
        before = ","
    print("[]" if before == "[" else "\n]", flush=True)


def _print_csv(names: list[str], records: Iterable[dict[str, Any]]) -> None:
    def inert(cell: str) -> str:
        """A spreadsheet would run a formula."""
        return "'" * cell.startswith(("=", "+", "-", "@")) + printable(cell)

    writer = csv.writer(Terminal().file, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([inert(cell) if isinstance(cell, str) else cell for cell in each.values()] for each in records)
    sys.stdout.flush()


def _print_table(rows: list[Row], by: str, total: Tally, window: TimeWindow) -> None:
    terminal = Terminal()
    period = f" from {format_time(window.since)}" * bool(window.since) + f" until {format_time(window.until)}"
    if not rows:
        terminal.print(f"No job ran{period}." if window.since else "No such job has started.", soft_wrap=True)
        return
    held = ["gpu", "cpu"] if total.gpu.held else ["cpu"]
    used = {"CPU": "cpu", "MEM": "memory"} | ({"GPU": "gpu"} if total.gpu.held else {})
    largest = max(getattr(tally, held[0]).held for _, tally in rows)
    width = min(terminal.width, _WIDEST)
    bar_width = (width - (52 if by == "job" else 40)) // 8
    table = grid(
        words(by.upper(), 16),
        *([words("NAME", width // 7), words("USER", 10)] if by == "job" else [figures("JOBS")]),
        figures(f"{held[0].upper()}-H"),
        words(ratio=1),
        *(figures("CPU-H") for _ in held[1:]),
        figures("WAIT"),
        *(column for name in used for column in (figures(f" {name}"), bars(bar_width))),
    )

    def add(labels: Iterable[str], tally: Tally, bar: float | None, style: str = "") -> None:
        first, *others = (_hours(getattr(tally, name)) for name in held)
        wait = "-" if tally.mean_wait is None else brief(tally.mean_wait)
        cells = (cell for name in used.values() for cell in _efficiency(getattr(tally, name)))
        table.add_row(*map(text, labels), first, Bar(bar, "cyan"), *others, wait, *cells, style=style)

    for labels, tally in rows:
        named = labels[:3] if by == "job" else (labels[0] or "(none)", f"{tally.jobs:,}")
        add(named, tally, getattr(tally, held[0]).held / (largest or 1))
    if others := total.jobs - sum(tally.jobs for _, tally in rows):
        table.caption, table.caption_justify = f"The total has {others:,} more jobs; -n shows more rows.", "left"
    if len(rows) > 1 or others:
        add(("total", "", "") if by == "job" else ("total", f"{total.jobs:,}"), total, None, "bold")
    key = "CPU, MEM and GPU" if total.gpu.held else "CPU and MEM"
    terminal.show(f"Jobs{period}\n", table, width=width)
    terminal.print(f"\nWAIT is the mean. {key} are what was used of what was held:", style="dim")
    terminal.print(f"{UNKNOWN} not measured, ~ measured for under half of the time, - none held.", style="dim")


def _hours(resource: Resource) -> str:
    hours = resource.held / 3600
    return "0" if not hours else "<0.01" if hours < 0.005 else f"{hours:,.{0 if hours >= 100 else 1 + (hours < 10)}f}"


def _efficiency(resource: Resource) -> tuple[RenderableType, Bar]:
    if not resource.held:
        return "-", Bar(None)
    fraction = resource.efficiency
    mark = "~" * (0 < resource.measured < _THIN * resource.held)
    return Text(mark + percent(fraction)), Bar(fraction, "green" if (fraction or 0) >= 0.5 else "yellow")
