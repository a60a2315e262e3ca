"""Takes in what the hosts say: it welcomes them, and passes on their reports and the calls at their doors."""

import contextlib
import os
from typing import TYPE_CHECKING

from msgspec.structs import replace

from batchyard.daemon import link
from batchyard.daemon.controller.store.store import StoreError
from batchyard.daemon.process import log
from batchyard.sched import availability
from batchyard.sched.elastic import dynamic
from batchyard.sched.model.events import Absent, Heartbeat, Registered, SaveEntry
from batchyard.sched.model.node import StoreId, heartbeat_interval

if TYPE_CHECKING:
    from batchyard.daemon.controller.shell import Controller

_LEAST_SWEEPS = 5


class Roster:
    def __init__(self, controller: "Controller", store_id: str, cleared: bool) -> None:
        """`cleared` is for `slurmctld -c`, under which every job that the store does not hold may be killed."""
        self.foreign: set[str] = set()  # the nodes whose jobs came from another store; nothing may touch those
        self._store_id, self._cleared = store_id, cleared
        self.conf_differences: dict[str, str] = {}  # by host; empty where its conf agrees with ours
        self._controller = controller

    def receive(self, host: str, message: link.Upward) -> None:
        controller = self._controller
        match message:
            case link.Forwarded():
                controller.callers.arrive(host, message.number, message.caller, message.knock)
            case link.CallerLeft():
                controller.callers.leave(host, message.number)
            case link.Join():
                log.info("%s has registered", host)
                controller.engine.drop_orders(host)
                self._register(host, message.registration)
            case link.Reloaded():
                controller.reconfiguration.reloaded(host, message.number, message.refusal)
            case _ if self._was_written_off(host):
                controller.hub.expel(host)
            case Registered():
                self._register(host, message)
            case _ if host not in self.foreign or isinstance(message, Heartbeat | Absent):
                controller.handle(message, host)

    def sweep(self) -> None:
        """The commands at the door of a host that has gone can no longer hang up by themselves."""
        settings = self._controller.config.settings
        interval = heartbeat_interval(settings)
        self._controller.hub.sweep(max(_LEAST_SWEEPS, settings.node_timeout / interval))
        self._controller.loop.after(interval, self.sweep)

    def _was_written_off(self, host: str) -> bool:
        """Its steps may have been given up since its last word, so only a new session can tell where it stands."""
        node = self._controller.engine.core.world.fleet.nodes.get(host)
        return node is not None and not (node.responding or self._controller.ignores(host))

    def _register(self, host: str, message: Registered) -> None:
        settings, world = self._controller.config.settings, self._controller.engine.core.world
        node, facts = world.fleet.nodes.get(host), replace(message.facts, foreign_jobs=self._foreign_jobs(message))
        conf = node.conf if node else facts.definition
        objection = self.conf_differences[host] = availability.conf_difference(settings, conf, facts)
        if objection:
            log.error("%s: %s", host, objection)
        elif conf and not node and host not in world.newcomers:
            objection = dynamic.objection(world, [conf])
        elif conf:
            objection = availability.objection(self._controller.config, conf, facts)
        if facts.foreign_jobs:
            self.foreign.add(host)
        else:
            self.foreign.discard(host)
        store_id = "" if facts.foreign_jobs else self._saved_store_id()
        self._controller.hub.send(host, link.Welcome(heartbeat_interval(settings), objection, store_id))
        self._controller.handle(replace(message, facts=facts), host)

    def _foreign_jobs(self, message: Registered) -> tuple[int, ...]:
        """All the jobs in the node's spool, if they came from another store or from a later state of this one."""
        jobs = {key.job for key in message.running} | {result.key.job for result in message.ended}
        of_another_store = message.facts.store_id not in ("", self._store_id)
        never_submitted = max(jobs, default=0) > self._controller.engine.core.world.last_job_id
        return tuple(sorted(jobs)) if (of_another_store or never_submitted) and not self._cleared else ()

    def _saved_store_id(self) -> str:
        """Empty while a new one cannot be written, since no node may hear of an id that a crash could lose."""
        if not self._store_id:
            with contextlib.suppress(StoreError):
                self._controller.store.commit([SaveEntry(fresh := StoreId(os.urandom(8).hex()))], {})
                self._store_id = fresh.value
        return self._store_id
