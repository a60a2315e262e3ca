"""Bars, tables and short numbers for `top`, `usage` and `wait`, drawn with rich."""

import codecs
import io
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Column, Table
from rich.text import Text

from batchyard.client.views.escaping import printable

UNKNOWN = "?"  # shown for what was not measured
_ASCII_STAND_INS = {"■": "#", "▪": "+", "·": ".", "…": "~"}


def _replace_with_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return _ASCII_STAND_INS.get(error.object[error.start], "?"), error.start + 1


class Terminal(Console):
    """Standard output. Nothing is taken for markup, and what its encoding lacks is replaced."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            codecs.register_error("ascii_stand_ins", _replace_with_ascii)
            sys.stdout.reconfigure(errors="ascii_stand_ins")
        super().__init__(markup=False, emoji=False, highlight=False)

    def show(self, *parts: RenderableType, width: int | None = None) -> None:
        """Prints without the blanks that fill out a table's lines."""
        with self.capture() as captured:
            self.print(*parts, width=width)
        print(re.sub(r"(?m)(?<! ) +$", "", captured.get()), end="", file=self.file, flush=True)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


@dataclass(slots=True)
class Bar:
    """A bar as wide as its column. An unknown fraction leaves the column blank."""

    fraction: float | None
    style: str = "green"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.fraction is not None:
            filled = min(options.max_width, round(self.fraction * options.max_width))
            yield Text.assemble(("■" * filled, self.style), ("·" * (options.max_width - filled), "dim"))

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, options.max_width)


def text_column(header: str = "", max_width: int | None = None, ratio: int | None = None) -> Column:
    return Column(header, no_wrap=True, max_width=max_width, ratio=ratio)


def number_column(header: str = "") -> Column:
    return Column(header, no_wrap=True, justify="right")


def bar_column(width: int) -> Column:
    return Column(width=max(3, width), no_wrap=True)


def borderless_table(*columns: Column, gap: int = 1) -> Table:
    """Columns with a ratio share what width the others leave."""
    expand = any(column.ratio for column in columns)
    return Table(*columns, box=None, pad_edge=False, padding=(0, gap, 0, 0), header_style="bold", expand=expand)


def safe_text(value: str, style: str = "") -> Text:
    """One line, which may hold users' text. It is cut if it is too long."""
    return Text(printable(value), style, no_wrap=True, overflow="ellipsis")


def join_texts(parts: Iterable[Text], gap: int = 2) -> Text:
    return safe_text(" " * gap).join(parts)


def format_percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.0%}"


def format_short_duration(seconds: float) -> str:
    """A duration in its largest unit: `45s`, `12m`, `3.5h`, `12d`."""
    for unit, unit_seconds in (("d", 86400), ("h", 3600)):
        if seconds >= unit_seconds:
            count = seconds / unit_seconds
            return f"{count:.1f}{unit}" if count < 10 else f"{int(count)}{unit}"
    if seconds >= 60:
        return f"{int(seconds / 60)}m"
    return f"{int(max(0, seconds))}s"


def format_count(count: float) -> str:
    """With commas, and with up to two decimals for parts of GPUs."""
    return f"{count:,.2f}".rstrip("0").rstrip(".")


def count_with_noun(count: float, noun: str) -> str:
    ending = "" if count == 1 else "s"
    return f"{format_count(count)} {noun}{ending}"
