"""The two layouts in which commands print rows of fields, and the formats that describe them.

ColumnLayout is that of squeue, sinfo and sprio, with their -o, -O and --sort.
ReportLayout is that of sacct, sstat, sshare and sacctmgr: ruled columns, or values between delimiters.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple

from msgspec import Struct

from batchyard.cli.common.command import Command
from batchyard.client.errors import Failure
from batchyard.client.options import Option, OptionValues
from batchyard.client.values import parse_list
from batchyard.client.views.field import Field, FieldTable, R, SortField

_DEFAULT_WIDTH = 20  # of a field that -O names without a colon
_ALIGNMENT_AND_WIDTH = r"(\.?)([0-9]{0,5})"  # a dot aligns right
_ESCAPED_PERCENT = "\0"  # stands for %% while a format is split at its other % signs; no argument can hold it


class Column(Struct, Generic[R], frozen=True):
    field: Field[R]
    align_right: bool = False
    width: int = 0  # longer text is cut; 0 takes whatever the text needs
    suffix: str = ""


class ColumnLayout(Generic[R]):
    def __init__(self, columns: Sequence[Column[R]], prefix: str = "") -> None:
        self.fields = [column.field for column in columns]
        template = _escape_braces(prefix)
        for column in columns:
            template += _placeholder(column) + _escape_braces(column.suffix)
        # Makes a line from one text for each field. One call of str.format is much faster than padding each cell.
        self.fill = template.format

    def heading(self) -> str:
        return self.fill(*[field.heading for field in self.fields])

    def cells(self, row: R) -> list[str]:
        return [field.text(row) for field in self.fields]

    def lines(self, rows: Iterable[R]) -> list[str]:
        return [self.fill(*self.cells(row)) for row in rows]


def _placeholder(column: Column[R]) -> str:
    """The replacement field of str.format that pads and cuts the column's text."""
    if not column.width:
        return "{}"
    alignment = ">" if column.align_right else "<"
    return f"{{:{alignment}{column.width}.{column.width}}}"


def _escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _invalid_format(word: str) -> Failure:
    return Failure(f"Invalid job format specification: {word}")


def _all_fields_layout(table: FieldTable[R]) -> ColumnLayout[R]:
    """Every field that has a letter, with bars between them. Lower-case letters come first."""
    *fields, last = [table.by_letter[letter] for letter in sorted(table.by_letter, key=str.swapcase)]
    return ColumnLayout([*(Column(field, suffix="|") for field in fields), Column(last)])


def parse_letter_format(text: str, table: FieldTable[R]) -> ColumnLayout[R]:
    """Reads the value of -o, such as `%.18i %9P|%j`."""
    if text == "%all":
        return _all_fields_layout(table)
    prefix, *items = text.replace("%%", _ESCAPED_PERCENT).split("%")
    columns = []
    for item in items:
        match = re.fullmatch(f"-?{_ALIGNMENT_AND_WIDTH}(.)(.*)", item, re.DOTALL)
        if not match:
            raise _invalid_format(f"%{item}")
        dot, width, letter, suffix = match.groups()
        if letter not in table.by_letter:
            raise _invalid_format(f"%{item}")
        suffix = suffix.replace(_ESCAPED_PERCENT, "%")
        columns.append(Column(table.by_letter[letter], bool(dot), int(width or 0), suffix))
    return ColumnLayout(columns, prefix.replace(_ESCAPED_PERCENT, "%"))


def parse_named_format(text: str, table: FieldTable[R]) -> ColumnLayout[R]:
    """Reads the value of -O, such as `JobID:.8,Name:|,State`."""
    if text.lower() == "all":
        return _all_fields_layout(table)
    columns = []
    for item in filter(None, text.split(",")):
        name, colon, rest = item.partition(":")
        field = table.find(name.strip())
        if not field:
            raise _invalid_format(name)
        _, dot, width, suffix = re.split(f"^(?:-(?=[0-9]))?{_ALIGNMENT_AND_WIDTH}", rest, maxsplit=1)
        columns.append(Column(field, bool(dot), int(width or 0) if colon else _DEFAULT_WIDTH, suffix))
    return ColumnLayout(columns)


def parse_sort_order(text: str, table: FieldTable[R]) -> list[SortField[R]]:
    """Reads the value of --sort, such as `P,t,-p`. Letters need no commas, and a field's whole name works too."""
    order = []
    for word in text.split(","):
        name = word.lstrip("+-")
        field = table.find(name) if len(name) > 1 else None
        if field and field.name.lower() == name.lower():
            order.append(SortField(field, descending=word.startswith("-")))
            continue
        for sign, letter in re.findall(r"([-+]?)%?(.)", word):
            if letter not in table.by_letter:
                raise Failure(f"Invalid sort specification: {word}")
            order.append(SortField(table.by_letter[letter], descending=sign == "-"))
    return order


REPORT_OPTIONS = (
    Option(
        "format",
        "o",
        "FIELDS",
        "the fields, each NAME or NAME%[-]WIDTH",
        parse_list,
        accumulates=True,
        aliases=("fields",),
    ),
    Option("helpformat", "e", help="list the fields"),
    Option("noconvert", help="leave sizes in the unit that they were recorded in"),
    Option("noheader", "n", help="print no heading"),
    Option("parsable", "p", help="end every value with '|'"),
    Option("parsable2", "P", help="put '|' between the values"),
)


class _ReportColumn(NamedTuple, Generic[R]):
    field: Field[R]
    width: int  # negative to align left; 0 takes whatever the text needs


class ReportLayout(Generic[R]):
    def __init__(self, names: Iterable[str], table: FieldTable[R], values: OptionValues) -> None:
        self._columns = [column for name in names for column in _parse_report_columns(name, table)]
        self._has_heading = not values.get("noheader")
        self._parsable = "parsable" in values or "parsable2" in values
        self._separator: str = values.get("delimiter", "|") if self._parsable else " "
        self._line_end = "" if "parsable2" in values else self._separator

    def lines(self, rows: Iterable[R]) -> Iterator[str]:
        if self._has_heading:
            yield self._line([field.heading for field, _ in self._columns])
            if not self._parsable:
                yield self._line(["-" * (abs(width) or len(field.heading)) for field, width in self._columns])
        for row in rows:
            yield self._line([field.text(row) for field, _ in self._columns], cut_mark="+")

    def _line(self, cells: list[str], cut_mark: str = "") -> str:
        if not self._parsable:
            cells = [_pad_or_cut(cell, width, cut_mark) for cell, (_, width) in zip(cells, self._columns, strict=True)]
        return self._separator.join(cells) + self._line_end


def _pad_or_cut(text: str, width: int, cut_mark: str) -> str:
    if width and len(text) > abs(width):
        return text[: abs(width) - len(cut_mark)] + cut_mark
    return text.rjust(width) if width > 0 else text.ljust(-width)


def _parse_report_columns(word: str, table: FieldTable[R]) -> list[_ReportColumn[R]]:
    """Reads one `NAME[%[-]WIDTH]` of --format. ALL stands for every field that Slurm has."""
    name, _, width = word.partition("%")
    if name.lower() == "all":
        fields = [field for field in table if not field.is_extension]
    else:
        found = table.find(name)
        fields = [found] if found else []
    if not fields or not re.fullmatch(r"(?:[-+]?[0-9]{1,5})?", width):
        raise Failure(f'Invalid field requested: "{word}"')
    return [_ReportColumn(field, int(width or field.width)) for field in fields]


def helpformat_lines(table: FieldTable[R]) -> list[str]:
    """The answer to --helpformat: the fields' names, four to a line."""
    names = [field.name.ljust(19) for field in table]
    return [" ".join(names[start : start + 4]) for start in range(0, len(names), 4)]


def report_help_lines(command: Command) -> Iterator[str]:
    """The answer to --help of sacct and sstat, which has a layout of its own in Slurm."""
    yield command.synopsis
    yield "  Valid <OPTION> values are:"
    for option in command.options:
        head = f"-{option.short}, --{option.name}:" if option.short else f"    --{option.name}:"
        reason = f"not supported: {option.refused}" if option.refused else f"no effect: {option.no_effect}"
        yield f"    {head:<22}{option.metavar:<11}{option.help or reason}"
    if command.epilogue:
        yield ""
        yield command.epilogue
