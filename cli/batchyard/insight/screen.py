"""Lays `top` out in the room that there is."""

import time
from collections import Counter
from collections.abc import Callable, Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from batchyard.cli.batchyard.insight import sections
from batchyard.cli.batchyard.insight.drawing import amount, plural, spaced, text
from batchyard.cli.batchyard.insight.scene import Scene, gpu_count, names
from batchyard.cli.batchyard.insight.sections import ALERT, Section
from batchyard.client.views.job_view import JobView

OVERVIEW = "overview"
# Each but the overview is one table, whole. Its key is its first letter.
_TABLES: dict[str, Callable[[Scene, int], Section]] = {
    "gpus": sections.gpus,
    "nodes": lambda scene, width: sections.nodes(scene, scene.nodes, width),
    "jobs": lambda scene, width: sections.jobs(scene, scene.waiting + scene.running, width),
    "users": sections.users,
}
VIEWS = (OVERVIEW, *_TABLES)
_LEAST_ROWS = 3  # that the other tables keep beside a row for each GPU
_PRINTED_LINES = 120  # of an overview that has no screen to fit


class Screen:
    def __init__(self, view: str) -> None:
        self.view, self.offset, self.page = view, 0, 1
        self.waiting: list[int] = []  # the ids of the waiting jobs that were last shown

    def draw(self, scene: Scene, width: int, height: int | None = None, warning: str = "") -> Group:
        """With no height it is to be printed, and has no line of keys."""
        lines = list(_heading(scene, warning))
        room = (height - 1 if height else _PRINTED_LINES) - len(lines)
        if self.view == OVERVIEW:
            self.offset, parts = 0, _overview(scene, width, room)
        else:
            section = _TABLES[self.view](scene, width)
            parts = [(section, max(1, room - _overhead(section)) if height else len(section.rows))]
        self.waiting, used = [], len(lines)
        for section, count in parts:
            cut = len(section.rows) > count > 1
            self.page = shown = count - cut
            self.offset = max(0, min(self.offset, len(section.rows) - shown))
            rows = section.rows[self.offset : self.offset + shown]
            self.waiting += [row.job.id for row in rows if isinstance(row, JobView) and not row.job.holds_nodes]
            lines += ["", section.table(self.offset, shown, width) if rows else text("nothing to show", "dim")]
            if cut:
                span = f"{self.offset + 1:,}-{self.offset + shown:,} of {len(section.rows):,}"
                lines.append(text(f"{section.noun} {span}", "dim"))
            if section.key and rows:
                lines.append(section.key)
            used += _overhead(section) + len(rows) + cut
        if height:
            lines += [*[""] * (height - 1 - used), self._keys(scene)]
        return Group(*lines)

    def _keys(self, scene: Scene) -> Text:
        styles = {view: "reverse" if view == self.view else "dim" for view in VIEWS} | {"quit": "dim"}
        keys = [Text.assemble((name[0], "bold"), " ", (name, style)) for name, style in styles.items()]
        clock = text(time.strftime("%H:%M:%S", time.localtime(scene.context.now)))
        return spaced([clock, *keys, text("arrows scroll" * (self.view != OVERVIEW), "dim")])


def _heading(scene: Scene, warning: str) -> Iterator[RenderableType]:
    def held(noun: str, count: float, capacity: float) -> Text:
        return Text.assemble((amount(count), "bold"), f"/{amount(capacity)} {noun}")

    parts = [text(scene.context.cluster_name, "bold")]
    if scene.nodes:
        parts += [held("GPUs", scene.held_gpus, scene.gpus)] * scene.has_gpus
        parts.append(held("CPUs", scene.held_cpus, scene.cpus))
    waiting = sum(user.waiting for user in scene.users)
    parts.append(text(f"{len(scene.running):,} running, {waiting:,} waiting"))
    yield spaced(parts)

    alerts = [text(f"! {warning}", "bold white on red")] if warning else []
    alerts += [text(f"! {plural(len(scene.idle), 'GPU')} held but idle", ALERT)] if scene.idle else []
    states = ", ".join(f"{n:,} {state}" for state, n in Counter(node.state for node in scene.nodes).most_common())
    tally = f"{plural(len(scene.nodes), 'node')}: {states}" if states else "no nodes to show"
    yield spaced([*alerts, text(tally)])
    if off := scene.powered_down:
        gpus = sum(device.name == "gpu" for info in off for device in info.conf.hardware.devices)
        counts = plural(len(off), "node") + f" with {plural(gpus, 'GPU')}" * bool(gpus)
        yield text(f"{counts} powered down: {names(off)}", "dim")


def _overview(scene: Scene, width: int, room: int) -> list[tuple[Section, int]]:
    """A row for each GPU if all fit, and else one for each node."""

    def others(with_gpus: bool) -> list[Section]:
        nodes = [node for node in scene.nodes if with_gpus or not node.gpus]
        running = [view for view in scene.running if with_gpus or not scene.nodes or not gpu_count(view)]
        made = (
            sections.nodes(scene, nodes, width),
            sections.jobs(scene, scene.waiting + running, width),
            sections.users(scene, width),
        )
        return [section for section in made if section.rows]

    if 0 < sum(len(node.gpus) for node in scene.nodes) < room:
        gpus, rest = sections.gpus(scene, width), others(with_gpus=False)
        left = room - _overhead(gpus) - len(gpus.rows)
        if left >= sum(_overhead(section) + min(len(section.rows), _LEAST_ROWS) for section in rest):
            return [(gpus, len(gpus.rows)), *_divide(rest, left)]
    return _divide(others(with_gpus=True), room)


def _divide(tables: list[Section], room: int) -> list[tuple[Section, int]]:
    """Rows are dealt out in turn, two to each table before the last. Tables that would have none are dropped."""
    room -= sum(map(_overhead, tables))
    if room < len(tables) and tables:
        return _divide(tables[:-1], room + sum(map(_overhead, tables)))
    counts = [1] * len(tables)
    turns = [*range(len(tables)), *range(len(tables) - 1)]
    while wanting := [at for at in turns if counts[at] < len(tables[at].rows) and sum(counts) < room]:
        for at in wanting:
            counts[at] += counts[at] < len(tables[at].rows) and sum(counts) < room
    return list(zip(tables, counts, strict=True))


def _overhead(section: Section) -> int:
    """A blank line, the header, and any key."""
    return 2 + bool(section.key and section.rows)
