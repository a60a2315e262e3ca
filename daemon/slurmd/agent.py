"""What slurmd and sackd do once they have started: register with the controller, and act on its messages.

A host sends its whole state in each registration, and registers again whenever that state may have changed or a
message may have been lost. The controller reconciles from that, so no message here needs to be retried.
"""

import os
import signal
import time
from pathlib import Path

import psutil
from msgspec.structs import replace

from batchyard.client.transport.channel import host_id
from batchyard.client.transport.loop import EventLoop
from batchyard.conf.location import short_hostname
from batchyard.conf.records import Config
from batchyard.daemon.common import link, programs
from batchyard.daemon.common.forkserver import ForkServerManager
from batchyard.daemon.common.process import FatalError, log, read_conf, set_log_level
from batchyard.daemon.common.summarizer import Summarizer
from batchyard.daemon.slurmd.broadcast import BroadcastReceivers
from batchyard.daemon.slurmd.controller_connection import ControllerConnection
from batchyard.daemon.slurmd.definition import NodeOptions, find_node, own_node, with_node
from batchyard.daemon.slurmd.gpu_monitor import GpuMonitor
from batchyard.daemon.slurmd.inventory import HardwareInventory
from batchyard.daemon.slurmd.node_setup import enforced_constraints, make_context
from batchyard.daemon.slurmd.spool import Spool, end_orphan_tasks
from batchyard.sched.model.broadcast import ReceiveBroadcast
from batchyard.sched.model.node import DeviceId, NodeFacts
from batchyard.sched.model.node_commands import AnyStepCommand, LaunchStep, NodeCommand, PowerDownNode
from batchyard.sched.model.node_reports import Heartbeat, NodeDisconnected, NodeRegistered
from batchyard.sched.model.node_validation import conf_digest, required_constraints, resource_shortfalls

_NO_OPTIONS = NodeOptions()

# Files in the spool.
_SPOOL_ID_FILE = "id"  # made at random with the spool
_STORE_ID_FILE = "store-id"  # the id of the controller's store that gave this node its last job


class HostAgent:
    """On any host but the controller's, lets that host's commands reach the cluster. sackd is no more than this."""

    def __init__(self, loop: EventLoop, config: Config, name: str) -> None:
        self._loop = loop
        self._config = config
        self._name = name
        self._is_running = True
        self._controller = ControllerConnection(loop, config, name, self._registration, self._heartbeat, self._receive)
        self._fork_server = ForkServerManager(loop, config)

    def run(self) -> None:
        self._loop.on_signal(signal.SIGTERM, self._stop)
        self._loop.on_signal(signal.SIGINT, self._stop)
        self._loop.on_signal(signal.SIGHUP, self._reload_config)
        self._loop.run(until=lambda: not self._is_running)
        self._controller.send(NodeDisconnected(self._name))
        self._controller.close()

    def _stop(self) -> None:
        self._is_running = False

    def _registration(self) -> NodeRegistered:
        return NodeRegistered(self._name, NodeFacts(conf_digest=conf_digest(self._config.settings, None)))

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self._name)

    def _receive(self, message: link.ToNode) -> None:
        match message:
            case link.SetNodeLogLevel():
                set_log_level(message.level)
            case link.ReloadConfig():
                reject_reason = self._reload_config()
                self._controller.send(link.ConfigReloaded(message.generation, reject_reason or ""))
            case link.HeartbeatAck() if self._controller.reject_reason and self._config_file_has_changed():
                self._reload_config()  # the change may have put right what the controller rejects

    def _config_file_has_changed(self) -> bool:
        try:
            return read_conf(self._config.path, quietly=True) != self._config
        except FatalError:
            return False

    def _reload_config(self) -> str | None:
        """Returns the reason if the old conf has to stay."""
        reject_reason = None
        try:
            self._configure(read_conf(self._config.path))
        except (FatalError, OSError) as error:
            log.error("keeping the old configuration: %s", error)
            reject_reason, _, _ = str(error).partition("\n")
        self._controller.register()
        return reject_reason

    def _configure(self, config: Config) -> None:
        self._fork_server.configure(config)
        self._config = config


class NodeAgent(HostAgent):
    """On a host that is a node, also joins the spool and the hardware to the controller."""

    def __init__(self, loop: EventLoop, config: Config, name: str, options: NodeOptions = _NO_OPTIONS) -> None:
        self._options = options
        self._node = own_node(config, name, options)
        config = self._with_own_node(config)
        self._inventory = HardwareInventory(loop, self._node, self._on_devices_changed, config)
        self._context = make_context(config, name, self._inventory.devices)

        spool_id_file = Path(self._context.spool, _SPOOL_ID_FILE)
        spool_is_new = not spool_id_file.exists()
        end_orphan_tasks(self._context, spool_is_new)
        if spool_is_new:
            spool_id_file.write_text(os.urandom(8).hex())
        boot_id, _, _ = host_id().partition("/")
        # The node remembers its launches for as long as this stays the same.
        self._incarnation = f"{spool_id_file.read_text()}/{boot_id}"
        self._start_time = time.time()

        self._store_id_file = Path(self._context.spool, _STORE_ID_FILE)
        self._store_id = self._store_id_file.read_text(errors="replace") if self._store_id_file.exists() else ""
        self._controller_store_id = ""  # as the last RegistrationAck gave it

        # The connection asks for a registration only from the loop, by when the spool exists.
        super().__init__(loop, config, name)
        self._spool = Spool(loop, self._context, self._controller.send, self._controller.register)
        self._gpu_monitor = GpuMonitor(loop, self._inventory, self._spool, self._context, self._controller.send)
        self._summarizer = Summarizer(loop, self._controller.send)
        self._broadcast_receivers = BroadcastReceivers(name)
        self._spool.start_slurmstepd()
        self._warn_of_shortfalls()

    def _receive(self, message: link.ToNode) -> None:
        match message:
            case PowerDownNode():
                programs.run_in_background(message.argv, {"SLURM_NODE_NAME": self._name}, message.timeout)
            case ReceiveBroadcast():
                self._broadcast_receivers.start(message)
            case NodeCommand():
                self._handle_step_command(message)
            case link.TimestampedCommand():
                self._handle_step_command(message.on_local_clock(time.time()))
            case link.SummarizeJob():
                self._summarizer.start(message, self._config.path)
            case link.RegistrationAck():
                self._controller_store_id = message.store_id
            case link.ShutDownNode():
                self._stop()
            case _:
                super()._receive(message)

    def _handle_step_command(self, command: AnyStepCommand) -> None:
        if isinstance(command, LaunchStep):
            self._record_store_id()
        self._spool.handle(command)

    def _record_store_id(self) -> None:
        """So that a controller can later tell whether the jobs in this spool are its own."""
        if not self._controller_store_id or self._controller_store_id == self._store_id:
            return
        self._store_id = self._controller_store_id
        try:
            self._store_id_file.write_text(self._store_id)
        except OSError as error:
            log.error("cannot write %s: %s", self._store_id_file, error.strerror)

    # What the node says of itself

    def _registration(self) -> NodeRegistered:
        return replace(self._spool.registration(self._facts()), gpu_processes=self._gpu_monitor.processes)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(self._name, _load_average(), _free_memory())

    def _facts(self) -> NodeFacts:
        system = os.uname()
        options = self._options
        time_left = options.time_left
        if time_left is not None:
            time_left -= time.time() - self._start_time
        enforced = enforced_constraints(self._context)
        if "OverMemoryKill" in required_constraints(self._config):  # it works by sampling, and so on any machine
            enforced.append("OverMemoryKill")
        return NodeFacts(
            incarnation=self._incarnation,
            host_id=host_id(),
            arch=system.machine,
            os=f"{system.sysname} {system.release} {system.version}",
            boot_time=self._start_time if options.rebooted else psutil.boot_time(),
            start_time=self._start_time,
            load=_load_average(),
            free_memory=_free_memory(),
            cpus=self._inventory.cpus,
            memory=self._inventory.memory,
            conf_digest=conf_digest(self._config.settings, self._node),
            devices=self._inventory.devices_to_report,
            use=self._gpu_monitor.utilization,
            hostname=short_hostname(),
            instance_id=options.instance_id,
            instance_type=options.instance_type,
            extra=options.extra,
            topology=options.topology,
            time_left=time_left,
            definition=options.definition,
            device_ids=tuple(DeviceId(device.name, device.uuid, device.files) for device in self._context.devices),
            enforced=tuple(enforced),
            store_id=self._store_id,
        )

    def _warn_of_shortfalls(self) -> None:
        facts = NodeFacts(cpus=self._inventory.cpus, memory=self._inventory.memory)
        for shortfall in resource_shortfalls(self._config.settings, self._node, facts):
            log.warning("%s", shortfall)

    # Changes of the conf and of the hardware

    def _configure(self, config: Config) -> None:
        """Raises FatalError or OSError, and then the old conf stays in force."""
        spool_dir = self._config.settings.spool_dir
        if config.settings.spool_dir != spool_dir:
            log.warning("a new SlurmdSpoolDir takes effect when slurmd restarts, which kills the jobs of the old one")
            config = replace(config, settings=replace(config.settings, spool_dir=spool_dir))
        config = self._with_own_node(config)
        node = find_node(config, self._name)
        self._inventory.configure(node, config)
        try:
            self._renew_context(config)
        except (FatalError, OSError):
            self._inventory.configure(self._node, self._config)
            raise
        super()._configure(config)
        set_log_level(config.settings.node_debug)
        self._node = node
        self._warn_of_shortfalls()

    def _with_own_node(self, config: Config) -> Config:
        """A node that is dynamic, or that was launched from a NodeType, stays as it began whatever the conf says."""
        if self._node.type or self._options.definition:
            return with_node(config, self._node)
        return config

    def _on_devices_changed(self) -> None:
        try:
            self._renew_context(self._config)
        except (FatalError, OSError) as error:
            log.error("%s", error)
        self._controller.register()

    def _renew_context(self, config: Config) -> None:
        self._context = make_context(config, self._name, self._inventory.devices)
        self._spool.switch_context(self._context)


def _load_average() -> float:
    _, over_five_minutes, _ = os.getloadavg()
    return over_five_minutes


def _free_memory() -> int:
    """In MiB."""
    return psutil.virtual_memory().available >> 20
