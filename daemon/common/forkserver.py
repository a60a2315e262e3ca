"""Keeps one fork server (cli/forkserver/) running on this host. Whichever daemon finds its socket free starts it."""

import os
import socket
import subprocess
import sys

from batchyard.client.transport.channel import listen
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import forkserver_address
from batchyard.conf.records import Config

_CHECK_INTERVAL = 10  # seconds
_INHERITED_VARIABLES = ("PYTHON", "LD_", "HOME")  # by the start of their names


class ForkServerManager:
    def __init__(self, loop: EventLoop, config: Config) -> None:
        self._loop = loop
        self._config = config
        self._process: subprocess.Popen[bytes] | None = None
        self._lifeline: socket.socket | None = None  # the fork server exits when this closes, and so with the daemon
        if os.environ.get("BATCHYARD_ACCELERATE") != "0":
            self._check()

    def configure(self, config: Config) -> None:
        if _declined_commands(config) != _declined_commands(self._config):
            self._kill()  # the next check starts another
        self._config = config

    def _check(self) -> None:
        self._loop.after(_CHECK_INTERVAL, self._check)
        if self._process and self._process.poll() is None:
            if not _is_stopped_or_dead(self._process.pid):
                return
            self._kill()  # every command would wait for it in vain
        self._start()

    def _kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _start(self) -> None:
        try:
            listener = listen(forkserver_address(self._config.path, os.getuid()))
        except OSError:  # another daemon's fork server has the address
            return
        argv = [sys.executable, "-P", "-X", "utf8", "-m", "batchyard.cli.forkserver.server", self._config.path]
        environment = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED_VARIABLES)}
        self._lifeline, server_end = socket.socketpair()
        with listener, server_end:
            self._process = subprocess.Popen(
                argv + _declined_commands(self._config),
                stdin=server_end.fileno(),
                stdout=listener.fileno(),
                stderr=subprocess.DEVNULL,
                env=environment,
                cwd="/",
                start_new_session=True,
            )


def _is_stopped_or_dead(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _declined_commands(config: Config) -> list[str]:
    """The commands that would run a site's program, which must descend from the user's own process."""
    if config.settings.srun_prolog or config.settings.srun_epilog:
        return ["srun"]
    return []
