"""Nodes that are slurmd processes on the controller's own machine."""

import contextlib
import shlex
import time

import psutil

from batchyard.conf.records import NodeConf
from batchyard.daemon import programs
from batchyard.daemon.controller.elastic.provider import Provider

_GRACE = 10  # seconds


class Local(Provider):
    def launch(self, node: NodeConf) -> str:
        script = f"{self.preparation()}exec {shlex.join(self.slurmd(node))}"
        programs.run(("/bin/sh", "-c", script), self.environment(), self.timeout)
        return str(daemon.pid) if (daemon := self._daemon(node)) else ""

    def list(self) -> list[str]:
        return [node.name for node in self.config.nodes if node.type == self.type and self._daemon(node)]

    def terminate(self, node: NodeConf) -> None:
        give_up = time.monotonic() + _GRACE
        while daemon := self._daemon(node):
            with contextlib.suppress(psutil.NoSuchProcess):
                daemon.terminate() if time.monotonic() < give_up else daemon.kill()
            time.sleep(0.05)

    def _daemon(self, node: NodeConf) -> psutil.Process | None:
        """A pid file counts only if its process is this very node."""
        path = node.path(self.config.settings.node_pid_file)
        with contextlib.suppress(OSError, ValueError, psutil.Error), open(path) as file:
            if tuple((process := psutil.Process(int(file.read()))).cmdline()[-4:]) == self.slurmd(node)[-4:]:
                return process
        return None
