"""Joins the engine to the callers, the hosts and the services, and starts over from the disk after a fault."""

import os
import signal
from collections.abc import Sequence

from msgspec.structs import replace

from batchyard.client.transport.local_rpc import RpcRequest
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.records import Config, NodeConf
from batchyard.daemon.common import link
from batchyard.daemon.common.forkserver import ForkServerManager
from batchyard.daemon.common.process import FatalError, log, read_conf
from batchyard.daemon.slurmctld.calls.callers import Callers
from batchyard.daemon.slurmctld.calls.desk import Desk
from batchyard.daemon.slurmctld.calls.listings import Listings
from batchyard.daemon.slurmctld.calls.own import OwnCalls
from batchyard.daemon.slurmctld.diagnostics.service import Diagnostics
from batchyard.daemon.slurmctld.elastic.service import Elastic
from batchyard.daemon.slurmctld.engine import Engine
from batchyard.daemon.slurmctld.feed.service import Feed
from batchyard.daemon.slurmctld.gpu_locks import GpuLocks, GpuTaken
from batchyard.daemon.slurmctld.hosts.hub import Hub
from batchyard.daemon.slurmctld.hosts.port import Port
from batchyard.daemon.slurmctld.hosts.reconfiguration import Reconfiguration
from batchyard.daemon.slurmctld.hosts.roster import Roster
from batchyard.daemon.slurmctld.mailer import Mailer
from batchyard.daemon.slurmctld.service import Service
from batchyard.daemon.slurmctld.store.store import Store, StoreError
from batchyard.daemon.slurmctld.store_guard import StoreGuard
from batchyard.daemon.slurmd.spool import Spool
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.sched import conflicts
from batchyard.sched.model.elastic import ProviderRequest, RunProgram
from batchyard.sched.model.events import (
    Effect,
    Event,
    LogEvent,
    NodeDisconnected,
    Reconfigured,
    SendMail,
    SendReply,
    SendToNode,
    Tick,
)
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import CONTROLLER, NodeFacts
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, PowerDownNode
from batchyard.sched.model.replies import Refusal, Refused

_PAUSES = 1, 2, 4  # seconds before each new attempt, while faults follow each other
_SHUNNING = 60  # seconds for which a node's reports are ignored after one has failed
_TAKES_FROM_JOBS = "the configuration would take resources from running jobs"
_FIXED = "controller_address", "controller_port", "state_save_location"


class Controller:
    def __init__(self, loop: EventLoop, config: Config, store: Store, cleared: bool = False) -> None:
        self.loop, self.config, self.store, self.running = loop, config, store, True
        stored = store.peek()
        if conflict := conflicts.with_jobs(config, stored.nodes, stored.jobs):
            raise FatalError(
                f"{_TAKES_FROM_JOBS}: {conflict}. Undo that until they end, or start with -c to cancel all jobs"
            )
        self.store_guard = StoreGuard(self, stored, cleared, self._receive_call)
        self.engine = Engine(loop, config, store, self._carry_out, self._committed)
        self._gpu_locks = GpuLocks(self)
        self.engine.before_commit.append(self._gpu_locks.follow_core)
        self.halted = False  # the core takes no events until it has been loaded again
        self.unwritable: Refusal | None = None  # if that is why; the core then shows what is on disk
        self._faults, self._resumed = 0, 0.0
        self._shunned: set[str] = set()
        self.roster, self._desk = Roster(self), Desk(self)
        self.reconfiguration = Reconfiguration(self)
        self.port = Port(loop, config, lambda host, data: self.hub.receive(host, data))
        self.hub: Hub = Hub(self.port.send, self.roster.receive, self._session_ended)
        self.callers: Callers = Callers(loop, config.path, self.hub, self.store_guard.receive, self.handle)
        self.listings, self.mailer = Listings(loop, self.callers), Mailer(loop)
        self.spool: Spool | None = None
        # One that belongs to SlurmUser could serve nobody else.
        self.accelerator = ForkServerManager(loop, config) if config.settings.slurm_user == "root" else None
        self.services: list[Service] = [
            OwnCalls(self),
            Feed(self),
            Diagnostics(self),
            Elastic(self),
            self.reconfiguration,
        ]
        for service in self.services:
            self._desk.handlers.update(service.handlers())
        loop.before_sleep.append(self.flush)
        self._register_own_spool()
        self.roster.sweep()

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.on_signal(number, lambda: setattr(self, "running", False))
        self.loop.on_signal(signal.SIGHUP, lambda: self._desk.serve(0, self._reload_unasked))
        self.loop.run(until=lambda: not self.running)
        self.engine.send_all()
        for service in self.services:
            service.close()
        self.port.close()

    def _session_ended(self, host: str) -> None:
        self.callers.cut_off(host)
        self.reconfiguration.host_left(host)

    def _receive_call(self, ticket: int, caller: Identity, knock: RpcRequest) -> None:
        if not self.halted:
            self._gpu_locks.look()
        self._desk.receive(ticket, caller, knock)

    def ignores(self, host: str) -> bool:
        return self.halted or host in self._shunned

    def handle(self, event: Event, host: str = CONTROLLER) -> None:
        if self.ignores(host):
            return
        try:
            self._gpu_locks.look()
            self.engine.handle(event)
        except Exception:  # a fault of ours must cost a moment, or one node, and not the cluster
            log.exception("%s has failed", f"a report from {host}" if host else "an event")
            if host:
                self._shunned.add(host)
                self.loop.after(_SHUNNING, lambda: self._shunned.discard(host))
            self.halt(pause=not host)

    def _reload_unasked(self) -> None:
        """Nobody waits for the hosts' answers, which are only logged."""
        self.reload()

    def reload(self) -> set[str]:
        """Gives the hosts that were told to do likewise."""
        try:
            config = read_conf(self.config.path)
        except FatalError as error:
            log.error("keeping the old configuration: %s", error)
            raise Refused("Invalid configuration; the old one stays in force", str(error).splitlines()[0]) from None
        if conflict := conflicts.with_running_jobs(self.engine.core.cluster, config):
            log.error("keeping the old configuration, since %s: %s", _TAKES_FROM_JOBS, conflict)
            raise Refused("Requested nodes are busy; the old configuration stays in force", conflict)
        if any(getattr(config.settings, name) != getattr(self.config.settings, name) for name in _FIXED):
            log.warning("a new address, port or state folder takes effect only when the daemons restart")
        return self.configure(config)

    def configure(self, config: Config) -> set[str]:
        """A node whose hardware is to change gets no work until it has said that it agrees."""
        old = {node.name: _claim(node) for node in self.config.nodes if not node.type}
        for node in config.nodes:
            if old.get(node.name, _claim(node)) != _claim(node):
                self.handle(NodeDisconnected(node.name))
        self.config = config
        self.handle(Reconfigured(config))
        self.handle(Tick())  # SlurmdTimeout may be shorter now
        hosts = self.hub.reload()
        if self.accelerator:
            self.accelerator.configure(config)
        for service in self.services:
            service.configure(config)
        self._register_own_spool()
        return hosts

    def _register_own_spool(self) -> None:
        """PrologSlurmctld and EpilogSlurmctld run under supervisors too, as if on a node."""
        settings = self.config.settings
        context = NodeContext(self.config.path, settings, os.path.join(settings.state_save_location, "hooks"))
        if self.spool:
            self.spool.configure(context)
        else:
            self.spool = Spool(self.loop, context, self.handle, self._register_own_spool)
        self.handle(self.spool.registration(NodeFacts()))

    def flush(self) -> None:
        try:
            if not self.halted:
                self._gpu_locks.look()
                self.engine.flush()
        except GpuTaken:
            log.info("another personal cluster has just taken a GPU, so the last decisions are made again")
            self.halt(pause=False)
        except StoreError as error:
            log.error("%s", error)
            refusal = Refusal("Unable to save the controller's state", str(error))
            for ticket in self._desk.changes:
                self.callers.reply(ticket, refusal)
            self.halt(pause=True)
            self.unwritable = refusal if self._start_over() else None
        except Exception:
            log.exception("a batch of events has failed")
            self.halt(pause=True)
        self._desk.changes.clear()
        if self.unwritable or not self.halted:
            self.listings.advance()

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case SendReply():
                self.callers.reply(effect.rpc_id, effect.answer, effect.last)
            case SendToNode():
                self._tell(effect.node, effect.command)
            case LogEvent():
                log.info(f"JobId={effect.job} %s" if effect.job else "%s", effect.text)
            case SendMail():
                self.mailer.send(effect, self.config.settings, self.engine.clock.now())
            case ProviderRequest() | RunProgram():
                for service in self.services:
                    service.carry_out(effect)

    def _committed(self, effects: Sequence[Effect]) -> None:
        for service in self.services:
            service.committed(effects)

    def _tell(self, node: str, order: AnyStepCommand | PowerDownNode) -> None:
        if node in self.store_guard.foreign_nodes:  # the same ids mean other jobs there
            return
        if isinstance(order, LaunchStep):
            order = replace(order, blobs=tuple(map(self.engine.blob, order.step.payload)))
        if node == CONTROLLER and not isinstance(order, PowerDownNode):
            assert self.spool
            self.spool.obey(order)
        elif not self.hub.send(node, link.with_timestamp(order, self.engine.clock.now())):
            self.engine.handle(NodeDisconnected(node))

    def halt(self, pause: bool) -> None:
        if not self.halted:
            self.halted = True
            self._faults = self._faults + 1 if abs(self.engine.clock.now() - self._resumed) < _PAUSES[-1] else 0
            self.loop.after(_PAUSES[min(self._faults, len(_PAUSES) - 1)] * pause, self._resume)

    def _resume(self) -> None:
        loaded = self._start_over()
        self.halted, self.unwritable, self._resumed = False, None, self.engine.clock.now()
        if loaded:
            self._register_own_spool()
        else:
            self.halt(pause=True)

    def _start_over(self) -> bool:
        """Goes back to what is on disk, and has every caller and host say again where it stands."""
        self.callers.cut_off(CONTROLLER)
        self.hub.expel_all()
        try:
            self.engine.load(self.config)
        except Exception:
            log.exception("cannot load the stored state")
            return False
        return True


def _claim(node: NodeConf) -> object:
    return node.hardware.cpus, node.hardware.memory, node.hardware.devices
