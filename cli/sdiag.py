"""sdiag: what the controller has done, and how long that took."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from batchyard.cli.common import query
from batchyard.cli.common.command import Command
from batchyard.cli.common.console import Console, write_lines
from batchyard.cli.common.query import CommandContext
from batchyard.client.options import Option, OptionValues, help_options
from batchyard.client.views.data_parser.statistics import dump_statistics
from batchyard.client.views.escaping import printable
from batchyard.sched.model.replies import Done
from batchyard.sched.model.statistics import (
    RECENT_SECONDS,
    LoopPause,
    ReadStatistics,
    ResetStatistics,
    RpcTotals,
    Statistics,
)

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
_SORT_KEYS_BY_OPTION: dict[str, Callable[[RpcTotals], int]] = {
    "sort-by-id": lambda rpcs: rpcs.id,
    "sort-by-time": lambda rpcs: -rpcs.time,
    "sort-by-time2": lambda rpcs: -rpcs.mean,
}
# Scripts parse this. A line that starts with `NAME?` is shown only if that figure is not 0.
_TEMPLATE = """\
*******************************************************
sdiag output at {req_time}
Data since      {req_time_start}
*******************************************************
Server thread count:  {server_thread_count}
RPC queue enabled:    0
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

Main scheduler exit:
\tEnd of job queue:{schedule_exit[end_job_queue]:2}
\tHit default_queue_depth:{schedule_exit[default_queue_depth]:2}
\tHit sched_max_job_start:{schedule_exit[max_job_start]:2}
\tBlocked on licenses:{schedule_exit[licenses]:2}
\tHit max_rpc_cnt:{schedule_exit[max_rpc_cnt]:2}
\tTimeout (max_sched_time):{schedule_exit[max_sched_time]:2}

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

Backfill exit
\tEnd of job queue:{bf_exit[end_job_queue]:2}
\tHit bf_max_job_start:{bf_exit[bf_max_job_start]:2}
\tHit bf_max_job_test:{bf_exit[bf_max_job_test]:2}
\tSystem state changed:{bf_exit[state_changed]:2}
\tHit table size limit (bf_node_space_size):{bf_exit[bf_node_space_size]:2}
\tTimeout (bf_max_time):{bf_exit[bf_max_time]:2}

Latency for 1000 calls to gettimeofday(): {gettimeofday_latency} microseconds
"""


def main(argv: list[str], console: Console) -> int:
    values, operands = query.parse(COMMAND, argv, console)
    query.refuse_operands(operands)
    context = CommandContext(values)
    if _last_given(values, "all", "reset") == "reset":
        with query.reported_as("slurm_reset_statistics", console):
            context.rpc.call(ResetStatistics(), Done)
        write_lines(["Reset scheduling statistics"])
        return 0
    with query.reported_as("slurm_get_statistics", console):
        stats = context.rpc.call(ReadStatistics(), Statistics)
    if "json" in values:
        write_lines(context.json_lines(["sdiag", *argv], {"statistics": dump_statistics(stats)}))
        return 0
    sort_option = _last_given(values, *_SORT_KEYS_BY_OPTION)
    sort_key = _SORT_KEYS_BY_OPTION.get(sort_option, lambda rpcs: -rpcs.count)
    write_lines([*_template_lines(stats), *_rpc_lines(stats, sort_key), *_pause_lines(stats)])
    return 0


def _last_given(values: OptionValues, *options: str) -> str:
    """Whichever of these options came last on the command line, if any did."""
    return next((option for option in reversed(values) if option in options), "")


def _template_lines(stats: Statistics) -> Iterator[str]:
    figures = dump_statistics(stats)
    for name in ("req_time", "req_time_start", "job_states_ts", "bf_when_last_cycle"):
        stamp = figures[name]["number"]
        figures[name] = f"{time.ctime(stamp)} ({stamp})" if stamp else "N/A"
    for line in _TEMPLATE.splitlines():
        condition, _, text = line.rpartition("?")
        if not condition or figures[condition]:
            yield text.format_map(figures)


def _rpc_lines(stats: Statistics, sort_key: Callable[[RpcTotals], int]) -> Iterator[str]:
    yield ""
    yield "Remote Procedure Call statistics by message type"
    for rpcs in sorted(stats.by_kind, key=sort_key):
        yield f"\t{rpcs.name:40}({rpcs.id:5}) {_format_rpc_times(rpcs)}"
    yield ""
    yield "Remote Procedure Call statistics by user"
    for rpcs in sorted(stats.by_user, key=sort_key):
        yield f"\t{printable(rpcs.name or str(rpcs.id)):16}({rpcs.id:8}) {_format_rpc_times(rpcs)}"
    yield ""
    yield "Pending RPC statistics"
    yield "\tNo pending RPCs"


def _format_rpc_times(rpcs: RpcTotals) -> str:
    return f"count:{rpcs.count:<6} ave_time:{rpcs.mean:<6} total_time:{rpcs.time}"


def _pause_lines(stats: Statistics) -> Iterator[str]:
    yield ""
    yield f"Pauses of the controller in the last {RECENT_SECONDS // 60} minutes (microseconds)"
    yield f"\tLongest:  {_format_pause(stats.longest_pause)}"
    yield f"\tMost CPU: {_format_pause(stats.costliest_pause)}"


def _format_pause(pause: LoopPause) -> str:
    if not pause.time:
        return "N/A"
    return f"elapsed:{pause.elapsed:<7} cpu:{pause.cpu:<7} at {time.ctime(pause.time)}, cause: {pause.cause}"
