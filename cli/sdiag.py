"""sdiag: what the controller has done, and how long that took."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.query import CommandContext
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.views.data_parser.statistics import statistics
from batchyard.client.views.escaping import printable
from batchyard.sched.model.replies import Done
from batchyard.sched.model.statistics import RECENT_SECONDS, Pause, ReadStatistics, ResetStatistics, Served, Statistics

COMMAND = Command(
    "sdiag",
    "Usage: sdiag [OPTIONS]",
    (
        Option("all", "a", help="show the figures, as is the default"),
        replace(query.CLUSTERS, aliases=("cluster",)),
        Option("no-trunc", help="cut no line short, as is always so"),
        Option("reset", "r", help="set the counts to 0; for operators"),
        Option("sort-by-id", "i", help="sort the calls by their number, and not by their count"),
        Option("sort-by-time", "t", help="sort the calls by their total time"),
        Option("sort-by-time2", "T", help="sort the calls by their mean time"),
        *(option for option in query.query_options("SDIAG") if option.name in ("json", "yaml")),
        *help_options("h"),
    ),
)
_ORDERS: dict[str, Callable[[Served], int]] = {
    "sort-by-id": lambda calls: calls.id,
    "sort-by-time": lambda calls: -calls.time,
    "sort-by-time2": lambda calls: -calls.mean,
}
# Scripts parse this. A line that starts with `NAME?` is shown only if that figure is not 0.
_LAYOUT = """\
*******************************************************
sdiag output at {req_time}
Data since      {req_time_start}
*******************************************************
Server thread count:  {server_thread_count}
Agent queue size:     {agent_queue_size}
Agent count:          {agent_count}
Agent thread count:   {agent_thread_count}
DBD Agent queue size: {dbd_agent_queue_size}

Jobs submitted: {jobs_submitted}
Jobs started:   {jobs_started}
Jobs completed: {jobs_completed}
Jobs canceled:  {jobs_canceled}
Jobs failed:    {jobs_failed}

Job states ts:  {job_states_ts}
Jobs pending:   {jobs_pending}
Jobs running:   {jobs_running}

Main schedule statistics (microseconds):
\tLast cycle:   {schedule_cycle_last}
\tMax cycle:    {schedule_cycle_max}
\tTotal cycles: {schedule_cycle_total}
schedule_cycle_total?\tMean cycle:   {schedule_cycle_mean}
schedule_cycle_total?\tMean depth cycle:  {schedule_cycle_mean_depth}
\tCycles per minute: {schedule_cycle_per_minute}
\tLast queue length: {schedule_queue_length}

Backfilling stats
\tTotal backfilled jobs (since last slurm start): {bf_backfilled_jobs}
\tTotal backfilled jobs (since last stats cycle start): {bf_last_backfilled_jobs}
\tTotal backfilled heterogeneous job components: {bf_backfilled_het_jobs}
\tTotal cycles: {bf_cycle_counter}
\tLast cycle when: {bf_when_last_cycle}
\tLast cycle: {bf_cycle_last}
\tMax cycle:  {bf_cycle_max}
bf_cycle_counter?\tMean cycle: {bf_cycle_mean}
\tLast depth cycle: {bf_last_depth}
\tLast depth cycle (try sched): {bf_last_depth_try}
bf_cycle_counter?\tDepth Mean: {bf_depth_mean}
bf_cycle_counter?\tDepth Mean (try depth): {bf_depth_mean_try}
\tLast queue length: {bf_queue_len}
bf_cycle_counter?\tQueue length mean: {bf_queue_len_mean}
\tLast table size: {bf_table_size}
bf_cycle_counter?\tMean table size: {bf_table_size_mean}

Latency for 1000 calls to gettimeofday(): {gettimeofday_latency} microseconds
"""


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    query.refuse_operands(operands)
    context = CommandContext(values)
    if _last_of(values, "all", "reset") == "reset":
        with query.reported_as("slurm_reset_statistics", console):
            context.rpc.call(ResetStatistics(), Done)
        write_lines(["Reset scheduling statistics"])
        return 0
    with query.reported_as("slurm_get_statistics", console):
        figures = context.rpc.call(ReadStatistics(), Statistics)
    if "json" in values:
        write_lines(context.json_lines(["sdiag", *argv], {"statistics": statistics(figures)}))
    else:
        write_lines(_lines(figures, _ORDERS.get(_last_of(values, *_ORDERS), lambda calls: -calls.count)))
    return 0


def _last_of(values: OptionValues, *names: str) -> str:
    return next((name for name in reversed(values) if name in names), "")


def _lines(figures: Statistics, order: Callable[[Served], int]) -> Iterator[str]:
    named = statistics(figures)
    for name in ("req_time", "req_time_start", "job_states_ts", "bf_when_last_cycle"):
        when = named[name]["number"]
        named[name] = f"{time.ctime(when)} ({when})" if when else "N/A"
    for line in _LAYOUT.splitlines():
        condition, _, text = line.rpartition("?")
        if not condition or named[condition]:
            yield text.format_map(named)
    yield from ("", "Remote Procedure Call statistics by message type")
    yield from (f"\t{each.name:40}({each.id:5}) {_times(each)}" for each in sorted(figures.by_kind, key=order))
    yield from ("", "Remote Procedure Call statistics by user")
    for each in sorted(figures.by_user, key=order):
        yield f"\t{printable(each.name or str(each.id)):16}({each.id:8}) {_times(each)}"
    yield from ("", "Pending RPC statistics", "\tNo pending RPCs")
    yield from ("", f"Pauses of the controller in the last {RECENT_SECONDS // 60} minutes (microseconds)")
    yield f"\tLongest:  {_pause(figures.longest_pause)}"
    yield f"\tMost CPU: {_pause(figures.costliest_pause)}"


def _pause(pause: Pause) -> str:
    if not pause.time:
        return "N/A"
    return f"elapsed:{pause.elapsed:<7} cpu:{pause.cpu:<7} at {time.ctime(pause.time)}, cause: {pause.cause}"


def _times(calls: Served) -> str:
    return f"count:{calls.count:<6} ave_time:{calls.mean:<6} total_time:{calls.time}"
