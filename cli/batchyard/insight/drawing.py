"""What the views that are drawn with rich share."""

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

UNKNOWN = "?"
_UNITS = (("d", 86400), ("h", 3600), ("m", 60))
_PLAIN = {"■": "#", "▪": "+", "·": ".", "…": "~"}


def _plainly(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return _PLAIN.get(error.object[error.start], "?"), error.start + 1


class Terminal(Console):
    """Standard output. Nothing is taken for markup, and what its encoding lacks is replaced."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            codecs.register_error("plainly", _plainly)
            sys.stdout.reconfigure(errors="plainly")
        super().__init__(markup=False, emoji=False, highlight=False)

    def show(self, *parts: RenderableType, width: int | None = None) -> None:
        """Without the blanks that fill out a table's lines."""
        with self.capture() as captured:
            self.print(*parts, width=width)
        print(re.sub(r"(?m)(?<! ) +$", "", captured.get()), end="", file=self.file, flush=True)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


@dataclass(slots=True)
class Bar:
    """As wide as its column. An unknown fraction leaves that blank."""

    fraction: float | None
    style: str = "green"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.fraction is not None:
            count = min(options.max_width, round(self.fraction * options.max_width))
            yield Text.assemble(("■" * count, self.style), ("·" * (options.max_width - count), "dim"))

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, options.max_width)


def words(header: str = "", most: int | None = None, ratio: int | None = None) -> Column:
    return Column(header, no_wrap=True, max_width=most, ratio=ratio)


def figures(header: str = "") -> Column:
    return Column(header, no_wrap=True, justify="right")


def bars(width: int) -> Column:
    return Column(width=max(3, width), no_wrap=True)


def grid(*columns: Column, gap: int = 1) -> Table:
    """Columns with a ratio share what width the others leave."""
    expand = any(column.ratio for column in columns)
    return Table(*columns, box=None, pad_edge=False, padding=(0, gap, 0, 0), header_style="bold", expand=expand)


def text(value: str, style: str = "") -> Text:
    return Text(printable(value), style, no_wrap=True, overflow="ellipsis")


def spaced(parts: Iterable[Text], gap: int = 2) -> Text:
    return text(" " * gap).join(parts)


def percent(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.0%}"


def brief(seconds: float) -> str:
    """A duration in its largest unit: `45s`, `12m`, `3.5h`."""
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= size), ("s", 1))
    count = max(0, seconds) / size
    return f"{count:.1f}{unit}" if size > 60 and count < 10 else f"{int(count)}{unit}"


def plural(count: float, noun: str) -> str:
    return f"{amount(count)} {noun}{'s' * (count != 1)}"


def amount(count: float) -> str:
    return f"{count:,.2f}".rstrip("0").rstrip(".")
