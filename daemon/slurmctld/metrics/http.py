"""As much of HTTP as a scrape needs: one small request and one response on each connection."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

LONGEST_HEAD = 16 << 10
PLAIN = "text/plain; charset=utf-8"

_LINE = re.compile(rb"([A-Z]+) (?:https?://[^/ ]*)?(/[!->@-~]*)(?:\?[!-~]*)? HTTP/1\.[01]\r?\n")
_END = re.compile(rb"\n\r?\n")


class Request(NamedTuple):
    method: str
    path: str
    head: bytes


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    type: str = PLAIN

    def head(self) -> bytes:
        lines = [f"HTTP/1.1 {self.status.value} {self.status.phrase}", f"Content-Type: {self.type}"]
        lines += [f"Content-Length: {len(self.body)}", "Allow: GET, HEAD", "Connection: close"]
        return "\r\n".join([*lines, "", ""]).encode()


Respond = Callable[[Response], None]
Server = Callable[[Request, Respond], None]  # it responds once, now or later


def saying(status: HTTPStatus, *lines: str) -> Response:
    return Response(status, "".join(f"{line}\n" for line in lines).encode())


def read(data: bytes) -> Request | Response | None:
    """What has come so far: a request, the refusal of one, or too little to tell."""
    line = _LINE.match(data)
    if not line and b"\n" in data:
        return saying(HTTPStatus.BAD_REQUEST, "this is not a request in HTTP/1.1")
    if not line or not _END.search(data):
        too_long = saying(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, f"a request may have {LONGEST_HEAD} bytes")
        return too_long if len(data) >= LONGEST_HEAD else None
    if line[1] not in (b"GET", b"HEAD"):
        return saying(HTTPStatus.METHOD_NOT_ALLOWED, "use GET")
    return Request(line[1].decode(), line[2].decode(), data)
