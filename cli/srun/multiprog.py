"""The file of --multi-prog: a line for each group of tasks, with their program and its arguments."""

import os
import re
from collections.abc import Iterator

from batchyard.client.errors import Failure
from batchyard.client.submit.directives.script import as_utf8
from batchyard.conf.values import ranges

_MAX_FILE = 1 << 20
# Single quotes and backslashes protect blanks and %t. As in Slurm, double quotes are ordinary characters.
_WORD = re.compile(r"(?:'[^']*'|\\.|\S)+", re.ASCII)
_SPECIAL = re.compile(r"'([^']*)'|\\(.)|%[to]")


class MultiProg:
    def __init__(self, path: str, extra: list[str]) -> None:
        self._path, self._extra = path, extra
        self._lines: list[tuple[ranges.Ranges | None, list[str]]] = []
        for number, line in self._read():
            try:
                if words := _WORD.findall(line):
                    if len(words) < 2:
                        raise ValueError("it names no program")
                    if "'" in _SPECIAL.sub("", line):
                        raise ValueError("a quote is not closed")
                    self._lines.append((None if words[0] == "*" else ranges.parse_ranges(words[0]), words[1:]))
            except ValueError as error:
                raise self._invalid(f"line {number}: {error}") from None

    @property
    def ntasks(self) -> int:
        """The count that the file implies; 0 if it leaves that open."""
        tasks = [each for each, _ in self._lines]
        return 0 if None in tasks else max((each[-1][1] + 1 for each in tasks if each), default=0)

    def commands(self, ntasks: int) -> tuple[tuple[bytes, ...], ...]:
        chosen: dict[int, tuple[bytes, ...]] = {}
        for tasks, words in self._lines:
            listed = (rank for rank in range(ntasks) if (ranges.contains(tasks, rank) if tasks else rank not in chosen))
            for offset, rank in enumerate(list(listed)):
                if rank in chosen:
                    raise self._invalid(f"task {rank} has two programs")
                filled = [_fill(word, rank, offset) for word in words]
                chosen[rank] = tuple(map(os.fsencode, filled + self._extra))
        if missing := [rank for rank in range(ntasks) if rank not in chosen]:
            raise self._invalid(f"No executable program specified for task {missing[0]}")
        return tuple(chosen[rank] for rank in range(ntasks))

    def _read(self) -> Iterator[tuple[int, str]]:
        """The lines that are no comments, each joined with its continuations."""
        with open(self._path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
        if len(data) > _MAX_FILE:
            raise self._invalid(f"it is larger than {_MAX_FILE >> 20} MiB")
        if b"\0" in (data := as_utf8(data)):
            raise self._invalid("it is not text")
        start = ""
        for number, line in enumerate(map(os.fsdecode, [*data.splitlines(), b""]), start=1):
            if line.lstrip().startswith("#"):
                continue
            if line.endswith("\\"):
                start += line[:-1]
            else:
                yield number, start + line
                start = ""

    def _invalid(self, cause: str) -> Failure:
        return Failure(f"Configuration file {self._path} invalid: {cause}")


def _fill(word: str, rank: int, offset: int) -> str:
    numbers = {"%t": str(rank), "%o": str(offset)}
    return _SPECIAL.sub(lambda match: numbers.get(match[0]) or match[1] or match[2] or "", word)
