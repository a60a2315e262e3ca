"""Lists of licences, as in `ansys:4,matlab`. They are held as generic resources without a type."""

import re
from collections.abc import Iterable

from batchyard.conf.records import Amount, Gres
from batchyard.conf.sizes import format_amount, parse_amount


def parse_licenses(text: str) -> tuple[Gres, ...]:
    counts: dict[str, Amount] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        if not (match := re.fullmatch(r"([\w.+@-]+)(?:[:=](.+))?", item)):
            raise ValueError(f"{item!r} is not NAME[:COUNT]")
        counts[match[1]] = counts.get(match[1], 0) + parse_amount(match[2] or "1")
    return tuple(Gres(name, count=count) for name, count in counts.items())


def format_licenses(items: Iterable[Gres], separator: str = ",") -> str:
    return separator.join(f"{item.name}:{format_amount(item.count)}" for item in items)
