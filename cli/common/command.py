"""A command's table of options, with the texts of --help, --usage and --version that are made from it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from batchyard.cli.common.console import Console, write_lines
from batchyard.client.options import CommandLine, Option, OptionTable, OptionValues, ValueHelpRequested
from batchyard.conf.version import SLURM_VERSION

_HELP_OPTIONS = ("help", "usage", "version")
_HELP_COLUMN = 30  # where an option's description begins
_WIDTH = 100


class Command(OptionTable):
    """A program's options. `--help`, `--usage` and `--version` are answered here, if its table has them."""

    def __init__(
        self,
        name: str,
        synopsis: str,
        options: tuple[Option, ...],
        operands: str = "",
        options_first: bool = False,
        epilogue: str = "",
        help_text: Callable[["Command"], Iterable[str]] | None = None,
        usage_lines: Sequence[str] = (),
        headings: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(options, options_first)
        self.name = name
        self.synopsis = synopsis  # the first line of the help
        self.operands = operands  # the end of the usage text
        self.epilogue = epilogue  # the last paragraph of the help
        self.help_text = help_text or format_help
        self.headings = headings or {}  # of the help, by the name of each option beneath them
        self.usage_lines = usage_lines  # in place of the list of all options

    def parse(self, argv: Sequence[str], console: Console) -> CommandLine:
        """The options and the operands. The command line beats the environment."""
        given, operands = self.scan(argv)
        self.exit_if_help_requested(given)
        values = self.from_environment(os.environ) | given
        console.verbosity = -1 if values.get("quiet") else values.get("verbose", 0)
        self.check_support(values, console.warn)
        return CommandLine(values, operands)

    def scan(self, argv: Iterable[str], context: object = None) -> CommandLine:
        """This also answers an option whose value is `help`, and then ends the command."""
        try:
            return super().scan(argv, context)
        except ValueHelpRequested as request:
            from batchyard.cli.common.value_help import describe_values

            write_lines(describe_values(request.option))
            raise SystemExit(0) from None

    def exit_if_help_requested(self, values: OptionValues) -> None:
        """Answer --version, --help or --usage, and end the command."""
        if "version" in values:
            write_lines([f"slurm {SLURM_VERSION}"])
        elif "help" in values:
            write_lines(self.help_text(self))
        elif "usage" in values:
            write_lines(self.usage_lines or format_usage(self))
        else:
            return
        raise SystemExit(0)


def format_help(command: Command) -> Iterator[str]:
    yield command.synopsis
    working = (option for option in command.options if not (option.refused or option.no_effect))
    described = (option for option in working if option.name not in _HELP_OPTIONS)
    for heading, options in groupby(described, key=lambda option: command.headings.get(option.name)):
        yield ""
        if heading:
            yield f"{heading}:"
        for option in options:
            yield from _describe_option(option)
    yield from _list_options("Accepted, with no effect:", [option for option in command.options if option.no_effect])
    yield from _list_options("Not supported:", [option for option in command.options if option.refused])
    yield ""
    yield "Help options:"
    for name in _HELP_OPTIONS:
        yield from _describe_option(command.by_name[name])
    if command.epilogue:
        yield ""
        yield command.epilogue


def format_usage(command: Command) -> list[str]:
    start = f"Usage: {command.name}"
    words = [f"[{_long_form(option)}]" for option in command.options if not option.refused]
    if command.operands:
        words.append(command.operands)
    lines = [start]
    for word in words:
        if len(lines[-1]) + len(word) >= _WIDTH:
            lines.append(" " * len(start))
        lines[-1] += f" {word}"
    return lines


def _long_form(option: Option) -> str:
    if option.is_flag:
        return f"--{option.name}"
    if option.requires_value:
        return f"--{option.name}={option.metavar}"
    return f"--{option.name}[={option.metavar}]"


def _describe_option(option: Option) -> Iterator[str]:
    head = f"  -{option.short[0]}, {_long_form(option)}" if option.short else f"      {_long_form(option)}"
    if len(head) >= _HELP_COLUMN - 1:
        yield head
        head = ""
    yield from _wrap(option.help, initial_indent=head.ljust(_HELP_COLUMN), subsequent_indent=" " * _HELP_COLUMN)


def _list_options(heading: str, options: list[Option]) -> Iterator[str]:
    if options:
        yield ""
        yield heading
        names = " ".join(f"--{option.name}" for option in options)
        yield from _wrap(names, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)


def _wrap(text: str, initial_indent: str, subsequent_indent: str, break_on_hyphens: bool = True) -> list[str]:
    import textwrap  # only --help needs it, and every command imports this module

    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=initial_indent,
        subsequent_indent=subsequent_indent,
        break_on_hyphens=break_on_hyphens,
    )
