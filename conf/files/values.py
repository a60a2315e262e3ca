"""The kinds of value that a key can take: how each is read, and how scontrol shows it."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from batchyard.conf.files.problems import did_you_mean
from batchyard.conf.values import hostlist, ranges, sizes, times
from batchyard.conf.values.integers import MAX_INTEGER, is_digits, parse_whole_number

NULL = "(null)"
MAX_16 = 65533  # Slurm keeps the two highest values of each width for "unset" and "unlimited"
MAX_32 = 2**32 - 3

_UNLIMITED = ("infinite", "unlimited", "-1")
_NUMBER = re.compile(r"\+?(?:0x([0-9a-f]{1,16})|([0-9]+))(k?)", re.I | re.A)
_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([MGT])(?:I?B)?", re.I | re.A)
_TRUTH = dict.fromkeys(("yes", "true", "up", "1"), True) | dict.fromkeys(("no", "false", "down", "0"), False)
_LEVELS = ("quiet", "fatal", "error", "info", "verbose", "debug", "debug2", "debug3", "debug4", "debug5")


class Kind(NamedTuple):
    parse: Callable[[str], Any]  # raises ValueError
    show: Callable[[Any], str] | None = None  # None: as it was written
    mend: Callable[[str], str | None] | None = None  # Slurm's spelling of a value that it refuses and we take


def split(text: str) -> tuple[str, ...]:
    """The items of a comma-separated list, each once."""
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def is_off(text: str) -> bool:
    """Whether a value says no, or names no plugin."""
    word = text.lower().rpartition("/")[2]
    return not text or word == "none" or _TRUTH.get(text.lower()) is False


def flags(text: str) -> tuple[str, ...]:
    """Slurm finds a flag anywhere in its list, so it also takes the slip `Key==flag`."""
    return split(text.lower().removeprefix("="))


def integer(text: str, low: int = 0, high: int = MAX_32) -> int:
    match = _NUMBER.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a whole number")
    value = (int(match[1], 16) if match[1] else parse_whole_number(match[2])) * (1024 if match[3] else 1)
    if not low <= value <= high:
        raise ValueError(f"{text} is not between {low} and {high}")
    return value


def number(low: int = 0, high: int = MAX_32) -> Kind:
    return Kind(lambda text: integer(text, low, high), str)


def ceiling(low: int = 0, high: int = MAX_32, unit: str = "") -> Kind:
    """A number for which UNLIMITED means the highest."""
    return Kind(lambda text: high if text.lower() in _UNLIMITED else integer(text, low, high), lambda n: f"{n}{unit}")


def limit(unit: str = "", unset: str = "UNLIMITED") -> Kind:
    """A number, or None for UNLIMITED."""
    return Kind(
        lambda text: None if text.lower() in (*_UNLIMITED, unset.lower()) else integer(text, high=2**32 - 1),
        lambda value: unset if value is None else f"{value}{unit}",
    )


def allowance(unset: str) -> Kind:
    """MiB, or None for 0 and UNLIMITED."""
    return Kind(
        lambda text: None if text.lower() in _UNLIMITED else integer(text, high=MAX_INTEGER) or None,
        lambda value: unset if value is None else str(value),
        _mebibytes,
    )


def duration(unset: str) -> Kind:
    return Kind(
        lambda text: None if text.upper() == unset else times.parse_duration(text),
        lambda value: unset if value is None else times.format_duration(value),
    )


def boolean(yes: str, no: str) -> Kind:
    def parse(text: str) -> bool:
        if text.lower() not in _TRUTH:
            raise ValueError(f"{text!r} is not yes or no")
        return _TRUTH[text.lower()]

    return Kind(parse, lambda value: yes if value else no, respelling(on="yes", off="no", y="yes", n="no"))


def respelling(**spellings: str) -> Callable[[str], str | None]:
    """Mends the listed values, with or without a plugin's prefix."""
    return lambda text: spellings.get(text.lower().rpartition("/")[2])


def choice(*names: str, synonyms: Mapping[str, str] | None = None) -> Kind:
    """One of the names, in any case. A plugin's prefix, such as `select/`, may be left out."""
    known = {spelling.lower(): name for name in names for spelling in (name, name.rpartition("/")[2])}
    known |= synonyms or {}

    def parse(text: str) -> str:
        if text.lower() not in known:
            raise ValueError(f"{text!r} is not known{did_you_mean(text, names) or '; write ' + ', '.join(names)}")
        return known[text.lower()]

    return Kind(parse, str)


def choices(*names: str) -> Kind:
    """A list of the names, read into lower case and shown in capitals."""
    one = choice(*names).parse
    return Kind(
        lambda text: tuple(one(item).lower() for item in split(text)), lambda items: ",".join(items).upper() or NULL
    )


def ids(high: int) -> Kind:
    """`1-9,18`, as a tuple."""

    def parse(text: str) -> tuple[int, ...]:
        runs = ranges.parse_ranges(text) if text else ()
        if runs and runs[-1][1] > high:
            raise ValueError(f"{runs[-1][1]} is above {high}")
        return tuple(ranges.members(runs))

    return Kind(parse)


def port_range(text: str) -> tuple[int, int]:
    low, dash, high = text.partition("-")
    first = integer(low, high=65535)
    return first, integer(high, first, 65535) if dash else first


def _mebibytes(text: str) -> str | None:
    match = _SIZE.fullmatch(text)
    return str(int(float(match[1]) * sizes.parse_memory("1" + match[2]))) if match else None


def _percent(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", text):
        raise ValueError(f"{text!r} is not a percentage")
    return float(text)


def _gpu_share(text: str) -> Decimal:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}", text) or Decimal(text) > 1:
        raise ValueError(f"{text!r} is not a number from 0 to 1, such as 0.25")
    return Decimal(text)


def _level(text: str) -> str:
    return (
        _LEVELS[min(parse_whole_number(text), len(_LEVELS) - 1)]
        if is_digits(text)
        else str(choice(*_LEVELS).parse(text))
    )


def _name(text: str) -> str:
    if not re.fullmatch(r"[^\s,/=\"\[\]]+", text) or not text.isprintable():
        raise ValueError(f"{text!r} cannot be a name")
    return text


def _path(text: str) -> str:
    if not text:
        raise ValueError("the path is empty")
    return text


TEXT = Kind(str)
NAME = Kind(_name)
PATH = Kind(_path)
LIST = Kind(split)
FLAGS = Kind(flags)
HOSTS = Kind(lambda text: tuple(hostlist.expand(text)))
NUMBER = limit()
SECONDS = limit(" sec", "INFINITE")
MEBIBYTES = number(high=MAX_INTEGER)._replace(mend=_mebibytes)
PERCENT = Kind(_percent, "{:.1f}%".format, lambda text: text[:-1] if text.endswith("%") else None)
GPU_SHARE = Kind(_gpu_share, lambda share: NULL if share is None else f"{share.normalize():f}")
LEVEL = Kind(_level, str)
YES_NO = boolean("Yes", "No")
ONE_ZERO = boolean("1", "0")
