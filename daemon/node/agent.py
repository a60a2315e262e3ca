"""A host that is a node: joins its spool to the controller."""

import os
import time

import psutil

from batchyard.client.wire.channel import host_id
from batchyard.client.wire.loop import Loop
from batchyard.conf.records import Config
from batchyard.daemon import link
from batchyard.daemon.node.host import Host
from batchyard.daemon.node.inventory import Inventory
from batchyard.daemon.node.meter import Meter
from batchyard.daemon.node.setup import find_node, make_context
from batchyard.daemon.process import Fatal, log
from batchyard.daemon.spool import Spool
from batchyard.sched.availability import conf_digest, shortfalls
from batchyard.sched.model.events import Heartbeat, Metered, Registered
from batchyard.sched.model.node import NodeFacts
from batchyard.sched.model.orders import Order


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
    def __init__(self, loop: Loop, config: Config, name: str) -> None:
        self._node = find_node(config, name)
        self.inventory = Inventory(loop, self._node, self._devices_changed, config)
        context = make_context(config, name, self.inventory.devices)
        self._started, self._incarnation = time.time(), _incarnation(context.spool)
        super().__init__(loop, config, name)
        self.spool = Spool(loop, context, self.uplink.send, self.uplink.register)
        self.meter = Meter(loop, self.inventory, self.spool, lambda use: self.uplink.send(Metered(name, use)))
        self.spool.warm_up()
        self._warn_of_shortfalls()

    def _registration(self) -> Registered:
        system = os.uname()
        described = f"{system.sysname} {system.release} {system.version}"
        facts = NodeFacts(
            *(self._incarnation, host_id(), system.machine, described, psutil.boot_time(), self._started, *_load()),
            cpus=self.inventory.cpus,
            memory=self.inventory.memory,
            conf_digest=conf_digest(self.config.settings, self._node),
            devices=self.inventory.reported,
            use=self.meter.use,
        )
        return self.spool.registration(facts)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self.name, *_load())

    def _receive(self, message: link.Downward) -> None:
        match message:
            case Order():
                self.spool.obey(message)
            case link.Timed():
                self.spool.obey(message.by_clock(time.time()))
            case link.Quit():
                self.running = False
            case _:
                super()._receive(message)

    def _configure(self, config: Config) -> None:
        node = find_node(config, self.name)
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
