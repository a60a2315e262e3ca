"""Makes users' text safe to show. Job names, comments and paths may hold any character."""

import re

# The C0 and C1 control characters, and the Unicode controls that reorder a line.
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str | bytes) -> str:
    """The text with its control characters escaped, so that it cannot drive a terminal or forge a line."""
    if isinstance(text, bytes):
        text = text.decode(errors="surrogateescape")
    if text.isprintable():
        return text
    return _CONTROL.sub(_escape_sequence, text)


def _escape_sequence(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"
