"""A field reads one value from a record. The value sorts, and its text fills any layout."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from msgspec import Struct

from batchyard.cli.console import printable
from batchyard.conf.values.times import format_elapsed, format_time

R = TypeVar("R")
NULL = "(null)"
_TEXT = (str, bytes)
_UNSET = (None, "", b"")


def plain_text(value: object) -> str:
    return printable(value) if isinstance(value, _TEXT) else str(value)


class Field(Struct, Generic[R], frozen=True):
    name: str
    heading: str  # empty if only `scontrol show` prints the field
    get: Callable[[R], Any]
    letter: str = ""  # in a -o format
    unset: str = NULL  # the text of None or of an empty string
    show: Callable[[Any], str] = plain_text
    order: Callable[[R], Any] | None = None  # sorts in place of the value
    width: int = 0  # in a report; negative to align left
    aliases: tuple[str, ...] = ()
    no_effect: bool = False  # it has no meaning here, and is always unset
    ours: bool = False  # Slurm lacks it, so it matches only when spelt in full

    def value(self, row: R) -> Any:
        value = self.get(row)
        return None if value in _UNSET else value

    def text(self, row: R) -> str:
        value = self.get(row)
        return self.unset if value in _UNSET else self.show(value)

    def sort_key(self, row: R) -> tuple[bool, Any]:
        """What is unset, such as no time limit or no start time, sorts last."""
        value = (self.order or self.value)(row)
        return value is None, value


def unset_field(name: str, heading: str, unset: str = NULL, letter: str = "", width: int = 0) -> Field[Any]:
    return Field(name, heading, lambda _: None, letter, unset, width=width, no_effect=True)


def time_field(name: str, heading: str, get: Callable[[R], float], letter: str = "", unset: str = "N/A") -> Field[R]:
    return Field(name, heading, lambda row: get(row) or None, letter, unset, format_time)


def duration_field(
    name: str, heading: str, get: Callable[[R], float | None], letter: str = "", unset: str = "UNLIMITED"
) -> Field[R]:
    return Field(name, heading, get, letter, unset, format_elapsed)


class FieldTable(Generic[R]):
    def __init__(self, *fields: Field[R]) -> None:
        self._by_name = {name.lower(): field for field in fields for name in (field.name, *field.aliases)}
        self._fields = fields
        self.by_letter = {field.letter: field for field in fields if field.letter}

    def __getitem__(self, name: str) -> Field[R]:
        return self._by_name[name.lower()]

    def __iter__(self) -> Iterator[Field[R]]:
        """The fields that a format can name."""
        return (field for field in self._fields if field.heading)

    def find(self, word: str) -> Field[R] | None:
        """By its name in any case, or else the first by alphabet that starts so."""
        word, fields = word.lower(), self._by_name.items()
        names = (n for n, field in fields if field.heading and (n == word if field.ours else n.startswith(word)))
        return self._by_name.get(min(names, default="")) if word else None


Order = list[tuple[Field[R], bool]]  # each field, and whether it descends


def sort_rows(rows: Iterable[R], order: Order[R]) -> list[R]:
    result = list(rows)
    for field, descending in reversed(order):
        result.sort(key=field.sort_key, reverse=descending)
    return result
