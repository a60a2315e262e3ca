"""The calls that the core cannot answer by itself: they take many turns, or need the store or the process."""

from batchyard.daemon.common import link
from batchyard.daemon.slurmctld.service import Handlers, Service
from batchyard.daemon.slurmctld.store.history import read_history
from batchyard.sched.model import calls
from batchyard.sched.model.job import Identity
from batchyard.sched.model.replies import Done, PayloadReply


class OwnCalls(Service):
    def handlers(self) -> Handlers:
        return {
            calls.ListJobs: self._list_jobs,
            calls.ListNodes: self._list_nodes,
            calls.ListJobHistory: self._read_history,
            calls.ReadPayload: self._read_payload,
            calls.Shutdown: self._shut_down,
        }

    def _list_jobs(self, ticket: int, caller: Identity, call: calls.ListJobs) -> None:
        self.controller.listings.add(ticket, call, self.controller.engine.core.list_jobs(caller, call))

    def _list_nodes(self, ticket: int, caller: Identity, call: calls.ListNodes) -> None:
        self.controller.listings.add(ticket, call, self.controller.engine.core.list_nodes(caller, call))

    def _read_history(self, ticket: int, caller: Identity, call: calls.ListJobHistory) -> None:
        store, visible = self.controller.store, self.controller.engine.core.visible_history(caller, call)
        listings = self.controller.listings
        add = listings.add if store.exclusive else listings.add_from_thread
        add(ticket, call, read_history(store, visible))

    def _read_payload(self, ticket: int, caller: Identity, call: calls.ReadPayload) -> None:
        engine = self.controller.engine
        payload = engine.core.own_job(caller, call.job).payload
        _, environment, script = [*map(engine.blob, payload[:3]), b"", b"", b""][:3]
        self.controller.callers.reply(ticket, PayloadReply(script, environment))

    def _shut_down(self, ticket: int, caller: Identity, call: calls.Shutdown) -> None:
        controller = self.controller
        controller.engine.core.cluster.auth.require_administrator(caller)
        controller.callers.reply(ticket, Done())
        if call.nodes_too:
            controller.flush()
            controller.engine.send_all()
            controller.hub.broadcast(link.ShutDownNode())
        controller.running = False
