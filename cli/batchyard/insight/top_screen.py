"""Fits the tables of `top` onto the screen: all of them in the overview, or one that scrolls."""

import time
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
from batchyard.cli.batchyard.insight.top_snapshot import ClusterSnapshot, NodeSnapshot, gpu_count
from batchyard.cli.batchyard.insight.top_tables import (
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
# Each of the other views is one whole table. The key that shows a view is its first letter.
_TABLE_VIEWS: dict[str, Callable[[ClusterSnapshot, int], TopTable]] = {
    "gpus": gpu_table,
    "nodes": lambda snapshot, width: node_table(snapshot, snapshot.nodes, width),
    "jobs": lambda snapshot, width: job_table(snapshot, snapshot.waiting + snapshot.running, width),
    "users": user_table,
}
VIEWS = (OVERVIEW, *_TABLE_VIEWS)

_MIN_ROWS = 3  # The overview has a row for each GPU only if that leaves each other table this many.
_PRINTED_HEIGHT = 120  # of an overview that has no screen to fit


class _SizedTable(NamedTuple):
    table: TopTable
    height: int  # the lines for its rows, and for the line that says how many more there are


class TopScreen:
    def __init__(self, view: str) -> None:
        self.view = view
        self.offset = 0  # the first row shown. Drawing brings it back into range.
        self.page_size = 1  # how many rows were last shown
        self.shown_waiting_jobs: list[int] = []  # the ids of the waiting jobs that were last shown

    def draw(self, snapshot: ClusterSnapshot, width: int, height: int | None = None, warning: str = "") -> Group:
        """With a height it fills exactly that many lines. Without one it is to be printed, and has no line of keys."""
        parts = list(_heading_lines(snapshot, warning))
        lines_used = len(parts)
        available = (height - 1 if height else _PRINTED_HEIGHT) - lines_used
        if self.view == OVERVIEW:
            self.offset = 0
            tables = _overview_tables(snapshot, width, available)
        else:
            table = _TABLE_VIEWS[self.view](snapshot, width)
            table_height = max(1, available - table.extra_lines) if height else len(table.rows)
            tables = [_SizedTable(table, table_height)]
        self.shown_waiting_jobs = []
        for table, table_height in tables:
            parts += self._draw_table(table, table_height, width)
            lines_used += table.extra_lines + min(table_height, len(table.rows))
        if height:
            parts += [""] * (height - 1 - lines_used)
            parts.append(self._key_line(snapshot))
        return Group(*parts)

    def _draw_table(self, table: TopTable, height: int, width: int) -> Iterator[RenderableType]:
        shows_range = len(table.rows) > height > 1
        count = height - 1 if shows_range else height
        self.page_size = count
        self.offset = max(0, min(self.offset, len(table.rows) - count))
        rows = table.rows[self.offset : self.offset + count]
        self.shown_waiting_jobs += [row.job.id for row in rows if isinstance(row, JobView) and not row.job.holds_nodes]
        yield ""
        yield table.draw(self.offset, count, width) if rows else safe_text("nothing to show", "dim")
        if shows_range:
            yield safe_text(f"{table.noun} {self.offset + 1:,}-{self.offset + count:,} of {len(table.rows):,}", "dim")
        if table.legend and rows:
            yield table.legend

    def _key_line(self, snapshot: ClusterSnapshot) -> Text:
        texts = [safe_text(time.strftime("%H:%M:%S", time.localtime(snapshot.context.now)))]
        for name in (*VIEWS, "quit"):
            style = "reverse" if name == self.view else "dim"
            texts.append(Text.assemble((name[0], "bold"), " ", (name, style)))
        texts.append(safe_text("" if self.view == OVERVIEW else "arrows scroll", "dim"))
        return join_texts(texts)


def _heading_lines(snapshot: ClusterSnapshot, warning: str) -> Iterator[RenderableType]:
    yield join_texts(_totals_texts(snapshot))
    yield join_texts(_status_texts(snapshot, warning))
    if nodes := snapshot.powered_down:
        text = count_with_noun(len(nodes), "node")
        gpus = [device for info in nodes for device in info.conf.hardware.devices if device.name == "gpu"]
        if gpus:
            text += f" with {count_with_noun(len(gpus), 'GPU')}"
        yield safe_text(f"{text} powered down: {hostlist.compress([info.conf.name for info in nodes])}", "dim")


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
        yield safe_text(f"! {warning}", "bold white on red")
    if snapshot.idle_gpus:
        yield safe_text(f"! {count_with_noun(len(snapshot.idle_gpus), 'GPU')} held but idle", ALERT_STYLE)
    if snapshot.nodes:
        state_counts = Counter(node.state for node in snapshot.nodes).most_common()
        states = ", ".join(f"{count:,} {state}" for state, count in state_counts)
        yield safe_text(f"{count_with_noun(len(snapshot.nodes), 'node')}: {states}")
    else:
        yield safe_text("no nodes to show")


def _overview_tables(snapshot: ClusterSnapshot, width: int, available: int) -> list[_SizedTable]:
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
            return [_SizedTable(gpus, len(gpus.rows)), *_share_lines(others, remaining)]
    return _share_lines(_node_job_and_user_tables(snapshot, snapshot.nodes, snapshot.running, width), available)


def _node_job_and_user_tables(
    snapshot: ClusterSnapshot, nodes: list[NodeSnapshot], running: list[JobView], width: int
) -> list[TopTable]:
    tables = (
        node_table(snapshot, nodes, width),
        job_table(snapshot, snapshot.waiting + running, width),
        user_table(snapshot, width),
    )
    return [table for table in tables if table.rows]


def _share_lines(tables: list[TopTable], available: int) -> list[_SizedTable]:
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
    return [_SizedTable(table, height) for table, height in zip(tables, heights, strict=True)]
