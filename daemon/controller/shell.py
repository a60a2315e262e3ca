"""Joins the engine to the callers and the nodes, and starts over from the disk after a fault."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from batchyard.client.wire.codec import PROTOCOL, Malformed, decoder
from batchyard.client.wire.door import Knock
from batchyard.client.wire.loop import Loop
from batchyard.conf.records import Config, NodeConf
from batchyard.daemon import link
from batchyard.daemon.accelerator import Accelerator
from batchyard.daemon.controller.calls.callers import Callers
from batchyard.daemon.controller.calls.listings import Listings
from batchyard.daemon.controller.diagnostics.service import Diagnostics
from batchyard.daemon.controller.elastic.service import Elastic
from batchyard.daemon.controller.engine import Engine
from batchyard.daemon.controller.feed.service import Feed
from batchyard.daemon.controller.hosts.hub import Hub
from batchyard.daemon.controller.hosts.port import Port
from batchyard.daemon.controller.mailer import Mailer
from batchyard.daemon.controller.store.history import read_history
from batchyard.daemon.controller.store.store import Store, StoreError
from batchyard.daemon.process import Fatal, log, read_conf
from batchyard.daemon.spool import Spool
from batchyard.daemon.step.context import Context
from batchyard.sched import availability
from batchyard.sched.elastic import dynamic
from batchyard.sched.model import calls
from batchyard.sched.model.accounts import Level
from batchyard.sched.model.elastic import Errand, RunProgram
from batchyard.sched.model.events import (
    Absent,
    Called,
    Effect,
    Event,
    Mail,
    Note,
    Reconfigured,
    Registered,
    Reply,
    Tell,
    Tick,
)
from batchyard.sched.model.job import Identity
from batchyard.sched.model.messages import Query
from batchyard.sched.model.node import CONTROLLER, NodeFacts, heartbeat_interval
from batchyard.sched.model.orders import AnyOrder, Launch, PowerDown
from batchyard.sched.model.replies import ACCESS_DENIED, Done, Payload, Refusal, Refused

_decode_call = decoder(calls.AnyCall)
_PAUSES = 1, 2, 4  # seconds before each new attempt, while faults follow each other
_SHUNNING = 60  # seconds for which a node's reports are ignored after one has failed
_LEAST_SWEEPS = 5
_FIXED = "controller_address", "controller_port", "state_save_location"
# While the store cannot be written, queries are answered, these wait, and all others are refused.
_WAITING = calls.Attach, calls.Wait, calls.Locate, calls.CreateStep, calls.MeasureSteps


class Controller:
    def __init__(self, loop: Loop, config: Config, store: Store) -> None:
        self.loop, self.config, self.store, self.running = loop, config, store, True
        self.engine = Engine(loop, config, store, self._carry_out, self._committed)
        self.port = Port(loop, config, lambda host, data: self.hub.receive(host, data))
        self.hub: Hub = Hub(self.port.send, self._from_host, lambda host: self.callers.cut_off(host))
        self.callers: Callers = Callers(loop, config.path, self.hub, self._call, self.handle)
        self.listings, self.mailer = Listings(loop, self.callers), Mailer(loop)
        self.spool: Spool | None = None
        # One that belongs to SlurmUser could serve nobody else.
        self.accelerator = Accelerator(loop, config) if config.settings.slurm_user == "root" else None
        self._halted = False  # the core takes no events until it has been loaded again
        self._unwritable: Refusal | None = None  # if that is why; the core then shows what is on disk
        self._faults, self._resumed = 0, 0.0
        self._changes: list[int] = []  # the tickets in this batch that a failed commit refuses
        self._shunned: set[str] = set()
        self._conf_differences: dict[str, str] = {}
        self._own_calls: dict[type, Callable[[int, Identity, Any], None]] = {
            calls.ListJobs: lambda ticket, caller, call: self.listings.add(
                ticket, self.engine.core.list_jobs(caller, call)
            ),
            calls.ListNodes: lambda ticket, caller, call: self.listings.add(
                ticket, self.engine.core.list_nodes(caller, call)
            ),
            calls.History: lambda ticket, caller, call: self.listings.add(
                ticket, read_history(store, self.engine.core.visible_history(caller, call)), not store.exclusive
            ),
            calls.ReadPayload: self._read_payload,
            calls.Reconfigure: self._reconfigure,
            calls.Shutdown: self._shut_down,
        }
        self.services = [Feed(self), Diagnostics(self), Elastic(self)]
        for service in self.services:
            self._own_calls.update(service.handlers())
        loop.before_sleep.append(self._flush)
        self._register_own_spool()
        self._sweep()

    @property
    def halted(self) -> bool:
        return self._halted

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.on_signal(number, lambda: setattr(self, "running", False))
        self.loop.on_signal(signal.SIGHUP, lambda: self._serve(0, self._reload))
        self.loop.run(until=lambda: not self.running)
        for service in self.services:
            service.close()
        self.port.close()

    def handle(self, event: Event, host: str = CONTROLLER) -> None:
        if self._halted or host in self._shunned:
            return
        try:
            self.engine.handle(event)
        except Exception:  # a fault of ours must cost a moment, or one node, and not the cluster
            log.exception("%s has failed", f"a report from {host}" if host else "an event")
            if host:
                self._shunned.add(host)
                self.loop.after(_SHUNNING, lambda: self._shunned.discard(host))
            self._halt(pause=not host)

    def _from_host(self, host: str, message: link.Upward) -> None:
        match message:
            case link.Forwarded():
                self.callers.arrive(host, message.number, message.caller, message.knock)
            case link.CallerLeft():
                self.callers.leave(host, message.number)
            case link.Join():
                log.info("%s has registered", host)
                self.engine.drop_orders(host)
                self._register(host, message.registration)
            case _ if self._was_written_off(host):
                self.hub.expel(host)
            case Registered():
                self._register(host, message)
            case _:
                self.handle(message, host)

    def _was_written_off(self, host: str) -> bool:
        """Its steps may have been given up since its last word, so only a new session can tell where it stands."""
        node = self.engine.core.world.fleet.nodes.get(host)
        return node is not None and not (node.responding or self._halted or host in self._shunned)

    def _register(self, host: str, message: Registered) -> None:
        settings, node, facts = self.config.settings, self.engine.core.world.fleet.nodes.get(host), message.facts
        conf, world = node.conf if node else facts.definition, self.engine.core.world
        objection = self._conf_differences[host] = availability.conf_difference(settings, conf, facts)
        if objection:
            log.error("%s: %s", host, objection)
        elif conf and not node and host not in world.newcomers:
            objection = dynamic.objection(world, [conf])
        elif conf:
            objection = availability.objection(settings, conf, facts)
        self.hub.send(host, link.Welcome(heartbeat_interval(settings), objection))
        self.handle(message, host)

    def _sweep(self) -> None:
        """The commands at the door of a host that has gone can no longer hang up by themselves."""
        interval = heartbeat_interval(self.config.settings)
        self.hub.sweep(max(_LEAST_SWEEPS, self.config.settings.node_timeout / interval))
        self.loop.after(interval, self._sweep)

    def _call(self, ticket: int, caller: Identity, knock: Knock) -> None:
        if self._unwritable or not self._halted:  # or else it waits, and is made again after the halt
            self._serve(ticket, lambda: self._dispatch(ticket, caller, knock))

    def _serve(self, ticket: int, action: Callable[[], None]) -> None:
        try:
            action()
        except Refused as refused:
            self.callers.reply(ticket, Refusal(refused.message, refused.detail))
        except Exception as error:
            log.exception("a request has failed")
            self.callers.reply(ticket, Refusal("Unexpected error in slurmctld", repr(error)))
            self._halt(pause=False)

    def _dispatch(self, ticket: int, caller: Identity, knock: Knock) -> None:
        if knock.protocol != PROTOCOL:
            raise Refused("Incompatible versions of client and server code", "install the same batchyard on both")
        if (
            "owner_only" in self.config.settings.controller_parameters
            and caller.uid not in self.engine.core.world.admins
        ):
            raise Refused(ACCESS_DENIED, "this is a personal cluster, which serves only its owner")
        try:
            call: calls.AnyCall = _decode_call(knock.call)
        except Malformed as error:
            raise Refused("Invalid argument", str(error)) from None
        if isinstance(call, calls.Submit) and (difference := self._conf_differences.get(self.callers.host_of(ticket))):
            raise Refused(difference, "copy the controller's slurm.conf and gres.conf to this host")
        if not isinstance(call, (Query, *_WAITING, calls.Shutdown)):
            if self._unwritable:
                raise Refused(self._unwritable.message, self._unwritable.detail)
            self._changes.append(ticket)
        began = time.monotonic()
        if own := self._own_calls.get(type(call)):
            own(ticket, caller, call)
        elif not self._halted:
            self.engine.handle(Called(ticket, caller, call, self.engine.keep(knock.blobs)))
        elif isinstance(call, Query):
            for reply in self.engine.ask(Called(ticket, caller, call)):
                self._carry_out(reply)
        for service in self.services:
            service.served(caller, call, time.monotonic() - began)

    def _read_payload(self, ticket: int, caller: Identity, call: calls.ReadPayload) -> None:
        payload = self.engine.core.own_job(caller, call.job).payload
        _, environment, script = [*map(self.engine.blob, payload[:3]), b"", b"", b""][:3]
        self.callers.reply(ticket, Payload(script, environment))

    def _reconfigure(self, ticket: int, caller: Identity, _: calls.Reconfigure) -> None:
        self.engine.core.world.require_admin(caller, Level.ADMINISTRATOR)
        self._reload()
        self.engine.defer(Reply(ticket, Done()))

    def _reload(self) -> None:
        try:
            config = read_conf(self.config.path)
        except Fatal as error:
            log.error("keeping the old configuration: %s", error)
            raise Refused("Invalid configuration; the old one stays in force", str(error).splitlines()[0]) from None
        if any(getattr(config.settings, name) != getattr(self.config.settings, name) for name in _FIXED):
            log.warning("a new address, port or state folder takes effect only when the daemons restart")
        self.configure(config)

    def configure(self, config: Config) -> None:
        """A node whose hardware is to change gets no work until it has said that it agrees."""
        old = {node.name: _claim(node) for node in self.config.nodes if not node.type}
        for node in config.nodes:
            if old.get(node.name, _claim(node)) != _claim(node):
                self.handle(Absent(node.name))
        self.config = config
        self.handle(Reconfigured(config))
        self.handle(Tick())  # SlurmdTimeout may be shorter now
        self.hub.reload()
        if self.accelerator:
            self.accelerator.configure(config)
        for service in self.services:
            service.configure(config)
        self._register_own_spool()

    def _shut_down(self, ticket: int, caller: Identity, call: calls.Shutdown) -> None:
        self.engine.core.world.require_admin(caller, Level.ADMINISTRATOR)
        self.callers.reply(ticket, Done())
        if call.nodes_too:
            self._flush()
            self.hub.broadcast(link.Quit())
        self.running = False

    def _register_own_spool(self) -> None:
        """PrologSlurmctld and EpilogSlurmctld run under supervisors too, as if on a node."""
        settings = self.config.settings
        context = Context(self.config.path, settings, os.path.join(settings.state_save_location, "hooks"))
        if self.spool:
            self.spool.configure(context)
        else:
            self.spool = Spool(self.loop, context, self.handle, self._register_own_spool)
        self.handle(self.spool.registration(NodeFacts()))

    def _flush(self) -> None:
        try:
            if not self._halted:
                self.engine.flush()
        except StoreError as error:
            log.error("%s", error)
            refusal = Refusal("Unable to save the controller's state", str(error))
            for ticket in self._changes:
                self.callers.reply(ticket, refusal)
            self._halt(pause=True)
            self._unwritable = refusal if self._start_over() else None
        except Exception:
            log.exception("a batch of events has failed")
            self._halt(pause=True)
        self._changes.clear()
        if self._unwritable or not self._halted:
            self.listings.advance()

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case Reply():
                self.callers.reply(effect.ticket, effect.answer, effect.last)
            case Tell():
                self._tell(effect.node, effect.order)
            case Note():
                log.info(f"JobId={effect.job} %s" if effect.job else "%s", effect.text)
            case Mail():
                self.mailer.send(effect, self.config.settings, self.engine.clock.now())
            case Errand() | RunProgram():
                for service in self.services:
                    service.carry_out(effect)

    def _committed(self, effects: Sequence[Effect]) -> None:
        for service in self.services:
            service.committed(effects)

    def _tell(self, node: str, order: AnyOrder | PowerDown) -> None:
        if isinstance(order, Launch):
            order = replace(order, blobs=tuple(map(self.engine.blob, order.step.payload)))
        if node == CONTROLLER and not isinstance(order, PowerDown):
            assert self.spool
            self.spool.obey(order)
        elif not self.hub.send(node, link.timed(order, self.engine.clock.now())):
            self.engine.handle(Absent(node))

    def _halt(self, pause: bool) -> None:
        if not self._halted:
            self._halted = True
            self._faults = self._faults + 1 if abs(self.engine.clock.now() - self._resumed) < _PAUSES[-1] else 0
            self.loop.after(_PAUSES[min(self._faults, len(_PAUSES) - 1)] * pause, self._resume)

    def _resume(self) -> None:
        loaded = self._start_over()
        self._halted, self._unwritable, self._resumed = False, None, self.engine.clock.now()
        if loaded:
            self._register_own_spool()
        else:
            self._halt(pause=True)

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
