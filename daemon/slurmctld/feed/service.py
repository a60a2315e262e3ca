"""Pushes what has been committed to those who follow the cluster. It keeps nothing while nobody does."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from batchyard.conf.records import Config
from batchyard.daemon.slurmctld.feed.mirrors import Mirrors
from batchyard.daemon.slurmctld.service import Handlers, Service
from batchyard.daemon.slurmctld.store import journal
from batchyard.sched.model.events import Effect, SaveJob
from batchyard.sched.model.feed import JobChanges, JobLog, ReadJobChanges, ReadJobLog, WatchCluster
from batchyard.sched.model.job import Identity
from batchyard.sched.model.replies import BAD_JOB, Refused

if TYPE_CHECKING:
    from batchyard.daemon.slurmctld.shell import Controller

_ANY_JOB = 0


class Feed(Service):
    def __init__(self, controller: "Controller") -> None:
        super().__init__(controller)
        self._mirrors, self._database = Mirrors(controller), controller.store.database
        self._readers: dict[int, tuple[Identity, ReadJobChanges]] = {}  # by ticket, those that have read all there is
        self._by_job: dict[int, set[int]] = defaultdict(set)  # their tickets
        self._newest = 0  # the change that they have read up to

    def handlers(self) -> Handlers:
        return {ReadJobLog: self._read_log, ReadJobChanges: self._read_changes, WatchCluster: self._mirrors.follow}

    def configure(self, config: Config) -> None:
        self._mirrors.committed(())

    def committed(self, effects: Sequence[Effect]) -> None:
        self._mirrors.committed(effects)
        if not self._readers:
            return
        saved = {effect.job.array_id or effect.job.id for effect in effects if isinstance(effect, SaveJob)}
        if saved and (newest := journal.newest_change(self._database)) > self._newest:
            for ticket in {ticket for job in (_ANY_JOB, *saved) for ticket in self._by_job.get(job, ())}:
                caller, call = self._readers[ticket]
                self._forget(ticket)
                self.controller.listings.add(ticket, call, self._changes(caller, self._newest, call.jobs))
            self._newest = newest

    def _read_log(self, ticket: int, caller: Identity, call: ReadJobLog) -> None:
        job = journal.latest_run(self._database, call.job)
        if not job or not self.controller.engine.core.cluster.auth.can_see(caller, job):
            raise Refused(BAD_JOB)
        self.controller.callers.reply(ticket, JobLog(journal.log_lines(self._database, job)))

    def _read_changes(self, ticket: int, caller: Identity, call: ReadJobChanges) -> None:
        newest = journal.newest_change(self._database)
        if call.after is None:
            self.controller.callers.reply(ticket, JobChanges([], newest))
        elif call.after > newest:
            raise Refused("Invalid cursor", "it is ahead of this cluster's history")
        elif call.after < newest:
            self.controller.listings.add(ticket, call, self._changes(caller, call.after, call.jobs))
        else:
            self._readers[ticket], self._newest = (caller, call), newest
            for job in call.jobs or (_ANY_JOB,):
                self._by_job[job].add(ticket)
            self.controller.callers.on_leave(ticket, lambda: self._forget(ticket))

    def _forget(self, ticket: int) -> None:
        if reader := self._readers.pop(ticket, None):
            for job in set(reader[1].jobs or (_ANY_JOB,)):
                self._by_job[job].remove(ticket)
                if not self._by_job[job]:
                    del self._by_job[job]

    def _changes(self, caller: Identity, after: int, jobs: tuple[int, ...]) -> Iterator[JobChanges]:
        page, cluster = journal.changes(self._database, after, jobs), self.controller.engine.core.cluster
        yield JobChanges([change for change in page.changes if cluster.auth.can_see(caller, change.job)], page.last)
