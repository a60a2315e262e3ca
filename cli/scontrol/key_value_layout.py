"""The layout of `scontrol show`: lines of Key=value."""

from collections.abc import Iterable
from typing import Generic

from msgspec.structs import replace

from batchyard.client.views.field import Field, FieldTable, R
from batchyard.conf.values.times import format_duration, format_elapsed


class KeyValueLayout(Generic[R]):
    """Each word of a line is `[?]Key[=Field][|unset]`; with `?`, the key is left out while its field is unset."""

    def __init__(self, table: FieldTable[R], *lines: str) -> None:
        self._lines = [[_entry(word, table) for word in line.split()] for line in lines]

    def lines(self, row: R) -> list[str]:
        lines = (
            " ".join(
                f"{key}={field.text(row)}" for key, field, always in line if always or field.value(row) is not None
            )
            for line in self._lines
        )
        return list(filter(None, lines))


def _entry(word: str, table: FieldTable[R]) -> tuple[str, Field[R], bool]:
    names, bar, unset = word.removeprefix("?").partition("|")
    key, _, name = names.partition("=")
    field = table[name or key]
    show = format_duration if field.show is format_elapsed else field.show
    return key, replace(field, unset=unset if bar else field.unset, show=show), not word.startswith("?")


def paragraphs(records: Iterable[list[str]], one_line: bool) -> list[str]:
    return [" ".join(map(str.lstrip, lines)) if one_line else "\n   ".join(lines) + "\n" for lines in records]
