"""srun's side of --x11: finds the user's display and its cookie, and lets the step's other hosts reach it."""

import os
import re
import subprocess
from collections.abc import Mapping

from batchyard.client.errors import Failure
from batchyard.client.transport.listener import start_tunnel
from batchyard.client.transport.program import SrunAddress, X11Display
from batchyard.conf.records import Settings

_DISPLAY = re.compile(r"(?P<host>[^/]*):(?P<number>\d{1,4})(?:\.(?P<screen>\d{1,3}))?", re.ASCII)
_FIRST_PORT = 6000  # of display 0
_COOKIE_BYTES = 16
_XAUTH_TIMEOUT = 10  # seconds; xauth waits for the lock on its file


def forward_display(nodes: str, environ: Mapping[str, str], srun: SrunAddress, settings: Settings) -> X11Display:
    """`nodes` is the value of --x11. A step on this host alone needs no tunnel."""
    name = environ.get("DISPLAY")
    if not name:
        raise Failure("No DISPLAY variable set, cannot setup x11 forwarding.")
    display = _DISPLAY.fullmatch(name)
    if not display:
        raise Failure(f"DISPLAY={name} is not of the form [host]:number[.screen]")
    number = int(display["number"])
    is_local_socket = display["host"] in ("", "unix")
    server = f"/tmp/.X11-unix/X{number}" if is_local_socket else (display["host"], _FIRST_PORT + number)
    return X11Display(
        nodes=nodes,
        name=name,
        screen=int(display["screen"] or 0),
        cookie=_read_cookie(name, environ),
        tunnel=start_tunnel(server, settings) if srun.tunnel else None,
    )


def _read_cookie(display: str, environ: Mapping[str, str]) -> bytes:
    """A display that admits its user without a cookie gets a made-up one, since the nodes admit nobody without."""
    try:
        listed = subprocess.run(
            ["xauth", "list", display], env=environ, capture_output=True, text=True, timeout=_XAUTH_TIMEOUT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"--x11 cannot run xauth: {error}") from None
    cookie = re.search(rf"MIT-MAGIC-COOKIE-1\s+([0-9a-f]{{{2 * _COOKIE_BYTES}}})\b", listed.stdout)
    return bytes.fromhex(cookie[1]) if cookie else os.urandom(_COOKIE_BYTES)
