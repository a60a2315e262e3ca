"""As much of HTTP as a scrape needs: one small request and one response on each connection."""

import re
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

MAX_HEAD_BYTES = 16 << 10

_REQUEST_LINE = re.compile(
    rb"(?P<method>[A-Z]+) (?:https?://[^/ ]*)?(?P<path>/[!->@-~]*)(?:\?[!-~]*)? HTTP/1\.[01]\r?\n"
)
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class HttpRequest(NamedTuple):
    method: str
    path: str  # without its query
    head: bytes


class HttpResponse(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"

    def head(self) -> bytes:
        return (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\n"
            f"Content-Type: {self.content_type}\r\n"
            f"Content-Length: {len(self.body)}\r\n"
            "Allow: GET, HEAD\r\n"
            "Connection: close\r\n"
            "\r\n"
        ).encode()


Respond = Callable[[HttpResponse], None]
HttpHandler = Callable[[HttpRequest, Respond], None]  # it responds once, now or later


def text_response(status: HTTPStatus, *lines: str) -> HttpResponse:
    return HttpResponse(status, "".join(f"{line}\n" for line in lines).encode())


def parse_request(data: bytes) -> HttpRequest | HttpResponse | None:
    """The request that has come so far, or the response that refuses it, or None if more must come first."""
    line = _REQUEST_LINE.match(data)
    if not line and b"\n" in data:
        return text_response(HTTPStatus.BAD_REQUEST, "this is not a request in HTTP/1.1")
    if not line or not _END_OF_HEAD.search(data):
        if len(data) < MAX_HEAD_BYTES:
            return None
        return text_response(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, f"a request may have {MAX_HEAD_BYTES} bytes")
    if line["method"] not in (b"GET", b"HEAD"):
        return text_response(HTTPStatus.METHOD_NOT_ALLOWED, "use GET")
    return HttpRequest(line["method"].decode(), line["path"].decode(), data)
