"""`scontrol reconfigure`, which is answered once every connected host has said whether it took the new conf."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from batchyard.client.transport.loop import EventLoop, Timer
from batchyard.conf.values import hostlist
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.nodes.sessions import NodeSessions
from batchyard.sched.model import calls
from batchyard.sched.model.events import SendReply
from batchyard.sched.model.job import Identity
from batchyard.sched.model.replies import Done, Refusal

_TIMEOUT = 20  # seconds


@dataclass
class _PendingReconfigure:
    rpc_id: int
    unanswered_hosts: set[str]
    timeout: Timer
    hosts_by_reject_reason: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


class ReconfigureHandler:
    """`reload_conf` puts the new conf in force, and returns the hosts that were told to do likewise."""

    def __init__(
        self, loop: EventLoop, engine: Engine, sessions: NodeSessions, reload_conf: Callable[[], set[str]]
    ) -> None:
        self._loop = loop
        self._engine = engine
        self._sessions = sessions
        self._reload_conf = reload_conf
        self._pending: dict[int, _PendingReconfigure] = {}  # by the generation of the conf

    def reconfigure(self, rpc_id: int, caller: Identity, _: calls.Reconfigure) -> None:
        self._engine.cluster.auth.require_administrator(caller)
        hosts = self._reload_conf()
        generation = self._sessions.conf_generation
        timeout = self._loop.after(_TIMEOUT, lambda: self._reply(generation))
        self._pending[generation] = _PendingReconfigure(rpc_id, hosts, timeout)
        if not hosts:
            self._reply(generation)

    def on_host_reloaded(self, host: str, generation: int, reject_reason: str) -> None:
        """The host has read the conf again, for this generation and so for all earlier ones."""
        if reject_reason:
            log.error("%s keeps its old configuration: %s", host, reject_reason)
        for pending_generation, pending in list(self._pending.items()):
            if pending_generation > generation or host not in pending.unanswered_hosts:
                continue
            pending.unanswered_hosts.remove(host)
            if reject_reason:
                pending.hosts_by_reject_reason[reject_reason].append(host)
            if not pending.unanswered_hosts:
                self._reply(pending_generation)

    def on_host_left(self, host: str) -> None:
        """Nothing waits for such a host, since it reads the conf when it comes back."""
        self.on_host_reloaded(host, self._sessions.conf_generation, reject_reason="")

    def _reply(self, generation: int) -> None:
        pending = self._pending.pop(generation)
        pending.timeout.cancel()
        problems = []
        for reason, hosts in pending.hosts_by_reject_reason.items():
            problems.append(f"{hostlist.compress(sorted(hosts))} refused it: {reason}")
        if pending.unanswered_hosts:
            problems.append(f"{hostlist.compress(sorted(pending.unanswered_hosts))} did not answer within {_TIMEOUT} s")
        answer: Done | Refusal = Done()
        if problems:
            answer = Refusal("The new configuration is in force, but not on every host", "; ".join(problems))
        self._engine.reply_after_commit(SendReply(pending.rpc_id, answer))
