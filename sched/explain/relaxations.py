"""The ways in which a job or step can ask for less, and the search for the cheapest that lets it start.

A relaxation changes one part of a request, such as the number of nodes. It has levels, from the smallest change to the
largest, and each level has a cost: 1 for each halving of an amount.

Method (RelaxationSearch):
1. Each relaxation is tried alone, to find its first level that works. If any works, the cheapest one is the result.
2. Or else all are applied at their last levels. If even that fails, there is no result.
3. Then each is dropped if it can be, and each that stays is taken back as far as it can be, until nothing changes.

Invariant: the result is a set of changes that has been tried, and worked. It need not be the cheapest of all, since the
search assumes that asking for less never hurts, and step 3 finds only a local minimum.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from functools import partial
from math import ceil, log2
from typing import Any, NamedTuple

from msgspec.structs import replace

from batchyard.conf.records import Amount, Gres
from batchyard.sched.model.resolved_request import AllocationRules, ResolvedRequest
from batchyard.sched.model.resources import ResourceRequest
from batchyard.sched.state.slicing import Work

SpecChanges = dict[str, Any]  # the new values, by field of a spec or of its request

# The fields of a ResourceRequest, by how they are relaxed.
_COUNT_FIELDS = ("ntasks", "ntasks_per_node", "cpus_per_task", "min_cpus")
_SIZE_FIELDS = ("mem_per_node", "mem_per_cpu", "mem_per_gpu", "gpu_memory", "tmp_disk")
_GRES_FIELDS = ("gres_per_job", "gres_per_node", "gres_per_socket", "gres_per_task", "licenses")
_CONDITION_FIELDS = ("constraint", "nodelist", "exclude", "select", "contiguous", "exclusive", "switches")

_ANY_TYPE_COST = 0.9  # of taking any type of a GRES
_CONDITION_COST = 1.5  # of dropping a condition
_ROUND_MINUTES = (1, 2, 3, 5, 10, 15, 20, 30, 45)
_ROUND_HOURS = (1, 2, 3, 4, 6, 8, 12, 18, 24, 36, 48, 72, 168)
_MAX_SIZE_DIVISOR = 64  # nobody wants a job with less than this part of its memory
_MAX_LINEAR_LEVELS = 8  # so many levels are all tried in order; more are bisected
_DEFAULT_REQUEST = ResourceRequest()


class RequestRelaxation(NamedTuple):
    levels: Sequence[Any]  # the smallest change first
    changes_at: Callable[[SpecChanges, Any], SpecChanges]  # given the other changes and a level, what it adds to them
    cost_at: Callable[[Any], float]  # of a level


class SuggestionCandidate(NamedTuple):
    changes: SpecChanges
    cost: float


# The relaxations


def fixed_change(changes: SpecChanges, cost: float = 1) -> RequestRelaxation:
    """A relaxation that has only one level."""
    return RequestRelaxation([changes], changes_at=lambda _, level: level, cost_at=lambda _: cost)


def shorter_time_limit(time_limit: int | None, time_min: int, max_times: Iterable[float]) -> RequestRelaxation:
    """The levels are round times, and the `max_times` that partitions and limits allow."""
    times = {60 * minutes for minutes in _ROUND_MINUTES} | {3600 * hours for hours in _ROUND_HOURS}
    times |= {int(seconds) // 60 * 60 for seconds in max_times}
    current = time_limit or 2 * max(times)  # to have any limit at all counts as one halving
    levels = sorted((time for time in times if max(60, time_min) <= time < current), reverse=True)
    return _lower_amount("time_limit", current, levels)


def request_relaxations(
    request: ResourceRequest, with_defaults: ResourceRequest, node_memory: int
) -> Iterator[RequestRelaxation]:
    """`node_memory` is the amount that a request for all of a node's memory stands for."""
    if not request.layout:  # a layout fixes the nodes and the tasks
        yield _fewer_nodes(request)
        for field in _COUNT_FIELDS:
            count = getattr(request, field)
            yield _lower_amount(field, count, _counts_below(count))
    yield _lower_amount("cpus_per_gpu", with_defaults.cpus_per_gpu, _counts_below(with_defaults.cpus_per_gpu))

    for field in _SIZE_FIELDS:
        size = getattr(with_defaults, field)
        if field == "mem_per_node" and size == 0:
            size = node_memory
        if size:
            yield _lower_amount(field, size, _sizes_below(size))

    for field in _GRES_FIELDS:
        items = getattr(request, field)
        for index, item in enumerate(items):
            yield _fewer_gres(field, items, index)
            if item.type:
                yield _any_gres_type(field, items, index)

    for field in _CONDITION_FIELDS:
        if getattr(request, field):
            yield fixed_change({field: getattr(_DEFAULT_REQUEST, field)}, _CONDITION_COST)


def is_consistent(request: ResourceRequest) -> bool:
    """Whether the numbers of a request agree with each other, as the commands want them to."""
    resolved = ResolvedRequest(request, AllocationRules())
    if resolved.min_nodes < request.min_nodes:
        return False
    return all(gres.per_job % part == 0 for gres in resolved.gres for part in (gres.per_node, gres.per_task) if part)


def _halvings(current: Amount, lower: Amount) -> float:
    return log2(current / lower)


def _counts_below(count: Amount) -> Sequence[Amount]:
    """Whole numbers, the largest first. A fraction of one GPU goes down by tenths."""
    if isinstance(count, Decimal) and count < 1:
        fractions = (Decimal(tenths) / 10 for tenths in range(9, 0, -1))
        return [fraction for fraction in fractions if fraction < count]
    return range(ceil(count) - 1, 0, -1)


def _sizes_below(size: int) -> Sequence[int]:
    """Round numbers of MiB, the largest first."""
    if size >= 8192:
        step = 1024
    elif size >= 800:
        step = 100
    else:
        step = 1
    largest = (size - 1) // step * step
    return range(largest, size // _MAX_SIZE_DIVISOR, -step)


def _lower_amount(field: str, current: Amount, levels: Sequence[Amount]) -> RequestRelaxation:
    return RequestRelaxation(levels, changes_at=lambda _, level: {field: level}, cost_at=partial(_halvings, current))


def _fewer_nodes(request: ResourceRequest) -> RequestRelaxation:
    is_range = request.max_nodes > request.min_nodes

    def changes_at(_: SpecChanges, count: int) -> SpecChanges:
        return {"min_nodes": count, "max_nodes": request.max_nodes if is_range else count, "node_counts": ()}

    return RequestRelaxation(
        _counts_below(request.min_nodes), changes_at, cost_at=partial(_halvings, request.min_nodes)
    )


def _fewer_gres(field: str, items: tuple[Gres, ...], index: int) -> RequestRelaxation:
    def changes_at(others: SpecChanges, count: Amount) -> SpecChanges:
        return {field: _replace_item(others.get(field, items), index, count=count)}

    current = items[index].count
    return RequestRelaxation(_counts_below(current), changes_at, cost_at=partial(_halvings, current))


def _any_gres_type(field: str, items: tuple[Gres, ...], index: int) -> RequestRelaxation:
    def changes_at(others: SpecChanges, gres_type: str) -> SpecChanges:
        return {field: _replace_item(others.get(field, items), index, type=gres_type)}

    return RequestRelaxation([""], changes_at, cost_at=lambda _: _ANY_TYPE_COST)


def _replace_item(items: tuple[Gres, ...], index: int, **fields: Any) -> tuple[Gres, ...]:
    return *items[:index], replace(items[index], **fields), *items[index + 1 :]


# The search

_Choice = dict[int, int]  # for the index of each relaxation that is applied, the index of its level


class RelaxationSearch:
    """`works` tries some changes. It is the costly part, and it yields to other work."""

    def __init__(self, relaxations: Iterable[RequestRelaxation], works: Callable[[SpecChanges], Work[bool]]) -> None:
        self._relaxations = [each for each in relaxations if each.levels]
        self._works = works

    def run(self) -> Work[SuggestionCandidate | None]:
        if (yield from self._works({})):
            return SuggestionCandidate({}, cost=0)
        last_levels = {index: len(each.levels) - 1 for index, each in enumerate(self._relaxations)}

        singles = []
        for index, last_level in last_levels.items():
            level = yield from self._first_working_level({}, index, last_level)
            if level is not None:
                singles.append({index: level})
        if singles:
            choice = min(singles, key=self._cost)
        elif (yield from self._try(last_levels)):
            choice = yield from self._minimize(last_levels)
        else:
            return None
        return SuggestionCandidate(self._changes(choice), self._cost(choice))

    def _minimize(self, choice: _Choice) -> Work[_Choice]:
        """Takes back as much of a working choice as it can."""
        while True:
            before = choice
            for index in before:
                without = {other: level for other, level in choice.items() if other != index}
                if (yield from self._try(without)):
                    choice = without
            for index in list(choice):
                level = yield from self._first_working_level(choice, index, choice[index])
                if level is not None:
                    choice = choice | {index: level}
            if choice == before:
                return choice

    def _first_working_level(self, choice: _Choice, index: int, last_level: int) -> Work[int | None]:
        """Varies one relaxation of the choice, up to `last_level`. The level that is returned has been tried."""
        if last_level < _MAX_LINEAR_LEVELS:
            for level in range(last_level + 1):
                if (yield from self._try(choice | {index: level})):
                    return level
            return None

        if not (yield from self._try(choice | {index: last_level})):
            return None
        failing = -1  # the request as it is
        working = last_level
        while working - failing > 1:
            middle = (failing + working) // 2
            if (yield from self._try(choice | {index: middle})):
                working = middle
            else:
                failing = middle
        return working

    def _try(self, choice: _Choice) -> Work[bool]:
        return self._works(self._changes(choice))

    def _changes(self, choice: _Choice) -> SpecChanges:
        changes: SpecChanges = {}
        for index, level in choice.items():
            relaxation = self._relaxations[index]
            changes |= relaxation.changes_at(changes, relaxation.levels[level])
        return changes

    def _cost(self, choice: _Choice) -> float:
        costs = []
        for index, level in choice.items():
            relaxation = self._relaxations[index]
            costs.append(relaxation.cost_at(relaxation.levels[level]))
        return sum(costs)
