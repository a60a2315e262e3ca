"""Chooses nodes for a demand, and divides its tasks and generic resources among them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice, pairwise
from operator import add, sub

from msgspec.structs import replace

from batchyard.conf.records import Amount
from batchyard.sched.allocator.distribution import distribute
from batchyard.sched.allocator.failure import NODES, QUOTA, TASKS, FitFailure, Shortage, gres_shortage
from batchyard.sched.allocator.node_fit import NodeFit
from batchyard.sched.allocator.node_resources import NodeResources
from batchyard.sched.model.resolved_request import ResolvedRequest
from batchyard.sched.model.resources import Placement

LOOKAHEAD = 32  # more nodes to look at for a tighter fit, once the demand could be met by spreading it


Capacity = tuple[Amount, ...]  # the most tasks, then the most of each need, that a node can take
Candidate = tuple[NodeFit, Capacity]


def fit(
    demand: ResolvedRequest, pools: Iterable[NodeResources], on_full: Callable[[NodeResources], object] = id
) -> Placement | FitFailure:
    """`pools` come in order of preference, those that the demand names first. They are read only as far as needed."""
    shortages: list[tuple[NodeResources, Shortage]] = []

    def candidates() -> Iterator[Candidate]:
        last: Candidate | None = None
        for pool in pools:
            if not demand.admits(pool.name):
                continue
            if last and (twin := last[0].twin_on(pool)):  # a wide job meets long rows of idle nodes
                yield twin, last[1]
                continue
            room = NodeFit(demand, pool)
            if room.shortage:
                shortages.append((pool, room.shortage))
                on_full(pool)
            else:
                last = room, room.capacity()
                yield last

    chosen = (_choose_contiguous if demand.request.contiguous else _choose)(demand, candidates())
    result = chosen if isinstance(chosen, FitFailure) else _divide(demand, chosen)
    return _blame(demand, result, shortages) if isinstance(result, FitFailure) else result


def _short(demand: ResolvedRequest, chosen: list[Candidate]) -> FitFailure | None:
    totals = [sum(column) for column in zip(*(capacity for _, capacity in chosen), strict=True)]
    for need, have in zip(demand.gres, totals[1:], strict=True):
        if have < need.per_job:
            return FitFailure(gres_shortage(need.kind, need.per_job, have), len(chosen))
    return FitFailure(Shortage(TASKS, demand.tasks, totals[0]), len(chosen)) if totals[0] < demand.tasks else None


def _choose(demand: ResolvedRequest, candidates: Iterator[Candidate]) -> list[Candidate] | FitFailure:
    if demand.quotas or demand.request.placement == "pack":
        return _fewest(demand, list(candidates))
    seen: list[Candidate] = []
    missing = list(demand.totals)
    for candidate in candidates:
        seen.append(candidate)
        missing = list(map(sub, missing, candidate[1]))
        if len(seen) >= demand.target_nodes and max(missing) <= 0:
            if len(seen) == demand.target_nodes and not (demand.required or demand.request.node_counts):
                return seen
            break
    if len(seen) > demand.target_nodes:
        seen += islice(candidates, LOOKAHEAD)
    chosen = _fewest(demand, seen)
    if isinstance(chosen, FitFailure) and (rest := list(candidates)):
        return _fewest(demand, seen + rest)
    return chosen


def _choose_contiguous(demand: ResolvedRequest, candidates: Iterator[Candidate]) -> list[Candidate] | FitFailure:
    misfit = FitFailure(Shortage(NODES, demand.min_nodes))
    in_order = enumerate(sorted(candidates, key=lambda each: each[0].resources.index))
    for _, numbered in groupby(in_order, key=lambda pair: pair[1][0].resources.index - pair[0]):
        run = [candidate for _, candidate in numbered]
        sizes = list(_sizes(demand, len(run)))
        lengths = _shortest_windows(demand, run) if sizes else []
        shortest = min(lengths, default=len(run) + 1)
        for size in (size for size in sizes if size >= shortest):
            for start, length in enumerate(lengths):
                if length <= size <= len(run) - start and not _window_misfit(demand, run[start : start + size]):
                    return run[start : start + size]
        if sizes and (window := _last_window(demand, run, sizes[-1])):
            misfit = _window_misfit(demand, window) or misfit
    return misfit


def _shortest_windows(demand: ResolvedRequest, run: list[Candidate]) -> list[int]:
    """From each start, the fewest nodes that have enough in all. It ends with the last start from which any have."""
    goal = *demand.totals, len(demand.required), *(count for _, count in demand.quotas)
    offers = []
    for room, capacity in run:
        features = room.resources.node_class.hardware.features
        counted = (int(each.matches(features)) for each, _ in demand.quotas)
        offers.append((*capacity, int(room.resources.name in demand.required), *counted))
    missing, end = list(goal), 0
    lengths: list[int] = []
    for start, first in enumerate(offers):
        while end == start or max(missing) > 0:
            if end == len(offers):
                return lengths
            missing, end = list(map(sub, missing, offers[end])), end + 1
        lengths.append(end - start)
        missing = list(map(add, missing, first))
    return lengths


def _last_window(demand: ResolvedRequest, run: list[Candidate], size: int) -> list[Candidate]:
    """The last of this size that has all the nodes that the demand names; empty if none has."""
    named = [at for at, (room, _) in enumerate(run) if room.resources.name in demand.required]
    start = min([len(run) - size, *named])
    has_all = len(named) == len(demand.required) and all(at < start + size for at in named)
    return run[start : start + size] if has_all else []


def _window_misfit(demand: ResolvedRequest, window: list[Candidate]) -> FitFailure | None:
    counted = _counted(demand, window)
    return counted if isinstance(counted, FitFailure) else _short(demand, window)


def _sizes(demand: ResolvedRequest, available: int) -> Iterator[int]:
    """The node counts to try: the wanted one, or else as near to it as there are nodes; then more."""
    most, allowed = min(demand.max_nodes, available), demand.request.node_counts
    if allowed:
        sizes = sorted(allowed, reverse=demand.target_nodes > demand.min_nodes)
        return (size for size in sizes if demand.min_nodes <= size <= most)
    return iter(range(max(demand.min_nodes, min(demand.target_nodes, most)), most + 1))


def _counted(demand: ResolvedRequest, seen: list[Candidate]) -> set[str] | FitFailure:
    """Nodes for a constraint's counts. The scarcest feature chooses first, among the nodes that others want least."""
    features = (
        {room.resources.name: room.resources.node_class.hardware.features for room, _ in seen} if demand.quotas else {}
    )
    offers = [([name for name in features if each.matches(features[name])], count) for each, count in demand.quotas]
    wanted, chosen = Counter(name for names, _ in offers for name in names), set[str]()
    for names, count in sorted(offers, key=lambda offer: len(offer[0]) - offer[1]):
        left = sorted((n for n in names if n not in chosen), key=lambda n: (n not in demand.required, wanted[n]))
        if len(left) < count:
            return FitFailure(Shortage(QUOTA, count, len(left)), len(seen) or 1)
        chosen.update(left[:count])
    return chosen


def _fewest(demand: ResolvedRequest, seen: list[Candidate]) -> list[Candidate] | FitFailure:
    if isinstance(counted := _counted(demand, seen), FitFailure):
        return counted
    names = demand.required | counted
    required = [each for each in seen if each[0].resources.name in names]
    if len(names) > (room := min(len(required), demand.max_nodes)):
        return FitFailure(Shortage(NODES, len(names), room), room)
    others, goal = [each for each in seen if each[0].resources.name not in names], demand.totals

    def part_met(candidate: Candidate) -> tuple[float, float]:
        parts = [min(1, float(have) / float(need)) for have, need in zip(candidate[1], goal, strict=True) if need] or [
            1
        ]
        return min(parts), sum(parts)

    misfit: FitFailure | None = FitFailure(Shortage(NODES, demand.min_nodes, len(seen)), len(seen))
    largest_first = sorted(others, key=part_met, reverse=True) if len(seen) > demand.target_nodes else others
    # No set of nodes can be enough with fewer than the largest ones need.
    enough, missing = 0, list(goal)
    for _, capacity in required + largest_first:
        enough, missing = enough + 1, [left - more for left, more in zip(missing, capacity, strict=True)]
        if max(missing) <= 0:
            break
    sizes = list(_sizes(demand, len(seen)))
    least = max(len(required), min(enough, max(sizes, default=0)))
    for size in sizes:
        if size < least:
            continue
        for order in (others, largest_first):
            if not (misfit := _short(demand, chosen := (required + order)[:size])):
                return chosen
    assert misfit
    return misfit


def _divide(demand: ResolvedRequest, chosen: list[Candidate]) -> Placement | FitFailure:
    if demand.rigid and len(chosen) == 1:  # most jobs
        return (chosen[0][0].take(),)
    chosen = sorted(chosen, key=lambda each: each[0].resources.index)
    rooms, request = [room for room, _ in chosen], demand.request
    if demand.rigid:
        return _take(rooms)
    evenly = not demand.rules.pack or request.overcommit or request.spread or bool(request.cpus_per_gpu)
    least, most = [room.tasks for room in rooms], [int(capacity[0]) for _, capacity in chosen]
    least[-1] -= max(0, sum(least) - demand.tasks) if demand.tasks else 0  # the last group may be a short one
    for room, tasks in zip(rooms, distribute(demand.tasks, least, most, evenly, demand.granule), strict=True):
        room.tasks = tasks
    for index, need in enumerate(demand.gres):
        if not need.flexible:
            continue
        total = int(need.per_job)
        least, most = [int(room.price.amounts[index]) for room in rooms], _most_amounts(rooms, index)
        if sum(most) < total:  # two needs compete for the CPUs or memory that go with a GPU
            return FitFailure(gres_shortage(need.kind, total, sum(most)), len(rooms))
        if sum(least) > total and demand.only_near_cpus:
            return FitFailure(gres_shortage(need.kind, sum(least), total), len(rooms))
        for room, amount, low, high in zip(
            rooms, distribute(total, least, most, evenly=False), least, most, strict=True
        ):
            room.extra = room.with_extra(index, amount)
            if demand.only_near_cpus:  # as in Slurm, which chooses each node's sockets before it divides the GPUs
                room.widest = min(high, total - sum(least) + low)
    return _take(rooms)


def _most_amounts(rooms: list[NodeFit], index: int) -> list[int]:
    amounts = [rooms[0].most_amount(index)]
    for before, room in pairwise(rooms):
        amounts.append(amounts[-1] if room.takes_the_same(before) else room.most_amount(index))
    return amounts


def _take(rooms: list[NodeFit]) -> Placement:
    shares = [rooms[0].take()]
    for before, room in pairwise(rooms):
        shares.append(replace(shares[-1], node=room.resources.name) if room.takes_the_same(before) else room.take())
    return tuple(shares)


def _blame(demand: ResolvedRequest, misfit: FitFailure, shortages: list[tuple[NodeResources, Shortage]]) -> FitFailure:
    """Too few nodes is best explained by what the others lacked."""
    ruled_out = Counter(shortage.what for _, shortage in shortages)
    if misfit.shortage.what != NODES or not shortages:
        return FitFailure(misfit.shortage, misfit.nodes, "", ruled_out)
    for pool, shortage in shortages:
        if pool.name in demand.required:
            return FitFailure(shortage, 0, pool.name, ruled_out)
    if misfit.nodes:
        return FitFailure(misfit.shortage, misfit.nodes, "", ruled_out)
    nearest = max((shortage for _, shortage in shortages), key=lambda each: float(each.have) / float(each.need or 1))
    return FitFailure(nearest, 0, "", ruled_out)
