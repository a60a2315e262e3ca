"""The types of value that a key can take: how each is parsed, and how scontrol shows it."""

import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from math import inf
from typing import Any, NamedTuple

from batchyard.conf.files.problems import did_you_mean
from batchyard.conf.records import LOG_LEVELS
from batchyard.conf.values import hostlist, ranges, sizes, times
from batchyard.conf.values.integers import MAX_INTEGER, is_digits, parse_whole_number

NULL = "(null)"  # how scontrol shows a value that is not set
MAX_16 = 65533  # Slurm keeps the two highest values of each width for "unset" and "unlimited"
MAX_32 = 2**32 - 3
MAX_PORT = 65535
TRUE_WORDS = ("yes", "true", "up", "1")
FALSE_WORDS = ("no", "false", "down", "0")
DECIMAL_PATTERN = r"[0-9]{1,9}(\.[0-9]{0,9})?|\.[0-9]{1,9}"

_UNLIMITED_WORDS = ("infinite", "unlimited", "-1")
_INTEGER = re.compile(r"\+?(?:0x(?P<hex>[0-9a-f]{1,16})|(?P<decimal>[0-9]+))(?P<kilo>k?)", re.I | re.A)
_SIZE_WITH_UNIT = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([MGT])(?:I?B)?", re.I | re.A)


class ValueType(NamedTuple):
    parse: Callable[[str], Any]  # raises ValueError
    format: Callable[[Any], str] | None = None  # None shows the value as it was written
    # For a spelling that Slurm refuses and we take with a warning, this gives Slurm's. For any other it gives None.
    respell: Callable[[str], str | None] | None = None


# Parsers


def split_list(text: str) -> tuple[str, ...]:
    """The items of a comma-separated list, each once."""
    items = (item.strip() for item in text.split(","))
    return tuple(dict.fromkeys(item for item in items if item))


def without_plugin_prefix(name: str) -> str:
    """`cons_tres` for `select/cons_tres`."""
    _, _, bare_name = name.rpartition("/")
    return bare_name


def is_off(text: str) -> bool:
    """Whether a value says no, or names no plugin."""
    text = text.lower()
    return not text or text in FALSE_WORDS or without_plugin_prefix(text) == "none"


def parse_flags(text: str) -> tuple[str, ...]:
    """Slurm finds a flag anywhere in its list, so it also takes the slip `Key==flag`."""
    return split_list(text.lower().removeprefix("="))


def parse_integer(text: str, low: int = 0, high: int = MAX_32) -> int:
    """As in Slurm, it may be in hex, and a `k` multiplies it by 1024."""
    match = _INTEGER.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is not a whole number")
    value = int(match["hex"], 16) if match["hex"] else parse_whole_number(match["decimal"])
    if match["kilo"]:
        value *= 1024
    if not low <= value <= high:
        raise ValueError(f"{text} is not between {low} and {high}")
    return value


def parse_port_range(text: str) -> tuple[int, int]:
    first_text, dash, last_text = text.partition("-")
    first = parse_integer(first_text, high=MAX_PORT)
    last = parse_integer(last_text, first, MAX_PORT) if dash else first
    return first, last


def _parse_percent(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", text):
        raise ValueError(f"{text!r} is not a percentage")
    return float(text)


def _parse_gpu_fraction(text: str) -> Decimal:
    if not re.fullmatch(DECIMAL_PATTERN, text) or Decimal(text) > 1:
        raise ValueError(f"{text!r} is not a number from 0 to 1, such as 0.25")
    return Decimal(text)


def _parse_log_level(text: str) -> str:
    if is_digits(text):
        return LOG_LEVELS[min(parse_whole_number(text), len(LOG_LEVELS) - 1)]
    return str(choice(*LOG_LEVELS).parse(text))


def _parse_name(text: str) -> str:
    if not re.fullmatch(r"[^\s,/=\"\[\]]+", text) or not text.isprintable():
        raise ValueError(f"{text!r} cannot be a name")
    return text


def _parse_path(text: str) -> str:
    if not text:
        raise ValueError("the path is empty")
    return text


# Spellings that Slurm refuses


def respelling(**spellings: str) -> Callable[[str], str | None]:
    """Respell the listed values, with or without a plugin's prefix."""
    return lambda text: spellings.get(without_plugin_prefix(text.lower()))


def _respell_as_mebibytes(text: str) -> str | None:
    match = _SIZE_WITH_UNIT.fullmatch(text)
    if not match:
        return None
    amount, unit = match.groups()
    return str(int(float(amount) * sizes.parse_memory(f"1{unit}")))


def _respell_without_percent_sign(text: str) -> str | None:
    return text.removesuffix("%") if text.endswith("%") else None


# Types with parameters


def number(low: int = 0, high: int = MAX_32) -> ValueType:
    return ValueType(lambda text: parse_integer(text, low, high), str)


def number_or_max(low: int = 0, high: int = MAX_32, unit: str = "") -> ValueType:
    """A number for which UNLIMITED means the highest."""

    def parse(text: str) -> int:
        return high if text.lower() in _UNLIMITED_WORDS else parse_integer(text, low, high)

    return ValueType(parse, lambda value: f"{value}{unit}")


def number_or_unlimited(unit: str = "", unset: str = "UNLIMITED") -> ValueType:
    """A number, or None for UNLIMITED. Here and below, `unset` is how None is shown."""

    def parse(text: str) -> int | None:
        return None if text.lower() in (*_UNLIMITED_WORDS, unset.lower()) else parse_integer(text, high=2**32 - 1)

    return ValueType(parse, lambda value: unset if value is None else f"{value}{unit}")


def memory_limit(unset: str) -> ValueType:
    """MiB, or None for 0 and UNLIMITED."""

    def parse(text: str) -> int | None:
        if text.lower() in _UNLIMITED_WORDS:
            return None
        return parse_integer(text, high=MAX_INTEGER) or None

    return ValueType(parse, lambda value: unset if value is None else str(value), _respell_as_mebibytes)


def duration(unset: str) -> ValueType:
    """A time limit, or None for no limit."""
    return ValueType(
        lambda text: None if text.upper() == unset else times.parse_duration(text),
        lambda value: unset if value is None else times.format_duration(value),
    )


def timeout(unit: str = "") -> ValueType:
    """Seconds, or inf for INFINITE. In a record, None means that the key is not set."""

    def parse(text: str) -> float:
        seconds = SECONDS.parse(text)
        return inf if seconds is None else float(seconds)

    def format(seconds: float | None) -> str:
        if seconds is None:
            return NULL
        return "INFINITE" if seconds == inf else f"{seconds:.0f}{unit}"

    return ValueType(parse, format)


def boolean(yes: str, no: str) -> ValueType:
    """`yes` and `no` are how the two values are shown."""

    def parse(text: str) -> bool:
        if text.lower() not in TRUE_WORDS + FALSE_WORDS:
            raise ValueError(f"{text!r} is not yes or no")
        return text.lower() in TRUE_WORDS

    return ValueType(parse, lambda value: yes if value else no, respelling(on="yes", off="no", y="yes", n="no"))


def choice(*names: str, synonyms: Mapping[str, str] | None = None) -> ValueType:
    """One of the names, in any case. A plugin's prefix, such as `select/`, may be left out."""
    by_spelling = {spelling.lower(): name for name in names for spelling in (name, without_plugin_prefix(name))}
    by_spelling |= synonyms or {}

    def parse(text: str) -> str:
        if text.lower() not in by_spelling:
            advice = did_you_mean(text, names) or f"; write {', '.join(names)}"
            raise ValueError(f"{text!r} is not known{advice}")
        return by_spelling[text.lower()]

    return ValueType(parse, str)


def choice_list(*names: str) -> ValueType:
    """A list of the names, which is read into lower case and shown in capitals."""
    parse_item = choice(*names).parse
    return ValueType(
        lambda text: tuple(parse_item(item).lower() for item in split_list(text)),
        lambda items: ",".join(items).upper() or NULL,
    )


def id_list(high: int) -> ValueType:
    """`1-9,18`, as a tuple of numbers."""

    def parse(text: str) -> tuple[int, ...]:
        if not text:
            return ()
        ids = ranges.parse_ranges(text)
        if ranges.highest(ids) > high:
            raise ValueError(f"{ranges.highest(ids)} is above {high}")
        return tuple(ranges.members(ids))

    return ValueType(parse)


TEXT = ValueType(str)
NAME = ValueType(_parse_name)
PATH = ValueType(_parse_path)
LIST = ValueType(split_list)
FLAGS = ValueType(parse_flags)
HOSTS = ValueType(lambda text: tuple(hostlist.expand(text)))
NUMBER_OR_UNLIMITED = number_or_unlimited()
SECONDS = number_or_unlimited(" sec", "INFINITE")
MEBIBYTES = number(high=MAX_INTEGER)._replace(respell=_respell_as_mebibytes)
PERCENT = ValueType(_parse_percent, "{:.1f}%".format, _respell_without_percent_sign)
GPU_FRACTION = ValueType(_parse_gpu_fraction, lambda value: NULL if value is None else f"{value.normalize():f}")
LOG_LEVEL = ValueType(_parse_log_level, str)
YES_NO = boolean("yes", "no")
ONE_ZERO = boolean("1", "0")
