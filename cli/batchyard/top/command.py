"""The options of `batchyard top`, and the choice between printing once and the interactive screen."""

import os

import click

from batchyard.cli.batchyard.insight.drawing import Terminal
from batchyard.cli.batchyard.top.feed import ClusterFeed
from batchyard.cli.batchyard.top.views import ENDED, OVERVIEW, VIEWS, printed_view
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.values import parse_users
from batchyard.client.views.context import user_name


@click.command("top", short_help="Watch the GPUs, the queue and the users.")
@click.option("--view", type=click.Choice(VIEWS), default=OVERVIEW, show_default=True, help="What to show first.")
@click.option("-u", "--user", metavar="USER", help="Show only this user's jobs, and the GPUs and nodes that they hold.")
@click.option(
    "--idle-after",
    type=click.IntRange(0),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Mark a GPU that is held once it has been idle for this long.",
)
@click.option("--once", is_flag=True, help="Print it once, as happens anyway when piped.")
def command(view: str, user: str | None, idle_after: int, once: bool) -> int:
    """Watch each node's GPUs, the queue and each user's part, live.

    The first letter of a view shows it, and the arrows select a job. Then l shows its log, w says why it waits or
    ended, c cancels it and r runs it again. / shows one user's jobs, and q leaves.
    """
    name = _look_up_user(user) if user else None
    terminal = Terminal()
    is_interactive = not once and os.isatty(0) and os.isatty(1) and not terminal.is_dumb_terminal
    feed = ClusterFeed(CommandContext({}), idle_after, with_ended_jobs=is_interactive or view == ENDED)
    if not is_interactive:
        terminal.show(printed_view(feed.snapshot, view, terminal.width, name))
        return 0
    from batchyard.cli.batchyard.top.app import run_on_terminal

    return run_on_terminal(feed, view, name)


def _look_up_user(text: str) -> str:
    try:
        uids = parse_users(text)
    except ValueError as error:
        raise Failure(str(error)) from None
    if len(uids) != 1:
        raise Failure("--user takes one user")
    return user_name(uids[0])
