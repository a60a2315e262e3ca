"""A batch script: reading it, repairing what other systems' editors did to it, and the options in its directives.

As in Slurm, a directive counts only if it starts its line and stands in the header, which is the comments and blank
lines before the first command. The words of all directives form one command line, so a value may be on the next line.
"""

import codecs
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from batchyard.client.errors import Failure
from batchyard.client.options import BAD_OPTION_STATUS, CommandLine, OptionTable, OptionValues, Warn
from batchyard.client.submit.components import check_count
from batchyard.client.submit.context import SubmitContext
from batchyard.client.submit.foreign_directives import TRANSLATORS
from batchyard.client.submit.lookalikes import lookalike_advice

MAX_SCRIPT = 4 << 20  # bytes
MAX_DIRECTIVES = 128 << 10  # for all the lines together; the kernel allows one argument as much
_COMPONENT_SEPARATORS = ("hetjob", "packjob")

# One piece of a directive. Blanks and comments, which have no named group, separate words.
_DIRECTIVE_TOKEN = re.compile(
    r"\s+|#.*"
    r'|"(?P<double_quoted>(?:\\.|[^"\\])*)"'
    r"|'(?P<single_quoted>(?:\\.|[^'\\])*)'"
    r"|\\(?P<escaped>.?)"
    r"""|(?P<unmatched_quote>["'])"""
    r"""|(?P<plain>[^\s#"'\\]+)""",
    re.ASCII,
)


class DirectiveWord(NamedTuple):
    line: int
    text: str


def read_script(file: str | int, name: str) -> bytes:
    """Read a path or an open descriptor, up to just past the limit. `name` is for the error message."""
    try:
        with open(file, "rb", closefd=isinstance(file, str)) as stream:
            return stream.read(MAX_SCRIPT + 1)
    except OSError as error:
        raise Failure(f"Unable to open file {name}: {error.strerror}") from None


def as_utf8(data: bytes) -> bytes:
    """Undo the encodings of Windows' editors, and leave any other bytes alone."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def normalize_script(saved: bytes, name: str, warn: Warn) -> bytes:
    """The script as UTF-8 with Unix line breaks. Anything that is not a batch script is refused."""
    if len(saved) > MAX_SCRIPT:
        raise Failure(f"The batch script is larger than the limit of {MAX_SCRIPT >> 20} MiB")
    repairs = []
    script = as_utf8(saved)
    if script != saved:
        repairs.append("with a byte-order mark" if saved.startswith(codecs.BOM_UTF8) else "as UTF-16")
    if _has_dos_line_breaks(script):
        script = script.replace(b"\r\n", b"\n") if b"\n" in script else script.replace(b"\r", b"\n")
        repairs.append("with DOS line breaks (CRLF)")

    if not script:
        raise Failure("Batch script is empty!")
    if not script.strip():
        raise Failure("Batch script contains only whitespace!")
    if not script.startswith(b"#!"):
        raise Failure(
            "This does not look like a batch script. Its first line must name an interpreter, as in #!/bin/sh"
        )
    if b"\0" in script:
        raise Failure("The batch script contains a NUL character, so it is not text")
    if repairs:
        warn(f"{name} was saved {' and '.join(repairs)}; the job runs a mended copy")
    return script


def _has_dos_line_breaks(script: bytes) -> bool:
    """Only the first line and the directives tell: a carriage return elsewhere, as in a here-document, may be meant."""
    first_line, _, _ = script.partition(b"\n")
    return b"\r" in first_line or bool(re.search(rb"(?m)^#SBATCH.*\r$", script))


def read_directives(
    table: OptionTable, script: bytes, name: str, context: SubmitContext, ignore_foreign: bool
) -> list[OptionValues]:
    """The options that a script gives each of its components. #SBATCH lines beat those of other schedulers."""
    words = list(directive_words(script, name, "#SBATCH", context.warn))
    first, *later = _scan_components(table, words, name, context)
    if not (ignore_foreign or "ignore-pbs" in first):
        first = _with_foreign_directives(table, script, name, context, first)
    return [first, *later]


def _with_foreign_directives(
    table: OptionTable, script: bytes, name: str, context: SubmitContext, values: OptionValues
) -> OptionValues:
    for prefix, translate in TRANSLATORS.items():
        if prefix.encode() not in script:
            continue
        foreign_words = [word.text for word in directive_words(script, name, prefix)]
        try:
            values = table.scan(translate(foreign_words, context.warn), context).values | values
        except Failure as failure:
            raise Failure(f"{failure.lines[0]} ({name}: from a {prefix} line, which --ignore-pbs skips)") from None
    return values


def _scan_components(
    table: OptionTable, words: list[DirectiveWord], name: str, context: SubmitContext
) -> list[OptionValues]:
    """The options end at the first operand, which must be the word that begins the next component."""
    components = []
    while True:
        values, operands = _scan_words(table, words, name, context)
        components.append(values)
        check_count(components)
        if not operands:
            return components
        stray, *words = words[-len(operands) :]
        if stray.text.lower() not in _COMPONENT_SEPARATORS:
            message = f"Invalid directive found in batch script: {stray.text} ({_describe_location(stray, name)})"
            raise Failure(message, status=BAD_OPTION_STATUS)


def _scan_words(table: OptionTable, words: list[DirectiveWord], name: str, context: SubmitContext) -> CommandLine:
    """Scan the words as a command line. An error names the line of the word at fault."""
    scanned: list[DirectiveWord] = []

    def feed_scanner() -> Iterator[str]:
        for word in words:
            scanned.append(word)
            yield word.text

    try:
        return table.scan(feed_scanner(), context)
    except Failure as failure:
        failure.lines[0] += f" ({_describe_location(scanned[-1], name)})"
        raise


def _describe_location(word: DirectiveWord, name: str) -> str:
    location = f"{name}: line {word.line}"
    advice = lookalike_advice(word.text)
    return f"{location}; {advice}" if advice else location


def directive_words(script: bytes, name: str, prefix: str, warn: Warn | None = None) -> Iterator[DirectiveWord]:
    """The words of the directives that count. `warn` is told of lines that look like directives but do not count."""
    in_header = True
    total_length = 0
    for number, line in enumerate(os.fsdecode(script).split("\n"), start=1):
        unindented = line.lstrip()
        if unindented and not unindented.startswith("#"):
            in_header = False
        if not unindented.startswith(prefix):
            continue
        location = f"{name}: line {number}"
        if in_header:
            total_length += len(line)
            if total_length > MAX_DIRECTIVES:
                raise Failure(f"{location}: the {prefix} lines pass the limit of {MAX_DIRECTIVES >> 10} KiB")
        if in_header and line.startswith(prefix):
            for text in _split_directive(line.removeprefix(prefix), location):
                yield DirectiveWord(number, text)
        elif warn and unindented.removeprefix(prefix).lstrip().startswith("-"):
            reason = "is indented" if in_header else "comes after the first command"
            warn(f"{location}: this {prefix} line is ignored, because it {reason}")
            if not in_header:
                return  # one warning is enough for a script that writes other scripts


def _split_directive(text: str, location: str) -> Iterator[str]:
    """Split at blanks, with quotes and backslashes as in a shell, but with no expansion."""
    pieces: list[str] = []  # of the current word
    for token in _DIRECTIVE_TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "unmatched_quote":
            raise Failure(f"{location}: Unmatched `{token[kind]}` in [{text.strip()}]", level="fatal")
        if kind in ("double_quoted", "single_quoted"):
            pieces.append(re.sub(r"\\(.)", r"\1", token[kind]))
        elif kind:
            pieces.append(token[kind])
        elif pieces:
            yield "".join(pieces)
            pieces = []
    if pieces:
        yield "".join(pieces)
