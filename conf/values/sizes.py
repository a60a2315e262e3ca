"""Amounts of memory, in MiB, counts with a binary suffix, and exact fractions."""

import re
from decimal import Decimal

from batchyard.conf.records import Amount
from batchyard.conf.values.integers import check_range, divide_rounding_up, parse_whole_number

DECIMALS = 6  # the precision of a fraction

_MIB = 1 << 20
_MULTIPLIERS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40, "P": 1 << 50}
_MEMORY = re.compile(r"([0-9]+)(?:([KMGT])B?)?", re.I | re.A)
_COUNT = re.compile(r"([0-9]+)([KMGTP]?)", re.I | re.A)
# Spellings that Slurm refuses but whose meaning is clear, such as 1.5G or 4 GiB.
_MISSPELT_MEMORY = re.compile(r"([0-9]{1,12})(?:\.([0-9]{1,9}))? ?(?:([KMGTP])(?:I?B?|O))?", re.I | re.A)


def parse_memory(text: str) -> int:
    """MiB unless K, M, G or T follows. Kilobytes round up."""
    match = _MEMORY.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not an amount of memory: write {_suggest_memory(text)}")
    number, suffix = match.groups("M")
    size_in_bytes = parse_whole_number(number) * _MULTIPLIERS[suffix.upper()]
    return check_range(divide_rounding_up(size_in_bytes, _MIB))


def _suggest_memory(text: str) -> str:
    match = _MISSPELT_MEMORY.fullmatch(text.strip())
    if not match:
        return "a whole number, with K, M, G or T if it is not in megabytes"
    units, decimals, suffix = match.groups("")
    scaled_bytes = int(units + decimals) * _MULTIPLIERS[suffix.upper() or "M"]
    return format_memory(divide_rounding_up(scaled_bytes, 10 ** len(decimals) * _MIB))


def format_memory(mib: int) -> str:
    return _in_largest_exact_unit(mib, ("M", "G", "T"))


def parse_count(text: str) -> int:
    """A whole number, times 1024 for k, and so on for m, g, t and p."""
    match = _COUNT.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a count: write a whole number, which may end in K, M, G, T or P")
    number, suffix = match.groups()
    return check_range(parse_whole_number(number) * _MULTIPLIERS[suffix.upper()])


def parse_amount(text: str) -> Amount:
    """A count, or a decimal fraction."""
    match = re.fullmatch(r"([0-9]{0,12})\.([0-9]+)", text)
    if not match:
        return parse_count(text)
    units, decimals = match.groups()
    decimals = decimals.rstrip("0")
    if len(decimals) > DECIMALS:
        raise ValueError(f"{text!r} has more than {DECIMALS} decimals")
    return Decimal(f"{units}.{decimals}") if decimals else int(units or 0)


def format_amount(amount: Amount) -> str:
    return str(amount) if isinstance(amount, int) else f"{amount.normalize():f}"


def format_count(amount: Amount) -> str:
    """Like `format_amount`, but with a binary suffix where one is exact: 2048 is 2K."""
    if isinstance(amount, int):
        return _in_largest_exact_unit(amount, ("", "K", "M", "G", "T", "P"))
    return format_amount(amount)


def _in_largest_exact_unit(amount: int, units: tuple[str, ...]) -> str:
    """The amount is in the first unit, and each later unit is 1024 times the one before."""
    if amount == 0:
        return "0"
    power = 0
    while amount % 1024 == 0 and power + 1 < len(units):
        amount //= 1024
        power += 1
    return f"{amount}{units[power]}"
