"""--notify: checks its URLs, packs them into a payload, and keeps them out of what other users can read."""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache

import msgspec

from batchyard.client.errors import Failure
from batchyard.sched.model.summary import NotifyTargets

MAX_URLS = 10

_CHECKER = (sys.executable, "-I", "-X", "utf8", "-m", "batchyard.cli.summarize", "check")
# The sender gets these of the submitter's variables, in either case of letters, and no others.
_NETWORK_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "requests_ca_bundle", "ssl_cert_file")
_OPTION_WITH_URL = re.compile(r"(--notify[= ]+)\S+")
_HIDDEN = "(hidden)"


def parse_url(text: str) -> tuple[str]:
    """A tuple, since the option may be repeated. A URL may have commas, and so is never split."""
    if not text.isprintable():
        raise ValueError("a URL has only printable characters")
    return (text,)


def pack_targets(urls: Sequence[str], environ: Mapping[str, str]) -> bytes:
    """The `notify` blob of a payload."""
    if len(urls) > MAX_URLS:
        raise Failure(f"--notify takes at most {MAX_URLS} URLs")
    _check_urls(tuple(urls))
    variables = {
        name: value for name, value in environ.items() if name.lower() in _NETWORK_VARIABLES and value.isprintable()
    }
    return msgspec.json.encode(NotifyTargets(tuple(urls), variables))


@cache
def _check_urls(urls: tuple[str, ...]) -> None:
    """A mistake would else show only as a message that never comes. Apprise is large, so another process loads it."""
    import subprocess  # slow to import, and few jobs have the option

    done = subprocess.run(_CHECKER, input=msgspec.json.encode(NotifyTargets(urls)), capture_output=True)
    if done.returncode:
        *_, problem = ["it cannot be checked", *done.stderr.decode(errors="replace").splitlines()]
        raise Failure(f"--notify: {problem}")


def without_urls(argv: Sequence[str]) -> list[str]:
    """A command line to record. The option may also be within a word, as in the command of --wrap."""
    words = []
    for previous, word in zip(("", *argv), argv, strict=False):
        if previous == "--notify":
            words.append(_HIDDEN)
        elif word.startswith("--notify="):
            words.append(f"--notify={_HIDDEN}")
        else:
            words.append(_OPTION_WITH_URL.sub(rf"\1{_HIDDEN}", word))
    return words
