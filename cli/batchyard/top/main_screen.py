"""The screen that `top` opens with: the views' tabs, the heading, and the tables of one view."""

import time

from rich.console import Group
from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Footer, Static, Tab, Tabs

from batchyard.cli.batchyard.insight.drawing import safe_text
from batchyard.cli.batchyard.top import views
from batchyard.cli.batchyard.top.dialogs import UserChoice, UserPicker
from batchyard.cli.batchyard.top.snapshot import ClusterSnapshot, UserSnapshot
from batchyard.cli.batchyard.top.table_view import TableView
from batchyard.cli.batchyard.top.tables import TABLE_TITLES
from batchyard.client.views.job_view import JobView
from batchyard.sched.model.job import JobState

_BAR_LINES = 2  # the tabs and the footer
_SIDE_COLUMNS = 2  # a table's padding and its scroll bar


class MainScreen(Screen[None]):
    AUTO_FOCUS = ""
    BINDINGS = [
        *(Binding(view[0], f"show_view('{view}')", show=False) for view in views.VIEWS),
        Binding("slash", "pick_user", "user", key_display="/"),
        Binding("escape", "show_all_users", "all users"),
    ]

    class JobOpened(Message):
        pass

    def __init__(self, snapshot: ClusterSnapshot, view: str, user: str | None) -> None:
        super().__init__()
        self._snapshot = snapshot  # of all users
        self._warning = ""
        self._view = view
        self._user = user
        self._footer_state: object = None  # all that decides which keys apply
        self._table_views = {name: TableView(name) for name in TABLE_TITLES}

    def compose(self) -> ComposeResult:
        with Horizontal(id="bar"):
            tabs = (Tab(Text.assemble((view[0], "bold underline"), view[1:]), id=f"to-{view}") for view in views.VIEWS)
            bar = Tabs(*tabs, active=f"to-{self._view}")
            bar.can_focus = False
            yield bar
            yield Static(id="user")
            yield Static(id="clock")
        yield Static(id="heading")
        yield from self._table_views.values()
        yield Footer()

    def show(self, snapshot: ClusterSnapshot, warning: str) -> None:
        self._snapshot = snapshot
        self._warning = warning
        if self.is_current and self.is_mounted:
            self._draw()

    def take_selected_job(self) -> JobView | None:
        """The selection follows that job from now on."""
        if isinstance(self.focused, TableView):
            self.focused.follow_selection()
        return self.selected_job

    @property
    def selected_job(self) -> JobView | None:
        view = self.focused
        if isinstance(view, TableView) and view.table and view.selected_row is not None:
            return view.table.job_of(view.selected_row)
        return None

    @property
    def shown_waiting_job_ids(self) -> list[int]:
        jobs: list[JobView] = list(self._table_views["jobs"].shown_rows)
        return [view.job.id for view in jobs if view.job.state is JobState.PENDING]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "show_all_users" or self._user is not None

    def action_show_view(self, view: str) -> None:
        self._view = view
        self.query_one(Tabs).active = f"to-{view}"
        self._draw()

    def action_pick_user(self) -> None:
        def on_choice(choice: UserChoice | None) -> None:
            if choice:
                self._show_user(choice.name)

        self.app.push_screen(UserPicker(self._snapshot.user_names), on_choice)

    def action_show_all_users(self) -> None:
        self._show_user(None)

    @on(Tabs.TabActivated)
    def _on_tab_clicked(self, event: Tabs.TabActivated) -> None:
        view = event.tabs.active.removeprefix("to-")
        if view != self._view:
            self.action_show_view(view)

    @on(TableView.SelectionChanged)
    def _update_footer(self) -> None:
        """Only if other keys apply now, since making the footer again costs more than all the tables."""
        view = self.selected_job
        state = (view.job.finished if view else None, self._user)
        if state != self._footer_state:
            self._footer_state = state
            self.refresh_bindings()

    @on(TableView.Opened)
    def _on_row_opened(self) -> None:
        row = self.focused.selected_row if isinstance(self.focused, TableView) else None
        if isinstance(row, UserSnapshot):
            self._show_user(row.name)
            self.action_show_view("jobs")
        else:
            self.post_message(self.JobOpened())

    def on_resize(self) -> None:
        self._draw()

    def on_screen_resume(self) -> None:
        self._draw()

    def _show_user(self, name: str | None) -> None:
        self._user = name
        self._draw()

    def _draw(self) -> None:
        heading = list(views.heading_lines(self._snapshot, self._warning))
        self.query_one("#heading", Static).update(Group(*heading))
        self.query_one("#clock", Static).update(time.strftime("%H:%M:%S"))
        user_label = self.query_one("#user", Static)
        user_label.update(safe_text(f"only {self._user}"))
        user_label.display = self._user is not None

        width, height = self.app.size
        available = height - _BAR_LINES - len(heading)
        snapshot = self._snapshot.of_user(self._user)
        shown = {
            each.table.name: each for each in views.fit_view(snapshot, self._view, width - _SIDE_COLUMNS, available)
        }
        for name, widget in self._table_views.items():
            widget.display = name in shown
            if name in shown:
                widget.show(shown[name].table, shown[name].height)
        self._keep_focus_on_a_shown_table()
        self._update_footer()

    def _keep_focus_on_a_shown_table(self) -> None:
        shown = [widget for widget in self._table_views.values() if widget.display]
        if self.focused not in shown:
            jobs = self._table_views["jobs"]
            self.set_focus(jobs if jobs in shown else next(iter(shown), None))
