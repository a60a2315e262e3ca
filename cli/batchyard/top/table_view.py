"""One of the tables as a widget that scrolls, with a selected row.

Textual's DataTable keeps a copy of every cell, which a queue of 100,000 jobs that changes every second cannot afford.
This widget draws only the rows that are on the screen.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from batchyard.cli.batchyard.insight.drawing import join_texts, safe_text
from batchyard.cli.batchyard.top.tables import TABLE_TITLES, TopTable

_HEADER_LINES = 1


class TableView(ScrollView, can_focus=True):
    """The selection stays at the top until the user moves it. From then on it follows its row through every change."""

    COMPONENT_CLASSES = {"table-view--selected"}
    BINDINGS = [
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
        Binding("pageup", "move_pages(-1)", show=False),
        Binding("pagedown,space", "move_pages(1)", show=False),
        Binding("home", "first", show=False),
        Binding("end", "last", show=False),
        Binding("enter", "open", show=False),
    ]

    class SelectionChanged(Message):
        pass

    class Opened(Message):
        """The user has pressed Enter on the selected row, or has clicked it twice."""

    def __init__(self, name: str) -> None:
        super().__init__(id=name)
        self.table: TopTable | None = None
        self._selected = 0  # an index of the table's rows
        self._followed_key: object = None  # of the selected row, once the user has chosen it
        self._page: list[Strip] = []  # the header and the rows that were last drawn
        self._page_place: tuple[int, Size] | None = None  # their first row's index, and the widget's size then

    @property
    def selected_row(self) -> Any:
        """None if the table is empty."""
        return self._rows[self._selected] if self._rows else None

    @property
    def shown_rows(self) -> Sequence[Any]:
        return self._rows[self._first_shown : self._first_shown + self._page_size]

    def show(self, table: TopTable, row_lines: int) -> None:
        was_in_sight = 0 <= self._selected - self._first_shown < self._page_size
        self.table = table
        self._selected = self._find_followed_row(table)
        self.virtual_size = Size(0, _HEADER_LINES + len(table.rows))
        self.styles.height = table.extra_lines + row_lines
        self.border_title = join_texts(_title_texts(table, row_lines), gap=3)
        self._page_place = None
        self.refresh()
        if was_in_sight:
            self.call_after_refresh(self._scroll_to_selection)  # by then the widget has its new height

    def action_move(self, rows: int) -> None:
        """Past its first or last row, the selection goes on into the table above or below."""
        index = self._selected + rows
        if 0 <= index < len(self._rows):
            self._select(index)
            return
        tables = [each for each in self.screen.query(TableView) if each.display]
        neighbour = tables.index(self) + rows
        if 0 <= neighbour < len(tables):
            tables[neighbour].focus()

    def action_move_pages(self, pages: int) -> None:
        self._select(self._selected + pages * self._page_size)

    def action_first(self) -> None:
        self._select(0)
        self._followed_key = None

    def action_last(self) -> None:
        self._select(len(self._rows) - 1)

    def action_open(self) -> None:
        self.follow_selection()
        self.post_message(self.Opened())

    def follow_selection(self) -> None:
        if self.table and self._rows:
            self._followed_key = self.table.key_of(self.selected_row)

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is not None and 0 <= offset.y - _HEADER_LINES < len(self.shown_rows):
            self._select(self._first_shown + offset.y - _HEADER_LINES)
            if event.chain > 1:
                self.action_open()

    def on_focus(self) -> None:
        self.post_message(self.SelectionChanged())

    def render_line(self, y: int) -> Strip:
        size = self.scrollable_content_region.size
        if self._page_place != (self._first_shown, size):
            self._page_place = (self._first_shown, size)
            self._page = self._draw_page(size.width)
        line = self._page[y] if y < len(self._page) else Strip.blank(size.width)
        is_selected = y >= _HEADER_LINES and self._first_shown + y - _HEADER_LINES == self._selected
        style: Style = self.rich_style
        if is_selected and self.has_focus and self._rows:
            style = self.get_component_rich_style("table-view--selected")
        return line.adjust_cell_length(size.width).apply_style(style)

    @property
    def _rows(self) -> Sequence[Any]:
        return self.table.rows if self.table else ()

    @property
    def _page_size(self) -> int:
        return max(1, self.size.height - _HEADER_LINES)

    @property
    def _first_shown(self) -> int:
        return max(0, min(self.scroll_offset.y, len(self._rows) - self._page_size))

    def _draw_page(self, width: int) -> list[Strip]:
        if not self.table:
            return []
        console = self.app.console
        page = self.table.draw(self._first_shown, self._page_size, width)
        return [Strip(line) for line in console.render_lines(page, console.options.update(width=width, height=None))]

    def _find_followed_row(self, table: TopTable) -> int:
        """If that row has gone, the selection keeps its place."""
        place = max(0, min(self._selected, len(table.rows) - 1))
        if self._followed_key is None or not table.rows or table.key_of(table.rows[place]) == self._followed_key:
            return place
        return next((index for index, row in enumerate(table.rows) if table.key_of(row) == self._followed_key), place)

    def _select(self, index: int) -> None:
        self._selected = max(0, min(index, len(self._rows) - 1))
        self.follow_selection()
        self._scroll_to_selection()
        self.refresh()
        self.post_message(self.SelectionChanged())

    def _scroll_to_selection(self) -> None:
        first = min(self._selected, max(self._first_shown, self._selected - self._page_size + 1))
        self.scroll_to(y=first, animate=False)


def _title_texts(table: TopTable, row_lines: int) -> Iterator[Text]:
    yield safe_text(TABLE_TITLES[table.name], "bold")
    if not table.rows:
        yield safe_text("nothing to show")
    elif len(table.rows) > row_lines:
        yield safe_text(f"{len(table.rows):,} rows")
    if table.legend:
        yield table.legend
