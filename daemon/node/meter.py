"""Measures how a node's GPUs are used, for its steps and for the controller."""

import time
from collections.abc import Callable

from batchyard.client.wire.loop import Loop
from batchyard.daemon.node.inventory import Inventory
from batchyard.daemon.node.outside_use import outside_use
from batchyard.daemon.spool import Spool
from batchyard.daemon.step.context import Context
from batchyard.sched.model.step import HOOKS
from batchyard.sched.model.telemetry import IDLE_BELOW, DeviceUse, Load, Reading, Readings

_BUSY_STEP, _MEMORY_STEP = 5, 256  # percent and MiB; less is not news


class Meter:
    def __init__(
        self,
        loop: Loop,
        inventory: Inventory,
        spool: Spool,
        context: Context,
        report: Callable[[tuple[DeviceUse, ...]], object],
    ) -> None:
        self._loop, self._inventory, self._spool, self._context, self._report = loop, inventory, spool, context, report
        self.use: tuple[DeviceUse, ...] = ()  # as it was last reported
        self.use = self._use_of(inventory.first_readings)
        self._wait()

    def _wait(self) -> None:
        self._loop.after(self._inventory.reading_interval, lambda: self._inventory.read(self._take))

    def _take(self, gpus: dict[int, Reading]) -> None:
        self._wait()
        if gpus:
            self._tell_steps(gpus)
        use = self._use_of(gpus)
        # The controller tells whose an unattributed process is by whether a job holds the card, which may have changed.
        unsettled = any(each.unattributed for each in use)
        if unsettled or len(use) != len(self.use) or any(map(_has_moved, self.use, use)):
            self.use = use
            self._report(use)

    def _use_of(self, gpus: dict[int, Reading]) -> tuple[DeviceUse, ...]:
        idle_since = {each.device: each.idle_since for each in self.use}
        use = []
        for position, reading in gpus.items():
            load = reading.load
            others = outside_use(reading, self._context.spool, self._context.conf)
            if load == Load() and not any(others):
                continue
            idle = load.busy is not None and load.busy < IDLE_BELOW
            since = (idle_since.get(position) or time.time()) if idle else 0
            use.append(DeviceUse(position, load.busy, load.memory and load.memory >> 20, since, *others))
        return tuple(use)

    def _tell_steps(self, gpus: dict[int, Reading]) -> None:
        eldest: dict[int, int] = {}
        for key in sorted(self._spool.running, key=lambda key: key.step):
            if key.step not in HOOKS:
                self._spool.obey(Readings(key, gpus, for_job=eldest.setdefault(key.job, key.step) == key.step))


def _has_moved(old: DeviceUse, new: DeviceUse) -> bool:
    def apart(first: int | None, second: int | None, step: int) -> bool:
        return first != second if first is None or second is None else abs(first - second) >= step

    return (
        old.device != new.device
        or old.idle_since != new.idle_since
        or old.outside != new.outside
        or old.unattributed != new.unattributed
        or apart(old.busy, new.busy, _BUSY_STEP)
        or apart(old.memory, new.memory, _MEMORY_STEP)
    )
