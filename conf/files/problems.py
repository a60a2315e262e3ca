"""What is wrong with the conf files, gathered so that one run reports all of it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, NoReturn

from batchyard.conf.records import Record

Severity = Literal["error", "warning", "inert"]

_LONGEST_MESSAGE = 400
_MOST_ERRORS = 1000


class Limit(NamedTuple):
    """Of all the conf files together. An included file counts each time."""

    most: int
    what: str


class Place(NamedTuple):
    path: str = ""
    line: int = 0  # 0: the file as a whole


class Problem(Record, frozen=True):
    path: str
    line: int
    severity: Severity
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.message}" if self.line else f"{self.path}: {self.message}"


class ConfError(ValueError):
    """The conf files cannot be used. `problems` holds the errors and the warnings."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        return "\n".join(str(problem) for problem in self.problems if problem.severity == "error")


class Report:
    """Collects problems, each of them once."""

    def __init__(self) -> None:
        self._problems: dict[object, Problem] = {}
        self._errors = 0
        self._counts: dict[Limit, int] = {}
        self._end: ConfError | None = None

    def error(self, place: Place, message: str) -> None:
        if self._end:  # it was caught as any other ValueError
            raise self._end
        self._add((place, message), place, "error", message)
        self._errors += 1
        if self._errors == _MOST_ERRORS:
            self._give_up(place, f"stopping here, after {_MOST_ERRORS} errors")

    def count(self, place: Place, limit: Limit, amount: int) -> None:
        """Ends the reading once the limit is passed."""
        self._counts[limit] = self._counts.get(limit, 0) + amount
        if self._counts[limit] > limit.most:
            self._give_up(place, f"the conf files may come to at most {limit.most:,} {limit.what}")

    def warn(self, place: Place, message: str) -> None:
        self._add((place, message), place, "warning", message)

    def inert(self, place: Place, message: str) -> None:
        """Notes a setting that has no effect, only where a file first makes it."""
        self._add((place.path, message), place, "inert", message)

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

    def _add(self, identity: object, place: Place, severity: Severity, message: str) -> None:
        if len(message) > _LONGEST_MESSAGE:  # the quoted input is in the middle
            message = f"{message[: _LONGEST_MESSAGE // 2]}...{message[-_LONGEST_MESSAGE // 2 :]}"
        self._problems.setdefault(identity, Problem(place.path, place.line, severity, message))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message that names the nearest choice, or nothing if none is near."""
    from difflib import get_close_matches  # slow to import, and good input never needs it

    spellings = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(word[:_LONGEST_MESSAGE].lower(), spellings, n=1, cutoff=0.7)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
