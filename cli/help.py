"""The texts of --help and --usage, made from a command's table of options."""

import textwrap
from collections.abc import Iterator

from batchyard.cli.options import Command, Option

_HELP_OPTIONS = ("help", "usage", "version")
_COLUMN = 30


def spelling(option: Option) -> str:
    if not option.value:
        return f"--{option.name}"
    return f"--{option.name}={option.value}" if option.bare is None else f"--{option.name}[={option.value}]"


def _describe(option: Option) -> Iterator[str]:
    head = f"  -{option.short[0]}, {spelling(option)}" if option.short else f"      {spelling(option)}"
    if len(head) >= _COLUMN - 1:
        yield head
        head = ""
    yield from textwrap.wrap(option.help, 100, initial_indent=head.ljust(_COLUMN), subsequent_indent=" " * _COLUMN)


def full(command: Command) -> Iterator[str]:
    yield from (command.synopsis, "")
    for option in command.options:
        if option.name not in _HELP_OPTIONS and not (option.refused or option.no_effect):
            yield from _describe(option)
    for heading, names in (
        ("Accepted, with no effect:", [f"--{option.name}" for option in command.options if option.no_effect]),
        ("Not supported:", [f"--{option.name}" for option in command.options if option.refused]),
    ):
        if names:
            text = textwrap.fill(
                " ".join(names), 100, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
            )
            yield from ("", heading, text)
    yield from ("", "Help options:")
    for name in _HELP_OPTIONS:
        yield from _describe(command.by_name[name])
    if command.epilogue:
        yield from ("", command.epilogue)


def usage(command: Command) -> list[str]:
    lines = [f"Usage: {command.name}"]
    words = [f"[{spelling(option)}]" for option in command.options if not option.refused]
    for word in filter(None, [*words, command.operands]):
        if len(lines[-1]) + len(word) >= 100:
            lines.append(" " * len(f"Usage: {command.name}"))
        lines[-1] += f" {word}"
    return lines
