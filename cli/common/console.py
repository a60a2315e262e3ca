"""A command's two output streams: results on stdout, and messages on stderr."""

import sys
from collections.abc import Iterable

from batchyard.client.views.escaping import printable


def write_lines(lines: Iterable[str]) -> None:
    """Writes results to stdout. The caller has made any text of users' printable."""
    text = "".join([f"{line}\n" for line in lines])
    if sys.stdout:
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()


class Console:
    """Writes messages to stderr, each as `PROGRAM: [LEVEL: ]TEXT` with its control characters escaped."""

    def __init__(self, program: str, verbosity: int = 0) -> None:
        self.program = program
        self.verbosity = verbosity  # -1 for --quiet, and one more for each -v

    def say_unprefixed(self, text: str) -> None:
        """Writes a line without the program's name."""
        try:
            sys.stderr.buffer.write(f"{printable(text)}\n".encode(errors="surrogateescape"))
            sys.stderr.buffer.flush()
        except (OSError, AttributeError):  # A closed stderr must not end the command, and so its job.
            pass

    def say(self, text: str, level: str = "") -> None:
        prefix = f"{self.program}: {level}" if level else self.program
        self.say_unprefixed(f"{prefix}: {text}")

    def error(self, text: str) -> None:
        self.say(text, "error")

    def warn(self, text: str) -> None:
        if self.verbosity >= 0:
            self.say(text, "warning")

    def info(self, text: str, verbosity: int = 0) -> None:
        if self.verbosity >= verbosity:
            self.say(text)
