"""Nodes that are slurmd processes on the controller's own machine."""

import contextlib
import os
import shlex
import time
from collections.abc import Sequence

import psutil

from batchyard.conf.records import NodeConf
from batchyard.daemon.common import programs
from batchyard.daemon.slurmctld.elastic.provider import Provider

_GRACE = 10  # seconds


class Local(Provider):
    def launch(self, node: NodeConf) -> str:
        script = f"{self.preparation()}exec {shlex.join(self.slurmd(node))}"
        programs.run(("/bin/sh", "-c", script), self.environment(), self.timeout)
        return str(daemon.pid) if (daemon := self._daemon(node)) else ""

    def list(self) -> list[str]:
        return [node.name for node in self.config.nodes if node.type == self.type and self._daemon(node)]

    def terminate(self, node: NodeConf) -> None:
        """With its supervisors, which would keep the jobs of a dead slurmd running."""
        give_up = time.monotonic() + _GRACE
        while left := [daemon] if (daemon := self._daemon(node)) else self._supervisors(node):
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate() if time.monotonic() < give_up else process.kill()
            time.sleep(0.05)

    def _supervisors(self, node: NodeConf) -> Sequence[psutil.Process]:
        words = ["batchyard.daemon.slurmstepd.slurmstepd", node.path(self.config.settings.spool_dir)]
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                if (process := psutil.Process(pid)).cmdline()[-2:] == words and process.uids().real == os.getuid():
                    found.append(process)
        return found

    def _daemon(self, node: NodeConf) -> psutil.Process | None:
        """A pid file counts only if its process is this very node."""
        path = node.path(self.config.settings.node_pid_file)
        with contextlib.suppress(OSError, ValueError, psutil.Error), open(path) as file:
            if tuple((process := psutil.Process(int(file.read()))).cmdline()[-4:]) == self.slurmd(node)[-4:]:
                return process
        return None
