"""The ways in which a request can give ground, and the search for the least that is enough."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from math import log2
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Amount, Gres
from batchyard.sched.model.resolved_request import AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.state.slicing import Work

Changes = dict[str, Any]  # by field of a spec or of its request

_COUNTS = ("ntasks", "ntasks_per_node", "cpus_per_task", "min_cpus")
_SIZES = ("mem_per_node", "mem_per_cpu", "mem_per_gpu", "gpu_memory", "tmp_disk")
_LISTS = ("gres_per_job", "gres_per_node", "gres_per_socket", "gres_per_task", "licenses")
_CONDITIONS = ("constraint", "nodelist", "exclude", "select", "contiguous", "exclusive", "switches")
_MINUTES = (1, 2, 3, 5, 10, 15, 20, 30, 45, *(60 * hours for hours in (1, 2, 3, 4, 6, 8, 12, 18, 24, 36, 48, 72, 168)))
_DEEPEST_CUT = 64  # nobody wants a job with less than this part of its memory
_ALL_TRIED = 8  # levels; of more, only a few are
_NOTHING = ResourceRequest()


class Knob(NamedTuple):
    levels: Sequence[Any]  # the least change first
    turned: Callable[[Changes, Any], Changes]  # what a level adds to other changes
    cost: Callable[[Any], float]  # 1 for each halving


def switch(changes: Changes, cost: float = 1) -> Knob:
    return Knob([changes], lambda _, level: level, lambda _: cost)


def _cut(name: str, old: Amount, levels: Sequence[Amount]) -> Knob:
    return Knob(levels, lambda _, level: {name: level}, lambda level: log2(old / level))


def _below(count: Amount) -> Sequence[Amount]:
    if isinstance(count, Decimal) and count < 1:
        return [share for tenths in range(9, 0, -1) if (share := Decimal(tenths) / 10) < count]
    return range(int(count) - (not count % 1), 0, -1)


def shorter(limit: int | None, least: int, marks: Iterable[float]) -> Knob:
    """Round times, and the marks that limits set."""
    times = {60 * minutes for minutes in _MINUTES} | {int(mark) // 60 * 60 for mark in marks}
    old = limit or 2 * max(times)
    return _cut("time_limit", old, sorted((time for time in times if max(60, least) <= time < old), reverse=True))


def of_request(asked: ResourceRequest, taken: ResourceRequest, node_memory: int) -> Iterator[Knob]:
    """`taken` is the request with its defaults."""
    if not asked.layout:
        yield Knob(_below(asked.min_nodes), partial(_fewer_nodes, asked), lambda level: log2(asked.min_nodes / level))
        yield from (_cut(name, getattr(asked, name), _below(getattr(asked, name))) for name in _COUNTS)
    yield _cut("cpus_per_gpu", taken.cpus_per_gpu, _below(taken.cpus_per_gpu))
    for name in _SIZES:
        if size := getattr(taken, name) or node_memory * (name == "mem_per_node" and taken.mem_per_node == 0):
            unit = 1024 if size >= 8192 else 100 if size >= 800 else 1
            yield _cut(name, size, range((size - 1) // unit * unit, size // _DEEPEST_CUT, -unit))
    for name in _LISTS:
        for at, item in enumerate(items := getattr(asked, name)):
            yield _fewer_of(name, items, at)
            if item.type:
                yield Knob([""], partial(_with_item, name, items, at, "type"), lambda _: 0.9)
    yield from (switch({name: getattr(_NOTHING, name)}, 1.5) for name in _CONDITIONS if getattr(asked, name))


def _fewer_nodes(asked: ResourceRequest, _: Changes, count: int) -> Changes:
    return {
        "min_nodes": count,
        "max_nodes": asked.max_nodes if asked.max_nodes > asked.min_nodes else count,
        "node_counts": (),
    }


def _fewer_of(name: str, items: tuple[Gres, ...], at: int) -> Knob:
    count = items[at].count
    return Knob(_below(count), partial(_with_item, name, items, at, "count"), lambda level: log2(count / level))


def _with_item(name: str, items: tuple[Gres, ...], at: int, field: str, changes: Changes, value: object) -> Changes:
    items = changes.get(name, items)
    return {name: (*items[:at], replace(items[at], **{field: value}), *items[at + 1 :])}


def coherent(request: ResourceRequest) -> bool:
    """Whether the numbers agree with each other, as the commands want them to."""
    demand = ResolvedRequest(request, AllocationRules())
    parts = ((need.per_job, part) for need in demand.gres for part in (need.per_node, need.per_task) if part)
    return demand.min_nodes >= request.min_nodes and not any(total % part for total, part in parts)


def least(knobs: Iterable[Knob], works: Callable[[Changes], Work[bool]]) -> Work[tuple[float, Changes] | None]:
    """One knob if one will do. Or else all are turned as far as they go, and then back as far as they can be."""
    knobs = [knob for knob in knobs if knob.levels]

    def changes_at(setting: dict[int, int]) -> Changes:
        changes: Changes = {}
        for at, level in setting.items():
            changes |= knobs[at].turned(changes, knobs[at].levels[level])
        return changes

    def cost(setting: dict[int, int]) -> float:
        return sum(knobs[at].cost(knobs[at].levels[level]) for at, level in setting.items())

    def eased(setting: dict[int, int], at: int, high: int) -> Work[dict[int, int] | None]:
        level = yield from _first(lambda level: works(changes_at(setting | {at: level})), high)
        return None if level is None else setting | {at: level}

    if (yield from works({})):
        return 0, {}
    singles = []
    for at, knob in enumerate(knobs):
        if single := (yield from eased({}, at, len(knob.levels) - 1)):
            singles.append(single)
    if not (setting := min(singles, key=cost, default={})):
        setting, last = {at: len(knob.levels) - 1 for at, knob in enumerate(knobs)}, dict[int, int]()
        if not (yield from works(changes_at(setting))):
            return None
        while setting != last:
            last = setting
            for at in last:
                rest = {other: level for other, level in setting.items() if other != at}
                if (yield from works(changes_at(rest))):
                    setting = rest
            for at in list(setting):
                setting = (yield from eased(setting, at, setting[at])) or setting
    return cost(setting), changes_at(setting)


def _first(works: Callable[[int], Work[bool]], high: int) -> Work[int | None]:
    """The lowest level that works, if all those above it do. Whatever it gives has been tried."""
    if high < _ALL_TRIED:
        for level in range(high + 1):
            if (yield from works(level)):
                return level
        return None
    if not (yield from works(high)):
        return None
    low = -1
    while high - low > 1:
        middle = (low + high) // 2
        if (yield from works(middle)):
            high = middle
        else:
            low = middle
    return high
