"""The views of `top`: which tables each has, how those share the lines, and the heading above them."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.text import Text

from batchyard.cli.batchyard.insight.drawing import (
    count_with_noun,
    format_count,
    join_texts,
    safe_text,
)
from batchyard.cli.batchyard.top.snapshot import ClusterSnapshot, NodeSnapshot, gpu_count
from batchyard.cli.batchyard.top.tables import (
    ALERT_STYLE,
    TopTable,
    gpu_table,
    job_table,
    node_table,
    user_table,
)
from batchyard.client.views.job_view import JobView
from batchyard.conf.values import hostlist

OVERVIEW = "overview"
ENDED = "ended"
# Each of the other views is one whole table. The key that shows a view is its first letter.
_TABLE_VIEWS: dict[str, Callable[[ClusterSnapshot, int], TopTable]] = {
    "gpus": gpu_table,
    "nodes": lambda snapshot, width: node_table(snapshot, snapshot.nodes, width),
    "jobs": lambda snapshot, width: job_table(snapshot, [*snapshot.waiting, *snapshot.running, *snapshot.ended], width),
    ENDED: lambda snapshot, width: job_table(snapshot, snapshot.ended, width, ENDED),
    "users": user_table,
}
VIEWS = (OVERVIEW, *_TABLE_VIEWS)

_MIN_ROWS = 3  # The overview has a row for each GPU only if that leaves each other table this many.
_PRINTED_HEIGHT = 120  # of an overview that has no screen to fit


class SizedTable(NamedTuple):
    table: TopTable
    height: int  # the lines for its rows


def fit_view(snapshot: ClusterSnapshot, view: str, width: int, available: int) -> list[SizedTable]:
    """The view's tables, within that many lines."""
    if view == OVERVIEW:
        return _overview_tables(snapshot, width, available)
    table = _TABLE_VIEWS[view](snapshot, width)
    return [SizedTable(table, max(1, available - table.extra_lines))]


def printed_view(snapshot: ClusterSnapshot, view: str, width: int, user: str | None = None) -> Group:
    """An overview is cut to a length that can be read, and any other view is printed whole."""
    parts = list(heading_lines(snapshot))
    available = _PRINTED_HEIGHT - len(parts) if view == OVERVIEW else sys.maxsize
    for table, height in fit_view(snapshot.of_user(user), view, width, available):
        parts += _printed_table(table, height, width)
    return Group(*parts)


def _printed_table(table: TopTable, height: int, width: int) -> Iterator[RenderableType]:
    yield ""
    if not table.rows:
        yield safe_text("nothing to show", "dim")
        return
    if len(table.rows) > height > 1:
        yield table.draw(0, height - 1, width)
        yield safe_text(f"{table.noun} 1-{height - 1:,} of {len(table.rows):,}", "dim")
    else:
        yield table.draw(0, height, width)
    if table.legend:
        yield table.legend


def heading_lines(snapshot: ClusterSnapshot, warning: str = "") -> Iterator[RenderableType]:
    yield join_texts(_totals_texts(snapshot))
    yield join_texts(_status_texts(snapshot, warning))
    if nodes := snapshot.powered_down:
        text = count_with_noun(len(nodes), "node")
        gpus = [device for info in nodes for device in info.conf.hardware.devices if device.name == "gpu"]
        if gpus:
            text += f" with {count_with_noun(len(gpus), 'GPU')}"
        yield safe_text(f"{text} powered down: {hostlist.compress([info.conf.name for info in nodes])}", "dim")


def warning_text(warning: str) -> Text:
    return safe_text(f"! {warning}", "bold white on red")


def _held_of_capacity(noun: str, held: float, capacity: float) -> Text:
    return Text.assemble((format_count(held), "bold"), f"/{format_count(capacity)} {noun}")


def _totals_texts(snapshot: ClusterSnapshot) -> Iterator[Text]:
    yield safe_text(snapshot.context.cluster_name, "bold")
    if snapshot.nodes:
        if snapshot.has_gpus:
            yield _held_of_capacity("GPUs", snapshot.held_gpus, snapshot.gpu_capacity)
        yield _held_of_capacity("CPUs", snapshot.held_cpus, snapshot.cpu_capacity)
    waiting = sum(user.waiting for user in snapshot.users)
    yield safe_text(f"{len(snapshot.running):,} running, {waiting:,} waiting")


def _status_texts(snapshot: ClusterSnapshot, warning: str) -> Iterator[Text]:
    if warning:
        yield warning_text(warning)
    if snapshot.idle_gpus:
        yield safe_text(f"! {count_with_noun(len(snapshot.idle_gpus), 'GPU')} held but idle", ALERT_STYLE)
    if snapshot.nodes:
        state_counts = Counter(node.state for node in snapshot.nodes).most_common()
        states = ", ".join(f"{count:,} {state}" for state, count in state_counts)
        yield safe_text(f"{count_with_noun(len(snapshot.nodes), 'node')}: {states}")
    else:
        yield safe_text("no nodes to show")


def _overview_tables(snapshot: ClusterSnapshot, width: int, available: int) -> list[SizedTable]:
    """A row for each GPU if all of them fit, and otherwise a row for each node."""
    total_gpus = sum(len(node.gpus) for node in snapshot.nodes)
    if 0 < total_gpus < available:
        gpus = gpu_table(snapshot, width)
        # The table of GPUs already shows the nodes that have GPUs, and the jobs that hold some.
        other_nodes = [node for node in snapshot.nodes if not node.gpus]
        other_jobs = [view for view in snapshot.running if not gpu_count(view)]
        others = _node_job_and_user_tables(snapshot, other_nodes, other_jobs, width)
        remaining = available - gpus.extra_lines - len(gpus.rows)
        if remaining >= sum(table.extra_lines + min(len(table.rows), _MIN_ROWS) for table in others):
            return [SizedTable(gpus, len(gpus.rows)), *_share_lines(others, remaining)]
    return _share_lines(_node_job_and_user_tables(snapshot, snapshot.nodes, snapshot.running, width), available)


def _node_job_and_user_tables(
    snapshot: ClusterSnapshot, nodes: list[NodeSnapshot], running: list[JobView], width: int
) -> list[TopTable]:
    tables = (
        node_table(snapshot, nodes, width),
        job_table(snapshot, [*snapshot.waiting, *running, *snapshot.ended], width),
        user_table(snapshot, width),
    )
    return [table for table in tables if table.rows]


def _share_lines(tables: list[TopTable], available: int) -> list[SizedTable]:
    """Divides the lines among the tables.

    Tables are dropped from the end until each can have one row. The remaining lines are dealt out in rounds, in which
    the last table gets one and each other table two, until no table needs more.
    """
    while tables and available < sum(table.extra_lines + 1 for table in tables):
        tables = tables[:-1]
    heights = [1] * len(tables)
    spare = available - sum(table.extra_lines + 1 for table in tables)
    turns = [*range(len(tables)), *range(len(tables) - 1)]
    while spare > 0 and any(heights[index] < len(table.rows) for index, table in enumerate(tables)):
        for index in turns:
            if spare > 0 and heights[index] < len(tables[index].rows):
                heights[index] += 1
                spare -= 1
    return [SizedTable(table, height) for table, height in zip(tables, heights, strict=True)]
