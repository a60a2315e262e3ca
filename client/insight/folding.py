"""Sorts messages into kinds, and gives each kind one text in which what varies is folded.

Messages that differ only in their numbers are always of one kind, and N stands for each number that varies. Names in
quotes and paths usually matter: two missing modules are two causes. But once a message comes with many different
names, such as those of input files, those are folded too, into "...".
"""

import re
from collections import defaultdict
from collections.abc import Iterable

_MAX_VARIANTS = 3  # of one message with different names, that are kept apart
_NUMBER = re.compile(
    r"""(0x[0-9a-f]{4,}
    |\b(?=[0-9a-f-]*\d)[0-9a-f]{8}[0-9a-f-]*\b  # a digest or a UUID
    |(?:(?<![\w.])-)?\d+(?:\.\d+)*(?:e[-+]?\d+)?(?:\ ?(?:[KMGT]i?B|bytes)\b)?)""",
    re.VERBOSE,
)
_NAME_OR_NUMBER = re.compile(rf"""('[^']*'|"[^"]*"|[^\s'"]*/[^\s'"]*|{_NUMBER.pattern[1:]}""", re.VERBOSE)


def fold(messages: Iterable[str]) -> dict[str, str]:
    """From each message to the text of its kind."""
    folded = {}
    for similar in _alike_but_for(_NAME_OR_NUMBER, set(messages)):
        variants = _alike_but_for(_NUMBER, similar)
        if len(variants) > _MAX_VARIANTS:
            folded.update(dict.fromkeys(similar, _common_text(_NAME_OR_NUMBER, similar)))
            continue
        for variant in variants:
            folded.update(dict.fromkeys(variant, _common_text(_NUMBER, variant)))
    return folded


def _alike_but_for(pattern: re.Pattern[str], messages: Iterable[str]) -> list[list[str]]:
    by_fixed_parts = defaultdict(list)
    for message in messages:
        by_fixed_parts[tuple(pattern.split(message)[::2])].append(message)
    return list(by_fixed_parts.values())


def _common_text(pattern: re.Pattern[str], messages: list[str]) -> str:
    """The messages all split into as many parts."""
    columns = zip(*map(pattern.split, messages), strict=True)
    return "".join(_placeholder(set(column)) for column in columns)


def _placeholder(values: set[str]) -> str:
    if len(values) == 1:
        return values.pop()
    if not all(map(_NUMBER.fullmatch, values)):
        return "..."
    units = {value.partition(" ")[2] for value in values}
    return f"N {units.pop()}".rstrip() if len(units) == 1 else "N"
