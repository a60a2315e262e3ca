"""Keeps one warm process for the commands on this host. Whichever daemon finds its name free starts it."""

import os
import socket
import subprocess
import sys

from batchyard.client.transport.channel import listen
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import forkserver_address
from batchyard.conf.records import Config

_RETRY = 10  # seconds


class ForkServerManager:
    def __init__(self, loop: EventLoop, config: Config) -> None:
        self._loop, self._config = loop, config
        self._process: subprocess.Popen[bytes] | None = None
        if os.environ.get("BATCHYARD_ACCELERATE") != "0":
            self._check()

    def configure(self, config: Config) -> None:
        changed, self._config = _declined(config) != _declined(self._config), config
        if changed:
            self._end()

    def _end(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _check(self) -> None:
        self._loop.after(_RETRY, self._check)
        if self._process and self._process.poll() is None:
            if os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
                return
            self._end()  # it was stopped, and every command would wait for it in vain
        try:
            listener = listen(forkserver_address(self._config.path, os.getuid()))
        except OSError:
            return
        argv = [sys.executable, "-P", "-X", "utf8", "-m", "batchyard.cli.forkserver.server", self._config.path]
        environment = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_", "HOME"))}
        self._lifeline, theirs = socket.socketpair()  # the warm process ends when this one does
        with listener, theirs:
            self._process = subprocess.Popen(
                argv + _declined(self._config),
                stdin=theirs.fileno(),
                stdout=listener.fileno(),
                stderr=subprocess.DEVNULL,
                env=environment,
                cwd="/",
                start_new_session=True,
            )


def _declined(config: Config) -> list[str]:
    """Commands that would run a program, which must descend from the user's own process."""
    return ["srun"] * bool(config.settings.srun_prolog or config.settings.srun_epilog)
