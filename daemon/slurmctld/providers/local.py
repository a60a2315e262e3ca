"""Nodes that are slurmd processes on the controller's own machine."""

import contextlib
import os
import shlex
import time

import psutil

from batchyard.client import process_table
from batchyard.conf.records import NodeConf
from batchyard.daemon.common import programs
from batchyard.daemon.slurmctld.providers.base import NodeProvider

_KILL_WAIT = 10  # seconds from SIGTERM to SIGKILL
_POLL_INTERVAL = 0.05  # seconds


class LocalProvider(NodeProvider):
    def launch(self, node: NodeConf) -> str:
        script = f"{self.setup_script()}exec {shlex.join(self.slurmd_argv(node))}"
        programs.run(("/bin/sh", "-c", script), self.environment(), self.timeout)
        slurmd = self._find_slurmd(node)
        return str(slurmd.pid) if slurmd else ""

    def list_nodes(self) -> list[str]:
        return [node.name for node in self.config.nodes if node.type == self.node_type and self._find_slurmd(node)]

    def terminate(self, node: NodeConf) -> None:
        """End the node's slurmd, and then its supervisors, which would keep the jobs of a dead slurmd running."""
        kill_time = time.monotonic() + _KILL_WAIT
        while True:
            slurmd = self._find_slurmd(node)
            processes = [slurmd] if slurmd else self._find_supervisors(node)
            if not processes:
                return
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if time.monotonic() < kill_time:
                        process.terminate()
                    else:
                        process.kill()
            time.sleep(_POLL_INTERVAL)

    def _find_supervisors(self, node: NodeConf) -> list[psutil.Process]:
        """Also those that an earlier release started."""
        node_spool = node.path(self.config.settings.spool_dir)
        found = []
        for process, spool in process_table.supervisors():
            with contextlib.suppress(psutil.Error):
                if spool == node_spool and process.uids().real == os.getuid():
                    found.append(process)
        return found

    def _find_slurmd(self, node: NodeConf) -> psutil.Process | None:
        """The pid file counts only if its process has this very node's arguments."""
        _, *arguments = self.slurmd_argv(node)
        pid_file = node.path(self.config.settings.node_pid_file)
        with contextlib.suppress(OSError, ValueError, psutil.Error), open(pid_file) as file:
            process = psutil.Process(int(file.read()))
            if process.cmdline()[-len(arguments) :] == arguments:
                return process
        return None
