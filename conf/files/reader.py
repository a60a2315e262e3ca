"""From conf files on disk to lines of `Key=Value` pairs. No other module of this package opens a file.

A file is decoded, stripped of comments, joined into logical lines at trailing backslashes, and parsed line by line with
grammar.lark. An Include line is replaced by the lines of its file. What Windows' editors, word processors and web
pages do to a file is undone, with a warning.
"""

import codecs
import glob
import os
import re
import stat
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from lark import Lark, Token, Tree, UnexpectedInput

from batchyard.conf.files.key_table import ConfLine, KeyValuePair
from batchyard.conf.files.problems import ConfReport, FilePosition, InputLimit
from batchyard.conf.files.support import WORKS
from batchyard.conf.records import Settings

MAX_INCLUDE_DEPTH = 32
MAX_LINE_LENGTH = 1 << 20  # characters, with its continuations
_BYTES_LIMIT = InputLimit(64 << 20, "bytes")
_LINES_LIMIT = InputLimit(500_000, "lines")
_FILES_LIMIT = InputLimit(20_000, "files")

_OPENING_QUOTES = ('"', "'", "\u201c", "\u2018")
_BEFORE_COMMENT = re.compile(r"(?:[^\\#]+|\\.?)*")
_ESCAPE = re.compile(r"\\(.)")
_LINE_END = re.compile(r"\r{0,4}\n|\r")
_UNUSUAL_SPACE = re.compile(r"[^\S\x00-\x7f]")
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff\x1a]")


class IncludeLine(NamedTuple):
    path: str
    position: FilePosition


class ConfReader:
    """Reads slurm.conf and the files beside it. Read slurm.conf first: its ClusterName is the `%c` of includes."""

    def __init__(self, directory: str, report: ConfReport) -> None:
        self.directory = directory
        self._report = report
        self._cluster_name = Settings().cluster_name

    def read(self, path: str) -> list[ConfLine]:
        return list(self._read_lines(path, FilePosition(path), ()))

    def read_if_present(self, name: str) -> list[ConfLine]:
        """Read a file beside slurm.conf."""
        path = os.path.join(self.directory, name)
        return self.read(path) if os.path.lexists(path) else []

    def _read_lines(self, path: str, named_at: FilePosition, including_files: tuple[str, ...]) -> Iterator[ConfLine]:
        report = self._report
        real_path = os.path.realpath(path)
        report.count_input(named_at, _FILES_LIMIT, 1)
        try:
            _check_nesting(real_path, including_files)
            data = _read_regular_file(path)
            report.count_input(named_at, _BYTES_LIMIT, len(data))
            report.count_input(named_at, _LINES_LIMIT, max(data.count(b"\n"), data.count(b"\r")))
            text = _decode(data, FilePosition(path), report)
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            report.error(named_at, f"cannot include {path}: {cause}" if including_files else f"cannot read it: {cause}")
            return
        for line in parse_lines(text, path, report):
            if isinstance(line, IncludeLine):
                report.classify(line.position, "Include", WORKS)
                for included in self._included_paths(line):
                    yield from self._read_lines(included, line.position, (*including_files, real_path))
                continue
            for pair in line:
                if pair.key.lower() == "clustername" and pair.value:
                    self._cluster_name = pair.value.lower()
            yield line

    def _included_paths(self, include: IncludeLine) -> list[str]:
        name = include.path.replace("%c", self._cluster_name)
        path = os.path.join(self.directory, name)
        is_glob = glob.escape(name) != name
        if not is_glob or os.path.lexists(path):
            return [path]
        matches = sorted(glob.glob(name, root_dir=self.directory))
        self._report.warn(include.position, f"Slurm takes no glob in Include; this one matches {len(matches)} file(s)")
        return [os.path.join(self.directory, match) for match in matches]


def read_text(path: str, report: ConfReport) -> str:
    """The text of a file with another syntax than `Key=Value`. Raises ValueError."""
    try:
        data = _read_regular_file(path)
    except OSError as error:
        raise ValueError(error.strerror) from None
    report.count_input(FilePosition(path), _BYTES_LIMIT, len(data))
    return _decode(data, FilePosition(path), report)


def read_plain_lines(path: str) -> list[tuple[FilePosition, str]]:
    """The lines of such a file, without comments. Raises ValueError."""
    lines = read_text(path, ConfReport()).splitlines()
    if len(lines) > _LINES_LIMIT.maximum:
        raise ValueError(f"it has more than {_LINES_LIMIT.maximum:,} lines")
    kept = []
    for number, line in enumerate(lines, start=1):
        content, _, _ = line.partition("#")
        if content.strip():
            kept.append((FilePosition(path, number), content.strip()))
    return kept


def _check_nesting(real_path: str, including_files: tuple[str, ...]) -> None:
    if real_path in including_files:
        raise ValueError("the includes form a cycle")
    if len(including_files) > MAX_INCLUDE_DEPTH:
        raise ValueError(f"includes nest at most {MAX_INCLUDE_DEPTH} deep")


# From bytes to text


class _Encoding(NamedTuple):
    codec: str
    description: str  # for the warning; empty for plain UTF-8


def _read_regular_file(path: str) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe or a terminal could block for ever
        raise ValueError("not a regular file")
    with open(path, "rb") as file:
        return file.read(_BYTES_LIMIT.maximum + 1)


def _decode(data: bytes, position: FilePosition, report: ConfReport) -> str:
    encoding = _detect_encoding(data)
    text = data.decode(encoding.codec, errors="replace")
    is_binary_read_as_utf16 = encoding.description == "UTF-16" and "\n" not in text and "=" not in text
    if "\0" in text or is_binary_read_as_utf16:
        raise ValueError("not a text file")
    if encoding.description:
        report.warn(position, f"read as {encoding.description}; save it as plain UTF-8")
    return text


def _detect_encoding(data: bytes) -> _Encoding:
    if data.startswith(codecs.BOM_UTF8):
        return _Encoding("utf-8-sig", "UTF-8 with a byte-order mark")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return _Encoding("utf-16", "UTF-16")
    if b"\0" in data[:2]:
        return _Encoding("utf-16-be" if data[0] == 0 else "utf-16-le", "UTF-16")
    try:
        data.decode()
    except UnicodeDecodeError:
        return _Encoding("cp1252", "Latin-1")  # its Windows superset, for the curly quotes
    return _Encoding("utf-8", "")


# From text to pairs


class _LogicalLine(NamedTuple):
    text: str
    position: FilePosition  # of its first physical line
    continuation_offsets: list[int]  # where in the text each further physical line begins

    def position_of(self, token: Token) -> FilePosition:
        if not self.continuation_offsets:
            return self.position
        lines_down = bisect_right(self.continuation_offsets, token.start_pos or 0)
        return FilePosition(self.position.path, self.position.line + lines_down)


def parse_lines(text: str, path: str, report: ConfReport) -> Iterator[IncludeLine | ConfLine]:
    for line in _logical_lines(text, path, report):
        if line.text.lstrip().startswith(_OPENING_QUOTES):
            report.error(line.position, "the line starts with a quote; put quotes only round a value")
            continue
        try:
            tree = _line_parser().parse(line.text)
        except UnexpectedInput:  # the grammar takes any other mistake as a stray word
            if line.text.lower().startswith("include"):
                report.error(line.position, "Include needs a path")
            else:
                report.error(
                    line.position, r"a quote is not closed (a # starts a comment even inside quotes: write \#)"
                )
        else:
            yield _to_include(tree, line, report) if tree.data == "include" else _to_pairs(tree, line, report)


@cache
def _line_parser() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", start="line")


def _logical_lines(text: str, path: str, report: ConfReport) -> Iterator[_LogicalLine]:
    joined = ""
    offsets: list[int] = []
    physical_lines = [*_LINE_END.split(text), ""]  # the empty line ends a continuation at the end of the file
    for number, physical in enumerate(physical_lines, start=1):
        first_number = number - len(offsets)
        if len(joined) + len(physical) > MAX_LINE_LENGTH:
            report.error(FilePosition(path, first_number), f"a line has at most {MAX_LINE_LENGTH:,} characters")
            return
        content = _clean_line(physical, FilePosition(path, number), report)
        trailing_backslashes = len(content) - len(content.rstrip("\\"))
        if trailing_backslashes % 2:  # an even number only escape each other
            joined += _ESCAPE.sub(r"\1", content[:-1])
            offsets.append(len(joined))
            continue
        joined += _ESCAPE.sub(r"\1", content)
        if joined.strip():
            yield _LogicalLine(joined, FilePosition(path, first_number), offsets)
        joined = ""
        offsets = []


def _clean_line(physical: str, position: FilePosition, report: ConfReport) -> str:
    """The line without its comment, and without what a word processor or web page slips in."""
    match = _BEFORE_COMMENT.match(physical)
    content = match[0] if match else ""
    if _UNUSUAL_SPACE.search(content):
        report.warn(position, "a no-break or other unusual space is read as a blank")
    if _INVISIBLE.search(content):
        report.warn(position, "an invisible character is ignored")
    return _INVISIBLE.sub("", content).rstrip()


def _to_include(tree: Tree[Token], line: _LogicalLine, report: ConfReport) -> IncludeLine:
    keyword, path = map(str, tree.children)
    if "=" in keyword:
        report.warn(line.position, "Include takes no '='")
    return IncludeLine(path.strip().strip('"'), line.position)


def _to_pairs(tree: Tree[Token], line: _LogicalLine, report: ConfReport) -> ConfLine:
    pairs = []
    tokens = (child for child in tree.children if isinstance(child, Token))
    for token in tokens:
        position = line.position_of(token)
        if token.type == "WORD":
            pairs.append(KeyValuePair("", str(token), position))
            continue
        key = str(token).rstrip().removesuffix("=").rstrip()
        if token.type == "LAST_KEY":
            pairs.append(KeyValuePair(key, None, position))
            continue
        value = next(tokens)
        if value.type == "BARE":
            pairs.append(KeyValuePair(key, str(value), position, detached=value.start_pos != token.end_pos))
            continue
        if not value.startswith('"'):
            report.warn(position, "curly quotes are read as straight ones")
        pairs.append(KeyValuePair(key, value[1:-1], position))
    return pairs
