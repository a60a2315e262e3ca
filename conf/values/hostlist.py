"""Host lists: `node[01-04,07]` to names, and back."""

import re
from collections.abc import Iterable
from itertools import groupby, product

from batchyard.conf.values.integers import parse_whole_number

MAX_NAMES = 1 << 20
MAX_NAME_LENGTH = 255

_PATTERN = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+|([\[\]])")
_BRACKETS = re.compile(r"\[([^\]]*)\]")
_DIGITS = re.compile(r"([0-9]{1,18})")


def expand(text: str) -> list[str]:
    """The names in a host list, with their order and repeats."""
    names: list[str] = []
    for match in _PATTERN.finditer(text):
        if match[1]:
            raise ValueError(f"unmatched {match[1]!r} in host list")
        names += _expand_pattern(match[0], MAX_NAMES - len(names))
    return names


def compress(names: Iterable[str]) -> str:
    """The host list of these names, in their order."""
    patterns = []
    for (prefix, numbered), group in groupby(map(_split, names), lambda pair: (pair[0], bool(pair[1]))):
        numbers = [digits for _, digits in group]
        if numbered and len(numbers) > 1:
            patterns.append(f"{prefix}[{_join_numbers(numbers)}]")
        else:
            patterns += [prefix + digits for digits in numbers]
    return ",".join(patterns)


def sort_key(name: str) -> tuple[tuple[str | int, ...], str, int, str]:
    """Orders r2n1 before r10n1, and n9 before n10."""
    prefix, digits = _split(name)
    natural = tuple(int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(prefix)))
    return natural, prefix, len(digits), digits


def _expand_pattern(pattern: str, room: int) -> list[str]:
    parts = _BRACKETS.split(pattern, MAX_NAME_LENGTH + 1)  # each adds a character at least
    brackets = [[_span(item) for item in inside.split(",")] for inside in parts[1::2]]
    total, length = 1, sum(map(len, parts[::2]))
    for spans in brackets:
        total = min(total * sum(last - first + 1 for first, last, _ in spans), room + 1)
        length += max(width for _, _, width in spans)
    if total > room:
        raise ValueError(f"a host list holds at most {MAX_NAMES} names")
    if length > MAX_NAME_LENGTH:
        raise ValueError(f"a name in a host list has at most {MAX_NAME_LENGTH} characters")
    choices = [
        [f"{number:0{width}}{suffix}" for first, last, width in spans for number in range(first, last + 1)]
        for spans, suffix in zip(brackets, parts[2::2], strict=True)
    ]
    return ["".join(pieces) for pieces in product(parts[:1], *choices)]


def _span(item: str) -> tuple[int, int, int]:
    """First, last and width: the first number's spelling sets the padding."""
    low, dash, high = (part.strip() for part in item.partition("-"))
    try:
        first, last = parse_whole_number(low), parse_whole_number(high if dash else low)
    except ValueError:
        raise ValueError(f"{item!r} is not a number or range in a host list") from None
    if last < first:
        raise ValueError(f"the range {item!r} runs backwards")
    return first, last, len(low)


def _split(name: str) -> tuple[str, str]:
    prefix = name.rstrip("0123456789")
    return (prefix, name[len(prefix) :]) if len(name) - len(prefix) <= 18 else (name, "")


def _join_numbers(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for digits in numbers:
        if runs and digits == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = digits
        else:
            runs.append([digits, digits])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
