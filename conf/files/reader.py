"""Conf files on disk: their encodings and their includes. This is the only module here that does I/O."""

import codecs
import glob
import os
import stat
from collections.abc import Iterator

from batchyard.conf.files import syntax
from batchyard.conf.files.keys import Pair
from batchyard.conf.files.problems import Place, Report
from batchyard.conf.records import Settings

MAX_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_FILES = 20_000


class Reader:
    """Reads slurm.conf and the files beside it. Read slurm.conf first: its ClusterName is the `%c` of includes."""

    def __init__(self, folder: str, report: Report) -> None:
        self._folder = folder
        self._report = report
        self._cluster_name = Settings().cluster_name
        self._files_read = 0

    def required(self, path: str) -> list[list[Pair]]:
        return list(self._lines(path, Place(path), ()))

    def optional(self, name: str) -> list[list[Pair]]:
        path = os.path.join(self._folder, name)
        return self.required(path) if os.path.lexists(path) else []

    def _lines(self, path: str, origin: Place, parents: tuple[str, ...]) -> Iterator[list[Pair]]:
        real = os.path.realpath(path)
        try:
            self._admit(real, parents)
            text = _decode(_read(path), Place(path), self._report)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            self._report.error(origin, f"cannot include {path}: {cause}" if parents else f"cannot read it: {cause}")
            return
        for line in syntax.parse(text, path, self._report):
            if isinstance(line, syntax.Include):
                for included in self._resolve(line):
                    yield from self._lines(included, line.place, (*parents, real))
                continue
            for pair in line:
                if pair.key.lower() == "clustername" and pair.value:
                    self._cluster_name = pair.value.lower()
            yield line

    def _admit(self, real: str, parents: tuple[str, ...]) -> None:
        self._files_read += 1
        if real in parents:
            raise ValueError("the includes form a cycle")
        if len(parents) > MAX_DEPTH or self._files_read > MAX_FILES:
            raise ValueError(f"includes nest at most {MAX_DEPTH} deep, and read at most {MAX_FILES} files")

    def _resolve(self, include: syntax.Include) -> list[str]:
        name = include.path.replace("%c", self._cluster_name)
        path = os.path.join(self._folder, name)
        if os.path.lexists(path) or glob.escape(name) == name:
            return [path]
        matches = sorted(glob.glob(name, root_dir=self._folder))
        self._report.warn(include.place, f"Slurm takes no glob in Include; this one matches {len(matches)} file(s)")
        return [os.path.join(self._folder, match) for match in matches]


def _read(path: str) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe or a terminal could block for ever
        raise ValueError("not a regular file")
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"larger than {MAX_BYTES >> 20} MiB")
    return data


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
