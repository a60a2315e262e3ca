"""Requests for generic resources, as in `gpu:a100:2`, and for licences, as in `ansys:4,matlab`."""

import re
from collections.abc import Iterable
from functools import lru_cache

from batchyard.conf.records import Amount, Gres
from batchyard.conf.values.sizes import format_amount, parse_amount

GPU = "gpu"
SHARED_GRES = frozenset({"mps", "shard"})  # Slurm's names for parts of a GPU

_TRES_PREFIX = re.compile(r"\Agres[/:]", re.I | re.A)
_WORD = re.compile(r"\w[\w.+-]*", re.A)
_NUMERIC = re.compile(r"[-+]?\.?[0-9][0-9.]*[kmgtp]?", re.I | re.A)
_MAX_MODEL_WORDS = 16


def parse_gres(text: str, name: str = "") -> tuple[Gres, ...]:
    """A list of `name[:type][:count]`; or, given the name, of `[type:]count`."""
    if not name and text.lower() in ("", "none"):
        return ()
    return tuple(_parse_gres_item(item.strip(), name) for item in text.split(","))


def _parse_gres_item(item: str, implied_name: str) -> Gres:
    """The count follows an equals sign, or is the last word; without either it is 1."""
    text = f"{implied_name}:{item}" if implied_name else _TRES_PREFIX.sub("", item)
    head, equals, count = text.partition("=")
    words = head.split(":")
    if not equals:
        ends_in_count = len(words) == 3 or (len(words) == 2 and _NUMERIC.fullmatch(words[1]))
        count = words.pop() if ends_in_count else "1"
    name, *types = words
    # Between two colons, even a number such as 3090 is a type.
    if len(types) > 1 or not is_gres_name(name) or (types and not _WORD.fullmatch(types[0])):
        raise ValueError(f"{item!r} is not {'[TYPE:]COUNT' if implied_name else 'NAME[:TYPE][:COUNT]'}")
    return Gres(name, types[0] if types else "", parse_amount(count))


def format_gres(items: Iterable[Gres], separator: str = ":") -> str:
    """As TRES, such as `gres/gpu:a100:2`. The separator stands before the count."""
    texts = []
    for item in items:
        name = f"{item.name}:{item.type}" if item.type else item.name
        texts.append(f"gres/{name}{separator}{format_amount(item.count)}")
    return ",".join(texts)


def gpu_count(items: Iterable[Gres]) -> Amount:
    """Of all types together."""
    return sum(item.count for item in items if item.name == GPU)


def is_gres_name(text: str) -> bool:
    """Whether this can be a name or type. `1g.10gb` can; `2k` and `1.5` are meant as counts."""
    return bool(_WORD.fullmatch(text)) and not _NUMERIC.fullmatch(text)


@lru_cache(maxsize=256)
def model_aliases(model: str) -> frozenset[str]:
    """Each sequence of whole words in a model: `v100` and `v100-sxm2` among those of `tesla_v100-sxm2-16gb`."""
    words = list(re.finditer(r"[^\s_-]+", model))[:_MAX_MODEL_WORDS]
    aliases = {model[first.start() : last.end()] for index, first in enumerate(words) for last in words[index:]}
    if mig_profile := re.search(r"\d+g\.\d+gb", model):  # a MIG slice must not pass for its whole GPU
        return frozenset(alias for alias in aliases if mig_profile[0] in alias)
    return frozenset(aliases)


def parse_licenses(text: str) -> tuple[Gres, ...]:
    """Licences are held as generic resources without a type. Repeats of one add up."""
    counts: dict[str, Amount] = {}
    for item in text.split(","):
        item = item.strip()
        if not item:
            continue
        match = re.fullmatch(r"([\w.+@-]+)(?:[:=](.+))?", item)
        if not match:
            raise ValueError(f"{item!r} is not NAME[:COUNT]")
        name, count = match.groups("1")
        counts[name] = counts.get(name, 0) + parse_amount(count)
    return tuple(Gres(name, count=count) for name, count in counts.items())


def format_licenses(items: Iterable[Gres], separator: str = ",") -> str:
    return separator.join(f"{item.name}:{format_amount(item.count)}" for item in items)
