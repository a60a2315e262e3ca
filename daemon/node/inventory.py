"""What a node really has, for as long as its daemon runs."""

import psutil

from batchyard.client.wire.loop import Callback, Loop
from batchyard.conf.records import Config, NodeConf
from batchyard.daemon.node import hardware


class Inventory:
    """`on_change` is called when `devices` has changed by itself."""

    def __init__(self, loop: Loop, node: NodeConf, on_change: Callback, config: Config | None = None) -> None:
        self._loop, self._on_change = loop, on_change
        self.configure(node, config)

    def configure(self, node: NodeConf, config: Config | None = None) -> None:
        self.cpus, self.memory = len(hardware.cpu_order()), psutil.virtual_memory().total >> 20
        self.devices = hardware.devices_of(node)
        self.reported = () if self.devices == node.hardware.devices else self.devices
