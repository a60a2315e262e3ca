"""Measures how a node's GPUs are used, for its steps and for the controller."""

import time
from collections.abc import Callable

from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.slurmd.gpu_processes import gpu_processes
from batchyard.daemon.slurmd.inventory import HardwareInventory
from batchyard.daemon.slurmd.spool import Spool
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.sched.model.events import DeviceUseMeasured
from batchyard.sched.model.step import HOOKS
from batchyard.sched.model.telemetry import IDLE_BELOW, GpuLoad, GpuReading, GpuReadings, GpuUtilization

_BUSY_STEP, _MEMORY_STEP = 5, 256  # percent and MiB; less is not news


class GpuMonitor:
    def __init__(
        self,
        loop: EventLoop,
        inventory: HardwareInventory,
        spool: Spool,
        context: NodeContext,
        report: Callable[[DeviceUseMeasured], object],
    ) -> None:
        self._loop, self._inventory, self._spool, self._context, self._report = loop, inventory, spool, context, report
        self.use = _use_of(inventory.first_readings, ())  # these two are as they were last reported
        self.processes = gpu_processes(inventory.first_readings, context, spool.running)
        self._wait()

    def _wait(self) -> None:
        self._loop.after(self._inventory.reading_interval, lambda: self._inventory.read(self._take))

    def _take(self, gpus: dict[int, GpuReading]) -> None:
        """Processes are reported at every reading, since the verdict on each depends on the jobs that run then."""
        self._wait()
        if gpus:
            self._tell_steps(gpus)
        use = _use_of(gpus, self.use)
        has_moved = len(use) != len(self.use) or any(map(_has_moved, self.use, use))
        if has_moved:
            self.use = use
        had_processes = bool(self.processes)
        self.processes = gpu_processes(gpus, self._context, self._spool.running)
        if has_moved or had_processes or self.processes:
            self._report(DeviceUseMeasured(self._context.node, self.use, self.processes))

    def _tell_steps(self, gpus: dict[int, GpuReading]) -> None:
        eldest: dict[int, int] = {}
        for key in sorted(self._spool.running, key=lambda key: key.step):
            if key.step not in HOOKS:
                self._spool.obey(GpuReadings(key, gpus, for_job=eldest.setdefault(key.job, key.step) == key.step))


def _use_of(gpus: dict[int, GpuReading], before: tuple[GpuUtilization, ...]) -> tuple[GpuUtilization, ...]:
    idle_since = {each.device: each.idle_since for each in before}
    use = []
    for position, reading in gpus.items():
        load = reading.load
        if load != GpuLoad():
            is_idle = load.busy is not None and load.busy < IDLE_BELOW
            since = (idle_since.get(position) or time.time()) if is_idle else 0
            use.append(GpuUtilization(position, load.busy, load.memory and load.memory >> 20, since))
    return tuple(use)


def _has_moved(old: GpuUtilization, new: GpuUtilization) -> bool:
    def apart(first: int | None, second: int | None, step: int) -> bool:
        return first != second if first is None or second is None else abs(first - second) >= step

    return (
        old.device != new.device
        or old.idle_since != new.idle_since
        or apart(old.busy, new.busy, _BUSY_STEP)
        or apart(old.memory, new.memory, _MEMORY_STEP)
    )
