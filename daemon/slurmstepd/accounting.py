"""Measures what a step uses on this node, as Slurm's jobacct_gather does, and checks it for OverMemoryKill."""

import contextlib
import os
import resource
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.context import SUPERVISOR_PID_LINK, parse_step_directory_name
from batchyard.daemon.slurmstepd.local_step import LocalStep, Task
from batchyard.daemon.slurmstepd.process_tree import ProcessTree
from batchyard.sched.model.bitmaps import set_bits
from batchyard.sched.model.resources import Resources
from batchyard.sched.model.step import step_label
from batchyard.sched.model.telemetry import GpuLoad, GpuReading, GpuReadings
from batchyard.sched.model.usage import (
    MAX_NODES_FOR_EACH_GPU,
    GpuQuantity,
    Usage,
    gpu_usage_key,
    merge_usage,
    task_usage,
)

_NO_READING = GpuReading(GpuLoad())
_BLOCK_SIZE = 512  # bytes, of the blocks that getrusage counts


class _TaskPeaks:
    """The highest value that each quantity has had in each task."""

    def __init__(self) -> None:
        self.by_rank: dict[int, dict[str, int]] = {}

    def record(self, rank: int, values: dict[str, int]) -> None:
        peaks = self.by_rank.setdefault(rank, {})
        for name, value in values.items():
            peaks[name] = max(value, peaks.get(name, 0))


class ProcessUsage:
    """The tasks' CPU time, memory and I/O: from /proc while they run, and from the kernel's totals at their ends."""

    def __init__(self, node: str) -> None:
        self._node = node
        self._peaks = _TaskPeaks()

    def sample(self, running: Mapping[int, Task]) -> None:
        tree = ProcessTree()
        for pid, task in running.items():
            self._peaks.record(task.rank, tree.measure(pid))

    def record_end(self, rank: int, rusage: resource.struct_rusage) -> None:
        # The kernel's peak includes the copy of the supervisor that a task is before its exec. These are in KiB.
        supervisor_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss + 1024
        values = {
            "user": round(rusage.ru_utime * 1000),
            "system": round(rusage.ru_stime * 1000),
            "rss": rusage.ru_maxrss * 1024 if rusage.ru_maxrss > supervisor_rss else 0,
            "pages": rusage.ru_majflt,
            "read": rusage.ru_inblock * _BLOCK_SIZE,
            "write": rusage.ru_oublock * _BLOCK_SIZE,
        }
        self._peaks.record(rank, values)

    def usage(self) -> Usage:
        total = Usage()
        for rank, peaks in self._peaks.by_rank.items():
            values = peaks | {"cpu": peaks["user"] + peaks["system"]}
            total = merge_usage(total, task_usage(self._node, rank, values))
        return total


class _GpuMeter:
    """The busy time and the peak memory of one GPU, or of this step's part of it."""

    def __init__(self, start: float) -> None:
        self._busy: int | None = None  # percent at the last reading; None until one has told
        self._busy_seconds = 0.0  # up to `_counted_until`
        self._counted_until = start
        self.peak_memory: int | None = None

    def record(self, load: GpuLoad) -> None:
        if load.memory is not None:
            self.peak_memory = max(load.memory, self.peak_memory or 0)
        if load.busy is None:
            return
        # The first reading also stands for the time before it.
        self._busy_seconds += self._uncounted_seconds(load.busy if self._busy is None else self._busy)
        self._busy = load.busy
        self._counted_until = time.monotonic()

    def skip(self) -> None:
        """Another step counts the time up to now."""
        self._counted_until = time.monotonic()

    @property
    def busy_milliseconds(self) -> int | None:
        if self._busy is None:
            return None
        return round(1000 * (self._busy_seconds + self._uncounted_seconds(self._busy)))

    def _uncounted_seconds(self, busy: int) -> float:
        return busy / 100 * (time.monotonic() - self._counted_until)


class GpuUsage:
    """The tasks' peaks of GPU load and memory, and each GPU's time and memory, from slurmd's readings.

    GPU time is the integral of the load, and a reading is taken to hold until the next. Of a fraction of a GPU, only
    the step's own processes count. A GPU that is all the job's counts whoever keeps it busy, since a container's
    processes may not descend from the supervisor. slurmd picks one step of the job to count those GPUs.
    """

    def __init__(self, local: LocalStep) -> None:
        self._local = local
        self._peaks = _TaskPeaks()
        self._job_gpus = self._held_gpus(local.job_allocation.resources)
        self._meters = {position: _GpuMeter(time.monotonic()) for position in self._job_gpus}
        self._counted_gpus: set[int] = set()  # the positions of those whose time this step has counted

    def record(self, readings: GpuReadings, running: Mapping[int, Task]) -> None:
        """`running` has the step's tasks, by pid."""
        step_gpus = self._held_gpus(self._local.allocation.resources)
        pids = {pid for position in step_gpus for pid in readings.gpus.get(position, _NO_READING).processes or ()}
        task_by_pid = {pid: task for pid in pids if (task := _task_of_process(pid, running))}
        for task in running.values():
            task_pids = {pid for pid, owner in task_by_pid.items() if owner is task}
            self._record_peaks(readings, step_gpus, task.rank, task_pids)
        self._count_time(readings, step_gpus, task_by_pid.keys())

    def usage(self) -> Usage:
        node = self._local.context.node
        total = Usage()
        for rank, peaks in self._peaks.by_rank.items():
            total = merge_usage(total, task_usage(node, rank, peaks))
        values = dict(self._values_of_each_gpu()) if len(self._local.job.placement) <= MAX_NODES_FOR_EACH_GPU else {}
        busy_time = _sum_if_known([self._meters[position].busy_milliseconds for position in self._counted_gpus])
        if busy_time is not None:
            values["gputime"] = busy_time
        return merge_usage(total, task_usage(node, self._local.tasks[0].rank, values)) if values else total

    def _values_of_each_gpu(self) -> Iterator[tuple[str, int]]:
        for position in self._counted_gpus:
            device = self._local.context.devices[position]
            meter = self._meters[position]
            values = {
                GpuQuantity.TIME: meter.busy_milliseconds,
                GpuQuantity.MEMORY: meter.peak_memory,
                GpuQuantity.SIZE: device.memory << 20 if device.memory and meter.peak_memory is not None else None,
            }
            for quantity, value in values.items():
                if value is not None:
                    yield gpu_usage_key(self._local.context.node, device.index, quantity), value

    def _held_gpus(self, resources: Resources) -> dict[int, bool]:
        """The positions of the GPUs among `resources`, each with whether all of that GPU is held."""
        is_whole = dict.fromkeys(set_bits(resources.devices), True)
        for fraction in resources.fractions:
            is_whole[fraction.device] = fraction.amount == fraction.whole
        return {
            position: is_whole[position]
            for position, device in enumerate(self._local.context.devices)
            if position in is_whole and device.name == "gpu"
        }

    def _record_peaks(self, readings: GpuReadings, step_gpus: dict[int, bool], rank: int, pids: Container[int]) -> None:
        loads = []
        for position, is_whole in step_gpus.items():
            reading = readings.gpus.get(position, _NO_READING)
            if is_whole and reading.processes is None:  # the driver does not tell processes apart
                loads.append(_equal_part(reading.load, len(self._local.tasks)))
            else:
                loads.append(_load_of_processes(reading, pids))
        total = _total_load(loads)
        values = {"gpuutil": total.busy, "gpumem": total.memory}
        self._peaks.record(rank, {name: value for name, value in values.items() if value is not None})

    def _count_time(self, readings: GpuReadings, step_gpus: dict[int, bool], pids: Container[int]) -> None:
        for position, is_whole in self._job_gpus.items():
            reading = readings.gpus.get(position, _NO_READING)
            is_counted_here = readings.for_job if is_whole else position in step_gpus
            if is_counted_here:
                self._counted_gpus.add(position)
                self._meters[position].record(reading.load if is_whole else _load_of_processes(reading, pids))
            else:
                self._meters[position].skip()


def _task_of_process(pid: int, running: Mapping[int, Task]) -> Task | None:
    """A process that has left its task, as a server does, is the supervisor's child. It counts for the first task."""
    for ancestor in process_tree.self_and_ancestors(pid):
        if ancestor in running:
            return running[ancestor]
        if ancestor == os.getpid():
            return next(iter(running.values()), None)
    return None


def _load_of_processes(reading: GpuReading, pids: Container[int]) -> GpuLoad:
    if reading.processes is None:
        return GpuLoad()
    loads = [load for pid, load in reading.processes.items() if pid in pids]
    return _total_load(loads) if loads else GpuLoad(busy=0, memory=0)


def _equal_part(load: GpuLoad, ntasks: int) -> GpuLoad:
    busy = None if load.busy is None else round(load.busy / ntasks)
    memory = None if load.memory is None else load.memory // ntasks
    return GpuLoad(busy, memory)


def _total_load(loads: list[GpuLoad]) -> GpuLoad:
    return GpuLoad(_sum_if_known([load.busy for load in loads]), _sum_if_known([load.memory for load in loads]))


def _sum_if_known(values: list[int | None]) -> int | None:
    """None if there is no value, or if any is unknown."""
    known = [value for value in values if value is not None]
    return sum(known) if known and len(known) == len(values) else None


class MemoryExcess(NamedTuple):
    subject: str  # the step or the job, as a log names it
    used: int  # bytes
    limit: int  # bytes


class MemoryLimitCheck:
    """Measures a step and its job against their memory limits, for OverMemoryKill.

    Each supervisor measures the processes beneath it against its step's limit. It also leaves its pid in the step's
    directory, so that the job's first step on the node can measure all of them together against the job's limit. That
    step is the batch script where there is one, whose end is the job's.
    """

    def __init__(self, local: LocalStep) -> None:
        self._local = local
        self._pid_link = os.path.join(local.directory, SUPERVISOR_PID_LINK)
        with contextlib.suppress(OSError):  # the spool is full, so the step counts only against its own limit
            os.symlink(str(os.getpid()), self._pid_link)

    def close(self) -> None:
        """Take the pid back, since this supervisor may go on to a step of another job."""
        with contextlib.suppress(OSError):
            os.unlink(self._pid_link)

    def find_excess(self) -> MemoryExcess | None:
        """A step with no memory of its own has its job's limit, as in a cgroup."""
        local = self._local
        tree = ProcessTree()
        job_limit = local.job_allocation.resources.memory << 20
        step_limit = (local.allocation.resources.memory << 20) or job_limit
        step_name = f"StepId={local.job.id}.{step_label(local.step.id)}"
        if excess := _memory_excess(step_name, tree.descendants(os.getpid()), step_limit):
            return excess
        supervisors = self._supervisors_of_job()
        if len(supervisors) < 2 or min(supervisors) != local.step.id:
            return None
        job_pids = (pid for supervisor in supervisors.values() for pid in tree.descendants(supervisor))
        return _memory_excess(f"JobId={local.job.id}", job_pids, job_limit)

    def _supervisors_of_job(self) -> dict[int, int]:
        """The pids of the job's supervisors on this node, by step id."""
        spool = self._local.context.spool
        own_key = self._local.step.key
        found = {}
        with contextlib.suppress(OSError):
            for name in os.listdir(spool):
                key = parse_step_directory_name(name)
                if key and key.job == own_key.job and key.run == own_key.run:
                    with contextlib.suppress(OSError):
                        found[key.step] = int(os.readlink(os.path.join(spool, name, SUPERVISOR_PID_LINK)))
        return found


def _memory_excess(subject: str, processes: Iterable[int], limit: int) -> MemoryExcess | None:
    """A page that several processes share counts once, or a program that forks workers would seem many times its size.

    Working that out is slow, so the sum of their resident sizes, which is never less, is tried first.
    """
    pids = list(processes)
    if not limit or sum(map(process_tree.resident_size, pids)) <= limit:
        return None
    used = sum(map(process_tree.proportional_size, pids))
    return MemoryExcess(subject, used, limit) if used > limit else None
