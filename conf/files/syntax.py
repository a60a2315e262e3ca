"""The text of one conf file, as lines of `Key=Value` pairs."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from lark import Lark, Token, Tree, UnexpectedInput

from batchyard.conf.files.keys import Pair
from batchyard.conf.files.problems import Place, Report

MAX_LINE = 1 << 20  # characters, with its continuations

_QUOTES = ('"', "'", "\u201c", "\u2018")
_CODE = re.compile(r"(?:[^\\#]+|\\.?)*")
_ESCAPE = re.compile(r"\\(.)")
_LINE_END = re.compile(r"\r{0,4}\n|\r")
_ODD_BLANK = re.compile(r"[^\S\x00-\x7f]")
_INVISIBLE = re.compile("[\u200b-\u200f\u2060\ufeff\x1a]")


class Include(NamedTuple):
    path: str
    place: Place


class _Line(NamedTuple):
    text: str
    place: Place
    joints: list[int]  # where in the text each continuation begins

    def place_of(self, token: Token) -> Place:
        if not self.joints:
            return self.place
        return Place(self.place.path, self.place.line + bisect_right(self.joints, token.start_pos or 0))


def parse(text: str, path: str, report: Report) -> Iterator[Include | list[Pair]]:
    for line in _logical_lines(text, path, report):
        if line.text.lstrip().startswith(_QUOTES):
            report.error(line.place, "the line starts with a quote; put quotes only round a value")
            continue
        try:
            tree = _parser().parse(line.text)
        except UnexpectedInput:
            unclosed = r"a quote is not closed (a # starts a comment even inside quotes: write \#)"
            report.error(line.place, "Include needs a path" if line.text.lower().startswith("include") else unclosed)
        else:
            yield _include(tree, line, report) if tree.data == "include" else _pairs(tree, line, report)


@cache
def _parser() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", start="line")


def _logical_lines(text: str, path: str, report: Report) -> Iterator[_Line]:
    joined, joints = "", list[int]()
    for number, physical in enumerate([*_LINE_END.split(text), ""], 1):
        if len(joined) + len(physical) > MAX_LINE:
            report.error(Place(path, number - len(joints)), f"a line has at most {MAX_LINE:,} characters")
            return
        code = _code(physical, Place(path, number), report)
        if (len(code) - len(code.rstrip("\\"))) % 2:
            joined += _ESCAPE.sub(r"\1", code[:-1])
            joints.append(len(joined))
            continue
        joined += _ESCAPE.sub(r"\1", code)
        if joined.strip():
            yield _Line(joined, Place(path, number - len(joints)), joints)
        joined, joints = "", []


def _code(physical: str, place: Place, report: Report) -> str:
    """The line without its comment, and without what a word processor or web page slips in."""
    match = _CODE.match(physical)
    code = match[0] if match else ""
    if _ODD_BLANK.search(code):
        report.warn(place, "a no-break or other unusual space is read as a blank")
    if _INVISIBLE.search(code):
        report.warn(place, "an invisible character is ignored")
    return _INVISIBLE.sub("", code).rstrip()


def _include(tree: Tree[Token], line: _Line, report: Report) -> Include:
    keyword, path = map(str, tree.children)
    if "=" in keyword:
        report.warn(line.place, "Include takes no '='")
    return Include(path.strip().strip('"'), line.place)


def _pairs(tree: Tree[Token], line: _Line, report: Report) -> list[Pair]:
    pairs = []
    tokens = (child for child in tree.children if isinstance(child, Token))
    for token in tokens:
        place = line.place_of(token)
        key = token[:].rstrip().removesuffix("=").rstrip()
        if token.type == "WORD":
            pairs.append(Pair("", str(token), place))
        elif token.type == "LAST_KEY":
            pairs.append(Pair(key, None, place))
        elif (value := next(tokens)).type == "BARE":
            pairs.append(Pair(key, str(value), place, detached=value.start_pos != token.end_pos))
        else:
            if value[0] != '"':
                report.warn(place, "curly quotes are read as straight ones")
            pairs.append(Pair(key, value[1:-1], place))
    return pairs
