"""What a daemon does on any host but the controller's: it lets that host's commands reach the cluster."""

import contextlib
import signal

from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Config
from batchyard.daemon.common import link
from batchyard.daemon.common.forkserver import ForkServerManager
from batchyard.daemon.common.process import FatalError, log, read_conf
from batchyard.daemon.slurmd.controller_connection import ControllerConnection
from batchyard.sched.availability import conf_digest
from batchyard.sched.model.events import Heartbeat, NodeDisconnected, NodeRegistered
from batchyard.sched.model.node import NodeFacts


class HostAgent:
    def __init__(self, loop: EventLoop, config: Config, name: str) -> None:
        self.loop, self.config, self.name, self.running = loop, config, name, True
        self.uplink = ControllerConnection(loop, config, name, self._registration, self._heartbeat, self._receive)
        self.accelerator = ForkServerManager(loop, config)

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.on_signal(number, lambda: setattr(self, "running", False))
        self.loop.on_signal(signal.SIGHUP, self._reload)
        self.loop.run(until=lambda: not self.running)
        self.uplink.send(NodeDisconnected(self.name))
        self.uplink.close()

    def _registration(self) -> NodeRegistered:
        return NodeRegistered(self.name, NodeFacts(conf_digest=conf_digest(self.config.settings, None)))

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self.name)

    def _receive(self, message: link.ToNode) -> None:
        if isinstance(message, link.ReloadConfig):
            self.uplink.send(link.ConfigReloaded(message.generation, self._reload() or ""))
        elif isinstance(message, link.HeartbeatAck) and self._may_have_been_put_right():
            self._reload()

    def _may_have_been_put_right(self) -> bool:
        with contextlib.suppress(FatalError):
            return bool(self.uplink.objection) and read_conf(self.config.path, quietly=True) != self.config
        return False

    def _reload(self) -> str | None:
        """Says why the old conf stays, if it does."""
        refusal = None
        try:
            self._configure(read_conf(self.config.path))
        except (FatalError, OSError) as error:
            log.error("keeping the old configuration: %s", error)
            refusal = str(error).partition("\n")[0]
        self.uplink.register()
        return refusal

    def _configure(self, config: Config) -> None:
        self.accelerator.configure(config)
        self.config = config
