"""Works out what a step uses of its GPUs, from the readings that the node daemon passes on."""

import time
from collections.abc import Iterable, Mapping
from functools import reduce

from batchyard.daemon.step import family
from batchyard.daemon.step.plan import Plan, Task
from batchyard.sched.model.resources import Resources, ones
from batchyard.sched.model.telemetry import Load, Reading, Readings
from batchyard.sched.model.usage import Usage, merged, task_usage

_UNREAD = Reading(Load())


class Gauge:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._peaks: dict[int, dict[str, int]] = {}
        self._busy: int | None = None  # at the last reading; it is taken to hold until the next
        self._since, self._gpu_time = time.monotonic(), 0.0

    def note(self, readings: Readings, running: Mapping[int, Task]) -> None:
        self._note_peaks(readings, running)
        self._count_time(readings, running)

    def usage(self) -> Usage:
        node = self._plan.context.node
        each = [task_usage(node, rank, peak) for rank, peak in self._peaks.items()]
        if self._busy is not None:
            milliseconds = round(1000 * (self._gpu_time + self._pending(self._busy)))
            each.append(task_usage(node, self._plan.tasks[0].rank, {"gputime": milliseconds}))
        return reduce(merged, each, Usage())

    def _note_peaks(self, readings: Readings, running: Mapping[int, Task]) -> None:
        held = self._gpus(self._plan.share.resources)
        for pid, task in running.items():
            loads = [self._of_task(readings.gpus.get(at, _UNREAD), pid, whole) for at, whole in held.items()]
            peak = self._peaks.setdefault(task.rank, {})
            for name, value in (("gpuutil", (total := _total(loads)).busy), ("gpumem", total.memory)):
                if value is not None:
                    peak[name] = max(value, peak.get(name, 0))

    def _count_time(self, readings: Readings, running: Mapping[int, Task]) -> None:
        """A GPU that is all the job's counts whoever keeps it busy, since a container's processes may not be ours."""
        plan, held = self._plan, self._gpus(self._plan.share.resources)
        job = next((share for share in plan.job.placement if share.node == plan.context.node), plan.share)
        counted = [
            readings.gpus.get(at, _UNREAD).load if whole else _of_family(readings.gpus.get(at, _UNREAD), running)
            for at, whole in self._gpus(job.resources).items()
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
        held = dict.fromkeys(ones(resources.devices), True)
        held |= {part.device: part.amount == part.whole for part in resources.parts}
        return {at: held[at] for at, each in enumerate(self._plan.context.devices) if at in held and each.name == "gpu"}

    def _of_task(self, reading: Reading, pid: int, whole: bool) -> Load:
        """Where the driver does not tell processes apart, the tasks get equal parts of a GPU that is all theirs."""
        if reading.processes is not None or not whole:
            return _of_family(reading, [pid])
        load, tasks = reading.load, len(self._plan.tasks)
        return Load(load.busy and round(load.busy / tasks), load.memory and load.memory // tasks)


def _of_family(reading: Reading, roots: Iterable[int]) -> Load:
    if reading.processes is None:
        return Load()
    wanted = set(roots)
    theirs = [load for pid, load in reading.processes.items() if not wanted.isdisjoint(family.lineage(pid))]
    return _total(theirs or [Load(0, 0)])


def _total(loads: list[Load]) -> Load:
    """Of none, or with any part unknown, it is unknown."""

    def add(values: list[int | None]) -> int | None:
        return sum(filter(None, values)) if values and None not in values else None

    return Load(add([load.busy for load in loads]), add([load.memory for load in loads]))
