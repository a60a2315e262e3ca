"""Sets of small numbers as integers, as in Slurm's bitmaps: nodes of a cluster, and CPUs or devices of a node.

A negative integer is a set too: -1 has every member, and `~members` has all the others.
"""

from collections.abc import Iterable, Iterator

NodeBitmap = int  # a set of nodes, by their index in the NodeTable

ALL_BITS = -1


class Bits(int):
    """A bitmap in a record. It has its own type because msgpack's integers stop at 64 bits."""

    __slots__ = ()


NO_BITS = Bits()


def set_bits(bits: int) -> Iterator[int]:
    """The members of a bitmap, lowest first."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def lowest_bits(bits: int, count: int) -> int:
    """The `count` lowest members of a bitmap, or all of them if it has fewer."""
    rest = bits
    for _ in range(min(count, bits.bit_count())):
        rest &= rest - 1  # clears the lowest member
    return bits ^ rest


def union(bitmaps: Iterable[int]) -> int:
    members = 0
    for bits in bitmaps:
        members |= bits
    return members


def overlap_levels(bitmaps: Iterable[int]) -> list[int]:
    """The members of at least one of the bitmaps, then those of at least two, and so on while there are any."""
    levels: list[int] = []
    for carry in bitmaps:
        for index, level in enumerate(levels):
            levels[index] = level | carry
            carry &= level
        if carry:
            levels.append(carry)
    return levels
