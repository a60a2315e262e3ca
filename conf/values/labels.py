"""Nodes' labels, as in `region=us-west4,market=spot`, and the selectors that choose by them. Case is ignored."""

import re
from functools import lru_cache

from batchyard.conf.records import Labels, Record

# Nodes have these two labels by themselves.
NODE = "node"
ACCELERATOR = "accelerator"

MAX_LENGTH = 4096  # of a selector

_WORD = r"[\w./+-]+"
_LIST = rf"in\s*\(\s*(?P<values>{_WORD}(?:\s*,\s*{_WORD})*)\s*\)"
_TERM = rf"(?i)[\s,]*(?P<key>{_WORD})\s*=\s*(?P<negated>!?)\s*(?:{_LIST}|(?P<value>{_WORD}))(?=[\s,]|$)"


class SelectorTerm(Record, frozen=True):
    """A node matches if its label has one of the values, or if negated, none of them."""

    key: str
    values: tuple[str, ...]
    negated: bool = False


def parse_labels(text: str) -> Labels:
    labels = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, _, value = map(str.strip, item.partition("="))
        if not (re.fullmatch(_WORD, key) and re.fullmatch(_WORD, value)):
            raise ValueError(f"{item!r} is not KEY=VALUE, each of letters, digits and . / + - _")
        if key.lower() == NODE:
            raise ValueError(f"the label {NODE} is always the node's name")
        labels[key.lower()] = value
    return tuple(labels.items())


def format_labels(labels: Labels) -> str:
    return ",".join(f"{key}={value}" for key, value in labels)


@lru_cache(maxsize=1024)
def parse_selector(text: str) -> tuple[SelectorTerm, ...]:
    """Terms are separated by blanks or commas, and all must hold."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a selector has at most {MAX_LENGTH} characters")
    terms = []
    rest = text.rstrip(", \t\r\n")
    while rest:
        match = re.match(_TERM, rest)
        if not match:
            raise ValueError(f"{rest.strip()!r} is not KEY=VALUE, KEY=!VALUE, KEY=in(A,B) or KEY=!in(A,B)")
        values = (match["values"] or match["value"]).lower().split(",")
        terms.append(SelectorTerm(match["key"].lower(), tuple(map(str.strip, values)), bool(match["negated"])))
        rest = rest[match.end() :]
    return tuple(terms)
