"""The file of --multi-prog: a line for each group of tasks, with their program and its arguments.

A line starts with a list of ranks, or with `*` for all the ranks that no earlier line has. In its other words, `%t`
stands for the task's rank, and `%o` for its offset among the line's ranks.
"""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from batchyard.client.errors import Failure
from batchyard.client.submit.script import as_utf8
from batchyard.conf.values import ranges

_MAX_FILE = 1 << 20  # bytes
# Single quotes and backslashes protect blanks and %t. As in Slurm, double quotes are ordinary characters.
_WORD = re.compile(r"(?:'[^']*'|\\.|\S)+", re.ASCII)
_QUOTED_OR_PLACEHOLDER = re.compile(r"'(?P<quoted>[^']*)'|\\(?P<escaped>.)|%[to]")


class _ProgramLine(NamedTuple):
    ranks: ranges.Ranges | None  # None for `*`
    words: list[str]  # with their quotes and placeholders


class MultiProg:
    def __init__(self, path: str, extra_arguments: list[str]) -> None:
        self._path = path
        self._extra_arguments = extra_arguments  # from srun's command line, for every program
        self._lines: list[_ProgramLine] = []
        for number, text in self._read_lines():
            try:
                if line := _parse_line(text):
                    self._lines.append(line)
            except ValueError as error:
                raise self._invalid_file(f"line {number}: {error}") from None

    @property
    def ntasks(self) -> int:
        """The count of tasks that the file implies; 0 if a `*` leaves that open."""
        count = 0
        for line in self._lines:
            if line.ranks is None:
                return 0
            count = max(count, ranges.highest(line.ranks) + 1)
        return count

    def commands(self, ntasks: int) -> tuple[tuple[bytes, ...], ...]:
        """The command of each task, by rank."""
        by_rank: dict[int, tuple[bytes, ...]] = {}
        for line in self._lines:
            if line.ranks is None:
                line_ranks = [rank for rank in range(ntasks) if rank not in by_rank]
            else:
                line_ranks = [rank for rank in range(ntasks) if ranges.contains(line.ranks, rank)]
            for offset, rank in enumerate(line_ranks):
                if rank in by_rank:
                    raise self._invalid_file(f"task {rank} has two programs")
                words = [_expand_word(word, rank, offset) for word in line.words]
                by_rank[rank] = tuple(map(os.fsencode, words + self._extra_arguments))
        for rank in range(ntasks):
            if rank not in by_rank:
                raise self._invalid_file(f"No executable program specified for task {rank}")
        return tuple(by_rank[rank] for rank in range(ntasks))

    def _read_lines(self) -> Iterator[tuple[int, str]]:
        """The number and text of each line that is not a comment, joined with its continuations."""
        with open(self._path, "rb") as file:
            data = file.read(_MAX_FILE + 1)
        if len(data) > _MAX_FILE:
            raise self._invalid_file(f"it is larger than {_MAX_FILE >> 20} MiB")
        data = as_utf8(data)
        if b"\0" in data:
            raise self._invalid_file("it is not text")
        continued = ""
        lines = [*data.splitlines(), b""]  # the empty line ends a continuation at the end of the file
        for number, line in enumerate(map(os.fsdecode, lines), start=1):
            if line.lstrip().startswith("#"):
                continue
            if line.endswith("\\"):
                continued += line.removesuffix("\\")
            else:
                yield number, continued + line
                continued = ""

    def _invalid_file(self, cause: str) -> Failure:
        return Failure(f"Configuration file {self._path} invalid: {cause}")


def _parse_line(text: str) -> _ProgramLine | None:
    words = _WORD.findall(text)
    if not words:
        return None
    rank_list, *command = words
    if not command:
        raise ValueError("it names no program")
    if "'" in _QUOTED_OR_PLACEHOLDER.sub("", text):
        raise ValueError("a quote is not closed")
    return _ProgramLine(None if rank_list == "*" else ranges.parse_ranges(rank_list), command)


def _expand_word(word: str, rank: int, offset: int) -> str:
    placeholders = {"%t": str(rank), "%o": str(offset)}

    def expand(match: re.Match[str]) -> str:
        return match[match.lastgroup] if match.lastgroup else placeholders[match[0]]

    return _QUOTED_OR_PLACEHOLDER.sub(expand, word)
