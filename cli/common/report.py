"""The layout of sacct and sstat: ruled columns, or values with a delimiter."""

import re
from collections.abc import Iterable, Iterator
from typing import Generic

from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues
from batchyard.client.values import words
from batchyard.client.views.field import Field, FieldTable, R

REPORT_OPTIONS = (
    Option(
        "format", "o", "FIELDS", "the fields, each NAME or NAME%[-]WIDTH", words, accumulates=True, aliases=("fields",)
    ),
    Option("helpformat", "e", help="list the fields"),
    Option("noconvert", help="leave sizes in the unit that they were recorded in"),
    Option("noheader", "n", help="print no heading"),
    Option("parsable", "p", help="end every value with '|'"),
    Option("parsable2", "P", help="put '|' between the values"),
)


class ReportLayout(Generic[R]):
    def __init__(self, names: Iterable[str], table: FieldTable[R], values: OptionValues) -> None:
        self._columns = [column for name in names for column in _columns(name, table)]
        self._headed = not values.get("noheader")
        self._parsable = "parsable" in values or "parsable2" in values
        self._between: str = values.get("delimiter", "|") if self._parsable else " "
        self._end = "" if "parsable2" in values else self._between

    def lines(self, rows: Iterable[R]) -> Iterator[str]:
        if self._headed:
            yield self._line([field.heading for field, _ in self._columns], "")
            if not self._parsable:
                yield self._line(["-" * (abs(width) or len(field.heading)) for field, width in self._columns], "")
        for row in rows:
            yield self._line([field.text(row) for field, _ in self._columns], "+")

    def _line(self, cells: list[str], cut_mark: str) -> str:
        if not self._parsable:
            cells = [_fit(cell, width, cut_mark) for cell, (_, width) in zip(cells, self._columns, strict=True)]
        return self._between.join(cells) + self._end


def _fit(text: str, width: int, cut_mark: str) -> str:
    if len(text) > abs(width) > 0:
        return text[: abs(width) - len(cut_mark)] + cut_mark
    return text.rjust(width) if width > 0 else text.ljust(-width)


def _columns(word: str, table: FieldTable[R]) -> list[tuple[Field[R], int]]:
    name, _, width = word.partition("%")
    fields = (
        [each for each in table if not each.ours] if name.lower() == "all" else list(filter(None, [table.find(name)]))
    )
    if not fields or not re.fullmatch(r"(?:[-+]?[0-9]{1,5})?", width):
        raise Failure(f'Invalid field requested: "{word}"')
    return [(field, int(width or field.width)) for field in fields]


def field_list(table: FieldTable[R]) -> list[str]:
    """The answer to --helpformat."""
    names = [field.name.ljust(19) for field in table]
    return [" ".join(names[start : start + 4]) for start in range(0, len(names), 4)]
