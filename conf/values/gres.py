"""Requests for generic resources: `gpu:a100:2` and its other spellings."""

import re
from collections.abc import Iterable
from functools import lru_cache

from batchyard.conf.records import Amount, Gres
from batchyard.conf.values.sizes import format_amount, parse_amount

SHARED_GRES = frozenset({"mps", "shard"})  # Slurm's names for parts of a GPU

_PREFIX = re.compile(r"gres[/:]", re.I | re.A)
_WORD = re.compile(r"\w[\w.+-]*", re.A)
_NUMERIC = re.compile(r"[-+]?\.?[0-9][0-9.]*[kmgtp]?", re.I | re.A)


def parse_gres(text: str, name: str = "") -> tuple[Gres, ...]:
    """A list of `name[:type][:count]`; or, given the name, of `[type:]count`."""
    if not name and text.lower() in ("", "none"):
        return ()
    return tuple(_parse_item(item.strip(), name) for item in text.split(","))


def format_gres(items: Iterable[Gres], separator: str = ":") -> str:
    return ",".join(
        f"gres/{item.name}{item.type and ':'}{item.type}{separator}{format_amount(item.count)}" for item in items
    )


@lru_cache(maxsize=256)
def model_aliases(model: str) -> frozenset[str]:
    """The runs of whole words in a model: `v100` and `v100-sxm2` for `tesla_v100-sxm2-16gb`."""
    words = list(re.finditer(r"[^\s_-]+", model))[:16]
    runs = {model[first.start() : last.end()] for at, first in enumerate(words) for last in words[at:]}
    profile = re.search(r"\d+g\.\d+gb", model)  # a MIG slice must not pass for its whole card
    return frozenset(run for run in runs if not profile or profile[0] in run)


def is_gres_name(text: str) -> bool:
    """Whether this can be a name or type. `1g.10gb` can; `2k` and `1.5` are meant as counts."""
    return bool(_WORD.fullmatch(text)) and not _NUMERIC.fullmatch(text)


def _parse_item(item: str, name: str) -> Gres:
    prefix = _PREFIX.match(item)
    head, equals, count = (f"{name}:{item}" if name else item[prefix.end() if prefix else 0 :]).partition("=")
    words = head.split(":")
    if not equals:
        counted = len(words) == 3 or (len(words) == 2 and _NUMERIC.fullmatch(words[1]))
        count = words.pop() if counted else "1"
    # Between two colons, even a number such as 3090 is a type.
    if len(words) > 2 or not is_gres_name(words[0]) or not _WORD.fullmatch(words[-1]):
        raise ValueError(f"{item!r} is not {'[TYPE:]COUNT' if name else 'NAME[:TYPE][:COUNT]'}")
    return Gres(words[0], "".join(words[1:]), parse_amount(count))


def parse_licenses(text: str) -> tuple[Gres, ...]:
    counts: dict[str, Amount] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        if not (match := re.fullmatch(r"([\w.+@-]+)(?:[:=](.+))?", item)):
            raise ValueError(f"{item!r} is not NAME[:COUNT]")
        counts[match[1]] = counts.get(match[1], 0) + parse_amount(match[2] or "1")
    return tuple(Gres(name, count=count) for name, count in counts.items())


def format_licenses(items: Iterable[Gres], separator: str = ",") -> str:
    return separator.join(f"{item.name}:{format_amount(item.count)}" for item in items)
