"""Amounts of memory, in MiB, counts with a binary suffix, and exact fractions."""

import re
from decimal import Decimal

from batchyard.conf.records import Amount
from batchyard.conf.values.integers import check_range, parse_whole_number

DECIMALS = 6

_SUFFIXES = "KMGTP"
_MEMORY = re.compile(r"([0-9]+)(?:([KMGT])B?)?", re.I | re.A)
_COUNT = re.compile(r"([0-9]+)([KMGTP]?)", re.I | re.A)
_NEAR_MISS = re.compile(r"([0-9]{1,12})(?:\.([0-9]{1,9}))? ?(?:([KMGTP])(?:I?B?|O))?", re.I | re.A)


def parse_memory(text: str) -> int:
    """MiB unless K, M, G or T follows. Kilobytes round up."""
    if match := _MEMORY.fullmatch(text):
        return check_range(_round_up(parse_whole_number(match[1]) * _scale(match[2] or "M"), 1 << 20))
    hint = "write a whole number, with K, M, G or T if it is not in megabytes"
    if miss := _NEAR_MISS.fullmatch(text.strip()):
        units, fraction, suffix = miss.groups("")
        mib = _round_up(int(units + fraction) * _scale(suffix or "M"), 10 ** len(fraction) << 20)
        hint = f"write {format_memory(mib)}"
    raise ValueError(f"{text!r} is not an amount of memory: {hint}")


def format_memory(mib: int) -> str:
    return _largest_unit(mib, ("M", "G", "T"))


def parse_count(text: str) -> int:
    """A whole number, times 1024 for k, and so on for m, g, t and p."""
    if match := _COUNT.fullmatch(text):
        return check_range(parse_whole_number(match[1]) * _scale(match[2]))
    raise ValueError(f"{text!r} is not a count: write a whole number, which may end in K, M, G, T or P")


def parse_amount(text: str) -> Amount:
    """A count, or a decimal fraction."""
    if not (match := re.fullmatch(r"([0-9]{0,12})\.([0-9]+)", text)):
        return parse_count(text)
    if len(decimals := match[2].rstrip("0")) > DECIMALS:
        raise ValueError(f"{text!r} has more than {DECIMALS} decimals")
    return Decimal(f"{match[1]}.{decimals}") if decimals else int(match[1] or 0)


def format_amount(amount: Amount) -> str:
    return str(amount) if isinstance(amount, int) else f"{amount.normalize():f}"


def format_count(n: Amount) -> str:
    return _largest_unit(n, ("", *_SUFFIXES)) if isinstance(n, int) else format_amount(n)


def _scale(suffix: str) -> int:
    return 1 << 10 * (_SUFFIXES.index(suffix.upper()) + 1) if suffix else 1


def _round_up(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _largest_unit(amount: int, units: tuple[str, ...]) -> str:
    if amount == 0:
        return "0"
    power = 0
    while amount % 1024 == 0 and power + 1 < len(units):
        amount, power = amount // 1024, power + 1
    return f"{amount}{units[power]}"
