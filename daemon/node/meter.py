"""Measures how busy a node's GPUs are, for its steps and for the controller."""

import time
from collections.abc import Callable

from batchyard.client.wire.loop import Loop
from batchyard.daemon.node.inventory import Inventory
from batchyard.daemon.spool import Spool
from batchyard.sched.model.step import HOOKS
from batchyard.sched.model.telemetry import IDLE_BELOW, DeviceUse, Load, Reading, Readings

_BUSY_STEP, _MEMORY_STEP = 5, 256  # percent and MiB; less is not news


class Meter:
    def __init__(
        self, loop: Loop, inventory: Inventory, spool: Spool, report: Callable[[tuple[DeviceUse, ...]], object]
    ) -> None:
        self.use: tuple[DeviceUse, ...] = ()  # as it was last reported
        self._loop, self._inventory, self._spool, self._report = loop, inventory, spool, report
        self._wait()

    def _wait(self) -> None:
        self._loop.after(self._inventory.reading_interval, lambda: self._inventory.read(self._take))

    def _take(self, gpus: dict[int, Reading]) -> None:
        self._wait()
        if gpus:
            self._tell_steps(gpus)
        known = {each.device: each for each in self.use}
        use = tuple(_use(position, reading.load, known.get(position)) for position, reading in gpus.items())
        if list(gpus) != list(known) or any(map(_has_moved, self.use, use)):
            self.use = use
            self._report(use)

    def _tell_steps(self, gpus: dict[int, Reading]) -> None:
        eldest: dict[int, int] = {}
        for key in sorted(self._spool.running, key=lambda key: key.step):
            if key.step not in HOOKS:
                self._spool.obey(Readings(key, gpus, for_job=eldest.setdefault(key.job, key.step) == key.step))


def _use(position: int, load: Load, before: DeviceUse | None) -> DeviceUse:
    idle = load.busy is not None and load.busy < IDLE_BELOW
    since = ((before and before.idle_since) or time.time()) if idle else 0
    return DeviceUse(position, load.busy, load.memory and load.memory >> 20, since)


def _has_moved(old: DeviceUse, new: DeviceUse) -> bool:
    def apart(first: int | None, second: int | None, step: int) -> bool:
        return first != second if first is None or second is None else abs(first - second) >= step

    return (
        old.idle_since != new.idle_since
        or apart(old.busy, new.busy, _BUSY_STEP)
        or apart(old.memory, new.memory, _MEMORY_STEP)
    )
