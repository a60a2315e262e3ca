"""What is wrong with the conf files and the class of each setting, gathered so that one run reports all of it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, NoReturn

from batchyard.conf.files.support import Label, Support
from batchyard.conf.records import Record

Severity = Literal["error", "warning"]

_LONGEST_MESSAGE = 400
_MOST_ERRORS = 1000


class Limit(NamedTuple):
    """Of all the conf files together. An included file counts each time."""

    most: int
    what: str


class Place(NamedTuple):
    path: str = ""
    line: int = 0  # 0: the file as a whole

    def __str__(self) -> str:
        return f"{self.path}:{self.line}" if self.line else self.path


class Problem(Record, frozen=True):
    path: str
    line: int
    severity: Severity
    message: str

    def __str__(self) -> str:
        return f"{Place(self.path, self.line)}: {self.message}"


class Finding(NamedTuple):
    """The class of a key, of one of its values, or of a file."""

    place: Place
    key: str  # or the name of a file
    value: str  # empty for the key as a whole
    support: Support

    @property
    def name(self) -> str:
        """As AcceptLoss lists it."""
        return f"{self.key}={self.value}" if self.value else self.key


class ConfError(ValueError):
    """The conf files cannot be used. `problems` holds the errors and the warnings."""

    def __init__(self, problems: Sequence[Problem], findings: Sequence[Finding] = ()) -> None:
        super().__init__(problems)
        self.problems = list(problems)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join(str(problem) for problem in self.problems if problem.severity == "error")


class Report:
    """Collects problems and findings, each of them once."""

    def __init__(self) -> None:
        self._problems: dict[tuple[Place, str], Problem] = {}
        self._classes: dict[tuple[Place, str], dict[str, Support]] = {}  # by place and key, and then by value
        self._errors = 0
        self._counts: dict[Limit, int] = {}
        self._end: ConfError | None = None

    def error(self, place: Place, message: str) -> None:
        if self._end:  # it was caught as any other ValueError
            raise self._end
        self._add(place, "error", message)
        self._errors += 1
        if self._errors == _MOST_ERRORS:
            self._give_up(place, f"stopping here, after {_MOST_ERRORS} errors")

    def count(self, place: Place, limit: Limit, amount: int) -> None:
        """Ends the reading once the limit is passed."""
        self._counts[limit] = self._counts.get(limit, 0) + amount
        if self._counts[limit] > limit.most:
            self._give_up(place, f"the conf files may come to at most {limit.most:,} {limit.what}")

    def warn(self, place: Place, message: str) -> None:
        self._add(place, "warning", message)

    def classify(self, place: Place, key: str, support: Support, value: str = "") -> None:
        """A later call for the same value replaces an earlier one."""
        self._classes.setdefault((place, key), {})[_shortened(value)] = support

    def forget(self, place: Place, key: str) -> None:
        """Drops the classes of a key and all its values."""
        self._classes.pop((place, key), None)

    def findings(self) -> list[Finding]:
        return [
            Finding(place, key, value, support)
            for (place, key), by_value in sorted(self._classes.items(), key=lambda item: item[0][0])
            for value, support in by_value.items()
        ]

    def refusals(self) -> list[str]:
        """The errors and the losses, for a line that comes from a command and so cannot be accepted."""
        losses = (found for found in self.findings() if found.support.label is Label.LOSS)
        errors = [error.message for error in self.of("error")]
        return errors + [f"{found.name} is not supported: {found.support.why}" for found in losses]

    @contextmanager
    def catching(self, place: Place) -> Iterator[None]:
        """Turns a ValueError into an error at this place."""
        try:
            yield
        except ValueError as error:
            self.error(place, str(error))

    def of(self, *severities: Severity) -> list[Problem]:
        chosen = (problem for problem in self._problems.values() if problem.severity in severities)
        return sorted(chosen, key=lambda problem: (problem.path, problem.line))

    def _give_up(self, place: Place, message: str) -> NoReturn:
        self._end = ConfError([*self.of("error", "warning"), Problem(place.path, place.line, "error", message)])
        raise self._end

    def _add(self, place: Place, severity: Severity, message: str) -> None:
        self._problems.setdefault((place, message), Problem(place.path, place.line, severity, _shortened(message)))


def _shortened(text: str) -> str:
    """The quoted input is in the middle of a message."""
    if len(text) <= _LONGEST_MESSAGE:
        return text
    return f"{text[: _LONGEST_MESSAGE // 2]}...{text[-_LONGEST_MESSAGE // 2 :]}"


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message that names the nearest choice, or nothing if none is near."""
    from difflib import get_close_matches  # slow to import, and good input never needs it

    spellings = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word[:_LONGEST_MESSAGE].lower(), spellings, n=1, cutoff=0.7)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
