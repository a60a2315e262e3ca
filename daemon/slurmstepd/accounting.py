"""Works out what a step uses of its GPUs, from the readings that the node daemon passes on."""

import os
import time
from collections.abc import Container, Mapping
from functools import reduce

from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.local_step import LocalStep, Task
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.telemetry import GpuLoad, GpuReading, GpuReadings
from batchyard.sched.model.usage import Usage, merge_usage, task_usage

_UNREAD = GpuReading(GpuLoad())


class GpuUsage:
    def __init__(self, plan: LocalStep) -> None:
        self._plan = plan
        self._peaks: dict[int, dict[str, int]] = {}
        self._busy: int | None = None  # at the last reading; it is taken to hold until the next
        self._since, self._gpu_time = time.monotonic(), 0.0

    def note(self, readings: GpuReadings, running: Mapping[int, Task]) -> None:
        held = self._gpus(self._plan.share.resources)
        pids = {pid for at in held for pid in readings.gpus.get(at, _UNREAD).processes or ()}
        tasks = {pid: task for pid in pids if (task := _task_of(pid, running))}
        for task in running.values():
            self._note_peaks(readings, held, task.rank, {pid for pid, its in tasks.items() if its is task})
        self._count_time(readings, held, tasks)

    def usage(self) -> Usage:
        node = self._plan.context.node
        each = [task_usage(node, rank, peak) for rank, peak in self._peaks.items()]
        if self._busy is not None:
            milliseconds = round(1000 * (self._gpu_time + self._pending(self._busy)))
            each.append(task_usage(node, self._plan.tasks[0].rank, {"gputime": milliseconds}))
        return reduce(merge_usage, each, Usage())

    def _note_peaks(self, readings: GpuReadings, held: dict[int, bool], rank: int, pids: Container[int]) -> None:
        total = _total([self._of_task(readings.gpus.get(at, _UNREAD), pids, whole) for at, whole in held.items()])
        peak = self._peaks.setdefault(rank, {})
        for name, value in (("gpuutil", total.busy), ("gpumem", total.memory)):
            if value is not None:
                peak[name] = max(value, peak.get(name, 0))

    def _count_time(self, readings: GpuReadings, held: dict[int, bool], pids: Container[int]) -> None:
        """A GPU that is all the job's counts whoever keeps it busy, since a container's processes may not be ours."""
        counted = [
            readings.gpus.get(at, _UNREAD).load if whole else _of_processes(readings.gpus.get(at, _UNREAD), pids)
            for at, whole in self._gpus(self._plan.job_share.resources).items()
            if (readings.for_job if whole else at in held)
        ]
        if (busy := _total(counted).busy) is not None:
            self._gpu_time += self._pending(busy if self._busy is None else self._busy)
            self._busy, self._since = busy, time.monotonic()
        elif not counted:  # another step does
            self._since = time.monotonic()

    def _pending(self, busy: int) -> float:
        return busy / 100 * (time.monotonic() - self._since)

    def _gpus(self, resources: Resources) -> dict[int, bool]:
        """The position of each, and whether all of it is held."""
        held = dict.fromkeys(set_bits(resources.devices), True)
        held |= {part.device: part.amount == part.whole for part in resources.fractions}
        return {at: held[at] for at, each in enumerate(self._plan.context.devices) if at in held and each.name == "gpu"}

    def _of_task(self, reading: GpuReading, pids: Container[int], whole: bool) -> GpuLoad:
        """Where the driver does not tell processes apart, the tasks get equal parts of a GPU that is all theirs."""
        if reading.processes is not None or not whole:
            return _of_processes(reading, pids)
        load, tasks = reading.load, len(self._plan.tasks)
        return GpuLoad(load.busy and round(load.busy / tasks), load.memory and load.memory // tasks)


def _task_of(pid: int, running: Mapping[int, Task]) -> Task | None:
    """A process that has left its task, as a server does, is the supervisor's child. It counts for the first task."""
    for ancestor in process_tree.lineage(pid):
        if ancestor in running:
            return running[ancestor]
        if ancestor == os.getpid():
            return next(iter(running.values()), None)
    return None


def _of_processes(reading: GpuReading, pids: Container[int]) -> GpuLoad:
    if reading.processes is None:
        return GpuLoad()
    return _total([load for pid, load in reading.processes.items() if pid in pids] or [GpuLoad(0, 0)])


def _total(loads: list[GpuLoad]) -> GpuLoad:
    """Of none, or with any part unknown, it is unknown."""

    def add(values: list[int | None]) -> int | None:
        return sum(filter(None, values)) if values and None not in values else None

    return GpuLoad(add([load.busy for load in loads]), add([load.memory for load in loads]))
