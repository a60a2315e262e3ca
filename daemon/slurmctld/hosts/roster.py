"""Takes in what the hosts say: it welcomes them, and passes on their reports and the calls at their doors."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from batchyard.daemon.common import link
from batchyard.daemon.common.process import log
from batchyard.sched import availability
from batchyard.sched.autoscale import dynamic
from batchyard.sched.model.events import Heartbeat, NodeDisconnected, NodeRegistered
from batchyard.sched.model.node import heartbeat_interval

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

_LEAST_SWEEPS = 5


class Roster:
    def __init__(self, controller: "Controller") -> None:
        self.conf_differences: dict[str, str] = {}  # by host; empty where its conf agrees with ours
        self._controller = controller

    def receive(self, host: str, message: link.ToController) -> None:
        controller = self._controller
        match message:
            case link.ForwardedRpc():
                controller.callers.arrive(host, message.connection_id, message.caller, message.request)
            case link.ClientDisconnected():
                controller.callers.leave(host, message.connection_id)
            case link.OpenSession():
                log.info("%s has registered", host)
                controller.engine.drop_orders(host)
                self._register(host, message.registration)
            case link.ConfigReloaded():
                controller.reconfiguration.reloaded(host, message.generation, message.reject_reason)
            case _ if self._was_written_off(host):
                controller.hub.expel(host)
            case NodeRegistered():
                self._register(host, message)
            case _ if host not in controller.store_guard.foreign_nodes or isinstance(
                message, Heartbeat | NodeDisconnected
            ):
                controller.handle(message, host)

    def sweep(self) -> None:
        """The commands at the door of a host that has gone can no longer hang up by themselves."""
        settings = self._controller.config.settings
        interval = heartbeat_interval(settings)
        self._controller.hub.sweep(max(_LEAST_SWEEPS, settings.node_timeout / interval))
        self._controller.loop.after(interval, self.sweep)

    def _was_written_off(self, host: str) -> bool:
        """Its steps may have been given up since its last word, so only a new session can tell where it stands."""
        node = self._controller.engine.core.cluster.node_table.nodes.get(host)
        return node is not None and not (node.responding or self._controller.ignores(host))

    def _register(self, host: str, message: NodeRegistered) -> None:
        settings, cluster = self._controller.config.settings, self._controller.engine.core.cluster
        guard, node = self._controller.store_guard, cluster.node_table.nodes.get(host)
        facts = replace(message.facts, foreign_jobs=guard.foreign_jobs(message))
        conf = node.conf if node else facts.definition
        objection = self.conf_differences[host] = availability.conf_difference(settings, conf, facts)
        if objection:
            log.error("%s: %s", host, objection)
        elif conf and not node and host not in cluster.new_nodes:
            objection = dynamic.objection(cluster, [conf])
        elif conf:
            objection = availability.objection(self._controller.config, conf, facts)
        self._controller.hub.send(host, link.RegistrationAck(heartbeat_interval(settings), objection, guard.store_id()))
        self._controller.handle(replace(message, facts=facts), host)
        guard.registered()
