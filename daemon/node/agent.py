"""Joins a node's spool and door to the controller."""

import os
import signal
import time

import psutil

from batchyard.client.wire.channel import host_id
from batchyard.client.wire.door import Knock
from batchyard.client.wire.loop import Loop
from batchyard.conf.records import Config
from batchyard.daemon import link
from batchyard.daemon.accelerator import Accelerator
from batchyard.daemon.door import Door
from batchyard.daemon.node.inventory import Inventory
from batchyard.daemon.node.setup import find_node, make_context
from batchyard.daemon.node.uplink import Uplink
from batchyard.daemon.process import Fatal, log, read_conf
from batchyard.daemon.spool import Spool
from batchyard.sched.model.events import Absent, Heartbeat, Registered
from batchyard.sched.model.job import Identity
from batchyard.sched.model.node import NodeFacts, heartbeat_interval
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


class Agent:
    def __init__(self, config: Config, name: str) -> None:
        self.loop, self.config, self.name, self.running = Loop(), config, name, True
        self.inventory = Inventory(self.loop, find_node(config, name), lambda: self.uplink.register())
        context = make_context(config, name, self.inventory.devices)
        self._started, self._incarnation = time.time(), _incarnation(context.spool)
        self.uplink = Uplink(self.loop, config, name, self._registration, self._receive, self._drop_callers)
        self.spool = Spool(self.loop, context, self.uplink.send, self.uplink.register)
        self.spool.warm_up()
        self.accelerator = Accelerator(self.loop, config)
        self.door = Door(self.loop, config.path, "/node", self._forward, lambda n: self.uplink.send(link.CallerLeft(n)))

    def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            self.loop.on_signal(number, lambda: self._receive(link.Quit()))
        self.loop.on_signal(signal.SIGHUP, self._reload)
        self._beat()
        self.loop.run(until=lambda: not self.running)
        self.uplink.send(Absent(self.name))
        self.uplink.close()

    def _registration(self) -> Registered:
        system = os.uname()
        described = f"{system.sysname} {system.release} {system.version}"
        facts = NodeFacts(
            *(self._incarnation, host_id(), system.machine, described, psutil.boot_time(), self._started, *_load()),
            cpus=self.inventory.cpus,
            memory=self.inventory.memory,
            devices=self.inventory.reported,
        )
        return self.spool.registration(facts)

    def _beat(self) -> None:
        if self.uplink.in_step:
            self.uplink.send(Heartbeat(self.name, *_load()))
        else:
            self.uplink.register()
        self.loop.after(heartbeat_interval(self.config.settings), self._beat)

    def _forward(self, number: int, caller: Identity, knock: Knock) -> None:
        if self.uplink.in_step:
            self.uplink.send(link.Forwarded(number, caller, knock))
        else:
            self.door.drop(number)

    def _drop_callers(self) -> None:
        for number in list(self.door.callers):
            self.door.drop(number)

    def _receive(self, message: link.Downward) -> None:
        if isinstance(message, Order):
            self.spool.obey(message)
        elif isinstance(message, link.Relayed):
            self.door.answer(message.number, message.response, message.last)
        elif isinstance(message, link.Reload):
            self._reload()
        elif isinstance(message, link.Quit):
            self.running = False

    def _reload(self) -> None:
        try:
            config = read_conf(self.config.path)
            self.inventory.configure(find_node(config, self.name))
            self.spool.configure(make_context(config, self.name, self.inventory.devices))
            self.accelerator.configure(config)
            self.config = config
        except (Fatal, OSError) as error:
            log.error("keeping the old configuration: %s", error)
