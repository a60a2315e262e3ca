"""The layouts of squeue and sinfo: -o, -O and --sort."""

import re
from collections.abc import Iterable, Sequence
from typing import Generic

from msgspec import Struct

from batchyard.client.errors import Failure
from batchyard.client.views.field import Field, FieldTable, Order, R

_DEFAULT_WIDTH = 20
_WIDTH = r"(\.?)([0-9]{0,5})"


class Column(Struct, Generic[R], frozen=True):
    field: Field[R]
    right: bool = False
    width: int = 0  # 0 takes what the text needs; any other also cuts it
    suffix: str = ""


class ColumnLayout(Generic[R]):
    def __init__(self, columns: Sequence[Column[R]], prefix: str = "") -> None:
        self.columns, self.prefix = columns, prefix
        self.fields = [column.field for column in columns]
        self.fill = (_literal(prefix) + "".join(_slot(column) + _literal(column.suffix) for column in columns)).format

    def heading(self) -> str:
        return self.fill(*[field.heading for field in self.fields])

    def cells(self, row: R) -> list[str]:
        return [field.text(row) for field in self.fields]

    def lines(self, rows: Iterable[R]) -> list[str]:
        return [self.fill(*self.cells(row)) for row in rows]


def _slot(column: Column[R]) -> str:
    return f"{{:{'>' if column.right else '<'}{column.width}.{column.width}}}" if column.width else "{}"


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _invalid(word: str) -> Failure:
    return Failure(f"Invalid job format specification: {word}")


def _every_letter(table: FieldTable[R]) -> ColumnLayout[R]:
    letters = sorted(table.by_letter, key=str.swapcase)
    return ColumnLayout([Column(table.by_letter[letter], suffix="|" * (letter != letters[-1])) for letter in letters])


def parse_letter_format(text: str, table: FieldTable[R]) -> ColumnLayout[R]:
    """Reads a format such as `%.18i %9P|%j`."""
    if text == "%all":
        return _every_letter(table)
    prefix, *items = re.split(r"%(?!%)", text.replace("%%", "\0"))
    columns = []
    for item in items:
        match = re.fullmatch(f"-?{_WIDTH}(.)(.*)", item, re.DOTALL)
        if not match or match[3] not in table.by_letter:
            raise _invalid(f"%{item}")
        right, width, letter, suffix = match.groups()
        columns.append(Column(table.by_letter[letter], bool(right), int(width or 0), suffix.replace("\0", "%")))
    return ColumnLayout(columns, prefix.replace("\0", "%"))


def parse_named_format(text: str, table: FieldTable[R]) -> ColumnLayout[R]:
    """Reads a format such as `JobID:.8,Name:|,State`."""
    if text.lower() == "all":
        return _every_letter(table)
    columns = []
    for item in filter(None, text.split(",")):
        name, colon, rest = item.partition(":")
        if not (field := table.find(name.strip())):
            raise _invalid(name)
        _, right, width, suffix = re.split(f"^{_WIDTH}", rest, maxsplit=1)
        columns.append(Column(field, bool(right), int(width or 0) if colon else _DEFAULT_WIDTH, suffix))
    return ColumnLayout(columns)


def parse_sort_order(text: str, table: FieldTable[R]) -> Order[R]:
    """Reads `P,t,-p`. A field may also be given by its whole name, and letters need no commas."""
    order: Order[R] = []
    for word in text.split(","):
        name = word.lstrip("+-")
        if len(name) > 1 and (field := table.find(name)) and field.name.lower() == name.lower():
            order.append((field, word.startswith("-")))
            continue
        for sign, letter in re.findall(r"([-+]?)%?(.)", word):
            if letter not in table.by_letter:
                raise Failure(f"Invalid sort specification: {word}")
            order.append((table.by_letter[letter], sign == "-"))
    return order
