"""Arithmetic that several stages of the allocator share."""

from collections.abc import Iterable


def lowest(bits: int, count: int) -> int:
    """The first members of a bit set."""
    rest = bits
    for _ in range(min(count, bits.bit_count())):
        rest &= rest - 1
    return bits ^ rest


def crowds(sets: Iterable[int]) -> list[int]:
    """The members of at least one of these bit sets, then of at least two, and so on while there are any."""
    levels: list[int] = []
    for bits in sets:
        for at, level in enumerate(levels):
            levels[at], bits = level | bits, level & bits
        levels += [bits] if bits else []
    return levels


def deal(total: int, least: list[int], most: list[int], evenly: bool, granule: int = 1) -> list[int]:
    """Raises each number from its least towards its most, until they add up to the total or can rise no more."""
    counts, left = list(least), total - sum(least)
    while left > 0 and (open_ := [i for i, count in enumerate(counts) if count < most[i]]):
        step = max(1, left // granule // len(open_)) * granule if evenly else left
        for i in open_:
            more = min(step, left, most[i] - counts[i])
            counts[i] += more
            left -= more
    return counts
