"""Feeds events to the core, commits each batch of their writes, and only then carries out their other effects."""

import hashlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from batchyard.client.wire.codec import PROTOCOL, Malformed, decoder
from batchyard.client.wire.door import Knock
from batchyard.client.wire.loop import Loop, Timer
from batchyard.conf.records import Config
from batchyard.daemon import link
from batchyard.daemon.accelerator import Accelerator
from batchyard.daemon.controller.callers import Callers
from batchyard.daemon.controller.hub import Hub
from batchyard.daemon.controller.listings import Listings
from batchyard.daemon.controller.mailer import Mailer
from batchyard.daemon.controller.store.history import read_history
from batchyard.daemon.controller.store.store import Store, StoreError
from batchyard.daemon.process import Fatal, log, read_conf
from batchyard.daemon.spool import Spool
from batchyard.daemon.step.context import Context
from batchyard.sched.core import Core
from batchyard.sched.model import calls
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
from batchyard.sched.model.node import CONTROLLER, NodeFacts
from batchyard.sched.model.orders import AnyOrder, Launch
from batchyard.sched.model.replies import ACCESS_DENIED, Done, Payload, Refusal, Refused

_decode_call = decoder(calls.AnyCall)
_RECOVERY_PAUSE = 1  # seconds between attempts while the store cannot be written


class Controller:
    def __init__(self, config: Config, store: Store) -> None:
        self.loop, self.store, self.config, self.running = Loop(), store, config, True
        self.core = self._load_core()
        self.hub = Hub(self.loop, config, self._from_node)
        self.callers = Callers(self.loop, config.path, self.hub, self._call, self._handle)
        self.listings, self.mailer = Listings(self.loop, self.callers), Mailer(self.loop)
        self.spool: Spool | None = None
        # One that belongs to SlurmUser could serve nobody else.
        self.accelerator = Accelerator(self.loop, config) if config.settings.slurm_user == "root" else None
        self._effects: list[Effect] = []
        self._blobs: dict[bytes, bytes] = {}
        self._alarm: tuple[float, Timer | None] = 0, None
        self._own_calls: dict[type, Callable[[int, Identity, Any], None]] = {
            calls.ListJobs: lambda ticket, caller, call: self.listings.add(ticket, self.core.list_jobs(caller, call)),
            calls.History: lambda ticket, caller, call: self.listings.add(
                ticket, read_history(store, self.core.visible_history(caller, call)), not store.exclusive
            ),
            calls.ReadPayload: self._read_payload,
            calls.Reconfigure: self._reconfigure,
            calls.Shutdown: self._shut_down,
        }

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.on_signal(number, lambda: setattr(self, "running", False))
        self.loop.on_signal(signal.SIGHUP, lambda: self._guarded(0, self._reload))
        self.loop.before_sleep.append(self._flush)
        self._register_own_spool()
        self.loop.run(until=lambda: not self.running)
        self.hub.close()

    def _load_core(self) -> Core:
        return Core(self.config, frozenset({0, os.getuid()}), self.store.load(), time.time())

    def _handle(self, event: Event) -> None:
        self._effects += self.core.handle(event, time.time())

    def _from_node(self, node: str, message: link.Upward) -> None:
        if isinstance(message, link.Forwarded):
            self.callers.arrive(node, message.number, message.caller, message.knock)
        elif isinstance(message, link.CallerLeft):
            self.callers.leave(node, message.number)
        else:
            if isinstance(message, Registered):
                known = node in self.core.world.fleet.nodes
                log.info("node %s has registered" if known else "node %s is not in this controller's slurm.conf", node)
                self.callers.cut_off(node)
            self._handle(message)

    def _call(self, ticket: int, caller: Identity, knock: Knock) -> None:
        self._guarded(ticket, lambda: self._dispatch(ticket, caller, knock))

    def _guarded(self, ticket: int, action: Callable[[], None]) -> None:
        try:
            action()
        except Refused as refused:
            self.callers.reply(ticket, Refusal(refused.message, refused.detail))
        except Exception as error:  # a fault of ours must cost one request, and not the cluster
            log.exception("a request has failed")
            self.callers.reply(ticket, Refusal("Unexpected error in slurmctld", repr(error)))
            self._recover(None)

    def _dispatch(self, ticket: int, caller: Identity, knock: Knock) -> None:
        if knock.protocol != PROTOCOL:
            raise Refused("Incompatible versions of client and server code", "install the same batchyard on both")
        if "owner_only" in self.config.settings.controller_parameters and not self.core.world.is_admin(caller):
            raise Refused(ACCESS_DENIED, "this is a personal cluster, which serves only its owner")
        try:
            call: calls.AnyCall = _decode_call(knock.call)
        except Malformed as error:
            raise Refused("Invalid argument", str(error)) from None
        if own := self._own_calls.get(type(call)):
            own(ticket, caller, call)
            return
        digests = tuple(hashlib.blake2b(blob, digest_size=20).digest() for blob in knock.blobs)
        self._blobs.update(zip(digests, knock.blobs, strict=True))
        self._handle(Called(ticket, caller, call, digests))

    def _read_payload(self, ticket: int, caller: Identity, call: calls.ReadPayload) -> None:
        payload = self.core.own_job(caller, call.job).payload
        _, environment, script = [self._blobs.get(d) or self.store.blob(d) for d in payload[:3]] or (b"",) * 3
        self._effects.append(Reply(ticket, Payload(script, environment)))

    def _reconfigure(self, ticket: int, caller: Identity, _: calls.Reconfigure) -> None:
        self.core.world.require_admin(caller)
        self._reload()
        self._effects.append(Reply(ticket, Done()))

    def _reload(self) -> None:
        try:
            self.config = read_conf(self.config.path)
        except Fatal as error:
            log.error("keeping the old configuration: %s", error)
            raise Refused("Invalid configuration; the old one stays in force", str(error).splitlines()[0]) from None
        self._handle(Reconfigured(self.config))
        self.hub.broadcast(link.Reload())
        if self.accelerator:
            self.accelerator.configure(self.config)
        self._register_own_spool()

    def _shut_down(self, ticket: int, caller: Identity, call: calls.Shutdown) -> None:
        self.core.world.require_admin(caller)
        self._effects.append(Reply(ticket, Done()))
        self._flush()
        if call.nodes_too:
            self.hub.broadcast(link.Quit())
        self.running = False

    def _register_own_spool(self) -> None:
        """PrologSlurmctld and EpilogSlurmctld run under supervisors too, as if on a node."""
        settings = self.config.settings
        context = Context(self.config.path, settings, os.path.join(settings.state_save_location, "hooks"))
        if self.spool:
            self.spool.configure(context)
        else:
            self.spool = Spool(self.loop, context, self._handle, self._register_own_spool)
        self._handle(self.spool.registration(NodeFacts()))

    def _flush(self) -> None:
        if self.core.wake_time <= time.time():
            self._handle(Tick())
        while self._effects:
            effects, self._effects = self._effects, []
            try:
                self.store.commit([e for e in effects if not isinstance(e, Reply | Tell | Mail)], self._blobs)
            except StoreError as error:
                self._effects = effects
                self._recover(error)
                return
            for effect in effects:
                self._carry_out(effect)
        self._blobs.clear()
        self.listings.advance()
        self._set_alarm(self.core.wake_time)

    def _set_alarm(self, wake_time: float) -> None:
        def ring() -> None:
            self._alarm = 0, None
            self._handle(Tick())

        if wake_time != self._alarm[0]:
            if self._alarm[1]:
                self._alarm[1].cancel()
            self._alarm = wake_time, self.loop.after(min(wake_time - time.time(), 30), ring)

    def _carry_out(self, effect: Effect) -> None:
        match effect:
            case Reply():
                self.callers.reply(effect.ticket, effect.answer, effect.last)
            case Tell():
                self._tell(effect.node, effect.order)
            case Note():
                log.info(f"JobId={effect.job} %s" if effect.job else "%s", effect.text)
            case Mail():
                self.mailer.send(effect, self.config.settings, time.time())

    def _tell(self, node: str, order: AnyOrder) -> None:
        if isinstance(order, Launch):
            order = replace(order, blobs=tuple(map(self.store.blob, order.step.payload)))
        if node == CONTROLLER:
            assert self.spool
            self.spool.obey(order)
        elif not self.hub.send(node, order):
            self._handle(Absent(node))

    def _recover(self, error: StoreError | None) -> None:
        """Memory is ahead of the disk: goes back to the disk, and has every caller and node say where it stands."""
        effects, self._effects = self._effects, []
        if error:
            log.error("%s", error)
            for effect in effects:
                if isinstance(effect, Reply) and effect.last:
                    self.callers.reply(effect.ticket, Refusal("Unable to save the controller's state", str(error)))
        for node in (CONTROLLER, *self.hub.peers):
            self.callers.cut_off(node)
        self._effects.clear()
        self.core = self._load_core()
        self.loop.after(_RECOVERY_PAUSE if error else 0, self._resync)

    def _resync(self) -> None:
        self.hub.broadcast(link.Resync())
        self._register_own_spool()
