"""Command lines, read by the rules of getopt_long from a table of options."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from batchyard.cli.console import Console, Failure, write_lines
from batchyard.conf.version import SLURM_VERSION

Values = dict[str, Any]  # by the option's long name, in the order given


@dataclass(frozen=True)
class Option:
    name: str
    short: str = ""
    value: str = ""  # what the help calls its value; empty for a flag
    help: str = ""
    parse: Callable[[str], Any] = str  # raises ValueError
    bare: str | None = None  # makes the value optional: the text to parse when none is attached
    adds: bool = False  # repeats add up: a flag is counted, and tuples are joined
    aliases: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # in the environment; the first that is set counts
    no_effect: str = ""  # why: accepted with a warning
    refused: str = ""  # why
    ours: bool = False  # Slurm lacks it, so it is spelt in full and makes no prefix of Slurm's ambiguous

    def read(self, text: str | None) -> Any:
        if not self.value:
            return 1
        try:
            return self.parse((self.bare or "") if text is None else text)
        except ValueError as error:
            raise Failure(f"Invalid --{self.name} specification: {error}") from None


class UsageError(Failure):
    """A command line that cannot be scanned."""

    def __init__(self, text: str) -> None:
        super().__init__(text, level="")


@dataclass(frozen=True)
class Command:
    """A program's options. `--help`, `--usage` and `--version` are answered here, if its table has them."""

    name: str
    synopsis: str  # the first line of the help
    options: tuple[Option, ...]
    operands: str = ""  # the end of the usage text
    options_first: bool = False  # options end at the first operand
    epilogue: str = ""
    help_text: Callable[["Command"], Iterable[str]] | None = None

    @cached_property
    def by_name(self) -> dict[str, Option]:
        return {name: option for option in self.options for name in (option.name, *option.aliases)}

    @cached_property
    def _by_letter(self) -> dict[str, Option]:
        return {letter: option for option in self.options for letter in option.short}

    def parse(self, argv: Sequence[str], console: Console) -> tuple[Values, list[str]]:
        """The options, with the command line's above the environment's, and the operands."""
        values, operands = self.scan(argv)
        self.answer_questions(values)
        values = self.from_environment(os.environ) | values
        console.verbosity = -1 if values.get("quiet") else values.get("verbose", 0)
        self.check_support(values, console)
        return values, operands

    def scan(self, argv: Iterable[str]) -> tuple[Values, list[str]]:
        values: Values = {}
        operands: list[str] = []
        words = iter(argv)
        for word in words:
            if word == "--":
                break
            if word == "-" or not word.startswith("-"):
                operands.append(word)
                if self.options_first:
                    break
                continue
            for option, text in [self._long(word, words)] if word[1] == "-" else self._short(word, words):
                value, earlier = option.read(text), values.pop(option.name, None)
                values[option.name] = earlier + value if option.adds and earlier else value
        return values, [*operands, *words]

    def from_environment(self, environ: Mapping[str, str]) -> Values:
        values: Values = {}
        for option in self.options:
            for variable in option.variables:
                if (text := environ.get(variable)) is None:
                    continue
                try:
                    if not option.value:
                        values[option.name] = _times_given(text)
                    elif text or option.bare is not None:
                        values[option.name] = option.read(text or None)
                except Failure as failure:
                    raise Failure(f"{variable}: {failure.lines[0]}") from None
                break
        return values

    def check_support(self, values: Values, console: Console) -> None:
        for name, value in values.items():
            option = self.by_name[name]
            if option.refused and value:
                raise Failure(f"--{name} is not supported: {option.refused}")
            if option.no_effect and value:
                console.warn(f"--{name} has no effect: {option.no_effect}")

    def answer_questions(self, values: Values) -> None:
        if "version" in values:
            write_lines([f"slurm {SLURM_VERSION}"])
        elif "help" in values or "usage" in values:
            from batchyard.cli import help

            write_lines((self.help_text or help.full)(self) if "help" in values else help.usage(self))
        else:
            return
        raise SystemExit(0)

    def _long(self, word: str, rest: Iterator[str]) -> tuple[Option, str | None]:
        name, equals, text = word[2:].partition("=")
        option = self.by_name.get(name) or self._by_prefix(name, word)
        if equals and not option.value:
            raise UsageError(f"option '--{option.name}' doesn't allow an argument")
        if equals or not option.value or option.bare is not None:
            return option, text if equals else None
        return option, _next_word(rest, f"option '--{option.name}' requires an argument")

    def _by_prefix(self, prefix: str, word: str) -> Option:
        matches = {each.name: each for name, each in self.by_name.items() if name.startswith(prefix) and not each.ours}
        if len(matches) > 1:
            listed = " ".join(f"'--{name}'" for name in matches)
            raise UsageError(f"option '{word}' is ambiguous; possibilities: {listed}")
        if not matches:
            from difflib import get_close_matches

            hints = [f" (did you mean --{name}?)" for name in get_close_matches(prefix, self.by_name, 1, 0.75)]
            raise UsageError(f"unrecognized option '{word}'{''.join(hints)}")
        return matches.popitem()[1]

    def _short(self, word: str, rest: Iterator[str]) -> Iterator[tuple[Option, str | None]]:
        for position, letter in enumerate(word[1:], start=2):
            if not (option := self._by_letter.get(letter)):
                raise UsageError(f"invalid option -- '{letter}'")
            if not option.value:
                yield option, None
                continue
            if word[position:] or option.bare is not None:
                yield option, word[position:] or None
            else:
                yield option, _next_word(rest, f"option requires an argument -- '{letter}'")
            return


def _times_given(text: str) -> int:
    """What the variable of a flag says."""
    return int(text.lstrip("0")[:9] or 0) if text.isdecimal() else int(text.lower() in ("", "yes", "true", "on"))


def _next_word(words: Iterator[str], problem: str) -> str:
    if (word := next(words, None)) is None:
        raise UsageError(problem)
    return word


def help_options(help_letter: str = "") -> tuple[Option, ...]:
    return (
        Option("help", help_letter, help="show this help"),
        Option("usage", help="show a brief list of the options"),
        Option("version", "V", help="show the version of Slurm whose interface this is"),
    )
