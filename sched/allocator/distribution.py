"""Which tasks of a step run on which of its nodes."""

from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import StepSpec


def assign_ranks(spec: StepSpec, placement: Placement) -> tuple[tuple[int, ...], ...]:
    ranks: dict[str, list[int]] = {share.node: [] for share in placement}
    total = sum(share.tasks for share in placement)
    for rank, node in enumerate(spec.request.layout):
        ranks[node].append(rank)
    at_a_time = {"cyclic": 1, "plane": spec.plane_size or 1}.get(spec.distribution, total)
    rank = len(spec.request.layout)
    while rank < total and at_a_time == 1:  # whole rounds at once, until another node has all its tasks
        unfilled = [share for share in placement if len(ranks[share.node]) < share.tasks]
        end = rank + len(unfilled) * min(share.tasks - len(ranks[share.node]) for share in unfilled)
        for offset, share in enumerate(unfilled):
            ranks[share.node] += range(rank + offset, end, len(unfilled))
        rank = end
    while rank < total:
        for share in placement:
            count = min(at_a_time, share.tasks - len(ranks[share.node]))
            ranks[share.node] += range(rank, rank + count)
            rank += count
    return tuple(map(tuple, ranks.values()))


def distribute(total: int, least: list[int], most: list[int], evenly: bool, granule: int = 1) -> list[int]:
    """Raises each number from its least towards its most, until they add up to the total or can rise no more."""
    counts, left = list(least), total - sum(least)
    while left > 0 and (open_ := [i for i, count in enumerate(counts) if count < most[i]]):
        step = max(1, left // granule // len(open_)) * granule if evenly else left
        for i in open_:
            more = min(step, left, most[i] - counts[i])
            counts[i] += more
            left -= more
    return counts
