"""A host that is a node: joins its spool to the controller."""

import os
import time

import psutil

from batchyard.client.wire.channel import host_id
from batchyard.client.wire.loop import Loop
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config
from batchyard.daemon import link, programs
from batchyard.daemon.node.definition import Stated, own_node, pinned
from batchyard.daemon.node.host import Host
from batchyard.daemon.node.inventory import Inventory
from batchyard.daemon.node.meter import Meter
from batchyard.daemon.node.setup import find_node, make_context
from batchyard.daemon.process import Fatal, log
from batchyard.daemon.spool import Spool
from batchyard.sched.availability import conf_digest, shortfalls
from batchyard.sched.model.events import Heartbeat, Metered, Registered
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.orders import Order, PowerDown

_NOTHING = Stated()


def _incarnation(spool: str) -> str:
    """Launches are remembered for as long as this stays the same."""
    path = os.path.join(spool, "id")
    if not os.path.exists(path):
        with open(path, "w") as file:
            file.write(os.urandom(8).hex())
    with open(path) as file:
        return f"{file.read()}/{host_id().partition('/')[0]}"


def _load() -> tuple[float, int]:
    return os.getloadavg()[1], psutil.virtual_memory().available >> 20


class Agent(Host):
    def __init__(self, loop: Loop, config: Config, name: str, stated: Stated = _NOTHING) -> None:
        self._node, self._stated = own_node(config, name, stated), stated
        config = self._with_own_node(config)
        self.inventory = Inventory(loop, self._node, self._devices_changed, config)
        context = make_context(config, name, self.inventory.devices)
        self._started, self._incarnation = time.time(), _incarnation(context.spool)
        super().__init__(loop, config, name)
        self.spool = Spool(loop, context, self.uplink.send, self.uplink.register)
        self.meter = Meter(loop, self.inventory, self.spool, lambda use: self.uplink.send(Metered(name, use)))
        self.spool.warm_up()
        self._warn_of_shortfalls()

    def _registration(self) -> Registered:
        system, stated = os.uname(), self._stated
        booted = self._started if stated.rebooted else psutil.boot_time()
        described = f"{system.sysname} {system.release} {system.version}"
        facts = NodeFacts(
            *(self._incarnation, host_id(), system.machine, described, booted, self._started, *_load()),
            cpus=self.inventory.cpus,
            memory=self.inventory.memory,
            conf_digest=conf_digest(self.config.settings, self._node),
            devices=self.inventory.reported,
            use=self.meter.use,
            hostname=short_hostname(),
            instance_id=stated.instance_id,
            instance_type=stated.instance_type,
            extra=stated.extra,
            time_left=None if stated.time_left is None else stated.time_left - (time.time() - self._started),
            definition=stated.definition,
        )
        return self.spool.registration(facts)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self.name, *_load())

    def _receive(self, message: link.Downward) -> None:
        match message:
            case PowerDown():
                programs.start(message.words, {"SLURM_NODE_NAME": self.name}, message.timeout)
            case Order():
                self.spool.obey(message)
            case link.Timed():
                self.spool.obey(message.by_clock(time.time()))
            case link.Quit():
                self.running = False
            case _:
                super()._receive(message)

    def _with_own_node(self, config: Config) -> Config:
        return pinned(config, self._node) if self._node.type or self._stated.definition else config

    def _configure(self, config: Config) -> None:
        node = find_node(config := self._with_own_node(config), self.name)
        self.inventory.configure(node, config)
        self.spool.configure(make_context(config, self.name, self.inventory.devices))
        super()._configure(config)
        self._node = node
        self._warn_of_shortfalls()

    def _devices_changed(self) -> None:
        try:
            self.spool.configure(make_context(self.config, self.name, self.inventory.devices))
        except (Fatal, OSError) as error:
            log.error("%s", error)
        self.uplink.register()

    def _warn_of_shortfalls(self) -> None:
        facts = NodeFacts(cpus=self.inventory.cpus, memory=self.inventory.memory)
        for shortfall in shortfalls(self.config.settings, self._node, facts):
            log.warning("%s", shortfall)
