"""Checks a host when it registers, tells it the result, and passes the registration on to the core."""

from msgspec.structs import replace

from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.common import link
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.fault_barrier import FaultBarrier
from batchyard.daemon.slurmctld.nodes.sessions import NodeSessions
from batchyard.daemon.slurmctld.store_guard import StoreGuard
from batchyard.sched.lifecycle import reconfigure
from batchyard.sched.model import node_validation
from batchyard.sched.model.node import NodeFacts, heartbeat_interval
from batchyard.sched.model.node_reports import NodeRegistered

_MIN_SILENT_INTERVALS = 5  # before a host's session ends, however short SlurmdTimeout is


class NodeRegistrar:
    def __init__(
        self,
        loop: EventLoop,
        engine: Engine,
        barrier: FaultBarrier,
        sessions: NodeSessions,
        store_guard: StoreGuard,
        conf_differences: dict[str, str],
    ) -> None:
        self._loop = loop
        self._engine = engine
        self._barrier = barrier
        self._sessions = sessions
        self._store_guard = store_guard
        self._conf_differences = conf_differences  # by host; the dispatcher refuses submissions from those that differ

    def register(self, host: str, registration: NodeRegistered) -> None:
        facts = replace(registration.facts, foreign_jobs=self._store_guard.check_registration(registration))
        reject_reason = self._check_host(host, facts)
        interval = heartbeat_interval(self._engine.config.settings)
        self._sessions.send(host, link.RegistrationAck(interval, reject_reason, self._store_guard.store_id()))
        self._barrier.handle(replace(registration, facts=facts), host)
        self._store_guard.after_registration()

    def needs_new_session(self, host: str) -> bool:
        """Whether the core counts the node as not responding.

        Its steps may have been given up since its last message, so only a new registration can tell where it stands.
        """
        node = self._engine.cluster.node_table.nodes.get(host)
        return node is not None and not node.responding and not self._barrier.ignores(host)

    def expire_silent_hosts(self) -> None:
        """Runs once in each heartbeat interval. The commands on a host that has gone cannot hang up by themselves."""
        settings = self._engine.config.settings
        interval = heartbeat_interval(settings)
        self._sessions.expire_silent_hosts(max(_MIN_SILENT_INTERVALS, settings.node_timeout / interval))
        self._loop.after(interval, self.expire_silent_hosts)

    def _check_host(self, host: str, facts: NodeFacts) -> str:
        """Note whether the host's conf differs. Returns why the host will get no jobs, or "" if it is fit."""
        config = self._engine.config
        cluster = self._engine.cluster
        node = cluster.node_table.nodes.get(host)
        conf = node.conf if node else facts.definition
        difference = node_validation.conf_difference(config.settings, conf, facts)
        self._conf_differences[host] = difference
        if difference:
            log.error("%s: %s", host, difference)
            return difference
        if not conf:  # it is not a node, but only a host to submit from
            return ""
        is_new_dynamic_node = not node and host not in cluster.new_nodes
        if is_new_dynamic_node:
            return reconfigure.new_nodes_reject_reason(cluster, [conf])
        return node_validation.invalid_reason(config, conf, facts)
