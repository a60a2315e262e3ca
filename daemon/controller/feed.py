"""Pushes what has been committed to those who follow the cluster."""

from batchyard.daemon.controller.service import Handlers, Service
from batchyard.daemon.controller.store import journal
from batchyard.sched.model.feed import Log, ReadLog
from batchyard.sched.model.job import Identity
from batchyard.sched.model.replies import BAD_JOB, Refused


class Feed(Service):
    def handlers(self) -> Handlers:
        return {ReadLog: self._read_log}

    def _read_log(self, ticket: int, caller: Identity, call: ReadLog) -> None:
        database = self.controller.store.database
        if not (job := 0 < call.job < 2**63 and journal.latest_run(database, call.job)):
            raise Refused(BAD_JOB)
        self.controller.engine.core.world.require_visible(caller, job)
        self.controller.callers.reply(ticket, Log(journal.log_lines(database, job)))
