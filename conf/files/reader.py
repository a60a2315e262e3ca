"""Conf files on disk: their encodings and their includes. No other module here opens a file."""

import codecs
import glob
import os
import stat
from collections.abc import Iterator

from batchyard.conf.files import syntax
from batchyard.conf.files.keys import Pair
from batchyard.conf.files.problems import Limit, Place, Report
from batchyard.conf.files.support import WORKS
from batchyard.conf.records import Settings

MAX_DEPTH = 32
_BYTES, _LINES, _FILES = Limit(64 << 20, "bytes"), Limit(500_000, "lines"), Limit(20_000, "files")


class Reader:
    """Reads slurm.conf and the files beside it. Read slurm.conf first: its ClusterName is the `%c` of includes."""

    def __init__(self, folder: str, report: Report) -> None:
        self._folder = folder
        self._report = report
        self._cluster_name = Settings().cluster_name

    def required(self, path: str) -> list[list[Pair]]:
        return list(self._lines(path, Place(path), ()))

    def optional(self, name: str) -> list[list[Pair]]:
        path = os.path.join(self._folder, name)
        return self.required(path) if os.path.lexists(path) else []

    def _lines(self, path: str, origin: Place, parents: tuple[str, ...]) -> Iterator[list[Pair]]:
        real = os.path.realpath(path)
        self._report.count(origin, _FILES, 1)
        try:
            _check_nesting(real, parents)
            data = _read(path)
            self._report.count(origin, _BYTES, len(data))
            self._report.count(origin, _LINES, max(data.count(b"\n"), data.count(b"\r")))
            text = _decode(data, Place(path), self._report)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            self._report.error(origin, f"cannot include {path}: {cause}" if parents else f"cannot read it: {cause}")
            return
        for line in syntax.parse(text, path, self._report):
            if isinstance(line, syntax.Include):
                self._report.classify(line.place, "Include", WORKS)
                for included in self._resolve(line):
                    yield from self._lines(included, line.place, (*parents, real))
                continue
            for pair in line:
                if pair.key.lower() == "clustername" and pair.value:
                    self._cluster_name = pair.value.lower()
            yield line

    def _resolve(self, include: syntax.Include) -> list[str]:
        name = include.path.replace("%c", self._cluster_name)
        path = os.path.join(self._folder, name)
        if os.path.lexists(path) or glob.escape(name) == name:
            return [path]
        matches = sorted(glob.glob(name, root_dir=self._folder))
        self._report.warn(include.place, f"Slurm takes no glob in Include; this one matches {len(matches)} file(s)")
        return [os.path.join(self._folder, match) for match in matches]


def plain_lines(path: str) -> list[tuple[Place, str]]:
    """The lines of a file with another syntax than `Key=Value`, without comments. Raises ValueError."""
    try:
        text = _decode(_read(path), Place(path), Report())
    except OSError as error:
        raise ValueError(error.strerror) from None
    lines = text.splitlines()
    if len(lines) > _LINES.most:
        raise ValueError(f"it has more than {_LINES.most:,} lines")
    uncommented = (line.partition("#")[0].strip() for line in lines)
    return [(Place(path, number), line) for number, line in enumerate(uncommented, 1) if line]


def _check_nesting(real: str, parents: tuple[str, ...]) -> None:
    if real in parents:
        raise ValueError("the includes form a cycle")
    if len(parents) > MAX_DEPTH:
        raise ValueError(f"includes nest at most {MAX_DEPTH} deep")


def _read(path: str) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe or a terminal could block for ever
        raise ValueError("not a regular file")
    with open(path, "rb") as file:
        return file.read(_BYTES.most + 1)


def _decode(data: bytes, place: Place, report: Report) -> str:
    encoding, name = _encoding(data)
    text = data.decode(encoding, errors="replace")
    if "\0" in text or ("UTF-16" in name and "\n" not in text and "=" not in text):
        raise ValueError("not a text file")
    if name:
        report.warn(place, f"read as {name}; save it as plain UTF-8")
    return text


def _encoding(data: bytes) -> tuple[str, str]:
    """The codec, and its name for people unless it is plain UTF-8."""
    if data.startswith(codecs.BOM_UTF8):
        return "utf-8-sig", "UTF-8 with a byte-order mark"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16", "UTF-16"
    if b"\0" in data[:2]:
        return "utf-16-be" if data[0] == 0 else "utf-16-le", "UTF-16"
    try:
        data.decode()
    except UnicodeDecodeError:
        return "cp1252", "Latin-1"  # its Windows superset, for the curly quotes
    return "utf-8", ""
