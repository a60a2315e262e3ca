"""batchyard top: a live view of the GPUs, the queue and the users."""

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
from batchyard.cli.batchyard.insight.scene import Scene
from batchyard.cli.batchyard.insight.screen import OVERVIEW, VIEWS, Screen
from batchyard.cli.common.query import CommandContext
from batchyard.client.following import ClusterMirror
from batchyard.client.rpc_client import RETRY_SECONDS
from batchyard.client.transport.local_rpc import Unreachable
from batchyard.client.transport.loop import EventLoop, Timer

_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Z~]|.", re.S)
_VIEW_KEYS = {view[0]: view for view in VIEWS}
_LINES = {"A": -1, "B": 1, "H": -sys.maxsize, "1~": -sys.maxsize, "F": sys.maxsize, "4~": sys.maxsize}  # Home, End
_PAGES = {"5~": -1, "6~": 1, " ": 1}
_REST = 10  # times as long as a scene took to work out, before the next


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
    top = Top(Screen(view), idle_after)
    if once or not (sys.stdout and sys.stdout.isatty()) or top.terminal.is_dumb_terminal:
        top.terminal.show(top.screen.draw(top.scene(), top.terminal.width))
    else:
        top.watch()


class Top:
    """The controller pushes the changes. The one timer moves the clocks on, and asks nothing."""

    def __init__(self, screen: Screen, idle_after: int) -> None:
        self.screen, self.terminal, self._idle_after = screen, Terminal(), idle_after
        self._loop, self._context, self._modes = EventLoop(), CommandContext({}), ExitStack()
        self._context.cluster_name  # noqa: B018  asked now, while a failure can be told plainly
        self._timer: Timer | None = None
        self._heard = self._rested = 0.0
        self._done = False
        self._mirror = ClusterMirror(self._context.rpc, self._loop, self._changed)
        self._loop.after(RETRY_SECONDS, self._give_up)
        self._loop.run(until=lambda: self._heard)
        self._scene = self.scene()

    def scene(self) -> Scene:
        self._context.now, began = time.time(), time.monotonic()
        scene = Scene(self._context, self._mirror.jobs.values(), self._mirror.nodes.values(), self._idle_after)
        self._rested = began + _REST * (time.monotonic() - began)
        return scene

    def watch(self) -> None:
        loop = self._loop
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            loop.on_signal(number, self._leave)
        loop.on_signal(signal.SIGWINCH, self._draw)
        loop.on_signal(signal.SIGTSTP, self._suspend)
        if os.isatty(0):
            loop.on_readable(0, self._read_keys)
        with self._modes:
            self._modes.enter_context(self._whole_terminal())
            self._tick()
            loop.run(until=lambda: self._done)

    @contextmanager
    def _whole_terminal(self) -> Iterator[None]:
        saved = termios.tcgetattr(0) if os.isatty(0) else None
        try:
            if saved:
                tty.setcbreak(0)
            with self.terminal.screen() as self._display:
                yield
        finally:
            if saved:
                with suppress(termios.error):  # it has hung up
                    termios.tcsetattr(0, termios.TCSAFLUSH, saved)

    def _give_up(self) -> None:
        if not self._heard:
            if not self._mirror.connected:
                raise Unreachable("the controller has gone away")
            self._loop.after(RETRY_SECONDS, self._give_up)

    def _changed(self) -> None:
        self._heard = time.time()
        if self._timer:
            self._tick()

    def _tick(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._mirror.connected and time.monotonic() >= self._rested:
            self._scene = self.scene()
        self._draw()
        self._timer = self._loop.after(1 - time.time() % 1, self._tick)

    def _draw(self) -> None:
        if all(size := os.get_terminal_size(1)):  # rich would go by COLUMNS and LINES, which a resize leaves behind
            self.terminal.size = size
        if connected := self._mirror.connected:
            self._context.now = time.time()
        warning = "" if connected else "the controller is away, so this is stale"
        with self.terminal:  # in one write
            self.terminal.control(Control.home())
            self._display.update(self.screen.draw(self._scene, *self.terminal.size, warning))
        self._mirror.resend_jobs = self.screen.waiting

    def _read_keys(self) -> None:
        typed, screen = b"", self.screen
        with suppress(OSError):
            typed = os.read(0, 1024)
        for key in _KEY.findall(typed.decode("latin-1") or "q"):
            name = key[2:] or key.lower()
            self._done |= name == "q"
            if name in _VIEW_KEYS:
                screen.view, screen.offset = _VIEW_KEYS[name], 0
            screen.offset += _LINES.get(name, 0) + _PAGES.get(name, 0) * screen.page
        if not self._done:
            self._draw()

    def _suspend(self) -> None:
        self._modes.close()
        os.kill(os.getpid(), signal.SIGSTOP)
        self._modes.enter_context(self._whole_terminal())
        self._draw()

    def _leave(self) -> None:
        self._done = True
