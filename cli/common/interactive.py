"""The loop of scontrol and sacctmgr, which read commands from their input when the command line has none."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from batchyard.cli.console import Console
from batchyard.cli.scontrol.session import CommandSession


def run_commands(session: CommandSession, words: list[str], run: Callable[[CommandSession, list[str]], int]) -> int:
    status = 0
    with suppress(EOFError):
        for command in [words] if words else _typed(session.console):
            status = run(session, command) or status
    return status


def _typed(console: Console) -> Iterator[list[str]]:
    import shlex

    sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
    if sys.stdin.isatty():
        import readline  # noqa: F401  (gives input() editing and a history)
    last = ""
    while True:
        line = input(f"{console.program}: " if sys.stdin.isatty() else "").strip()
        last = last if line == "!!" else line
        try:
            if last and not last.startswith("#"):
                yield shlex.split(last)
        except ValueError as error:
            console.error(str(error))
