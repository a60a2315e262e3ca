"""Deals out a total among nodes, and the ranks of a step's tasks among its nodes."""

from batchyard.sched.model.resources import Placement
from batchyard.sched.model.step import StepSpec


def distribute(total: int, minimums: list[int], maximums: list[int], evenly: bool, group_size: int = 1) -> list[int]:
    """Raises each count from its minimum towards its maximum, until they add up to the total or none can rise.

    Evenly, all the counts rise together, in multiples of `group_size`. Otherwise the first is filled first.
    """
    counts = list(minimums)
    remaining = total - sum(minimums)
    while remaining > 0:
        unfilled = [index for index, count in enumerate(counts) if count < maximums[index]]
        if not unfilled:
            break
        step = max(1, remaining // group_size // len(unfilled)) * group_size if evenly else remaining
        for index in unfilled:
            added = min(step, remaining, maximums[index] - counts[index])
            counts[index] += added
            remaining -= added
    return counts


def assign_ranks(spec: StepSpec, placement: Placement) -> tuple[tuple[int, ...], ...]:
    """For each node of the placement, the ranks of its tasks, as --distribution says."""
    ranks: dict[str, list[int]] = {allocation.node: [] for allocation in placement}
    total = sum(allocation.tasks for allocation in placement)
    ranks_per_turn = {"cyclic": 1, "plane": spec.plane_size or 1}.get(spec.distribution, total)

    for rank, node in enumerate(spec.request.layout):  # the arbitrary distribution
        ranks[node].append(rank)
    next_rank = len(spec.request.layout)

    # The cyclic distribution takes many rounds at once, until another node has all its tasks.
    while next_rank < total and ranks_per_turn == 1:
        unfilled = [allocation for allocation in placement if len(ranks[allocation.node]) < allocation.tasks]
        rounds = min(allocation.tasks - len(ranks[allocation.node]) for allocation in unfilled)
        end = next_rank + rounds * len(unfilled)
        for offset, allocation in enumerate(unfilled):
            ranks[allocation.node] += range(next_rank + offset, end, len(unfilled))
        next_rank = end

    while next_rank < total:  # the block and plane distributions
        for allocation in placement:
            count = min(ranks_per_turn, allocation.tasks - len(ranks[allocation.node]))
            ranks[allocation.node] += range(next_rank, next_rank + count)
            next_rank += count
    return tuple(map(tuple, ranks.values()))
