"""Finds the error that ended a program, among the last lines of its log.

The last line is seldom the one. Launchers such as torchrun and srun add their own reports, the other ranks of a
distributed program complain that their peer has gone, and libraries print warnings on their way out.

Method: each line loses the prefixes that launchers add, and may then give one error of some Strength. The strongest
error wins, and among equals the last. An error counts only if little ordinary output follows it, since a program that
went on has survived it. A weaker error must be nearer to the end.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from batchyard.client.insight.end_causes import describe_signal
from batchyard.client.insight.output_files import BINARY_DATA


class Strength(IntEnum):
    """How likely an error is to be the cause of the end."""

    MENTION = 1  # a line that has a word such as "error"
    CONSEQUENCE = 2  # what a process says when another has died
    COMMAND = 3  # a shell's or a tool's complaint, after which a script may go on
    CRASH = 4  # a process was killed by a signal
    EXCEPTION = 5


class LogError(NamedTuple):
    text: str
    strength: Strength
    line: int  # its index among the lines


# How many ordinary lines may follow an error of each strength.
_REACH = {
    Strength.MENTION: 4,
    Strength.CONSEQUENCE: 100,
    Strength.COMMAND: 10,
    Strength.CRASH: 30,
    Strength.EXCEPTION: 100,
}

# What comes before a program's own text: srun's --label, a rank's tag, and a progress bar that the text ran into.
_PREFIX = re.compile(
    r"(?P<source>(?: *\d+: )?(?:\[default\d+\]:)?(?:\[rank\d+\]: ?)?)"
    r"(?:.*\[[\d:]+(?:<[\d:?]+)?, [^\]]*(?:it|/s)[^\]]*\])?"
    r"(?: +\| )?"  # the margin of an ExceptionGroup
)
# Lines that say nothing of the cause, and do not show that the program went on either.
_NOISE = re.compile(
    r"""\s|$|[-=*+#│╭╰]{3}|[│╭╰]|\[\d+\]:$|[IWE]\d{4}\ [\d:.]+\ |wandb:|frame\ \#\d|Failures:|Root\ Cause\ \(
    |srun:\ (?!error)|srun:\ error:\ \S+:\ tasks?\ \d|slurmstepd:\ (?:warning|error:\ \*\*\*)
    |Set\ the\ environment\ variable\ HYDRA_FULL_ERROR|Error\ executing\ job\ with\ overrides
    |(?:Original\ )?Traceback\ \(|During\ handling\ of|The\ above\ exception|.*NCCL\ INFO|.*\dx?:\ \w*Warning:""",
    re.VERBOSE,
)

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
        (r"^ *what\(\): +(.+)", Strength.EXCEPTION),
        (r"^Exception in thread \"[^\"]*\" (.+)", Strength.EXCEPTION),
        (r"^(thread '.*panicked at .+|panic: .+|Error in .+ : .+|ERROR: LoadError: .+)", Strength.EXCEPTION),
        (r"^(\S+: \S+:\d+: .*Assertion .* failed\.)", Strength.EXCEPTION),
        (r"^(Fatal Python error: .+)", Strength.CRASH),
        (r"(?:^|: line \d+: +\d+ )(Aborted)(?:$|  | \(core)", Strength.MENTION),
        (
            r"(?:^|: line \d+: +\d+ )((?:Segmentation fault|Bus error|Illegal instruction|Floating point exception"
            r"|Killed))(?:$|  | \(core)",
            Strength.CRASH,
        ),
        (r"(CUDA error\b.+|CUDA out of memory.*)", Strength.COMMAND),
        (r"(NCCL WARN .+)", Strength.CONSEQUENCE),
        (r"^\S+: (?:line )?\d+: (.+: .+|[Ss]yntax error.+)", Strength.COMMAND),
        (r"^((?:srun|slurmstepd|[\w./-]+): error: .+)", Strength.COMMAND),
        (
            r"^(\S+: .*(?:No such file or directory|Permission denied|No space left on device|Disk quota exceeded"
            r"|No module named .+))$",
            Strength.COMMAND,
        ),
        (r"^(Could not (?:override|find|load|append) .+)", Strength.MENTION),  # Hydra, of its configuration
        (r"(?i)^(.*\b(?:\w*error|\w*exception|fatal|critical)(?::|\]| -).*)", Strength.MENTION),
    )
)
_HINT = re.compile(r"(?i)error|exception|fa(?:il|tal|ult)|critical|panic|abort|kill|what\(|cuda|nccl|illegal|not? |: ")


class _Line(NamedTuple):
    index_in_log: int
    source: str  # the prefix that tells the ranks apart, whose lines may be interleaved
    text: str
    followed_by: int  # ordinary lines


@dataclass
class _Traceback:
    """How far one source has got in printing a Python traceback."""

    place: str = ""  # of its last frame; empty outside a traceback
    is_harmless: bool = False
    last_exception: str = ""
    direct_cause: str = ""  # the first exception of a `raise ... from` chain


def find_error(lines: Sequence[str]) -> LogError | None:
    return max(_errors(_final_lines(lines)), key=lambda error: (error.strength, error.line), default=None)


def last_words(lines: Sequence[str]) -> str:
    """The last line of text that the program itself wrote; empty if there is none."""
    for line in reversed(lines):
        _, text = _split_prefix(line)
        if not _NOISE.match(text):
            return text if text.isprintable() and text != BINARY_DATA else ""
    return ""


def _split_prefix(line: str) -> tuple[str, str]:
    prefix = _PREFIX.match(line)
    assert prefix  # All of it is optional.
    return prefix["source"].strip(), line[prefix.end() :].rstrip()


def _final_lines(lines: Sequence[str]) -> list[_Line]:
    """Those within the longest reach. A line with a rank's tag is not counted, since many ranks say the same."""
    max_reach = max(_REACH.values())
    final = []
    ordinary = 0
    for index in reversed(range(len(lines))):
        source, text = _split_prefix(lines[index])
        final.append(_Line(index, source, text, ordinary))
        if not (_NOISE.match(text) or (source and _HINT.search(text))):
            ordinary += 1
        if ordinary > max_reach:
            break
    return final[::-1]


def _errors(lines: list[_Line]) -> Iterator[LogError]:
    tracebacks: dict[str, _Traceback] = {}
    for position, line in enumerate(lines):
        traceback = tracebacks.setdefault(line.source, _Traceback())
        if _is_exception(line.text, traceback):
            error = _python_error(line, lines[position + 1 : position + 4], traceback)
        else:
            _follow_traceback(line.text, traceback)
            error = _other_error(line)
        if error and error.strength > Strength.CONSEQUENCE and _CONSEQUENCE.search(error.text):
            error = error._replace(strength=Strength.CONSEQUENCE)
        if error and line.followed_by <= _REACH[error.strength]:
            yield error


def _is_exception(text: str, traceback: _Traceback) -> bool:
    return bool(_NAMED_EXCEPTION.match(text) or (traceback.place and _ANY_EXCEPTION.match(text)))


def _follow_traceback(text: str, traceback: _Traceback) -> None:
    if frame := _FRAME.match(text):
        traceback.place = f"{frame['file']}:{frame['line']}"
    elif text.startswith(_HARMLESS_TRACEBACK):
        traceback.is_harmless = True
    elif text.startswith(_DIRECT_CAUSE):
        traceback.direct_cause = traceback.direct_cause or traceback.last_exception
    elif text.startswith("During handling"):
        traceback.direct_cause = ""
    elif not _NOISE.match(text):  # Such frames were a stack that a program printed, and no exception ends them.
        traceback.place = ""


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
    return LogError(text, Strength.EXCEPTION, line.index_in_log)


def _other_error(line: _Line) -> LogError | None:
    if not _HINT.search(line.text):  # This spares most lines the patterns.
        return None
    if killed := _TORCHRUN_SIGNAL.search(line.text):
        signal = int(killed["signal"])
        strength = Strength.MENTION if signal in _SIGNALS_AFTER_AN_ERROR else Strength.CRASH
        text = f"a worker of torchrun was killed by {describe_signal(signal)}"
        return LogError(text, strength, line.index_in_log)
    if _NOISE.match(line.text) and "what():" not in line.text:
        return None
    for pattern, strength in _PATTERNS:
        if match := pattern.search(line.text):
            return LogError(match[1], strength, line.index_in_log)
    return None


def first_sentences(text: str) -> str:
    """The first two. The rest of a long message is advice, or details that differ between tasks."""
    return ". ".join(re.split(r"(?<=\w)\. (?=[A-Z])", text)[:2]).removesuffix(".")
