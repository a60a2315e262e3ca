"""Reads how a node's GPUs are used, for its supervisors and for the controller.

Each supervisor gets every reading, to work out what its step uses. The controller gets a GPU's utilization only when
that has changed noticeably. It also gets the compute processes, so that it can tell if a GPU is used outside any job.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping

import psutil

from batchyard.client.transport.loop import EventLoop
from batchyard.daemon.slurmd.inventory import HardwareInventory
from batchyard.daemon.slurmd.spool import Spool
from batchyard.daemon.slurmstepd import process_tree
from batchyard.daemon.slurmstepd.context import NodeContext
from batchyard.sched.model.node_reports import GpuUtilizationMeasured
from batchyard.sched.model.step import EXTERN_STEP, HOOKS, StepKey
from batchyard.sched.model.telemetry import IDLE_BELOW, GpuLoad, GpuProcess, GpuReading, GpuReadings, GpuUtilization

_MIN_BUSY_CHANGE = 5  # percent; a smaller change is not reported
_MIN_MEMORY_CHANGE = 256  # MiB; likewise
_MPS_SERVER = "nvidia-cuda-mps"  # as the kernel shortens its name; it stays on the GPU with no client
_MAX_JOB_ID_DIGITS = 10


class GpuMonitor:
    def __init__(
        self,
        loop: EventLoop,
        inventory: HardwareInventory,
        spool: Spool,
        context: NodeContext,
        report: Callable[[GpuUtilizationMeasured], object],
    ) -> None:
        self._loop = loop
        self._inventory = inventory
        self._spool = spool
        self._context = context
        self._report = report
        self.utilization = _utilization_of(inventory.first_readings, previous=())  # as it was last reported
        self.processes = _compute_processes(inventory.first_readings, context, spool.running)  # likewise
        self._schedule_reading()

    def _schedule_reading(self) -> None:
        self._loop.after(self._inventory.reading_interval, lambda: self._inventory.read_gpus(self._on_readings))

    def _on_readings(self, gpus: dict[int, GpuReading]) -> None:
        """Processes are reported at every reading, since the verdict on each depends on the jobs that run then."""
        self._schedule_reading()
        if gpus:
            self._send_to_supervisors(gpus)
        utilization = _utilization_of(gpus, self.utilization)
        has_changed = len(utilization) != len(self.utilization) or any(map(_differs, self.utilization, utilization))
        if has_changed:
            self.utilization = utilization
        had_processes = bool(self.processes)
        self.processes = _compute_processes(gpus, self._context, self._spool.running)
        if has_changed or had_processes or self.processes:
            self._report(GpuUtilizationMeasured(self._context.node, self.utilization, self.processes))

    def _send_to_supervisors(self, gpus: dict[int, GpuReading]) -> None:
        """The step with the lowest id counts the time of its job's whole GPUs."""
        jobs_seen: set[int] = set()
        for key in sorted(self._spool.running, key=lambda key: key.step):
            if key.step not in (*HOOKS, EXTERN_STEP):
                self._spool.handle(GpuReadings(key, gpus, for_job=key.job not in jobs_seen))
                jobs_seen.add(key.job)


def _utilization_of(gpus: dict[int, GpuReading], previous: Iterable[GpuUtilization]) -> tuple[GpuUtilization, ...]:
    was_idle_since = {each.device: each.idle_since for each in previous}
    found = []
    for position, reading in gpus.items():
        load = reading.load
        if load == GpuLoad():  # the driver tells nothing
            continue
        idle_since = 0.0
        if load.busy is not None and load.busy < IDLE_BELOW:
            idle_since = was_idle_since.get(position) or time.time()
        memory = None if load.memory is None else load.memory >> 20
        found.append(GpuUtilization(position, load.busy, memory, idle_since))
    return tuple(found)


def _differs(old: GpuUtilization, new: GpuUtilization) -> bool:
    """Whether the difference is worth a report."""
    return (
        old.device != new.device
        or old.idle_since != new.idle_since
        or _differs_by(old.busy, new.busy, _MIN_BUSY_CHANGE)
        or _differs_by(old.memory, new.memory, _MIN_MEMORY_CHANGE)
    )


def _differs_by(old: int | None, new: int | None, threshold: int) -> bool:
    if old is None or new is None:
        return old != new
    return abs(old - new) >= threshold


def _compute_processes(
    gpus: Mapping[int, GpuReading], context: NodeContext, steps: Iterable[StepKey]
) -> tuple[GpuProcess, ...]:
    """The compute processes on all the GPUs, each with the job that it belongs to, if any."""
    if not any(reading.compute for reading in gpus.values()):
        return ()
    job_by_tag = {process_tree.step_tag(context.step_directory(key)): key.job for key in steps}
    found = []
    for position, reading in gpus.items():
        for pid, size in sorted(reading.compute.items()):
            memory = (size or 0) >> 20
            if not reading.same_pids:
                found.append(GpuProcess(position, pid, memory, in_container=True))
                continue
            try:
                process = psutil.Process(pid)
                name = ascii(process.name())[1:-1]  # escaped, without the quotes
                uid = process.uids().real
                if not name.startswith(_MPS_SERVER) and process.status() != psutil.STATUS_ZOMBIE:
                    job = _job_of_process(process, context, job_by_tag)
                    found.append(GpuProcess(position, pid, memory, name, uid, job))
            except psutil.Error:
                if psutil.pid_exists(pid):  # under hidepid, other users' processes do not show
                    found.append(GpuProcess(position, pid, memory))
    return tuple(found)


def _job_of_process(process: psutil.Process, context: NodeContext, job_by_tag: Mapping[int, int]) -> int | None:
    """A step's processes have its tag. Those of salloc's command have only the job's variables."""
    with contextlib.suppress(psutil.AccessDenied):
        tag, _ = process.rlimit(psutil.RLIMIT_LOCKS)
        if tag in job_by_tag:
            return job_by_tag[tag]
    with contextlib.suppress(psutil.AccessDenied):
        environ = process.environ()
        job = environ.get("SLURM_JOB_ID", "")
        if environ.get("BATCHYARD_CONF") == context.conf and job.isdecimal() and len(job) <= _MAX_JOB_ID_DIGITS:
            return int(job)
    return None
