"""The file of --multi-prog: a line for each group of tasks, with their program and its arguments."""

import os
import re
import shlex

from batchyard.cli.console import Failure
from batchyard.conf import ranges

_MAX_FILE = 1 << 20


class MultiProg:
    def __init__(self, path: str, extra: list[str]) -> None:
        self._path, self._extra = path, extra
        with open(path, "rb") as file:
            text = os.fsdecode(file.read(_MAX_FILE)).removeprefix("\ufeff").replace("\r\n", "\n")
        self._lines: list[tuple[ranges.Ranges | None, list[str]]] = []
        for line in re.sub(r"(?m)^#.*", "", text).replace("\\\n", "").splitlines():
            try:
                if words := shlex.split(line):
                    if len(words) < 2:
                        raise ValueError("it names no program")
                    self._lines.append((None if words[0] == "*" else ranges.parse_ranges(words[0]), words[1:]))
            except ValueError as error:
                raise self._invalid(f"'{line}': {error}") from None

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
                filled = [word.replace("%t", str(rank)).replace("%o", str(offset)) for word in words]
                chosen[rank] = tuple(map(os.fsencode, filled + self._extra))
        if missing := [rank for rank in range(ntasks) if rank not in chosen]:
            raise self._invalid(f"No executable program specified for task {missing[0]}")
        return tuple(chosen[rank] for rank in range(ntasks))

    def _invalid(self, cause: str) -> Failure:
        return Failure(f"Configuration file {self._path} invalid: {cause}")
