"""The option scanner: command lines and variables, read by the rules of getopt_long from a table of options.

Slurm's commands use getopt_long, and scripts rely on its details: unambiguous prefixes of long names, bundled short
flags, and optional values that must be attached. argparse and click differ in each of these.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from batchyard.client.errors import Failure

OptionValues = dict[str, Any]  # parsed values by the option's long name, in the order given
Warn = Callable[[str], None]  # passes one warning on to the user

BAD_OPTION_STATUS = 255  # with which sbatch, salloc and srun refuse most bad options, as in Slurm


class UsageError(Failure):
    """A command line that cannot be scanned."""

    def __init__(self, text: str) -> None:
        super().__init__(text, level="")


class ValueHelpRequested(Failure):
    """An option was given the value `help`. A command answers that, and for any other caller it is an error."""

    def __init__(self, option: "Option") -> None:
        super().__init__(f"--{option.name} takes {option.help}")
        self.option = option


class InvalidValueMessage(NamedTuple):
    """How an option refuses a value."""

    template: str  # of the message, with {name}, {text} and {cause}
    status: int = 1


INVALID_VALUE = InvalidValueMessage("Invalid --{name} specification: {cause}")


@dataclass(frozen=True)
class Option:
    """One row of a table of options."""

    name: str
    short: str = ""  # its letters, if it has any
    metavar: str = ""  # what the help calls its value; empty for a flag
    help: str = ""
    parse: Callable[..., Any] = str  # raises ValueError
    implicit_value: str | None = None  # makes the value optional: the text to parse when none is attached
    accumulates: bool = False  # repeats add up: a flag is counted, and tuples are joined
    aliases: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()  # environment variables that give it a default; the first that is set counts
    no_effect: str = ""  # why it does nothing here; it is accepted with a warning
    refused: str = ""  # why it is refused
    is_extension: bool = False  # Slurm lacks it, so it must be spelt in full and makes no prefix of Slurm's ambiguous
    takes_context: bool = False  # its parser reads files or variables, so it is also given the scan's context
    has_value_help: bool = False  # the value `help` asks which values it takes
    complaint: InvalidValueMessage = INVALID_VALUE

    @property
    def is_flag(self) -> bool:
        return not self.metavar

    @property
    def requires_value(self) -> bool:
        return bool(self.metavar) and self.implicit_value is None

    def read(self, text: str | None, context: object = None) -> Any:
        """The option's value, given the text that came with it. A flag's value is a count."""
        if not self.metavar:
            return 1
        if text is None:
            text = self.implicit_value or ""
        if self.has_value_help and text == "help":
            raise ValueHelpRequested(self)
        try:
            return self.parse(text, context) if self.takes_context else self.parse(text)
        except ValueError as error:
            message = self.complaint.template.format(name=self.name, text=text, cause=error)
            raise Failure(message, status=self.complaint.status) from None


class CommandLine(NamedTuple):
    values: OptionValues
    operands: list[str]


class _OptionUse(NamedTuple):
    option: Option
    text: str | None  # of its value, if it was given one


class OptionTable:
    """The options of one command, and the scanner that reads them."""

    def __init__(self, options: tuple[Option, ...], options_first: bool = False) -> None:
        self.options = options
        self.options_first = options_first  # the options end at the first operand, as a job's command has its own

    @cached_property
    def by_name(self) -> dict[str, Option]:
        return {name: option for option in self.options for name in (option.name, *option.aliases)}

    @cached_property
    def _by_letter(self) -> dict[str, Option]:
        return {letter: option for option in self.options for letter in option.short}

    def scan(self, argv: Iterable[str], context: object = None) -> CommandLine:
        """Read a command line. The last use of an option wins, unless the option accumulates."""
        values: OptionValues = {}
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
            uses = [self._long_option(word, words)] if word.startswith("--") else self._short_options(word, words)
            for option, text in uses:
                value = option.read(text, context)
                earlier = values.pop(option.name, None)  # so that a repeated option moves to the end of the order
                values[option.name] = earlier + value if option.accumulates and earlier else value
        operands.extend(words)
        return CommandLine(values, operands)

    def from_environment(self, environ: Mapping[str, str], context: object = None) -> OptionValues:
        """The values that the options' variables give. An empty variable does not count for a required value."""
        values: OptionValues = {}
        for option in self.options:
            for variable in option.variables:
                text = environ.get(variable)
                if text is None:
                    continue
                if option.is_flag:
                    values[option.name] = _parse_flag_variable(text)
                elif text or not option.requires_value:
                    try:
                        values[option.name] = option.read(text or None, context)
                    except Failure as failure:
                        raise Failure(f"{variable}: {failure.lines[0]}", status=failure.status) from None
                break
        return values

    def check_support(self, values: OptionValues, warn: Warn) -> None:
        """Refuse the options that are not supported, and warn of those that have no effect."""
        for name, value in values.items():
            option = self.by_name[name]
            if option.refused and value:
                raise Failure(f"--{name} is not supported: {option.refused}")
            if option.no_effect and value:
                warn(f"--{name} has no effect: {option.no_effect}")

    def _long_option(self, word: str, rest: Iterator[str]) -> _OptionUse:
        name, equals, attached = word.removeprefix("--").partition("=")
        option = self.by_name.get(name) or self._find_by_prefix(name, word)
        if equals and option.is_flag:
            raise UsageError(f"option '--{option.name}' doesn't allow an argument")
        if equals:
            return _OptionUse(option, attached)
        if option.requires_value:
            return _OptionUse(option, _next_word(rest, f"option '--{option.name}' requires an argument"))
        return _OptionUse(option, None)

    def _find_by_prefix(self, prefix: str, word: str) -> Option:
        matches = {
            option.name: option
            for name, option in self.by_name.items()
            if name.startswith(prefix) and not option.is_extension
        }
        if len(matches) > 1:
            listed = " ".join(f"'--{name}'" for name in matches)
            raise UsageError(f"option '{word}' is ambiguous; possibilities: {listed}")
        if not matches:
            from difflib import get_close_matches

            similar = get_close_matches(prefix, self.by_name, n=1, cutoff=0.75)
            hint = f" (did you mean --{similar[0]}?)" if similar else ""
            raise UsageError(f"unrecognized option '{word}'{hint}")
        (option,) = matches.values()
        return option

    def _short_options(self, word: str, rest: Iterator[str]) -> Iterator[_OptionUse]:
        """Read a bundle such as `-vvn4`: any flags, and then at most one option with a value."""
        for end, letter in enumerate(word[1:], start=2):
            option = self._by_letter.get(letter)
            if not option:
                raise UsageError(f"invalid option -- '{letter}'")
            if option.is_flag:
                yield _OptionUse(option, None)
                continue
            attached = word[end:]
            if attached or not option.requires_value:
                yield _OptionUse(option, attached or None)
            else:
                yield _OptionUse(option, _next_word(rest, f"option requires an argument -- '{letter}'"))
            return


def _parse_flag_variable(text: str) -> int:
    """How many times a flag's variable gives the flag: a number, or a yes or a no."""
    if text.isdecimal():
        return int(text.lstrip("0")[:9] or 0)
    return 1 if text.lower() in ("", "yes", "true", "on") else 0


def _next_word(words: Iterator[str], problem: str) -> str:
    word = next(words, None)
    if word is None:
        raise UsageError(problem)
    return word


def help_options(help_letter: str = "") -> tuple[Option, ...]:
    return (
        Option("help", help_letter, help="show this help"),
        Option("usage", help="show a brief list of the options"),
        Option("version", "V", help="show the version of Slurm whose interface this is"),
    )
