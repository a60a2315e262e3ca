"""A host that is a node: joins its spool to the controller."""

import os
import time
from pathlib import Path

import psutil
from msgspec.structs import replace

from batchyard.client.transport.channel import host_id
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config
from batchyard.daemon.common import link, programs
from batchyard.daemon.common.process import FatalError, log
from batchyard.daemon.slurmd.definition import NodeOptions, own_node, pinned
from batchyard.daemon.slurmd.gpu_monitor import GpuMonitor
from batchyard.daemon.slurmd.host import HostAgent
from batchyard.daemon.slurmd.inventory import HardwareInventory
from batchyard.daemon.slurmd.node_setup import enforced, find_node, make_context
from batchyard.daemon.slurmd.orphans import end_orphan_tasks
from batchyard.daemon.slurmd.spool import Spool
from batchyard.sched.availability import conf_digest, constraints, shortfalls
from batchyard.sched.model.events import Heartbeat, NodeRegistered
from batchyard.sched.model.node import DeviceId, NodeFacts
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, NodeCommand, PowerDownNode

_NOTHING = NodeOptions()
_SPOOL_ID, _STORE_ID = "id", "store-id"  # files in the spool


def _spool_id(spool: str) -> str:
    """Launches are remembered for as long as this and the boot's id stay the same."""
    path = Path(spool, _SPOOL_ID)
    if not path.exists():
        path.write_text(os.urandom(8).hex())
    return path.read_text()


def _load() -> tuple[float, int]:
    return os.getloadavg()[1], psutil.virtual_memory().available >> 20


class NodeAgent(HostAgent):
    def __init__(self, loop: EventLoop, config: Config, name: str, stated: NodeOptions = _NOTHING) -> None:
        self._node, self._stated = own_node(config, name, stated), stated
        config = self._with_own_node(config)
        self.inventory = HardwareInventory(loop, self._node, self._devices_changed, config)
        context = self._context = make_context(config, name, self.inventory.devices)
        end_orphan_tasks(context, spool_is_new=not Path(context.spool, _SPOOL_ID).exists())
        self._started = time.time()
        self._incarnation = f"{_spool_id(context.spool)}/{host_id().partition('/')[0]}"
        self._store_id_file = Path(context.spool, _STORE_ID)
        self._store_id = self._store_id_file.read_text(errors="replace") if self._store_id_file.exists() else ""
        self._controller_store_id = ""
        super().__init__(loop, config, name)
        self.spool = Spool(loop, context, self.uplink.send, self.uplink.register)
        self.meter = GpuMonitor(loop, self.inventory, self.spool, context, self.uplink.send)
        self.spool.warm_up()
        self._warn_of_shortfalls()

    def _registration(self) -> NodeRegistered:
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
            device_ids=tuple(DeviceId(each.name, each.uuid, each.files) for each in self._context.devices),
            enforced=self._enforced(),
            store_id=self._store_id,
        )
        return replace(self.spool.registration(facts), gpu_processes=self.meter.processes)

    def _enforced(self) -> tuple[str, ...]:
        by_sampling = ["OverMemoryKill"] if "OverMemoryKill" in constraints(self.config) else []
        return (*enforced(self._context), *by_sampling)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self.name, *_load())

    def _receive(self, message: link.ToNode) -> None:
        match message:
            case PowerDownNode():
                programs.run_in_background(message.argv, {"SLURM_NODE_NAME": self.name}, message.timeout)
            case NodeCommand():
                self._obey(message)
            case link.TimestampedCommand():
                self._obey(message.on_local_clock(time.time()))
            case link.RegistrationAck():
                self._controller_store_id = message.store_id
            case link.ShutDownNode():
                self.running = False
            case _:
                super()._receive(message)

    def _obey(self, order: AnyStepCommand) -> None:
        if isinstance(order, LaunchStep) and self._controller_store_id not in ("", self._store_id):
            self._store_id = self._controller_store_id
            try:
                self._store_id_file.write_text(self._store_id)
            except OSError as error:
                log.error("cannot write %s: %s", self._store_id_file, error.strerror)
        self.spool.obey(order)

    def _with_own_node(self, config: Config) -> Config:
        return pinned(config, self._node) if self._node.type or self._stated.definition else config

    def _configure(self, config: Config) -> None:
        if config.settings.spool_dir != self.config.settings.spool_dir:
            log.warning("a new SlurmdSpoolDir takes effect when slurmd restarts, which kills the jobs of the old one")
            config = replace(config, settings=replace(config.settings, spool_dir=self.config.settings.spool_dir))
        node = find_node(config := self._with_own_node(config), self.name)
        self.inventory.configure(node, config)
        try:
            self._renew_context(config)
        except (FatalError, OSError):
            self.inventory.configure(self._node, self.config)
            raise
        super()._configure(config)
        self._node = node
        self._warn_of_shortfalls()

    def _renew_context(self, config: Config) -> None:
        self._context = make_context(config, self.name, self.inventory.devices)
        self.spool.configure(self._context)

    def _devices_changed(self) -> None:
        try:
            self._renew_context(self.config)
        except (FatalError, OSError) as error:
            log.error("%s", error)
        self.uplink.register()

    def _warn_of_shortfalls(self) -> None:
        facts = NodeFacts(cpus=self.inventory.cpus, memory=self.inventory.memory)
        for shortfall in shortfalls(self.config.settings, self._node, facts):
            log.warning("%s", shortfall)
