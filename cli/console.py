"""A command's two output streams."""

import re
import sys
from collections.abc import Iterable

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # the last ones reorder a line


def printable(text: str | bytes) -> str:
    """Users' text with its control characters spelt out, so that it cannot drive a terminal or forge a line."""
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    return text if text.isprintable() else _CONTROL.sub(lambda match: _spelt(ord(match[0])), text)


def _spelt(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def write_lines(lines: Iterable[str]) -> None:
    text = "".join([f"{line}\n" for line in lines])
    if sys.stdout:
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()


class Console:
    """Messages on stderr. Verbosity is -1 for --quiet, and one more for each -v."""

    def __init__(self, program: str, verbosity: int = 0) -> None:
        self.program, self.verbosity = program, verbosity

    def bare(self, text: str) -> None:
        """A line without the program's name."""
        try:
            sys.stderr.buffer.write(f"{printable(text)}\n".encode(errors="surrogateescape"))
            sys.stderr.buffer.flush()
        except (OSError, AttributeError):  # nobody is listening, which must not cost a job
            pass

    def say(self, text: str, level: str = "") -> None:
        self.bare(f"{self.program}: {level}: {text}" if level else f"{self.program}: {text}")

    def error(self, text: str) -> None:
        self.say(text, "error")

    def warn(self, text: str) -> None:
        if self.verbosity >= 0:
            self.say(text, "warning")

    def info(self, text: str, verbosity: int = 0) -> None:
        if self.verbosity >= verbosity:
            self.say(text)
