"""Adds lines to the text of a conf file, and keeps all that they do not mention, comments included.

A line that sets keys of the cluster takes the place of the earlier lines that set only those. A line about something
that has a name, such as a partition, is merged into the earlier line about it.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

_NAMING_KEYS = ("nodename", "partitionname", "nodeset", "nodetype", "downnodes")
_LINE = re.compile(r"(?:.*\\\r?\n)*.*\n")  # with the lines that continue it
_PAIR_OR_COMMENT = re.compile(r'(?P<key>\w+)\s*=\s*(?P<value>"[^"]*"|(?:\\#|[^\s#])*)|#.*')

_Pairs = dict[str, re.Match[str]]  # of one line, by their key in lower case


class _Subject(NamedTuple):
    """What a line about a node, a partition or the like begins with."""

    key: str
    name: str


def with_lines(text: str, new_lines: Sequence[str]) -> str:
    lines = _split(text)
    added: list[str] = []  # kept apart, so that none of them takes the place of another
    for new_line in _split("\n".join(new_lines)):
        pairs = _pairs_of(new_line)
        subject = _subject_of(pairs)
        if not subject:
            lines = [line for line in lines if not _is_replaced(line, new_line)]
            added.append(new_line)
            continue
        subjects = [_subject_of(_pairs_of(line)) for line in lines]
        of_same_kind = [index for index, other in enumerate(subjects) if other and other.key == subject.key]
        if subject in subjects:
            index = subjects.index(subject)
            lines[index] = _with_pairs(lines[index], pairs)
        elif subject.name.upper() == "DEFAULT" and of_same_kind:  # it applies only to the lines after it
            lines.insert(of_same_kind[0], new_line)
        else:
            added.append(new_line)
    return "".join(lines + added)


def has_flag(text: str, key: str, flag: str) -> bool:
    """Whether a line sets this key to a list with this item."""
    pairs = (_pairs_of(line).get(key.lower()) for line in _split(text))
    return any(flag in pair["value"].strip('"').lower().split(",") for pair in pairs if pair)


def _split(text: str) -> list[str]:
    return _LINE.findall(text if text.endswith("\n") or not text else f"{text}\n")


def _pairs_of(line: str) -> _Pairs:
    return {match["key"].lower(): match for match in _PAIR_OR_COMMENT.finditer(line) if match["key"]}


def _subject_of(pairs: _Pairs) -> _Subject | None:
    first_key = next(iter(pairs), "")
    return _Subject(first_key, pairs[first_key]["value"]) if first_key in _NAMING_KEYS else None


def _is_replaced(line: str, new_line: str) -> bool:
    keys = _pairs_of(line).keys()
    if not keys:  # a comment, or an Include
        return bool(line.strip()) and line == new_line
    return keys <= _pairs_of(new_line).keys()


def _with_pairs(line: str, new_pairs: _Pairs) -> str:
    """A pair takes the place of the one with its key, or else follows the line's last."""
    for key, new_pair in new_pairs.items():
        pairs = _pairs_of(line)
        if key in pairs:
            line = line[: pairs[key].start()] + new_pair[0] + line[pairs[key].end() :]
        else:
            end = max(pair.end() for pair in pairs.values())
            line = f"{line[:end]} {new_pair[0]}{line[end:]}"
    return line
