"""Host lists: `node[01-04,07]` to names, and back.

A list is patterns, separated by commas or blanks. A pattern may have several brackets, and stands for every combination
of their numbers. Its size is checked before it is expanded.
"""

import re
from collections.abc import Iterable
from itertools import groupby, product
from typing import NamedTuple

from batchyard.conf.values.integers import parse_whole_number

MAX_NAMES = 1 << 20
MAX_NAME_LENGTH = 255

_MAX_NUMBER_DIGITS = 18  # a longer run of digits is not read as a number
_PATTERN = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+|(?P<unmatched>[\[\]])")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_NUMBER = re.compile(rf"([0-9]{{1,{_MAX_NUMBER_DIGITS}}})")


class _PaddedRange(NamedTuple):
    numbers: range
    width: int  # the first number's spelling sets the padding with zeros


def expand(text: str) -> list[str]:
    """The names in a host list, with their order and repeats."""
    names: list[str] = []
    for match in _PATTERN.finditer(text):
        if match["unmatched"]:
            raise ValueError(f"unmatched {match['unmatched']!r} in host list")
        names += _expand_pattern(match[0], max_names=MAX_NAMES - len(names))
    return names


def _expand_pattern(pattern: str, max_names: int) -> list[str]:
    # The parts alternate between literal text and the inside of a bracket. Each bracket adds at least one character to
    # the name, so there is no need to split off more of them than a name can hold.
    parts = _BRACKETS.split(pattern, MAX_NAME_LENGTH + 1)
    literals = parts[::2]
    brackets = [[_parse_range(item) for item in inside.split(",")] for inside in parts[1::2]]

    name_count = 1
    name_length = sum(map(len, literals))
    for bracket in brackets:
        bracket_size = sum(numbers.stop - numbers.start for numbers, _ in bracket)
        name_count = min(name_count * bracket_size, max_names + 1)  # so that a hostile product stays a small number
        name_length += max(width for _, width in bracket)
    if name_count > max_names:
        raise ValueError(f"a host list holds at most {MAX_NAMES} names")
    if name_length > MAX_NAME_LENGTH:
        raise ValueError(f"a name in a host list has at most {MAX_NAME_LENGTH} characters")

    prefix, *suffixes = literals
    choices = [
        [f"{number:0{width}}{suffix}" for numbers, width in bracket for number in numbers]
        for bracket, suffix in zip(brackets, suffixes, strict=True)
    ]
    return ["".join(pieces) for pieces in product([prefix], *choices)]


def _parse_range(item: str) -> _PaddedRange:
    first_text, dash, last_text = map(str.strip, item.partition("-"))
    try:
        first = parse_whole_number(first_text)
        last = parse_whole_number(last_text) if dash else first
    except ValueError:
        raise ValueError(f"{item!r} is not a number or range in a host list") from None
    if last < first:
        raise ValueError(f"the range {item!r} runs backwards")
    return _PaddedRange(range(first, last + 1), width=len(first_text))


def compress(names: Iterable[str]) -> str:
    """The host list of these names, in their order. Only neighbours that differ in their last number are joined."""
    patterns = []
    for (prefix, is_numbered), group in groupby(map(_split_number, names), _grouping_key):
        numbers = [digits for _, digits in group]
        if is_numbered and len(numbers) > 1:
            patterns.append(f"{prefix}[{_format_numbers(numbers)}]")
        else:
            patterns += [prefix + digits for digits in numbers]
    return ",".join(patterns)


def _split_number(name: str) -> tuple[str, str]:
    """The name before its trailing digits, and those digits."""
    prefix = name.rstrip("0123456789")
    digits = name[len(prefix) :]
    return (prefix, digits) if len(digits) <= _MAX_NUMBER_DIGITS else (name, "")


def _grouping_key(split_name: tuple[str, str]) -> tuple[str, bool]:
    prefix, digits = split_name
    return prefix, bool(digits)


def _format_numbers(numbers: list[str]) -> str:
    """Join consecutive numbers into a range, as long as expanding it would give them the same padding."""
    items = []
    first = last = numbers[0]
    for digits in numbers[1:]:
        if digits != str(int(last) + 1).zfill(len(first)):
            items.append(first if first == last else f"{first}-{last}")
            first = digits
        last = digits
    items.append(first if first == last else f"{first}-{last}")
    return ",".join(items)


def sort_key(name: str) -> tuple[tuple[str | int, ...], str, int, str]:
    """Orders r2n1 before r10n1, and n9 before n10."""
    prefix, digits = _split_number(name)
    parts = _NUMBER.split(prefix)  # text and numbers alternate
    natural_prefix = tuple(int(part) if index % 2 else part for index, part in enumerate(parts))
    return natural_prefix, prefix, len(digits), digits
