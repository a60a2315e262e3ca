"""Reads a batch script and its #SBATCH lines."""

import codecs
import os
import re
from collections.abc import Iterator

from batchyard.cli.common.console import Console
from batchyard.client.errors import Failure

MAX_SCRIPT = 4 << 20
MAX_DIRECTIVES = 128 << 10  # of all the lines together; the kernel allows one argument as much
_WORD_PART = re.compile(r"""\s+|#.*|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|\\(.?)|(["'])|([^\s#"'\\]+)""", re.ASCII)


def as_utf8(data: bytes) -> bytes:
    """Undoes the encodings of Windows' editors, and leaves any other bytes alone."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def read_script(path: str | None, console: Console) -> bytes:
    try:
        with open(0 if path is None else path, "rb", closefd=path is not None) as file:
            script = file.read(MAX_SCRIPT + 1)
    except OSError as error:
        raise Failure(f"Unable to open file {path or 'on standard input'}: {error.strerror}") from None
    return checked_script(script, path, console)


def checked_script(script: bytes, path: str | None, console: Console) -> bytes:
    if len(script) > MAX_SCRIPT:
        raise Failure(f"The batch script is larger than the limit of {MAX_SCRIPT >> 20} MiB")
    saved, script = script, as_utf8(script)
    mended = [] if script == saved else ["with a byte-order mark" if saved.startswith(codecs.BOM_UTF8) else "as UTF-16"]
    # A stray carriage return further down, as in a here-document, may be meant.
    if b"\r" in script.partition(b"\n")[0] or re.search(rb"(?m)^#SBATCH.*\r$", script):
        script = script.replace(b"\r\n", b"\n") if b"\n" in script else script.replace(b"\r", b"\n")
        mended.append("with DOS line breaks (CRLF)")
    if not script.strip():
        raise Failure("Batch script is empty!" if not script else "Batch script contains only whitespace!")
    if not script.startswith(b"#!"):
        raise Failure(
            "This does not look like a batch script. Its first line must name an interpreter, as in #!/bin/sh"
        )
    if b"\0" in script:
        raise Failure("The batch script contains a NUL character, so it is not text")
    if mended:
        console.warn(f"{path or 'the script'} was saved {' and '.join(mended)}; the job runs a mended copy")
    return script


def directives(script: bytes, name: str, prefix: str, console: Console | None = None) -> Iterator[tuple[int, str]]:
    """Each word of the directives, with its line. With a console, warns of those that do not count."""
    in_header, room = True, MAX_DIRECTIVES
    for number, line in enumerate(os.fsdecode(script).split("\n"), start=1):
        if prefix not in line:
            in_header = in_header and line.lstrip()[:1] in ("", "#")
        elif in_header and line.lstrip().startswith(prefix) and (room := room - len(line)) < 0:
            raise Failure(f"{name}: line {number}: the {prefix} lines pass the limit of {MAX_DIRECTIVES >> 10} KiB")
        elif in_header and line.startswith(prefix):
            yield from ((number, word) for word in _words(line.removeprefix(prefix), f"{name}: line {number}"))
        elif console and re.match(rf"\s*{prefix}\s*-", line):
            why = "is indented" if in_header else "comes after the first command"
            console.warn(f"{name}: line {number}: this {prefix} line is ignored, because it {why}")
            console = console if in_header else None  # once is enough for a script that writes other scripts
        elif not line.lstrip().startswith("#"):
            in_header = False


def _words(text: str, where: str) -> Iterator[str]:
    word: str | None = None
    for match in _WORD_PART.finditer(text):
        double, single, escaped, unmatched, plain = match.groups()
        if unmatched:
            raise Failure(f"{where}: Unmatched `{unmatched}` in [{text.strip()}]", level="fatal")
        if match.lastindex:
            quoted = double or single
            word = (word or "") + (re.sub(r"\\(.)", r"\1", quoted) if quoted else escaped or plain or "")
        elif word is not None:
            yield word
            word = None
    if word is not None:
        yield word
