"""The tables of `top`. Only the rows that are on the screen are ever drawn."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from batchyard.cli.batchyard.insight.drawing import (
    UNKNOWN,
    Bar,
    bar_column,
    borderless_table,
    format_count,
    format_percent,
    format_short_duration,
    join_texts,
    number_column,
    safe_text,
    text_column,
)
from batchyard.cli.batchyard.top.snapshot import (
    ClusterSnapshot,
    GpuSnapshot,
    NodeSnapshot,
    UserSnapshot,
    gpu_count,
    group_nodes_by_urgency,
)
from batchyard.client.views.job_selection import JOB_STATE_CODES
from batchyard.client.views.job_view import JobView
from batchyard.conf.values import hostlist
from batchyard.conf.values.times import format_elapsed
from batchyard.sched.model.job import Job, JobState

ALERT_STYLE = "bold black on yellow"

# By the tables' names, in the order in which a view has them.
TABLE_TITLES = {"gpus": "GPUs", "nodes": "Nodes", "jobs": "Jobs", "ended": "Ended jobs", "users": "Users"}

_WIDE_SCREEN = 100  # the width from which there is room for more columns
_MAX_GPU_MARKS = 16  # A node with more GPUs shows a count in place of a mark for each.
_MAX_USERS_ON_NODE = 8
_VENDOR_PREFIXES = ("nvidia_", "tesla_", "geforce_", "amd_", "instinct_")
# The character and the style that stand for a GPU in each state.
_GPU_MARKS = {
    "held": ("■", "green"),
    "in part": ("▪", "green"),
    "idle": ("!", ALERT_STYLE),
    "free": ("·", "dim"),
    "out": ("x", "red"),
}
_STATE_STYLES = {  # Every other state is a failure.
    JobState.PENDING: "magenta",
    JobState.RUNNING: "green",
    JobState.SUSPENDED: "yellow",
    JobState.REQUEUED: "yellow",
    JobState.COMPLETED: "dim",
    JobState.CANCELLED: "yellow",
}

Cells = dict[str, RenderableType]  # by the keys of a table's columns; a cell that is left out is blank


@dataclass
class TopTable:
    name: str  # a key of TABLE_TITLES
    noun: str  # what its rows are, for "jobs 1-20 of 300"
    columns: dict[str, Column]
    rows: Sequence[Any]
    make_cells: Callable[[Any, Any], Cells]  # takes a row, and the one above it on the screen or None
    key_of: Callable[[Any], Hashable]  # tells a row from the others, and stays the same from snapshot to snapshot
    job_of: Callable[[Any], JobView | None]  # the job that a row is about, if there is just one
    legend: Text | None = None

    @property
    def extra_lines(self) -> int:
        """The lines that it needs besides its rows: a blank one, the header, and any legend."""
        return 3 if self.legend and self.rows else 2

    def draw(self, start: int, count: int, width: int) -> Table:
        gap = 2 if width >= _WIDE_SCREEN else 1
        table = borderless_table(*(column.copy() for column in self.columns.values()), gap=gap)
        for above, row in pairwise([None, *self.rows[start : start + count]]):
            cells = self.make_cells(row, above)
            table.add_row(*(cells.get(name, "") for name in self.columns))
        return table


class _GpuRow(NamedTuple):
    node: NodeSnapshot
    gpu: GpuSnapshot
    holder_index: int  # which of the GPU's holders the row shows


def gpu_table(snapshot: ClusterSnapshot, width: int) -> TopTable:
    """A row for each GPU, and another for each further job that shares it."""
    columns = {"node": text_column("NODE", 16), "gpu": number_column("GPU")}
    has_models = any(gpu.device.model or gpu.device.type for node in snapshot.nodes for gpu in node.gpus)
    if has_models and width >= _WIDE_SCREEN:
        columns["model"] = text_column("MODEL", (width - 50) // 3)
    if snapshot.has_measurements:
        bar_width = min(16, (width - 32) // 8)
        columns["use"] = number_column("USE")
        columns["use bar"] = bar_column(bar_width)
        columns["memory"] = number_column("MEMORY")
        columns["memory bar"] = bar_column(bar_width)
    columns["share"] = number_column("SHARE")
    columns["holder"] = text_column("HOLDER", ratio=1)
    rows = [
        _GpuRow(node, gpu, holder_index)
        for node in snapshot.nodes
        for gpu in node.gpus
        for holder_index in range(len(_all_holders(gpu)) or 1)
    ]
    if snapshot.only_user:
        rows = [row for row in rows if (view := _job_on_gpu(row)) and view.user == snapshot.only_user]
    user_width = min(10, max((len(user.name) for user in snapshot.users), default=0))
    return TopTable("gpus", "GPU rows", columns, rows, partial(_gpu_cells, user_width), _gpu_row_key, _job_on_gpu)


def _gpu_row_key(row: _GpuRow) -> Hashable:
    return row.node.info.conf.name, row.gpu.device.index, row.holder_index


def _job_on_gpu(row: _GpuRow) -> JobView | None:
    holders = row.gpu.holders
    return holders[row.holder_index].view if row.holder_index < len(holders) else None


def _all_holders(gpu: GpuSnapshot) -> Sequence[tuple[JobView | None, float]]:
    """Each job and its fraction. None stands for the jobs that PrivateData hides."""
    hidden = round(gpu.held - sum([holder.fraction for holder in gpu.holders]), 6)
    return [*gpu.holders, (None, hidden)] if hidden > 0 else gpu.holders


def _gpu_cells(user_width: int, row: _GpuRow, above: _GpuRow | None) -> Cells:
    """A node's name and a GPU's figures are on the first of their rows, and again at the top of a scrolled screen."""
    node, gpu, holder_index = row
    cells: Cells = {}
    if not above or above.node is not node:
        cells["node"] = safe_text(node.info.conf.name, "bold" if node.in_service else "red")
    if not above or above.gpu is not gpu:
        cells |= _gpu_figure_cells(gpu)
    problem = _gpu_problem(gpu) or _node_problem(node)
    texts = []
    if gpu.idle_for is not None:
        texts.append(safe_text(f"! idle {format_short_duration(gpu.idle_for)}", ALERT_STYLE))
    if holders := _all_holders(gpu):
        view, fraction = holders[holder_index]
        cells["share"] = "all" if fraction == 1 else format_count(fraction)
        texts += _job_texts(view, user_width) if view else [safe_text("(private)")]
    elif not problem:
        texts.append(safe_text("powering up" if node.state == "powering up" else "free", "dim"))
    if problem:
        texts.append(safe_text(problem, "red"))
    cells["holder"] = join_texts(texts, gap=1)
    return cells


def _gpu_figure_cells(gpu: GpuSnapshot) -> Cells:
    busy = gpu.utilization.busy
    used_memory = gpu.utilization.memory
    total_memory = gpu.device.memory
    model = gpu.device.model or gpu.device.type
    for prefix in _VENDOR_PREFIXES:
        model = model.removeprefix(prefix)
    used_text = UNKNOWN if used_memory is None else _format_gib(used_memory)
    return {
        "gpu": str(gpu.device.index),
        "model": safe_text(model, "dim"),
        "use": UNKNOWN if busy is None else f"{busy}%",
        "use bar": Bar(None if busy is None else busy / 100),
        "memory": f"{used_text}/{_format_gib(total_memory)}G" if total_memory else used_text,
        "memory bar": Bar(used_memory / total_memory if total_memory and used_memory is not None else None, "blue"),
    }


def _gpu_problem(gpu: GpuSnapshot) -> str:
    if gpu.outside_user:
        return f"{gpu.outside_user}, outside the cluster"
    return f"withdrawn: {gpu.device.fault}" if gpu.device.fault else ""


def _node_problem(node: NodeSnapshot) -> str:
    if node.in_service:
        return ""
    reason = node.info.status.reason
    return f"{node.state}: {reason}" if reason else node.state


def _job_texts(view: JobView, user_width: int = 0) -> list[Text]:
    return [safe_text(view.user.ljust(user_width)), safe_text(view.label, "cyan"), safe_text(view.job.spec.name)]


def node_table(snapshot: ClusterSnapshot, nodes: list[NodeSnapshot], width: int) -> TopTable:
    has_gpus = any(node.gpus for node in nodes)
    columns = {"node": text_column("NODE", width // 4), "state": text_column("STATE")}
    if has_gpus:
        columns["gpus"] = text_column("GPUS")
    if has_gpus and snapshot.has_measurements:
        columns["use"] = number_column("USE")
    columns["cpus"] = number_column("CPUS")
    columns["cpu bar"] = bar_column(min(12, (width - 50) // 6))
    if not has_gpus or width >= _WIDE_SCREEN:
        columns["memory"] = number_column("MEMORY")
    columns["jobs"] = text_column("JOBS", ratio=1)
    legend = join_texts(Text.assemble(mark, (f" {state}", "dim")) for state, mark in _GPU_MARKS.items())
    return TopTable(
        "nodes",
        "node rows",
        columns,
        group_nodes_by_urgency(nodes),
        _node_cells,
        key_of=lambda group: group[0].info.conf.name,
        job_of=lambda group: group[0].jobs[0] if len(group[0].jobs) == 1 else None,
        legend=legend if has_gpus else None,
    )


def _node_cells(group: list[NodeSnapshot], _above: object) -> Cells:
    node = group[0]  # The others are like it.
    info = node.info
    hardware = info.conf.hardware
    return {
        "node": safe_text(hostlist.compress([member.info.conf.name for member in group]), "bold"),
        "state": safe_text(node.state, "" if node.in_service else "red"),
        "gpus": _gpu_marks(node),
        "use": _mean_gpu_utilization(node),
        "cpus": f"{info.used_cpus}/{hardware.cpus}",
        "cpu bar": Bar(info.used_cpus / hardware.cpus, "cyan"),
        "memory": f"{_format_gib(info.used_memory)}/{_format_gib(hardware.memory)}G",
        "jobs": join_texts(_node_remarks(node, len(group)), gap=1),
    }


def _node_remarks(node: NodeSnapshot, group_size: int) -> Iterator[Text]:
    if node.idle_gpus:
        yield safe_text(f"! {node.idle_gpus} idle", ALERT_STYLE)
    if group_size > 1:
        yield safe_text(f"{group_size:,} nodes", "bold")
    if node.info.status.reason and not node.in_service:
        yield safe_text(node.info.status.reason, "red")
    if len(node.jobs) == 1:
        yield from _job_texts(node.jobs[0])
    elif node.jobs:
        job_counts = Counter(view.user for view in node.jobs).most_common(_MAX_USERS_ON_NODE)
        yield safe_text(", ".join(f"{user} ({count})" for user, count in job_counts))
    elif node.info.used_cpus:
        yield safe_text("(private)")


def _mean_gpu_utilization(node: NodeSnapshot) -> str:
    percents = [gpu.utilization.busy for gpu in node.gpus if gpu.utilization.busy is not None]
    if percents:
        return f"{sum(percents) / len(percents):.0f}%"
    return UNKNOWN if node.gpus else ""


def _gpu_marks(node: NodeSnapshot) -> Text:
    if len(node.gpus) > _MAX_GPU_MARKS:
        return safe_text(f"{format_count(sum(gpu.held for gpu in node.gpus))}/{len(node.gpus)}")
    return Text.assemble(*(_GPU_MARKS[_gpu_state(gpu, node)] for gpu in node.gpus))


def _gpu_state(gpu: GpuSnapshot, node: NodeSnapshot) -> str:
    """A key of _GPU_MARKS."""
    if not gpu.held:
        return "free" if node.in_service and not gpu.device.fault else "out"
    if gpu.idle_for is not None:
        return "idle"
    return "held" if gpu.held > 0.999 else "in part"


def job_table(snapshot: ClusterSnapshot, jobs: list[JobView], width: int, name: str = "jobs") -> TopTable:
    columns = {
        "job": text_column("JOB", 18),
        "user": text_column("USER", 10),
        "name": text_column("NAME", width // 6),
        "state": text_column("ST"),
    }
    if snapshot.has_gpus:
        columns["gpus"] = number_column("GPUS")
    columns["cpus"] = number_column("CPUS")
    columns["time"] = number_column("TIME")
    columns["where"] = text_column("REASON OR NODES", ratio=1)
    return TopTable(name, "jobs", columns, jobs, _job_cells, key_of=lambda view: view.job.id, job_of=lambda view: view)


def _job_cells(view: JobView, _above: object) -> Cells:
    job = view.job
    is_waiting = job.state is JobState.PENDING
    return {
        "job": safe_text(view.label, "cyan"),
        "user": safe_text(view.user),
        "name": safe_text(job.spec.name),
        "state": safe_text(JOB_STATE_CODES[job.shown_state], _state_style(job)),
        "gpus": _count_or_dash(gpu_count(view)),
        "cpus": str(view.cpu_count),
        "time": format_elapsed(view.context.now - job.submit_time if is_waiting else view.elapsed),
        "where": _job_whereabouts(view),
    }


def job_summary(view: JobView) -> Text:
    """One line that says which job this is, and how it stands."""
    texts = _job_texts(view)
    if not view.job.finished:
        texts.append(safe_text(view.job.shown_state, _state_style(view.job)))
    return join_texts([*texts, _job_whereabouts(view)])


def _job_whereabouts(view: JobView) -> Text:
    """Why it waits, where it runs, or how and when it ended."""
    job = view.job
    if job.state is JobState.PENDING:
        return safe_text(job.reason, "magenta")
    if not job.finished:
        return safe_text(view.node_list)
    outcome = job.state.value
    if job.state is JobState.FAILED:
        outcome += f", signal {job.exit.signal}" if job.exit.signal else f", exit {job.exit.code}"
    when = f"{format_short_duration(view.context.now - job.end_time)} ago"
    where = f" on {view.node_list}" if job.placement else ""
    return join_texts([safe_text(outcome, _state_style(job)), safe_text(when + where, "dim")], gap=1)


def _state_style(job: Job) -> str:
    return _STATE_STYLES.get(job.state, "red")


def user_table(snapshot: ClusterSnapshot, width: int) -> TopTable:
    counts = ["running", "waiting", "cpus"]
    if snapshot.has_gpus:
        counts += ["gpus", "idle", "wanted"] if snapshot.has_measurements else ["gpus", "wanted"]
    columns = {
        "user": text_column("USER", 16),
        **{name: number_column(name.upper()) for name in counts},
        "part": number_column("PART"),
        "bar": bar_column(min(20, width - 68)),
    }
    cells = partial(_user_cells, snapshot)
    return TopTable("users", "users", columns, snapshot.users, cells, lambda user: user.name, job_of=lambda user: None)


def _user_cells(snapshot: ClusterSnapshot, user: UserSnapshot, _above: object) -> Cells:
    fraction = _fraction_of_cluster(snapshot, user)
    return {
        "user": safe_text(user.name),
        "running": _count_or_dash(user.running),
        "waiting": _count_or_dash(user.waiting),
        "cpus": _count_or_dash(user.cpus),
        "gpus": _count_or_dash(user.gpus),
        "idle": safe_text(f"! {format_count(user.idle_gpus)}", ALERT_STYLE) if user.idle_gpus else "-",
        "wanted": _count_or_dash(user.wanted_gpus),
        "part": format_percent(fraction),
        "bar": Bar(fraction, "cyan"),
    }


def _fraction_of_cluster(snapshot: ClusterSnapshot, user: UserSnapshot) -> float | None:
    """The user's part of the GPUs, or of the CPUs if there are none. It is unknown if PrivateData hides the nodes."""
    held = user.gpus if snapshot.has_gpus else user.cpus
    capacity = snapshot.gpu_capacity if snapshot.has_gpus else snapshot.cpu_capacity
    if not held:
        return 0
    return held / capacity if capacity else None


def _format_gib(mib: int) -> str:
    decimals = 1 if mib < 10 * 1024 else 0
    return f"{round(mib / 1024, decimals):g}"


def _count_or_dash(count: float) -> str:
    return format_count(count) if count else "-"
