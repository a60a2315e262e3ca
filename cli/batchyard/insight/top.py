"""`batchyard top`: a live view of the GPUs, the queue and the users.

The controller pushes its changes into a ClusterMirror. Each change, and a timer once a second, makes a new snapshot
from the mirror and draws it. The timer only moves the clocks on, and makes no RPC.
"""

import os
import re
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import click
from rich.control import Control

from batchyard.cli.batchyard.insight.drawing import Terminal
from batchyard.cli.batchyard.insight.top_screen import OVERVIEW, VIEWS, TopScreen
from batchyard.cli.batchyard.insight.top_snapshot import ClusterSnapshot
from batchyard.cli.common.query import CommandContext
from batchyard.client.rpc_client import RETRY_SECONDS
from batchyard.client.transport.local_rpc import Unreachable
from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.client.watch import ClusterMirror

_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Z~]|.", re.S)  # an escape sequence, or one character
_VIEW_KEYS = {view[0]: view for view in VIEWS}
# How far each key scrolls. An escape sequence is given without its first two characters.
_SCROLL_LINES = {
    "A": -1,  # Up
    "B": 1,  # Down
    "H": -sys.maxsize,  # Home
    "1~": -sys.maxsize,  # Home
    "F": sys.maxsize,  # End
    "4~": sys.maxsize,  # End
}
_SCROLL_PAGES = {"5~": -1, "6~": 1, " ": 1}  # Page Up, Page Down and the space bar
# Snapshots start this many times as far apart as one takes to make, so that a huge cluster does not take a whole CPU.
_SNAPSHOT_SPACING = 10


@click.command("top", short_help="Watch the GPUs, the queue and the users.")
@click.option("--view", type=click.Choice(VIEWS), default=OVERVIEW, show_default=True, help="What to show first.")
@click.option(
    "--idle-after",
    type=click.IntRange(0),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Mark a GPU that is held once it has been idle for this long.",
)
@click.option("--once", is_flag=True, help="Print it once, as happens anyway when piped.")
def command(view: str, idle_after: int, once: bool) -> None:
    """Watch each node's GPUs, the queue and each user's part, live.

    The first letter of a view shows it, the arrows and Page keys scroll, and q leaves.
    """
    session = TopSession(TopScreen(view), idle_after)
    if once or not (sys.stdout and sys.stdout.isatty()) or session.terminal.is_dumb_terminal:
        session.print_once()
    else:
        session.run_live()


class TopSession:
    """Holds the connection and the terminal. Making one waits until the mirror has been filled."""

    def __init__(self, screen: TopScreen, idle_after: int) -> None:
        self.terminal = Terminal()
        self._screen = screen
        self._idle_after = idle_after
        self._loop = EventLoop()
        self._context = CommandContext({})
        self._terminal_modes = ExitStack()  # restores the terminal when it is closed
        self._timer: Timer | None = None  # set once the view is live
        self._has_data = False
        self._next_snapshot_time = 0.0  # on the monotonic clock
        self._done = False

        self._context.cluster_name  # noqa: B018  (fetched now, while a failure can be reported plainly)
        self._mirror = ClusterMirror(self._context.rpc, self._loop, self._on_change)
        self._loop.after(RETRY_SECONDS, self._fail_if_unreachable)
        self._loop.run(until=lambda: self._has_data)
        self._snapshot = self._take_snapshot()

    def print_once(self) -> None:
        self.terminal.show(self._screen.draw(self._snapshot, self.terminal.width))

    def run_live(self) -> None:
        loop = self._loop
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            loop.on_signal(number, self._quit)
        loop.on_signal(signal.SIGWINCH, self._draw)
        loop.on_signal(signal.SIGTSTP, self._suspend)
        if os.isatty(0):
            loop.on_readable(0, self._read_keys)
        with self._terminal_modes:
            self._terminal_modes.enter_context(self._full_screen())
            self._refresh()
            loop.run(until=lambda: self._done)

    def _take_snapshot(self) -> ClusterSnapshot:
        self._context.now = time.time()
        started = time.monotonic()
        mirror = self._mirror
        snapshot = ClusterSnapshot(self._context, mirror.jobs.values(), mirror.nodes.values(), self._idle_after)
        self._next_snapshot_time = started + _SNAPSHOT_SPACING * (time.monotonic() - started)
        return snapshot

    @contextmanager
    def _full_screen(self) -> Iterator[None]:
        """Switches to the alternate screen, and has keys delivered at once and without echo."""
        saved_modes = termios.tcgetattr(0) if os.isatty(0) else None
        try:
            if saved_modes:
                tty.setcbreak(0)
            with self.terminal.screen() as self._display:
                yield
        finally:
            if saved_modes:
                with suppress(termios.error):  # The terminal has hung up.
                    termios.tcsetattr(0, termios.TCSAFLUSH, saved_modes)

    def _fail_if_unreachable(self) -> None:
        """Limits the wait for the first data. A controller that is connected but slow is waited for."""
        if self._has_data:
            return
        if not self._mirror.connected:
            raise Unreachable("the controller has gone away")
        self._loop.after(RETRY_SECONDS, self._fail_if_unreachable)

    def _on_change(self) -> None:
        self._has_data = True
        if self._timer:
            self._refresh()

    def _refresh(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._mirror.connected and time.monotonic() >= self._next_snapshot_time:
            self._snapshot = self._take_snapshot()
        self._draw()
        until_next_second = 1 - time.time() % 1
        self._timer = self._loop.after(until_next_second, self._refresh)

    def _draw(self) -> None:
        size = os.get_terminal_size(1)  # rich would go by COLUMNS and LINES, which a resize leaves behind.
        if size.columns and size.lines:
            self.terminal.size = size
        if self._mirror.connected:
            self._context.now = time.time()
            warning = ""
        else:
            warning = "the controller is away, so this is stale"
        width, height = self.terminal.size
        with self.terminal:  # This gathers the frame into one write.
            self.terminal.control(Control.home())
            self._display.update(self._screen.draw(self._snapshot, width, height, warning))
        self._mirror.resend_jobs = self._screen.shown_waiting_jobs

    def _read_keys(self) -> None:
        typed = b""
        with suppress(OSError):
            typed = os.read(0, 1024)
        if not typed:  # The terminal has hung up.
            self._quit()
        for key in _KEY.findall(typed.decode("latin-1")):
            self._handle_key(key[2:] or key.lower())
        if not self._done:
            self._draw()

    def _handle_key(self, key: str) -> None:
        screen = self._screen
        if key == "q":
            self._quit()
        elif key in _VIEW_KEYS:
            screen.view = _VIEW_KEYS[key]
            screen.offset = 0
        elif key in _SCROLL_LINES:
            screen.offset += _SCROLL_LINES[key]
        elif key in _SCROLL_PAGES:
            screen.offset += _SCROLL_PAGES[key] * screen.page_size

    def _suspend(self) -> None:
        """Gives the terminal back on Ctrl-Z, and takes it again when the process is continued."""
        self._terminal_modes.close()
        os.kill(os.getpid(), signal.SIGSTOP)
        self._terminal_modes.enter_context(self._full_screen())
        self._draw()

    def _quit(self) -> None:
        self._done = True
