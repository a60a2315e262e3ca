"""Finds the error that ended a program, among the last lines of its log.

The last line is seldom the one. Launchers such as torchrun and srun add their own reports, the other ranks of a
distributed program complain that their peer has gone, and libraries print warnings on their way out.

Method: each line loses the prefixes that launchers add, and may then give one error of some strength. The strongest
error wins, and among equals the last. An error counts only if little ordinary output follows it, since a program that
went on has survived it. A weaker error must be nearer to the end.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from batchyard.client.insight.end_causes import describe_signal
from batchyard.client.insight.output_files import BINARY_DATA


class ErrorStrength(IntEnum):
    """How likely an error is to be the cause of the end."""

    MENTION = 1  # a line that has a word such as "error"
    CONSEQUENCE = 2  # what a process says when another has died
    COMMAND = 3  # a shell's or a tool's complaint, after which a script may go on
    CRASH = 4  # a process was killed by a signal
    EXCEPTION = 5


class LogError(NamedTuple):
    text: str
    strength: ErrorStrength
    line: int = 0  # its index among the lines


# How many ordinary lines may follow an error of each strength.
_REACH = {
    ErrorStrength.MENTION: 4,
    ErrorStrength.CONSEQUENCE: 100,
    ErrorStrength.COMMAND: 10,
    ErrorStrength.CRASH: 30,
    ErrorStrength.EXCEPTION: 100,
}

# What comes before a program's own text: srun's --label, a rank's tag, and the margin of an ExceptionGroup.
_PREFIX = re.compile(r"(?P<source>(?: *\d+: )?(?:\[default\d+\]:)?(?:\[rank\d+\]: ?)?)(?: +\| )?")
_PROGRESS_BAR = re.compile(r"\[[\d:]+(?:<[\d:?]+)?, [^\]]*(?:it|/s)[^\]]*\]")  # its end, which text may run into
# Lines that say nothing of the cause, and do not show that the program went on either.
_NOISE = re.compile(
    r"""\s|$|[-=*+#│╭╰]{3}|[│╭╰]|\[\d+\]:$|[IWE]\d{4}\ [\d:.]+\ |wandb:|frame\ \#\d|Failures:|Root\ Cause\ \(
    |srun:\ (?!error)|srun:\ error:\ \S+:\ tasks?\ \d|slurmstepd:\ (?:warning|error:\ \*\*\*)
    |Set\ the\ environment\ variable\ HYDRA_FULL_ERROR|Error\ executing\ job\ with\ overrides
    |(?:Original\ )?Traceback\ \(|During\ handling\ of|The\ above\ exception""",
    re.VERBOSE,
)
_NOISE_WITHIN = re.compile(r"NCCL INFO|:\d+: \w*Warning: ")

_FRAME = re.compile(r'\s+File "(?:[^"]*/)?(?P<file>[^"/]+)", line (?P<line>\d+)')
_ANY_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>()]*(?::(?: .*)?)?$")  # where a traceback has led up to it
_NAMED_EXCEPTION = re.compile(r"(?:[\w.]+\.)?(?:[A-Z]\w*(?:Error|Exception|Interrupt)|Exception)(?::(?: .*)?)?$")
_HARMLESS_TRACEBACK = ("Exception ignored ", "--- Logging error ---")  # Python goes on after these
_DIRECT_CAUSE = "The above exception was the direct cause"
_LAUNCHER_EXCEPTION = re.compile(r"[\w.]*(?:ChildFailedError|ProcessRaisedException)\b")
_TORCHRUN_SIGNAL = re.compile(r"failed \(exitcode: -(?P<signal>\d{1,2})\) local_rank")
_SIGNALS_AFTER_AN_ERROR = (6, 15)  # SIGABRT and SIGTERM
_CONSEQUENCE = re.compile(
    r"""(?:closed|reset)\ by\ (?:remote\ )?peer|remote\ process\ exited|ncclRemoteError|communicator\ was\ aborted
    |collective\ operation\ timeout|SignalException|BrokenPipeError|CalledProcessError|ProcessExitedException
    |DistNetworkError|RendezvousConnectionError|DataLoader\ worker\ .*exited\ unexpectedly""",
    re.VERBOSE,
)

# The errors that are not Python's. The first row that matches a line counts, and its group is the error's text.
_PATTERNS = tuple(
    (re.compile(pattern), strength)
    for pattern, strength in (
        (r"^ *what\(\): +(.+)", ErrorStrength.EXCEPTION),
        (r"^Exception in thread \"[^\"]*\" (.+)", ErrorStrength.EXCEPTION),
        (r"^(thread '.*panicked at .+|panic: .+|Error in .+ : .+|ERROR: LoadError: .+)", ErrorStrength.EXCEPTION),
        (r"^(\S+: \S+:\d+: .*Assertion .* failed\.)", ErrorStrength.EXCEPTION),
        (r"^(Fatal Python error: .+)", ErrorStrength.CRASH),
        (r"(?:^|: line \d+: +\d+ )(Aborted)(?:$|  | \(core)", ErrorStrength.MENTION),
        (
            r"(?:^|: line \d+: +\d+ )((?:Segmentation fault|Bus error|Illegal instruction|Floating point exception"
            r"|Killed))(?:$|  | \(core)",
            ErrorStrength.CRASH,
        ),
        (r"(CUDA error\b.+|CUDA out of memory.*)", ErrorStrength.COMMAND),
        (r"(NCCL WARN .+)", ErrorStrength.CONSEQUENCE),
        (r"^\S+: (?:line )?\d+: (.+: .+|[Ss]yntax error.+)", ErrorStrength.COMMAND),
        (r"^((?:srun|slurmstepd|[\w./-]+): error: .+)", ErrorStrength.COMMAND),
        (
            r"^(\S+: .*(?:No such file or directory|Permission denied|No space left on device|Disk quota exceeded"
            r"|No module named .+))$",
            ErrorStrength.COMMAND,
        ),
        (r"^(Could not (?:override|find|load|append) .+)", ErrorStrength.MENTION),  # Hydra, of its configuration
        (r"(?i)^(.*\b(?:\w*error|\w*exception|fatal|critical)(?::|\]| -).*)", ErrorStrength.MENTION),
    )
)
# Every pattern needs one of these words, in small letters. Looking for them first spares most lines the patterns.
_HINT = re.compile(
    "error|exception|fail|fatal|fault|critical|panic|abort|kill|what|cuda|nccl|illegal|no |not |denied|exceeded|line "
    r"|sh: \d|script: \d"
)
_CACHED_LINES = 1 << 14  # The tasks of an array write many of the same lines.


class _Line(NamedTuple):
    """A line of a log, and all that can be told from it alone."""

    source: str  # the prefix that tells the ranks apart, whose lines may be interleaved
    text: str
    is_noise: bool
    is_ordinary: bool  # it shows that the program went on
    place: str  # the file and the line, if it is a frame of a traceback
    error: LogError | None  # unless that is a Python exception; its `line` is not set


@dataclass
class _Traceback:
    """How far one source has got in printing a Python traceback."""

    place: str = ""  # of its last frame; empty outside a traceback
    is_harmless: bool = False
    last_exception: str = ""
    direct_cause: str = ""  # the first exception of a `raise ... from` chain


def find_error(log: Sequence[str]) -> LogError | None:
    return max(_errors(log), key=lambda error: (error.strength, error.line), default=None)


def last_words(log: Sequence[str]) -> str:
    """The last line of text that the program itself wrote; empty if there is none."""
    for line in map(_parse_line, reversed(log)):
        if not line.is_noise:
            return line.text if line.text.isprintable() and line.text != BINARY_DATA else ""
    return ""


@lru_cache(_CACHED_LINES)
def _parse_line(raw: str) -> _Line:
    prefix = _PREFIX.match(raw)
    assert prefix  # All of it is optional.
    source = prefix["source"].strip()
    text = _PROGRESS_BAR.split(raw[prefix.end() :])[-1].rstrip()
    is_noise = bool(_NOISE.match(text) or _NOISE_WITHIN.search(text))
    has_hint = bool(_HINT.search(text.lower()))
    frame = _FRAME.match(text)
    return _Line(
        source=source,
        text=text,
        is_noise=is_noise,
        is_ordinary=not is_noise and not (source and has_hint),  # Hundreds of ranks may make the same complaint.
        place=f"{frame['file']}:{frame['line']}" if frame else "",
        error=_other_error(text, is_noise) if has_hint else None,
    )


def _final_lines(log: Sequence[str]) -> list[_Line]:
    """Those within the longest reach."""
    lines = []
    remaining = max(_REACH.values())
    for line in map(_parse_line, reversed(log)):
        lines.append(line)
        if line.is_ordinary:
            remaining -= 1
            if remaining < 0:
                break
    return lines[::-1]


def _errors(log: Sequence[str]) -> Iterator[LogError]:
    lines = _final_lines(log)
    ordinary_after = sum(line.is_ordinary for line in lines)
    tracebacks: dict[str, _Traceback] = defaultdict(_Traceback)
    for position, line in enumerate(lines):
        if line.is_ordinary:
            ordinary_after -= 1
        traceback = tracebacks[line.source]
        if not line.is_noise and (_ANY_EXCEPTION if traceback.place else _NAMED_EXCEPTION).match(line.text):
            error = _python_error(line, lines[position + 1 : position + 4], traceback)
        else:
            _follow_traceback(line, traceback)
            error = line.error
        if not error:
            continue
        is_consequence = error.strength > ErrorStrength.CONSEQUENCE and _CONSEQUENCE.search(error.text)
        strength = ErrorStrength.CONSEQUENCE if is_consequence else error.strength
        if ordinary_after <= _REACH[strength]:
            yield LogError(error.text, strength, len(log) - len(lines) + position)


def _follow_traceback(line: _Line, traceback: _Traceback) -> None:
    if line.place:
        traceback.place = line.place
    elif line.text.startswith(_HARMLESS_TRACEBACK):
        traceback.is_harmless = True
    elif not line.is_noise:  # Such frames were a stack that a program printed, and no exception ends them.
        traceback.place = ""
    elif line.text.startswith(_DIRECT_CAUSE):
        traceback.direct_cause = traceback.last_exception


def _python_error(line: _Line, next_lines: list[_Line], traceback: _Traceback) -> LogError | None:
    text = line.text
    if text.endswith(":"):  # The message begins on a later line.
        message = next((each.text for each in next_lines if each.source == line.source and each.text), "")
        text = f"{text} {message.strip()}".rstrip(": ")
    elif ":" not in text and traceback.place:  # Without a message, only the place tells two assertions apart.
        text += f" at {traceback.place}"
    is_harmless = traceback.is_harmless
    cause = traceback.direct_cause
    traceback.place = ""
    traceback.is_harmless = False
    traceback.direct_cause = ""
    traceback.last_exception = cause or text
    if is_harmless or _LAUNCHER_EXCEPTION.match(text):
        return None
    if cause and cause.partition(": ")[2] not in text:
        text = f"{first_sentences(text)}, from {cause}"
    return LogError(text, ErrorStrength.EXCEPTION)


def _other_error(text: str, is_noise: bool) -> LogError | None:
    if killed := _TORCHRUN_SIGNAL.search(text):
        signal = int(killed["signal"])
        strength = ErrorStrength.MENTION if signal in _SIGNALS_AFTER_AN_ERROR else ErrorStrength.CRASH
        return LogError(f"a worker of torchrun was killed by {describe_signal(signal)}", strength)
    if is_noise and "what():" not in text:  # C++ indents that line.
        return None
    for pattern, strength in _PATTERNS:
        if match := pattern.search(text):
            return LogError(match[1], strength)
    return None


def first_sentences(text: str) -> str:
    """The first two. The rest of a long message is advice, or details that differ between tasks."""
    return ". ".join(re.split(r"(?<=\w)\. (?=[A-Z])", text)[:2]).removesuffix(".")
