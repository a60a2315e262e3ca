"""What scontrol and sacctmgr have in common: subcommands, which come from the command line or else from stdin."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from batchyard.cli.common.console import Console
from batchyard.cli.common.query import CommandContext
from batchyard.client.errors import Failure
from batchyard.client.options import OptionValues


@dataclass
class CommandSession:
    """What lasts from one subcommand to the next."""

    values: OptionValues  # the options in force, which subcommands such as `quiet` change
    console: Console
    argv: list[str]  # the whole command line, which JSON output repeats

    def context(self) -> CommandContext:
        """A new context each time, so that no subcommand sees the records that an earlier one fetched."""
        return CommandContext(self.values)


Session = TypeVar("Session", bound=CommandSession)


def run_commands(session: Session, words: list[str], run: Callable[[Session, list[str]], int]) -> int:
    """Runs the subcommand in `words`, or without one, those on stdin. Returns the status of the last that failed."""
    commands = [words] if words else _commands_from_stdin(session.console)
    status = 0
    with suppress(EOFError):  # at the end of the input, or from `quit`
        for command in commands:
            status = run(session, command) or status
    return status


def _commands_from_stdin(console: Console) -> Iterator[list[str]]:
    import shlex

    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    if sys.stdin.isatty():
        import readline  # noqa: F401  (gives input() editing and a history)
    command = ""
    while True:
        line = input(f"{console.program}: " if sys.stdin.isatty() else "").strip()
        if line != "!!":  # which repeats the last command
            command = line
        if not command or command.startswith("#"):
            continue
        try:
            yield shlex.split(command)
        except ValueError as error:
            console.error(str(error))


def match_abbreviation(word: str, names: Iterable[str]) -> str | None:
    """The name that a word spells in any case, or else the first name that it is the start of."""
    word = word.lower()
    by_lower_case = {name.lower(): name for name in names}
    if word in by_lower_case:
        return by_lower_case[word]
    if not word:
        return None
    return next((name for lower_case, name in by_lower_case.items() if lower_case.startswith(word)), None)


def unsupported(name: str, why: str) -> Failure:
    return Failure(f"{name} is not supported: {why}")
