"""What is wrong with the conf files, and the support level of each setting, gathered so that one run reports it all."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, NoReturn

from batchyard.conf.files.support import Support
from batchyard.conf.records import Record

Severity = Literal["error", "warning"]

_MAX_MESSAGE_LENGTH = 400
_MAX_ERRORS = 1000


class InputLimit(NamedTuple):
    """A limit on all the conf files together. An included file counts each time."""

    maximum: int
    unit: str


class FilePosition(NamedTuple):
    path: str = ""
    line: int = 0  # 0 is the file as a whole

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path


class ConfProblem(Record, frozen=True):
    path: str
    line: int
    severity: Severity
    message: str

    def __str__(self) -> str:
        return f"{FilePosition(self.path, self.line)}: {self.message}"


class SupportFinding(NamedTuple):
    """The support level of a key, of one of its values, or of a file."""

    position: FilePosition
    key: str  # or the name of a file
    value: str  # empty for the key as a whole
    support: Support

    @property
    def name(self) -> str:
        """As AcceptLoss lists it."""
        return f"{self.key}={self.value}" if self.value else self.key

    def describe_loss(self) -> str:
        return f"{self.name} is not supported: {self.support.reason}"


class ConfError(ValueError):
    """The conf files cannot be used. `problems` holds the errors and the warnings."""

    def __init__(self, problems: Sequence[ConfProblem], findings: Sequence[SupportFinding] = ()) -> None:
        super().__init__(problems)
        self.problems = list(problems)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(str(problem) for problem in self.problems if problem.severity == "error")


class _KeyOccurrence(NamedTuple):
    position: FilePosition
    key: str


class ConfReport:
    """Collects problems and findings, each of them once. It raises ConfError only to end a reading that is hopeless."""

    def __init__(self) -> None:
        self._problems: dict[tuple[FilePosition, str], ConfProblem] = {}  # by position and full message
        self._support: dict[_KeyOccurrence, dict[str, Support]] = {}  # and then by value
        self._error_count = 0
        self._input_totals: dict[InputLimit, int] = {}
        self._fatal_error: ConfError | None = None

    def error(self, position: FilePosition, message: str) -> None:
        if self._fatal_error:  # it is a ValueError, so a caller has caught it and is reporting it as an ordinary one
            raise self._fatal_error
        self._add_problem(position, "error", message)
        self._error_count += 1
        if self._error_count == _MAX_ERRORS:
            self._abort(position, f"stopping here, after {_MAX_ERRORS} errors")

    def warn(self, position: FilePosition, message: str) -> None:
        self._add_problem(position, "warning", message)

    @contextmanager
    def catching(self, position: FilePosition) -> Iterator[None]:
        """Turn a ValueError into an error at this position."""
        try:
            yield
        except ValueError as error:
            self.error(position, str(error))

    def count_input(self, position: FilePosition, limit: InputLimit, amount: int) -> None:
        """End the reading once the limit is passed."""
        self._input_totals[limit] = self._input_totals.get(limit, 0) + amount
        if self._input_totals[limit] > limit.maximum:
            self._abort(position, f"the conf files may come to at most {limit.maximum:,} {limit.unit}")

    def classify(self, position: FilePosition, key: str, support: Support, value: str = "") -> None:
        """A later call for the same value replaces an earlier one."""
        self._support.setdefault(_KeyOccurrence(position, key), {})[_shortened(value)] = support

    def drop_findings(self, position: FilePosition, key: str) -> None:
        """Forget the support levels of a key and all its values."""
        self._support.pop(_KeyOccurrence(position, key), None)

    def findings(self) -> list[SupportFinding]:
        return [
            SupportFinding(occurrence.position, occurrence.key, value, support)
            for occurrence in sorted(self._support, key=lambda occurrence: occurrence.position)
            for value, support in self._support[occurrence].items()
        ]

    def problems(self) -> list[ConfProblem]:
        return sorted(self._problems.values(), key=lambda problem: (problem.path, problem.line))

    def errors(self) -> list[ConfProblem]:
        return [problem for problem in self.problems() if problem.severity == "error"]

    def raise_on_error_or_loss(self) -> None:
        """For a line that comes from a command, where no AcceptLoss can apply. Raises ValueError."""
        messages = [error.message for error in self.errors()]
        messages += [finding.describe_loss() for finding in self.findings() if finding.support.is_loss]
        if messages:
            raise ValueError("; ".join(messages))

    def _abort(self, position: FilePosition, message: str) -> NoReturn:
        self._fatal_error = ConfError([*self.problems(), ConfProblem(position.path, position.line, "error", message)])
        raise self._fatal_error

    def _add_problem(self, position: FilePosition, severity: Severity, message: str) -> None:
        problem = ConfProblem(position.path, position.line, severity, _shortened(message))
        self._problems.setdefault((position, message), problem)


def _shortened(text: str) -> str:
    """Cut the middle out, which is where a message quotes its input."""
    if len(text) <= _MAX_MESSAGE_LENGTH:
        return text
    half = _MAX_MESSAGE_LENGTH // 2
    return f"{text[:half]}...{text[-half:]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message that names the nearest choice, or nothing if none is near."""
    from difflib import get_close_matches  # slow to import, and good input never needs it

    spellings = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word[:_MAX_MESSAGE_LENGTH].lower(), spellings, n=1, cutoff=0.7)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
