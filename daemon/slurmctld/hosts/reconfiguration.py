"""`scontrol reconfigure`, which is answered once every connected host has said whether it took the new conf."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from batchyard.client.transport.loop import Timer
from batchyard.conf.values import hostlist
from batchyard.daemon.common.process import log
from batchyard.daemon.slurmctld.service import Handlers, Service
from batchyard.sched.model import calls
from batchyard.sched.model.events import SendReply
from batchyard.sched.model.job import Identity
from batchyard.sched.model.replies import Done, Refusal

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

_TIMEOUT = 20  # seconds


@dataclass
class _Round:
    ticket: int
    unanswered: set[str]
    timer: Timer
    refusals: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # the hosts, by their reason


class Reconfiguration(Service):
    def __init__(self, controller: "Controller") -> None:
        super().__init__(controller)
        self._rounds: dict[int, _Round] = {}  # by the number of their Reload

    def handlers(self) -> Handlers:
        return {calls.Reconfigure: self._reconfigure}

    def reloaded(self, host: str, number: int, refusal: str) -> None:
        """The host has read the conf again, for this Reload and so for all earlier ones."""
        if refusal:
            log.error("%s keeps its old configuration: %s", host, refusal)
        for each, waiting in list(self._rounds.items()):
            if each <= number and host in waiting.unanswered:
                waiting.unanswered.remove(host)
                if refusal:
                    waiting.refusals[refusal].append(host)
                if not waiting.unanswered:
                    self._answer(each)

    def host_left(self, host: str) -> None:
        """It reads the conf when it comes back."""
        self.reloaded(host, self.controller.hub.reloads, "")

    def _reconfigure(self, ticket: int, caller: Identity, _: calls.Reconfigure) -> None:
        controller = self.controller
        controller.engine.core.cluster.auth.require_administrator(caller)
        hosts = controller.reload()
        number = controller.hub.reloads
        self._rounds[number] = _Round(ticket, hosts, controller.loop.after(_TIMEOUT, lambda: self._answer(number)))
        if not hosts:
            self._answer(number)

    def _answer(self, number: int) -> None:
        done = self._rounds.pop(number)
        done.timer.cancel()
        lines = [f"{hostlist.compress(sorted(hosts))} refused it: {why}" for why, hosts in done.refusals.items()]
        if done.unanswered:
            lines.append(f"{hostlist.compress(sorted(done.unanswered))} did not answer within {_TIMEOUT} s")
        refusal = Refusal("The new configuration is in force, but not on every host", "; ".join(lines))
        self.controller.engine.defer(SendReply(done.ticket, refusal if lines else Done()))
