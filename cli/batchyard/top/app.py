"""The interactive `top`: it passes the feed's snapshots to the screens, and has the keys that concern a job."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable

from rich.terminal_theme import TerminalTheme
from textual import on
from textual.app import App
from textual.binding import Binding
from textual.message import Message
from textual.theme import Theme

from batchyard.cli.batchyard.top import actions
from batchyard.cli.batchyard.top.dialogs import ActionChoice, ConfirmationDialog
from batchyard.cli.batchyard.top.feed import ClusterFeed
from batchyard.cli.batchyard.top.job_screens import JobScreen, LogScreen, WhyScreen, describe_error
from batchyard.cli.batchyard.top.main_screen import MainScreen
from batchyard.cli.batchyard.top.snapshot import ClusterSnapshot
from batchyard.cli.batchyard.top.tables import job_summary
from batchyard.client.errors import Failure
from batchyard.client.rpc_client import RpcClient
from batchyard.client.views.escaping import printable
from batchyard.client.views.job_view import JobView
from batchyard.sched.model.job import Job
from batchyard.sched.model.replies import Refused

_STALE = "the controller is away, so this is stale"
_NOTICE_SECONDS = 8

_THEME = Theme(
    name="batchyard",
    primary="#539bf5",
    accent="#e3b341",
    success="#57ab5a",
    warning="#e3b341",
    error="#f47067",
    foreground="#cdd9e5",
    background="#1c2128",
    surface="#22272e",
    panel="#2d333b",
)
# The tables name the terminal's eight colours, since they are printed too. On this screen those are:
_ANSI_THEME = TerminalTheme(
    background=(28, 33, 40),
    foreground=(205, 217, 229),
    normal=[
        (0, 0, 0),
        (244, 112, 103),
        (87, 171, 90),
        (227, 179, 65),
        (83, 155, 245),
        (220, 189, 251),
        (86, 212, 221),
        (255, 255, 255),
    ],
)

# The jobs to which each key applies.
_APPLIES_TO: dict[str, Callable[[Job], bool]] = {
    "why": lambda job: True,
    "log": lambda job: True,
    "cancel": lambda job: not job.finished,
    "rerun": lambda job: job.finished,
}


class _FeedUpdated(Message):
    def __init__(self, snapshot: ClusterSnapshot, is_connected: bool) -> None:
        super().__init__()
        self.snapshot = snapshot
        self.warning = "" if is_connected else _STALE

    def can_replace(self, message: Message) -> bool:
        """A screen that has fallen behind draws only the latest."""
        return isinstance(message, _FeedUpdated)


class _FeedFailed(Message):
    def __init__(self, error: Exception) -> None:
        super().__init__()
        self.error = error


class TopApp(App[Exception]):
    """Its result is the error that ended the feed, if one did."""

    TITLE = "batchyard top"
    CSS_PATH = "top.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS = [
        Binding("w", "why", "why"),
        Binding("l", "log", "log"),
        Binding("c", "cancel", "cancel"),
        Binding("r", "rerun", "rerun"),
        Binding("q", "quit", "quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
        Binding("ctrl+z", "suspend_process", show=False, priority=True),
    ]

    def __init__(self, feed: ClusterFeed, view: str, user: str | None) -> None:
        super().__init__()
        self._feed = feed
        self._main = MainScreen(feed.snapshot, view, user)
        self.animation_level = "none"
        self.ansi_theme_dark = _ANSI_THEME
        self.register_theme(_THEME)
        self.theme = _THEME.name

    def get_default_screen(self) -> MainScreen:
        return self._main

    def on_mount(self) -> None:
        threading.Thread(target=self._follow_feed, daemon=True).start()

    def on_unmount(self) -> None:
        self._feed.stop()

    # The feed

    def _follow_feed(self) -> None:
        try:
            self._feed.follow(lambda snapshot, is_connected: self.post_message(_FeedUpdated(snapshot, is_connected)))
        except Exception as error:  # The screen would otherwise stand still, and look up to date.
            self.post_message(_FeedFailed(error))

    @on(_FeedUpdated)
    def _show_update(self, update: _FeedUpdated) -> None:
        if not self.is_running:  # Textual still delivers messages while it takes the widgets down.
            return
        for screen in self.screen_stack:
            if isinstance(screen, MainScreen | JobScreen):
                screen.show(update.snapshot, update.warning)
        self._feed.keep_reasons_fresh(self._main.shown_waiting_job_ids)

    @on(_FeedFailed)
    def _exit_with_error(self, failure: _FeedFailed) -> None:
        self.exit(failure.error)

    # The selected job

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        """None shows a key dimmed."""
        if action not in _APPLIES_TO:
            return True
        view = self.screen.selected_job if isinstance(self.screen, MainScreen | JobScreen) else None
        return True if view and _APPLIES_TO[action](view.job) else None

    @on(MainScreen.JobOpened)
    def action_why(self) -> None:
        self._open_job_screen(WhyScreen)

    def action_log(self) -> None:
        self._open_job_screen(LogScreen)

    def action_cancel(self) -> None:
        self._ask("Cancel it?", actions.cancel_choices)

    def action_rerun(self) -> None:
        self._ask("Run it again?", actions.rerun_choices)

    def _take_selected_job(self) -> JobView | None:
        return self.screen.selected_job if isinstance(self.screen, JobScreen) else self._main.take_selected_job()

    def _open_job_screen(self, kind: type[JobScreen]) -> None:
        view = self._take_selected_job()
        if not view:
            return
        if isinstance(self.screen, JobScreen):
            self.switch_screen(kind(self._feed.client, view))
        else:
            self.push_screen(kind(self._feed.client, view))

    def _ask(self, question: str, choices_for: Callable[[RpcClient, Job], list[ActionChoice]]) -> None:
        """The question names the job, and the answer is about that one, wherever the selection goes meanwhile."""

        def on_answer(choice: ActionChoice | None) -> None:
            if choice:
                self.run_worker(self._carry_out(choice))

        if view := self._take_selected_job():
            choices = choices_for(self._feed.client, view.job)
            self.push_screen(ConfirmationDialog(question, job_summary(view), choices), on_answer)

    async def _carry_out(self, choice: ActionChoice) -> None:
        try:
            lines = await asyncio.to_thread(choice.carry_out)
        except (Refused, Failure) as error:
            self.notify(describe_error(error), severity="error", timeout=_NOTICE_SECONDS, markup=False)
        else:
            self.notify("\n".join(map(printable, lines)), timeout=_NOTICE_SECONDS, markup=False)
        self._feed.hurry()


def run_on_terminal(feed: ClusterFeed, view: str, user: str | None) -> int:
    """Returns the exit status."""
    for variable in ("COLUMNS", "LINES"):  # Textual would go by these, which a resize leaves behind.
        os.environ.pop(variable, None)
    app = TopApp(feed, view, user)
    loop = asyncio.new_event_loop()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        loop.add_signal_handler(number, app.exit)
    stderr = os.dup(2)
    os.dup2(1, 2)  # Textual draws on stderr, which the user may have redirected.
    try:
        error = app.run(loop=loop)
    finally:
        os.dup2(stderr, 2)
        loop.close()
    if error:
        raise error
    return app.return_code or 0
