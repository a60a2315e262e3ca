"""Measures how busy a node's accelerators are."""

from collections.abc import Callable

from batchyard.client.wire.loop import Loop
from batchyard.daemon.node.inventory import Inventory
from batchyard.daemon.spool import Spool
from batchyard.sched.model.telemetry import DeviceUse


class Meter:
    def __init__(
        self, loop: Loop, inventory: Inventory, spool: Spool, report: Callable[[tuple[DeviceUse, ...]], object]
    ) -> None:
        self.use: tuple[DeviceUse, ...] = ()
