"""The tables of `top`. Only the rows that are on the screen are ever drawn."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from batchyard.cli.batchyard.insight.drawing import (
    UNKNOWN,
    Bar,
    amount,
    bars,
    brief,
    figures,
    grid,
    percent,
    spaced,
    text,
    words,
)
from batchyard.cli.batchyard.insight.scene import Gpu, Node, Scene, User, by_urgency, gpu_count, names
from batchyard.client.views.job_selection import JOB_STATE_CODES
from batchyard.client.views.job_view import JobView
from batchyard.conf.values.times import format_elapsed

ALERT = "bold black on yellow"
_WIDE = 100  # columns, from which there is room for more
_LONGEST_STRIP, _NAMED_USERS = 16, 8
_MAKERS = ("nvidia_", "tesla_", "geforce_", "amd_", "instinct_")
_MARKS = {
    "held": ("■", "green"),
    "in part": ("▪", "green"),
    "idle": ("!", ALERT),
    "free": ("·", "dim"),
    "out": ("x", "red"),
}

Cells = dict[str, RenderableType]


@dataclass
class Section:
    """`cells` gives a row's by the keys of `columns`, and may leave any out."""

    noun: str
    columns: dict[str, Column]
    rows: Sequence[Any]
    cells: Callable[[Any, bool], Cells]  # of a row, and whether that is the first to be shown
    key: Text | None = None

    def table(self, start: int, count: int, width: int) -> Table:
        table = grid(*(column.copy() for column in self.columns.values()), gap=1 + (width >= _WIDE))
        for place, row in enumerate(self.rows[start : start + count]):
            cells = self.cells(row, not place)
            table.add_row(*(cells.get(name, "") for name in self.columns))
        return table


def gpus(scene: Scene, width: int) -> Section:
    """A row for each GPU, and another for each further job that shares it."""
    bar = min(16, (width - 32) // 8)
    measured = {"use": figures("USE"), "use bar": bars(bar), "memory": figures("MEMORY"), "memory bar": bars(bar)}
    described = any(gpu.device.model or gpu.device.type for node in scene.nodes for gpu in node.gpus)
    columns = {
        "node": words("NODE", 16),
        "gpu": figures("GPU"),
        **({"model": words("MODEL", (width - 50) // 3)} if described and width >= _WIDE else {}),
        **(measured if scene.measured else {}),
        "share": figures("SHARE"),
        "holder": words("HOLDER", ratio=1),
    }
    user_width = min(10, max((len(user.name) for user in scene.users), default=0))
    rows = [(node, gpu, n) for node in scene.nodes for gpu in node.gpus for n in range(len(_holders(gpu)) or 1)]
    return Section("GPU rows", columns, rows, partial(_gpu_cells, user_width))


def _holders(gpu: Gpu) -> Sequence[tuple[JobView | None, float]]:
    hidden = round(gpu.held - sum([fraction for _, fraction in gpu.holders]), 6)
    return [*gpu.holders, (None, hidden)] if hidden > 0 else gpu.holders


def _gpu_cells(user_width: int, row: tuple[Node, Gpu, int], first: bool) -> Cells:
    node, gpu, place = row
    cells: Cells = {}
    if first or (gpu is node.gpus[0] and not place):
        cells["node"] = text(node.info.conf.name, "bold" if node.in_service else "red")
    if first or not place:
        busy, used, total = gpu.use.busy, gpu.use.memory, gpu.device.memory
        model = gpu.device.model or gpu.device.type
        for maker in _MAKERS:
            model = model.removeprefix(maker)
        size = UNKNOWN if used is None else _gib(used)
        cells |= {
            "gpu": str(gpu.index),
            "model": text(model, "dim"),
            "use": UNKNOWN if busy is None else f"{busy}%",
            "use bar": Bar(busy and busy / 100),
            "memory": f"{size}/{_gib(total)}G" if total else size,
            "memory bar": Bar(used / total if total and used is not None else None, "blue"),
        }
    trouble = _gpu_trouble(gpu) or _trouble(node)
    parts = [text(f"! idle {brief(gpu.idle_for)}", ALERT)] if gpu.idle_for is not None else []
    if holders := _holders(gpu):
        view, fraction = holders[place]
        cells["share"] = "all" if fraction == 1 else amount(fraction)
        parts += _holder(view, user_width) if view else [text("(private)")]
    elif not trouble:
        parts.append(text("free" if node.state != "powering up" else node.state, "dim"))
    cells["holder"] = spaced([*parts, text(trouble, "red")] if trouble else parts, 1)
    return cells


def _gpu_trouble(gpu: Gpu) -> str:
    if gpu.outside:
        return f"{gpu.outside}, outside the cluster"
    return f"withdrawn: {gpu.device.fault}" if gpu.device.fault else ""


def nodes(scene: Scene, shown: list[Node], width: int) -> Section:
    with_gpus, bar = any(node.gpus for node in shown), min(12, (width - 50) // 6)
    columns = {
        "node": words("NODE", width // 4),
        "state": words("STATE"),
        **({"gpus": words("GPUS")} if with_gpus else {}),
        **({"use": figures("USE")} if with_gpus and scene.measured else {}),
        "cpus": figures("CPUS"),
        "cpu bar": bars(bar),
        **({} if with_gpus and width < _WIDE else {"memory": figures("MEMORY")}),
        "jobs": words("JOBS", ratio=1),
    }
    key = spaced(Text.assemble(mark, (f" {name}", "dim")) for name, mark in _MARKS.items())
    return Section("node rows", columns, list(by_urgency(shown)), _node_cells, key if with_gpus else None)


def _node_cells(group: list[Node], _: bool) -> Cells:
    node, info = group[0], group[0].info
    hardware, busy = info.conf.hardware, [gpu.use.busy for gpu in node.gpus if gpu.use.busy is not None]
    parts = [text(f"! {node.idle} idle", ALERT)] if node.idle else []
    parts += [text(f"{len(group):,} nodes", "bold")] if len(group) > 1 else []
    parts += [text(info.status.reason, "red")] if info.status.reason and not node.in_service else []
    if len(node.jobs) == 1:
        parts += _holder(node.jobs[0])
    elif owners := Counter(view.user for view in node.jobs).most_common(_NAMED_USERS):
        parts.append(text(", ".join(f"{user} ({count})" for user, count in owners)))
    elif info.used_cpus:
        parts.append(text("(private)"))
    return {
        "node": text(names(each.info for each in group), "bold"),
        "state": text(node.state, "" if node.in_service else "red"),
        "gpus": _strip(node),
        "use": f"{sum(busy) / len(busy):.0f}%" if busy else UNKNOWN * bool(node.gpus),
        "cpus": f"{info.used_cpus}/{hardware.cpus}",
        "cpu bar": Bar(info.used_cpus / hardware.cpus, "cyan"),
        "memory": f"{_gib(info.used_memory)}/{_gib(hardware.memory)}G",
        "jobs": spaced(parts, 1),
    }


def _strip(node: Node) -> Text:
    def mark(gpu: Gpu) -> str:
        if gpu.held:
            return "idle" if gpu.idle_for is not None else "held" if gpu.held > 0.999 else "in part"
        return "free" if node.in_service and not gpu.device.fault else "out"

    if len(node.gpus) > _LONGEST_STRIP:
        return text(f"{amount(sum(gpu.held for gpu in node.gpus))}/{len(node.gpus)}")
    return Text.assemble(*(_MARKS[mark(gpu)] for gpu in node.gpus))


def _holder(view: JobView, user_width: int = 0) -> list[Text]:
    return [text(view.user.ljust(user_width)), text(view.label, "cyan"), text(view.job.spec.name)]


def _trouble(node: Node) -> str:
    return "" if node.in_service else ": ".join(filter(None, (node.state, node.info.status.reason)))


def jobs(scene: Scene, shown: list[JobView], width: int) -> Section:
    columns = {
        "job": words("JOB", 18),
        "user": words("USER", 10),
        "name": words("NAME", width // 6),
        "state": words("ST"),
        **({"gpus": figures("GPUS")} if scene.has_gpus else {}),
        "cpus": figures("CPUS"),
        "time": figures("TIME"),
        "where": words("REASON OR NODES", ratio=1),
    }
    return Section("jobs", columns, shown, _job_cells)


def _job_cells(view: JobView, _: bool) -> Cells:
    job = view.job
    waits = not job.holds_nodes
    return {
        "job": text(view.label, "cyan"),
        "user": text(view.user),
        "name": text(job.spec.name),
        "state": JOB_STATE_CODES[job.shown_state],
        "gpus": _unless_zero(gpu_count(view)),
        "cpus": str(view.cpu_count),
        "time": format_elapsed(view.context.now - job.submit_time if waits else view.elapsed),
        "where": text(job.reason, "magenta") if waits else text(view.node_list),
    }


def users(scene: Scene, width: int) -> Section:
    def cells(user: User, _: bool) -> Cells:
        held, capacity = (user.gpus, scene.gpus) if scene.has_gpus else (user.cpus, scene.cpus)
        part = held / capacity if capacity else None if held else 0
        return {
            "user": text(user.name),
            "running": _unless_zero(user.running),
            "waiting": _unless_zero(user.waiting),
            "cpus": _unless_zero(user.cpus),
            "gpus": _unless_zero(user.gpus),
            "idle": text(f"! {amount(user.idle_gpus)}", ALERT) if user.idle_gpus else "-",
            "wanted": _unless_zero(user.wanted_gpus),
            "part": percent(part),
            "bar": Bar(part, "cyan"),
        }

    def columns() -> Iterator[tuple[str, Column]]:
        yield "user", words("USER", 16)
        of_gpus = ("gpus", *["idle"] * scene.measured, "wanted") * scene.has_gpus
        yield from ((name, figures(name.upper())) for name in ("running", "waiting", "cpus", *of_gpus, "part"))
        yield "bar", bars(min(20, width - 68))

    return Section("users", dict(columns()), scene.users, cells)


def _gib(mib: int) -> str:
    return f"{round(mib / 1024, 1 if mib < 10240 else 0):g}"


def _unless_zero(count: float) -> str:
    return amount(count) if count else "-"
