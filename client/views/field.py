"""Fields: the named values that a format such as `squeue -o` or `sacct --format` can ask for.

A field reads one value from a row, which is a record or a view of one. The value is what sorts and what goes into JSON.
Its text is what fills a column, in whichever layout.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from batchyard.client.views.context import ViewContext
from batchyard.client.views.escaping import printable
from batchyard.conf.values.times import format_elapsed

R = TypeVar("R")  # the type of a row

NULL = "(null)"  # what Slurm prints for most values that are not set
_TEXT_TYPES = (str, bytes)
_UNSET_VALUES = (None, "", b"")


def plain_text(value: object) -> str:
    return printable(value) if isinstance(value, _TEXT_TYPES) else str(value)


class Field(Struct, Generic[R], frozen=True):
    name: str
    heading: str  # empty if no format can name the field, and only `scontrol show` prints it
    get: Callable[[R], Any]  # None and the empty string mean that the value is not set
    letter: str = ""  # its letter in a -o format
    unset: str = NULL  # the text of a value that is not set
    show: Callable[[Any], str] = plain_text  # makes the text of any other value
    order: Callable[[R], Any] | None = None  # gives what to sort by, if that is not the value
    width: int = 0  # the default width in sacct's layout; negative to align left
    aliases: tuple[str, ...] = ()
    no_effect: bool = False  # the field has no meaning in batchyard, and is never set
    is_extension: bool = False  # Slurm lacks the field, so it matches only when spelt in full

    def value(self, row: R) -> Any:
        """The value, or None if it is not set."""
        value = self.get(row)
        return None if value in _UNSET_VALUES else value

    def text(self, row: R) -> str:
        value = self.get(row)
        return self.unset if value in _UNSET_VALUES else self.show(value)

    def sort_key(self, row: R) -> tuple[bool, Any]:
        """A value that is not set, such as no time limit or no start time, sorts last."""
        value = self.order(row) if self.order else self.value(row)
        return value is None, value


class RowWithContext(Protocol):
    @property
    def context(self) -> ViewContext: ...


V = TypeVar("V", bound=RowWithContext)


class TimeField(Field[V], frozen=True):
    """A point in time. Its text is in the time format of the row's context."""

    def text(self, row: V) -> str:
        stamp = self.get(row)
        return self.unset if stamp is None else row.context.format_time(stamp)


def time_field(
    name: str, heading: str, get: Callable[[V], float], letter: str = "", unset: str = "N/A", width: int = 0
) -> Field[V]:
    """Records hold 0 for a time that is not set."""
    return TimeField(name, heading, lambda row: get(row) or None, letter, unset, width=width)


def duration_field(
    name: str, heading: str, get: Callable[[R], float | None], letter: str = "", unset: str = "UNLIMITED"
) -> Field[R]:
    return Field(name, heading, get, letter, unset, format_elapsed)


def unset_field(name: str, heading: str, unset: str = NULL, letter: str = "", width: int = 0) -> Field[Any]:
    """A field of Slurm's that has no meaning in batchyard. Formats may still name it."""
    return Field(name, heading, lambda _: None, letter, unset, width=width, no_effect=True)


class FieldTable(Generic[R]):
    """All the fields of one type of row, by name and by letter."""

    def __init__(self, *fields: Field[R]) -> None:
        self._fields = fields
        self._by_name = {name.lower(): field for field in fields for name in (field.name, *field.aliases)}
        self.by_letter = {field.letter: field for field in fields if field.letter}

    def __getitem__(self, name: str) -> Field[R]:
        return self._by_name[name.lower()]

    def __iter__(self) -> Iterator[Field[R]]:
        """The fields that a format can name."""
        return (field for field in self._fields if field.heading)

    def find(self, word: str) -> Field[R] | None:
        """The field that a word of a format names, in any case. Of those that it abbreviates, the first by alphabet."""
        word = word.lower()
        matches = [
            name
            for name, field in self._by_name.items()
            if field.heading and (name == word or (name.startswith(word) and not field.is_extension))
        ]
        if not word or not matches:
            return None
        return self._by_name[min(matches)]


class SortField(NamedTuple, Generic[R]):
    field: Field[R]
    descending: bool


def sort_rows(rows: Iterable[R], order: list[SortField[R]]) -> list[R]:
    """Sorts by the first field, then by the second, and so on. Rows that tie keep their order."""
    result = list(rows)
    for field, descending in reversed(order):
        result.sort(key=field.sort_key, reverse=descending)
    return result
